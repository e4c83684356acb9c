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
#     - fig8_alignment_map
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
# Under each figure stands what the paper reads from its own, and what ours shows. Those sentences give plain means;
# [notebook 08](claims/08_claims.ipynb) tests the paper's claims with intervals. A family of models has one hue, and a
# propagator one shade and marker; where one line stands for a family, it has the middle shade.
#
# Each figure is a function whose arguments name tables of notebooks 03 to 06, so nothing here trains. If a table is
# missing or out of date, a line says so and the other figures are still drawn. The drawing code is folded: click on a
# cell to open it.
#
# [The answer](#The-answer) is at the end.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import textwrap
from collections.abc import Mapping, Sequence
from itertools import combinations, groupby

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import FuncNorm, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.gridspec import SubplotSpec
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionPatch
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator
from torch import Tensor

from relalign import relative
from relalign.models import family
from relalign.study import Study, plots
from relalign.study.answers import FAMILY_NAMES, listing, name_of, networks_of, one_system
from relalign.study.latents import Latents

study = Study(profile, out, changes)
print(study)

# %% [markdown]
# ## Figure 1: trajectories, embeddings and alignment
#
# Each column is a system. Row 1 shows its training trajectories. The limit cycle's start far outside their small cycle,
# and Hopf's slow down so much near the origin that they seem to have one.


# %% tags=["figure"]
def of_system(table: pd.DataFrame, system: str) -> pd.DataFrame:
    return table[table.system == system]


def bare_axes(figure: Figure, place: SubplotSpec, in_3d: bool = False) -> Axes:
    """A square panel without ticks, for a picture whose units mean nothing."""
    ax = figure.add_subplot(place, projection="3d" if in_3d else None)
    ax.set(xticks=[], yticks=[])
    if in_3d:
        ax.set_zticks([])
        ax.set_box_aspect(None, zoom=1.12)
        ax.margins(0)
    else:
        ax.set_box_aspect(1)
        ax.spines[:].set_visible(False)
    return ax


def trajectory_panel(figure: Figure, place: SubplotSpec, states: pd.DataFrame) -> Axes:
    """One system's trajectories in up to three channels. A single channel is drawn against time."""
    channels = [name for name in ("x0", "x1", "x2") if name in states and states[name].notna().any()]
    coordinates = channels if len(channels) > 1 else ["step", *channels]
    ax = bare_axes(figure, place, in_3d=len(channels) == 3)
    for number, trajectory in states.groupby("trajectory"):
        grey = 0.7 * number / (states.trajectory.max() + 1)
        ax.plot(*trajectory[coordinates].to_numpy().T, color=str(grey), linewidth=0.4)
    return ax


# %% [markdown]
# Rows 2 and 3 follow up to three test trajectories through one model of each family; the table `embeddings` of
# [notebook 05](05_alignment.ipynb) has them all. Where models agree, their lines lie together in row 3.


# %% tags=["figure"]
def first_of_each_family(models: Sequence[str]) -> list[str]:
    first_members = {}
    for model in models:
        first_members.setdefault(family(model), model)
    return list(first_members.values())


def family_colour(model: str) -> str:
    """The middle shade of its family's hue, since thin lines in the darkest shades look alike."""
    middle_shades = {"mlp": "koopman_mlp", "gru": "koopman_gru", "transformer": "koopman_transformer"}
    return plots.colour(middle_shades.get(family(model), model))


def models_to_follow(models: Sequence[str]) -> dict[str, str]:
    """The colour of each model that is drawn: all of up to four, and otherwise the first of each family."""
    if len(models) <= 4:
        return {model: plots.colour(model) for model in models}
    return {model: family_colour(model) for model in first_of_each_family(models)}


# %% tags=["figure"]
def untangled(points: pd.DataFrame) -> pd.DataFrame:
    """One system's embeddings, cut down to the first trajectory if their paths cross the picture many times."""
    paths = points[points.space == "relative"].dropna(subset="trajectory")
    if paths.empty:
        return points
    steps = paths.groupby(["model", "trajectory"])[["c1", "c2"]].diff()
    length_per_model = np.hypot(steps.c1, steps.c2).sum() / paths.model.nunique()
    if length_per_model > 6 * np.ptp(paths.c1):
        return points[points.trajectory == paths.trajectory.min()]
    return points


def embedding_panel(ax: Axes, points: pd.DataFrame, colours: Mapping[str, str]) -> None:
    """A line for each model and trajectory. Points that lie on no trajectory are dots."""
    for (model, trajectory), path in points.groupby(["model", "trajectory"], sort=False, dropna=False):
        if pd.isna(trajectory):
            ax.plot(path.c1, path.c2, ".", color=colours[model], markersize=1.5)
        else:
            ax.plot(path.c1, path.c2, color=colours[model], linewidth=1)


def embedding_keys(points: pd.DataFrame, colours: Mapping[str, str]) -> list[Line2D]:
    style = {"ls": "-", "linewidth": 2} if points.trajectory.notna().any() else {"marker": "."}
    return [plots.key(plots.label(model), color=colour, **style) for model, colour in colours.items()]


# %% [markdown]
# Row 4 has the alignment of every two models, with the families outlined. A diagonal compares seeds of one model. Many
# scores lie above 0.9, so colour is linear in $\sqrt{1 - \text{alignment}}$. That spreads them out, and still leaves
# about a third of the colours for scores from 0.5 to 0.8. The heatmaps of a figure share one scale. For another metric
# than the cosine, it is linear.


# %% tags=["figure"]
def alignment_matrix(scores: pd.DataFrame, models: Sequence[str], column: str = "score") -> pd.DataFrame:
    """One system's rows of the table `alignment`, as models against models."""
    return scores.pivot(index="a", columns="b", values=column).reindex(index=models, columns=models)


