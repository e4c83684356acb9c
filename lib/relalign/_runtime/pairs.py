"""Finding and reading the paired notebooks."""

import json
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from relalign.errors import InputError, check_choice

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = None if (PACKAGE / "notebooks").is_dir() else PACKAGE.parents[1]  # None for an installed wheel
NOTEBOOKS = (CHECKOUT or PACKAGE) / "notebooks"
FROZEN = "RELALIGN_CELLS"  # names a file with the definition cells as they were when a command started
MAIN = ("01", "02", "03", "04", "05", "06", "07")


def find() -> dict[str, Path]:
    """By number, such as "08" or "08b": the .ipynb of each pair, of which one file may be missing."""
    found: dict[str, Path] = {}
    for path in sorted([*NOTEBOOKS.glob("*"), *NOTEBOOKS.glob("[!.]*/*")], key=lambda path: path.name):
        match = re.fullmatch(r"(\d\d[a-z]?)_(?!.*-Copy).*\.(py|ipynb)", path.name)  # not JupyterLab's duplicates
        if match and found.setdefault(match[1], path.with_suffix(".ipynb")).stem != path.stem:
            raise InputError(f"{found[match[1]].stem} and {path.stem} share a number; rename one of the notebooks")
    return found


def select(only: str | None, everything: bool) -> dict[str, Path]:
    """`only` lists numbers: 08 is every notebook of that topic, 08b is one, and 08a is the first alone."""
    found = find()
    if only is None:
        return {number: path for number, path in found.items() if everything or number in MAIN}
    wanted = {re.sub(r"^\d(?!\d)", r"0\g<0>", item.strip().partition("_")[0]) for item in only.split(",")}
    for number in sorted(wanted):
        check_choice("notebook", number.removesuffix("a"), found)
    return {number: path for number, path in found.items() if {number, number[:2], number + "a"} & wanted}


def read(path: Path) -> Any:
    """A notebook, from the newer file of its pair. If their cells differ, it says which one that is."""
    import jupytext
    from nbformat.v4 import to_notebook_json

    def cells(notebook: Any) -> list:
        return [(c.cell_type, c.source.strip(), c.metadata.get("tags", [])) for c in notebook.cells if c.source.strip()]

    files = sorted(filter(Path.exists, [path, path.with_suffix(".py")]), key=lambda file: file.stat().st_mtime)
    try:
        pair = [jupytext.read(f) if f.suffix == ".py" else to_notebook_json(json.loads(f.read_bytes())) for f in files]
    except (ValueError, KeyError) as error:
        raise InputError(f"the notebook {path.stem} cannot be read ({error}); mend or restore its files") from None
    if cells(pair[0]) == cells(pair[-1]):
        return pair[files.index(path)] if path in files else pair[0]
    print(f"{files[1].name} differs from {files[0].name}, and is used because it is newer", file=sys.stderr)
    return pair[-1]


def definition_cells() -> dict[str, str]:
    """The source of every cell tagged "definition", in order, under a name that says where it is."""
    if FROZEN in os.environ:
        return json.loads(Path(os.environ[FROZEN]).read_bytes())
    found: dict[str, str] = {}
    for path in find().values():
        texts = [file.read_text("utf-8") if file.exists() else "" for file in (path, path.with_suffix(".py"))]
        if any('"definition"' in text for text in texts):
            cells = re.findall(r'(?ms)^# %% [^\n]*"definition"[^\n]*\n(.*?)\s*(?=^# %%|\Z)', texts[1])
            try:
                agreed = cells == _tagged(json.loads(texts[0])["cells"])
            except (ValueError, KeyError):
                agreed = False
            cells = cells if agreed else _tagged(read(path).cells)  # jupytext takes seconds to import
            found |= {f"definition cell {i} of {path.stem}": source for i, source in enumerate(cells, 1)}
    return found


def _tagged(cells: list) -> list[str]:
    code = [cell for cell in cells if cell["cell_type"] == "code" and "definition" in cell["metadata"].get("tags", ())]
    return ["".join(cell["source"]).strip() for cell in code]


@cache
def maker(file: str) -> str | None:
    """The number of the notebook that saves a file, such as "tables/anchors.csv"."""
    kind, name = Path(file).parent.name, re.escape(Path(file).stem)
    call = {"tables": rf'save_table\(\s*"{name}"', "figures": rf'save_figure\(.*"{name}"', "latents": r"save_latents\("}
    sources = {number: path.with_suffix(".py") for number, path in find().items()}
    found = (n for n, py in sources.items() if py.exists() and re.search(call.get(kind, "$^"), py.read_text("utf-8")))
    return next(found, None)
