"""Which columns are not channels, and what the time and trial columns say."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from relalign.data.readers.cells import Numbers, is_missing, is_number
from relalign.errors import InputError

UNIT = r"[mμun]?s|m?secs?|(milli|micro)?seconds?|min|minutes?|h|hours?|days?|utc"
COUNTER = r"( ?(id|idx|index|no|nr|num|number|name|label))?"
ROLES = {
    "time": rf"(elapsed )?(times?|time ?stamps?|date ?time)( ?(in )?({UNIT}))?|t( ({UNIT}))?|seconds",
    "date": r"dates?",
    "step": rf"(time ?)?(steps?|frame){COUNTER}|time ?(index|point)",
    "trial": rf"(trials?|trajectory|traj|episode|run|groups?){COUNTER}",
    "index": rf"unnamed 0( \d)?|index|idx|id|(row|sample){COUNTER}",
}
DATE = re.compile(r"\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{2,4}|\d{4}/\d\d?/\d|\d\d?:\d\d|\d+ days")


def role(name: str) -> str | None:
    """What a column's name says that it holds, in any letter case and with or without a unit."""
    name = re.sub(r"[(\[].*[)\]]", "", unicodedata.normalize("NFKC", name)).lower()
    words = " ".join(re.findall(r"[^\W_]+", name))
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, words)), None)


def assign_roles(names: Sequence[str] | None, rows: Sequence[Sequence[str]]) -> dict[int, str]:
    """The role of each column that is not a channel, from its name and its first few cells."""
    roles = {}
    for j, cells in enumerate(zip(*rows, strict=True)):
        name = names[j] if names else ""
        fractional = any(is_number(cell) and re.search(r"[.,]\d*[1-9]", cell) for cell in cells)
        if not name and not any(cells):
            roles[j] = "empty"
        elif role(name) in (None, "index") and DATE.match(cells[0]):
            roles[j] = "time"
        elif names and not name and j == 0:  # pandas' index, which may hold the times
            roles[j] = "time" if fractional else "index"
        elif (named := role(name)) in ("index", "step", "trial") and _measured(cells):
            raise InputError(f"column {name!r} holds fractions, not labels; rename it if it is a channel")
        elif named:
            roles[j] = named

    def having(wanted: str) -> list[int]:
        return [j for j in roles if roles[j] == wanted]

    if names and (len(having("time")) > 1 or having("date")):  # beside a clock, T is a temperature
        roles = {j: r for j, r in roles.items() if not re.match(r"T\b", names[j])}
    for j in having("step"):
        roles[j] = "index" if having("time") or having("date") else "time"
    for single in ("time", "date", "trial"):
        if len(both := having(single)) > 1:
            first, second = (repr(names[j]) if names and names[j] else j + 1 for j in both[:2])
            raise InputError(f"columns {first} and {second} both look like the {single}; remove or rename one")
    return roles


def _measured(cells: Sequence[str]) -> bool:
    """Whether most cells are different fractions, as a channel's are and labels are not."""
    fractions = {cell for cell in cells if is_number(cell) and _float_or_nan(cell) % 1 > 0}
    return len(fractions) > 0.5 * len(cells)


def _float_or_nan(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan


def parse_labels(cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
    """Trial labels as text, with 1 and 1.0 the same label."""
    spelled: dict[str, str] = {}
    for cell, line in zip(cells, lines, strict=True):
        if cell not in spelled:
            if is_missing(cell) and not re.fullmatch(r"#\d+", cell):
                raise InputError(f"line {line} has no trial label; give every row one")
            whole = is_number(cell) and not cell.isdigit() and _float_or_nan(cell).is_integer()
            spelled[cell] = str(int(_float_or_nan(cell))) if whole else cell
    labels = [spelled[cell] for cell in cells]
    usual: dict[str, str] = {}
    for label, rows in Counter(labels).most_common():
        like = usual.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if like != label and rows == 1:
            line = lines[labels.index(label)]
            raise InputError(f"line {line} has the trial {label!r} and others {like!r}; spell it one way")
    return np.array(labels)


def parse_times(cells: Sequence[str], lines: Sequence[int], column: str, numbers: Numbers) -> np.ndarray:
    """Numbers as they are; dates and clock times in seconds."""
    if is_missing(cells[0]) or is_number(cells[0]) and not DATE.match(cells[0]):
        return np.array([numbers.parse([c], line, [column])[0] for c, line in zip(cells, lines, strict=True)])
    readings = _date_readings(pd.Series(cells).str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True))
    complete = [times for times in readings if not np.isnan(times).any()]
    if not complete:
        row = max(int(np.isnan(times).argmax()) for times in readings)
        raise InputError(
            f"line {lines[row]}, column {column} is {cells[row][:40]!r}, not a time; "
            "write every time as a number or as 2024-01-31 12:00:00"
        )
    if any(not np.allclose(np.diff(times), np.diff(complete[0]), atol=1e-6) for times in complete):
        raise InputError(
            f"{cells[0]!r} in line {lines[0]} may have the day or the month first; write dates as 2024-01-31"
        )
    return complete[0]


def _date_readings(cells: pd.Series) -> list[np.ndarray]:
    """The seconds under each format that the first cell allows, with NaN where a cell does not fit it."""
    first = cells.iloc[0]
    if re.fullmatch(r"(\d+ days? )?\d+:\d\d(:\d\d(\.\d+)?)?|\d+ days?", first):
        clock = cells.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
        return [pd.to_timedelta(clock, errors="coerce").dt.total_seconds().to_numpy()]
    with warnings.catch_warnings(action="ignore"):
        if re.match(r"\d{4}[-/]\d", first):
            formats = ["ISO8601"]
        else:
            orders = [True] if re.match(r"\d\d?\.", first) else [True, False]  # 01.02.2024 is in February
            formats = [guess_datetime_format(first, dayfirst=order) or "ISO8601" for order in orders]
        dates = [pd.to_datetime(cells, format=form, utc=True, errors="coerce") for form in formats]
    return [((d - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(seconds=1)).to_numpy() for d in dates]
