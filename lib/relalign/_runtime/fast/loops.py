"""The operations that loop over time: Koopman's powers, Runge-Kutta stages, a GRU and a reservoir."""

from typing import Any

import numpy as np

from relalign._runtime.fast.lanes import (
    Array,
    Result,
    aligned,
    empty,
    over_steps,
    repeat,
    transposed,
    zeros,
)  # fmt: skip
from relalign._runtime.fast.products import affine, axpy, weight_gradients
from relalign._runtime.fast.replay import computed, do
from relalign._runtime.fast.simd import at, exp, inner, kernel


@inner
def tanh(x: Any) -> Any:
    return 1 - 2 / (exp(x + x) + 1)


def koopman(start: Array, A: Array, H: int) -> Result:
    """z <- (I + A / H) z, H times."""
    G, k = len(start), len(A)
    K, zero, z = computed(lambda: np.eye(k, dtype=np.float32) + A / H), np.zeros(k, np.float32), zeros(G, H + 1, k)
    do(np.copyto, z[:, :1], start)
    _powers(K, zero, z, empty(1, 1, k), 1)

    def pullback(dy: Array) -> tuple:
        dz = zeros(G, H + 1, k)
        do(np.copyto, dz[:, 1:], dy)
        _powers(transposed(K), zero, dz, empty(1, 1, k), -1)
        return aligned(dz[:, :1]), computed(np.divide, weight_gradients(aligned(dz[:, 1:]), z)[0], H)

    return aligned(z[:, 1:]), pullback


@kernel
def _powers(K: Array, zero: Array, z: Array, work: Array, step: int) -> None:
    """z[t] += K z[t - step], forward in time or backward."""
    T, product = z.shape[1], at(work, 0, 0)
    for g in range(len(z)):
        for s in range(1, T):
            t = s if step > 0 else T - 1 - s
            affine(K, zero, at(z, g, t - step), product)
            axpy(at(z, g, t), 1.0, product, len(K))


def runge_kutta(start: Array, W1: Array, b1: Array, W2: Array, b2: Array, C: Array) -> Result:
    """z[s] = start + sum of C[s, p] f(z[p]) over p < s, where f(z) = W2 tanh(W1 z + b1) + b2.

    C is (S + H, S): S stages, at which f is evaluated, and then H outputs.
    """
    G, S, (width, k) = len(start), C.shape[1], W1.shape
    z, hidden = repeat(start, len(C))[0], empty(G, S, width)
    _runge_kutta(C, W1, b1, W2, b2, z, hidden, empty(G, S, k))

    def pullback(dy: Array) -> tuple:
        dz, d_hidden, d_slopes = empty(G, len(C), k), empty(G, S, width), zeros(G, S, k)
        do(np.copyto, dz[:, S:], dy)
        zero = np.zeros(k + width, np.float32)
        _runge_kutta_back(C, transposed(W1), transposed(W2), zero, hidden, dz, d_hidden, d_slopes)
        return over_steps(dz), *weight_gradients(d_hidden, z), *weight_gradients(d_slopes, hidden)

    return aligned(z[:, S:]), pullback


@kernel
def _runge_kutta(C: Array, W1: Array, b1: Array, W2: Array, b2: Array, z: Array, hidden: Array, slopes: Array) -> None:
    for g in range(len(z)):
        for s in range(len(C)):
            for p in range(min(s, C.shape[1])):
                if C[s, p]:
                    axpy(at(z, g, s), C[s, p], at(slopes, g, p), len(W2))
            if s < C.shape[1]:
                a = at(hidden, g, s)
                affine(W1, b1, at(z, g, s), a)
                for j in range(len(W1)):
                    a[j] = tanh(a[j])
                affine(W2, b2, a, at(slopes, g, s))


@kernel
def _runge_kutta_back(
    C: Array, W1T: Array, W2T: Array, zero: Array, hidden: Array, dz: Array, d_hidden: Array, d_slopes: Array
) -> None:
    for g in range(len(dz)):
        for s in range(len(C) - 1, -1, -1):
            if s < C.shape[1]:
                a, da = at(hidden, g, s), at(d_hidden, g, s)
                affine(W2T, zero, at(d_slopes, g, s), da)
                for j in range(len(W2T)):
                    da[j] = da[j] * (1 - a[j] * a[j])
                affine(W1T, zero, da, at(dz, g, s))
            for p in range(min(s, C.shape[1])):
                if C[s, p]:
                    axpy(at(d_slopes, g, p), C[s, p], at(dz, g, s), len(W1T))


