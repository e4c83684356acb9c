"""What ten of the eleven forecasters share: three parts in a row, with the latent z after the first."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from relalign.models.config import Config

# A model is a torch module with a method `encode`, and perhaps `decode`, `loss` or `fit`. Python's types cannot say so.
Model = Any
Builder = Callable[[Config], Model]  # a class or a function that makes a whole model, or one part


class Forecaster(nn.Module):
    """forecast = decoder(propagator(encoder(past))). All that it knows of the past must pass through the latent z.

    Args:
        encoder: maps a window (B, L, d) to its latent (B, k).
        propagator: maps the latent to a path of latents (B, H, k).
        decoder: maps that path to the forecast (B, H, d).
        dropout: the share of latent features that are set to zero in training.

    Example:
        >>> import torch
        >>> model = Forecaster(nn.Flatten(), nn.Unflatten(1, (1, 6)), nn.Linear(6, 3))
        >>> past = torch.zeros(5, 2, 3)
        >>> model.encode(past).shape, model(past).shape
        (torch.Size([5, 6]), torch.Size([5, 1, 3]))
    """

    def __init__(self, encoder: nn.Module, propagator: nn.Module, decoder: nn.Module, dropout: float = 0) -> None:
        super().__init__()
        self.encoder = encoder
        self.propagator = propagator
        self.decoder = decoder
        self.dropout = nn.Dropout(dropout)

    def encode(self, past: Tensor) -> Tensor:
        """The latent of each window: (B, L, d) -> (B, k). This is what the study compares."""
        return self.encoder(past)

    def decode(self, z: Tensor) -> Tensor:
        """The forecast from each latent: (B, k) -> (B, H, d)."""
        path = self.propagator(z)  # (B, H, k)
        return self.decoder(path)

    def forward(self, past: Tensor) -> Tensor:
        """The forecast from each window: (B, L, d) -> (B, H, d)."""
        z = self.encode(past)
        return self.decode(self.dropout(z))


def compose(encoder: Builder, propagator: Builder, decoder: Builder) -> Builder:
    """Describe a model by its three parts. Nothing is built until the sizes are known.

    Args:
        encoder: makes the encoder from a config.
        propagator: makes the propagator from a config.
        decoder: makes the decoder from a config.

    Returns:
        A function that makes a `Forecaster` from a config.

    Example:
        >>> from relalign.models.mlp import MLPEncoder
        >>> from relalign.models.propagators import Koopman
        >>> builder = compose(MLPEncoder, Koopman, readout)
        >>> builder(Config(d=3, k=8)).decoder
        Linear(in_features=8, out_features=3, bias=True)
    """
    return partial(_assemble, encoder, propagator, decoder)


def _assemble(encoder: Builder, propagator: Builder, decoder: Builder, config: Config) -> Forecaster:
    return Forecaster(encoder(config), propagator(config), decoder(config), config.dropout)


def readout(config: Config) -> nn.Linear:
    """The simplest decoder: one linear map from each latent of a path to a state.

    Args:
        config: gives k and d.

    Returns:
        A layer that maps (B, H, k) to (B, H, d).

    Example:
        >>> readout(Config(d=3, k=8))
        Linear(in_features=8, out_features=3, bias=True)
    """
    return nn.Linear(config.k, config.d)
