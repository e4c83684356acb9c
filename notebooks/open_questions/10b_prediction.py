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
#     - stitching_alignment
#     name: 10b_prediction
#     needs:
#     - runs
# ---

# %% [markdown]
# # 10b. Alignment and stitching
#
# **Does the alignment of two models predict how well they stitch?**
#
# [Notebook 10](10_stitching.ipynb) joined each model's encoder to the others' decoders. If alignment measures what
# makes two spaces interchangeable, better aligned pairs should stitch better. This notebook reads that one's table, so
# with a profile it runs after it.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
from itertools import product

import numpy as np
import pandas as pd

from relalign.stats import interval_text, verdict
from relalign.study import Study, plots
from relalign.study.variants import BASELINES, diverged_note, say

study = Study(profile, out, changes)
print(study)
stitching = study.table("stitching")
JOINS = {"raw": "raw latents", "relative": "relative embeddings", "linear": "a linear map on the anchors"}

# %% [markdown]
# ## Two rank correlations
#
# $$\rho = \operatorname{corr}(\operatorname{rank} \alpha(a, b),\; \operatorname{rank} \mathrm{MSE}(a \to b)) .$$
#
# Negative means that better aligned pairs stitch better. Some receivers are more fragile than others, whoever sends.
# So $\rho$ is taken over all pairs of a seed, and again among the senders to one receiver, averaged over receivers.


# %%
def rank_correlations(rows: pd.DataFrame, by: list[str]) -> pd.Series:
    """Spearman's correlation of alignment and error in each group of three or more, averaged by seed."""
    groups = rows[(rows.pair != "itself") & ~rows.diverged].groupby(by)
    found = [(g.seed.iloc[0], g[["alignment", "test_mse"]].corr("spearman", 3).iloc[0, 1]) for _, g in groups]
    return pd.DataFrame(found, columns=["seed", "rho"], dtype=float).dropna().groupby("seed").rho.mean()


# %% [markdown]
# The two can differ in sign. In this made-up case each receiver does better with a better aligned sender, but the
# fragile one happens to be well aligned with everyone.

# %%
case = pd.DataFrame({"alignment": [0.1, 0.2, 0.3, 0.7, 0.8, 0.9], "test_mse": [3, 2, 1, 30, 20, 10]})
case = case.assign(decoder=np.repeat(["sturdy", "fragile"], 3), seed=0, pair="across models", diverged=False)
overall, within = (rank_correlations(case, by).item() for by in (["seed"], ["seed", "decoder"]))
print(f"over all pairs {overall:.2f}, within a receiver {within:.2f}")
assert np.allclose([overall, within], [19 / 35, -1])

# %% [markdown]
# ## Every pair
#
# Each point is one pair. For raw and linear stitching, alignment is the study's score between the two plain models.
# Relative models already exchange embeddings, so theirs is the score between those.

# %% tags=["figure"]
fig, axes = plots.panels(3 * stitching.system.nunique(), 3, (3.1, 2.9), sharey="row")
for ax, (system, join) in zip(axes, product(stitching.system.unique(), JOINS), strict=True):
    rows = stitching[(stitching.system == system) & (stitching.method == join)]
    for (model, pair), own in rows[(rows.pair != "itself") & ~rows.diverged].groupby(["decoder", "pair"]):
        face = "white" if pair == "across seeds" else plots.colour(model)
        ax.plot(own.alignment, own.test_mse, plots.marker(model), color=plots.colour(model), mfc=face, ms=5)
    ax.axhline(rows.persistence_mse.iloc[0], color="0.3", ls="--", lw=1)
    ax.axhline(rows.linear_mse.iloc[0], color="0.3", ls="-.", lw=1)
    ax.set(xlabel="alignment of the two encoders", yscale="log", ylabel="stitched test MSE" * (join == "raw"))
    ax.set_title(f"{plots.label(system)}: {JOINS[join]}", size=9)
keys = [plots.key("across seeds", marker="o", mfc="white"), *BASELINES]
plots.model_legend(fig, stitching.decoder.unique(), keys, ncols=7)
note = f"colour: the receiving model · {diverged_note(stitching, 'stitches had a diverged run')}; those are not drawn"
study.save_figure(fig, "stitching_alignment", stitching, note)

# %% [markdown]
# ## What it shows
#
# Intervals and verdicts are read as in [notebook 09](09_noise.ipynb).


# %%
def report(joins: dict[str, str]) -> None:
    def outcome(rho: pd.Series) -> str:
        word = verdict(rho, "better aligned pairs stitch worse", "better aligned pairs stitch better")
        return f"{interval_text(rho)} ({word})" if len(rho) else "undefined (too few pairs)"

    for system, join in product(stitching.system.unique(), joins):
        rows = stitching[(stitching.system == system) & (stitching.method == join)]
        overall, within = (outcome(rank_correlations(rows, by)) for by in (["seed"], ["seed", "decoder"]))
        say(f"{plots.label(system)}, with {joins[join]}: rho is {overall} over all pairs, and {within} per receiver.")


report(JOINS)

# %% [markdown]
# Trust the second number more. The score is blind to a shuffling of the features, which ruins a raw stitch, so there
# it has no reason to predict anything. The other two joins undo such a shuffle, and are the fair test.
#
# ## Your turn: the controls
#
# The table also holds the controls of [notebook 10](10_stitching.ipynb). If alignment predicts the error of the probe
# as well, it reflects what the latents contain, and not only what a few anchors can carry across.

# %%
report({"probe": "the probe control", "untrained": "the untrained control"})
