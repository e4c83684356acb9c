"""The time, the trial and the ids of a table's rows, from the columns that have those roles."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.toolkit.readers import cells, roles, rows, times
from relalign.toolkit.readers.cells import Column
from relalign.toolkit.readers.table import INDEX, Table

Chosen = dict[str, list[Column]]  # the columns that each option of `read` names


def with_bookkeeping(table: Table, columns: list[Column], chosen: Chosen) -> Table:
    """Give a table its time, trials and labels. A column that turns out to hold the trial gets that role."""
    request = table.request
    clock = None
    if request.time is not False:
        table, clock = _with_time(table, columns, chosen.get("time"))
    label_columns = _having(columns, "id", "counter", "label", "block")  # before some of them become the trial
    if request.trial is not False:
        table = _with_trials(table, columns, chosen.get("trial"))
    if request.time is not False and request.ids is not False:
        table, best_ids = _with_labels(table, label_columns, chosen.get("ids"))
        clock = clock or best_ids
    if clock is not None:
        table = _with_restarts(table, clock, columns)
    if request.trial is None and request.columns is None and not table.is_array:
        _check_no_label_may_be_the_trial(table, columns)
    return table


def _having(columns: list[Column], *wanted: str) -> list[Column]:
    return [column for column in columns if column.role in wanted]


def _with_time(table: Table, columns: list[Column], chosen: list[Column] | None) -> tuple[Table, Column | None]:
    """Dates come first, then a column that is named like a time, then one that only counts, then a date's parts."""
    parts = {str(column.role): column for column in _having(columns, *roles.DATE_PARTS)}
    candidates = chosen or _having(columns, "date") or _having(columns, "time") or _having(columns, "step")[:1]
    candidates = candidates or _having(columns, "clock")[:1]

    # A time of day goes with the date, which is in the other column or in parts.
    time_of_day = next((column for column in candidates if times.is_time_of_day(column)), None)
    if len(candidates) == 2 or {"year", "day"} <= parts.keys():
        candidates = [column for column in candidates if column is not time_of_day]
    else:
        time_of_day = None
    if len(candidates) > 1 and (chosen or all(roles.named_role(column.name) for column in candidates)):
        readings = {f"for {column.title}": {"time": column.key} for column in candidates[:2]}
        raise table.request.ambiguous("two columns both look like the time", readings)

    if candidates:
        source = candidates[0]
        if source.is_numeric and not times.are_written_dates(source.numbers()):
            kind = "counted" if source.role == "clock" else "named"
            return replace(table, time=source.numbers(), time_kind=kind), source
        time = times.seconds(source)
    elif "year" in parts and len(parts) > 1:
        source = parts["year"]
        time = times.days_from_parts({part: column.numbers() for part, column in parts.items()})
    else:
        return table, None

    if time_of_day is not None:
        time = time + times.seconds(time_of_day)
    elif np.nansum(time % times.DAY) == 0:  # the dates alone are all at midnight
        time = time + sum(parts[part].numbers() * length for part, length in times.LENGTHS.items() if part in parts)
    return replace(table, time=time, time_kind="dates"), source


def _with_trials(table: Table, columns: list[Column], chosen: list[Column] | None) -> Table:
    """Several columns, such as a subject and a trial, name the trial together."""
    named = _having(columns, "trial")
    if len(named) > 1 and not chosen:
        readings: dict[str, dict] = {f"for {column.title}": {"trial": column.key} for column in named[:2]}
        readings["for both"] = {"trial": [column.key for column in named]}
        raise table.request.ambiguous("two columns both look like the trial", readings)

    subjects = [column for column in _having(columns, "label") if named and roles.named_role(column.name) == "subject"]
    found = subjects + _having(columns, "trial", "block")
    for column in chosen or found or _telling_equal_times_apart(table, columns):
        column.role = "trial"
        labels, remarks = cells.to_trials(column.cells, table.unit)
        table = replace(table, trial=rows.nested(table.trial, labels)).remarking(*remarks)
    return table


def _telling_equal_times_apart(table: Table, columns: list[Column]) -> list[Column]:
    """In a panel, each time comes once for each subject. The column of the subjects, if there is one."""
    if table.time is None or table.trial is not None or table.is_array:
        return []
    subject_count = pd.Series(table.time).value_counts().max()
    for column in columns:
        may_be_labels = column.role in (None, "label", "id", "counter") and column.name is not None
        if subject_count > 1 and may_be_labels and column.cells.nunique() == subject_count:
            pairs = pd.MultiIndex.from_arrays([table.time, column.cells])
            if pairs.is_unique:
                return [column]
    return []


