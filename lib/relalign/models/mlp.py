"""The MLP family: the window, and the path of latents, as flat vectors."""

from torch import Tensor, nn

from relalign.models.base import Config


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class MLPEncoder(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.net = mlp(c.L * c.d, 2 * c.width, c.k)
        self.scale = c.L**-0.5  # neighbouring states are alike, so the updates of their weights add up

    def forward(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.net(self.scale * past.flatten(1))


class MLPDecoder(nn.Module):
    def __init__(self, c: Config, steps: int | None = None) -> None:
        super().__init__()
        steps = steps or c.H  # how many latents it reads
        self.net, self.H = mlp(steps * c.k, 2 * c.width, c.H * c.d), c.H
        self.scale = steps**-0.5  # as in the encoder

    def forward(self, path: Tensor) -> Tensor:  # (B, steps, k) -> (B, H, d)
        return self.net(self.scale * path.flatten(1)).unflatten(1, (self.H, -1))
