"""The operations of a transformer's block: layer normalisation, GELU and attention.

`lanes.py` says what an operation and its pullback are, and `simd.py` how to read a kernel.
"""

import numpy as np

from relalign._runtime.fast.lanes import (
    Array,
    Result,
    empty,
    empty_like,
    sum_over_steps,
    times,
    transposed,
    zeros,
    zeros_like,
)
from relalign._runtime.fast.products import add_scaled, linear, no_bias
from relalign._runtime.fast.replay import computed
from relalign._runtime.fast.simd import LANES, Rows, Vector, at, exp, inner, kernel, sqrt

# Formula 26.2.17 of Abramowitz and Stegun gives the tail of the normal distribution to within 1e-7.
TAIL_P = 0.2316419
TAIL_B1, TAIL_B2, TAIL_B3, TAIL_B4, TAIL_B5 = 0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429
PEAK_DENSITY = (2 * np.pi) ** -0.5


@inner
def dot(x: Rows, y: Rows, n: int) -> Vector:
    """The dot product of the first n features, in each lane."""
    result = x[0] * y[0]
    for i in range(1, n):
        result += x[i] * y[i]
    return result


def layer_norm(x: Array, gain: Array, bias: Array, eps: float) -> Result:
    """Standardise the n features of each token, (G, T, n), and then scale and shift each feature.

        scale = 1 / sqrt(variance(x) + eps)        z = (x - mean(x)) scale        y = gain z + bias

    No change of x can shift or stretch z as a whole, so those two directions are taken out of the gradient:

        dz = gain dy        dx = (dz - mean(dz) - z mean(dz z)) scale        d_gain = sum of dy z
    """
    G, T, n, _ = x.shape
    y = empty_like(x)
    moments = empty(G, T, 2)  # each token's mean and scale
    _layer_norm(gain, bias, float(eps), x, y, moments)

    def pullback(dy: Array) -> tuple[Array, Array, Array]:
        dx = empty_like(x)
        d_weights_by_lane = zeros(1, 2, n)
        _layer_norm_backward(gain, x, moments, dy, dx, d_weights_by_lane)
        d_gain, d_bias = computed(np.sum, d_weights_by_lane[0], -1)
        return dx, d_gain, d_bias

    return y, pullback


@kernel
def _layer_norm(gain: Array, bias: Array, eps: float, x: Array, y: Array, moments: Array) -> None:
    """Fill in y and the moments."""
    n = len(gain)
    for g in range(len(x)):
        for t in range(x.shape[1]):
            x_t = at(x, g, t)
            y_t = at(y, g, t)
            feature_sum = x_t[0]
            for i in range(1, n):
                feature_sum += x_t[i]
            mean = feature_sum / n
            for i in range(n):
                y_t[i] = x_t[i] - mean
            scale = 1 / sqrt(dot(y_t, y_t, n) / n + eps)
            for i in range(n):
                y_t[i] = y_t[i] * scale * gain[i] + bias[i]
            at(moments, g, t)[0] = mean
            at(moments, g, t)[1] = scale


@kernel
def _layer_norm_backward(gain: Array, x: Array, moments: Array, dy: Array, dx: Array, d_weights: Array) -> None:
    """Fill in dx, and add to the two steps of d_weights the gradients of the gain and the bias, lane by lane."""
    n = len(gain)
    d_gain = at(d_weights, 0, 0)
    d_bias = at(d_weights, 0, 1)
    for g in range(len(x)):
        for t in range(x.shape[1]):
            x_t = at(x, g, t)
            dy_t = at(dy, g, t)
            dx_t = at(dx, g, t)
            mean = at(moments, g, t)[0]
            scale = at(moments, g, t)[1]

            shift = stretch = 0 * mean  # the sums of dz and of dz z, which start as vectors of zeros
            for i in range(n):
                z = (x_t[i] - mean) * scale
                dx_t[i] = z  # kept here for the next loop
                dz = gain[i] * dy_t[i]
                shift += dz
                stretch += dz * z
                d_gain[i] += dy_t[i] * z
                d_bias[i] += dy_t[i]
            for i in range(n):
                z = dx_t[i]
                dx_t[i] = (gain[i] * dy_t[i] - (shift + stretch * z) * (1 / n)) * scale


def gelu(x: Array, training: bool) -> Result:
    """y = x cdf(x) for the standard normal distribution, with the slope dy/dx = cdf(x) + x density(x).

    The pullback works only after `training`, in which the kernel also keeps the slopes.
    """
    y = empty_like(x)
    slopes = empty_like(x if training else x[:0])
    _gelu(x, y, slopes)
    return y, lambda dy: (times(dy, slopes),)


