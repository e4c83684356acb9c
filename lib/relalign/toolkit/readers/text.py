"""From text to a DataFrame whose index is the line: the separator, where the table starts, and its header."""

import csv
import io
import re
from collections import Counter

import pandas as pd
from bs4 import UnicodeDammit
from packaging.version import Version

from relalign.errors import InputError
from relalign.toolkit.readers.cells import MISSING, NUMBER
from relalign.toolkit.readers.roles import role
from relalign.toolkit.readers.table import count
from relalign.toolkit.readers.times import DATE, UNIT

MAX_BYTES = 2_000_000_000
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])|%|//)+")  # #N/A and #### are a spreadsheet's errors
UNITS = re.compile(
    rf"|-|[(\[].*[)\]]|{UNIT}|(?-i:(?!NA|na))[mµμunkc]?(v|a|m|g|hz|pa)(/s\^?2?)?|rad|deg|°c?|%|a\.u\.", re.I
)
Lines = dict[int, str]
# Before 3.1, pandas may get a number's last digit wrong unless asked. Since then it is exact, and warns if asked.
EXACT_FLOATS = {"float_precision": "round_trip"} if Version(pd.__version__) < Version("3.1") else {}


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
    head = {number: lines[number] for number in list(lines)[:200]}
    separator = separator or find_separator(list(head.values()))
    head_cells = {number: split(line, separator) for number, line in head.items()}
    start, width, names, remarks = _layout(head_cells, comments, separator)

    body = {number: line.rstrip(f" \t{separator}") for number, line in lines.items() if number >= start}
    frame = _parse(body, separator, width)
    frame.index = pd.Index(list(body))
    frame.columns = pd.Index(names or range(width))

    lines_passed_over = max(body) - start + 1 - len(body)
    if lines_passed_over:
        remarks.append(f"passed over {count(lines_passed_over, 'blank or comment line')}")
    return frame, separator, remarks


def _parse(body: Lines, separator: str, width: int) -> pd.DataFrame:
    """A row for each line. A line that is too short ends in empty cells, and one that is too long is refused."""
    dummy_header = separator.join("0" * width)  # tells pandas the width
    try:
        frame = pd.read_csv(
            io.StringIO("\n".join([dummy_header, *body.values()])),
            sep=r"\s+" if separator == " " else separator,
            skipinitialspace=True,
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,
            **EXACT_FLOATS,
        )
    except pd.errors.ParserError:
        raise _too_many_cells(body, separator, width) from None
    # If the first line is the one that is too long, pandas does not fail: it takes the extra cells for an index.
    if not isinstance(frame.index, pd.RangeIndex) or len(split(body[min(body)], separator)) > width:
        raise _too_many_cells(body, separator, width)
    return frame


def _too_many_cells(body: Lines, separator: str, width: int) -> InputError:
    """The error that names the first line with more cells than the table is wide."""
    number = next((number for number, line in body.items() if len(split(line, separator)) > width), min(body))
    cell_count = len(split(body[number], separator))
    fix = "correct the line, or start it with # if it is a comment"
    return InputError(f"line {number} has {count(cell_count, 'cell')} where the table has {width}; {fix}")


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
    lines, _comments = read_lines(content)
    if not lines:
        raise InputError("no labels were found; give one label for each row")
    grid = _label_grid(lines)
    height, width = grid.shape
    if height == 1:  # all the labels are on one line
        return pd.Series(grid.iloc[0].to_numpy(), list(lines) * width), ""

    headings = []  # the line and the column of each cell that names the trial, and is not itself a repeated label
    for (number, j), cell in grid[:20].stack().items():
        if role(cell) == "trial" and (grid[j] == cell).sum() == 1:
            headings.append((number, j))
    has_index = width == 2 and role(grid.iloc[0, 0] or "index") == "index"
    if len(headings) > 1 or (not headings and width > 1 and not has_index):
        raise InputError("the file has several columns; name the one with the labels 'trial'")
    if headings:
        number, j = headings[0]
        column = grid[j].loc[number:]
    else:
        column = grid.iloc[:, -1]

    top, rest = column.iloc[0], column.iloc[1:]
    top_is_lone_word = not NUMBER.fullmatch(top) and top not in set(rest)
    word_over_numbers = top_is_lone_word and all(_pattern(list(rest)))
    one_cell_too_many = len(rest) == N and (top_is_lone_word or top == "0")  # pandas heads an unnamed column with 0
    if headings or has_index or word_over_numbers or one_cell_too_many:
        return rest, f"; line {column.index[0]} is the header"
    return column, ""


def _label_grid(lines: Lines) -> pd.DataFrame:
    """The cells of a file of labels, by line number. A label may hold spaces, so they seldom count as separators."""
    first_line, last_line = lines[min(lines)], lines[max(lines)]
    first_words, last_words = first_line.split(), last_line.split()
    heading_names_trial = any(role(word) == "trial" for word in first_words if word not in last_words)
    spaces_separate = len(lines) == 1 or (len(first_words) == len(last_words) and heading_names_trial)
    separator = next((mark for mark in ";\t," if mark in last_line), " " if spaces_separate else "\t")

    rows = [split(line, separator) for line in lines.values()]
    width = max(len(row) for row in rows)
    padded_rows = [row + [""] * (width - len(row)) for row in rows]
    return pd.DataFrame(padded_rows, index=list(lines), dtype=object)
