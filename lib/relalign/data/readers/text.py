"""From text to a DataFrame whose index is the line: the separator, where the table starts, and its header."""

import csv
import io
import re
from collections import Counter

import pandas as pd
from bs4 import UnicodeDammit

from relalign.data.readers.cells import MISSING, NUMBER
from relalign.data.readers.roles import role
from relalign.data.readers.table import count
from relalign.data.readers.times import DATE, UNIT
from relalign.errors import InputError

MAX_BYTES = 2_000_000_000
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])|%|//)+")  # #N/A and #### are a spreadsheet's errors
UNITS = re.compile(
    rf"|-|[(\[].*[)\]]|{UNIT}|(?-i:(?!NA|na))[mµμunkc]?(v|a|m|g|hz|pa)(/s\^?2?)?|rad|deg|°c?|%|a\.u\.", re.I
)
Lines = dict[int, str]


def read_lines(content: bytes) -> tuple[Lines, Lines]:
    """The lines that hold cells, and the comments, by their numbers."""
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError("it holds binary data, or UTF-16 without its mark; save the table as CSV in UTF-8")
    lines, comments, numbered = {}, {}, enumerate(io.StringIO(text, newline=None), 1)
    for number, line in numbered:
        while line.count('"') % 2 and re.search(r'(^|[,;\t])"[^"]*$', line):  # a line break within a quoted cell
            if len(line) > 100_000 or not (more := next(numbered, (0, ""))[1]):
                raise InputError(f"a quote that opens in line {number} is not closed; close it")
            line = f"{line.rstrip()} {more}"
        if COMMENT.match(line):
            comments[number] = COMMENT.sub("", line, count=1).strip()
        elif line.strip(" \t\n,;|"):
            lines[number] = line.rstrip("\n")
    return lines, comments


def split(line: str, separator: str) -> list[str]:
    """A line's cells, without the empty ones at its end. Between spaces, a unit in brackets stays with its name."""
    line = re.sub(r" (?=[(\[])", "\xa0", " ".join(line.split())) if separator == " " else line.rstrip(f" {separator}")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def find_separator(lines: list[str]) -> str:
    """That of the last lines with digits. A comma comes last, since it may be a decimal mark."""
    sample = [line for line in lines if re.search(r"\d", line)][-10:]

    def numbers(separator: str) -> float:
        rows = [row for line in sample if len(row := split(line, separator)) > 1]
        return sum(map(sum, map(_pattern, rows))) / sum(map(len, rows)) if 2 * len(rows) > len(sample) else 0

    if found := [separator for separator in ";\t|" if numbers(separator)]:
        return found[0]
    with_commas = [cell for line in sample for cell in line.split() if "," in cell]
    if with_commas and all(re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell) for cell in with_commas):
        words = [line for line in lines if not all(_pattern(line.split())) and not re.search(r"\d,\d", line)]
        if not (header := (words or [""])[-1]) and len(sample[-1].split()) == 1:
            problem = f"{with_commas[0]!r} may be two numbers or one with a decimal comma"
            raise InputError(f"{problem}; put a name for each column above it")
        return "," if "," in header else " " if len(sample[-1].split()) > 1 else "\t"
    return " " if numbers(" ") > numbers(",") else ","


def read_frame(content: bytes, separator: str = "") -> tuple[pd.DataFrame, str, list[str]]:
    """The cells, the separator and remarks. The columns have names if there is a header, and otherwise numbers."""
    lines, comments = read_lines(content)
    head = {n: lines[n] for n in list(lines)[:200]}
    separator = separator or find_separator(list(head.values()))
    start, width, names, said = _layout({n: split(line, separator) for n, line in head.items()}, comments, separator)
    body = {n: line.rstrip(f" \t{separator}") for n, line in lines.items() if n >= start}
    text = "\n".join([separator.join("0" * width), *body.values()])  # the first line tells pandas the width
    options = {"na_filter": False, "skip_blank_lines": False, "low_memory": False, "float_precision": "round_trip"}
    try:
        frame = pd.read_csv(
            io.StringIO(text), sep=r"\s+" if separator == " " else separator, skipinitialspace=True, **options
        )
        if not isinstance(frame.index, pd.RangeIndex) or len(split(body[start], separator)) > width:
            raise pd.errors.ParserError
    except pd.errors.ParserError:
        n, cells = next(((n, len(c)) for n in body if len(c := split(body[n], separator)) > width), (start, width))
        fix = "correct the line, or start it with # if it is a comment"
        raise InputError(f"line {n} has {count(cells, 'cell')} where the table has {width}; {fix}") from None
    if gaps := max(body) - start + 1 - len(body):
        said.append(f"passed over {count(gaps, 'blank or comment line')}")
    return frame.set_axis(list(body)).set_axis(names or range(width), axis=1), separator, said


