"""Imports point one way, down the table of the architecture page; and what users call is documented."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import relalign as ra

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lib" / "relalign"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.parent.name != ".ipynb_checkpoints"
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def layers():
    """The row of each module or package that the page names, from the top."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.split("## Layers")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`([\w.]+)`", row)}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "relalign":
            module = node.module.partition(".")[2]
            for alias in node.names:
                submodule = f"{module}.{alias.name}".lstrip(".")
                yield submodule if submodule in MODULES else module


def test_imports_point_down_the_layers_of_the_architecture_page():
    depth = layers()

    def depth_of(module):
        return depth[max((name for name in depth if f"{module}.".startswith(f"{name}.")), key=len)]

    assert depth.keys() <= MODULES.keys()
    upward = [(a, b) for a, path in MODULES.items() for b in imports_of(path) if depth_of(b) < depth_of(a)]
    assert upward == []


@pytest.mark.parametrize("name", [name for name in MODULES if not name.startswith(("_runtime", "toolkit"))])
def test_every_public_function_of_the_science_has_a_docstring_with_an_example(name):
    module = importlib.import_module(f"relalign.{name}")
    functions = [f for n, f in vars(module).items() if inspect.isfunction(f) and f.__module__ == module.__name__]
    restated_in_a_notebook = ("normalize", "choose_anchors", "similarity")
    public = [f for f in functions if f.__name__[0] not in "_<" and f.__name__ not in restated_in_a_notebook]
    assert [function.__name__ for function in public if ">>>" not in (function.__doc__ or "")] == []


@pytest.mark.parametrize("name", ra.__all__)
def test_every_name_of_the_interface_documents_its_arguments_with_an_example(name):
    function = getattr(ra, name)
    assert ">>>" in function.__doc__
    assert [argument for argument in inspect.signature(function).parameters if argument not in function.__doc__] == []
