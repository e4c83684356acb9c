"""Lines that tell the user, once each, that training has taken a slower way. None of them is an error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ALREADY_SAID: set[str] = set()
_held_back: ContextVar[list[str] | None] = ContextVar("held_back", default=None)


def say_once(line: str) -> None:
    """Print a line on stderr, unless this process has printed it before."""
    held_lines = _held_back.get()
    if held_lines is not None:
        if line not in held_lines:
            held_lines.append(line)
    elif line not in ALREADY_SAID:
        ALREADY_SAID.add(line)
        print(line, file=sys.stderr)


@contextmanager
def held_back() -> Iterator[list[str]]:
    """Gather the lines of a block in a list instead of printing them. A worker sends them to its user that way."""
    lines: list[str] = []
    token = _held_back.set(lines)
    try:
        yield lines
    finally:
        _held_back.reset(token)
