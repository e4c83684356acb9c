"""The paper's method: relative embeddings, and the alignment between two of them.

Two models encode the same N windows, each into a latent space of its own, so their coordinates cannot be compared.
Instead, m of the windows are chosen as anchors, and each latent z_i is described by its cosine similarity to the
latents of the anchors a_1 ... a_m, after every feature has been z-scored. This is its relative embedding:

    r_i = (cos(z_i, z_a1), ..., cos(z_i, z_am))                                `embed`

Both models now describe each window by the same m numbers. Their alignment is the mean cosine between the two
descriptions, r_i and r'_i:

    alpha = (1 / N) sum_i cos(r_i, r'_i)                                       `alignment`

A `Method` holds the choices that a user may replace: those inside these two functions, what is read from a model in
place of its latent (`measurements.py`), and another metric in place of alpha (`metrics.py`). A `Scorer` applies a
method to one set of windows, and every table and figure of the study goes through one.

Shapes: N samples, k features, m anchors. A window has L past and H future steps of d channels.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from relalign._runtime.relative_checks import as_anchors, as_latents, check_chosen_anchors, check_embedding
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, check_choice, check_new_name
from relalign.measurements import IN_ONE_UNIT, MEASUREMENTS
from relalign.systems import draw_anchors

Array = Tensor | np.ndarray
Rows = Array | Sequence[int]  # row indices
Reference = str | Callable[[Tensor, Tensor], Tensor]  # a name, or a function of the past and future windows

ANCHORED_METRICS = ("cosine", "rank", "top1")  # those that compare relative embeddings


# The paper's three choices. Notebook 04 restates them in its definition cell, where they can be edited.


def normalize(z: Tensor) -> Tensor:  # (N, k) -> (N, k)
    return zscore(z)


def choose_anchors(past: Tensor, m: int) -> Tensor:  # (N, L, d) -> m row indices
    return draw_anchors(len(past), m)


def similarity(z: Tensor, a: Tensor) -> Tensor:  # (N, k), (m, k) -> (N, m)
    return unit(z) @ unit(a).T


def centre(z: Tensor) -> Tensor:
    """Give each column mean 0. Unlike z-scoring, this leaves a faint feature faint, and commutes with a rotation.

    Args:
        z: (N, k) samples.

    Returns:
        The same shape. A constant column becomes 0.

    Example:
        >>> centre(torch.tensor([[1.0, 7], [5, 7]])).tolist()
        [[-2.0, 0.0], [2.0, 0.0]]
    """
    z = z - z[:1]  # makes a constant column exactly 0, whatever the rounding of its mean
    return z - z.mean(0)


@dataclass(frozen=True)
class Method:
    """The choices that define the score between two models. The defaults are the paper's.

    Args:
        normalize: maps (N, k) latents to (N, k).
        anchors: maps the (N, L, d) windows and a number m to m row indices.
        similarity: maps (N, k) latents and the anchors' (m, k) latents to (N, m).
        reference: what stands for the true system; see `reference`.
        metric: the name of one in `metrics.py`. All but "cosine", "rank" and "top1" compare the two spaces as they
            are: without anchors, and normalised only if `normalize` is not the paper's.
        measurement: the name of what is read from a model, from `measurements.py`.

    Example:
        >>> by_distance = Method(similarity=lambda z, a: -torch.cdist(z, a))
        >>> embed(torch.tensor([[0.0], [4.0]]), [0], by_distance)[1]
        tensor([-2.])
    """

    normalize: Callable[[Tensor], Tensor] = normalize
    anchors: Callable[[Tensor, int], Rows] = choose_anchors
    similarity: Callable[[Tensor, Tensor], Tensor] = similarity
    reference: Reference = "state"
    metric: str = "cosine"
    measurement: str = "latent"

    @property
    def normalizer(self) -> Callable[[Tensor], Tensor]:
        """What `embed` applies. Where all features share one unit, centring takes the place of the paper's z-score."""
        if self.normalize is normalize and self.measurement in IN_ONE_UNIT:
            return centre
        return self.normalize

    def delayed(self, delays: int) -> "Method":
        """This method for data whose state is a run of `delays` samples, as in a recording of one channel."""
        if self.reference == "state" and delays > 1:
            return replace(self, reference=f"delay:{delays}")
        return self


PAPER_METHOD = Method()
# The ways to embed, by name. Notebook 04 sets the default, and `add_method` adds more.
METHODS = {"default": PAPER_METHOD, "cosine": PAPER_METHOD, "centred": Method(normalize=centre)}


