"""Linear layers on lanes, and the gradients of their weights."""

from typing import Any

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, empty, transposed, zeros
from relalign._runtime.fast.replay import computed, do
from relalign._runtime.fast.simd import LANES, at, inner, kernel, registers, total

COLUMNS = LANES // 4  # of a tile of `_outer`, whose sums fill half of the CPU's registers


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
