"""The GRU family. Each `forward` is the textbook loop; `unroll` computes the same faster."""

import torch
from torch import Tensor, nn

from relalign.models.base import Config
from relalign.models.scan import unroll


class GRUEncoder(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.gru, self.fast = nn.GRU(c.d, c.k, batch_first=True), c.fast

    def forward(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        if self.fast and not past.is_cuda:  # on a GPU, cuDNN already fuses the loop
            h = past.new_zeros(len(past), self.gru.hidden_size)
            return unroll(self.gru, h, past.shape[1], inputs=past)[:, -1].contiguous()
        return self.gru(past)[1][0]


class LatentGRU(nn.Module):
    """z <- GRU(z), with no input."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.cell, self.H, self.fast = nn.GRUCell(1, c.k), c.H, c.fast

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        if self.fast:
            return unroll(self.cell, z, self.H)
        path, nothing = [], z.new_zeros(len(z), 1)
        for _ in range(self.H):
            z = self.cell(nothing, z)
            path.append(z)
        return torch.stack(path, 1)


class AutoregressiveGRU(nn.Module):
    """z <- GRU(readout(z), z): the input is the model's own decoded output."""

    def __init__(self, c: Config, readout: nn.Linear) -> None:
        super().__init__()
        self.cell, self.readout, self.H, self.fast = nn.GRUCell(c.d, c.k), readout, c.H, c.fast

    def forward(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k)
        if self.fast:
            return unroll(self.cell, z, self.H, feedback=self.readout)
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
        self.readout, self.fast = nn.Linear(c.width, c.d), c.fast

    def forward(self, path: Tensor) -> Tensor:  # (B, H, k) -> (B, H, d)
        h = self.start(path[:, 0])
        if self.fast:
            return self.readout(unroll(self.cell, h, path.shape[1], inputs=path, feedback=self.readout))
        outputs = [self.readout(h)]
        for z in path.unbind(1):
            h = self.cell(torch.cat([z, outputs[-1]], 1), h)
            outputs.append(self.readout(h))
        return torch.stack(outputs[1:], 1)
