"""Where a text file's table starts, and what its header is, judged from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from relalign.data.readers.cells import COMMENT, WHITESPACE, find_separator, is_missing, is_number, split
from relalign.data.readers.columns import DATE, UNIT, role
from relalign.errors import InputError

UNITS = re.compile(
    rf"|-|[(\[].*[)\]]|{UNIT}|(?-i:(?!NA|na))[mµμunkc]?(v|a|m|g|hz|pa)(/s\^?2?)?|rad|deg|°c?|%|a\.u\.", re.I
)
ONE_COLUMN = "\t"


class Layout(NamedTuple):
    separator: str
    names: list[str] | None
    start: int  # the line of the first row of numbers
    rows: list[list[str]]  # the first rows, all of one width
    skipped: int  # lines of titles and units


def find_layout(head: Sequence[tuple[int, str]]) -> Layout:
    lines = {number: line for number, line in head if not COMMENT.match(line)}
    separator = _separator(lines)
    rows = {number: cells for number, line in lines.items() if (cells := split(line, separator))}
    patterns = Counter(_pattern(cells) for cells in reversed(rows.values()) if any(map(is_number, cells)))
    if not patterns:
        raise InputError("no rows of plain numbers were found; save one row of numbers for each sample")
    usual = patterns.most_common(1)[0][0]

    above: dict[int, list[str]] = {}
    for start, cells in rows.items():
        labelled = any(len(row) == len(usual) and (not row[0] or any(map(role, row))) for row in above.values())
        if labelled and _pattern(cells) == usual:  # a row whose label may look like a column's name
            break
        is_units = above and len(cells) > 1 and all(map(UNITS.fullmatch, cells))
        if _is_data(cells, usual) and not _is_header(cells) and not is_units:
            break
        above[start] = cells
    else:
        raise InputError("no rows of numbers follow the header; save one row of numbers for each sample")
    for number, cells in list(above.items())[-1:]:
        if len(cells) == len(usual) and any(_pattern(cells)) and not _is_header(cells):
            start = number  # with a number in it, this is a broken row and not a header
            del above[number]
    body = [cells for number, cells in rows.items() if number >= start]

    comments = [COMMENT.sub("", line, count=1) for n, line in head if n < start and n not in lines]
    names = _header(above, comments, separator, body, len(usual))
    if names is None and body[0] == [str(j) for j in range(len(usual))] and len(body) > 1:
        if len(usual) < 3 or not any(re.search("[.,]", cell) for cells in body for cell in cells):
            raise InputError(
                f"line {start} may be pandas' column numbers or the first row; "
                "replace it by column names, or put column names above it"
            )
        names, body, start = body[0], body[1:], start + 1
    width = len(names) if names else len(usual)
    skipped = max(len(above) - (names is not None), 0)
    return Layout(separator, names, start, [(cells + [""] * width)[:width] for cells in body], skipped)


def _separator(lines: dict[int, str]) -> str:
    """Lines such as "1,5" are two whole numbers or one decimal, and only a header can tell."""
    pairs = [n for n, line in lines.items() if re.fullmatch(r"\s*-?\d+,\d+([eE][-+]?\d+)?\s*", line)]
    rest = [line.strip() for n, line in lines.items() if pairs and n >= pairs[0]]
    if not rest or not all(is_number(line) and "." not in line or is_missing(line) for line in rest):
        return find_separator(list(lines.values()))
    above = [line for n, line in lines.items() if n < pairs[0] and not is_number(line.strip())]
    if not above:
        raise InputError(
            f"{lines[pairs[0]]!r} in line {pairs[0]} may be two numbers or one with a decimal comma; "
            "put a name for each column above it"
        )
    return "," if "," in above[-1] else ONE_COLUMN


def _pattern(cells: Sequence[str]) -> tuple[bool, ...]:
    return tuple(map(is_number, cells))


def _is_header(cells: Sequence[str]) -> bool:
    """Words alone, or numbered channels beside a named time or trial column or pandas' index."""
    numbers = [cell for cell in cells if is_number(cell)]
    if any(map(DATE.match, cells)) or all(is_missing(cell) for cell in cells):
        return False
    if not numbers:
        return True
    counting = numbers in ([str(j + first) for j in range(len(numbers))] for first in (0, 1))
    counting &= not any(cell and is_missing(cell) for cell in cells)
    return any(role(cell) for cell in cells if not is_number(cell)) or counting and len(numbers) < len(cells)


def _is_data(cells: Sequence[str], usual: tuple[bool, ...]) -> bool:
    """A broken first row counts too, so that it is reported instead of being skipped as a title."""
    if all(is_number(cell) or is_missing(cell) for cell in cells):
        return True
    if len(cells) == len(usual):
        return any(is_number(cell) or DATE.match(cell) for cell in cells) and (
            _pattern(cells) == usual or is_number(cells[0]) or 2 * sum(_pattern(cells)) >= sum(usual) > 2
        )
    return len(cells) > 1 and is_number(cells[0]) and sum(_pattern(cells)) > len(cells) / 2


def _header(
    above: dict[int, list[str]], comments: list[str], separator: str, body: list[list[str]], width: int
) -> list[str] | None:
    """The names among the lines above the table; failing that in its last comment, as NumPy writes them."""
    if separator == WHITESPACE:
        above = {number: _join_units(cells) for number, cells in above.items()}
    fitting = [cells for cells in above.values() if len(cells) == width]
    fitting = [cells for cells in fitting if not all(map(UNITS.fullmatch, cells))] or fitting[:1]
    if fitting:
        words = [cells for cells in fitting if _is_header(cells) and not any(_pattern(cells))]
        named = [cells for cells in words if separator != WHITESPACE and any(map(role, cells))]
        return fitting[-1] if any(map(role, fitting[-1])) or not named else named[-1]
    if above:
        number, cells = list(above.items())[-1]
        firsts = [row[0] for row in body]
        labelled = all(c.isdigit() or not is_number(c) for c in firsts) and len(set(firsts)) == len(firsts)
        if len(cells) == width - 1 and labelled and (width > 2 or firsts[:2] in (["0", "1"], ["1", "2"])):
            return ["", *cells]  # R and DataFrame.to_string leave the row labels without a heading
        if len(cells) > 1 and _is_header(cells) and (any(map(role, cells)) or separator != WHITESPACE):
            if len(cells) > width and separator != WHITESPACE:
                return cells  # the last columns are empty, which is reported with its place
            if any(map(role, cells)) or len(cells) == width - 1:
                raise InputError(
                    f"line {number} names {len(cells)} columns but the rows have {width}; "
                    "name each column, or start the line with # if it is a title"
                )
    for candidate in dict.fromkeys([separator, ",", WHITESPACE]) if comments else ():
        cells = _join_units(split(comments[-1].lstrip(" "), candidate))
        is_prose = any(cell.endswith((",", ";", ":", ".")) for cell in cells)
        if (
            len(cells) == width
            and _is_header(cells)
            and not is_prose
            and (candidate == separator or any(map(role, cells)))
        ):
            return cells
    return None


def _join_units(cells: list[str]) -> list[str]:
    """["time", "(s)", "x"] -> ["time (s)", "x"]."""
    joined: list[str] = []
    for cell in cells:
        if joined and cell.startswith(("(", "[")) and not cells[0].startswith(("(", "[")):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined
