"""Linear layers on lanes, and the gradients of their weights. Most of the time of training is spent here.

For y = W x + b, backpropagation gives

    dx = W^T dy        dW = sum of dy x^T        db = sum of dy

where the sums run over all windows and steps. So the backward pass uses the forward kernel again, with W^T for W.
"""

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, empty, empty_like, transposed, zeros
from relalign._runtime.fast.replay import computed, do
from relalign._runtime.fast.simd import LANES, Rows, Vector, at, inner, kernel, registers, total

# Loading from memory costs more than multiplying. So several sums grow in registers at once, and share each load.
OUTPUTS_AT_ONCE = 8  # in `affine`
TILE_ROWS = 4  # in `_weight_gradients`, where the sums of one tile fill half of the CPU's registers
TILE_COLUMNS = LANES // 4
TILE_SIZE = TILE_ROWS * TILE_COLUMNS
STEPS_PER_PASS = 50  # as many as stay in the cache while every tile reads them


def linear(x: Array, W: Array, b: Array) -> Result:
    """y = W x + b at every step: (G, T, n) -> (G, T, m), for W (m, n)."""

    def pullback(dy: Array) -> tuple[Array, Array, Array]:
        dW, db = weight_gradients(dy, x)
        return _input_gradient(dy, x, W), dW, db

    G, T, _, _ = x.shape
    y = empty(G, T, len(W))
    _linear(W, b[None], x, y)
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
    dW = np.empty((m, n), np.float32)
    do(dW.fill, 0)
    d_biases = np.empty((bias_count, m), np.float32)
    _weight_gradients(dy, x, dW, d_biases, zeros(1, bias_count, m))
    return dW, d_biases


@kernel
def _weight_gradients(dy: Array, x: Array, dW: Array, d_biases: Array, d_biases_by_lane: Array) -> None:
    """dW[j, i] += dy[j] x[i] and d_biases[j] = dy[j], both summed over the groups, the steps and the lanes.

    A sum over lanes is slow. So a tile of dW is first summed over many steps, lane by lane, and only then over lanes.
    """
    m, n = dW.shape
    T = dy.shape[1]
    sums = registers(dW)
    tile = registers(dW)
    for g in range(len(dy)):
        for start in range(0, T, STEPS_PER_PASS):
            stop = min(start + STEPS_PER_PASS, T)
            for t in range(start, stop):
                add_scaled(at(d_biases_by_lane, 0, t % len(d_biases)), 1.0, at(dy, g, t), m)

            for top in range(0, m, TILE_ROWS):
                for left in range(0, n, TILE_COLUMNS):
                    for cell in range(TILE_SIZE):
                        sums[cell] = 0
                    # As in `affine`, a tile that reaches beyond the edge of dW repeats the last row or column.
                    for t in range(start, stop):
                        for row in range(TILE_ROWS):
                            d_output = at(dy, g, t)[min(top + row, m - 1)]
                            for column in range(TILE_COLUMNS):
                                sums[row * TILE_COLUMNS + column] += d_output * at(x, g, t)[min(left + column, n - 1)]

                    # The last loops vary in length. If they read `sums` itself, it could not stay in registers.
                    for cell in range(TILE_SIZE):
                        tile[cell] = sums[cell]
                    for row in range(min(TILE_ROWS, m - top)):
                        for column in range(min(TILE_COLUMNS, n - left)):
                            dW[top + row, left + column] += total(tile[row * TILE_COLUMNS + column])

    for t in range(len(d_biases)):
        for j in range(m):
            d_biases[t, j] = total(at(d_biases_by_lane, 0, t)[j])
