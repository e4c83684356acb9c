"""The loops of the CPU's fast paths, forward and backward. `ops.py` allocates for them and says what they compute.

Activations are (G, T, features, LANES): G groups of LANES windows, side by side in a vector. Weights are as in torch.
"""

from typing import Any

import numpy as np

from relalign.fast.simd import LANES, at, exp, floats, kernel, registers, sqrt, total

Array = Any
Rows = Any
COLUMNS = LANES // 4  # of a tile of `outer`, whose sums fill half of the CPU's registers


@kernel
def transpose(x: Array, lanes: Array, inward: bool) -> None:  # (B, n) <-> (G, n, LANES)
    for start in range(0, x.shape[1], 64):
        for b in range(len(x)):
            row, column = x[b, start : start + 64], lanes[b // LANES, start:, b % LANES]
            for i in range(len(row)):
                if inward:
                    column[i] = row[i]
                else:
                    row[i] = column[i]


@kernel
def tanh(x: Any) -> Any:
    return 1 - 2 / (exp(x + x) + 1)


@kernel
def dot(x: Rows, y: Rows, n: int) -> Any:
    result = x[0] * y[0]
    for i in range(1, n):
        result += x[i] * y[i]
    return result


@kernel
def add(y: Rows, a: Any, x: Rows, n: int) -> None:  # y += a x
    for i in range(n):
        y[i] += a * x[i]


@kernel
def affine(W: Array, b: Array, x: Rows, y: Rows) -> None:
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


@kernel
def linear(W: Array, b: Array, x: Array, y: Array) -> None:
    for g in range(len(y)):
        for t in range(y.shape[1]):
            affine(W, b[t % len(b)], at(x, g, t), at(y, g, t))


@kernel
def outer(dy: Array, x: Array, dW: Array, db: Array, db_lanes: Array) -> None:
    """The gradients of `linear`'s weights, over as many steps at a time as stay in the cache."""
    (m, n), T, sums, tile = dW.shape, dy.shape[1], registers(dW), registers(dW)
    for g in range(len(dy)):
        for start in range(0, T, 50):
            stop = min(start + 50, T)
            for t in range(start, stop):
                add(at(db_lanes, 0, t % len(db)), 1.0, at(dy, g, t), m)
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
                        tile[s] = sums[s]
                    for r in range(min(4, m - j)):
                        for c in range(min(COLUMNS, n - i)):
                            dW[j + r, i + c] += total(tile[r * COLUMNS + c])
    for t in range(len(db)):
        for j in range(m):
            db[t, j] = total(at(db_lanes, 0, t)[j])


@kernel
def powers(K: Array, zero: Array, z: Array, work: Array, step: int) -> None:
    """z[t] += K z[t - step], forward in time or backward."""
    T, product = z.shape[1], at(work, 0, 0)
    for g in range(len(z)):
        for s in range(1, T):
            t = s if step > 0 else T - 1 - s
            affine(K, zero, at(z, g, t - step), product)
            add(at(z, g, t), 1.0, product, len(K))


@kernel
def runge_kutta(C: Array, W1: Array, b1: Array, W2: Array, b2: Array, z: Array, hidden: Array, slopes: Array) -> None:
    for g in range(len(z)):
        for s in range(len(C)):
            for p in range(min(s, C.shape[1])):
                if C[s, p]:
                    add(at(z, g, s), C[s, p], at(slopes, g, p), len(W2))
            if s < C.shape[1]:
                a = at(hidden, g, s)
                affine(W1, b1, at(z, g, s), a)
                for j in range(len(W1)):
                    a[j] = tanh(a[j])
                affine(W2, b2, a, at(slopes, g, s))


@kernel
def runge_kutta_back(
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
                    add(at(d_slopes, g, p), C[s, p], at(dz, g, s), len(W1T))


@kernel
def gru(
    V: Array, a: Array, W: Array, b: Array, R: Array, c: Array, x: Array, h: Array, gates: Array, work: Array
) -> None:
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
def gru_back(
    VT: Array, WT: Array, RT: Array, zero: Array, h: Array, gates: Array, dy: Array,
    dh: Array, dx: Array, d_drive: Array, d_gates: Array, work: Array,
) -> None:  # fmt: skip
    k, T, product = len(WT), dx.shape[1], at(work, 0, 0)
    for g in range(len(dx)):
        d = at(dh, g, 0)
        for t in range(T - 1, -1, -1):
            old, gate, d_in, d_gate = at(h, g, t), at(gates, g, t), at(d_drive, g, t), at(d_gates, g, t)
            if t >= T - dy.shape[1]:
                add(d, 1.0, at(dy, g, t - T + dy.shape[1]), k)
            for j in range(k):
                r, u, m, n = gate[j], gate[k + j], gate[2 * k + j], gate[3 * k + j]
                d_new = d[j] + 1e-20 - 1e-20  # a vanishing gradient becomes 0 before it is subnormal, which is slow
                d_n = d_new * (1 - u) * (1 - n * n)
                d_in[j] = d_gate[j] = d_n * m * r * (1 - r)
                d_in[k + j] = d_gate[k + j] = d_new * (old[j] - n) * u * (1 - u)
                d_in[2 * k + j], d_gate[2 * k + j], d[j] = d_n, d_n * r, d_new * u
            affine(VT, zero, d_in, at(dx, g, t))
            affine(WT, zero, d_gate, product)
            add(d, 1.0, product, k)
            if RT.size:
                affine(RT, zero, at(dx, g, t) + (len(VT) - RT.shape[1]), product)
                add(d, 1.0, product, k)


@kernel
def layer_norm(gain: Array, bias: Array, eps: float, x: Array, y: Array, moments: Array) -> None:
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
def layer_norm_back(gain: Array, x: Array, moments: Array, dy: Array, dx: Array, d_weights: Array) -> None:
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


@kernel
def gelu(x: Array, y: Array, slope: Array) -> None:
    """The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7."""
    for i in range(x.size // LANES):
        u = at(x, 0, 0)[i]
        size, density = max(u, 0 - u), exp(-0.5 * u * u) * (2 * np.pi) ** -0.5
        t = 1 / (1 + 0.2316419 * size)
        tail = density * t * (0.31938153 + t * (t * (1.781477937 + t * (1.330274429 * t - 1.821255978)) - 0.356563782))
        at(y, 0, 0)[i] = max(u, 0) - size * tail
        if slope.size:
            at(slope, 0, 0)[i] = 0.5 + u / max(size, 1e-20) * (0.5 - tail) + u * density


@kernel
def attention(heads: int, scale: float, causal: bool, q: Array, kv: Array, y: Array, shares: Array) -> None:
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
                    add(at(y, g, t) + i, p[s], at(kv, g, s) + value + i, e)


@kernel
def attention_back(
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
                    add(at(dq, g, t) + i, d_score, key, e)
                    add(d_key, d_score, at(q, g, t) + i, e)
                    add(d_key + value, p[s], d, e)


@kernel
def reservoir(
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
                add(at(kept, g, t - T + kept.shape[1]), 1.0, state, len(V))
