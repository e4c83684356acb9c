"""The transformer family: causal self-attention with learned position embeddings."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from relalign.errors import InputError
from relalign.models.base import Config

HEADS = 2


class Block(nn.Module):
    """One pre-norm block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        if width % HEADS:
            raise InputError(f"width is {width}; a transformer needs a multiple of its {HEADS} heads")
        self.norm, self.query = nn.LayerNorm(width), nn.Linear(width, width)
        self.key_value, self.mix = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:  # (B, T, width) -> (B, T, width)
        h = self.norm(x)
        parts = [self.query(h), *self.key_value(h).chunk(2, -1)]
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class CausalTransformer(nn.Module):
    """(B, T, inputs) -> (B, T, outputs). A single latent, (B, inputs), is added to each of the T positions."""

    def __init__(self, c: Config, T: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.embed, self.position = nn.Linear(inputs, c.width), nn.Parameter(0.1 * torch.randn(T, c.width))
        self.blocks = nn.ModuleList(Block(c.width) for _ in range(c.layers))
        self.project = nn.Linear(c.width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x if x.ndim == 3 else x[:, None]) + self.position
        for block in self.blocks:
            x = block(x)
        return self.project(x)


class TransformerEncoder(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.net = CausalTransformer(c, c.L, c.d, c.k)

    def forward(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        return self.net(past)[:, -1]


def latent_transformer(c: Config) -> nn.Module:  # (B, k) -> (B, H, k)
    return CausalTransformer(c, c.H, c.k, c.k)


def transformer_decoder(c: Config) -> nn.Module:  # (B, H, k) -> (B, H, d)
    return CausalTransformer(c, c.H, c.k, c.d)
