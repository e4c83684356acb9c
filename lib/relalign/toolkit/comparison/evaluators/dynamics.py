"""`dsa` for many pairs at once: the dynamics of each space are fitted once for all its pairs."""

import numpy as np
from numpy import ndarray as Array

from relalign import dynamics
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.prepared import PreparedSpaces


class DsaEvaluator(Evaluator):
    """`dsa` never relates a row of one space to a row of the other. So it needs no debiasing, and it has no test."""

    def __init__(self, data: PreparedSpaces, metrics: list[str]) -> None:
        super().__init__(data, metrics)
        dynamics.dsa_package()  # if it is missing, say so before any metric is computed
        self.delays = dynamics.choose_delays(data.trials)

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`. The directions and the number of modes are chosen once, on all rows."""
        spaces = [dynamics.predictable_part(z, self.data.trials) for z in self.data.spaces]
        scores: list[list[float]] = []
        for subset in self.data.with_progress(list(subsets)):
            stretches = self._unbroken_stretches(subset)
            fits = [dynamics.fit(z[subset], stretches, self.delays) for z in spaces]
            if not scores:
                modes_needed = [fit.modes_needed for fit in fits]

            of_subset = []
            for a, b in pairs:
                # With fewer rows, a fit may support fewer modes than were chosen.
                modes = min(modes_needed[a], modes_needed[b], max(fits[a].eigenvalues), max(fits[b].eigenvalues))
                of_subset.append(dynamics.closeness(fits[a].eigenvalues[modes], fits[b].eigenvalues[modes]))
            scores.append(of_subset)
        return np.array([[*scores, scores[0]]])

    def statistic(self, rows: Array) -> None:
        """There is none, since reordering whole trajectories leaves the score as it is."""
        return None

    def score_range(self, metric: str) -> tuple[float, float]:
        """The triangle inequality keeps the score above 0."""
        return 0, 1

    def notes(self) -> list[str]:
        """What was fitted, and why there is no p-value."""
        notes = []
        most = min(dynamics.MOST_AXES, self.data.N // 10)
        if any(z.shape[1] > most for z in self.data.spaces):
            notes.append(
                f"dsa: of a space with more than {most} dimensions only the leading {most} count, so its units matter"
            )
        notes.append(
            f"dsa: linear dynamics of {self.delays} delays, for rows that are even steps in time; it ignores which "
            "row goes with which, so no reordering can test it: ask `closer` whether one pair is nearer than another"
        )
        return notes

    def _unbroken_stretches(self, subset: Array) -> Array:
        """For each row of a subset, the number of its stretch. A stretch ends with its trajectory, or at a gap."""
        rows = np.flatnonzero(subset)
        is_break = (np.diff(rows) > 1) | (np.diff(self.data.trials[rows]) > 0)
        return np.append(0, np.cumsum(is_break))
