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
#     - anchors
#     - anchor_pairs
#     name: 06_ablations
#     needs:
#     - runs
#     - latents
# ---

# %% [markdown]
# # 6. How many anchors?
#
# **Does the score depend on the number of anchors, and does it vanish when the two models get different ones?**
#
# This is the paper's Appendix C. It calls the number of anchors $K$, and so does the table `anchors`; here it is $m$.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
pair = ["mlp", "gru"]  # the two models to compare; any that was not run is replaced by another

# %% tags=["setup"]
from dataclasses import replace
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from torch import Tensor

import relalign as ra
from relalign.relative import PAPER_METHOD, Scorer, alignment, zscore
from relalign.study import Study, plots
from relalign.study.claims import anchor_embedder

study = Study(profile, out, changes)
print(study)
latents = study.latents(study.focus)
scorer, N = study.scorer(latents), len(latents.past)

# %% [markdown]
# ## The score with anchors of its own for each space
#
# Appendix C standardises each anchor's column of similarities over the windows:
#
# $$r_i(x) = \frac{\operatorname{sim}(\phi(x), \phi(a_i)) - \mu_i}{\sigma_i} .$$
#
# For the control, the second space gets anchors that the first does not have. The evaluation windows cannot supply
# two disjoint sets of more than half their number, so each space carries the latents of further test windows after
# its first $N$ rows. They serve only as anchors.


# %%
def standardised(z: np.ndarray, anchors: np.ndarray) -> Tensor:  # (N or more, k) -> (N, m)
    """Further rows take the z-scoring of the first N. Any other normalisation has to see them along with those."""
    if anchors.max() >= N and scorer.method.normalize is PAPER_METHOD.normalize:
        z = (z - z[:N].mean(0, dtype=float)) / np.where(np.ptp(z[:N], axis=0) > 0, z[:N].std(0, dtype=float), np.inf)
        return zscore(as_it_is.embed(z, anchors)[:N])
    return zscore(scorer.embed(z if anchors.max() >= N else z[:N], anchors)[:N])


as_it_is = Scorer(replace(scorer.method, normalize=lambda z: z), latents.past, latents.future, latents.anchors)
spaces = {m: np.vstack([z, latents.further.get((m, 0), z[:0])]) for (m, seed), z in latents.trained.items() if not seed}
spaces |= {"true state": latents.state, "raw window": latents.past.reshape(N, -1)}  # if too few models have learnt
a, b = list(dict.fromkeys([*(m for m in pair if m in spaces), *spaces]))[:2]
z1, z2 = spaces[a], spaces[b]

with_it = alignment(standardised(z1, latents.anchors), standardised(z2, latents.anchors))
print(f"{a} and {b}: {with_it:.3f} with Appendix C's standardisation, {scorer(z1[:N], z2[:N]):.3f} without")
if study.method == PAPER_METHOD:
    assert np.isclose(with_it, ra.alignment_score(z1[:N], z2[:N], latents.anchors, standardize=True))

# %% [markdown]
# ## Thirty draws for each $m$
#
# The draws are random, as in the paper. If [notebook 04](04_relative_embeddings.ipynb) chooses the anchors by another
# rule, that rule's own choice is scored beside them.

# %%
COUNTS = (1, 2, 3, 4, 5, 6, 8, 16, 32, 64, 80, 128, 512, 800, 999)


def disjoint_anchors(taken: np.ndarray, rows: int, rng: np.random.Generator) -> np.ndarray:
    """As many other rows: evaluation windows if enough are left, otherwise further ones. Empty if neither."""
    pool = np.setdiff1d(np.arange(N), taken) if 2 * len(taken) <= N else np.arange(N, rows)
    return rng.choice(pool, len(taken), replace=False) if len(pool) >= len(taken) else pool[:0]


def ablate(z1: np.ndarray, z2: np.ndarray, draws: int = 30) -> pd.DataFrame:
    rng, rows = np.random.default_rng(0), []
    for m in [m for m in COUNTS if m <= N]:
        for draw in range(draws):
            r1 = standardised(z1, anchors := rng.choice(N, m, replace=False))
            for kind, own in {"shared": anchors, "disjoint": disjoint_anchors(anchors, len(z2), rng)}.items():
                if len(own):
                    rows.append([m, draw, kind, float(alignment(r1, standardised(z2, own)))])
        if study.method.anchors is not PAPER_METHOD.anchors and 2 <= m <= N // 2:
            chosen = scorer.choose(m).numpy()
            rows.append([m, 0, "chosen", float(alignment(standardised(z1, chosen), standardised(z2, chosen)))])
    return pd.DataFrame(rows, columns=["K", "draw", "anchors", "score"])


