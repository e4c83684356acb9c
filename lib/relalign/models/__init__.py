"""The eleven forecasters, as a table of builders, and the way to add a twelfth."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from relalign._runtime.limits import check_number, check_size
from relalign._runtime.seeds import seeded
from relalign._runtime.unread_options import names_read, refuse_unread, use_once
from relalign.errors import InputError, blame, check_choice, check_new_name, enough_memory
from relalign.models.base import Config, Forecaster
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import SOLVERS, Identity, Koopman, NeuralODE
from relalign.models.recurrent import GRUDecoder, GRUEncoder, LatentGRU, ar_gru
from relalign.models.shapes import check_shapes as check_shapes
from relalign.models.transformer import TransformerEncoder, latent_transformer, transformer_decoder

Builder = Callable[[Config], Any]  # makes a torch module: a whole model, or one part


def compose(encoder: Builder, propagator: Builder, decoder: Builder) -> Builder:
    """A model of three parts, which map (B, L, d) to (B, k) to (B, H, k) to (B, H, d)."""
    return partial(_assemble, encoder, propagator, decoder)


def _assemble(encoder: Builder, propagator: Builder, decoder: Builder, c: Config) -> Forecaster:
    return Forecaster(encoder(c), propagator(c), decoder(c), c.dropout)


def readout(c: Config) -> nn.Linear:
    return nn.Linear(c.k, c.d)


PAPER_MODELS: dict[str, Builder] = {
    "mlp": compose(MLPEncoder, Identity, partial(MLPDecoder, steps=1)),
    "koopman_mlp": compose(MLPEncoder, Koopman, MLPDecoder),
    "node_mlp": compose(MLPEncoder, NeuralODE, MLPDecoder),
    "gru": compose(GRUEncoder, LatentGRU, readout),
    "ar_gru": ar_gru,
    "koopman_gru": compose(GRUEncoder, Koopman, GRUDecoder),
    "node_gru": compose(GRUEncoder, NeuralODE, GRUDecoder),
    "transformer": compose(TransformerEncoder, latent_transformer, readout),
    "koopman_transformer": compose(TransformerEncoder, Koopman, transformer_decoder),
    "node_transformer": compose(TransformerEncoder, NeuralODE, transformer_decoder),
    "esn": ESN,
}
BUILT_IN = tuple(PAPER_MODELS)
MODELS = dict(PAPER_MODELS)  # in a study, the table of notebook 02 takes over
FAMILIES = {name: name.split("_")[-1] for name in BUILT_IN}
SEARCHES: dict[str, dict[str, list]] = {}  # the hyperparameters that an added model brings, with their values
ORIGINS: dict[str, str] = {}  # the file or cell that added a model
OPTIONS = tuple(field.name for field in fields(Config) if field.name not in ("d", "own"))
TUNABLE = (*(name for name in OPTIONS if name not in ("L", "H", "fast")), "lr", "batch")
TAKEN = (  # settings and columns that a hyperparameter would clash with
    "d L H fast own data model config seed steps_per_epoch max_epochs patience windows anchors builder loss error "
    "system epochs best_epoch diverged trial choices run profile max_steps method reference device"
)


def family(model: str) -> str:
    """One of mlp, gru, transformer and esn. An added model is a family of its own, unless it has joined one."""
    return FAMILIES.get(model, model)


def own_defaults(name: str) -> dict[str, Any]:
    """The first value of each hyperparameter that only this model has."""
    return {key: values[0] for key, values in SEARCHES.get(name, {}).items() if key not in TUNABLE}


def configure(name: str, d: int, **options: Any) -> Config:
    """The checked config of a model. `options` are fields of `Config`, or the model's own hyperparameters."""
    check_choice("model", name, MODELS)
    own = own_defaults(name)
    for option in options:
        check_choice("model option", option, [*OPTIONS, *own])
    own = {key: options.pop(key, default) for key, default in own.items()}
    first = {key: values[0] for key, values in SEARCHES.get(name, {}).items() if key in OPTIONS}
    config = Config(d, **({"k": 200} if name == "esn" else first) | options, own=own)
    check_config(config)
    return config


def check_config(config: Config) -> None:
    check_choice("solver", config.solver, SOLVERS)
    for size in ("d", "L", "H", "k", "width", "layers"):
        check_size(size, getattr(config, size))
    for share in ("dropout", "leak"):
        check_number(share, getattr(config, share), least=0, most=1)
    for amount in ("radius", "ridge"):
        check_number(amount, getattr(config, amount), least=0)
    if not isinstance(config.fast, bool | np.bool_):
        raise InputError(f"fast is {config.fast!r}; give True or False")


