"""Labels that the rows carry are used to match the spaces row by row, or their failure to match is refused."""

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers import Table
from relalign.toolkit.readers.rows import is_plain_counter, trial_numbers
from relalign.toolkit.readers.table import INDEX, printable


def align_rows(tables: dict[str, Table], has_groups: bool) -> tuple[dict[str, Table], list[str]]:
    """Put the rows of every space in the order of an earlier one, by their times or else by their ids.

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
    aligned: dict[str, Table] = {}
    unmatched = []  # the first space, and any other that shares no labels with an earlier one
    moves = []
    for label, table in tables.items():
        for earlier_label, earlier in aligned.items():
            pair = f"{earlier_label!r} and {label!r}"
            kind, places = "times", _places_by_time(earlier, table)
            if places is None:
                kind, places = "ids", _places_by_ids(earlier, table, pair)
            if places is not None:
                table = table.take(places)
                if (np.diff(places) < 0).any():
                    moves.append((earlier_label, label, kind))
                break
        else:
            unmatched.append(label)
        aligned[label] = table

    notes = [f"the rows of {moved!r} were matched to {first!r} by their {kind}" for first, moved, kind in moves]
    if moves and len(unmatched) > 1:
        first, moved, kind = moves[0]
        third = next(label for label in unmatched if label != first)
        problem = f"{first!r} and {moved!r} hold their {kind} in different orders, and {third!r} has none"
        raise InputError(f"{problem}; give it {kind} too, or sort all alike")
    if moves and has_groups:
        notes.append(f"the groups are taken in the order of {moves[0][0]!r}")
    return aligned, notes


def check_same_samples(a: Table, b: Table, pair: str, has_groups: bool) -> list[str]:
    """Refuse two aligned spaces that disagree on the trial, the time or a label of some row.

    Args:
        a: One space.
        b: The other.
        pair: Both, for a message.
        has_groups: Whether the user gave `groups`, which replace the trials.

    Returns:
        A note if their times differ, but only their even steps made them times.

    Example:
        >>> from relalign import read
        >>> a, b = (read(pd.DataFrame({"label": [i, 1 - i, 2], "x": [0.5, 0.1, 0.9]})) for i in (0, 1))
        >>> check_same_samples(a, b, "a and b", has_groups=False)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        relalign.errors.InputError: a and b disagree on the label in row 0; give both the same samples, or ...
    """
    disagreements = []  # what differs, in which rows, and the option that ignores it
    were_split_at_gaps = a.request.gaps or b.request.gaps  # each at its own
    if a.trial is not None and b.trial is not None and not has_groups and not were_split_at_gaps:
        disagreements.append(("trial", trial_numbers(a) != trial_numbers(b), "trial"))
        if set(a.trial) == set(b.trial):  # the same labels in another order are other trials
            disagreements.append(("trial", a.trial != b.trial, "trial"))

    # Labels that differ in other ways than their order may be each model's own, as its predictions are.
    for name in sorted(a.labels.keys() & b.labels.keys() - {INDEX}):
        of_a, of_b = a.labels[name], b.labels[name]
        is_renumbered = name in a.id_names[1:] and of_a.dtype.kind == "i" and np.ptp(of_a) == len(of_a) - 1
        if not is_renumbered and np.array_equal(np.sort(of_a), np.sort(of_b)):
            disagreements.append((printable(name), of_a != of_b, "ids"))

    notes = []
    if a.time is not None and b.time is not None:
        usual_step = np.median(np.diff(np.unique(a.time))) if np.ptp(a.time) else 0
        time_differs = np.abs(a.time - b.time) > 0.4 * usual_step
        if "counted" not in (a.time_kind, b.time_kind):
            disagreements.append(("time", time_differs, "time"))
        elif time_differs.any():
            notes.append(f"{pair} seem to have different times; their rows are paired in order")

    disagreements = [(what, differs, option) for what, differs, option in disagreements if differs.any()]
    if disagreements:
        what, differs, _ = disagreements[0]
        call = b.request.call(**{option: False for _, _, option in disagreements})
        problem = f"{pair} disagree on the {what} in {a.where(differs.argmax())}"
        raise InputError(f"{problem}; give both the same samples, or ignore it in the second with {call}")
    return notes


def _keys(labels: Array, table: Table, other: Table) -> pd.Index:
    """What identifies each row: its label, and where labels repeat, its trial as well."""
    keys = pd.Index(labels)
    if keys.is_unique or table.trial is None or other.trial is None:
        return keys
    return pd.MultiIndex.from_arrays([labels, table.trial.astype(str)])


def _places_by_time(a: Table, b: Table) -> Array | None:
    """Where each row of a is in b, or None if their times cannot tell."""
    if a.time is None or b.time is None:
        return None
    # Times count by their rank, since two files may round them differently.
    keys_a = _keys(np.unique(a.time, return_inverse=True)[1], a, b)
    keys_b = _keys(np.unique(b.time, return_inverse=True)[1], b, a)
    if not (keys_a.is_unique and keys_b.is_unique) or set(keys_a) != set(keys_b):
        return None
    return keys_b.get_indexer(keys_a)


def _ids_to_match(a: Table, b: Table) -> list[tuple[str, Array]]:
    """The name and the values of each table's ids: those that both have, or else the best of each. Or nothing."""
    for name in a.id_names:
        if name in b.id_names and name != INDEX:
            are_both_counters = is_plain_counter(a.labels[name]) and is_plain_counter(b.labels[name])
            if not are_both_counters:
                return [(name, a.labels[name]), (name, b.labels[name])]

    best = []
    for table, other in ((a, b), (b, a)):
        if table.id_names:
            best.append((table.id_names[0], table.labels[table.id_names[0]]))
        elif table.has_default_index and other.id_names[:1] in [(), (INDEX,)]:  # it is no claim about a column of ids
            best.append((INDEX, np.arange(len(table.values))))
    return best if len(best) == 2 else []


