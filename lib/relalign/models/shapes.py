"""Trying a model on one batch, so that a part that does not fit is named in one line before any training."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from relalign.errors import InputError, blame
from relalign.models.base import Forecaster

SHAPES_OF_PARTS = 'parts map (B, L, d) -> (B, k) -> (B, H, k) -> (B, H, d), and only like="mlp" has H = 1 inside'
SHAPES_OF_A_MODEL = "encode maps (B, L, d) to (B, k), and forward maps it to (B, H, d)"


@torch.no_grad()
def check_shapes(name: str, model: nn.Module, past: Tensor, future: Tensor) -> None:
    """Run a model on one batch, and raise an `InputError` that names the first part that fails or does not fit.

    Args:
        name: what the message calls the model.
        model: the model to try. It is left in evaluation mode.
        past: (B, L, d) windows.
        future: (B, H, d), the shape that the forecast must have.

    Example:
        >>> from relalign.models import make_model
        >>> model = make_model("gru", d=3, L=8, H=4)
        >>> past, future = torch.zeros(5, 8, 3), torch.zeros(5, 4, 3)
        >>> check_shapes("gru", model, past, future)
        >>> model.decoder = nn.Linear(32, 2)
        >>> check_shapes("gru", model, past, future)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        relalign.errors.InputError: gru: the decoder returns (5, 4, 2), not (5, 4, 3); parts map ...
    """
    encode = getattr(model, "encode", None)
    if not isinstance(model, nn.Module) or not callable(encode):
        raise InputError(f"{name}: a model is a torch module with the methods encode and forward; {SHAPES_OF_A_MODEL}")
    model.eval()
    latent_shape = (len(past), "k")
    forecast_shape = tuple(future.shape)

    if type(model) is Forecaster:
        z = _call(f"{name}: the encoder", model.encoder, past, latent_shape, SHAPES_OF_PARTS)
        path = _call(f"{name}: the propagator", model.propagator, z, None, SHAPES_OF_PARTS)
        _call(f"{name}: the decoder", model.decoder, path, forecast_shape, SHAPES_OF_PARTS)
    _call(f"{name}: encode", encode, past, latent_shape, SHAPES_OF_A_MODEL)
    _call(f"{name}: forward", model, past, forecast_shape, SHAPES_OF_A_MODEL)


def _call(
    what: str, function: Callable[[Tensor], object], x: Tensor, shape: tuple[int | str, ...] | None, advice: str
) -> Tensor:
    """`function(x)`, which must be a tensor. A letter in `shape` stands for any size, and None for any shape."""
    with blame(f"{what}, given {tuple(x.shape)},", advice):
        result = function(x)

    expected = "a tensor" if shape is None else f"({', '.join(map(str, shape))})"
    if not isinstance(result, Tensor):
        raise InputError(f"{what} returns a {type(result).__name__}, not {expected}; {advice}")
    if shape is not None and not _has_shape(result, shape):
        raise InputError(f"{what} returns {tuple(result.shape)}, not {expected}; {advice}")
    return result


def _has_shape(x: Tensor, shape: tuple[int | str, ...]) -> bool:
    if x.ndim != len(shape):
        return False
    return all(isinstance(expected, str) or size == expected for size, expected in zip(x.shape, shape, strict=True))
