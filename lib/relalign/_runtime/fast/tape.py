"""Backpropagation through operations on lanes, and the bridge from there to torch's autograd."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from relalign._runtime.fast import blocks, lanes, products
from relalign._runtime.fast.guard import first_order, step_aside
from relalign._runtime.fast.lanes import Array, Pullback, Result, pack, unpack
from relalign._runtime.fast.replay import computed, record
from relalign._runtime.notices import held_back

# A module's `forward`, written again in operations on lanes: (tape, module, input) -> result.
KernelForward = Callable[..., Array]


class Entry(NamedTuple):
    """One operation on a tape. Holding its arrays also keeps their ids from being used again."""

    result: Array
    arguments: tuple
    pullback: Pullback


class Tape:
    """Runs operations, and in training writes them down, so that `gradients` can go through them in reverse."""

    x: Array  # the input, in lanes
    wants_dx: bool  # whether anybody will ask for its gradient

    def __init__(self, training: bool) -> None:
        self.training = training
        self.entries: list[Entry] = []

    def start(self, x: Tensor) -> Array:
        """Lay out the input in lanes, and give that array."""
        self.x = pack(x)
        self.wants_dx = x.requires_grad
        return self.x

    def __call__(self, operation: Callable[..., Result], *arguments: object, **options: object) -> Array:
        """The result of an operation. It gets each parameter among the arguments as a NumPy array."""
        result, pullback = operation(*map(_as_array, arguments), **options)
        if self.training:
            self.entries.append(Entry(result, arguments, pullback))
        return result

    def linear(self, layer: nn.Linear, x: Array) -> Array:
        """What `layer(x)` is in torch."""
        return self(products.linear, x, layer.weight, layer.bias)

    def norm(self, layer: nn.LayerNorm, x: Array) -> Array:
        """What `layer(x)` is in torch."""
        return self(blocks.layer_norm, x, layer.weight, layer.bias, eps=layer.eps)

    @np.errstate(all="ignore")  # as in torch, a run diverges without warnings
    def run(self, forward: KernelForward, module: nn.Module, x: Tensor, result_ndim: int) -> Tensor:
        """A whole forward pass, from a tensor to a tensor: (B, T, n), or (B, n) for a `result_ndim` of 2."""
        result = forward(self, module, self.start(x))
        return _as_tensor(result, len(x), result_ndim)

    @np.errstate(all="ignore")
    def gradients(self, d_result: Array) -> dict[int, Array]:
        """From the gradient of the last operation's result, those of the input and the parameters, by their `id`."""
        gradients = {id(self.entries[-1].result): d_result}
        for entry in reversed(self.entries):
            d_arguments = entry.pullback(gradients.pop(id(entry.result)))
            for argument, gradient in zip(entry.arguments, d_arguments, strict=False):  # the last may be constants
                key = id(argument)
                if key in gradients:  # a value that is used twice gets the sum
                    gradient = _sum(gradients[key], gradient)
                gradients[key] = gradient
        return gradients


@np.errstate(all="ignore")
def run_without_gradients(forward: KernelForward, module: nn.Module, x: Tensor, result_ndim: int) -> Tensor:
    """What `Tape.run` gives, by a replay for each group of windows. Its arrays are then few, and stay in the cache."""
    groups = pack(x)
    tape = Tape(training=False)
    tape.x = lanes.contiguous(groups[:1])
    tape.wants_dx = False
    recorded: list[Array] = []
    calls = record(lambda: recorded.append(forward(tape, module, tape.x)))

    [group_result] = recorded
    results = lanes.empty(len(groups), *group_result.shape[1:3])
    results[0] = group_result[0]
    for g in range(1, len(groups)):
        tape.x[0] = groups[g]
        for call in calls:
            call()
        results[g] = group_result[0]
    return _as_tensor(results, len(x), result_ndim)


def _as_tensor(result: Array, B: int, ndim: int) -> Tensor:
    y = unpack(result, B)
    return y if ndim == 3 else y.squeeze_(1)


def _as_array(argument: object) -> object:
    """A parameter as an array in the same memory, so that a replay sees its updates. Anything else as it is."""
    if type(argument) is nn.Parameter:
        return argument.detach().contiguous().numpy()
    return argument


def _sum(a: Array, b: Array) -> Array:
    """Of two gradients of an activation, which stay in aligned lanes, or of two gradients of a weight."""
    if a.ndim == 4:
        result, _ = lanes.add(a, b)
        return result
    return computed(np.add, a, b)


class TapeFunction(torch.autograd.Function):
    """A whole module as one node of torch's autograd, so that it can stand in any model and under any loss."""

    @staticmethod
    def forward(
        ctx: Any, forward: KernelForward, module: nn.Module, result_ndim: int, x: Tensor, *weights: Tensor
    ) -> Tensor:
        """The module's result. Its weights are arguments only so that autograd knows of them."""
        ctx.tape = Tape(training=True)
        ctx.module = module
        ctx.weight_ids = [id(weight) for weight in weights]
        ctx.save_for_backward(x, *weights)
        return ctx.tape.run(forward, module, x, result_ndim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """A gradient for each argument of `forward`, of which the first three have none."""
        x, *weights = ctx.saved_tensors
        if not first_order(dy):
            return None, None, None, *_textbook_gradients(ctx.module, x, weights, dy)

        gradients = ctx.tape.gradients(pack(dy))
        dx = None
        if x.requires_grad:
            dx = unpack(gradients[id(ctx.tape.x)], len(x)).view(x.shape)
        d_weights = [torch.from_numpy(gradients[key]) for key in ctx.weight_ids]
        return None, None, None, dx, *d_weights


def _textbook_gradients(module: nn.Module, x: Tensor, weights: list[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of x and the weights by plain autograd, which unlike a kernel can be differentiated again."""
    step_aside(f"the gradient of {type(module).__name__}", "it is differentiated again or vectorised")
    differentiated_again = torch.is_grad_enabled()
    # Only the plain kind of torch's attention has a second derivative.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), held_back():
        x = _own_variable(x)
        weights = [_own_variable(weight) for weight in weights]
        names = [name for name, _ in module.named_parameters()]
        result = torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x)
        return torch.autograd.grad(main_result(result), [x, *weights], dy, create_graph=differentiated_again)


def _own_variable(tensor: Tensor) -> Tensor:
    """The same values as a new node of the graph, whose gradient counts only this call of the module.

    The input may itself depend on the module's weights, as when a forecast is fed back.
    """
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor.detach().requires_grad_()


def main_result(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """What a module returns, without the copy of its last state that `nn.GRU` adds."""
    return result[0] if isinstance(result, tuple) else result
