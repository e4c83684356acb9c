"""Linear layers on lanes, and the gradients of their weights. Most of the time of training is spent here.

For y = W x + b, backpropagation gives

    dx = W^T dy        dW = sum of dy x^T        db = sum of dy

where the sums run over all windows and steps. So the backward pass uses the forward kernel again, with W^T for W.
"""

import math
from typing import NamedTuple

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, empty, empty_like, transposed, zeros
from relalign._runtime.fast.replay import computed
from relalign._runtime.fast.simd import LANES, Rows, Vector, at, inner, kernel, one_lane, registers, total, transpose

# Loading from memory costs more than multiplying. So several sums grow in registers at once, and share each load.
OUTPUTS_AT_ONCE = 8
STEPS_PER_PASS = 16  # in `add_pass`: as many as stay in the cache while every output reads them


def linear(x: Array, W: Array, b: Array) -> Result:
    """y = W x + b at every step: (G, T, n) -> (G, T, m), for W (m, n)."""

    def pullback(dy: Array) -> tuple[Array, Array, Array]:
        dW, db = weight_gradients(dy, x)
        return _input_gradient(dy, x, W), dW, db

    G, T, _, _ = x.shape
    y = empty(G, T, len(W))
    _linear(W, b[None], x, y)
    return y, pullback


def dense(x: Array, W: Array, b: Array, wants_dx: bool) -> Result:
    """`linear` for a single step, where each weight is used too seldom to pay for a transposed copy of W.

    The pullback gives None as the gradient of x unless that is wanted.
    """

    def pullback(dy: Array) -> tuple[Array | None, Array, Array]:
        dW, db = weight_gradients(dy, x)
        if not wants_dx:
            return None, dW, db
        dx = empty_like(x)
        _linear(W.T, no_bias(W.shape[1])[None], dy, dx)
        return dx, dW, db

    y, _ = linear(x, W, b)
    return y, pullback


def embed(x: Array, W: Array, b: Array, position: Array) -> Result:
    """A transformer's first layer, y[t] = W x[t] + b + position[t]: a linear layer with another bias at each step."""

    def pullback(dy: Array) -> tuple[Array, Array, Array, Array]:
        dW, d_position = _gradients_with_biases(dy, x, len(position))
        db = computed(np.sum, d_position, 0)
        return _input_gradient(dy, x, W), dW, db, d_position

    G, T, _, _ = x.shape
    y = empty(G, T, len(W))
    biases = computed(np.add, b, position)  # (T, m)
    _linear(W, biases, x, y)
    return y, pullback


def _input_gradient(dy: Array, x: Array, W: Array) -> Array:
    """dx = W^T dy."""
    dx = empty_like(x)
    _linear(transposed(W), no_bias(W.shape[1])[None], dy, dx)
    return dx


def no_bias(size: int) -> Array:
    """The bias to give `affine` for a plain product of up to `size` outputs."""
    return np.zeros(size, np.float32)


@kernel
def _linear(W: Array, biases: Array, x: Array, y: Array) -> None:
    """y[t] = W x[t] + biases[t]. If `biases` has only one row, every step takes that."""
    for g in range(len(y)):
        for t in range(y.shape[1]):
            affine(W, biases[t % len(biases)], at(x, g, t), at(y, g, t))


@inner
def affine(W: Array, b: Array, x: Rows, y: Rows) -> None:
    """Write W x + b to y, for one group at one step.

    The short loops must have a fixed length for `sums` to stay in registers. So where the outputs run out, the last
    one is computed again.
    """
    outputs, inputs = W.shape
    last = outputs - 1
    sums = registers(W)
    for first in range(0, outputs, OUTPUTS_AT_ONCE):
        for r in range(OUTPUTS_AT_ONCE):
            sums[r] = b[min(first + r, last)]
        for i in range(inputs):
            for r in range(OUTPUTS_AT_ONCE):
                sums[r] += W[min(first + r, last), i] * x[i]
        for r in range(OUTPUTS_AT_ONCE):
            y[min(first + r, last)] = sums[r]


@inner
def add_scaled(y: Rows, factor: Vector | float, x: Rows, n: int) -> None:
    """y += factor x, for the first n features."""
    for i in range(n):
        y[i] += factor * x[i]


