"""From text to a DataFrame whose index is the line: the separator, where the table starts, and its header."""

import csv
import io
import re
from collections import Counter
from itertools import islice

import pandas as pd
from bs4 import UnicodeDammit
from packaging.version import Version

from relalign.errors import InputError
from relalign.toolkit.readers.cells import DATE, MISSING, NUMBER, VECTOR, Grid
from relalign.toolkit.readers.request import Request
from relalign.toolkit.readers.roles import named_role
from relalign.toolkit.readers.table import count
from relalign.toolkit.readers.times import UNIT

Lines = dict[int, str]  # by their numbers
Row = list[str]  # the cells of a line

# A spreadsheet quotes a comment that holds the separator. #N/A and #### are its errors, and no comments.
COMMENT = re.compile(r'\s*("?)(#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])|%|//)+')
OPEN_QUOTE = re.compile(r'(^|[,;\t])"([^"]|"")*$')
QUOTE_AS_WORD = re.compile(r'("[^"\s]*?)((?:[ \t,;][-+\d.eE]+){2,}\s*)')  # as in a file of word vectors
UNITS = re.compile(
    rf"|-|[(\[].*[)\]]|{UNIT}|(?-i:(?!NA|na))[mµμunkc]?(v|a|m|g|hz|pa)(/s\^?2?)?|rad|deg|°c?|%|a\.u\.", re.I
)
HEAD = 200  # the lines that decide the layout
# Before 3.1, pandas may get a number's last digit wrong unless asked. Since then it is exact, and warns if asked.
EXACT_FLOATS = {"float_precision": "round_trip"} if Version(pd.__version__) < Version("3.1") else {}


def read_grid(content: bytes, request: Request, is_sheet: bool) -> Grid:
    """The cells of a text file, or of a sheet that was turned into text with tabs."""
    lines, comments = read_lines(content)
    separator = "\t" if is_sheet else _find_separator(list(islice(lines.values(), HEAD)))
    head = {number: split(line, separator) for number, line in islice(lines.items(), HEAD)}
    start, width = _find_table(head)
    above = {number: row for number, row in head.items() if number < start}
    rows = [row for number, row in head.items() if number >= start]

    names = _names_above(above, rows, width, separator) or _names_in_comment(comments, start, width, separator)
    skipped = len(above) - any(row in (names, names[1:]) for row in above.values()) if names else len(above)
    remarks = [f"skipped {count(skipped, 'line')} of titles or units"] if skipped else []
    if len(rows) > 1 and _first_row_names_columns(rows, start, bool(names), request):
        remarks.append(f"line {start} is taken for the names of the columns")
        names, rows = rows[0], rows[1:]
        start += 1

    body = {number: line for number, line in lines.items() if number >= start}
    after_header = max(above, default=0)
    body |= _rows_among_comments({n: line for n, line in comments.items() if n > after_header}, rows, separator)
    frame = _parse(dict(sorted(body.items())), separator, len(names) or width)
    frame.columns = pd.Index(names or range(width))

    passed_over = max(body) - min(body) + 1 - len(body)
    if passed_over:
        remarks.append(f"passed over {count(passed_over, 'blank or comment line')}")
    return Grid(frame, bool(names), "row" if is_sheet else "line", separator, remarks=tuple(remarks))


def read_lines(content: bytes) -> tuple[Lines, Lines]:
    """The lines that hold cells, and the comments. A quoted cell may go on over several lines."""
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError("it holds binary data, or UTF-16 without its mark; save the table as CSV in UTF-8")

    lines, comments = {}, {}
    numbered_lines = enumerate(io.StringIO(text, newline=None), start=1)
    for number, line in numbered_lines:
        if line.count('"') == 1 and (word := QUOTE_AS_WORD.fullmatch(line)):
            line = f'""{word[1]}"{word[2]}'
        while line.count('"') % 2 and OPEN_QUOTE.search(line):
            _, next_line = next(numbered_lines, (0, ""))
            if not next_line or len(line) > 100_000:
                raise InputError(f"a quote that opens in line {number} is not closed; close it")
            line = f"{line.rstrip()} {next_line}"
        if COMMENT.match(line):
            comments[number] = line.strip()
        elif line.strip(" \t\n,;|"):
            lines[number] = line.rstrip("\n")
    return lines, comments