def gru(
    start: Array, inputs: Array, V: Array, a: Array, W: Array, b: Array, R: Array, c: Array,
    last: int, training: bool, constant: bool,
) -> Result:  # fmt: skip
    """The `last` states of a GRU that reads [inputs[t], R h + c]. V and a act on that, and W and b on h.

    With `constant` inputs and no R, the inputs' gradient is not computed.
    """
    (G, T, n, _), k = inputs.shape, W.shape[1]
    x, h, gates = empty(G, T, n + len(R)), empty(G, T + 1, k), empty(G, T if training else 1, 4 * k)
    do(np.copyto, x[:, :, :n], inputs)
    do(np.copyto, h[:, :1], start)
    _gru(V, a, W, b, R, c, x, h, gates, empty(1, 1, 3 * k))

    def pullback(dy: Array) -> tuple:
        dh, dx, d_drive, d_gates = zeros(G, 1, k), empty(*x.shape[:3]), empty(G, T, 3 * k), empty(G, T, 3 * k)
        VT, zero = transposed(V[:, :0] if constant else V), np.zeros(k + V.shape[1], np.float32)
        _gru_back(VT, transposed(W), transposed(R), zero, h, gates, dy, dh, dx, d_drive, d_gates, empty(1, 1, k))
        pairs = (d_drive, x), (d_gates, h), (aligned(dx[:, :, n:]), h)
        return dh, None if constant else aligned(dx[:, :, :n]), *(d for pair in pairs for d in weight_gradients(*pair))

    return aligned(h[:, -last:]), pullback


@kernel
def _gru(
    V: Array, a: Array, W: Array, b: Array, R: Array, c: Array, x: Array, h: Array, gates: Array, work: Array
) -> None:
    """Keeps four blocks of gates: reset r, update u, the hidden part m of the candidate, and the candidate n."""
    k, drive = W.shape[1], at(work, 0, 0)
    for g in range(len(x)):
        for t in range(x.shape[1]):
            old, new, gate = at(h, g, t), at(h, g, t + 1), at(gates, g, t % gates.shape[1])
            affine(R, c, old, at(x, g, t) + (x.shape[2] - len(R)))
            affine(V, a, at(x, g, t), drive)
            affine(W, b, old, gate)
            for j in range(2 * k):
                gate[j] = 1 / (1 + exp(0 - gate[j] - drive[j]))
            for j in range(k):
                n = gate[3 * k + j] = tanh(drive[2 * k + j] + gate[j] * gate[2 * k + j])
                new[j] = n + gate[k + j] * (old[j] - n)


@kernel
def _gru_back(
    VT: Array, WT: Array, RT: Array, zero: Array, h: Array, gates: Array, dy: Array,
    dh: Array, dx: Array, d_drive: Array, d_gates: Array, work: Array,
) -> None:  # fmt: skip
    k, T, product = len(WT), dx.shape[1], at(work, 0, 0)
    for g in range(len(dx)):
        d = at(dh, g, 0)
        for t in range(T - 1, -1, -1):
            old, gate, d_in, d_gate = at(h, g, t), at(gates, g, t), at(d_drive, g, t), at(d_gates, g, t)
            if t >= T - dy.shape[1]:
                axpy(d, 1.0, at(dy, g, t - T + dy.shape[1]), k)
            for j in range(k):
                r, u, m, n = gate[j], gate[k + j], gate[2 * k + j], gate[3 * k + j]
                d_new = d[j] + 1e-20 - 1e-20  # a vanishing gradient becomes 0 before it is subnormal, which is slow
                d_n = d_new * (1 - u) * (1 - n * n)
                d_in[j] = d_gate[j] = d_n * m * r * (1 - r)
                d_in[k + j] = d_gate[k + j] = d_new * (old[j] - n) * u * (1 - u)
                d_in[2 * k + j], d_gate[2 * k + j], d[j] = d_n, d_n * r, d_new * u
            affine(VT, zero, d_in, at(dx, g, t))
            affine(WT, zero, d_gate, product)
            axpy(d, 1.0, product, k)
            if RT.size:
                affine(RT, zero, at(dx, g, t) + (len(VT) - RT.shape[1]), product)
                axpy(d, 1.0, product, k)


def reservoir(esn: Any, r: Array, x: Array, last: int = 0, closed: bool = False) -> Array:
    """The `last` states of an ESN that starts at r and reads x. A closed loop writes its own read-out to x first."""
    W, V, a, R, c = (np.ascontiguousarray(t) for t in (esn.W, esn.W_in, esn.bias, esn.W_out, esn.b_out))
    rows, columns = W.nonzero()
    sparse = np.searchsorted(rows, np.arange(len(W) + 1)).astype(np.uint64), columns.astype(np.uint64), W[rows, columns]
    kept, work = zeros(len(x), last, len(W), dtype=float), empty(1, 1, len(W), dtype=float)
    _reservoir(*sparse, float(esn.config.leak), V, a, R if closed else R[:0], c, x, r, kept, work)
    return kept


@kernel
def _reservoir(
    ends: Array, columns: Array, links: Array, leak: float, V: Array, a: Array, R: Array, c: Array,
    x: Array, r: Array, kept: Array, work: Array,
) -> None:  # fmt: skip
    """Row j of the sparse matrix has the `links` and `columns` from ends[j] to ends[j + 1]."""
    T, drive = x.shape[1], at(work, 0, 0)
    for g in range(len(x)):
        state = at(r, g, 0)
        for t in range(T):
            affine(R, c, state, at(x, g, t))
            affine(V, a, at(x, g, t), drive)
            for j in range(len(V)):
                u = drive[j]
                for i in range(ends[j], ends[j + 1]):
                    u += links[i] * state[columns[i]]
                drive[j] = u
            for j in range(len(V)):
                state[j] += leak * (tanh(drive[j]) - state[j])
            if t >= T - kept.shape[1]:
                axpy(at(kept, g, t - T + kept.shape[1]), 1.0, state, len(V))
