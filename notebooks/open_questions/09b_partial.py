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
#     - runs
# ---

# %% [markdown]
# # 9b. Partial observation
#
# **From the first channel alone, does a latent recover the full state, and better than a delay embedding does?**
#
# A recording seldom shows every variable of a system. Here the models see one, and are asked about the rest. With a
# profile, this runs after [notebook 03](../03_training.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import relalign as ra
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Method, Scorer
from relalign.stats import interval_text, r_squared, ridge_predict, verdict
from relalign.study import Study, plots, variants
from relalign.study.controls import linear_mse, persistence_mse
from relalign.study.plots import key
from relalign.study.variants import converged, diverged_note, draw_means, say, windows_of
from relalign.systems import Dataset, Windows, in_batches, sample_windows

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Delays, and two probes
#
# By Takens' theorem, enough delays of one generic channel $x$ determine the state:
#
# $$e_t = (x_t,\; x_{t-\tau},\; \dots,\; x_{t-(n-1)\tau}).$$
#
# They need not determine it *linearly*. So each space gets three scores: its alignment with the fully observed system,
# and the $R^2$ on the hidden channels of a ridge probe and of a five-nearest-neighbour probe. Probes are fitted on
# training windows.


# %%
def observe_first(data: Dataset) -> Dataset:
    scaling = {name: torch.as_tensor(getattr(data, name)).reshape(-1)[:1] for name in ("mean", "std", "remainder")}
    return replace(variants.with_splits(data, lambda x: x[..., :1].clone()), **scaling)


def delay_embedding(past: Tensor, n: int, tau: int) -> Tensor:  # (N, L, d) -> (N, n), of the first channel
    return past[:, -1 - tau * torch.arange(n), 0]


def neighbour_predict(x: Tensor, y: Tensor, new: Tensor) -> Tensor:
    mean, std = x.mean(0), x.std(0, correction=0).clamp_min(1e-12)
    distances = torch.cdist(((new - mean) / std).double(), ((x - mean) / std).double())
    return y[distances.topk(min(5, len(x)), largest=False).indices].mean(1)


def recovery(spaces: list[Tensor], states: list[Tensor], scorer: Scorer) -> dict[str, float]:
    """Both lists hold a training, a validation and a scored part. All channels but the first are hidden."""
    (z, z_val, z_new), (y, y_val, y_new) = spaces, (state[:, 1:] for state in states)
    return {
        "alignment": scorer(z_new),
        "ridge_r2": r_squared(ridge_predict((z, y), (z_val, y_val), z_new), y_new),
        "neighbour_r2": r_squared(neighbour_predict(z, y, z_new), y_new),
    }


# %% [markdown]
# Lorenz shows why two probes are needed. Its equations are unchanged by $(x, y, z) \to (-x, -y, z)$, so a linear
# function of past $x$ can give $y$ but not $z$. The neighbour probe should find both.

# %%
lorenz = ra.load_system("lorenz")
parts = [sample_windows(split, L=32, H=10) for split in (lorenz.train, lorenz.val, lorenz.test)]
scorer, delays = (
    Scorer(PAPER_METHOD, parts[2].past, parts[2].future, 80),
    [delay_embedding(w.past, n=3, tau=4) for w in parts],
)
of_y, of_z = (recovery(delays, [w.state[:, [0, channel]] for w in parts], scorer) for channel in (1, 2))
for name, found in {"y": of_y, "z": of_z}.items():
    print(f"R² of {name}: ridge {found['ridge_r2']:z.1f}, neighbours {found['neighbour_r2']:z.1f}")
assert of_z["ridge_r2"] < 0.1 and min(of_y["ridge_r2"], of_y["neighbour_r2"], of_z["neighbour_r2"]) > 0.8

# %% [markdown]
# ## Models against the best delays
#
# For each score, the delay embedding takes the $n \le 2d + 1$ and $\tau$ that do best on validation windows. That
# choice sees the hidden channels and the models do not, so it favours the delay embedding.