def alignment_scale(scores: pd.Series, metric: str = "cosine") -> Normalize:
    """The colour scale from the lowest of the scores to 1."""
    if metric != "cosine":
        return plots.score_scale(scores)

    def to_colour(alignment: np.ndarray) -> np.ndarray:
        return -np.sqrt(np.maximum(1 - alignment, 0))

    def from_colour(position: np.ndarray) -> np.ndarray:
        return 1 - position**2

    return FuncNorm((to_colour, from_colour), vmin=min([0.9, *scores.dropna()]), vmax=1)


def alignment_panel(ax: Axes, matrix: pd.DataFrame, scale: Normalize, numbers: bool = False) -> QuadMesh:
    cells = plots.heatmap(ax, matrix, numbers, norm=scale)
    corner = 0
    for _, members in groupby(matrix.index, family):
        size = len(list(members))
        ax.add_patch(plt.Rectangle((corner, corner), size, size, fill=False, linewidth=0.9, clip_on=False))
        corner += size
    return cells


def alignment_colour_bar(cells: QuadMesh, name: str) -> None:
    """The colour bar, to the right of a heatmap."""
    ticks = None
    label = textwrap.fill(name, 20)
    if isinstance(cells.norm, FuncNorm):
        ticks = [tick for tick in (-0.5, 0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1) if tick >= cells.norm.vmin]
        label += "\n(nonlinear scale)"
    place = cells.axes.inset_axes((1.05, 0, 0.05, 1))
    cells.figure.colorbar(cells, cax=place, ticks=ticks, format="%g", label=label)


# %% [markdown]
# As in the paper, the logistic map has Figure 8 to itself. The chaotic pendulum is in the table `alignment`.

# %% tags=["figure"]
ROW_NAMES = ["training\ntrajectories", "absolute\nembeddings", "relative\nembeddings"]


def draw_alignment(
    runs: pd.DataFrame, alignment: pd.DataFrame, embeddings: pd.DataFrame, trajectories: pd.DataFrame
) -> Figure:
    models = list(runs.model.unique())
    systems = list(runs.system.unique())
    systems = [system for system in systems if system not in ("logistic_map", "double_pendulum_chaotic")] or systems
    embeddings = embeddings[embeddings.system.isin(systems)]
    colours = models_to_follow(embeddings.model.unique())
    embeddings = embeddings[embeddings.model.isin(colours)]

    figure = plt.figure(figsize=(max(6, 1.6 * len(systems) + 1.8), 8.4))
    grid = figure.add_gridspec(4, len(systems))
    scale = alignment_scale(alignment.score[alignment.system.isin(systems)], study.method.metric)
    for column, system in enumerate(systems):
        panels = [trajectory_panel(figure, grid[0, column], of_system(trajectories, system))]
        panels[0].set_title(plots.wrap(plots.label(system), 18))

        points = untangled(of_system(embeddings, system))
        for row, space in [(1, "absolute"), (2, "relative")]:
            panels.append(bare_axes(figure, grid[row, column]))
            embedding_panel(panels[row], points[points.space == space], colours)

        matrix = alignment_matrix(of_system(alignment, system), models)
        cells = alignment_panel(figure.add_subplot(grid[3, column]), matrix, scale)
        cells.axes.tick_params(labelleft=column == 0, labelsize=plots.font_size(7))
        if column == 0:
            for ax, name in zip(panels, ROW_NAMES, strict=True):
                size = plots.font_size(10)
                ax.annotate(name, (-0.06, 0.5), xycoords="axes fraction", ha="right", va="center", fontsize=size)

    alignment_colour_bar(cells, study.score_name)
    plots.model_legend(figure, [], embedding_keys(embeddings, colours), title="rows 2 and 3, seed 0")
    return figure


study.figure("fig1_alignment", draw_alignment)

# %% [markdown]
# **In the paper,** the relative embeddings of different models lie closer together than the absolute ones. MLPs form a
# cluster, and so do RNNs (the GRU family), while transformers, and on some systems the ESN, align less with the others.


# %% tags=["answer"]
def by_family(values: pd.Series, models: pd.Series) -> str:
    """Such as "0.81 for MLPs and 0.90 for RNNs"."""
    means = values.groupby(models.map(family), sort=False).mean().dropna()
    phrases = [f"{mean:.2f} for {FAMILY_NAMES.get(name, name)}" for name, mean in means.items()]
    return listing(phrases or [np.nan])


def on_the_families(alignment: pd.DataFrame) -> list[str]:
    pairs = alignment[alignment.a != alignment.b]
    within = pairs[pairs.a.map(family) == pairs.b.map(family)]
    across = pairs.drop(within.index)
    return [
        f"Here, over all systems, the mean {study.score_name} within a family is {by_family(within.score, within.a)}.",
        f"With the models of other families it is {by_family(across.score, across.a)}.",
    ]


study.conclude(on_the_families)

# %% [markdown]
# ## Figure 2: alignment and error
#
# The ESN and the linear forecast can have errors that are many decades below all others. So that the others stay
# readable, the error axis of Figures 2 and 5 to 7 squeezes that gap into a grey strip.


# %% tags=["figure"]
def decades(errors: Sequence[float]) -> np.ndarray:
    """The base-10 logarithms of the errors that have one."""
    errors = np.array(errors, dtype=float)
    return np.log10(errors[np.isfinite(errors) & (errors > 0)])


