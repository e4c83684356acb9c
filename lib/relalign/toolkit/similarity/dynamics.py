"""dsa: Dynamical Similarity Analysis (Ostrow et al., 2023), by the package dsa-metric. Shapes: N rows, k features."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.similarity.spaces import Family, principal, whitened

DELAYS = 16
AXES = 512  # of a space that are looked at, and at most a tenth of its rows
DIRECTIONS = 8  # of those, the most predictable
VARIANCE, RANK = 0.95, 16  # the share of the delay embedding that a fit keeps, and its most modes
LEAST_STEPS, LEAST_ROWS = 6, 100


def predictable(z: Array, steps: Array) -> Array:
    """Whitened directions, each scaled by how well one step predicts it. `steps` marks the rows that have a next.

    Any invertible linear map of z gives the same up to a rotation, and whitening does not magnify mere noise.
    """
    z = whitened(principal(z, min(AXES, len(z) // 10)).copy())
    axes, correlations, _ = np.linalg.svd(z[1:][steps].T @ z[:-1][steps] / steps.sum())
    chance = 4 * (share := z.shape[1] / steps.sum()) * (1 - share)  # the most that white noise reaches
    return (z @ axes * (correlations**2 - chance).clip(1e-3))[:, :DIRECTIONS]


@dataclass(eq=False)
class Dsa(Family):
    """1 - W(a, b) / (W(a, 1) + W(b, 1)), where W is the Wasserstein distance between the eigenvalues of two fitted
    linear dynamics, and 1 stands for a system at rest. So the score lies in [0, 1], whatever the length of a step.
    """

    def __post_init__(self) -> None:
        try:
            import DSA
        except ImportError:
            raise InputError("the metric dsa needs an optional package; run pip install dsa-metric") from None
        self.package, lengths = DSA, self.work.lengths
        if lengths[lengths >= LEAST_STEPS].sum() < LEAST_ROWS:
            need = f"{LEAST_ROWS} rows in trajectories of {LEAST_STEPS} steps or more"
            raise InputError(f"dsa fits dynamics, so it needs {need}; give longer ones, or leave dsa out")
        usual = np.median(np.repeat(lengths, lengths * (lengths >= LEAST_STEPS)))
        self.delays, self.trials = int(min(DELAYS, usual // 3)), np.repeat(np.arange(len(lengths)), lengths)

    def spectra(self, z: Array, sample: Array) -> tuple[list[Array], int]:
        """The eigenvalues of the fit at each rank, and the rank that this space needs."""
        rows = np.flatnonzero(sample)
        pieces = np.split(z[rows], np.flatnonzero((np.diff(rows) > 1) | (np.diff(self.trials[rows]) > 0)) + 1)
        windows = [np.lib.stride_tricks.sliding_window_view(x, self.delays, 0) for x in pieces if len(x) > self.delays]
        if not (hankels := [w.reshape(len(w), -1) for w in windows]):
            raise InputError("dsa has too few long trajectories for an interval; drop the short ones, or resamples=0")
        variances, axes = np.linalg.eigh(sum(h.T @ h for h in hankels))
        most = min(RANK, (variances > 1e-8 * variances[-1]).sum(), sum(len(h) - 1 for h in hankels) // 2)
        needed = np.searchsorted(np.cumsum(variances[::-1]) / variances.sum(), VARIANCE) + 1
        dmd, found = self.package.DMD([h @ axes[:, -max(most, 1) :] for h in hankels], lamb=0), []
        dmd.compute_hankel()
        dmd.compute_svd()
        for rank in range(1, max(most, 1) + 1):
            dmd.recalc_rank(rank, None, None)
            dmd.compute_havok_dmd()
            found.append(np.linalg.eigvals(dmd.A_v.double().numpy()).astype(complex))
        return found, min(int(needed), len(found))

    def similarity(self, a: Array, b: Array) -> float:
        apart = self.package.SimilarityTransformDist(score_method="wasserstein").fit_score(a, b)  # its square
        from_rest = sum(np.sqrt(np.mean(np.abs(x - 1) ** 2)) for x in (a, b))
        return 1 - np.sqrt(max(apart, 0)) / from_rest if from_rest else 1

    def scores(self, pairs: Array, samples: Array) -> Array:
        """A pair is compared at the lower of its two ranks. No row meets another, so the score is its own held-out."""
        spaces, scores = [predictable(z, np.diff(self.trials) == 0) for z in self.work.spaces], []
        ranks: Array | None = None
        for sample in self.work.stage(samples):
            spectra, needed = zip(*(self.spectra(z, sample) for z in spaces), strict=True)
            ranks = np.array(needed)[pairs].min(1) if ranks is None else ranks
            fitted = np.minimum(ranks, np.array([len(own) for own in spectra])[pairs].min(1)) - 1
            scores.append([self.similarity(spectra[a][r], spectra[b][r]) for a, b, r in np.c_[pairs, fitted]])
        return np.array([[*scores, scores[0]]])

    def notes(self) -> list[str]:
        most = min(AXES, self.work.N // 10)
        cut = f"dsa: of a space with more than {most} dimensions only the leading {most} count, so its units matter"
        return [cut] * any(z.shape[1] > most for z in self.work.spaces) + [
            f"dsa: linear dynamics of {self.delays} delays, for rows that are even steps in time; it ignores which "
            "row goes with which, so no reordering can test it: ask `closer` whether one pair is nearer than another"
        ]
