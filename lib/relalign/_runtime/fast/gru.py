"""A GRU over many steps, and its gradient. `lanes.py` says what an operation is, and `simd.py` how to read a kernel.

One step of torch's GRU takes the input x and the state h to the next state. Its two products each have three blocks
of k features, for the reset gate r, the update gate u and the candidate n:

    (x_r, x_u, x_n) = W_x x + b_x
    (h_r, h_u, h_n) = W_h h + b_h
    r = sigmoid(x_r + h_r)
    u = sigmoid(x_u + h_u)
    n = tanh(x_n + r h_n)
    next = n + u (h - n)

Backpropagation takes these lines in reverse, with sigmoid' = sigmoid (1 - sigmoid) and tanh' = 1 - tanh^2:

    dx_n = d_next (1 - u) (1 - n^2)
    dh_n = dx_n r
    dx_u = dh_u = d_next (h - n) u (1 - u)
    dx_r = dh_r = dx_n h_n r (1 - r)
    dx = W_x^T (dx_r, dx_u, dx_n)
    dh = W_h^T (dh_r, dh_u, dh_n) + d_next u

An autoregressive GRU also reads its own output: the last features of x are W_out h + b_out. Their gradient then goes
back to h as well, through W_out^T.
"""

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, contiguous, empty, empty_like, transposed, zeros
from relalign._runtime.fast.loops import tanh
from relalign._runtime.fast.products import (
    STEPS_PER_PASS,
    add_pass,
    add_scaled,
    affine,
    gradients_from,
    new_sums,
    no_bias,
    weight_gradients,
)
from relalign._runtime.fast.replay import do
from relalign._runtime.fast.simd import at, exp, kernel

# Adding this and taking it away again rounds a vanishing gradient to 0, and leaves any other as it is. Otherwise the
# gradient would decay through the subnormal numbers, which a CPU is very slow with.
TINY = 1e-20


def gru(
    start: Array, inputs: Array, W_x: Array, b_x: Array, W_h: Array, b_h: Array, W_out: Array, b_out: Array,
    *, keep: int, training: bool, wants_d_inputs: bool,
) -> Result:  # fmt: skip
    """Run a GRU from the state `start` (G, 1, k) over `inputs` (G, T, features). Gives its last states, (G, keep, k).

    For a GRU that does not read its own output, W_out has no rows. The pullback works only after `training`, and gives
    None as the gradient of the inputs unless that is wanted.
    """
    G, T, features, _ = inputs.shape
    k = W_h.shape[1]
    x = empty(G, T, features + len(W_out))  # the inputs, and room for the outputs that are fed back
    do(np.copyto, x[:, :, :features], inputs)
    h = empty(G, T + 1, k)  # the start, and then the state after each step
    do(np.copyto, h[:, :1], start)
    gates = empty(G, T if training else 1, 4 * k)  # (r, u, h_n, n), which the pullback needs of every step
    _gru(W_x, b_x, W_h, b_h, W_out, b_out, x, h, gates, empty(1, 1, 3 * k))

    def pullback(d_kept: Array) -> tuple[Array | None, ...]:
        dh = zeros(G, 1, k)
        dx = empty_like(x)
        d_from_x = empty(1, STEPS_PER_PASS, 3 * k)  # (dx_r, dx_u, dx_n)
        d_from_h = empty(1, STEPS_PER_PASS, 3 * k)  # (dh_r, dh_u, dh_n)
        sums_x, sums_h = new_sums(*W_x.shape), new_sums(*W_h.shape)
        needs_dx = wants_d_inputs or len(W_out) > 0
        W_x_T = transposed(W_x if needs_dx else W_x[:, :0])  # with no rows, the kernel skips that product
        _gru_backward(
            W_x_T, transposed(W_h), transposed(W_out), no_bias(k + W_x.shape[1]),
            x, h, gates, d_kept, dh, dx, d_from_x, d_from_h, empty(1, 1, k), *sums_x, *sums_h,
        )  # fmt: skip

        d_inputs = contiguous(dx[:, :, :features]) if wants_d_inputs else None
        dW_x, [db_x] = gradients_from(sums_x, W_x.shape[1])
        dW_h, [db_h] = gradients_from(sums_h, k)
        if len(W_out) == 0:
            return dh, d_inputs, dW_x, db_x, dW_h, db_h
        dW_out, db_out = weight_gradients(contiguous(dx[:, :, features:]), h)
        return dh, d_inputs, dW_x, db_x, dW_h, db_h, dW_out, db_out

    return contiguous(h[:, -keep:]), pullback


