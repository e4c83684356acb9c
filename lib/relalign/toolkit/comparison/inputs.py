"""From what a user gives `compare` to arrays whose rows are the same samples, trial by trial and in time order."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.comparison.groups import Groups, number_groups
from relalign.toolkit.comparison.row_order import align_rows
from relalign.toolkit.readers import Table, read, rows

MIN_ROWS = 10
MAX_FEATURES = 1_000_000


def match_rows(
    sources: Mapping[str, object], groups: Groups, raw: bool = False
) -> tuple[dict[str, Array], Array, list[str]]:
    """Read the spaces, check that they hold the same samples, and sort their rows by trajectory and time.

    Args:
        sources: Arrays, tensors, DataFrames, paths or tables, by label.
        groups: As for `compare`.
        raw: Take every column for a feature and every row for a sample, without guessing.

    Returns:
        Each space as an (N, k) array; the number of each row's trajectory; and notes on all that was set aside or
        moved.

    Example:
        >>> z = np.random.default_rng(0).normal(size=(10, 2))
        >>> arrays, trials, notes = match_rows({"a": z, "b": -z}, groups=list("pqpqpqpqpq"))
        >>> trials
        array([0, 0, 0, 0, 0, 1, 1, 1, 1, 1])
    """
    tables = {label: _read(label, source, raw) for label, source in sources.items()}
    notes = [f"space {label!r}: {'; '.join(table.said)}" for label, table in tables.items() if table.said]
    _check_row_counts(tables)
    trials = None
    if groups is not None:
        trials = number_groups(groups, sources, [table.values.shape for table in tables.values()])

    tables, notes_on_alignment = align_rows(tables, has_groups=groups is not None)
    notes += notes_on_alignment
    notes += _check_same_samples(tables, has_groups=groups is not None)
    if trials is None:
        trials = _trials_of_spaces(tables, notes)

    order = _order_in_time(tables, trials, notes)
    trials = trials[order]
    arrays = {label: table.take(order).values for label, table in tables.items()}

    is_padding = _find_padding({label: z for label, z in arrays.items() if not tables[label].raw}, trials, notes)
    if is_padding.any():
        arrays = {label: z[~is_padding] for label, z in arrays.items()}
        trials = trials[~is_padding]
    if len(trials) < MIN_ROWS:
        raise InputError(f"only {len(trials)} rows are no padding; give {MIN_ROWS} rows or more")

    arrays = {label: _without_rounding_noise(z) for label, z in arrays.items()}
    return arrays, pd.factorize(trials)[0], notes


def _read(label: str, source: object, raw: bool) -> Table:
    """Read one space, and name it in any error."""
    is_layer = isinstance(source, torch.Tensor) and hasattr(source, "from_layer")  # then no column is a counter
    try:
        table = read(source, raw=raw or is_layer)
    except InputError as error:
        raise InputError(f"space {label!r}: {error}") from None
    k = table.values.shape[1]
    if k > MAX_FEATURES:
        raise InputError(f"space {label!r} has {k:,} features, above the limit of {MAX_FEATURES:,}; pool or project it")
    return table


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
    if a.shape or b.shape:
        return "give every space one row for each sample, or name an array's axes with ra.read"
    return "give every space one row for each sample"


def _check_same_samples(tables: dict[str, Table], has_groups: bool) -> list[str]:
    """Refuse spaces that disagree on the trial or the time of a row. Times that were only guessed get a note."""
    notes = []
    for (label_a, a), (label_b, b) in combinations(tables.items(), 2):
        disagreements = []
        if a.trial is not None and b.trial is not None and not has_groups:
            disagreements.append(("trial", pd.factorize(a.trial)[0] != pd.factorize(b.trial)[0]))
            if set(a.trial) == set(b.trial):  # the same labels in another order are other trials
                disagreements.append(("trial", a.trial != b.trial))
        if a.time is not None and b.time is not None:
            usual_step = np.median(np.diff(np.unique(a.time))) if np.ptp(a.time) else 0
            time_differs = np.abs(a.time - b.time) > 0.4 * usual_step
            if "guessed" not in (a.clock, b.clock):
                disagreements.append(("time", time_differs))
            elif time_differs.any():
                notes.append(
                    f"{label_a!r} and {label_b!r} seem to have different times; their rows are paired in order"
                )

        for column, differs in disagreements:
            if differs.any():
                place = a.where(differs.argmax())
                problem = f"{_title(label_a, a)} and {_title(label_b, b)} disagree on the {column} in {place}"
                raise InputError(f"{problem}; give both the same samples, or read one with {column}=False to ignore it")
    return notes


def _trials_of_spaces(tables: dict[str, Table], notes: list[str]) -> Array:
    """(N,): the trials of the first space that has any, with a note. If none has, all rows are one series."""
    N = len(next(iter(tables.values())).values)
    for label, table in tables.items():
        if table.trial is not None:
            trials = rows.codes(table.trial, N)
            notes.append(f"groups: the {trials.max() + 1} trials of {label!r}")
            return trials
    return np.zeros(N, int)


def _order_in_time(tables: dict[str, Table], trials: Array, notes: list[str]) -> Array:
    """The rows by trial, and within a trial by the first times that a space has, or else by its counter."""
    times = [table.time for table in tables.values()]
    counters = [rows.clock(table) for table in tables.values()]
    time = next((clock for clock in times + counters if clock is not None), None)

    order = rows.by_time(time, trials)
    if rows.is_reordered(order, trials):
        notes.append("the rows were put in the order of their times or ids")
    elif time is not None:
        steps_back = (np.diff(time[order]) < 0) & (np.diff(trials[order]) == 0)
        if steps_back.any():
            notes.append("times repeat and run backwards, but p-values take the rows as they stand; give groups")
    return order


def _find_padding(arrays: dict[str, Array], trials: Array, notes: list[str]) -> Array:
    """(N,): the rows that pad a trial in any of these spaces. Notes say so, and say if a space looks like distances."""
    is_padding = np.zeros(len(trials), bool)
    for label, z in arrays.items():
        pads_this_space, remarks = rows.padding(z, trials)
        is_padding |= pads_this_space
        if _is_symmetric(z):
            remarks = [*remarks, "it is symmetric, like a matrix of distances, but its columns are scored as features"]
        notes += [f"space {label!r}: {remark}" for remark in remarks]
    return is_padding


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
