"""The fast paths for CUDA, where launching an operation costs more than running it: the same results in fewer of them.

They are plain torch, so the tests also run them on the CPU. Each result has the textbook's layout in memory, on which
`.view` and dropout masks depend.
"""

from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from relalign._runtime.fast.guard import HEADS, ODE_STEPS, Paths, first_order
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, LatentGRU
from relalign.models.transformer import TransformerEncoder


def koopman(module: Koopman, z: Tensor) -> Tensor:
    """(B, k) -> (B, H, k). K^n carries the first n latents to the next n, so each product doubles the path."""
    power = torch.eye(len(module.A), device=z.device) + module.A.T / module.H  # K^n, transposed
    path = (z @ power)[None]  # (n, B, k)
    while len(path) < module.H:
        missing = module.H - len(path)
        path = torch.cat([path, path[:missing] @ power])
        power = power @ power
    return path.transpose(0, 1).contiguous()


def neural_ode(module: NeuralODE, z: Tensor) -> Tensor | NotImplementedType:
    """(B, k) -> (B, H, k). It integrates the field's hidden layer in place of z, which takes one product a stage.

    With u = first(z) and dz/dt = last(tanh(u)), u follows du/dt = tanh(u) W + b. `last` is affine, so it can be applied
    afterwards, to all slopes at once.
    """
    if z.ndim != 2:
        return NotImplemented
    first: Any
    last: Any
    first, _, last = module.field
    W = (first.weight @ last.weight).T
    b = first.weight @ last.bias
    h = 1 / ODE_STEPS

    u = first(z)
    at_nodes = [u.tanh()]  # tanh(u) at the start, and at the end of each step
    step_sums = []  # a1 + 2 a2 + 2 a3 + a4, where a1 to a4 are tanh(u) at the four stages of a step
    for _ in range(ODE_STEPS):
        middle = u.add(b, alpha=h / 2)
        end = u.add(b, alpha=h)
        a1 = at_nodes[-1]
        a2 = torch.addmm(middle, a1, W, alpha=h / 2).tanh()  # tanh(middle + h / 2 a1 W)
        a3 = torch.addmm(middle, a2, W, alpha=h / 2).tanh()
        a4 = torch.addmm(end, a3, W, alpha=h).tanh()
        step_sum = (a1 + a4).add(a2 + a3, alpha=2)
        u = torch.addmm(end, step_sum, W, alpha=h / 6)
        step_sums.append(step_sum)
        at_nodes.append(u.tanh())

    slopes = last(torch.cat([torch.stack(step_sums) / 6, torch.stack(at_nodes)]))  # (2 ODE_STEPS + 1, B, k)
    path = z + torch.tensordot(module.hermite, slopes, dims=1)  # (H, B, k)
    return path.transpose(0, 1)


def transformer_encoder(module: TransformerEncoder, past: Tensor) -> Tensor:
    """(B, L, d) -> (B, k). The last block needs only the query of the last token, which attends to all tokens."""
    net = module.net
    last_block: Any
    *earlier_blocks, last_block = net.blocks
    if past.ndim != 3:
        past = past[:, None]
    x = net.embed(past) + net.position
    for block in earlier_blocks:
        x = block(x)

    normed = last_block.norm(x)
    query = last_block.query(normed[:, -1:])
    key, value = last_block.key_value(normed).chunk(2, dim=-1)
    attended = scaled_dot_product_attention(_split_heads(query), _split_heads(key), _split_heads(value))
    x = x[:, -1] + last_block.mix(attended.flatten(1))  # (B, width)
    return net.project(x + last_block.mlp(x))


def _split_heads(x: Tensor) -> Tensor:
    """(B, T, width) -> (B, HEADS, T, width / HEADS)."""
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def latent_gru(module: LatentGRU, z: Tensor) -> Tensor:
    """(B, k) -> (B, H, k)."""
    return unroll(module.cell, z, module.H)


def autoregressive_gru(module: AutoregressiveGRU, z: Tensor) -> Tensor:
    """(B, k) -> (B, H, k)."""
    return unroll(module.cell, z, module.H, readout=module.readout)


def gru_decoder(module: GRUDecoder, path: Tensor) -> Tensor:
    """(B, H, k) -> (B, H, d)."""
    start = module.start(path[:, 0])
    hidden = unroll(module.cell, start, path.shape[1], inputs=path, readout=module.readout)
    return module.readout(hidden)


def unroll(cell: nn.GRUCell, start: Tensor, T: int, inputs: Tensor | None = None, readout: Any = None) -> Tensor:
    """The states (B, T, k) of a GRU cell that reads inputs[:, t], and then the linear `readout` of its own state.

    Either may be missing. This function rearranges the weights for `Scan`, and autograd follows it back.
    """
    B, k = start.shape

    # Four blocks of rows, (r, u, h_n, x_n). The first two sum what comes from the input and from the state. The
    # candidate keeps its two terms apart, since the reset gate acts on only one of them.
    gate_rows, candidate_rows = torch.cat([cell.weight_ih, cell.bias_ih[:, None]], dim=1).split(2 * k)
    input_rows = torch.cat([gate_rows, torch.zeros_like(candidate_rows), candidate_rows])
    W_input, bias = input_rows.split([cell.weight_ih.shape[1], 1], dim=1)  # (4k, features) and (4k, 1)
    W_h = pad(cell.weight_hh, (0, 0, 0, k))  # (4k, k)
    bias = bias + pad(cell.bias_hh, (0, k))[:, None]

    if readout is not None:  # what is fed back is a linear function of the state, so it folds into W_h
        W_fed_back = W_input[:, -readout.out_features :]
        W_h = W_h + W_fed_back @ readout.weight
        bias = bias + W_fed_back @ readout.bias[:, None]

    # The bias is the weight of one more input, which is always 1.
    x = start.new_ones(T, 1, B)
    W_x = bias
    if inputs is not None:
        x = torch.cat([inputs.permute(1, 2, 0), x], dim=1)
        W_x = torch.cat([W_input[:, : inputs.shape[2]], bias], dim=1)

    states = Scan.apply(x, W_x, W_h, start.T)  # (T, k, B)
    return states.permute(2, 0, 1).contiguous()


