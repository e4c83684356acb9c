"""What every reader returns, and how text taken from a file is made fit to show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relalign.errors import InputError

MAX_VALUES = 1_000_000_000


@dataclass(frozen=True, eq=False)
class Table:
    """The finite numbers of one file, and the columns that are not channels."""

    values: np.ndarray  # (rows, channels), or (trials, rows, channels); float32 or float64
    summary: str  # one line: what was read and what was set aside
    channels: tuple[str, ...] | None = None  # names, if the file has a header
    time: np.ndarray | None = None  # (rows,); dates become seconds
    trial: np.ndarray | None = None  # (rows,) labels
    lines: np.ndarray | None = None  # (rows,) each row's line in a text file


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
