"""From a DataFrame, or the cells of a file, to a `Table`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers import cells, roles
from relalign.toolkit.readers.table import Table, as_text, listing, plain_name
from relalign.toolkit.readers.times import MEAN_MONTH, seconds

REMARKS = {"steps": "is constant within blocks", "rising": "rises in every row"}
SHOWN = {"date": "time", "step": "time", "block": "label"}


@dataclass(frozen=True)
class Choice:
    """What the user has said. A column is given by its name, or by its position from 0; False means none."""

    columns: Any = None
    time: Any = None
    trial: Any = None
    raw: bool = False


class Columns:
    """The columns of one table, by position, on their way to having a role each."""

    def __init__(self, frame: pd.DataFrame, base: Table, header: bool) -> None:
        self.frame, self.base, self.header = frame, base, header
        self.names = [" ".join(str(name).split()) if header else j for j, name in enumerate(frame.columns)]
        self.changed: dict[int, pd.Series] = {}
        self.roles: dict[int, str] = {}
        self.said: list[str] = []

    def __getitem__(self, j: int) -> pd.Series:
        return self.changed[j] if j in self.changed else self.frame.iloc[:, j]

    def title(self, j: int) -> str:
        return f"column {self.names[j]!r}" if self.header and self.names[j] else f"column {j + 1}"

    def having(self, *wanted: str) -> list[int]:
        return [j for j in sorted(self.roles) if self.roles[j] in wanted]

    def named(self, j: int) -> bool:
        return self.header and roles.role(self.names[j]) in ("time", "step")

    def find(self, option: str, given: Any) -> list[int]:
        found = []
        for name in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
            alike = [j for j, own in enumerate(self.names) if str(own).casefold() == str(name).strip().casefold()]
            alike = [j for j in alike if self.names[j] == name] or alike
            if not alike and isinstance(name, int | np.integer) and name is not True and 0 <= name < len(self.names):
                alike = [int(name)]
            if len(alike) != 1:
                known = listing([str(own) for own in self.names if own != ""], 20)
                raise InputError(f"{option} names {name!r}, which is not one of its columns; choose from {known}")
            found += alike
        return found


def to_table(frame: pd.DataFrame, base: Table, choice: Choice, header: bool, separator: str = "") -> Table:
    """`base` has the name and the places of the rows; and the values and the trials, if they came from an array."""
    frame = frame.copy(deep=False)  # shares the data, but the caller's frame keeps its own index
    frame.index = pd.Index(base.rows)
    c = Columns(frame, base, header)

    given = {}  # the positions of the columns that each of the user's options names
    for option, value in {"columns": choice.columns, "time": choice.time, "trial": choice.trial}.items():
        if value is not None and value is not False:
            given[option] = c.find(option, value)

    # An array of floats may have thousands of columns, so only those that could be bookkeeping are examined.
    is_float_array = not header and frame.dtypes.nunique() == 1 and frame.dtypes.iloc[0].kind == "f"
    every_column = list(range(len(c.names)))
    suspects = roles.suspects(frame[: roles.HEAD].to_numpy()) if is_float_array else every_column
    looked_at = sorted({*suspects, *given.get("time", []), *given.get("trial", [])})

    _read_text(c, looked_at, given, separator)
    _assign(c, looked_at, given, choice)
    table = _bookkeeping(c, given, choice)

    channels = given.get("columns") or [j for j in every_column if j not in c.roles]
    if not channels:
        raise InputError(f"no channels beside {listing([*map(c.title, c.roles)])}; add them, or give columns=[...]")
    values = _array_values(c, channels) if is_float_array else _column_values(c, channels)
    names = tuple(plain_name(str(c.names[j])) for j in channels) if header else None

    set_aside = [f"{c.title(j)} ({SHOWN.get(role, role)})" for j, role in sorted(c.roles.items()) if j not in channels]
    if set_aside:
        table = table.saying(f"set aside: {listing(set_aside)}")
    return table.saying(*c.said, values=values, channels=names)


def _array_values(c: Columns, channels: list[int]) -> np.ndarray:
    """(N, k) from a table of floats. An array that the user gave is not copied, since it may fill the memory."""
    came_from_array = c.base.values.size > 0
    values = c.base.values if came_from_array else c.frame.to_numpy(copy=True)  # pandas 3 makes its views read-only
    if channels == list(range(len(c.names))):
        return values
    return values[:, channels]


def _column_values(c: Columns, channels: list[int]) -> np.ndarray:
    """(N, k) from columns of any types; float32 if they all are."""
    columns = []
    for j in channels:
        column = c[j]
        if column.dtype.kind not in "biuf":
            column = cells.to_numbers(as_text(column), c.title(j), c.base.unit)
        columns.append(column)
    dtype = np.float32 if all(column.dtype == np.float32 for column in columns) else np.float64
    return np.column_stack([column.to_numpy(dtype, na_value=np.nan) for column in columns])


def _read_text(c: Columns, looked_at: list[int], given: dict[str, list[int]], separator: str) -> None:
    """Turn the columns of text that hold numbers into numbers. One that the user has left out may hold anything.

    From here on, a column holds numbers, or typed dates, or the text of `as_text`, whose dtype is `object`.
    """
    text_columns = {j for j in looked_at if c[j].dtype.kind not in "biufmM"}
    for j in sorted(text_columns):
        text = as_text(c[j])
        c.changed[j] = text
        last_cell = text.iloc[-1]
        if re.fullmatch("total|sum|mean|average", last_cell, re.I) and (text == last_cell).sum() == 1:
            raise InputError(f"{c.base.where(-1)} is a summary row ({last_cell!r}); remove it")
        has_own_name = c.header and c.names[j] and roles.role(c.names[j]) != "index"
        if (text == "").all() and not has_own_name:
            c.roles[j] = "empty"

    numeric = []
    for j in looked_at:
        is_trial = j in given.get("trial", []) or roles.role(c.names[j]) == "trial"
        if is_trial or j in c.roles:
            continue
        if j not in text_columns or cells.holds_numbers(c[j]):
            numeric.append(j)

    wanted = numeric
    if "columns" in given:
        wanted = [j for j in numeric if j in given["columns"] or j in given.get("time", [])]
    decimal_commas = cells.decimal_commas([c[j] for j in wanted], separator)

    for j in numeric:
        if j not in text_columns:
            continue
        is_id = c.names[j] == "" or roles.role(c.names[j]) == "index"
        must_be_numbers = j in wanted and not is_id  # then `to_numbers` refuses a broken cell, and names it
        if must_be_numbers or c[j].str.fullmatch(cells.NUMBER).all():
            c.changed[j] = cells.to_numbers(c[j], c.title(j), c.base.unit, decimal_commas or j not in wanted)


def _assign(c: Columns, looked_at: list[int], given: dict[str, list[int]], choice: Choice) -> None:
    fixed = {j for own in given.values() for j in own} | set(c.roles)
    found = {j: roles.guess(c.names[j], c[j], not choice.raw) for j in looked_at if j not in fixed}
    numbers = c.frame[: roles.HEAD].select_dtypes("number")
    if not c.header and (numbers % 1 == 0).all(axis=None) and numbers.shape == c.frame[: roles.HEAD].shape:
        found = {j: kind for j, kind in found.items() if kind not in ("block", "steps")}  # counts, or a one-hot code
    clocks = [j for j, kind in found.items() if kind in ("time", "date")]
    found |= {j: None for j in clocks if len(clocks) > 1 and re.match(r"T\b", str(c.names[j]))}  # a temperature
    aside = {j: kind for j, kind in found.items() if kind and kind not in REMARKS}
    by_values = [j for j in aside if c[j].dtype.kind in "biuf" and c.names[j] != "" and not roles.role(c.names[j])]
    if "columns" not in given and len(aside) + len(fixed) == len(c.names) and by_values:
        c.said.append(f"{c.title(by_values[-1])} looks like bookkeeping, but is the only channel")
        del aside[by_values[-1]]
    if "columns" not in given:
        kept = [f"{c.title(j)} {REMARKS[kind]}" for j, kind in found.items() if kind in REMARKS]
        c.said += [f"{listing(kept, 3)}, but is kept as a channel; if it is none, give columns=[...]"] * bool(kept)
    c.roles |= aside | {j: kind for kind in ("time", "trial") for j in given.get(kind, [])}


def _bookkeeping(c: Columns, given: dict[str, list[int]], choice: Choice) -> Table:
    """The time, the trial and the ids of the rows, from the columns that have those roles."""
    time, clock = (None, "") if choice.time is False else _time(c, given.get("time"))
    counters = [j for j in c.having("index") if choice.time is not False]
    best = max(counters, default=None, key=lambda j: (not re.match("$|Unnamed", str(c.names[j])), not _plain(c[j]), j))
    ids = None if best is None else c[best].to_numpy(float if c[best].dtype.kind in "biuf" else str)
    labels = given.get("trial") or ([] if choice.trial is False else c.having("trial", "block"))
    if len(both := c.having("trial")) > 1 and "trial" not in given:
        raise InputError(f"{' and '.join(map(c.title, both[:2]))} both look like the trial; choose one with trial=")

    years = [j for j in c.having("block") if c[j].dtype != object and c[j].between(1000, 2200).all()]
    if years := [j for j in years if np.isin(np.abs(np.diff(c[j])), (0, 1)).all() and "trial" not in given]:
        time, clock, ids = (time, clock, None) if time is not None else (*_year_and_month(c, years[0]), None)
        labels = [j for j in labels if j not in years]
    elif (
        not labels
        and time is not None
        and choice.trial is None
        and (repeats := pd.Series(time).value_counts().max()) > 1
    ):
        others = (j for j in range(len(c.names)) if c.roles.get(j) in (None, "index", "text") and c.header)
        labels = [
            j for j in others if c[j].nunique() == repeats and not pd.DataFrame({0: time, 1: c[j]}).duplicated().any()
        ][:1]
        ids = None if best in labels else ids
    for j in c.having("text"):
        if j not in labels and "columns" not in given:
            cells.to_numbers(c[j], c.title(j), c.base.unit)  # refuses it

    trial = c.base.trial
    for j in labels:
        own, said = cells.to_labels(c[j], c.base.unit)
        trial, c.roles[j] = (
            own if trial is None else np.strings.add(np.strings.add(trial.astype(str), "/"), own),
            "trial",
        )
        c.said += said
    key = time if time is not None else ids if ids is not None and ids.dtype.kind == "f" else None
    back = key[1:][np.diff(key) <= 0] if key is not None and trial is None and choice.trial is None else []
    if key is not None and 0 < 3 * len(back) < len(key) and (back == key[0]).all():
        trial = np.r_[0, np.cumsum(np.diff(key) <= 0)] + 1
        c.said.append(f"the count starts again, so the rows are taken for {len(back) + 1} trials")
    source = "index" if best is None or re.match("$|Unnamed", str(c.names[best])) else "column"
    if ids is None and c.base.ids_from and choice.time is not False:
        ids, source = np.arange(float(len(c.frame))), "default"
    return c.base.saying(time=time, clock=clock, trial=trial, ids=ids, ids_from=source)


def _plain(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" and bool((np.diff(column) == 1).all())


def _time(c: Columns, given: list[int] | None) -> tuple[np.ndarray | None, str]:
    """Dates come first, then a column that is named like a time, then one that only looks like it."""
    dates, clocks = c.having("date"), c.having("time")
    named = [j for j in clocks if c.named(j)]
    chosen = given or dates or named or c.having("step")[:1] or clocks[:1]
    if not chosen:
        return None, ""
    as_text = [c[j].dtype == object for j in chosen]
    if len(chosen) == 2 and all(as_text) and re.match(r"\d\d?:\d\d", c[chosen[1]].iloc[0]):  # a date and a clock
        return seconds(c[chosen[0]] + " " + c[chosen[1]], c.title(chosen[1]), c.base.unit), "dates"
    if len(chosen) > 1 and (given or all(map(c.named, chosen))):
        raise InputError(f"{' and '.join(map(c.title, chosen[:2]))} both look like the time; choose one with time=")
    column, title = c[chosen[0]], c.title(chosen[0])
    if column.dtype.kind not in "biuf":
        return seconds(column, title, c.base.unit), "dates"
    if not (finite := np.isfinite(x := column.to_numpy(float, na_value=np.nan))).all():
        raise InputError(f"{c.base.where(finite.argmin())}, {title} has no time; fill it in or remove the row")
    if roles.judge(x) == "date":
        return seconds(column.astype(int).astype(str), title, c.base.unit), "dates"
    return x, "named" if given or c.named(chosen[0]) else "guessed"


def _year_and_month(c: Columns, year: int) -> tuple[np.ndarray | None, str]:
    """A column of years marks no trials. With its months or quarters, and perhaps days, it gives the time."""
    parts = [
        j for j in range(year + 1, min(year + 3, len(c.names))) if c[j].dtype.kind in "iuf" and (c[j] % 1 == 0).all()
    ]
    if not parts or c[parts[0]].min() != 1 or (per_year := c[parts[0]].max()) not in (4, 12):
        return None, ""
    months = 12 * (c[year] - 1970) + (c[parts[0]] - 1) * 12 / per_year
    days = parts[1:] if not months.is_unique else []
    c.roles |= dict.fromkeys([year, parts[0], *days], "time")
    if not days:
        return MEAN_MONTH * months.to_numpy(float), "dates"
    stamps = pd.to_datetime({"year": c[year], "month": c[parts[0]], "day": c[days[0]]}, errors="coerce")
    return seconds(stamps, c.title(days[0]), c.base.unit), "dates"
