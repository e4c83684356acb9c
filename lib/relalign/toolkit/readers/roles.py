"""The role of each column of a table, from its type, from its name, or from plainly counting the rows.

None               a channel
ignored, empty     set aside by the user, or for holding nothing; a column of `vectors` is itself the data
date, time, step   when a row was recorded. A `clock` has no such name, but goes in even steps
year ... second    a part of a date
counter, id        tells the rows apart, in steps of 1 or in any other way
trial, block       tells the trials apart: by its name, or by staying the same for many rows
label              any other text, or whole numbers named like a class

The keys of `NAMES`, and the patterns "ranks" and "levels", are only evidence. Each leads to one of these roles.
"""

import re
import unicodedata
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.toolkit.readers import times
from relalign.toolkit.readers.cells import DATE, Column, are_whole
from relalign.toolkit.readers.request import Request

MIN_ROWS_TO_COUNT = 8  # fewer rows may go in even steps by chance
NUMBERING = r"( ?(id|idx|index|no|nr|num|number|name|label))?"
NAMES = {
    "time": rf"(elapsed )?(times?|time ?stamps?|date ?time|dates?)( ?(in )?({times.UNIT}))?|seconds",
    "t": rf"t( ({times.UNIT}))?",
    "step": rf"(time ?)?(steps?|frame){NUMBERING}|time ?(index|point)",
    "trial": rf"(trials?|trajectory|traj|episode|run|groups?){NUMBERING}",
    "subject": rf"(subject|participant|animal|session){NUMBERING}",
    "id": rf"|unnamed 0( \d)?|index|idx|(.* )?ids?|rownames|record|(row|sample){NUMBERING}",
    "label": rf"(labels?|class){NUMBERING}",
}
DATE_PARTS = {  # the names of each, and its least and its largest value
    "year": ("year|yr|yyyy", 0, 9999),
    "quarter": ("quarter|qtr", 1, 4),
    "month": ("month|mon|mo|mm", 1, 12),
    "day": ("day|dy|dd|doy", 1, 366),
    "hour": ("hour|hr|hh", 0, 24),
    "minute": ("minute", 0, 59),
    "second": ("second", 0, 60),
}


def words_of(name: str) -> str:
    """A name in lower case, without a unit in brackets.

    Example:
        >>> words_of("imageId"), words_of("Elapsed_Time (s)")
        ('image id', 'elapsed time')
    """
    name = re.sub(r"[(\[].*[)\]]", "", unicodedata.normalize("NFKC", name))
    name = re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def named_role(name: str | None) -> str | None:
    """What a column's name says that it holds.

    Example:
        >>> named_role("Time (s)"), named_role("image_id"), named_role("voltage")
        ('time', 'id', None)
    """
    if name is None:
        return None
    words = words_of(name)
    if name and not words:  # such as "%" or "[mV]"
        return None
    return next((role for role, pattern in NAMES.items() if re.fullmatch(pattern, words)), None)


def assign_roles(columns: list[Column], request: Request) -> None:
    """Give a role to each of these columns that is no channel, and refuse one that may be either."""
    for column in columns:
        column.role = _role_by_type_or_name(column)

    # Beside another time, T is a temperature, however evenly it rises.
    time_columns = [column for column in columns if column.role in ("date", "time", "step")]
    temperatures = [column for column in time_columns if len(time_columns) > 1 and re.match(r"T\b", column.name or "")]
    if not request.raw:
        _find_date_parts(columns)
        _assign_by_counting([column for column in columns if column.role is None], request)
    for column in temperatures:
        column.role = None


def _role_by_type_or_name(column: Column) -> str | None:
    named = named_role(column.name)
    if column.cells.dtype.kind in "mM":
        return "date"
    if not column.is_numeric:
        if named == "trial":
            return "trial"
        are_dates = named in ("time", "t", "step") or column.cells[:3].str.match(DATE).any()
        return "date" if are_dates else _kind_of_label(column.cells)

    if named is None:
        is_too_long_for_a_float = column.cells.dtype.kind in "iu" and column.cells.max() > 2**53
        return "id" if is_too_long_for_a_float and not _counting_pattern(_present(column)) else None
    x = _present(column)
    if named != "trial" and times.are_written_dates(x):
        return "date"
    if named == "time":
        return "time"
    if named in ("t", "step"):  # "t" may be any variable, and "steps" those of a walker
        mostly_rises = len(x) < 2 or np.mean(np.diff(x) >= 0) > 0.8
        is_time = mostly_rises or _counting_step(x) or _counting_step(np.unique(x))
        return {"t": "time", "step": "step"}[named] if is_time else None

    are_measurements = len(np.unique(x[x != x.round()])) > len(x) / 2  # as a stock's "index" is
    if are_measurements:
        return "clock" if column.name == "" and (np.diff(x) > 0).all() else None
    if named == "trial":
        return "trial"
    return "counter" if named == "id" and abs(_counting_step(x)) == 1 else _kind_of_label(column.cells)


def _kind_of_label(cells: pd.Series) -> str:
    if cells.nunique() > len(cells) / 2:
        return "id"
    block_count = (cells != cells.shift()).sum()
    is_complete = cells.notna().all() and not cells.isin([""]).any()
    return "block" if is_complete and 1 < block_count <= len(cells) / 3 else "label"


