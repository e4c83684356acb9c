"""The GRU family."""

import torch
from torch import Tensor, nn

from relalign.models.base import Config, Forecaster


class GRUEncoder(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.gru = nn.GRU(c.d, c.k, batch_first=True)

    def forward(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.gru(past)[1][0]


class LatentGRU(nn.Module):
    """z <- GRU(z), with no input."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.cell, self.H = nn.GRUCell(1, c.k), c.H

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        path, nothing = [], z.new_zeros(len(z), 1)
        for _ in range(self.H):
            z = self.cell(nothing, z)
            path.append(z)
        return torch.stack(path, 1)


class AutoregressiveGRU(nn.Module):
    """z <- GRU(readout(z), z): the input is the model's own decoded output."""

    def __init__(self, c: Config, readout: nn.Module) -> None:
        super().__init__()
        self.cell, self.readout, self.H = nn.GRUCell(c.d, c.k), readout, c.H

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        path = []
        for _ in range(self.H):
            z = self.cell(self.readout(z), z)
            path.append(z)
        return torch.stack(path, 1)


class GRUDecoder(nn.Module):
    """An autoregressive GRU that also reads one propagated latent at each step."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.start, self.cell = nn.Linear(c.k, c.width), nn.GRUCell(c.k + c.d, c.width)
        self.readout = nn.Linear(c.width, c.d)

    def forward(self, path: Tensor) -> Tensor:  # (B, H, k) -> (B, H, d)
        h = self.start(path[:, 0])
        outputs = [self.readout(h)]
        for z in path.unbind(1):
            h = self.cell(torch.cat([z, outputs[-1]], 1), h)
            outputs.append(self.readout(h))
        return torch.stack(outputs[1:], 1)


def ar_gru(c: Config) -> Forecaster:
    """Its propagator and its decoder share one read-out."""
    readout = nn.Linear(c.k, c.d)
    return Forecaster(GRUEncoder(c), AutoregressiveGRU(c, readout), readout, c.dropout)