def _with_labels(table: Table, columns: list[Column], chosen: list[Column] | None) -> tuple[Table, Column | None]:
    """Keep the ids and the other labels, by which `compare` matches the rows. Also gives the best column of ids."""
    by_name = {_label_name(column): column for column in columns}
    labels = {}
    for name, column in by_name.items():
        # Whole numbers stay whole, since a float would round an id of 19 digits.
        is_whole = column.is_numeric and cells.are_whole(column.numbers()) and column.numbers().max() < 2.0**63
        labels[name] = column.cells.to_numpy(np.int64) if is_whole else cells.to_labels(column.cells).to_numpy()

    def weakness(name: str) -> tuple[bool, ...]:
        is_index = name == INDEX and labels[name].dtype != object
        return is_index, rows.is_plain_counter(labels[name]), not by_name[name].cells.is_unique

    id_names = sorted((_label_name(column) for column in chosen or _having(columns, "id", "counter")), key=weakness)
    best = by_name[id_names[0]] if id_names else None
    return replace(table, labels=labels, id_names=tuple(id_names)), best


def _label_name(column: Column) -> str:
    """The name by which the same labels are found in another table."""
    if column.name is None:
        return f"column {column.position + 1}"
    words = roles.words_of(column.name)
    return INDEX if words.startswith("unnamed") else words


def _with_restarts(table: Table, column: Column, columns: list[Column]) -> Table:
    """A count that starts again starts a trial, unless it may be a counter that wraps round."""
    count = rows.clock(table)
    if count is None or table.trial is not None:
        return table
    starts = np.flatnonzero(np.diff(count) <= 0) + 1
    if not 0 < len(starts) < len(count) / 3 or (count[starts] != count.min()).any():
        return table  # the rows are shuffled or repeated, which is dealt with later
    if table.request.trial is False:
        return replace(table, time=None, id_names=())

    if table.request.time is None and _may_wrap(count, starts, column, columns):
        problem = f"{column.title} starts again in {table.where(starts[0])}, at a new trial or because it wraps round"
        readings: dict[str, dict] = {f"for {len(starts) + 1} trials": {"time": column.key}}
        readings["for one series"] = {"trial": False}
        if roles.named_role(column.name) is None:
            readings["if it is data"] = {"raw": True}
        raise table.request.ambiguous(problem, readings)

    trial = np.searchsorted(starts, np.arange(len(count)), side="right") + 1
    return replace(table, trial=trial).remarking(f"the count starts again, so the rows are {len(starts) + 1} trials")


def _may_wrap(count: Array, starts: Array, column: Column, columns: list[Column]) -> bool:
    """A counter that wraps always gets to its largest value. So do equal trials, but they begin and end whole."""
    if (count[starts - 1] != count.max()).any() or _label_name(column) == INDEX:
        return False
    begins_midway = count[0] != count.min()
    ends_midway = count[-1] != count.max()
    fills_its_bits = int(starts[0]).bit_count() == 1  # as a period of 256 does
    if column.role in ("date", "time", "step"):  # a time seldom wraps, and the last trial is often cut short
        return bool(begins_midway or (ends_midway and fills_its_bits))
    follows_a_channel = any(other.role is None for other in columns[: column.position])  # as a sawtooth would
    return bool(begins_midway or ends_midway or fills_its_bits or follows_a_channel)


def _check_no_label_may_be_the_trial(table: Table, columns: list[Column]) -> None:
    """Labels that alternate may mark series whose rows are interleaved, unless each row has its own time or name."""
    has_own_times = table.time is not None and len(np.unique(table.time)) == len(table.time)
    has_own_names = bool(table.id_names) and rows.clock(table) is None
    if table.trial is not None or has_own_times or has_own_names:
        return
    for column in _having(columns, "label"):
        labels = set(table.labels.get(_label_name(column), ()))
        if roles.named_role(column.name) in (None, "subject") and len(labels) > 1 and "" not in labels:
            readings: dict[str, dict] = {"if it does": {"trial": column.key}, "to set it aside": {"trial": False}}
            raise table.request.ambiguous(f"{column.title} may tell trials apart", readings)
