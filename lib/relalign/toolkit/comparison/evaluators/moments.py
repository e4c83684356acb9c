"""`cka` and `procrustes` as functions of a few sums over the rows.

The plain `cka` builds two (N, N) matrices. But both metrics need only the sums in `Moments`, whose size does not depend
on N. To leave out a fold, subtract its sums. Shapes: N rows, k1 and k2 features.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array


@dataclass(frozen=True)
class Moments:
    """Sums over the rows of two spaces x and y.

    Args:
        table: (..., k1 + 2, k2 + 2), the sum over the rows of the outer product of (x, |x|^2, 1) and (y, |y|^2, 1).
            Leading axes hold a stack of such tables.

    Example:
        >>> x = np.array([[1.0], [2.0], [3.0]])
        >>> Moments.of(x, x).table
        array([[14., 36.,  6.],
               [36., 98., 14.],
               [ 6., 14.,  3.]])
    """

    table: Array

    @classmethod
    def of(cls, x: Array, y: Array) -> "Moments":
        """The sums over the rows of x (N, k1) and y (N, k2). It works in blocks, so that neither is copied."""
        extra_x = cls.extra_columns(x)
        extra_y = cls.extra_columns(y)
        upper = np.hstack([x.T @ y, x.T @ extra_y])
        lower = np.hstack([extra_x.T @ y, extra_x.T @ extra_y])
        return cls(np.vstack([upper, lower]))

    @staticmethod
    def extra_columns(z: Array) -> Array:
        """(N, 2): the squared length of each row, and 1."""
        return np.column_stack([np.vecdot(z, z), np.ones(len(z))])

    def __sub__(self, other: "Moments") -> "Moments":
        """The sums without some of the rows."""
        return Moments(self.table - other.table)

    @property
    def xy(self) -> Array:
        """(..., k1, k2): x^T y."""
        return self.table[..., :-2, :-2]

    def hsic(self) -> Array:
        """The numerator of `cka`: the inner product of the two centred Gram matrices.

        With K = x x^T and L = y y^T, both with zeros on the diagonal, it is (Song et al., 2012)

            tr(KL) + (1^T K 1) (1^T L 1) / ((N - 1) (N - 2)) - 2 (1^T K L 1) / (N - 2).

        Below, u = |x|^2 and v = |y|^2 are the diagonals that must be taken off.
        """
        table = self.table
        N = table[..., -1, -1]
        sum_x = table[..., :-2, -1]
        sum_y = table[..., -1, :-2]
        sum_u = table[..., -2, -1]
        sum_v = table[..., -1, -2]
        sum_xv = table[..., :-2, -2]
        sum_uy = table[..., -2, :-2]
        sum_uv = table[..., -2, -2]

        trace_KL = np.vecdot(self.xy, self.xy).sum(-1) - sum_uv
        total_K = np.vecdot(sum_x, sum_x) - sum_u
        total_L = np.vecdot(sum_y, sum_y) - sum_v
        total_KL = np.vecdot(sum_x, np.matvec(self.xy, sum_y) - sum_xv) - np.vecdot(sum_uy, sum_y) + sum_uv
        return trace_KL + total_K * total_L / ((N - 1) * (N - 2)) - 2 * total_KL / (N - 2)

    def centred_product(self) -> Array:
        """x^T y of the centred spaces, or its transpose if that has fewer rows and so is cheaper to decompose."""
        sum_x = self.table[..., :-2, -1:]
        mean_y = self.table[..., -1:, :-2] / self.table[..., -1:, -1:]
        product = self.xy - sum_x * mean_y
        return product if product.shape[-2] <= product.shape[-1] else product.mT

    def nuclear_norm(self) -> Array:
        """The numerator of `procrustes`: the sum of the singular values of the centred product."""
        product = self.centred_product()
        squared_singular_values = np.linalg.eigvalsh(product @ product.mT)
        return np.sqrt(squared_singular_values.clip(0)).sum(-1)

    def nuclear_norm_ceiling(self) -> Array:
        """The sum of the lengths of the rows of the centred product, which is never below its nuclear norm."""
        return np.linalg.norm(self.centred_product(), axis=-1).sum(-1)

    def total_variance(self) -> Array:
        """For a space with itself, the nuclear norm without a decomposition: the sum of its centred squares."""
        sum_x = self.table[:-2, -1]
        return self.table[-2, -1] - sum_x @ sum_x / self.table[-1, -1]

    def fit_rotation(self, product_of_all_rows: Array) -> tuple[float, float]:
        """Fit the best rotation to these rows. Give the inner product <x Q, y> of these rows, and that of the others.

        The first is the nuclear norm. The second is not inflated by the fit, since those rows had no part in it.
        """
        product = self.centred_product()
        squares, axes = np.linalg.eigh(product @ product.T)  # the squared singular values, and the left vectors
        is_filled = squares > 1e-14 * squares[-1]
        left = axes[:, is_filled].T
        product_of_others = product_of_all_rows - product
        of_others = np.vecdot(left @ product, left @ product_of_others) / np.sqrt(squares[is_filled])
        return np.sqrt(squares.clip(0)).sum(), of_others.sum()
