"""The scores of an ablation's runs, and the effect of each condition on them, with its interval.

A run's alignment with other runs is no independent observation: two seeds share the pair that they form, and all seeds
of a model are compared with the same other runs. Student's interval over such values is too narrow. So every effect
gets the jackknife's: leave out one seed at a time, with all its runs, and see how far the effect moves. For a measure
of single runs, such as the error, that is exactly Student's paired interval. Where each seed has its own draw of
the data, the draw is left out with the seed, so the interval covers its luck too.

Shapes: R runs in a cell; N windows of L steps and d channels; k features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import mse_loss

from relalign import measurements
from relalign._runtime.engine import units
from relalign.ablation.draws import Draw
from relalign.ablation.planning import Cell
from relalign.grid import Run
from relalign.relative import Scorer
from relalign.stats import half_width
from relalign.systems import Dataset, in_batches, sample_windows
from relalign.training import HISTORY, best_epoch

OF_ONE_RUN = ("val_mse", "test_mse", "alignment_true", "alignment_untrained")
BETWEEN_RUNS = ("alignment_seeds", "alignment_models")
MEASURES = (*OF_ONE_RUN, *BETWEEN_RUNS)


@dataclass(frozen=True)
class Scores:
    """All that is measured on the runs of one cell.

    Attributes:
        runs: a row for each run, with its `model`, its `seed`, whether it `diverged`, and the measures `OF_ONE_RUN`.
        between: (R, R), the alignment between every two runs. A row is scored on its own run's test windows.

    Example:
        >>> runs = pd.DataFrame({"model": "gru", "seed": [0, 1], "diverged": False})
        >>> Scores(runs, np.array([[1, 0.8], [0.8, 1]])).values("alignment_seeds", np.array([True, True]))
        array([0.8, 0.8])
    """

    runs: pd.DataFrame
    between: np.ndarray

    def values(self, measure: str, kept: np.ndarray) -> np.ndarray:
        """(R,): each run's measure, if only the `kept` runs existed. It is NaN for the others."""
        if measure in OF_ONE_RUN:
            return np.where(kept, self.runs[measure], np.nan)
        return mean_with_partners(self.between, self.runs.model.to_numpy(), kept, measure == "alignment_seeds")


def score_cell(cell: Cell) -> Scores:
    """Score the runs of one system under one condition.

    Args:
        cell: a trained one.

    Returns:
        Its scores.

    Example:
        >>> import relalign as ra
        >>> result = ra.ablate("hopf", "esn", {"k": [8, 16]}, seeds=3, L=8, H=4, windows=100, ridge=1e-4)
        >>> score_cell(result.cells[0]).between.shape
        (3, 3)
    """
    rows = []
    for run, draw in zip(cell.runs, cell.draws, strict=True):
        scorer = cell.scorers[draw]
        history = run.state["history"].tolist()
        errors = dict(zip(HISTORY, history[best_epoch(history)], strict=True))
        is_behind_a_sensor = draw.observed is not draw.clean
        rows.append(
            {
                "model": run.job.model,
                "seed": run.job.seed,
                "val_mse": errors["val_mse"],
                "test_mse": _error_against_clean_data(run, draw.clean) if is_behind_a_sensor else errors["test_mse"],
                "alignment_true": scorer(run.latents),
                "alignment_untrained": scorer(run.untrained),
                "diverged": run.diverged,
            }
        )
    return Scores(pd.DataFrame(rows), _alignment_on_own_draws(cell))


def _alignment_on_own_draws(cell: Cell) -> np.ndarray:
    """(R, R): each run's alignment with every run, on the test windows of its own draw. NaN for a diverged run.

    One set of windows for all seeds would be simpler, but no seed's absence would show its luck.
    """
    between = np.full((len(cell.runs), len(cell.runs)), np.nan)
    for draw, scorer in cell.scorers.items():
        is_own = [own is draw for own in cell.draws]
        between[is_own] = alignment_between(cell.runs, scorer, partial(_latents_on, draw))[is_own]
    return between


def _latents_on(draw: Draw, run: Run) -> Tensor:
    """(N, k): a run's latents, or its other measurement, on the test windows of any draw."""
    job = run.job
    if job.data is draw.observed:
        return run.latents

    # Each draw is z-scored by its own training data, so the windows go through the system's units into the run's.
    past = sample_windows(draw.observed.test, job.config.L, job.config.H, job.windows).past  # (N, L, d)
    mean, std = units.scaling(draw.observed)
    rescaled = units.to_model_units(job.data, past * std + mean)
    return measurements.measure(run.model(), rescaled, run.method.measurement).float()


