"""What the figures of several notebooks share: one palette, one set of names, a few panels, and the corner's text."""

import colorsys
import inspect
import io
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from relalign.study import style as study_style

if TYPE_CHECKING:
    from IPython.display import Code

# Names, colours and markers


class ModelStyle(NamedTuple):
    """How a model appears in every figure."""

    label: str
    colour: str
    marker: str


# A hue per family, after Okabe and Ito. From dark to light: plain, autoregressive, Koopman, neural ODE.
MODEL_STYLES = {
    "mlp": ModelStyle("MLP", "#003f6b", "o"),
    "koopman_mlp": ModelStyle("Koopman MLP", "#0f7fc4", "s"),
    "node_mlp": ModelStyle("NODE MLP", "#74c0f0", "^"),
    "gru": ModelStyle("GRU", "#7a2e00", "o"),
    "ar_gru": ModelStyle("AR GRU", "#c45000", "D"),
    "koopman_gru": ModelStyle("Koopman GRU", "#ee8a12", "s"),
    "node_gru": ModelStyle("NODE GRU", "#f7c05e", "^"),
    "transformer": ModelStyle("Transformer", "#00523b", "o"),
    "koopman_transformer": ModelStyle("Koopman Transf.", "#009e73", "s"),
    "node_transformer": ModelStyle("NODE Transf.", "#7ad9b5", "^"),
    "esn": ModelStyle("ESN", "#cc5fa0", "P"),
}
ADDED_COLOURS = ("#5b3a9b", "#1a1a1a", "#999933", "#b3a0e6", "#882255", "#8c8c8c", "#e6d800", "#d1002f")
ADDED_MARKERS = "v<>*h"
_added_models: list[str] = []  # in the order in which they take their colours

SYSTEM_NAMES = {
    "lorenz": "Lorenz",
    "double_pendulum": "Double pendulum",
    "skew_product": "Skew product",
    "cylinder_wake": "Cylinder wake",
    "limit_cycle": "Limit cycle",
    "hopf": "Hopf",
    "logistic_map": "Logistic map",
    "double_pendulum_chaotic": "Chaotic pendulum",
}


def use_style(models: Iterable[str] = ()) -> None:
    """Give every later figure the study's look, except in what you have set in Matplotlib. `Study` calls this.

    Args:
        models: the study's. Added ones take their colours in this order, so that every notebook gives them the same.

    Example:
        >>> use_style(["mlp", "mine"])
        >>> colour("mine") == ADDED_COLOURS[0]
        True
    """
    study_style.use()
    _added_models[:] = [model for model in models if model not in MODEL_STYLES]


def font_size(points: float) -> float:
    """A font size that follows the reader's `font.size`.

    Args:
        points: the size in the study's own look, whose base is 9 points.

    Returns:
        The size in the present style.

    Example:
        >>> with plt.rc_context({"font.size": 18}):
        ...     font_size(7)
        14.0
    """
    return points * plt.rcParams["font.size"] / study_style.BASE_FONT_SIZE


def wrap(title: str, characters: int) -> str:
    """Break a title into lines if the reader's font is larger than the study's.

    Args:
        title: the text.
        characters: how many fit across its panel in the study's own font.

    Returns:
        The text, with any line breaks.

    Example:
        >>> with plt.rc_context({"font.size": 18}):
        ...     wrap("Double pendulum", 18).splitlines()
        ['Double', 'pendulum']
    """
    enlargement = font_size(1)
    if enlargement <= 1:
        return title
    return textwrap.fill(title, max(1, int(characters / enlargement)), break_long_words=False)


def label(name: str) -> str:
    """The printed name of a model or a system.

    Args:
        name: as the tables have it.

    Returns:
        Text for Matplotlib. An unknown name stays as it is, with any dollar sign escaped so that it starts no formula.

    Example:
        >>> label("koopman_gru"), label("logistic_map"), label("mine")
        ('Koopman GRU', 'Logistic map', 'mine')
    """
    if name in MODEL_STYLES:
        return MODEL_STYLES[name].label
    return SYSTEM_NAMES.get(name, name).replace("$", r"\$")


def colour(model: str) -> str:
    """A model's colour: a hue for its family, and a shade for its propagator.

    Args:
        model: a built-in or an added model.

    Returns:
        A hex code.

    Example:
        >>> colour("esn")
        '#cc5fa0'
    """
    return _style(model).colour


