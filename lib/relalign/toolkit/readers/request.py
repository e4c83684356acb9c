"""What the user has asked `read` for. A refusal uses it to print the call that would settle the matter."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real

import numpy as np

from relalign.errors import InputError, check_choice

ColumnKey = str | int  # a column's name, or its position from 0


@dataclass(frozen=True)
class Request:
    """The arguments of `read`, which describes them. `path` is None for data in memory.

    Example:
        >>> Request("day1.csv", time="Zeit").call(gaps="split")
        'ra.read("day1.csv", time="Zeit", gaps="split")'
    """

    path: str | None = None
    columns: Sequence[ColumnKey] | None = None
    ignore: Sequence[ColumnKey] | None = None
    time: ColumnKey | Sequence[ColumnKey] | None = None
    trial: ColumnKey | Sequence[ColumnKey] | None = None
    ids: ColumnKey | None = None
    axes: str | None = None
    header: bool | None = None
    missing: float | Sequence[float] | None = None
    gaps: str | None = None
    padding: float | None = None
    difference: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        if self.gaps is not None:
            check_choice("treatment of gaps", self.gaps, ["split"])
        if self.header not in (None, True, False):
            raise InputError(f"header is {self.header!r}; give True or False")
        if self.missing is not None and np.asarray(self.missing).dtype.kind not in "iuf":
            raise InputError(f"missing is {self.missing!r}; give the number that marks a missing value, or a list")
        if self.padding is not None and (not isinstance(self.padding, Real) or isinstance(self.padding, bool)):
            raise InputError(f"padding is {self.padding!r}; give the number that fills the rows, such as 0")

    def options(self) -> dict[str, object]:
        """The options that the user has given."""
        defaults = Request()
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name) is not getattr(defaults, name)}

    def call(self, **changes: object) -> str:
        """The call that reads the same source, with these options beside the user's."""
        arguments = ["data" if self.path is None else _as_code(self.path)]
        arguments += [f"{name}={_as_code(value)}" for name, value in (self.options() | changes).items()]
        return f"ra.read({', '.join(arguments)})"

    def ambiguous(self, problem: str, readings: dict[str, dict]) -> InputError:
        """The refusal of data that can be read in several ways. `readings` has the options that choose each."""
        calls = [f"{self.call(**options)} {meaning}" for meaning, options in readings.items()]
        return InputError(f"{problem}; give {', or '.join(calls)}")


OPTIONS = tuple(option.name for option in fields(Request)[1:])


def _as_code(value: object) -> str:
    """A value as Python code on one line."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    return repr(np.asarray(value, dtype=object).tolist())