def _layout(rows: dict[int, list[str]], comments: Lines, separator: str) -> tuple[int, int, list[str] | None, list]:
    """The table starts at the first row that looks like most, or at broken rows just above it."""
    numbers, cells = list(rows), list(rows.values())
    if not (patterns := Counter(_pattern(row) for row in reversed(cells) if any(_pattern(row)))):
        raise InputError("no rows of plain numbers were found; save one row of numbers for each sample")
    usual = patterns.most_common(1)[0][0]
    width, said = len(usual), []
    start = next(i for i, row in enumerate(cells) if _pattern(row) == usual)
    headed = any(len(row) == width and not any(_pattern(row)) and any(map(role, row)) for row in cells[:start])
    if start + 1 < len(cells) and not headed and _is_header(cells[start]):  # its numbers name the channels
        start += not any(
            a == b and not NUMBER.fullmatch(a) for a, b in zip(*cells[start : start + 2], strict=False) if a
        )
    while start and _is_broken_row(cells[start - 1], cells[start]):
        start -= 1
    first, above = cells[start], cells[:start]
    fitting = [row for row in above if len(row) == width and _is_header(row)]
    worded = [row for row in fitting if not all(map(UNITS.fullmatch, row))] or fitting[:1]
    names = worded[-1] if worded else None
    if not names and above and _is_header(last := above[-1]):
        labels = [row[0] for row in cells[start:]]
        labelled = len(set(labels)) == len(labels) and all(c.isdigit() or not NUMBER.fullmatch(c) for c in labels)
        if len(last) == width - 1 and labelled and (width > 2 or labels[:2] in (["0", "1"], ["1", "2"])):
            names = ["", *last]  # R and DataFrame.to_string leave the row labels without a heading
        elif len(last) > width and separator != " ":
            names = last  # the last columns are empty, which is reported with its place
        elif len(last) > 1 and (any(map(role, last)) or len(last) == width - 1 and separator != " "):
            problem = f"line {numbers[start - 1]} names {len(last)} columns but the rows have {width}"
            raise InputError(f"{problem}; name each column, or start the line with # if it is a title")
    for comment in [text for n, text in comments.items() if n < numbers[start] and not names][-1:]:  # as NumPy writes
        for row in (split(comment, own) for own in (separator, ",", " ")):
            prose = any(cell.endswith((",", ";", ":", ".")) for cell in row)
            names = names or (row if len(row) == width and _is_header(row) and not prose else None)
    if not names and _counts(first) and len(cells) > start + 1:
        if width >= 3 and any(re.search("[.,]", cell) for cell in cells[start + 1]):
            names, start, said = first, start + 1, [f"line {numbers[start]} is taken for the numbers of the columns"]
        elif first[0] == "0":
            problem = f"line {numbers[start]} may be pandas' column numbers or the first row"
            raise InputError(f"{problem}; replace it by column names, or put column names above it")
        elif width > 1:
            said = [f"line {numbers[start]} is taken for data, though it may number the columns"]
    skipped = len(above) - (names in above or bool(names and names[1:] in above))
    said += [f"skipped {count(skipped, 'line')} of titles or units"] * bool(skipped)
    return numbers[start], len(names or usual), names, said


def _pattern(cells: list[str]) -> tuple[bool, ...]:
    return tuple(bool(NUMBER.fullmatch(cell)) for cell in cells)


def _counts(cells: list[str]) -> bool:
    return cells in ([str(j + first) for j in range(len(cells))] for first in (0, 1))


def _is_header(cells: list[str]) -> bool:
    """Words alone; or numbered channels beside a word or pandas' empty corner, or whole numbers beside a known name."""
    numbers, words = ([c for c in cells if bool(NUMBER.fullmatch(c)) == kind] for kind in (True, False))
    if any(map(DATE.match, cells)) or all(map(MISSING.fullmatch, cells)) or not words:
        return False
    named = any(role(word) and len(word) > 3 for word in words) and len(numbers) > 1 and all(map(str.isdigit, numbers))
    return not numbers or named or _counts(numbers) and not any(word and MISSING.fullmatch(word) for word in words)


def _is_broken_row(cells: list[str], following: list[str]) -> bool:
    """It is reported with its place, where a title would be skipped."""
    if cells[0] and cells[0] == following[0] or DATE.fullmatch(cells[0]) and DATE.match(following[0]):
        return True
    if _is_header(cells) or len(cells) > 1 and all(map(UNITS.fullmatch, cells)):
        return False
    plain = all(NUMBER.fullmatch(cell) or MISSING.fullmatch(cell) for cell in cells)
    return plain or len(cells) == len(following) or _pattern(cells)[0] and sum(_pattern(cells)) > len(cells) / 2


def read_label_cells(content: bytes, N: int) -> tuple[pd.Series, str]:
    """A label for each row, and a remark on the header. Labels may be words, so their number N helps to find it."""
    if not (lines := read_lines(content)[0]):
        raise InputError("no labels were found; give one label for each row")
    first, last = lines[min(lines)], lines[max(lines)]
    spaced = (
        len(lines) == 1
        or len(first.split()) == len(last.split())
        and "trial" in map(role, {*first.split()} - {*last.split()})
    )
    separator = next((own for own in ";\t," if own in last), " " if spaced else "\t")
    grid = pd.DataFrame([split(line, separator) for line in lines.values()], list(lines)).fillna("")
    if len(grid) == 1:
        return pd.Series(grid.iloc[0].to_numpy(), [*lines] * grid.shape[1]), ""
    named = [(n, j) for (n, j), c in grid[:20].stack().items() if role(c) == "trial" and (grid[j] == c).sum() == 1]
    indexed = grid.shape[1] == 2 and role(grid.iloc[0, 0] or "index") == "index"
    if len(named) > 1 or not named and grid.shape[1] > 1 and not indexed:
        raise InputError("the file has several columns; name the one with the labels 'trial'")
    column = grid[named[0][1]].loc[named[0][0] :] if named else grid.iloc[:, -1]
    top, rest = column.iloc[0], column.iloc[1:]
    word = not NUMBER.fullmatch(top) and top not in set(rest)
    if named or indexed or word and all(_pattern(list(rest))) or len(rest) == N and (word or top == "0"):
        return rest, f"; line {column.index[0]} is the header"
    return column, ""
