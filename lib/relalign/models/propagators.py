"""The propagators that any family can use. Each maps a latent (B, k) to a path of latents."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from relalign.models.config import Config

ODE_STEPS = 10  # the Runge-Kutta steps of the "fixed" solver, over the whole horizon


class Identity(nn.Module):
    """No propagation: the path is the latent alone, and the decoder must forecast all H states from it.

    Args:
        config: is not read. Every part is built from one.

    Example:
        >>> Identity(Config(d=3))(torch.zeros(5, 8)).shape
        torch.Size([5, 1, 8])
    """

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, z: Tensor) -> Tensor:
        """A path of one step: (B, k) -> (B, 1, k)."""
        return z[:, None]


class Koopman(nn.Module):
    """A linear step, z <- K z, taken H times.

    The learned weight is A in K = I + A / H. Then K^H is close to exp(A), so an update of A moves the end of the path
    by a bounded amount, however long the horizon.

    Args:
        config: gives k and H.

    Example:
        >>> koopman = Koopman(Config(d=1, H=3, k=1))
        >>> koopman.A.data = torch.tensor([[3.0]])  # K = 1 + 3 / 3 = 2
        >>> koopman(torch.ones(1, 1)).flatten().tolist()
        [2.0, 4.0, 8.0]
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.A = nn.Parameter(0.5 * torch.randn(config.k, config.k) / config.k**0.5)
        self.H = config.H

    def forward(self, z: Tensor) -> Tensor:
        """The path that starts from each latent: (B, k) -> (B, H, k)."""
        identity = torch.eye(len(self.A), device=z.device, dtype=z.dtype)
        K = identity + self.A / self.H
        path = []
        for _ in range(self.H):
            z = z @ K.T
            path.append(z)
        return torch.stack(path, dim=1)


class NeuralODE(nn.Module):
    """A learned flow, dz/dt = field(z), read at H evenly spaced times. The horizon is one unit of time.

    Args:
        config: gives k, width, H and solver.
        activation: makes the field's nonlinearity.

    Example:
        >>> ode = NeuralODE(Config(d=1, H=4, k=1))
        >>> ode.field = nn.Identity()  # dz/dt = z, so z(1) = e z(0)
        >>> round(ode(torch.ones(1, 1))[0, -1].item(), 4)
        2.7183
    """

    times: Tensor  # (H + 1,), from 0 to 1
    hermite: Tensor  # (H, 2 ODE_STEPS + 1): see `hermite_weights`

    def __init__(self, config: Config, activation: Callable[[], nn.Module] = nn.Tanh) -> None:
        super().__init__()
        self.field = nn.Sequential(
            nn.Linear(config.k, config.width),
            activation(),
            nn.Linear(config.width, config.k),
        )
        self.solver = config.solver
        self.register_buffer("times", torch.linspace(0, 1, config.H + 1), persistent=False)
        self.register_buffer("hermite", hermite_weights(config.H, ODE_STEPS), persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        """The path that starts from each latent: (B, k) -> (B, H, k)."""
        solve = self.fixed_steps if self.solver == "fixed" else self.torchdiffeq
        return solve(z).transpose(0, 1)

    def fixed_steps(self, start: Tensor) -> Tensor:
        """Take ten classical Runge-Kutta steps, and interpolate between them: (B, k) -> (H, B, k)."""
        h = 1 / ODE_STEPS
        z = start
        mean_slopes = []  # over each step
        node_slopes = [self.field(z)]  # at the start, and at the end of each step
        for _ in range(ODE_STEPS):
            k1 = node_slopes[-1]
            k2 = self.field(z + h / 2 * k1)
            k3 = self.field(z + h / 2 * k2)
            k4 = self.field(z + h * k3)
            mean_slope = (k1 + 2 * k2 + 2 * k3 + k4) / 6
            z = z + h * mean_slope
            mean_slopes.append(mean_slope)
            node_slopes.append(self.field(z))

        # Within a step, z follows the cubic with the right value and slope at both ends, which is linear in the slopes.
        slopes = torch.stack(mean_slopes + node_slopes)  # (2 ODE_STEPS + 1, B, k)
        return start + torch.tensordot(self.hermite, slopes, dims=1)

    def torchdiffeq(self, start: Tensor) -> Tensor:
        """Integrate by the method of torchdiffeq that `solver` names: (B, k) -> (H, B, k)."""
        from torchdiffeq import odeint  # it is slow to import, and the default solver does without it

        is_adaptive = self.solver not in ("euler", "midpoint", "rk4")
        options = {"max_num_steps": 1000} if is_adaptive else {}  # between one output and the next
        try:
            path = odeint(
                lambda t, z: self.field(z), start, self.times, method=self.solver, rtol=1e-5, atol=1e-6, options=options
            )
        except AssertionError:  # the field has blown up, so that no step is small enough: the run has diverged
            H = len(self.times) - 1
            return start.expand(H, -1, -1) * torch.nan
        return path[1:]  # without the start


def hermite_weights(H: int, steps: int) -> Tensor:
    """The weights of cubic Hermite interpolation, which give z(t) - z(0) at H times from the slopes of a solver.

    Args:
        H: the number of times, which are 1 / H, 2 / H, ..., 1.
        steps: the number of equal steps that the solver takes from 0 to 1.

    Returns:
        (H, 2 steps + 1): for each time, the weights of each step's mean slope, and then of the slope at each node.

    Example:
        If every slope is 1, then z(t) - z(0) = t.

        >>> hermite_weights(H=4, steps=2).sum(dim=1).tolist()
        [0.25, 0.5, 0.75, 1.0]
    """
    times_in_steps = steps * torch.arange(1, H + 1)[:, None] / H  # (H, 1)
    s = (times_in_steps - torch.arange(steps)).clamp(0, 1)  # (H, steps): the share of each step that has passed

    of_mean_slope = s**2 * (3 - 2 * s)
    of_slope_at_start = s * (1 - s) ** 2
    of_slope_at_end = s**2 * (s - 1)
    of_node_slope = pad(of_slope_at_start, (0, 1)) + pad(of_slope_at_end, (1, 0))  # a node ends a step and starts one
    return torch.cat([of_mean_slope, of_node_slope], dim=1) / steps