def error_axis(ax: Axes, main_errors: Sequence[float], other_errors: Sequence[float]) -> None:
    """A logarithmic y axis. If some of the other errors lie far below the main ones, that part is squeezed."""
    main = decades(main_errors)
    everything = [*main, *decades(other_errors)]
    low = min(everything, default=0) - 0.3
    high = max(everything, default=0) + 0.3
    cut = main.min() - 0.3 if len(main) else low

    strip_height = 0.25 * (high - cut)  # in decades of the main part
    if strip_height > 0.6 * (cut - low):  # squeezing would gain little room
        ax.set(yscale="log", ylim=(10**low, 10**high))
    else:
        squeeze_below(ax, cut, low, high, factor=strip_height / (cut - low))


def squeeze_below(ax: Axes, cut: float, low: float, high: float, factor: float) -> None:
    """A y axis from 10**low to 10**high, on which a decade below 10**cut has `factor` times the usual height."""

    def bend(y: np.ndarray, power: float) -> np.ndarray:
        return np.where(y < 10**cut, 10**cut * (np.abs(y) / 10**cut) ** power, y)

    ax.set_yscale("functionlog", functions=(lambda y: bend(y, factor), lambda y: bend(y, 1 / factor)))

    strip_ticks = np.unique(np.round([low + 0.3, (low + 0.3 + cut) / 2]))
    strip_ticks = strip_ticks[strip_ticks < cut - 0.2 * (cut - low)]  # clear of the ticks above the strip
    ax.set_yticks(10 ** np.concatenate([strip_ticks, np.arange(np.ceil(cut), high)]))
    ax.minorticks_off()

    bottom = 10 ** (low - 0.15 * (cut - low))
    ax.set_ylim(bottom, 10**high)
    ax.axhspan(bottom, 10**cut, color="0.94", linewidth=0, zorder=0)
    slash = {"marker": [(-1, -0.4), (1, 0.4)], "markersize": 10, "markeredgewidth": 0.9, "color": "black"}
    ax.plot(0, 10**cut, transform=ax.get_yaxis_transform(), clip_on=False, scalex=False, **slash)


def esn_apart(table: pd.DataFrame, column: str) -> tuple[list[float], list[float]]:
    """The errors of the models that are trained by gradient descent, and those of the ESN."""
    is_esn = table.model == "esn"
    return list(table[column][~is_esn]), list(table[column][is_esn])


# %% [markdown]
# In (a) each line is one seed, from the untrained network (an open circle) to the epoch that was kept. A
# measurement other than the latent is known only at those two ends, which a dotted line joins.


# %% tags=["figure"]
def alignment_label(system: str) -> str:
    return textwrap.fill(f"{study.score_name} with {study.reference_name(system)}", 36)


def kept_epochs(runs: pd.DataFrame, history: pd.DataFrame) -> pd.DataFrame:
    """The rows of `history` up to the epoch that was kept, for those of the runs that did not diverge."""
    best_epochs = runs[~runs.diverged][["system", "model", "seed", "best_epoch"]]
    epochs = history.merge(best_epochs, on=["system", "model", "seed"])
    return epochs[epochs.epoch <= epochs.best_epoch].dropna(subset="alignment_true")


def training_path(ax: Axes, epochs: pd.DataFrame, model: str, colour: str, linewidth: float) -> None:
    """Test error against alignment, epoch by epoch. A single step, as the ESN takes, is dotted."""
    points = epochs[["alignment_true", "test_mse"]].to_numpy(float)
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) == 0:
        return
    ax.plot(*points.T, ":" if len(points) == 2 else "-", color=colour, linewidth=linewidth, alpha=0.6)
    ax.plot(*points[0], "o", color=colour, markerfacecolor="white", markersize=3.5, markeredgewidth=0.8)
    white_edge = {"markeredgecolor": "white", "markeredgewidth": 0.3}
    ax.plot(*points[-1], plots.marker(model), color=colour, markersize=5.5, zorder=3, **white_edge)


def finish_training_panel(ax: Axes, runs: pd.DataFrame, paths: pd.DataFrame) -> None:
    """Add the baselines and the axes to the paths of one system's runs."""
    baselines = runs.iloc[0]
    ax.axhline(baselines.untrained_mse, color="0.3", linestyle="--", linewidth=0.9)
    ax.axhline(baselines.linear_mse, color="0.3", linestyle="-.", linewidth=0.9)
    main_errors, esn_errors = esn_apart(paths, "test_mse")
    error_axis(ax, main_errors, [*esn_errors, baselines.linear_mse])
    ax.set(xlabel=alignment_label(baselines.system), ylabel="test MSE")


def training_panel(ax: Axes, runs: pd.DataFrame, history: pd.DataFrame) -> None:
    """A path for each of one system's runs."""
    epochs = kept_epochs(runs, history)
    for (model, _), path in epochs.groupby(["model", "seed"], sort=False):
        training_path(ax, path, model, plots.colour(model), linewidth=0.7)
    finish_training_panel(ax, runs, epochs)


def training_keys() -> list[Line2D]:
    start = plots.key("untrained", marker="o", markerfacecolor="white")
    return [start, plots.key("untrained error", "--"), plots.key("linear forecast", "-.")]


# %% [markdown]
# In (b) each point is a candidate of the sweep. Panel (c) has the rank correlation of alignment and error within each
# model's candidates, if there are eight or more; the paper's claim is that it is negative.


# %% tags=["figure"]
def scatter_models(ax: Axes, table: pd.DataFrame, x: str, y: str, **style: object) -> None:
    """A point for each row, in the colour and the marker of its model."""
    if table[[x, y]].dropna().empty:
        return
    colours = {model: plots.colour(model) for model in table.model}
    markers = {model: plots.marker(model) for model in table.model}
    by_model = {"hue": "model", "palette": colours, "style": "model", "markers": markers}
    sns.scatterplot(table, x=x, y=y, legend=False, linewidth=0.3, ax=ax, **by_model, **style)


