"""The fast paths for the CPU: each textbook part's `forward`, written again in operations on lanes.

docs/kernels.md follows one of them from the textbook code to its gradient. Shape comments leave out the lanes.
"""

from functools import partial
from types import NotImplementedType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relalign._runtime.fast import blocks, gru, lanes, loops, products
from relalign._runtime.fast.guard import HEADS, ODE_STEPS, Paths
from relalign._runtime.fast.lanes import Array, empty, pack, unpack, zeros
from relalign._runtime.fast.tape import KernelForward, Tape, TapeFunction, main_result, run_without_gradients
from relalign.models.esn import ESN
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import CausalTransformer, TransformerEncoder

# The textbook lays out their (B, T, k) results step by step in memory. `.view` and dropout masks depend on that.
TIME_FIRST = (NeuralODE, nn.GRU)


def koopman(tape: Tape, module: Koopman, z: Array) -> Array:
    """(G, 1, k) -> (G, H, k)."""
    return tape(loops.koopman, z, module.A, H=module.H)


def neural_ode(tape: Tape, module: NeuralODE, z: Array) -> Array:
    """(G, 1, k) -> (G, H, k). The ten steps and the interpolation between them are one Runge-Kutta method."""
    first, _, last = module.field
    output_weights = module.hermite @ SLOPE_WEIGHTS  # (H, stages)
    tableau = np.concatenate([STAGE_WEIGHTS.numpy(), output_weights.numpy()])
    return tape(loops.runge_kutta, z, first.weight, first.bias, last.weight, last.bias, tableau=tableau)


def classical_runge_kutta(steps: int) -> tuple[Tensor, Tensor]:
    """`NeuralODE.fixed_steps` as weights of the slopes at its stages: four in each step, and one at the very end.

    The first result, (stages, stages), gives the point of each stage, less the start. The second, (2 steps + 1,
    stages), gives the slopes that `hermite_weights` interpolates: each step's mean, and then the slope at each node.
    """
    stages = 4 * steps + 1
    points = torch.zeros(stages, stages)
    mean_slopes = torch.zeros(steps, stages)
    for step in range(steps):
        k1, k2, k3, k4 = range(4 * step, 4 * step + 4)
        points[k2, k1] = 0.5 / steps
        points[k3, k2] = 0.5 / steps
        points[k4, k3] = 1 / steps
        mean_slopes[step, [k1, k2, k3, k4]] = torch.tensor([1, 2, 2, 1]) / 6
        points[k4 + 1 :] += mean_slopes[step] / steps  # every later stage starts from the end of this step
    node_slopes = torch.eye(stages)[::4]
    return points.float(), torch.cat([mean_slopes, node_slopes]).float()


STAGE_WEIGHTS, SLOPE_WEIGHTS = classical_runge_kutta(ODE_STEPS)


def run_gru(
    tape: Tape, cell: nn.Module, start: Array, inputs: Array, keep: int, readout: nn.Module | None = None
) -> Array:
    """The last `keep` states of an `nn.GRU` or `nn.GRUCell` that reads the inputs, and `readout(state)` if given."""
    W_x, W_h, b_x, b_h = cell._parameters.values()
    W_out: object
    b_out: object
    if readout is None:
        k = start.shape[2]
        W_out, b_out = np.empty((0, k), np.float32), np.empty(0, np.float32)
        wants_d_inputs = inputs is tape.x and tape.wants_dx  # as a rule they are data, and a product can be saved
    else:
        W_out, b_out = readout.weight, readout.bias
        wants_d_inputs = True
    weights = W_x, b_x, W_h, b_h, W_out, b_out
    return tape(gru.gru, start, inputs, *weights, keep=keep, training=tape.training, wants_d_inputs=wants_d_inputs)


def torch_gru(tape: Tape, module: nn.GRU, x: Array) -> Array:
    """(G, T, features) -> (G, T, k)."""
    G, T, _, _ = x.shape
    return run_gru(tape, module, zeros(G, 1, module.hidden_size), x, keep=T)


