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
#     stage: scores
# ---

# %% [markdown]
# # 4. Relative embeddings
#
# **Two models never share coordinates. How can their latent spaces be compared?**
#
# Feature 7 of one network has nothing to do with feature 7 of another, and their widths may differ. But both can
# say how similar a window is to each of $m$ reference windows, the *anchors*. Those $m$ numbers mean the same in
# every model (Moschella et al., 2023).
#
# *From the published study. Two models place the same windows differently (1). Described by their similarity to a few
# shared windows, they share their axes (2), and can be scored (3).* [The answer in words](#The-answer) is at the end.
#
# ![A forecaster, two latent spaces, their relative embeddings, and their alignment](../figures/fig3_overview.png)

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import io
from collections.abc import Callable, Sequence
from dataclasses import replace

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import relalign as ra
from relalign.errors import InputError
from relalign.measurements import BUILT_IN_MEASUREMENTS
from relalign.models import PAPER_MODELS, Config, build
from relalign.relative import METHODS, PAPER_METHOD, Method, Scorer, alignment, embed
from relalign.study import Study, plots
from relalign.study.answers import name_of
from relalign.study.latents import Latents

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## The method
#
# Z-score each feature over $N$ test windows, 1,000 in the published study. Then describe a latent $z$ by its cosines to
# the anchors $a_i$:
#
# $$r(z) = (\cos(z, a_1), \dots, \cos(z, a_m)) .$$
#
# The cell below is a *definition*: every table and figure of the study is scored by it. Edit it, save the notebook,
# and run notebooks [05](05_alignment.ipynb) to [07](07_figures.ipynb) again, each with your `profile`. Nothing is
# trained again.
#
# The `reference` stands for the true system: `"state"` is a window's last state, `"delay:8"` its last eight, and
# `"future"` the $H$ states that follow it. It is embedded like any latent. A score has three more parts: the
# *measurement* is [what is read from a model](#What-is-read-from-a-model), the *method* is how that is turned into a
# relative embedding, and the *metric* is how two of those are compared. Later notebooks call the three together a
# *measure*.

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


method = define.method(normalize, choose_anchors, similarity, reference="state", metric="cosine", measurement="latent")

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
# `ra.relative_embedding` and `ra.alignment_score` use the paper's method, and not the definition cell's.

# %%
square = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
line = square[:, :1]
for name, z in {"square": square, "line": line}.items():
    r = ra.relative_embedding(z, anchors=[0, 1])
    print(name, (r.round(6) + 0.0).tolist())  # adding 0 turns -0.0 into 0.0

# %% [markdown]
# Each pair of rows, such as $(1, 0)$ and $(1, 1)$, is 45° apart, so the score should be $1 / \sqrt{2} = 0.7071$.

# %%
score = ra.alignment_score(square, line, anchors=[0, 1])
print(f"{score:.4f}")
assert np.isclose(score, 1 / np.sqrt(2))

# %% [markdown]
# ## What the score ignores, and what it does not
#
# Each row compares a cloud with a changed copy of itself. A score of 1 means that the change is invisible. The
# method `centred` subtracts each feature's mean but does not divide by its standard deviation. The last column follows
# the definition cell.


# %%
def changed_clouds(N: int = 1000) -> dict[str, Sequence[np.ndarray]]:
    rng = np.random.default_rng(0)
    cloud = rng.normal(size=(N, 2))
    flat_cloud = cloud * [10, 1]
    faint_noise = 0.01 * np.random.default_rng(1).normal(size=(N, 2))
    turn = np.array([[1, -1], [1, 1]]) / np.sqrt(2)
    return {
        "features shifted and rescaled": (cloud, cloud * [5, 0.1] + 3),
        "features swapped and negated": (cloud, -cloud[:, [1, 0]]),
        "a constant feature added": (cloud, np.column_stack([cloud, np.ones(N)])),
        "two faint features of noise added": (cloud, np.column_stack([cloud, faint_noise])),
        "a round cloud turned by 45°": (cloud, cloud @ turn),
        "a 10:1 cloud turned by 45°": (flat_cloud, flat_cloud @ turn),
        "an unrelated cloud": (cloud, rng.normal(size=(N, 2))),
        "two unrelated random walks": tuple(rng.normal(size=(2, N, 8)).cumsum(axis=1)),
    }


