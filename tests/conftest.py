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
from relalign._runtime.cli import kernels, runner
from relalign._runtime.engine import workers
from relalign._runtime.results.recipe import is_definition
from relalign.study import plots
from relalign.systems.catalogue import Flow

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SCRIPTS = {number: notebook.path.with_suffix(".py") for number, notebook in notebooks.find().items()}
torch.set_num_threads(1)
plt.switch_backend("agg")
gc.set_threshold(50_000)  # at Python's own 700, a twentieth of the time goes to looking for garbage

# One server forks all kernels and workers of a process, and imports what the first of them asks for. Here they take
# turns, so it imports what any of them needs. That includes torch._dynamo, which torch's optimisers import.
kernels.LIBRARIES = workers.WORKER_MODULES = [*kernels.LIBRARIES, *workers.WORKER_MODULES, "torch._dynamo"]


def pytest_collection_finish():
    gc.freeze()  # spares every later collection the objects of the libraries


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    need_smoke = [item for item in items if "smoke" in getattr(item, "fixturenames", ())]
    for item in need_smoke:
        item.add_marker(pytest.mark.slow)

    # The first of their files makes the smoke run. Any other would keep a process waiting for it, so those go last.
    waiting_files = {item.path for item in need_smoke if item.path != need_smoke[0].path}
    items.sort(key=lambda item: item.path in waiting_files)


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
            command = [sys.executable, "-m", "relalign", "run", "--profile", "smoke", "--all"]
            quick_jax = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # its losses are checked, and not its speed
            subprocess.run(command, cwd=home, env=os.environ | quick_jax, check=True)
    return home / "runs" / "smoke"


@pytest.fixture(scope="session")
def notebook():
    """`notebook("08")` gives that notebook's imports, functions, classes and CONSTANTS, without running it."""

    @functools.cache
    def load(number):
        path = SCRIPTS[number]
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


@pytest.fixture(scope="session")
def solved_orbits():
    return {}


@pytest.fixture
def orbits_solved_once(solved_orbits, monkeypatch):
    """The parts of a survey, and its later notebooks, follow the same orbits again. That is most of their time."""
    solve = Flow.orbit

    def orbit(flow, start, steps, dt):
        key = (flow.name, start.shape, start.tobytes(), steps, dt)
        if key not in solved_orbits:
            solved_orbits[key] = solve(flow, start, steps, dt)
        return solved_orbits[key].copy()

    monkeypatch.setattr(Flow, "orbit", orbit)
