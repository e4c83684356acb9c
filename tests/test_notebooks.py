import re
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import pytest

from relalign._runtime import notebooks
from relalign._runtime.cli.runner import figure_cells

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/**/[0-9]*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_the_pair_agrees(path):
    def cells(notebook):
        return [(cell.cell_type, cell.source, cell.metadata.get("tags", [])) for cell in notebook.cells]

    assert cells(nbformat.read(path, as_version=4)) == cells(jupytext.read(path.with_suffix(".py")))


@each_notebook
def test_it_was_executed_in_order_and_shows_nothing_private(path):
    """nbval never compares a cell without an execution count."""
    code = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert code[0].metadata.tags == ["parameters"]
    texts = [o.get("text") or o.get("data", {}).get("text/plain", "") for cell in code for o in cell.outputs]
    assert not re.search(r"\b(True|False)$", "\n".join(texts), re.MULTILINE), "a check is an assert, not an output"
    assert not re.search(r"(?<![\w.])/(home|Users|tmp|root|var)/| at 0x", "\n".join(texts))


@each_notebook
def test_its_figures_need_only_the_cells_that_redraw_runs(path):
    source = "\n".join(cell.source for cell in figure_cells(path).cells)
    assert source.count("save_figure(") == path.with_suffix(".py").read_text(encoding="utf-8").count("save_figure(")
    undefined_names = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    result = subprocess.run(undefined_names, input=source, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout


def test_nbval_fails_when_the_formula_of_the_score_changes(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "04_relative_embeddings.ipynb", as_version=4)
    last = next(i for i, cell in enumerate(notebook.cells) if "alignment_score(square" in cell.source)
    notebook.cells = notebook.cells[: last + 1]
    setup = next(cell for cell in notebook.cells if "setup" in cell.metadata.get("tags", []))
    setup.source += "\nra.relative.alignment = lambda a, b: alignment(a, b) ** 2"
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "changed.ipynb"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "AssertionError" in result.stdout


def test_published_runs_are_complete():
    runs = pd.read_csv(ROOT / "figures" / "data" / "runs.csv")
    assert runs.groupby(["system", "model"]).seed.nunique().tolist() == [runs.seed.nunique()] * 88
    assert sum(path.stat().st_size for path in (ROOT / "figures").rglob("*.*")) < 30e6


@each_notebook
def test_lib_knows_which_notebook_saves_each_file_and_links_lead_somewhere(path):
    source, number = path.with_suffix(".py").read_text(encoding="utf-8"), path.name.partition("_")[0]
    assert source.count("save_table(") == len(tables := re.findall(r'save_table\(\s*"(\w+)"', source))
    assert all(pairs.maker(f"tables/{name}.csv") == number for name in tables)
    assert all((path.parent / target).exists() for target in re.findall(r"\]\(([^)#:]+\.(?:md|ipynb))", source))


def test_a_number_selects_its_letters_and_the_default_is_the_main_study():
    assert list(notebooks.select("8,9b", False)) == ["08", "08b", "08c", "08d", "08e", "08f", "08g", "09b"]
    assert list(notebooks.select(None, False)) == list(pairs.MAIN) and len(notebooks.select(None, True)) == len(
        NOTEBOOKS
    )
