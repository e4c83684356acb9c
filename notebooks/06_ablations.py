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
#     stage: scores
# ---

# %% [markdown]
# # 6. How many anchors?
#
# **Does the score depend on the number of anchors, and does it vanish when the two models get different ones?**
#
# This is the paper's Appendix C. It calls the number of anchors $K$, and so does the table `anchors`; here it is $m$.
#
# *From the published study. The score against the number of anchors (a), and how far one random draw of them can be off
# (b).* [The answer in words](#The-answer) is at the end.
#
# ![The score and its spread against the number of anchors](../figures/fig4_anchors.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}
pair = ["mlp", "gru"]  # the two models to compare; any that was not run is replaced by another

# %% tags=["setup"]
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from torch import Tensor

import relalign as ra
from relalign.errors import InputError
from relalign.relative import PAPER_METHOD, Scorer, alignment, zscore
from relalign.study import Study, plots
from relalign.study.answers import one_system
from relalign.study.claims import anchor_embedder
from relalign.study.latents import Latents

study = Study(profile, out, changes, by_cosine=True)  # whatever the study's metric
print(study)

# %% [markdown]
# ## Two latent spaces
#
# For the control, the second space gets anchors that the first does not have. The $N$ evaluation windows cannot supply
# two disjoint sets of more than $N/2$ anchors, so each space carries the latents of further test windows after its
# first $N$ rows. They serve only as anchors.


