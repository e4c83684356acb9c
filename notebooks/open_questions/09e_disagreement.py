# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,relalign,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
#   relalign:
#     draws:
#     - disagreement
#     makes:
#     - disagreement
#     - disagreement_windows
#     name: 09e_disagreement
#     needs:
#     - tuning
# ---

# %% [markdown]
# # 9e. Where models disagree
#
# **Where in time and on the attractor do models disagree, and is that where they forecast badly?**
#
# If so, disagreement could warn of a bad forecast before the future is known. With a profile, this reads the runs of
# [notebook 03](../03_training.ipynb).
#
# *From the published study. Above, the windows of Lorenz's attractor, coloured by how much the models disagree and by
# how badly they forecast.* [The answer in words](#The-answer) is at the end.
#
# ![Disagreement and error on the attractor and over time](../../figures/disagreement.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.colors import LogNorm
from torch import Tensor

import relalign as ra
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Scorer, alignment
from relalign.stats import interval_text, verdict
from relalign.study import Study, plots, probing
from relalign.study.answers import direction, one_system
from relalign.study.panels import draw_means, name_ticks, panels_by_system
from relalign.study.reporting import diverged_note, say
from relalign.systems import Windows, sample_windows

study = Study(profile, out, changes, by_cosine=True)  # whatever the study's metric
print(study)

# %% [markdown]
# ## The score, window by window
#
# Alignment is a mean over windows, so it can be taken apart. The disagreement of model $a$ at window $i$ is
#
# $$D_a(i) = 1 - \operatorname{mean}_{b \ne a} \cos\big(r_a(i),\, r_b(i)\big),$$
#
# over the other models of the same seed (or the other seeds, if there is one model). Here $r$ is the relative
# embedding of [notebook 04](../04_relative_embeddings.ipynb).


# %%
def disagreement_of(r: Tensor, others: list[Tensor]) -> np.ndarray:  # (N, m) each -> (N,)
    cosines = torch.stack([alignment(r, other, by_row=True) for other in others])  # (others, N)
    return 1 - cosines.mean(0).numpy()


# %% [markdown]
# Mirror the first ten states of a space. Those ten should be where it disagrees most with the original.

# %%
test = sample_windows(ra.load_system("lorenz").test, L=32, H=10)
scorer = Scorer(PAPER_METHOD, test.past, test.future, anchors=80)
partly_mirrored = torch.cat([-test.state[:10], test.state[10:]])

D = disagreement_of(scorer.truth, [scorer.embed(partly_mirrored)])
worst_windows = np.sort(D.argsort()[-10:])
print("the ten highest disagreements are at windows", worst_windows)
assert worst_windows.tolist() == list(range(10))

# %% [markdown]
# ## Disagreement and error
#
# For each run we take $D_a$ and the error on every test window. Two controls ask whether a link between them needs
# trained latents at all: the disagreement of the untrained networks, and the error of persistence, which marks the
# windows where the state moves far.


# %%
def measure_windows(runs: list[Run], test: Windows) -> dict[Run, pd.DataFrame]:
    """A table with a row for each test window, for every run that did not diverge and has another to disagree with."""
    converged = [run for run in runs if not run.diverged]
    trained = {run: run.scorer.embed(run.latents) for run in converged}
    untrained = {run: run.scorer.embed(run.untrained) for run in converged}
    persistence_error = (test.future - test.state[:, None]).square().mean((1, 2)).numpy()

    tables = {}
    for run in converged:
        others = [other for other in converged if other is not run]
        same_seed = [other for other in others if other.job.seed == run.job.seed]
        peers = same_seed or others
        if not peers:
            continue
        columns = {
            "disagreement": disagreement_of(trained[run], [trained[peer] for peer in peers]),
            "untrained": disagreement_of(untrained[run], [untrained[peer] for peer in peers]),
            "error": probing.squared_errors(run, test.past, test.future).mean(1),
            "persistence": persistence_error,
            "time": test.time.numpy(),
        }
        tables[run] = pd.DataFrame(columns)
    return tables


# %% [markdown]
# The table `disagreement` holds each run's rank correlations over the windows. The table `disagreement_windows` says
# where each window lies, and gives its mean disagreement and geometric mean error over the runs.

# %%
CORRELATIONS = {  # the name of each, and the two columns that it correlates
    "with_error": ("disagreement", "error"),
    "untrained_with_error": ("untrained", "error"),
    "persistence_with_error": ("persistence", "error"),
    "with_time": ("disagreement", "time"),
}


