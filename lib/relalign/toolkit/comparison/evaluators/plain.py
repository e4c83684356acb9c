"""Any metric, by calling its function on each subset and each order of the rows. Shapes: N rows, P pairs of spaces."""

import numpy as np
from numpy import ndarray as Array

from relalign.metrics import METRICS
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.nulls import Statistic


class PlainEvaluator(Evaluator):
    """Needs nothing of a metric but its function in `METRICS`."""

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`. Nothing is known of the function's bias, so the score stands as its debiased self."""
        scores = [self._call(pairs, subset, subset) for subset in self.data.with_progress(list(subsets))]
        return np.stack([*scores, scores[0]], axis=1)

    def statistic(self, rows: Array) -> Statistic:
        """The function itself, on the tested rows."""
        return Statistic(lambda order, pairs: self._call(pairs, rows, rows[order]))

    def _call(self, pairs: Array, rows_of_a: Array, rows_of_b: Array) -> Array:
        """(metrics, P): each function of these rows of the first and of the second space of each pair."""
        spaces = self.data.spaces
        scores = np.empty((len(self.metrics), len(pairs)))
        for i, metric in enumerate(self.metrics):
            scores[i] = [METRICS[metric](spaces[a][rows_of_a], spaces[b][rows_of_b]) for a, b in pairs]
        return scores