def sweep_panel(ax: Axes, sweep: pd.DataFrame, system: str, areas: Mapping[float, float]) -> None:
    """The candidates that did not diverge. `areas` gives the size of a point by its learning rate."""
    candidates = of_system(sweep[~sweep.diverged], system).dropna(subset=["alignment_true", "val_mse"])
    if candidates.empty:  # as in a study that starts from the published weights
        ax.text(0.5, 0.5, "no candidate has a score", ha="center", transform=ax.transAxes)
        ax.set_axis_off()
        return
    sizes = [areas.get(rate, 22) for rate in learning_rates(candidates)]
    scatter_models(ax, candidates, "alignment_true", "val_mse", s=sizes, alpha=0.85)
    error_axis(ax, *esn_apart(candidates, "val_mse"))
    ax.set(xlabel=alignment_label(system), ylabel="validation MSE")


def learning_rates(sweep: pd.DataFrame) -> pd.Series:
    """NaN for a model that has none. A sweep of the ESN alone lacks the column."""
    return sweep.reindex(columns=["lr"]).lr


def rank_correlations(sweep: pd.DataFrame, models: Sequence[str]) -> pd.Series:
    """For each model, Spearman's correlation of alignment and error over its candidates. NaN for under eight."""
    correlations = pd.Series(np.nan, index=models)
    for model, candidates in sweep[~sweep.diverged].groupby("model"):
        correlations[model] = candidates[["alignment_true", "val_mse"]].corr("spearman", min_periods=8).iloc[0, 1]
    return correlations


def correlation_panel(ax: Axes, correlations: pd.Series) -> None:
    models = correlations.index
    ax.barh(models.map(plots.label), correlations.fillna(0), height=0.65, color=models.map(plots.colour))
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set(xlim=(-1, 1), ylim=(len(models) - 0.5, -0.5), xlabel="rank correlation")


# %% tags=["figure"]
def draw_alignment_and_error(runs: pd.DataFrame, history: pd.DataFrame, sweep: pd.DataFrame) -> Figure:
    models = list(runs.model.unique())
    correlations = rank_correlations(of_system(sweep, study.focus), models)
    has_correlations = correlations.count() >= min(3, len(models))
    widths = [2, 2, 1] if has_correlations else [2, 2]

    figure, axes = plt.subplots(1, len(widths), figsize=(11, 4.8), width_ratios=widths)
    training_panel(axes[0], of_system(runs, study.focus), history)
    axes[0].set_title(f"(a) {plots.label(study.focus)}: during training")
    sweep_panel(axes[1], sweep, study.focus, areas={})
    axes[1].set_title("(b) the candidates of the sweep")
    if has_correlations:
        correlation_panel(axes[2], correlations)
        axes[2].set_title("(c) within a model")
    plots.model_legend(figure, models, training_keys(), ncols=7)
    return figure


study.figure("fig2_alignment_and_error", draw_alignment_and_error)

# %% [markdown]
# **In the paper,** on Lorenz, RNNs start well aligned with the true system and stay so, MLPs start lower and rise, and
# transformers are lower and vary more. Better aligned models generally have lower errors.


# %% tags=["answer"]
def error_correlation(runs: pd.DataFrame) -> float:
    """The rank correlation of alignment and error over the models of one system, as a mean over seeds."""
    by_seed = runs[~runs.diverged].groupby("seed")[["alignment_true", "test_mse"]]
    correlations = [rows.corr("spearman", min_periods=4).iloc[0, 1] for _, rows in by_seed]
    return pd.Series(correlations, dtype=float).mean()


def on_training(runs: pd.DataFrame) -> list[str]:
    system, runs = one_system(runs, study.focus)
    networks = networks_of(runs)
    return [
        f"Here, on {system}, the {study.score_name} with {study.reference_name()} starts at "
        f"{by_family(networks.alignment_untrained, networks.model)}, and ends at "
        f"{by_family(networks.alignment_true, networks.model)}.",
        f"Over the trained models, its rank correlation with the error is {error_correlation(runs):z.2f}; "
        f"the paper's reading needs a negative one.",
    ]


study.conclude(on_training)

# %% [markdown]
# ## Figure 3: the method at a glance
#
# The top row is a forecaster, between the past and the future of one window.

# %% tags=["figure"]
FORECASTER_PARTS = {1.6: r"encoder $\phi$", 3.75: "$z$", 5.9: r"propagator $\mathcal{P}$", 8.5: r"decoder $\psi$"}
ARROW_SPANS = [(0, 0.7), (2.55, 3.4), (4.1, 4.75), (7.05, 7.6), (9.45, 10)]  # both by place, on an axis from 0 to 10


def forecaster_diagram(ax: Axes) -> None:
    ax.set(xlim=(0, 10), ylim=(0, 1))
    ax.set_axis_off()
    for x, text in FORECASTER_PARTS.items():
        box = {"boxstyle": "round,pad=0.6", "facecolor": "#fdf0b8" if text == "$z$" else "0.93", "edgecolor": "0.3"}
        ax.text(x, 0.62, text, ha="center", va="center", bbox=box, fontsize=plots.font_size(10))

    pen = {"color": "0.2", "linewidth": 1.2}
    for start, end in ARROW_SPANS:
        ax.annotate("", (end, 0.62), (start, 0.62), arrowprops={"arrowstyle": "-|>", **pen})
    ax.annotate(
        "many windows' latents", (3.75, 0.44), (3.75, 0.05), ha="center", arrowprops={"arrowstyle": "<|-", **pen}
    )


def forecaster_row(row: SubFigure, trajectory: np.ndarray, L: int, H: int) -> None:
    past, diagram, future = row.subplots(1, 3, width_ratios=[1, 3.2, 0.7])
    past.plot(trajectory[:L, :3], color="0.3", linewidth=1)
    past.set(title=f"past: L = {L} states", xticks=[], yticks=[])
    forecaster_diagram(diagram)
    future.plot(trajectory[L : L + H, :3], color="0.3", linewidth=1)
    future.set(title=f"future: H = {H}", xticks=[], yticks=[])
    future.sharey(past)