def marker(model: str) -> str:
    """A model's marker, which tells its propagator.

    Args:
        model: a built-in or an added model.

    Returns:
        One of Matplotlib's filled markers.

    Example:
        >>> marker("koopman_mlp"), marker("koopman_gru")
        ('s', 's')
    """
    return _style(model).marker


def _style(model: str) -> ModelStyle:
    """An added model takes the next free colour when it is first drawn."""
    if model in MODEL_STYLES:
        return MODEL_STYLES[model]
    if model not in _added_models:
        _added_models.append(model)
    number = _added_models.index(model)
    if number < len(ADDED_COLOURS):
        added_colour = ADDED_COLOURS[number]
    else:
        hue = number * 0.618 % 1  # steps of the golden ratio never come back to the same hue
        added_colour = to_hex(colorsys.hsv_to_rgb(hue, 0.6, 0.6))
    return ModelStyle(label(model), added_colour, ADDED_MARKERS[number % len(ADDED_MARKERS)])


# Panels and legends


def panels(count: int, columns: int, size: tuple[float, float] = (3, 2.6), **options: Any) -> tuple[Figure, list[Axes]]:
    """A figure with a number of equal panels, filled row by row.

    Args:
        count: how many panels.
        columns: the most that stand in one row.
        size: the width and height of one panel, in inches.
        **options: for `plt.subplots`.

    Returns:
        The figure, and a flat list of its panels.

    Example:
        >>> figure, axes = panels(5, columns=3)
        >>> len(axes), axes[0].get_gridspec().get_geometry()
        (5, (2, 3))
    """
    columns = max(1, min(count, columns))
    rows = max(1, math.ceil(count / columns))
    width = max(6, columns * size[0])  # a narrower figure has no room for its legend
    height = rows * size[1] + 0.5
    figure, grid = plt.subplots(rows, columns, figsize=(width, height), squeeze=False, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


@contextmanager
def not_drawn(ax: Axes) -> Iterator[None]:
    """Keep a figure from being drawn within a block. `seaborn.heatmap` would draw all of it again for each panel.

    Args:
        ax: a panel of the figure.

    Example:
        >>> ax = Figure().subplots()
        >>> with not_drawn(ax):
        ...     inside = ax.figure.get_visible()
        >>> inside, ax.figure.get_visible()
        (False, True)
    """
    figure = ax.figure.figure  # the whole figure, also for a panel of a subfigure
    figure.set_visible(False)
    try:
        yield
    finally:
        figure.set_visible(True)


def heatmap(ax: Axes, table: pd.DataFrame, numbers: bool = False, aspect: str = "equal", **style: Any) -> Collection:
    """Draw a matrix with the printed names of its rows and columns. An empty cell is grey.

    Args:
        ax: where to draw. The cell of row i and column j has its centre at x = j + 0.5, y = i + 0.5.
        table: the matrix.
        numbers: whether to write each value into its cell.
        aspect: "equal" for square cells, or "auto" to fill the panel.
        **style: for `seaborn.heatmap`, such as `cmap`, `vmin` and `vmax`, or `norm`.

    Returns:
        The cells, which `figure.colorbar` takes.

    Example:
        >>> ax = Figure().subplots()
        >>> cells = heatmap(ax, pd.DataFrame({"gru": {"mlp": 0.5}}), numbers=True)
        >>> ax.get_xticklabels()[0].get_text(), ax.texts[0].get_text()
        ('GRU', '0.50')
    """
    import seaborn as sns  # it is slow to import, and a notebook that only trains has no use for it

    table = table.astype(float)
    options = {"cmap": "viridis", "annot": numbers, "fmt": "z.2f", "annot_kws": {"size": font_size(8)}, "cbar": False}
    if table.isna().all(axis=None):  # seaborn would look for the limits among the values
        options |= {"vmin": 0, "vmax": 1}
    with not_drawn(ax):
        sns.heatmap(table, ax=ax, xticklabels=False, yticklabels=False, square=aspect == "equal", **options | style)

    ax.set_xticks(np.arange(table.shape[1]) + 0.5, map(label, table.columns), rotation=90)
    ax.set_yticks(np.arange(table.shape[0]) + 0.5, map(label, table.index), rotation=0)
    ax.set(xlabel="", ylabel="", facecolor="0.92")
    ax.tick_params(length=0)
    return ax.collections[-1]


def score_scale(scores: Iterable[float]) -> Normalize:
    """A linear colour scale from the lowest score to 1, or over all the scores if a metric has another range.

    Args:
        scores: those that are drawn. NaN is left out.

    Returns:
        What `heatmap` takes as `norm`.

    Example:
        >>> [(scale.vmin, scale.vmax) for scale in map(score_scale, [[0.5, 0.8], [-7, -3], [2, 40]])]
        [(0.5, 1.0), (-7.0, -3.0), (2.0, 40.0)]
    """
    finite = [score for score in scores if math.isfinite(score)]
    if all(abs(score) <= 1 + 1e-6 for score in finite):
        return Normalize(min([0.9, *finite]), 1)
    return Normalize(min(finite), max(finite))


def principal_plane(points: np.ndarray) -> np.ndarray:
    """The first two principal components of some points, to draw them.

    Args:
        points: (N, k).

    Returns:
        (N, 2). The second component is 0 if there is a single feature.

    Example:
        >>> abs(principal_plane(np.array([[0.0, 0], [6, 8]]))).round(6).tolist()
        [[5.0, 0.0], [5.0, 0.0]]
    """
    centred = points - points.mean(axis=0)
    centred = np.column_stack([centred, np.zeros(len(points))])  # so that there are at least two axes
    _, _, axes = np.linalg.svd(centred, full_matrices=False)
    return centred @ axes[:2].T


def cloud(ax: Axes, plane: np.ndarray, values: np.ndarray, anchors: np.ndarray) -> None:
    """Draw a point for each window, and circle the anchors.

    Args:
        ax: where to draw.
        plane: (N, 2) coordinates, as from `principal_plane`.
        values: (N,) numbers, which give the colours.
        anchors: row indices.

    Example:
        >>> ax = Figure().subplots()
        >>> cloud(ax, np.eye(2), values=np.array([0, 1]), anchors=np.array([1]))
        >>> ax.collections[1].get_offsets().tolist()
        [[0.0, 1.0]]
    """
    ax.scatter(plane[:, 0], plane[:, 1], c=values, s=4, linewidths=0, cmap="viridis", rasterized=True)
    ax.scatter(plane[anchors, 0], plane[anchors, 1], s=11, facecolors="none", edgecolors="black", linewidths=0.4)
    ax.set(xticks=[], yticks=[])


def key(label: str, ls: str | tuple = "", color: str = "0.3", **style: Any) -> Line2D:
    """An entry for a legend.

    Args:
        label: its text.
        ls: its line style. By default it has no line.
        color: grey by default.
        **style: for `Line2D`, such as `marker`.

    Returns:
        A line without points.

    Example:
        >>> key("baseline", "--").get_linestyle()
        '--'
    """
    return Line2D([], [], label=label, ls=ls, color=color, **style)


def model_legend(
    figure: Figure, models: Iterable[str], extra: Iterable[Artist] = (), ncols: int = 6, title: str | None = None
) -> None:
    """Put one legend under the whole figure, and make room for it.

    Args:
        figure: the figure.
        models: each gets an entry with its marker and colour.
        extra: further entries, as from `key`.
        ncols: the most entries in one row.
        title: a line above the entries.

    Example:
        >>> figure, _ = panels(1, columns=1)
        >>> model_legend(figure, ["gru"], [key("baseline", "--")])
        >>> [text.get_text() for text in figure.legends[0].texts]
        ['GRU', 'baseline']
    """
    entries: list[Artist] = [key(label(model), color=colour(model), marker=marker(model), ms=6) for model in models]
    entries += extra
    if not entries:
        return
    ncols = max(1, int(ncols / max(1, font_size(1))))  # a larger font leaves room for fewer
    legend = figure.legend(handles=entries, loc="lower center", ncols=ncols, handletextpad=0.4, title=title)
    legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)  # so that cropping the figure cannot move it

    room = (legend.get_window_extent().height + 10) / figure.bbox.height
    layout = figure.get_layout_engine()
    if isinstance(layout, ConstrainedLayoutEngine):
        layout.set(rect=(0, room, 1, 1 - room))