def gru_encoder(tape: Tape, module: GRUEncoder, past: Array) -> Array:
    """(G, L, d) -> (G, 1, k)."""
    start = zeros(len(past), 1, module.gru.hidden_size)
    return run_gru(tape, module.gru, start, past, keep=1)


def latent_gru(tape: Tape, module: LatentGRU, z: Array) -> Array:
    """(G, 1, k) -> (G, H, k)."""
    no_input = zeros(len(z), module.H, 1)
    return run_gru(tape, module.cell, z, no_input, keep=module.H)


def autoregressive_gru(tape: Tape, module: AutoregressiveGRU, z: Array) -> Array:
    """(G, 1, k) -> (G, H, k)."""
    no_features = zeros(len(z), module.H, 0)  # it reads nothing but its own output
    return run_gru(tape, module.cell, z, no_features, keep=module.H, readout=module.readout)


def gru_decoder(tape: Tape, module: GRUDecoder, path: Array) -> Array:
    """(G, H, k) -> (G, H, d)."""
    first_latent = tape(lanes.select, path, t=0)
    start = tape.linear(module.start, first_latent)
    hidden = run_gru(tape, module.cell, start, path, keep=path.shape[1], readout=module.readout)
    return tape.linear(module.readout, hidden)


def transformer(tape: Tape, module: CausalTransformer, x: Array, last_only: bool = False) -> Array:
    """(G, T or 1, inputs) -> (G, T, outputs), or with `last_only` the last position alone: (G, 1, outputs)."""
    if x.shape[1] == 1:
        x = tape(lanes.repeat, x, T=len(module.position))
    x = tape(products.embed, x, module.embed.weight, module.embed.bias, module.position)
    for block in module.blocks:
        if last_only and block is module.blocks[-1]:
            x = attend_from_last_token(tape, block, x)
        else:
            x = attend(tape, block, x)
        x = feed_forward(tape, block, x)
    return tape.linear(module.project, x)


def attend(tape: Tape, block: Any, x: Array) -> Array:
    """The first half of a `Block`, x + attention(norm(x)): (G, T, width) -> (G, T, width)."""
    normed = tape.norm(block.norm, x)
    queries = tape.linear(block.query, normed)
    keys_values = tape.linear(block.key_value, normed)
    head_size = queries.shape[2] // HEADS
    attended = tape(blocks.attention, queries, keys_values, heads=HEADS, scale=head_size**-0.5, causal=True)
    return tape(lanes.add, x, tape.linear(block.mix, attended))


def attend_from_last_token(tape: Tape, block: Any, x: Array) -> Array:
    """The same for the last token alone, which is all that an encoder needs of its last block: -> (G, 1, width)."""
    normed = tape.norm(block.norm, x)
    last = tape(lanes.select, x, t=-1)
    query = tape.linear(block.query, tape.norm(block.norm, last))
    attended = tape(blocks.one_query, query, normed, block.key_value.weight, block.key_value.bias, heads=HEADS)
    return tape(lanes.add, last, tape.linear(block.mix, attended))


def feed_forward(tape: Tape, block: Any, x: Array) -> Array:
    """The second half of a `Block`, x + mlp(x)."""
    norm, widen, _, narrow = block.mlp
    hidden = tape.linear(widen, tape.norm(norm, x))
    hidden = tape(blocks.gelu, hidden, training=tape.training)
    return tape(lanes.add, x, tape.linear(narrow, hidden))


def transformer_encoder(tape: Tape, module: TransformerEncoder, past: Array) -> Array:
    """(G, L, d) -> (G, 1, k)."""
    return transformer(tape, module.net, past, last_only=True)


class KernelPart(NamedTuple):
    """How the kernels compute one class of textbook part."""

    forward: KernelForward
    input_ndims: tuple[int, ...]  # 2 for a latent (B, k), and 3 for a sequence (B, T, features)


