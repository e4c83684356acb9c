"""The echo-state network: a fixed sparse reservoir, and a read-out fitted by ridge regression."""

import torch
from torch import Tensor, nn

from relalign.models.base import Config


class ESN(nn.Module):
    """Computes in float64, because a small ridge penalty makes the read-out amplify rounding."""

    W: Tensor
    W_in: Tensor
    bias: Tensor
    W_out: Tensor
    b_out: Tensor

    def __init__(self, c: Config, density: float = 0.1, input_scale: float = 0.3) -> None:
        super().__init__()
        self.c = c
        links = (torch.rand(c.k, c.k) < density) | torch.eye(c.k, dtype=torch.bool).roll(1, 0)
        W = (torch.randn(c.k, c.k) * links).double()  # the ring of links keeps the radius above 0
        self.register_buffer("W", W * c.radius / torch.linalg.eigvals(W).abs().max())
        self.register_buffer("W_in", input_scale * (2 * torch.rand(c.k, c.d).double() - 1))
        self.register_buffer("bias", 2 * torch.rand(c.k).double() - 1)
        self.register_buffer("W_out", W.new_zeros(c.d, c.k))
        self.register_buffer("b_out", W.new_zeros(c.d))

    def step(self, r: Tensor, x: Tensor) -> Tensor:  # (B, k), (B, d) -> (B, k)
        return r.lerp(torch.addmm(self.bias + x @ self.W_in.T, r, self.W.T).tanh(), self.c.leak)

    def states(self, x: Tensor, skip: int = 0) -> Tensor:  # (B, T, d) -> (B, T - skip, k), from rest
        r, kept = self.W.new_zeros(len(x), self.c.k), []
        for t, x_t in enumerate(x.to(self.W).unbind(1)):
            r = self.step(r, x_t)
            if t >= skip:
                kept.append(r)
        return torch.stack(kept, 1)

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.states(past, skip=past.shape[1] - 1)[:, 0]

    def decode(self, r: Tensor) -> Tensor:  # (B, k) -> (B, H, d); the first output is x(t + 1)
        r = r.to(self.W)
        outputs = [r @ self.W_out.T + self.b_out]
        for _ in range(self.c.H - 1):
            r = self.step(r, outputs[-1])
            outputs.append(r @ self.W_out.T + self.b_out)
        return torch.stack(outputs, 1).float()

    def forward(self, past: Tensor) -> Tensor:
        return self.decode(self.encode(past))

    def fit(self, past: Tensor, future: Tensor) -> None:
        """Regress each next state on the reservoir, over the steps that a forecast would cover."""
        r = self.states(torch.cat([past, future[:, :-1]], 1), skip=past.shape[1] - 1).flatten(0, 1)
        y = future.to(self.W).flatten(0, 1)
        centre = r.mean(0)
        r = r - centre
        gram = r.T @ r / len(r) + self.c.ridge * torch.eye(self.c.k, dtype=r.dtype, device=r.device)
        self.W_out = torch.linalg.solve(gram, r.T @ y / len(r)).T.contiguous()
        self.b_out = y.mean(0) - self.W_out @ centre