# Finishing a figure


def note(figure: Figure, text: str) -> None:
    """Add a remark to what the corner of a figure will say.

    Args:
        figure: the figure.
        text: the remark. It replaces an earlier one.

    Example:
        >>> figure = Figure()
        >>> note(figure, "seed 0")
        >>> stamp(figure, ["quick profile"])
        >>> figure.texts[0].get_text()
        'quick profile · seed 0'
    """
    figure.set_label(text)


def stamp(figure: Figure, phrases: Sequence[str], warnings: Sequence[str] = ()) -> None:
    """Say under a figure what it was made from. `study.figure` and `study.show` call this.

    Args:
        figure: the figure. An earlier stamp is removed.
        phrases: written in the lower right corner, before the figure's `note`. A line never breaks inside one.
        warnings: written above the figure, in red.

    Example:
        >>> figure = Figure()
        >>> stamp(figure, ["paper profile", "5 seeds"])
        >>> figure.texts[0].get_text()
        'paper profile · 5 seeds'
    """
    for earlier in [text for text in figure.texts if text.get_gid() == "stamp"]:
        earlier.remove()

    inches = figure.get_figwidth() / font_size(1)  # a larger font has less room
    if warnings:
        lines = "\n".join(textwrap.fill(warning, width=int(13 * inches)) for warning in warnings)
        figure.text(0, 1.005, lines, va="bottom", color="#b00020", parse_math=False, gid="stamp")

    no_break_space = "\N{NO-BREAK SPACE}"
    parts = [phrase.replace(" ", no_break_space) for phrase in phrases]
    if figure.get_label():
        parts.append(str(figure.get_label()))
    corner = textwrap.fill(" · ".join(parts), width=int(16 * inches)).replace(no_break_space, " ")
    small_and_grey: dict = {"fontsize": font_size(7.5), "color": "0.35"}
    figure.text(1, -0.005, corner, ha="right", va="top", parse_math=False, gid="stamp", **small_and_grey)

    _remove_crowded_ticks(figure)
    figure.stale = False  # or else a kernel would draw it once more after the cell, besides showing it


