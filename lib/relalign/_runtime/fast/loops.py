"""Three operations that loop over time: Koopman's step, a Runge-Kutta solver and the ESN's reservoir.

`lanes.py` says what an operation and its pullback are, and `simd.py` how to read a kernel. The GRU is in `gru.py`.
"""

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, contiguous, empty, repeat, sum_over_steps, transposed, zeros
from relalign._runtime.fast.products import add_scaled, affine, no_bias, weight_gradients
from relalign._runtime.fast.replay import computed, do
from relalign._runtime.fast.simd import Vector, at, exp, inner, kernel
from relalign.models.esn import ESN


@inner
def tanh(x: Vector) -> Vector:
    """tanh(x) = 1 - 2 / (exp(2x) + 1). Its derivative is 1 - tanh(x)^2."""
    return 1 - 2 / (exp(x + x) + 1)


def koopman(start: Array, A: Array, H: int) -> Result:
    """z[t] = K z[t - 1] for t = 1, ..., H, with K = I + A / H: (G, 1, k) -> (G, H, k).

    z[t] reaches the loss directly, and also through z[t + 1]. So the gradient follows the same recursion backward:

        dz[t] = d_path[t] + K^T dz[t + 1]        dK = sum of dz[t] z[t - 1]^T        dA = dK / H
    """
    G, k = len(start), len(A)
    K = computed(lambda: np.eye(k, dtype=np.float32) + A / H)
    z = zeros(G, H + 1, k)  # the start, and then the path
    do(np.copyto, z[:, :1], start)
    _linear_recursion(K, no_bias(k), z, empty(1, 1, k), 1)

    def pullback(d_path: Array) -> tuple[Array, Array]:
        dz = zeros(G, H + 1, k)
        do(np.copyto, dz[:, 1:], d_path)
        _linear_recursion(transposed(K), no_bias(k), dz, empty(1, 1, k), -1)
        dK, _ = weight_gradients(contiguous(dz[:, 1:]), z)
        d_start = contiguous(dz[:, :1])
        dA = computed(np.divide, dK, H)
        return d_start, dA

    return contiguous(z[:, 1:]), pullback


@kernel
def _linear_recursion(K: Array, zero_bias: Array, z: Array, scratch: Array, direction: int) -> None:
    """z[t] += K z[t - direction], forward in time for a direction of 1, and backward for -1."""
    T = z.shape[1]
    product = at(scratch, 0, 0)
    for g in range(len(z)):
        for count in range(1, T):
            t = count if direction > 0 else T - 1 - count
            affine(K, zero_bias, at(z, g, t - direction), product)
            add_scaled(at(z, g, t), 1.0, product, len(K))


def runge_kutta(start: Array, W1: Array, b1: Array, W2: Array, b2: Array, tableau: Array) -> Result:
    """Integrate dz/dt = W2 tanh(W1 z + b1) + b2 by an explicit Runge-Kutta method: (G, 1, k) -> (G, H, k).

    Every point that such a method visits is the start plus a weighted sum of earlier slopes. The tableau, (S + H, S),
    holds those weights: first for the S stages, at which the field is evaluated, and then for the H outputs.

        z[s] = start + sum over p < s of tableau[s, p] slope[p]
        hidden[s] = tanh(W1 z[s] + b1)
        slope[s] = W2 hidden[s] + b2

    The pullback goes through the points in reverse. `drive` is the argument of tanh.

        d_slope[p] = sum over s > p of tableau[s, p] dz[s]
        d_drive[s] = (W2^T d_slope[s]) (1 - hidden[s]^2)
        dz[s] = W1^T d_drive[s]
        d_start = sum of all dz[s]
    """
    G = len(start)
    points, S = tableau.shape
    width, k = W1.shape
    z, _ = repeat(start, points)
    hidden = empty(G, S, width)
    slopes = empty(G, S, k)
    _runge_kutta(tableau, W1, b1, W2, b2, z, hidden, slopes)

    def pullback(d_path: Array) -> tuple[Array, ...]:
        dz = empty(G, points, k)
        do(np.copyto, dz[:, S:], d_path)
        d_drive = empty(G, S, width)
        d_slopes = zeros(G, S, k)
        _runge_kutta_backward(
            tableau, transposed(W1), transposed(W2), no_bias(k + width), hidden, dz, d_drive, d_slopes
        )
        d_start = sum_over_steps(dz)
        dW1, db1 = weight_gradients(d_drive, z)
        dW2, db2 = weight_gradients(d_slopes, hidden)
        return d_start, dW1, db1, dW2, db2

    return contiguous(z[:, S:]), pullback


