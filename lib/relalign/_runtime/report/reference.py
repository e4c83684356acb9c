"""The API reference, which Sphinx's autodoc writes from the docstrings."""

from itertools import groupby

import relalign
from relalign._runtime import notebooks
from relalign._runtime.report.pages import Page

PART = "API reference"
NOT_SCIENCE = ("_runtime", "toolkit", "__init__", "__main__")

RESULTS = [  # what the functions of `ra` return
    "relalign.toolkit.comparison.result.Comparison",
    "relalign.toolkit.readers.table.Table",
    "relalign.ablation.result.Ablation",
    "relalign.grid.Run",
    "relalign.systems.dataset.Dataset",
]
FOR_NOTEBOOKS = {  # the rest of the interface in docs/architecture.md, and where each is defined
    "relalign.study.Study": "relalign.study.study.Study",
    "relalign.study.define": "relalign.study.define",
    "relalign.training.Job": "relalign.training.Job",
    "relalign.models.Config": "relalign.models.config.Config",
    "relalign.grid.train": "relalign.grid.train",
    "relalign.grid.Run": "relalign.grid.Run",
    "relalign.errors.InputError": "relalign.errors.InputError",
}


def reference_pages() -> list[Page]:
    """A page for the public interface, then one for each module or package of the science."""
    pages = [_interface_page()]
    for name, modules in groupby(_science_modules(), key=lambda module: module.split(".")[1]):
        blocks = []
        for module in modules:
            name_in_package = module.removeprefix(f"relalign.{name}").lstrip(".")
            heading = _heading(name_in_package, "-") if name_in_package else _heading(module, "=")
            blocks += [heading, _members_of(module)]
        pages.append(Page(f"api/{name}.rst", "\n\n".join(blocks) + "\n", part=PART, label=name))
    return pages


def _interface_page() -> Page:
    blocks = [
        _heading("The public interface", "="),
        "What is on this page is kept working in every release. The functions follow ``import relalign as ra``.",
        "The modules on the next pages serve the notebooks, and may change with them.",
    ]
    for name in sorted(relalign.__all__):
        blocks += [_heading(f"ra.{name}", "-"), f".. autofunction:: relalign.{name}"]

    blocks.append(_heading("What they return", "-"))
    blocks.append("\n".join(f"- :py:class:`~{name}`" for name in RESULTS))
    for name in RESULTS:
        if name.split(".")[1] in NOT_SCIENCE:  # so no other page has it
            blocks.append(f".. autoclass:: {name}\n   :members:")

    blocks.append(_heading("For notebooks and scripts", "-"))
    blocks.append("\n".join(f"- :py:obj:`{name} <{home}>`" for name, home in FOR_NOTEBOOKS.items()))
    return Page("api/interface.rst", "\n\n".join(blocks) + "\n", part=PART)


def _science_modules() -> list[str]:
    """Such as "relalign.models.esn". Each package comes just before its modules."""
    modules = []
    for file in notebooks.PACKAGE.rglob("*.py"):
        parts = file.relative_to(notebooks.PACKAGE).with_suffix("").parts
        if parts[0] not in NOT_SCIENCE and all(part.isidentifier() for part in parts):
            modules.append(".".join(["relalign", *parts]).removesuffix(".__init__"))
    return sorted(modules)


def _members_of(module: str) -> str:
    """Each name is shown where it is defined, and not again in a package that passes it on."""
    return f".. automodule:: {module}\n   :members:\n   :ignore-module-all:"


def _heading(title: str, underline: str) -> str:
    return f"{title}\n{underline * len(title)}"
