"""How the kernels lay out activations, and the simple operations on them.

torch holds a batch as (B, T, features). Here it is a NumPy array (G, T, features, LANES): the B windows are split into
G groups of LANES, and the values of one feature in one group lie side by side, where a single instruction reaches them
all (see `simd.py`). A latent has T = 1. Shape comments leave out the last axis. Weights keep torch's layout.

Every operation, here and in the files that build on this one, follows three rules:

- It returns its result and its pullback. The pullback maps the gradient of the result to a tuple with the gradients
  of the leading arguments, in their order. `dx` is short for the derivative of the loss with respect to x.
- A pullback changes nothing that it reads, since a user's loss may go backward twice.
- It changes values only in a kernel, `do` or `computed`, so that it can be replayed (see `replay.py`).
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from relalign._runtime.fast.replay import computed, do
from relalign._runtime.fast.simd import LANES, at, kernel, registers, transpose, vectors_from

Array = np.ndarray
Pullback = Callable[[Array], tuple]
Result = tuple[Array, Pullback]


def empty(*shape: int, dtype: DTypeLike = np.float32) -> Array:
    """An array (*shape, LANES). torch allocates it, since it aligns memory so that no vector spans two cache lines."""
    return torch.empty((*shape, LANES), dtype=_torch_dtype(dtype)).numpy()


def zeros(*shape: int, dtype: DTypeLike = np.float32) -> Array:
    """An array (*shape, LANES) of zeros, which every replay clears again."""
    x = empty(*shape, dtype=dtype)
    do(x.fill, 0)
    return x


def empty_like(x: Array) -> Array:
    """A float32 array of the shape of x."""
    return empty(*x.shape[:-1])


def zeros_like(x: Array) -> Array:
    """A float32 array of zeros, of the shape of x."""
    return zeros(*x.shape[:-1])


def _torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return torch.float32 if dtype == np.float32 else torch.float64


def contiguous(x: Array) -> Array:
    """A copy of a slice, in one piece of memory. Numba would compile a kernel a second time for a slice."""
    y = empty_like(x)
    do(np.copyto, y, x)
    return y


def transposed(W: Array) -> Array:
    """The transpose of a weight matrix, as a contiguous copy."""
    return computed(np.transpose, W)


def pack(x: Tensor) -> Array:
    """From torch's layout to lanes: (B, T, n) -> (G, T, n), or (B, n) -> (G, 1, n)."""
    B = len(x)
    G = math.ceil(B / LANES)
    windows = np.ascontiguousarray(x.numpy(force=True)).reshape(B, -1)  # (B, T n)
    lanes = empty(G, 1, windows.shape[1], dtype=windows.dtype)
    _pack(windows, lanes)
    return lanes.reshape(G, -1, x.shape[-1], LANES)


def unpack(lanes: Array, B: int) -> Tensor:
    """From lanes to torch's layout: (G, T, n) -> (B, T, n)."""
    G, T, n, _ = lanes.shape
    x = torch.empty((B, T, n), dtype=_torch_dtype(lanes.dtype))
    _unpack(lanes.reshape(G, 1, -1, LANES), x.numpy().reshape(B, -1))
    return x


@kernel
def _pack(windows: Array, lanes: Array) -> None:
    """Copy windows[g LANES + b, i] to lanes[g, 0, i, b]. Windows of zeros fill up the last group."""
    B, n = windows.shape
    blocks = n // LANES
    for g in range(len(lanes)):
        count = min(LANES, B - g * LANES)
        for block in range(blocks):  # LANES features of LANES windows are a square, which is transposed at once
            square = at(lanes, g, 0) + block * LANES
            for b in range(count):
                square[b] = vectors_from(windows, g * LANES + b)[block]
            for b in range(count, LANES):
                square[b] = 0
            transpose(square)
        for i in range(blocks * LANES, n):  # the features that are left over
            for b in range(LANES):
                lanes[g, 0, i, b] = windows[g * LANES + b, i] if b < count else 0


@kernel
def _unpack(lanes: Array, windows: Array) -> None:
    """The inverse of `_pack`."""
    B, n = windows.shape
    blocks = n // LANES
    square = registers(lanes)
    for g in range(len(lanes)):
        count = min(LANES, B - g * LANES)
        for block in range(blocks):
            for i in range(LANES):
                square[i] = at(lanes, g, 0)[block * LANES + i]
            transpose(square)
            for b in range(count):
                vectors_from(windows, g * LANES + b)[block] = square[b]
        for i in range(blocks * LANES, n):
            for b in range(count):
                windows[g * LANES + b, i] = lanes[g, 0, i, b]


def add(x: Array, y: Array) -> Result:
    """x + y. Each of the two gets the gradient of the sum."""
    result = empty_like(x)
    do(np.add, x, y, result)
    return result, lambda d_result: (d_result, d_result)


def multiply(x: Array, factor: Array | np.float32) -> Result:
    """y = factor x, for a factor that needs no gradient. Then dx = factor dy."""
    return times(x, factor), lambda dy: (times(dy, factor),)


def times(x: Array, factor: Array | np.float32) -> Array:
    """The product alone, element by element and with broadcasting."""
    G, T, n, _ = np.broadcast_shapes(x.shape, factor.shape)
    product = empty(G, T, n)
    do(np.multiply, x, factor, product)
    return product


def sum_over_steps(x: Array) -> Array:
    """(G, T, n) -> (G, 1, n)."""
    return computed(lambda: x.sum(axis=1, keepdims=True))


def repeat(x: Array, T: int) -> Result:
    """One step, T times: (G, 1, n) -> (G, T, n). The gradients of the copies add up."""
    G, _, n, _ = x.shape
    y = empty(G, T, n)
    do(np.copyto, y, x)
    return y, lambda dy: (sum_over_steps(dy),)


def select(x: Array, t: int) -> Result:
    """Step t alone: (G, T, n) -> (G, 1, n). The other steps get a gradient of zero."""

    def pullback(dy: Array) -> tuple[Array]:
        dx = zeros_like(x)
        do(np.copyto, dx[:, t], dy[:, 0])
        return (dx,)

    return contiguous(x[:, t, None]), pullback
