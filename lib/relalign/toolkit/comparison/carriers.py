"""Whether a few columns or rows carry a score. If so a note says it; if they are bookkeeping or filler, it is refused.

Only what stands out in its own space is a suspect. A suspect *carries* a score if CKA is another without it.
"""

from collections.abc import Iterable
from itertools import product

import numpy as np
from numpy import ndarray as Array

from relalign._runtime.linalg import centred, safe_divisor
from relalign.errors import InputError
from relalign.metrics import cka
from relalign.toolkit.readers import Table
from relalign.toolkit.readers.cells import are_whole
from relalign.toolkit.readers.files import naming
from relalign.toolkit.readers.table import listing

FEW_COLUMNS = 5
SAMPLE_ROWS = 500  # the rows that are scored with and without a suspect
MOST_NOTES = 4


def check_carriers(tables: dict[str, Table], pairs: Iterable[Array]) -> list[str]:
    """Refuse a score that rests on bookkeeping or on filled rows, and note one that rests on few columns or rows.

    Args:
        tables: The spaces, by label, with the same samples in the same rows.
        pairs: The places in `tables` of each two that are scored.

    Returns:
        The notes.

    Example:
        >>> from relalign import read
        >>> a, b = np.random.default_rng(0).normal(size=(2, 100, 8))
        >>> a[:, 2] = b[:, 0] = 30 * a[:, 2]
        >>> b[:, 0] += 5 * b[:, 1]
        >>> check_carriers({"a": read(a), "b": read(b)}, [(0, 1)])
        ["column 3 of 'a' and column 1 of 'b' carry the score of 'a' and 'b': cka is 0.963, and -0.002 without"]
    """
    labels, spaces = list(tables), list(tables.values())
    sample = np.sort(np.random.default_rng(0).permutation(len(spaces[0].values))[:SAMPLE_ROWS])
    large_columns, suspect_columns, large_rows = [], [], []
    for label, table in tables.items():
        z = table.values[sample]
        large_columns.append(_large_columns(z))
        suspect_columns.append(sorted({*large_columns[-1], *_few_whole_columns(z)}))
        large_rows.append(_large_rows(table.values, z))
        with naming(f"space {label!r}"):
            _check_no_filled_rows(table, large_rows[-1])

    notes: list[str] = []
    noted: set[int] = set()  # each space is looked at in its first pair only
    for i, j in pairs:
        a, b = spaces[i], spaces[j]
        with naming(f"spaces {labels[i]!r} and {labels[j]!r}"):
            _check_no_shared_bookkeeping(a, b, suspect_columns[i], suspect_columns[j], sample)
        is_new = any(space not in noted and (large_columns[space] or len(large_rows[space])) for space in (i, j))
        if is_new and len(notes) < MOST_NOTES:
            noted |= {i, j}
            pair = {labels[i]: a, labels[j]: b}
            notes += _on_columns(pair, [large_columns[i], large_columns[j]], sample)
            notes += _on_rows(pair, np.union1d(large_rows[i], large_rows[j]), sample)
    return notes


