"""What passages are written with: a check of their words, Markdown tables, and line wrapping."""

import re
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 120
LIST_MARKER = re.compile(r"(-|\d+\.) ")
GLUE = "\0"  # stands for a space at which no line may break
WORDS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


class PassageError(Exception):
    """A passage cannot be written from the present tables."""


def require(is_true: bool, words: str) -> None:
    """Refuse a passage whose `words` the tables do not support."""
    if not is_true:
        raise PassageError(f'the tables no longer support "{words}"')


def in_words(count: int) -> str:
    """A small count as a word, and a larger one in digits."""
    return WORDS[count] if count < len(WORDS) else str(count)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Each cell becomes one line, so a long one may be written on several."""

    def line(cells: Sequence[object]) -> str:
        texts = [" ".join(str(cell).split()) for cell in cells]
        return "| " + " | ".join(texts) + " |"

    rule = "|---" * len(header) + "|"
    return "\n".join([line(header), rule, *map(line, rows)])


def wrap(markdown: str) -> str:
    """Fill paragraphs and list items to the page's width. Tables stay as they are."""
    blocks = []
    for block in markdown.strip().split("\n\n"):
        if block.startswith("|"):
            blocks.append(block)
        elif LIST_MARKER.match(block):
            items = re.split(r"\n(?=\S)", block)  # an item's further lines are indented
            blocks.append("\n".join(map(_fill, items)))
        else:
            blocks.append(_fill(block))
    return "\n\n".join(blocks)


def _fill(paragraph: str) -> str:
    text = " ".join(paragraph.split())
    marker = LIST_MARKER.match(text)
    indent = " " * marker.end() if marker else ""

    # Tallies such as 5 / 1 / 2 stay on one line.
    text = re.sub(r"(?<=\d) / (?=\d)", f"{GLUE}/{GLUE}", text)
    # So do links and intervals, and no line starts with what Markdown would take for a list's marker.
    text = re.sub(r"\[.*?\]", lambda brackets: brackets[0].replace(" ", GLUE), text)
    text = re.sub(r" (?=([-+*>]|\d+[.)])( |$))", GLUE, text)
    filled = textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return filled.replace(GLUE, " ")
