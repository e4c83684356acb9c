"""What all forecasters share. Shapes: B windows, L past and H future steps, d channels, k latent features."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    """The sizes and options of one model. Each part reads the fields that it needs."""

    d: int
    L: int = 144
    H: int = 50
    k: int = 32  # latent size; also the hidden size of a GRU encoder, and the ESN's reservoir size
    width: int = 32  # hidden size of MLPs, transformers, ODE fields and GRU decoders
    layers: int = 1  # blocks in each transformer
    dropout: float = 0.0  # on the latent, in training
    solver: str = "fixed"  # the neural ODE's: "fixed", or any torchdiffeq method such as "dopri5"
    fast: bool = True  # False trains with the textbook loops, which the fast paths are tested against
    radius: float = 0.9  # the ESN's spectral radius
    leak: float = 0.5  # the ESN's leak rate
    ridge: float = 1e-7  # the ESN's penalty, per sample
    own: dict[str, Any] = field(default_factory=dict, hash=False)  # an added model's hyperparameters, read as c.NAME

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("own", ()):
            raise AttributeError(f"the config has no {name!r}; to tune it, name it in add_model's search")
        return self.own[name]


class Forecaster(nn.Module):
    """forecast = decoder(propagator(encoder(past))). The latent z is the only path through it."""

    def __init__(self, encoder: nn.Module, propagator: nn.Module, decoder: nn.Module, dropout: float = 0) -> None:
        super().__init__()
        self.encoder, self.propagator, self.decoder = encoder, propagator, decoder
        self.dropout = nn.Dropout(dropout)

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.encoder(past)

    def decode(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, k) -> (B, H, d)
        return self.decoder(self.propagator(z))

    def forward(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, H, d)
        return self.decode(self.dropout(self.encode(past)))