PARTS: dict[type, KernelPart] = {
    Koopman: KernelPart(koopman, (2,)),
    NeuralODE: KernelPart(neural_ode, (2,)),
    GRUEncoder: KernelPart(gru_encoder, (3,)),
    LatentGRU: KernelPart(latent_gru, (2,)),
    AutoregressiveGRU: KernelPart(autoregressive_gru, (2,)),
    GRUDecoder: KernelPart(gru_decoder, (3,)),
    CausalTransformer: KernelPart(transformer, (2, 3)),
    TransformerEncoder: KernelPart(transformer_encoder, (3,)),
}


def serve(part: KernelPart, module: Any, x: Tensor, *more: object, **options: object) -> Tensor | NotImplementedType:
    """What `module(x)` gives, by the kernels. NotImplemented hands the call back to the textbook code."""
    if more or options or x.ndim not in part.input_ndims or x.dtype is not torch.float32:
        return NotImplemented
    stand_in = module.forward  # see `guard.StandIn`

    # Kernels check no sizes. So the textbook sees one window of each new shape, and raises its error if that is wrong.
    window_shape = x.shape[1:]
    if window_shape not in stand_in.result_ndims:
        with torch.no_grad():
            textbook_result = type(module).forward(module, x[:1])
        stand_in.result_ndims[window_shape] = main_result(textbook_result).ndim
    result_ndim = stand_in.result_ndims[window_shape]

    if torch.is_grad_enabled():
        y = TapeFunction.apply(part.forward, module, result_ndim, x, *stand_in.weights)
    else:
        y = run_without_gradients(part.forward, module, x, result_ndim)
    if type(module) in TIME_FIRST:
        y = y.transpose(0, 1).contiguous().transpose(0, 1)
    return y


def serve_torch_gru(module: nn.GRU, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor] | NotImplementedType:
    """For an `nn.GRU` in a user's model. It returns all its states (B, T, k), and the last one again as (1, B, k)."""
    states = serve(KernelPart(torch_gru, (3,)), module, *arguments, **options)
    if states is NotImplemented:
        return NotImplemented
    return states, states[None, :, -1].clone()


def esn_states(esn: ESN, x: Tensor, skip: int = 0) -> Tensor | NotImplementedType:
    """`ESN.states`: (B, T, d) -> (B, T - skip, k)."""
    if x.shape[2:] != (esn.config.d,) or not 0 <= skip < x.shape[1] or not esn_kernel_applies(esn, x):
        return NotImplemented
    B, T, _ = x.shape
    inputs = pack(x.double())
    start = zeros(len(inputs), 1, esn.config.k, dtype=np.float64)
    states = loops.reservoir(esn, start, inputs, keep=T - skip)
    return unpack(states, B)


def esn_decode(esn: ESN, r: Tensor) -> Tensor | NotImplementedType:
    """`ESN.decode`: (B, k) -> (B, H, d)."""
    if r.shape[1:] != (esn.config.k,) or not esn_kernel_applies(esn, r):
        return NotImplemented
    start = pack(r.double())
    forecast = empty(len(start), esn.config.H, esn.config.d, dtype=np.float64)
    loops.reservoir(esn, start, forecast, closed_loop=True)
    return unpack(forecast, len(r)).float()


def esn_kernel_applies(esn: ESN, x: Tensor) -> bool:
    """The reservoir's kernel trusts the sizes of the weights, takes float64 alone, and has no backward pass."""
    k, d = esn.config.k, esn.config.d
    weights_and_shapes = [(esn.W, (k, k)), (esn.W_in, (k, d)), (esn.bias, (k,)), (esn.W_out, (d, k)), (esn.b_out, (d,))]
    for weight, shape in weights_and_shapes:
        if weight.shape != shape or weight.dtype is not torch.float64 or weight.requires_grad:
            return False
    return not x.requires_grad


PATHS: Paths = {
    **{(cls, "forward"): partial(serve, part) for cls, part in PARTS.items()},
    (nn.GRU, "forward"): serve_torch_gru,
    (ESN, "states"): esn_states,
    (ESN, "decode"): esn_decode,
}
