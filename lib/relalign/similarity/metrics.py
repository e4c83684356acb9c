"""Six similarity metrics, in time linear in the rows. Shapes: N rows, k features, m anchors, P pairs.

A `sample` is a boolean mask over the rows. Each metric scores every pair of spaces on every sample, which
gives the score (all rows) and its jackknife replicates (one fold left out) by the same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy import ndarray as Array
from scipy.spatial.distance import pdist, squareform
from scipy.stats import rankdata

RELATIVE = ("cosine", "rank", "top1")
METRICS = (*RELATIVE, "cka", "rsa", "procrustes")
MAX_ROWS = dict.fromkeys(RELATIVE, 5000) | {"rsa": 500}  # cka and procrustes use every row
DRAWS = 4  # independent sets of anchors, over which a relative score is averaged
CHUNK = 4096  # rows converted at a time, so that a space is copied only once


@dataclass(frozen=True)
class Sampling:
    anchors: int
    whiten: bool
    seed: int

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream for each purpose, so that no result depends on which other metrics were asked for."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def rows(self, metric: str, N: int) -> Array:
        """The rows that a metric scores: all of them, or a random subsample."""
        return np.sort(self.rng("rows").permutation(N)[: MAX_ROWS.get(metric, N)])

    def draws(self, N: int) -> Array:
        """(DRAWS, N): shuffles of the rows. The first m of each are anchors and the rest are scored."""
        return self.rng("anchors").permuted(np.tile(np.arange(N), (DRAWS, 1)), axis=1)

    def m(self, N: int) -> int:
        return min(self.anchors, N // 2)


def centre(z: Array) -> Array:
    """A float64 copy with mean 0 and largest magnitude 1. A constant column is exactly 0."""
    out = np.array(z, float, order="C")
    out -= out[0].copy()
    out /= max(out.max(), -out.min())
    out -= out.mean(0)
    return out


def whitened(z: Array) -> Array:
    """Overwrite a centred z with uncorrelated unit-variance coordinates, dropping empty directions."""
    z /= _positive(np.sqrt(np.einsum("ij,ij->j", z, z)))
    z = narrow(z)
    variances, axes = np.linalg.eigh(z.T @ z / len(z))
    full = variances > 1e-10 * variances[-1]
    transform = axes[:, full] / np.sqrt(variances[full])
    for start in range(0, len(z), CHUNK):
        z[start : start + CHUNK, : full.sum()] = z[start : start + CHUNK] @ transform
    return z[:, : full.sum()]


def narrow(z: Array) -> Array:
    """Rotate a space with more features than rows into the subspace that its rows span."""
    return np.asarray(np.linalg.qr(z.T, mode="r")).T if z.shape[1] > len(z) else z


def _positive(x: Array) -> Array:
    return np.where(x > 0, x, 1)


def _unit(x: Array) -> Array:
    return x / _positive(np.sqrt(np.vecdot(x, x)))[..., None]


def directions(z: Array, sample: Array | slice, whiten: bool) -> Array:
    """Unit rows after z-scoring by the sample. Whitened axes are arbitrary, so they are not rescaled."""
    z = z - z[sample][0]
    z -= z[sample].mean(0)
    return _unit(z if whiten else z / _positive(z[sample].std(0)))


def centred_ranks(r: Array) -> Array:
    """Ranks along the rows of r, less their mean. Ties share their mean rank."""
    m = r.shape[1]
    order = r.argsort(1) + m * np.arange(len(r))[:, None]
    ranks = np.empty(r.shape)
    ranks.ravel()[order] = np.arange(m) - (m - 1) / 2
    tied = (np.diff(r.ravel()[order]) < 1e-12).any(1)
    if tied.any():  # the general routine is several times slower
        ranks[tied] = rankdata(r[tied].round(12), axis=1) - (m + 1) / 2
    return ranks


def describe(metric: str, r: Array) -> Array:
    """What a metric keeps of an (N, m) relative embedding: unit rows, or the nearest anchor of each."""
    if metric == "top1":
        return r.round(12).argmax(1)
    return _unit(centred_ranks(r) if metric == "rank" else r)


def agreement(metric: str, a: Array, b: Array) -> Array:
    """(N,): the score of each row, from its two descriptions."""
    return a == b if metric == "top1" else np.vecdot(a, b)


def relative_scores(metric: str, spaces: Sequence[Array], samples: Array, sampling: Sampling) -> tuple[Array, Array]:
    """(samples, P) scores, and the (P,) score of the rows outside each sample against the anchors inside.

    The second never sets a row against an anchor of its own fold, so closeness in time does not inflate it.
    """
    rows = sampling.rows(metric, len(spaces[0]))
    spaces, samples = [z[rows] for z in spaces], samples[:, rows]
    m, draws = sampling.m(len(rows)), sampling.draws(len(rows))
    scored = draws[:, m:].ravel()
    inside, outside = [], []
    for sample in samples:
        # A draw that would lose all its anchors, or all but one, keeps them.
        anchors = [a[sample[a]] if sample[a].sum() > 1 else a for a in draws[:, :m]]
        descriptions = []
        for z in spaces:
            u = directions(z, sample, sampling.whiten)
            descriptions.append([describe(metric, u[d[m:]] @ u[a].T) for d, a in zip(draws, anchors, strict=True)])
        by_row = np.array(
            [
                np.concatenate([agreement(metric, a, b) for a, b in zip(*pair, strict=True)])
                for pair in combinations(descriptions, 2)
            ]
        )
        inside.append(by_row[:, sample[scored]].mean(1))
        outside.append(by_row[:, ~sample[scored]].sum(1) / len(scored))
    return np.array(inside), np.sum(outside, 0)


def distance_ranks(z: Array) -> Array:
    """The ranks of the Euclidean distances between all pairs of rows, in the order of `pdist`."""
    distances = pdist(z)
    return centred_ranks((distances / _positive(distances.max()))[None])[0]


def rsa_scores(spaces: Sequence[Array], samples: Array, sampling: Sampling) -> Array:
    """(samples, P): Spearman's correlation of distances. They are ranked once, not for each sample."""
    rows = sampling.rows("rsa", len(spaces[0]))
    ranks = np.array([distance_ranks(z[rows]) for z in spaces])
    i, j = np.triu_indices(len(rows), 1)
    scores = []
    for sample in samples[:, rows]:
        kept = ranks.compress(sample[i] & sample[j], axis=1)
        kept = _unit(kept - kept.mean(1, keepdims=True))
        scores.append((kept @ kept.T)[np.triu_indices(len(spaces), 1)])
    return np.array(scores)


