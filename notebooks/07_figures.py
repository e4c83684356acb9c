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
#     - fig1_alignment
#     - fig2_alignment_and_error
#     - fig3_overview
#     - fig4_anchors
#     - fig5_training_paths
#     - fig6_sweep
#     - fig7_test_errors
#     - fig8_logistic_map
#     main: true
#     name: 07_figures
#     needs:
#     - runs
# ---

# %% [markdown]
# # 7. The figures
#
# **What do the paper's eight figures look like when the study is run again?**
#
# Each is drawn from the tables of notebooks 03 to 06, so nothing here trains. A family of models has one hue, and a
# propagator one shade and marker, in every figure. [Notebook 08](claims/08_claims.ipynb) says which of the paper's
# claims they support. A folder of format 1 lacks the paths and the untrained scores, and is drawn without them.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import ConnectionPatch
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

from relalign.models import family
from relalign.relative import PAPER_METHOD, alignment
from relalign.study import Study, plots
from relalign.study.plots import colour, key, label, marker, principal_plane

study = Study(profile, out, changes)
print(study)
runs, history, sweep, scores = (study.table(name) for name in ("runs", "history", "sweep", "alignment"))
systems, models, focus = list(runs.system.unique()), list(runs.model.unique()), study.focus


def named(system: str) -> str:
    return textwrap.fill(f"alignment with {study.reference_of(system)}", 36)


# %% [markdown]
# ## Figure 1: trajectories, embeddings and alignment
#
# Rows 2 and 3 follow up to three test trajectories through every model ([notebook 05](05_alignment.ipynb)). The
# heatmaps share one scale, the logarithm of 1 − alignment, and outline the families. A diagonal compares seeds of one
# model. As in the paper, the logistic map has Figure 8 to itself; the chaotic pendulum is in the table `alignment`.


# %% tags=["figure"]
def cells(system: str, column: str = "score") -> pd.DataFrame:
    own = scores[scores.system == system]
    return own.pivot(index="a", columns="b", values=column).reindex(index=models, columns=models)


def state_axes(fig: plt.Figure, place: object, solid: bool) -> Axes:
    ax = fig.add_subplot(place, projection="3d" if solid else None)
    ax.set(xticks=[], yticks=[])
    if solid:
        ax.set_zticks([])
        ax.set_box_aspect(None, zoom=1.12)
        ax.margins(0)
    else:
        ax.set_box_aspect(1)
        ax.spines[:].set_visible(False)
    return ax


def untangled(paths: pd.DataFrame) -> pd.DataFrame:
    """One trajectory is enough if it crosses the picture many times."""
    if "trajectory" not in paths or paths.empty:
        return paths
    steps = paths.groupby(["model", "trajectory"])[["c1", "c2"]].diff()
    crossings = np.hypot(steps.c1, steps.c2).sum() / np.ptp(paths.c1) / paths.model.nunique()
    return paths[paths.trajectory == paths.trajectory.min()] if crossings > 6 else paths


shown = [system for system in systems if system not in ("logistic_map", "double_pendulum_chaotic")] or systems
trajectories, embeddings = study.table("trajectories"), study.table("embeddings")
fig = plt.figure(figsize=(max(6, 1.6 * len(shown) + 1.8), 8.6))
grid, maps = fig.add_gridspec(4, len(shown)), []
for column, system in enumerate(shown):
    paths = trajectories[trajectories.system == system].dropna(axis=1)
    channels = list(paths.filter(regex=r"^x\d"))
    ax = state_axes(fig, grid[0, column], solid=len(channels) == 3)
    ax.set_title(label(system))
    for i, path in paths.groupby("trajectory"):
        coordinates = path[channels if len(channels) > 1 else ["step", *channels]].to_numpy()
        ax.plot(*coordinates.T, color=str(0.7 * i / (paths.trajectory.max() + 1)), lw=0.4)
    drawn = untangled(embeddings[(embeddings.system == system) & (embeddings.space == "relative")])
    for row, kind in enumerate(["absolute", "relative"], 1):
        ax = state_axes(fig, grid[row, column], solid=False)
        own = embeddings[(embeddings.system == system) & (embeddings.space == kind)]
        own = own[own.trajectory.isin(drawn.trajectory)] if "trajectory" in own else own
        style = {"lw": 0.7, "alpha": 0.85} if "trajectory" in own else {"ls": "", "marker": ".", "ms": 1}
        for (model, *_), path in own.groupby(list(own.filter(["model", "trajectory"])), sort=False):
            ax.plot(path.c1, path.c2, color=colour(model), **style)
    maps.append(fig.add_subplot(grid[3, column]))
    plots.alignment_map(maps[-1], cells(system), scores.score[scores.system.isin(shown)])
    maps[-1].tick_params(labelleft=column == 0, labelsize=7)
