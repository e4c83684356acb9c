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
#     defines: method
#     main: true
#     name: 04_relative_embeddings
#     needs:
#     - runs
#     - latents
# ---

# %% [markdown]
# # 4. Relative embeddings
#
# **Two models never share coordinates. How can their latent spaces be compared?**
#
# Feature 7 of one network has nothing to do with feature 7 of another, and their widths may differ. But both can
# say how similar a window is to each of $m$ reference windows, the *anchors*. Those $m$ numbers mean the same in
# every model (Moschella et al., 2023).

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import io
from dataclasses import replace

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import relalign as ra
from relalign.relative import PAPER_METHOD, Method, Scorer, alignment, embed
from relalign.study import Study, plots

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## The method
#
# Z-score each feature over the $N$ windows. Then describe a latent $z$ by its cosines to the anchors $a_i$:
#
# $$r(z) = (\cos(z, a_1), \dots, \cos(z, a_m)) .$$
#
# The cell below is a *definition*: every table and figure of the study is scored by it. Edit it, save the notebook,
# and run notebooks [05](05_alignment.ipynb) to [07](07_figures.ipynb) again, each with your `profile`. Nothing is
# trained again.
#
# The `reference` stands for the true system: `"state"` is a window's last state, `"delay:8"` its last eight, and
# `"future"` the $H$ states that follow it. It is embedded like any latent.

# %% tags=["definition"]
from torch import Tensor

from relalign.relative import unit, zscore
from relalign.study import define
from relalign.systems import draw_anchors


def normalize(z: Tensor) -> Tensor:  # (N, k) -> (N, k)
    return zscore(z)


def choose_anchors(past: Tensor, m: int) -> Tensor:  # (N, L, d) -> m row indices
    return draw_anchors(len(past), m)


def similarity(z: Tensor, a: Tensor) -> Tensor:  # (N, k), (m, k) -> (N, m)
    return unit(z) @ unit(a).T


method = define.method(normalize, choose_anchors, similarity, reference="state")

# %% [markdown]
# The alignment of two models is the cosine between their two descriptions of a window, averaged over windows:
#
# $$\alpha_{\cos} = \frac{1}{N} \sum_{j=1}^{N} \cos\left(r^{(1)}_j, r^{(2)}_j\right) .$$

# %%
plots.source(embed, alignment)

# %% [markdown]
# ## A case to check by hand
#
# Space `square` holds the four corners of a square, and the first two are the anchors. Neighbouring corners have
# cosine 0 and opposite ones $-1$. Space `line` keeps only the first coordinate, so its cosines are $\pm 1$.
# `ra.relative_embedding` and `ra.alignment_score` always use the paper's method.

# %%
square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
line = square[:, :1]
for name, z in {"square": square, "line": line}.items():
    print(name, (ra.relative_embedding(z, [0, 1]).round(6) + 0.0).tolist())

# %% [markdown]
# Each pair of rows, such as $(1, 0)$ and $(1, 1)$, is 45° apart, so the score should be $1 / \sqrt{2} = 0.7071$.

# %%
print(f"{(by_hand := ra.alignment_score(square, line, [0, 1])):.4f}")
assert np.isclose(by_hand, 2**-0.5)

# %% [markdown]
# ## What the score ignores, and what it does not
#
# Each row compares a cloud with a changed copy of itself. A score of 1 means that the change is invisible. The
# second column follows the definition cell.

# %%
rng = np.random.default_rng(0)
cloud = rng.normal(size=(1000, 2))
turn, flat = np.array([[1, -1], [1, 1]]) / np.sqrt(2), cloud * [10, 1]
pairs = {
    "features shifted and rescaled": (cloud, cloud * [5, 0.1] + 3),
    "features swapped and negated": (cloud, -cloud[:, ::-1]),
    "a constant feature added": (cloud, np.c_[cloud, np.ones(1000)]),
    "a round cloud turned by 45°": (cloud, cloud @ turn),
    "a 10:1 cloud turned by 45°": (flat, flat @ turn),
    "an unrelated cloud": (cloud, rng.normal(size=(1000, 2))),
    "two unrelated random walks": tuple(rng.normal(size=(2, 1000, 8)).cumsum(1)),
}
spread = draw_anchors(1000, 80)


def try_out(**methods: Method) -> pd.DataFrame:
    tensors = {name: [torch.tensor(z.copy()) for z in pair] for name, pair in pairs.items()}
    scores = {label: {n: float(ra.score(*z, spread, m)) for n, z in tensors.items()} for label, m in methods.items()}
    return pd.DataFrame(scores).round(2)


try_out(paper=PAPER_METHOD, defined=method)

# %% [markdown]
# For the paper's method, two rows are warnings. Cosines ignore rotations, but the z-scoring before them does not:
# turning a flat cloud changes its score. And two slowly drifting series score well without having anything in common,
# because each is similar to itself at nearby times. `ra.compare` ([notebook 11](your_work/11_your_latents.ipynb)) has a
# whitening option for the first and a valid null for the second.
#
# ## Two trained models
#
# Each space is drawn in its own first two principal components, and then both relative embeddings in one shared
# plane. Colour is the first channel of the last state.

