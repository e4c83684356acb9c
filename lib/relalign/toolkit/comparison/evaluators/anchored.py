"""`cosine`, `rank` and `top1` for many pairs at once.

Each of the three is an inner product, or a count of equal entries, between two long vectors that each depend on one
space alone. We call that vector the space's description. It is computed once for each space, and one matrix product
then scores all pairs. Shapes: N rows, k features, m anchors, P pairs of spaces.
"""

from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array
from scipy.stats import rankdata

from relalign._runtime.linalg import narrowed, safe_divisor, unit_rows
from relalign.metrics import ANCHOR_DRAWS, DECIMALS, random_anchors
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.nulls import Statistic

SIMILARITIES_AT_A_TIME = 2**17  # few enough to stay in the processor's cache


class AnchoredEvaluator(Evaluator):
    """The debiased score sets the rows of each fold against the anchors of the other folds.

    That way no row is scored against an anchor that is close to it in time.
    """

    most_scored_rows = 5000

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`. Leaving out a fold removes its anchors too, and its share in the z-scoring."""
        subsets = subsets[:, self.rows]
        anchor_draws = self._anchor_draws(len(self.rows))
        is_scored = np.ones((len(anchor_draws), len(self.rows)), bool)  # in each draw, the rows that are no anchors
        np.put_along_axis(is_scored, anchor_draws, False, axis=1)
        spaces = [self._scored_part(z, used_once=len(subsets) == 1) for z in self.data.spaces]

        sums = np.zeros((len(self.metrics), len(subsets) + 1, len(pairs)))
        for i, subset in enumerate(self.data.with_progress(list(subsets))):
            directions = [_Directions(z, subset, needs_scaling) for z, needs_scaling in spaces]
            anchor_sets = [_anchors_within(subset, anchors) for anchors in anchor_draws]
            embedder = _Embedder(directions, anchor_sets, is_scored)
            sums[:, i] = self._sum_over_rows(embedder, np.flatnonzero(subset), pairs)
            sums[:, -1] += self._sum_over_rows(embedder, np.flatnonzero(~subset), pairs)

        times_scored = is_scored.sum(axis=0)  # (N,)
        counts = np.append(subsets @ times_scored, times_scored.sum())
        return sums / counts[:, None]

    def statistic(self, rows: Array) -> Statistic:
        """The scores with one draw of anchors.

        Anchors move with their rows, so a row's closeness in time to an anchor counts under the null too.
        """
        anchors = self._anchor_draws(len(rows))[0]
        scored = np.setdiff1d(np.arange(len(rows)), anchors)
        every_row = np.ones(len(rows), bool)
        spaces = []
        for z in self.data.spaces:
            directions = _Directions(z[rows], every_row, needs_scaling=not self.data.options.whiten)
            spaces.append(narrowed(directions.of(slice(None))))

        # These are filled anew for each order, since fresh memory is slow.
        buffers = {}
        for metric in self.metrics:
            size = len(scored) if metric == "top1" else len(scored) * len(anchors)
            buffers[metric] = np.empty((len(spaces), size))

        def describe_into_buffers(places: Array, order: Array) -> None:
            for line, place in enumerate(places):
                z = spaces[place]
                r = z[order[scored]] @ z[order[anchors]].T
                for metric, buffer in buffers.items():
                    buffer[line] = _describe(metric, r)

        describe_into_buffers(np.arange(len(spaces)), np.arange(len(rows)))
        in_observed_order = {metric: buffer.copy() for metric, buffer in buffers.items()}

        def reordered_scores(order: Array, pairs: Array) -> Array:
            first_spaces = pairs[:, 0]
            second_spaces, lines = np.unique(pairs[:, 1], return_inverse=True)
            describe_into_buffers(second_spaces, order)
            scores = []
            for metric, buffer in buffers.items():
                fixed = in_observed_order[metric][: first_spaces.max() + 1]
                sums = _agreement(metric, fixed, buffer[: len(second_spaces)])
                scores.append(sums[first_spaces, lines] / len(scored))
            return np.array(scores)

        return Statistic(reordered_scores)

    def score_range(self, metric: str) -> tuple[float, float]:
        """`top1` is a share, and the other two are correlations."""
        return (0, 1) if metric == "top1" else (-1, 1)

    def notes(self) -> list[str]:
        """How many anchors were used."""
        asked = self.data.options.anchors
        used = self._anchor_draws(len(self.rows)).shape[1]
        count = f"{used} (reduced from {asked} to half of the rows)" if used < asked else str(used)
        return [f"anchors: {count}, drawn {ANCHOR_DRAWS} times and left out of the score"]

    def _anchor_draws(self, N: int) -> Array:
        """(draws, m): the same anchors that the plain functions draw."""
        return random_anchors(N, int(self.data.options.anchors), int(self.data.options.seed))

    def _scored_part(self, z: Array, used_once: bool) -> tuple[Array, bool]:
        """The scored rows of a space, and whether its columns have yet to be scaled to unit variance."""
        if len(z) > len(self.rows):
            z = z[self.rows]
        needs_scaling = not self.data.options.whiten  # whitened axes are arbitrary, so they are never scaled
        if used_once or z.shape[1] <= len(z):
            return z, needs_scaling
        # It pays to narrow a wide space that is used for every subset. That mixes its columns, so they are scaled now.
        if needs_scaling:
            z = z / safe_divisor((z - z[0]).std(axis=0))
        return narrowed(z), False

    def _sum_over_rows(self, embedder: "_Embedder", rows: Array, pairs: Array) -> Array:
        """(metrics, P): the sum of the scores of these rows, over all draws of anchors."""
        sums = np.zeros((len(self.metrics), len(pairs)))
        for embeddings in embedder.in_blocks(rows):
            space_count, _, m = embeddings.shape
            for i, metric in enumerate(self.metrics):
                descriptions = _describe(metric, embeddings.reshape(-1, m)).reshape(space_count, -1)
                sums[i] += _agreement(metric, descriptions, descriptions)[pairs[:, 0], pairs[:, 1]]
        return sums


class _Directions:
    """The rows of a space as unit vectors, after z-scoring by the mean and the spread of a subset of them."""

    def __init__(self, z: Array, subset: Array, needs_scaling: bool) -> None:
        members = z if subset.all() else z[subset]
        self.z = z
        self.origin = members[0].copy()  # taking this off first makes a constant column exactly 0
        members = members - self.origin
        self.mean = members.mean(axis=0)
        members -= self.mean
        self.scale = safe_divisor(np.sqrt(np.einsum("ij,ij->j", members, members))) if needs_scaling else 1

    def of(self, rows: Array | slice) -> Array:
        """(rows, k). They may lie outside the subset."""
        block = self.z[rows] - self.origin
        block -= self.mean
        block /= self.scale
        return unit_rows(block)


class _Embedder:
    """Makes the relative embeddings of all spaces, for all draws of anchors, a block of rows at a time."""

    def __init__(self, spaces: list[_Directions], anchor_sets: list[Array], is_scored: Array) -> None:
        self.spaces = spaces
        self.is_scored = is_scored
        self.anchors = [space.of(np.concatenate(anchor_sets)).T for space in spaces]  # each (k, all draws' anchors)
        anchor_counts = [len(anchors) for anchors in anchor_sets]
        self.draw_ends = np.cumsum(anchor_counts)[:-1]
        self.block_size = max(SIMILARITIES_AT_A_TIME // (len(spaces) * max(anchor_counts)), 64)

    def in_blocks(self, rows: Array) -> Iterator[Array]:
        """(spaces, some rows, m) for each block of the rows and each draw, without that draw's anchor rows."""
        for start in range(0, len(rows), self.block_size):
            block = rows[start : start + self.block_size]
            r = np.array([space.of(block) @ anchors for space, anchors in zip(self.spaces, self.anchors, strict=True)])
            by_draw = np.split(r, self.draw_ends, axis=2)
            for r_of_draw, is_scored in zip(by_draw, self.is_scored[:, block], strict=True):
                yield r_of_draw.compress(is_scored, axis=1)


def fast_centred_ranks(values: Array) -> Array:
    """Rank the values within each row, several times faster than SciPy does.

    Each value becomes a whole number with its column in the lowest bits. A plain sort of those numbers then also tells
    where each came from.

    Args:
        values: (N, m), from -1 to 1. They count to 12 decimals.

    Returns:
        (N, m): the ranks, less their mean. Ties share their mean rank.

    Example:
        >>> fast_centred_ranks(np.array([[0.3, -0.5, 0.9], [0.2, 0.2, 0.1]]))
        array([[ 0. , -1. ,  1. ],
               [ 0.5,  0.5, -1. ]])
    """
    N, m = values.shape
    column_bits = m.bit_length()
    scaled = np.multiply(values, 10.0**DECIMALS, order="C")
    keys = np.rint(scaled, out=scaled).astype(np.int64)
    keys <<= column_bits
    keys |= np.arange(m)
    keys.sort()

    places = keys & (2**column_bits - 1)  # the column of the least value of a row, of the next, and so on
    places += m * np.arange(N)[:, None]  # now places in the flattened array
    ranks = scaled  # its memory is used again
    ranks.ravel()[places] = np.arange(m) - (m - 1) / 2

    keys >>= column_bits
    has_ties = (keys[:, 1:] == keys[:, :-1]).any(axis=1)
    if has_ties.any():
        ranks[has_ties] = rankdata(values[has_ties].round(DECIMALS), axis=1) - (m + 1) / 2
    return ranks


def _anchors_within(subset: Array, anchors: Array) -> Array:
    """The anchors that lie in a subset. A draw that would lose all its anchors, or all but one, keeps them."""
    remaining = anchors[subset[anchors]]
    return remaining if len(remaining) > 1 else anchors


def _describe(metric: str, r: Array) -> Array:
    """What a metric keeps of an (N, m) relative embedding, as one vector: unit rows, or each row's nearest anchor."""
    if metric == "top1":
        return r.round(DECIMALS).argmax(axis=1)
    if metric == "rank":
        r = fast_centred_ranks(r)
    return unit_rows(r).ravel()


def _agreement(metric: str, first: Array, second: Array) -> Array:
    """(A, B): the sum of the rows' scores, between each of A descriptions and each of B others."""
    if metric == "top1":
        return np.array([(second == description).sum(axis=1) for description in first])
    return first @ second.T
