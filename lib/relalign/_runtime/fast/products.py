"""Linear layers on lanes, and the gradients of their weights. Most of the time of training is spent here.

For y = W x + b, backpropagation gives

    dx = W^T dy        dW = sum of dy x^T        db = sum of dy

where the sums run over all windows and steps. So the backward pass uses the forward kernel again, with W^T for W.
"""

import math

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, empty, empty_like, transposed, zeros
from relalign._runtime.fast.replay import computed
from relalign._runtime.fast.simd import LANES, Rows, Vector, at, inner, kernel, one_lane, registers, total, transpose

# Loading from memory costs more than multiplying. So several sums grow in registers at once, and share each load.
OUTPUTS_AT_ONCE = 8
STEPS_PER_PASS = 16  # in `_weight_gradients`: as many as stay in the cache while every output reads them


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


def weight_gradients(dy: Array, x: Array) -> tuple[Array, Array]:
    """dW (m, n) and db (m,) for y = W x + b, from dy (G, T, m) and x (G, T, n). Further steps of x are ignored."""
    dW, d_biases = _gradients_with_biases(dy, x, bias_count=1)
    return dW, d_biases[0]


def _gradients_with_biases(dy: Array, x: Array, bias_count: int) -> tuple[Array, Array]:
    """The same for `_linear`, which has one bias for all steps or one for each: dW (m, n) and (bias_count, m)."""
    m, n = dy.shape[2], x.shape[2]
    d_biases = np.empty((bias_count, m), np.float32)
    _bias_gradients(dy, d_biases, zeros(1, bias_count, m))

    blocks = math.ceil(n / LANES)
    padded = empty(1, m, blocks)  # its lanes hold columns of dW, and not windows
    _weight_gradients(dy, x, padded, empty(blocks, STEPS_PER_PASS, LANES))
    dW = padded.reshape(m, blocks * LANES)[:, :n]
    if n % LANES:
        dW = computed(np.asarray, dW)  # a copy in one piece of memory
    return dW, d_biases


@kernel
def _bias_gradients(dy: Array, d_biases: Array, by_lane: Array) -> None:
    """d_biases[j] = dy[j], summed over groups and steps lane by lane, and only then over the lanes, which is slow."""
    bias_count, m = d_biases.shape
    for g in range(len(dy)):
        for t in range(dy.shape[1]):
            add_scaled(at(by_lane, 0, t % bias_count), 1.0, at(dy, g, t), m)
    for t in range(bias_count):
        for j in range(m):
            d_biases[t, j] = total(at(by_lane, 0, t)[j])


@kernel
def _weight_gradients(dy: Array, x: Array, dW: Array, squares: Array) -> None:
    """dW[j, i] = dy[j] x[i], summed over the groups, the steps and the windows.

    The windows lie in the lanes, and a sum over lanes is slow. So x is cut into blocks of LANES features, and each is
    transposed: a vector then holds the features of one window, and a row of dW is a sum of such vectors.
    """
    G, T, m, _ = dy.shape
    last_input = x.shape[2] - 1
    last_output = m - 1
    sums = registers(dW)
    for start in range(0, G * T, STEPS_PER_PASS):  # through the steps of one group after another
        steps = min(STEPS_PER_PASS, G * T - start)

        for step in range(steps):
            g, t = divmod(start + step, T)
            for block in range(len(squares)):
                square = at(squares, block, step)
                for i in range(LANES):  # where the features run out, the last one fills up the block
                    square[i] = at(x, g, t)[min(block * LANES + i, last_input)]
                transpose(square)

        for first in range(0, m, OUTPUTS_AT_ONCE):  # as in `affine`
            for block in range(len(squares)):
                for r in range(OUTPUTS_AT_ONCE):
                    if start == 0:
                        sums[r] = 0
                    else:
                        sums[r] = at(dW, 0, min(first + r, last_output))[block]
                for step in range(steps):
                    d_outputs = at(dy, 0, start + step)
                    windows = at(squares, block, step)
                    for window in range(LANES):
                        for r in range(OUTPUTS_AT_ONCE):
                            sums[r] += one_lane(d_outputs, min(first + r, last_output), window) * windows[window]
                for r in range(OUTPUTS_AT_ONCE):
                    at(dW, 0, min(first + r, last_output))[block] = sums[r]