# %%
def two_spaces(latents: Latents, pair: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """By name, the (N or more, k) latents of two models with seed 0: those in `pair`, as far as they were trained."""
    spaces = {}
    for (model, seed), z in latents.trained.items():
        if seed == 0:
            further = latents.further.get((model, seed), z[:0])
            spaces[model] = np.vstack([z, further])

    # These two stand in if fewer than two models have learnt anything.
    spaces["true state"] = latents.state
    spaces["raw window"] = latents.past.reshape(len(latents.past), -1)

    requested_first = sorted(spaces, key=lambda name: pair.index(name) if name in pair else len(pair))
    return {name: spaces[name] for name in requested_first[:2]}


# %% [markdown]
# ## The score of Appendix C
#
# Appendix C standardises each anchor's column of similarities over the windows:
#
# $$r_i(x) = \frac{\operatorname{sim}(\phi(x), \phi(a_i)) - \mu_i}{\sigma_i} .$$


# %%
def standardised(scorer: Scorer, z: np.ndarray, anchors: np.ndarray) -> Tensor:  # (N or more, k) -> (N, m)
    """Appendix C's relative embedding of the N evaluation windows. An anchor may be one of the further windows."""
    N = len(scorer.past)
    if anchors.max() < N:
        return zscore(scorer.embed(z[:N], anchors))

    # The further windows must not change the z-scoring of the first N. Another normalisation has to see all the rows.
    if scorer.method.normalizer is PAPER_METHOD.normalize:
        is_constant = np.ptp(z[:N], axis=0) == 0
        scale = np.where(is_constant, np.inf, z[:N].std(axis=0, dtype=float))
        z = (z - z[:N].mean(axis=0, dtype=float)) / scale
        already_normalised = replace(scorer.method, normalize=lambda z: z, reference="state")
        scorer = Scorer(already_normalised, scorer.past, None, scorer.anchors)
    return zscore(scorer.embed(z, anchors)[:N])


def shared_score(scorer: Scorer, z1: np.ndarray, z2: np.ndarray, anchors: np.ndarray) -> float:
    """Appendix C's alignment of two spaces that have the same anchors."""
    return float(alignment(standardised(scorer, z1, anchors), standardised(scorer, z2, anchors)))


# %% [markdown]
# With the study's own anchors, here is how much that standardisation changes the score.


# %%
def compare_standardisation(latents: Latents, pair: Sequence[str]) -> None:
    N = len(latents.past)
    scorer = study.scorer(latents)
    (a, z1), (b, z2) = two_spaces(latents, pair).items()
    score = shared_score(scorer, z1, z2, latents.anchors)
    print(f"{a} and {b}: {score:.3f} with Appendix C's standardisation, {scorer(z1[:N], z2[:N]):.3f} without")
    if study.method == PAPER_METHOD:
        assert np.isclose(score, ra.alignment_score(z1[:N], z2[:N], latents.anchors, standardize=True))


compare_standardisation(study.latents(study.focus), pair)

# %% [markdown]
# ## Thirty draws for each $m$
#
# The draws are random, as in the paper. If [notebook 04](04_relative_embeddings.ipynb) chooses the anchors by another
# rule, that rule's own choice is scored beside them.

# %%
ANCHOR_COUNTS = (1, 2, 3, 4, 5, 6, 8, 16, 32, 64, 80, 128, 512, 800, 999)
DRAWS = 30


def disjoint_anchors(taken: np.ndarray, N: int, row_count: int, rng: np.random.Generator) -> np.ndarray | None:
    """As many other rows: evaluation windows if enough are left, otherwise further ones. None if both are too few."""
    m = len(taken)
    pool = np.setdiff1d(np.arange(N), taken) if 2 * m <= N else np.arange(N, row_count)
    return rng.choice(pool, m, replace=False) if len(pool) >= m else None


def ablate(scorer: Scorer, z1: np.ndarray, z2: np.ndarray) -> pd.DataFrame:
    """A row for each number of anchors, draw, and kind of anchors."""
    N = len(scorer.past)
    rng = np.random.default_rng(0)
    rows = []
    for m in ANCHOR_COUNTS:
        if m > N:
            break
        for draw in range(DRAWS):
            anchors = rng.choice(N, m, replace=False)
            r1 = standardised(scorer, z1, anchors)
            rows.append([m, draw, "shared", float(alignment(r1, standardised(scorer, z2, anchors)))])

            other_anchors = disjoint_anchors(anchors, N, len(z2), rng)
            if other_anchors is not None:
                rows.append([m, draw, "disjoint", float(alignment(r1, standardised(scorer, z2, other_anchors)))])

        if scorer.method.anchors is not PAPER_METHOD.anchors and 2 <= m <= N // 2:
            rows.append([m, 0, "chosen", shared_score(scorer, z1, z2, scorer.choose(m).numpy())])
    return pd.DataFrame(rows, columns=["K", "draw", "anchors", "score"])


# %% tags=["result"]
def make_anchors(latents: Mapping[str, Latents], pair: Sequence[str] = ("mlp", "gru")) -> pd.DataFrame:
    in_focus = latents[study.focus]
    (a, z1), (b, z2) = two_spaces(in_focus, pair).items()
    draws = ablate(study.scorer(in_focus), z1, z2)
    return draws.assign(system=study.focus, a=a, b=b, seed=0)


draws = study.result("anchors", make_anchors, pair=pair)

# %% [markdown]
# The mean says whether $m$ biases the score, and the standard deviation how much a single draw of anchors can mislead.


# %%
def draw_ablation(anchors: pd.DataFrame) -> plt.Figure:
    draws = anchors[anchors.system == study.focus]
    if draws.empty:
        raise InputError("the draws are of a system or a model that `changes` leaves out; add it, or set a profile")
    figure, ax = plt.subplots(figsize=(6.5, 3))
    sns.lineplot(draws, x="K", y="score", hue="anchors", estimator="mean", errorbar="sd", marker="o", ax=ax)
    ax.set(xscale="log", xlabel="number of anchors, m", ylabel="alignment (mean ± standard deviation)")
    ax.set_title(f"{plots.label(draws.a.iloc[0])} against {plots.label(draws.b.iloc[0])}")
    return figure


study.show(draw_ablation)

# %%
summary = draws[draws.system == study.focus].pivot_table("score", index="K", columns="anchors", aggfunc=["mean", "std"])
summary.round(2) + 0.0  # adding 0 turns -0.0 into 0.0

# %% [markdown]
# ## All pairs of models
#
# Figure 4 repeats this for every pair of the first seed's models, trained and untrained. To save time, a score here is
# the mean over 250 of the windows, and the anchors come from all of them.


# %%
def ablate_all(scorer: Scorer, spaces: dict[str, np.ndarray], with_disjoint: bool) -> pd.DataFrame:
    """For each pair of spaces and each m, the mean and the standard deviation of the draws."""
    N = len(scorer.past)
    rng = np.random.default_rng(0)
    embed_all = anchor_embedder(list(spaces.values()), scorer)  # m anchors -> (spaces, windows, m)
    rows = []
    for m in ANCHOR_COUNTS:
        if m > N:
            break
        matrices = defaultdict(list)  # for each kind of anchors, a (spaces, spaces) matrix for each draw
        for _ in range(DRAWS if m < 500 else 5):  # large draws hardly differ
            shuffled = rng.permutation(N)
            r = embed_all(shuffled[:m])
            matrices["shared"].append(alignment(r, r).numpy())
            if with_disjoint and 2 * m <= N:
                matrices["disjoint"].append(alignment(r, embed_all(shuffled[m : 2 * m])).numpy())

        for kind in matrices:
            scores = np.array(matrices[kind])  # (draws, spaces, spaces)
            for (i, a), (j, b) in combinations(enumerate(spaces), 2):
                rows.append([a, b, m, kind, scores[:, i, j].mean(), scores[:, i, j].std(ddof=1)])
    return pd.DataFrame(rows, columns=["a", "b", "K", "anchors", "score", "sd"])


# %% tags=["result"]
def make_anchor_pairs(latents: Mapping[str, Latents]) -> pd.DataFrame:
    in_focus = latents[study.focus]
    scorer = study.scorer(in_focus)
    trained = {model: z for (model, seed), z in in_focus.trained.items() if seed == 0}
    if len(trained) >= 2:
        untrained = {model: in_focus.untrained[model, 0] for model in trained}
        after_training = ablate_all(scorer, trained, with_disjoint=True).assign(trained=True)
        before_training = ablate_all(scorer, untrained, with_disjoint=False).assign(trained=False)
        table = pd.concat([after_training, before_training])
    else:
        stand_ins = {name: z[: len(in_focus.past)] for name, z in two_spaces(in_focus).items()}
        table = ablate_all(scorer, stand_ins, with_disjoint=True).assign(trained=True)
    return table.assign(system=study.focus, seed=0)


all_pairs = study.result("anchor_pairs", make_anchor_pairs)

# %%
shared = all_pairs[(all_pairs.system == study.focus) & (all_pairs.anchors == "shared") & all_pairs.trained]
print("The standard deviation of a single draw, as a median over the pairs:")
for m, sd in shared[shared.K.isin([2, 8, 16, 80])].groupby("K").sd.median().items():
    print(f"{m:3} anchors: {sd:.3f}")

# %% [markdown]
# A disjoint score near 0 shows that the anchors must be shared. It does not show that a shared score is more than
# chance: unrelated random walks also score 0 with disjoint anchors, and high with shared ones
# ([notebook 04](04_relative_embeddings.ipynb)). [Notebook 08](claims/08_claims.ipynb) repeats the ablation on every
# system, and [08e](claims/08e_calibration.ipynb) calibrates a null that is valid.
#
# ## Your turn: anchors chosen with care
#
# Random anchors may bunch together. Does it help to pick each new anchor as far as possible, in the last state, from
# those already taken? Good anchors give a score near that with all windows as anchors, and vary little from draw to
# draw.


# %%
def farthest_first(states: np.ndarray, m: int, first: int) -> np.ndarray:
    chosen = [first]
    distance = np.full(len(states), np.inf)  # from each state to its nearest anchor
    while len(chosen) < m:
        distance = np.minimum(distance, np.linalg.norm(states - states[chosen[-1]], axis=1))
        chosen.append(int(distance.argmax()))
    return np.array(chosen)


in_focus = study.latents(study.focus)
scorer = study.scorer(in_focus)
z1, z2 = two_spaces(in_focus, pair).values()
N = len(in_focus.past)
m = min(8, N)
rng = np.random.default_rng(1)
anchor_sets = {
    "all windows": [np.arange(N)],
    "random": [rng.choice(N, m, replace=False) for _ in range(DRAWS)],
    "farthest first": [farthest_first(in_focus.state, m, first) for first in rng.integers(N, size=DRAWS)],
}
for rule, sets in anchor_sets.items():
    scores = [shared_score(scorer, z1, z2, anchors) for anchors in sets]
    print(f"{len(sets[0])} anchors, {rule}: {np.mean(scores):.2f} ± {np.std(scores):.2f}")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(anchor_pairs: pd.DataFrame) -> list[str]:
    system, pairs = one_system(anchor_pairs[anchor_pairs.trained], study.focus)
    shared = pairs[pairs.anchors == "shared"]
    m = shared.K[study.settings.anchors >= shared.K].max()  # the study's number, if that was tried
    score = shared.groupby("K").score.mean().reindex([2, 16, shared.K.max()]).to_numpy()
    sd = shared.groupby("K").sd.median()
    disjoint = pairs[(pairs.anchors == "disjoint") & (m == pairs.K)].score.mean()
    depends = "hardly depends" if abs(score[2] - score[1]) < 0.05 else "still depends"
    vanishes = "vanishes" if abs(disjoint) < 0.05 else "does not vanish"
    return [
        f"From 16 anchors on, the score {depends} on their number: over all pairs of models on {system}, its mean is "
        f"{score[0]:.2f} with 2 anchors, {score[1]:.2f} with 16, and {score[2]:.2f} with {shared.K.max()}.",
        f"One random draw of anchors is typically off by {sd.get(2, np.nan):.3f} with 2 of them, and by "
        f"{sd.get(m, np.nan):.3f} with {m}.",
        f"If the two models get {m} different anchors each, the score {vanishes}: it is {disjoint:z.2f}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [7. The figures](07_figures.ipynb) — What do the paper's eight figures look like when the study is run
# again?
