"""The picture of many verdicts: a row for each claim, and in each cell the number that decides it."""

import textwrap
from collections.abc import Mapping, Sequence
from string import ascii_lowercase

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from relalign.study import plots
from relalign.study.claims.rules import FAILS, HOLDS, NO_VERDICT, UNDECIDED

FILLS = {HOLDS: "#a6d3ee", FAILS: "#f5b97f", UNDECIDED: "#ececec", NO_VERDICT: "#f9f9f9"}
HEADING_HEIGHT = 0.5  # in rows of the grid


def draw_verdicts(table: pd.DataFrame, by: str, columns: Sequence[str]) -> Figure:
    """Draw a grid of verdicts: the paper's claims, then our own questions, with each row's statistics beside it.

    A cell gives the verdict, the unit of its number, the number with its interval, and the number before training.

    Args:
        table: rows of `verdicts`.
        by: its column that runs across the grid. If that is "system", a frame marks where the paper makes a claim.
        columns: the values of that column, in order.

    Returns:
        The figure.

    Example:
        >>> from relalign.study import Study
        >>> row = Study().table("claims").query("claim == 'rnns_align' and system == 'hopf'")
        >>> figure = draw_verdicts(row, "system", ["hopf"])
        >>> "alignment" in [text.get_text() for text in figure.axes[0].texts]
        True
    """
    table = table.fillna({"unit": "", "rule": ""})  # an empty text is read from a file as NaN
    is_ours = table.scope == "ours"
    sections = {
        "The paper's claims": table[~is_ours],
        "Our own questions, which the paper does not ask": table[is_ours],
    }
    sections = {title: rows for title, rows in sections.items() if len(rows)}

    width = max(1, len(columns))
    height = max(1, table.statement.nunique() + HEADING_HEIGHT * len(sections))
    figure, ax = plt.subplots(figsize=(4.7 + 0.98 * width, 0.7 + 0.62 * height))
    right_of_grid = len(columns) - 0.4

    y = 0.0
    statement_at = {}
    for title, section in sections.items():
        ax.text(-0.47, y - 0.2, title, va="center", fontsize=9, weight="bold", in_layout=False)
        y += HEADING_HEIGHT
        for statement, rows in section.groupby("statement", sort=False):
            letters = _letters(rows)
            for row in rows.to_dict("records"):
                is_framed = by == "system" and row["scope"] == "paper"
                _draw_cell(ax, columns.index(row[by]), y, row, letters[row["statistic"]], is_framed)
            ax.text(right_of_grid, y, _describe_statistics(rows, letters), va="center", fontsize=7, color="0.2")
            statement_at[y] = textwrap.fill(statement, 28)
            y += 1

    ax.text(right_of_grid, -0.55, "the cell's number,\nand where it must lie", va="bottom", fontsize=9)
    ax.set_xticks(range(len(columns)), [textwrap.fill(plots.label(name), 13) for name in columns])
    ax.set_yticks(list(statement_at), list(statement_at.values()))
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    ax.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=8)  # the grid is laid out for this size
    ax.spines[:].set_visible(False)
    return figure


def _letters(rows: pd.DataFrame) -> dict[str, str]:
    """A letter for each statistic, if the cells of one claim show more than one."""
    statistics = rows.statistic.unique()
    if len(statistics) == 1:
        return {statistics[0]: ""}
    return {statistic: f"({letter}) " for statistic, letter in zip(statistics, ascii_lowercase, strict=False)}


def _describe_statistics(rows: pd.DataFrame, letters: Mapping[str, str]) -> str:
    """The text beside one claim's cells: each statistic that they show, with its rule."""
    lines = []
    for statistic, letter in letters.items():
        rules = rows.rule[rows.statistic == statistic].unique()
        rule = rules[0] if len(rules) == 1 else "set by each chance level"
        unbroken_rule = rule.replace(" ", "\N{NO-BREAK SPACE}")
        lines.append(textwrap.fill(f"{letter}{statistic}: {unbroken_rule}", 42))
    return "\n".join(lines)


def _draw_cell(ax: Axes, x: float, y: float, row: dict, letter: str, is_framed: bool) -> None:
    """One verdict, as a coloured box with four lines of text."""
    frame_width = 1 if is_framed else 0
    ax.add_patch(Rectangle((x - 0.47, y - 0.46), 0.94, 0.92, fc=FILLS[row["verdict"]], ec="0.1", lw=frame_width))

    def write(offset: float, text: str, size: float, colour: str = "black") -> None:
        ax.text(x, y + offset, text, fontsize=size, color=colour, ha="center", va="center", in_layout=False)

    write(-0.3, row["verdict"], size=8)
    write(-0.08, letter + row["unit"], size=6.5, colour="0.3")
    if pd.notna(row["estimate"]):
        write(0.12, _number_with_interval(row), size=7)
    if pd.notna(row["untrained"]):
        write(0.32, f"untrained {row['untrained']:z.2f}", size=6.5, colour="0.3")


def _number_with_interval(row: dict) -> str:
    """Such as "0.22 ± 0.14". With one seed there is no interval."""
    half = (row["high"] - row["low"]) / 2
    digits = 3 if half < 0.05 else 2
    number = f"{row['estimate']:z.{digits}f}"
    return f"{number} ± {half:.{digits}f}" if np.isfinite(half) else number
