"""What `compare` asks of every evaluator. Shapes: N rows, P pairs of spaces."""

from abc import ABC, abstractmethod

import numpy as np
from numpy import ndarray as Array

from relalign.toolkit.comparison.intervals import JackknifedScore
from relalign.toolkit.comparison.nulls import Statistic
from relalign.toolkit.comparison.prepared import PreparedSpaces


class Evaluator(ABC):
    """Computes one or more metrics for many pairs of spaces at once.

    Args:
        data: The spaces.
        metrics: The names of the metrics to compute.

    Attributes:
        rows: The rows that are scored: all of them, or a random subsample if there are too many.
    """

    most_scored_rows: int | None = None  # None is all
    most_tested_rows = 1000

    def __init__(self, data: PreparedSpaces, metrics: list[str]) -> None:
        self.data = data
        self.metrics = metrics
        self.rows = np.sort(data.rng("rows").permutation(data.N)[: self.most_scored_rows])

    @abstractmethod
    def scores(self, pairs: Array, subsets: Array) -> Array:
        """Score the pairs for the table and its intervals.

        Args:
            pairs: (P, 2), places of spaces.
            subsets: (S, N) masks from `jackknife_subsets`, or only the first of them if no interval is wanted.

        Returns:
            (metrics, S + 1, P): the score on each subset, and last the debiased score.
        """

    @abstractmethod
    def statistic(self, rows: Array) -> Statistic | None:
        """The statistic of a test on these rows, or None if no reordering of rows can test these metrics."""

    def score_range(self, metric: str) -> tuple[float, float]:
        """The least and the most that a metric can be. Scores and intervals are cut to it."""
        return -1, 1

    def interval(self, metric: str, score: JackknifedScore) -> tuple[float, float]:
        """The 95% interval of one of this evaluator's scores."""
        return score.interval()

    def notes(self) -> list[str]:
        """What a reader of the scores should know about how they were computed."""
        return []