def _remove_crowded_ticks(figure: Figure) -> None:
    """On a logarithmic axis of several decades, minor ticks add nothing, and take much of the time of drawing."""
    for ax in figure.axes:
        for axis, scale in [(ax.xaxis, ax.get_xscale()), (ax.yaxis, ax.get_yscale())]:
            low, high = sorted(axis.get_view_interval())
            if scale == "log" and high > 100 * low:
                axis.minorticks_off()


def render(figure: Figure) -> dict[str, bytes]:
    """The files of a figure, cropped to what it shows. They carry no date, so one figure always gives the same bytes.

    Args:
        figure: the figure. Its layout is fixed from here on.

    Returns:
        The content of the "png" and of the "pdf".

    Example:
        >>> figure, _ = panels(1, columns=1)
        >>> render(figure)["pdf"][:4]
        b'%PDF'
    """
    figure.draw_without_rendering()  # lay it out once, not for each format
    box = figure.get_tightbbox().padded(0.08)
    dpi = 150 if plt.rcParams["savefig.dpi"] == "figure" else plt.rcParams["savefig.dpi"]

    # `savefig` draws twice if a figure has any layout engine, even "none". Only these settings leave it without one.
    files = {}
    with study_style.temporarily({"figure.constrained_layout.use": False, "figure.autolayout": False}):
        figure.set_layout_engine(None)
        for suffix, metadata in [("png", {}), ("pdf", {"CreationDate": None})]:
            file = io.BytesIO()
            figure.savefig(file, format=suffix, dpi=dpi, bbox_inches=box, metadata=metadata)
            files[suffix] = file.getvalue()
    return files


def show_as_picture(figure: Figure, png: bytes) -> None:
    """In a notebook, show a figure by the picture that was made of it, so that it need not be drawn again.

    Args:
        figure: in a notebook it is closed. Elsewhere nothing happens.
        png: from `render`.

    Example:
        >>> figure, _ = panels(1, columns=1)
        >>> show_as_picture(figure, render(figure)["png"])
    """
    if "inline" in plt.get_backend():
        from IPython.display import Image, display

        display(Image(png, width=round(figure.get_figwidth() * figure.dpi)))
        plt.close(figure)


def source(*definitions: Callable) -> "Code":
    """The real source of functions or classes, to show in a notebook.

    Args:
        *definitions: the functions or classes.

    Returns:
        What a cell displays as highlighted code.

    Example:
        >>> source(marker).data.splitlines()[0]
        'def marker(model: str) -> str:'
    """
    from IPython.display import Code

    return Code("\n\n".join(inspect.getsource(definition) for definition in definitions), language="python")
