"""A comparison as a figure, as HTML and as LaTeX. In each, the names of the spaces stay plain text."""

from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from relalign.data.readers.table import printable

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


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    """The table as text, without the columns that are empty."""
    table = table.dropna(axis=1, how="all")
    formats = {"score": "{:z.3f}", "low": "{:z.3f}", "high": "{:z.3f}", "p_value": "{:.3g}"}
    numbers = {c: table[c].map(form.format).replace("nan", "") for c, form in formats.items() if c in table}
    return table.assign(**numbers, **{c: [printable(str(name)) for name in table[c]] for c in "ab"})


def _labels(names: Any) -> list[str]:
    """Long names lose their middle, unless they could then be confused."""
    whole = [printable(str(name)) for name in names]
    short = [name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}" for name in whole]
    return short if len(set(short)) == len(set(whole)) else whole


def _shaded(matrices: dict[str, pd.DataFrame], square: bool) -> tuple[Any, dict[str, np.ndarray]]:
    """The colour scale that all metrics share, and their scores without those of a space with itself."""
    from matplotlib import cm, colormaps, colors

    values = {metric: np.where(np.eye(*m.shape) * square, np.nan, m) for metric, m in matrices.items()}
    scale = colors.Normalize(min(0, np.nanmin(list(values.values()))), 1)
    return cm.ScalarMappable(scale, colormaps["viridis"].with_extremes(bad="0.92")), values


def _ink(shade: Any, score: float) -> str:
    return "black" if shade.norm(score) > 0.6 else "white"


def figure(matrices: dict[str, pd.DataFrame], square: bool) -> "Figure":
    import matplotlib.pyplot as plt

    first, (shade, values) = next(iter(matrices.values())), _shaded(matrices, square)
    down, along, n = _labels(first.index), _labels(first.columns), max(first.shape)
    cell = np.clip(1.5 / n, 0.36, 0.6) if n <= MOST_NUMBERED else np.clip(4.3 / n, 0.12, 0.3) * min(1, 150 / n)
    columns = len(values) if len(values) <= 3 else 2 if len(values) == 4 or n > 6 else 3
    rows, size = -(-len(values) // columns), min(8, 60 * cell)
    width = columns * (cell * len(along) + 0.2) + 0.009 * size * max(map(len, down)) + 1
    height = rows * (max(cell * len(down), 0.7) + 0.35) + 0.007 * size * max(map(len, along)) + 0.2
    fig = plt.figure(figsize=(width, height), layout="compressed")
    plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": size}
    for panel, (metric, scores) in enumerate(values.items()):
        ax = fig.add_subplot(rows, columns, panel + 1, aspect="equal", frame_on=False)
        edges = (np.arange(count + 1) - 0.5 for count in scores.shape[::-1])
        ax.pcolormesh(*edges, scores, cmap=shade.cmap, norm=shade.norm, edgecolors="face", linewidth=0.2)
        for (y, x), score in np.ndenumerate(scores) if n <= MOST_NUMBERED else ():
            if not np.isnan(score):
                ax.text(x, y, f"{score:z.2f}", ha="center", va="center", color=_ink(shade, score), **plain)
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if cell > 0.15 else {"rotation": 90}
        ax.set_xticks(range(len(along)), along, **plain | slanted)
        ax.set_yticks(range(len(down)), down, **plain)
        ax.tick_params(length=0, labelleft=panel % columns == 0, labelbottom=panel + columns >= len(values))
        ax.set_title(metric, fontsize=10)
        ax.invert_yaxis()
    bar = fig.colorbar(shade, ax=fig.axes, label="score", aspect=max(10, 6 * height))
    bar.solids.set(rasterized=False, edgecolor="face")  # type: ignore[union-attr]
    bar.ax.tick_params(labelsize=8)
    plt.close(fig)  # so that a notebook shows it once, as the value of its cell
    return fig


def page(matrices: dict[str, pd.DataFrame], square: bool, table: pd.DataFrame, notes: list[str]) -> str:
    """Heatmaps, the table and the notes. The two classes keep Jupyter from reading dollar signs as mathematics."""
    from matplotlib.colors import to_hex

    first, (shade, values) = next(iter(matrices.values())), _shaded(matrices, square)
    down, along = ([escape(name) for name in _labels(names)] for names in first.axes)
    numbered, maps = max(first.shape) <= MOST_NUMBERED, []

    def cell(score: float, title: str) -> str:
        text = "" if np.isnan(score) else f"{score:z.2f}"
        style = f"background:{to_hex(shade.to_rgba(score))};color:{_ink(shade, score)};padding:2px 4px;min-width:8px"
        return f'<td style="{style}" title="{title}: {text}">{text * numbered}</td>'

    for metric, scores in list(values.items())[: MOST_CELLS // first.size]:
        head = "".join(f'<th style="writing-mode:vertical-rl;padding:2px 0">{name}</th>' for name in along)
        lines = [
            f'<tr><th style="padding:0 4px">{a}</th>'
            + "".join(cell(score, f"{a} and {b}") for score, b in zip(row, along, strict=True))
            for a, row in zip(down, scores, strict=True)
        ]
        maps.append(f'<table style="margin:0"><tr><th>{metric}</th>{head}</tr>{"</tr>".join(lines)}</tr></table>')
    heatmaps = "".join(maps) or "There are too many spaces for a heatmap here; see <code>.plot()</code>."
    if maps and not numbered:
        heatmaps += f"<p>From {shade.norm.vmin:z.2f} (dark) to 1 (yellow). Point at a cell for its score.</p>"
    rows = formatted(table).to_html(index=False, max_rows=600, border=0)
    shown = " open" * (len(table) <= 18)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><div style="display:flex;flex-wrap:wrap;gap:1em">{heatmaps}</div>'
        f"<details{shown}><summary>the table</summary>{rows}</details>"
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul></div>"
    )


def latex(table: pd.DataFrame) -> str:
    tested, invalid = table.low.notna().any(), table["null"].str.contains("invalid")
    lines, last = [], None
    for row, marked in zip(table.itertuples(), invalid, strict=True):
        names = ["".join(TEX.get(c, c) for c in printable(str(name))) for name in (row.a, row.b)]
        cells = [*(names if names != last else ["", ""]), row.metric, f"${row.score:z.3f}$"]
        p = "--" if np.isnan(row.p_value) else np.format_float_positional(row.p_value, 2, fractional=False, trim="-")
        cells += [f"$[{row.low:z.3f}, {row.high:z.3f}]$", p + r"$^\dagger$" * marked] if tested else []
        space = r"\addlinespace " * (last not in (None, names) and table.metric.nunique() > 1)
        lines.append(space + " & ".join(cells) + r" \\")
        last = names
    heads = ["A", "B", "Metric", "Score", *[r"95\% interval", "$p$"] * int(tested)]
    kind = "longtable" if len(table) > MOST_LINES else "tabular"
    top = [rf"\begin{{{kind}}}{{{'lllrcl'[: len(heads)]}}}", r"\toprule", " & ".join(heads) + r" \\", r"\midrule"]
    warning = r"\multicolumn{6}{l}{\footnotesize $^\dagger$No valid test: the data break its assumptions.} \\"
    end = [r"\bottomrule", *[warning] * int(invalid.any()), rf"\end{{{kind}}}", ""]
    return "\n".join([*top, *[r"\endhead"] * (kind == "longtable"), *lines, *end])