for ax, name in zip(fig.axes, ["training\ntrajectories", "absolute\nembeddings", "relative\nembeddings"], strict=False):
    ax.annotate(name, (-0.06, 0.5), xycoords="axes fraction", ha="right", va="center", fontsize=10)
plots.alignment_bar(maps[-1])
plots.model_legend(fig, models, ncols=6 if len(shown) > 3 else 3)
study.save_figure(fig, "fig1_alignment", runs)

# %% [markdown]
# ## Figure 2: alignment and error
#
# In (a) each line is one seed, from the untrained network (an open circle) to the epoch that was kept. In (b) each
# point is a candidate of the sweep. Panel (c) has the rank correlation within each model's candidates, if there are
# eight or more; the paper's claim is that it is negative. The grey strip squeezes errors far below all others.


# %% tags=["figure"]
def path(ax: Axes, xy: np.ndarray, model: str, lw: float = 0.7) -> None:
    if len(xy := xy[np.isfinite(xy).all(1)]):
        ax.plot(*xy.T, color=colour(model), lw=lw, alpha=0.6, ls=":" if len(xy) == 2 else "-")
        ax.plot(*xy[0], "o", color=colour(model), mfc="w", ms=3.5, mew=0.8)
        ax.plot(*xy[-1], marker(model), color=colour(model), mec="w", mew=0.3, ms=5.5, zorder=3)


def logs(system: str) -> pd.DataFrame:
    """The epochs up to the one that was kept, of the runs that did not diverge."""
    own = history.merge(runs[(runs.system == system) & ~runs.diverged][["system", "model", "seed", "best_epoch"]])
    return own[own.epoch <= own.best_epoch].dropna(subset="alignment_true")


def baselines(ax: Axes, system: str) -> float:
    first = runs[runs.system == system].iloc[0]
    ax.axhline(first.untrained_mse, color="0.3", ls="--", lw=0.9)
    ax.axhline(first.linear_mse, color="0.3", ls="-.", lw=0.9)
    return first.linear_mse


def candidates(ax: Axes, system: str, sizes: object = 22) -> None:
    own = sweep[sweep.system == system].assign(size=sizes)
    for model, rows in own[~own.diverged].groupby("model", sort=False):
        style = {"color": colour(model), "marker": marker(model), "edgecolors": "w", "linewidths": 0.3}
        ax.scatter(rows.alignment_true, rows.val_mse, rows["size"], alpha=0.85, **style)
    plots.broken_log(ax, *errors_of(own[~own.diverged], system, "val_mse"))
    ax.set(xlabel=named(system), ylabel="validation MSE")


def errors_of(table: pd.DataFrame, system: str, column: str) -> tuple[pd.Series, pd.Series]:
    """Of the models that are trained by gradient, and of the ESN."""
    own = table[(table.system == system) & np.isfinite(table[column])]
    return own[column][own.model != "esn"], own[column][own.model == "esn"]


KEYS = [key("untrained", marker="o", mfc="w"), key("untrained error", "--"), key("linear forecast", "-.")]
tried, own = sweep[~sweep.diverged], logs(focus)
within = tried[tried.system == focus].groupby("model")[["alignment_true", "val_mse"]]
rho = pd.Series({model: rows.corr("spearman", min_periods=8).iloc[0, 1] for model, rows in within}, dtype=float)
widths = [2, 2, 1] if rho.count() >= min(3, len(models)) else [2, 2]
fig, (left, middle, *right) = plt.subplots(1, len(widths), figsize=(11, 4.8), width_ratios=widths)
for (model, _), log in own.groupby(["model", "seed"], sort=False):
    path(left, log[["alignment_true", "test_mse"]].to_numpy(), model)
main, esn = errors_of(own, focus, "test_mse")
plots.broken_log(left, main, [*esn, baselines(left, focus)])
left.set(title=f"(a) {label(focus)}: during training", xlabel=named(focus), ylabel="test MSE")
candidates(middle, focus)
middle.set(title="(b) the candidates of the sweep")
for ax in right:
    ax.barh([*map(label, models)], rho.reindex(models).fillna(0), 0.65, color=[*map(colour, models)])
    ax.axvline(0, color="0.3", lw=0.8)
    ax.set(xlim=(-1, 1), ylim=(len(models) - 0.5, -0.5), title="(c) within a model", xlabel="rank correlation")
