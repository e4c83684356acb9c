"""The echo-state network: a fixed sparse reservoir, and a read-out that is fitted by ridge regression."""

import torch
from torch import Tensor, nn

from relalign.models.config import Config


class ESN(nn.Module):
    """A recurrent network whose weights are random and stay so. Its latent is the state r of its reservoir.

    It computes in float64, because a small ridge penalty makes the read-out amplify rounding.

    Args:
        config: gives d, k, H, radius, leak and ridge.
        density: the share of pairs of units that are linked.
        input_scale: the largest size of an input weight.

    Example:
        >>> esn = ESN(Config(d=1, H=3, k=20))
        >>> past, future = torch.ones(4, 30, 1), torch.ones(4, 3, 1)
        >>> esn.fit(past, future)
        >>> torch.allclose(esn(past), future)
        True
    """

    W: Tensor  # (k, k)
    W_in: Tensor  # (k, d)
    bias: Tensor  # (k,)
    W_out: Tensor  # (d, k)
    b_out: Tensor  # (d,)

    def __init__(self, config: Config, density: float = 0.1, input_scale: float = 0.3) -> None:
        super().__init__()
        self.config = config
        k, d = config.k, config.d

        random_links = torch.rand(k, k) < density
        ring = torch.eye(k, dtype=torch.bool).roll(1, dims=0)  # without a cycle, the spectral radius would be 0
        W = (torch.randn(k, k) * (random_links | ring)).double()
        spectral_radius = torch.linalg.eigvals(W).abs().max()

        # Buffers are saved with the model, but no optimiser moves them.
        self.register_buffer("W", W * config.radius / spectral_radius)
        self.register_buffer("W_in", input_scale * _uniform(k, d))
        self.register_buffer("bias", _uniform(k))
        self.register_buffer("W_out", W.new_zeros(d, k))
        self.register_buffer("b_out", W.new_zeros(d))

    def step(self, r: Tensor, x: Tensor) -> Tensor:
        """The next state of the reservoir r (B, k), after it reads x (B, d)."""
        drive = self.bias + x @ self.W_in.T
        target = torch.addmm(drive, r, self.W.T).tanh()  # tanh(W r + drive)
        return r.lerp(target, self.config.leak)  # (1 - leak) r + leak target

    def states(self, x: Tensor, skip: int = 0) -> Tensor:
        """The states of a reservoir that starts at 0, without the first `skip`: (B, T, d) -> (B, T - skip, k)."""
        r = self.W.new_zeros(len(x), self.config.k)
        kept = []
        for t, x_t in enumerate(x.to(self.W).unbind(1)):
            r = self.step(r, x_t)
            if t >= skip:
                kept.append(r)
        return torch.stack(kept, dim=1)

    def encode(self, past: Tensor) -> Tensor:
        """The state of the reservoir at the end of each window: (B, L, d) -> (B, k)."""
        L = past.shape[1]
        return self.states(past, skip=L - 1)[:, 0]

    def decode(self, r: Tensor) -> Tensor:
        """The forecast, for which each output becomes the next input: (B, k) -> (B, H, d)."""
        r = r.to(self.W)
        x = r @ self.W_out.T + self.b_out  # the first state after the window
        forecast = [x]
        for _ in range(self.config.H - 1):
            r = self.step(r, x)
            x = r @ self.W_out.T + self.b_out
            forecast.append(x)
        return torch.stack(forecast, dim=1).float()

    def forward(self, past: Tensor) -> Tensor:
        """The forecast from each window: (B, L, d) -> (B, H, d)."""
        return self.decode(self.encode(past))

    def fit(self, past: Tensor, future: Tensor) -> None:
        """Fit the read-out: regress each state of `future` on the reservoir after the true states before it."""
        L = past.shape[1]
        true_states = torch.cat([past, future[:, :-1]], dim=1)  # (B, L + H - 1, d)
        r = self.states(true_states, skip=L - 1).flatten(0, 1)  # (N, k), with N = B H
        targets = future.to(self.W).flatten(0, 1)  # (N, d)
        N, k = r.shape

        r_mean = r.mean(dim=0)
        centred = r - r_mean  # so that the penalty spares the intercept
        covariance = centred.T @ centred / N  # (k, k)
        cross_covariance = centred.T @ targets / N  # (k, d)
        penalty = self.config.ridge * torch.eye(k, dtype=r.dtype, device=r.device)
        self.W_out = torch.linalg.solve(covariance + penalty, cross_covariance).T.contiguous()
        self.b_out = targets.mean(dim=0) - self.W_out @ r_mean


def _uniform(*shape: int) -> Tensor:
    """Random float64 values between -1 and 1."""
    return 2 * torch.rand(shape).double() - 1
