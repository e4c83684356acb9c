"""A GRU unrolled with its gradient written out: 8 small operations a step, where autograd needs about 40.

With hidden size k, one product gives four blocks (r, u, m, n) = W h + drive, and the step is
h <- lerp(tanh(n + sigmoid(r) m), h, sigmoid(u)). States are stored as (k, B), so each block is contiguous.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


def unroll(
    gru: nn.Module, h: Tensor, T: int, inputs: Tensor | None = None, feedback: nn.Linear | None = None
) -> Tensor:
    """The (B, T, k) states of an nn.GRU or nn.GRUCell that starts at h and reads [inputs[:, t], feedback(h)]."""
    B, k = h.shape
    w_in, w_hidden, b_in, b_hidden = gru.parameters()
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
    return Scan.apply(x, bias, W, h.T).permute(2, 0, 1)


class Scan(torch.autograd.Function):
    """x (T, i, B), V (4k, i), W (4k, k), h0 (k, B) -> states (T, k, B), where drive = V x."""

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
        ctx.save_for_backward(x, V, W, gates, states)
        return states[1:].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        x, V, W, gates, states = ctx.saved_tensors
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
