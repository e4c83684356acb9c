"""Fast paths for CUDA, where launching an operation costs more than running it: the same results in fewer of them.

A result also has the textbook's layout in memory, on which `.view` and dropout masks depend.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from relalign._runtime.fast.guard import HEADS, ODE_STEPS, Paths, first_order
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, LatentGRU
from relalign.models.transformer import TransformerEncoder


def koopman(m: Any, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
    """K^n carries the first n latents to the next n."""
    power = torch.eye(len(m.A), device=z.device) + m.A.T / m.H
    path = (z @ power)[None]
    while (n := len(path)) < m.H:
        path, power = torch.cat([path, path[: m.H - n] @ power]), power @ power
    return path.transpose(0, 1).contiguous()


def neural_ode(m: Any, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
    """Integrates the hidden layer, du/dt = tanh(u) W + b, which takes one product a stage."""
    if z.ndim != 2:
        return NotImplemented
    inner, _, outer = m.field
    W, b, h, u = (inner.weight @ outer.weight).T, inner.weight @ outer.bias, 1 / ODE_STEPS, inner(z)
    slopes, sums = [u.tanh()], []
    for _ in range(ODE_STEPS):
        middle, end = u.add(b, alpha=h / 2), u.add(b, alpha=h)
        a2 = torch.addmm(middle, slopes[-1], W, alpha=h / 2).tanh()
        a3 = torch.addmm(middle, a2, W, alpha=h / 2).tanh()
        a4 = torch.addmm(end, a3, W, alpha=h).tanh()
        sums.append((slopes[-1] + a4).add(a2 + a3, alpha=2))
        u = torch.addmm(end, sums[-1], W, alpha=h / 6)
        slopes.append(u.tanh())
    f = outer(torch.cat([torch.stack(sums) / 6, torch.stack(slopes)]))
    return (z + torch.tensordot(m.hermite, f, 1)).transpose(0, 1)


def last_token(m: Any, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
    """The last block needs one query alone, which attends to all."""
    *blocks, last = m.net.blocks
    x = m.net.embed(past if past.ndim == 3 else past[:, None]) + m.net.position
    for block in blocks:
        x = block(x)
    h = last.norm(x)
    parts = [last.query(h[:, -1:]), *last.key_value(h).chunk(2, -1)]
    q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
    x = x[:, -1] + last.mix(scaled_dot_product_attention(q, k, v).flatten(1))
    return m.net.project(x + last.mlp(x))


def unroll(cell: Any, h: Tensor, T: int, inputs: Tensor | None = None, feedback: nn.Linear | None = None) -> Tensor:
    """The (B, T, k) states of an nn.GRUCell that starts at h and reads [inputs[:, t], feedback(h)]."""
    B, k = h.shape
    w_in, w_hidden, b_in, b_hidden = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    r_u, n = torch.cat([w_in, b_in[:, None]], 1).split(2 * k)
    w_in, bias = torch.cat([r_u, torch.zeros_like(n), n]).split([w_in.shape[1], 1], 1)
    W, bias = pad(w_hidden, (0, 0, 0, k)), bias + pad(b_hidden, (0, k))[:, None]
    if feedback is not None:  # a linear function of h, so it folds into W
        w_back = w_in[:, -feedback.out_features :]
        W, bias = W + w_back @ feedback.weight, bias + w_back @ feedback.bias[:, None]
    x = h.new_ones(T, 1, B)
    if inputs is not None:
        x = torch.cat([inputs.permute(1, 2, 0), x], 1)
        bias = torch.cat([w_in[:, : inputs.shape[2]], bias], 1)
    return Scan.apply(x, bias, W, h.T).permute(2, 0, 1).contiguous()


class Scan(torch.autograd.Function):
    """A GRU with its gradient written out: x (T, i, B), V (4k, i), W (4k, k), h0 (k, B) -> states (T, k, B).

    One product gives four blocks (r, u, m, n) = W h + V x, and h <- lerp(tanh(n + sigmoid(r) m), h, sigmoid(u)).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, V: Tensor, W: Tensor, h0: Tensor) -> Tensor:
        (T, _, B), k = x.shape, len(h0)
        gates, states = torch.bmm(V.expand(T, -1, -1), x), x.new_empty(T + 1, k, B)
        states[0] = h0
        h = states.unbind()
        for t, (g, r_u, r, u, m, n) in enumerate(zip(gates, gates[:, : 2 * k], *gates.split(k, 1), strict=True)):
            g.addmm_(W, h[t])
            r_u.sigmoid_()
            torch.lerp(n.addcmul_(r, m).tanh_(), h[t], u, out=h[t + 1])
        ctx.save_for_backward(x, V, W, h0, gates, states)
        return states[1:].clone()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, V, W, h0, gates, states = ctx.saved_tensors
        if not first_order(d_output):
            return torch.func.vjp(Scan.loop, x, V, W, h0)[1](d_output)
        T, k, B = d_output.shape
        r, u, m, n = gates.split(k, 1)
        d_gates = gates.new_empty(T, 4, k, B)  # first d h / d block, for all steps at once
        d_r, d_u, d_m, d_n = d_gates.unbind(1)
        torch.ops.aten.tanh_backward(1 - u, n, grad_input=d_n)
        torch.mul(d_n, r, out=d_m)
        torch.ops.aten.sigmoid_backward(d_n * m, r, grad_input=d_r)
        torch.ops.aten.sigmoid_backward(states[:-1] - n, u, grad_input=d_u)
        d_states = torch.zeros_like(states)
        d_states[1:] = d_output
        d_flat, back = d_gates.flatten(1, 2), W.T.contiguous()
        d_h, blocks, flat, keep = d_states.unbind(), d_gates.unbind(), d_flat.unbind(), u.unbind()
        for t in reversed(range(T)):
            blocks[t].mul_(d_h[t + 1])
            d_h[t].addcmul_(d_h[t + 1], keep[t]).addmm_(back, flat[t])
        d_x = torch.bmm(V.T.expand(T, -1, -1), d_flat) if ctx.needs_input_grad[0] else None
        return d_x, torch.bmm(d_flat, x.mT).sum(0), torch.bmm(d_flat, states[:-1].mT).sum(0), d_h[0]

    @staticmethod
    def loop(x: Tensor, V: Tensor, W: Tensor, h: Tensor) -> Tensor:
        """The same states, by operations that autograd can differentiate any number of times."""
        states = []
        for drive in V @ x:
            r, u, m, n = (drive + W @ h).chunk(4)
            states.append(h := torch.lerp((n + r.sigmoid() * m).tanh(), h, u.sigmoid()))
        return torch.stack(states)


PATHS: Paths = {  # a GRU encoder needs none: cuDNN fuses its loop
    (Koopman, "forward"): koopman,
    (NeuralODE, "forward"): neural_ode,
    (LatentGRU, "forward"): lambda m, z: unroll(m.cell, z, m.H),
    (AutoregressiveGRU, "forward"): lambda m, z: unroll(m.cell, z, m.H, feedback=m.readout),
    (GRUDecoder, "forward"): lambda m, z: m.readout(unroll(m.cell, m.start(z[:, 0]), z.shape[1], z, m.readout)),
    (TransformerEncoder, "forward"): last_token,
}
