"""A method's chance level: what it scores between unrelated spaces. It sets the scale of every rule on alignment."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from relalign.relative import ANCHORED_METRICS, PAPER_METHOD, Method, Scorer


def embeds_like_the_paper(method: Method) -> bool:
    """Whether a method scores by the cosine, on cosines of z-scored latents, whatever its anchors and its reference.

    Args:
        method: any method.

    Returns:
        True if its normalisation, similarity, metric and measurement are the paper's.

    Example:
        >>> embeds_like_the_paper(Method(reference="future"))
        True
    """
    return replace(method, anchors=PAPER_METHOD.anchors, reference="state") == PAPER_METHOD


def chance_level(scorer: Scorer, spaces: Sequence[np.ndarray | Tensor]) -> float:
    """What a method scores between unrelated spaces.

    A similarity that is never negative, such as a Gaussian kernel, scores any two spaces highly. By how much depends
    on the spaces, so it is measured on them: the score between two of them when their windows are paired at random.

    Args:
        scorer: the method, on one system's windows.
        spaces: (N, k) latents of those windows. The reference counts as one more.

    Returns:
        The mean over all pairs of spaces, or NaN without a latent. For the paper's method it is taken to be 0, since
        the rules are written for that method. It is NaN too for a metric that does not give 1 for a space with
        itself, since the rules have no meaning on its scale.

    Example:
        >>> import torch
        >>> z = np.random.default_rng(0).normal(size=(200, 16))
        >>> never_negative = Method(similarity=lambda z, a: torch.exp(-torch.cdist(z, a).square() / 16))
        >>> round(chance_level(Scorer(never_negative, z[:, None], None, anchors=40), [z]), 1)
        0.8
    """
    if embeds_like_the_paper(scorer.method):
        return 0.0
    if scorer.method.metric not in ANCHORED_METRICS and not abs(scorer(scorer.true) - 1) < 0.01:
        return np.nan
    # Shuffle before embedding: an anchor resembles itself in any space, and that too is part of chance.
    rng = np.random.default_rng(0)
    shuffled = [z[rng.permutation(len(z))] for z in (scorer.true, *spaces)]
    scores = scorer.matrix(shuffled)[np.triu_indices(len(shuffled), 1)]
    return float(scores.mean()) if len(scores) else np.nan


def recorded_chance(table: pd.DataFrame, column: str, method: Method) -> pd.Series:
    """The chance level of each row of a table.

    Args:
        table: a table of the study.
        column: where it keeps what `chance_level` measured.
        method: the study's.

    Returns:
        0 for the paper's method, which needs no measurement. For another, the recorded level, or NaN without one.

    Example:
        >>> recorded_chance(pd.DataFrame({"chance_level": [np.nan]}), "chance_level", PAPER_METHOD).tolist()
        [0.0]
    """
    if embeds_like_the_paper(method):
        return pd.Series(0.0, table.index)
    return table[column] if column in table else pd.Series(np.nan, table.index)