# %% [markdown]
# The clouds below it are the latents of the two models whose alignment is the median of all pairs. Grey lines join a
# few windows in one model to the same windows in the other. This figure and the next always show the paper's cosine,
# even if the study has another metric.


# %% tags=["figure"]
def median_pair(latents: Latents) -> dict[str, np.ndarray]:
    """By name, the two latent spaces of seed 0 whose alignment is the median of all pairs."""
    spaces = {model: z for (model, seed), z in latents.trained.items() if seed == 0}
    if len(spaces) < 2:
        spaces["true state"] = latents.state
        spaces["raw window"] = latents.past.reshape(len(latents.past), -1)
    scorer = study.scorer(latents, metric="cosine")
    scores = pd.DataFrame(scorer.matrix(spaces.values()), index=list(spaces), columns=list(spaces))
    pairs = sorted(combinations(spaces, 2), key=lambda pair: scores.loc[pair])
    return {name: spaces[name] for name in pairs[len(pairs) // 2]}


def cloud_column(axes: Sequence[Axes], planes: Sequence[np.ndarray], latents: Latents) -> None:
    """Two models' (N, 2) pictures of the same windows, one above the other, joined at seven of the windows."""
    first_channel = latents.state[:, 0]
    for ax, plane in zip(axes, planes, strict=True):
        plots.cloud(ax, plane, first_channel, latents.anchors)

    evenly_spaced = np.linspace(0, len(first_channel) - 1, 9).astype(int)[1:-1]
    for window in first_channel.argsort()[evenly_spaced]:
        ends = (planes[0][window], planes[1][window], axes[0].transData, axes[1].transData)
        axes[0].figure.add_artist(ConnectionPatch(*ends, color="0.35", linewidth=0.6, in_layout=False))


def cosine_panel(ax: Axes, r1: Tensor, r2: Tensor) -> None:
    cosines = relative.alignment(r1, r2, by_row=True).numpy()
    ax.hist(cosines, bins=np.linspace(min(0, cosines.min()), 1 + 1e-9, 41), color="0.65")
    ax.axvline(cosines.mean(), color="C3", label=rf"mean: $\alpha_{{\cos}}$ = {cosines.mean():.2f}")
    ax.set(title="3. alignment", xlabel=r"$\cos(r^{(1)}, r^{(2)})$ of a window", ylabel="windows")
    ax.legend(loc="upper left")


# %% tags=["figure"]
def method_row(row: SubFigure, latents: Latents) -> None:
    (name1, z1), (name2, z2) = median_pair(latents).items()
    scorer = study.scorer(latents)
    r1, r2 = scorer.embed(z1), scorer.embed(z2)
    axes = row.subplot_mosaic([["z1", "r1", "cosines"], ["z2", "r2", "cosines"]], width_ratios=[1, 1, 1.25])

    cloud_column([axes["z1"], axes["z2"]], [plots.principal_plane(z1), plots.principal_plane(z2)], latents)
    axes["z1"].set(ylabel=plots.label(name1), title=plots.wrap("1. absolute: $z$, in its own axes", 32))
    axes["z2"].set(ylabel=plots.label(name2))

    relative_axes = [axes["r1"], axes["r2"]]
    axes["r2"].sharex(axes["r1"])
    axes["r2"].sharey(axes["r1"])
    cloud_column(relative_axes, np.split(plots.principal_plane(np.vstack([r1, r2])), 2), latents)
    axes["r1"].set_title(plots.wrap("2. relative: similarity to anchors (○)", 32))
    row.colorbar(axes["r1"].collections[0], ax=relative_axes, label="first channel of the last state", aspect=35)

    cosine_panel(axes["cosines"], r1, r2)


def draw_overview(runs: pd.DataFrame, latents: Mapping[str, Latents]) -> Figure:
    in_focus = latents[study.focus]
    figure = plt.figure(figsize=(9.5, 6.2))
    top, bottom = figure.subfigures(2, 1, height_ratios=[1, 2.7])
    forecaster_row(top, in_focus.trajectories[0], runs.L.iloc[0], runs.H.iloc[0])
    method_row(bottom, in_focus)
    plots.note(figure, f"{plots.label(study.focus)}, seed 0: the pair of median alignment")
    return figure


study.figure("fig3_overview", draw_overview, by_cosine=True, on_any_system=True)

# %% [markdown]
# **In the paper,** this figure is an overview of the method, and reports no result. Ours draws the same steps from two
# trained models.

# %% [markdown]
# ## Figure 4: the number of anchors
#
# Each anchor's column is standardised here, as in the paper's Appendix C, so the level differs from Figure 3's. A faint
# line is one pair of models. A heavy one is the mean over pairs in (a), and their median in (b)
# ([notebook 06](06_ablations.ipynb)). Two disjoint sets of anchors need twice as many windows, so that line ends
# sooner.

# %% tags=["figure"]
ANCHOR_CURVES = {  # by the kind of anchors, and whether the models are trained
    ("shared", True): {"label": "shared anchors", "color": "C0"},
    ("disjoint", True): {"label": "disjoint anchors", "color": "C1"},
    ("chosen", True): {"label": "chosen anchors", "color": "C2"},
    ("shared", False): {"label": "shared anchors, untrained", "color": "0.2", "linestyle": "--"},
}


def anchor_panel(ax: Axes, curves: pd.DataFrame, column: str, over_pairs: str) -> None:
    """A column against the number of anchors. `over_pairs` is the statistic of the heavy lines."""
    for (kind, trained), style in ANCHOR_CURVES.items():
        rows = curves[(curves.anchors == kind) & (curves.trained == trained)]
        if rows.empty:
            continue
        ax.plot(rows.groupby("K")[column].agg(over_pairs), linewidth=2, zorder=3, **style)
        if trained:
            by_pair = rows.pivot(index="K", columns=["a", "b"], values=column)
            ax.plot(by_pair, color=style["color"], linewidth=0.4, alpha=0.2)

    m = study.settings.anchors
    ax.axvline(m, color="0.3", linestyle=":", linewidth=1, label=f"the study's {m}")
    ticks = [tick for tick in (1, 2, 4, 8, 16, 32, 80, 200, 999) if tick <= curves.K.max()]
    ax.set(xscale="log", xlabel="number of anchors")
    ax.set_xticks(ticks, ticks)
    ax.xaxis.set_minor_locator(NullLocator())


def draw_anchor_curves(anchor_pairs: pd.DataFrame, anchors: pd.DataFrame) -> Figure:
    system = study.focus if study.focus in set(anchor_pairs.system) else anchor_pairs.system.iloc[0]
    at_random = anchor_pairs[anchor_pairs.anchors != "chosen"]
    # A method's own rule for anchors is scored on one pair of models, and has a single draw.
    chosen = anchors[anchors.anchors == "chosen"].assign(trained=True)
    curves = of_system(pd.concat([at_random, chosen]), system)

    figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3.6))
    anchor_panel(left, curves, "score", over_pairs="mean")
    left.set(title=f"(a) {plots.label(system)}: the score", ylabel="alignment: the mean of the draws")
    anchor_panel(right, curves, "sd", over_pairs="median")
    right.set(title="(b) how far one draw strays", ylabel="standard deviation of a single draw", ylim=(0, None))
    right.legend(loc="upper right", frameon=True, edgecolor="none", framealpha=1)
    plots.note(figure, "each anchor standardised as in Appendix C")
    return figure


