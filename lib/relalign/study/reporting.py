"""Putting a table of runs into words. Diverged runs keep their rows in a table, are counted, and enter no mean."""

import textwrap

import numpy as np
import pandas as pd

from relalign.stats import interval_text, verdict
from relalign.study import plots


def say(*sentences: str) -> None:
    """Print one paragraph of a conclusion, wrapped to the width of a notebook.

    Args:
        *sentences: its pieces, which are joined by spaces.

    Example:
        >>> say("The error falls.", "The alignment does not.")
        The error falls. The alignment does not.
    """
    print(textwrap.fill(" ".join(sentences), 110, subsequent_indent="    "))


def diverged_note(table: pd.DataFrame, what: str = "runs here diverged") -> str:
    """Count the rows of diverged runs, for the corner of a figure or the start of a conclusion.

    Args:
        table: has the column `diverged`.
        what: the words after the count.

    Returns:
        Such as "1 of 20 runs here diverged".

    Example:
        >>> diverged_note(pd.DataFrame({"diverged": [True, False, False]}))
        '1 of 3 runs here diverged'
    """
    return f"{int(table.diverged.sum())} of {len(table)} {what}"


def blank_diverged(table: pd.DataFrame, setting: str = "") -> pd.DataFrame:
    """Replace the scores of diverged runs by NaN, which means and intervals leave out.

    Args:
        table: has the column `diverged`. Every column of floats counts as a score.
        setting: a column of floats that is no score, such as the level of noise, and so is kept.

    Returns:
        A table with the same rows and columns.

    Example:
        >>> runs = pd.DataFrame({"noise": [0.1, 0.2], "test_mse": [0.5, 1e9], "diverged": [False, True]})
        >>> blank_diverged(runs, "noise")
           noise  test_mse  diverged
        0    0.1       0.5     False
        1    0.2       NaN      True
    """
    scores = table.select_dtypes("float").columns.difference([setting])
    return table.assign(**{column: table[column].mask(table.diverged) for column in scores})


def report_sweep(table: pd.DataFrame, setting: str, start: float = -np.inf) -> None:
    """Print how each model's error and alignment change over a sweep, and at which levels it beats its controls.

    Args:
        table: the rows of `controls.with_controls` at every level of the sweep.
        setting: the column that holds the level.
        start: the change is reported from the lowest level at or above this, to the highest. A level at which all
            of a model's runs diverged is passed over.

    Example:
        >>> from relalign.study import Study
        >>> report_sweep(Study().table("noise"), "noise")  # doctest: +ELLIPSIS
        Lorenz: ... runs here diverged.
        - MLP. From noise = 0 to 0.8 its error is multiplied by ...
    """
    for system, system_runs in blank_diverged(table, setting).groupby("system", sort=False):
        say(f"{plots.label(system)}: {diverged_note(system_runs)}.")
        for model, model_runs in system_runs.groupby("model", sort=False):
            by_seed = model_runs.pivot(index="seed", columns=setting)  # each score: (seeds, levels)
            log_error = np.log(by_seed.test_mse)
            against_persistence = _verdicts_by_level(log_error - np.log(by_seed.persistence_mse))
            against_linear = _verdicts_by_level(log_error - np.log(by_seed.linear_mse))
            against_untrained = _verdicts_by_level(by_seed.alignment_true - by_seed.alignment_untrained)
            say(
                f"- {plots.label(model)}.",
                *_change_over_levels(log_error, by_seed.alignment_true, setting, start),
                f"Against persistence its error is {against_persistence};",
                f"against the linear forecast, {against_linear}.",
                f"Against the untrained model its alignment is {against_untrained}.",
            )


def _change_over_levels(log_error: pd.DataFrame, alignment: pd.DataFrame, setting: str, start: float) -> list[str]:
    """A sentence that compares the first and the last level, paired by seed. With under two levels there is none."""
    levels = [level for level in log_error if level >= start and log_error[level].notna().any()]
    if len(levels) < 2:
        return []
    first, last = levels[0], levels[-1]
    log_ratio = log_error[last] - log_error[first]
    shift = alignment[last] - alignment[first]
    return [
        f"From {setting} = {first:g} to {last:g} its error is multiplied by {interval_text(log_ratio, log=True)}",
        f"({verdict(log_ratio)}), and its alignment changes by {interval_text(shift)} ({verdict(shift)}).",
    ]


def _verdicts_by_level(differences: pd.DataFrame) -> str:
    """Judge each column of a (seeds, levels) table, as in "lower at 0, 0.1 and undecided at 0.5"."""
    levels_by_verdict: dict[str, list[str]] = {}
    for level in differences:
        levels_by_verdict.setdefault(verdict(differences[level]), []).append(f"{level:g}")
    if len(levels_by_verdict) == 1:
        [only_verdict] = levels_by_verdict
        return f"{only_verdict} at every level"
    return " and ".join(f"{word} at {', '.join(levels)}" for word, levels in levels_by_verdict.items())
