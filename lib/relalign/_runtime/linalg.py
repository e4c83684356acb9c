"""Array routines that stay fast and small for spaces with very many rows or features. Shapes: N rows, k features."""

import numpy as np
from numpy import ndarray as Array
from numpy.typing import ArrayLike
from scipy.linalg.lapack import dpstrf

ROWS_AT_A_TIME = 4096
WHITENING_TOLERANCE = 1e-5  # the share of the largest standard deviation below which a direction is dropped


def safe_divisor(x: ArrayLike) -> Array:
    """x, with 1 in the place of whatever is not positive. Dividing by it turns 0 / 0 into 0."""
    return np.where(np.greater(x, 0), x, 1)


def unit_rows(x: Array) -> Array:
    """Each row scaled to length 1. A row of zeros stays as it is."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x))
    return x * (1 / safe_divisor(lengths))[:, None]


def centred(z: ArrayLike) -> Array:
    """A float64 copy with mean 0, scaled so that no square overflows or vanishes. A constant column is exactly 0."""
    copy = np.array(z, float, order="C")
    copy -= copy[0].copy()  # the mean of a constant column would leave a rounding error
    copy /= safe_divisor(max(copy.max(), -copy.min()))
    copy -= copy.mean(0)
    return copy


def narrowed(z: Array) -> Array:
    """Rotate a space with more features than rows into the subspace that its rows span.

    Inner products and distances between rows stay the same, and at most N columns remain.
    """
    N, k = z.shape
    if k <= N:
        return z
    factor, pivots, rank, _ = dpstrf(z @ z.T, lower=True)  # the rows of Cholesky's factor have the same inner products
    return np.tril(factor)[pivots.argsort(), : max(rank, 1)]


def on_leading_axes(z: Array, most: int) -> Array:
    """A space with at most `most` columns. A wider one is projected onto its leading principal axes."""
    z = narrowed(z)
    if z.shape[1] <= most:
        return z
    z = z - z.mean(0)
    _, axes = np.linalg.eigh(z.T @ z)
    return z @ axes[:, -most:]


def whiten_in_place(z: Array) -> Array:
    """Overwrite a centred z with `stats.whiten(z, WHITENING_TOLERANCE)`, up to a rotation.

    This speed-up decomposes the covariance instead of z itself. That is several times faster and needs no copy of z.
    """
    z /= safe_divisor(np.sqrt(np.einsum("ij,ij->j", z, z)))
    z = narrowed(z)
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    is_kept = variances > WHITENING_TOLERANCE**2 * variances[-1]
    transform = axes[:, is_kept] / np.sqrt(variances[is_kept])
    rank = is_kept.sum()
    for start in range(0, len(z), ROWS_AT_A_TIME):
        block = z[start : start + ROWS_AT_A_TIME]
        block[:, :rank] = block @ transform
    return z[:, :rank]
