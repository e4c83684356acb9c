"""What notebooks 09 and 10 share: training the study's models on variants of its data, and showing the outcome.

A result is a mean over seeds, geometric for errors. Diverged runs keep their rows and enter no mean.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection, PolyCollection
from torch import Tensor

from relalign.errors import InputError
from relalign.grid import Run
from relalign.relative import Scorer
from relalign.stats import mean_interval, ridge_predict
from relalign.study import plots
from relalign.study.controls import persistence_mse
from relalign.study.reporting import blank_diverged
from relalign.study.study import Study
from relalign.systems import Dataset, Windows, in_batches, sample_windows
from relalign.training import Job

BASELINES = (plots.key("persistence", "--"), plots.key("linear forecast", "-."))
RAW_WINDOW = plots.key("raw window", "-", color="0.75", lw=3)


def choose(study: Study, systems: Any, models: Any) -> tuple[list[str], list[str]]:
    """`study.subset` for a live study. The published one trains nothing, and refuses a choice."""
    if not study.live and (systems or models):
        raise InputError('the published study cannot be changed; set profile = "quick" to run your own')
    return study.subset(systems, models) if study.live else ([], [])


def train_tuned(study: Study, cases: list[tuple[Dataset, int]], models: Sequence[str], label: str) -> list[list[Run]]:
    """For each data set and window length, a run of every model and seed, with the choices of the study's sweep."""
    tuned = {pair: study.tuned(*pair) for pair in product({data.name for data, _ in cases}, models)}
    plan = list(product(models, range(study.settings.seeds)))
    runs = study.train([study.job(d, m, seed, L=L, **tuned[d.name, m]) for d, L in cases for m, seed in plan], label)
    return [runs[i * len(plan) : (i + 1) * len(plan)] for i in range(len(cases))]


def with_splits(data: Dataset, change: Callable[[Tensor], Tensor]) -> Dataset:
    return replace(data, train=change(data.train), val=change(data.val), test=change(data.test))