# The two equations


def embed(z: Tensor, anchors: Rows | slice, method: Method = PAPER_METHOD, standardize: bool = False) -> Tensor:
    """The relative embedding: the similarity of each normalised latent to each anchor.

    Args:
        z: (N, k) latents.
        anchors: m row indices of `z`.
        method: how to normalise, and what "similar" means.
        standardize: also z-score each anchor's column, as in the paper's Appendix C.

    Returns:
        (N, m).

    Example:
        >>> square = torch.tensor([[1.0, 1], [1, -1], [-1, -1], [-1, 1]])
        >>> embed(square, [0]).flatten().round().int().tolist()
        [1, 0, -1, 0]
    """
    z = torch.as_tensor(method.normalizer(z))
    r = torch.as_tensor(method.similarity(z, z[anchors]))
    return zscore(r) if standardize else r


def alignment(r1: Tensor, r2: Tensor, *, by_row: bool = False) -> Tensor:
    """The alignment: the cosine between two relative embeddings of a sample, averaged over the samples.

    Args:
        r1: an (N, m) embedding, or a stack of them, (a, N, m).
        r2: another, or a stack (b, N, m).
        by_row: give the cosine of each sample instead of their mean.

    Returns:
        A number between -1 and 1; for two stacks, all (a, b) of them. With `by_row`, the (N,) cosines.

    Example:
        >>> r1 = torch.tensor([[1.0, 0], [1, 0]])
        >>> r2 = torch.tensor([[2.0, 0], [0, 3]])
        >>> alignment(r1, r2, by_row=True), alignment(r1, r2)
        (tensor([1., 0.]), tensor(0.5000))
    """
    u, v = unit(r1), unit(r2)
    if by_row:
        return (u * v).sum(-1)
    N = u.shape[-2]
    return torch.tensordot(u, v, ([-2, -1], [-2, -1])) / N  # the sum of u * v over samples and anchors


# The steps that they are made of


def zscore(z: Tensor) -> Tensor:
    """Give each column mean 0 and standard deviation 1.

    Args:
        z: (N, ...) samples.

    Returns:
        The same shape. A constant column becomes 0.

    Example:
        >>> zscore(torch.tensor([[1.0, 7], [5, 7]])).tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
    """
    z = z - z[:1]  # makes a constant column exactly 0, whatever the rounding of its mean
    largest = z.detach().abs().amax(0)
    z = z / torch.where(largest > 0, largest, 1)  # so that no square overflows or vanishes
    z = z - z.mean(0)
    variance = z.square().mean(0)
    return z / torch.where(variance > 0, variance, 1).sqrt()


def unit(z: Tensor) -> Tensor:
    """Scale each row to length 1, so that the product of two rows is their cosine.

    Args:
        z: (..., k) vectors.

    Returns:
        The same shape. A row of zeros stays so, and its cosine with anything is 0.

    Example:
        >>> unit(torch.tensor([3.0, 4]))
        tensor([0.6000, 0.8000])
    """
    length = z.norm(dim=-1, keepdim=True)
    return z / torch.where(length > 0, length, 1)


def settled(z: Tensor) -> Tensor:
    """Make constant each float32 feature that varies only in its last bits, as a saturated unit does.

    Z-scoring would otherwise magnify that rounding noise until it counted as much as a real feature.

    Args:
        z: (N, k) latents.

    Returns:
        (N, k). Latents of another precision are left as they are.

    Example:
        >>> settled(torch.tensor([[1.0], [0.99999994]])).tolist()
        [[1.0], [1.0]]
    """
    if z.dtype != torch.float32:
        return z
    low, high = z.detach().aminmax(dim=0)
    saturated = high - low <= 5e-7 * high.abs()
    return torch.where(saturated, high, z) if saturated.any() else z


def view(r: Tensor, metric: str) -> Tensor:
    """Transform a relative embedding so that `alignment` of two such views is another of the paper's metrics.

    Args:
        r: (..., N, m) embeddings.
        metric: "cosine" keeps `r`. "rank" keeps the order of the anchors, which gives Spearman's correlation. "top1"
            keeps the most similar anchor, which gives the share of samples on which two models agree about it.

    Returns:
        The same shape.

    Example:
        >>> r = torch.tensor([[0.9, -0.5, 0.1]])
        >>> view(r, "rank").tolist(), view(r, "top1").tolist()
        ([[2.0, -2.0, 0.0]], [[1.0, 0.0, 0.0]])
    """
    if metric not in ("rank", "top1"):
        return r
    if not r.isfinite().all():  # the embedding of a run as it diverges has no order
        return torch.full_like(r, torch.nan)
    m = r.shape[-1]
    r = r.round(decimals=12)  # so that rounding errors do not break ties
    if metric == "top1":
        return torch.nn.functional.one_hot(r.argmax(-1), m).to(r)
    ordered = r.sort().values
    anchors_below = torch.searchsorted(ordered, r)
    anchors_above = m - torch.searchsorted(ordered, r, right=True)
    return (anchors_below - anchors_above).to(r)  # twice the centred rank, which tied anchors share


