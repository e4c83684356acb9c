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
#     - partial
#     makes:
#     - partial
#     name: 09b_partial
#     needs:
#     - tuning
# ---

# %% [markdown]
# # 9b. Partial observation
#
# **From the first channel alone, does a latent recover the full state, and better than a delay embedding does?**
#
# A recording seldom shows every variable of a system. Here the models see one, and are asked about the rest. With a
# profile, this runs after [notebook 03](../03_training.ipynb).
#
# *From the published study. A filled circle is a model that sees one channel of Lorenz. The black line is what the
# delays of that channel achieve with no model.* [The answer in words](#The-answer) is at the end.
#
# ![How well each latent recovers the hidden channels](../../figures/partial.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from dataclasses import replace
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import Tensor

import relalign as ra
from relalign.ablation import with_options
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Method, Scorer
from relalign.stats import interval_text, r_squared, ridge_predict, verdict
from relalign.study import Study, plots, probing
from relalign.study.answers import direction, networks_of, one_system
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.panels import (
    BASELINE_KEYS,
    LINEAR_FORECAST,
    PERSISTENCE,
    RAW_WINDOW,
    RAW_WINDOW_KEY,
    draw_means,
    name_ticks,
    panels_by_system,
)
from relalign.study.reporting import blank_diverged, diverged_note, say
from relalign.systems import Dataset, Windows, sample_windows, with_splits

study = Study(profile, out, changes, by_cosine=True, of_latents=True)  # whatever the study's metric and measurement
print(study)

# %% [markdown]
# ## Delays, and two probes
#
# By Takens' theorem, enough delays of one generic channel $x$ determine the state:
#
# $$e_t = (x_t,\; x_{t-\tau},\; \dots,\; x_{t-(n-1)\tau}).$$


# %%
def observe_first(data: Dataset) -> Dataset:
    """The same data without any channel but the first."""
    first_channel = with_splits(data, lambda x: x[..., :1].clone())
    scaling = {name: torch.as_tensor(getattr(data, name)).reshape(-1)[:1] for name in ("mean", "std", "remainder")}
    return replace(first_channel, **scaling)


def delay_embedding(past: Tensor, n: int, tau: int) -> Tensor:  # (N, L, d) -> (N, n), of the first channel
    lags = tau * torch.arange(n)
    return past[:, -1 - lags, 0]


# %% [markdown]
# The delays need not determine the state *linearly*. So each space gets three scores: its alignment with the fully
# observed system, and the $R^2$ on the hidden channels of a ridge probe and of a five-nearest-neighbour probe. Probes
# are fitted on training windows.

# %%
RECOVERY = {"alignment": "alignment", "ridge_r2": "ridge probe's R²", "neighbour_r2": "neighbour probe's R²"}


def neighbour_predict(z_train: Tensor, y_train: Tensor, z_new: Tensor) -> Tensor:
    """The mean target of the five training samples that are nearest to each new one, after z-scoring."""
    mean = z_train.mean(0)
    std = z_train.std(0, correction=0).clamp_min(1e-12)
    distances = torch.cdist(((z_new - mean) / std).double(), ((z_train - mean) / std).double())
    nearest = distances.topk(min(5, len(z_train)), largest=False).indices
    return y_train[nearest].mean(1)


def recovery(spaces: list[Tensor], states: list[Tensor], scorer: Scorer) -> dict[str, float]:
    """The three scores of a space. Both lists hold a training, a validation and a test part."""
    z_train, z_val, z_test = spaces
    hidden_train, hidden_val, hidden_test = [state[:, 1:] for state in states]
    by_ridge = ridge_predict((z_train, hidden_train), (z_val, hidden_val), z_test)
    by_neighbours = neighbour_predict(z_train, hidden_train, z_test)
    return {
        "alignment": scorer(z_test),
        "ridge_r2": r_squared(by_ridge, hidden_test),
        "neighbour_r2": r_squared(by_neighbours, hidden_test),
    }


# %% [markdown]
# Lorenz shows why two probes are needed. Its equations are unchanged by $(x, y, z) \to (-x, -y, z)$, so a linear
# function of past $x$ can give $y$ but not $z$. The neighbour probe should find both.