class Scan(torch.autograd.Function):
    """A GRU with its gradient written out. `gru.py` derives the same equations, and `Scan.loop` states them in torch.

    It maps x (T, features, B), W_x (4k, features), W_h (4k, k) and start (k, B) to the states (T, k, B). The windows
    are on the last axis, so that each block of k rows is one piece of memory.
    """

    @staticmethod
    def loop(x: Tensor, W_x: Tensor, W_h: Tensor, h: Tensor) -> Tensor:
        """The states, by operations that autograd can differentiate any number of times."""
        states = []
        for from_x in W_x @ x:
            before_r, before_u, h_n, x_n = (from_x + W_h @ h).chunk(4)
            n = torch.tanh(x_n + before_r.sigmoid() * h_n)
            h = torch.lerp(n, h, before_u.sigmoid())  # n + u (h - n)
            states.append(h)
        return torch.stack(states)

    @staticmethod
    def forward(ctx: Any, x: Tensor, W_x: Tensor, W_h: Tensor, start: Tensor) -> Tensor:
        """The same states, in five operations a step. They work in place, and leave (r, u, h_n, n) in `gates`."""
        T, _, B = x.shape
        k = len(start)
        gates = torch.bmm(W_x.expand(T, -1, -1), x)  # (T, 4k, B): the input's terms, for all steps at once
        states = x.new_empty(T + 1, k, B)
        states[0] = start

        # `unbind` makes the views of all steps in one call, which is quicker than indexing at each step.
        h = states.unbind()
        all_blocks = gates.unbind()
        r_and_u = gates[:, : 2 * k].unbind()
        r, u, h_n, n = (block.unbind() for block in gates.split(k, dim=1))
        for t in range(T):
            all_blocks[t].addmm_(W_h, h[t])
            r_and_u[t].sigmoid_()
            n[t].addcmul_(r[t], h_n[t]).tanh_()
            torch.lerp(n[t], h[t], u[t], out=h[t + 1])

        ctx.save_for_backward(x, W_x, W_h, start, gates, states)
        return states[1:].clone()

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of x, W_x, W_h and the start, in three operations a step."""
        x, W_x, W_h, start, gates, states = ctx.saved_tensors
        if not first_order(d_result):
            _, pullback = torch.func.vjp(Scan.loop, x, W_x, W_h, start)  # type: ignore[misc]
            return pullback(d_result)
        T, k, B = d_result.shape
        r, u, h_n, n = gates.split(k, dim=1)
        old_states = states[:-1]

        # First the slope of the next state with respect to each block, which needs no loop over the steps.
        d_blocks = gates.new_empty(T, 4, k, B)
        slope_r, slope_u, slope_h_n, slope_x_n = d_blocks.unbind(1)
        torch.ops.aten.tanh_backward(1 - u, n, grad_input=slope_x_n)  # (1 - u) (1 - n^2)
        torch.mul(slope_x_n, r, out=slope_h_n)
        torch.ops.aten.sigmoid_backward(slope_x_n * h_n, r, grad_input=slope_r)  # ... r (1 - r)
        torch.ops.aten.sigmoid_backward(old_states - n, u, grad_input=slope_u)  # (h - n) u (1 - u)

        # Then, backward in time, each slope is multiplied by the gradient of the next state.
        d_states = torch.zeros_like(states)
        d_states[1:] = d_result
        d_gates = d_blocks.flatten(1, 2)  # (T, 4k, B), in the same memory
        W_h_T = W_h.T.contiguous()
        dh = d_states.unbind()
        d_blocks_at = d_blocks.unbind()
        d_gates_at = d_gates.unbind()
        u_at = u.unbind()
        for t in reversed(range(T)):
            d_blocks_at[t].mul_(dh[t + 1])
            dh[t].addcmul_(dh[t + 1], u_at[t])
            dh[t].addmm_(W_h_T, d_gates_at[t])

        dx = None
        if ctx.needs_input_grad[0]:
            dx = torch.bmm(W_x.T.expand(T, -1, -1), d_gates)
        dW_x = torch.bmm(d_gates, x.mT).sum(dim=0)
        dW_h = torch.bmm(d_gates, old_states.mT).sum(dim=0)
        return dx, dW_x, dW_h, dh[0]


PATHS: Paths = {  # a GRU encoder needs none, since cuDNN fuses its loop
    (Koopman, "forward"): koopman,
    (NeuralODE, "forward"): neural_ode,
    (LatentGRU, "forward"): latent_gru,
    (AutoregressiveGRU, "forward"): autoregressive_gru,
    (GRUDecoder, "forward"): gru_decoder,
    (TransformerEncoder, "forward"): transformer_encoder,
}
