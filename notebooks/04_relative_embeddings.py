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

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import relalign as ra
from relalign import relative
from relalign.data import draw_anchors
from relalign.study import Study, plots
from relalign.study.plots import principal_plane

study = Study(profile, out, changes)

# %% [markdown]
# ## The definition
#
# Z-score each feature over the $N$ windows. Then describe a latent $z$ by its cosines to the anchors $a_i$:
#
# $$r(z) = (\cos(z, a_1), \dots, \cos(z, a_m)) .$$
#
# The alignment of two models is the cosine between their two descriptions of a window, averaged over windows:
#
# $$\alpha_{\cos} = \frac{1}{N} \sum_{j=1}^{N} \cos\left(r^{(1)}_j, r^{(2)}_j\right) .$$

# %%
plots.source(relative.embed, relative.row_cosine)

# %% [markdown]
# ## A case to check by hand
#
# Space `square` holds the four corners of a square, and the first two are the anchors. Neighbouring corners have
# cosine 0 and opposite ones $-1$. Space `line` keeps only the first coordinate, so its cosines are $\pm 1$.

# %%
square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
line = square[:, :1]
for name, z in {"square": square, "line": line}.items():
    print(name, (ra.relative_embedding(z, [0, 1]).round(6) + 0.0).tolist())

# %% [markdown]
# Each pair of rows, such as $(1, 0)$ and $(1, 1)$, is 45° apart, so the score should be $1 / \sqrt{2} = 0.7071$.

# %%
print(f"{ra.alignment_score(square, line, [0, 1]):.4f}")

# %% [markdown]
# ## What the score ignores, and what it does not
#
# Each row compares a cloud with a changed copy of itself. A score of 1 means that the change is invisible.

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
pd.DataFrame({"score": {name: ra.alignment_score(a, b, spread) for name, (a, b) in pairs.items()}}).round(2)

# %% [markdown]
# Two rows are warnings. Cosines ignore rotations, but the z-scoring before them does not: turning a flat cloud
# changes its score. And two slowly drifting series score well without having anything in common, because each
# is similar to itself at nearby times. `ra.compare` (notebook 11) has a whitening option for the first and a valid
# null for the second.
#
# ## Two trained models
#
# The "true system" is a latent space like any other: the last observed state of each window. Below, each space is
# drawn in its own first two principal components, and then both relative embeddings in one shared plane. Colour is
# the first channel of the true state.

# %%
latents = study.latents(study.focus)
spaces = {f"{plots.label(model)}, seed {seed}": z for (model, seed), z in latents.trained.items()}
spaces["true state"] = latents.true
N = len(latents.true)


def draw_pair(a: str, b: str, m: int = 80) -> plt.Figure:
    anchors = draw_anchors(N, m).numpy()
    shared = np.split(principal_plane(np.vstack([ra.relative_embedding(spaces[n], anchors) for n in (a, b)])), 2)
    fig, axes = plt.subplots(1, 4, figsize=(10, 2.9))
    axes[3].sharex(axes[2])
    axes[3].sharey(axes[2])
    titles = [f"{kind}: {name}" for kind in ("absolute", "relative") for name in (a, b)]
    own = [principal_plane(spaces[n]) for n in (a, b)]
    for ax, xy, title in zip(axes, own + shared, titles, strict=True):
        ax.scatter(*xy.T, c=latents.true[:, 0], s=4, cmap="viridis")
        ax.scatter(*xy[anchors].T, s=12, facecolors="none", edgecolors="k", linewidths=0.5)
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, fontsize=9)
    fig.suptitle(f"alignment {ra.alignment_score(spaces[a], spaces[b], anchors):.3f} with {m} anchors (circled)")
    return fig


first, second = list(dict.fromkeys([*(n for n in ("MLP, seed 0", "GRU, seed 0") if n in spaces), *spaces]))[:2]
draw_pair(first, second, len(latents.anchors))
for a, b in [(first, second), (first, "true state"), (second, "true state")]:
    print(f"{a} and {b}: {ra.alignment_score(spaces[a], spaces[b], latents.anchors):.3f}")

# %% [markdown]
# In JupyterLab, run the next cell to choose the two spaces and the number of anchors. Try a single anchor, and two
# seeds of one model.

# %% tags=["nbval-ignore-output"]
controls = [
    ipywidgets.Dropdown(options=list(spaces), value=first, description="space a"),
    ipywidgets.Dropdown(options=list(spaces), value=second, description="space b"),
    ipywidgets.IntSlider(len(latents.anchors), 1, min(N, 300), description="anchors", continuous_update=False),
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
# ## Your turn: another similarity
#
# Nothing requires the cosine, which sees only the direction of a latent. This variation describes each window by its
# distances to the anchors, centred so that unrelated spaces still score near 0.


# %%
def distance_alignment(z1: np.ndarray, z2: np.ndarray, anchors: np.ndarray) -> float:
    distances = [cdist(z, z[anchors]) for z in (z1, z2)]
    r1, r2 = (d - d.mean(0) - d.mean(1, keepdims=True) + d.mean() for d in distances)
    return float(np.mean((r1 * r2).sum(1) / np.sqrt((r1**2).sum(1) * (r2**2).sum(1))))


pd.DataFrame({"score": {name: distance_alignment(a, b, spread.numpy()) for name, (a, b) in pairs.items()}}).round(2)
