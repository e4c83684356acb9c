"""Panels that several notebooks share: means over seeds with their intervals, beside the controls."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from relalign.stats import mean_interval
from relalign.study import plots
from relalign.study.reporting import blank_diverged

# How each control is drawn, and its key in a legend.
PERSISTENCE: dict = {"color": "0.3", "ls": "--", "lw": 1}
LINEAR_FORECAST: dict = {"color": "0.3", "ls": "-.", "lw": 1}
RAW_WINDOW: dict = {"color": "0.75", "ls": "-", "lw": 3, "zorder": 0}
BASELINE_KEYS = (plots.key("persistence", **PERSISTENCE), plots.key("linear forecast", **LINEAR_FORECAST))
RAW_WINDOW_KEY = plots.key("raw window", **RAW_WINDOW)


def panels_by_system(
    table: pd.DataFrame, titles: Sequence[str], columns: int, size: tuple[float, float]
) -> tuple[Figure, dict[str, list[Axes]]]:
    """A figure with the same titled panels for each system of a table. A heading names the system once.

    Args:
        table: has the column `system`.
        titles: one for each panel of a system.
        columns: the number of panels in a row. It must divide the number of titles.
        size: the width and height of a panel, in inches.

    Returns:
        The figure, and each system's panels in the order of the titles.

    Example:
        >>> figure, panels = panels_by_system(pd.DataFrame({"system": ["hopf"]}), ["Error", "Alignment"], 2, (3, 3))
        >>> [ax.get_title() for ax in panels["hopf"]]
        ['Error', 'Alignment']
    """
    systems = table.system.unique()
    figure, axes = plots.panels(len(titles) * len(systems), columns, size)
    panels = {}
    for i, system in enumerate(systems):
        panels[system] = axes[i * len(titles) : (i + 1) * len(titles)]
        for ax, title in zip(panels[system], titles, strict=True):
            ax.set_title(title)
        panels[system][0].annotate(
            plots.label(system),
            xy=(0, 1),
            xycoords="axes fraction",
            xytext=(0, 22),  # above the panel's title
            textcoords="offset points",
            weight="bold",
            size=11,
        )
    return figure, panels


def name_ticks(ax: Axes, names: Sequence[str]) -> None:
    """Label the positions 0, 1, 2, ... of the x axis, at a slant.

    Args:
        ax: the panel.
        names: of models, which get their printed names, or any other words.

    Example:
        >>> ax = Figure().add_subplot()
        >>> name_ticks(ax, ["mlp", "gru"])
        >>> [tick.get_text() for tick in ax.get_xticklabels()]
        ['MLP', 'GRU']
    """
    labels = [plots.label(name) for name in names]
    ax.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_xlim(-0.6, len(names) - 0.4)


def draw_means(
    ax: Axes, x: ArrayLike, values: pd.Series, model: str | None, log: bool = False, **style: object
) -> None:
    """Draw the mean over seeds at each x, with a bar for Student's 95% interval.

    The bars may run off the panel. With two seeds they are so long that they would otherwise squash the means.

    Args:
        ax: the panel.
        x: the position of each value, or one position for them all.
        values: one for each seed and position. Those that are NaN are left out.
        model: gives the colour and the marker. None gives black dots.
        log: whether to average the logarithms, which gives geometric means.
        **style: for the line through the means.

    Example:
        >>> ax = Figure().add_subplot()
        >>> draw_means(ax, [0, 0, 1, 1], pd.Series([1.0, 100.0, 4.0, 9.0]), "gru", log=True)
        >>> ax.lines[0].get_ydata().round(6).tolist()
        [10.0, 6.0]
    """
    if log:
        values = np.log(values)
    by_position = values.groupby(np.broadcast_to(x, len(values)))
    intervals = {position: mean_interval(seeds) for position, seeds in by_position}
    summary = pd.DataFrame(intervals, index=["mean", "low", "high"]).T
    if log:
        with np.errstate(over="ignore"):
            summary = np.exp(summary)

    colour = plots.colour(model) if model else "black"
    marker = plots.marker(model) if model else "o"
    line_style: dict = {"color": colour, "marker": marker, "ms": 4} | style
    ax.plot(summary.index, summary["mean"], **line_style)

    bounded = summary[np.isfinite(summary.high)]  # one seed has no interval
    bars = [[(position, low), (position, high)] for position, _, low, high in bounded.itertuples()]
    ax.add_collection(LineCollection(bars, color=colour, lw=0.8, alpha=0.6), autolim=False)


def draw_scores(
    error_ax: Axes, alignment_ax: Axes, runs: pd.DataFrame, x: str, reference: str, dodge: float = 0
) -> list[Line2D]:
    """Draw each model's error and alignment against a setting, with the controls.

    Args:
        error_ax: the panel for the test error. A cross along its top marks a diverged run.
        alignment_ax: the panel for the alignment with the reference.
        runs: the rows of `controls.with_controls` on one system, at every level of the setting.
        x: the column that holds the level.
        reference: its name, for the axis.
        dodge: the width over which the models are spread around each level, so that their bars do not overlap.

    Returns:
        The legend's keys for the controls.

    Example:
        >>> from relalign.study import Study
        >>> error_ax, alignment_ax = Figure().subplots(2)
        >>> keys = draw_scores(error_ax, alignment_ax, Study().table("noise"), "noise", "the true system")
        >>> [key.get_label() for key in keys]
        ['persistence', 'linear forecast', 'untrained', 'raw window', 'diverged']
    """
    model_count = runs.model.nunique()
    for i, (model, model_runs) in enumerate(blank_diverged(runs, x).groupby("model", sort=False)):
        colour = plots.colour(model)
        positions = model_runs[x] + dodge * ((i + 0.5) / model_count - 0.5)
        draw_means(error_ax, positions, model_runs.test_mse, model, log=True)
        draw_means(alignment_ax, positions, model_runs.alignment_true, model)
        alignment_ax.plot(model_runs.alignment_untrained.groupby(positions).mean(), ":", color=colour)

        diverged_at = positions[model_runs.diverged]
        near_the_top = np.full(len(diverged_at), 0.98)
        error_ax.plot(diverged_at, near_the_top, "x", color=colour, transform=error_ax.get_xaxis_transform())

    controls = runs.groupby(x).first()  # they are the same for all runs of a level
    error_ax.plot(controls.persistence_mse, **PERSISTENCE)
    error_ax.plot(controls.linear_mse, **LINEAR_FORECAST)
    alignment_ax.plot(controls.alignment_window, **RAW_WINDOW)
    error_ax.set(yscale="log", ylabel="test MSE")
    alignment_ax.set(ylabel=f"alignment with {reference}")
    return [*BASELINE_KEYS, plots.key("untrained", ":"), RAW_WINDOW_KEY, plots.key("diverged", marker="x")]
