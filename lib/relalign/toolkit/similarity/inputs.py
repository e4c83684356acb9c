"""From what a user gives `compare` to arrays whose rows are the same samples, trial by trial and in time order."""

import os
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers import Table, read, read_labels, rows

MIN_ROWS, MAX_FEATURES = 10, 1_000_000
NO_LABELS = "groups is not a list of labels; give one for each row, such as [0, 0, 1, 1]"


def matched(spaces: Mapping[str, Any], groups: Any, raw: bool = False) -> tuple[dict[str, Array], Array, list[str]]:
    """Each space's (N, k), with each row's trial, and notes on all that was set aside or moved."""
    tables = {name: _read(name, z, raw) for name, z in spaces.items()}
    notes = [f"space {name!r}: {'; '.join(table.said)}" for name, table in tables.items() if table.said]
    N = _count_rows(tables)
    given = None if groups is None else _group_codes(groups, N, tables)
    _check_order_of_groups(groups, spaces)
    tables = _align(tables, given, notes)
    _check_agreement(tables, given is not None, notes)

    with_trials = [name for name, table in tables.items() if table.trial is not None]
    trials = given if given is not None else rows.codes(tables[with_trials[0]].trial if with_trials else None, N)
    notes += [f"groups: the {trials.max() + 1} trials of {with_trials[0]!r}"] if with_trials and given is None else []
    clocks = [t.time for t in tables.values() if t.time is not None] + [*map(rows.clock, tables.values())]
    order = rows.by_time(time := next((own for own in clocks if own is not None), None), trials)
    if rows.is_reordered(order, trials):
        notes.append("the rows were put in the order of their times or ids")
    elif time is not None and ((np.diff(time[order]) < 0) & (np.diff(trials[order]) == 0)).any():
        notes.append("times repeat and run backwards, but p-values take the rows as they stand; give groups")
    arrays, blank = {name: table.take(order).values for name, table in tables.items()}, np.zeros(N, bool)
    for name in (name for name, table in tables.items() if not table.raw):
        own, said = rows.padding(arrays[name], trials[order])
        blank |= own
        notes += [f"space {name!r}: {line}" for line in said + _distances(arrays[name])]
    arrays = {name: _settled(z[~blank] if blank.any() else z) for name, z in arrays.items()}
    if (~blank).sum() < MIN_ROWS:
        raise InputError(f"only {(~blank).sum()} rows are no padding; give {MIN_ROWS} rows or more")
    return arrays, pd.factorize(trials[order][~blank])[0], notes


def _read(name: str, z: Any, raw: bool) -> Table:
    try:
        table = read(z, raw=raw or isinstance(z, torch.Tensor) and hasattr(z, "from_layer"))
    except InputError as error:
        raise InputError(f"space {name!r}: {error}") from None
    if (k := table.values.shape[1]) > MAX_FEATURES:
        raise InputError(f"space {name!r} has {k:,} features, above the limit of {MAX_FEATURES:,}; pool or project it")
    return table


def _title(name: str, table: Table) -> str:
    return f"space {name!r}" + f" ({table.name})" * (table.name != "data")


def _settled(z: Array) -> Array:
    """As `relative.settled`, also for float32 that was saved as text: it has a few values, float32's steps apart."""
    low, high = z.min(0), z.max(0)
    near = np.flatnonzero((high - low > 2e-8 * np.abs(high)) & (high - low <= 5e-7 * np.abs(high)))
    if flat := [j for j in near if len(np.unique(z[:, j])) <= 9]:
        z = z.copy()
        z[:, flat] = z[0, flat]
    return z


def _distances(z: Array) -> list[str]:
    square = z.shape[0] == z.shape[1] and np.allclose(z[:50, :50], z[:50, :50].T) and np.allclose(z, z.T)
    return ["it is symmetric, like a matrix of distances, but its columns are scored as features"] * bool(square)


def _count_rows(tables: dict[str, Table]) -> int:
    for (a, x), (b, y) in combinations(tables.items(), 2):
        (N, k), (M, j) = x.values.shape, y.values.shape
        if N != M:
            suspects = [(own, name) for name, own, fits in [(a, N, k == M), (b, M, j == N)] if fits]
            fix = f"{min(suspects)[1]!r} looks transposed, so give (samples, features)" if suspects else ""
            stacked = ", or name an array's axes with ra.read" * bool(x.shape or y.shape)
            fix = fix or f"give every space one row for each sample{stacked}"
            raise InputError(f"{_title(a, x)} has {N} rows and {_title(b, y)} has {M}; {fix}")
        if x.shape and y.shape and x.shape != y.shape:
            problem = f"space {a!r} has {x.shape[0]} trials of {x.shape[1]} rows and {b!r} {y.shape[0]} of {y.shape[1]}"
            raise InputError(f'{problem}; if one has time first, read it with axes="time,trial,channel"')
    name, table = next(iter(tables.items()))
    if (N := len(table.values)) < MIN_ROWS:
        hint = "it looks transposed, so give (samples, features) with" if table.values.shape[1] >= MIN_ROWS else "give"
        raise InputError(f"space {name!r} has {N} rows; {hint} {MIN_ROWS} rows or more")
    return N


def _keys(table: Table, kind: str, with_trial: bool) -> pd.Index:
    """Times count by their rank, since two files may round them differently."""
    own = table.ids if kind == "ids" else np.unique(table.time, return_inverse=True)[1]  # type: ignore[call-overload]
    return pd.MultiIndex.from_arrays([own, *([np.asarray(table.trial).astype(str)] if with_trial else [])])


