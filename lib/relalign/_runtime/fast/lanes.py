"""Activations as NumPy arrays (G, T, features, LANES), G groups of LANES windows, and the linear operations on them.

Here and in `loops.py` and `blocks.py`, an operation returns its result and its pullback, which maps the result's
gradient to those of the leading arguments and changes nothing that it reads. Weights have torch's layout.
Every operation can be replayed: see `replay.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relalign._runtime.fast.replay import computed, do
from relalign._runtime.fast.simd import LANES, kernel

Array = np.ndarray
Result = tuple[Array, Callable[[Array], tuple]]


def empty(*shape: int, dtype: Any = np.float32) -> Array:
    """(*shape, LANES), aligned so that no vector straddles two cache lines."""
    return torch.empty((*shape, LANES), dtype=torch.float32 if dtype == np.float32 else torch.float64).numpy()


def zeros(*shape: int, dtype: Any = np.float32) -> Array:
    x = empty(*shape, dtype=dtype)
    do(x.fill, 0)
    return x


def aligned(x: Array) -> Array:
    """A copy."""
    y = empty(*x.shape[:3])
    do(np.copyto, y, x)
    return y


def transposed(W: Array) -> Array:
    return computed(np.transpose, W)


def pack(x: Tensor) -> Array:  # (B, T, n) or (B, n) -> (G, T or 1, n, LANES), filled up with windows of zeros
    rows = np.ascontiguousarray(x.numpy(force=True)).reshape(len(x), -1)
    lanes = (zeros if len(x) % LANES else empty)(-(-len(x) // LANES), rows.shape[1], dtype=rows.dtype)
    _transpose(rows, lanes, True)
    return lanes.reshape(len(lanes), -1, x.shape[-1], LANES)


def unpack(lanes: Array, B: int) -> Tensor:  # (G, T, n, LANES) -> (B, T, n)
    x = torch.empty((B, *lanes.shape[1:3]), dtype=torch.float32 if lanes.dtype == np.float32 else torch.float64)
    _transpose(x.numpy().reshape(B, -1), lanes.reshape(len(lanes), -1, LANES), False)
    return x


@kernel
def _transpose(x: Array, lanes: Array, inward: bool) -> None:  # (B, n) <-> (G, n, LANES)
    for start in range(0, x.shape[1], 64):
        for b in range(len(x)):
            row, column = x[b, start : start + 64], lanes[b // LANES, start:, b % LANES]
            for i in range(len(row)):
                if inward:
                    column[i] = row[i]
                else:
                    row[i] = column[i]


def add(x: Array, y: Array) -> Result:
    do(np.add, x, y, result := empty(*x.shape[:3]))
    return result, lambda d: (d, d)


def multiply(x: Array, factor: Any) -> Result:
    """By a factor that has no gradient."""
    do(np.multiply, x, factor, result := empty(*np.broadcast_shapes(x.shape, factor.shape)[:3]))
    return result, lambda d: (multiply(d, factor)[0],)


def over_steps(x: Array) -> Array:
    """The sum, as one step."""
    return computed(lambda: x.sum(1, keepdims=True))


def repeat(x: Array, T: int) -> Result:
    """One step, T times."""
    y = empty(len(x), T, x.shape[2])
    do(np.copyto, y, x)
    return y, lambda d: (over_steps(d),)


def select(x: Array, t: int) -> Result:
    """Step t alone."""

    def pullback(dy: Array) -> tuple:
        dx = zeros(*x.shape[:3])
        do(np.copyto, dx[:, t], dy[:, 0])
        return (dx,)

    return aligned(x[:, t, None]), pullback
