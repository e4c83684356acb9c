import ast
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import pytest

from relalign._runtime import notebooks
from relalign._runtime.cli.runner import figure_cells

ROOT = Path(__file__).parents[1]
# JupyterLab leaves a hidden checkpoint of every file that a reader opens.
NOTEBOOKS = sorted(path for path in ROOT.glob("notebooks/**/[0-9]*.ipynb") if path.parent.name != ".ipynb_checkpoints")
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
    is_published = notebooks.find()[path.name.partition("_")[0]].published
    in_order = list(range(1, len(code) + 1))
    assert [cell.execution_count for cell in code] == (in_order if is_published else [None] * len(code))
    assert code[0].metadata.tags == ["parameters"]
    texts = [o.get("text") or o.get("data", {}).get("text/plain", "") for cell in code for o in cell.outputs]
    assert not re.search(r"\b(True|False)$", "\n".join(texts), re.MULTILINE), "a check is an assert, not an output"
    assert not re.search(r"(?<![\w.])/(home|Users|tmp|root|var)/| at 0x", "\n".join(texts))


@each_notebook
def test_its_figures_need_only_the_cells_that_redraw_runs(path):
    source = "\n".join(cell.source for cell in figure_cells(path).cells)
    assert source.count("study.figure(") == path.with_suffix(".py").read_text(encoding="utf-8").count("study.figure(")
    undefined_names = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    result = subprocess.run(undefined_names, input=source, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_nbval_fails_when_the_formula_of_the_score_changes(tmp_path, capfd):
    notebook = nbformat.read(ROOT / "notebooks" / "04_relative_embeddings.ipynb", as_version=4)
    last = next(i for i, cell in enumerate(notebook.cells) if "alignment_score(square" in cell.source)
    notebook.cells = notebook.cells[: last + 1]
    setup = next(cell for cell in notebook.cells if "setup" in cell.metadata.get("tags", []))
    setup.source += "\nra.relative.alignment = lambda a, b: alignment(a, b) ** 2"
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    status = pytest.main(["--nbval", "--nbval-current-env", str(tmp_path / "changed.ipynb")])
    assert status == pytest.ExitCode.TESTS_FAILED and "AssertionError" in capfd.readouterr().out


def test_published_runs_are_complete():
    runs = pd.read_csv(ROOT / "figures" / "data" / "runs.csv")
    assert runs.groupby(["system", "model"]).seed.nunique().tolist() == [runs.seed.nunique()] * 88
    published = [path for path in (ROOT / "figures").rglob("*.*") if path.parent.name != ".ipynb_checkpoints"]
    assert sum(path.stat().st_size for path in published) < 50e6


def names_given_to(method, cells):
    """The text in the first argument of each call of `study.<method>`."""
    names = []
    for node in ast.walk(ast.parse("\n".join(cell.source for cell in cells))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == f"study.{method}":
            names += [part.value for part in ast.walk(node.args[0]) if isinstance(part, ast.Constant)]
    return set(names)


@each_notebook
def test_it_declares_what_it_makes_and_tags_those_cells(path):
    notebook, cells = notebooks.find()[path.name.partition("_")[0]], notebooks.code_cells(path)
    assert nbformat.read(path, as_version=4).metadata.relalign.name == path.stem
    tagged = [cell for cell in cells if "result" in cell.tags]
    assert names_given_to("result", cells) == names_given_to("result", tagged) == set(notebook.makes)
    assert names_given_to("figure", cells) <= set(notebook.draws)
    assert all(notebooks.owner(f"tables/{name}.csv") == notebook for name in notebook.makes)
    assert all(f'"{name}"' in path.with_suffix(".py").read_text(encoding="utf-8") for name in notebook.draws)


@each_notebook
def test_its_links_lead_somewhere_and_it_keeps_out_of_the_runtime(path):
    source = path.with_suffix(".py").read_text(encoding="utf-8")
    assert all((path.parent / target).exists() for target in re.findall(r"\]\(([^)#:]+\.(?:md|ipynb))", source))
    assert "relalign._runtime" not in source or path.stem in ("13_speed", "13b_peers")


def test_neighbours_of_one_stage_run_side_by_side_unless_one_needs_the_other():
    def stages(selected):
        return [[notebook.number for notebook in stage] for stage in notebooks.in_stages(selected)]

    main = notebooks.select(None, everything=False)
    assert stages(main) == [["01", "02"], ["03"], ["04", "05", "06"], ["07"]]
    main[5] = replace(main[5], needs=["alignment"])
    assert stages(main)[2:4] == [["04", "05"], ["06"]]


def test_a_number_selects_its_letters_and_the_default_is_the_main_study():
    def numbers(only, everything=False):
        return [notebook.number for notebook in notebooks.select(only, everything)]

    assert numbers("8,9b") == [*(number for number in notebooks.find() if number.startswith("08")), "09b"]
    assert numbers("08a,5") == ["05", "08"] and len(numbers(None, everything=True)) == len(NOTEBOOKS)
    assert numbers(None) == [f"0{number}" for number in range(1, 8)]
    assert sorted(path.name[:2] for path in ROOT.glob("notebooks/*.ipynb")) == numbers(None)
