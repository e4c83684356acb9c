"""A comparison as a figure, as HTML and as LaTeX. In each, the names of the spaces stay plain text."""

import math
import textwrap
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from relalign.toolkit.readers.table import printable
from relalign.toolkit.similarity import validity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_NUMBERED = 12  # spaces along a side, beyond which a heatmap has colours alone
MOST_CELLS, MOST_LINES = 10_000, 40
TEX = {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*-`'"} | {"\\": r"\textbackslash{}"}
TEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
TEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho varsigma sigma tau"
LETTERS = dict(zip("αβγδεζηθικλμνξοπρςστυφχψω", f"{GREEK} upsilon phi chi psi omega".split(), strict=True))
LETTERS |= {c: LETTERS[c.lower()].title() for c in "ΓΔΘΛΞΠΣΥΦΨΩ"} | {
    "≤": "leq",
    "≥": "geq",
    "≈": "approx",
    "∞": "infty",
}
TEX |= {c: f"$\\{name}$" for c, name in LETTERS.items()} | {"−": "$-$"}  # pdflatex takes these only as mathematics


@dataclass(frozen=True)
class Heatmaps:
    """What the heatmaps of a comparison show, by metric."""

    scores: dict[str, pd.DataFrame]  # spaces by spaces; NaN for a space with itself
    untested: dict[str, np.ndarray]  # True where a pair has no valid test
    footnote: str  # why those have none; empty if every test is valid

    @property
    def first(self) -> pd.DataFrame:
        """All metrics have the same spaces, so the first stands for their shape and their names."""
        return next(iter(self.scores.values()))

    @property
    def numbered(self) -> bool:
        return max(self.first.shape) <= MOST_NUMBERED


def why_untested(table: pd.DataFrame) -> str:
    """The footnote for the rows that have no valid test; empty if there are none."""
    signs = dict.fromkeys(validity.sign_in(null) for null in table["null"][validity.is_invalid(table)])
    if not signs:
        return ""
    reasons = ", or ".join(validity.SHORT_REASONS[sign] for sign in signs)
    return f"No valid p-value or interval: {reasons}."


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text. A number that was never computed is blank, and one that an invalid test lacks is NaN."""
    texts = table.copy()
    for column in ("a", "b"):
        texts[column] = [printable(str(name)) for name in table[column]]

    invalid = validity.is_invalid(table)
    formats = {"score": "{:z.3f}", "low": "{:z.3f}", "high": "{:z.3f}", "p_value": "{:.3g}"}
    for column, number_format in formats.items():
        missing = table[column].isna()
        if missing.all() and not invalid.any():
            del texts[column]
        else:
            placeholders = np.where(invalid, "NaN", "")
            texts[column] = np.where(missing, placeholders, table[column].map(number_format.format))
    return texts


def _labels(names: Any) -> list[str]:
    """Long names lose their middle, unless they could then be confused."""
    whole = [printable(str(name)) for name in names]
    short = [name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}" for name in whole]
    return short if len(set(short)) == len(set(whole)) else whole


def _colour_scale(heatmaps: Heatmaps) -> Any:
    """The one that all metrics share. It runs to 1, from 0 or from the lowest score if that is negative."""
    from matplotlib import cm, colormaps, colors

    lowest = min(np.nanmin(scores.to_numpy()) for scores in heatmaps.scores.values())
    return cm.ScalarMappable(colors.Normalize(min(0, lowest), 1), colormaps["viridis"].with_extremes(bad="0.92"))


def _ink(scale: Any, score: float) -> str:
    return "black" if scale.norm(score) > 0.6 else "white"


def _cell_text(score: float, untested: bool) -> str:
    if np.isnan(score):
        return ""
    return f"{score:z.2f}†" if untested else f"{score:z.2f}"


def figure(heatmaps: Heatmaps) -> "Figure":
    """A panel for each metric. Sizes are in inches, and those of fonts in points."""
    import matplotlib.pyplot as plt

    names_down = _labels(heatmaps.first.index)
    names_along = _labels(heatmaps.first.columns)
    longest_side = max(heatmaps.first.shape)
    if heatmaps.numbered:
        cell_size = np.clip(1.5 / longest_side, 0.36, 0.6)
    else:
        cell_size = np.clip(4.3 / longest_side, 0.12, 0.3) * min(1, 150 / longest_side)
    font_size = min(8, 60 * cell_size)

    panel_count = len(heatmaps.scores)
    if panel_count <= 3:
        columns = panel_count
    elif panel_count == 4 or longest_side > 6:
        columns = 2
    else:
        columns = 3
    rows = math.ceil(panel_count / columns)

    panel_width = cell_size * len(names_along) + 0.2
    panel_height = max(cell_size * len(names_down), 0.7) + 0.35
    width = columns * panel_width + 0.009 * font_size * max(map(len, names_down)) + 1
    height = rows * panel_height + 0.007 * font_size * max(map(len, names_along)) + 0.2
    footnote_lines = textwrap.wrap(f"† {heatmaps.footnote}", int(16 * width)) if heatmaps.footnote else []
    fig = plt.figure(figsize=(width, height + 0.15 * len(footnote_lines)), layout="compressed")

    scale = _colour_scale(heatmaps)
    plain_text: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": font_size}
    slant: dict[str, Any] = {"rotation": 90}
    if cell_size > 0.15:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    for panel, metric in enumerate(heatmaps.scores):
        ax = fig.add_subplot(rows, columns, panel + 1, aspect="equal", frame_on=False)
        _draw_cells(ax, heatmaps, metric, scale, plain_text)
        ax.set_xticks(range(len(names_along)), names_along, **plain_text, **slant)
        ax.set_yticks(range(len(names_down)), names_down, **plain_text)
        ax.tick_params(length=0, labelleft=panel % columns == 0, labelbottom=panel + columns >= panel_count)
        ax.set_title(metric, fontsize=10)
        ax.invert_yaxis()

    bar = fig.colorbar(scale, ax=fig.axes, label="score", aspect=max(10, 6 * height))
    bar.solids.set(rasterized=False, edgecolor="face")  # type: ignore[union-attr]
    bar.ax.tick_params(labelsize=8)
    if footnote_lines:
        fig.supxlabel("\n".join(footnote_lines), fontsize=7)
    plt.close(fig)  # so that a notebook shows it once, as the value of its cell
    return fig


def _draw_cells(ax: Any, heatmaps: Heatmaps, metric: str, scale: Any, text_style: dict[str, Any]) -> None:
    scores = heatmaps.scores[metric].to_numpy()
    untested = heatmaps.untested[metric]
    x_edges = np.arange(scores.shape[1] + 1) - 0.5
    y_edges = np.arange(scores.shape[0] + 1) - 0.5
    ax.pcolormesh(x_edges, y_edges, scores, cmap=scale.cmap, norm=scale.norm, edgecolors="face", linewidth=0.2)

    if heatmaps.numbered:
        for y, x in np.argwhere(~np.isnan(scores)):
            text = _cell_text(scores[y, x], untested[y, x])
            ax.text(x, y, text, ha="center", va="center", color=_ink(scale, scores[y, x]), **text_style)
    elif untested.any():  # there may be 250,000 cells, and markers are drawn far faster than texts
        ys, xs = np.nonzero(untested)
        inks = [_ink(scale, score) for score in scores[untested]]
        area = text_style["fontsize"] ** 2
        # Snapped to whole pixels, a dagger would lose one of its thin strokes.
        ax.scatter(xs, ys, s=area, c=inks, marker=r"$\dagger$", linewidths=0, snap=False)


def page(heatmaps: Heatmaps, table: pd.DataFrame, notes: list[str]) -> str:
    """Heatmaps, the table and the notes, as HTML."""
    scale = _colour_scale(heatmaps)
    metrics_that_fit = list(heatmaps.scores)[: MOST_CELLS // heatmaps.first.size]
    maps = "".join(_html_heatmap(heatmaps, metric, scale) for metric in metrics_that_fit)
    if not metrics_that_fit:
        maps = "There are too many spaces for a heatmap here; see <code>.plot()</code>."
    elif not heatmaps.numbered:
        maps += f"<p>From {scale.norm.vmin:z.2f} (dark) to 1 (yellow). Point at a cell for its score.</p>"
    footnote = f"<p>† {heatmaps.footnote}</p>" if metrics_that_fit and heatmaps.footnote else ""

    rows = formatted(table).to_html(index=False, max_rows=600, border=0)
    details_tag = "<details open>" if len(table) <= 18 else "<details>"
    note_items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # keeps Jupyter from reading dollar signs as mathematics
        f'<div style="display:flex;flex-wrap:wrap;gap:1em">{maps}</div>{footnote}'
        f"{details_tag}<summary>the table</summary>{rows}</details>"
        f"<ul>{note_items}</ul></div>"
    )


def _html_heatmap(heatmaps: Heatmaps, metric: str, scale: Any) -> str:
    from matplotlib.colors import to_hex

    scores = heatmaps.scores[metric].to_numpy()
    untested = heatmaps.untested[metric]
    names_down = [escape(name) for name in _labels(heatmaps.first.index)]
    names_along = [escape(name) for name in _labels(heatmaps.first.columns)]

    heads = "".join(f'<th style="writing-mode:vertical-rl;padding:2px 0">{name}</th>' for name in names_along)
    lines = [f"<tr><th>{metric}</th>{heads}</tr>"]
    for i, name_a in enumerate(names_down):
        cells = [f'<th style="padding:0 4px">{name_a}</th>']
        for j, name_b in enumerate(names_along):
            colours = f"background:{to_hex(scale.to_rgba(scores[i, j]))};color:{_ink(scale, scores[i, j])}"
            text = _cell_text(scores[i, j], untested[i, j])
            title = f"{name_a} and {name_b}: {text}"
            if not heatmaps.numbered:
                text = "†" if untested[i, j] else ""
            cells.append(f'<td style="{colours};padding:2px 4px;min-width:8px" title="{title}">{text}</td>')
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f'<table style="margin:0">{"".join(lines)}</table>'


def latex(table: pd.DataFrame) -> str:
    """A row without a valid test has dashes for its interval and its p-value, and a footnote gives the reason."""
    footnote = why_untested(table)
    with_tests = bool(footnote) or table.low.notna().any()
    heads, alignments = ["A", "B", "Metric", "Score"], "lllr"
    if with_tests:
        heads += [r"95\% interval", "$p$"]
        alignments += "cl"
    environment = "longtable" if len(table) > MOST_LINES else "tabular"

    lines = [rf"\begin{{{environment}}}{{{alignments}}}", r"\toprule", " & ".join(heads) + r" \\", r"\midrule"]
    if environment == "longtable":
        lines.append(r"\endhead")

    several_metrics = table.metric.nunique() > 1
    previous_names = None
    for row in table.itertuples():
        names = [_latex_name(row.a), _latex_name(row.b)]
        starts_pair = names != previous_names
        cells = [*(names if starts_pair else ["", ""]), row.metric, f"${row.score:z.3f}$"]
        if with_tests:
            cells += _latex_test(row)
        line = " & ".join(cells) + r" \\"
        if starts_pair and previous_names is not None and several_metrics:
            line = rf"\addlinespace {line}"
        lines.append(line)
        previous_names = names

    lines.append(r"\bottomrule")
    if footnote:
        for part in textwrap.wrap(rf"$^\dagger${footnote}", 80):  # a long line would widen the table
            lines.append(rf"\multicolumn{{6}}{{l}}{{\footnotesize {part}}} \\")
    lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def _latex_name(name: Any) -> str:
    return "".join(TEX.get(character, character) for character in printable(str(name)))


def _latex_test(row: Any) -> list[str]:
    """The cells of a row's interval and its p-value."""
    if validity.sign_in(row.null):
        return ["--", r"--$^\dagger$"]
    interval = f"$[{row.low:z.3f}, {row.high:z.3f}]$"
    if np.isnan(row.p_value):  # dsa has none
        return [interval, "--"]
    return [interval, np.format_float_positional(row.p_value, 2, fractional=False, trim="-")]
