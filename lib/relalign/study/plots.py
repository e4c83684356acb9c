"""What all figures share: one palette, one set of names, and the stamp in the corner."""

import colorsys
import inspect
import io
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import FuncNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from relalign.models import family

# A hue per family, after Okabe and Ito. From dark to light: own propagator, (autoregressive,) Koopman, ODE.
MODEL_STYLES = {
    "mlp": ("MLP", "#003f6b", "o"),
    "koopman_mlp": ("Koopman MLP", "#0f7fc4", "s"),
    "node_mlp": ("NODE MLP", "#74c0f0", "^"),
    "gru": ("GRU", "#7a2e00", "o"),
    "ar_gru": ("AR GRU", "#c45000", "D"),
    "koopman_gru": ("Koopman GRU", "#ee8a12", "s"),
    "node_gru": ("NODE GRU", "#f7c05e", "^"),
    "transformer": ("Transformer", "#00523b", "o"),
    "koopman_transformer": ("Koopman Transf.", "#009e73", "s"),
    "node_transformer": ("NODE Transf.", "#7ad9b5", "^"),
    "esn": ("ESN", "#cc5fa0", "P"),
}
ADDED_COLOURS = ("#5b3a9b", "#1a1a1a", "#999933", "#b3a0e6", "#882255", "#8c8c8c", "#e6d800", "#d1002f")
ADDED: list[str] = []  # added models, in the order in which they take their colours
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


CYCLE = ("#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc", "#ca9161", "#949494", "#56b4e9")
STYLE = {
    "font.size": 9, "axes.titlesize": 10, "axes.labelsize": 9, "legend.fontsize": 9, "legend.frameon": False,
    "xtick.labelsize": 8, "ytick.labelsize": 8, "axes.spines.top": False, "axes.spines.right": False,
    "lines.linewidth": 1.2, "lines.markersize": 4.8, "axes.axisbelow": True, "pdf.fonttype": 42,
    "figure.constrained_layout.use": True, "figure.dpi": 80, "axes.prop_cycle": plt.cycler(color=CYCLE),
}  # fmt: skip


def use_style(models: Iterable[str] = ()) -> None:
    """The study's models take their colours in its order, so that every notebook gives them the same."""
    plt.rcParams.update(STYLE)  # type: ignore[arg-type]
    ADDED[:] = [model for model in models if model not in MODEL_STYLES]


def label(name: str) -> str:
    """The printed name of a model or a system. Dollar signs in a file's name stay plain text."""
    return MODEL_STYLES[name][0] if name in MODEL_STYLES else SYSTEM_NAMES.get(name, name).replace("$", r"\$")


def colour(model: str) -> str:
    return _style(model)[0]


def marker(model: str) -> str:
    return _style(model)[1]


def _style(model: str) -> tuple[str, str]:
    if model in MODEL_STYLES:
        return MODEL_STYLES[model][1:]
    if model not in ADDED:
        ADDED.append(model)
    i = ADDED.index(model)
    return ADDED_COLOURS[i] if i < len(ADDED_COLOURS) else to_hex(
        colorsys.hsv_to_rgb(i * 0.618 % 1, 0.6, 0.6)
    ), "v<>*h"[i % 5]


def heatmap(ax: Any, table: pd.DataFrame, numbers: bool = False, **style: Any) -> Any:
    """A matrix with its row and column names. An empty cell is grey."""
    image = ax.imshow(values := table.to_numpy(float), **{"cmap": "viridis", "interpolation": "none"} | style)
    for (y, x), value in np.ndenumerate(values) if numbers else ():
        ink = "black" if np.dot(image.to_rgba(value)[:3], [0.3, 0.6, 0.1]) > 0.5 else "white"
        ax.text(x, y, f"{value:z.2f}" if np.isfinite(value) else "", ha="center", va="center", size=8, color=ink)
    ax.set_xticks(range(table.shape[1]), map(label, table.columns), rotation=90)
    ax.set_yticks(range(len(table)), map(label, table.index))
    ax.set_facecolor("0.92")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return image


def alignment_map(ax: Any, table: pd.DataFrame, scale: pd.Series, numbers: bool = False) -> None:
    """Models against models, coloured by log(1 - alignment) over the range of `scale`, with the families outlined.

    The highest few values share the last colour, or they would leave all others dark.
    """
    gaps = (gaps := 1 - scale.dropna()).clip(max(1e-4, np.nan_to_num(gaps.quantile(0.04))))
    both_ways = (lambda a: -np.log(np.clip(1 - a, 1e-9, None))), (lambda x: 1 - np.exp(-x))
    heatmap(ax, table, numbers, norm=FuncNorm(both_ways, 1 - max([0.1, *gaps]), 1 - min([0.01, *gaps])))
    start = -0.5
    for size in (len(list(members)) for _, members in groupby(table.index, family)):
        ax.add_patch(plt.Rectangle((start, start), size, size, fill=False, ec="k", lw=0.9, clip_on=False))
        start += size


def alignment_bar(ax: Any) -> None:
    image = ax.images[0]
    ticks = [a for a in (0, 0.5, 0.8, 0.9, 0.97, 0.99, 0.997, 0.999) if image.norm.vmin <= a <= image.norm.vmax]
    place = ax.inset_axes((1.05, 0, 0.05, 1))
    ax.figure.colorbar(image, cax=place, label="alignment", ticks=ticks, format="%g", extend="max")


