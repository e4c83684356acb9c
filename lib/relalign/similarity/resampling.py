"""Nulls and intervals that respect time. The N rows are sorted by trajectory; `lengths` counts each one's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array
from scipy.stats import t as student

MIN_TRAJECTORIES = 5  # fewer have at most 24 orders, too few to test at the 5% level
FOLDS = 10
ENOUGH = 10  # null scores that reach the observed one, after which the p-value is plainly large


@dataclass(frozen=True)
class Null:
    """The rows that a test uses, and a random reordering of them that keeps their autocorrelation."""

    name: str
    rows: Array
    count: int  # how many orders there are
    reorder: Callable[[np.random.Generator], Array]

    def orders(self, n: int, rng: np.random.Generator) -> Iterator[Array]:
        """Up to n distinct orders other than the observed one. Drawing that one again would cost power."""
        seen = {np.arange(len(self.rows)).tobytes()}
        while len(seen) < min(n + 1, self.count):
            order = self.reorder(rng)
            if order.tobytes() not in seen:
                seen.add(order.tobytes())
                yield order


def swap_length(lengths: Array) -> int:
    """The length T that keeps most rows if longer trajectories are cut to T and shorter ones set aside."""
    longest = np.sort(lengths)[::-1]
    kept = longest * np.arange(1, len(longest) + 1)
    return int(longest[MIN_TRAJECTORIES - 1 + kept[MIN_TRAJECTORIES - 1 :].argmax()])


def swap_null(lengths: Array, limit: int, rng: np.random.Generator) -> Null:
    """Swap whole trajectories, step t for step t. Past `limit` rows, all keep the same random steps."""
    T = swap_length(lengths)
    starts = (np.cumsum(lengths) - lengths)[lengths >= T]
    starts = np.sort(rng.permutation(starts)[:limit])
    steps = np.sort(rng.permutation(T)[: limit // len(starts)])
    grid = np.arange(len(starts) * len(steps)).reshape(len(starts), -1)
    rows = (starts[:, None] + steps).ravel()
    return Null("swap", rows, math.factorial(len(starts)), lambda rng: rng.permutation(grid).ravel())


def shift_null(lengths: Array, limit: int) -> Null:
    """Rotate each trajectory in time by its own random lag. Past `limit` rows, keep evenly spaced ones.

    Small lags are drawn like any other: leaving them out would make p too small.
    """
    N = int(lengths.sum())
    rows = np.arange(0, N, math.ceil(N / limit))
    group = np.searchsorted(np.cumsum(lengths), rows, side="right")
    _, starts, group, counts = np.unique(group, return_index=True, return_inverse=True, return_counts=True)
    first = starts[group]
    step = np.arange(len(rows)) - first
    count = math.prod(counts.tolist())
    return Null("shift", rows, count, lambda rng: first + (step + rng.integers(counts)[group]) % counts[group])


def can_swap(lengths: Array) -> bool:
    """Enough trajectories, none with most of the rows, and a twentieth of the rows left at equal length."""
    if len(lengths) < MIN_TRAJECTORIES or 2 * lengths.max() > lengths.sum():
        return False
    T = swap_length(lengths)
    return bool(20 * T * (lengths >= T).sum() >= lengths.sum())


def choose_null(lengths: Array, limit: int, rng: np.random.Generator) -> Null:
    """Swaps wherever possible, since they need no stationarity."""
    return swap_null(lengths, limit, rng) if can_swap(lengths) else shift_null(lengths, limit)


def p_value(statistic: Callable[[Array], float], null: Null, resamples: int, rng: np.random.Generator) -> float:
    """One-sided Monte Carlo p-value, with the early stop of Besag and Clifford (1991), which stays valid."""
    observed = statistic(np.arange(len(null.rows)))
    reached = drawn = 0
    for drawn, order in enumerate(null.orders(resamples, rng), 1):
        reached += statistic(order) >= observed - 1e-7 * abs(observed)
        if reached == ENOUGH:
            return ENOUGH / drawn
    return float(reached + 1) / (drawn + 1)


def trajectory_folds(lengths: Array) -> Array:
    """(N,): the fold of each row. Whole trajectories are dealt out, longest first, to even the folds."""
    fold = np.empty(len(lengths), int)
    fold[np.argsort(-lengths, kind="stable")] = np.arange(len(lengths)) % FOLDS
    return np.repeat(fold, lengths)


def block_folds(N: int) -> Array:
    """(N,): the fold of each row, in consecutive blocks."""
    return np.arange(N) * FOLDS // N


def jackknife(scores: Array, samples: Array, held_out: Array | None) -> Array:
    """(2, P) 95% limits, from the (1 + folds, P) scores on all rows and then on all but each fold.

    A finite sample inflates these scores, so the limits reach around both the score and an estimate without
    that bias: the held-out score if there is one, and otherwise the jackknife's own.
    """
    score, replicates, shares, folds = scores[0], scores[1:], samples[1:].mean(1), len(samples) - 1
    margin = student.ppf(0.975, folds - 1) * np.sqrt((folds - 1) * replicates.var(0))
    corrected = score - shares @ (replicates - score) if held_out is None else held_out
    return np.array([np.minimum(score, corrected) - margin, np.maximum(score, corrected) + margin])
