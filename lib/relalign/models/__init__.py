"""The eleven forecasters, as a table of builders, and the way to add a twelfth."""

import zlib
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import nn

from relalign.errors import InputError, check_choice, check_new_name
from relalign.models.base import Config, Forecaster
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import SOLVERS, Identity, Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import HEADS, CausalTransformer, TransformerEncoder

Builder = Callable[[Config], Any]  # makes a torch module: a whole model, or one part


def compose(encoder: Builder, propagator: Builder, decoder: Builder, c: Config) -> Forecaster:
    return Forecaster(encoder(c), propagator(c), decoder(c), c.dropout)


def ar_gru(c: Config) -> Forecaster:
    shared = readout(c)
    return Forecaster(GRUEncoder(c), AutoregressiveGRU(c, shared), shared, c.dropout)


def readout(c: Config) -> nn.Linear:
    return nn.Linear(c.k, c.d)


def mlp_decoder(c: Config) -> nn.Module:
    return MLPDecoder(c, steps=c.H)


def transformer_decoder(c: Config) -> nn.Module:
    return CausalTransformer(c, c.H, c.k, c.d)


MODELS: dict[str, Builder] = {
    "mlp": partial(compose, MLPEncoder, lambda c: Identity(), lambda c: MLPDecoder(c, steps=1)),
    "koopman_mlp": partial(compose, MLPEncoder, Koopman, mlp_decoder),
    "node_mlp": partial(compose, MLPEncoder, NeuralODE, mlp_decoder),
    "gru": partial(compose, GRUEncoder, LatentGRU, readout),
    "ar_gru": ar_gru,
    "koopman_gru": partial(compose, GRUEncoder, Koopman, GRUDecoder),
    "node_gru": partial(compose, GRUEncoder, NeuralODE, GRUDecoder),
    "transformer": partial(compose, TransformerEncoder, lambda c: CausalTransformer(c, c.H, c.k, c.k), readout),
    "koopman_transformer": partial(compose, TransformerEncoder, Koopman, transformer_decoder),
    "node_transformer": partial(compose, TransformerEncoder, NeuralODE, transformer_decoder),
    "esn": ESN,
}
BUILT_IN = tuple(MODELS)


def family(model: str) -> str:
    """ "mlp", "gru", "transformer" or "esn"; and "other" for an added model."""
    return model.split("_")[-1] if model in BUILT_IN else "other"


def build(name: str, builder: Builder, config: Config, seed: int) -> Any:
    """The name joins the seed: a family would otherwise start from one encoder, and align for that reason."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{name} {seed}".encode()))
        return builder(config)


def make_model(name: str, d: int, L: int = 144, H: int = 50, seed: int = 0, **options: Any) -> Any:
    """An untrained torch module. `options` are fields of `Config`, such as k, width, dropout or solver."""
    check_choice("model", name, MODELS)
    for option in options:
        check_choice("model option", option, [field.name for field in fields(Config)])
    if name == "esn":
        options.setdefault("k", 200)
    config = Config(d, L, H, **options)
    check_choice("solver", config.solver, SOLVERS)
    for size in ("d", "L", "H", "k", "width", "layers"):
        if not getattr(config, size) >= 1:
            raise InputError(f"{size} is {getattr(config, size)}; give a whole number of 1 or more")
    if family(name) == "transformer" and config.width % HEADS:
        raise InputError(f"width is {config.width}; a transformer needs a multiple of its {HEADS} heads")
    return build(name, MODELS[name], config, seed)


def add_model(
    name: str,
    *,
    like: str,
    encoder: Builder | None = None,
    propagator: Builder | None = None,
    decoder: Builder | None = None,
) -> None:
    """Add a copy of the model `like` with some parts replaced. Each part is made by calling `part(config)`.

    An encoder maps (B, L, d) to (B, k), a propagator (B, k) to (B, H, k), a decoder (B, H, k) to (B, H, d).
    """
    check_new_name("model", name, BUILT_IN)
    check_choice("model to start from", like, [model for model in MODELS if model != "esn"])
    base, parts = MODELS[like], {"encoder": encoder, "propagator": propagator, "decoder": decoder}
    for role, part in parts.items():
        if isinstance(part, nn.Module):
            raise InputError(f"{name}: the {role} is a module; give its class, or a function of the config")

    def builder(c: Config) -> Forecaster:
        model = base(c)
        for role, part in parts.items():
            if part is not None:
                setattr(model, role, part(c))
        return model

    MODELS[name] = builder


def check_shapes(name: str, config: Config) -> None:
    """Pass two windows through a new model, so that a part that does not fit is named before any training."""
    model, x = build(name, MODELS[name], config, 0).eval(), torch.zeros(2, config.L, config.d)
    if not isinstance(model, Forecaster):
        return
    expected = {"encoder": (2, config.k), "propagator": None, "decoder": (2, config.H, config.d)}
    advice = 'parts map (B, L, d) -> (B, k) -> (B, H, k) -> (B, H, d), and only like="mlp" has H = 1 inside'
    for role, shape in expected.items():
        try:
            x = getattr(model, role)(x)
        except RuntimeError as error:
            raise InputError(f"{name}: the {role} fails on {tuple(x.shape)} ({error}); {advice}") from error
        if not isinstance(x, torch.Tensor) or shape not in (None, x.shape):
            found = tuple(x.shape) if isinstance(x, torch.Tensor) else type(x).__name__
            raise InputError(f"{name}: the {role} returns {found}, not {shape or 'a tensor'}; {advice}")
