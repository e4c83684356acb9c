"""`compare`: scores with intervals and p-values for every pair of spaces. Shapes: N rows, k features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError, check_choice, check_count
from relalign.similarity import resampling
from relalign.similarity.inputs import matched
from relalign.similarity.metrics import (
    DRAWS,
    MAX_ROWS,
    METRICS,
    RELATIVE,
    Sampling,
    centre,
    sample_scores,
    statistic,
    whitened,
)

TEST_ROWS = dict.fromkeys(METRICS, 1000) | {"rsa": MAX_ROWS["rsa"]}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`.

    `table` has a row for each pair and metric: a, b, metric, score, low, high (a 95% interval), p_value and
    null ("swap" or "shift"). `notes` says, a line each, how they were obtained and what they assume.
    """

    table: pd.DataFrame
    notes: list[str]

    def __repr__(self) -> str:
        formats = {"p_value": "{:.3g}".format}
        table = self.table.to_string(index=False, float_format="{:.3f}".format, formatters=formats)
        return "\n".join([table, "", *(f"- {note}" for note in self.notes)])


def compare(
    spaces: Mapping[str, Any],
    *,
    groups: Any = None,
    metrics: Iterable[str] = METRICS,
    anchors: int = 80,
    whiten: bool = False,
    resamples: int = 199,
    seed: int = 0,
) -> Comparison:
    """Score how alike each pair of spaces is, with a 95% interval and a p-value that suit time series.

    spaces: names -> (N, k) arrays, tensors, DataFrames or paths, or what `read` returns; k may differ. Row i is the
        same sample in each, unless the rows carry times or ids, which then match and order them.
    groups: each row's trajectory. None takes the trials that the spaces carry; else one series, or independent rows.
    metrics: any of cosine, rank, top1, cka, rsa and procrustes. Higher is more alike, and 1 is the most.
    anchors: how many rows serve as anchors for cosine, rank and top1; at most half of the rows do.
    whiten: make every score invariant to invertible linear maps of a space.
    resamples: the most draws from the null. The smallest possible p-value is 1 / (resamples + 1).
    """
    chosen, sampling = _check_metrics(metrics), _check_sampling(anchors, whiten, seed)
    check_count("resamples", resamples, 1)
    given, trials, remarks = matched(spaces, groups)
    prepared, lengths = _prepare(given, whiten), np.bincount(trials)
    del given
    N, arrays = int(lengths.sum()), list(prepared.values())
    nulls = {name: resampling.choose_null(lengths, TEST_ROWS[name], sampling.rng("test")) for name in chosen}
    swapped = resampling.can_swap(lengths)
    folds = resampling.trajectory_folds(lengths) if swapped else resampling.block_folds(N)
    samples = folds != np.arange(-1, folds.max() + 1)[:, None]  # all rows, then all but each fold

    results = {}
    for metric, null in nulls.items():
        scores, held_out = sample_scores(metric, arrays, samples, sampling)
        if metric == "procrustes":  # near 0, only its square has the 1 / N bias that the jackknife removes
            limits = np.sqrt(resampling.jackknife(scores**2, samples, held_out).clip(0))
        else:
            limits = resampling.jackknife(scores, samples, held_out)
        p_values = [
            resampling.p_value(statistic(metric, x, y, sampling), null, resamples, sampling.rng("null"))
            for x, y in combinations([z[null.rows] for z in arrays], 2)
        ]
        floor = 0 if metric in ("top1", "procrustes") else -1
        results[metric] = np.column_stack([*np.clip([scores[0], *limits], floor, 1), p_values])
    table = _table(prepared, results, ["score", "low", "high", "p_value"]).assign(null=null.name)
    notes = _swap_notes(lengths) if swapped else _shift_notes(lengths, prepared)
    return Comparison(table, remarks + notes + _size_notes(prepared, nulls, sampling))


