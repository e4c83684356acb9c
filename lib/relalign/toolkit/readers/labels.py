"""A file with the trial of each row, as `groups` and `--groups` take it."""

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers import cells, files, text
from relalign.toolkit.readers.roles import named_role


def read_labels(source: str, N: int) -> tuple[np.ndarray, str]:
    """Read a label for each of N rows: numbers or words, with or without a header.

    Args:
        source: a file, or "file:key". If it has several columns, one must be named "trial".
        N: the number of rows, which helps to tell a header from a label.

    Returns:
        The labels as text, and an account of what was read.

    Example:
        >>> read_labels("absent.csv", N=4)
        Traceback (most recent call last):
        relalign.errors.InputError: absent.csv: no such file; check the path
    """
    with files.naming(source):
        content, name, _ = files.load(source)
        if isinstance(content, bytes):
            column, remarks = _column_of_labels(_grid(content), N)
        else:
            array = np.squeeze(np.asarray(content))
            if array.ndim != 1:
                raise InputError(f"the array has shape {array.shape}; save one label for each row")
            column, remarks = pd.Series(array, np.arange(len(array)) + 1), []
        labels, on_spelling = cells.to_trials(column, "line" if isinstance(content, bytes) else "row")
        if len(labels) != N:
            raise InputError(f"{len(labels)} labels for {N} rows; give one label for each row")
    return labels, "; ".join([f"{name}: {N} labels in {len(np.unique(labels))} groups", *remarks, *on_spelling])


def _separator(lines: list[str]) -> str:
    """A label may hold spaces, so they separate cells only in a single line, or under a heading such as "trial"."""
    for mark in ";\t,":
        if mark in lines[-1]:
            return mark

    first_words = lines[0].split()
    last_words = lines[-1].split()
    heading_names_trial = any(named_role(word) == "trial" for word in first_words if word not in last_words)
    if len(lines) == 1 or (heading_names_trial and len(first_words) == len(last_words)):
        return " "
    return "\t"


def _grid(content: bytes) -> pd.DataFrame:
    """The cells by line number."""
    lines, _comments = text.read_lines(content)
    if not lines:
        raise InputError("no labels were found; give one label for each row")
    separator = _separator(list(lines.values()))
    rows = [text.split(line, separator) for line in lines.values()]
    width = max(len(row) for row in rows)
    padded_rows = [row + [""] * (width - len(row)) for row in rows]
    return pd.DataFrame(padded_rows, index=list(lines), dtype=object)


def _column_of_labels(grid: pd.DataFrame, N: int) -> tuple[pd.Series, list[str]]:
    """The cells under the heading "trial", or else those of the only column; and a remark on the header."""
    height, width = grid.shape
    if height == 1:  # all the labels are on one line
        return pd.Series(grid.iloc[0].to_numpy(), grid.index.repeat(width)), []

    headings = []  # the line and the column of each cell that names the trial, and is not itself a repeated label
    for (number, j), cell in grid[:20].stack().items():
        if named_role(cell) == "trial" and (grid[j] == cell).sum() == 1:
            headings.append((number, j))
    has_index = width == 2 and named_role(grid.iloc[0, 0]) == "id"
    if len(headings) > 1 or (not headings and width > 1 and not has_index):
        raise InputError("the file has several columns; name the one with the labels 'trial'")
    number, j = headings[0] if headings else (grid.index[0], width - 1)
    column = grid[j].loc[number:]

    top, rest = column.iloc[0], column.iloc[1:]
    top_is_lone_word = not cells.NUMBER.fullmatch(top) and top not in set(rest)
    word_over_numbers = top_is_lone_word and rest.str.fullmatch(cells.NUMBER).all()
    one_cell_too_many = len(rest) == N and (top_is_lone_word or top == "0")  # pandas heads an unnamed column with 0
    if headings or has_index or word_over_numbers or one_cell_too_many:
        return rest, [f"line {number} is the header"]
    return column, []
