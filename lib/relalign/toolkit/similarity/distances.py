"""rsa and knn, from the distances between the rows of a subsample. Shapes: n rows, P pairs."""

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

from relalign.toolkit.similarity import resampling
from relalign.toolkit.similarity.anchored import centred_ranks
from relalign.toolkit.similarity.spaces import Family, Statistic, by_sides, positive, unit

NEIGHBOURS = 10


def masks(samples: Array, i: Array, j: Array) -> list[Array]:
    """Which couples (i, j) of rows lie within each sample; and which lie in two folds, for the held-out score."""
    fold = samples.argmin(0)
    return [*(sample[i] & sample[j] for sample in samples), fold[i] != fold[j]]


def distance_ranks(z: Array) -> Array:
    """The ranks of the Euclidean distances between all pairs of rows, in the order of `pdist`."""
    distances = pdist(z)
    return centred_ranks((distances / positive(distances.max()))[None])[0]


class Rsa(Family):
    """Spearman's correlation of distances. They are ranked once, not for each sample."""

    most_scored = most_tested = 500

    def scores(self, pairs: Array, samples: Array) -> Array:
        ranks, scores = np.array([distance_ranks(z[self.rows]) for z in self.work.spaces]), []
        for mask in self.work.stage(masks(samples[:, self.rows], *np.triu_indices(len(self.rows), 1))):
            kept = ranks.compress(mask, axis=1)
            kept = unit(kept - kept.sum(1, keepdims=True) / max(mask.sum(), 1))
            scores.append((kept @ kept.T)[*pairs.T])
        return np.array([scores])

    def statistic(self, rows: Array) -> Statistic:
        ranks = unit(np.array([distance_ranks(z[rows]) for z in self.work.spaces]))
        places, upper = squareform(np.arange(ranks.shape[1])), np.triu(np.ones((len(rows), len(rows)), bool), 1)
        moved = np.empty_like(ranks)

        def table(order: Array, first: Array, second: Array) -> Array:
            where = places.take(order, 0).take(order, 1)[upper]
            for i, s in enumerate(second):
                ranks[s].take(where, out=moved[i], mode="wrap")  # the default mode would copy
            return (ranks[: first[-1] + 1] @ moved[: len(second)].T)[None, first]

        return Statistic(lambda order, pairs: by_sides(pairs, partial(table, order)))


class Knn(Family):
    """The share of a row's nearest neighbours that two spaces have in common (Huh et al., 2024).

    Rows that tie for the last places share them, which gives the mean score over all ways to break the ties.
    """

    most_scored, most_tested = 1000, 500
    least = 1.0  # the least that a space scores against itself

    def candidates(self, rows: Array) -> tuple[Array, int]:
        """(n, n): which rows may be neighbours, in a way that no reordering by the null changes; and how many are."""
        lengths = self.work.lengths
        trial = np.repeat(np.arange(len(lengths)), lengths)[rows]
        allowed = trial[:, None] != trial
        if not resampling.can_swap(lengths):
            apart, own = np.abs(np.subtract.outer(*[np.arange(len(rows))] * 2)), np.bincount(trial)[trial]
            allowed |= np.minimum(apart, own - apart) > own / 20
        return allowed, int(np.clip(allowed.sum(1).min() // 2, 1, NEIGHBOURS))

    def links(self, rows: Array) -> Any:
        """(spaces, n * n), sparse: the chance that row j is a neighbour of row i."""
        (allowed, k), each = self.candidates(rows), []
        for z in self.work.spaces:
            gram = (some := z[rows]) @ some.T
            squares = np.where(allowed, gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, np.inf)
            reach, rounding = np.partition(squares, k - 1)[:, k - 1 : k], 1e-13 * gram.diagonal()[:, None] + 1e-30
            inside = squares < reach - rounding
            tied = allowed & ~inside & (squares <= reach + rounding)
            shares = (k - inside.sum(1, keepdims=True)) / positive(tied.sum(1, keepdims=True))
            each.append(sparse.csr_array((inside + tied * shares).reshape(1, -1)))
        return sparse.vstack(each)

    def scores(self, pairs: Array, samples: Array) -> Array:
        links, scores = self.links(self.rows), []
        used, self.least = np.unique(links.indices), (links.power(2).sum(1) / positive(links.sum(1))).min()
        for mask in self.work.stage(masks(samples[:, self.rows], *np.divmod(used, len(self.rows)))):
            shared = ((kept := links[:, used[mask]]) @ kept.T).toarray()
            scores.append(shared[*pairs.T] / np.sqrt(positive(kept.sum(1))[pairs].prod(1)))
        return np.array([scores])

    def statistic(self, rows: Array) -> Statistic:
        links, n = self.links(rows), len(rows)
        (i, j), sizes = np.divmod(links.indices, n), np.sqrt(positive(links.sum(1)))
        columns = links.T.tocsr()

        def scores(order: Array, pairs: Array) -> Array:
            place = order.argsort()
            moved = sparse.csr_array((links.data, place[i] * n + place[j], links.indptr), links.shape)
            return (moved @ columns).toarray().T[None, *pairs.T] / sizes[pairs].prod(1)

        return Statistic(scores)

    def notes(self) -> list[str]:
        allowed, k = self.candidates(self.rows)
        near = "of a row's own trajectory" if resampling.can_swap(self.work.lengths) else "near it in time"
        ties = f"; ties leave neighbours open, so a space scores as little as {self.least:.2f} against itself"
        chance = f"chance is {np.mean(k / allowed.sum(1)):.2g}" + ties * bool(self.least < 0.99)
        return [f"knn: {k} neighbours, leaving out the rows {near}; {chance}"]
