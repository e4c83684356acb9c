"""`cka` and `procrustes` for many pairs at once, from the sums in `Moments`.

Both have the form  numerator(x, y) / sqrt(numerator(x, x) numerator(y, y)).  We call the root of a space's numerator
with itself its size. Shapes: N rows, k features, S subsets, P pairs of spaces.
"""

import numpy as np
from numpy import ndarray as Array

from relalign._runtime.linalg import narrowed, on_leading_axes
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.evaluators.moments import Moments
from relalign.toolkit.comparison.intervals import JackknifedScore
from relalign.toolkit.comparison.nulls import ReorderedScores, Statistic

TESTED_AXES = 256  # a test's cost grows with the cube of the width
NUMERATORS = {"cka": Moments.hsic, "procrustes": Moments.nuclear_norm}
CEILINGS = {"cka": Moments.hsic, "procrustes": Moments.nuclear_norm_ceiling}
DEGREES = {"cka": 2, "procrustes": 1}  # a space's numerator with itself grows as this power of its sum of squares


class LinearEvaluator(Evaluator):
    """Debiased, `cka` compares only rows of different folds, and `procrustes` rotates each fold as fits the others."""

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`."""
        spaces = [narrowed(z) for z in self.data.spaces]
        sizes = [self._sizes(z, subsets) for z in spaces]
        scores = []
        for a, b in self.data.with_progress(list(pairs)):
            scores.append(self._numerators(spaces[a], spaces[b], subsets) / sizes[a] / sizes[b])
        return np.stack(scores, axis=-1)

    def statistic(self, rows: Array) -> Statistic:
        """The scores on each space's leading principal axes."""
        spaces = [on_leading_axes(z[rows], TESTED_AXES) for z in self.data.spaces]
        every_row = np.ones((1, len(rows)), bool)
        sizes = np.array([self._sizes(z, every_row)[:, 0] for z in spaces])  # (spaces, metrics)
        extended = [np.hstack([z, Moments.extra_columns(z)]) for z in spaces]  # the product of two is their moments

        def reordered_scores(order: Array, pairs: Array) -> Array:
            numerators = []
            for a, b in pairs:
                moments = Moments(extended[a].T @ extended[b][order])
                numerators.append([NUMERATORS[metric](moments) for metric in self.metrics])
            return (np.array(numerators) / sizes[pairs].prod(axis=1)).T

        if len(spaces) == 2:  # the ceiling pays only when it serves many pairs with one product
            return Statistic(reordered_scores)
        return Statistic(reordered_scores, self._ceiling(extended, sizes))

    def score_range(self, metric: str) -> tuple[float, float]:
        """`procrustes` is a norm, so it is never negative."""
        return (0, 1) if metric == "procrustes" else (-1, 1)

    def interval(self, metric: str, score: JackknifedScore) -> tuple[float, float]:
        """`procrustes` gets the lower limit of a norm."""
        return score.interval(is_norm=metric == "procrustes")

    def _numerators(self, x: Array, y: Array, subsets: Array) -> Array:
        """(metrics, S + 1): the numerators on each subset, and last the debiased ones."""
        cka = np.zeros(len(subsets) + 1)
        procrustes = np.zeros(len(subsets) + 1)
        wants_cka = "cka" in self.metrics
        wants_procrustes = "procrustes" in self.metrics

        total = Moments.of(x, y)
        if wants_cka:
            cka[0] = total.hsic()
        if wants_procrustes:
            procrustes[0] = total.total_variance() if y is x else total.nuclear_norm()

        if len(subsets) > 1:
            total_product = total.centred_product()
            within_folds = 0.0  # the sum of K_ij L_ij over the rows i and j of one fold
            for i in range(1, len(subsets)):
                x_fold = x[~subsets[i]]
                y_fold = x_fold if y is x else y[~subsets[i]]  # NumPy multiplies an array by itself at half the cost
                fold = Moments.of(x_fold, y_fold)
                rest = total - fold
                if wants_cka:
                    cka[i] = rest.hsic()
                    within_folds += np.square(fold.xy).sum()
                if wants_procrustes and y is x:
                    procrustes[i] = rest.total_variance()
                    procrustes[-1] += procrustes[0] - procrustes[i]
                elif wants_procrustes:
                    procrustes[i], of_fold = rest.fit_rotation(total_product)
                    procrustes[-1] += of_fold
            if wants_cka:
                between_folds = np.square(total.xy).sum() - within_folds
                cka[-1] = between_folds - _row_effects(x, y, folds=subsets[1:].argmin(axis=0))

        return np.array([cka if metric == "cka" else procrustes for metric in self.metrics])

    def _sizes(self, z: Array, subsets: Array) -> Array:
        """(metrics, S + 1): what a space divides its numerators by. Infinity makes a constant space score 0."""
        squared_sizes = self._numerators(z, z, subsets)
        sum_of_squares = np.vecdot(z, z).sum()
        rounding = np.array([[1e-12 * sum_of_squares ** DEGREES[metric]] for metric in self.metrics])
        return np.sqrt(np.where(squared_sizes > rounding, squared_sizes, np.inf))

    def _ceiling(self, extended: list[Array], sizes: Array) -> ReorderedScores:
        """Upper bounds of the scores, in float32 and without decompositions. Spaces of one width share one product."""
        sums_of_squares = np.array([np.square(z[:, :-2]).sum() for z in extended])
        exponents = np.array([DEGREES[metric] / 2 for metric in self.metrics])
        slack = 0.003 * sums_of_squares[:, None] ** exponents / sizes  # covers the rounding of float32

        widths = np.array([z.shape[1] for z in extended])
        places_by_width = {k: np.flatnonzero(widths == k) for k in np.unique(widths)}
        stacked_by_width = {}  # each (spaces * k, n)
        for k, places in places_by_width.items():
            stacked_by_width[k] = np.vstack([extended[place].T for place in places], dtype=np.float32)

        def reordered_ceilings(order: Array, pairs: Array) -> Array:
            first_spaces, second_spaces = pairs.T
            numerators = np.empty((len(self.metrics), len(pairs)))
            for b in np.unique(second_spaces):
                reordered = extended[b][order].astype(np.float32)
                has_b = second_spaces == b
                for k in np.unique(widths[first_spaces[has_b]]):
                    chosen = has_b & (widths[first_spaces] == k)
                    lines = places_by_width[k].searchsorted(first_spaces[chosen])
                    products = stacked_by_width[k][: k * (lines.max() + 1)] @ reordered
                    moments = Moments(products.reshape(-1, k, widths[b])[lines])
                    numerators[:, chosen] = [CEILINGS[metric](moments) for metric in self.metrics]
            return numerators / sizes[pairs].prod(axis=1).T + slack[pairs].prod(axis=1).T

        return reordered_ceilings


def _row_effects(x: Array, y: Array, folds: Array) -> float:
    """What centring takes off the sum of K_ij L_ij over the rows i and j of different folds.

    K = x x^T and L = y y^T are the Gram matrices of two centred spaces. To centre K over those entries alone is to fit
    K_ij = a_i + a_j by least squares, and to keep the residual. This gives the fitted part's inner product with L.
    Without that part, the sum is 0 on average for independent spaces.
    """
    N = len(x)
    fold_sizes = np.bincount(folds)
    membership = np.eye(len(fold_sizes))[folds]  # (N, folds)

    # A whole row of K sums to 0, so its sum over the other folds is minus its sum over its own.
    row_sums_K = -np.vecdot(x @ (x.T @ membership), membership)
    row_sums_L = -np.vecdot(y @ (y.T @ membership), membership)
    fold_means_K = row_sums_K @ membership / fold_sizes
    fold_means_L = row_sums_L @ membership / fold_sizes

    # Each a_i is the mean effect of its fold, which solves a small linear system, plus its own deviation from that.
    normal_equations = np.diag(N - 2 * fold_sizes) + fold_sizes
    fold_effects = np.linalg.lstsq(normal_equations, fold_means_K)[0]
    deviations = (row_sums_K - fold_means_K[folds]) / (N - fold_sizes[folds])
    return 2 * (deviations @ row_sums_L + (fold_effects * fold_sizes) @ fold_means_L)
