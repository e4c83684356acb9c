"""P-values. The null hypothesis is that two spaces are independent.

A test reorders the rows of one space many times, and counts how often the score is still reached. A plain shuffle would
destroy the rows' autocorrelation and give far too small a p-value, so two reorderings that keep it are used instead:

    swap    whole trajectories change places
    shift   each trajectory is rotated in time

The N rows are sorted by trajectory, and `lengths` holds the number of rows in each.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

MIN_TRAJECTORIES = 5  # fewer have at most 24 orders, too few to test at the 5% level
ENOUGH_HITS = 10  # null scores that reach the observed one, after which the p-value is plainly large

# From an order of the n tested rows and (P, 2) pairs of spaces to (metrics, P) scores. The second space of each pair
# is put in that order.
ReorderedScores = Callable[[Array, Array], Array]


class Statistic(NamedTuple):
    """What a test computes for each reordering.

    Attributes:
        exact: The scores.
        ceiling: Optional. Cheaper numbers that are never below the scores, so that most scores need not be computed.
    """

    exact: ReorderedScores
    ceiling: ReorderedScores | None = None


@dataclass(frozen=True)
class Null:
    """The rows that a test uses, and how they are reordered. `choose_null` makes one.

    Attributes:
        name: "swap" or "shift".
        rows: (n,), the rows that are tested.
        lengths: How many of those rows each trajectory has.
        order_count: How many different orders there are.
        draw_order: Gives a random order of the n rows.
    """

    name: str
    rows: Array
    lengths: Array
    order_count: int
    draw_order: Callable[[np.random.Generator], Array]

    def orders(self, most: int, rng: np.random.Generator) -> Iterator[Array]:
        """Up to `most` distinct orders other than the observed one. Drawing that one again would cost power."""
        observed = np.arange(len(self.rows))
        seen = {observed.tobytes()}
        while len(seen) < min(most + 1, self.order_count):
            order = self.draw_order(rng)
            if order.tobytes() not in seen:
                seen.add(order.tobytes())
                yield order


def choose_null(lengths: Array, most_rows: int, rng: np.random.Generator, spaces: Sequence[Array] = ()) -> Null:
    """Choose swaps wherever they are possible, since they do not need the data to be stationary, and otherwise shifts.

    Args:
        lengths: The number of rows in each trajectory.
        most_rows: The most rows that the test may use.
        rng: Picks the rows, if there are too many.
        spaces: Are looked at so that a thinned series still meets every phase of a cycle.

    Returns:
        The null.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> choose_null(np.array([20] * 6), 1000, rng).name, choose_null(np.array([120]), 1000, rng).name
        ('swap', 'shift')
    """
    if can_swap(lengths):
        return _swap_null(lengths, most_rows, rng)
    return _shift_null(lengths, _evenly_spaced_rows(int(lengths.sum()), most_rows, spaces))


def can_swap(lengths: Array) -> bool:
    """Say whether there are enough trajectories of similar length to swap them.

    Args:
        lengths: The number of rows in each trajectory.

    Returns:
        True if there are five or more, none has most of the rows, and cutting them to one length keeps 5% of the rows.

    Example:
        >>> can_swap(np.array([10, 10, 12, 15, 20])), can_swap(np.array([90, 10, 10, 10, 10]))
        (True, False)
    """
    if len(lengths) < MIN_TRAJECTORIES or 2 * lengths.max() > lengths.sum():
        return False
    T = swap_length(lengths)
    rows_kept = T * (lengths >= T).sum()
    return bool(20 * rows_kept >= lengths.sum())


def swap_length(lengths: Array) -> int:
    """Choose the one length T at which trajectories are swapped. Longer ones are cut, and shorter ones set aside.

    Args:
        lengths: The number of rows in each of five or more trajectories.

    Returns:
        The T that keeps the most rows in five or more trajectories.

    Example:
        >>> swap_length(np.array([2, 10, 10, 12, 15, 20]))
        10
    """
    longest_first = np.sort(lengths)[::-1]
    rows_kept = longest_first * np.arange(1, len(lengths) + 1)
    rows_kept[: MIN_TRAJECTORIES - 1] = 0
    return int(longest_first[rows_kept.argmax()])


def p_values(statistic: Statistic, null: Null, pair_sets: Sequence[Array], orders: Iterable[Array]) -> Array:
    """Test the mean score of each set of pairs: p = (1 + orders that reach it) / (1 + orders).

    A test stops as soon as ten orders have reached its score, and then p = 10 / orders (Besag and Clifford, 1991).

    Args:
        statistic: Scores the pairs in a given order of the rows.
        null: The null that the orders come from.
        pair_sets: For each test, the (P, 2) pairs of spaces whose scores it averages, such as all seeds of two models.
        orders: The reorderings to try.

    Returns:
        (metrics, tests) one-sided p-values.

    Example:
        A score that counts the rows in their own place is reached by none of the 19 shifts of 20 rows.

        >>> rng = np.random.default_rng(0)
        >>> null = choose_null(np.array([20]), 1000, rng)
        >>> in_place = Statistic(lambda order, pairs: np.array([[np.sum(order == np.arange(20))]]))
        >>> p_values(in_place, null, [np.array([[0, 1]])], null.orders(199, rng))
        array([[0.05]])
    """
    all_pairs = np.concatenate(pair_sets)
    set_sizes = np.array([len(pairs) for pairs in pair_sets])

    def totals(score: ReorderedScores, order: Array, tests: Array) -> Array:
        """(metrics, chosen tests): the sum of the scores of each test that the mask `tests` chooses."""
        scores = score(order, all_pairs[tests.repeat(set_sizes)])
        starts = np.cumsum(set_sizes[tests]) - set_sizes[tests]
        return np.add.reduceat(scores, starts, axis=1)

    every_test = np.ones(len(pair_sets), bool)
    observed = totals(statistic.exact, np.arange(len(null.rows)), every_test)
    threshold = observed - 1e-7 * abs(observed) - 1e-12  # a tie counts, whatever its rounding
    cheapest_first = [score for score in (statistic.ceiling, statistic.exact) if score is not None]

    hits = np.zeros(observed.shape, int)
    draws = np.zeros(observed.shape, int)
    for order in orders:
        still_running = hits < ENOUGH_HITS
        draws += still_running
        is_hit = still_running  # until a score, or its ceiling, falls short
        for score in cheapest_first:
            tests = np.asarray(is_hit.any(axis=0))
            if tests.any():
                is_hit[:, tests] &= totals(score, order, tests) >= threshold[:, tests]
        hits += is_hit
    return np.where(hits == ENOUGH_HITS, ENOUGH_HITS / draws.clip(1), (hits + 1) / (draws + 1))


def _swap_null(lengths: Array, most_rows: int, rng: np.random.Generator) -> Null:
    """Swap whole trajectories, step t for step t. If there are too many rows, all keep the same random steps."""
    T = swap_length(lengths)
    starts = (np.cumsum(lengths) - lengths)[lengths >= T]
    starts = np.sort(rng.permutation(starts)[:most_rows])
    steps = np.sort(rng.permutation(T)[: most_rows // len(starts)])
    rows = (starts[:, None] + steps).ravel()
    places = np.arange(len(rows)).reshape(len(starts), len(steps))  # a trajectory in each line

    def draw_order(rng: np.random.Generator) -> Array:
        return rng.permutation(places).ravel()

    return Null("swap", rows, np.full(len(starts), len(steps)), math.factorial(len(starts)), draw_order)


def _shift_null(lengths: Array, rows: Array) -> Null:
    """Rotate each trajectory in time by its own random lag.

    Small lags are drawn like any other: leaving them out would make p too small.
    """
    trial = np.searchsorted(np.cumsum(lengths), rows, side="right")
    _, starts, trial, kept_lengths = np.unique(trial, return_index=True, return_inverse=True, return_counts=True)
    start = starts[trial]  # for each row, where its trajectory begins
    step = np.arange(len(rows)) - start

    def draw_order(rng: np.random.Generator) -> Array:
        lags = rng.integers(kept_lengths)
        return start + (step + lags[trial]) % kept_lengths[trial]

    return Null("shift", rows, kept_lengths, math.prod(kept_lengths.tolist()), draw_order)


def _evenly_spaced_rows(N: int, most_rows: int, spaces: Sequence[Array]) -> Array:
    """Thin N rows by an even step.

    A step that divides the period of a cycle would meet only a few of its phases, and that changes the covariance of a
    space. If it does, the next three primes are tried as the step.
    """
    least_step = math.ceil(N / most_rows)
    if least_step == 1:
        return np.arange(N)

    # Eight random directions of a space are enough to see its covariance change.
    sketches = [z @ np.random.default_rng(0).normal(size=(z.shape[1], 8)) for z in spaces]
    larger_primes = filter(_is_prime, itertools.count(least_step + 1))
    for step in [least_step, *itertools.islice(larger_primes, 3)]:
        if all(_keeps_covariance(sketch, step) for sketch in sketches):
            return np.arange(0, N, step)
    return np.arange(0, N, least_step)


def _keeps_covariance(z: Array, step: int) -> bool:
    """Whether every `step`-th row has nearly the covariance of all rows."""
    whole = np.cov(z.T)
    thinned = np.cov(z[::step].T)
    return bool(np.linalg.norm(whole - thinned) < 0.3 * np.linalg.norm(whole))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
