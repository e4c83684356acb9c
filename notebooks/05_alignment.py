# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 5. Alignment between models
#
# **Which forecasters see a system alike?**
#
# [Notebook 04](04_relative_embeddings.ipynb) scored one pair of models. This one scores every pair, averages over
# seeds, and prepares the embeddings of Figure 1. It works through one system, then repeats that for all.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from collections.abc import Callable
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from relalign.models import family
from relalign.relative import alignment, view, zscore
from relalign.study import Study, plots
from relalign.study.latents import Latents

study = Study(profile, out, changes)
print(study)
runs, latents = study.table("runs"), study.latents(study.focus)

# %% [markdown]
# ## Every pair of runs
#
# With each row of a relative embedding scaled to length 1, the score is a single inner product,
#
# $$\alpha_{\cos} = \frac{1}{N} \sum_{j=1}^{N} \sum_{i=1}^{m} \hat{r}^{(1)}_{ji} \, \hat{r}^{(2)}_{ji} ,$$
#
# so one matrix product scores all pairs. `study.scorer` applies the study's method to one system's windows.
# A run is never paired with itself.


# %%
def score_pairs(latents: Latents) -> pd.DataFrame:
    """A row for each ordered pair of different runs."""
    names, scores = list(latents.trained), study.scorer(latents).matrix(latents.trained.values())
    rows = [(*a, *b, scores[i, j]) for i, a in enumerate(names) for j, b in enumerate(names) if i != j]
    return pd.DataFrame(rows, columns=["a", "seed_a", "b", "seed_b", "score"]).astype({"score": float})


pairs, scorer = score_pairs(latents), study.scorer(latents)
for p in pairs.head(3).itertuples():
    assert np.isclose(p.score, scorer(latents.trained[p.a, p.seed_a], latents.trained[p.b, p.seed_b]))
pairs.head(3).round(3)

# %% [markdown]
# ## The heatmap
#
# A cell is the mean over all pairs of runs of two models. The diagonal compares different seeds of one model, so it is
# not 1, and another model may well score higher. A cell with no pair (one seed, or only diverged runs) stays empty.


# %%
def average_seeds(pairs: pd.DataFrame) -> pd.DataFrame:
    return pairs.groupby(["a", "b"], sort=False).score.agg(score="mean", sd="std").reset_index()


models = list(runs.model.unique())
matrix = average_seeds(pairs).pivot(index="a", columns="b", values="score").reindex(index=models, columns=models)
fig, ax = plt.subplots(figsize=(6.6, 5.2))
fig.colorbar(plots.heatmap(ax, matrix, numbers=True, vmin=min([0.9, *pairs.score]), vmax=1), label="alignment")
seeds = len({seed for _, seed in latents.trained})
_ = ax.set_title(f"{plots.label(study.focus)}, from the latents of {seeds} seeds")

# %% [markdown]
# ## One picture for all models
#
# Figure 1 follows three test trajectories through every model, first as absolute latents and then as relative
# embeddings. Features are z-scored, and all models get the same overall size. Absolute latents share no basis, so each
# is shown in its own principal axes. Relative embeddings share the anchors, so one set of axes serves them all.


# %%
def principal(spaces: list[np.ndarray]) -> np.ndarray:
    """Spaces (N, k) of one width -> (spaces, N, 3), on their common principal axes."""
    x = np.vstack([zscore(torch.tensor(z).double()).numpy() / np.sqrt(z.shape[1]) for z in spaces])
    x = np.pad(x, ((0, 0), (0, max(0, 3 - x.shape[1]))))
    return (x @ np.linalg.eigh(x.T @ x)[1][:, ::-1][:, :3]).reshape(len(spaces), -1, 3)