# %%
RECOVERY = {"alignment": "alignment", "ridge_r2": "ridge probe's R²", "neighbour_r2": "neighbour probe's R²"}


def delay_recovery(windows: list[Windows], method: Method, m: int) -> dict[str, float]:
    def scores(n: int, tau: int, parts: list[Windows], scorer: Scorer) -> dict[str, float]:
        return recovery([delay_embedding(w.past, n, tau) for w in parts], [w.state for w in parts], scorer)

    (train, val, _), (_, L, d) = windows, windows[0].past.shape
    on_val, on_test = (Scorer(method, w.past, w.future, min(m, len(w.past))) for w in windows[1:])
    shapes = product(sorted({1, 2, d, 2 * d + 1}), (1, 2, 4, 8, 16))
    tried = {(n, tau): scores(n, tau, [train, val, val], on_val) for n, tau in shapes if (n - 1) * tau < L}
    best = {name: max(tried, key=lambda shape: tried[shape][name]) for name in RECOVERY}
    return {name: scores(*shape, windows, on_test)[name] for name, shape in best.items()}


# %% [markdown]
# Each run has a twin in the main study, which sees all channels. Both take the hyperparameters that were tuned for
# the twin, and both errors are those of the first channel.


# %%
def score_partial(runs: list[Run], twins: list[Run]) -> list[dict]:
    job, scorer, rows = runs[0].job, twins[0].scorer, []
    full, seen = windows_of(twins[0].job.data, job), windows_of(job.data, job)
    states = [w.state for w in full]

    def recovered(model: Any, windows: list[Windows], latents: Tensor) -> dict[str, float]:
        return recovery([*(in_batches(model.encode, w.past).float() for w in windows[:2]), latents], states, scorer)

    shared = {
        "_delay": delay_recovery(full, scorer.method, job.anchors),
        "_window": recovery([w.past.flatten(1) for w in seen], states, scorer),
    }
    linear = linear_mse(job.data, job.config.L, job.config.H, job.windows)
    for run, twin, seeds in zip(runs, twins, variants.among_seeds(runs, scorer), strict=True):
        row = variants.identify(run) | {"persistence_mse": persistence_mse(seen[2]), "linear_mse": linear}
        row |= {"test_mse": run.summary()["test_mse"], "alignment_seeds": seeds}
        spaces = shared | {
            "": recovered(run.model(), seen, run.latents),
            "_untrained": recovered(run.job.untrained_model().eval(), seen, run.untrained),
            "_full": dict.fromkeys([*RECOVERY, "test_mse"], np.nan),
        }
        if not twin.diverged:
            error = variants.squared_errors(twin, full[2].past, full[2].future)[:, 0].mean()
            spaces["_full"] = recovered(twin.model(), full, twin.latents) | {"test_mse": error}
        rows.append(row | {name + kind: v for kind, scores in spaces.items() for name, v in scores.items()})
    return rows


# %%
chosen, names = variants.choose(study, systems, models)
if study.live:
    cases = []
    for data in map(study.data.get, chosen):
        if data.d == 1:
            print(f"{data.name} is left out: it has one channel, so there is nothing to hide")
        else:
            cases += [(observe_first(data), study.settings.L), (data, study.settings.L)]
    trained = variants.train_tuned(study, cases, names, "partial")
    rows = [row for pair in zip(trained[::2], trained[1::2], strict=True) for row in score_partial(*pair)]
    study.save_table("partial", pd.DataFrame(rows, columns=None if rows else ["system", "model", "seed", "diverged"]))


