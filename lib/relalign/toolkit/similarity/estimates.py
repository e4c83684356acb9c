"""Intervals and paired differences that cover both the trajectories and the seeds."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array
from scipy.optimize import brentq
from scipy.special import stdtrit

SMALLEST_P = 1e-6  # ten folds say nothing of the tails beyond


@dataclass(frozen=True, eq=False)
class Estimate:
    """A score, or the difference of two, as a mean over seeds, with all that shows how far it may be off."""

    value: float
    held_out: float  # the same, without what a finite sample adds to it
    folds: Array  # the same, without each fold of rows
    seeds: dict[Hashable, Array]  # for each space, the same with each of its seeds alone

    @classmethod
    def of(cls, scores: Array, a: Hashable, b: Hashable) -> "Estimate":
        """From (1 + folds + 1, seeds of a, seeds of b) scores, as `Family.scores` orders them."""
        means = scores.mean((1, 2))
        return cls(means[0], means[-1], means[1:-1], {a: scores[0].mean(1), b: scores[0].mean(0)})

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Paired: by fold, and by the seeds of a space that both have."""
        seeds = self.seeds | {name: self.seeds.get(name, 0) - own for name, own in other.seeds.items()}
        return Estimate(self.value - other.value, self.held_out - other.held_out, self.folds - other.folds, seeds)

    def margin(self, tail: float) -> float:
        """The error that is exceeded with this probability, from the jackknife's variance and those of the seeds.

        Variances with equal degrees of freedom are pooled after Welch. The others each keep their own t (Banerjee,
        1960), since pooling trusts a few seeds too much whenever they happen to agree.
        """
        variances = defaultdict(list, {len(self.folds) - 1: [(len(self.folds) - 1) * self.folds.var()]})
        for own in (own for own in self.seeds.values() if len(own) > 1):
            variances[len(own) - 1].append(own.var(ddof=1) / len(own))
        parts = [(df, np.array(own)) for df, own in variances.items() if sum(own) > 1e-30]
        return float(np.sqrt(sum(v.sum() * stdtrit(df * v.sum() ** 2 / (v @ v), tail) ** 2 for df, v in parts)))

    def interval(self, norm: bool = False) -> tuple[float, float]:
        """95% limits, which reach around both the value and the held-out one.

        A norm's error is lopsided near 0, so its lower limit is that of its square.
        """
        margin, (low, high) = self.margin(0.025), sorted([self.value, self.held_out])
        return np.sqrt(max(low * abs(low) - 2 * self.value * margin, 0)) if norm else low - margin, high + margin

    def p_value(self) -> float:
        """Against a true value of 0 or less. It is below 0.025 just when the interval lies above 0."""
        least = min(self.value, self.held_out)
        if abs(least) < 1e-7:  # rounding, as between a space and its copy
            return 0.5
        tail = SMALLEST_P
        if self.margin(tail) > abs(least):
            tail = brentq(lambda p: self.margin(p) - abs(least), tail, 0.5)
        return tail if least > 0 else 1 - tail
