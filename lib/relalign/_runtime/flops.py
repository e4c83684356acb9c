"""The arithmetic in the matrix products that a replayed step really computes.

It is less than the textbook's wherever a kernel leaves out what nothing reads, such as the masked half of attention.
"""

import inspect
from functools import partial

import numpy as np

from relalign._runtime.fast.simd import LANES
from relalign._runtime.fast.step import ReplayedStep


def product_flops(step: ReplayedStep) -> int:
    """Two operations for each multiplication and addition, in a step that has been taken at least once."""
    count = 0
    for call in step.calls:
        kernel = getattr(call.func, "py_func", None) if isinstance(call, partial) else None
        if isinstance(call, partial) and kernel is not None:
            arguments = inspect.signature(kernel).bind(*call.args).arguments
            count += _multiplications(kernel.__name__, arguments)
    return 2 * count


def _multiplications(kernel: str, arguments: dict) -> int:
    def each_token(activations: str, *weights: str) -> int:
        return _tokens(arguments[activations]) * sum(arguments[weight].size for weight in weights)

    match kernel:
        case "_linear":
            return each_token("y", "W")
        case "_weight_gradients":
            dy, x = arguments["dy"], arguments["x"]
            return dy.size * x.shape[2]
        case "_gru":
            return each_token("x", "W_x", "W_h", "W_out")
        case "_gru_backward":
            return each_token("dx", "W_x_T", "W_h_T", "W_out_T") + _gru_weight_gradients(arguments)
        case "_linear_recursion":
            return _tokens(arguments["z"][:, 1:]) * arguments["K"].size
        case "_runge_kutta":
            return each_token("hidden", "W1", "W2")
        case "_runge_kutta_backward":
            return each_token("hidden", "W1_T", "W2_T")
        case "_attention":  # the scores, and the weighted values
            return 2 * _attended_features(arguments)
        case "_attention_backward":  # the gradients of the shares, queries, keys and values
            return 4 * _attended_features(arguments)
    return 0


def _tokens(activations: np.ndarray) -> int:
    G, T, _, _ = activations.shape
    return G * T * LANES


def _gru_weight_gradients(arguments: dict) -> int:
    x, k = arguments["x"], arguments["h"].shape[2]
    return _tokens(x) * 3 * k * (x.shape[2] + k)


def _attended_features(arguments: dict) -> int:
    """The features of all pairs of a query and a token that it sees."""
    G, T, width, _ = arguments["queries"].shape
    pairs = T * (T + 1) // 2 if arguments["causal"] else T * arguments["keys_values"].shape[1]
    return G * LANES * pairs * width