def _large_columns(z: Array) -> list[int]:
    """The few columns whose variance is several times that of any other, and which outweigh all the others in CKA."""
    variances = np.square(centred(z)).sum(axis=0)
    order = np.argsort(-variances)
    variances = variances[order]
    for n in range(1, min(FEW_COLUMNS, len(order) // 2) + 1):
        outweigh = np.square(variances[:n]).sum() > np.square(variances[n:]).sum() > 0
        if outweigh and variances[n - 1] > 4 * variances[n]:
            return sorted(order[:n].tolist())
    return []


def _few_whole_columns(z: Array) -> list[int]:
    """The columns that vary in whole numbers, as labels do; unless that is what the space is made of."""
    whole = np.flatnonzero((z == z.round()).all(axis=0) & (z != z[0]).any(axis=0))
    return whole.tolist() if len(whole) <= min(FEW_COLUMNS, z.shape[1] - 1) else []


def _large_rows(z: Array, sample: Array) -> Array:
    """The rows that lie several times as far from the middle as the usual one, if they hold most of the variance."""
    middle = np.median(sample[:: max(len(sample) // 50, 1)], axis=0).astype(float)
    scale = safe_divisor(max(float(z.max()), -float(z.min())))  # keeps the squares finite
    blocks = np.array_split(z, z.size // 2**22 + 1)
    squared_distances = np.concatenate([np.square((block - middle) / scale).sum(axis=1) for block in blocks])
    is_large = squared_distances > 25 * np.median(squared_distances)
    is_few = is_large.mean() < 0.25
    holds_most = squared_distances[is_large].sum() > squared_distances[~is_large].sum() > 0
    return np.flatnonzero(is_large & is_few & holds_most)


def _check_no_filled_rows(table: Table, large_rows: Array) -> None:
    """Refuse rows that are filled with one number, far beyond all the numbers of the other rows."""
    z = table.values
    least, most = z.min(axis=1), z.max(axis=1)
    suspects = np.union1d(np.flatnonzero(least == most), large_rows)
    if table.request.raw or z.shape[1] < 2 or not 0 < len(suspects) < len(z) / 2:
        return
    low, high = float(np.delete(least, suspects).min()), float(np.delete(most, suspects).max())
    fillers = np.median(z[suspects], axis=1)
    is_filled = (z[suspects] == fillers[:, None]).mean(axis=1) > 0.5
    margin = 0.1 * (high - low)
    is_filled &= (fillers < low - margin) | (fillers > high + margin)
    if is_filled.any():
        marks = [float(str(filler)) for filler in np.unique(fillers[is_filled])]
        shown = listing([f"{mark:g}" for mark in marks])
        problem = f"{table.where(*suspects[is_filled])} would carry the score, filled with {shown} like missing ones"
        readings: dict[str, dict] = {"to leave them out": {"missing": marks[:8], "gaps": "split"}}
        raise table.request.ambiguous(problem, readings | {"if they are data": {"raw": True}})


def _check_no_shared_bookkeeping(a: Table, b: Table, of_a: list[int], of_b: list[int], sample: Array) -> None:
    """Refuse columns that are the same in both spaces, if they are labels that move the score, or if they swamp it."""
    if a.request.raw or b.request.raw:
        return
    shared = []
    for i, j in product(of_a, of_b):
        x, y = a.values[:, i], b.values[:, j]
        if np.allclose(x, y, rtol=2e-7, atol=0):  # one may have been saved in float32
            shared.append((i, j))
        elif not (a.is_array or b.is_array) and _may_be_ids(x) and np.array_equal(np.sort(x), np.sort(y)):
            raise _refusal(a, [i], f"{a.column(i)} holds the same in both, like ids, but in different orders")

    in_a, in_b = sorted({i for i, _ in shared}), sorted({j for _, j in shared})
    if not shared or len(in_a) == a.values.shape[1] or len(in_b) == b.values.shape[1]:
        return
    x, y = a.values[sample], b.values[sample]
    with_them, without = cka(x, y), _cka_without(x, y, in_a, in_b)
    if are_whole(x[:, in_a]):
        x, y = (centred(z) / safe_divisor(centred(z).std(axis=0)) for z in (x, y))  # as the anchor metrics see them
        change_in_z_scores = cka(x, y) - _cka_without(x, y, in_a, in_b)
        carries = max(abs(with_them - without), abs(change_in_z_scores)) > 0.01
    else:
        carries = with_them > 0.99 and without < 0.9
    if carries:
        titles = " and ".join(a.column(i) for i in in_a)
        raise _refusal(a, in_a, f"both hold the same in {titles}, like bookkeeping: {_scores(with_them, without)}")


def _may_be_ids(x: Array) -> bool:
    return are_whole(x) and len(np.unique(x)) > len(x) / 2


def _refusal(table: Table, columns: list[int], problem: str) -> InputError:
    keys = [table.channels[j] if table.channels else table.position(j) for j in columns]
    readings: dict[str, dict] = {"for each to set it aside": {"ignore": [*(table.request.ignore or []), *keys]}}
    if len(keys) == 1 and _may_be_ids(table.values[:, columns[0]]):
        readings = {"for each to match the rows by it": {"ids": keys[0]}}
    return table.request.ambiguous(problem, readings | {"if it is data": {"raw": True}})


def _cka_without(x: Array, y: Array, columns_of_x: list[int], columns_of_y: list[int]) -> float:
    return cka(np.delete(x, columns_of_x, axis=1), np.delete(y, columns_of_y, axis=1))


def _scores(with_them: float, without: float) -> str:
    return f"cka is {with_them:z.3f}, and {without:z.3f} without"


def _on_columns(pair: dict[str, Table], columns: list[list[int]], sample: Array) -> list[str]:
    titles = []
    for (label, table), large in zip(pair.items(), columns, strict=True):
        titles += [f"{table.column(j)} of {label!r}" for j in large]
    if not titles:
        return []
    x, y = (table.values[sample] for table in pair.values())
    with_them, without = cka(x, y), _cka_without(x, y, *columns)
    carries = abs(with_them - without) > 0.2
    return [_note(" and ".join(titles), len(titles), pair, with_them, without)] if carries else []


def _on_rows(pair: dict[str, Table], large_rows: Array, sample: Array) -> list[str]:
    if not len(large_rows):
        return []
    a, b = pair.values()
    scored = np.union1d(sample, large_rows[:SAMPLE_ROWS])
    others = np.setdiff1d(sample, large_rows)
    with_them, without = cka(a.values[scored], b.values[scored]), cka(a.values[others], b.values[others])
    # CKA leaves out each row's product with itself, so it may miss a lone row that sways the other metrics.
    carries = abs(with_them - without) > 0.2 or len(large_rows) == 1
    return [_note(a.where(*large_rows), len(large_rows), pair, with_them, without)] if carries else []


def _note(subject: str, count: int, pair: dict[str, Table], with_them: float, without: float) -> str:
    first, second = pair
    verb = "carries" if count == 1 else "carry"
    return f"{subject} {verb} the score of {first!r} and {second!r}: {_scores(with_them, without)}"