# %%
lorenz = ra.load_system("lorenz")
splits = [sample_windows(split, L=32, H=10) for split in (lorenz.train, lorenz.val, lorenz.test)]
scorer = Scorer(PAPER_METHOD, splits[-1].past, splits[-1].future, anchors=80)
delays_of_x = [delay_embedding(windows.past, n=3, tau=4) for windows in splits]

of_y = recovery(delays_of_x, [windows.state[:, [0, 1]] for windows in splits], scorer)
of_z = recovery(delays_of_x, [windows.state[:, [0, 2]] for windows in splits], scorer)
print(f"R² of y: ridge {of_y['ridge_r2']:z.1f}, neighbours {of_y['neighbour_r2']:z.1f}")
print(f"R² of z: ridge {of_z['ridge_r2']:z.1f}, neighbours {of_z['neighbour_r2']:z.1f}")
assert of_z["ridge_r2"] < 0.1
assert min(of_y["ridge_r2"], of_y["neighbour_r2"], of_z["neighbour_r2"]) > 0.8

# %% [markdown]
# ## Models against the best delays
#
# For each score, the delay embedding takes the $n$ and $\tau$ that do best on validation windows, with $n \le 2d + 1$
# for a state of $d$ variables. That choice sees the hidden channels and the models do not, so it favours the delay
# embedding.


# %%
def score_delays(n: int, tau: int, splits: list[Windows], scorer: Scorer) -> dict[str, float]:
    embeddings = [delay_embedding(windows.past, n, tau) for windows in splits]
    return recovery(embeddings, [windows.state for windows in splits], scorer)


def best_delay_recovery(splits: list[Windows], method: Method, anchors: int) -> dict[str, float]:
    """Each test score of the delay embedding that has the highest such score on the validation windows."""
    train, val, test = splits
    _, L, d = train.past.shape
    val_scorer = Scorer(method, val.past, val.future, min(anchors, len(val.past)))
    test_scorer = Scorer(method, test.past, test.future, min(anchors, len(test.past)))

    val_scores = {}
    for n, tau in product(sorted({1, 2, d, 2 * d + 1}), (1, 2, 4, 8, 16)):
        if (n - 1) * tau < L:
            val_scores[n, tau] = score_delays(n, tau, [train, val, val], val_scorer)

    test_scores = {}
    for measure in RECOVERY:
        n, tau = max(val_scores, key=lambda choice: val_scores[choice][measure])
        test_scores[measure] = score_delays(n, tau, splits, test_scorer)[measure]
    return test_scores


# %% [markdown]
# Each run has a *twin* in the main study: the same model and seed, which sees all channels. Both take the
# hyperparameters that were tuned for the twin, and both errors are those of the first channel.


# %%
def score_twin(twin: Run, splits: list[Windows]) -> dict[str, float]:
    if twin.diverged:
        return dict.fromkeys([*RECOVERY, "test_mse"], np.nan)
    test = splits[-1]
    latents = probing.probe_latents(twin.model().encode, splits, twin.latents)
    errors = probing.squared_errors(twin, test.past, test.future)  # (N, d)
    return recovery(latents, [windows.state for windows in splits], twin.scorer) | {"test_mse": errors[:, 0].mean()}


def with_suffix(scores: dict[str, float], suffix: str) -> dict[str, float]:
    return {f"{measure}_{suffix}": value for measure, value in scores.items()}


# %% [markdown]
# A row of the table `partial` holds the three scores of a run, and under a suffix those of four controls: the best
# delay embedding (`_delay`), the raw window (`_window`), the untrained model (`_untrained`) and the twin (`_full`).