@kernel
def _gru(
    W_x: Array, b_x: Array, W_h: Array, b_h: Array, W_out: Array, b_out: Array,
    x: Array, h: Array, gates: Array, scratch: Array,
) -> None:  # fmt: skip
    """Fill in h from its second step on, the fed-back features of x, and the gates."""
    k = W_h.shape[1]
    first_fed_back = x.shape[2] - len(W_out)
    from_x = at(scratch, 0, 0)
    for g in range(len(x)):
        for t in range(x.shape[1]):
            x_t = at(x, g, t)
            h_old = at(h, g, t)
            h_new = at(h, g, t + 1)
            gate = at(gates, g, t % gates.shape[1])

            affine(W_out, b_out, h_old, x_t + first_fed_back)
            affine(W_x, b_x, x_t, from_x)  # (x_r, x_u, x_n)
            affine(W_h, b_h, h_old, gate)  # (h_r, h_u, h_n)
            for j in range(2 * k):  # the sigmoids r and u take the place of h_r and h_u
                gate[j] = 1 / (1 + exp(0 - gate[j] - from_x[j]))
            for j in range(k):
                r = gate[j]
                u = gate[k + j]
                h_n = gate[2 * k + j]
                n = tanh(from_x[2 * k + j] + r * h_n)
                gate[3 * k + j] = n
                h_new[j] = n + u * (h_old[j] - n)


@kernel
def _gru_backward(
    W_x_T: Array, W_h_T: Array, W_out_T: Array, zero_bias: Array,
    x: Array, h: Array, gates: Array, d_kept: Array, dh: Array, dx: Array,
    d_from_x: Array, d_from_h: Array, scratch: Array,
    dW_x: Array, db_x: Array, squares_x: Array, dW_h: Array, db_h: Array, squares_h: Array,
) -> None:  # fmt: skip
    """Fill in dx and two `Sums`. dh goes back in time from zero, and ends as the gradient of the start.

    d_from_x and d_from_h hold only a few steps, which are summed up while they are still in the cache.
    """
    k, fed_back = W_out_T.shape
    T = dx.shape[1]
    first_kept = T - d_kept.shape[1]
    product = at(scratch, 0, 0)
    for g in range(len(dx)):
        d_state = at(dh, g, 0)
        for t in range(T - 1, -1, -1):
            h_old = at(h, g, t)
            gate = at(gates, g, t)
            dx_t = at(dx, g, t)
            dx_blocks = at(d_from_x, 0, t % STEPS_PER_PASS)
            dh_blocks = at(d_from_h, 0, t % STEPS_PER_PASS)

            if t >= first_kept:  # this step's state is also a result
                add_scaled(d_state, 1.0, at(d_kept, g, t - first_kept), k)
            for j in range(k):
                r = gate[j]
                u = gate[k + j]
                h_n = gate[2 * k + j]
                n = gate[3 * k + j]
                d_next = d_state[j] + TINY - TINY
                dx_n = d_next * (1 - u) * (1 - n * n)
                dx_blocks[j] = dh_blocks[j] = dx_n * h_n * r * (1 - r)
                dx_blocks[k + j] = dh_blocks[k + j] = d_next * (h_old[j] - n) * u * (1 - u)
                dx_blocks[2 * k + j] = dx_n
                dh_blocks[2 * k + j] = dx_n * r
                d_state[j] = d_next * u

            affine(W_x_T, zero_bias, dx_blocks, dx_t)
            affine(W_h_T, zero_bias, dh_blocks, product)
            add_scaled(d_state, 1.0, product, k)
            if fed_back > 0:
                affine(W_out_T, zero_bias, dx_t + (dx.shape[2] - fed_back), product)
                add_scaled(d_state, 1.0, product, k)

            if t % STEPS_PER_PASS == 0:
                steps = min(STEPS_PER_PASS, T - t)
                is_first = g == 0 and t + steps == T
                add_pass(dx_blocks, x, g, t, steps, is_first, dW_x, db_x, squares_x)
                add_pass(dh_blocks, h, g, t, steps, is_first, dW_h, db_h, squares_h)
