"""Recording work on fixed arrays, to do it again without the Python around it: the CPU's kind of CUDA graph.

All that an operation does to values must pass through `do` or `computed`, or a replay would keep the first result.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

_CALLS: ContextVar[list[Callable[[], Any]] | None] = ContextVar("calls", default=None)


def do(work: Callable[..., Any], *args: Any) -> None:
    """`work` writes into some of its arguments."""
    work(*args)
    if (calls := _CALLS.get()) is not None:
        calls.append(partial(work, *args))


def computed(formula: Callable[..., Any], *args: Any) -> np.ndarray:
    """A new contiguous array that holds formula(*args), after every replay too."""
    result = np.array(formula(*args), order="C")
    if (calls := _CALLS.get()) is not None:
        calls.append(lambda: np.copyto(result, formula(*args)))
    return result


def record(work: Callable[[], None]) -> list[Callable[[], Any]]:
    """Do the work, and give the calls that repeat it."""
    calls: list[Callable[[], Any]] = []
    token = _CALLS.set(calls)
    try:
        work()
    finally:
        _CALLS.reset(token)
    return calls