plots.model_legend(fig, models, KEYS, ncols=7)
study.save_figure(fig, "fig2_alignment_and_error", runs)

# %% [markdown]
# ## Figure 3: the method at a glance
#
# The clouds are the latents of the two models whose alignment is the median of all pairs. Grey lines join a few
# windows in one model to the same windows in the other.

# %% tags=["figure"]
latents = study.latents(focus)
scorer, spaces = study.scorer(latents), {m: z for (m, seed), z in latents.trained.items() if seed == 0}
spaces |= (
    {"true state": latents.state, "raw window": latents.past.reshape(len(latents.past), -1)} if len(spaces) < 2 else {}
)
upper = np.transpose(np.triu_indices(len(spaces), 1))
pair = [list(spaces)[i] for i in upper[scorer.matrix(spaces.values())[*upper.T].argsort()[len(upper) // 2]]]
relative, L, H = [scorer.embed(spaces[name]) for name in pair], runs.L[0], runs.H[0]

fig = plt.figure(figsize=(9.5, 6.2))
top, bottom = fig.subfigures(2, 1, height_ratios=[1, 2.7])
first, chain, last = top.subplots(1, 3, width_ratios=[1, 3.2, 0.7])
for ax, steps, title in [(first, range(L), f"past: L = {L} states"), (last, range(L, L + H), f"future: H = {H}")]:
    ax.plot(steps, latents.trajectories[0, steps, :3], color="0.3", lw=1)
    ax.set(title=title, xticks=[], yticks=[])
last.sharey(first)
chain.set(xlim=(0, 10), ylim=(0, 1))
chain.set_axis_off()
arrow = {"arrowstyle": "-|>", "color": "0.2", "lw": 1.2}
for x, text in [(1.6, r"encoder $\phi$"), (3.75, "$z$"), (5.9, r"propagator $\mathcal{P}$"), (8.5, r"decoder $\psi$")]:
    box = {"boxstyle": "round,pad=0.6", "fc": "#fdf0b8" if text == "$z$" else "0.93", "ec": "0.3"}
    chain.text(x, 0.62, text, ha="center", va="center", bbox=box, fontsize=10)
for start, end in [(0, 0.7), (2.55, 3.4), (4.1, 4.75), (7.05, 7.6), (9.45, 10)]:
    chain.annotate("", (end, 0.62), (start, 0.62), arrowprops=arrow)
chain.annotate(
    "many windows' latents", (3.75, 0.44), (3.75, 0.05), ha="center", arrowprops=arrow | {"arrowstyle": "<|-"}
)

axes = bottom.subplot_mosaic("ABE\nCDE", width_ratios=[1, 1, 1.25])
axes["D"].sharex(axes["B"])
axes["D"].sharey(axes["B"])
planes = [*(principal_plane(spaces[name]) for name in pair), *np.split(principal_plane(np.vstack(relative)), 2)]
for name, xy in zip("ACBD", planes, strict=True):
    dots = axes[name].scatter(*xy.T, c=latents.state[:, 0], s=4, lw=0, cmap="viridis", rasterized=True)
    axes[name].scatter(*xy[latents.anchors].T, s=11, facecolors="none", edgecolors="k", linewidths=0.4)
    axes[name].set(xticks=[], yticks=[])
for row in latents.state[:, 0].argsort()[np.linspace(0, len(latents.past) - 1, 9).astype(int)[1:-1]]:
    for (a, b), (one, other) in zip(["AC", "BD"], [planes[:2], planes[2:]], strict=True):
        ends = one[row], other[row], axes[a].transData, axes[b].transData
        bottom.add_artist(ConnectionPatch(*ends, color="0.35", lw=0.6, arrowstyle="-", in_layout=False))
bottom.colorbar(dots, ax=[axes["B"], axes["D"]], label="first channel of the last state", aspect=35)
axes["A"].set(ylabel=label(pair[0]), title="1. absolute: $z$, in its own axes")
axes["C"].set(ylabel=label(pair[1]))
axes["B"].set_title("2. relative: similarity to anchors (○)")
cosines = alignment(*relative, by_row=True).numpy()
axes["E"].hist(cosines, bins=np.linspace(min(0, cosines.min()), 1 + 1e-9, 41), color="0.65")
axes["E"].axvline(cosines.mean(), color="C3", label=rf"mean: $\alpha_{{\cos}}$ = {cosines.mean():.2f}")
axes["E"].set(title="3. alignment", xlabel=r"$\cos(r^{(1)}, r^{(2)})$ of a window", ylabel="windows")
axes["E"].legend(loc="upper left")
study.save_figure(fig, "fig3_overview", runs.query("seed == 0"), f"{label(focus)}: the pair of median alignment")

# %% [markdown]
# ## Figure 4: the number of anchors
#
# Each anchor's column is standardised here, as in the paper's Appendix C, so the level differs from Figure 3's. A
# faint line is one pair of models, and a heavy one the mean over pairs ([notebook 06](06_ablations.ipynb)).

# %% tags=["figure"]
single = study.table("anchors").query("system == @focus")
curves = (
    single.groupby(["a", "b", "K", "anchors"], as_index=False).score.agg(score="mean", sd="std").assign(trained=True)
)
if study.has("tables/anchor_pairs.csv"):
    curves = pd.concat([study.table("anchor_pairs").query("system == @focus"), curves[curves.anchors == "chosen"]])
fig, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.6), sharex=True)
for (kind, trained), own in curves.groupby(["anchors", "trained"]):
    ink = {"shared": "C0" if trained else "0.2", "disjoint": "C1"}.get(kind, "C2")
    style = {"color": ink, "ls": "-" if trained else "--", "lw": 2, "zorder": 3}
    left.plot(own.groupby("K").score.mean(), label=f"{kind} anchors" + ", untrained" * (not trained), **style)
    right.plot(own.groupby("K").sd.median(), **style)
    for ax, column in [(left, "score"), (right, "sd")] * bool(trained):
        ax.plot(own.pivot(index="K", columns=["a", "b"], values=column), color=ink, lw=0.4, alpha=0.2)
left.set(xscale="log", ylabel="alignment: the mean of the draws", title=f"(a) {label(focus)}: the score")
right.set(ylabel="deviation of a single draw", title="(b) how far one draw strays", ylim=(0, None))
ticks = [m for m in (1, 2, 4, 8, 16, 32, 80, 200, 999) if curves.K.max() >= m]
for ax in (left, right):
    ax.axvline(len(latents.anchors), color="0.3", ls=":", lw=1, label=f"the study's {len(latents.anchors)}")
    ax.set(xticks=ticks, xticklabels=ticks, xlabel="number of anchors")
    ax.xaxis.set_minor_locator(NullLocator())
right.legend(*left.get_legend_handles_labels(), loc="upper right", frameon=True, edgecolor="none", framealpha=1)
study.save_figure(fig, "fig4_anchors", single, "each anchor standardised as in Appendix C")

# %% [markdown]
# ## Figure 5: training on the other systems
#
# A line is the mean of a family's runs, geometric for the error; a run that stopped early stays at its best epoch. The
# logistic map has one channel, so the cosine between two states is $\pm 1$, and its sign alternates at every step.

# %% tags=["figure"]
others = [system for system in systems if system != focus] or systems
fig, axes = plots.panels(len(others), columns=4 if len(others) > 6 else 3, size=(3.1, 3))
leaders = runs.model.groupby(runs.model.map(family), sort=False).first()
for ax, system in zip(axes, others, strict=True):
    own, errors = logs(system).assign(error=lambda t: np.log(t.test_mse.clip(1e-30))), {"main": [], "esn": []}
    for name, rows in own.groupby(own.model.map(family), sort=False):
        x, y = (rows.pivot(index="epoch", columns=["model", "seed"], values=c) for c in ("alignment_true", "error"))
        path(ax, xy := np.c_[x.ffill().mean(axis=1), np.exp(y.ffill().mean(axis=1))], leaders[name], lw=1.6)
        errors["esn" if name == "esn" else "main"] += list(xy[:, 1])
    plots.broken_log(ax, errors["main"], [*errors["esn"], baselines(ax, system)])
    parity = system == "logistic_map" and study.method == PAPER_METHOD
    ax.set(title=label(system), xlabel="alignment with the parity" if parity else named(system), ylabel="test MSE")
    ax.xaxis.set_major_locator(MaxNLocator(4))
names = [
    key(label(m) + " family" * (sum(family(m) == f for f in map(family, models)) > 1), "-", colour(m)) for m in leaders
]
plots.model_legend(fig, [], [*names, *KEYS], ncols=7 if len(others) > 2 else 3)
study.save_figure(fig, "fig5_training_paths", runs)

# %% [markdown]
# ## Figure 6: the sweep
#
# Each point is a candidate. A larger one has a higher learning rate; the ESN has none. Most lie near an alignment of 1,
# so the axis is the logarithm of the distance from just above it.

# %% tags=["figure"]
fig, axes = plots.panels(len(systems), columns=4, size=(3, 3))
rates = sweep.get("lr", sweep.val_mse * np.nan)
levels = np.unique(rates.dropna())
areas = dict(zip(levels, np.geomspace(7, 70, len(levels)), strict=True))
for ax, system in zip(axes, systems, strict=True):
    candidates(ax, system, rates.map(areas).fillna(22))
    lost = sweep[sweep.system == system].diverged.sum()
    ax.set_title(label(system) + f" ({lost} diverged)" * bool(lost))
    ax.set_xscale("function", functions=(lambda a: -np.log(np.maximum(1.01 - a, 1e-3)), lambda x: 1.01 - np.exp(-x)))
    ax.xaxis.set_major_locator(FixedLocator([-0.5, 0.4, 0.8, 0.9, 0.97, 1]))
    ax.xaxis.set_major_formatter("{x:g}")
    lowest = min([0.9, *sweep.alignment_true[(sweep.system == system) & ~sweep.diverged]])
    ax.set_xlim(1.01 - 1.3 * (1.01 - lowest), 1.002)
sizes = [key(f"rate {r:g}", marker="o", ms=areas[r] ** 0.5, mew=0) for r in levels[:: max(1, (len(levels) - 1) // 2)]]
plots.model_legend(fig, models, sizes, ncols=7 if len(systems) > 3 else 4)
study.save_figure(fig, "fig6_sweep", runs, "the sweep has one seed of its own")

# %% [markdown]
# ## Figure 7: test errors
#
# A dot is a seed, and a dash the median. A diverged run is a red cross, at the error of its best epoch.

# %% tags=["figure"]
fig, axes = plots.panels(len(systems), columns=4, size=(2.7, 3.5))
for ax, system in zip(axes, systems, strict=True):
    own = runs[runs.system == system]
    (main, esn), first = errors_of(own, system, "test_mse"), own.iloc[0]
    for model, rows in own.groupby("model"):
        x = models.index(model) + 0.5 * ((rows.seed + 0.5) / len(rows) - 0.5)
        ax.plot(x[~rows.diverged], rows.test_mse[~rows.diverged], marker(model), color=colour(model), ms=3.5)
        ax.plot(x[rows.diverged], rows.test_mse[rows.diverged], "x", color="red")
    ax.plot(own.test_mse.mask(own.diverged).groupby(own.model).median()[models].to_numpy(), "k_", ms=10, mew=0.9)
    ax.axhline(first.persistence_mse, color="0.3", ls=":")
    ax.axhline(first.linear_mse, color="0.3", ls="-.", lw=0.9)
    plots.broken_log(ax, [*main, first.persistence_mse], [*esn, first.linear_mse])
    ax.grid(axis="y", color="0.9")
    ax.set(title=label(system), ylabel="test MSE")
    ax.set_xticks(range(len(models)), map(label, models), rotation=90)
keys = [key("median", marker="_", ms=10, color="k"), key("persistence", ":"), KEYS[-1]]
plots.model_legend(fig, [], keys + [key("diverged", color="red", marker="x")] * bool(runs.diverged.any()))
study.save_figure(fig, "fig7_test_errors", runs)

# %% [markdown]
# ## Figure 8: the logistic map
#
# Its heatmap, beside that of the same networks before training. A study without it shows its last system here.

# %% tags=["figure"]
system = "logistic_map" if "logistic_map" in systems else systems[-1]
twins = {name: cells(system, c) for name, c in {"trained": "score", "untrained": "untrained"}.items() if c in scores}
fig, axes = plt.subplots(1, len(twins), figsize=(2 + 4.4 * len(twins), 5.6), sharey=True, squeeze=False)
for ax, (name, table) in zip(axes[0], twins.items(), strict=True):
    plots.alignment_map(ax, table, pd.concat(twins).stack(), numbers=True)
    ax.set_title(f"{label(system)}, {name}")
plots.alignment_bar(ax)
study.save_figure(fig, "fig8_logistic_map", runs, "diagonal: between seeds")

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
