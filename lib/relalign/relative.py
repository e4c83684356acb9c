"""Relative embeddings and the paper's alignment score. Shapes: N samples, k features, m anchors."""

from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from relalign.errors import InputError, check_choice


def zscore(z: Tensor) -> Tensor:
    """Give each column mean 0 and deviation 1. A constant column becomes 0."""
    z = z - z[:1]  # makes a constant column exactly 0, whatever the rounding of its mean
    z = z - z.mean(0)
    variance = z.square().mean(0)
    return z / torch.where(variance > 0, variance, 1).sqrt()


def unit(z: Tensor) -> Tensor:
    """Scale each row to length 1. A zero row stays 0, so its cosine with anything is 0."""
    length = z.norm(dim=-1, keepdim=True)
    return z / torch.where(length > 0, length, 1)


def embed(z: Tensor, anchors: Tensor) -> Tensor:
    """(N, k) -> (N, m): the cosine between each z-scored latent and each anchor."""
    directions = unit(zscore(z))
    return directions @ directions[anchors].T


def row_cosine(r1: Tensor, r2: Tensor) -> Tensor:
    """(N, m), (N, m) -> (N,): the cosine between the two descriptions of each sample."""
    return (unit(r1) * unit(r2)).sum(-1)


def row_rank(r1: Tensor, r2: Tensor) -> Tensor:
    """Spearman's correlation, row by row. Ties share their mean rank."""
    a, b = (torch.from_numpy(rankdata(r.numpy().round(12), axis=-1)) for r in (r1, r2))
    return row_cosine(a - a.mean(-1, keepdim=True), b - b.mean(-1, keepdim=True))


def row_top1(r1: Tensor, r2: Tensor) -> Tensor:
    """1 where both spaces have the same nearest anchor. The first of tied anchors counts."""
    return (r1.round(decimals=12).argmax(-1) == r2.round(decimals=12).argmax(-1)).to(r1.dtype)


ROW_SCORES = {"cosine": row_cosine, "rank": row_rank, "top1": row_top1}


def relative_embedding(z: Any, anchors: Any, *, standardize: bool = False) -> Any:
    """Describe each of N latents by its cosine similarity to m of them, the anchors.

    `z` is (N, k), and `anchors` holds m row indices. The result is (N, m): a tensor for a tensor, otherwise a
    NumPy array. `standardize` also z-scores each anchor's column, as in the paper's Appendix C.
    """
    latents = _as_latents(z, "z")
    r = embed(latents, _as_anchors(anchors, len(latents)).to(latents.device))
    r = zscore(r) if standardize else r
    return r if isinstance(z, Tensor) else r.numpy()


def alignment_score(z1: Any, z2: Any, anchors: Any, *, metric: str = "cosine", standardize: bool = False) -> float:
    """The paper's alpha_cos: the mean, over all N samples, of the cosine between two relative embeddings.

    Row i of `z1` (N, k1) and of `z2` (N, k2) must describe the same sample. `metric="rank"` and `"top1"`
    replace the outer cosine by Spearman's correlation and by agreement on the nearest anchor.
    """
    check_choice("metric", metric, ROW_SCORES)
    a, b = (_as_latents(z, name).detach().cpu().double() for z, name in [(z1, "z1"), (z2, "z2")])
    if len(a) != len(b):
        raise InputError(f"z1 has {len(a)} rows and z2 has {len(b)}; give both one row for each sample")
    r1, r2 = (relative_embedding(z, anchors, standardize=standardize) for z in (a, b))
    return float(ROW_SCORES[metric](r1, r2).mean())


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
    return z if z.dtype in (torch.float32, torch.float64) else z.float()


def _as_anchors(anchors: Any, N: int) -> Tensor:
    rows = np.asarray(anchors.cpu() if isinstance(anchors, Tensor) else anchors)
    if rows.ndim != 1 or rows.size == 0 or rows.dtype.kind not in "iu":
        raise InputError("anchors must be a non-empty list of row indices, such as [0, 17, 42]")
    if rows.min() < 0 or rows.max() >= N:
        raise InputError(f"anchors run from {rows.min()} to {rows.max()}; choose rows from 0 to {N - 1}")
    return torch.from_numpy(rows.astype(np.int64))
