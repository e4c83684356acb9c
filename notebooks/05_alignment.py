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
#     main: true
#     makes:
#     - alignment
#     - embeddings
#     - trajectories
#     name: 05_alignment
#     needs:
#     - runs
#     - latents
#     stage: scores
# ---

# %% [markdown]
# # 5. Alignment between models
#
# **Which forecasters see a system alike?**
#
# [Notebook 04](04_relative_embeddings.ipynb) scored one pair of models. This one scores every pair, averages over
# seeds, and prepares the embeddings of Figure 1. It works through one system, then repeats that for all.
#
# *From the published study. A column is a system. The bottom row has the alignment of every two models: the brighter a
# cell, the more alike the two.* [The answer in words](#The-answer) is at the end.
#
# ![Trajectories, absolute and relative embeddings, and the alignment between models](../figures/fig1_alignment.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from relalign.measurements import IN_ONE_UNIT
from relalign.models import family
from relalign.relative import zscore
from relalign.study import Study, plots
from relalign.study.answers import FAMILY_NAMES, listing, name_of
from relalign.study.latents import Latents

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Every pair of runs
#
# With each row of a relative embedding scaled to length 1, the score is a single inner product,
#
# $$\alpha_{\cos} = \frac{1}{N} \sum_{j=1}^{N} \sum_{i=1}^{m} \hat{r}^{(1)}_{ji} \, \hat{r}^{(2)}_{ji} ,$$
#
# so one matrix product scores all pairs. `study.scorer` applies the study's method to one system's windows; if that has
# another metric or measurement, so has every score below. A run is never paired with itself.


# %%
def score_pairs(latents: Latents) -> pd.DataFrame:
    """A row for each ordered pair of different runs on one system."""
    runs = list(latents.trained)  # each is a (model, seed)
    scores = study.scorer(latents).matrix(latents.trained.values())
    rows = [(*runs[i], *runs[j], scores[i, j]) for i, j in permutations(range(len(runs)), 2)]
    return pd.DataFrame(rows, columns=["a", "seed_a", "b", "seed_b", "score"]).astype({"score": float})


in_focus = study.latents(study.focus)
first_pairs = score_pairs(in_focus).head(3)
for pair in first_pairs.itertuples():
    one_by_one = study.scorer(in_focus)(in_focus.trained[pair.a, pair.seed_a], in_focus.trained[pair.b, pair.seed_b])
    assert np.isclose(pair.score, one_by_one, equal_nan=True)
first_pairs.round(3)

# %% [markdown]
# ## The table `alignment`
#
# A row is the mean over all pairs of runs of two models. For a model with itself these are its different seeds, so
# the score is not 1, and another model may well score higher. The column `untrained` scores the same runs before
# training.
#
# The argument `latents` tells the study what this table is made from. If those are ever replaced, or this code is
# edited, the old table is refused.


# %% tags=["result"]
def average_seeds(pairs: pd.DataFrame) -> pd.DataFrame:
    return pairs.groupby(["a", "b"], sort=False).score.agg(score="mean", sd="std").reset_index()