def alignment_between(
    runs: Sequence[Run], scorer: Scorer, latents_of: Callable[[Run], Tensor] = lambda run: run.latents
) -> np.ndarray:
    """The alignment between every two runs.

    Args:
        runs: R runs.
        scorer: the method on one set of windows.
        latents_of: gives a run's latents on those windows. By default they must be every run's own test windows.

    Returns:
        (R, R). The row and the column of a diverged run are NaN.

    Example:
        >>> import relalign as ra
        >>> run = ra.train("esn", "hopf", L=8, H=4, k=16, windows=100)
        >>> alignment_between([run, run], run.scorer).round(6).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    converged = [i for i, run in enumerate(runs) if not run.diverged]
    between = np.full((len(runs), len(runs)), np.nan)
    between[np.ix_(converged, converged)] = scorer.matrix(latents_of(runs[i]) for i in converged)
    return between


def mean_with_partners(between: np.ndarray, models: np.ndarray, kept: np.ndarray, same_model: bool) -> np.ndarray:
    """Each run's mean alignment with the other seeds of its model, or with all runs of the other models.

    Args:
        between: (R, R) alignments.
        models: (R,) the model of each run.
        kept: (R,) whether each run counts.
        same_model: True for the other seeds, and False for the other models.

    Returns:
        (R,). It is NaN for a run that does not count, or has no partner.

    Example:
        >>> between = np.array([[1, 0.8, 0.2], [0.8, 1, 0.4], [0.2, 0.4, 1]])
        >>> mean_with_partners(between, np.array(["mlp", "mlp", "gru"]), np.full(3, True), same_model=False).round(2)
        array([0.2, 0.4, 0.3])
    """
    is_partner = (models[:, None] == models) == same_model  # (R, R)
    is_partner &= kept[:, None] & kept
    np.fill_diagonal(is_partner, False)
    totals = np.where(is_partner, between, 0).sum(1)
    counts = is_partner.sum(1)
    return totals / np.where(counts > 0, counts, np.nan)


def runs_table(cell: Cell, scores: Scores) -> pd.DataFrame:
    """A cell's rows of `Ablation.runs`.

    Args:
        cell: gives the system and the condition.
        scores: of its runs.

    Returns:
        A row for each run.

    Example:
        >>> import relalign as ra
        >>> cell = ra.ablate("hopf", "esn", {"k": [8, 16]}, seeds=2, L=8, H=4, windows=100, ridge=1e-4).cells[1]
        >>> runs_table(cell, score_cell(cell)).iloc[:, :4]
          system model  seed   k
        0   hopf   esn     0  16
        1   hopf   esn     1  16
    """
    converged = ~scores.runs.diverged.to_numpy()
    between_runs = {measure: scores.values(measure, converged) for measure in BETWEEN_RUNS}
    table = scores.runs.assign(system=cell.system, **cell.labels, **between_runs)
    return table[["system", "model", "seed", *cell.labels, *MEASURES, "diverged"]]


def paired_effects(first: Scores, later: Scores) -> list[dict]:
    """How each measure of each model differs between two conditions, with a 95% interval.

    A run that diverged in either condition is left out of both.

    Args:
        first: the scores under the first condition.
        later: those of the same models and seeds, in the same order, under another.

    Returns:
        For each model and measure: the mean `difference`, later minus first; its limits `low` and `high`; and the
        number of `seeds` that it rests on. The limits are infinite if the seeds are too few.

    Example:
        >>> runs = pd.DataFrame({"model": "gru", "seed": [0, 1, 2], "diverged": False} | dict.fromkeys(OF_ONE_RUN, 0))
        >>> first, later = (Scores(runs.assign(val_mse=errors), np.eye(3)) for errors in ([5, 5, 5], [6, 7, 8]))
        >>> effect = paired_effects(first, later)[0]
        >>> effect["measure"], [round(effect[name], 2) for name in ("difference", "low", "high")]
        ('val_mse', [2.0, -0.48, 4.48])
    """
    models = first.runs.model.to_numpy()
    seeds = first.runs.seed.to_numpy()
    paired = ~(first.runs.diverged.to_numpy() | later.runs.diverged.to_numpy())

    def differences(measure: str, kept: np.ndarray) -> np.ndarray:  # (R,)
        values = later.values(measure, kept) - first.values(measure, kept)
        return values.round(12) if measure in BETWEEN_RUNS else values  # equal runs differ by no rounding error

    with_all = {measure: differences(measure, paired) for measure in MEASURES}
    without = {(m, seed): differences(m, paired & (seeds != seed)) for m in MEASURES for seed in np.unique(seeds)}

    rows = []
    for model in dict.fromkeys(models):
        is_model = models == model
        for measure in MEASURES:
            counted = is_model & np.isfinite(with_all[measure])
            # The runs of other models enter `alignment_models`, also at a seed where this model diverged.
            entering = paired if measure == "alignment_models" else counted
            left_out = [_mean(without[measure, seed][is_model]) for seed in np.unique(seeds[entering])]
            difference = _mean(with_all[measure][is_model])
            margin = half_width(_jackknife_error(left_out), df=counted.sum() - 1)
            effect = {"difference": difference, "low": difference - margin, "high": difference + margin}
            rows.append({"model": model, "measure": measure} | effect | {"seeds": int(counted.sum())})
    return rows


def _jackknife_error(left_out: list[float]) -> float:
    """The standard error of an estimate, from its values with each of n seeds left out. NaN if one is unknown."""
    n = len(left_out)
    return float(np.sqrt((n - 1) * np.var(left_out))) if n > 1 else np.nan


def _mean(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan


def _error_against_clean_data(run: Run, clean_data: Dataset) -> float:
    """A run's own test error is against what its sensor shows. This one is against what really happened."""
    job = run.job
    observed = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    clean = sample_windows(clean_data.test, job.config.L, job.config.H, job.windows)
    return float(mse_loss(in_batches(run.model(), observed.past), clean.future))