# Another metric, or another measurement


def check_score(metric: str, measurement: str) -> None:
    """Refuse a metric or a measurement by which windows cannot be scored.

    Args:
        metric: a name.
        measurement: a name.

    Example:
        >>> check_score("cka", "hidden")
        Traceback (most recent call last):
        relalign.errors.InputError: unknown measurement 'hidden'; choose from latent, pullback, sensitivity, forecast
    """
    from relalign.metrics import METRICS  # that module builds on this one

    if metric == "dsa":
        raise InputError("dsa needs rows at even steps in time, and a study's windows are not; give it to ra.compare")
    check_choice("metric", metric, [name for name in METRICS if name != "dsa"])
    check_choice("measurement", measurement, MEASUREMENTS)


def _score_without_anchors(z1: Array, z2: Array, method: Method) -> float:
    """The method's metric between two spaces. NaN if one is constant, or is that of a run as it diverges."""
    from relalign.metrics import METRICS, call_metric  # that module builds on this one

    spaces = []
    for space in (z1, z2):
        z = settled(torch.as_tensor(space).detach().flatten(1)).to(torch.float64, copy=True)
        if not z.isfinite().all() or (z == z[0]).all():
            return np.nan
        if method.normalize is not normalize:
            with blame("the method", "normalize(z) keeps the N rows"), seeded(0):
                z = torch.as_tensor(method.normalize(z))
        spaces.append(z.numpy())
    return call_metric(method.metric, METRICS[method.metric], *spaces)


# Scoring against the true system


def reference(past: Tensor, future: Tensor | None, kind: Reference) -> Tensor:
    """What stands for the true system. It is embedded like any latent.

    Args:
        past: (N, L, d) windows.
        future: the (N, H, d) states that follow them, if they are known.
        kind: "state" for a window's last state, "delay:8" for its last eight, "future" for the states that follow
            it, or a function of `past` and `future`.

    Returns:
        (N, k), with a row for each window.

    Example:
        >>> past = torch.tensor([[[1], [2], [3]]])
        >>> reference(past, None, "state"), reference(past, None, "delay:2")
        (tensor([[3]]), tensor([[2, 3]]))
    """
    if callable(kind):
        values = kind(past, future)  # type: ignore[arg-type]  # a function that ignores `future` works without it
        return torch.as_tensor(values).reshape(len(past), -1)
    if kind == "future":
        if future is None:
            raise InputError("these latents hold no future windows; run notebook 03 with a profile")
        return future.flatten(1)

    name = re.fullmatch(r"state|delay:(?P<steps>\d+)", str(kind))
    if name is None:
        raise InputError(f"unknown reference {kind!r}; choose from state, delay:N (the last N states), future")
    steps = 1 if kind == "state" else int(name["steps"])
    L = past.shape[1]
    if not 1 <= steps <= L:
        raise InputError(f"the reference {kind} does not fit the window; choose from 1 to L = {L} states")
    return past[:, -steps:].flatten(1)


