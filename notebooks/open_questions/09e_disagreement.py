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
#     - runs
# ---

# %% [markdown]
# # 9e. Where models disagree
#
# **Where in time and on the attractor do models disagree, and is that where they forecast badly?**
#
# If so, disagreement could warn of a bad forecast before the future is known. With a profile, this reads the runs of
# [notebook 03](../03_training.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
systems = None  # which of your study's systems; None means those in `changes`, or else Lorenz
models = None  # which of its models; None means those in `changes`, or else one of each family

# %% tags=["setup"]
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.colors import LogNorm
from torch import Tensor

import relalign as ra
from relalign.grid import Run
from relalign.relative import PAPER_METHOD, Scorer, alignment
from relalign.stats import interval_text, verdict
from relalign.study import Study, plots, variants
from relalign.study.plots import key
from relalign.study.variants import diverged_note, draw_means, say
from relalign.systems import sample_windows

study = Study(profile, out, changes)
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
    return 1 - torch.stack([alignment(r, other, by_row=True) for other in others]).mean(0).numpy()


# %% [markdown]
# Mirror the first ten states of a space. Those ten should be where it disagrees most with the original.

# %%
test = sample_windows(ra.load_system("lorenz").test, L=32, H=10)
paper, altered = Scorer(PAPER_METHOD, test.past, test.future, 80), torch.cat([-test.state[:10], test.state[10:]])
worst = np.sort(disagreement_of(paper.truth, [paper.embed(altered)]).argsort()[-10:])
print("the ten highest disagreements are at windows", worst)
assert worst.tolist() == list(range(10))

# %% [markdown]
# ## Disagreement and error
#
# We rank-correlate $D_a$ with the model's error on each window. Two controls ask whether that needs trained latents
# at all: the disagreement of the untrained networks, and the error of persistence, which marks the windows where the
# state moves far.


