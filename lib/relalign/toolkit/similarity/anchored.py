"""cosine, rank and top1: how well two relative embeddings agree. Shapes: N rows, k features, m anchors."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray as Array
from scipy.stats import rankdata

from relalign.toolkit.similarity.spaces import Family, Statistic, by_sides, narrow, positive, unit

DRAWS = 4  # independent sets of anchors, over which a score is averaged
BLOCK = 2**17  # similarities that are held at a time


def centred_ranks(r: Array) -> Array:
    """Ranks along the rows of r, less their mean. Ties share their mean rank.

    The values, at most 1 in size, count to 12 decimals. With its place in the low bits of each, a plain sort orders
    them, which is several times faster than the general routine.
    """
    bits, ranks = (m := r.shape[1]).bit_length(), np.multiply(r, 1e12, order="C")
    keys = np.rint(ranks, out=ranks).astype(np.int64)
    keys <<= bits
    keys |= np.arange(m)
    keys.sort()
    places = keys & (2**bits - 1)
    places += m * np.arange(len(r))[:, None]
    ranks.ravel()[places] = np.arange(m) - (m - 1) / 2
    keys >>= bits
    if (tied := (keys[:, 1:] == keys[:, :-1]).any(1)).any():
        ranks[tied] = rankdata(r[tied].round(12), axis=1) - (m + 1) / 2
    return ranks


def describe(metric: str, r: Array) -> Array:
    """What a metric keeps of an (N, m) relative embedding, as one vector: unit rows, or each row's nearest anchor."""
    if metric == "top1":
        return r.round(12).argmax(1)
    return unit(centred_ranks(r) if metric == "rank" else r).ravel()


def agreement(metric: str, a: Array, b: Array) -> Array:
    """(A, B): the sum of the rows' scores, for two stacks of descriptions."""
    return np.array([(b == one).sum(1) for one in a]) if metric == "top1" else a @ b.T


def directions(z: Array, sample: Array | slice, rescale: bool) -> Callable[[Array | slice], Array]:
    """rows -> those rows of z as unit vectors, after z-scoring by the sample."""
    some = z[sample] - (first := z[sample][0].copy())  # so that a constant column is exactly 0
    some -= (mean := some.mean(0))
    scale = positive(np.sqrt(np.einsum("ij,ij->j", some, some))) if rescale else 1

    def view(rows: Array | slice) -> Array:
        some = z[rows] - first
        some -= mean
        some /= scale
        return unit(some)

    return view


class Anchored(Family):
    most_scored = 5000

    def m(self, N: int) -> int:
        return min(self.work.anchors, N // 2)

    def draws(self, N: int) -> Array:
        """(DRAWS, N): shuffles of the rows. The first m of each are anchors and the rest are scored."""
        return self.work.rng("anchors").permuted(np.tile(np.arange(N), (DRAWS, 1)), axis=1)

    def prepared(self, z: Array, once: bool) -> tuple[Array, bool]:
        """A space, and whether its columns are yet to be scaled. Whitened axes are arbitrary, so they never are."""
        if once or z.shape[1] <= len(z):
            return z, not self.work.whiten
        return narrow(z if self.work.whiten else z / positive((z - z[0]).std(0))), False

    def scores(self, pairs: Array, samples: Array) -> Array:
        """The held-out score sets the rows of each fold against the anchors of the other folds."""
        N, samples = len(self.rows), samples[:, self.rows]
        spaces = [self.prepared(z if len(z) == N else z[self.rows], len(samples) == 1) for z in self.work.spaces]
        m, draws = self.m(N), self.draws(N)
        scored = draws.argsort(1) >= m
        sums, size = np.zeros((len(self.metrics), len(samples) + 1, len(pairs))), max(BLOCK // (len(spaces) * m), 64)
        for s, sample in enumerate(self.work.stage(samples)):
            # A draw that would lose all its anchors, or all but one, keeps them.
            anchors = [a[sample[a]] if sample[a].sum() > 1 else a for a in draws[:, :m]]
            ends = np.cumsum([len(a) for a in anchors])[:-1]
            views = [directions(z, slice(None) if sample.all() else sample, rescale) for z, rescale in spaces]
            fixed = [view(np.concatenate(anchors)).T for view in views]
            for target, rows in [(s, np.flatnonzero(sample)), (-1, np.flatnonzero(~sample))]:
                for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
                    r = np.array([view(chunk) @ a for view, a in zip(views, fixed, strict=True)])
                    for kept, own in zip(scored[:, chunk], np.split(r, ends, axis=2), strict=True):
                        own = own.compress(kept, axis=1).reshape(-1, own.shape[2])
                        for i, metric in enumerate(self.metrics):
                            d = describe(metric, own).reshape(len(spaces), -1)
                            sums[i, target] += agreement(metric, d, d)[*pairs.T]
        return sums / np.r_[(samples * scored.sum(0)).sum(1), scored.sum()][:, None]

    def statistic(self, rows: Array) -> Statistic:
        """Anchors move with their rows, so a row's closeness in time to an anchor counts under the null too."""
        anchors, scored = np.split(self.draws(len(rows))[0], [self.m(len(rows))])
        everything = slice(None)
        spaces = [narrow(directions(z[rows], everything, not self.work.whiten)(everything)) for z in self.work.spaces]

        def described(which: Array, order: Array) -> list[Array]:
            embeddings = (spaces[s][order[scored]] @ spaces[s][order[anchors]].T for s in which)
            for i, r in enumerate(embeddings):
                for metric, stack in zip(self.metrics, stacks, strict=True):
                    stack[i] = describe(metric, r)
            return [stack[: len(which)] for stack in stacks]

        sizes = [len(scored) * (1 if metric == "top1" else len(anchors)) for metric in self.metrics]
        stacks = [np.empty((len(spaces), size)) for size in sizes]  # used again, since fresh memory is slow
        fixed = [stack.copy() for stack in described(np.arange(len(spaces)), np.arange(len(rows)))]

        def table(order: Array, first: Array, second: Array) -> Array:
            sides = zip(self.metrics, fixed, described(second, order), strict=True)
            return np.array([agreement(metric, a[: first[-1] + 1], b)[first] for metric, a, b in sides]) / len(scored)

        return Statistic(lambda order, pairs: by_sides(pairs, partial(table, order)))

    def notes(self) -> list[str]:
        m = self.m(len(self.rows))
        reduced = f" (reduced from {self.work.anchors} to half of the rows)" if m < self.work.anchors else ""
        return [f"anchors: {m}{reduced}, drawn {DRAWS} times and left out of the score"]