def broken_log(ax: Any, main: Any, more: Any) -> None:
    """A logarithmic y axis. If some of `more` lie far below `main`, that part is squeezed into a grey strip."""
    main, more = (np.log10(x[np.isfinite(x) & (x > 0)]) for x in (np.array(main, float), np.array(more, float)))
    both = np.r_[main, more] if len(main) + len(more) else np.zeros(1)
    low, high, cut = both.min() - 0.3, both.max() + 0.3, main.min(initial=both.max()) - 0.3
    if not len(main) or (squeeze := 0.25 * (high - cut) / max(cut - low, 1e-9)) > 0.6:
        ax.set(yscale="log", ylim=(10**low, 10**high))
        return

    def bend(factor: float) -> Any:
        return lambda y: np.where(y < 10**cut, 10**cut * (np.abs(y) / 10**cut) ** factor, y)

    ax.set_yscale("functionlog", functions=(bend(squeeze), bend(1 / squeeze)))
    below = np.unique(np.round(np.linspace(cut, low + 0.3, 3)[1:]))
    ax.set_yticks(10 ** np.r_[below[below < cut - 0.2 * (cut - low)], np.arange(np.ceil(cut), high)])
    ax.set_ylim(10 ** (low - 0.15 * (cut - low)), 10**high)
    ax.minorticks_off()
    ax.axhspan(ax.get_ylim()[0], 10**cut, color="0.94", lw=0, zorder=0)
    slash = {"marker": [(-1, -0.4), (1, 0.4)], "ms": 10, "mew": 0.9, "clip_on": False, "scalex": False}
    ax.plot(0, 10**cut, color="k", transform=ax.get_yaxis_transform(), **slash)


def bands(ax: Any, table: pd.DataFrame, x: str, y: str, by: str) -> None:
    """For each group, the mean of y at each x, within one standard deviation."""
    for name, rows in table.groupby(by, sort=False):
        mean, deviation = rows.groupby(x)[y].mean(), rows.groupby(x)[y].std()
        [line] = ax.plot(mean, marker="o", label=name)
        ax.fill_between(mean.index, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2, lw=0)


def model_legend(figure: Any, models: Iterable[str], extra: Iterable[Any] = (), ncols: int = 6) -> None:
    """One legend under the whole figure."""
    handles = [Line2D([], [], color=colour(m), marker=marker(m), ls="", ms=6, label=label(m)) for m in models]
    pinned = {"bbox_to_anchor": (0, 0, 1, 1), "bbox_transform": figure.transFigure}  # cropping cannot move it
    legend = figure.legend(handles=[*handles, *extra], loc="lower center", ncols=ncols, handletextpad=0.4, **pinned)
    room = (legend.get_window_extent().height + 10) / figure.bbox.height
    figure.get_layout_engine().set(rect=(0, room, 1, 1 - room))


def key(label: str, ls: Any = "", color: str = "0.3", **style: Any) -> Line2D:
    """A legend entry, grey unless a colour is given."""
    return Line2D([], [], label=label, ls=ls, color=color, **style)


def principal_plane(x: np.ndarray) -> np.ndarray:
    """(N, k) -> (N, 2): the first two principal components; the second is 0 for a single feature."""
    x = np.c_[x - x.mean(0), np.zeros(len(x))]
    return x @ np.linalg.svd(x, full_matrices=False)[2][:2].T


def panels(count: int, columns: int, size: tuple[float, float] = (3, 2.6), **options: Any) -> tuple[Any, list]:
    """A figure with `count` axes of the given size, filled row by row."""
    columns = max(1, min(count, columns))
    rows = max(1, -(-count // columns))
    figsize = (max(6, columns * size[0]), rows * size[1] + 0.5)
    figure, grid = plt.subplots(rows, columns, figsize=figsize, squeeze=False, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def note(figure: Figure, text: str) -> None:
    """Add a remark to what the corner of a figure will say."""
    figure.set_label(text)


def stamp(figure: Figure, phrases: Sequence[str], warnings: Sequence[str] = ()) -> None:
    """Write some phrases and the figure's `note` under it, and any warnings above it."""
    unbreakable = [phrase.replace(" ", "\0") for phrase in phrases]
    remark = [figure.get_label()] if figure.get_label() else []
    text = textwrap.fill(" · ".join([*unbreakable, *map(str, remark)]), int(16 * figure.get_figwidth()))
    for earlier in [item for item in figure.texts if item.get_gid() == "stamp"]:
        earlier.remove()
    if warnings:
        lines = "\n".join(textwrap.fill(line, int(13 * figure.get_figwidth())) for line in warnings)
        figure.text(0, 1.005, lines, va="bottom", color="#b00020", parse_math=False, gid="stamp")
    style = {"ha": "right", "va": "top", "fontsize": 7.5, "color": "0.35"}
    figure.text(1, -0.005, text.replace("\0", " "), style, parse_math=False, gid="stamp")
    for axis in [axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) if axis.get_scale() == "log"]:
        low, high = sorted(axis.get_view_interval())
        if high > 100 * low:  # over several decades, minor ticks add nothing but much of the time of drawing
            axis.minorticks_off()


def render(figure: Any) -> dict[str, bytes]:
    figure.draw_without_rendering()  # lay it out once, not for each format
    figure.set_layout_engine("none")
    box, files = figure.get_tightbbox().padded(0.08), {}
    for suffix, metadata in {"png": {}, "pdf": {"CreationDate": None}}.items():
        figure.savefig(buffer := io.BytesIO(), format=suffix, dpi=150, bbox_inches=box, metadata=metadata)
        files[suffix] = buffer.getvalue()
    return files


def source(*definitions: Any) -> Any:
    """The real source of functions or classes, to show in a notebook."""
    from IPython.display import Code

    return Code("\n\n".join(inspect.getsource(d) for d in definitions), language="python")
