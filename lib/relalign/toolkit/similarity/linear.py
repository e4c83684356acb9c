"""cka and procrustes, from sums over the rows. Shapes: N rows, k features."""

import numpy as np
from numpy import ndarray as Array

from relalign.toolkit.similarity.spaces import Family, Statistic, narrow, principal

TESTED_AXES = 256  # a test's cost grows with the cube of the width


def moments(x: Array, y: Array) -> Array:
    """(k1 + 2, k2 + 2): the sum over rows of the outer product of (x, |x|^2, 1) and (y, |y|^2, 1).

    CKA and Procrustes need nothing else, and leaving rows out is a subtraction.
    """
    a, b = _margins(x), _margins(y)
    return np.vstack([np.hstack([x.T @ y, x.T @ b]), np.hstack([a.T @ y, a.T @ b])])


def _margins(z: Array) -> Array:
    return np.column_stack([np.vecdot(z, z), np.ones(len(z))])


def hsic(M: Array) -> Array:
    """The unbiased HSIC (Song et al., 2012) of two linear kernels K and L, times N (N - 3). M may be a stack."""
    xy, x, y, N = M[..., :-2, :-2], M[..., :-2, -1], M[..., -1, :-2], M[..., -1, -1]
    trace = np.vecdot(xy, xy).sum(-1) - M[..., -2, -2]  # tr(KL), both diagonals set to 0
    totals = (np.vecdot(x, x) - M[..., -2, -1]) * (np.vecdot(y, y) - M[..., -1, -2])  # 1'K1 1'L1
    mixed = np.vecdot(x, np.matvec(xy, y) - M[..., :-2, -2]) - np.vecdot(M[..., -2, :-2], y) + M[..., -2, -2]  # 1'KL1
    return trace + totals / ((N - 1) * (N - 2)) - 2 * mixed / (N - 2)


def cross_product(M: Array) -> Array:
    """X'Y of the centred spaces, or its transpose: whichever has fewer rows."""
    xy = M[..., :-2, :-2] - M[..., :-2, -1:] * (M[..., -1:, :-2] / M[..., -1:, -1:])
    return xy if xy.shape[-2] <= xy.shape[-1] else xy.mT


def nuclear_norm(M: Array) -> Array:
    """The sum of the singular values of the centred cross-product: its trace under the best rotation."""
    xy = cross_product(M)
    return np.sqrt(np.linalg.eigvalsh(xy @ xy.mT).clip(0)).sum(-1)


def _above_nuclear_norm(M: Array) -> Array:
    return np.linalg.norm(cross_product(M), axis=-1).sum(-1)


def rotated(M: Array, whole: Array) -> Array:
    """`nuclear_norm`, and the trace that the remaining rows of the `whole` cross-product add under that rotation."""
    xy = cross_product(M)
    squares, axes = np.linalg.eigh(xy @ xy.T)
    full = squares > 1e-14 * squares[-1]
    added = np.vecdot(axes[:, full].T @ xy, axes[:, full].T @ (whole - xy)) / np.sqrt(squares[full])
    return np.array([np.sqrt(squares.clip(0)).sum(), added.sum()])


def total_variance(M: Array) -> Array:
    """`nuclear_norm` of a space with itself, without the decomposition."""
    return M[-2, -1] - M[:-2, -1] @ M[:-2, -1] / M[-1, -1]


def row_effects(x: Array, y: Array, fold: Array) -> float:
    """Over the rows i, j of different folds, the part of the sum of K_ij L_ij that terms a_i + a_j explain.

    Without it the sum is 0 on average for independent spaces, as U-centring makes it for independent rows.
    """
    n, members = np.bincount(fold), np.eye(fold.max() + 1)[fold]
    u, v = (-np.vecdot(z @ (z.T @ members), members) for z in (x, y))  # the row sums, as z is centred
    mean_u, mean_v = u @ members / n, v @ members / n
    terms = np.linalg.lstsq(np.diag(len(x) - 2 * n) + n, mean_u)[0]
    return 2 * (((u - mean_u[fold]) / (len(x) - n[fold])) @ v + (terms * n) @ mean_v)


