"""95% intervals that cover both the choice of trajectories and the choice of seeds.

Three things make a score uncertain, and `JackknifedScore` holds a measure of each:

1. Other trajectories would give another score. The jackknife measures that by leaving out one fold of rows at a time.
2. Other seeds would give another score. That shows in the spread of the seeds at hand.
3. A finite sample inflates every score. So the interval also reaches around a debiased score.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array
from scipy.optimize import brentq

from relalign.stats import half_width
from relalign.toolkit.comparison.nulls import can_swap

FOLDS = 10
MIN_SEEDS_WITHIN = 3  # two seeds make one pair, which says nothing of how pairs vary
SMALLEST_P = 1e-6  # ten folds say nothing of the tails beyond


def assign_folds(lengths: Array) -> Array:
    """Divide the rows into at most ten folds that are nearly independent of each other.

    Args:
        lengths: The number of rows in each trajectory.

    Returns:
        (N,), the fold of each row: whole trajectories if there are enough of them, and otherwise consecutive blocks.

    Example:
        >>> assign_folds(np.array([2, 2, 3, 2, 2]))
        array([1, 1, 2, 2, 0, 0, 0, 3, 3, 4, 4])
    """
    if not can_swap(lengths):
        N = int(lengths.sum())
        return np.arange(N) * FOLDS // N
    longest_first = np.argsort(-lengths, kind="stable")  # dealt out in this order, the folds are of similar size
    fold_of_trajectory = np.empty(len(lengths), int)
    fold_of_trajectory[longest_first] = np.arange(len(lengths)) % FOLDS
    return np.repeat(fold_of_trajectory, lengths)


def jackknife_subsets(folds: Array) -> Array:
    """List the subsets of rows on which a score is computed.

    Args:
        folds: (N,), the fold of each row.

    Returns:
        (1 + folds, N) masks: all rows, and then all but each fold in turn.

    Example:
        >>> jackknife_subsets(np.array([0, 0, 1])).astype(int)
        array([[1, 1, 1],
               [0, 0, 1],
               [1, 1, 0]])
    """
    left_out = np.arange(-1, folds.max() + 1)  # no row is in fold -1
    return folds != left_out[:, None]


@dataclass(frozen=True, eq=False)
class JackknifedScore:
    """A score between two models, or the difference of two such scores, with all that shows how far it may be off.

    Args:
        value: The score on all rows, as a mean over the pairs of seeds.
        debiased: The same, without what a finite sample adds to it.
        without_fold: (folds,), the same without each fold of rows.
        by_seed: For each model, the same with each of its seeds alone.

    Example:
        The jackknife of a mean gives Student's interval, here 2 +- 4.30 / sqrt(3) for the values 1, 2 and 3.

        >>> mean = JackknifedScore(2.0, 2.0, without_fold=np.array([2.5, 2.0, 1.5]), by_seed={})
        >>> np.round(mean.interval(), 2)
        array([-0.48,  4.48])
    """

    value: float
    debiased: float
    without_fold: Array
    by_seed: dict[Hashable, Array]

    @classmethod
    def between(cls, a: Hashable, b: Hashable, scores: Array) -> "JackknifedScore":
        """From the (subsets + 1, seeds of a, seeds of b) scores of two models, in the order of `Evaluator.scores`."""
        means = scores.mean(axis=(1, 2))
        on_all_rows = scores[0]
        by_seed = {a: on_all_rows.mean(axis=1), b: on_all_rows.mean(axis=0)}
        return cls(value=means[0], debiased=means[-1], without_fold=means[1:-1], by_seed=by_seed)

    @classmethod
    def within(cls, model: Hashable, seed_count: int, scores: Array) -> "JackknifedScore":
        """From the (subsets + 1, pairs) scores of one model's seeds with each other, in the order (0, 1), (0, 2), ...

        Pairs that share a seed are not independent, so the spread of the pairs would give too narrow an interval. The
        jackknife leaves out one seed at a time instead, with all its pairs. Its pseudo-values then stand for the
        score of each seed alone.
        """
        means = scores.mean(axis=1)
        pseudo_values = np.full(seed_count, means[0])
        if seed_count >= MIN_SEEDS_WITHIN:
            first, second = np.triu_indices(seed_count, 1)
            without_seed = [scores[0, (first != seed) & (second != seed)].mean() for seed in range(seed_count)]
            pseudo_values = seed_count * means[0] - (seed_count - 1) * np.array(without_seed)
        return cls(value=means[0], debiased=means[-1], without_fold=means[1:-1], by_seed={model: pseudo_values})

    def __sub__(self, other: "JackknifedScore") -> "JackknifedScore":
        """The difference of two scores, paired by fold, and by the seeds of a model that is in both."""
        by_seed = dict(self.by_seed)
        for model, scores in other.by_seed.items():
            by_seed[model] = by_seed.get(model, 0) - scores
        without_fold = self.without_fold - other.without_fold
        return JackknifedScore(self.value - other.value, self.debiased - other.debiased, without_fold, by_seed)

    def margin(self, tail: float) -> float:
        """The error that is exceeded with probability `tail`, from the variances of the jackknife and of the seeds.

        Variances with equal degrees of freedom are pooled after Welch. The others each keep their own t (Banerjee,
        1960), since pooling trusts a few seeds too much whenever they happen to agree.
        """
        variances_by_freedom = defaultdict(list)
        fold_count = len(self.without_fold)
        variances_by_freedom[fold_count - 1].append((fold_count - 1) * self.without_fold.var())
        for scores in self.by_seed.values():
            if len(scores) > 1:
                variances_by_freedom[len(scores) - 1].append(scores.var(ddof=1) / len(scores))

        squared_margin = 0.0
        for freedom, variances in variances_by_freedom.items():
            pooled_variance = sum(variances)
            if pooled_variance > 1e-30:
                pooled_freedom = freedom * pooled_variance**2 / np.square(variances).sum()
                squared_margin += half_width(np.sqrt(pooled_variance), pooled_freedom, level=1 - 2 * tail) ** 2
        return float(np.sqrt(squared_margin))

    def interval(self, is_norm: bool = False) -> tuple[float, float]:
        """The 95% limits, which reach around both the value and the debiased one.

        The error of a norm is lopsided near 0, so with `is_norm` the lower limit is the root of that of its square.
        """
        margin = self.margin(0.025)
        lesser, greater = sorted([self.value, self.debiased])
        if not is_norm:
            return lesser - margin, greater + margin
        margin_of_square = 2 * self.value * margin
        low_square = lesser * abs(lesser) - margin_of_square
        return np.sqrt(max(low_square, 0)), greater + margin

    def p_value(self) -> float:
        """The one-sided p-value against a true value of 0 or less. It is below 0.025 when the interval is above 0."""
        lesser = min(self.value, self.debiased)
        if abs(lesser) < 1e-7:  # rounding, as between a space and its copy
            return 0.5
        tail = SMALLEST_P
        if self.margin(SMALLEST_P) > abs(lesser):
            tail = brentq(lambda p: self.margin(p) - abs(lesser), SMALLEST_P, 0.5)
        return tail if lesser > 0 else 1 - tail