def try_out(**methods: Method) -> pd.DataFrame:
    """A row for each change, and a column for each method."""
    scores = pd.DataFrame()
    for change, (z1, z2) in changed_clouds().items():
        anchors = draw_anchors(len(z1), 80)
        for name, method in methods.items():
            scores.loc[change, name] = ra.alignment_score(z1, z2, anchors, method=method)
    return scores.round(2)


try_out(paper=PAPER_METHOD, centred=METHODS["centred"], defined=method)

# %% [markdown]
# For the paper's method, three rows are warnings. Z-scoring inflates a faint feature until it counts like any other. It
# also makes the score depend on the axes, so that turning a flat cloud changes it. `centred` has neither fault, but it
# sees the units of the features. And by both methods two slowly drifting series score well without having anything in
# common, because each is similar to itself at nearby times. `ra.compare`
# ([notebook 11](your_work/11_your_latents.ipynb)) has a valid null for that.
#
# ## What is read from a model
#
# The paper reads the latent $z$. But a model can stretch or bend its latent, and undo that in the next layer, without
# changing any forecast $\hat{x}$. Three other *measurements* see less of such a change:
#
# | measurement | a window's row | it ignores |
# |---|---|---|
# | `latent` | $z$ | |
# | `pullback` | $(z - \bar{z}) \, G^{1/2}$ | an invertible linear map of $z$ |
# | `sensitivity` | $\partial (v \cdot \hat{x}) / \partial \text{window}$ | any invertible map of $z$ |
# | `forecast` | $\hat{x}$ | any invertible map of $z$ |
#
# $G$ is the mean of $J^\top J$ over the windows, with the decoder's Jacobian $J = \partial \hat{x} / \partial z$. So in
# the pull-back, a step in the latent is as long as the change that it makes to the forecast. $v$ is one random
# direction, the same for all models. The features of each of the three share one unit, so they are only centred.
#
# A small case: an MLP with random weights, and two disguises of it. All three make the same forecasts.


# %%
class Disguised(torch.nn.Module):
    """The same forecaster, whose encoder ends in a map that its decoder undoes."""

    def __init__(self, model: torch.nn.Module, change: Callable, undo: Callable) -> None:
        super().__init__()
        self.model = model
        self.change = change
        self.undo = undo

    def encode(self, past: Tensor) -> Tensor:
        return self.change(self.model.encode(past))

    def decode(self, z: Tensor) -> Tensor:
        return self.model.decode(self.undo(z))

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))


def score_disguises(N: int = 300, k: int = 8) -> pd.DataFrame:
    """The alignment of an MLP with each of its disguises, under each measurement."""
    generator = torch.Generator().manual_seed(0)
    past = torch.randn(N, 4, 3, generator=generator)
    model = build("mlp", PAPER_MODELS["mlp"], Config(d=3, L=4, H=5, k=k), seed=0).double().eval()
    mean, std = ra.measure(model, past).mean(0), ra.measure(model, past).std(0)
    A = torch.randn(k, k, generator=generator).double()
    disguises = {
        "mixed by a matrix": Disguised(model, lambda z: z @ A, lambda z: z @ A.inverse()),
        "bent by sinh": Disguised(model, lambda z: (2 * (z - mean) / std).sinh(), lambda z: z.asinh() * std / 2 + mean),
    }

    scores = pd.DataFrame()
    for measurement in BUILT_IN_MEASUREMENTS:
        original = ra.measure(model, past, measurement)
        for name, disguise in disguises.items():
            spaces = (original, ra.measure(disguise, past, measurement))
            scores.loc[name, measurement] = ra.alignment_score(
                *spaces, anchors=range(40), method=Method(measurement=measurement)
            )
    return scores


with_disguises = score_disguises()
assert np.isclose(with_disguises.pullback["mixed by a matrix"], 1)
assert np.allclose(with_disguises[["sensitivity", "forecast"]], 1)
with_disguises.round(2)

