"""Nulls and folds that respect time. The N rows are sorted by trajectory; `lengths` counts each one's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
from numpy import ndarray as Array

from relalign.toolkit.similarity.spaces import Statistic

MIN_TRAJECTORIES = 5  # fewer have at most 24 orders, too few to test at the 5% level
FOLDS = 10
ENOUGH = 10  # null scores that reach the observed one, after which the p-value is plainly large


@dataclass(frozen=True)
class Null:
    """The rows that a test uses, and a random reordering of them that keeps their autocorrelation."""

    name: str
    rows: Array
    lengths: Array  # of the trajectories within those rows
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
    kept = np.full(len(starts), len(steps))
    return Null("swap", rows, kept, math.factorial(len(starts)), lambda rng: rng.permutation(grid).ravel())


def spaced_rows(N: int, limit: int, spaces: Sequence[Array]) -> Array:
    """At most `limit` evenly spaced rows. If their step meets only a few phases of some cycle, a prime takes its place.

    That shows in the covariance of a space, along a few random directions.
    """
    if (least := math.ceil(N / limit)) == 1:
        return np.arange(N)
    sketches = [z @ np.random.default_rng(0).normal(size=(z.shape[1], 8)) for z in spaces]

    def fair(step: int) -> bool:
        covariances = ((np.cov(x.T), np.cov(x[::step].T)) for x in sketches)
        return all(np.linalg.norm(whole - part) < 0.3 * np.linalg.norm(whole) for whole, part in covariances)

    primes = (n for n in count(least + 1) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return np.arange(0, N, next(filter(fair, [least, *islice(primes, 3)]), least))


def shift_null(lengths: Array, rows: Array) -> Null:
    """Rotate each trajectory in time by its own random lag.

    Small lags are drawn like any other: leaving them out would make p too small.
    """
    group = np.searchsorted(np.cumsum(lengths), rows, side="right")
    _, starts, group, counts = np.unique(group, return_index=True, return_inverse=True, return_counts=True)
    first = starts[group]
    step = np.arange(len(rows)) - first
    orders = math.prod(counts.tolist())
    return Null("shift", rows, counts, orders, lambda rng: first + (step + rng.integers(counts)[group]) % counts[group])


def can_swap(lengths: Array) -> bool:
    """Enough trajectories, none with most of the rows, and a twentieth of the rows left at equal length."""
    if len(lengths) < MIN_TRAJECTORIES or 2 * lengths.max() > lengths.sum():
        return False
    T = swap_length(lengths)
    return bool(20 * T * (lengths >= T).sum() >= lengths.sum())


def choose_null(lengths: Array, limit: int, rng: np.random.Generator, spaces: Sequence[Array] = ()) -> Null:
    """Swaps wherever possible, since they need no stationarity."""
    if can_swap(lengths):
        return swap_null(lengths, limit, rng)
    return shift_null(lengths, spaced_rows(int(lengths.sum()), limit, spaces))


def p_values(statistic: Statistic, null: Null, grids: Sequence[Array], orders: Iterable[Array]) -> Array:
    """(metrics, grids): one-sided Monte Carlo p-values of the mean score over each grid's (..., 2) pairs.

    Each stops early by the rule of Besag and Clifford (1991), which stays valid.
    """
    pairs = np.concatenate([grid.reshape(-1, 2) for grid in grids])
    sizes = np.array([grid.size // 2 for grid in grids])

    def totals(scores: Callable[[Array, Array], Array], order: Array, which: Array) -> Array:
        starts = np.cumsum(sizes[which]) - sizes[which]
        return np.add.reduceat(scores(order, pairs[which.repeat(sizes)]), starts, axis=1)

    observed = totals(statistic.exact, np.arange(len(null.rows)), np.ones(len(grids), bool))
    bar = observed - 1e-7 * abs(observed) - 1e-12  # a tie counts, whatever its rounding
    reached, drawn = np.zeros((2, *observed.shape), int)
    for order in orders:
        drawn += (reaching := reached < ENOUGH)
        for scores in (statistic.ceiling, statistic.exact):
            if scores and (which := reaching.any(0)).any():
                reaching[:, which] &= totals(scores, order, which) >= bar[:, which]
        reached += reaching
    return np.where(reached == ENOUGH, ENOUGH / drawn.clip(1), (reached + 1) / (drawn + 1))


def trajectory_folds(lengths: Array) -> Array:
    """(N,): the fold of each row. Whole trajectories are dealt out, longest first, to even the folds."""
    fold = np.empty(len(lengths), int)
    fold[np.argsort(-lengths, kind="stable")] = np.arange(len(lengths)) % FOLDS
    return np.repeat(fold, lengths)


def block_folds(N: int) -> Array:
    """(N,): the fold of each row, in consecutive blocks."""
    return np.arange(N) * FOLDS // N


def fold_samples(lengths: Array) -> Array:
    """(1 + folds, N) masks: all rows, then all but each fold."""
    folds = trajectory_folds(lengths) if can_swap(lengths) else block_folds(int(lengths.sum()))
    return folds != np.arange(-1, folds.max() + 1)[:, None]