class Scorer:
    """A method applied to one set of N windows, so that every model is scored with the same anchors, in float64.

    The parts of the method may be a user's. So they run with seeded generators, and their results are checked.

    Args:
        method: how to embed, and the metric. The spaces that it is given must be those of its measurement.
        past: (N, L, d) windows.
        future: the (N, H, d) states that follow them, or None if the method's reference does not need them.
        anchors: their number, or their row indices if they are already chosen.

    Attributes:
        anchors: (m,) row indices.
        true: (N, k), the reference, which stands for the true system.
        truth: (N, m), its relative embedding.

    Example:
        >>> past = torch.randn(100, 4, 3, generator=torch.Generator().manual_seed(0))
        >>> scorer = Scorer(PAPER_METHOD, past, None, anchors=10)
        >>> round(scorer(5 * past[:, -1] + 1), 6)  # the last state, in other units
        1.0
    """

    def __init__(self, method: Method, past: Array, future: Array | None, anchors: int | Rows) -> None:
        # A scorer reads no model, so it can score a measurement that is not defined here.
        check_score(method.metric, "latent")
        self.method = method
        self.past = torch.as_tensor(past)
        if isinstance(anchors, int | np.integer):
            self.anchors = self.choose(anchors)
        else:
            self.anchors = torch.as_tensor(anchors)
        if future is not None:
            future = torch.as_tensor(future)
        with blame("the reference", "it maps past (N, L, d) and future (N, H, d) to (N, k)"), seeded(0):
            self.true = reference(self.past, future, method.reference)
        self.truth = self.embed(self.true)

    def __call__(self, z1: Array, z2: Array | None = None) -> float:
        """The alignment of two latent spaces, or of one with the true system, by the method's metric."""
        metric = self.method.metric
        if metric not in ANCHORED_METRICS:
            return _score_without_anchors(z1, self.true if z2 is None else z2, self.method)
        r1 = self.embed(z1)
        r2 = self.truth if z2 is None else self.embed(z2)
        return float(alignment(view(r1, metric), view(r2, metric)))

    def matrix(self, spaces: Iterable[Array]) -> np.ndarray:
        """The (n, n) alignments between every two of n latent spaces."""
        spaces = list(spaces)
        scores = np.empty((len(spaces), len(spaces)))
        if spaces and self.method.metric in ANCHORED_METRICS:
            stack = torch.stack([view(self.embed(z), self.method.metric) for z in spaces])
            return alignment(stack, stack).numpy()

        from relalign.metrics import BUILT_IN_METRICS  # that module builds on this one

        is_symmetric = self.method.metric in BUILT_IN_METRICS  # a user's metric may not be
        for i, j in product(range(len(spaces)), repeat=2):
            scores[i, j] = scores[j, i] if is_symmetric and j < i else self(spaces[i], spaces[j])
        return scores

    def embed(self, z: Array, anchors: Rows | None = None, standardize: bool = False) -> Tensor:
        """The (N, m) relative embedding of (N, ...) latents, by the scorer's anchors unless others are given."""
        z = torch.as_tensor(z).detach().flatten(1)
        if anchors is None:
            anchors = self.anchors
        shape = (len(z), len(anchors))
        if not z.isfinite().all():  # the latents of a run as it diverges
            return torch.full(shape, torch.nan, dtype=torch.float64)

        z = settled(z).to(torch.float64, copy=True)  # a copy, since a user's `normalize` may work in place
        advice = "normalize(z) keeps the N rows, and similarity(z, a) maps (N, k) and (m, k) to (N, m)"
        with blame("the method", advice), seeded(0):
            r = embed(z, anchors, self.method, standardize).double()
        check_embedding(r, shape, advice)
        return r

    def choose(self, m: int) -> Tensor:
        """The row indices of the m anchors that the method chooses among these windows."""
        advice = "anchors(past, m) returns m row indices of past"
        with blame("the choice of anchors", advice), seeded(0):
            rows = np.asarray(self.method.anchors(self.past.clone(), m))
        check_chosen_anchors(rows, m, advice)
        return as_anchors(rows, len(self.past))


# For your own latents, losses and methods


def relative_embedding(z: Tensor | ArrayLike, anchors: Rows, *, standardize: bool = False) -> Array:
    """The paper's method: describe each of N latents by its cosine similarity to m of them, the anchors.

    Args:
        z: (N, k) latents.
        anchors: m row indices of `z`.
        standardize: also z-score each anchor's column, as in the paper's Appendix C.

    Returns:
        (N, m): a tensor, with its gradient, if `z` is a tensor, and otherwise a NumPy array.

    Example:
        >>> relative_embedding([[0.0], [1.0], [5.0]], anchors=[2]).tolist()
        [[-1.0], [-1.0], [1.0]]
    """
    latents = settled(as_latents(z, "z"))
    rows = as_anchors(anchors, len(latents)).to(latents.device)
    r = embed(latents, rows, PAPER_METHOD, standardize)
    return r if isinstance(z, Tensor) else r.numpy()


