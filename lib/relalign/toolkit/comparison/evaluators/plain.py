"""Any metric, by calling its function on each subset and each order of the rows. Shapes: N rows, P pairs of spaces."""

import numpy as np
from numpy import ndarray as Array

from relalign.metrics import METRICS, call_metric
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.nulls import Statistic
from relalign.toolkit.comparison.prepared import PreparedSpaces

# The bias of a score is assumed to fall as N ** -BIAS_DECAY. In the end, that of a sum of squares falls as 1 / N, and
# that of a norm such as SVCCA as 1 / sqrt(N). With few independent rows it falls more slowly still, and in simulations
# only this cautious value kept SVCCA's intervals covering. Assuming too slow a fall merely widens an interval.
BIAS_DECAY = 1 / 4


class PlainEvaluator(Evaluator):
    """Needs nothing of a metric but its function in `METRICS`.

    The debiased score is an extrapolation. Leaving out a fold shows how the score moves as rows get fewer, and so how
    it would move the other way if they became infinitely many.
    """

    def __init__(self, data: PreparedSpaces, metrics: list[str]) -> None:
        super().__init__(data, metrics)
        self.asymmetric: list[str] = []  # the metrics for which the order of two spaces matters; set by `scores`

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`."""
        scores = [self._call(pairs, subset, subset) for subset in self.data.with_progress(list(subsets))]
        on_all_rows, *without_folds = scores

        # If score(N) = limit + bias(N), then the mean score without a fold is limit + growth * bias(N).
        debiased = on_all_rows
        if without_folds:
            fold_count = len(without_folds)
            growth = (fold_count / (fold_count - 1)) ** BIAS_DECAY
            bias = (np.mean(without_folds, axis=0) - on_all_rows) / (growth - 1)
            debiased = on_all_rows - bias

        last_pair_reversed = self._call(pairs[-1:, ::-1], subsets[0], subsets[0])
        is_symmetric = np.isclose(last_pair_reversed[:, 0], on_all_rows[:, -1], rtol=1e-4)
        self.asymmetric = [metric for metric, same in zip(self.metrics, is_symmetric, strict=True) if not same]
        return np.stack([*scores, debiased], axis=1)

    def statistic(self, rows: Array) -> Statistic:
        """The function itself, on the tested rows."""
        return Statistic(lambda order, pairs: self._call(pairs, rows, rows[order]))

    def score_range(self, metric: str) -> tuple[float, float]:
        """The range of an added metric is unknown."""
        return -np.inf, np.inf

    def notes(self) -> list[str]:
        """What the intervals assume, and which metrics depend on the order of the two spaces."""
        notes = []
        if self.data.options.resamples > 0:
            notes.append(
                f"{', '.join(self.metrics)}: intervals reach around the score and its extrapolation to infinitely many "
                "rows, assuming that it has such a limit; judge by the p-value whether two spaces are related"
            )
        for metric in self.asymmetric:
            notes.append(
                f"{metric} is not symmetric: a row of the table holds {metric}(a, b), which `matrix`, `plot` and "
                "`closer` also take for (b, a); use `against` to choose the direction"
            )
        return notes

    def _call(self, pairs: Array, rows_of_a: Array, rows_of_b: Array) -> Array:
        """(metrics, P): each function of these rows of the first and of the second space of each pair."""
        scores = np.empty((len(self.metrics), len(pairs)))
        for j, (first, second) in enumerate(pairs):
            a = self.data.originals[first][rows_of_a]
            b = self.data.originals[second][rows_of_b]
            scores[:, j] = [call_metric(metric, METRICS[metric], a, b) for metric in self.metrics]
        return scores
