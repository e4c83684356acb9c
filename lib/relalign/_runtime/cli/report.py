"""`--report`: the site of the study in a folder, or if it holds none, that of the published study."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from relalign._runtime import notebooks
from relalign._runtime.cli.runner import locked
from relalign._runtime.report import contents
from relalign._runtime.report.checking import broken_links
from relalign._runtime.report.pages import Site
from relalign._runtime.report.placing import check_place, place
from relalign._runtime.results.folder import Folder
from relalign.errors import InputError

EXTRA = ("myst_nb", "sphinx_book_theme", "sphinx-mathjax-offline")  # the modules that it installs


def check(root: Path) -> None:
    """Refuse before a run what would fail after it."""
    if not all(map(find_spec, EXTRA)):
        raise InputError('--report needs the extra "report"; in a clone of relalign, run pip install ".[report]"')
    check_place(root / "report")


def write(root: Path) -> bool:
    """Write the site to `root`/report, and name its faults. Gives False if the published site has any.

    A study's notebooks cannot be mended without running them again, so there a fault is only a warning.
    """
    from relalign._runtime.report.building import build  # it needs the extra

    folder = Folder(root)
    if not _holds_a_study(folder.record()) and notebooks.CHECKOUT is None:
        raise InputError(
            f"{root} holds no study, and the published one is only in a clone; give --out a study's folder"
        )

    with locked(root), tempfile.TemporaryDirectory() as scratch:
        site = _choose_site(folder)
        html, warnings = build(site, Path(scratch).resolve())
        faults = warnings + broken_links(html)
        place(html, root / "report")

    for fault in faults:
        print(fault, file=sys.stderr)
    print(f"open {root / 'report' / 'index.html'} in a browser")
    return not (faults and site.is_published)


def _choose_site(folder: Folder) -> Site:
    record = folder.record()
    if _holds_a_study(record):
        print(f"building the site of the study in {folder.root} ...", flush=True)
        return contents.study_site(folder, record)
    print(f"building the site of the published study, since {folder.root} holds no other ...", flush=True)
    return contents.published_site(notebooks.FOLDER.parent)


def _holds_a_study(record: dict) -> bool:
    """Figures alone are the published ones, from --redraw."""
    return any(file.startswith(("tables/", "notebooks/")) for file in record["files"])