def point_scores(
    spaces: Mapping[str, Any],
    *,
    metrics: Iterable[str] = METRICS,
    anchors: int = 80,
    whiten: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """The columns a, b, metric and score of `compare`, without resampling, for all pairs of many spaces."""
    chosen, sampling = _check_metrics(metrics), _check_sampling(anchors, whiten, seed)
    given, trials, _ = matched(spaces, None, raw=True)
    arrays, everything = list((prepared := _prepare(given, whiten)).values()), np.ones((1, len(trials)), bool)
    results = {name: sample_scores(name, arrays, everything, sampling)[0].T.clip(-1, 1) for name in chosen}
    return _table(prepared, results, ["score"])


def _table(names: Iterable[str], results: dict[str, Array], columns: list[str]) -> pd.DataFrame:
    pairs = enumerate(combinations(names, 2))
    rows = [(a, b, metric, *values[i]) for i, (a, b) in pairs for metric, values in results.items()]
    return pd.DataFrame(rows, columns=["a", "b", "metric", *columns])


def _swap_notes(lengths: Array) -> list[str]:
    notes = [
        f"p-values: swaps of whole trajectories ({len(lengths)}), assumed independent and alike; a time "
        "course that they all share is part of the null, so p tests for alignment beyond it",
        f"intervals: 95%, jackknife over {min(len(lengths), resampling.FOLDS)} folds of whole trajectories, "
        "assumed independent",
    ]
    if lengths.min() < lengths.max():
        T = resampling.swap_length(lengths)
        notes.append(
            f"trajectories differ in length: p-values use the first {T} rows of the {(lengths >= T).sum()} "
            "that are at least that long"
        )
    return notes


def _shift_notes(lengths: Array, spaces: dict[str, Array]) -> list[str]:
    N, series = int(lengths.sum()), "the series" if len(lengths) == 1 else "each trajectory"
    notes = [
        f"p-values: circular shifts of {series}, assumed stationary (no trend or transient) and much longer "
        "than its memory",
        f"intervals: 95%, jackknife over {resampling.FOLDS} consecutive blocks, assumed nearly independent",
    ]
    if 1 < len(lengths) < resampling.MIN_TRAJECTORIES:
        notes.append(
            f"too few trajectories to swap ({len(lengths)}; give {resampling.MIN_TRAJECTORIES} or more): "
            "with shifts, a time course that they share counts as alignment"
        )
    elif len(lengths) > 1:
        notes.append("trajectories differ too much in length to swap; cut them to similar lengths")
    elif N <= 20:
        notes.append(f"{N} rows have too few shifts to show p < 0.05; give more rows")
    lag = max(N // (2 * resampling.FOLDS), 1)
    for name, z in spaces.items():
        if np.vecdot(z[lag:], z[:-lag]).sum() > (0.3 + 2 / np.sqrt(N)) * np.vecdot(z, z).sum():
            notes.append(
                f"space {name!r} is still correlated with itself {lag} rows later: if it drifts, p-values "
                "are too small and intervals too narrow; give independent trajectories as groups"
            )
    return notes


def _size_notes(spaces: dict[str, Array], nulls: dict[str, resampling.Null], sampling: Sampling) -> list[str]:
    N, notes = len(next(iter(spaces.values()))), []
    if any(metric in RELATIVE for metric in nulls):
        m = sampling.m(min(N, MAX_ROWS["cosine"]))
        reduced = f" (reduced from {sampling.anchors} to half of the rows)" if m < sampling.anchors else ""
        notes.append(f"anchors: {m}{reduced}, drawn {DRAWS} times and left out of the score")
    scored = {metric: min(N, MAX_ROWS.get(metric, N)) for metric in nulls}
    tested = {metric: len(null.rows) for metric, null in nulls.items()}
    for what, counts in [("scores and intervals", scored), ("p-values", tested)]:
        for count in sorted(set(counts.values()) - {N}):
            names = ", ".join(metric for metric in counts if counts[metric] == count)
            notes.append(f"{what} of {names} use a subsample of {count} of the {N} rows")
    if sampling.whiten:
        notes.append("whitened; dimensions kept: " + ", ".join(f"{n!r} {z.shape[1]}" for n, z in spaces.items()))
    if wide := [repr(name) for name, z in spaces.items() if z.shape[1] > N]:
        notes.append(
            f"more features than rows in {', '.join(wide)}: unrelated spaces then score above 0, procrustes "
            "most, so read the p-values; check too that rows are samples"
        )
    return notes


def _check_metrics(metrics: Iterable[str]) -> list[str]:
    names = list(metrics) if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
    if not names:
        raise InputError(f"metrics is empty; choose from {', '.join(METRICS)}")
    for name in names:
        check_choice("metric", name, METRICS)
    return list(dict.fromkeys(names))


def _check_sampling(anchors: int, whiten: bool, seed: int) -> Sampling:
    check_count("anchors", anchors, 2)
    check_count("seed", seed, 0)
    return Sampling(int(anchors), bool(whiten), int(seed))


def _prepare(arrays: dict[str, Array], whiten: bool) -> dict[str, Array]:
    """Centred copies, whitened on request."""
    prepared = {}
    for name, z in arrays.items():
        if (z == z[0]).all():
            raise InputError(f"space {name!r} is constant, so it has no geometry; leave it out")
        prepared[name] = whitened(centre(z)) if whiten else centre(z)
        if whiten and 2 * prepared[name].shape[1] > len(z):
            raise InputError(
                f"space {name!r} spans {prepared[name].shape[1]} dimensions with {len(z)} rows, so whitening "
                "would erase its geometry; give at least twice as many rows as dimensions, or do not whiten"
            )
    return prepared
