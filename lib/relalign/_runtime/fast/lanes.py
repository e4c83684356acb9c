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
from relalign._runtime.fast.simd import LANES, at, inner, kernel, registers, total

Array = np.ndarray
Result = tuple[Array, Callable[[Array], tuple]]
COLUMNS = LANES // 4  # of a tile of `_outer`, whose sums fill half of the CPU's registers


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


def linear(x: Array, W: Array, b: Array, position: Array | None = None) -> Result:
    """W x + b + position[t]."""
    y, offsets = empty(*x.shape[:2], len(W)), b[None] if position is None else computed(np.add, b, position)
    _linear(W, offsets, x, y)

    def pullback(dy: Array) -> tuple:
        dx, (dW, db) = empty(*x.shape[:3]), weight_gradients(dy, x, len(offsets))
        _linear(transposed(W), np.zeros((1, W.shape[1]), np.float32), dy, dx)
        return (dx, dW, db) if position is None else (dx, dW, computed(np.sum, np.atleast_2d(db), 0), np.atleast_2d(db))

    return y, pullback


@kernel
def _linear(W: Array, b: Array, x: Array, y: Array) -> None:
    for g in range(len(y)):
        for t in range(y.shape[1]):
            affine(W, b[t % len(b)], at(x, g, t), at(y, g, t))


@inner
def affine(W: Array, b: Array, x: Any, y: Any) -> None:
    """y = W x + b, eight rows at a time; the last row is repeated to fill the last eight."""
    (m, n), sums = W.shape, registers(W)
    for j in range(0, m, 8):
        for r in range(8):
            sums[r] = b[min(j + r, m - 1)]
        for i in range(n):
            for r in range(8):
                sums[r] += W[min(j + r, m - 1), i] * x[i]
        for r in range(8):
            y[min(j + r, m - 1)] = sums[r]


@inner
def axpy(y: Any, a: Any, x: Any, n: int) -> None:
    """y += a x, for n rows."""
    for i in range(n):
        y[i] += a * x[i]


def weight_gradients(dy: Array, x: Array, steps: int = 1) -> tuple[Array, Array]:
    """Of W and b in y = W x + b, where b has a row for each of `steps`. x may go on beyond dy."""
    dW, db = np.empty((dy.shape[2], x.shape[2]), np.float32), np.empty((steps, dy.shape[2]), np.float32)
    do(dW.fill, 0)
    _outer(dy, x, dW, db, zeros(1, *db.shape))
    return dW, db.squeeze(0) if steps == 1 else db


@kernel
def _outer(dy: Array, x: Array, dW: Array, db: Array, db_lanes: Array) -> None:
    """The gradients of a tile of weights at a time, over as many steps as stay in the cache."""
    (m, n), T, sums, tile = dW.shape, dy.shape[1], registers(dW), registers(dW)
    for g in range(len(dy)):
        for start in range(0, T, 50):
            stop = min(start + 50, T)
            for t in range(start, stop):
                axpy(at(db_lanes, 0, t % len(db)), 1.0, at(dy, g, t), m)
            for j in range(0, m, 4):
                for i in range(0, n, COLUMNS):
                    for s in range(4 * COLUMNS):
                        sums[s] = 0
                    for t in range(start, stop):
                        for r in range(4):
                            left = at(dy, g, t)[min(j + r, m - 1)]
                            for c in range(COLUMNS):
                                sums[r * COLUMNS + c] += left * at(x, g, t)[min(i + c, n - 1)]
                    for s in range(4 * COLUMNS):
                        tile[s] = sums[s]  # a varying index into `sums` would keep it out of the registers
                    for r in range(min(4, m - j)):
                        for c in range(min(COLUMNS, n - i)):
                            dW[j + r, i + c] += total(tile[r * COLUMNS + c])
    for t in range(len(db)):
        for j in range(m):
            db[t, j] = total(at(db_lanes, 0, t)[j])
