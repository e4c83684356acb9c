"""The propagators that any family can use. Each maps a latent (B, k) to a path of latents."""

import torch
from torch import Tensor, nn
from torchdiffeq import odeint

from relalign.models.base import Config

SOLVERS = ("fixed", "euler", "midpoint", "rk4", "bosh3", "dopri5", "dopri8", "adaptive_heun")
ODE_STEPS = 10


class Identity(nn.Module):
    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, 1, k)
        return z[:, None]


class Koopman(nn.Module):
    """z <- K z, H times. K = I + A / H, so that an update of A moves K^H by a bounded amount."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.A, self.H, self.fast = nn.Parameter(0.5 * torch.randn(c.k, c.k) / c.k**0.5), c.H, c.fast

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        K = torch.eye(len(self.A), device=z.device, dtype=z.dtype) + self.A / self.H
        path, power = (z @ K.T)[None], K.T
        while (n := len(path)) < self.H:
            if self.fast:  # K^n carries the first n latents to the next n
                path, power = torch.cat([path, path[: self.H - n] @ power]), power @ power
            else:
                path = torch.cat([path, path[-1:] @ K.T])
        return path.transpose(0, 1)


class NeuralODE(nn.Module):
    """dz/dt = f(z), read at H times. The horizon is one unit of time."""

    times: Tensor
    hermite: Tensor

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(c.k, c.width), nn.Tanh(), nn.Linear(c.width, c.k))
        self.solver = c.solver
        self.register_buffer("times", torch.linspace(0, 1, c.H + 1), persistent=False)
        self.register_buffer("hermite", hermite_weights(c.H, ODE_STEPS), persistent=False)

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        if self.solver == "fixed":
            return self.fixed_steps(z).transpose(0, 1)
        path = odeint(lambda t, z: self.field(z), z, self.times, method=self.solver, rtol=1e-5, atol=1e-6)
        return path[1:].transpose(0, 1)

    def fixed_steps(self, z: Tensor) -> Tensor:
        """Ten Runge-Kutta steps and cubic interpolation: 41 evaluations of f, and no branch on a value."""
        W1, b1, W2, b2 = (p.T if p.ndim == 2 else p for p in self.field.parameters())
        W, b, h = W2 @ W1, b2 @ W1, 1 / ODE_STEPS
        u = torch.addmm(b1, z, W1)  # integrate the hidden layer, du/dt = tanh(u) W + b: one product a stage
        slopes, means = [u.tanh()], []
        for _ in range(ODE_STEPS):
            middle, end = u.add(b, alpha=h / 2), u.add(b, alpha=h)
            a2 = torch.addmm(middle, slopes[-1], W, alpha=h / 2).tanh()
            a3 = torch.addmm(middle, a2, W, alpha=h / 2).tanh()
            a4 = torch.addmm(end, a3, W, alpha=h).tanh()
            means.append((slopes[-1] + a4).add(a2 + a3, alpha=2))
            u = torch.addmm(end, means[-1], W, alpha=h / 6)
            slopes.append(u.tanh())
        f = torch.cat([torch.stack(means) / 6, torch.stack(slopes)]) @ W2 + b2
        return z + torch.tensordot(self.hermite, f, 1)


def hermite_weights(H: int, steps: int) -> Tensor:
    """(H, 2 steps + 1): z(t) - z(0) from each step's mean slope, then the slope at each node."""
    s = (steps * torch.arange(1, H + 1)[:, None] / H - torch.arange(steps)).clamp(0, 1)  # share of each step
    left, right = s * (1 - s) ** 2, s**2 * (s - 1)
    nodes = nn.functional.pad(left, (0, 1)) + nn.functional.pad(right, (1, 0))
    return torch.cat([s**2 * (3 - 2 * s), nodes], 1) / steps
