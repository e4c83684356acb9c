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
# # 7. The figures
#
# **What do the paper's eight figures look like when the study is run again?**
#
# Each is drawn from the tables of notebooks 03 to 06, so nothing here trains. A family of models has one hue, and a
# propagator one shade and marker, in every figure. [Notebook 08](08_claims.ipynb) says which of the paper's claims
# they support.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from relalign.relative import PAPER, alignment
from relalign.study import Study, plots
from relalign.study.plots import colour, key, label, marker, principal_plane

study = Study(profile, out, changes)
print(study)
runs, history, sweep, scores = (study.table(name) for name in ("runs", "history", "sweep", "alignment"))
systems, models, focus = list(runs.system.unique()), list(runs.model.unique()), study.focus
ALIGNMENT = f"alignment with {study.reference}"

# %% [markdown]
# ## Figure 1: trajectories, embeddings and alignment
#
# Rows 2 and 3 overlay all models under the same treatment ([notebook 05](05_alignment.ipynb)). The diagonal of a
# heatmap compares different seeds of one model. All heatmaps share one colour scale.


# %% tags=["figure"]
def heatmap(ax: Axes, system: str, lowest: float, numbers: bool = False) -> None:
    cells = scores[scores.system == system].pivot(index="a", columns="b", values="score")
    plots.heatmap(ax, cells.reindex(index=models, columns=models), numbers, vmin=lowest, vmax=1)


def lowest_score(systems: list[str]) -> float:
    return np.floor(20 * min([0.95, *scores.score[scores.system.isin(systems)]])) / 20


def state_axes(fig: plt.Figure, place: object, solid: bool) -> Axes:
    ax = fig.add_subplot(place, projection="3d" if solid else None)
    ax.set(xticks=[], yticks=[])
    if solid:
        ax.set_zticks([])
        ax.set_box_aspect(None, zoom=1.12)
        ax.margins(0)
    else:
        ax.set_box_aspect(1)
    return ax


shown = [system for system in systems if system != "logistic_map"] or systems
trajectories, embeddings = study.table("trajectories"), study.table("embeddings")
fig = plt.figure(figsize=(max(6, 1.6 * len(shown) + 1.6), 8.8))
grid, maps = fig.add_gridspec(4, len(shown)), []
for column, system in enumerate(shown):
    paths = trajectories[trajectories.system == system].dropna(axis=1)
    channels = list(paths.filter(regex=r"^x\d"))
    solid = len(channels) == 3
    ax = state_axes(fig, grid[0, column], solid)
    ax.set_title(label(system))
    for i, path in paths.groupby("trajectory"):
        coordinates = path[channels if len(channels) > 1 else ["step", *channels]].to_numpy()
        ax.plot(*coordinates.T, color=str(0.7 * i / (paths.trajectory.max() + 1)), lw=0.5)
    for row, kind in enumerate(["absolute", "relative"], 1):
        points = embeddings[(embeddings.system == system) & (embeddings.space == kind)].sample(frac=1, random_state=0)
        xyz, flat = (
            points[["c1", "c2", "c3"][: 2 + solid]].to_numpy().T,
            {"depthshade": False} if solid else {},
        )
        ax = state_axes(fig, grid[row, column], solid)
        ax.scatter(*xyz, c=[colour(m) for m in points.model], s=2, lw=0, alpha=0.8, rasterized=True, **flat)
    maps.append(fig.add_subplot(grid[3, column]))
    heatmap(maps[-1], system, lowest_score(shown))
    maps[-1].tick_params(labelleft=column == 0)
for ax, name in zip(fig.axes, ["training\ntrajectories", "absolute\nembeddings", "relative\nembeddings"], strict=False):
    ax.annotate(name, (-0.06, 0.5), xycoords="axes fraction", ha="right", va="center", fontsize=10)
fig.colorbar(maps[-1].images[0], cax=maps[-1].inset_axes((1.06, 0, 0.06, 1)), label="alignment")
plots.model_legend(fig, models, ncols=6 if len(shown) > 3 else 3)
study.save_figure(fig, "fig1_alignment", runs)

# %% [markdown]
# ## Figure 2: alignment and error
#
# In (a) each line is one seed. It starts faint at the untrained network, darkens with the epochs and ends in a
# marker at the epoch that was kept. In (b) each point is a candidate of the sweep. A small panel shows one
# model's candidates, on axes of its own, with their rank correlation $\rho$; the paper's claim is
# that $\rho$ is negative.


