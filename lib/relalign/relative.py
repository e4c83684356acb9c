"""Relative embeddings and the one score. Shapes: N samples, k features, m anchors.

A `Method` says how latents are normalised, how anchors are chosen, what "similar" means, and what stands for the
true system. `embed` applies it, and `alignment` scores the result: every table and figure goes through these two.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, check_choice, check_new_name
from relalign.systems import draw_anchors


def zscore(z: Tensor) -> Tensor:
    """Give each column mean 0 and deviation 1. A constant column becomes 0."""
    z = z - z[:1]  # makes a constant column exactly 0, whatever the rounding of its mean
    largest = z.detach().abs().amax(0)
    z = z / torch.where(largest > 0, largest, 1)  # so that no square overflows or vanishes
    z = z - z.mean(0)
    variance = z.square().mean(0)
    return z / torch.where(variance > 0, variance, 1).sqrt()


def settled(z: Tensor) -> Tensor:
    """A float32 unit that varies only in its last bits, as a saturated one does, becomes constant."""
    low, high = z.detach().aminmax(dim=0)
    flat = (high - low <= 5e-7 * high.abs()) & (z.dtype == torch.float32)
    return torch.where(flat, high, z) if flat.any() else z


def unit(z: Tensor) -> Tensor:
    """Scale each row to length 1. A zero row stays 0, so its cosine with anything is 0."""
    length = z.norm(dim=-1, keepdim=True)
    return z / torch.where(length > 0, length, 1)


def normalize(z: Tensor) -> Tensor:  # (N, k) -> (N, k)
    return zscore(z)


def choose_anchors(past: Tensor, m: int) -> Tensor:  # (N, L, d) -> m row indices
    return draw_anchors(len(past), m)


def similarity(z: Tensor, a: Tensor) -> Tensor:  # (N, k), (m, k) -> (N, m)
    return unit(z) @ unit(a).T


@dataclass(frozen=True)
class Method:
    """The defaults are the paper's."""

    normalize: Callable[[Tensor], Tensor] = normalize
    anchors: Callable[[Tensor, int], Any] = choose_anchors
    similarity: Callable[[Tensor, Tensor], Tensor] = similarity
    reference: str | Callable[[Tensor, Tensor], Tensor] = "state"

    def delayed(self, delays: int) -> "Method":
        """For data of which one sample is no state, as in a recording of one channel, that many stand for it."""
        return replace(self, reference=f"delay:{delays}") if self.reference == "state" and delays > 1 else self


PAPER_METHOD = Method()
METHODS = {"default": PAPER_METHOD, "cosine": PAPER_METHOD}  # notebook 04 sets the default


def embed(z: Tensor, anchors: Any, method: Method = PAPER_METHOD, standardize: bool = False) -> Tensor:
    """(N, k) -> (N, m): the similarity of each normalised latent to each anchor, given as a row index."""
    z = torch.as_tensor(method.normalize(z))
    r = torch.as_tensor(method.similarity(z, z[anchors]))
    return zscore(r) if standardize else r


def alignment(r1: Tensor, r2: Tensor, *, by_row: bool = False) -> Tensor:
    """The score: the cosine between two (N, m) descriptions of each sample, averaged over the samples.

    Stacks (a, N, m) and (b, N, m) give all (a, b) scores. With `by_row`, two embeddings give their N cosines.
    """
    u, v = unit(r1), unit(r2)
    return (u * v).sum(-1) if by_row else torch.tensordot(u, v, ([-2, -1], [-2, -1])) / u.shape[-2]


def score(z1: Tensor, z2: Tensor, anchors: Any = None, method: Method = PAPER_METHOD) -> Tensor:
    """The alignment of two (N, ...) tensors, with a gradient, for use in a loss. By default every row is an anchor."""
    if not isinstance(method, Method):
        raise InputError(f"method is {method!r}; give what add_method returned, so that it travels with the loss")
    rows = slice(None) if anchors is None else anchors
    return alignment(*(embed(z.flatten(1), rows, method) for z in (z1, z2)))


