"""The page that says what a study is: its settings, and every figure and table, whichever notebooks were run."""

from pathlib import Path

from relalign._runtime.markdown import as_text
from relalign._runtime.report.pages import Page, plain_name
from relalign._runtime.results.folder import Folder
from relalign.study.settings import MACHINE


def study_files(folder: Folder, record: dict) -> dict[str, Path]:
    """The figures and tables by their path in the site, where figures/ is kept for the published ones."""
    files = {}
    for file in sorted(record["files"]):
        kind, _, name = file.partition("/")
        if kind in ("figures", "tables") and folder.path(file).is_file():
            files[f"study/{kind}/{plain_name(name)}"] = folder.path(file)
    return files


def study_page(folder: Folder, record: dict, files: dict[str, Path]) -> Page:
    blocks = ["# This study", f"The study in {name_of(folder)}, as its record describes it."]
    blocks += _settings(record)
    blocks += _figures(files)
    blocks += _tables(files)
    return Page("study.md", "\n\n".join(blocks) + "\n", part="")


def name_of(folder: Folder) -> str:
    """In Markdown. The rest of the path is left out, since a report is passed on to others."""
    return f"the folder **{as_text(folder.root.resolve().name)}**"


def _settings(record: dict) -> list[str]:
    settings = {"profile": record.get("profile")} | record.get("parameters", {}) | {"commit": record.get("commit")}
    rows = []
    for name, value in settings.items():
        if name not in MACHINE and value not in (None, []):
            shown = ", ".join(map(str, value)) if isinstance(value, list) else value
            rows.append(f"| {as_text(name)} | {as_text(shown)} |")
    return ["## Settings", "\n".join(["| setting | value |", "|---|---|", *rows])] if rows else []


def _figures(files: dict[str, Path]) -> list[str]:
    pictures = [path for path in files if path.endswith(".png")]
    pictures.sort(key=lambda path: not path.startswith("study/figures/fig"))  # the paper's come first
    blocks = []
    for path in pictures:
        name = as_text(files[path].stem)
        blocks += [f"### {name}", f"![{name}]({path})"]
        blocks += [f"[As PDF]({pdf})" for pdf, file in files.items() if file == files[path].with_suffix(".pdf")]
    return ["## Figures", *blocks] if blocks else []


def _tables(files: dict[str, Path]) -> list[str]:
    links = [f"[{as_text(file.name)}]({path})" for path, file in files.items() if path.endswith(".csv")]
    return ["## Tables", ", ".join(links)] if links else []
