"""A task on which descriptions of latents can be compared: find a window of one model among those of another."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relalign.relative import Scorer, alignment, settled, zscore

MOST_WINDOWS = 250  # that a costly measure scores


def matching(a: Tensor, b: Tensor) -> float:
    """The share of wrong windows that are less similar to a window than the right one is.

    Windows of `a` are sought in `b`, and those of `b` in `a`. A tie counts half.

    Args:
        a: (N, k), one model's description of N windows.
        b: (N, k), another's of the same windows.

    Returns:
        1 if the right window is always the most similar, and about 0.5 for unrelated descriptions.

    Example:
        >>> matching(torch.eye(3), torch.eye(3)), matching(torch.eye(3), torch.ones(3, 3))
        (1.0, 0.5)
    """
    N = len(a)
    similarities = alignment(a[:, None], b[:, None])  # (N, N): every window of a with every window of b
    right = similarities.diagonal()
    # Each comparison gives +1 if the right window wins, and -1 if the wrong one does.
    from_a = (right[:, None] - similarities).sign()
    from_b = (right - similarities).sign()
    comparisons = 2 * N * (N - 1)
    return float(0.5 + (from_a + from_b).sum() / (2 * comparisons))


def matchings(spaces: Sequence[np.ndarray], scorer: Scorer) -> list[dict[str, float]]:
    """The `matching` of every pair of latent spaces, under three descriptions. Anchors are not among the windows.

    Args:
        spaces: (N, k) latents of the scorer's windows. Their widths may differ.
        scorer: the method and its anchors.

    Returns:
        For each pair, in the order of `itertools.combinations`, the matching of the "relative" embeddings, of the
        "absolute" latents in their principal axes, and of those after a rotation fitted on the anchors ("rotated").
        The list is empty if fewer than two windows are not anchors.

    Example:
        >>> from relalign.relative import PAPER_METHOD
        >>> z = np.random.default_rng(0).normal(size=(30, 3))
        >>> matchings([z, -z], Scorer(PAPER_METHOD, z[:, None], None, anchors=8))
        [{'relative': 1.0, 'absolute': 1.0, 'rotated': 1.0}]
    """
    not_anchors = np.setdiff1d(np.arange(len(spaces[0])), scorer.anchors)
    if len(not_anchors) < 2:
        return []
    rows = thinned(not_anchors)
    descriptions = [_describe(z, scorer, rows) for z in spaces]
    return [_match_pair(first, second) for first, second in combinations(descriptions, 2)]


def thinned(rows: np.ndarray) -> np.ndarray:
    """Evenly spaced rows, at most `MOST_WINDOWS` of them.

    Args:
        rows: row indices.

    Returns:
        Every n-th of them, for the smallest n that leaves few enough.

    Example:
        >>> thinned(np.arange(1000))[:3].tolist()
        [0, 4, 8]
    """
    step = int(np.ceil(len(rows) / MOST_WINDOWS))
    return rows[::step]


class _Description(NamedTuple):
    """One latent space, ready to be matched."""

    relative: Tensor  # (windows, m)
    principal: Tensor  # (windows, k): the z-scored latents in their principal axes
    principal_anchors: Tensor  # (m, k): the anchors in the same axes


def _describe(z: np.ndarray, scorer: Scorer, rows: np.ndarray) -> _Description:
    scaled = zscore(settled(torch.as_tensor(z)).double())
    axes = torch.linalg.eigh(scaled.T @ scaled).eigenvectors.flip(1)  # from the most variance to the least
    principal = scaled @ axes
    return _Description(scorer.embed(z)[rows], principal[rows], principal[scorer.anchors])


def _match_pair(first: _Description, second: _Description) -> dict[str, float]:
    cross = first.principal_anchors.T @ second.principal_anchors  # (k1, k2)
    # A principal axis has no sign of its own, so the anchors settle it. The rectangle also pads or cuts to width k2.
    signs = torch.eye(*cross.shape) * cross.sign()
    U, _, Vh = torch.linalg.svd(cross, full_matrices=False)  # U Vh is the orthogonal Procrustes rotation
    return {
        "relative": matching(first.relative, second.relative),
        "absolute": matching(first.principal @ signs, second.principal),
        "rotated": matching(first.principal @ U @ Vh, second.principal),
    }