def tabulate_runs(runs: list[Run], measured: dict[Run, pd.DataFrame]) -> pd.DataFrame:
    rows = []
    for run in runs:
        correlations = dict.fromkeys(CORRELATIONS, np.nan)
        if run in measured:
            matrix = measured[run].corr("spearman")
            correlations = {name: matrix.loc[a, b] for name, (a, b) in CORRELATIONS.items()}
        rows.append(probing.identify(run) | correlations)
    return pd.DataFrame(rows)


def tabulate_windows(system: str, test: Windows, measured: dict[Run, pd.DataFrame]) -> pd.DataFrame:
    d = test.state.shape[1]
    y = test.state[:, -1] if d > 1 else test.future[:, 0, 0]  # a single channel is drawn against its next value
    table = pd.DataFrame({"trial": test.trial, "time": test.time, "x": test.state[:, 0], "y": y})
    table = table.assign(system=system, channels=d, disagreement=np.nan, error=np.nan)
    if measured:
        table["disagreement"] = np.mean([windows.disagreement for windows in measured.values()], axis=0)
        log_errors = [np.log(windows.error.clip(1e-30)) for windows in measured.values()]
        table["error"] = np.exp(np.mean(log_errors, axis=0))
    return table


# %% tags=["result"]
def disagreement_tables(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The two tables for the runs on one system."""
    job = runs[0].job
    test = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    measured = measure_windows(runs, test)
    return tabulate_runs(runs, measured), tabulate_windows(job.data.name, test, measured)


def make_disagreement(tuning: pd.DataFrame, systems: object = None, models: object = None) -> list[pd.DataFrame]:
    systems, models = study.subset(systems, models)
    final_runs = study.train(study.tuned_jobs(tuning, systems, models), "main study")
    runs_by_system = probing.by_system(final_runs)
    tables_by_system = [disagreement_tables(runs) for runs in runs_by_system]
    by_run, by_window = zip(*tables_by_system, strict=True)
    return [pd.concat(by_run), pd.concat(by_window)]


disagreement, _ = study.result(
    ["disagreement", "disagreement_windows"], make_disagreement, systems=systems, models=models
)

# %% [markdown]
# The figure puts disagreement and error side by side on the attractor, follows their median and middle half over time,
# and gives each model's correlations.

# %% tags=["figure"]
TRAINED = {"marker": "o", "ms": 6}
UNTRAINED = {"marker": "o", "ms": 5, "mfc": "white"}
PERSISTENCE = {"marker": "s", "ms": 4}


def draw_on_attractor(ax: plt.Axes, windows: pd.DataFrame, column: str, label: str) -> None:
    dots = ax.scatter(windows.x, windows.y, c=windows[column].clip(1e-12), s=8, lw=0, norm=LogNorm(), cmap="viridis")
    ax.figure.colorbar(dots, ax=ax, label=label)
    ax.set(xlabel="first channel", ylabel="last channel" if windows.channels.max() > 1 else "its next value")


def draw_over_time(ax: plt.Axes, windows: pd.DataFrame) -> None:
    """In twelve spans of time: the median and the middle half of the windows, as multiples of the median of all."""
    spans = pd.cut(windows.time, 12)
    middle_of_span = windows.time.groupby(spans, observed=True).transform("mean")
    curves = {"disagreement": ("disagreement", "C0"), "error": ("test MSE", "0.4")}
    for column, (label, colour) in curves.items():
        values = windows[column].clip(1e-12)
        multiples = values / values.median()
        sns.lineplot(
            x=middle_of_span, y=multiples, estimator="median", errorbar=("pi", 50), color=colour, label=label, ax=ax
        )
    ax.set(xlabel="step of the test trajectory", ylabel="multiple of its median", yscale="log")


def draw_correlations(ax: plt.Axes, runs: pd.DataFrame) -> None:
    for x, (model, model_runs) in enumerate(runs.groupby("model", sort=False)):
        draw_means(ax, x - 0.2, model_runs.untrained_with_error, model, **UNTRAINED)
        draw_means(ax, x, model_runs.with_error, model, **TRAINED)
        draw_means(ax, x + 0.2, model_runs.persistence_with_error, model, **PERSISTENCE)
    name_ticks(ax, runs.model.unique())
    ax.axhline(0, color="0.3", lw=0.8)
    ax.set(ylabel="rank correlation with the error", ylim=(-1, 1))


# %% tags=["figure"]
def draw_disagreement(disagreement: pd.DataFrame, disagreement_windows: pd.DataFrame) -> plt.Figure:
    titles = ["Where the models disagree", "Where they err", "Over time", "What predicts the error"]
    figure, panels = panels_by_system(disagreement, titles, 2, (4.3, 3))
    for system, runs in disagreement.groupby("system", sort=False):
        disagreement_ax, error_ax, time_ax, correlation_ax = panels[system]
        windows = disagreement_windows[disagreement_windows.system == system].dropna()
        if windows.empty:
            disagreement_ax.text(0.5, 0.5, "Disagreement takes two trained runs.", ha="center")
            continue
        draw_on_attractor(disagreement_ax, windows, "disagreement", label="disagreement")
        draw_on_attractor(error_ax, windows, "error", label="test MSE")
        draw_over_time(time_ax, windows)
        draw_correlations(correlation_ax, runs)

    keys = [
        plots.key("disagreement", **TRAINED),
        plots.key("disagreement when untrained", **UNTRAINED),
        plots.key("error of persistence", **PERSISTENCE),
    ]
    plots.model_legend(figure, [], keys)
    plots.note(figure, diverged_note(disagreement))
    return figure


study.figure("disagreement", draw_disagreement)

# %% [markdown]
# ## What it shows
#
# Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).

# %%
for system, system_runs in disagreement.groupby("system", sort=False):
    say(f"{plots.label(system)}: {diverged_note(system_runs)}.")
    for model, runs in system_runs.groupby("model", sort=False):
        if runs.with_error.isna().all():
            say(f"- {plots.label(model)}: nothing. Disagreement takes two trained runs, and must vary between windows.")
            continue
        link = verdict(runs.with_error, "it errs more where it disagrees", "it errs less where it disagrees")
        over_untrained = runs.with_error - runs.untrained_with_error
        over_persistence = runs.with_error - runs.persistence_with_error
        say(
            f"- {plots.label(model)}. Disagreement and error correlate at {interval_text(runs.with_error)}: {link}.",
            f"That differs from the untrained control by {interval_text(over_untrained)} ({verdict(over_untrained)}),",
            f"and from the persistence control by {interval_text(over_persistence)} ({verdict(over_persistence)}).",
            f"Its correlation with time is {interval_text(runs.with_time)}.",
        )

# %% [markdown]
# A positive correlation makes disagreement a warning sign. It is a sign of something *learnt* only if it beats the
# untrained control. The persistence control sees the future, so it is no rival as a warning: where it does as well,
# the hard windows are simply those in which the state moves far.
#
# ## Your turn: disagreement without a model
#
# Any two spaces can disagree. The last state and the raw window should differ most where the state has moved far
# during the window. Put the latents of two runs in their place.

# %%
D = disagreement_of(scorer.truth, [scorer.embed(test.past)])
distance_moved = (test.state - test.past.mean(1)).norm(dim=1).numpy()
_, ax = plt.subplots(figsize=(5, 2.5))
ax.loglog(distance_moved, D, ".", color="0.3", ms=3)
ax.set(xlabel="distance of the last state from the window's mean", ylabel="disagreement")
assert pd.Series(D).corr(pd.Series(distance_moved), "spearman") > 0.3

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(disagreement: pd.DataFrame, disagreement_windows: pd.DataFrame) -> list[str]:
    system, runs = one_system(disagreement, study.focus)
    by_seed = runs.groupby("seed")[["with_error", "untrained_with_error", "with_time"]].mean()
    trained, untrained = by_seed.with_error, by_seed.untrained_with_error
    forecasts = direction(trained, "forecasts worse", "forecasts better", "does not clearly forecast worse")
    improves = direction(trained - untrained, "improves", "weakens", "does not clearly improve")

    _, windows = one_system(disagreement_windows, study.focus)
    distance_from_the_mean = windows.x.abs()  # the channels are z-scored
    with_place = windows.disagreement.corr(distance_from_the_mean, "spearman")
    place = "near" if with_place < 0 else "far from"
    return [
        f"On {system}, the models disagree more where the first channel is {place} its mean (a rank correlation of "
        f"{with_place:z.2f} with that distance), and the correlation with time is {by_seed.with_time.mean():z.2f}.",
        f"A model {forecasts} where it disagrees with the others: the two correlate at {trained.mean():z.2f}.",
        f"On average over the models, training {improves} that warning, since the disagreement of untrained models "
        f"gives {untrained.mean():z.2f}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9f. Bifurcations](09f_bifurcations.ipynb) — How do the forecast error and the alignment change as a system
# passes from rest to chaos, and back to order?
