"""The rows of a table: their order, and those that hold no data."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers.table import Table, count


def codes(trial: np.ndarray | None, N: int) -> np.ndarray:
    """(N,): trials numbered in order of appearance."""
    return np.zeros(N, int) if trial is None else pd.factorize(trial)[0]


def clock(table: Table) -> np.ndarray | None:
    """What orders the rows: their times, or else a counter. Other ids say nothing of order."""
    if table.time is not None or table.ids is None or table.ids.dtype.kind != "f" or table.ids_from == "default":
        return table.time
    steps = np.diff(np.unique(table.ids))
    return table.ids if len(steps) and np.mean(steps == 1) > 0.5 else None


def by_time(time: np.ndarray | None, trials: np.ndarray) -> np.ndarray:
    """The rows by trial and time. They keep their order within a trial if a time is missing or repeated."""
    if time is not None and not np.isnan(time).any():
        order = np.lexsort([time, trials])
        if (np.diff(time[order]).astype(bool) | np.diff(trials[order]).astype(bool)).all():
            return order
    return np.argsort(trials, kind="stable")


def is_reordered(order: np.ndarray, trials: np.ndarray) -> bool:
    return not np.array_equal(order, np.argsort(trials, kind="stable"))


def padding(values: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """For rows in order: which hold one filler, such as 0, to make trials of unequal length equal; and a remark."""
    low, high = values.min(1), values.max(1)
    blank = (low == high) & ((low == 0) | (values.shape[1] >= 3))
    if not blank.any() or blank.all():
        return blank & False, []
    filler = pd.Series(low[blank]).mode()[0]
    blank &= low == filler
    filled = pd.Series(~blank).groupby(trials)
    before, lengths = filled.cumsum().to_numpy(), filled.transform("sum").to_numpy()
    outer = (before == 0) | (before == lengths)
    if outer[blank].all() and 0 < lengths.min() < lengths.max() and blank.sum() > 1:
        return blank, [
            f"left out {count(int(blank.sum()), 'row')} of {filler:g} that pad the trials; raw=True keeps them"
        ]
    runs = (blank[1:] & blank[:-1]).sum() > 0.7 * blank.sum() and blank.mean() > 0.05
    return blank & False, [f"{blank.sum()} rows hold only {filler:g}; if they are padding, remove them"] * bool(runs)


def check_values(table: Table) -> None:
    """Refuse what is no finite number, and a value that lies so far out that it must stand for a missing one."""
    x = table.values
    low, high = x.min(0), x.max(0)
    if not np.isfinite([low, high]).all():
        row, j = np.unravel_index(np.isfinite(x).argmin(), x.shape)
        place = f"a NaN or an infinity in {table.where(row)}, {table.column(j)}"
        raise InputError(f"there is {place}; fill it in or remove the row")
    for extremes in (low, high) if not table.raw and len(x) >= 20 else ():
        for j in np.flatnonzero(np.abs(extremes) >= 99):
            value, column = float(extremes[j]), x[:, j].astype(float)
            rest = column[column != value]
            nines = re.fullmatch(r"-?(9{3,}(\.9+)?|99\.9+)|-99", f"{value:.7g}")
            if len(rest) > len(x) / 2 and np.abs(rest - value).min() > (2 if nines else 100) * np.ptp(rest) > 0:
                place = f"{table.where((column == value).argmax())}, {table.column(j)} is {value:g}"
                fix = "fill it in or remove the row, or read it with raw=True (ra.read) if it is data"
                raise InputError(f"{place}, far from all else, like a mark for a missing value; {fix}")


def trials_of(table: Table) -> list[Table]:
    """Each trial, in the order of its times and without its padding. What was done is said by the first."""
    trials, time = codes(table.trial, len(table.values)), clock(table)
    order = by_time(time, trials)
    blank, said = padding(table.values[order], trials[order]) if not table.raw else (order < 0, [])
    said += ["the rows were put in the order of their times or ids"] * is_reordered(order, trials)
    order, table = order[~blank], table.saying(*said)
    return [table.take(rows) for rows in np.split(order, np.flatnonzero(np.diff(trials[order])) + 1)]


def joined(tables: list[Table], **changes: Any) -> Table:
    parts = {name: [getattr(table, name) for table in tables] for name in ("values", "rows", "time", "trial", "ids")}
    whole: dict = {name: None if any(x is None for x in own) else np.concatenate(own) for name, own in parts.items()}
    return replace(tables[0], shape=(), **whole | changes)


def differenced(table: Table) -> Table:
    """Each row less the one before it in its trial."""
    steps = [t.take(np.arange(1, len(t.values))).saying(values=np.diff(t.values, axis=0)) for t in trials_of(table)]
    return joined(steps).saying("differenced", differenced=True)
