"""`rsa` and `knn` for many pairs at once.

Both are sums over links, the pairs (i, j) of rows. Each space's value for each link is computed once: the rank of the
link's length, or whether j is a neighbour of i. A subset then keeps the links within it, and an order renames them. The
debiased score keeps the links between two different folds. Shapes: n rows, P pairs of spaces.
"""

import numpy as np
from numpy import ndarray as Array
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

from relalign._runtime.linalg import safe_divisor, unit_rows
from relalign.metrics import NEIGHBOURS, nearest_neighbours
from relalign.toolkit.comparison.evaluators.anchored import fast_centred_ranks
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.nulls import Statistic, can_swap


class RsaEvaluator(Evaluator):
    """The distances are ranked once, and not again within each subset."""

    most_scored_rows = 500
    most_tested_rows = 500

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`."""
        ranks = self._distance_ranks(self.rows)
        i, j = np.triu_indices(len(self.rows), 1)
        scores = []
        for is_kept in self.data.with_progress(_link_masks(subsets[:, self.rows], i, j)):
            kept = ranks.compress(is_kept, axis=1)
            means = kept.sum(axis=1, keepdims=True) / max(is_kept.sum(), 1)
            kept = unit_rows(kept - means)
            correlations = kept @ kept.T
            scores.append(correlations[pairs[:, 0], pairs[:, 1]])
        return np.array([scores])

    def statistic(self, rows: Array) -> Statistic:
        """Reordering the rows only moves the ranks from link to link."""
        ranks = unit_rows(self._distance_ranks(rows))
        link_numbers = squareform(np.arange(ranks.shape[1]))  # (n, n)
        above_diagonal = np.triu(np.ones(link_numbers.shape, bool), 1)
        buffer = np.empty_like(ranks)  # filled anew for each order, since fresh memory is slow

        def reordered_scores(order: Array, pairs: Array) -> Array:
            reordered_links = link_numbers.take(order, axis=0).take(order, axis=1)[above_diagonal]
            first_spaces = pairs[:, 0]
            second_spaces, lines = np.unique(pairs[:, 1], return_inverse=True)
            for line, place in enumerate(second_spaces):
                ranks[place].take(reordered_links, out=buffer[line], mode="wrap")  # the default mode would copy
            correlations = ranks[: first_spaces.max() + 1] @ buffer[: len(second_spaces)].T
            return correlations[None, first_spaces, lines]

        return Statistic(reordered_scores)

    def _distance_ranks(self, rows: Array) -> Array:
        """(spaces, links): the centred ranks of the distances between these rows, in the order of `pdist`."""
        ranks = []
        for z in self.data.spaces:
            distances = pdist(z[rows])
            distances /= safe_divisor(distances.max())
            ranks.append(fast_centred_ranks(distances[None])[0])
        return np.array(ranks)


class KnnEvaluator(Evaluator):
    """The neighbours are found once, and not again within each subset. Rows close in time are never neighbours."""

    most_scored_rows = 1000
    most_tested_rows = 500
    least_self_score = 1.0  # the least that a space scores against itself, which ties lower; set by `scores`

    def scores(self, pairs: Array, subsets: Array) -> Array:
        """See `Evaluator.scores`."""
        neighbours = self._neighbours(self.rows)
        self_scores = neighbours.power(2).sum(axis=1) / safe_divisor(neighbours.sum(axis=1))
        self.least_self_score = self_scores.min()

        links = np.unique(neighbours.indices)  # those that some space uses
        i, j = np.divmod(links, len(self.rows))
        scores = []
        for is_kept in self.data.with_progress(_link_masks(subsets[:, self.rows], i, j)):
            kept = neighbours[:, links[is_kept]]
            shared = (kept @ kept.T).toarray()
            totals = safe_divisor(kept.sum(axis=1))
            scores.append(shared[pairs[:, 0], pairs[:, 1]] / np.sqrt(totals[pairs].prod(axis=1)))
        return np.array([scores])

    def statistic(self, rows: Array) -> Statistic:
        """Reordering the rows only renames the two ends of each link."""
        n = len(rows)
        neighbours = self._neighbours(rows)
        i, j = np.divmod(neighbours.indices, n)
        sizes = np.sqrt(safe_divisor(neighbours.sum(axis=1)))
        fixed = neighbours.T.tocsr()

        def reordered_scores(order: Array, pairs: Array) -> Array:
            new_place = order.argsort()
            renamed_links = new_place[i] * n + new_place[j]
            reordered = sparse.csr_array((neighbours.data, renamed_links, neighbours.indptr), neighbours.shape)
            shared = (reordered @ fixed).toarray()
            return shared[None, pairs[:, 1], pairs[:, 0]] / sizes[pairs].prod(axis=1)

        return Statistic(reordered_scores)

    def score_range(self, metric: str) -> tuple[float, float]:
        """The score is a share."""
        return 0, 1

    def notes(self) -> list[str]:
        """Which rows could be neighbours, the level of chance, and the effect of ties."""
        allowed, count = self.allowed_neighbours(self.rows)
        left_out = "of a row's own trajectory" if can_swap(self.data.lengths) else "near it in time"
        chance = np.mean(count / allowed.sum(axis=1))
        note = f"knn: {count} neighbours, leaving out the rows {left_out}; chance is {chance:.2g}"
        if self.least_self_score < 0.99:
            least = f"{self.least_self_score:.2f}"
            note += f"; ties leave neighbours open, so a space scores as little as {least} against itself"
        return [note]

    def allowed_neighbours(self, rows: Array) -> tuple[Array, int]:
        """(n, n), true where row j may be a neighbour of row i; and the number of neighbours of a row.

        No reordering by the null may change which links are allowed. So under swaps a row's whole trajectory is ruled
        out, and under shifts the twentieth of it on either side, where its end counts as next to its start.
        """
        trial = self.data.trials[rows]
        allowed = trial[:, None] != trial
        if not can_swap(self.data.lengths):
            place = np.arange(len(rows))
            steps_apart = np.abs(place[:, None] - place)
            length = np.bincount(trial)[trial]  # of each row's trajectory
            allowed |= np.minimum(steps_apart, length - steps_apart) > length / 20
        fewest_candidates = allowed.sum(axis=1).min()
        return allowed, int(np.clip(fewest_candidates // 2, 1, NEIGHBOURS))

    def _neighbours(self, rows: Array) -> sparse.csr_array:
        """(spaces, n * n): `nearest_neighbours` of each space, flattened."""
        allowed, count = self.allowed_neighbours(rows)
        lines = []
        for z in self.data.spaces:
            lines.append(sparse.csr_array(nearest_neighbours(z[rows], count, allowed).reshape(1, -1)))
        return sparse.vstack(lines)


def _link_masks(subsets: Array, i: Array, j: Array) -> list[Array]:
    """Which links (i, j) lie within each subset, and last which links join two different folds."""
    masks = [subset[i] & subset[j] for subset in subsets]
    fold = subsets.argmin(axis=0)  # the subset that leaves the row out
    return [*masks, fold[i] != fold[j]]