# %%
def locate_disagreement(runs: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Rank correlations for each run, and each window's means over the runs."""
    job, rows, details = runs[0].job, [], []
    test = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    r = {run: [run.scorer.embed(z) for z in (run.latents, run.untrained)] for run in runs if not run.diverged}
    persistence = (test.future - test.state[:, None]).square().mean((1, 2)).numpy()
    for run in runs:
        others = [other for other in r if other is not run]
        peers = [other for other in others if other.job.seed == run.job.seed] or others
        scores = dict.fromkeys(["with_error", "untrained_with_error", "persistence_with_error", "with_time"])
        if run in r and peers:
            D, D_untrained = (disagreement_of(r[run][i], [r[peer][i] for peer in peers]) for i in (0, 1))
            error = variants.squared_errors(run, test.past, test.future).mean(1)
            ranked = pd.DataFrame(np.c_[error, D, D_untrained, persistence, test.time.numpy()]).corr("spearman")
            scores = dict(zip(scores, [*ranked.loc[0, 1:3], ranked.loc[1, 4]], strict=True))
            details.append([D, np.log(error.clip(1e-30))])
        rows.append(variants.identify(run) | scores)
    D, log_error = np.mean(details, 0) if details else (np.nan, np.nan)
    upright = test.state[:, -1] if job.data.d > 1 else test.future[:, 0, 0]
    places = {"trial": test.trial, "time": test.time, "x": test.state[:, 0], "y": upright}
    means = {"system": job.data.name, "channels": job.data.d, "disagreement": D, "error": np.exp(log_error)}
    return pd.DataFrame(rows), pd.DataFrame(places | means)


# %%
chosen, names = variants.choose(study, systems, models)
if study.live:
    main = variants.train_tuned(study, [(study.data[name], study.settings.L) for name in chosen], names, "main study")
    by_run, by_window = zip(*map(locate_disagreement, main), strict=True)
    study.save_table("disagreement", pd.concat(by_run))
    study.save_table("disagreement_windows", pd.concat(by_window))


# %% tags=["figure"]
def draw_places(maps: list[Any], course: Any, own: pd.DataFrame) -> None:
    for ax, column, name in zip(maps, ("disagreement", "error"), ("disagreement", "test MSE"), strict=True):
        dots = ax.scatter(own.x, own.y, c=own[column].clip(1e-12), s=8, lw=0, norm=LogNorm(), cmap="viridis")
        ax.set(xlabel="first channel", ylabel="last channel" if own.channels.max() > 1 else "its next value")
        plt.colorbar(dots, ax=ax, label=name)
    trial = own[own.trial == own.trial.mode()[0]]
    course.semilogy(trial.time, trial.disagreement.clip(1e-12), ".-", color="0.1", label="disagreement")
    course.semilogy(trial.time, trial.error, ".--", color="0.6", label="test MSE")
    course.set(xlabel="step of the test trajectory with the most windows")
    course.legend()


def draw_ranks(ax: Any, rows: pd.DataFrame) -> None:
    for x, (model, runs) in enumerate(rows.groupby("model", sort=False)):
        draw_means(ax, x, runs.with_error, model, marker="o", ms=6)
        draw_means(ax, x - 0.2, runs.untrained_with_error, model, marker="o", mfc="white", ms=5)
        draw_means(ax, x + 0.2, runs.persistence_with_error, model, marker="s")
    variants.name_ticks(ax.xaxis, rows.model.unique())
    ax.axhline(0, color="0.3", lw=0.8)
    ax.set(ylabel="rank correlation with the error", ylim=(-1, 1), xlim=(-0.6, rows.model.nunique() - 0.4))


# %% tags=["figure"]
table, places = study.table("disagreement"), study.table("disagreement_windows")
fig, axes = plots.panels(4 * table.system.nunique(), 2, (4.3, 2.9))
for i, (system, rows) in enumerate(table.groupby("system", sort=False)):
    (*maps, course, ranks), own = axes[4 * i : 4 * i + 4], places[places.system == system].dropna()
    plt.setp([*maps, course, ranks], title=plots.label(system))
    if own.empty:
        maps[0].text(0.5, 0.5, "Disagreement takes two trained runs.", ha="center")
    else:
        draw_places(maps, course, own)
        draw_ranks(ranks, rows)
keys = [key("disagreement", marker="o"), key("disagreement when untrained", marker="o", mfc="white")]
plots.model_legend(fig, [], [*keys, key("error of persistence", marker="s")])
study.save_figure(fig, "disagreement", table, diverged_note(table))

# %% [markdown]
# ## What it shows
#
# Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).

# %%
for system, runs in table.groupby("system", sort=False):
    say(f"{plots.label(system)}: {diverged_note(runs)}.")
    for model, rows in runs.groupby("model", sort=False):
        if not rows.with_error.count():
            say(f"- {plots.label(model)}: nothing. Disagreement takes two trained runs, and must vary between windows.")
            continue
        found = verdict(rows.with_error, "it errs more where it disagrees", "it errs less where it disagrees")
        untrained, still = (rows.with_error - rows[f"{name}_with_error"] for name in ("untrained", "persistence"))
        say(
            f"- {plots.label(model)}. Disagreement and error correlate at {interval_text(rows.with_error)}: {found}.",
            f"That differs from the untrained control by {interval_text(untrained)} ({verdict(untrained)}),",
            f"and from the persistence control by {interval_text(still)} ({verdict(still)}).",
            f"Its correlation with time is {interval_text(rows.with_time)}",
            f"({verdict(rows.with_time, 'it grows', 'it fades')}).",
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
D = disagreement_of(paper.truth, [paper.embed(test.past)])
moved = (test.state - test.past.mean(1)).norm(dim=1).numpy()
_, ax = plt.subplots(figsize=(5, 2.5))
ax.loglog(moved, D, ".", color="0.3", ms=3)
ax.set(xlabel="distance of the last state from the window's mean", ylabel="disagreement")
assert pd.Series(D).corr(pd.Series(moved), "spearman") > 0.3