def moments(x: Array, y: Array) -> Array:
    """(k1 + 2, k2 + 2): the sum over rows of the outer product of (x, |x|^2, 1) and (y, |y|^2, 1).

    CKA and Procrustes need nothing else, and leaving rows out is a subtraction.
    """
    a, b = (np.column_stack([np.vecdot(z, z), np.ones(len(z))]) for z in (x, y))
    return np.vstack([np.hstack([x.T @ y, x.T @ b]), np.hstack([a.T @ y, a.T @ b])])


def hsic(M: Array) -> float:
    """The unbiased HSIC (Song et al., 2012) of two linear kernels K and L, times N (N - 3)."""
    xy, x, y, N = M[:-2, :-2], M[:-2, -1], M[-1, :-2], M[-1, -1]
    trace = np.square(xy).sum() - M[-2, -2]  # tr(KL), both diagonals set to 0
    totals = (x @ x - M[-2, -1]) * (y @ y - M[-1, -2])  # 1'K1 1'L1
    mixed = x @ xy @ y - x @ M[:-2, -2] - M[-2, :-2] @ y + M[-2, -2]  # 1'KL1
    return float(trace + totals / ((N - 1) * (N - 2)) - 2 * mixed / (N - 2))


def nuclear_norm(M: Array) -> float:
    """The sum of the singular values of the centred cross-product: its trace under the best rotation."""
    xy = M[:-2, :-2] - np.outer(M[:-2, -1], M[-1, :-2]) / M[-1, -1]
    square = xy @ xy.T if len(xy) < xy.shape[1] else xy.T @ xy
    return float(np.sqrt(np.linalg.eigvalsh(square).clip(0)).sum())


def _total_variance(M: Array) -> float:
    """`nuclear_norm` of a space with itself, without the decomposition."""
    return float(M[-2, -1] - M[:-2, -1] @ M[:-2, -1] / M[-1, -1])


def moment_scores(metric: str, spaces: Sequence[Array], samples: Array) -> Array:
    """(samples, P): debiased linear CKA or Procrustes similarity. No two samples leave out the same row."""

    def on_samples(f: Callable[[Array], float], x: Array, y: Array) -> Array:
        def part(rows: Array) -> Array:
            some = x[rows]
            return moments(some, some if y is x else y[rows])  # a product with itself costs half

        left_out = [0 if sample.all() else part(~sample) for sample in samples]
        total = part(np.logical_and.reduce(samples)) + sum(left_out)
        return np.array([f(total - M) for M in left_out])

    between, within = (hsic, hsic) if metric == "cka" else (nuclear_norm, _total_variance)
    spaces, sizes = [narrow(z) for z in spaces], []
    for z in spaces:
        size = on_samples(within, z, z)
        rounding = 1e-12 * np.vecdot(z, z).sum() ** (2 if metric == "cka" else 1)
        sizes.append(np.sqrt(np.where(size > rounding, size, np.inf)))  # a sample with no variation scores 0
    pairs = combinations(range(len(spaces)), 2)
    return np.array([on_samples(between, spaces[a], spaces[b]) / sizes[a] / sizes[b] for a, b in pairs]).T


def sample_scores(
    metric: str, spaces: Sequence[Array], samples: Array, sampling: Sampling
) -> tuple[Array, Array | None]:
    """(samples, P) scores of centred spaces and, for a relative metric, its (P,) held-out score."""
    if metric in RELATIVE:
        return relative_scores(metric, spaces, samples, sampling)
    if metric == "rsa":
        return rsa_scores(spaces, samples, sampling), None
    return moment_scores(metric, spaces, samples), None


def statistic(metric: str, x: Array, y: Array, sampling: Sampling) -> Callable[[Array], float]:
    """order -> the score of x against y[order], up to a factor that no order changes.

    Anchors move with their rows, so a row's closeness in time to an anchor counts under the null too.
    """
    if metric in RELATIVE:
        anchors, scored = np.split(sampling.draws(len(x))[0], [sampling.m(len(x))])
        u, v = (directions(z, slice(None), sampling.whiten) for z in (x, y))
        fixed = describe(metric, u[scored] @ u[anchors].T)
        return lambda order: agreement(metric, fixed, describe(metric, v[order[scored]] @ v[order[anchors]].T)).mean()
    if metric == "rsa":
        u, v = (squareform(distance_ranks(z)) for z in (x, y))
        return lambda order: float(np.vdot(u, v.take(order, 0).take(order, 1)))
    u, v, between = narrow(x), narrow(y), hsic if metric == "cka" else nuclear_norm
    return lambda order: between(moments(u, v[order]))
