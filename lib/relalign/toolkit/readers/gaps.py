"""Rows that hold no data: missing values, the marks that stand for them, jumps in time, and padding."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers import rows, times
from relalign.toolkit.readers.request import Request
from relalign.toolkit.readers.table import Table, count

SMALLEST_MARK = 9  # in size; below it, an isolated value is more often a pulse, or the 0 of a machine at rest


def fix_for_missing(request: Request) -> str:
    """What a message advises for a missing value."""
    return f"fill it in, or end a trial at each gap with {request.call(gaps='split')}"


def without_gaps(table: Table) -> Table:
    """Leave out what the user has called padding or missing, and a table's padding. Refuse other rows without data."""
    request = table.request
    all_rows = table.rows
    if request.missing is not None:
        is_missing = np.isin(table.values, np.asarray(request.missing, table.values.dtype))
        table = replace(table, values=np.where(is_missing, np.nan, table.values))
    if request.padding is not None:
        table = _without_padding(table, request.padding)
    if request.gaps == "split":
        table = _split_at_gaps(table)
    else:
        _check_finite(table)

    # An array is data, whatever it holds. Only a recording, or a score, can show that it is not.
    if not table.is_array and not request.raw:
        ordered = rows.in_order(table)
        filler = padding_of(ordered.values, rows.trial_numbers(ordered))
        table = table if filler is None else _without_padding(table, filler)
        check_no_marks(table)
    if len(table.rows) < len(all_rows) and (np.diff(table.rows) > 0).all():
        table = replace(table, is_kept=np.isin(all_rows, table.rows))
    return table


def check_recording(table: Table) -> None:
    """Refuse an array that seems to be padded, or to hold marks for missing values. Tables are checked as read."""
    if table.is_array and not table.request.raw and not table.differenced:
        try:
            check_no_padding(table, rows.trial_numbers(table))
            check_no_marks(table)
        except InputError as error:
            raise InputError(f"{table.name}: {error}") from None


def _check_finite(table: Table) -> None:
    fix = fix_for_missing(table.request)
    if table.time is not None and not np.isfinite(table.time).all():
        raise InputError(f"{table.where(np.isfinite(table.time).argmin())} has no time; {fix}")
    if not np.isfinite([table.values.min(), table.values.max()]).all():  # these need no copy of the values
        is_missing = ~np.isfinite(table.values)
        indices = np.flatnonzero(is_missing.any(axis=1))
        place = f"{table.where(*indices)}, {table.column(is_missing[indices[0]].argmax())}"
        raise InputError(f"there is a NaN or an infinity in {place}; {fix}")


def _split_at_gaps(table: Table) -> Table:
    """Leave out the rows with a missing value, and start a new trial after each, and after each jump in time."""
    row_count = len(table.values)
    if table.time is not None:
        table = table.take(np.flatnonzero(np.isfinite(table.time)))
    is_complete = np.isfinite(table.values).all(axis=1)
    if not is_complete.any():
        emptiest = table.column(np.isfinite(table.values).sum(axis=0).argmin())
        raise InputError(f"every row has a missing value, most in {emptiest}; choose the others with columns=[...]")

    table = rows.in_order(table)
    is_complete = np.isfinite(table.values).all(axis=1)
    pieces = []  # for each row, the number of its stretch within its trial
    for trial in rows.trials_of(replace(table, values=is_complete[:, None])):
        follows_gap = _jumps(trial) | ~trial.values[:-1, 0]
        pieces.append(np.cumsum([1, *(follows_gap & trial.values[1:, 0])]))
    split = replace(table, trial=rows.nested(table.trial, np.concatenate(pieces))).take(np.flatnonzero(is_complete))

    trial_count = rows.trial_numbers(split).max() + 1
    left_out = row_count - len(split.values)
    if not left_out and trial_count == rows.trial_numbers(table).max() + 1:
        return table
    remark = f"split at gaps into {count(trial_count, 'trial')}, without {count(left_out, 'row')} with missing values"
    return replace(split, shape=()).remarking(remark)


def _jumps(trial: Table) -> Array:
    """(T - 1,): which steps are longer than the usual one. Without a clock, a line that was passed over is a jump."""
    clock = rows.clock(trial)
    if clock is None:
        clock = trial.rows
    elif trial.time_kind == "dates":
        clock, _, _ = times.on_calendar(clock)
    steps = np.diff(clock)
    usual_step = np.quantile(steps, 0.5, method="lower") if len(steps) else 0
    return steps > 1.5 * usual_step