# %% tags=["figure"]
def training_paths(ax: Axes, system: str) -> None:
    final = runs[runs.system == system]
    for (model, _), log in history[history.system == system].groupby(["model", "seed"], sort=False):
        xy = log[["alignment_true", "test_mse"]].replace(np.inf, np.nan).dropna().to_numpy()
        shades = [to_rgba(colour(model), alpha) for alpha in np.linspace(0.15, 0.8, max(1, len(xy) - 1))]
        ax.add_collection(LineCollection(np.stack([xy[:-1], xy[1:]], 1), colors=shades, linewidths=0.8))
    points(ax, final, "test_mse")
    ax.axhline(final.untrained_mse.iloc[0], color="0.3", ls="--", lw=0.9)
    ax.autoscale()
    ax.set(title=label(system) + " (true state: only a sign)" * (system == "logistic_map" and study.method == PAPER))


def points(ax: Axes, table: pd.DataFrame, error: str) -> None:
    for model, own in table[~table.diverged].groupby("model", sort=False):
        style = {
            "color": colour(model),
            "marker": marker(model),
            "s": 24,
            "edgecolors": "w",
            "linewidths": 0.3,
        }
        ax.scatter(own.alignment_true, own[error], zorder=3, **style)
    if (failed := table[table.diverged]).size:
        ax.scatter(failed.alignment_true, failed[error], marker="x", color="red", s=24, zorder=4)
    ax.set_yscale("log")


def candidates_of_one_model(ax: Axes, system: str, model: str) -> None:
    candidates = sweep[(sweep.system == system) & (sweep.model == model)]
    points(ax, candidates, "val_mse")
    ranks = candidates.loc[~candidates.diverged, ["alignment_true", "val_mse"]].rank()
    ax.set_xlabel(f"ρ = {ranks.corr().iloc[0, 1]:+z.1f}" if len(ranks) > 2 else "", labelpad=1, fontsize=8)
    ax.margins(0.2)
    ax.minorticks_off()
    ax.set(xticks=[], yticks=[])


untrained = key("untrained error (20 seeds)", "--")
diverged = key("diverged", color="red", marker="x")
legend_extras = [diverged] if runs.diverged.any() or sweep.diverged.any() else []

