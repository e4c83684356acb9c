import ast
import functools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
torch.set_num_threads(1)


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
        [path] = NOTEBOOKS.glob(f"{number}_*.py")
        module = ast.parse(path.read_text(encoding="utf-8"))
        module.body = [node for node in module.body if is_definition(node)]
        names = {"__name__": "__main__"}
        exec(compile(module, str(path), "exec"), names)
        return SimpleNamespace(**names)

    return load