def reference(past: Tensor, future: Any, kind: str | Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """(N, k): what stands for the true system. It is embedded like any latent."""
    if callable(kind):
        return torch.as_tensor(kind(past, future)).reshape(len(past), -1)
    if kind == "future":
        if future is None:
            raise InputError("latents of format 1 lack the future windows; run notebook 03 with a profile")
        return future.flatten(1)
    if not (match := re.fullmatch(r"state|delay:(\d+)", str(kind))):
        raise InputError(f"unknown reference {kind!r}; choose from state, delay:N (the last N states), future")
    if not 1 <= (steps := int(match[1] or 1)) <= past.shape[1]:
        raise InputError(f"the reference {kind} does not fit the window; choose from 1 to L = {past.shape[1]} states")
    return past[:, -steps:].flatten(1)


class Scorer:
    """A method on one set of N windows: its m anchors, its true system, and scores in float64."""

    def __init__(self, method: Method, past: Any, future: Any, anchors: Any) -> None:
        """`anchors` is their number, or their rows if they are already chosen."""
        self.method, self.past = method, torch.as_tensor(past)
        self.anchors = self.choose(anchors) if np.ndim(anchors) == 0 else torch.as_tensor(anchors)
        future = None if future is None else torch.as_tensor(future)
        with blame("the reference", "it maps past (N, L, d) and future (N, H, d) to (N, k)"), seeded(0):
            self.true = reference(self.past, future, method.reference)
        self.truth = self.embed(self.true)

    def choose(self, m: int) -> Tensor:
        """The method's m anchors. The global generators are seeded, so that any rule gives one answer."""
        advice = "anchors(past, m) returns m row indices of past"
        with blame("the choice of anchors", advice), seeded(0):
            rows = np.asarray(self.method.anchors(self.past.clone(), m))
        if rows.shape != (m,) or rows.dtype.kind not in "iu":
            raise InputError(f"the anchors have shape {rows.shape} and type {rows.dtype} for m = {m}; {advice}")
        return _as_anchors(rows, len(self.past))

    def embed(self, z: Any, anchors: Any = None, standardize: bool = False) -> Tensor:  # (N, ...) -> (N, m)
        z, rows = torch.as_tensor(z).detach().flatten(1), self.anchors if anchors is None else anchors
        if not z.isfinite().all():  # the latents of a run as it diverges
            return torch.full((len(z), len(rows)), torch.nan, dtype=torch.float64)
        advice = "normalize(z) keeps the N rows, and similarity(z, a) maps (N, k) and (m, k) to (N, m)"
        with blame("the method", advice), seeded(0):
            r = embed(settled(z).to(torch.float64, copy=True), rows, self.method, standardize).double()
        if r.shape != (len(z), len(rows)):
            raise InputError(f"the method gives {tuple(r.shape)}, not {(len(z), len(rows))}; {advice}")
        if not r.isfinite().all():
            raise InputError("the method gives NaN or infinity for finite latents; guard its divisions and roots")
        return r

    def __call__(self, z1: Any, z2: Any = None) -> float:
        """The alignment of two spaces, or of one with the true system."""
        return float(alignment(self.embed(z1), self.truth if z2 is None else self.embed(z2)))

    def matrix(self, spaces: Iterable[Any]) -> np.ndarray:
        """The alignment of every two spaces."""
        embeddings = [self.embed(z) for z in spaces]
        return alignment(r := torch.stack(embeddings), r).numpy() if embeddings else np.empty((0, 0))


def make_method(**parts: Any) -> Method:
    """The paper's method with some parts replaced, once it has scored a few made-up windows."""
    method = Method(**{name: part for name, part in parts.items() if part is not None})
    x = torch.randn(100, 2, 3, generator=torch.Generator().manual_seed(0))
    Scorer(Method(method.normalize, similarity=method.similarity), x, x, 7)(x)  # anchors need real windows
    return method


def add_method(name: str, *, similarity: Any = None, anchors: Any = None, normalize: Any = None) -> Method:
    """Add a way to embed, for `-p method NAME`. A part that is left out, or None, stays the paper's.

    On tensors: similarity(z, a) maps (N, k) and (m, k) to (N, m); anchors(past, m) gives m row indices of the
    (N, L, d) windows; normalize(z) maps (N, k) to (N, k).
    """
    check_new_name("method", name, ("default", "cosine"))
    METHODS[name] = make_method(similarity=similarity, anchors=anchors, normalize=normalize)
    return METHODS[name]


def relative_embedding(z: Any, anchors: Any, *, standardize: bool = False) -> Any:
    """The paper's method: describe each of N latents by its cosine similarity to m of them, the anchors.

    `z` is (N, k), and `anchors` holds m row indices. The result is (N, m): a tensor for a tensor, otherwise a
    NumPy array. `standardize` also z-scores each anchor's column, as in the paper's Appendix C.
    """
    latents = _as_latents(z, "z")
    r = embed(latents, _as_anchors(anchors, len(latents)).to(latents.device), PAPER_METHOD, standardize)
    return r if isinstance(z, Tensor) else r.numpy()


def alignment_score(z1: Any, z2: Any, anchors: Any, *, metric: str = "cosine", standardize: bool = False) -> float:
    """The paper's alpha_cos: the mean, over all N samples, of the cosine between two relative embeddings.

    Row i of `z1` (N, k1) and of `z2` (N, k2) must describe the same sample. `metric="rank"` and `"top1"`
    replace the outer cosine by Spearman's correlation and by agreement on the nearest anchor.
    """
    check_choice("metric", metric, ("cosine", "rank", "top1"))
    a, b = (_as_latents(z, name).detach().cpu().double() for z, name in [(z1, "z1"), (z2, "z2")])
    if len(a) != len(b):
        raise InputError(f"z1 has {len(a)} rows and z2 has {len(b)}; give both one row for each sample")
    return float(alignment(*(view(relative_embedding(z, anchors, standardize=standardize), metric) for z in (a, b))))


def view(r: Tensor, metric: str) -> Tensor:
    """What a metric keeps of (N, m): all of it, the ranks of the anchors (ties share one), or the nearest anchor."""
    if metric == "top1":
        return torch.nn.functional.one_hot(r.round(decimals=12).argmax(-1), r.shape[-1]).to(r)
    if metric == "rank":
        ordered = (r := r.round(decimals=12)).sort().values
        return (torch.searchsorted(ordered, r) + torch.searchsorted(ordered, r, right=True) - r.shape[-1]).to(r)
    return r


def _as_latents(z: Any, name: str) -> Tensor:
    if not isinstance(z, Tensor):
        array = np.asarray(z)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} holds values of type {array.dtype}; give real numbers")
        z = torch.from_numpy(array.astype(np.float32 if array.dtype == np.float32 else np.float64, order="C"))
    if z.ndim != 2 or z.shape[0] < 2 or z.shape[1] < 1:
        raise InputError(f"{name} has shape {tuple(z.shape)}; give (samples, features) with 2 rows or more")
    if not z.isfinite().all():
        row = int((~z.isfinite()).nonzero()[0, 0])
        raise InputError(f"{name} has a NaN or an infinity in row {row}; drop that row from every space")
    return settled(z if z.dtype in (torch.float32, torch.float64) else z.float())


def _as_anchors(anchors: Any, N: int) -> Tensor:
    rows = np.asarray(anchors.cpu() if isinstance(anchors, Tensor) else anchors)
    if rows.ndim != 1 or rows.size == 0 or rows.dtype.kind not in "iu":
        raise InputError("anchors must be a non-empty list of row indices, such as [0, 17, 42]")
    if rows.min() < 0 or rows.max() >= N:
        raise InputError(f"anchors run from {rows.min()} to {rows.max()}; choose rows from 0 to {N - 1}")
    return torch.from_numpy(rows.astype(np.int64))
