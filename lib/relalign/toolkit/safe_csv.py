"""Tables as CSV in which a spreadsheet finds no formula, and from which every text can be read back exactly.

A spreadsheet runs a cell such as =1+1, @SUM(A1) or -A1 as a formula. Such text is written with an apostrophe in
front, '=1+1, and a file that holds any begins with a byte order mark. Only in a file with that mark does `from_csv`
take apostrophes off again, so a table from any other writer is read as it stands.
"""

import codecs
import io
import re
from typing import Any

import pandas as pd

# Leading apostrophes count too: '=1 is written as ''=1, which keeps it apart from an escaped =1.
FORMULA = re.compile(r"'*([\t\r\n]| *[=+\-@])")
NEGATIVE_NUMBER = re.compile(r"-(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|inf)")


def to_csv(table: pd.DataFrame, float_format: str | None = None) -> bytes:
    r"""Write a table as CSV in which a spreadsheet finds no formula.

    Args:
        table: Its index is left out.
        float_format: Rounds the columns of floats, as "%.6g" does.

    Returns:
        The content of the file, in UTF-8.

    Example:
        >>> to_csv(pd.DataFrame({"name": ["=1+1"], "score": [-0.5]})).decode("utf-8-sig")
        "name,score\r\n'=1+1,-0.5\r\n"
    """
    texts = [str(name) for name in table.columns]
    for position in _text_columns(table):
        texts += [str(cell) for cell in table.iloc[:, position]]
    if not any(_looks_like_formula(text) or "\r" in text for text in texts):
        return table.to_csv(index=False, float_format=float_format, lineterminator="\n").encode()

    escaped = table.rename(columns=_escape)
    for position in _text_columns(table):
        cells = [_escape(cell) for cell in table.iloc[:, position]]
        escaped.isetitem(position, pd.Series(cells, index=table.index, dtype=object))
    # Python 3.11 quotes a carriage return in a cell only if lines end in one. Unquoted, it would start a new row.
    text = escaped.to_csv(index=False, float_format=float_format, lineterminator="\r\n")
    return codecs.BOM_UTF8 + text.encode()


def from_csv(content: bytes, **options: Any) -> pd.DataFrame:
    """Read back the table that `to_csv` was given.

    Args:
        content: The content of the file.
        **options: Those of `pandas.read_csv`.

    Returns:
        The table, with each text as it was.

    Example:
        >>> from_csv(to_csv(pd.DataFrame({"name": ["=1+1"]})))["name"].tolist()
        ['=1+1']
    """
    table = pd.read_csv(io.BytesIO(content), **options)
    if not content.startswith(codecs.BOM_UTF8):
        return table

    table = table.rename(columns=_unescape)
    for position in _text_columns(table):
        column = table.iloc[:, position]
        table.isetitem(position, column.map(_unescape).astype(column.dtype))
    return table


def _text_columns(table: pd.DataFrame) -> list[int]:
    """The positions of the columns that may hold text. Names would not do, since two columns can share one."""
    return [position for position, dtype in enumerate(table.dtypes) if not pd.api.types.is_numeric_dtype(dtype)]


def _looks_like_formula(text: str) -> bool:
    """Whether a spreadsheet would run this text. A negative number starts like a formula, but is none."""
    return FORMULA.match(text) is not None and NEGATIVE_NUMBER.fullmatch(text) is None


def _escape(cell: object) -> object:
    """The cell, with an apostrophe in front if it looks like a formula."""
    return f"'{cell}" if _looks_like_formula(str(cell)) else cell


def _unescape(cell: object) -> object:
    """The cell, without the apostrophe that `_escape` gave it."""
    if isinstance(cell, str) and cell.startswith("'") and _looks_like_formula(cell[1:]):
        return cell[1:]
    return cell
