import ast
import functools
import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
import torch
from filelock import FileLock
from jupyter_stand_in import Lab

from relalign._runtime import notebooks
from relalign._runtime.cli import runner
from relalign._runtime.results.recipe import is_definition
from relalign.study import plots

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
torch.set_num_threads(1)
plt.switch_backend("agg")


def pytest_collection_finish():
    gc.freeze()  # spares every later collection the objects of the libraries


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "smoke" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """The folder of `--profile smoke --all`, run once for all processes. RELALIGN_SMOKE may name a finished one."""
    if "RELALIGN_SMOKE" in os.environ:
        return Path(os.environ["RELALIGN_SMOKE"])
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

    @functools.cache
    def load(number):
        [path] = NOTEBOOKS.rglob(f"{number}_*.py")
        module = ast.parse(path.read_text(encoding="utf-8"))
        module.body = [node for node in module.body if is_definition(node)]
        names = {"__name__": "__main__"}
        exec(compile(module, str(path), "exec"), names)
        return SimpleNamespace(**names)

    return load


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A copy of the notebooks to edit and run: see `Lab`."""
    monkeypatch.setattr(notebooks, "FOLDER", tmp_path / "notebooks")
    monkeypatch.setattr(runner, "elsewhere", lambda function, *arguments: function(*arguments))
    return Lab(tmp_path, NOTEBOOKS)


@pytest.fixture
def corners(monkeypatch):
    """The text in the corner of each figure that is saved from now on. The pictures themselves are left empty."""
    texts = []

    def render(figure):
        texts.append(" ".join(figure.texts[-1].get_text().split()))
        return {"png": f"picture {len(texts)}".encode()}

    monkeypatch.setattr(plots, "render", render)
    return texts
