"""The table of a comparison as text, as HTML and as LaTeX. In each, the names of the spaces stay plain text."""

import textwrap
from collections.abc import Hashable, Iterable
from html import escape

import numpy as np
import pandas as pd

from relalign.toolkit.comparison import validity
from relalign.toolkit.readers.table import printable

NUMBER_FORMATS = {"score": "{:z.3f}", "low": "{:z.3f}", "high": "{:z.3f}", "p_value": "{:.3g}"}
MOST_OPEN_ROWS = 18  # a longer table starts folded in Jupyter
MOST_TABULAR_ROWS = 40  # a longer LaTeX table may break across pages

# pdflatex takes these characters only as commands of mathematics.
GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho varsigma sigma tau "
    "upsilon phi chi psi omega"
)
GREEK = dict(zip("αβγδεζηθικλμνξοπρςστυφχψω", GREEK_NAMES.split(), strict=True))
CAPITAL_GREEK = {letter: GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΥΦΨΩ"}
MATH_COMMANDS = GREEK | CAPITAL_GREEK | {"≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"}

LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*-`'"},  # these would join with what comes before
    **{character: f"$\\{command}$" for character, command in MATH_COMMANDS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "−": "$-$",
}


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Turn each cell into text. A number that was never computed is blank, and one that an invalid test lacks is NaN.

    Args:
        table: Rows of a comparison's table.

    Returns:
        The texts, without the columns that would be all blank.

    Example:
        >>> row = dict(a="x", b="y", metric="cka", score=2 / 3, low=np.nan, high=np.nan, p_value=np.nan, null="none")
        >>> as_text(pd.DataFrame([row]))
           a  b metric  score  null
        0  x  y    cka  0.667  none
    """
    texts = table.copy()
    for column in ("a", "b"):
        texts[column] = [printable(str(name)) for name in table[column]]

    is_invalid = validity.is_invalid(table)
    for column, number_format in NUMBER_FORMATS.items():
        is_missing = table[column].isna()
        if is_missing.all() and not is_invalid.any():
            del texts[column]
        else:
            placeholders = np.where(is_invalid, "NaN", "")
            texts[column] = np.where(is_missing, placeholders, table[column].map(number_format.format))
    return texts


def as_html(table: pd.DataFrame, notes: list[str], heatmaps: str, readings: Iterable[str] = ()) -> str:
    """Put together what Jupyter shows of a comparison.

    Args:
        table: Rows of a comparison's table.
        notes: Its notes, as plain text.
        heatmaps: Its heatmaps, as HTML.
        readings: What each space was read as, as plain text.

    Returns:
        The readings, the heatmaps, the table and the notes, as HTML.

    Example:
        >>> row = dict(a="x", b="y", metric="cka", score=0.5, low=0.4, high=0.6, p_value=0.01, null="swap")
        >>> "<li>p &lt; 0.05</li>" in as_html(pd.DataFrame([row]), ["p < 0.05"], heatmaps="")
        True
    """
    rows = as_text(table).to_html(index=False, max_rows=600, border=0)
    details_tag = "<details open>" if len(table) <= MOST_OPEN_ROWS else "<details>"
    note_items = "".join(f"<li>{escape(note)}</li>" for note in notes)
    reading_lines = "".join(f"<div>{escape(reading)}</div>" for reading in readings)
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # keeps Jupyter from reading dollar signs as mathematics
        f"{reading_lines}{heatmaps}{details_tag}<summary>the table</summary>{rows}</details>"
        f"<ul>{note_items}</ul></div>"
    )


def as_latex(table: pd.DataFrame) -> str:
    r"""Write a LaTeX table. A row without a valid test has dashes, and a footnote gives the reason.

    Args:
        table: Rows of a comparison's table.

    Returns:
        A `tabular`, or beyond 40 rows a `longtable`, with the rules of booktabs.

    Example:
        >>> row = dict(a="gru_1", b="mlp", metric="cka", score=0.5, low=0.4, high=0.6, p_value=0.01, null="swap")
        >>> print(as_latex(pd.DataFrame([row])).splitlines()[4])
        gru\_1 & mlp & cka & $0.500$ & $[0.400, 0.600]$ & 0.01 \\
    """
    footnote = validity.footnote(table)
    has_tests = bool(footnote) or table[["low", "p_value"]].notna().any(axis=None)
    heads = ["A", "B", "Metric", "Score"]
    alignments = "lllr"
    if has_tests:
        heads += [r"95\% interval", "$p$"]
        alignments += "cl"
    environment = "longtable" if len(table) > MOST_TABULAR_ROWS else "tabular"

    lines = [rf"\begin{{{environment}}}{{{alignments}}}", r"\toprule", " & ".join(heads) + r" \\", r"\midrule"]
    if environment == "longtable":
        lines.append(r"\endhead")
    lines += _latex_rows(table, has_tests)
    lines.append(r"\bottomrule")
    if footnote:
        for part in textwrap.wrap(rf"$^\dagger${footnote}", 80):  # a long line would widen the table
            lines.append(rf"\multicolumn{{6}}{{l}}{{\footnotesize {part}}} \\")
    lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def _latex_rows(table: pd.DataFrame, has_tests: bool) -> list[str]:
    """A line for each row. The names of a pair are written once, and a gap sets it off from the next pair."""
    has_several_metrics = table.metric.nunique() > 1
    lines: list[str] = []
    previous_names = None
    for row in table.itertuples():
        names = [latex_text(row.a), latex_text(row.b)]
        starts_pair = names != previous_names
        cells = names if starts_pair else ["", ""]
        cells = [*cells, latex_text(row.metric), f"${row.score:z.3f}$"]
        if has_tests:
            cells += _latex_test(row.low, row.high, row.p_value, row.null)
        line = " & ".join(cells) + r" \\"
        if starts_pair and lines and has_several_metrics:
            line = rf"\addlinespace {line}"
        lines.append(line)
        previous_names = names
    return lines


def latex_text(name: Hashable) -> str:
    r"""Escape a user's text, so that LaTeX prints it as it is.

    Args:
        name: Anything with a `str`.

    Returns:
        The text for LaTeX.

    Example:
        >>> print(latex_text("50% of gru_1"))
        50\% of gru\_1
    """
    return "".join(LATEX_ESCAPES.get(character, character) for character in printable(str(name)))


def _latex_test(low: float, high: float, p_value: float, null: str) -> list[str]:
    """The cells of a row's interval and its p-value."""
    if validity.sign_in(null):
        return ["--", r"--$^\dagger$"]
    interval = "--" if np.isnan(low) else f"$[{low:z.3f}, {high:z.3f}]$"
    p_text = "--" if np.isnan(p_value) else np.format_float_positional(p_value, 2, fractional=False, trim="-")
    return [interval, p_text]