def alignment_score(
    z1: Tensor | ArrayLike,
    z2: Tensor | ArrayLike,
    anchors: Rows,
    *,
    method: str | Method = PAPER_METHOD,
    metric: str | None = None,
    standardize: bool = False,
) -> float:
    """The score between two spaces. By default the paper's: the mean cosine between their two relative embeddings.

    Args:
        z1: (N, k1) latents.
        z2: (N, k2) latents of the same samples, in the same order.
        anchors: m row indices.
        method: a `Method`, or the name of one, such as "centred".
        metric: in place of the method's. "rank" replaces the outer cosine by Spearman's correlation, and "top1" by
            agreement on the nearest anchor. Any other, such as "cka" or an added one, does not use the anchors.
        standardize: also z-score each anchor's column, as in the paper's Appendix C.

    Returns:
        The score. The paper's is 1 for spaces that differ only in the units, order or signs of their features.

    Example:
        >>> square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
        >>> round(alignment_score(square, square[:, :1], anchors=[0, 1]), 4)  # the rows meet at 45 degrees
        0.7071
    """
    if not isinstance(method, Method):
        check_choice("method", method, METHODS)
        method = METHODS[method]
    if metric is not None:
        method = replace(method, metric=metric)
    check_score(method.metric, method.measurement)
    latents1 = settled(as_latents(z1, "z1")).detach().cpu().double()
    latents2 = settled(as_latents(z2, "z2")).detach().cpu().double()
    if len(latents1) != len(latents2):
        raise InputError(f"z1 has {len(latents1)} rows and z2 has {len(latents2)}; give both one row for each sample")
    rows = as_anchors(anchors, len(latents1))

    if method.metric not in ANCHORED_METRICS:
        if standardize:
            raise InputError(f"standardize acts on anchors, and {method.metric} uses none; leave it out")
        return _score_without_anchors(latents1, latents2, method)
    with blame("the method"), seeded(0):
        r1 = embed(latents1.clone(), rows, method, standardize)  # a user's `normalize` may work in place
        r2 = embed(latents2.clone(), rows, method, standardize)
    return float(alignment(view(r1, method.metric), view(r2, method.metric)))


def score(z1: Tensor, z2: Tensor, anchors: Rows | None = None, method: Method = PAPER_METHOD) -> Tensor:
    """The alignment of two spaces as a tensor with a gradient, for use in a loss.

    Args:
        z1: (N, ...) latents.
        z2: (N, ...) latents, or states, of the same samples.
        anchors: row indices. By default every row is an anchor.
        method: what `add_method` returned.

    Returns:
        A tensor that holds one number.

    Example:
        >>> z = torch.tensor([[0.0], [1.0], [5.0]], requires_grad=True)
        >>> value = score(z, -z)
        >>> round(value.item(), 4), value.requires_grad
        (1.0, True)
    """
    if not isinstance(method, Method):
        raise InputError(f"method is {method!r}; give what add_method returned, so that it travels with the loss")
    if method.metric != "cosine":
        raise InputError(f"the metric {method.metric} has no gradient; give a method whose metric is the cosine")
    rows = slice(None) if anchors is None else anchors
    r1 = embed(z1.flatten(1), rows, method)
    r2 = embed(z2.flatten(1), rows, method)
    return alignment(r1, r2)


def add_method(
    name: str,
    *,
    similarity: Callable[[Tensor, Tensor], Tensor] | None = None,
    anchors: Callable[[Tensor, int], Rows] | None = None,
    normalize: Callable[[Tensor], Tensor] | None = None,
) -> Method:
    """Add a way to embed, which `-p method NAME` then selects. A part that is left out stays the paper's.

    Args:
        name: letters, digits and underscores.
        similarity: maps (N, k) latents and the anchors' (m, k) latents to (N, m).
        anchors: maps the (N, L, d) windows and a number m to m row indices.
        normalize: maps (N, k) latents to (N, k).

    Returns:
        The method, which `score` also takes.

    Example:
        >>> method = add_method("dot", similarity=lambda z, a: z @ a.T)
        >>> METHODS["dot"] is method
        True
    """
    check_new_name("method", name, ("default", "cosine"))
    METHODS[name] = make_method(similarity=similarity, anchors=anchors, normalize=normalize)
    return METHODS[name]


def make_method(**parts: Callable | str | None) -> Method:
    """The paper's method with some parts replaced, tried once so that a mistake shows where it is made.

    Args:
        **parts: fields of `Method`. One that is None stays the paper's.

    Returns:
        The method.

    Example:
        >>> make_method(normalize=None, reference="future") == Method(reference="future")
        True
    """
    replacements: dict = {name: part for name, part in parts.items() if part is not None}
    method = Method(**replacements)

    # A rule for anchors, or a reference, may rely on real windows. So only the other two parts are tried.
    windows = torch.randn(100, 2, 3, generator=torch.Generator().manual_seed(0))
    tried_parts = Method(normalize=method.normalize, similarity=method.similarity)
    Scorer(tried_parts, windows, windows, anchors=7).embed(windows)
    return method
