"""Spaces whose rows carry the same times or ids, but in different orders, are put in one order."""

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers import Table

PLURALS = {"time": "times", "ids": "ids"}  # the fields of a `Table` that can identify a row, and the word for each


def align_rows(tables: dict[str, Table], has_groups: bool) -> tuple[dict[str, Table], list[str]]:
    """Put the rows of every space in the order of the first, by their times or else by their ids.

    Args:
        tables: The spaces, by label. They have the same number of rows.
        has_groups: Whether the user gave `groups`, which then follow the first space.

    Returns:
        The tables in one order, and notes on what was moved.

    Example:
        >>> from relalign import read
        >>> frame = pd.DataFrame({"x": [0.5, 0.1, 0.9]}, index=["p", "q", "r"])
        >>> align_rows({"a": read(frame), "b": read(frame[::-1])}, has_groups=False)[1]
        ["the rows of 'b' were matched to 'a' by their ids"]
    """
    notes: list[str] = []
    for field, plural in PLURALS.items():
        keyed = {label: table for label, table in tables.items() if getattr(table, field) is not None}
        origins_of_ids = {table.ids_from for table in keyed.values()} if field == "ids" else set()
        if "column" in origins_of_ids:  # beside a column of ids, a DataFrame's default index means nothing
            keyed = {label: table for label, table in keyed.items() if table.ids_from != "default"}
        keys = _row_keys(keyed, field)
        if not keys:
            continue

        first = next(iter(keys))
        moved = {}
        for label in keys:
            places = keys[label].get_indexer(keys[first])  # where the first space's rows are here; -1 if absent
            if (places >= 0).all():
                if (np.diff(places) < 0).any():
                    moved[label] = tables[label].take(places)
            elif field == "ids":
                notes += _on_different_ids(first, label, keyed, keys[first], is_shared=places >= 0)

        if moved:
            _check_move(first, next(iter(moved)), plural, origins_of_ids, unkeyed=tables.keys() - keyed.keys())
            note = f"the rows of {', '.join(map(repr, moved))} were matched to {first!r} by their {plural}"
            if has_groups:
                note += f", and the groups are taken in the order of {first!r}"
            return tables | moved, [*notes, note]
        if len(keyed) == len(tables):  # every space has these keys, and in one order
            break
    return tables, notes


def _row_keys(keyed: dict[str, Table], field: str) -> dict[str, pd.Index]:
    """What identifies each row of each table. Empty unless there are two tables, and the keys are unique in each."""
    if len(keyed) < 2:
        return {}
    all_have_trials = all(table.trial is not None for table in keyed.values())
    keys = {}
    for label, table in keyed.items():
        values = getattr(table, field)
        if field == "time":  # times count by their rank, since two files may round them differently
            values = np.unique(values, return_inverse=True)[1]
        levels = [values, np.asarray(table.trial).astype(str)] if all_have_trials else [values]
        keys[label] = pd.MultiIndex.from_arrays(levels)
    return keys if all(index.is_unique for index in keys.values()) else {}


def _on_different_ids(first: str, other: str, tables: dict[str, Table], keys: pd.Index, is_shared: Array) -> list[str]:
    """Two counters may simply start at different numbers. Other ids get a note, or are refused if they overlap."""
    are_counters = [_is_counter(np.asarray(tables[label].ids)) for label in (first, other)]
    if all(are_counters):
        return []
    if is_shared.any() and not any(are_counters):
        problem = f"{first!r} has the id {keys[is_shared.argmin()][0]} and {other!r} has not"
        raise InputError(f"{problem}; keep the rows that both have, or give time=False to ignore the ids")
    return [f"{first!r} and {other!r} have different ids, so their rows are paired as they stand"]


def _is_counter(ids: Array) -> bool:
    return ids.dtype.kind == "f" and bool((np.diff(ids) == 1).all())


def _check_move(first: str, moved: str, plural: str, origins_of_ids: set[str], unkeyed: set[str]) -> None:
    """Refuse to reorder rows where that may be wrong."""
    if {"column", "index"} <= origins_of_ids:
        problem = f"{first!r} and {moved!r} differ in order, by a column of ids and by an index"
        raise InputError(f"{problem}; give both that column, or read one with time=False to pair rows as they stand")
    if unkeyed:
        problem = f"{first!r} and {moved!r} hold their {plural} in different orders"
        raise InputError(f"{problem}, and {min(unkeyed)!r} has none; give it {plural} too, or sort all alike")