# %%
def score_partial(runs: list[Run], twins: list[Run]) -> list[dict]:
    """A row for each run on the first channel of one system."""
    job = runs[0].job
    scorer = twins[0].scorer  # whose reference has all channels
    observed = probing.probe_windows(job.data, job)
    full = probing.probe_windows(twins[0].job.data, job)
    states = [windows.state for windows in full]

    errors_to_beat = {
        "persistence_mse": persistence_mse(observed[-1]),
        "linear_mse": linear_mse(job.data, job.config.L, job.config.H, job.windows),
    }
    delay_scores = best_delay_recovery(full, scorer.method, job.anchors)
    window_scores = recovery([windows.past.flatten(1) for windows in observed], states, scorer)
    between_seeds = probing.alignment_between_seeds(runs, scorer)

    rows = []
    for run, twin in zip(runs, twins, strict=True):
        trained = probing.probe_latents(run.model().encode, observed, run.latents)
        untrained = probing.probe_latents(run.job.untrained_model().eval().encode, observed, run.untrained)
        row = probing.identify(run) | errors_to_beat
        row |= {"test_mse": run.summary()["test_mse"], "alignment_seeds": between_seeds[run]}
        row |= with_suffix(delay_scores, "delay")
        row |= with_suffix(window_scores, "window")
        row |= recovery(trained, states, scorer)
        row |= with_suffix(recovery(untrained, states, scorer), "untrained")
        row |= with_suffix(score_twin(twin, full), "full")
        rows.append(row)
    return rows


# %% tags=["result"]
def make_partial(tuning: pd.DataFrame, systems: object = None, models: object = None) -> pd.DataFrame:
    systems, models = study.subset(systems, models)
    first_channels = {}
    for system in systems:
        if study.data[system].d == 1:
            print(f"{system} is left out: it has one channel, so there is nothing to hide")
        else:
            first_channels[system] = observe_first(study.data[system])
    if not first_channels:
        return pd.DataFrame(columns=["system", "model", "seed", "diverged"])

    twin_jobs = study.tuned_jobs(tuning, list(first_channels), models)
    jobs = [with_options(job, {"data": first_channels[job.data.name]}) for job in twin_jobs]
    twins_by_system = probing.by_system(study.train(twin_jobs, "main study"))
    runs_by_system = probing.by_system(study.train(jobs, "partial"))
    rows = []
    for runs, twins in zip(runs_by_system, twins_by_system, strict=True):
        rows += score_partial(runs, twins)
    return pd.DataFrame(rows)


partial = study.result("partial", make_partial, systems=systems, models=models)

# %% [markdown]
# The figure has a panel for each of the three scores, and one for the forecast.

# %% tags=["figure"]
FIRST_CHANNEL = {"marker": "o", "ms": 6}
UNTRAINED = {"marker": "o", "ms": 5, "mfc": "white"}
ALL_CHANNELS = {"marker": "*", "ms": 7}
BETWEEN_SEEDS = {"marker": "_", "ms": 12, "mew": 1.5}
DELAYS = {"color": "0.1", "ls": "-", "lw": 1}


def draw_recovery(ax: plt.Axes, runs: pd.DataFrame, measure: str) -> None:
    for x, (model, model_runs) in enumerate(blank_diverged(runs).groupby("model", sort=False)):
        draw_means(ax, x - 0.25, model_runs[f"{measure}_untrained"], model, **UNTRAINED)
        draw_means(ax, x, model_runs[measure], model, **FIRST_CHANNEL)
        draw_means(ax, x + 0.25, model_runs[f"{measure}_full"], model, **ALL_CHANNELS)
        if measure == "alignment":
            ax.plot(x, model_runs.alignment_seeds.mean(), color=plots.colour(model), **BETWEEN_SEEDS)
    ax.axhline(runs[f"{measure}_delay"].iloc[0], **DELAYS)
    ax.axhline(runs[f"{measure}_window"].iloc[0], **RAW_WINDOW)


def draw_errors(ax: plt.Axes, runs: pd.DataFrame) -> None:
    for x, (model, model_runs) in enumerate(blank_diverged(runs).groupby("model", sort=False)):
        draw_means(ax, x, model_runs.test_mse, model, log=True, **FIRST_CHANNEL)
        draw_means(ax, x + 0.25, model_runs.test_mse_full, model, log=True, **ALL_CHANNELS)
    ax.axhline(runs.persistence_mse.iloc[0], **PERSISTENCE)
    ax.axhline(runs.linear_mse.iloc[0], **LINEAR_FORECAST)
    ax.set(yscale="log", ylabel="test MSE of the first channel")