@kernel
def _runge_kutta(
    tableau: Array, W1: Array, b1: Array, W2: Array, b2: Array, z: Array, hidden: Array, slopes: Array
) -> None:
    """Every point of z holds the start. Add its slopes to it, and at a stage fill in `hidden` and `slopes`."""
    points, S = tableau.shape
    width, k = W1.shape
    for g in range(len(z)):
        for s in range(points):
            point = at(z, g, s)
            for p in range(min(s, S)):
                if tableau[s, p] != 0:
                    add_scaled(point, tableau[s, p], at(slopes, g, p), k)
            if s < S:
                units = at(hidden, g, s)
                affine(W1, b1, point, units)
                for j in range(width):
                    units[j] = tanh(units[j])
                affine(W2, b2, units, at(slopes, g, s))


@kernel
def _runge_kutta_backward(
    tableau: Array, W1_T: Array, W2_T: Array, zero_bias: Array,
    hidden: Array, dz: Array, d_drive: Array, d_slopes: Array,
) -> None:  # fmt: skip
    """dz holds the gradients of the outputs. Fill in those of the stages, and `d_drive` and `d_slopes`."""
    points, S = tableau.shape
    k, width = W1_T.shape
    for g in range(len(dz)):
        for s in range(points - 1, -1, -1):
            d_point = at(dz, g, s)
            if s < S:
                units = at(hidden, g, s)
                d_units = at(d_drive, g, s)
                affine(W2_T, zero_bias, at(d_slopes, g, s), d_units)
                for j in range(width):
                    d_units[j] = d_units[j] * (1 - units[j] * units[j])
                affine(W1_T, zero_bias, d_units, d_point)
            for p in range(min(s, S)):
                if tableau[s, p] != 0:
                    add_scaled(at(d_slopes, g, p), tableau[s, p], d_point, k)


def reservoir(esn: ESN, r: Array, x: Array, keep: int = 0, closed_loop: bool = False) -> Array:
    """Let a reservoir that starts at r (G, 1, k) read x (G, T, d), in float64. Gives its last states, (G, keep, k).

        r <- r + leak (tanh(W r + W_in x[t] + bias) - r)

    In a closed loop, x is a result: before each step, x[t] = W_out r + b_out. There is no pullback, since an ESN is
    fitted without gradients.
    """
    weights = (esn.W, esn.W_in, esn.bias, esn.W_out, esn.b_out)
    W, W_in, bias, W_out, b_out = (np.ascontiguousarray(weight) for weight in weights)
    k = len(W)
    if not closed_loop:
        W_out = W_out[:0]  # a read-out with no rows writes nothing

    # Nine tenths of W are zero, so the kernel gets only the links, row by row. Unsigned indices are faster, since
    # Numba need not test whether they count from the end.
    rows, columns = W.nonzero()
    links = W[rows, columns]
    row_starts = np.searchsorted(rows, np.arange(k + 1)).astype(np.uint64)
    columns = columns.astype(np.uint64)

    kept = zeros(len(x), keep, k, dtype=np.float64)
    scratch = empty(1, 1, k, dtype=np.float64)
    _reservoir(row_starts, columns, links, float(esn.config.leak), W_in, bias, W_out, b_out, x, r, kept, scratch)
    return kept


@kernel
def _reservoir(
    row_starts: Array, columns: Array, links: Array, leak: float, W_in: Array, bias: Array, W_out: Array, b_out: Array,
    x: Array, r: Array, kept: Array, scratch: Array,
) -> None:  # fmt: skip
    """Row j of W has the `links` and `columns` from row_starts[j] up to row_starts[j + 1]."""
    T = x.shape[1]
    k = len(W_in)
    first_kept = T - kept.shape[1]
    drive = at(scratch, 0, 0)
    for g in range(len(x)):
        state = at(r, g, 0)
        for t in range(T):
            x_t = at(x, g, t)
            affine(W_out, b_out, state, x_t)
            affine(W_in, bias, x_t, drive)
            for j in range(k):  # drive += W state
                row_sum = drive[j]
                for link in range(row_starts[j], row_starts[j + 1]):
                    row_sum += links[link] * state[columns[link]]
                drive[j] = row_sum
            for j in range(k):
                state[j] += leak * (tanh(drive[j]) - state[j])
            if t >= first_kept:
                add_scaled(at(kept, g, t - first_kept), 1.0, state, k)
