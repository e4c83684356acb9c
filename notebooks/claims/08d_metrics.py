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
#     - metrics
#     makes:
#     - metrics
#     name: 08d_metrics
#     needs:
#     - runs
# ---

# %% [markdown]
# # 8d. Metrics
#
# **Would another measure of similarity rank the pairs of models differently?**
#
# The verdicts of [notebook 08](08_claims.ipynb) rest on one score. `ra.compare`
# ([notebook 11](../your_work/11_your_latents.ipynb)) has six: `cosine`, `rank` and `top1` on relative embeddings, and
# `cka`, `rsa` and `procrustes` without anchors. They are defined in [docs/statistics.md](../../docs/statistics.md), and
# do not follow the definition cell of [notebook 04](../04_relative_embeddings.ipynb).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from itertools import combinations, product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from relalign.metrics import DEFAULT_METRICS
from relalign.study import Study, plots
from relalign.study.final_runs import all_systems
from relalign.study.latents import ByRun
from relalign.toolkit.comparison.compare import point_scores

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Agreement and steadiness
#
# The metrics have different scales, so only their rankings are compared. Let $v_{a,s}$ hold the scores of all pairs of
# models under metric $a$ and seed $s$, and let $\rho$ be Spearman's correlation. Two metrics *agree* as far as their
# rankings correlate under one seed, and a metric is *steady* as far as its own correlate between seeds:
#
# $$\text{agreement}(a, b) = \operatorname*{mean}_{s} \rho(v_{a,s}, v_{b,s}), \qquad
# \text{steadiness}(a) = \operatorname*{mean}_{s < s'} \rho(v_{a,s}, v_{a,s'}) .$$


# %%
def metric_scores(trained: ByRun, anchors: int, **options: Any) -> pd.DataFrame:
    """The columns a, b, metric, score and seed. A constant latent has no geometry to score."""
    tables = [pd.DataFrame(columns=["a", "b", "metric", "score", "seed"])]
    for seed in sorted({seed for _, seed in trained}):
        spaces = {m: z for (m, own), z in sorted(trained.items()) if own == seed and np.ptp(z, axis=0).any()}
        if len(spaces) > 2 and min(map(len, spaces.values())) >= 10:
            tables.append(point_scores(spaces, anchors=max(2, anchors), **options).assign(seed=seed))
    return pd.concat(tables[1:] or tables)


def metric_agreement(scores: pd.DataFrame) -> pd.DataFrame:
    """Mean rank correlations over the pairs of models: between two metrics, or one metric's between seeds."""
    wide = scores.pivot(index=["a", "b"], columns=["metric", "seed"], values="score")
    rho, seeds, rows = wide.corr("spearman", min_periods=3), scores.seed.unique(), []
    for a, b in product(scores.metric.unique(), repeat=2):
        which = combinations(seeds, 2) if a == b else zip(seeds, seeds, strict=True)
        rows.append([a, b, pd.Series([rho.loc[(a, i), (b, j)] for i, j in which], dtype=float).mean()])
    return pd.DataFrame(rows, columns=["a", "b", "correlation"])


# %% [markdown]
# A small case: three copies of one cloud, with no, some and much noise, drawn twice. Any sensible metric ranks the
# three pairs in one order, so every correlation should be 1 although the scores differ.

# %%
rng = np.random.default_rng(0)
cloud, noise = rng.normal(size=(500, 3)), {"clean": 0, "noisy": 0.5, "very noisy": 0.8}
copies = {(name, seed): cloud + sd * rng.normal(size=cloud.shape) for name, sd in noise.items() for seed in range(2)}
scores = metric_scores(copies, anchors=16)
assert np.allclose(metric_agreement(scores).correlation, 1)
scores.pivot_table("score", ["a", "b"], "metric", sort=False).round(2)

# %% [markdown]
# ## All systems
#
# They are those of [notebook 08](08_claims.ipynb), with the chaotic pendulum.

# %%
if study.live:
    tables = [
        metric_agreement(metric_scores(own.trained, len(own.anchors))).assign(system=name)
        for name, own in all_systems(study)[0].items()
    ]
    study.save_table("metrics", pd.concat([table for table in tables if len(table)] or tables))


# %% tags=["figure"]
def draw_metrics(metrics: pd.DataFrame) -> plt.Figure:
    fig, axes = plt.subplots(1, 2, figsize=(9, 3.4))
    tables = {
        "Agreement between metrics, mean over systems": (metrics[metrics.a != metrics.b], "b", DEFAULT_METRICS),
        "Steadiness between seeds": (metrics[metrics.a == metrics.b], "system", metrics.system.unique()),
    }
    for ax, (title, (rows, index, names)) in zip(axes, tables.items(), strict=True):
        if rows.correlation.notna().any():
            table = rows.pivot_table("correlation", index, "a").reindex(index=names, columns=DEFAULT_METRICS)
            plots.heatmap(ax, table, numbers=True, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
            ax.tick_params(labelrotation=0)
        else:
            ax.text(0.5, 0.5, "too few models or seeds", ha="center")
            ax.set_axis_off()
        ax.set_title(title)
    return fig


metrics = study.table("metrics")
study.save_figure(draw_metrics(metrics), "metrics", metrics, "rank correlations over pairs of models, by compare")

# %% [markdown]
# ## What it shows

# %%
known = metrics.dropna()
agreement = known[known.a < known.b].groupby(["a", "b"]).correlation.mean().sort_values()
steadiness = known[known.a == known.b].groupby("a").correlation.mean().sort_values()
for word, i in {"most": -1, "least": 0}.items() if len(agreement) else ():
    print(f"The metrics that agree {word} are {' and '.join(agreement.index[i])} ({agreement.iloc[i]:.2f}).")
for word, i in {"most": -1, "least": 0}.items() if len(steadiness) else ():
    print(f"The {word} steady metric is {steadiness.index[i]} ({steadiness.iloc[i]:.2f}).")
if steadiness.empty:
    print("Agreement needs three models, and steadiness two seeds as well.")

# %% [markdown]
# Where two metrics agree, a claim that orders pairs of models does not hang on the choice between them; a claim with a
# threshold still does. Read agreement against steadiness: if a metric agrees with another more than with itself under
# a new seed, the seed matters more than the metric. A low steadiness can also mean that all pairs score nearly alike,
# which leaves no order to find.
#
# ## Your turn: fewer anchors
#
# `metric_scores` passes its options on, so `metrics` and `whiten` can be tried as well. Here is the agreement between
# `cosine` and `cka`, which has no anchors, as the anchors become few: on one system, one seed and 200 windows.

# %%
latents = study.latents(study.focus)
first = {run: z[:: max(1, len(z) // 200)] for run, z in latents.trained.items() if run[1] == 0}
tables = {m: metric_agreement(metric_scores(first, m, metrics=["cosine", "cka"])) for m in (2, 8, 32)}
pd.concat(tables, names=["anchors"]).query("a > b").droplevel(1).round(2)
