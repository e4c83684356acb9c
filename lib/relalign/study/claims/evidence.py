"""The tables from which a claim's statistics are computed: the scores of one system's runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from relalign.relative import Method, Scorer
from relalign.study.claims.anchors import anchor_effects, exchanged
from relalign.study.claims.matching import matchings
from relalign.study.latents import Latents

# The costly columns of the pairs. The first three come from `matchings`, and the others from `anchor_effects`.
OF_THE_METHOD = ["relative", "absolute", "rotated", "limit", "miss", "disjoint", "chance"]


@dataclass(frozen=True)
class Evidence:
    """One system's tables. A diverged run keeps its rows, with NaN for its scores.

    Attributes:
        runs: a row for each final run: model, seed, alignment_true, alignment_untrained, test_mse and error. The last
            two differ only in the evidence before training, where `error` is that of the initial weights.
        pairs: a row for each seed and pair of models: seed, a, b, alignment, and perhaps the columns `OF_THE_METHOD`.
        sweep: a row for each candidate of the sweep that did not diverge: model, alignment_true and val_mse.

    Example:
        >>> pairs = pd.DataFrame({"seed": [0, 1], "a": "mlp", "b": "gru", "alignment": [0.5, 0.75]})
        >>> evidence = Evidence(runs=pd.DataFrame(), pairs=pairs, sweep=pd.DataFrame())
        >>> evidence.pairs.groupby("seed").alignment.mean().tolist()  # a statistic: one value for each seed
        [0.5, 0.75]
    """

    runs: pd.DataFrame
    pairs: pd.DataFrame
    sweep: pd.DataFrame


def gather(latents: Latents, method: Method, runs: pd.DataFrame, sweep: pd.DataFrame, full: bool = True) -> Evidence:
    """Score one system's latents, on whichever windows they hold.

    Args:
        latents: those of the system's runs.
        method: how they are scored.
        runs: the system's rows of the study's table of that name.
        sweep: likewise.
        full: whether to add the costly columns `OF_THE_METHOD` to the pairs.

    Returns:
        The tables, with scores and errors on the windows of `latents`.

    Example:
        >>> from relalign.study import Study
        >>> study = Study()
        >>> runs = study.table("runs").query("system == 'lorenz' and seed == 0")
        >>> evidence = gather(study.latents("lorenz"), study.method, runs, study.table("sweep")[:0], full=False)
        >>> len(evidence.runs), len(evidence.pairs)
        (11, 55)
    """
    scorer = Scorer(method.delayed(latents.delays), latents.past, latents.future, latents.anchors)
    return Evidence(
        runs=_score_runs(latents, scorer, runs),
        pairs=pair_table(latents, scorer, runs, full),
        sweep=_score_sweep(latents, scorer, sweep),
    )


def pair_table(latents: Latents, scorer: Scorer, runs: pd.DataFrame, full: bool = True) -> pd.DataFrame:
    """Score every two models that share a seed.

    Args:
        latents: those of one system's runs.
        scorer: the method, on their windows.
        runs: a table whose columns `model` and `seed` name the runs.
        full: whether to add the costly columns `OF_THE_METHOD`.

    Returns:
        A row for each seed and pair of models, as in `Evidence.pairs`.

    Example:
        >>> z = np.random.default_rng(0).normal(size=(30, 3))
        >>> rows = np.arange(30)
        >>> latents = Latents(z[:, None], rows // 10, rows % 10, rows[:8], z[None], {("mlp", 0): z, ("gru", 0): -z})
        >>> scorer = Scorer(Method(), latents.past, None, latents.anchors)
        >>> pair_table(latents, scorer, pd.DataFrame({"model": ["mlp", "gru"], "seed": 0}), full=False).round(3)
           seed    a    b  alignment
        0     0  mlp  gru        1.0
    """
    rows = []
    for seed, models in runs.groupby("seed").model:
        not_diverged = [model for model in models if (model, seed) in latents.trained]
        scores = _score_pairs(latents, scorer, not_diverged, seed, full)
        for a, b in combinations(models, 2):
            rows.append({"seed": seed, "a": a, "b": b} | scores.get((a, b), {}))

    measures = ["alignment", *OF_THE_METHOD] if full else ["alignment"]
    table = pd.DataFrame(rows, columns=["seed", "a", "b", *measures])
    return table.astype(dict.fromkeys(measures, float))


def _score_pairs(
    latents: Latents, scorer: Scorer, models: Sequence[str], seed: int, full: bool
) -> dict[tuple[str, str], dict[str, float]]:
    """The measures of each pair of these models, under one seed."""
    if len(models) < 2:
        return {}
    spaces = [latents.trained[model, seed] for model in models]
    matrices = {"alignment": scorer.matrix(spaces)}
    if full:
        matrices |= anchor_effects(spaces, scorer, exchanged(latents.trial, latents.time), seed)

    above_diagonal = np.triu_indices(len(spaces), 1)  # in the order of `combinations`
    table = pd.DataFrame({measure: matrix[above_diagonal] for measure, matrix in matrices.items()})
    if full:
        table = table.join(pd.DataFrame(matchings(spaces, scorer)))
    return dict(zip(combinations(models, 2), table.to_dict("records"), strict=True))


def _score_runs(latents: Latents, scorer: Scorer, runs: pd.DataFrame) -> pd.DataFrame:
    """The runs, with their alignments and errors on these windows."""
    trained, untrained, errors = [], [], []
    for row in runs.itertuples():
        run = (row.model, row.seed)
        is_scored = run in latents.trained
        trained.append(scorer(latents.trained[run]) if is_scored else np.nan)
        untrained.append(scorer(latents.untrained[run]) if is_scored and run in latents.untrained else np.nan)
        errors.append(latents.errors[run].mean() if run in latents.errors else np.nan)

    # Where the latents come without errors by window, the error on all windows stands in.
    error = pd.Series(errors, runs.index, float).fillna(runs.test_mse).mask(runs.diverged)
    return runs.assign(alignment_true=trained, alignment_untrained=untrained, test_mse=error, error=error)


def _score_sweep(latents: Latents, scorer: Scorer, sweep: pd.DataFrame) -> pd.DataFrame:
    """The candidates that did not diverge. One whose latents were not kept keeps its recorded alignment."""
    sweep = sweep[~sweep.diverged.astype(bool)]
    alignments = []
    for candidate in sweep.itertuples():
        z = latents.candidates.get((candidate.model, candidate.trial))
        alignments.append(candidate.alignment_true if z is None else scorer(z))
    return sweep.assign(alignment_true=alignments)
