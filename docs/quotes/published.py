"""Read the published study: its tables, its parameters, and the notebooks' statistics of those tables."""

import ast
import functools
import json
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from relalign._runtime import notebooks
from relalign._runtime.results.recipe import is_definition

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "figures" / "data"
AUTHORS_RATE = 0.001  # the median of their tuned learning rates: see docs/protocol.md
ROUNDING = 1e-6  # of a forecast in float32


def table(name: str) -> pd.DataFrame:
    """The published table of that name."""
    return pd.read_csv(DATA / f"{name}.csv")


def provenance() -> dict:
    """The record of the published study, with its `profile` and `parameters`."""
    return json.loads((DATA / "provenance.json").read_bytes())


def networks(name: str) -> pd.DataFrame:
    """A table's gradient-trained runs that did not diverge.

    The added column `change` is what training did to a run's alignment with the true system.
    """
    runs = table(name).query("model != 'esn' and not diverged")
    return runs.assign(change=runs.alignment_true - runs.alignment_untrained)


def at_both_rates(method: str = "study") -> pd.DataFrame:
    """The mean scores of the first seeds' runs, by kind of rate ("tuned" or "fixed") and system."""
    runs = table("choice_runs")
    return runs[runs.method == method].groupby(["rate", "system"], sort=False).mean(numeric_only=True)


def verdicts_by_condition() -> pd.DataFrame:
    """Notebook 08c's verdicts on Lorenz, with a row for each of the paper's claims and a column for each condition."""
    claims = table("differences").query("scope != 'ours'")
    return claims.pivot(index="claim", columns="condition", values="verdict")


def link_with_error() -> pd.DataFrame:
    """Notebook 08c's correlation of alignment and error on Lorenz, by condition and reading of the ESN's latent."""
    return notebook("08c").link_with_error(table("difference_runs"), table("protocol"), "lorenz")


@functools.cache
def notebook(number: str) -> SimpleNamespace:
    """`notebook("08")` gives that notebook's imports, functions, classes and CONSTANTS, without running it."""
    path = notebooks.find()[number].path.with_suffix(".py")
    module = ast.parse(path.read_text(encoding="utf-8"))
    module.body = [node for node in module.body if is_definition(node)]
    names = {"__name__": "__main__"}
    exec(compile(module, str(path), "exec"), names)
    return SimpleNamespace(**names)
