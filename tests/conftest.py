import ast
import functools
import gc
import linecache
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jupytext
import matplotlib.pyplot as plt
import pytest
import torch
from filelock import FileLock

from relalign._runtime import pairs
from relalign._runtime.cli import runner

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
torch.set_num_threads(1)
plt.switch_backend("agg")


def pytest_collection_finish():
    gc.freeze()  # spares every later collection the objects of the libraries


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """The folder of `--profile smoke --all`, run once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smoke"
    with FileLock(home.with_suffix(".lock")):
        if not home.exists():
            home.mkdir()
            subprocess.run(
                [sys.executable, "-m", "relalign", "run", "--profile", "smoke", "--all"], cwd=home, check=True
            )
    return home / "runs" / "smoke"


@pytest.fixture(scope="session")
def notebook():
    """`notebook("08")` gives that notebook's imports, functions, classes and CONSTANTS, without running it."""

    def is_definition(node):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [name.id for name in ast.walk(target) if isinstance(name, ast.Name)]
            return all(name.isupper() and len(name) > 1 for name in names)
        return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)

    @functools.cache
    def load(number):
        [path] = NOTEBOOKS.rglob(f"{number}_*.py")
        module = ast.parse(path.read_text(encoding="utf-8"))
        module.body = [node for node in module.body if is_definition(node)]
        names = {"__name__": "__main__"}
        exec(compile(module, str(path), "exec"), names)
        return SimpleNamespace(**names)

    return load


class Lab:
    """A copy of the notebooks to edit, and to run cell by cell as JupyterLab would: with no command around them."""

    TINY = {"systems": "hopf", "models": "mlp,esn", "seeds": 1, "trials": 1, "windows": 40, "anchors": 5}
    DEMONSTRATIONS = ("example.", "def aligned", "ipywidgets.Dropdown", "def rbf", "few = ")

    def __init__(self, folder):
        self.notebooks, self.out = folder / "notebooks", folder / "study"
        shutil.copytree(NOTEBOOKS, self.notebooks, ignore=shutil.ignore_patterns("*.ipynb", ".*"))

    def edit(self, number, old, new):
        [path] = self.notebooks.rglob(f"{number}_*.py")
        assert old in (text := path.read_text(encoding="utf-8"))
        path.write_text(text.replace(old, new), encoding="utf-8")

    def define(self, number, source):
        """Append a definition cell of the reader's own."""
        [path] = self.notebooks.rglob(f"{number}_*.py")
        with path.open("a", encoding="utf-8") as file:
            file.write(f'\n# %% tags=["definition"]\n{source}\n')

    def run(self, number, profile="smoke", until="## Did they learn", **changes):
        """Gives the notebook's names. It stops before the first cell that holds `until`."""
        [path] = self.notebooks.rglob(f"{number}_*.py")
        names = {"__name__": "__main__"}
        for cell in jupytext.read(path).cells:
            if until in cell.source:
                break
            if cell.cell_type == "code" and not any(mark in cell.source for mark in self.DEMONSTRATIONS):
                file = f"<{cell.id}>"
                linecache.cache[file] = 0, None, cell.source.splitlines(True), file  # as a kernel does
                exec(compile(cell.source, file, "exec"), names)
                if "parameters" in cell.metadata.get("tags", ()):
                    names |= {"profile": profile, "out": str(self.out), "changes": changes}
        return SimpleNamespace(**names)

    def train(self, **changes):
        return self.run(
            "03",
            **{name: value for name, value in (self.TINY | {"device": "cpu"} | changes).items() if value is not None},
        )

    def stored(self):
        return {path.name: path.stat().st_mtime_ns for path in self.out.glob("store/*")}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "NOTEBOOKS", tmp_path / "notebooks")
    monkeypatch.setattr(runner, "elsewhere", lambda function, *arguments: function(*arguments))
    return Lab(tmp_path)