def windows_of(data: Dataset, job: Job) -> list[Windows]:
    """Training and validation windows for probes, and the job's evaluation windows."""
    sizes = [(data.train, job.windows), (data.val, max(2, job.windows // 4)), (data.test, job.windows)]
    return [sample_windows(split, job.config.L, job.config.H, N) for split, N in sizes]


def identify(run: Run) -> dict[str, Any]:
    return {"system": run.job.data.name, "model": run.job.model, "seed": run.job.seed, "diverged": run.diverged}


def squared_errors(run: Run, past: Tensor, future: Tensor) -> np.ndarray:
    """(N, d): the error of the forecast from each window, averaged over the horizon."""
    return (in_batches(run.model(), past) - future).square().mean(1).double().numpy()


def among_seeds(runs: list[Run], scorer: Scorer) -> list[float]:
    """Each run's mean alignment with the other seeds of its model."""
    kept = [run for run in runs if not run.diverged]
    rows = zip(kept, scorer.matrix(run.latents for run in kept), strict=True)
    peers = {a: [row[j] for j, b in enumerate(kept) if b is not a and b.job.model == a.job.model] for a, row in rows}
    return [float(np.mean(peers.get(run) or np.nan)) for run in runs]


def score_runs(runs: list[Run], clean: Dataset) -> pd.DataFrame:
    """Runs on one data set, and their controls, scored against the same windows of `clean`."""
    job, rows = runs[0].job, []
    (_, val, seen), truth = windows_of(job.data, job), windows_of(clean, job)[2]
    scorer = Scorer(runs[0].method.delayed(min(clean.delays, job.config.L)), truth.past, truth.future, job.anchors)
    train = sample_windows(job.data.train, job.config.L, job.config.H, 5000)
    linear = ridge_predict((train.past, train.future), (val.past, val.future), seen.past)
    controls = {
        "alignment_window": scorer(seen.past),
        "persistence_mse": persistence_mse(replace(truth, past=seen.past)),
        "linear_mse": np.square(linear - truth.future.flatten(1).numpy()).mean(),
    }
    for run, seeds in zip(runs, among_seeds(runs, scorer), strict=True):
        error = run.summary()["test_mse"] if job.data is clean else squared_errors(run, seen.past, truth.future).mean()
        scores = {"alignment_true": scorer(run.latents), "alignment_untrained": scorer(run.untrained)}
        rows.append(identify(run) | {"test_mse": error} | scores | {"alignment_seeds": seeds} | controls)
    return pd.DataFrame(rows)


def draw_means(
    ax: Any, x: Any, values: pd.Series, model: str | None, log: bool = False, band: bool = False, **style: Any
) -> None:
    """Means over seeds at each x. The intervals are bars or a band, and may run off the axes. No model is black."""
    groups = (np.log(values) if log else values).groupby(np.broadcast_to(x, len(values)))
    summary = np.array([mean_interval(group) for _, group in groups])
    colour, marker = (plots.colour(model), plots.marker(model)) if model else ("k", "o")
    (mean, low, high), at = (np.exp(summary) if log else summary).T, list(groups.groups)
    ax.plot(at, mean, **{"color": colour, "marker": marker, "ms": 4} | style)
    bars: Any = np.stack([np.c_[at, low], np.c_[at, high]], 1)[np.isfinite(high)]
    if band:
        outline = np.concatenate([bars[:, 0], bars[::-1, 1]])
        ax.add_collection(PolyCollection([outline], color=colour, lw=0, alpha=0.08), autolim=False)
    else:
        ax.add_collection(LineCollection(bars, color=colour, lw=0.8, alpha=0.6), autolim=False)


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if axis.axis_name == "x" else {}
    axis.set_ticks(range(len(names)), map(plots.label, names), **slant)


def draw_scores(error: Any, alignment: Any, rows: pd.DataFrame, x: str, reference: str, dodge: float = 0) -> list:
    """The rows of `score_runs` against their column `x`, on two axes. Returns the legend's keys for the controls."""
    for i, (model, own) in enumerate(blank_diverged(rows, x).groupby("model", sort=False)):
        at, colour = own[x] + dodge * ((i + 0.5) / rows.model.nunique() - 0.5), plots.colour(model)
        draw_means(error, at, own.test_mse, model, log=True)
        draw_means(alignment, at, own.alignment_true, model)
        alignment.plot(own.alignment_untrained.groupby(at).mean(), ":", color=colour)
        failed = at[own.diverged]
        error.plot(failed, [0.98] * len(failed), "x", color=colour, transform=error.get_xaxis_transform())
    shared = rows.groupby(x).first()
    error.plot(shared.persistence_mse, "--", shared.linear_mse, "-.", color="0.3", lw=1)
    alignment.plot(shared.alignment_window, color="0.75", lw=3, zorder=0)
    error.set(yscale="log", ylabel="test MSE")
    alignment.set(ylabel=f"alignment with {reference}")
    return [*BASELINES, plots.key("untrained", ":"), RAW_WINDOW, plots.key("diverged", marker="x")]


def draw_sweep(table: pd.DataFrame, x: str, xlabel: str, reference: str) -> Any:
    """Error, alignment and the alignment between seeds at each level of `x`. The levels are spaced evenly."""
    fig, axes = plots.panels(3 * table.system.nunique(), 3, (3.1, 2.9))
    for i, (system, rows) in enumerate(table.groupby("system", sort=False)):
        (error, alignment, seeds), (levels, place) = axes[3 * i : 3 * i + 3], np.unique(rows[x], return_inverse=True)
        keys = draw_scores(error, alignment, rows := rows.assign(place=place), "place", reference, dodge=0.3)
        for model, own in rows.groupby("model", sort=False):
            style = {"color": plots.colour(model), "marker": plots.marker(model), "ms": 4}
            seeds.plot(own.groupby("place").alignment_seeds.mean(), **style)
        seeds.set(ylabel="alignment between seeds" + " (needs two)" * (rows.seed.nunique() < 2))
        for ax in (error, alignment, seeds):
            ax.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            ax.set(xlabel=xlabel, title=plots.label(system))
    plots.model_legend(fig, table.model.unique(), keys, ncols=5)
    return fig
