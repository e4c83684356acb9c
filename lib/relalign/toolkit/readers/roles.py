"""Which columns are bookkeeping. Values decide, a name helps where they cannot, and the user overrules both."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from relalign.toolkit.readers.times import DATE, UNIT, even_step

COUNTER = r"( ?(id|idx|index|no|nr|num|number|name|label))?"
NAMES = {
    "time": rf"(elapsed )?(times?|time ?stamps?|date ?time|dates?)( ?(in )?({UNIT}))?|t( ({UNIT}))?|seconds",
    "step": rf"(time ?)?(steps?|frame){COUNTER}|time ?(index|point)",
    "trial": rf"(trials?|trajectory|traj|episode|run|groups?){COUNTER}",
    "index": rf"unnamed 0( \d)?|index|idx|id|(row|sample){COUNTER}",
}
HEAD = 300  # rows that are looked at before a whole column is


def role(name: Any) -> str | None:
    """What a column's name says that it holds, in any letter case and with or without a unit."""
    name = re.sub(r"[(\[].*[)\]]", "", unicodedata.normalize("NFKC", str(name))).lower()
    words = " ".join(re.findall(r"[^\W_]+", name))
    return next((role for role, pattern in NAMES.items() if re.fullmatch(pattern, words)), None)


def suspects(head: np.ndarray) -> np.ndarray:
    """Which columns of an array's first rows are worth judging one by one."""
    steps = np.diff(head, axis=0, prepend=head[:1])
    one_way = np.maximum((steps >= 0).mean(0), (steps <= 0).mean(0)) > 0.7
    return np.flatnonzero(one_way | (head == np.round(head)).all(0) | (np.arange(head.shape[1]) < 4))


def judge(x: np.ndarray) -> str | None:
    """By values alone. They count, in any order: "index" in steps of 1, "time" in others, "date" as in 20240131.

    Or whole numbers are constant within blocks: "block" if each has one, else "steps". Or they only keep "rising".
    """
    if len(x) < 8 or not np.isfinite(x).all():
        return None
    whole, steps, ordered = (x == np.round(x)).all(), np.diff(x), np.unique(x)
    if whole and _is_date(ordered):
        return "date"
    for counted in [x, ordered] if len(ordered) == len(x) else [x]:
        if step := _usual_step(counted):
            return "index" if whole and abs(step) == 1 else "time"
    lengths = np.diff([0, *np.flatnonzero(steps) + 1, len(x)])
    if whole and 3 * len(lengths) <= len(x) and lengths[1:-1].min(initial=3) >= 3 and lengths.max() < 0.95 * len(x):
        return "block" if len(lengths) == len(ordered) else "steps"
    return "rising" if len(x) >= 30 and (steps > 0).all() else None


def _usual_step(x: np.ndarray) -> float:
    """The step of a counter or a clock, which may jump or start again; 0 for anything else."""
    if not (usual := np.median(steps := np.diff(x))):
        return 0
    off = np.abs(steps / usual - 1)
    counts = np.mean(off < 0.02) >= 0.7 and np.mean((off >= 0.02) & (off < 0.9)) < 0.02
    return usual if counts or (steps > 0).all() and np.isfinite(even_step(x)) else 0


def _is_date(x: np.ndarray) -> bool:
    """Different whole numbers, in order, that are all days as in 20240131, or months as in 202401."""
    days = x[0] >= 1e7 and x[-1] < 2.3e7
    months = (x // 100 if days else x) % 100
    valid = ((months >= 1) & (months <= 12)).all() and (not days or ((x % 100 >= 1) & (x % 100 <= 31)).all())
    return bool(len(x) >= 8 and valid and (days or x[0] >= 1e5 and x[-1] < 2.3e5 and np.ptp(x) > 100))


def guess(name: Any, column: pd.Series, by_values: bool = True) -> str | None:
    """A column's role, or None for a channel. Text that is no bookkeeping is "text"."""
    named = "index" if name == "" else role(name)
    if column.dtype.kind in "mM":
        return "date"
    if column.dtype.kind not in "biuf":
        if named in ("time", "step") or named != "trial" and DATE.match(column.iloc[0]):
            return "date"
        if named == "trial" or 3 * (column != column.shift()).sum() <= len(column):
            return "trial" if named == "trial" else "block"
        return "index" if named or len(column) > 2 and column.is_unique else "text"
    x = column.to_numpy(float, na_value=np.nan)
    found, head = judge(x) if by_values or named else None, x[:HEAD]
    measured = len(np.unique(head[head > np.floor(head)])) > 0.5 * len(
        head
    )  # as a channel's values are, and labels are not
    runs_on = found in ("index", "time", "date", "rising") or (np.diff(x) >= 0).mean() > 0.8 if len(x) > 1 else True
    if not named or found == "date" and named != "trial":
        return found
    if named == "time":
        return "time" if runs_on or len(str(name).partition(" ")[0]) > 1 or found else None  # T may be a temperature
    if measured:
        return "time" if runs_on and named != "trial" else None
    return "block" if named == "index" and found == "block" else named
