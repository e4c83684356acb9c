"""The GRU family, whose parts carry a hidden state from one step to the next."""

import torch
from torch import Tensor, nn

from relalign.models.base import Forecaster
from relalign.models.config import Config


class GRUEncoder(nn.Module):
    """Reads the window state by state. The latent is the last hidden state.

    Args:
        config: gives d and k.

    Example:
        >>> GRUEncoder(Config(d=3, k=8))(torch.zeros(5, 10, 3)).shape
        torch.Size([5, 8])
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gru = nn.GRU(config.d, config.k, batch_first=True)

    def forward(self, past: Tensor) -> Tensor:
        """The latent of each window: (B, L, d) -> (B, k)."""
        _, last_hidden = self.gru(past)  # (1, B, k), since the GRU has one layer
        return last_hidden[0]


class LatentGRU(nn.Module):
    """A propagator that runs on with no input: z <- GRU(0, z), H times.

    Args:
        config: gives k and H.

    Example:
        >>> LatentGRU(Config(d=3, H=4, k=8))(torch.zeros(5, 8)).shape
        torch.Size([5, 4, 8])
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.cell = nn.GRUCell(1, config.k)
        self.H = config.H

    def forward(self, z: Tensor) -> Tensor:
        """The path that starts from each latent: (B, k) -> (B, H, k)."""
        no_input = z.new_zeros(len(z), 1)
        path = []
        for _ in range(self.H):
            z = self.cell(no_input, z)
            path.append(z)
        return torch.stack(path, dim=1)


class AutoregressiveGRU(nn.Module):
    """A propagator whose input is the model's own forecast: z <- GRU(readout(z), z), H times.

    Args:
        config: gives d, k and H.
        readout: maps a latent (B, k) to a state (B, d).

    Example:
        >>> AutoregressiveGRU(Config(d=3, H=4, k=8), nn.Linear(8, 3))(torch.zeros(5, 8)).shape
        torch.Size([5, 4, 8])
    """

    def __init__(self, config: Config, readout: nn.Module) -> None:
        super().__init__()
        self.cell = nn.GRUCell(config.d, config.k)
        self.readout = readout
        self.H = config.H

    def forward(self, z: Tensor) -> Tensor:
        """The path that starts from each latent: (B, k) -> (B, H, k)."""
        path = []
        for _ in range(self.H):
            state = self.readout(z)  # (B, d)
            z = self.cell(state, z)
            path.append(z)
        return torch.stack(path, dim=1)


class GRUDecoder(nn.Module):
    """A decoder with a hidden state. At each step it reads one latent of the path, and its own last output.

    Args:
        config: gives k, width and d.

    Example:
        >>> GRUDecoder(Config(d=3, k=8))(torch.zeros(5, 4, 8)).shape
        torch.Size([5, 4, 3])
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.start = nn.Linear(config.k, config.width)
        self.cell = nn.GRUCell(config.k + config.d, config.width)
        self.readout = nn.Linear(config.width, config.d)

    def forward(self, path: Tensor) -> Tensor:
        """The forecast from each path: (B, H, k) -> (B, H, d)."""
        hidden = self.start(path[:, 0])  # (B, width)
        state = self.readout(hidden)  # (B, d); it only feeds the first step, and is no part of the forecast
        forecast = []
        for z in path.unbind(1):
            hidden = self.cell(torch.cat([z, state], dim=1), hidden)
            state = self.readout(hidden)
            forecast.append(state)
        return torch.stack(forecast, dim=1)


def ar_gru(config: Config) -> Forecaster:
    """The autoregressive GRU. `compose` cannot make it, since its propagator and its decoder share one read-out.

    Args:
        config: gives d, k, H and dropout.

    Returns:
        The whole model.

    Example:
        >>> model = ar_gru(Config(d=3))
        >>> model.propagator.readout is model.decoder
        True
    """
    readout = nn.Linear(config.k, config.d)
    encoder = GRUEncoder(config)
    propagator = AutoregressiveGRU(config, readout)
    return Forecaster(encoder, propagator, readout, config.dropout)
