"""What all figures share: one palette, one set of names, and the stamp in the corner."""

import inspect
import textwrap
import zlib
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import Code
from matplotlib.lines import Line2D

from relalign.study.settings import PAPER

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
ADDED_COLOURS = ("#5b3a9b", "#9a7fd1", "#3a3a3a", "#8c8c00")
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


def use_style() -> None:
    sizes = {"font.size": 9, "axes.titlesize": 10, "axes.labelsize": 9, "legend.fontsize": 9}
    ticks = {"xtick.labelsize": 8, "ytick.labelsize": 8, "axes.spines.top": False, "axes.spines.right": False}
    page = {
        "figure.constrained_layout.use": True,
        "figure.dpi": 80,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
    sns.set_theme("paper", "ticks", "colorblind", rc=sizes | ticks | page)


def label(name: str) -> str:
    """The printed name of a model or a system. Dollar signs in a file's name stay plain text."""
    return MODEL_STYLES[name][0] if name in MODEL_STYLES else SYSTEM_NAMES.get(name, name).replace("$", r"\$")


def colour(model: str) -> str:
    added = ADDED_COLOURS[zlib.crc32(model.encode()) % len(ADDED_COLOURS)]
    return MODEL_STYLES[model][1] if model in MODEL_STYLES else added


def marker(model: str) -> str:
    return MODEL_STYLES[model][2] if model in MODEL_STYLES else "Xv<>*"[zlib.adler32(model.encode()) % 5]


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


def drop_crowded_ticks(figure: Any) -> None:
    """Over several decades, minor ticks add nothing but much of the time that a figure takes to draw."""
    for axis in [axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) if axis.get_scale() == "log"]:
        low, high = sorted(axis.axes.get_xlim() if axis.axis_name == "x" else axis.axes.get_ylim())
        if high > 100 * low:
            axis.minorticks_off()


def stamp(figure: Any, table: pd.DataFrame, runs: pd.DataFrame | None, note: str = "") -> None:
    """Say under the figure what it was drawn from, what was reduced, and how many runs diverged."""
    parts = [f"{table.profile.iloc[0]} profile"] if len(table) else []
    if runs is not None and len(table):
        seeds = (table if "seed" in table else runs).seed.nunique()
        parts.append(f"{seeds} seed{'s' * (seeds != 1)}")
        L, steps, batch = runs.L.max(), runs.max_steps.max(), runs.batch.max()
        reduced = steps * batch < PAPER.max_epochs * PAPER.steps_per_epoch * PAPER.batch
        parts.append(f"L = {L}" + f" · reduced training: {steps} batches of {batch}" * int(reduced))
        if diverged := int(runs.diverged.sum()):
            parts.append(f"{diverged} of {len(runs)} final runs diverged (see Figure 7)")
    text = textwrap.fill(" · ".join([*parts, *filter(None, [note])]), int(18 * figure.get_figwidth()))
    figure.text(1, -0.005, text, ha="right", va="top", fontsize=7.5, color="0.35")


def source(*definitions: Any) -> Code:
    """The real source of functions or classes, to show in a notebook."""
    return Code("\n\n".join(inspect.getsource(d) for d in definitions), language="python")
