"""What the corner of a figure says about the results that it shows."""

from collections.abc import Mapping

import pandas as pd

from relalign._runtime.results import basis
from relalign._runtime.results.folder import RUNS, basis_of, table_file
from relalign._runtime.results.stored import Result, StoredResults
from relalign._runtime.results.subset import MODEL_COLUMNS
from relalign.study.controls import caveats


def for_figure(
    results: StoredResults,
    inputs: Mapping[str, Result],
    record: dict,
    with_settings: bool,
    own_score: Mapping[str, str],
) -> tuple[list[str], list[str]]:
    """The phrases for the corner, which describe the first input, and any warnings about the study's recordings."""
    if not inputs:
        return for_study(results, own_score) if with_settings else [], []
    name, first = next(iter(inputs.items()))
    made, phrases = results.basis_and_notes(name, record)
    if not with_settings:
        return phrases, []

    table = first if isinstance(first, pd.DataFrame) else pd.DataFrame()
    phrases += _describe_subset(results, name, first, record)
    phrases += describe(_with_its_own_size(made, table), own_score)
    seeds_of_study = results.wanted_grid().get("seeds", made["grid"]["seeds"])
    phrases.append(counted(_seeds_in(table) or seeds_of_study, "seed"))
    if name == "runs" and table.diverged.any():
        phrases.append(f"{table.diverged.sum()} of {len(table)} final runs diverged (see Figure 7)")

    warnings = []
    if "seed" in table and "system" in table and RUNS in record["files"]:
        runs = results.folder.table("runs", record)
        warnings = caveats(runs[runs.system.isin(table.system)])
    return phrases, warnings


def _seeds_in(table: pd.DataFrame) -> int | None:
    """An experiment may take fewer seeds than its study. A table of runs lists them, and one of effects counts them."""
    if "seed" in table:
        return table.seed.nunique()
    if "seeds" in table:
        return max(table.seeds.dropna().astype(int), default=None)
    return None


def _describe_subset(results: StoredResults, name: str, result: Result, record: dict) -> list[str]:
    """How much of the study a result shows, and where its numbers still rest on what is left out."""
    shown = results.shares_wanted(name, record, of=RUNS)
    left_out_on_reading = results.shares_wanted(name, record)
    remarks = []
    sums_up_models = isinstance(result, pd.DataFrame) and result.columns.intersection(MODEL_COLUMNS).empty
    if "models" in left_out_on_reading and sums_up_models:
        shown.pop("models", None)
        model_count = len(basis_of(record, table_file(name))["grid"]["models"])
        remarks.append(f"computed from {model_count} models, not only those chosen")
    if "systems" in left_out_on_reading and record["files"].get(table_file(name), {}).get("whole"):
        remarks.append("judged together with the systems not shown")
    return [f"subset: {', '.join(shown.values())}", *remarks] if shown else remarks


def for_study(results: StoredResults, own_score: Mapping[str, str]) -> list[str]:
    origin = "published study" if results.folder.published else f"your study in {results.folder.root.name}/"
    shown = results.shares_wanted("runs", results.folder.record())
    subset = [f"subset: {', '.join(shown.values())}"] if shown else []
    return [origin, *subset, *describe(results.basis(), own_score)]


def describe(made: dict, own_score: Mapping[str, str]) -> list[str]:
    """A basis in a few phrases, with the metric or measurement that is used in place of the study's, if any."""
    return basis.describe(made | {"labels": made["labels"] | dict(own_score)})


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def score_name(metric: str, measurement: str) -> str:
    """Such as "alignment", "alignment (cka)" or "alignment (cka of pullback)"."""
    choices = [name for name, papers in [(metric, "cosine"), (measurement, "latent")] if name != papers]
    return f"alignment ({' of '.join(choices)})" if choices else "alignment"


def reference_name(reference: str, runs: pd.DataFrame | None, system: str) -> str:
    """What stands for the true system, in words. `reference` is its label in the basis."""
    delays = 0  # only the runs on a recording have any
    if runs is not None and "delays" in runs:
        delays = int(max(runs.delays[runs.system == system].dropna(), default=0))

    if reference == "state" and delays > 1:
        reference = f"delay:{delays}"
    if reference == "edited":
        return "the edited reference"
    if reference == "future":
        return "the future window"
    if reference == "state":
        return "the observed state" if delays else "the true system"
    return f"a delay embedding of {reference.removeprefix('delay:')} states"


def _with_its_own_size(made: dict, table: pd.DataFrame) -> dict:
    """Runs that record their own window and length, as the survey's do, are described by those."""
    if "max_steps" not in table or table.max_steps.isna().all():
        return made
    run = table.dropna(subset="max_steps").iloc[0]  # the row of a flow that was dropped has no size
    size = {"L": int(run.L), "max_epochs": 1, "steps_per_epoch": int(run.max_steps)}
    return made | {"settings": made["settings"] | size}
