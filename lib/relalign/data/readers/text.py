"""Tables of text, read line by line so that memory holds the numbers and never the whole text."""

import re
from array import array
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from relalign.data.readers.cells import COMMENT, Numbers, read_lines, split
from relalign.data.readers.columns import assign_roles, parse_labels, parse_times
from relalign.data.readers.layout import find_layout
from relalign.data.readers.table import Table, count, listing, plain_name
from relalign.errors import InputError

HEAD_LINES = 200


def read_text(path: Path) -> Table:
    source = read_lines(path)
    head, comments = [], 0
    for number, line in source:
        head.append((number, line))
        comments += bool(COMMENT.match(line))
        if len(head) - comments == HEAD_LINES:
            break
    separator, names, start, first_rows, skipped = find_layout(head)
    width = len(first_rows[0])
    roles = assign_roles(names, first_rows)
    titles = [repr(names[j]) if names and names[j] else str(j + 1) for j in range(width)]
    channels = [j for j in range(width) if j not in roles]
    if not channels:
        raise InputError(f"no channels beside {listing(titles)}; add the columns of numbers, or rename one")

    numbers, values, lines = Numbers(separator), array("d"), array("q")
    channel_titles = [titles[j] for j in channels]
    aside: dict[int, list[str]] = {j: [] for j in roles}
    for number, line in chain(head, source):
        if number < start:
            continue
        cells = [] if COMMENT.match(line) else split(line, separator)
        if not cells and line.strip() != '""':  # pandas writes a lone missing value as ""
            skipped += 1
            continue
        if len(cells) > width or len(cells) < width and line.count(separator) < width - 1:
            raise InputError(
                f"line {number} has {count(len(cells), 'cell')} where the table has {width}; "
                "correct the line, or start it with # if it is a comment"
            )
        cells += [""] * (width - len(cells))
        values.extend(numbers.parse([cells[j] for j in channels] if roles else cells, number, channel_titles))
        lines.append(number)
        for j, column in aside.items():
            column.append(cells[j])

    for j, column in aside.items():
        _check_aside(column, lines, titles[j], roles[j])
    at = {role: j for j, role in roles.items()}
    time = trial = None
    if clock := [at[role] for role in ("date", "time") if role in at]:
        stamps = [" ".join(parts) for parts in zip(*(aside[j] for j in clock), strict=True)]
        time = parse_times(stamps, lines, titles[clock[-1]], numbers)
    if "trial" in at:
        trial = parse_labels(aside[at["trial"]], lines)
    numbers.check()
    table = np.frombuffer(values).reshape(len(lines), len(channels))
    if names is None and not roles:
        _check_unnamed_counter(table)

    labels = tuple(plain_name(names[j]) for j in channels) if names else None
    summary = f"{plain_name(path.name)}: {count(len(table), 'row')} x {count(len(channels), 'channel')}"
    summary += f" ({listing(labels)})" if labels else ", no header"
    if roles:
        summary += "; set aside: " + listing([f"column {titles[j]} ({role})" for j, role in roles.items()])
    if skipped:
        summary += f"; skipped {count(skipped, 'line')} of titles, units, comments or empty cells"
    return Table(table, summary, labels, time, trial, np.array(lines))


def _check_aside(cells: list[str], lines: Sequence[int], title: str, role: str) -> None:
    """No number of the table may hide in a column that is set aside."""
    if role == "empty" and any(cells):
        raise InputError(f"line {lines[cells.index('')]}, column {title} is empty; fill it in or remove it")
    if re.fullmatch("total|sum|mean|average", cells[-1], re.IGNORECASE) and cells.count(cells[-1]) == 1:
        raise InputError(f"line {lines[-1]} is a summary row ({cells[-1]!r}); remove it")


def _check_unnamed_counter(table: np.ndarray) -> None:
    """Without a header, a first column that alone rises in equal steps may be a clock or an index."""
    if len(table) < 5 or table.shape[1] < 2:
        return
    steps = np.diff(table[:, :2], axis=0)
    step = np.median(steps, axis=0)
    even = (step > 0) & ((np.abs(steps - step) < 0.02 * step).mean(0) > 0.9)
    if even[0] and (not even[1] or table.shape[1] > 2 and np.ptp(np.diff(table[:, -1])) > 0.02 * step[0]):
        raise InputError(
            "column 1 rises in equal steps, like a time or an index, but the file has no header; "
            "put column names above the numbers, with 'time' or 'index' for a column that is no channel"
        )