# %%
latents = study.latents(study.focus)
chosen = study.method if study.live else method  # a study may have been given another by `-p method`
if not latents.trained:
    print(
        f"No run learnt anything on {study.focus}: each diverged, or never beat its untrained error. Try other models."
    )
spaces = {f"{plots.label(model)}, seed {seed}": z for (model, seed), z in latents.trained.items()}
spaces |= {"last state": latents.state, "raw window": latents.past.reshape(len(latents.past), -1)}


def draw_pair(a: str, b: str, m: int, method: Method = chosen) -> plt.Figure:
    scorer = Scorer(replace(method, reference="state"), latents.past, latents.future, m)
    shared = np.split(plots.principal_plane(np.vstack([scorer.embed(spaces[n]) for n in (a, b)])), 2)
    fig, axes = plt.subplots(1, 4, figsize=(10, 2.9))
    axes[3].sharex(axes[2])
    axes[3].sharey(axes[2])
    titles = [f"{kind}: {name}" for kind in ("absolute", "relative") for name in (a, b)]
    own = [plots.principal_plane(spaces[n]) for n in (a, b)]
    for ax, xy, title in zip(axes, own + shared, titles, strict=True):
        ax.scatter(*xy.T, c=latents.state[:, 0], s=4, cmap="viridis")
        ax.scatter(*xy[scorer.anchors.numpy()].T, s=12, facecolors="none", edgecolors="k", linewidths=0.5)
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, fontsize=9)
    fig.suptitle(f"alignment {scorer(spaces[a], spaces[b]):.3f} with {m} anchors (circled)")
    return fig


first, second = list(dict.fromkeys([*(n for n in ("MLP, seed 0", "GRU, seed 0") if n in spaces), *spaces]))[:2]
_ = draw_pair(first, second, m := len(latents.anchors))

# %% [markdown]
# How well a model aligns with "the true system" depends on what stands for it. A latent that remembers more of the
# window moves away from the last state, and towards the delay embedding.

# %%
references = ["state", f"delay:{min(8, latents.past.shape[1])}", "future"][: 2 if latents.future is None else 3]
scorers = {kind: Scorer(replace(chosen, reference=kind), latents.past, latents.future, m) for kind in references}
pd.DataFrame({kind: {n: scorer(spaces[n]) for n in (first, second)} for kind, scorer in scorers.items()}).round(3)

# %% [markdown]
# In JupyterLab, run the next cell to choose the two spaces and the number of anchors. Try a single anchor, and two
# seeds of one model.

# %% tags=["nbval-ignore-output"]
controls = [
    ipywidgets.Dropdown(options=list(spaces), value=first, description="space a"),
    ipywidgets.Dropdown(options=list(spaces), value=second, description="space b"),
    ipywidgets.IntSlider(m, 1, max(m, min(len(latents.past), 300)), description="anchors", continuous_update=False),
]
picture = ipywidgets.Image(format="png")


def redraw(_: object = None) -> None:
    fig = draw_pair(*(control.value for control in controls))
    fig.savefig(buffer := io.BytesIO(), format="png")
    plt.close(fig)
    picture.value = buffer.getvalue()


for control in controls:
    control.observe(redraw, "value")
redraw()
ipywidgets.VBox([ipywidgets.HBox(controls), picture])

# %% [markdown]
# ## Your turn: another similarity, and other anchors
#
# The cosine sees only the direction of a latent. A Gaussian kernel sees distance, here on the scale of the mean
# distance, and k-means spreads the anchors over the windows. To score the study this way, copy these two functions
# into the definition cell, and make its last line `method = define.method(normalize, kmeans, rbf)`. From a plugin, it
# would be `-p method rbf`.


# %%
def rbf(z: Tensor, a: Tensor) -> Tensor:
    squares = torch.cdist(z, a).square()
    return torch.exp(-4 * squares / squares.mean().clamp(min=1e-12))


def kmeans(past: Tensor, m: int) -> Tensor:
    x = past.flatten(1)
    centres = x[draw_anchors(len(x), m)]
    for _ in range(10):
        members = torch.nn.functional.one_hot(torch.cdist(x, centres).argmin(1), m).T.to(x)  # (m, N)
        centres = (members @ x + 1e-6 * centres) / (members.sum(1, keepdim=True) + 1e-6)
    return torch.cdist(centres, x).argmin(1)  # the window nearest to each centre


mine = ra.add_method("rbf", similarity=rbf, anchors=kmeans)
draw_pair(first, second, m, mine)
try_out(paper=PAPER_METHOD, rbf=mine)

# %% [markdown]
# A kernel is never negative, so even unrelated spaces score well above 0. Read its scores against that floor.
