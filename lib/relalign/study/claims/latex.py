"""The verdicts as a LaTeX table: a row for each claim, and a column for each system."""

from collections.abc import Sequence
from string import ascii_lowercase

import numpy as np
import pandas as pd

from relalign.study.claims.rules import FAILS, HOLDS, NO_VERDICT, UNDECIDED
from relalign.study.plots import SYSTEM_NAMES
from relalign.toolkit.comparison.tables import latex_text

MARKS = {HOLDS: r"$\checkmark$", FAILS: r"$\times$", UNDECIDED: "?", NO_VERDICT: "--"}
MOST_SYSTEMS = 10  # that fit across a page. Further ones go into another table
MARK_WIDTH = 1.9  # of a column of marks, in em
SPACING = (r"\footnotesize", r"\setlength{\tabcolsep}{0pt}", r"\setlength{\fboxsep}{1.2pt}")


def verdicts_to_latex(claims: pd.DataFrame, about: Sequence[str], estimates: bool = False) -> str:
    r"""Write some verdicts as a table that is as wide as the text. Nothing is judged again.

    Args:
        claims: rows of `verdicts`.
        about: phrases that say which study they are of, as plain text.
        estimates: whether to give the number that decides each verdict, with its interval.

    Returns:
        A `table`, or with estimates a `longtable`, with its caption. Its first line names the packages that it needs.

    Example:
        >>> from relalign.study import Study
        >>> row = Study().table("claims").query("claim == 'rnns_align' and system == 'hopf'")
        >>> r"on the logistic map & \fbox{" in verdicts_to_latex(row, ["published study"])
        True
    """
    if claims.empty:
        return "% No claim could be judged in this study.\n"
    claims = claims.fillna({"rule": ""})  # an empty text is read from a file as NaN
    judged = list(claims.system.unique())
    systems = [system for system in SYSTEM_NAMES if system in judged]
    systems += [system for system in judged if system not in SYSTEM_NAMES]

    packages = "amssymb,booktabs,graphicx,longtable" if estimates else "amssymb,booktabs,graphicx"
    label = "tab:verdict-estimates" if estimates else "tab:verdicts"
    write_table = _table_of_estimates if estimates else _table_of_marks
    caption = rf"\caption[Verdicts]{{{_caption(claims, about, estimates)}}}\label{{{label}}}"

    lines = [rf"% Needs \usepackage{{{packages}}}"]
    for start in range(0, len(systems), MOST_SYSTEMS):
        columns = systems[start : start + MOST_SYSTEMS]
        lines += write_table(claims[claims.system.isin(columns)], columns, caption)
        caption = rf"\caption[Verdicts, continued]{{Table~\ref{{{label}}} for further systems.}}"
    return "\n".join(lines) + "\n"


# The caption


def _caption(claims: pd.DataFrame, about: Sequence[str], estimates: bool) -> str:
    explained = [verdict for verdict in MARKS if verdict != NO_VERDICT or (claims.verdict == verdict).any()]
    key = ", ".join(f"{MARKS[verdict]}~{verdict}" for verdict in explained)
    sentences = [
        rf"Verdicts on the claims of Kucukahmetler et al.\ by relalign ({latex_text('; '.join(about))}).",
        f"Marks: {key}; an empty cell was not judged.",
    ]
    if (claims.scope == "paper").any():
        sentences.append("A frame marks where the paper makes the claim.")
    if estimates:
        sentences.append("Under each mark is the statistic that decides it, with the half-width of its interval.")
    sentences.append(_describe_intervals(claims))
    return " ".join(sentences)


def _describe_intervals(claims: pd.DataFrame) -> str:
    """The correction is read from each row's level, so that it is told truly whichever rows are shown."""
    if claims.level.isna().any():
        return "The study did not record the level of its intervals."
    corrected_over = (0.05 / (1 - claims.level)).round().astype(int)
    if corrected_over.max() == 1:
        return r"Verdicts rest on 95\% intervals, each for a single system."

    shown = claims.groupby(["claim", "scope"]).system.transform("size")
    with_hidden_ones = ", including those that are not shown" if (corrected_over > shown).any() else ""
    return (
        rf"Verdicts rest on 95\% intervals, Bonferroni-corrected for each claim over up to {corrected_over.max()} "
        f"systems{with_hidden_ones}; those where the paper makes it are counted apart from the others."
    )


# The two tables


