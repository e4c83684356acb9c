"""Operations on NumPy arrays in lanes, (G, T, features, LANES). Each returns its result and its pullback.

A pullback maps the gradient of the result to the gradients of the leading arguments. It changes nothing that it reads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relalign.fast import kernels
from relalign.fast.simd import LANES

Array = np.ndarray
Result = tuple[Array, Callable[[Array], tuple]]


def empty(*shape: int, dtype: Any = np.float32) -> Array:
    """(*shape, LANES), aligned so that no vector straddles two cache lines."""
    return torch.empty((*shape, LANES), dtype=torch.float32 if dtype == np.float32 else torch.float64).numpy()


def zeros(*shape: int, dtype: Any = np.float32) -> Array:
    x = empty(*shape, dtype=dtype)
    x.fill(0)
    return x


def pack(x: Tensor) -> Array:  # (B, T, n) or (B, n) -> (G, T or 1, n, LANES), filled up with windows of zeros
    rows = np.ascontiguousarray(x.numpy(force=True)).reshape(len(x), -1)
    lanes = (zeros if len(x) % LANES else empty)(-(-len(x) // LANES), rows.shape[1], dtype=rows.dtype)
    kernels.transpose(rows, lanes, True)
    return lanes.reshape(len(lanes), -1, x.shape[-1], LANES)


def unpack(lanes: Array, shape: tuple[int, ...]) -> Tensor:
    x = torch.empty(shape, dtype=torch.float32 if lanes.dtype == np.float32 else torch.float64)
    kernels.transpose(
        x.numpy().reshape(shape[0], -1), np.ascontiguousarray(lanes).reshape(len(lanes), -1, LANES), False
    )
    return x


def weight_gradients(dy: Array, x: Array, steps: int = 1) -> tuple[Array, Array]:
    """Of W and b in y = W x + b, where b has a row for each of `steps`. x may go on beyond dy."""
    dW, db = np.zeros((dy.shape[2], x.shape[2]), np.float32), np.empty((steps, dy.shape[2]), np.float32)
    kernels.outer(dy, x, dW, db, zeros(1, *db.shape))
    return dW, db.squeeze(0) if steps == 1 else db


def linear(x: Array, W: Array, b: Array, position: Array | None = None) -> Result:
    """W x + b + position[t]."""
    y, offsets = empty(*x.shape[:2], len(W)), b[None] if position is None else b + position
    kernels.linear(W, offsets, x, y)

    def pullback(dy: Array) -> tuple:
        dx, (dW, db) = empty(*x.shape[:3]), weight_gradients(dy, x, len(offsets))
        kernels.linear(W.T.copy(), np.zeros((1, W.shape[1]), np.float32), dy, dx)
        return (dx, dW, db) if position is None else (dx, dW, np.atleast_2d(db).sum(0), np.atleast_2d(db))

    return y, pullback


def add(x: Array, y: Array) -> Result:
    return np.add(x, y, out=empty(*x.shape[:3])), lambda d: (d, d)


def repeat(x: Array, T: int) -> Result:
    y = empty(len(x), T, x.shape[2])
    y[:] = x
    return y, lambda d: (d.sum(1, keepdims=True),)


def select(x: Array, t: int) -> Result:
    """Step t alone."""

    def pullback(dy: Array) -> tuple:
        dx = zeros(*x.shape[:3])
        dx[:, t] = dy[:, 0]
        return (dx,)

    return x[:, t, None].copy(), pullback


def gelu(x: Array, training: bool) -> Result:
    y, slope = empty(*x.shape[:3]), empty(len(x) if training else 0, *x.shape[1:3])
    kernels.gelu(x, y, slope)
    return y, lambda d: (np.multiply(d, slope, out=empty(*d.shape[:3])),)


def layer_norm(x: Array, gain: Array, bias: Array, eps: float) -> Result:
    y, moments = empty(*x.shape[:3]), empty(*x.shape[:2], 2)
    kernels.layer_norm(gain, bias, float(eps), x, y, moments)

    def pullback(dy: Array) -> tuple:
        dx, d_weights = empty(*x.shape[:3]), zeros(1, 2, len(gain))
        kernels.layer_norm_back(gain, x, moments, dy, dx, d_weights)
        return dx, *d_weights[0].sum(-1)

    return y, pullback


def attention(q: Array, kv: Array, heads: int, head_size: int, causal: bool) -> Result:
    """The keys are kv's first features and the values its last, so the two may be the same."""
    y, shares = zeros(*q.shape[:3]), empty(len(q), heads * q.shape[1], kv.shape[1])
    kernels.attention(heads, head_size**-0.5, causal, q, kv, y, shares)

    def pullback(dy: Array) -> tuple:
        dq, d_kv = zeros(*q.shape[:3]), zeros(*kv.shape[:3])
        kernels.attention_back(heads, head_size**-0.5, causal, q, kv, y, shares, dy, dq, d_kv)
        return dq, d_kv

    return y, pullback


