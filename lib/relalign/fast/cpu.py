"""Fast paths for the CPU: each part is written again in the operations of `ops.py`, as one node of torch's autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from relalign.fast import ops
from relalign.fast.guard import Paths, first_order
from relalign.fast.ops import Array
from relalign.models.esn import ESN
from relalign.models.propagators import ODE_STEPS, Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import HEADS, CausalTransformer, TransformerEncoder


class Tape:
    """Runs operations on arrays and parameters, and in training keeps their pullbacks."""

    def __init__(self, training: bool) -> None:
        self.training = training
        self.steps: list[tuple] = []

    def __call__(self, op: Callable[..., ops.Result], *inputs: Any) -> Array:
        y, pullback = op(*(x.detach().contiguous().numpy() if type(x) is nn.Parameter else x for x in inputs))
        if self.training:
            self.steps.append((y, inputs, pullback))
        return y

    def linear(self, layer: Any, x: Array) -> Array:
        return self(ops.linear, x, layer.weight, layer.bias)

    def norm(self, layer: Any, x: Array) -> Array:
        return self(ops.layer_norm, x, layer.weight, layer.bias, layer.eps)

    def gru(self, cell: Any, h: Array, x: Array, last: int, readout: Any = None) -> Array:
        V, W, a, b = cell._parameters.values()
        R, c = (readout.weight, readout.bias) if readout else (np.empty((0, h.shape[2]), "f"), np.empty(0, "f"))
        return self(ops.gru, h, x, V, a, W, b, R, c, last, self.training)

    def gradients(self, d_result: Array) -> dict[int, Array]:
        """The gradient of every input and parameter, by its id."""
        found = {id(self.steps[-1][0]): d_result}
        for y, inputs, pullback in reversed(self.steps):
            for x, d in zip(map(id, inputs), pullback(found.pop(id(y))), strict=False):
                found[x] = found[x] + d if x in found else d
        return found


def neural_ode(run: Tape, m: Any, z: Array) -> Array:
    inner, _, outer = m.field
    C = np.concatenate([STAGES, (m.hermite @ SLOPES).numpy()])
    return run(ops.runge_kutta, z, inner.weight, inner.bias, outer.weight, outer.bias, C)


def butcher(steps: int) -> tuple[Array, Tensor]:
    """RK4's steps as one method of 4 steps + 1 stages; and, from the stages' slopes, what `hermite` weighs."""
    stages, means = torch.zeros(4 * steps + 1, 4 * steps + 1), torch.zeros(steps, 4 * steps + 1)
    for i in range(steps):
        means[i, 4 * i : 4 * i + 4] = torch.tensor([1, 2, 2, 1]) / 6
        stages[4 * i + 1 : 4 * i + 4, 4 * i : 4 * i + 3] = torch.tensor([0.5, 0.5, 1]).diag() / steps
        stages[4 * i + 4 :] += means[i] / steps
    return stages.float().numpy(), torch.cat([means, torch.eye(4 * steps + 1)[::4]]).float()


STAGES, SLOPES = butcher(ODE_STEPS)


def gru_from_rest(run: Tape, gru: Any, x: Array, last: int = 0) -> Array:
    return run.gru(gru, ops.zeros(len(x), 1, gru.hidden_size), x, last or x.shape[1])


def gru_decoder(run: Tape, m: Any, path: Array) -> Array:
    h = run.linear(m.start, run(ops.select, path, 0))
    return run.linear(m.readout, run.gru(m.cell, h, path, path.shape[1], m.readout))


def transformer(run: Tape, m: Any, x: Array, last_only: bool = False) -> Array:
    if x.shape[1] == 1:
        x = run(ops.repeat, x, len(m.position))
    x = run(ops.linear, x, m.embed.weight, m.embed.bias, m.position)
    for depth, block in enumerate(m.blocks, 1):
        h, kv = run.norm(block.norm, x), block.key_value
        if last_only and depth == len(m.blocks):
            x = run(ops.select, x, -1)
            q = run.linear(block.query, run.norm(block.norm, x))
            attended = run(ops.one_query, q, h, kv.weight, kv.bias, HEADS)
        else:
            q = run.linear(block.query, h)
            attended = run(ops.attention, q, run.linear(kv, h), HEADS, q.shape[2] // HEADS, True)
        x = run(ops.add, x, run.linear(block.mix, attended))
        norm, up, _, down = block.mlp
        x = run(ops.add, x, run.linear(down, run(ops.gelu, run.linear(up, run.norm(norm, x)), run.training)))
    return run.linear(m.project, x)


class Part(torch.autograd.Function):
    """A backward pass that kernels cannot serve, such as one towards second derivatives, goes through the textbook."""

    @staticmethod
    def forward(
        ctx: Any, path: Callable[..., Array], m: nn.Module, shape: tuple, x: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.tape, ctx.m, ctx.lanes, ctx.ids = Tape(training=True), m, ops.pack(x), list(map(id, weights))
        ctx.save_for_backward(x, *weights)
        with np.errstate(all="ignore"):
            return ops.unpack(path(ctx.tape, m, ctx.lanes), shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0]
        if not first_order(dy):
            return None, None, None, *textbook_gradients(ctx.m, ctx.saved_tensors, dy)
        with np.errstate(all="ignore"):
            found = ctx.tape.gradients(ops.pack(dy))
        dx = ops.unpack(found[id(ctx.lanes)], x.shape) if x.requires_grad else None
        return None, None, None, dx, *(torch.from_numpy(found[i]) for i in ctx.ids)


def textbook_gradients(m: nn.Module, inputs: tuple[Tensor, ...], dy: Tensor) -> list[Tensor | None]:
    """With respect to views of x and the weights, since x may itself depend on these weights."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        x, *weights = views = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        y = torch.func.functional_call(m, dict(zip(dict(m.named_parameters()), weights, strict=True)), x)
        return list(torch.autograd.grad(y[0] if type(m) is nn.GRU else y, views, dy, create_graph=again))