# %% tags=["figure"]
def draw_partial(partial: pd.DataFrame) -> plt.Figure:
    titles = ["Alignment", "Ridge probe", "Neighbour probe", "Forecast error"]
    figure, panels = panels_by_system(partial, titles, 4, (2.35, 3.3))
    if partial.empty:
        figure.text(0.5, 0.5, "No system here has a channel to hide.", ha="center")
        return figure

    for system, runs in partial.groupby("system", sort=False):
        alignment_ax, ridge_ax, neighbour_ax, error_ax = panels[system]
        draw_recovery(alignment_ax, runs, "alignment")
        draw_recovery(ridge_ax, runs, "ridge_r2")
        draw_recovery(neighbour_ax, runs, "neighbour_r2")
        draw_errors(error_ax, runs)
        alignment_ax.set_ylabel(f"alignment with {study.reference_name(system)}")
        plt.setp([ridge_ax, neighbour_ax], ylabel="R² on the hidden channels")
        for ax in panels[system]:
            name_ticks(ax, runs.model.unique())

    keys = [
        plots.key("sees the first channel", **FIRST_CHANNEL),
        plots.key("untrained", **UNTRAINED),
        plots.key("sees all channels", **ALL_CHANNELS),
        plots.key("between seeds", **BETWEEN_SEEDS),
        plots.key("delay embedding", **DELAYS),
    ]
    plots.model_legend(figure, [], [*keys, RAW_WINDOW_KEY, *BASELINE_KEYS], ncols=4)
    plots.note(figure, diverged_note(partial))
    return figure


study.figure("partial", draw_partial)

# %% [markdown]
# ## What it shows
#
# Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).

# %%
if partial.empty:
    say("Nothing: no system here has a channel to hide.")
for system, runs in partial.groupby("system", sort=False):
    say(f"{plots.label(system)}: {diverged_note(runs)}.")
    for measure, name in RECOVERY.items():
        by_delays = runs[f"{measure}_delay"].iloc[0]
        say(f"By the {name}, the best delay embedding reaches {by_delays:z.2f}.")
        for model, model_runs in blank_diverged(runs).groupby("model", sort=False):
            trained = model_runs[measure]
            untrained = model_runs[f"{measure}_untrained"]
            say(
                f"- {plots.label(model)} reaches {interval_text(trained)}:",
                f"{verdict(trained - by_delays)} against the delays,",
                f"{verdict(trained - untrained)} against the untrained model ({untrained.mean():z.2f}).",
            )

# %% [markdown]
# A model that beats the delays on the ridge probe, but not on the neighbour probe, holds no more about the state than
# they do: it has only laid it out linearly. If the untrained model does as well, that is the work of random nonlinear
# features, and not of training.
#
# ## Your turn: another channel
#
# Takens' theorem asks for a *generic* channel. Lorenz's $z$ is not one: it is the same on both wings, so no number of
# its delays can tell the sign of $x$ or $y$. Put another channel first, or another system in its place.

# %%
order = [2, 0, 1]  # z, x, y
z_first = [replace(windows, past=windows.past[..., order], future=windows.future[..., order]) for windows in splits]
from_z = score_delays(n=7, tau=4, splits=z_first, scorer=scorer)
print(f"R² of x and y from delays of z: ridge {from_z['ridge_r2']:z.1f}, neighbours {from_z['neighbour_r2']:z.1f}")
assert max(from_z["ridge_r2"], from_z["neighbour_r2"]) < 0.2

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(partial: pd.DataFrame) -> list[str]:
    system, runs = one_system(partial[~partial.diverged.astype(bool)], study.focus)
    if runs.empty:
        return []

    def against_the_delays(measure: str) -> str:
        latent, delays = runs[measure], runs[f"{measure}_delay"]
        lead = (latent - delays).groupby(runs.seed).mean()
        comparison = direction(lead, "more than", "less than", "not clearly different from")
        return f"{latent.mean():z.0%}, which is {comparison} the best delay embedding's {delays.mean():z.0%}"

    untrained = networks_of(runs).groupby("model").ridge_r2_untrained.mean()
    return [
        f"From one channel of {system}, the share of the hidden channels' variance that a linear read-out of the "
        f"latent recovers is {against_the_delays('ridge_r2')}.",
        f"With a read-out by nearest neighbours, which needs no linear layout, it is "
        f"{against_the_delays('neighbour_r2')}.",
        f"Networks that were never trained reach {untrained.min():z.0%} to {untrained.max():z.0%} with the linear one.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [9d. Memory](09d_memory.ipynb) — Do the families differ mostly in how much of the window they keep?
