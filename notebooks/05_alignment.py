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
# A cell is the mean over all pairs of runs of two models. The diagonal is therefore not 1: it compares different
# seeds of one model. A cell with no pair (one seed, or only diverged runs) stays empty.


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
# Figure 1 lays all models over each other, first as absolute latents and then as relative embeddings. The contrast
# means something only if both get the same treatment: z-score the features, give each model the same overall size,
# pad with zeros to one width, and project all models on the same principal components.


# %%
def overlay(spaces: list[np.ndarray]) -> np.ndarray:
    """Spaces (N, k), of any widths -> (models, N, 3)."""
    width = max(3, *(z.shape[1] for z in spaces))
    scaled = [zscore(torch.tensor(z).double()).numpy() / np.sqrt(z.shape[1]) for z in spaces]
    x = np.vstack([np.pad(z, ((0, 0), (0, width - z.shape[1]))) for z in scaled])
    axes = np.linalg.eigh(x.T @ x)[1][:, ::-1][:, :3]
    return (x @ axes).reshape(len(spaces), -1, 3)


def project(latents: Latents, points: int = 200) -> pd.DataFrame:
    """Coordinates of some windows, for the first seed of each model that did not diverge."""
    absolute, frames = {}, [pd.DataFrame(columns=["model", "space"])]
    for (model, _), z in latents.trained.items():
        absolute.setdefault(model, z)
    embed = study.scorer(latents).embed
    relative = {model: embed(z).numpy() for model, z in absolute.items()}
    for kind, spaces in {"absolute": absolute, "relative": relative}.items() if absolute else ():
        for model, xyz in zip(spaces, overlay(list(spaces.values())), strict=True):
            shown = xyz[:: max(1, len(xyz) // points)].round(3)
            frames.append(pd.DataFrame(shown, columns=["c1", "c2", "c3"]).assign(model=model, space=kind))
    return pd.concat(frames).reindex(columns=["model", "space", "c1", "c2", "c3"])


coordinates = project(latents)
fig, axes = plt.subplots(1, 2, figsize=(8, 4))
for ax, kind in zip(axes, ["absolute", "relative"], strict=True):
    shown = coordinates[coordinates.space == kind]
    ax.scatter(shown.c1, shown.c2, c=[plots.colour(model) for model in shown.model], s=4, alpha=0.7)
    ax.set(title=f"{kind} embeddings", xlabel="component 1", ylabel="component 2")
plots.model_legend(fig, models)

# %% [markdown]
# ## All systems


# %%
def thinned_trajectories(latents: Latents) -> pd.DataFrame:
    """Up to 20 training trajectories, in up to 250 points and three channels each."""
    x = latents.trajectories[:20, :2000, :3]
    steps = np.arange(0, x.shape[1], max(1, x.shape[1] // 250) | 1)  # an odd stride keeps an alternation
    frames = [pd.DataFrame(t[steps].round(2)).add_prefix("x").assign(trajectory=i, step=steps) for i, t in enumerate(x)]
    return pd.concat(frames).dropna()


if study.live:
    everything = {system: study.latents(system) for system in runs.system.unique()}

    def for_all(recipe: Callable[[Latents], pd.DataFrame]) -> pd.DataFrame:
        return pd.concat({name: recipe(own) for name, own in everything.items()}, names=["system"]).reset_index(level=0)

    study.save_table("alignment", for_all(lambda latents: average_seeds(score_pairs(latents))))
    study.save_table("embeddings", for_all(project))
    study.save_table("trajectories", for_all(thinned_trajectories))

cells = study.table("alignment")
kin = cells.a.map(family) == cells.b.map(family)
relation = np.select([cells.a == cells.b, kin], ["same model", "same family"], "other family")
summary = cells.groupby(["system", relation], sort=False).score.mean().unstack()
summary.reindex(index=cells.system.unique(), columns=["same model", "same family", "other family"]).round(3)

# %% [markdown]
# Read each row from left to right. A drop from "same family" to "other family" is the family structure that the
# paper reports; [notebook 08](08_claims.ipynb) tests it with intervals. [Notebook 07](07_figures.ipynb) draws the
# heatmaps of all systems.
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
