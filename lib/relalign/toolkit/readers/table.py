"""What every reader returns, and how text taken from a file is made fit to show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from relalign.errors import InputError

MAX_VALUES = 1_000_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Finite numbers, with a row for each sample, and what the columns that are no channels say of the rows."""

    values: np.ndarray  # (N, k); float32 or float64
    rows: np.ndarray  # (N,) where each row is in its source, for messages
    unit: str = "row"  # what those count; in a text file, lines
    name: str = "data"
    shape: tuple[int, ...] = ()  # (n, T) if the rows were stacked from an array of trials
    channels: tuple[str, ...] | None = None
    time: np.ndarray | None = None  # (N,); dates become seconds
    clock: str = ""  # "dates", "named", or "guessed" from its values alone
    trial: np.ndarray | None = None  # (N,) labels
    ids: np.ndarray | None = None  # (N,) a counter, or other names of the rows
    ids_from: str = ""  # a "column", a DataFrame's "index", or its "default" one
    said: tuple[str, ...] = ()  # what was set aside, used or noticed
    raw: bool = False  # whether the user has asked for no guesses
    oriented: bool = False  # whether the user has named the axes
    differenced: bool = False  # whether each row is the change from the row before it

    def __repr__(self) -> str:
        sizes = zip((*self.shape, self.values.shape[1])[-3:], ("trial", "row", "channel"), strict=False)
        plain = [(len(self.values), "row"), (self.values.shape[1], "channel")]
        size = " x ".join(count(n, noun) for n, noun in (sizes if self.shape else plain))
        return "; ".join(
            [f"{self.name}: {size}" + (f" ({listing(self.channels)})" if self.channels else ""), *self.said]
        )

    def where(self, row: Any) -> str:
        return f"{self.unit} {self.rows[row]}"

    def column(self, j: Any) -> str:
        return f"column {self.channels[j]!r}" if self.channels else f"column {j + 1}"

    def saying(self, *remarks: str, **changes: Any) -> "Table":
        return replace(self, said=(*self.said, *remarks), **changes)

    def take(self, rows: np.ndarray) -> "Table":
        if np.array_equal(rows, np.arange(len(self.values))):
            return self
        parts = {name: getattr(self, name) for name in ("values", "rows", "time", "trial", "ids")}
        return self.saying(shape=(), **{name: x if x is None else x[rows] for name, x in parts.items()})


def as_text(column: pd.Series) -> pd.Series:
    """Each cell as a Python string without spaces around it, and a missing cell as "". The dtype is `object`.

    The readers make all their text here, and recognise it by that dtype. `astype(str)` alone depends on the version:
    pandas 3 gives a dtype of its own, in which missing cells stay NaN and patterns follow Arrow's rules, not Python's.
    """
    strings = column.astype(str).astype(object)
    return strings.where(column.notna(), "").str.strip()


def printable(text: str) -> str:
    """The text on one line, without control characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def plain_name(text: str) -> str:
    """A name that is no formula to a spreadsheet, no mathtext to Matplotlib and no command to a terminal."""
    return re.sub(r"^[=+\-@\s]+", "", printable(text)).replace("$", "_") or "unnamed"


def listing(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    shown = ", ".join(printable(name)[:60] for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(f"{values:,} numbers exceed the limit of {MAX_VALUES:,}; save a subset of the rows")