def padding_of(values: Array, trials: Array) -> float | None:
    """For rows in order: the number that fills whole rows at the ends of trials, as if to make their lengths equal.

    Example:
        >>> padding_of(np.array([[3, 1], [0, 0], [0, 0], [4, 1], [5, 9], [2, 6]]), trials=np.array([0, 0, 0, 1, 1, 1]))
        0.0
    """
    if trials[-1] == trials[0]:
        return None
    least = values.min(axis=1)
    is_blank = (least == values.max(axis=1)) & ((least == 0) | (values.shape[1] >= 3))
    if is_blank.sum() < 2:
        return None
    filler = pd.Series(least[is_blank]).mode()[0]
    is_blank &= least == filler

    data_by_trial = pd.Series(~is_blank).groupby(trials)
    data_so_far = data_by_trial.cumsum().to_numpy()
    lengths = data_by_trial.transform("sum").to_numpy()
    is_at_an_end = (data_so_far == 0) | (data_so_far == lengths)
    # Trials that all start or end at rest have equally many such rows. Padding gives the short ones more.
    blank_counts_differ = pd.Series(is_blank).groupby(trials).sum().nunique() > 1
    lengths_differ = 0 < lengths.min() < lengths.max()
    return float(filler) if is_at_an_end[is_blank].all() and lengths_differ and blank_counts_differ else None


def check_no_padding(table: Table, trials: Array) -> None:
    """Refuse a table, with its rows in order, whose trials seem to be padded."""
    filler = padding_of(table.values, trials)
    if filler is not None:
        shown = float(f"{filler:.7g}")
        readings: dict[str, dict] = {"to leave them out": {"padding": shown}, "if they are data": {"raw": True}}
        raise table.request.ambiguous(f"the trials end in rows that hold only {filler:g}, like padding", readings)


def _without_padding(table: Table, filler: float) -> Table:
    is_filler = np.isclose(table.values, filler, rtol=1e-6, atol=0, equal_nan=True)
    is_kept = ~is_filler.all(axis=1)
    if not is_kept.any():
        raise InputError(f"every row holds only {filler:g}; give another number as padding")
    remark = f"left out {count(int((~is_kept).sum()), 'row')} of {filler:g} that pad the trials"
    return table.take(np.flatnonzero(is_kept)).remarking(remark)


def check_no_marks(table: Table) -> None:
    """Refuse values that lie so far from all others in their column that they may stand for missing ones."""
    for j, x in enumerate(table.values.T if len(table.values) >= 20 else []):
        distinct, counts = np.unique(x, return_counts=True)
        lowest = _isolated_count(distinct.astype(float), counts)
        highest = _isolated_count(-distinct[::-1].astype(float), counts[::-1])
        marks = [*distinct[:lowest], *distinct[len(distinct) - highest :]]
        if marks:
            place = f"{table.where(*np.flatnonzero(np.isin(x, marks)))}, {table.column(j)}"
            shown = " or ".join(f"{mark:g}" for mark in marks)
            missing = [float(str(mark)) for mark in marks] + np.ravel(table.request.missing or []).tolist()
            readings: dict[str, dict] = {"to end a trial at each": {"missing": missing, "gaps": "split"}}
            readings["if it is data"] = {"raw": True}
            problem = f"{place} is {shown}, far from all else, like a mark for a missing value"
            raise table.request.ambiguous(problem, readings)


def _isolated_count(distinct: Array, counts: Array) -> int:
    """How many of the lowest of these sorted values, at most three, lie far below the range of all the others."""
    for n in (3, 2, 1):
        others = distinct[n:]
        if len(others) < 2 or counts[:n].sum() >= counts.sum() / 2 or abs(distinct[n - 1]) < SMALLEST_MARK:
            continue
        reach = np.ptp(others) if len(others) >= 15 else np.ptp(others) + 10  # a few values say little of the range
        # The tail of a measurement may be long, but it neither repeats itself nor has the only value of its sign.
        is_suspect = counts[:n].max() > 1 or distinct[n - 1] < 0 <= others[0]
        if others[0] - distinct[n - 1] > (2 if is_suspect else 10) * reach:
            return n
    return 0
