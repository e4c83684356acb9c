"""Spaces, prepared once for all their pairs, and what every metric is given. Shapes: N rows, k features, P pairs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy.linalg.lapack import dpstrf

CHUNK = 4096  # rows converted at a time, so that a space is copied only once


def centre(z: Array) -> Array:
    """A float64 copy with mean 0 and largest magnitude 1. A constant column is exactly 0."""
    out = np.array(z, float, order="C")
    out -= out[0].copy()
    out /= positive(max(out.max(), -out.min()))
    out -= out.mean(0)
    return out


def whitened(z: Array) -> Array:
    """Overwrite a centred z with uncorrelated unit-variance coordinates, dropping empty directions."""
    z /= positive(np.sqrt(np.einsum("ij,ij->j", z, z)))
    z = narrow(z)
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    full = variances > 1e-10 * variances[-1]
    transform = axes[:, full] / np.sqrt(variances[full])
    for start in range(0, len(z), CHUNK):
        z[start : start + CHUNK, : full.sum()] = z[start : start + CHUNK] @ transform
    return z[:, : full.sum()]


def narrow(z: Array) -> Array:
    """Rotate a space with more features than rows into the subspace that its rows span."""
    if z.shape[1] <= len(z):
        return z
    factor, pivots, rank, _ = dpstrf(z @ z.T, lower=True)  # Cholesky's factor has the same inner products
    return np.tril(factor)[pivots.argsort(), : max(rank, 1)]


def principal(z: Array, most: int) -> Array:
    """A space of more features than `most` on its leading principal axes."""
    if (z := narrow(z)).shape[1] <= most:
        return z
    z = z - z.mean(0)
    return z @ np.linalg.eigh(z.T @ z)[1][:, -most:]


def positive(x: Any) -> Array:
    return np.where(x > 0, x, 1)


def unit(x: Array) -> Array:
    return x * (1 / positive(np.sqrt(np.einsum("ij,ij->i", x, x))))[:, None]


@dataclass(frozen=True, eq=False)
class Work:
    """Centred spaces whose rows are sorted by trajectory, and how they are to be scored."""

    spaces: Sequence[Array]
    lengths: Array  # of the trajectories
    anchors: int = 80
    whiten: bool = False
    seed: int = 0
    advance: Callable[[float], Any] = field(default=lambda share: None)

    @cached_property
    def N(self) -> int:
        return int(self.lengths.sum())

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that no result depends on which other metrics were asked for."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def stage(self, steps: Sequence[Any] | Array) -> Iterator[Any]:
        """Go through one stage of the work, and report its progress."""
        for step in steps:
            yield step
            self.advance(1 / len(steps))


class Statistic(NamedTuple):
    """From an order of the rows and (P, 2) pairs to (metrics, P) scores, with each pair's second space reordered."""

    exact: Callable[[Array, Array], Array]
    ceiling: Callable[[Array, Array], Array] | None = None  # cheaper, and never below the exact scores


@dataclass(eq=False)
class Family:
    """Metrics that share their arithmetic. A `sample` is a mask over the rows: all, or all but one fold."""

    work: Work
    metrics: list[str]
    most_scored: ClassVar[int | None] = None  # rows; None is all
    most_tested: ClassVar[int] = 1000

    @cached_property
    def rows(self) -> Array:
        """The rows that are scored: all of them, or a random subsample."""
        return np.sort(self.work.rng("rows").permutation(self.work.N)[: self.most_scored])

    def scores(self, pairs: Array, samples: Array) -> Array:
        """(metrics, samples + 1, P): the score on each sample, of which the first is all rows, and a held-out score.

        That one never relates two rows of one fold, so closeness in time does not inflate it.
        """
        raise NotImplementedError

    def statistic(self, rows: Array) -> Statistic | None:
        """The statistic of a test on these rows; None if no reordering tests these metrics."""
        return None

    def notes(self) -> list[str]:
        return []


def by_sides(pairs: Array, table: Callable[[Array, Array], Array]) -> Array:
    """(..., P), from a function that sets all the first spaces of the pairs against all the second, as (..., A, B)."""
    (first, i), (second, j) = (np.unique(side, return_inverse=True) for side in pairs.T)
    return table(first, second)[..., i, j]
