"""The metrics: each says in one number how alike two spaces are. Higher is more alike; for ours, 1 is the most.

A space is an array with a row for each of N samples. Row i of `a` (N, k1) and row i of `b` (N, k2) describe the same
sample, and the two widths may differ.

    cosine, rank, top1   compare relative embeddings, as the paper does
    cka, procrustes      compare the coordinates, up to a rotation
    rsa, knn             compare the distances between samples
    dsa                  compares the dynamics

These functions are the definitions, and `METRICS` is the one list of them. `add_metric` adds one of your own, and
`ra.compare` gives any of them an interval and a p-value. To resample quickly, it computes the built-in ones from
sums over rows (`toolkit/comparison/evaluators`), which tests hold equal to these.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy import ndarray as Array
from scipy.spatial.distance import pdist
from scipy.stats import rankdata

from relalign import dynamics
from relalign._runtime.linalg import centred, safe_divisor, unit_rows
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, check_new_name
from relalign.relative import relative_embedding

Metric = Callable[[Array, Array], float]
Anchors = int | Sequence[int] | Array  # how many to draw, or their rows

ANCHOR_DRAWS = 4  # independent sets of anchors, over which a score is averaged
NEIGHBOURS = 10
DECIMALS = 12  # similarities that agree this far are tied, so that rounding errors do not order them


def cosine(a: Array, b: Array, anchors: Anchors = 80, seed: int = 0) -> float:
    """The paper's score: the mean cosine between the two relative embeddings of a sample.

        cosine = mean_i cos(r_a[i], r_b[i]),   where r[i, j] = cos(z-scored sample i, z-scored anchor j)

    An anchor has similarity 1 to itself in every space, so the anchors' own rows are left out of the mean.

    Args:
        a: The first space, (N, k1).
        b: The second space, (N, k2).
        anchors: The rows that serve as anchors. A number draws that many at random, at most N / 2, and the score is
            the mean over four such draws.
        seed: Fixes the draws.

    Returns:
        A score from -1 to 1. It ignores the origin and the units of each column.

    Example:
        The corners of a square, with two neighbouring corners as anchors. Exchanging the other two corners turns the
        relative embedding of each from (-1, 0) into (0, -1), or the reverse, and those are at right angles.

        >>> square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
        >>> round(cosine(square, square * [5, 0.1], anchors=[0, 1]), 6)
        1.0
        >>> abs(round(cosine(square, square[[0, 1, 3, 2]], anchors=[0, 1]), 6))
        0.0
    """
    scores = [_mean_cosine(r_a, r_b) for r_a, r_b in _relative_embeddings(a, b, anchors, seed)]
    return float(np.mean(scores))


def rank(a: Array, b: Array, anchors: Anchors = 80, seed: int = 0) -> float:
    """How far the two spaces put the anchors in the same order of similarity to a sample.

        rank = mean_i Spearman(r_a[i], r_b[i]),   with r as in `cosine`

    Args:
        a: The first space, (N, k1).
        b: The second space, (N, k2).
        anchors: As for `cosine`.
        seed: Fixes the draws of anchors.

    Returns:
        A score from -1 to 1.

    Example:
        Exchanging two corners of a square reverses which of the other two, the anchors, each is nearer to.

        >>> square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
        >>> round(rank(square, square[[0, 1, 3, 2]], anchors=[0, 1]), 6)
        -1.0
    """
    scores = []
    for r_a, r_b in _relative_embeddings(a, b, anchors, seed):
        scores.append(_mean_cosine(_centred_ranks(r_a), _centred_ranks(r_b)))
    return float(np.mean(scores))


def top1(a: Array, b: Array, anchors: Anchors = 80, seed: int = 0) -> float:
    """The share of samples whose most similar anchor is the same in both spaces.

        top1 = mean_i [argmax_j r_a[i, j] = argmax_j r_b[i, j]],   with r as in `cosine`

    Args:
        a: The first space, (N, k1).
        b: The second space, (N, k2).
        anchors: As for `cosine`.
        seed: Fixes the draws of anchors.

    Returns:
        A score from 0 to 1. Unrelated spaces score about 1 / m with m anchors.

    Example:
        The anchors are one negative and one positive sample. Of the other four, two change sides.

        >>> line = np.array([[-3], [3], [-2], [2], [-1], [1]])
        >>> top1(line, line[[0, 1, 2, 3, 5, 4]], anchors=[0, 1])
        0.5
    """
    scores = []
    for r_a, r_b in _relative_embeddings(a, b, anchors, seed):
        nearest_in_a = r_a.round(DECIMALS).argmax(axis=1)
        nearest_in_b = r_b.round(DECIMALS).argmax(axis=1)
        scores.append(np.mean(nearest_in_a == nearest_in_b))
    return float(np.mean(scores))


def cka(a: Array, b: Array) -> float:
    """Linear centred kernel alignment (Kornblith et al., 2019): the cosine between two centred Gram matrices.

        cka = <K, L> / (|K| |L|),   where K = centre(a a^T) and L = centre(b b^T)

    The centring is that of the unbiased HSIC (Song et al., 2012). It leaves out each sample's product with itself, so
    unrelated spaces score 0 on average, however wide they are.

    Args:
        a: The first space, (N, k1), with 4 rows or more.
        b: The second space, (N, k2).

    Returns:
        A score from -1 to 1. It ignores a shift, a rotation and a common scale.

    Example:
        One of two independent directions of equal variance gives 1 / sqrt(2).

        >>> z = np.random.default_rng(0).normal(size=(1000, 2))
        >>> round(cka(z, z @ [[3, 3], [-3, 3]]), 6)
        1.0
        >>> round(cka(z, z[:, :1]), 1)
        0.7
    """
    K = _centred_gram(a)  # (N, N)
    L = _centred_gram(b)
    return float(np.sum(K * L) / safe_divisor(np.linalg.norm(K) * np.linalg.norm(L)))


def procrustes(a: Array, b: Array) -> float:
    """The cosine between two centred spaces, once one is rotated to fit the other best.

        procrustes = max_Q <a Q, b> / (|a| |b|) = (sum of the singular values of a^T b) / (|a| |b|)

    Q is orthogonal, so it may also reflect. The narrower space is padded with zeros, and |.| is the Frobenius norm.

    Args:
        a: The first space, (N, k1).
        b: The second space, (N, k2).

    Returns:
        A score from 0 to 1. It ignores a shift, a rotation and a common scale.

    Example:
        A square against one of its two coordinates gives 1 / sqrt(2).

        >>> square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
        >>> round(procrustes(square, square[:, :1]), 4)
        0.7071
    """
    a = centred(a)
    b = centred(b)
    singular_values = np.linalg.svd(a.T @ b, compute_uv=False)
    return float(singular_values.sum() / safe_divisor(np.linalg.norm(a) * np.linalg.norm(b)))


def rsa(a: Array, b: Array) -> float:
    """Representational similarity analysis (Kriegeskorte et al., 2008): do the spaces order distances alike?

        rsa = Spearman(|a[i] - a[j]|, |b[i] - b[j]|),   over all pairs of samples i < j

    Args:
        a: The first space, (N, k1).
        b: The second space, (N, k2).

    Returns:
        A score from -1 to 1. It ignores a shift, a rotation and a common scale.

    Example:
        The distances between three points are 1, 3, 2 in one space and 2, 3, 1 in the other.

        >>> round(rsa(np.array([[0], [1], [3]]), np.array([[0], [2], [3]])), 6)
        0.5
    """
    ranks = []
    for z in (a, b):
        distances = pdist(centred(z))  # (N (N - 1) / 2,)
        distances /= safe_divisor(distances.max())
        ranks.append(_centred_ranks(distances[None]))
    return _mean_cosine(*ranks)


def knn(a: Array, b: Array, count: int = NEIGHBOURS, allowed: Array | None = None) -> float:
    """Mutual k-nearest neighbours (Huh et al., 2024): the share of a sample's neighbours that both spaces have.

        knn = mean_i |neighbours_a(i) and neighbours_b(i)| / count

    Args:
        a: The first space, (N, k1).
        b: The second space, (N, k2).
        count: How many neighbours each sample has.
        allowed: (N, N), true where row j may be a neighbour of row i. By default any other row may. Rows that are close
            in time are close in every smooth space, so `ra.compare` does not allow them.

    Returns:
        A score from 0 to 1. It ignores a shift, a rotation and a common scale.

    Example:
        The middle one of three points changes its nearest neighbour, and the outer two keep theirs.

        >>> round(knn(np.array([[0], [1], [3]]), np.array([[0], [2], [3]]), count=1), 4)
        0.6667
    """
    if allowed is None:
        allowed = ~np.eye(len(a), dtype=bool)
    count = min(count, len(a) - 1)
    in_a = nearest_neighbours(centred(a), count, allowed)  # (N, N)
    in_b = nearest_neighbours(centred(b), count, allowed)
    return float(np.sum(in_a * in_b) / safe_divisor(in_a.sum()))


def dsa(a: Array, b: Array, trials: Array | None = None) -> float:
    """Dynamical similarity analysis (Ostrow et al., 2023): how close are the eigenvalues of fitted linear dynamics?

        dsa = 1 - W(a, b) / (W(a, 1) + W(b, 1))

    W is the Wasserstein distance between two sets of eigenvalues, and 1 is the eigenvalue of a system at rest. It needs
    the package dsa-metric. `relalign.dynamics` has the steps of the fit.

    Args:
        a: The first space, (N, k1), with 100 rows or more at even steps in time.
        b: The second space, (N, k2).
        trials: (N,), the number of each row's trajectory, with the rows of a trajectory together. By default, one.

    Returns:
        A score from 0 to 1. It ignores any invertible linear map, and which row of `a` goes with which row of `b`.

    Example:
        A slow circle against one that turns three times as fast: 1 - (3 - 1) / (3 + 1).

        >>> angle = 0.1 * np.arange(600)
        >>> round(dsa(np.c_[np.cos(angle), np.sin(angle)], np.c_[np.cos(3 * angle), np.sin(3 * angle)]), 2)
        0.5
    """
    if trials is None:
        trials = np.zeros(len(a), int)
    delays = dynamics.choose_delays(trials)
    fit_a = dynamics.fit(dynamics.predictable_part(centred(a), trials), trials, delays)
    fit_b = dynamics.fit(dynamics.predictable_part(centred(b), trials), trials, delays)
    modes = min(fit_a.modes_needed, fit_b.modes_needed)
    return dynamics.closeness(fit_a.eigenvalues[modes], fit_b.eigenvalues[modes])


METRICS: dict[str, Metric] = {
    "cosine": cosine,
    "rank": rank,
    "top1": top1,
    "cka": cka,
    "rsa": rsa,
    "procrustes": procrustes,
    "knn": knn,
    "dsa": dsa,
}
BUILT_IN_METRICS = tuple(METRICS)
DEFAULT_METRICS = ("cosine", "rank", "top1", "cka", "rsa", "procrustes")  # those that `ra.compare` scores unasked


def add_metric(name: str, function: Metric) -> None:
    """Add a metric of your own. `ra.compare` gives it an interval and a p-value, and `-p metric` scores a study by it.

    The function is tried at once on made-up spaces of 200 rows, with 24 and 32 features.

    Args:
        name: Letters, digits and underscores. Adding a name again replaces the earlier function.
        function: Takes two float64 NumPy arrays, (N, k1) and (N, k2), and gives one number that is higher the more
            alike they are. It may have any range.

    Returns:
        Nothing. The function is now `METRICS[name]`.

    Example:
        >>> def first_feature(a, b):
        ...     return abs(np.corrcoef(a[:, 0], b[:, 0])[0, 1])
        >>> add_metric("first_feature", first_feature)
        >>> from relalign import compare
        >>> z = np.random.default_rng(0).normal(size=(100, 3))
        >>> compare({"z": z, "copy": -z}, metrics="first_feature").table[["metric", "score", "p_value"]].round(3)
                  metric  score  p_value
        0  first_feature    1.0     0.01
    """
    check_new_name("metric", name, ("default", *BUILT_IN_METRICS))
    if not callable(function):
        raise InputError(f"the metric {name} is a {type(function).__name__}; give a function of two arrays")

    rng = np.random.default_rng(0)
    z, unrelated = rng.normal(size=(2, 200, 24))
    call_metric(name, function, z, rng.normal(size=(200, 32)))
    # A distance would pass every other check, and then get p-values for the wrong tail.
    if call_metric(name, function, z, z + 0.1 * unrelated) < call_metric(name, function, z, unrelated):
        problem = f"the metric {name} scores a near copy below an unrelated space"
        raise InputError(f"{problem}, but higher must be more alike; if it is a distance, return its negative")
    METRICS[name] = function


def call_metric(name: str, function: Metric, a: Array, b: Array) -> float:
    """Call a function that a user wrote, and turn any failure of it into one line.

    It gets float64 copies, which it may change. The global random generators are seeded, so that it gives one answer.

    Args:
        name: The name of the metric, for messages.
        function: The metric.
        a: The first space, (N, k1).
        b: The second space, (N, k2).

    Returns:
        The score, which is a finite number.

    Example:
        >>> call_metric("rows", lambda a, b: len(a), np.ones((5, 2)), np.ones((5, 3)))
        5.0
    """
    on_spaces = f"on spaces of shapes {np.shape(a)} and {np.shape(b)}"
    advice = "it must take two NumPy arrays, (N, k1) and (N, k2), and return one number"
    with blame(f"the metric {name}, {on_spaces},", advice), seeded(0):
        returned: object = function(np.array(a, float), np.array(b, float))

    if isinstance(returned, torch.Tensor | Array | np.generic):
        returned = returned.tolist()
    while isinstance(returned, list) and len(returned) == 1:
        returned = returned[0]
    if isinstance(returned, bool) or not isinstance(returned, int | float):
        kind = "several values" if isinstance(returned, list | tuple) else f"a {type(returned).__name__}"
        raise InputError(f"the metric {name} returns {kind}; return one real number")
    if not np.isfinite(returned):
        raise InputError(f"the metric {name} returns {returned} {on_spaces}; guard its divisions, roots and logarithms")
    return float(returned)


def random_anchors(N: int, m: int, seed: int = 0) -> Array:
    """Draw the sets of anchors over which `cosine`, `rank` and `top1` are averaged.

    Args:
        N: The number of rows.
        m: The number of anchors. At most half of the rows are drawn, so that enough remain to be scored.
        seed: Fixes the draws.

    Returns:
        (4, m) row indices, a draw in each row.

    Example:
        >>> random_anchors(N=10, m=80).shape
        (4, 5)
    """
    rng = np.random.default_rng([seed, *b"anchors"])
    shuffles = rng.permuted(np.tile(np.arange(N), (ANCHOR_DRAWS, 1)), axis=1)
    return shuffles[:, : min(m, N // 2)]


def nearest_neighbours(z: Array, count: int, allowed: Array) -> Array:
    """Mark the rows that are nearest to each row, by Euclidean distance.

    Rows that tie for the last places share them equally, as they would on average if the tie were broken at random.

    Args:
        z: A space, (N, k).
        count: How many neighbours each row has.
        allowed: (N, N), true where row j may be a neighbour of row i.

    Returns:
        (N, N): 1 where row j is a neighbour of row i, 0 where it is not, and a fraction where it ties.

    Example:
        >>> nearest_neighbours(np.array([[0.0], [1.0], [2.0]]), 1, ~np.eye(3, dtype=bool))
        array([[0. , 1. , 0. ],
               [0.5, 0. , 0.5],
               [0. , 1. , 0. ]])
    """
    gram = z @ z.T
    squared_norms = gram.diagonal()
    squared_distances = np.where(allowed, squared_norms[:, None] + squared_norms - 2 * gram, np.inf)
    to_last_neighbour = np.partition(squared_distances, count - 1)[:, count - 1 : count]  # (N, 1)
    rounding = 1e-13 * squared_norms[:, None] + 1e-30

    nearer = squared_distances < to_last_neighbour - rounding
    tied = allowed & ~nearer & (squared_distances <= to_last_neighbour + rounding)
    places_left = count - nearer.sum(1, keepdims=True)
    return nearer + tied * (places_left / safe_divisor(tied.sum(1, keepdims=True)))


def _relative_embeddings(a: Array, b: Array, anchors: Anchors, seed: int) -> Iterator[tuple[Array, Array]]:
    """For each set of m anchors, the two (N - m, m) relative embeddings of the rows that are not anchors."""
    if isinstance(anchors, int | np.integer):
        anchor_sets = random_anchors(len(a), int(anchors), seed)
    else:
        anchor_sets = np.array([anchors])
    for anchor_rows in anchor_sets:
        r_a = relative_embedding(np.asarray(a, float), anchor_rows)
        r_b = relative_embedding(np.asarray(b, float), anchor_rows)
        yield np.delete(r_a, anchor_rows, axis=0), np.delete(r_b, anchor_rows, axis=0)


def _mean_cosine(u: Array, v: Array) -> float:
    """The cosine between row i of u and row i of v, averaged over the rows."""
    return float(np.vecdot(unit_rows(u), unit_rows(v)).mean())


def _centred_ranks(values: Array) -> Array:
    """The ranks within each row, less their mean. The cosine between two such rows is Spearman's correlation."""
    ranks = rankdata(values.round(DECIMALS), axis=1)
    return ranks - ranks.mean(axis=1, keepdims=True)


def _centred_gram(z: Array) -> Array:
    """(N, N): the inner products of different rows, centred so that every row and column sums to 0."""
    N = len(z)
    z = centred(z)
    gram = z @ z.T
    np.fill_diagonal(gram, 0)
    row_sums = gram.sum(axis=1)
    gram += row_sums.sum() / ((N - 1) * (N - 2)) - (row_sums[:, None] + row_sums) / (N - 2)
    np.fill_diagonal(gram, 0)
    return gram