@kernel
def _gelu(x: Array, y: Array, slopes: Array) -> None:
    """With the tail 1 - cdf(|x|), y = max(x, 0) - |x| tail, and cdf(x) = 1/2 + sign(x) (1/2 - tail)."""
    all_x = at(x, 0, 0)  # groups, steps and features make no difference here, so one loop runs through them all
    all_y = at(y, 0, 0)
    all_slopes = at(slopes, 0, 0)
    for i in range(x.size // LANES):
        value = all_x[i]
        size = max(value, 0 - value)
        density = exp(-0.5 * value * value) * PEAK_DENSITY
        t = 1 / (1 + TAIL_P * size)
        tail = density * t * (TAIL_B1 + t * (t * (TAIL_B3 + t * (TAIL_B5 * t + TAIL_B4)) + TAIL_B2))
        all_y[i] = max(value, 0) - size * tail
        if slopes.size > 0:
            sign = value / max(size, 1e-20)
            all_slopes[i] = 0.5 + sign * (0.5 - tail) + value * density


def attention(queries: Array, keys_values: Array, heads: int, scale: float, causal: bool) -> Result:
    """Attention of T queries (G, T, width) to S tokens. Each head has its own stretch of the features.

    The keys are the first `width` features of keys_values, and the values its last `width`, so the two may be the same.
    If it is causal, query t sees only the tokens up to t. For one head and one query:

        score[s] = scale query . key[s]        share = softmax(score)        y = sum of share[s] value[s]

    The softmax subtracts the weighted mean of the shares' gradients, which is dy . y:

        d_score[s] = share[s] (dy . value[s] - dy . y)
        d_query = scale sum of d_score[s] key[s]
        d_key[s] += scale d_score[s] query        d_value[s] += share[s] dy
    """
    G, T, _, _ = queries.shape
    S = keys_values.shape[1]
    y = zeros_like(queries)
    shares = empty(G, heads * T, S)
    _attention(heads, scale, causal, queries, keys_values, y, shares)

    def pullback(dy: Array) -> tuple[Array, Array]:
        d_queries = zeros_like(queries)
        d_keys_values = zeros_like(keys_values)
        _attention_backward(heads, scale, causal, queries, keys_values, y, shares, dy, d_queries, d_keys_values)
        return d_queries, d_keys_values

    return y, pullback


@kernel
def _attention(
    heads: int, scale: float, causal: bool, queries: Array, keys_values: Array, y: Array, shares: Array
) -> None:
    """Fill in the shares, and add the weighted values to y."""
    _, T, width, _ = queries.shape
    head_size = width // heads
    key_to_value = keys_values.shape[2] - width  # how many features further on a value lies than its key
    for g in range(len(queries)):
        for head in range(heads):
            first = head * head_size
            for t in range(T):
                visible = t + 1 if causal else keys_values.shape[1]
                query = at(queries, g, t) + first
                share = at(shares, g, head * T + t)  # it holds the scores at first
                for s in range(visible):
                    key = at(keys_values, g, s) + first
                    share[s] = dot(query, key, head_size) * scale

                highest = share[0]  # taken off every score, so that exp cannot overflow
                mass = 0 * highest  # a vector of zeros
                for s in range(visible):
                    highest = max(highest, share[s])
                for s in range(visible):
                    share[s] = exp(share[s] - highest)
                    mass += share[s]

                for s in range(visible):
                    share[s] = share[s] * (1 / mass)
                    value = at(keys_values, g, s) + (first + key_to_value)
                    add_scaled(at(y, g, t) + first, share[s], value, head_size)


@kernel
def _attention_backward(
    heads: int, scale: float, causal: bool, queries: Array, keys_values: Array, y: Array, shares: Array,
    dy: Array, d_queries: Array, d_keys_values: Array,
) -> None:  # fmt: skip
    """Add to d_queries and d_keys_values, which start at zero."""
    _, T, width, _ = queries.shape
    head_size = width // heads
    key_to_value = keys_values.shape[2] - width
    for g in range(len(queries)):
        for head in range(heads):
            first = head * head_size
            for t in range(T):
                visible = t + 1 if causal else keys_values.shape[1]
                query = at(queries, g, t) + first
                d_query = at(d_queries, g, t) + first
                d_output = at(dy, g, t) + first
                share = at(shares, g, head * T + t)
                mean_d_share = dot(d_output, at(y, g, t) + first, head_size)
                for s in range(visible):
                    key = at(keys_values, g, s) + first
                    d_key = at(d_keys_values, g, s) + first
                    d_share = dot(d_output, key + key_to_value, head_size)
                    d_product = share[s] * (d_share - mean_d_share) * scale  # of query . key
                    add_scaled(d_query, d_product, key, head_size)
                    add_scaled(d_key, d_product, query, head_size)
                    add_scaled(d_key + key_to_value, share[s], d_output, head_size)


def one_query(query: Array, tokens: Array, W: Array, b: Array, heads: int) -> Result:
    """Attention of one query (G, 1, width) to all tokens (G, S, width), whose keys and values are W token + b.

    Those keys and values are never formed, since both weights can be moved out of the loop over the tokens:

        query . (W_key token + b_key) = (W_key^T query) . token + a constant, which the softmax ignores
        sum of share (W_value token + b_value) = W_value (sum of share token) + b_value

    Each head becomes a step of its own, in which the features of the other heads are zero.
    """
    width = query.shape[2]
    head_size = width // heads
    W_key, W_value, b_value = W[:width], W[width:], b[width:]
    in_head = np.eye(heads, dtype=np.float32).repeat(head_size, axis=1)[..., None]  # (heads, width, 1), 0 or 1

    query_by_head = times(query, in_head)  # (G, heads, width), as are the next three
    probes, pull_probes = linear(query_by_head, transposed(W_key), no_bias(tokens.shape[2]))
    pooled, pull_pooled = attention(probes, tokens, heads=1, scale=head_size**-0.5, causal=False)
    y_by_head, pull_y_by_head = linear(pooled, W_value, b_value)

    def pullback(dy: Array) -> tuple[Array, Array, Array, Array]:
        d_pooled, dW_value, db_value = pull_y_by_head(times(dy, in_head))
        d_probes, d_tokens = pull_pooled(d_pooled)
        d_query_by_head, dW_key_T, _ = pull_probes(d_probes)
        d_query = sum_over_steps(times(d_query_by_head, in_head))
        dW = computed(np.concatenate, [dW_key_T.T, dW_value])
        db = computed(np.concatenate, [np.zeros_like(db_value), db_value])
        return d_query, d_tokens, dW, db

    return sum_over_steps(times(y_by_head, in_head)), pullback
