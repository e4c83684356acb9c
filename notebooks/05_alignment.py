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
# Notebook 04 scored one pair of models. This one scores every pair, averages over seeds, and prepares the
# embeddings of Figure 1. It works through one system step by step, then repeats that for all.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch

import relalign as ra
from relalign.models import family
from relalign.relative import unit, zscore
from relalign.study import Study, plots
from relalign.study.results import Latents

study = Study(profile, out, changes)
runs, latents = study.table("runs"), study.latents(study.focus)

# %% [markdown]
# ## Every pair of runs
#
# With each row of a relative embedding scaled to length 1, the score is a single inner product,
#
# $$\alpha_{\cos} = \frac{1}{N} \sum_{j=1}^{N} \sum_{i=1}^{m} \hat{r}^{(1)}_{ji} \, \hat{r}^{(2)}_{ji} ,$$
#
# so one matrix product scores all pairs. A run is never paired with itself.


# %%
def score_pairs(latents: Latents) -> pd.DataFrame:
    """A row for each ordered pair of different runs."""
    names, N = list(latents.trained), len(latents.true)
    embeddings = [ra.relative_embedding(torch.tensor(z).double(), latents.anchors) for z in latents.trained.values()]
    flat = np.array([unit(r).flatten().numpy() for r in embeddings]).reshape(len(names), N * len(latents.anchors))
    scores = flat @ flat.T / N
    rows = [(*a, *b, scores[i, j]) for i, a in enumerate(names) for j, b in enumerate(names) if i != j]
    return pd.DataFrame(rows, columns=["a", "seed_a", "b", "seed_b", "score"])


pairs = score_pairs(latents)
for p in pairs.head(3).itertuples():
    direct = ra.alignment_score(latents.trained[p.a, p.seed_a], latents.trained[p.b, p.seed_b], latents.anchors)
    print(f"{p.a} {p.seed_a} with {p.b} {p.seed_b}: {p.score:.3f}; alignment_score gives {direct:.3f}")

# %% [markdown]
# ## The heatmap
#
# A cell is the mean over all pairs of runs of two models. The diagonal is therefore not 1: it compares different
# seeds of one model, and is the ceiling against which its row is read. A cell with no pair (one seed, or only
# diverged runs) stays empty.


# %%
def average_seeds(pairs: pd.DataFrame) -> pd.DataFrame:
    return pairs.groupby(["a", "b"], sort=False).score.agg(score="mean", sd="std").reset_index()


models = list(runs.model.unique())
matrix = average_seeds(pairs).pivot(index="a", columns="b", values="score").reindex(index=models, columns=models)
fig, ax = plt.subplots(figsize=(6.6, 5.2))
sns.heatmap(matrix.astype(float).rename(index=plots.label, columns=plots.label), annot=True, fmt=".2f", ax=ax,
            cmap="viridis", vmin=min(0.9, pairs.score.min()), vmax=1, annot_kws={"size": 8})  # fmt: skip
seeds = len({seed for _, seed in latents.trained})
_ = ax.set(xlabel="", ylabel="", title=f"{plots.label(study.focus)}, from the latents of {seeds} seeds")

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
    relative = {model: ra.relative_embedding(z, latents.anchors) for model, z in absolute.items()}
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
    recipes = {
        "alignment": lambda latents: average_seeds(score_pairs(latents)),
        "embeddings": project,
        "trajectories": thinned_trajectories,
    }
    for name, recipe in recipes.items():
        parts = {system: recipe(own) for system, own in everything.items()}
        study.save_table(name, pd.concat(parts, names=["system"]).reset_index(level=0))

alignment = study.table("alignment")
kin = alignment.a.map(family) == alignment.b.map(family)
relation = np.select([alignment.a == alignment.b, kin], ["same model", "same family"], "other family")
summary = alignment.groupby(["system", relation], sort=False).score.mean().unstack()
summary.reindex(index=alignment.system.unique(), columns=["same model", "same family", "other family"]).round(3)

# %% [markdown]
# Read each row from left to right. A drop from "same family" to "other family" is the family structure that the
# paper reports; notebook 08 tests it with intervals. Notebook 07 draws the heatmaps of all systems.
#
# ## Your turn: another metric
#
# `metric="top1"` asks only whether two models pick the same nearest anchor, and `"rank"` whether they put the anchors
# in the same order. Here is each model's alignment with the true state under all three.

# %%
pd.DataFrame(
    {
        metric: {
            model: ra.alignment_score(z, latents.true, latents.anchors, metric=metric)
            for (model, seed), z in latents.trained.items()
            if seed == 0
        }
        for metric in ("cosine", "rank", "top1")
    }
).round(2)