def one_query(q: Array, h: Array, W: Array, b: Array, heads: int) -> Result:
    """Attention over the keys and values W h + b, which are never formed: q K h = (q K) h, and sum p V h = V sum p h."""
    width = q.shape[2]
    own = np.eye(heads, dtype=np.float32).repeat(width // heads, 1)[..., None]  # each head becomes a step
    u, through_keys = linear(q * own, W[:width].T.copy(), np.zeros(h.shape[2], np.float32))
    pooled, through_pool = attention(u, h, 1, width // heads, causal=False)
    y, through_values = linear(pooled, W[width:], b[width:])

    def pullback(dy: Array) -> tuple:
        d_pooled, dV, db = through_values(dy * own)
        du, dh = through_pool(d_pooled)
        dq, dKT, _ = through_keys(du)
        return (dq * own).sum(1, keepdims=True), dh, np.concatenate([dKT.T, dV]), np.concatenate([0 * db, db])

    return (y * own).sum(1, keepdims=True), pullback


def koopman(start: Array, A: Array, H: int) -> Result:
    """z <- (I + A / H) z, H times."""
    G, k = len(start), len(A)
    K, zero, z = np.eye(k, dtype=np.float32) + A / H, np.zeros(k, np.float32), zeros(G, H + 1, k)
    z[:, :1] = start
    kernels.powers(K, zero, z, empty(1, 1, k), 1)

    def pullback(dy: Array) -> tuple:
        dz = zeros(G, H + 1, k)
        dz[:, 1:] = dy
        kernels.powers(K.T.copy(), zero, dz, empty(1, 1, k), -1)
        return dz[:, :1].copy(), weight_gradients(aligned(dz[:, 1:]), z)[0] / H

    return aligned(z[:, 1:]), pullback


def aligned(x: Array) -> Array:
    return repeat(x, x.shape[1])[0]


def runge_kutta(start: Array, W1: Array, b1: Array, W2: Array, b2: Array, C: Array) -> Result:
    """z[s] = start + sum of C[s, p] f(z[p]) over p < s, where f(z) = W2 tanh(W1 z + b1) + b2.

    C is (S + H, S): S stages, at which f is evaluated, and then H outputs.
    """
    G, S, (width, k) = len(start), C.shape[1], W1.shape
    z, hidden = repeat(start, len(C))[0], empty(G, S, width)
    kernels.runge_kutta(C, W1, b1, W2, b2, z, hidden, empty(G, S, k))

    def pullback(dy: Array) -> tuple:
        dz, d_hidden, d_slopes = empty(G, len(C), k), empty(G, S, width), zeros(G, S, k)
        dz[:, S:] = dy
        zero = np.zeros(k + width, np.float32)
        kernels.runge_kutta_back(C, W1.T.copy(), W2.T.copy(), zero, hidden, dz, d_hidden, d_slopes)
        return dz.sum(1, keepdims=True), *weight_gradients(d_hidden, z), *weight_gradients(d_slopes, hidden)

    return aligned(z[:, S:]), pullback


def gru(
    start: Array, inputs: Array, V: Array, a: Array, W: Array, b: Array, R: Array, c: Array, last: int, training: bool
) -> Result:
    """The `last` states of a GRU that reads [inputs[t], R h + c]. V and a act on that, and W and b on h."""
    (G, T, n, _), k = inputs.shape, W.shape[1]
    x, h, gates = empty(G, T, n + len(R)), empty(G, T + 1, k), empty(G, T if training else 1, 4 * k)
    x[:, :, :n], h[:, :1] = inputs, start
    kernels.gru(V, a, W, b, R, c, x, h, gates, empty(1, 1, 3 * k))

    def pullback(dy: Array) -> tuple:
        dh, dx, d_drive, d_gates = zeros(G, 1, k), empty(*x.shape[:3]), empty(G, T, 3 * k), empty(G, T, 3 * k)
        back, zero = (V.T.copy(), W.T.copy(), R.T.copy()), np.zeros(k + V.shape[1], np.float32)
        kernels.gru_back(*back, zero, h, gates, dy, dh, dx, d_drive, d_gates, empty(1, 1, k))
        pairs = (d_drive, x), (d_gates, h), (aligned(dx[:, :, n:]), h)
        return dh, aligned(dx[:, :, :n]), *(d for pair in pairs for d in weight_gradients(*pair))

    return aligned(h[:, -last:]), pullback


def reservoir(esn: Any, r: Array, x: Array, last: int = 0, closed: bool = False) -> Array:
    """The `last` states of an ESN that starts at r and reads x. A closed loop writes its own read-out to x first."""
    W, V, a, R, c = (np.ascontiguousarray(t) for t in (esn.W, esn.W_in, esn.bias, esn.W_out, esn.b_out))
    rows, columns = W.nonzero()
    sparse = np.searchsorted(rows, np.arange(len(W) + 1)).astype(np.uint64), columns.astype(np.uint64), W[rows, columns]
    kept, work = zeros(len(x), last, len(W), dtype=float), empty(1, 1, len(W), dtype=float)
    kernels.reservoir(*sparse, float(esn.c.leak), V, a, R if closed else R[:0], c, x, r, kept, work)
    return kept