if study.live:
    study.save_table("anchors", ablate(z1, z2).assign(system=study.focus, a=a, b=b, seed=0))
ablation = study.table("anchors").query("system == @study.focus")

fig, ax = plt.subplots(figsize=(6.5, 3))
plots.bands(ax, ablation, x="K", y="score", by="anchors")
ax.legend(title="anchors")
ax.set(xscale="log", xlabel="m", ylabel="alignment (mean ± deviation)")
_ = ax.set_title(" against ".join(map(plots.label, ablation[["a", "b"]].iloc[0])))

# %% [markdown]
# The mean says whether $m$ biases the score, and the deviation how much a single draw of anchors can mislead.

# %%
ablation.pivot_table(index="K", columns="anchors", values="score", aggfunc=["mean", "std"]).round(2) + 0.0

# %% [markdown]
# ## All pairs of models
#
# Figure 4 repeats this for every pair of the first seed's models, trained and untrained. To save time, a score here is
# the mean over 250 of the windows, and the anchors come from all of them.


# %%
def ablate_all(spaces: dict[str, np.ndarray], disjoint: bool, draws: int = 30) -> pd.DataFrame:
    """For each pair and m, the mean and the deviation of the draws."""
    rng, rows, described = np.random.default_rng(0), [], anchor_embedder(list(spaces.values()), scorer)
    for m in [m for m in COUNTS if m <= N]:
        scores = {"shared": [], "disjoint": []}
        for order in (rng.permutation(N) for _ in range(draws if m < 500 else 5)):  # large draws hardly differ
            scores["shared"].append(alignment(r := described(order[:m]), r).numpy())
            if disjoint and 2 * m <= N:
                scores["disjoint"].append(alignment(r, described(order[m : 2 * m])).numpy())
        for kind, found in ((kind, np.array(found)) for kind, found in scores.items() if found):
            for (i, a), (j, b) in combinations(enumerate(spaces), 2):
                rows.append([a, b, m, kind, found[:, i, j].mean(), found[:, i, j].std(ddof=1)])
    return pd.DataFrame(rows, columns=["a", "b", "K", "anchors", "score", "sd"])


if study.live:
    after = {m: z for (m, seed), z in latents.trained.items() if seed == 0}
    before = {m: latents.untrained[m, 0] for m in after}
    if len(after) < 2:
        after = before = {a: z1[:N], b: z2[:N]}
    both = [ablate_all(after, True).assign(trained=True), ablate_all(before, False).assign(trained=False)]
    study.save_table("anchor_pairs", pd.concat(both[: 1 + (before is not after)]).assign(system=study.focus, seed=0))
shared = study.table("anchor_pairs").query("system == @study.focus and anchors == 'shared' and trained")
print("The deviation of a single draw, as a median over the pairs:")
print(*(f"{m}: {sd:.3f}" for m, sd in shared.query("K in (2, 8, 16, 80)").groupby("K").sd.median().items()), sep=", ")

# %% [markdown]
# A disjoint score near 0 shows that the anchors must be shared. It does not show that a shared score is more than
# chance: unrelated random walks also score 0 with disjoint anchors, and high with shared ones
# ([notebook 04](04_relative_embeddings.ipynb)). [Notebook 08](claims/08_claims.ipynb) repeats the ablation on every
# system, and [08e](claims/08e_calibration.ipynb) calibrates a null that is valid.
#
# ## Your turn: anchors chosen with care
#
# Random anchors may bunch together. Does it help to pick each new anchor as far as possible, in the last state, from
# those already taken?


# %%
def farthest_first(x: np.ndarray, m: int, first: int) -> np.ndarray:
    chosen, distance = [first], np.full(len(x), np.inf)
    while len(chosen) < m:
        distance = np.minimum(distance, np.linalg.norm(x - x[chosen[-1]], axis=1))
        chosen.append(int(distance.argmax()))
    return np.array(chosen)


m, rng = min(8, N), np.random.default_rng(1)
choices = {
    "random": [rng.choice(N, m, replace=False) for _ in range(30)],
    "farthest first": [farthest_first(latents.state, m, first) for first in rng.integers(N, size=30)],
}
for name, sets in choices.items():
    scores = [float(alignment(standardised(z1, anchors), standardised(z2, anchors))) for anchors in sets]
    print(f"{m} anchors, {name}: {np.mean(scores):.2f} ± {np.std(scores):.2f}")
