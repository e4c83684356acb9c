"""Recording work on fixed arrays, to do it again without the Python around it. This is the CPU's kind of CUDA graph.

The first step of training allocates its arrays and makes a few hundred calls that fill them. Every later step makes
the same calls on the same arrays, so a list of those calls is the whole step.

For that to hold, all that an operation does to values must pass through `do` or `computed`. Anything else would run
only once, and every replay would keep its first result.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

Call = Callable[[], object]
_recording: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def do(work: Callable[..., object], *arguments: object) -> None:
    """Call a function that writes its result into some of its arguments, now and in every replay."""
    work(*arguments)
    calls = _recording.get()
    if calls is not None:
        calls.append(partial(work, *arguments))


def computed(formula: Callable[..., ArrayLike], *arguments: object) -> np.ndarray:
    """A new contiguous array that holds `formula(*arguments)`. Every replay computes it again, into that array."""
    result = np.array(formula(*arguments), order="C")
    calls = _recording.get()
    if calls is not None:
        calls.append(lambda: np.copyto(result, formula(*arguments)))
    return result


def record(work: Callable[[], None]) -> list[Call]:
    """Do the work once, and give the calls that repeat it.

    >>> x = np.zeros(1)
    >>> [call] = record(lambda: do(np.add, x, 1, x))
    >>> call()
    array([2.])
    """
    calls: list[Call] = []
    token = _recording.set(calls)
    try:
        work()
    finally:
        _recording.reset(token)
    return calls
