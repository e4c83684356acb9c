"""The MLP family, which treats a window, and a path of latents, as one flat vector."""

from torch import Tensor, nn

from relalign.models.config import Config


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """A multilayer perceptron with two hidden layers.

    Args:
        inputs: the size of its input.
        width: the size of each hidden layer.
        outputs: the size of its output.

    Returns:
        A network that maps (B, inputs) to (B, outputs).

    Example:
        >>> mlp(6, 16, 2)[-1]
        Linear(in_features=16, out_features=2, bias=True)
    """
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.GELU(),
        nn.Linear(width, width),
        nn.GELU(),
        nn.Linear(width, outputs),
    )


class MLPEncoder(nn.Module):
    """Maps the whole window to the latent at once.

    Args:
        config: gives L, d, width and k.

    Example:
        >>> import torch
        >>> MLPEncoder(Config(d=3, L=10, k=8))(torch.zeros(5, 10, 3)).shape
        torch.Size([5, 8])
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.net = mlp(config.L * config.d, 2 * config.width, config.k)
        # Neighbouring states are alike, so the updates of their weights add up. Scaling the input down keeps a step
        # of training from growing with the length of the window.
        self.scale = config.L**-0.5

    def forward(self, past: Tensor) -> Tensor:
        """The latent of each window: (B, L, d) -> (B, k)."""
        flat = past.flatten(1)  # (B, L d)
        return self.net(self.scale * flat)


class MLPDecoder(nn.Module):
    """Maps a whole path of latents to all H states at once.

    Args:
        config: gives k, width, H and d.
        steps: how many latents the path has, if not H.

    Example:
        >>> import torch
        >>> MLPDecoder(Config(d=3, H=4, k=8), steps=1)(torch.zeros(5, 1, 8)).shape
        torch.Size([5, 4, 3])
    """

    def __init__(self, config: Config, steps: int | None = None) -> None:
        super().__init__()
        if steps is None:
            steps = config.H
        self.net = mlp(steps * config.k, 2 * config.width, config.H * config.d)
        self.H = config.H
        self.scale = steps**-0.5  # for the same reason as in the encoder

    def forward(self, path: Tensor) -> Tensor:
        """The forecast from each path: (B, steps, k) -> (B, H, d)."""
        flat = path.flatten(1)  # (B, steps k)
        states = self.net(self.scale * flat)  # (B, H d)
        return states.unflatten(1, (self.H, -1))
