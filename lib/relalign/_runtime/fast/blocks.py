"""The operations of a transformer's block: layer normalisation, GELU and attention."""

from typing import Any

import numpy as np

from relalign._runtime.fast.lanes import Array, Result, empty, multiply, over_steps, transposed, zeros
from relalign._runtime.fast.products import axpy, linear
from relalign._runtime.fast.replay import computed
from relalign._runtime.fast.simd import LANES, at, exp, inner, kernel, sqrt


@inner
def dot(x: Any, y: Any, n: int) -> Any:
    result = x[0] * y[0]
    for i in range(1, n):
        result += x[i] * y[i]
    return result


def layer_norm(x: Array, gain: Array, bias: Array, eps: float) -> Result:
    y, moments = empty(*x.shape[:3]), empty(*x.shape[:2], 2)
    _layer_norm(gain, bias, float(eps), x, y, moments)

    def pullback(dy: Array) -> tuple:
        dx, d_weights = empty(*x.shape[:3]), zeros(1, 2, len(gain))
        _layer_norm_back(gain, x, moments, dy, dx, d_weights)
        return dx, *computed(np.sum, d_weights[0], -1)

    return y, pullback


@kernel
def _layer_norm(gain: Array, bias: Array, eps: float, x: Array, y: Array, moments: Array) -> None:
    n = len(gain)
    for g in range(len(x)):
        for t in range(x.shape[1]):
            row, out, kept = at(x, g, t), at(y, g, t), at(moments, g, t)
            mean = row[0]
            for i in range(1, n):
                mean += row[i]
            mean = kept[0] = mean / n
            for i in range(n):
                out[i] = row[i] - mean
            scale = kept[1] = 1 / sqrt(dot(out, out, n) / n + eps)
            for i in range(n):
                out[i] = out[i] * scale * gain[i] + bias[i]


@kernel
def _layer_norm_back(gain: Array, x: Array, moments: Array, dy: Array, dx: Array, d_weights: Array) -> None:
    n, d_gain, d_bias = len(gain), at(d_weights, 0, 0), at(d_weights, 0, 1)
    for g in range(len(x)):
        for t in range(x.shape[1]):
            row, d, out, mean, scale = (
                at(x, g, t),
                at(dy, g, t),
                at(dx, g, t),
                at(moments, g, t)[0],
                at(moments, g, t)[1],
            )
            shift = stretch = 0 * mean
            for i in range(n):
                unit = out[i] = (row[i] - mean) * scale
                shift, stretch = shift + gain[i] * d[i], stretch + gain[i] * d[i] * unit
                d_gain[i], d_bias[i] = d_gain[i] + d[i] * unit, d_bias[i] + d[i]
            for i in range(n):
                out[i] = (gain[i] * d[i] - (shift + stretch * out[i]) * (1 / n)) * scale


def gelu(x: Array, training: bool) -> Result:
    y, slope = empty(*x.shape[:3]), empty(len(x) if training else 0, *x.shape[1:3])
    _gelu(x, y, slope)
    return y, lambda d: (multiply(d, slope)[0],)


@kernel
def _gelu(x: Array, y: Array, slope: Array) -> None:
    """The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7."""
    for i in range(x.size // LANES):
        u = at(x, 0, 0)[i]
        size, density = max(u, 0 - u), exp(-0.5 * u * u) * (2 * np.pi) ** -0.5
        t = 1 / (1 + 0.2316419 * size)
        tail = density * t * (0.31938153 + t * (t * (1.781477937 + t * (1.330274429 * t - 1.821255978)) - 0.356563782))
        at(y, 0, 0)[i] = max(u, 0) - size * tail
        if slope.size:
            at(slope, 0, 0)[i] = 0.5 + u / max(size, 1e-20) * (0.5 - tail) + u * density


def attention(q: Array, kv: Array, heads: int, head_size: int, causal: bool) -> Result:
    """The keys are kv's first features and the values its last, so the two may be the same."""
    y, shares = zeros(*q.shape[:3]), empty(len(q), heads * q.shape[1], kv.shape[1])
    _attention(heads, head_size**-0.5, causal, q, kv, y, shares)

    def pullback(dy: Array) -> tuple:
        dq, d_kv = zeros(*q.shape[:3]), zeros(*kv.shape[:3])
        _attention_back(heads, head_size**-0.5, causal, q, kv, y, shares, dy, dq, d_kv)
        return dq, d_kv

    return y, pullback


@kernel
def _attention(heads: int, scale: float, causal: bool, q: Array, kv: Array, y: Array, shares: Array) -> None:
    T, e, value = q.shape[1], q.shape[2] // heads, kv.shape[2] - q.shape[2]
    for g in range(len(q)):
        for head in range(heads):
            for t in range(T):
                i, seen, p = head * e, t + 1 if causal else kv.shape[1], at(shares, g, head * T + t)
                for s in range(seen):
                    p[s] = dot(at(q, g, t) + i, at(kv, g, s) + i, e) * scale
                top, mass = p[0], 0 * p[0]
                for s in range(seen):
                    top = max(top, p[s])
                for s in range(seen):
                    p[s] = exp(p[s] - top)
                    mass += p[s]
                for s in range(seen):
                    p[s] = p[s] * (1 / mass)
                    axpy(at(y, g, t) + i, p[s], at(kv, g, s) + value + i, e)


@kernel
def _attention_back(
    heads: int, scale: float, causal: bool, q: Array, kv: Array, y: Array, shares: Array,
    dy: Array, dq: Array, d_kv: Array,
) -> None:  # fmt: skip
    T, e, value = q.shape[1], q.shape[2] // heads, kv.shape[2] - q.shape[2]
    for g in range(len(q)):
        for head in range(heads):
            for t in range(T):
                i, p, d = head * e, at(shares, g, head * T + t), at(dy, g, t) + head * e
                mean = dot(d, at(y, g, t) + i, e)
                for s in range(t + 1 if causal else kv.shape[1]):
                    key, d_key = at(kv, g, s) + i, at(d_kv, g, s) + i
                    d_score = p[s] * (dot(d, key + value, e) - mean) * scale
                    axpy(at(dq, g, t) + i, d_score, key, e)
                    axpy(d_key, d_score, at(q, g, t) + i, e)
                    axpy(d_key + value, p[s], d, e)


def one_query(q: Array, h: Array, W: Array, b: Array, heads: int) -> Result:
    """Attention over keys and values W h + b that are never formed: q K h = (q K) h, and sum p V h = V sum p h."""
    width = q.shape[2]
    own = np.eye(heads, dtype=np.float32).repeat(width // heads, 1)[..., None]  # each head becomes a step
    u, through_keys = linear(multiply(q, own)[0], transposed(W[:width]), np.zeros(h.shape[2], np.float32))
    pooled, through_pool = attention(u, h, 1, width // heads, causal=False)
    y, through_values = linear(pooled, W[width:], b[width:])

    def pullback(dy: Array) -> tuple:
        d_pooled, dV, db = through_values(multiply(dy, own)[0])
        du, dh = through_pool(d_pooled)
        dq, dKT, _ = through_keys(du)
        dW, db = computed(np.concatenate, [dKT.T, dV]), computed(np.concatenate, [np.zeros_like(db), db])
        return over_steps(multiply(dq, own)[0]), dh, dW, db

    return over_steps(multiply(y, own)[0]), pullback