class Sums(NamedTuple):
    """Where kernels sum up the gradients of a layer y = W x + b, with W (m, n), a few steps at a time."""

    dW: Array  # (1, m, blocks). Its lanes hold LANES columns of dW, and not windows
    db: Array  # (1, biases, m), lane by lane. A layer has one bias for all steps, or one for each
    squares: Array  # (blocks, STEPS_PER_PASS, LANES): scratch for x


def new_sums(m: int, n: int, bias_count: int = 1) -> Sums:
    """Nothing summed up yet, for a layer with m outputs and n inputs."""
    blocks = math.ceil(n / LANES)
    return Sums(empty(1, m, blocks), zeros(1, bias_count, m), empty(blocks, STEPS_PER_PASS, LANES))


def gradients_from(sums: Sums, n: int) -> tuple[Array, Array]:
    """dW (m, n) and db (biases, m), in torch's layout."""
    _, m, blocks, _ = sums.dW.shape
    dW = sums.dW.reshape(m, blocks * LANES)[:, :n]
    if n % LANES:
        dW = computed(np.asarray, dW)  # a copy in one piece of memory
    db = np.empty(sums.db.shape[1:3], np.float32)
    _sum_over_lanes(sums.db, db)
    return dW, db


def weight_gradients(dy: Array, x: Array) -> tuple[Array, Array]:
    """dW (m, n) and db (m,) for y = W x + b, from dy (G, T, m) and x (G, T, n). Further steps of x are ignored."""
    dW, d_biases = _gradients_with_biases(dy, x, bias_count=1)
    return dW, d_biases[0]


def _gradients_with_biases(dy: Array, x: Array, bias_count: int) -> tuple[Array, Array]:
    """The same for `_linear`, which has one bias for all steps or one for each: dW (m, n) and (bias_count, m)."""
    if dy.shape[1] == x.shape[1] == 1:  # let the groups stand for steps, so that one pass through dW takes them all
        dy, x = dy.reshape(1, len(dy), -1, LANES), x.reshape(1, len(x), -1, LANES)
    sums = new_sums(dy.shape[2], x.shape[2], bias_count)
    _weight_gradients(dy, x, *sums)
    return gradients_from(sums, x.shape[2])


@kernel
def _sum_over_lanes(x: Array, totals: Array) -> None:
    """(1, T, n) -> (T, n) plain numbers."""
    for t in range(len(totals)):
        for j in range(totals.shape[1]):
            totals[t, j] = total(at(x, 0, t)[j])


@kernel
def _weight_gradients(dy: Array, x: Array, dW: Array, db: Array, squares: Array) -> None:
    """Sum up all groups and steps."""
    G, T, _, _ = dy.shape
    for g in range(G):
        for start in range(0, T, STEPS_PER_PASS):
            steps = min(STEPS_PER_PASS, T - start)
            add_pass(at(dy, g, start), x, g, start, steps, g == 0 and start == 0, dW, db, squares)


@inner
def add_pass(
    dy: Rows, x: Array, g: int, start: int, steps: int, is_first: bool, dW: Array, db: Array, squares: Array
) -> None:
    """dW[j, i] += dy[j] x[i] and db[j] += dy[j], for some steps of group g. dy begins at the step `start`.

    The windows lie in the lanes, and a sum over lanes is slow. So x is cut into blocks of LANES features, and each is
    transposed: a vector then holds the features of one window, and a row of dW is a sum of such vectors.
    """
    m = dW.shape[1]
    last_input = x.shape[2] - 1
    for step in range(steps):
        t = start + step
        add_scaled(at(db, 0, t % db.shape[1]), 1.0, dy + step * m, m)
        for block in range(len(squares)):
            square = at(squares, block, step)
            for i in range(LANES):  # where the features run out, the last one fills up the block
                square[i] = at(x, g, t)[min(block * LANES + i, last_input)]
            transpose(square)

    sums = registers(dW)
    for first in range(0, m, OUTPUTS_AT_ONCE):  # as in `affine`
        for block in range(len(squares)):
            for r in range(OUTPUTS_AT_ONCE):
                if is_first:
                    sums[r] = 0
                else:
                    sums[r] = at(dW, 0, min(first + r, m - 1))[block]
            for step in range(steps):
                d_outputs = dy + step * m
                windows = at(squares, block, step)
                for window in range(LANES):
                    for r in range(OUTPUTS_AT_ONCE):
                        sums[r] += one_lane(d_outputs, min(first + r, m - 1), window) * windows[window]
            for r in range(OUTPUTS_AT_ONCE):
                at(dW, 0, min(first + r, m - 1))[block] = sums[r]