def stack_systems(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """One table, with a first column that names the system."""
    return pd.concat(tables, names=["system"]).reset_index(level="system")


def make_alignment(latents: Mapping[str, Latents]) -> pd.DataFrame:
    tables = {}
    for system, trained in latents.items():
        untrained = replace(trained, trained={run: trained.untrained[run] for run in trained.trained})
        tables[system] = average_seeds(score_pairs(trained))
        tables[system]["untrained"] = average_seeds(score_pairs(untrained)).score
    return stack_systems(tables)


scores = study.result("alignment", make_alignment)

# %% [markdown]
# Here is one system's part of it. A cell with no pair (one seed, or only diverged runs) stays empty.


# %%
def draw_heatmap(alignment: pd.DataFrame) -> plt.Figure:
    models = list(study.settings.models)
    rows = alignment[alignment.system == study.focus]
    matrix = rows.pivot(index="a", columns="b", values="score").reindex(index=models, columns=models)

    figure, ax = plt.subplots(figsize=(6.6, 5.2))
    cells = plots.heatmap(ax, matrix, numbers=True, norm=plots.score_scale(rows.score))
    figure.colorbar(cells, label=study.score_name)
    ax.set_title(plots.label(study.focus))
    plots.note(figure, "diagonal: between seeds")
    return figure


study.show(draw_heatmap)

# %% [markdown]
# And here are all systems, by how the two models are related. Read each row from left to right. A drop from "same
# family" to "other family" is the family structure that the paper reports; [notebook 08](claims/08_claims.ipynb) tests
# it with intervals, and [notebook 07](07_figures.ipynb) draws the heatmaps of the paper's systems.

# %%
same_model = scores.a == scores.b
same_family = scores.a.map(family) == scores.b.map(family)
relation = np.select([same_model, same_family], ["same model", "same family"], "other family")
means = scores.groupby(["system", relation], sort=False).score.mean().unstack()
means.reindex(index=scores.system.unique(), columns=["same model", "same family", "other family"]).round(3)

# %% [markdown]
# ## One picture for all models
#
# The table `embeddings` follows three test trajectories through every model, first as absolute latents and then as
# relative embeddings. All of them together make a tangle, so Figure 1 draws one model of each family. Features are
# z-scored unless they share a unit, and all models get the same overall size. Absolute latents share no basis, so each
# is shown in its own principal axes. Relative embeddings share the anchors, so one set of axes serves them all.

# %% tags=["result"]
COMPONENTS = ["c1", "c2", "c3"]


def at_common_size(z: np.ndarray, in_one_unit: bool) -> np.ndarray:
    """Centred points whose mean squared length is 1. Features that share a unit keep their relative sizes."""
    if in_one_unit:
        centred = z - z.mean(axis=0, dtype=float)
        return centred / (np.sqrt(centred.var(axis=0).sum()) or 1)
    return zscore(torch.tensor(z).double()).numpy() / np.sqrt(z.shape[1])


def on_common_axes(spaces: list[np.ndarray], in_one_unit: bool = False) -> np.ndarray:
    """Spaces (N, k) of one width -> (spaces, N, 3), on the first three principal axes of them all."""
    scaled = [at_common_size(z, in_one_unit) for z in spaces]
    points = np.vstack(scaled)
    points = np.pad(points, ((0, 0), (0, max(0, 3 - points.shape[1]))))  # a space may have under three features
    _, axes = np.linalg.eigh(points.T @ points)  # from the least variance to the most
    return (points @ axes[:, ::-1][:, :3]).reshape(len(spaces), -1, 3)


def project(latents: Latents) -> pd.DataFrame:
    """The coordinates of each model's first seed along the paths, or without paths, of three trajectories' windows."""
    spaces = {model: z for (model, seed), z in latents.trained.items() if seed == 0 and np.isfinite(z).all()}
    if latents.paths:
        # The paths go after the evaluation windows, among which the anchors are.
        spaces = {model: np.vstack([z, *latents.paths[model, 0]]) for model, z in spaces.items()}
        path_count, steps, _ = next(iter(latents.paths.values())).shape
        rows = slice(len(latents.past), None)
        trajectory = np.arange(path_count).repeat(steps)
    else:
        rows = np.isin(latents.trial, np.unique(latents.trial)[:3])
        trajectory = latents.trial[rows]

    columns = ["model", "space", *COMPONENTS, "trajectory"]
    if not spaces:  # every run diverged
        return pd.DataFrame(columns=columns)
    scorer = study.scorer(latents)
    coordinates = {
        "absolute": [on_common_axes([z], study.method.measurement in IN_ONE_UNIT)[0] for z in spaces.values()],
        "relative": on_common_axes([scorer.embed(z).numpy() for z in spaces.values()]),
    }
    tables = []
    for kind, by_model in coordinates.items():
        for model, points in zip(spaces, by_model, strict=True):
            table = pd.DataFrame(points[rows].round(3), columns=COMPONENTS)
            tables.append(table.assign(model=model, space=kind, trajectory=trajectory))
    return pd.concat(tables)[columns]


def first_trajectories(latents: Latents) -> pd.DataFrame:
    """Up to 20 training trajectories, with up to 2,000 steps and three channels each."""
    tables = []
    for number, states in enumerate(latents.trajectories[:20, :2000, :3]):
        table = pd.DataFrame(states.round(2)).add_prefix("x")
        tables.append(table.assign(trajectory=number, step=table.index))
    return pd.concat(tables).dropna()


def make_paths(latents: Mapping[str, Latents]) -> tuple[pd.DataFrame, pd.DataFrame]:
    embeddings = stack_systems({system: project(latents[system]) for system in latents})
    trajectories = stack_systems({system: first_trajectories(latents[system]) for system in latents})
    return embeddings, trajectories


_ = study.result(["embeddings", "trajectories"], make_paths)


# %%
def draw_paths(embeddings: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(1, 2, figsize=(8, 4))
    for ax, kind in zip(axes, ["absolute", "relative"], strict=True):
        points = embeddings[(embeddings.system == study.focus) & (embeddings.space == kind)]
        for (model, _), path in points.groupby(["model", "trajectory"]):
            ax.plot(path.c1, path.c2, color=plots.colour(model), lw=0.7)
        ax.set(title=f"{kind} embeddings", xlabel="component 1", ylabel="component 2")
    plots.model_legend(figure, study.settings.models)
    return figure


study.show(draw_paths)

# %% [markdown]
# ## Your turn: another metric
#
# `"top1"` asks only whether two models pick the same nearest anchor, and `"rank"` whether they put the anchors
# in the same order. `"cka"` uses no anchors. Here is each model's alignment with the reference under all four. To score
# the whole study by one of them, set `changes = {"metric": "cka"}` in the first cell, with your `profile`.

# %%
in_focus = study.latents(study.focus)
first_seed = {model: z for (model, seed), z in in_focus.trained.items() if seed == 0}

by_metric = {}
for metric in ("cosine", "rank", "top1", "cka"):
    scorer = study.scorer(in_focus, metric=metric)
    by_metric[metric] = {model: scorer(z) for model, z in first_seed.items()}
pd.DataFrame(by_metric).round(2)

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(alignment: pd.DataFrame) -> list[str]:
    is_one_model = alignment.a == alignment.b
    is_one_family = alignment.a.map(family) == alignment.b.map(family)
    relatives = alignment[is_one_family & ~is_one_model]
    strangers = alignment[~is_one_family]
    within = relatives.groupby(relatives.a.map(family), sort=False).score.mean()
    scores = {"between two seeds of one model": alignment[is_one_model].score.mean()}
    scores |= {f"among {FAMILY_NAMES.get(name, name)}": score for name, score in within.items()}
    phrases = [f"{score:.2f} {pairs}" for pairs, score in scores.items() if np.isfinite(score)]
    sentences = [
        f"Averaged over the systems, the {study.score_name} is {listing(phrases or [np.nan])}.",
        f"Between models of different families it is {strangers.score.mean():.2f}, and was "
        f"{strangers.untrained.mean():.2f} before any training.",
    ]

    by_pair = alignment[alignment.a < alignment.b].groupby(["a", "b"]).score.mean().dropna()
    if len(by_pair) >= 2:
        closest = listing(map(name_of, by_pair.idxmax()))
        furthest = listing(map(name_of, by_pair.idxmin()))
        sentences.append(
            f"The most alike are {closest} ({by_pair.max():.2f}), and the least alike {furthest} ({by_pair.min():.2f})."
        )
    return sentences


study.conclude(answer)

# %% [markdown]
# **Next:** [6. How many anchors?](06_ablations.ipynb) — Does the score depend on the number of anchors, and does it
# vanish when the two models get different ones?
