"""The failures that a user can mend. Each shows as one line, in a notebook as in the terminal."""

import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path


class OneLine:
    """Makes IPython show an exception as one line, in place of a traceback.

    Example:
        >>> InputError("lr is 0; give a positive number")._render_traceback_()
        ['InputError: lr is 0; give a positive number']
    """

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class InputError(OneLine, ValueError):
    """Input that cannot be used. The message names the cause and the fix.

    Example:
        >>> isinstance(InputError("k is 0; give 1 or more"), ValueError)
        True
    """


class ResourceError(OneLine, OSError):
    """The machine lacks disk space, memory or a permission.

    Example:
        >>> print(ResourceError(28, "the disk is full; make room"))
        the disk is full; make room
    """

    def __str__(self) -> str:
        return str(self.args[-1])  # without the error number that OSError would put first


class TimeLimit(OneLine, Exception):
    """Training stopped at the time limit, with its progress saved.

    Example:
        >>> print(TimeLimit("sweep: 3 of 8 runs are finished"))
        sweep: 3 of 8 runs are finished
    """


class Interrupted(OneLine, KeyboardInterrupt):
    """The user pressed the stop button, or Ctrl-C.

    Example:
        >>> isinstance(Interrupted("training was stopped"), KeyboardInterrupt)
        True
    """


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, and list them.

    Args:
        kind: what the name stands for, such as "model".
        name: what the user gave.
        choices: the names that are allowed.

    Example:
        >>> check_choice("device", "gpu", ["cpu", "cuda"])
        Traceback (most recent call last):
        relalign.errors.InputError: unknown device 'gpu'; choose from cpu, cuda
    """
    if not isinstance(name, str) or name not in choices:
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a value that is no whole number, or is too small.

    Args:
        name: the option's name.
        value: what the user gave.
        least: the smallest value that is allowed.

    Example:
        >>> check_count("steps", 2.5)
        Traceback (most recent call last):
        relalign.errors.InputError: steps is 2.5; give one whole number, 1 or more
    """
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least:
        return
    shown = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
    raise InputError(f"{name} is {shown}; give one whole number, {least} or more")


def check_new_name(kind: str, name: str, built_in: Collection[str]) -> None:
    """Refuse a name that is taken, or that could not stand in a comma-separated list or a file name.

    Args:
        kind: what is being added, such as "model".
        name: the name that the user chose.
        built_in: the names that are taken.

    Example:
        >>> check_new_name("loss", "my loss", ["mse"])
        Traceback (most recent call last):
        relalign.errors.InputError: 'my loss' cannot name a loss; use letters, digits and underscores
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"{name!r} cannot name a {kind}; use letters, digits and underscores")
    if name in built_in:
        raise InputError(f"{name!r} is a built-in {kind}; choose another name, or edit its definition cell")


@contextmanager
def blame(what: str, advice: str = "") -> Iterator[None]:
    """Turn an exception in a user's code into one line that says what failed, and where.

    Args:
        what: the subject of the message, such as "the loss".
        advice: the fix, if one is known.

    Example:
        >>> with blame("the loss", "guard its divisions"):  # doctest: +ELLIPSIS
        ...     1 / 0
        Traceback (most recent call last):
        relalign.errors.InputError: the loss fails with ZeroDivisionError: division by zero...; guard its divisions
    """
    try:
        yield
    except (InputError, ResourceError):
        raise
    except Exception as error:
        if _is_out_of_memory(error):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        message = f"{what} fails with {cause}{_place_in_users_code(error)}"
        if advice:
            message += f"; {advice}"
        raise InputError(message) from error


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation into one line.

    Args:
        advice: which sizes to lower.

    Example:
        >>> with enough_memory("lower batch"):
        ...     raise MemoryError
        Traceback (most recent call last):
        relalign.errors.ResourceError: there is too little memory; lower batch
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise ResourceError(f"there is too little memory; {advice}") from error


@contextmanager
def stoppable(what: str) -> Iterator[None]:
    """Turn a press of the stop button into one line. A line from further inside is passed on, since it says more.

    Args:
        what: the work that the block does, such as "scoring".

    Example:
        >>> try:
        ...     with stoppable("scoring"):
        ...         raise KeyboardInterrupt
        ... except Interrupted as stop:
        ...     print(stop)
        scoring was stopped
    """
    try:
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted(f"{what} was stopped") from None


def _place_in_users_code(error: Exception) -> str:
    """The innermost line of the traceback that is in no library, as in " (line 3 of mine.py)", or else ""."""
    not_the_users = (str(Path(__file__).parent), "-packages", "contextlib.py")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if any(part in frame.filename for part in not_the_users):
            continue
        file = Path(frame.filename)
        source = "its cell" if file.stem.isdigit() else file.name  # IPython numbers the files of its cells
        return f" (line {frame.lineno} of {source})"
    return ""


def _is_out_of_memory(error: Exception) -> bool:
    """NumPy raises MemoryError when an allocation fails, and torch a RuntimeError."""
    if isinstance(error, RuntimeError):
        return "allocate memory" in str(error) or "out of memory" in str(error)
    return isinstance(error, MemoryError)
