"""The type of a column's cells: numbers, vectors or labels. A column's index says where each cell is."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers.table import as_text

NUMBER = re.compile(r"[-+−]?(?:\d+(?:[.,]\d+)*\.?|[.,]\d+)(?:[eEdD][-+−]?\d+)?")
DECORATED_NUMBER = re.compile(r"[(<>$€£]?\s*[-+−]?\d[\d.,'\s]*([-)%]|\s?[^\d\s]{1,3})?")  # 1 234,5 or (12) or 3 mV
VECTOR = re.compile(r"\[\s*[-+]?\.?\d[-+\d.,eE\s]*\]")  # as Python and NumPy print one
MISSING = re.compile(r"|[-+]?(?:nan|inf(?:inity)?)|n/?a|<na>|nat|null|none|[-?.]|#(?!\d+$).*", re.IGNORECASE)
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d{{1,4}}[-/.](\d\d?|{MONTH})[-/.]\d{{2,4}}|\d{{4}}/\d\d?/\d|\d\d?:\d\d|\d+ days"
    r"|\d{4}[-/M]\d\d$|\d{4}[- ]?Q[1-4]$"
    rf"|(\d\d? )?{MONTH}[- ](\d\d?, )?\d{{4}}|\d{{4}} {MONTH}$",
    re.I,
)
HEAD = 300  # the cells that decide a column's type


class Grid(NamedTuple):
    """The cells of a table, before its columns have roles."""

    frame: pd.DataFrame  # its index says where each row is in the source
    has_header: bool = True
    unit: str = "row"  # what that index counts
    separator: str = ""  # of a text file
    index_count: int = 0  # how many of the first columns were the index of a DataFrame
    remarks: tuple[str, ...] = ()


@dataclass(eq=False)
class Column:
    """One column of a table. Its role is None while it counts as a channel."""

    position: int
    name: str | None  # None if the table has no header
    cells: pd.Series
    unit: str  # what the index of the cells counts
    role: str | None = None

    @property
    def title(self) -> str:
        """The column in a message."""
        return f"column {self.name!r}" if self.name else f"column {self.position + 1}"

    @property
    def key(self) -> str | int:
        """The column in an option of `read`."""
        return self.name or self.position

    @property
    def is_numeric(self) -> bool:
        """Whether the cells are numbers by now."""
        return self.cells.dtype.kind in "biuf"

    def numbers(self) -> np.ndarray:
        """The cells of a numeric column as floats, with NaN for a missing one."""
        return self.cells.to_numpy(float, na_value=np.nan)

    def place(self, index: int | np.integer) -> str:
        """One of its cells in a message."""
        return f"{self.unit} {self.cells.index[index]}, {self.title}"


def are_whole(x: np.ndarray) -> bool:
    """Whether all these numbers are whole."""
    return bool((x == x.round()).all())


def holds_numbers(text: pd.Series) -> bool:
    """Whether a column of text is one of numbers, though some cells may be missing or broken."""
    present = text[text != ""][:HEAD]
    present = present[~present.str.fullmatch(MISSING)]
    looks_numeric = present.str.fullmatch(NUMBER) | present.str.fullmatch(DECORATED_NUMBER)
    return bool(2 * (looks_numeric & ~present.str.match(DATE)).sum() >= len(present))


def without_thousands_marks(text: pd.Series) -> pd.Series:
    """Take out the marks between thousands, if some cell shows that they are not the decimal mark.

    Example:
        >>> without_thousands_marks(pd.Series(["1.234,5", "2.000"])).tolist()
        ['1234,5', '2000']
    """
    for mark, proof in {",": r"\.\d+|,\d{3}", r"\.": r",\d+|\.\d{3}", r"[\s']": r"([.,]\d+)?"}.items():
        grouped = rf"[-+−]?[1-9]\d{{0,2}}({mark}\d{{3}})+"
        if text.str.fullmatch(f"{grouped}({proof})").any():
            is_grouped = text.str.fullmatch(rf"{grouped}([.,]\d+)?")
            text = text.where(~is_grouped, text.str.replace(mark, "", regex=True))
    return text


def to_numbers(column: Column, decimal_commas: bool, fix_for_missing: str | None) -> pd.Series:
    """Turn text into numbers, or name the first cell that is none. Without `fix_for_missing`, a missing one is NaN."""
    text = as_text(column.cells)
    is_number = text.str.fullmatch(NUMBER) & (text.str.count("[.,]") < 2)
    for index in np.flatnonzero(~is_number):
        cell = text.iloc[index]
        if MISSING.fullmatch(cell) and fix_for_missing is None:
            continue
        problem = f"{column.place(index)} is {repr(cell[:40]) if cell else 'empty'}"
        if MISSING.fullmatch(cell):
            raise InputError(f"{problem}; {fix_for_missing}")
        raise InputError(f"{problem}, not a plain number; correct it, or leave the column out with ignore=[...]")

    has_comma = text.str.contains(",")
    if has_comma.any() and not decimal_commas:
        index = has_comma.argmax()
        problem = f"the comma of {text.iloc[index]!r} in {column.place(index)} may mark decimals or thousands"
        raise InputError(f"{problem}; use decimal points and no thousands separators")
    return text.where(is_number, "nan").str.translate(str.maketrans("−,dD", "-.ee")).astype(float)


def has_decimal_commas(columns: list[Column], separator: str) -> bool:
    """Whether the commas in these columns of numbers mark decimals for certain. A table must keep to one mark."""
    texts = [cell for column in columns if not column.is_numeric for cell in column.cells]
    with_comma = [cell for cell in texts if "," in cell and NUMBER.fullmatch(cell)]
    if not with_comma:
        return False

    # pandas has parsed the columns without a comma already. One of floats had points, unless it had only exponents.
    parsed = [str(cell) for column in columns if column.cells.dtype.kind == "f" for cell in column.cells[:HEAD]]
    with_point = [cell for cell in texts + parsed if "." in cell and NUMBER.fullmatch(cell)]
    if with_point and "." not in with_comma[0]:
        problem = f"{with_point[0]!r} has a point and {with_comma[0]!r} a comma"
        raise InputError(f"{problem}; use one decimal mark and no thousands separators")
    may_be_thousands = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma)
    return separator == ";" or not may_be_thousands


def holds_vectors(cells: pd.Series) -> bool:
    """Whether each cell holds several numbers, as a list, an array, a tensor, or text in square brackets."""
    present = cells[:HEAD].dropna()
    vectors = [_as_vector(cell) for cell in present[:5]]
    lengths = [len(vector) for vector in vectors if vector is not None]
    return 2 * len(lengths) > len(vectors) and min(lengths) > 1


def to_vectors(column: Column) -> np.ndarray:
    """(N, k) from a column of vectors, with a row of NaN for a missing one."""
    vectors = [_as_vector(cell) for cell in column.cells]
    first = next(vector for vector in vectors if vector is not None)
    values = np.full((len(vectors), len(first)), np.nan, np.result_type(first, np.float32))
    for index, (cell, vector) in enumerate(zip(column.cells, vectors, strict=True)):
        if vector is not None and len(vector) == len(first):
            values[index] = vector
        elif not MISSING.fullmatch(str(cell)):
            fix = "save every vector whole, or name the channels with columns=[...]"
            raise InputError(f"{column.place(index)} is no vector of {len(first)} numbers, as the first is; {fix}")
    return values


def _as_vector(cell: object) -> np.ndarray | None:
    """A cell's numbers, flattened, or None if it holds anything else."""
    if isinstance(cell, str):
        cell = cell.strip("[] ").replace(",", " ").split() if VECTOR.fullmatch(cell.strip()) else None
    elif hasattr(cell, "detach"):
        cell = cell.detach().cpu().float().numpy()
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":
        return cell.ravel()
    if not isinstance(cell, list | tuple):
        return None
    try:
        return np.array(cell, float).ravel()
    except (TypeError, ValueError):
        return None


