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
# # 6. How many anchors?
#
# **Does the score depend on the number of anchors, and does it vanish when the two models get different ones?**
#
# This is the paper's Appendix C. It calls the number of anchors $K$.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
pair = ["mlp", "gru"]  # the two models to compare; any that was not run is replaced by another

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch

import relalign as ra
from relalign.relative import row_cosine, unit, zscore
from relalign.study import Study, plots

study = Study(profile, out, changes)
latents = study.latents(study.focus)

# %% [markdown]
# ## The score with anchors of its own for each space
#
# Appendix C standardises each anchor's column of similarities over the windows:
#
# $$r_i(x) = \frac{\cos(\phi(x), \phi(a_i)) - \mu_i}{\sigma_i} .$$
#
# For the control, the second space gets anchors that the first does not have. The evaluation windows cannot supply
# two disjoint sets of more than half their number, so each space carries the latents of further test windows after
# its first $N$ rows. They serve only as anchors.


# %%
def directions(z: np.ndarray, N: int) -> torch.Tensor:
    """All rows, z-scored with the statistics of the first N and scaled to length 1."""
    z = z.astype(float)
    return unit(torch.tensor((z - z[:N].mean(0)) / np.where(np.ptp(z[:N], axis=0) > 0, z[:N].std(0), np.inf)))


def describe(u: torch.Tensor, N: int, anchors: np.ndarray) -> torch.Tensor:
    return zscore(u[:N] @ u[anchors].T)


N = len(latents.true)
spaces = {
    m: np.vstack([z, latents.further.get((m, seed), z[:0])]) for (m, seed), z in latents.trained.items() if not seed
}
spaces["true state"] = latents.true
a, b = [*dict.fromkeys([*(m for m in pair if m in spaces), *spaces]), "true state"][:2]
u1, u2 = directions(spaces[a], N), directions(spaces[b], N)

ours = row_cosine(describe(u1, N, latents.anchors), describe(u2, N, latents.anchors)).mean()
for name, standardize in [
    ("with Appendix C's standardisation", True),
    ("without it, as in Section 2", False),
]:
    score = ra.alignment_score(spaces[a][:N], spaces[b][:N], latents.anchors, standardize=standardize)
    print(f"alignment_score of {a} and {b} {name}: {score:.3f}")
print(f"the functions above: {ours:.3f}")

# %% [markdown]
# ## Thirty draws for each $K$

# %%
COUNTS = (1, 2, 3, 4, 5, 6, 8, 16, 32, 64, 80, 128, 512, 800, 999)


def disjoint_anchors(taken: np.ndarray, N: int, rows: int, rng: np.random.Generator) -> np.ndarray:
    """As many other rows: evaluation windows if enough are left, otherwise further ones. Empty if neither."""
    pool = np.setdiff1d(np.arange(N), taken) if 2 * len(taken) <= N else np.arange(N, rows)
    return rng.choice(pool, len(taken), replace=False) if len(pool) >= len(taken) else pool[:0]


def ablate(u1: torch.Tensor, u2: torch.Tensor, N: int, draws: int = 30) -> pd.DataFrame:
    rng, rows = np.random.default_rng(0), []
    for K in [K for K in COUNTS if K <= N]:
        for draw in range(draws):
            anchors = rng.choice(N, K, replace=False)
            r1 = describe(u1, N, anchors)
            for kind, own in {
                "shared": anchors,
                "disjoint": disjoint_anchors(anchors, N, len(u2), rng),
            }.items():
                if len(own):
                    score = float(row_cosine(r1, describe(u2, N, own)).mean())
                    rows.append({"K": K, "draw": draw, "anchors": kind, "score": score})
    return pd.DataFrame(rows)


ablation = ablate(u1.float(), u2.float(), N)
study.save_table("anchors", ablation.assign(system=study.focus, a=a, b=b, seed=0))

fig, ax = plt.subplots(figsize=(6.5, 3))
sns.lineplot(ablation, x="K", y="score", hue="anchors", errorbar="sd", marker="o", ax=ax)
_ = ax.set(xscale="log", ylabel="alignment (mean ± deviation)", title=f"{plots.label(a)} against {plots.label(b)}")

# %% [markdown]
# The mean says whether $K$ biases the score, and the deviation how much a single draw of anchors can mislead.

# %%
ablation.pivot_table(index="K", columns="anchors", values="score", aggfunc=["mean", "std"]).round(2) + 0.0

# %% [markdown]
# A disjoint score near 0 shows that the anchors must be shared. It does not show that a shared score is more than
# chance: unrelated random walks also score 0 with disjoint anchors, and high with shared ones (notebook 04).
# Notebook 08 repeats the ablation on every system, and calibrates a null that is valid.
#
# ## Your turn: anchors chosen with care
#
# Random anchors may bunch together. Does it help to pick each new anchor as far as possible, in the true state, from
# those already taken?


# %%
def farthest_first(x: np.ndarray, K: int, first: int) -> np.ndarray:
    chosen, distance = [first], np.full(len(x), np.inf)
    while len(chosen) < K:
        distance = np.minimum(distance, np.linalg.norm(x - x[chosen[-1]], axis=1))
        chosen.append(int(distance.argmax()))
    return np.array(chosen)


K, rng = min(8, N), np.random.default_rng(1)
choices = {
    "random": [rng.choice(N, K, replace=False) for _ in range(30)],
    "farthest first": [farthest_first(latents.true, K, first) for first in rng.integers(N, size=30)],
}
for name, sets in choices.items():
    scores = [ra.alignment_score(spaces[a][:N], spaces[b][:N], anchors, standardize=True) for anchors in sets]
    print(f"{K} anchors, {name}: {np.mean(scores):.2f} ± {np.std(scores):.2f}")