class Linear(Family):
    def sums(self, x: Array, y: Array, samples: Array) -> Array:
        """(metrics, samples + 1): the scores before they are divided by the sizes of the two spaces.

        Held out, CKA correlates the kernels over rows of different folds, and Procrustes rotates each fold as fits
        the others.
        """
        total, within = moments(x, y), 0
        sums = {metric: np.zeros(len(samples) + 1) for metric in self.metrics}
        whole = cross_product(total) if "procrustes" in sums and len(samples) > 1 else total
        for s, sample in enumerate(samples):
            M, some = total, x[~sample]
            if len(some):
                fold = moments(some, some if y is x else y[~sample])  # a product with itself costs half
                within += np.square(fold[:-2, :-2]).sum()
                M = total - fold
            if "cka" in sums:
                sums["cka"][s] = hsic(M)
            if "procrustes" in sums and y is x:
                sums["procrustes"][[s, -1]] += total_variance(M), total_variance(total) - total_variance(M)
            elif "procrustes" in sums:
                sums["procrustes"][[s, -1]] += rotated(M, whole) if len(some) else np.r_[nuclear_norm(M), 0]
        if "cka" in sums and len(samples) > 1:
            sums["cka"][-1] = np.square(total[:-2, :-2]).sum() - within - row_effects(x, y, samples.argmin(0) - 1)
        return np.array(list(sums.values()))

    def sizes(self, z: Array, samples: Array) -> Array:
        """What a space divides its scores by. On a sample with no variation they are 0."""
        size, powers = self.sums(z, z, samples), [[2 if metric == "cka" else 1] for metric in self.metrics]
        return np.sqrt(np.where(size > 1e-12 * np.vecdot(z, z).sum() ** np.array(powers), size, np.inf))

    def scores(self, pairs: Array, samples: Array) -> Array:
        spaces = [narrow(z) for z in self.work.spaces]
        sizes = [self.sizes(z, samples) for z in spaces]
        each = [self.sums(spaces[a], spaces[b], samples) / sizes[a] / sizes[b] for a, b in self.work.stage(pairs)]
        return np.stack(each, -1)

    def statistic(self, rows: Array) -> Statistic:
        spaces = [principal(z[rows], TESTED_AXES) for z in self.work.spaces]
        sizes = np.array([self.sizes(z, np.ones((1, len(rows)), bool))[:, 0] for z in spaces])
        powers = np.array([1 if metric == "cka" else 0.5 for metric in self.metrics])
        slack = 0.003 * np.array([np.square(z).sum() ** powers for z in spaces]) / sizes  # for float32's rounding
        spaces = [np.hstack([z, _margins(z)]) for z in spaces]
        widths = np.array([z.shape[1] for z in spaces])
        alike = {k: np.flatnonzero(widths == k) for k in np.unique(widths)}  # these go through one product
        stacks = {k: np.vstack([spaces[s].T for s in own], dtype=np.float32) for k, own in alike.items()}
        between = [hsic if metric == "cka" else nuclear_norm for metric in self.metrics]
        bounds = [hsic if metric == "cka" else _above_nuclear_norm for metric in self.metrics]

        def exact(order: Array, pairs: Array) -> Array:
            products = (spaces[a].T @ spaces[b][order] for a, b in pairs)
            return (np.array([[f(M) for f in between] for M in products]) / sizes[pairs].prod(1)).T

        def ceiling(order: Array, pairs: Array) -> Array:
            found = np.empty((len(bounds), len(pairs)))
            for b in np.unique(pairs[:, 1]):
                moved, own = spaces[b][order].astype(np.float32), np.flatnonzero(pairs[:, 1] == b)
                for k in np.unique(widths[pairs[own, 0]]):
                    some = own[widths[pairs[own, 0]] == k]
                    places = alike[k].searchsorted(pairs[some, 0])
                    M = (stacks[k][: k * (places.max() + 1)] @ moved).reshape(-1, k, widths[b])[places]
                    found[:, some] = [f(M) for f in bounds]
            return found / sizes[pairs].prod(1).T + slack[pairs].prod(1).T

        return Statistic(exact, ceiling if len(spaces) > 2 else None)