def to_labels(cells: pd.Series) -> pd.Series:
    """Labels as text, in which 1 and 1.0 are the same, as are all kinds of space, and both encodings of an accent."""
    text = as_text(cells).str.normalize("NFC").str.replace(r"\s+", " ", regex=True)
    return text.str.replace(r"^(-?\d+)[.,]0*$", r"\1", regex=True)


def to_trials(cells: pd.Series, unit: str) -> tuple[np.ndarray, list[str]]:
    """The trial of each row as text, and remarks on labels that are spelled nearly alike."""
    labels = to_labels(cells)

    def first_place(label: str) -> str:
        return f"{unit} {labels.index[(labels == label).argmax()]}"

    usual_spellings: dict[str, str] = {}
    remarks = []
    for label, row_count in Counter(labels).most_common():  # so the commonest spelling becomes the usual one
        if MISSING.fullmatch(label):
            raise InputError(f"{first_place(label)} has no trial label; give every row one")
        simplified = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        usual = usual_spellings.setdefault(simplified, label)
        if label == usual:
            continue
        if row_count == 1:
            raise InputError(f"{first_place(label)} has the trial {label!r} and others {usual!r}; spell it one way")
        remarks.append(f"{usual!r} and {label!r} count as two trials; if they are one, spell it one way")
    return labels.to_numpy(str), remarks[:3]
