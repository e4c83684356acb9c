"""A notebook as a chapter of a book: its machinery is folded away, and what needs a kernel is left out."""

import re
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell, new_notebook

from relalign._runtime.markdown import as_text
from relalign.errors import InputError

FOLDED = {
    "parameters": "the parameters",
    "injected-parameters": "the parameters",  # those of the command, in a cell that papermill adds
    "setup": "the imports and the set-up",
    "figure": "the code of this figure",
    "answer": "the code that writes these sentences",
}
WIDGET = "application/vnd.jupyter.widget-view+json"
PROGRESS_BAR = re.compile(r"^.*\| [\d:]+ spent.*\n?", re.MULTILINE)


def chapter(file: Path) -> str:
    """The text of the .ipynb that Sphinx reads in place of this one."""
    try:
        cells = nbformat.read(file, as_version=4).cells
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise InputError(f"{file} is damaged; restore it, or run that notebook again") from None

    cells = _joined(cells)
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "markdown":
            _embed_pasted_pictures(cell)
        elif cell.cell_type == "code":
            _fold(cell)
            cell.outputs = _outputs_to_read(cell.outputs)

    has_a_title = any(cell.cell_type == "markdown" and re.search(r"(?m)^# ", cell.source) for cell in cells)
    if not has_a_title:  # the navigation would leave it out
        cells.insert(0, new_markdown_cell(f"# {as_text(file.stem)}"))

    # The notebook's own metadata stays behind: the state of its widgets would load scripts from the web.
    language = {"name": "python", "pygments_lexer": "python"}
    return nbformat.writes(new_notebook(cells=cells, metadata={"language_info": language}))


def _joined(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Neighbours that would be folded under the same words become one cell, unless an output lies between them."""
    joined = cells[:1]
    for cell in cells[1:]:
        previous = joined[-1]
        if _subject(cell) and _subject(cell) == _subject(previous) and not previous.outputs:
            previous.source += "\n\n\n" + cell.source
            previous.outputs = cell.outputs
        else:
            joined.append(cell)
    return joined


def _subject(cell: NotebookNode) -> str | None:
    """What the fold of a cell says that it hides. None for a cell that stays open."""
    tags = cell.metadata.get("tags", [])
    if cell.cell_type != "code" or "definition" in tags:
        return None
    return next((FOLDED[tag] for tag in tags if tag in FOLDED), None)


def _embed_pasted_pictures(cell: NotebookNode) -> None:
    for name, by_type in cell.pop("attachments", {}).items():
        for media_type, content in by_type.items():
            cell.source = cell.source.replace(f"(attachment:{name})", f"(data:{media_type};base64,{content})")


def _fold(cell: NotebookNode) -> None:
    if subject := _subject(cell):
        prompts = {"code_prompt_show": f"Show {subject}", "code_prompt_hide": f"Hide {subject}"}
        cell.metadata = {"tags": ["hide-input"], "mystnb": prompts}


def _outputs_to_read(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Without widgets and progress bars. Other lines on stderr stay, since they say what a run could not do."""
    kept = []
    for output in outputs:
        if output.get("name") == "stderr":
            output.text = PROGRESS_BAR.sub("", output.text)
            if not output.text.strip():
                continue
        if WIDGET not in output.get("data", {}):
            kept.append(output)
    return kept