fig = plt.figure(figsize=(11, 4.6))
grid = fig.add_gridspec(1, 3, width_ratios=[1.15, 1, 0.9])
left, middle = fig.add_subplot(grid[0]), fig.add_subplot(grid[1])
training_paths(left, focus)
left.set(xlabel=ALIGNMENT, ylabel="test MSE", title=f"(a) {label(focus)}: during training")
points(middle, sweep[sweep.system == focus], "val_mse")
middle.set(xlabel=ALIGNMENT, ylabel="validation MSE", title="(b) the candidates of the sweep")
for model, place in zip(models, grid[2].subgridspec(max(4, -(-len(models) // 3)), 3), strict=False):
    inset = fig.add_subplot(place)
    candidates_of_one_model(inset, focus, model)
    inset.set_title(label(model), fontsize=8, pad=2)
plots.model_legend(fig, models, [untrained, *legend_extras], ncols=7)
study.save_figure(fig, "fig2_alignment_and_error", runs)

# %% [markdown]
# ## Figure 3: the method at a glance
#
# The clouds are the latents of two trained models, coloured by the first channel of the last state.


# %% tags=["figure"]
latents, ablation = study.latents(focus), study.table("anchors").query("system == @focus")
pair, window = list(ablation[["a", "b"]].iloc[0]), latents.past.reshape(len(latents.past), -1)
absolute = [latents.trained.get((name, 0), window if name == "raw window" else latents.state) for name in pair]
relative = [study.scorer(latents).embed(z) for z in absolute]
L, H = runs.L[0], runs.H[0]

fig = plt.figure(figsize=(9.5, 6.2))
top, bottom = fig.subfigures(2, 1, height_ratios=[1, 2.7])
first, chain, last = top.subplots(1, 3, width_ratios=[1, 3.2, 0.7])
for ax, steps, title in [
    (first, range(L), f"past: L = {L} states"),
    (last, range(L, L + H), f"future: H = {H}"),
]:
    ax.plot(steps, latents.trajectories[0, steps, :3], color="0.3", lw=1)
    ax.set(title=title, xticks=[], yticks=[])
last.sharey(first)
chain.set(xlim=(0, 10), ylim=(0, 1))
chain.set_axis_off()
arrow = {"arrowstyle": "-|>", "color": "0.2", "lw": 1.2}
for x, text in [
    (1.6, r"encoder $\phi$"),
    (3.75, "$z$"),
    (5.9, r"propagator $\mathcal{P}$"),
    (8.5, r"decoder $\psi$"),
]:
    box = {"boxstyle": "round,pad=0.6", "fc": "#fdf0b8" if text == "$z$" else "0.93", "ec": "0.3"}
    chain.text(x, 0.62, text, ha="center", va="center", bbox=box, fontsize=10)
for start, end in [(0, 0.7), (2.55, 3.4), (4.1, 4.75), (7.05, 7.6), (9.45, 10)]:
    chain.annotate("", (end, 0.62), (start, 0.62), arrowprops=arrow)
chain.annotate(
    "the latents of many windows",
    (3.75, 0.44),
    (3.75, 0.05),
    ha="center",
    arrowprops=arrow | {"arrowstyle": "<|-"},
)

axes = bottom.subplot_mosaic("ABE\nCDE", width_ratios=[1, 1, 1.25])
axes["D"].sharex(axes["B"])
axes["D"].sharey(axes["B"])
planes = [*map(principal_plane, absolute), *np.split(principal_plane(np.vstack(relative)), 2)]
for name, xy in zip("ACBD", planes, strict=True):
    axes[name].scatter(*xy.T, c=latents.state[:, 0], s=4, lw=0, cmap="viridis", rasterized=True)
    axes[name].scatter(*xy[latents.anchors].T, s=11, facecolors="none", edgecolors="k", linewidths=0.5)
    axes[name].set(xticks=[], yticks=[])
axes["A"].set(ylabel=label(pair[0]), title="1. absolute: $z$, in its own axes")
axes["C"].set(ylabel=label(pair[1]))
axes["B"].set_title("2. relative: $r$, similarity to anchors (○)")
cosines = alignment(*relative, by_row=True).numpy()
axes["E"].hist(cosines, bins=np.linspace(min(0, cosines.min()), 1 + 1e-9, 41), color="0.65")
axes["E"].axvline(cosines.mean(), color="C3", label=rf"mean: $\alpha_{{\cos}}$ = {cosines.mean():.2f}")
axes["E"].set(title="3. similarity", xlabel=r"$\cos(r^{(1)}, r^{(2)})$ of a window", ylabel="windows")
axes["E"].legend(loc="upper left")
study.save_figure(fig, "fig3_overview", ablation, label(focus))

# %% [markdown]
# ## Figure 4: the number of anchors
#
# Each anchor's column is standardised here, as in the paper's Appendix C, so the level differs from Figure 3's.
# Lines are means over 30 draws of anchors, and bands one standard deviation ([notebook 06](06_ablations.ipynb)).

# %% tags=["figure"]
fig, ax = plt.subplots(figsize=(6.5, 3.4))
plots.bands(ax, ablation.assign(anchors=ablation.anchors + " anchors"), x="K", y="score", by="anchors")
ax.axvline(len(latents.anchors), color="0.3", ls="--", lw=0.9, label=f"the study's {len(latents.anchors)}")
ax.set(xscale="log", xlabel="number of anchors", ylabel="alignment")
ax.set_title(f"{label(focus)}: {label(pair[0])} against {label(pair[1])}")
ticks = [m for m in (1, 2, 4, 8, 16, 32, 80, 128, 512, 999) if ablation.K.max() >= m]
ax.set_xticks(ticks, ticks)
ax.xaxis.set_minor_locator(NullLocator())
ax.legend()
study.save_figure(fig, "fig4_anchors", ablation, "30 draws, each anchor standardised as in Appendix C")

# %% [markdown]
# ## Figure 5: training on the other systems
#
# The logistic map has one channel, so the cosine between two of its states is $\pm 1$: by the paper's method,
# alignment with it measures only on which side of the mean the last state lies.

# %% tags=["figure"]
others = [system for system in systems if system != focus] or systems
fig, axes = plots.panels(len(others), columns=3, size=(3.4, 3))
for ax, system in zip(axes, others, strict=True):
    training_paths(ax, system)
    ax.set(xlabel=ALIGNMENT, ylabel="test MSE")
    ax.xaxis.set_major_locator(MaxNLocator(5))
plots.model_legend(fig, models, [untrained, *legend_extras], ncols=6 if len(others) > 2 else 3)
study.save_figure(fig, "fig5_training_paths", runs)

# %% [markdown]
# ## Figure 6: the sweep, model by model
#
# The panels of a row share their axes. With few candidates in a panel, $\rho$ is a rough guide at best.

# %% tags=["figure"]
size = (max(6, 0.92 * len(models) + 1), 1.25 * len(systems) + 1)
fig, axes = plt.subplots(len(systems), len(models), figsize=size, sharex="row", sharey="row", squeeze=False)
for row, system in zip(axes, systems, strict=True):
    for ax, model in zip(row, models, strict=True):
        candidates_of_one_model(ax, system, model)
    row[0].set_ylabel(label(system))
    row[0].xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10], min_n_ticks=2))
    row[0].yaxis.set_major_locator(LogLocator(numticks=4))
for ax, model in zip(axes[0], models, strict=True):
    ax.set_title(label(model).replace(" ", "\n"), fontsize=9)
for ax in axes.flat:
    ax.tick_params(labelsize=7, length=2, pad=1)
    ax.xaxis.set_major_formatter(lambda x, _: f"{x:g}".replace("0.", "."))
fig.supxlabel(ALIGNMENT, fontsize=10)
fig.supylabel("validation MSE of a candidate", fontsize=10)
study.save_figure(fig, "fig6_sweep", runs, "red crosses: diverged candidates" * bool(sweep.diverged.any()))

# %% [markdown]
# ## Figure 7: test errors
#
# Boxes span the quartiles over seeds, and whiskers 1.5 times that range. A diverged run is a red cross, at the error
# of its best epoch, and is not part of its box.

# %% tags=["figure"]
fig, axes = plots.panels(len(systems), columns=4, size=(2.7, 3.4))
lines = {"medianprops": {"color": "#ff7f0e", "lw": 1.4}, "flierprops": {"ms": 3}}
mean = {"marker": "^", "mfc": "#2ca02c", "mec": "w", "mew": 0.3, "ms": 4}
for ax, system in zip(axes, systems, strict=True):
    own = runs[runs.system == system]
    errors = [own.test_mse[(own.model == model) & ~own.diverged] for model in models]
    drawn = ax.boxplot(
        errors,
        positions=range(len(models)),
        widths=0.7,
        patch_artist=True,
        showmeans=True,
        meanprops=mean,
        **lines,
    )
    for box, model in zip(drawn["boxes"], models, strict=True):
        box.set(facecolor=to_rgba(colour(model), 0.55), edgecolor=colour(model))
    ax.plot([models.index(m) for m in own.model[own.diverged]], own.test_mse[own.diverged], "x", color="red")
    ax.axhline(own.persistence_mse.iloc[0], color="0.3", ls=":")
    ax.set_xticks(range(len(models)), map(label, models), rotation=90)
    ax.set(yscale="log", title=label(system))
    ax.grid(axis="y", color="0.92")
fig.supylabel("test MSE", fontsize=10)
keys = [key("median", "-", color="#ff7f0e"), key("mean", **mean | {"ms": 7}), key("persistence", ":")]
plots.model_legend(fig, [], [*keys, *legend_extras])
study.save_figure(fig, "fig7_test_errors", runs)

# %% [markdown]
# ## Figure 8: the logistic map
#
# Its heatmap, with the numbers. A study without the logistic map shows its last system here.

# %% tags=["figure"]
system = "logistic_map" if "logistic_map" in systems else systems[-1]
fig, ax = plt.subplots(figsize=(6.6, 5.6))
heatmap(ax, system, lowest_score([system]), numbers=True)
fig.colorbar(ax.images[0], label="alignment (diagonal: between seeds)", shrink=0.8)
ax.set_title(label(system))
study.save_figure(fig, "fig8_logistic_map", runs)

# %% [markdown]
# ## Your turn: another figure
#
# The tables are tidy, so a new question is a few lines. Did training raise the alignment with the true system?
# Points above the diagonal say yes.

# %%
fig, ax = plt.subplots(figsize=(6, 4.6))
for model, own in runs[~runs.diverged].groupby("model", sort=False):
    ax.scatter(own.alignment_untrained, own.alignment_true, color=colour(model), marker=marker(model), s=12)
ax.axline((1, 1), slope=1, color="0.5", lw=0.8)
ax.set(xlabel="alignment before training", ylabel="alignment after training")
plots.model_legend(fig, models, ncols=4)
learners = runs[~runs.diverged & (runs.model != "esn")]
rose = learners.alignment_true > learners.alignment_untrained
print(f"it rose in {rose.sum()} of {len(rose)} gradient-trained runs")
