"""What every reader returns, and how text taken from a file is made fit to show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers.request import Request

MAX_VALUES = 1_000_000_000
INDEX = ""  # among the labels, the name of a DataFrame's index, and of the unnamed column that pandas saves it as


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Numbers with a row for each sample, and what else the source says of the rows. It prints as what was read."""

    values: Array  # (N, k), float32 or float64
    rows: Array  # (N,) where each row is in its source, for messages
    request: Request
    name: str = "data"
    unit: str = "row"  # what `rows` counts; in a text file, lines
    is_array: bool = False  # whether the values came as an array, which is data whatever it holds
    channels: tuple[str, ...] | None = None  # their names
    positions: Sequence[int] | None = None  # where the channels are among the source's columns

    time: Array | None = None  # (N,); dates become seconds
    time_kind: str = ""  # "dates", "named", or "counted" if only its even steps made it the time
    trial: Array | None = None  # (N,) labels
    labels: dict[str, Array] = field(default_factory=dict)  # (N,) for each other column that was set aside
    id_names: tuple[str, ...] = ()  # the labels that tell the rows apart, the most telling first
    has_default_index: bool = False  # whether it was a DataFrame with the index 0, 1, 2, ...

    shape: tuple[int, ...] = ()  # (n, T) if the rows came from an array of trials
    member_lengths: tuple[int, ...] = ()  # the rows of each member, if they came from a list of arrays
    is_kept: Array | None = None  # for each row of the source, if padding or gaps were left out
    differenced: bool = False  # whether each row is the change from the row before it
    remarks: tuple[str, ...] = ()  # what was set aside, left out or noticed

    def __repr__(self) -> str:
        return f"{self.name}: {self.description}"

    @property
    def description(self) -> str:
        """The size, the channels and the remarks."""
        N, k = self.values.shape
        size = f"{count(self.shape[0], 'trial')} x {count(self.shape[1], 'row')}" if self.shape else count(N, "row")
        names = f" ({listing(self.channels)})" if self.channels else ""
        return "; ".join([f"{size} x {count(k, 'channel')}{names}", *self.remarks])

    def where(self, *indices: int | np.integer) -> str:
        """These rows, as their source numbers them."""
        places = listing([str(self.rows[index]) for index in indices])
        return f"{self.unit} {places}" if len(indices) == 1 else f"{self.unit}s {places}"

    def column(self, j: int | np.integer) -> str:
        """A channel, as its source names or numbers it."""
        return f"column {self.channels[j]!r}" if self.channels else f"column {self.position(j) + 1}"

    def position(self, j: int | np.integer) -> int:
        """Where a channel is among the source's columns, from 0."""
        return int(j) if self.positions is None else self.positions[int(j)]

    def remarking(self, *remarks: str) -> "Table":
        """The table with further remarks."""
        return replace(self, remarks=(*self.remarks, *remarks))

    def take(self, indices: Array) -> "Table":
        """The table with these rows, in this order."""
        if np.array_equal(indices, np.arange(len(self.values))):
            return self  # spares a copy of the values
        return replace(
            self,
            values=self.values[indices],
            rows=self.rows[indices],
            time=None if self.time is None else self.time[indices],
            trial=None if self.trial is None else self.trial[indices],
            labels={name: labels[indices] for name, labels in self.labels.items()},
            shape=(),
            member_lengths=(),
        )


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
    """A number with its noun, in the singular or the plural."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def check_size(values: int) -> None:
    """Refuse an array with more numbers than the limit."""
    if values > MAX_VALUES:
        raise InputError(f"{values:,} numbers exceed the limit of {MAX_VALUES:,}; save a subset of the rows")
