"""The propagators that any family can use. Each maps a latent (B, k) to a path of latents."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from relalign.models.base import Config

SOLVERS = ("fixed", "euler", "midpoint", "rk4", "bosh3", "dopri5", "dopri8", "adaptive_heun")
ODE_STEPS = 10


class Identity(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, 1, k)
        return z[:, None]


class Koopman(nn.Module):
    """z <- K z, H times. K = I + A / H, so that an update of A moves K^H by a bounded amount."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.A, self.H = nn.Parameter(0.5 * torch.randn(c.k, c.k) / c.k**0.5), c.H

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        K, path = torch.eye(len(self.A), device=z.device, dtype=z.dtype) + self.A / self.H, []
        for _ in range(self.H):
            z = z @ K.T
            path.append(z)
        return torch.stack(path, 1)


class NeuralODE(nn.Module):
    """dz/dt = f(z), read at H times. The horizon is one unit of time."""

    times: Tensor
    hermite: Tensor

    def __init__(self, c: Config, activation: Callable[[], nn.Module] | None = None) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(c.k, c.width), nn.Tanh(), nn.Linear(c.width, c.k))
        if activation:
            self.field[1] = activation()
        self.solver = c.solver
        self.register_buffer("times", torch.linspace(0, 1, c.H + 1), persistent=False)
        self.register_buffer("hermite", hermite_weights(c.H, ODE_STEPS), persistent=False)

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        return (self.fixed_steps(z) if self.solver == "fixed" else self.torchdiffeq(z)).transpose(0, 1)

    def fixed_steps(self, start: Tensor) -> Tensor:  # (B, k) -> (H, B, k)
        """Ten Runge-Kutta steps, and cubic interpolation between them."""
        f, h, z = self.field, 1 / ODE_STEPS, start
        slopes, means = [f(z)], []
        for _ in range(ODE_STEPS):
            k1 = slopes[-1]
            k2 = f(z + h / 2 * k1)
            k3 = f(z + h / 2 * k2)
            k4 = f(z + h * k3)
            means.append((k1 + 2 * k2 + 2 * k3 + k4) / 6)
            z = z + h * means[-1]
            slopes.append(f(z))
        return start + torch.tensordot(self.hermite, torch.stack(means + slopes), 1)

    def torchdiffeq(self, z: Tensor) -> Tensor:  # (B, k) -> (H, B, k)
        from torchdiffeq import odeint

        limit = {"max_num_steps": 1000} if self.solver not in ("euler", "midpoint", "rk4") else {}  # for each output
        try:
            path = odeint(
                lambda t, z: self.field(z), z, self.times, method=self.solver, rtol=1e-5, atol=1e-6, options=limit
            )
        except AssertionError:  # the field has blown up, so that no step is small enough: the run has diverged
            return z.expand(len(self.times) - 1, -1, -1) * torch.nan
        return path[1:]


def hermite_weights(H: int, steps: int) -> Tensor:
    """(H, 2 steps + 1): z(t) - z(0) from each step's mean slope, then the slope at each node."""
    s = (steps * torch.arange(1, H + 1)[:, None] / H - torch.arange(steps)).clamp(0, 1)  # share of each step
    left, right = s * (1 - s) ** 2, s**2 * (s - 1)
    nodes = nn.functional.pad(left, (0, 1)) + nn.functional.pad(right, (1, 0))
    return torch.cat([s**2 * (3 - 2 * s), nodes], 1) / steps