def _places_by_ids(a: Table, b: Table, pair: str) -> Array | None:
    """Where each row of a is in b, or None if their ids say nothing of that. Ids that fail to match are refused."""
    ids = _ids_to_match(a, b)
    if not ids:
        return None
    (name_a, ids_a), (name_b, ids_b) = ids
    counter_count = is_plain_counter(ids_a) + is_plain_counter(ids_b)  # two may start at different numbers
    are_permutations = all(x.dtype.kind == "i" and np.ptp(x) == len(x) - 1 for x in (ids_a, ids_b))
    ids_a, ids_b = ids_a.astype(str).astype(object), ids_b.astype(str).astype(object)
    keys_a, keys_b = _keys(ids_a, a, b), _keys(ids_b, b, a)
    if counter_count == 2 or keys_a.equals(keys_b):
        return np.arange(len(ids_a))

    as_they_stand = f"or pair the rows as they stand with {b.request.call(ids=False)}"
    unshared = set(ids_a) - set(ids_b)
    if unshared or len(set(ids_b)) > len(set(ids_a)):
        only_one_counts = counter_count == 1 and not are_permutations
        name_other_things = name_a != name_b and len(unshared) == len(set(ids_a))
        if only_one_counts or name_other_things:
            return None
        example = min(unshared or set(ids_b) - set(ids_a))
        problem = f"{pair} have different ids, such as {example[:60]!r}, which only one has"
        raise InputError(f"{problem}; keep the rows that both have, {as_they_stand}")

    if are_permutations and (name_a == INDEX) != (name_b == INDEX):  # both may merely number their own rows
        problem = f"{pair} differ in order, by a column of ids and by an index"
        raise InputError(f"{problem}; give both that column, {as_they_stand}")
    if not (keys_a.is_unique and keys_b.is_unique):
        if np.array_equal(ids_a, ids_b):
            return None
        repeated = min([*ids_a[keys_a.duplicated()], *ids_b[keys_b.duplicated()]])
        problem = f"{pair} hold their ids in different orders, and {repeated[:60]!r} is there twice"
        raise InputError(f"{problem}; give each row its own id, {as_they_stand}")
    places = keys_b.get_indexer(keys_a)
    return places if (places >= 0).all() else None
