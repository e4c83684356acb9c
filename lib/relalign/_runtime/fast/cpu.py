"""Fast paths for the CPU: each part is written again in operations on lanes, as one node of torch's autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from relalign._runtime.fast import blocks, lanes, loops, products
from relalign._runtime.fast.guard import HEADS, ODE_STEPS, Paths, first_order, step_aside
from relalign._runtime.fast.lanes import Array, Result, pack, unpack, zeros
from relalign._runtime.fast.replay import computed
from relalign._runtime.notices import held_back
from relalign.models.esn import ESN
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import CausalTransformer, TransformerEncoder

KernelForward = Callable[..., Array]  # (tape, module, input) -> result
# The textbook lays out their (B, T, k) results step by step in memory. `.view` and dropout masks depend on that.
TIME_FIRST = (NeuralODE, nn.GRU)


class Tape:
    """Runs operations on arrays and parameters, and in training keeps their pullbacks."""

    def __init__(self, training: bool) -> None:
        self.training = training
        self.steps: list[tuple] = []

    def __call__(self, op: Callable[..., Result], *inputs: Any) -> Array:
        y, pullback = op(*(x.detach().contiguous().numpy() if type(x) is nn.Parameter else x for x in inputs))
        if self.training:
            self.steps.append((y, inputs, pullback))
        return y

    def linear(self, layer: Any, x: Array) -> Array:
        return self(products.linear, x, layer.weight, layer.bias)

    def norm(self, layer: Any, x: Array) -> Array:
        return self(blocks.layer_norm, x, layer.weight, layer.bias, layer.eps)

    def gru(self, cell: Any, h: Array, x: Array, last: int, readout: Any = None) -> Array:
        V, W, a, b = cell._parameters.values()
        R, c = (readout.weight, readout.bias) if readout else (np.empty((0, h.shape[2]), "f"), np.empty(0, "f"))
        constant = not readout and not (x is self.x and self.wants_dx)
        return self(loops.gru, h, x, V, a, W, b, R, c, last, self.training, constant)

    def start(self, x: Tensor) -> Array:
        """Lay out the input in lanes, and give that array."""
        self.x, self.wants_dx = pack(x), x.requires_grad
        return self.x

    @np.errstate(all="ignore")  # as in torch, a run diverges without warnings
    def run(self, path: KernelForward, m: nn.Module, x: Tensor, ndim: int) -> Tensor:
        y = unpack(path(self, m, self.start(x)), len(x))
        return y if ndim == 3 else y.squeeze_(1)

    @np.errstate(all="ignore")
    def gradients(self, d_result: Array) -> dict[int, Array]:
        """The gradient of every input and parameter, by its id."""
        found = {id(self.steps[-1][0]): d_result}
        for y, inputs, pullback in reversed(self.steps):
            for x, d in zip(map(id, inputs), pullback(found.pop(id(y))), strict=False):
                found[x] = summed(found[x], d) if x in found else d
        return found


def summed(a: Array, b: Array) -> Array:
    return lanes.add(a, b)[0] if a.ndim == 4 else computed(np.add, a, b)


def neural_ode(run: Tape, m: Any, z: Array) -> Array:
    inner, _, outer = m.field
    C = np.concatenate([STAGES, (m.hermite @ SLOPES).numpy()])
    return run(loops.runge_kutta, z, inner.weight, inner.bias, outer.weight, outer.bias, C)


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
    return run.gru(gru, zeros(len(x), 1, gru.hidden_size), x, last or x.shape[1])


def gru_decoder(run: Tape, m: Any, path: Array) -> Array:
    h = run.linear(m.start, run(lanes.select, path, 0))
    return run.linear(m.readout, run.gru(m.cell, h, path, path.shape[1], m.readout))


def transformer(run: Tape, m: Any, x: Array, last_only: bool = False) -> Array:
    if x.shape[1] == 1:
        x = run(lanes.repeat, x, len(m.position))
    x = run(products.linear, x, m.embed.weight, m.embed.bias, m.position)
    for depth, block in enumerate(m.blocks, 1):
        h, kv = run.norm(block.norm, x), block.key_value
        if last_only and depth == len(m.blocks):
            x = run(lanes.select, x, -1)
            q = run.linear(block.query, run.norm(block.norm, x))
            attended = run(blocks.one_query, q, h, kv.weight, kv.bias, HEADS)
        else:
            q = run.linear(block.query, h)
            attended = run(blocks.attention, q, run.linear(kv, h), HEADS, q.shape[2] // HEADS, True)
        x = run(lanes.add, x, run.linear(block.mix, attended))
        norm, up, _, down = block.mlp
        x = run(lanes.add, x, run.linear(down, run(blocks.gelu, run.linear(up, run.norm(norm, x)), run.training)))
    return run.linear(m.project, x)


class Part(torch.autograd.Function):
    """A backward pass that kernels cannot serve, such as one towards second derivatives, goes through the textbook."""

    @staticmethod
    def forward(ctx: Any, path: KernelForward, m: nn.Module, ndim: int, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.tape, ctx.m, ctx.ids = Tape(training=True), m, list(map(id, weights))
        ctx.save_for_backward(x, *weights)
        return ctx.tape.run(path, m, x, ndim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x = (inputs := ctx.saved_tensors)[0]
        if not first_order(dy):
            return None, None, None, *textbook_gradients(ctx.m, inputs, dy)
        found = ctx.tape.gradients(pack(dy))
        dx = unpack(found[id(ctx.tape.x)], len(x)).view(x.shape) if x.requires_grad else None
        return None, None, None, dx, *(torch.from_numpy(found[i]) for i in ctx.ids)


def states_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result  # nn.GRU also returns the last one


def textbook_gradients(m: nn.Module, inputs: tuple[Tensor, ...], dy: Tensor) -> list[Tensor | None]:
    """With respect to views of x and the weights, since x may itself depend on these weights."""
    again = torch.is_grad_enabled()
    step_aside(f"the gradient of {type(m).__name__}", "it is differentiated again or vectorised")
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), held_back():
        x, *weights = views = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        y = torch.func.functional_call(m, dict(zip(dict(m.named_parameters()), weights, strict=True)), x)
        return list(torch.autograd.grad(states_of(y), views, dy, create_graph=again))


def serve(path: KernelForward, axes: tuple[int, ...], m: Any, x: Tensor, *more: Any, **options: Any) -> Any:
    """Kernels check no sizes, so the textbook sees each new shape first, and raises its error if it does not fit."""
    if more or options or x.ndim not in axes or x.dtype is not torch.float32:
        return NotImplemented
    if x.shape[1:] not in (tried := m.forward.tried):
        with torch.no_grad():
            tried[x.shape[1:]] = states_of(type(m).forward(m, x[:1])).ndim
    if torch.is_grad_enabled():
        y = Part.apply(path, m, tried[x.shape[1:]], x, *m.forward.weights)
    else:
        y = Tape(training=False).run(path, m, x, tried[x.shape[1:]])
    if type(m) in TIME_FIRST:
        return y.transpose(0, 1).contiguous().transpose(0, 1)
    return y


def plain_gru(m: nn.GRU, *args: Any, **options: Any) -> Any:
    states = serve(gru_from_rest, (3,), m, *args, **options)
    return states if states is NotImplemented else (states, states[None, :, -1].clone())


def esn_states(m: Any, x: Tensor, skip: int = 0) -> Any:  # (B, T, d) -> (B, T - skip, k)
    if x.shape[2:] != m.W_in.shape[1:] or not 0 <= skip < x.shape[1] or not esn_fits(m, x):
        return NotImplemented
    inputs = pack(x.double())
    return unpack(loops.reservoir(m, zeros(len(inputs), 1, m.config.k, dtype=float), inputs, x.shape[1] - skip), len(x))


def esn_decode(m: Any, r: Tensor) -> Any:  # (B, k) -> (B, H, d)
    if r.shape[1:] != (m.config.k,) or not esn_fits(m, r):
        return NotImplemented
    start = pack(r.double())
    loops.reservoir(m, start, x := lanes.empty(len(start), m.config.H, m.config.d, dtype=float), closed=True)
    return unpack(x, len(r)).float()


def esn_fits(m: Any, x: Tensor) -> bool:
    """Its kernel has no backward pass, and trusts the sizes."""
    tensors, k, d = (m.W, m.W_in, m.bias, m.W_out, m.b_out), m.config.k, m.config.d
    sized = [t.shape for t in tensors] == [(k, k), (k, d), (k,), (d, k), (d,)]
    return sized and not x.requires_grad and all(t.dtype is torch.float64 and not t.requires_grad for t in tensors)


PARTS: dict[type, tuple[KernelForward, tuple[int, ...]]] = {  # the path, and how many axes its input may have
    Koopman: (lambda run, m, z: run(loops.koopman, z, m.A, m.H), (2,)),
    NeuralODE: (neural_ode, (2,)),
    GRUEncoder: (lambda run, m, x: gru_from_rest(run, m.gru, x, last=1), (3,)),
    LatentGRU: (lambda run, m, z: run.gru(m.cell, z, zeros(len(z), m.H, 1), m.H), (2,)),
    AutoregressiveGRU: (lambda run, m, z: run.gru(m.cell, z, zeros(len(z), m.H, 0), m.H, m.readout), (2,)),
    GRUDecoder: (gru_decoder, (3,)),
    CausalTransformer: (transformer, (2, 3)),
    TransformerEncoder: (lambda run, m, x: transformer(run, m.net, x, last_only=True), (3,)),
}
PATHS: Paths = {(cls, "forward"): partial(serve, *how) for cls, how in PARTS.items()} | {
    (nn.GRU, "forward"): plain_gru,
    (ESN, "states"): esn_states,
    (ESN, "decode"): esn_decode,
}