# %% [markdown]
# By its latent, the MLP differs from itself in either disguise. The pull-back sees through the linear one, and the last
# two measurements through both. The price is that they say less about the latent: any two accurate models have the same
# `forecast`.
#
# The pull-back needs a method `decode`, so a study that has a model without one refuses it. The ESN has all four. Its
# read-out is zero before it is fitted, so then the last three are constant, and their cosine with anything is 0.
#
# To score the study by one, name it as `measurement` in the definition cell, or give `-p measurement pullback`. The
# stored weights are read again, and nothing is trained. Likewise `metric="cka"` replaces $\alpha_{\cos}$ by one of
# [the other metrics](../docs/statistics.md). [Your own](../docs/changing.md#metrics-and-measurements) are added by
# `ra.add_metric` and `ra.add_measurement`, in the same cell.
#
# ## Two trained models
#
# Each space is drawn in its own first two principal components, and then both relative embeddings in one shared
# plane. Colour is the first channel of the last state. The method is that of the definition cell, which has the name
# `"default"`, unless the study was given another by `-p method`.


# %%
def embedded_by(method_name: str) -> Method:
    """That way to embed, with the study's metric and measurement."""
    return replace(METHODS[method_name], metric=study.method.metric, measurement=study.method.measurement)


def named_spaces(latents: Latents) -> dict[str, np.ndarray]:
    """Every run's (N, k) latents, and two spaces that need no model."""
    spaces = {f"{plots.label(model)}, seed {seed}": z for (model, seed), z in latents.trained.items()}
    spaces["last state"] = latents.state
    spaces["raw window"] = latents.past.reshape(len(latents.past), -1)
    return spaces


def draw_pair(latents: Latents, names: Sequence[str], m: int, method_name: str) -> plt.Figure:
    spaces = named_spaces(latents)
    if not set(names) <= set(spaces):
        raise InputError(f"this study lacks {names[0]} or {names[1]}; run the cell again")
    z1, z2 = (spaces[name] for name in names)
    scorer = Scorer(replace(embedded_by(method_name), reference="state"), latents.past, latents.future, m)
    both_relative = np.vstack([scorer.embed(z1), scorer.embed(z2)])  # (2 N, m)
    planes = [plots.principal_plane(z1), plots.principal_plane(z2), *np.split(plots.principal_plane(both_relative), 2)]
    titles = [f"{kind}: {name}" for kind in ("absolute", "relative") for name in names]

    figure, axes = plt.subplots(1, 4, figsize=(10, 2.9))
    axes[3].sharex(axes[2])
    axes[3].sharey(axes[2])
    for ax, plane, title in zip(axes, planes, titles, strict=True):
        plots.cloud(ax, plane, latents.state[:, 0], scorer.anchors.numpy())
        ax.set_title(title, fontsize=9)
    figure.suptitle(f"{plots.label(study.focus)}: {study.score_name} {scorer(z1, z2):.3f}; {m} anchors, circled")
    plots.note(figure, "drawn by " + ("the definition cell" if method_name == "default" else method_name))
    return figure


def show_pair(names: Sequence[str], m: int, method_name: str) -> None:
    """The latents are read at each call, so they are always those of the study that the corner names."""
    study.show(draw_pair, latents=study.latents(study.focus), names=names, m=m, method_name=method_name)


# %%
def usual_pair() -> list[str]:
    """The names of the MLP and the GRU, or of other spaces if the study lacks those."""
    preferred = ["MLP, seed 0", "GRU, seed 0"]
    names = named_spaces(study.latents(study.focus))
    return sorted(names, key=lambda name: name not in preferred)[:2]


if not study.latents(study.focus).trained:
    print(f"No run learnt anything on {study.focus}: each diverged, or never beat its untrained error.")
    print("Try other models.")
show_pair(usual_pair(), study.settings.anchors, study.settings.method)

# %% [markdown]
# How well a model aligns with "the true system" depends on what stands for it. Here are the two models against the last
# state, the last eight states and the future window. A reference may change not only the scores, but which of two
# models has the higher one.


# %%
def score_references(latents: Latents, names: Sequence[str], method: Method) -> pd.DataFrame:
    """A row for each of the named spaces, and a column for each reference."""
    _, L, _ = latents.past.shape
    references = ["state", f"delay:{min(8, L)}"]
    if latents.future is not None:
        references.append("future")

    spaces = named_spaces(latents)
    scores = {}
    for reference in references:
        scorer = Scorer(replace(method, reference=reference), latents.past, latents.future, study.settings.anchors)
        scores[reference] = {name: scorer(spaces[name]) for name in names}
    return pd.DataFrame(scores)


