"""The transformer family: causal self-attention, with learned position embeddings."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from relalign.errors import InputError
from relalign.models.config import Config

HEADS = 2


class Block(nn.Module):
    """One pre-norm block: x <- x + attention(norm(x)), and then x <- x + mlp(norm(x)).

    Args:
        width: the number of features of a token. The heads share them equally.

    Example:
        >>> Block(width=8)(torch.zeros(5, 10, 8)).shape
        torch.Size([5, 10, 8])
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        if width % HEADS:
            raise InputError(f"width is {width}; a transformer needs a multiple of its {HEADS} heads")
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.mix = nn.Linear(width, width)  # combines the heads
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Let each of T tokens attend to itself and to the earlier ones: (B, T, width) -> (B, T, width)."""
        normed = self.norm(x)
        query = self.query(normed)
        key, value = self.key_value(normed).chunk(2, dim=-1)
        query, key, value = _split_heads(query), _split_heads(key), _split_heads(value)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(_join_heads(attended))
        return x + self.mlp(x)


def _split_heads(x: Tensor) -> Tensor:
    """(B, T, width) -> (B, HEADS, T, width / HEADS)."""
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    """(B, HEADS, T, width / HEADS) -> (B, T, width)."""
    return x.transpose(1, 2).flatten(2)


class CausalTransformer(nn.Module):
    """Maps a sequence to a sequence, where each output depends only on the inputs up to its own position.

    Args:
        config: gives width and layers.
        T: the length of the sequence.
        inputs: the number of features that it reads at each position.
        outputs: the number of features that it writes there.

    Example:
        >>> CausalTransformer(Config(d=3), T=10, inputs=3, outputs=8)(torch.zeros(5, 10, 3)).shape
        torch.Size([5, 10, 8])
    """

    def __init__(self, config: Config, T: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, config.width)
        self.position = nn.Parameter(0.1 * torch.randn(T, config.width))
        self.blocks = nn.ModuleList(Block(config.width) for _ in range(config.layers))
        self.project = nn.Linear(config.width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, inputs) -> (B, T, outputs). A single latent, (B, inputs), is given to each of the T positions."""
        if x.ndim != 3:
            x = x[:, None]  # (B, 1, inputs), which broadcasts against the positions
        x = self.embed(x) + self.position  # (B, T, width)
        for block in self.blocks:
            x = block(x)
        return self.project(x)


class TransformerEncoder(nn.Module):
    """The latent is the output at the last position, the only one that sees the whole window.

    Args:
        config: gives L, d, width, layers and k.

    Example:
        >>> TransformerEncoder(Config(d=3, L=10, k=8))(torch.zeros(5, 10, 3)).shape
        torch.Size([5, 8])
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.net = CausalTransformer(config, T=config.L, inputs=config.d, outputs=config.k)

    def forward(self, past: Tensor) -> Tensor:
        """The latent of each window: (B, L, d) -> (B, k)."""
        outputs = self.net(past)  # (B, L, k)
        return outputs[:, -1]


def latent_transformer(config: Config) -> CausalTransformer:
    """The transformer's own propagator. Its H positions all get the same latent, and differ by their embeddings.

    Args:
        config: gives H, k, width and layers.

    Returns:
        A part that maps (B, k) to (B, H, k).

    Example:
        >>> latent_transformer(Config(d=3, H=4, k=8))(torch.zeros(5, 8)).shape
        torch.Size([5, 4, 8])
    """
    return CausalTransformer(config, T=config.H, inputs=config.k, outputs=config.k)


def transformer_decoder(config: Config) -> CausalTransformer:
    """A decoder that reads each state from the path of latents up to that step.

    Args:
        config: gives H, k, width, layers and d.

    Returns:
        A part that maps (B, H, k) to (B, H, d).

    Example:
        >>> transformer_decoder(Config(d=3, H=4, k=8))(torch.zeros(5, 4, 8)).shape
        torch.Size([5, 4, 3])
    """
    return CausalTransformer(config, T=config.H, inputs=config.k, outputs=config.d)