def _find_date_parts(columns: list[Column]) -> None:
    """A year and its month, day and so on: by their names, or as the whole numbers that follow a column of years."""
    whole = [column for column in columns if column.role is None and are_whole(_present(column))]
    parts: dict[str, Column] = {}
    for column, (part, (names, least, most)) in product(whole, DATE_PARTS.items()):
        if re.fullmatch(names, words_of(column.name or "")) and column.cells.dropna().between(least, most).all():
            parts.setdefault(part, column)

    has_dates = any(column.role == "date" for column in columns)
    has_year_and_more = "year" in parts and len(parts) > 1
    if not (has_dates and parts) and not has_year_and_more:
        years = [column for column in whole if _counts_years(_present(column))]
        parts = {"year": years[0]} if years else {}
    if "year" in parts and not has_dates:
        _add_following_parts(parts, {column.position: column for column in whole})
    for part, column in parts.items():
        column.role = part


def _add_following_parts(parts: dict[str, Column], by_position: dict[int, Column]) -> None:
    """While the dates still repeat, the next column is the next part, if its values allow that."""
    for earlier, part in pairwise(["year", "month", "day", "hour", "minute"]):
        following = by_position.get(parts[earlier].position + 1) if earlier in parts else None
        if following is None or part in parts or following in parts.values():
            continue
        _, least, most = DATE_PARTS[part]
        is_in_range = following.cells.between(least, 31 if part == "day" else most).all()
        dates_repeat = pd.concat([known.cells for known in parts.values()], axis=1).duplicated().any()
        if is_in_range and dates_repeat:
            are_quarters = part == "month" and set(following.cells) == {1, 2, 3, 4}
            parts["quarter" if are_quarters else part] = following


def _counts_years(x: Array) -> bool:
    """Whether whole numbers are years that each last several rows, and then go on to the next."""
    if len(x) < MIN_ROWS_TO_COUNT or x.min() < 1000 or x.max() > 2200:
        return False
    change_count = np.count_nonzero(np.diff(x))
    return bool(change_count == np.ptp(x) == abs(x[-1] - x[0]) and change_count < len(x) / 3)


def _assign_by_counting(columns: list[Column], request: Request) -> None:
    """Find counters, clocks and trials among the columns of numbers whose names say nothing."""
    stems = Counter(_stem(column) for column in columns)
    patterns = [_counting_pattern(_present(column)) for column in columns]
    all_are_whole = all(are_whole(_present(column)) for column in columns)

    for column, pattern in zip(columns, patterns, strict=True):
        is_numbered = _stem(column) is not None and stems[_stem(column)] > 1  # named like a channel, as z0 and z1 are
        is_count_data = all_are_whole and (is_numbered or column.name is None)  # such as spikes, or a one-hot code
        if pattern is None or (is_count_data and pattern in ("block", "levels")):
            continue
        if request.columns is None and all(patterns) and (pattern == "ranks" or column is columns[-1]):
            continue  # some column must be the data

        # Ranks and levels may as well be data, except where bookkeeping usually is: before all other numbers.
        role = {"ranks": "counter", "levels": "block"}.get(pattern, pattern)
        is_in_doubt = is_numbered or (role != pattern and column is not columns[0])
        if is_in_doubt and request.columns is None:
            option, meaning = ("trial", "number the trials") if role == "block" else ("time", "count the rows")
            readings: dict[str, dict] = {"if it does": {option: column.key}, "if it is data": {"raw": True}}
            raise request.ambiguous(f"{column.title} may {meaning}", readings)
        column.role = role


def _counting_pattern(x: Array) -> str | None:
    """How numbers count: as a "date", "counter", "clock" or "block"; or, in doubt, as "ranks" or "levels"."""
    if len(x) < MIN_ROWS_TO_COUNT:
        return None
    if times.are_written_dates(x):
        return "date"
    if step := _counting_step(x):
        return "counter" if are_whole(x) and abs(step) == 1 else "clock"

    distinct = np.unique(x)
    if len(distinct) == len(x) and (step := _counting_step(distinct)):  # the same, with the rows shuffled
        are_ranks = distinct[0] <= 1 and step == 1
        are_quantiles = distinct[-1] == 1
        if are_ranks or are_quantiles:
            return "ranks"
        return "counter" if step == 1 else "clock"

    starts = np.flatnonzero(np.diff(x)) + 1
    lengths = np.diff([0, *starts, len(x)])
    each_has_one_block = are_whole(x) and len(lengths) == len(distinct)
    blocks_are_long = len(lengths) <= len(x) / 3 and lengths[1:-1].min(initial=3) >= 3
    if each_has_one_block and blocks_are_long and lengths.max() < 0.95 * len(x):
        return "block" if (np.abs(x[starts] - x[starts - 1]) == 1).all() else "levels"
    return None


def _counting_step(x: Array) -> float:
    """The step of a counter or a clock, which may jump or start again; 0 for anything else."""
    if len(x) < MIN_ROWS_TO_COUNT:
        return 0
    steps = np.diff(x)
    usual = float(np.median(steps))
    if usual == 0:
        return 0
    deviations = np.abs(steps / usual - 1)
    is_usual = deviations < 0.02
    is_jump = deviations > 0.9
    if is_usual.mean() >= 0.7 and (is_usual | is_jump).mean() > 0.98:
        return usual
    is_rounded_clock = (steps > 0).all() and np.isfinite(times.even_step(x))
    return usual if is_rounded_clock else 0


def _present(column: Column) -> Array:
    x = column.numbers()
    return x[np.isfinite(x)]


def _stem(column: Column) -> str | None:
    """What comes before the number in a name such as "z12"."""
    match = re.fullmatch(r"(.*?)\d+", column.name or "")
    return match[1] if match else None
