"""What claims are made of: the scores of one system's runs, on all its test windows or on a random half."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from relalign.relative import PAPER_METHOD, Method, Scorer, alignment, settled, zscore
from relalign.study.latents import Latents

MOST = 250  # windows that are scored by the measures whose cost is high
OF_THE_METHOD = ["relative", "absolute", "rotated", "limit", "miss", "disjoint", "chance"]


@dataclass(frozen=True)
class Evidence:
    """One system's tables. A diverged run keeps its rows, with NaN for its scores."""

    runs: pd.DataFrame  # model, seed, alignment_true, alignment_untrained, test_mse; and error, the scored weights' own
    pairs: pd.DataFrame  # seed, a, b, alignment, and perhaps the columns OF_THE_METHOD
    sweep: pd.DataFrame  # model, alignment_true, val_mse


def gather(latents: Latents, method: Method, runs: pd.DataFrame, sweep: pd.DataFrame, full: bool = True) -> Evidence:
    """Score the latents. `full` adds the measures of the method itself."""
    scorer = Scorer(method.delayed(latents.delays), latents.past, latents.future, latents.anchors)
    names = list(zip(runs.model, runs.seed, strict=True))

    def with_truth(spaces: dict) -> list[float]:
        return [scorer(spaces[run]) if run in spaces and run in latents.trained else np.nan for run in names]

    measured = [latents.errors[run].mean() if run in latents.errors else np.nan for run in names]
    errors = pd.Series(measured, runs.index, float).fillna(runs.test_mse).mask(runs.diverged)  # format 1 kept none
    scores = {"alignment_true": with_truth(latents.trained), "alignment_untrained": with_truth(latents.untrained)}
    sweep = sweep[~sweep.diverged.astype(bool)]
    tried = [(latents.candidates.get((c.model, c.trial)), c.alignment_true) for c in sweep.itertuples()]
    return Evidence(
        runs.assign(**scores, test_mse=errors, error=errors),
        pair_table(latents, scorer, runs, full),
        sweep.assign(alignment_true=[recorded if z is None else scorer(z) for z, recorded in tried]),
    )


def embeds_like_the_paper(method: Method) -> bool:
    """Whether a method takes cosines of z-scored latents, whatever its anchors and its reference."""
    return method.normalize is PAPER_METHOD.normalize and method.similarity is PAPER_METHOD.similarity


def chance_level(scorer: Scorer, spaces: Sequence[Any]) -> float:
    """What a method scores between unrelated spaces, which sets the scale of every rule in units of alignment.

    A similarity that is never negative, such as a Gaussian kernel, scores any two spaces highly. By how much depends
    on the spaces, so it is measured on them: the score between two of them when their windows are paired at random.

    Args:
        scorer: the method, on one system's windows.
        spaces: (N, k) latents of those windows. The reference counts as one more.

    Returns:
        The mean over all pairs of spaces, or NaN without a latent. For the paper's method it is taken to be 0, since
        the rules are written for that method.
    """
    if embeds_like_the_paper(scorer.method):
        return 0.0
    # Shuffle before embedding: an anchor resembles itself in any space, and that too is part of chance.
    rng = np.random.default_rng(0)
    shuffled = [z[rng.permutation(len(z))] for z in (scorer.true, *spaces)]
    scores = scorer.matrix(shuffled)[np.triu_indices(len(shuffled), 1)]
    return float(scores.mean()) if len(scores) else np.nan


def recorded_chance(table: pd.DataFrame, column: str, method: Method) -> pd.Series:
    """The chance level of each row of a stored table, which may have been saved without one.

    Args:
        table: a table of the study.
        column: where it keeps `chance_level`.
        method: the study's.

    Returns:
        0 for the paper's method. For another, the recorded level, or NaN where there is none.
    """
    if embeds_like_the_paper(method):
        return pd.Series(0.0, table.index)
    return table[column] if column in table else pd.Series(np.nan, table.index)