study.figure("fig4_anchors", draw_anchor_curves, by_cosine=True, on_any_system=True)

# %% [markdown]
# **In the paper,** the score is stable from 16 anchors on, and disjoint anchors bring it near zero.


# %% tags=["answer"]
def on_the_anchors(anchor_pairs: pd.DataFrame) -> list[str]:
    _, pairs = one_system(anchor_pairs[anchor_pairs.trained], study.focus)
    shared = pairs[pairs.anchors == "shared"]
    with_16 = shared[shared.K == 16]
    with_most = shared[shared.K.max() == shared.K]
    disjoint = pairs[(pairs.anchors == "disjoint") & (pairs.K == 16)]
    return [
        f"Here the mean score is {with_16.score.mean():.2f} with 16 anchors, give or take {with_16.sd.median():.2f} "
        f"for one draw, and {with_most.score.mean():.2f} with {shared.K.max()}.",
        f"With two disjoint sets of 16 it is {disjoint.score.mean():z.2f}.",
    ]


study.conclude(on_the_anchors)

# %% [markdown]
# ## Figure 5: training on the other systems
#
# A line is the mean of a family's runs, geometric for the error; a run that stopped early stays at its best epoch. The
# logistic map has one channel, so the cosine between two states is $\pm 1$, and its sign alternates at every step. All
# that is left of its true system is that sign, the *parity*.


# %% tags=["figure"]
def mean_path(epochs: pd.DataFrame) -> pd.DataFrame:
    """For each epoch, the mean alignment and the geometric mean of the test error over some runs."""
    alignments = epochs.pivot(index="epoch", columns=["model", "seed"], values="alignment_true").ffill()
    errors = epochs.pivot(index="epoch", columns=["model", "seed"], values="test_mse").ffill()
    log_errors = np.log(errors.clip(lower=1e-30))
    return pd.DataFrame({"alignment_true": alignments.mean(axis=1), "test_mse": np.exp(log_errors.mean(axis=1))})


def family_panel(ax: Axes, runs: pd.DataFrame, history: pd.DataFrame) -> None:
    """A path for each family on one system."""
    epochs = kept_epochs(runs, history)
    if epochs.groupby(["model", "seed"]).size().max() == 2:  # each run is scored only at its two ends, so average those
        epochs = epochs.assign(epoch=epochs.epoch.clip(upper=1))
    paths = []
    for model in first_of_each_family(runs.model):
        path = mean_path(epochs[epochs.model.map(family) == family(model)])
        training_path(ax, path, model, family_colour(model), linewidth=1.6)
        paths.append(path.assign(model=model))
    finish_training_panel(ax, runs, pd.concat(paths, ignore_index=True))
    ax.xaxis.set_major_locator(MaxNLocator(4))


def family_keys(models: Sequence[str]) -> list[Line2D]:
    families = [family(model) for model in models]
    keys = []
    for model in first_of_each_family(models):
        is_alone = families.count(family(model)) == 1
        name = plots.label(model) if is_alone else f"{plots.label(model)} family"
        keys.append(plots.key(name, "-", family_colour(model)))
    return keys


def draw_training_paths(runs: pd.DataFrame, history: pd.DataFrame) -> Figure:
    systems = [system for system in runs.system.unique() if system != study.focus] or [study.focus]
    figure, axes = plots.panels(len(systems), columns=4 if len(systems) > 6 else 3, size=(3.1, 3))
    for ax, system in zip(axes, systems, strict=True):
        family_panel(ax, of_system(runs, system), history)
        ax.set_title(plots.label(system))
        if system == "logistic_map" and study.method == relative.PAPER_METHOD:
            ax.set_xlabel("alignment with the parity")
    keys = family_keys(runs.model.unique()) + training_keys()
    plots.model_legend(figure, [], keys, ncols=7 if len(systems) > 2 else 3)
    return figure


study.figure("fig5_training_paths", draw_training_paths)

