"""From the bytes of a text file to lines, cells and numbers."""

import codecs
import csv
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from relalign.errors import InputError

MAX_TEXT_BYTES = 2_000_000_000
WHITESPACE = " "

NUMBER = re.compile(r"[-+−]?(\d+([.,]\d+)*\.?|[.,]\d+)([eEdD][-+−]?\d+)?")
MISSING = re.compile(r"|[-+]?(nan|inf(inity)?)|n/?a|<na>|null|none|[-?.]|#.*", re.IGNORECASE)
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])|%|//)+")  # #N/A and #### are a spreadsheet's errors
OPEN_QUOTE = re.compile(r'(^|[,;\t])"[^"]*$')
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise InputError(f"{size:,} bytes of text exceed the limit of {MAX_TEXT_BYTES:,}; save it as .npy")
    with path.open(encoding=_encoding(path), errors="backslashreplace") as file:
        numbered = enumerate(file, 1)
        for number, line in numbered:
            while line.count('"') % 2 and OPEN_QUOTE.search(line):  # a line break within a quoted cell
                if len(line) > 100_000 or not (more := next(numbered, (0, ""))[1]):
                    raise InputError(f"a quote that opens in line {number} is not closed; close it")
                line = f"{line.rstrip()} {more}"
            if "\0" in line:
                raise InputError(f"line {number} holds binary data; save the table as CSV or .npy")
            if line.strip():
                yield number, line.rstrip("\n")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(65536)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high, low in [("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])]:
        if high.count(0) > 0.8 * len(high) and 0 not in low:
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def split(line: str, separator: str) -> list[str]:
    """A line's cells, without the empty ones at its end."""
    if separator == WHITESPACE:
        line = " ".join(line.split())
    cells = line.split(separator)
    if '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            raise InputError(f"the line {line[:30]!r} has an overlong cell; save the table as CSV") from None
    cells = list(map(str.strip, cells))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_separator(lines: Sequence[str]) -> str:
    """The separator of the lines that hold numbers. A comma comes last, since it may be a decimal mark."""

    def numeric_share(separator: str) -> float:
        rows = [row for line in sample if len(row := split(line, separator)) > 1]
        if 2 * len(rows) <= len(sample):
            return 0
        return sum(map(is_number, (cell for row in rows for cell in row))) / sum(map(len, rows))

    sample = [line for line in lines if re.search(r"\d", line)][-10:]
    for separator in ";\t|":
        if numeric_share(separator):
            return separator
    last = split(sample[-1], WHITESPACE) if sample else []
    if len(last) > 1 and all(re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell) for cell in last if "," in cell):
        header = next((line for line in reversed(lines) if not re.search(r"\d,\d", line)), ",")
        if "," not in header and len(split(header, WHITESPACE)) >= len(last):
            return WHITESPACE
    return WHITESPACE if numeric_share(WHITESPACE) > numeric_share(",") else ","


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return MISSING.fullmatch(cell) is not None


class Numbers:
    """Turns cells into finite floats, and checks that a file keeps to one decimal mark."""

    def __init__(self, separator: str) -> None:
        self.marks: dict[str, str] = {}  # where each decimal mark was first seen
        self.comma_is_decimal = separator == ";"  # else "1,234" could be a thousand

    def parse(self, cells: Sequence[str], line: int, columns: Sequence[str]) -> list[float]:
        text = "\t".join(cells)
        for mark in ".,":
            if mark in text and mark not in self.marks:
                self.marks[mark] = f"{next(cell for cell in cells if mark in cell)!r} in line {line}"
        if "," in text and not self.comma_is_decimal:
            self.comma_is_decimal = any("," in cell and not THOUSANDS.fullmatch(cell) for cell in cells)
        try:
            values = list(map(float, text.replace(",", ".").split("\t") if "," in text else cells))
            if len(values) == len(cells) and "_" not in text and math.isfinite(sum(values)):
                return values
        except ValueError:
            pass
        return [_number(cell, f"line {line}, column {c}") for cell, c in zip(cells, columns, strict=True)]

    def check(self) -> None:
        if len(self.marks) == 2:
            raise InputError(
                f"{self.marks['.']} has a point and {self.marks[',']} a comma; "
                "use one decimal mark and no thousands separators"
            )
        if "," in self.marks and not self.comma_is_decimal:
            raise InputError(
                f"the comma of {self.marks[',']} may mark decimals or thousands; "
                "use decimal points and no thousands separators"
            )


def _number(cell: str, place: str) -> float:
    if is_missing(cell):
        raise InputError(f"{place} is {repr(cell) if cell else 'empty'}; fill it in or remove the row")
    if is_number(cell):
        if len(re.findall("[.,]", cell)) > 1:
            raise InputError(f"{place} is {cell!r}; save the numbers without thousands separators")
        if math.isfinite(value := float(cell.translate(str.maketrans("−,dD", "-.ee")))):
            return value
    raise InputError(
        f"{place} is {cell[:40]!r}, not a plain number; correct it, or remove the column unless it "
        "can be named 'trial' or 'time'"
    )