def random_half(latents: Latents, method: Method, rng: np.random.Generator) -> Latents:
    """Half the test trajectories, or half of ten stretches if there are under four, with anchors of their own.

    A statistic varies over such halves about as much as the whole one would over new test sets.
    """
    N = len(latents.trial)
    units = latents.trial if len(np.unique(latents.trial)) >= 4 else 10 * np.arange(N) // N
    names = np.unique(units)
    rows = np.flatnonzero(np.isin(units, rng.choice(names, len(names) // 2, replace=False)))
    m = min(len(latents.anchors), len(rows))
    half = latents.on(rows, anchors=rng.choice(len(rows), m, replace=False))
    if method.anchors is not PAPER_METHOD.anchors:
        half.anchors = Scorer(method, half.past, half.future, m).anchors.numpy()
    return half


def pair_table(latents: Latents, scorer: Scorer, runs: pd.DataFrame, full: bool = True) -> pd.DataFrame:
    """A row for each seed and pair of models."""
    rows, columns = [], ["alignment", *OF_THE_METHOD * full]
    for seed, models in runs.groupby("seed").model:
        kept, scores = [model for model in models if (model, seed) in latents.trained], {}
        if len(z := [latents.trained[model, seed] for model in kept]) > 1:
            matrices = {"alignment": scorer.matrix(z)}
            matrices |= anchor_effects(z, scorer, exchanged(latents), seed) if full else {}
            upper = pd.DataFrame({name: matrix[np.triu_indices(len(z), 1)] for name, matrix in matrices.items()})
            measured = upper.join(pd.DataFrame(matchings(z, scorer) if full else []))
            scores = dict(zip(combinations(kept, 2), measured.to_dict("records"), strict=True))
        rows += [{"seed": seed, "a": a, "b": b} | scores.get((a, b), {}) for a, b in combinations(models, 2)]
    return pd.DataFrame(rows, columns=["seed", "a", "b", *columns]).astype(dict.fromkeys(columns, float))


def matching(a: Tensor, b: Tensor) -> float:
    """The share of wrong windows that are less similar than the right one. Both directions count, and a tie half."""
    scores, N = alignment(a[:, None], b[:, None]), len(a)  # every window of a with every window of b
    right = scores.diagonal()
    return float(0.5 + ((right[:, None] - scores).sign() + (right - scores).sign()).sum() / (4 * N * (N - 1)))


def matchings(spaces: list[np.ndarray], scorer: Scorer) -> list[dict[str, float]]:
    """For every pair: the matching of relative embeddings, of principal axes, and after a fitted rotation."""
    if len(others := np.setdiff1d(np.arange(len(spaces[0])), scorer.anchors)) < 2:
        return []
    rows, views, scores = thinned(others), [], []
    for z in spaces:
        scaled = zscore(settled(torch.as_tensor(z)).double())
        principal = scaled @ torch.linalg.eigh(scaled.T @ scaled).eigenvectors.flip(1)
        views.append((scorer.embed(z)[rows], principal[rows], principal[scorer.anchors]))
    for (r1, x, x_anchors), (r2, y, y_anchors) in combinations(views, 2):
        U, _, Vh = torch.linalg.svd(cross := x_anchors.T @ y_anchors, full_matrices=False)
        signs = torch.eye(*cross.shape) * cross.sign()
        described = {"relative": (r1, r2), "absolute": (x @ signs, y), "rotated": (x @ U @ Vh, y)}
        scores.append({name: matching(*pair) for name, pair in described.items()})
    return scores


def anchor_embedder(spaces: list[np.ndarray], scorer: Scorer) -> Callable[[np.ndarray], Tensor]:
    """A function from anchors to (spaces, windows, m): Appendix C's embeddings of up to MOST of the windows."""
    everything = np.arange(len(spaces[0]))

    def anew(anchors: np.ndarray) -> Tensor:
        return torch.stack([scorer.embed(z, anchors, standardize=True)[thinned(everything)].float() for z in spaces])

    if scorer.method.similarity is not PAPER_METHOD.similarity:  # its columns may depend on the other anchors
        return anew
    columns = anew(everything).permute(2, 0, 1).contiguous()
    return lambda anchors: columns[anchors].permute(1, 2, 0).contiguous()


def anchor_effects(
    spaces: list[np.ndarray], scorer: Scorer, partners: np.ndarray, seed: int, draws: int = 30
) -> dict[str, np.ndarray]:
    """For every two spaces: the score with all windows as anchors, and by how much 16 miss it (root mean square).

    Also the score with disjoint anchors, and that with shared ones after one space's windows were exchanged.
    """
    N, rng, described = len(spaces[0]), np.random.default_rng(seed), anchor_embedder(spaces, scorer)
    orders, m = [rng.permutation(N) for _ in range(draws)], min(len(scorer.anchors), N // 2)
    limit = alignment(every := described(np.arange(N)), every).numpy()
    few = np.array([alignment(r := described(order[:16]), r).numpy() for order in orders])
    own, *others = (
        torch.stack([scorer.embed(z[rows], standardize=True) for z in spaces]) for rows in (np.arange(N), *partners)
    )
    return {
        "limit": limit,
        "miss": np.sqrt(np.square(few - limit).mean(0)) * (1 if N >= 32 else np.nan),
        "disjoint": np.mean([alignment(described(o[:m]), described(o[m : 2 * m])).numpy() for o in orders], 0),
        "chance": np.mean([alignment(own, other).numpy() for other in others], 0),
    }


def exchanged(latents: Latents, most: int = 8) -> np.ndarray:
    """(exchanges, N): for each window, the nearest in time in another trajectory. A single series is shifted."""
    (names, trial), N = np.unique(latents.trial, return_inverse=True), len(latents.trial)
    if len(names) < 2:
        return np.array([np.roll(np.arange(N), shift) for shift in np.linspace(N / 4, 3 * N / 4, most).astype(int)])
    members, partners = [np.flatnonzero(trial == i) for i in range(len(names))], np.empty((most, N), int)
    for shift in range(count := min(most, len(names) - 1)):
        for i, own in enumerate(members):
            other = members[(i + shift + 1) % len(names)]
            partners[shift, own] = other[np.abs(latents.time[own, None] - latents.time[other]).argmin(1)]
    return partners[:count]


def thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // MOST)]
