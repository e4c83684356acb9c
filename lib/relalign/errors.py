"""The failures that a user can mend. Each shows as one line, in a notebook as in the terminal."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any


class OneLine:
    def _render_traceback_(self) -> list[str]:  # IPython shows this in place of a traceback
        return [f"{type(self).__name__}: {self}"]


class InputError(OneLine, ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


class ResourceError(OneLine, OSError):
    """The machine lacks disk space, memory or a permission."""

    def __str__(self) -> str:
        return str(self.args[-1])


class TimeLimit(OneLine, Exception):
    """Training stopped at the time limit, with its progress saved."""


class Interrupted(OneLine, KeyboardInterrupt):
    """Training was stopped by hand."""


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, and list them."""
    if not isinstance(name, str) or name not in choices:
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        shown = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
        raise InputError(f"{name} is {shown}; give one whole number, {least} or more")


def check_new_name(kind: str, name: str, built_in: Collection[str]) -> None:
    """Refuse a name that is taken, or that could not stand in a comma-separated list or a file name."""
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"{name!r} cannot name a {kind}; use letters, digits and underscores")
    if name in built_in:
        raise InputError(f"{name!r} is a built-in {kind}; choose another name, or edit its definition cell")


@contextmanager
def blame(what: str, advice: str = "") -> Iterator[None]:
    """Turn an exception in a user's code into one line that says what failed, and where."""
    try:
        yield
    except (InputError, ResourceError):
        raise
    except Exception as error:
        if _out_of_memory(error):
            raise
        own = str(Path(__file__).parent)
        frames = traceback.extract_tb(error.__traceback__)
        users = [f for f in frames if not any(s in f.filename for s in (own, "-packages", "contextlib.py"))]
        file = Path(users[-1].filename if users else "")  # IPython numbers the files of its cells
        place = f" (line {users[-1].lineno} of {'its cell' if file.stem.isdigit() else file.name})" if users else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{what} fails with {cause}{place}{advice and '; ' + advice}") from error


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation into one line."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _out_of_memory(error):
            raise
        raise ResourceError(f"there is too little memory; {advice}") from error


def _out_of_memory(error: Exception) -> bool:
    """NumPy raises MemoryError when an allocation fails, and torch a RuntimeError."""
    if isinstance(error, RuntimeError):
        return "allocate memory" in str(error) or "out of memory" in str(error)
    return isinstance(error, MemoryError)