def project(latents: Latents) -> pd.DataFrame:
    """Coordinates along the paths, for each model's first seed. Format 1 has no paths, so its windows stand in."""
    first, frames = {m: z for (m, seed), z in latents.trained.items() if seed == 0}, []
    if paths := {m: z for (m, _), z in latents.paths.items()}:
        count, steps, _ = next(iter(paths.values())).shape
        trajectory, rows = np.arange(count).repeat(steps), slice(len(latents.past), None)
        first = {m: np.vstack([z, paths[m].reshape(-1, z.shape[1])]) for m, z in first.items()}
    else:
        rows = np.isin(latents.trial, np.unique(latents.trial)[:3])
        trajectory = latents.trial[rows]
    if first:
        relative = principal([study.scorer(latents).embed(z).numpy() for z in first.values()])
        for kind, spaces in {"absolute": [principal([z])[0] for z in first.values()], "relative": relative}.items():
            for model, xyz in zip(first, spaces, strict=True):
                frame = pd.DataFrame(xyz[rows].round(3), columns=["c1", "c2", "c3"])
                frames.append(frame.assign(model=model, space=kind, trajectory=trajectory))
    return pd.concat(frames or [pd.DataFrame()]).reindex(columns=["model", "space", "c1", "c2", "c3", "trajectory"])


coordinates = project(latents)
fig, axes = plt.subplots(1, 2, figsize=(8, 4))
for ax, kind in zip(axes, ["absolute", "relative"], strict=True):
    for (model, _), path in coordinates[coordinates.space == kind].groupby(["model", "trajectory"]):
        ax.plot(path.c1, path.c2, color=plots.colour(model), lw=0.7)
    ax.set(title=f"{kind} embeddings", xlabel="component 1", ylabel="component 2")
plots.model_legend(fig, models)

# %% [markdown]
# ## All systems
#
# The table `alignment` also scores the same runs before training, in its column `untrained`.


# %%
def heatmap_cells(latents: Latents) -> pd.DataFrame:
    before = replace(latents, trained={run: latents.untrained[run] for run in latents.trained})
    return average_seeds(score_pairs(latents)).assign(untrained=average_seeds(score_pairs(before)).score)


def first_trajectories(latents: Latents) -> pd.DataFrame:
    """Up to 20 training trajectories, with up to 2,000 steps and three channels each."""
    frames = [pd.DataFrame(x.round(2)).add_prefix("x") for x in latents.trajectories[:20, :2000, :3]]
    return pd.concat(frame.assign(trajectory=i, step=frame.index) for i, frame in enumerate(frames)).dropna()


if study.live:
    everything = {system: study.latents(system) for system in runs.system.unique()}

    def for_all(recipe: Callable[[Latents], pd.DataFrame]) -> pd.DataFrame:
        return pd.concat({name: recipe(own) for name, own in everything.items()}, names=["system"]).reset_index(level=0)

    study.save_table("alignment", for_all(heatmap_cells))
    study.save_table("embeddings", for_all(project))
    study.save_table("trajectories", for_all(first_trajectories))

cells = study.table("alignment")
kin = cells.a.map(family) == cells.b.map(family)
relation = np.select([cells.a == cells.b, kin], ["same model", "same family"], "other family")
summary = cells.groupby(["system", relation], sort=False).score.mean().unstack()
summary.reindex(index=cells.system.unique(), columns=["same model", "same family", "other family"]).round(3)

# %% [markdown]
# Read each row from left to right. A drop from "same family" to "other family" is the family structure that the
# paper reports; [notebook 08](claims/08_claims.ipynb) tests it with intervals. [Notebook 07](07_figures.ipynb) draws
# the heatmaps of the paper's systems.
#
# ## Your turn: another metric
#
# `"top1"` asks only whether two models pick the same nearest anchor, and `"rank"` whether they put the anchors
# in the same order. Here is each model's alignment with the reference under all three.

# %%
embeddings = {model: scorer.embed(z) for (model, seed), z in latents.trained.items() if seed == 0}
scores = {
    metric: {model: float(alignment(view(r, metric), view(scorer.truth, metric))) for model, r in embeddings.items()}
    for metric in ("cosine", "rank", "top1")
}
pd.DataFrame(scores).round(2)