score_references(study.latents(study.focus), usual_pair(), embedded_by(study.settings.method)).round(3)

# %% [markdown]
# In JupyterLab, run the next cell to choose the two spaces and the number of anchors. Try a single anchor, and two
# seeds of one model.


# %% tags=["nbval-ignore-output"]
def pair_explorer() -> ipywidgets.VBox:
    """Three controls above a picture. It holds only names, and reads the latents again for each picture."""
    latents = study.latents(study.focus)
    names = list(named_spaces(latents))
    first, second = usual_pair()
    m = study.settings.anchors
    most_anchors = max(m, min(len(latents.past), 300))

    space_a = ipywidgets.Dropdown(options=names, value=first, description="space a")
    space_b = ipywidgets.Dropdown(options=names, value=second, description="space b")
    anchors = ipywidgets.IntSlider(m, min=1, max=most_anchors, description="anchors", continuous_update=False)
    picture = ipywidgets.Image(format="png")
    message = ipywidgets.Label()

    def redraw(change: object = None) -> None:
        file = io.BytesIO()
        try:
            show_pair([space_a.value, space_b.value], anchors.value, study.settings.method)
        except InputError as refusal:  # JupyterLab would hide it, and leave the last picture in place
            message.value = str(refusal)
        else:
            message.value = ""
            plt.gcf().savefig(file, format="png", bbox_inches="tight")
            plt.close()
        picture.value = file.getvalue()

    for control in (space_a, space_b, anchors):
        control.observe(redraw, "value")
    redraw()
    return ipywidgets.VBox([ipywidgets.HBox([space_a, space_b, anchors]), message, picture])


pair_explorer()

# %% [markdown]
# ## Your turn: another similarity, and other anchors
#
# The cosine sees only the direction of a latent. A Gaussian kernel sees distance, here on the scale of the mean
# distance, and k-means spreads the anchors over the windows. To score the study this way, copy these two functions
# into the definition cell, and make its last line `method = define.method(normalize, kmeans, rbf)`. From a plugin, it
# would be `-p method rbf`.


# %%
def rbf(z: Tensor, a: Tensor) -> Tensor:
    squared_distances = torch.cdist(z, a).square()
    return torch.exp(-4 * squared_distances / squared_distances.mean().clamp(min=1e-12))


def kmeans(past: Tensor, m: int) -> Tensor:
    windows = past.flatten(1)  # (N, L d)
    centres = windows[draw_anchors(len(windows), m)]
    for _ in range(10):
        nearest_centre = torch.cdist(windows, centres).argmin(1)
        members = torch.nn.functional.one_hot(nearest_centre, m).T.to(windows)  # (m, N)
        # The mean of each centre's members. A centre that has none stays where it is.
        centres = (members @ windows + 1e-6 * centres) / (members.sum(1, keepdim=True) + 1e-6)
    return torch.cdist(centres, windows).argmin(1)  # the window nearest to each centre


rbf_method = ra.add_method("rbf", similarity=rbf, anchors=kmeans)
show_pair(usual_pair(), study.settings.anchors, "rbf")
try_out(paper=PAPER_METHOD, rbf=rbf_method)

# %% [markdown]
# A kernel is never negative, so even unrelated spaces score well above 0. Read its scores against that floor.
#
# ## The answer


# %% tags=["answer"]
def answer() -> list[str]:
    latents = study.latents(study.focus)
    spaces = named_spaces(latents)
    first, second = usual_pair()
    score = study.scorer(latents)(spaces[first], spaces[second])
    on_clouds = try_out(paper=PAPER_METHOD).paper
    return [
        "Describe each window by its similarity to a few shared windows, the anchors: those numbers mean the same in "
        "every model, and their agreement is the alignment.",
        f"On {name_of(study.focus)}, the two spaces that were drawn above have the {study.score_name} {score:.2f}, "
        f"where identical ones would have 1.",
        f"The paper's score can mislead: adding two faint features of noise to a copy lowers it from 1 to "
        f"{on_clouds['two faint features of noise added']:.2f}, and two unrelated random walks reach "
        f"{on_clouds['two unrelated random walks']:.2f}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [5. Alignment between models](05_alignment.ipynb) — Which forecasters see a system alike?