def _table_of_marks(claims: pd.DataFrame, systems: list[str], caption: str) -> list[str]:
    """A line for each claim. The statements get the width that the marks leave."""
    statement_column = rf"p{{\dimexpr\linewidth-{MARK_WIDTH * len(systems):.1f}em\relax}}"
    lines = [r"\begin{table}", caption, r"\medskip", *SPACING, r"\renewcommand{\arraystretch}{1.2}"]
    lines.append(rf"\begin{{tabular}}{{{statement_column}{'c' * len(systems)}}}")
    lines += [r"\toprule", _row(["", *_heads(systems, f"{MARK_WIDTH}em")])]
    for title, section in _sections(claims).items():
        lines += [r"\midrule", _across(len(systems) + 1, rf"\textbf{{{title}}}")]
        for statement, rows in section.groupby("statement", sort=False):
            marks = {row["system"]: _mark(row) for row in rows.to_dict("records")}
            first_cell = rf"\raggedright\hangindent=1em {latex_text(statement)}"
            lines.append(_row([first_cell, *(marks.get(system, "") for system in systems)]))
    return [*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"]


def _table_of_estimates(claims: pd.DataFrame, systems: list[str], caption: str) -> list[str]:
    """The numbers need the whole width, so each statement stands above its cells. The table may run over pages."""
    head = [r"\toprule", _row(_heads(systems, rf"\dimexpr\linewidth/{len(systems)}\relax")), r"\midrule"]
    lines = [r"\begingroup", *SPACING, r"\setlength{\LTcapwidth}{\linewidth}"]
    lines.append(rf"\begin{{longtable}}{{{'c' * len(systems)}}}")
    lines += [_row([caption]), *head, r"\endfirsthead", *head, r"\endhead", r"\bottomrule", r"\endfoot"]
    for title, section in _sections(claims).items():
        lines.append(_across(len(systems), rf"\textbf{{{title}}}") + "*")  # the star forbids a page break
        for _, rows in section.groupby("statement", sort=False):
            lines += [*_claim_with_estimates(rows, systems), r"\addlinespace"]
    return [*lines, r"\end{longtable}", r"\endgroup"]


def _claim_with_estimates(rows: pd.DataFrame, systems: list[str]) -> list[str]:
    """The statement with its statistics, and a line each of marks, estimates and half-widths."""
    letters = dict(zip(rows.statistic.unique(), ascii_lowercase, strict=False))
    has_several = len(letters) > 1
    statistics = []
    for statistic, letter in letters.items():
        rules = rows.rule[rows.statistic == statistic].unique()
        rule = rules[0] if len(rules) == 1 else "set by each chance level"
        prefix = f"({letter}) " if has_several else ""
        statistics.append(f"{prefix}{statistic}: {rule}")
    heading = rf"{latex_text(rows.statement.iloc[0])}\newline\textit{{{latex_text('; '.join(statistics))}}}"

    cells = {}
    for row in rows.to_dict("records"):
        superscript = rf"\rlap{{\textsuperscript{{{letters[row['statistic']]}}}}}" if has_several else ""
        cells[row["system"]] = [_mark(row) + superscript, *_estimate_and_half_width(row)]
    marks, estimates, half_widths = zip(*(cells.get(system, ["", "", ""]) for system in systems), strict=True)
    return [_across(len(systems), heading) + "*", _row(marks) + "*", _row(estimates) + "*", _row(half_widths)]


def _estimate_and_half_width(row: dict) -> list[str]:
    """With one seed there is no interval, and after a divergence there may be no estimate."""
    half_width = (row["high"] - row["low"]) / 2
    digits = 3 if half_width < 0.05 else 2
    estimate = f"${row['estimate']:z.{digits}f}$" if np.isfinite(row["estimate"]) else ""
    interval = rf"$\pm{half_width:.{digits}f}$" if np.isfinite(half_width) else ""
    return [estimate, interval]


# What both are made of


def _sections(claims: pd.DataFrame) -> dict[str, pd.DataFrame]:
    is_ours = claims.scope == "ours"
    sections = {
        "The paper's claims": claims[~is_ours],
        "Further questions, which the paper does not ask": claims[is_ours],
    }
    return {title: rows for title, rows in sections.items() if len(rows)}


def _heads(systems: list[str], width: str) -> list[str]:
    """Upright names, in boxes that give the columns their width."""
    names = [latex_text(SYSTEM_NAMES.get(system, system)) for system in systems]
    return [rf"\makebox[{width}]{{\rotatebox{{90}}{{\strut {name}}}}}" for name in names]


def _mark(row: dict) -> str:
    box = rf"\makebox[1.1em]{{\vphantom{{?}}{MARKS[row['verdict']]}}}"  # so that all frames have one size
    return rf"\fbox{{{box}}}" if row["scope"] == "paper" else box


def _across(column_count: int, text: str) -> str:
    return _row([rf"\multicolumn{{{column_count}}}{{p{{\linewidth}}}}{{\raggedright {text}}}"])


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