# %% [markdown]
# **In the paper,** this figure repeats Figure 2a for the other systems, and no claim is drawn from it.


# %% tags=["answer"]
def on_the_other_systems(runs: pd.DataFrame) -> list[str]:
    networks = networks_of(runs)
    rise = (networks.alignment_true - networks.alignment_untrained).groupby(networks.system).mean()
    return [
        f"Here training raises the networks' mean {study.score_name} with the true system on {(rise > 0).sum()} of "
        f"{len(rise)} systems; the changes run from {rise.min():+z.2f} to {rise.max():+z.2f}."
    ]


study.conclude(on_the_other_systems)

# %% [markdown]
# ## Figure 6: the sweep
#
# Each point is a candidate. A larger one has a higher learning rate; the ESN has none. Most lie near an alignment of 1,
# so the axis is linear in $-\log(1.01 - \text{alignment})$.


# %% tags=["figure"]
def stretch_near_one(ax: Axes, alignments: pd.Series) -> None:
    """Make the x axis linear in -log(1.01 - alignment)."""

    def to_position(alignment: np.ndarray) -> np.ndarray:
        return -np.log(np.maximum(1.01 - alignment, 1e-3))

    def from_position(position: np.ndarray) -> np.ndarray:
        return 1.01 - np.exp(-position)

    ax.set_xscale("function", functions=(to_position, from_position))
    ax.xaxis.set_major_locator(FixedLocator([-0.5, 0.4, 0.8, 0.9, 0.97, 1]))
    ax.xaxis.set_major_formatter("{x:g}")
    lowest = min([0.9, *alignments.dropna()])
    ax.set_xlim(1.01 - 1.3 * (1.01 - lowest), 1.002)