def split(line: str, separator: str) -> Row:
    """A line's cells, without the empty ones at its end. Between spaces, a unit in brackets stays with its name.

    Example:
        >>> split('0.5; "left arm";;', ";")
        ['0.5', 'left arm']
    """
    if separator == " ":
        line = re.sub(r" (?=[(\[])", "\xa0", " ".join(line.split()))
    try:
        cells = next(csv.reader([line.rstrip(f" {separator}")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # one cell is too long for it, as the whole of a wide line is under the wrong separator
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _pattern(row: Row) -> tuple[bool, ...]:
    """Which cells are numbers or vectors."""
    return tuple(bool(NUMBER.fullmatch(cell) or VECTOR.fullmatch(cell)) for cell in row)


def _find_separator(lines: list[str]) -> str:
    """That of the last lines with digits. A comma comes last, since it may be a decimal mark."""
    sample = [line for line in lines if re.search(r"\d", line)][-10:]

    def share_of_numbers(separator: str) -> float:
        rows = [split(line, separator) for line in sample]
        rows = [row for row in rows if len(row) > 1]
        is_number = [flag for row in rows for flag in _pattern(row)]
        return sum(is_number) / len(is_number) if 2 * len(rows) > len(sample) else 0

    for separator in ";\t|":
        if share_of_numbers(separator):
            return separator
    if any(VECTOR.search(line) for line in sample):  # the spaces within a vector separate no columns
        return ","
    with_commas = [word for line in sample for word in line.split() if "," in word]
    commas_may_be_decimal = with_commas and all(re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", word) for word in with_commas)
    if not commas_may_be_decimal:
        return " " if share_of_numbers(" ") > share_of_numbers(",") else ","

    # Only a header can tell: it has commas if they are separators.
    headers = [line for line in lines if not all(_pattern(line.split())) and not re.search(r"\d,\d", line)]
    has_spaces = len(sample[-1].split()) > 1
    if headers and "," in headers[-1]:
        return ","
    if not headers and not has_spaces:
        problem = f"{with_commas[0]!r} may be two numbers or one with a decimal comma"
        raise InputError(f"{problem}; put a name for each column above it")
    return " " if has_spaces else "\t"


def _find_table(head: dict[int, Row]) -> tuple[int, int]:
    """The table's first line and its width. It starts at the first usual row, or at broken rows just above it."""
    numbers, rows = list(head), list(head.values())
    patterns = Counter(_pattern(row) for row in reversed(rows) if any(_pattern(row)))
    if not patterns:
        raise InputError("no rows of plain numbers were found; save one row of numbers for each sample")
    usual, _ = patterns.most_common(1)[0]
    first = next(i for i, row in enumerate(rows) if _pattern(row) == usual)
    start = first
    while start > 0 and _is_broken_row(rows[start - 1], rows[first]):
        start -= 1
    return numbers[start], len(usual)


def _is_broken_row(row: Row, usual: Row) -> bool:
    """Whether a line above the usual rows is one of them. Then it is reported with its place, and is not skipped."""
    if row[0] and row[0] == usual[0] or DATE.match(row[0]) and DATE.match(usual[0]):
        return True
    if _is_header(row) or len(row) > 1 and all(UNITS.fullmatch(cell) for cell in row):
        return False
    if len(row) == len(usual):
        return True
    is_value = [bool(NUMBER.fullmatch(cell) or MISSING.fullmatch(cell)) for cell in row]
    return _pattern(usual)[0] and is_value[0] and sum(is_value) > len(row) / 2


def _is_header(row: Row) -> bool:
    """Words alone; or numbered channels beside a word or pandas' empty corner; or whole numbers beside a known name."""
    numbers = [cell for cell in row if NUMBER.fullmatch(cell)]
    words = [cell for cell in row if not NUMBER.fullmatch(cell)]
    if not words or all(MISSING.fullmatch(cell) for cell in row):
        return False
    if any(DATE.match(word) or VECTOR.fullmatch(word) for word in words):
        return False
    if not numbers:
        return True
    has_known_name = any(named_role(word) for word in words if len(word) != 1)
    if has_known_name and len(numbers) > 1 and all(cell.isdigit() for cell in numbers):
        return len(set(numbers)) == len(numbers)
    return _are_consecutive(numbers) and not any(word and MISSING.fullmatch(word) for word in words)


def _are_consecutive(cells: Row) -> bool:
    return any(cells == [str(first + j) for j in range(len(cells))] for first in (0, 1))


def _names_above(above: dict[int, Row], rows: list[Row], width: int, separator: str) -> Row:
    """The header among the lines of titles, names and units; or no names."""
    headers = [row for row in above.values() if _is_header(row)]
    fitting = [row for row in headers if len(row) == width]
    not_units = [row for row in fitting if not all(UNITS.fullmatch(cell) for cell in row)] or fitting[:1]
    # A logger writes several lines, of which the one with the names is the one that names the time.
    naming_time = [row for row in not_units if "time" in map(named_role, row) and len(set(row)) == width]
    if naming_time and width > 2 and separator != " ":
        return naming_time[-1]
    if not_units:
        return not_units[-1]
    if not headers or headers[-1] is not above[max(above)]:
        return []

    names = headers[-1]
    labels = [row[0] for row in rows]
    has_row_labels = len(set(labels)) == len(labels) and all(c.isdigit() or not NUMBER.fullmatch(c) for c in labels)
    if len(names) == width - 1 and has_row_labels and (width > 2 or _are_consecutive(labels[:2])):
        return ["", *names]  # R and DataFrame.to_string leave the row labels without a heading
    if len(names) > width and separator != " ":
        return names  # the last columns are empty, which is reported with its place
    if len(names) > 1 and (any(map(named_role, names)) or len(names) == width - 1 and separator != " "):
        problem = f"line {max(above)} names {len(names)} columns but the rows have {width}"
        raise InputError(f"{problem}; name each column, or start the line with # if it is a title")
    return []


def _names_in_comment(comments: Lines, start: int, width: int, separator: str) -> Row:
    """The names in the last comment above the table, as NumPy writes them; or no names."""
    earlier = [COMMENT.sub(r"\1", line, count=1).strip() for number, line in comments.items() if number < start]
    for mark in (separator, ",", " ") if earlier else ():
        row = split(earlier[-1], mark)
        is_prose = any(cell.endswith((",", ";", ":", ".")) for cell in row)
        if len(row) == width and _is_header(row) and not is_prose:
            return row
    return []


def _first_row_names_columns(rows: list[Row], line: int, has_names: bool, request: Request) -> bool:
    """Whether the first row is a header of numbers: distinct whole ones above decimals, or those of pandas."""
    if request.header is not None and not has_names:
        return request.header
    first, second = rows[:2]
    positions = [j for j, cell in enumerate(first) if NUMBER.fullmatch(cell)]
    numbers = [first[j] for j in positions]
    words = [cell for j, cell in enumerate(first) if j not in positions]
    are_distinct_and_whole = len({cell for cell in numbers if cell.isdigit()}) == len(numbers) > 0
    if not are_distinct_and_whole or any(DATE.match(word) or word in second for word in words):
        return False

    below = [row[j] for row in rows[1:] for j in positions if j < len(row)]
    is_above_decimals = sum(bool(re.search("[.,]", cell)) for cell in below) > 0.7 * len(below)
    has_known_name = _is_header(first) and any(named_role(word) for word in words if len(word) != 1)
    are_consecutive = _are_consecutive(numbers)
    if has_names:
        is_in_doubt = has_known_name and are_consecutive  # the names above may be a title
    elif has_known_name or are_consecutive and len(first) > 2 and (words or is_above_decimals):
        return True
    else:
        may_be_from_pandas = are_consecutive and first[0] == "0"
        is_in_doubt = may_be_from_pandas or is_above_decimals and len(numbers) > 1 and not _starts_a_clock(rows)
    if is_in_doubt and request.header is None:
        readings: dict[str, dict] = {"for names": {"header": True}, "for a row": {"header": False}}
        raise request.ambiguous(f"line {line} may be the names of the columns or the first row", readings)
    return is_in_doubt and bool(request.header)


def _starts_a_clock(rows: list[Row]) -> bool:
    """Whether the first column goes on from the first row in even steps, as the times after an initial state do."""
    cells = [row[0].replace(",", ".") for row in rows[:3]]
    if len(cells) < 3 or not all(re.fullmatch(r"\d+\.?\d*", cell) for cell in cells):
        return False
    first, second, third = map(float, cells)
    return abs(third - 2 * second + first) < 0.02 * (second - first)


def _rows_among_comments(comments: Lines, rows: list[Row], separator: str) -> Lines:
    """In a table of words, a line such as "# 0.1 0.2" or "##ing 0.1 0.2" is a row."""
    first_cells = [row[0] for row in rows]
    words = {cell for cell in first_cells if not NUMBER.fullmatch(cell) and not DATE.match(cell)}
    if len(words) <= len(rows) / 2:
        return {}
    after_word = _pattern(rows[-1])[1:]
    return {number: line for number, line in comments.items() if _pattern(split(line, separator))[1:] == after_word}


def _parse(body: Lines, separator: str, width: int) -> pd.DataFrame:
    """A row for each line. A line that is too short ends in empty cells, and one that is too long is refused."""
    dummy_header = separator.join("0" * width)  # tells pandas the width
    lines = [line.rstrip(f" \t{separator}") for line in body.values()]
    # If the first line is the one that is too long, pandas does not fail: it takes the extra cells for an index.
    if len(split(lines[0], separator)) > width:
        raise _too_many_cells(body, separator, width)
    try:
        frame = pd.read_csv(
            io.StringIO("\n".join([dummy_header, *lines])),
            sep=r"\s+" if separator == " " else separator,
            skipinitialspace=True,
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,
            **EXACT_FLOATS,
        )
    except pd.errors.ParserError:
        raise _too_many_cells(body, separator, width) from None
    if not isinstance(frame.index, pd.RangeIndex) or len(frame) != len(body):
        raise _too_many_cells(body, separator, width)
    return frame.set_axis(list(body))


def _too_many_cells(body: Lines, separator: str, width: int) -> InputError:
    """The error that names the first line with more cells than the table is wide, or else a stray quote."""
    for number, line in body.items():
        cell_count = len(split(line, separator))
        if cell_count > width:
            fix = "correct the line, or start it with # if it is a comment"
            return InputError(f"line {number} has {count(cell_count, 'cell')} where the table has {width}; {fix}")
    number = next((number for number, line in body.items() if line.count('"') % 2), min(body))
    return InputError(f"line {number} cannot be split into {count(width, 'cell')}; check its quotes and spaces")