# %% tags=["figure"]
def draw_measure(ax: Any, rows: pd.DataFrame, measure: str) -> None:
    log = measure == "test_mse"
    for x, (model, own) in enumerate(converged(rows).groupby("model", sort=False)):
        draw_means(ax, x, own[measure], model, log, marker="o", ms=6)
        draw_means(ax, x + 0.25, own[f"{measure}_full"], model, log, marker="*", ms=7)
        if not log:
            draw_means(ax, x - 0.25, own[f"{measure}_untrained"], model, marker="o", mfc="white", ms=5)
        if measure == "alignment":
            ax.plot(x, own.alignment_seeds.mean(), "_", color=plots.colour(model), ms=12, mew=1.5)
    if log:
        ax.axhline(rows.persistence_mse.iloc[0], color="0.3", ls="--", lw=1)
        ax.axhline(rows.linear_mse.iloc[0], color="0.3", ls="-.", lw=1)
        ax.set_yscale("log")
    else:
        ax.axhline(rows[f"{measure}_delay"].iloc[0], color="0.1", lw=1)
        ax.axhline(rows[f"{measure}_window"].iloc[0], color="0.75", lw=3, zorder=0)
    variants.name_ticks(ax.xaxis, rows.model.unique())
    ax.set_xlim(-0.6, rows.model.nunique() - 0.4)


# %% tags=["figure"]
table = study.table("partial")
measures = {
    "alignment": f"alignment with {study.reference}",
    "ridge_r2": "hidden channels, ridge R²",
    "neighbour_r2": "hidden channels, neighbour R²",
    "test_mse": "test MSE of the first channel",
}
fig, axes = plots.panels(4 * table.system.nunique(), 4, (2.35, 3.1))
for ax, (system, measure) in zip(axes, product(table.system.unique(), measures), strict=True):
    draw_measure(ax, table[table.system == system], measure)
    ax.set(ylabel=measures[measure], title=plots.label(system))
if table.empty:
    fig.text(0.5, 0.5, "No system here has a channel to hide.", ha="center")
else:
    keys = [key("sees the first channel", marker="o"), key("untrained", marker="o", mfc="white")]
    keys += [key("sees all channels", marker="*", ms=7), key("between seeds", marker="_", ms=12, mew=1.5)]
    keys += [key("delay embedding", "-", color="0.1"), variants.RAW_WINDOW, *variants.BASELINES]
    plots.model_legend(fig, [], keys, ncols=4)
study.save_figure(fig, "partial", table, diverged_note(table))

# %% [markdown]
# ## What it shows
#
# Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).

# %%
if table.empty:
    say("Nothing: no system here has a channel to hide.")
for system, rows in table.groupby("system", sort=False):
    say(f"{plots.label(system)}: {diverged_note(rows)}.")
    for measure, name in RECOVERY.items():
        say(f"By the {name}, the best delay embedding reaches {rows[f'{measure}_delay'].iloc[0]:z.2f}.")
        for model, own in converged(rows).groupby("model", sort=False):
            score, delay, untrained = (own[measure + kind] for kind in ("", "_delay", "_untrained"))
            say(
                f"- {plots.label(model)} reaches {interval_text(score)}: {verdict(score - delay)} against the delays,",
                f"{verdict(score - untrained)} against its untrained self ({untrained.mean():z.2f}).",
            )

# %% [markdown]
# A model that beats the delays on the ridge probe, but not on the neighbour probe, holds no more about the state than
# they do: it has only laid it out linearly. If its untrained self does as well, that is the work of random nonlinear
# features, and not of training.
#
# ## Your turn: another channel
#
# Takens' theorem asks for a *generic* channel. Lorenz's $z$ is not one: it is the same on both wings, so no number of
# its delays can tell the sign of $x$ or $y$. Put another channel first, or another system in its place.

# %%
swapped = [replace(w, past=w.past[..., [2, 0, 1]], future=w.future[..., [2, 0, 1]]) for w in parts]
from_z = recovery([delay_embedding(w.past, n=7, tau=4) for w in swapped], [w.state for w in swapped], scorer)
print(f"R² of x and y from delays of z: ridge {from_z['ridge_r2']:z.1f}, neighbours {from_z['neighbour_r2']:z.1f}")
assert max(from_z["ridge_r2"], from_z["neighbour_r2"]) < 0.2