def serve(
    path: Callable[..., Array], axes: tuple[int, ...], m: nn.Module, x: Tensor, *more: Any, **options: Any
) -> Any:
    """Kernels check no sizes, so the textbook sees each new shape first: it refuses it, or gives the result's shape."""
    if more or options or x.ndim not in axes or x.dtype is not torch.float32:
        return NotImplemented
    shapes = m.forward.shapes
    if x.shape[1:] not in shapes:
        with torch.no_grad():
            y = type(m).forward(m, x[:1])
        shapes[x.shape[1:]] = (y[0] if type(m) is nn.GRU else y).shape[1:]
    shape = (len(x), *shapes[x.shape[1:]])
    if torch.is_grad_enabled():
        return Part.apply(path, m, shape, x, *m.forward.weights)
    with np.errstate(all="ignore"):
        return ops.unpack(path(Tape(training=False), m, ops.pack(x)), shape)


def plain_gru(m: nn.GRU, *args: Any, **options: Any) -> Any:
    states = serve(gru_from_rest, (3,), m, *args, **options)
    return states if states is NotImplemented else (states, states[None, :, -1].clone())


def esn_states(m: Any, x: Tensor, skip: int = 0) -> Any:  # (B, T, d) -> (B, T - skip, k)
    if x.requires_grad or x.shape[2:] != m.W_in.shape[1:] or not 0 <= skip < x.shape[1] or m.W.dtype != torch.float64:
        return NotImplemented
    lanes, shape = ops.pack(x.double()), (len(x), x.shape[1] - skip, len(m.W))
    return ops.unpack(ops.reservoir(m, ops.zeros(len(lanes), 1, len(m.W), dtype=float), lanes, shape[1]), shape)


def esn_decode(m: Any, r: Tensor) -> Any:  # (B, k) -> (B, H, d)
    if r.requires_grad or r.shape[1:] != m.W.shape[1:] or m.W.dtype != torch.float64:
        return NotImplemented
    lanes, shape = ops.pack(r.double()), (m.c.H, len(m.W_out))
    ops.reservoir(m, lanes, x := ops.empty(len(lanes), *shape, dtype=float), closed=True)
    return ops.unpack(x, (len(r), *shape)).float()


PARTS: dict[type, tuple[Callable[..., Array], tuple[int, ...]]] = {  # the path, and how many axes its input may have
    Koopman: (lambda run, m, z: run(ops.koopman, z, m.A, m.H), (2,)),
    NeuralODE: (neural_ode, (2,)),
    GRUEncoder: (lambda run, m, x: gru_from_rest(run, m.gru, x, last=1), (3,)),
    LatentGRU: (lambda run, m, z: run.gru(m.cell, z, ops.zeros(len(z), m.H, 1), m.H), (2,)),
    AutoregressiveGRU: (lambda run, m, z: run.gru(m.cell, z, ops.zeros(len(z), m.H, 0), m.H, m.readout), (2,)),
    GRUDecoder: (gru_decoder, (3,)),
    CausalTransformer: (transformer, (2, 3)),
    TransformerEncoder: (lambda run, m, x: transformer(run, m.net, x, last_only=True), (3,)),
}
PATHS: Paths = {(cls, "forward"): partial(serve, *how) for cls, how in PARTS.items()} | {
    (nn.GRU, "forward"): plain_gru,
    (ESN, "states"): esn_states,
    (ESN, "decode"): esn_decode,
}