def _align(tables: dict[str, Table], groups: Array | None, notes: list[str]) -> dict[str, Table]:
    """Where spaces hold the same times, or else the same ids, in other orders, put them in the order of the first."""
    for kind, word in {"time": "times", "ids": "ids"}.items():
        keyed = {name: table for name, table in tables.items() if getattr(table, kind) is not None}
        sources = {table.ids_from for table in keyed.values() if kind == "ids"}
        keyed = {name: t for name, t in keyed.items() if not (t.ids_from == "default" and "column" in sources)}
        with_trial = all(table.trial is not None for table in keyed.values())
        keys = {name: _keys(table, kind, with_trial) for name, table in keyed.items() if len(keyed) > 1}
        if not keys or not all(own.is_unique for own in keys.values()):
            continue
        first, moved = next(iter(keys)), {}
        for name, own in keys.items():
            found = own.get_indexer(keys[first])
            counting = [
                x.dtype.kind == "f" and (np.diff(x) == 1).all()
                for x in (getattr(keyed[n], kind) for n in (first, name))
            ]
            if (found >= 0).all() and (np.diff(found) < 0).any():
                moved[name] = tables[name].take(found)
            elif kind == "ids" and (found < 0).any() and not all(counting):
                if (found >= 0).any() and not any(counting):
                    problem = f"{first!r} has the id {keys[first][found.argmin()][0]} and {name!r} has not"
                    raise InputError(f"{problem}; keep the rows that both have, or give time=False to ignore the ids")
                notes.append(f"{first!r} and {name!r} have different ids, so their rows are paired as they stand")
        if moved and {"column", "index"} <= sources:
            problem = f"{first!r} and {next(iter(moved))!r} differ in order, by a column of ids and by an index"
            raise InputError(
                f"{problem}; give both that column, or read one with time=False to pair rows as they stand"
            )
        if moved and (unkeyed := tables.keys() - keyed.keys()):
            problem = f"{first!r} and {next(iter(moved))!r} hold their {word} in different orders"
            raise InputError(f"{problem}, and {min(unkeyed)!r} has none; give it {word} too, or sort all alike")
        if moved:
            follows = f", and the groups are taken in the order of {first!r}" * (groups is not None)
            notes.append(
                f"the rows of {', '.join(map(repr, moved))} were matched to {first!r} by their {word}{follows}"
            )
        if moved or len(keyed) == len(tables):
            return tables | moved
    return tables


def _check_agreement(tables: dict[str, Table], has_groups: bool, notes: list[str]) -> None:
    def refuse(differs: Array, what: str) -> None:
        if differs.any():
            problem = f"{_title(a, x)} and {_title(b, y)} disagree on the {what} in {x.where(differs.argmax())}"
            raise InputError(f"{problem}; give both the same samples, or read one with {what}=False to ignore it")

    for (a, x), (b, y) in combinations(tables.items(), 2):  # noqa: B007
        if x.trial is not None and y.trial is not None and not has_groups:
            refuse(pd.factorize(x.trial)[0] != pd.factorize(y.trial)[0], "trial")
            if set(x.trial) == set(y.trial):  # the same labels in another order are other trials
                refuse(x.trial != y.trial, "trial")
        if x.time is not None and y.time is not None:
            differs = np.abs(x.time - y.time) > 0.4 * (np.median(np.diff(np.unique(x.time))) if np.ptp(x.time) else 0)
            if "guessed" not in (x.clock, y.clock):
                refuse(differs, "time")
            elif differs.any():
                notes.append(f"{a!r} and {b!r} seem to have different times; their rows are paired in order")


def _group_codes(groups: Any, N: int, tables: dict[str, Table]) -> Array:
    """(N,): trajectories numbered in order of appearance."""
    try:
        codes = pd.factorize(pd.Series(_group_labels(groups, N), dtype=object))[0]
    except TypeError:  # it cannot be listed, or its items cannot be labels
        raise InputError(NO_LABELS) from None
    if len(codes) != N:
        transposed = all(table.values.shape[1] == len(codes) for table in tables.values())
        fix = "they look transposed, so give (samples, features)" if transposed else "give one for each row"
        raise InputError(f"groups has {len(codes)} labels and the spaces have {N} rows; {fix}")
    if codes.min() < 0:
        raise InputError(f"groups has no label in row {codes.argmin()}; label every row")
    return codes


def _group_labels(groups: Any, N: int) -> list:
    """The labels as plain Python values, from a file, an array, a tensor or any sequence. A masked one is None."""
    if isinstance(groups, str | os.PathLike):
        source = os.fspath(groups)
        if isinstance(groups, str) and not os.path.exists(source.partition(":")[0]):
            raise InputError(f"groups is the text {source[:80]!r}, which names no file; give a label for each row")
        return read_labels(source, N)[0].tolist()
    if isinstance(groups, Mapping | set | frozenset | bytes):  # these have items, but no item for each row in turn
        raise InputError(NO_LABELS)
    if isinstance(groups, pd.DataFrame):
        groups = groups.to_numpy()
    if isinstance(groups, torch.Tensor | Array):
        groups = groups.squeeze().tolist()
    # Two tensors count as two labels even if they hold the same number.
    return [label.squeeze().tolist() if isinstance(label, torch.Tensor) else label for label in groups]


def _check_order_of_groups(groups: Any, spaces: Mapping[str, Any]) -> None:
    """Labels go to the rows by position. Refuse labels whose pandas index says that they belong to other rows."""
    indexed = [name for name, z in spaces.items() if isinstance(z, pd.DataFrame | pd.Series)]
    if not indexed or not isinstance(groups, pd.DataFrame | pd.Series):
        return
    name = indexed[0]  # the other spaces are put in the order of this one
    index = spaces[name].index
    if set(groups.index) == set(index) and list(groups.index) != list(index):
        problem = f"groups has the index of space {name!r} in another order"
        raise InputError(f"{problem}; sort both alike, or give groups.to_numpy() to take the labels as they stand")
