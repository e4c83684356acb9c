"""The steps of the metric `dsa`: from a space whose rows follow each other in time to the eigenvalues of its dynamics.

1. `predictable_part` keeps the directions that one step predicts, and so drops noise.
2. `fit` stacks each row with its next few, and fits a linear map from one such stack to the next.
3. `closeness` compares the eigenvalues of two such maps.

The fit and the distance come from the package dsa-metric. Shapes: N rows, k features.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from numpy import ndarray as Array
from numpy.lib.stride_tricks import sliding_window_view

from relalign._runtime.linalg import WHITENING_TOLERANCE, on_leading_axes
from relalign.errors import InputError
from relalign.stats import whiten

MOST_AXES = 512  # principal axes of a space that are looked at
MOST_DIRECTIONS = 8  # the most predictable directions among those
MOST_DELAYS = 16
MOST_MODES = 16
VARIANCE_KEPT = 0.95  # the share of the delay embedding that a fit must keep
LEAST_STEPS = 6  # in a trajectory that counts
LEAST_ROWS = 100  # in all such trajectories together


@dataclass(frozen=True)
class LinearDynamics:
    """What `fit` finds.

    Attributes:
        eigenvalues: For each number of modes that the data can support, the eigenvalues of the fit with that many.
        modes_needed: The fewest modes that keep 95% of the variance.
    """

    eigenvalues: dict[int, Array]
    modes_needed: int


def choose_delays(trials: Array) -> int:
    """Choose how many successive rows are stacked: a third of the usual trajectory, and at most 16.

    Args:
        trials: (N,), the number of each row's trajectory.

    Returns:
        The number of delays.

    Example:
        >>> choose_delays(np.repeat(range(10), 30))
        10
    """
    _, lengths = np.unique(trials, return_counts=True)
    long_enough = lengths[lengths >= LEAST_STEPS]
    if long_enough.sum() < LEAST_ROWS:
        need = f"{LEAST_ROWS} rows in trajectories of {LEAST_STEPS} steps or more"
        raise InputError(f"dsa fits dynamics, so it needs {need}; give longer ones, or leave dsa out")
    usual_length = np.median(np.repeat(long_enough, long_enough))  # of the trajectory that a random row is in
    return int(min(MOST_DELAYS, usual_length // 3))


def predictable_part(z: Array, trials: Array) -> Array:
    """Whiten a space, and scale each direction by how well one step predicts it.

    Whitening makes the result the same, up to a rotation, for any invertible linear map of z. The scaling keeps it from
    magnifying directions that hold only noise. At most 512 principal axes are looked at, and at most N / 10.

    Args:
        z: A centred space, (N, k).
        trials: (N,), the number of each row's trajectory.

    Returns:
        (N, at most 8), with the most predictable direction first.

    Example:
        A faint sine keeps its size, and loud noise vanishes.

        >>> z = np.c_[0.01 * np.sin(0.1 * np.arange(2000)), np.random.default_rng(0).normal(size=2000)]
        >>> predictable_part(z - z.mean(0), np.zeros(2000)).std(0).round(1)
        array([1., 0.])
    """
    z = on_leading_axes(z, min(MOST_AXES, len(z) // 10))
    z = whiten(torch.from_numpy(z), WHITENING_TOLERANCE).numpy()
    has_next = np.diff(trials) == 0
    now = z[:-1][has_next]
    one_step_later = z[1:][has_next]
    directions, correlations, _ = np.linalg.svd(one_step_later.T @ now / len(now))

    dimensions_per_row = z.shape[1] / len(now)
    chance = 4 * dimensions_per_row * (1 - dimensions_per_row)  # the largest squared correlation of white noise
    weights = (correlations**2 - chance).clip(1e-3)
    return (z @ directions * weights)[:, :MOST_DIRECTIONS]


def fit(z: Array, trials: Array, delays: int) -> LinearDynamics:
    """Fit linear dynamics to the delay embedding of a space, once for each number of modes.

    Args:
        z: A space, (N, k).
        trials: (N,), the number of each row's trajectory. No step is taken from one to the next.
        delays: How many successive rows are stacked.

    Returns:
        The eigenvalues of each fit, and the number of modes that this space needs.

    Example:
        A sine that advances by 0.3 a step has the eigenvalues exp(0.3i) and exp(-0.3i).

        >>> sine = fit(np.sin(0.3 * np.arange(200))[:, None], np.zeros(200), delays=16)
        >>> np.sort(np.angle(sine.eigenvalues[sine.modes_needed])).round(3)
        array([-0.3,  0.3])
    """
    trajectories = np.split(z, np.flatnonzero(np.diff(trials)) + 1)
    embeddings = []  # each (T - delays + 1, k * delays)
    for trajectory in trajectories:
        if len(trajectory) > delays:
            windows = sliding_window_view(trajectory, delays, axis=0)
            embeddings.append(windows.reshape(len(windows), -1))
    if not embeddings:
        raise InputError("dsa has too few long trajectories for an interval; drop the short ones, or resamples=0")

    variances, axes = np.linalg.eigh(sum(embedding.T @ embedding for embedding in embeddings))  # in rising order
    filled_axes = (variances > 1e-8 * variances[-1]).sum()
    steps = sum(len(embedding) - 1 for embedding in embeddings)
    most_modes = max(1, min(MOST_MODES, filled_axes, steps // 2))
    share_kept = np.cumsum(variances[::-1]) / variances.sum()
    modes_needed = int(np.searchsorted(share_kept, VARIANCE_KEPT)) + 1

    dmd = dsa_package().DMD([embedding @ axes[:, -most_modes:] for embedding in embeddings], lamb=0)
    dmd.compute_hankel()
    dmd.compute_svd()
    eigenvalues = {}
    for modes in range(1, most_modes + 1):
        dmd.recalc_rank(modes, None, None)
        dmd.compute_havok_dmd()
        eigenvalues[modes] = np.linalg.eigvals(dmd.A_v.double().numpy()).astype(complex)
    return LinearDynamics(eigenvalues, min(modes_needed, most_modes))


def closeness(a: Array, b: Array) -> float:
    """Compare two sets of eigenvalues by 1 - W(a, b) / (W(a, 1) + W(b, 1)), where W is the Wasserstein distance.

    Shorter time steps move all eigenvalues towards 1. Dividing by the distances from 1 undoes that.

    Args:
        a: Complex eigenvalues.
        b: As many others.

    Returns:
        A score from 0 to 1.

    Example:
        >>> round(closeness(np.array([0.9 + 0j]), np.array([0.7 + 0j])), 3)
        0.5
    """
    squared_distance = dsa_package().SimilarityTransformDist(score_method="wasserstein").fit_score(a, b)
    distances_from_rest = sum(np.sqrt(np.mean(np.abs(eigenvalues - 1) ** 2)) for eigenvalues in (a, b))
    if distances_from_rest == 0:
        return 1.0
    return float(1 - np.sqrt(max(squared_distance, 0)) / distances_from_rest)


def dsa_package() -> ModuleType:
    """Import the optional package dsa-metric, or say how to install it.

    Returns:
        Its module.

    Example:
        >>> dsa_package().__name__
        'DSA'
    """
    try:
        import DSA
    except ImportError:
        raise InputError("the metric dsa needs an optional package; run pip install dsa-metric") from None
    return DSA