def build(name: str, builder: Builder, config: Config, seed: int) -> Any:
    """The name joins the seed: a family would otherwise start from one encoder, and align for that reason."""
    with seeded(zlib.crc32(f"{name} {seed}".encode())):
        return builder(config)


def make_model(name: str, d: int, L: int = 144, H: int = 50, seed: int = 0, **options: Any) -> Any:
    """An untrained torch module. `options` are fields of `Config` that the model reads, such as k, width or dropout."""
    config = configure(name, d, L=L, H=H, **options)

    def build_from(c: Config) -> Any:
        return build(name, MODELS[name], c, seed)

    def build_and_use(c: Config) -> None:
        past, future = torch.randn(64, L + H, d, generator=torch.Generator().manual_seed(0)).split([L, H], 1)
        with blame(f"{name}, tried on random windows to see which options it reads,"):
            use_once(build_from(c), past, future)

    with enough_memory("lower k, width, layers, L or H"):
        given = options.keys() & set(OPTIONS)
        if given and not given <= names_read(config, build_from):
            refuse_unread(name, config, options, names_read(config, build_and_use))
        return build_from(config)


def add_model(
    name: str,
    model: Builder | None = None,
    *,
    like: str | None = None,
    encoder: Builder | None = None,
    propagator: Builder | None = None,
    decoder: Builder | None = None,
    search: Mapping[str, Iterable] | None = None,
    family: str | None = None,
) -> None:
    """Add a whole model, or a copy of the model `like` with some parts replaced. Each is made from the config `c`.

    model: a class with `encode`, (B, L, d) to (B, k), and `forward`, (B, L, d) to (B, H, d). If it has
        `loss(past, future)`, it trains on that.
    encoder, propagator, decoder: map (B, L, d) to (B, k) to (B, H, k) to (B, H, d).
    search: values for the sweep to try, such as {"beta": [0, 0.1]}, read as `c.beta`. The first is the default.
        Naming k, width or lr replaces their usual values.
    family: a family to join, such as "gru"; otherwise the model stands alone.
    """
    check_new_name("model", name, BUILT_IN)
    given = {"encoder": encoder, "propagator": propagator, "decoder": decoder, "model": model}
    parts = {role: part for role, part in given.items() if part is not None}
    for role, part in parts.items():
        if isinstance(part, nn.Module) or not callable(part):
            kind = "module" if isinstance(part, nn.Module) else type(part).__name__
            raise InputError(f"{name}: the {role} is a {kind}; give its class, or a function of the config")
    if (model is None) == (like is None) or model is not None and len(parts) > 1:
        raise InputError(f"{name}: give either a whole model's class, or like= with the parts to replace")
    if family is not None:
        check_choice("family", family, list(dict.fromkeys([*FAMILIES.values(), name])))
    tuned = {key: _values(name, key, values) for key, values in (search or {}).items()}
    if model is None:
        check_choice("model to start from", like, [other for other in MODELS if other != "esn"])
        model, tuned = partial(_replace_parts, MODELS[str(like)], parts), SEARCHES.get(str(like), {}) | tuned
    MODELS[name], SEARCHES[name], FAMILIES[name] = model, tuned, family or name
    ORIGINS[name] = Path(inspect.stack(0)[1].frame.f_globals.get("__file__", "")).name


def _replace_parts(base: Builder, parts: dict[str, Builder], c: Config) -> Forecaster:
    model = base(c)
    for role, part in parts.items():
        if not hasattr(model, role):
            raise InputError(f"{type(model).__name__} has no {role} to replace; add a whole model instead")
        setattr(model, role, part(c))
    return model


def _values(name: str, key: str, values: Any) -> list:
    if not str(key).isidentifier() or key in TAKEN.split() or key.endswith("_mse") or key.startswith("alignment"):
        raise InputError(f"{name}: {key!r} cannot name a hyperparameter; choose another name")
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    listed = [value.item() if isinstance(value, np.generic) else value for value in listed]
    if not listed or not all(isinstance(value, bool | int | float | str | None) for value in listed):
        raise InputError(f"{name}: the search for {key} is {values!r}; give a list of numbers or words")
    return listed