def draw_sweep(runs: pd.DataFrame, sweep: pd.DataFrame) -> Figure:
    systems = list(runs.system.unique())
    rates = np.unique(learning_rates(sweep).dropna())
    areas = dict(zip(rates, np.geomspace(7, 70, len(rates)), strict=True))

    figure, axes = plots.panels(len(systems), columns=4, size=(3, 3))
    for ax, system in zip(axes, systems, strict=True):
        sweep_panel(ax, sweep, system, areas)
        candidates = of_system(sweep, system)
        if study.method.metric == "cosine":  # another metric has a range of its own
            stretch_near_one(ax, candidates.alignment_true[~candidates.diverged])
        title = plots.label(system)
        if candidates.diverged.any():
            title += f" ({candidates.diverged.sum()} diverged)"
        ax.set_title(title)

    about_three_rates = rates[:: max(1, (len(rates) - 1) // 2)]
    keys = [plots.key(f"rate {rate:g}", marker="o", ms=np.sqrt(areas[rate]), mew=0) for rate in about_three_rates]
    plots.model_legend(figure, runs.model.unique(), keys, ncols=7 if len(systems) > 3 else 4)
    plots.note(figure, "the sweep has one seed of its own")
    return figure


study.figure("fig6_sweep", draw_sweep)

# %% [markdown]
# **In the paper,** the better aligned candidates of several architectures forecast better, by how much depending on the
# family and the system.


# %% tags=["answer"]
def on_the_sweep(sweep: pd.DataFrame) -> list[str]:
    by_system = [rank_correlations(candidates, sweep.model.unique()) for _, candidates in sweep.groupby("system")]
    correlations = pd.concat(by_system).dropna()
    if correlations.empty:
        return ["Here no model has the eight scored candidates that a correlation needs."]
    return [
        f"Here the better aligned candidates have the lower errors for {(correlations < 0).sum()} of "
        f"{len(correlations)} pairs of system and model; the mean rank correlation is {correlations.mean():z.2f}."
    ]


study.conclude(on_the_sweep)

# %% [markdown]
# ## Figure 7: test errors
#
# A dot is a seed, and a dash the median. A diverged run is a red cross, at the error of its best epoch.


# %% tags=["figure"]
def error_panel(ax: Axes, runs: pd.DataFrame, models: list[str]) -> None:
    """One system's runs. A model's seeds stand side by side, in their order."""
    offset = (runs.seed + 0.5) / runs.seed.nunique() - 0.5
    runs = runs.assign(place=runs.model.map(models.index) + offset / 2)
    finished = runs[~runs.diverged]
    diverged = runs[runs.diverged]
    scatter_models(ax, finished, "place", "test_mse", s=18)
    ax.plot(diverged.place, diverged.test_mse, "x", color="red")
    medians = finished.groupby("model").test_mse.median().reindex(models)
    ax.plot(medians.to_numpy(), "_", color="black", markersize=10, markeredgewidth=0.9, label="median")

    baselines = runs.iloc[0]
    ax.axhline(baselines.persistence_mse, color="0.3", linestyle=":")
    ax.axhline(baselines.linear_mse, color="0.3", linestyle="-.", linewidth=0.9)
    main_errors, esn_errors = esn_apart(runs, "test_mse")
    error_axis(ax, [*main_errors, baselines.persistence_mse], [*esn_errors, baselines.linear_mse])
    ax.grid(axis="y", color="0.9")
    ax.set(xlabel="", ylabel="test MSE", xlim=(-0.7, len(models) - 0.3))
    ax.set_xticks(range(len(models)), map(plots.label, models), rotation=90)


def draw_test_errors(runs: pd.DataFrame) -> Figure:
    systems = list(runs.system.unique())
    figure, axes = plots.panels(len(systems), columns=4, size=(2.7, 3.5))
    for ax, system in zip(axes, systems, strict=True):
        error_panel(ax, of_system(runs, system), list(runs.model.unique()))
        ax.set_title(plots.label(system))

    keys = [plots.key("median", color="black", marker="_", markersize=10)]
    keys += [plots.key("persistence", ":"), plots.key("linear forecast", "-.")]
    if runs.diverged.any():
        keys.append(plots.key("diverged", color="red", marker="x"))
    plots.model_legend(figure, [], keys)
    return figure


study.figure("fig7_test_errors", draw_test_errors)

# %% [markdown]
# **In the paper,** the errors are drawn as boxes, without the two simple forecasts. It finds that transformers often
# beat MLPs and rival RNNs.


# %% tags=["answer"]
def on_the_errors(runs: pd.DataFrame) -> list[str]:
    networks = networks_of(runs)
    medians = networks.pivot_table("test_mse", "system", networks.model.map(family), aggfunc="median")
    sentences = []
    if {"mlp", "gru", "transformer"} <= set(medians.columns):
        sentences.append(
            f"Here the transformers' median error is below the MLPs' on {(medians.transformer < medians.mlp).sum()} of "
            f"{len(medians)} systems, and below the RNNs' on {(medians.transformer < medians.gru).sum()}."
        )
    by_system = networks.groupby("system")[["test_mse", "linear_mse"]].median()
    linear_wins = by_system.index[by_system.linear_mse < by_system.test_mse]
    sentences.append(f"Systems on which a linear map beats the median network: {listing(map(name_of, linear_wins))}.")
    return sentences


study.conclude(on_the_errors)

# %% [markdown]
# ## Figure 8: the logistic map
#
# Its heatmap, beside that of the same networks before training. A study without it shows its last system here, in a
# file named `fig8_alignment_map`.


# %% tags=["figure"]
def draw_alignment_map(runs: pd.DataFrame, alignment: pd.DataFrame, system: str) -> Figure:
    scores = of_system(alignment, system)
    columns = {"trained": "score"}
    if scores.untrained.notna().any():
        columns["untrained"] = "untrained"
    scale = alignment_scale(pd.concat([scores.score, scores.untrained]), study.method.metric)

    side = np.clip(0.4 * runs.model.nunique(), 3, 4.4)  # of a heatmap, in inches
    figure, axes = plt.subplots(1, len(columns), figsize=(2.2 + side * len(columns), side + 1.2), squeeze=False)
    for ax, (state, column) in zip(axes.flat, columns.items(), strict=True):
        matrix = alignment_matrix(scores, runs.model.unique(), column)
        cells = alignment_panel(ax, matrix, scale, numbers=True)
        ax.set_title(f"{plots.label(system)}, {state}")
        ax.label_outer()
    alignment_colour_bar(cells, study.score_name)
    plots.note(figure, "diagonal: between seeds")
    return figure


if "logistic_map" in study.systems:
    study.figure("fig8_logistic_map", draw_alignment_map, system="logistic_map")
else:
    study.figure("fig8_alignment_map", draw_alignment_map, system=study.systems[-1])

# %% [markdown]
# **In the paper,** the logistic map is the one system on which RNNs do not align well with each other.


# %% tags=["answer"]
def on_the_logistic_map(alignment: pd.DataFrame) -> list[str]:
    are_rnns = (alignment.a.map(family) == "gru") & (alignment.b.map(family) == "gru")
    among_rnns = alignment[are_rnns & (alignment.a != alignment.b)].groupby("system").score.mean()
    elsewhere = among_rnns.drop(["logistic_map", "double_pendulum_chaotic"], errors="ignore")  # not the paper's
    return [
        f"Here the RNNs' mean {study.score_name} with each other is {among_rnns.get('logistic_map', np.nan):.2f} on "
        f"the logistic map, and from {elsewhere.min():.2f} to {elsewhere.max():.2f} on the paper's other systems."
    ]


study.conclude(on_the_logistic_map)

# %% [markdown]
# ## Your turn: another figure
#
# The tables are tidy, so a new question is a few lines. Did training raise the alignment with the true system?
# Points above the diagonal say yes. To save such a picture with the others, call `study.figure` with a name.


# %%
def draw_before_and_after(runs: pd.DataFrame) -> Figure:
    figure, ax = plt.subplots(figsize=(6, 4.6))
    scatter_models(ax, runs[~runs.diverged], "alignment_untrained", "alignment_true", s=18)
    ax.axline((runs.alignment_true.max(),) * 2, slope=1, color="0.5", linewidth=0.8)
    ax.set(xlabel=f"{study.score_name} before training", ylabel=f"{study.score_name} after training")
    plots.model_legend(figure, runs.model.unique(), ncols=4)
    return figure


study.show(draw_before_and_after)

# %%
runs = study.table("runs")
gradient_trained = runs[~runs.diverged & (runs.model != "esn")]
has_risen = gradient_trained.alignment_true > gradient_trained.alignment_untrained
print(f"it rose in {has_risen.sum()} of {len(has_risen)} gradient-trained runs")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(runs: pd.DataFrame, alignment: pd.DataFrame) -> list[str]:
    pairs = alignment[alignment.a != alignment.b]
    is_one_family = pairs.a.map(family) == pairs.b.map(family)
    correlations = pd.Series([error_correlation(rows) for _, rows in runs.groupby("system")]).dropna()
    return [
        "The paper finds that models of one family are alike, and that better aligned models forecast better.",
        f"Here the mean {study.score_name} is {pairs.score[is_one_family].mean():.2f} within a family and "
        f"{pairs.score[~is_one_family].mean():.2f} between families.",
        f"Over the models, the rank correlation of error and {study.score_name} with the true system averages "
        f"{correlations.mean():z.2f}, and has the paper's negative sign on {(correlations < 0).sum()} of "
        f"{len(correlations)} systems; notebook 08 says on which of them that is more than chance.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [8. Claims](claims/08_claims.ipynb) — Which of the paper's claims hold in this study, and how sure can we
# be?
