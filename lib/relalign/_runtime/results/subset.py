"""Reading some of a study's systems, models or seeds, and refusing those that it lacks."""

import pandas as pd

from relalign._runtime import notebooks
from relalign._runtime.results.folder import SWEEP, ancestors, basis_of
from relalign.errors import InputError
from relalign.toolkit.sources import source_name

MODEL_COLUMNS = ("model", "a", "b")


def refuse_what_is_lacking(file: str, record: dict, wanted: dict) -> None:
    """`wanted` holds any of the settings systems, models and seeds."""
    made = basis_of(record, file)["grid"]
    lacking = [f"the system {name}" for name in _system_names(wanted) if name not in _system_names(made)]
    lacking += [f"the model {name}" for name in wanted.get("models", ()) if name not in made["models"]]
    if file != SWEEP and made["seeds"] and wanted.get("seeds", 0) > made["seeds"]:  # the sweep has a seed of its own
        lacking.append(f"{wanted['seeds']} seeds, but with {made['seeds']}")
    if lacking:
        fix = f"{notebooks.advice_to_make(file)} with the same settings, or ask for what the study has"
        raise InputError(f"{file} was not made with {lacking[0]}; {fix}")


def narrow_table(table: pd.DataFrame, file: str, record: dict, wanted: dict) -> pd.DataFrame:
    """Drop the rows of the systems, models and seeds that the table was made with, but that are not wanted."""
    is_from_the_sweep = SWEEP in ancestors(record, file)
    if file != SWEEP and not is_from_the_sweep:
        return table
    made = basis_of(record, file)["grid"]
    again = f"{notebooks.advice_to_make(file)} with the same systems, models and seeds"

    keep = pd.Series(True, table.index)
    if "systems" in wanted and "system" in table:
        keep &= ~table.system.isin(set(_system_names(made)) - set(_system_names(wanted)))
    if "models" in wanted:
        for column in table.columns.intersection(MODEL_COLUMNS):
            keep &= ~table[column].isin(set(made["models"]) - set(wanted["models"]))
    if is_from_the_sweep and "seeds" in wanted and wanted["seeds"] < (made["seeds"] or 0):
        if "seed" not in table:
            raise InputError(f"{file} sums up {made['seeds']} seeds, not {wanted['seeds']}; {again}")
        keep &= table.seed < wanted["seeds"]

    if keep.all():
        return table
    if not keep.any():
        raise InputError(f"{file} has no rows for these systems and models; {again}")
    return table[keep].reset_index(drop=True)


def _system_names(grid: dict) -> list[str]:
    return [source_name(source) for source in grid.get("systems", ())]
