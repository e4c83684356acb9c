"""The scores of a comparison as heatmaps, in a figure or in HTML. In both, the names of the spaces stay plain text."""

import math
import textwrap
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure

from relalign.toolkit.readers.table import printable

MOST_NUMBERED = 12  # spaces along a side, beyond which a heatmap has colours alone
MOST_HTML_CELLS = 10_000
COLOURS = plt.colormaps["viridis"].with_extremes(bad="0.92")  # a cell without a score is light grey
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # dollar signs in a name are no mathematics


@dataclass(frozen=True)
class Heatmaps:
    """A heatmap for each metric. All have the same spaces.

    Args:
        scores: For each metric, spaces by spaces. A cell without a score is NaN.
        untested: For each metric, true in the cells that have no valid test. Those get a dagger.
        footnote: Why they have none. Empty if every test is valid.

    Example:
        >>> scores = pd.DataFrame([[0.25]], index=["gru"], columns=["mlp"])
        >>> figure = Heatmaps({"cka": scores}, {"cka": np.array([[True]])}, "Both spaces drift.").figure()
        >>> figure.axes[0].texts[0].get_text()
        '0.25†'
    """

    scores: dict[str, pd.DataFrame]
    untested: dict[str, np.ndarray]
    footnote: str

    def figure(self) -> Figure:
        """A panel for each metric. Sizes are in inches, and those of fonts in points."""
        longest_side = max(len(self._names_down), len(self._names_along))
        if self._is_numbered:
            cell_size = np.clip(1.5 / longest_side, 0.36, 0.6)
        else:
            cell_size = np.clip(4.3 / longest_side, 0.12, 0.3) * min(1, 150 / longest_side)
        font_size = min(8, 60 * cell_size)
        panel_count = len(self.scores)
        columns = _column_count(panel_count, longest_side)
        rows = math.ceil(panel_count / columns)

        panel_width = cell_size * len(self._names_along) + 0.2
        if not self._shares_colour_scale:
            panel_width += 0.8  # for its own colour bar
        panel_height = max(cell_size * len(self._names_down), 0.7) + 0.35
        width = columns * panel_width + 0.009 * font_size * max(map(len, self._names_down)) + 1
        height = rows * panel_height + 0.007 * font_size * max(map(len, self._names_along)) + 0.2
        footnote_lines = textwrap.wrap(f"† {self.footnote}", int(16 * width)) if self.footnote else []
        figure = plt.figure(figsize=(width, height + 0.15 * len(footnote_lines)))

        figure.set_visible(False)  # or seaborn would render the whole figure for each panel
        for panel, metric in enumerate(self.scores):
            ax = figure.add_subplot(rows, columns, panel + 1)
            self._draw_cells(ax, metric, font_size)
        figure.set_visible(True)
        for panel, ax in enumerate(figure.axes):
            self._name_cells(ax, font_size, slanted=cell_size > 0.15)
            ax.tick_params(length=0, labelleft=panel % columns == 0, labelbottom=panel + columns >= panel_count)

        figure.set_layout_engine("compressed")
        if self._shares_colour_scale:
            _add_colour_bar(figure, self._colour_scale(metric), figure.axes, aspect=max(10, 6 * height))
        else:
            for metric, ax in zip(self.scores, list(figure.axes), strict=True):
                _add_colour_bar(figure, self._colour_scale(metric), [ax], aspect=max(10, 6 * panel_height))
        if footnote_lines:
            figure.supxlabel("\n".join(footnote_lines), fontsize=7)
        plt.close(figure)  # so that a notebook shows it once, as the value of its cell
        return figure

    def html(self) -> str:
        """As many of the heatmaps as a page can hold, as HTML tables."""
        cell_count = len(self._names_down) * len(self._names_along)
        metrics_that_fit = list(self.scores)[: MOST_HTML_CELLS // cell_count]
        if not metrics_that_fit:
            return "<p>There are too many spaces for a heatmap here; see <code>.plot()</code>.</p>"

        maps = "".join(self._html_table(metric) for metric in metrics_that_fit)
        if not self._is_numbered:
            maps += "<p>Dark is low and yellow is high. Point at a cell for its score.</p>"
        footnote = f"<p>† {self.footnote}</p>" if self.footnote else ""
        return f'<div style="display:flex;flex-wrap:wrap;gap:1em">{maps}</div>{footnote}'

    @cached_property
    def _names_down(self) -> list[str]:
        return _short_names(next(iter(self.scores.values())).index)

    @cached_property
    def _names_along(self) -> list[str]:
        return _short_names(next(iter(self.scores.values())).columns)

    @property
    def _is_numbered(self) -> bool:
        """Whether the cells are large enough to show their scores."""
        return max(len(self._names_down), len(self._names_along)) <= MOST_NUMBERED

    @cached_property
    def _shares_colour_scale(self) -> bool:
        """Whether all scores lie from -1 to 1. Those of an added metric may not, and would drown out the others."""
        return all(np.nanmax(np.abs(scores.to_numpy())) <= 1 + 1e-6 for scores in self.scores.values())

    def _colour_scale(self, metric: str) -> Normalize:
        """A scale from 0 to 1, stretched to hold the scores of all metrics if they share it, or else this metric's."""
        metrics = list(self.scores) if self._shares_colour_scale else [metric]
        scores = np.array([self.scores[name].to_numpy() for name in metrics])
        return Normalize(min(0, np.nanmin(scores)), max(1, np.nanmax(scores)))

    def _draw_cells(self, ax: Axes, metric: str, font_size: float) -> None:
        """One metric's coloured cells, with their scores and daggers."""
        scores = self.scores[metric].to_numpy()
        untested = self.untested[metric]
        scale = self._colour_scale(metric)
        sns.heatmap(
            scores,
            ax=ax,
            cmap=COLOURS,
            norm=scale,
            annot=np.vectorize(_cell_text)(scores, untested) if self._is_numbered else False,
            fmt="",
            annot_kws={"fontsize": font_size, **PLAIN_TEXT},
            square=True,
            cbar=False,
            xticklabels=False,
            yticklabels=False,
            linewidths=0.2,
            linecolor="face",  # closes the hairline gaps that PDF viewers draw between cells
        )
        ax.set_title(metric, fontsize=10, **PLAIN_TEXT)

        if not self._is_numbered and untested.any():  # markers are drawn far faster than up to 250,000 texts
            down, along = np.nonzero(untested)
            inks = [_ink(scale, score) for score in scores[untested]]
            # Snapped to whole pixels, a dagger would lose one of its thin strokes.
            ax.scatter(along + 0.5, down + 0.5, font_size**2, inks, marker=r"$\dagger$", linewidths=0, snap=False)

    def _name_cells(self, ax: Axes, font_size: float, slanted: bool) -> None:
        """Write the names of the spaces beside the cells. seaborn's own labels would be read as mathematics."""
        style = {"fontsize": font_size, **PLAIN_TEXT}
        slant: dict[str, Any] = {"rotation": 90}
        if slanted:
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(np.arange(len(self._names_along)) + 0.5, self._names_along, **style, **slant)
        ax.set_yticks(np.arange(len(self._names_down)) + 0.5, self._names_down, **style, rotation=0)

    def _html_table(self, metric: str) -> str:
        """One metric's heatmap. Pointing at a cell shows its names and its score."""
        scores = self.scores[metric].to_numpy()
        untested = self.untested[metric]
        scale = self._colour_scale(metric)
        names_down = [escape(name) for name in self._names_down]
        names_along = [escape(name) for name in self._names_along]

        heads = "".join(f'<th style="writing-mode:vertical-rl;padding:2px 0">{name}</th>' for name in names_along)
        lines = [f"<tr><th>{metric}</th>{heads}</tr>"]
        for i, name_a in enumerate(names_down):
            cells = [f'<th style="padding:0 4px">{name_a}</th>']
            for j, name_b in enumerate(names_along):
                colours = f"background:{to_hex(COLOURS(float(scale(scores[i, j]))))};color:{_ink(scale, scores[i, j])}"
                text = _cell_text(scores[i, j], untested[i, j])
                title = f"{name_a} and {name_b}: {text}"
                if not self._is_numbered:
                    text = "†" if untested[i, j] else ""
                cells.append(f'<td style="{colours};padding:2px 4px;min-width:8px" title="{title}">{text}</td>')
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return f'<table style="margin:0">{"".join(lines)}</table>'


def _short_names(names: Iterable[Hashable]) -> list[str]:
    """Long names lose their middle, unless they could then be confused."""
    whole = [printable(str(name)) for name in names]
    short = [name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}" for name in whole]
    return short if len(set(short)) == len(set(whole)) else whole


def _column_count(panel_count: int, longest_side: int) -> int:
    """How many panels stand side by side."""
    if panel_count <= 3:
        return panel_count
    if panel_count == 4 or longest_side > 6:
        return 2
    return 3


def _add_colour_bar(figure: Figure, scale: Normalize, panels: list[Axes], aspect: float) -> None:
    """A colour bar beside these panels, which stays a vector drawing."""
    bar = figure.colorbar(ScalarMappable(scale, COLOURS), ax=panels, label="score", aspect=aspect)
    bar.solids.set(rasterized=False, edgecolor="face")  # type: ignore[union-attr]
    bar.ax.tick_params(labelsize=8)


def _ink(scale: Normalize, score: float) -> str:
    """The colour of text that is legible on this score's cell."""
    return "black" if scale(score) > 0.6 else "white"


def _cell_text(score: float, is_untested: bool) -> str:
    if np.isnan(score):
        return ""
    return f"{score:z.2f}†" if is_untested else f"{score:z.2f}"
