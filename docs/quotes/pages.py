"""Find the marked passages of a page, and put in their current text."""

import importlib
import re
import sys
import textwrap
from pathlib import Path

from quotes.published import ROOT
from quotes.writing import PassageError, wrap

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "notebooks" / "START.md", *sorted(ROOT.glob("docs/*.md"))]

MARK = re.compile(r"^ *<!-- *(generated|end)\b.*$", re.MULTILINE)
PASSAGE = re.compile(
    r"^(?P<start> *<!-- generated: (?P<name>\w+\.\w+) -->\n)"
    r"(?P<text>(?:(?! *<!--).*\n)*)"  # no further mark, so that a lost end cannot swallow the text after it
    r"(?P<end> *<!-- end -->)$",
    re.MULTILINE,
)


def generate(name: str) -> str:
    """The text of a passage such as "verdicts.totals", as it should stand on the page."""
    topic, function_name = name.split(".")
    try:
        write = getattr(importlib.import_module(f"quotes.{topic}"), function_name)
        text = wrap(textwrap.dedent(write()))
    except PassageError as error:
        raise PassageError(f"{name}: {error}; reword it in docs/quotes/{topic}.py") from None
    except Exception as error:
        error.add_note(f"This happened in the passage {name}.")
        raise

    if re.search(r"\b(nan|inf)\b", text):
        raise PassageError(f"{name}: the tables lack one of its numbers; reword it in docs/quotes/{topic}.py")
    return text + "\n"


def updated(text: str) -> tuple[str, list[str]]:
    """A page with its passages brought up to date, and a message for each one that had to stay as it was."""
    problems = []
    for mark in MARK.finditer(PASSAGE.sub("", text)):
        problems.append(f"{mark[0].strip()} is not in a pair of <!-- generated: FILE.FUNCTION --> and <!-- end -->")

    def replace(passage: re.Match[str]) -> str:
        try:
            return passage["start"] + generate(passage["name"]) + passage["end"]
        except PassageError as error:
            problems.append(str(error))
            return passage[0]

    return PASSAGE.sub(replace, text), problems


def rewrite(pages: list[Path]) -> int:
    """Bring the pages up to date. Returns the exit status: 1 if a passage could not be written."""
    status = 0
    for page in pages:
        before = page.read_text(encoding="utf-8")
        after, problems = updated(before)
        if after != before:
            page.write_text(after, encoding="utf-8")
            print(f"rewrote {page.name}")
        for problem in problems:
            print(f"{page.name}: {problem}", file=sys.stderr)
            status = 1
    return status
