"""The order of a table's rows, and its trials."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers.table import Table, count, listing

REORDERED = "the rows were put in the order of their times or ids"


def trial_numbers(table: Table) -> Array:
    """(N,): the trials, numbered from 0 in their order of appearance."""
    return np.zeros(len(table.values), int) if table.trial is None else pd.factorize(table.trial)[0]


def nested(outer: Array | None, inner: Array) -> Array:
    """(N,): labels such as "mouse/3", for trials within larger units."""
    if outer is None:
        return inner
    return np.strings.add(np.strings.add(outer.astype(str), "/"), inner.astype(str))


def is_plain_counter(ids: Array) -> bool:
    """Whether these ids go up by 1 from each row to the next, and so say nothing that the order does not."""
    return ids.dtype.kind == "i" and bool((np.diff(ids) == 1).all())


def clock(table: Table) -> Array | None:
    """What orders the rows: their times, or else ids that count them. Other ids say nothing of order."""
    if table.time is not None or not table.id_names:
        return table.time
    ids = table.labels[table.id_names[0]]
    if ids.dtype.kind != "i":
        return None
    steps = np.diff(np.unique(ids))
    return ids if (steps == 1).sum() > len(steps) / 2 else None


def by_time(time: Array | None, trials: Array) -> tuple[Array, bool]:
    """The order of the rows by trial and time, and whether it changes any trial. Repeated times leave each as it is."""
    by_trial = np.argsort(trials, kind="stable")
    if time is None or np.isnan(time).any():
        return by_trial, False
    order = np.lexsort([time, trials])
    is_repeat = (np.diff(time[order]) == 0) & (np.diff(trials[order]) == 0)
    if is_repeat.any():
        return by_trial, False
    return order, not np.array_equal(order, by_trial)


def in_order(table: Table) -> Table:
    """The table trial by trial, each in the order of its times."""
    order, is_reordered = by_time(clock(table), trial_numbers(table))
    table = table.take(order)
    return table.remarking(REORDERED) if is_reordered else table


def trials_of(table: Table) -> list[Table]:
    """Each trial of a table that is in order."""
    starts = np.flatnonzero(np.diff(trial_numbers(table))) + 1
    return [table.take(indices) for indices in np.split(np.arange(len(table.values)), starts)]


def differenced(table: Table) -> Table:
    """Each row less the one before it in its trial."""
    table = in_order(table)
    later = np.flatnonzero(np.diff(trial_numbers(table)) == 0) + 1
    if not len(later):
        raise InputError(f"{table.name}: no trial has two rows to take a difference of; leave out difference=True")
    changes = table.values[later] - table.values[later - 1]
    return replace(table.take(later), values=changes, is_kept=None, differenced=True).remarking("differenced")


def joined(members: dict[str, Table]) -> Table:
    """One table from several, each of which is a trial or holds some. Channels are matched by their names."""
    tables = list(members.values())
    first_name, first = next(
        ((name, table) for name, table in members.items() if table.channels), [*members.items()][0]
    )
    values, trials, time = [], [], []
    for name, table in members.items():
        order = _order_of_channels(table, first)
        if order is None:
            problem = f"{name} has {_channels(table)} but {first_name} has {_channels(first)}"
            raise InputError(f"{problem}; give every trial the same channels")
        N = len(table.values)
        values.append(table.values[:, order])
        trials.append(np.full(N, name) if table.trial is None else nested(np.full(N, name), table.trial))
        time.append(np.full(N, np.nan) if table.time is None else table.time)

    time_kind = next((table.time_kind for table in tables if table.time is not None), "")
    label_names = [name for name in first.labels if all(name in table.labels for table in tables)]
    remarks = dict.fromkeys(remark for table in tables for remark in table.remarks)
    return replace(
        first,
        values=np.concatenate(values),
        rows=np.concatenate([table.rows for table in tables]),
        is_array=any(table.is_array for table in tables),
        time=np.concatenate(time) if time_kind else None,
        time_kind=time_kind,
        trial=None if first.request.trial is False else np.concatenate(trials),
        labels={name: np.concatenate([table.labels[name] for table in tables]) for name in label_names},
        id_names=tuple(name for name in first.id_names if name in label_names),
        has_default_index=False,
        shape=(),
        is_kept=None,
        remarks=tuple(remarks)[:8],
    )


def _order_of_channels(table: Table, first: Table) -> list[int] | None:
    """Where the first table's channels are in another, or None if it has other channels."""
    k = first.values.shape[1]
    if table.values.shape[1] != k:
        return None
    names = [name.casefold() for name in table.channels or ()]
    wanted = [name.casefold() for name in first.channels or ()]
    if not names or names == wanted:
        return list(range(k))
    return [names.index(name) for name in wanted] if len(set(names) & set(wanted)) == k else None


def _channels(table: Table) -> str:
    names = f" ({listing(table.channels)})" if table.channels else ""
    return count(table.values.shape[1], "channel") + names
