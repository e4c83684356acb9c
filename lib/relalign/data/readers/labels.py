"""A text file with a trial label for each row."""

from pathlib import Path

import numpy as np

from relalign.data.readers.cells import COMMENT, WHITESPACE, is_number, read_lines, split
from relalign.data.readers.columns import parse_labels, role
from relalign.errors import InputError


def read_text_labels(path: Path, N: int) -> tuple[np.ndarray, str]:
    """The labels, and a remark on the header. Labels may be words, so their number N helps to find it."""
    lines = [(n, line) for n, line in read_lines(path) if not COMMENT.match(line)]
    if not lines:
        raise InputError("no labels were found; give one label for each row")
    separator = next((s for s in ";\t," if s in lines[-1][1]), "\t")
    first, last = lines[0][1].split(), lines[-1][1].split()
    if separator not in lines[-1][1] and len(first) == len(last) and "trial" in map(role, {*first} - {*last}):
        separator = WHITESPACE
    rows = [(n, split(line, separator) or [""]) for n, line in lines]
    if len(rows) == 1:  # all labels on one line
        cells = rows[0][1] if len(rows[0][1]) > 1 else first
        return parse_labels(cells, [rows[0][0]] * len(cells)), ""

    named = [
        (i, j)
        for i, (_, cells) in enumerate(rows[:20])
        for j, cell in enumerate(cells)
        if role(cell) == "trial" and not any(cell in later for _, later in rows[i + 1 :])
    ]
    if len(named) > 1:
        raise InputError("several columns may hold the labels; keep one, named 'trial'")
    if named:
        start, column = named[0][0] + 1, named[0][1]
    else:
        top = rows[0][1]
        column = len(rows[-1][1]) - 1
        if column > 1 or column == 1 and top[0] and role(top[0]) != "index":
            raise InputError("the file has several columns; name the one with the labels 'trial'")
        unique_word = not is_number(top[-1]) and all(cells[-1] != top[-1] for _, cells in rows[1:])
        over_numbers = unique_word and all(is_number(cells[-1]) for _, cells in rows[1:])
        start = int(column == 1 or over_numbers or len(rows) == N + 1 and (unique_word or top == ["0"]))
    cells = [cells[column] if column < len(cells) else "" for _, cells in rows[start:]]
    remark = f"; line {rows[start - 1][0]} is the header" if start else ""
    return parse_labels(cells, [n for n, _ in rows[start:]]), remark
