"""From what a user gives `compare` to tables whose rows are the same samples, trial by trial and in time order."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.metrics import cka
from relalign.toolkit.comparison.groups import Groups, number_groups
from relalign.toolkit.comparison.row_order import align_rows, check_same_samples
from relalign.toolkit.readers import Table, gaps, read, rows
from relalign.toolkit.readers.files import naming
from relalign.toolkit.readers.table import listing

MIN_ROWS = 10
MAX_FEATURES = 1_000_000


class MatchedRows(NamedTuple):
    """What `match_rows` returns."""

    tables: dict[str, Table]  # by label, with the same samples in the same rows
    trials: Array  # (N,) the number of each row's trajectory
    readings: list[str]  # what each space was read as
    notes: list[str]  # the readings that hold a remark, and all that was moved


def match_rows(sources: Mapping[str, object], groups: Groups) -> MatchedRows:
    """Read the spaces, check that they hold the same samples, and sort their rows by trajectory and time.

    Args:
        sources: Anything that `read` takes or returns, by label.
        groups: As for `compare`.

    Returns:
        The spaces, their trajectories, and what there is to say about them.

    Example:
        >>> z = np.random.default_rng(0).normal(size=(10, 2))
        >>> matched = match_rows({"a": z, "b": -z}, groups=list("pqpqpqpqpq"))
        >>> matched.trials, matched.readings
        (array([0, 0, 0, 0, 0, 1, 1, 1, 1, 1]), ["spaces 'a', 'b': 10 rows x 2 channels"])
    """
    has_groups = groups is not None
    tables = {label: _read(label, source) for label, source in sources.items()}
    readings = _readings(tables)
    notes = _readings({label: table for label, table in tables.items() if table.remarks})
    tables, is_kept = _rows_kept_by_all(tables)
    _check_row_counts(tables)
    _check_second_axes(tables)
    if groups is not None:
        trials = number_groups(groups, sources, [(len(is_kept), table.values.shape[1]) for table in tables.values()])
        trials = trials[is_kept]

    tables, notes_on_moves = align_rows(tables, has_groups)
    notes += notes_on_moves
    for (label_a, a), (label_b, b) in combinations(tables.items(), 2):
        notes += check_same_samples(a, b, f"{_title(label_a, a)} and {_title(label_b, b)}", has_groups)
    if not has_groups:
        with_trials = [label for label, table in tables.items() if table.trial is not None]
        trials = rows.trial_numbers(tables[(with_trials or list(tables))[0]])
        if with_trials:
            notes.append(f"groups: the {trials.max() + 1} trials of {with_trials[0]!r}")

    order = _order_in_time(tables, trials, notes)
    trials = pd.factorize(trials[order])[0]
    for label, table in tables.items():
        table = table.take(order)
        if not table.request.raw:
            with naming(f"space {label!r}"):
                gaps.check_no_padding(table, trials)
        if _is_symmetric(table.values):
            notes.append(f"space {label!r} is symmetric, like a matrix of distances, but is scored as features")
        tables[label] = replace(table, values=_without_rounding_noise(table.values))
    return MatchedRows(tables, trials, readings, notes)


def _read(label: str, source: object) -> Table:
    """Read one space, and name it in any error."""
    with naming(f"space {label!r}"):
        table = read(source)
        if not isinstance(source, Table):
            _check_members_are_no_seeds(table)
    k = table.values.shape[1]
    if k > MAX_FEATURES:
        raise InputError(f"space {label!r} has {k:,} features, above the limit of {MAX_FEATURES:,}; pool or project it")
    return table


def _readings(tables: dict[str, Table]) -> list[str]:
    """A line for each way in which spaces were read, with the labels of those spaces."""
    labels_by_description: dict[str, list[str]] = {}
    for label, table in tables.items():
        labels_by_description.setdefault(table.description, []).append(repr(label))
    lines = []
    for description, labels in labels_by_description.items():
        lines.append(f"{'space' if len(labels) == 1 else 'spaces'} {listing(labels)}: {description}")
    return lines


def _check_members_are_no_seeds(table: Table) -> None:
    """A few long arrays that align with each other row by row are more likely seeds or layers than trials."""
    lengths = table.member_lengths
    if len(set(lengths)) != 1 or len(lengths) < 2 or lengths[0] < 5 * len(lengths):
        return
    first, second = np.split(table.values, len(lengths))[:2]
    if cka(first[:500], second[:500]) > 0.3:
        problem = f"its {len(lengths)} arrays seem to hold the same samples, but a list holds trials or batches"
        fix = f"give seeds as a dict, such as dict(enumerate(seeds)), or {table.request.call()} to join them"
        raise InputError(f"{problem}; {fix}")


def _check_second_axes(tables: dict[str, Table]) -> None:
    """In (N, layers, D) arrays taken for trials, the mean of each layer makes unrelated models seem aligned."""
    stacked = [(label, table) for label, table in tables.items() if table.shape and table.request.axes is None]
    if len(stacked) < 2:
        return
    (label_a, a), (label_b, b) = stacked[0], stacked[-1]
    n, T = a.shape
    if n < 4 * T or T > 100:
        return
    x, y = (table.values.reshape(n, T, -1)[: 1000 // T] for table in (a, b))
    as_trials = cka(np.concatenate(x), np.concatenate(y))
    without_means = cka(np.concatenate(x - x.mean(axis=0)), np.concatenate(y - y.mean(axis=0)))
    if as_trials - without_means > 0.3:
        problem = (
            f"{label_a!r} and {label_b!r} may hold {n} trials of {T} steps, or {n} samples at {T} layers: cka is "
            f"{as_trials:z.3f}, and {without_means:z.3f} without the mean of each of the {T}"
        )
        readings = {"for trials": {"axes": "trial,time,channel"}, "for layers": {"axes": "sample,channel,channel"}}
        raise a.request.ambiguous(problem, readings)


def _rows_kept_by_all(tables: dict[str, Table]) -> tuple[dict[str, Table], Array]:
    """A row that one space has left out as padding or a gap is left out of all. Also says which rows are kept."""
    masks = [np.ones(len(table.values), bool) if table.is_kept is None else table.is_kept for table in tables.values()]
    if len({len(mask) for mask in masks}) > 1:  # some came without those rows
        return tables, np.ones(masks[0].sum(), bool)
    has_labels = any(table.time is not None or table.id_names for table in tables.values())
    are_padded_alike = len({mask.sum() for mask in masks}) == 1 and not any(t.request.gaps for t in tables.values())
    if has_labels and are_padded_alike:  # the labels will match the rows, in whatever order
        return tables, masks[0]
    is_kept = np.logical_and.reduce(masks)
    kept_rows = [np.flatnonzero(is_kept[mask]) for mask in masks]
    return {label: tables[label].take(kept) for label, kept in zip(tables, kept_rows, strict=True)}, is_kept


def _title(label: str, table: Table) -> str:
    """A space in a message, with its file if it has one."""
    return f"space {label!r}" if table.name == "data" else f"space {label!r} ({table.name})"


def _check_row_counts(tables: dict[str, Table]) -> None:
    """Refuse spaces with different numbers of rows or of trials, or with too few rows."""
    for (label_a, a), (label_b, b) in combinations(tables.items(), 2):
        if len(a.values) != len(b.values):
            problem = f"{_title(label_a, a)} has {len(a.values)} rows and {_title(label_b, b)} has {len(b.values)}"
            raise InputError(f"{problem}; {_fix_for_row_counts(label_a, a, label_b, b)}")
        if a.shape and b.shape and a.shape != b.shape:
            of_a = f"space {label_a!r} has {a.shape[0]} trials of {a.shape[1]} rows"
            of_b = f"{label_b!r} {b.shape[0]} of {b.shape[1]}"
            raise InputError(f'{of_a} and {of_b}; if one has time first, read it with axes="time,trial,channel"')

    label, table = next(iter(tables.items()))
    N, k = table.values.shape
    if N < MIN_ROWS:
        fix = "it looks transposed, so give (samples, features) with" if k >= MIN_ROWS else "give"
        raise InputError(f"space {label!r} has {N} rows; {fix} {MIN_ROWS} rows or more")


def _fix_for_row_counts(label_a: str, a: Table, label_b: str, b: Table) -> str:
    """The likeliest way to mend two spaces whose numbers of rows differ."""
    suspects = []  # those with as many columns as the other has rows; the one with fewer rows is the likelier
    if a.values.shape[1] == len(b.values):
        suspects.append((len(a.values), label_a))
    if b.values.shape[1] == len(a.values):
        suspects.append((len(b.values), label_b))
    if suspects:
        _, label = min(suspects)
        return f"{label!r} looks transposed, so give (samples, features)"
    if a.member_lengths or b.member_lengths:
        return "a list is joined as trials or batches, so give seeds as a dict, such as dict(enumerate(seeds))"
    if a.shape or b.shape:
        call = (a if a.shape else b).request.call(axes="sample,channel,channel")
        return f"three axes are taken for trials, so for a row for each sample pick one layer, or give {call}"
    return "give every space one row for each sample"


def _order_in_time(tables: dict[str, Table], trials: Array, notes: list[str]) -> Array:
    """The rows by trial, and within a trial by the first times that a space has, or else by its counter."""
    times = [table.time for table in tables.values()]
    counters = [rows.clock(table) for table in tables.values()]
    time = next((clock for clock in times + counters if clock is not None), None)

    order, is_reordered = rows.by_time(time, trials)
    if is_reordered:
        notes.append(rows.REORDERED)
    elif time is not None and ((np.diff(time[order]) < 0) & (np.diff(trials[order]) == 0)).any():
        notes.append("times repeat and run backwards, but p-values take the rows as they stand; give groups")
    return order


def _is_symmetric(z: Array) -> bool:
    if z.shape[0] != z.shape[1]:
        return False
    corner = z[:50, :50]  # spares most large spaces the full test
    return np.allclose(corner, corner.T) and np.allclose(z, z.T)


def _without_rounding_noise(z: Array) -> Array:
    """Make a column constant if it varies only in the last bits of float32, as a saturated unit does.

    Z-scoring would blow such noise up to the size of a real feature. The column may have been saved as text since, so
    it is known by its values, not by its type: there are few of them, float32's steps apart.
    """
    largest = z.max(axis=0)
    spans = largest - z.min(axis=0)
    spans_a_few_steps = (spans > 2e-8 * np.abs(largest)) & (spans <= 5e-7 * np.abs(largest))
    flat_columns = [j for j in np.flatnonzero(spans_a_few_steps) if len(np.unique(z[:, j])) <= 9]
    if flat_columns:
        z = z.copy()
        z[:, flat_columns] = z[0, flat_columns]
    return z
