"""Models by name: `make_model` builds one, and `add_model` adds a name."""

import inspect
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from relalign._runtime.seeds import seeded
from relalign._runtime.unread_options import names_read, refuse_unread, use_once
from relalign.errors import InputError, blame, check_choice, check_new_name, enough_memory
from relalign.models.base import Builder, Model
from relalign.models.config import OPTIONS, TUNABLE, Config, check_config
from relalign.models.paper import BUILT_IN, PAPER_MODELS

Hyperparameter = bool | int | float | str | None

# What is known of each model, by its name. In a study, the table of notebook 02 takes over the entries of MODELS.
MODELS: dict[str, Builder] = dict(PAPER_MODELS)
FAMILIES: dict[str, str] = {name: name.split("_")[-1] for name in BUILT_IN}
SEARCHES: dict[str, dict[str, list]] = {}  # the hyperparameters that an added model brings, with their values
ORIGINS: dict[str, str] = {}  # the file that added a model, so that a saved run can say what to import

ESN_RESERVOIR_SIZE = 200  # its default k, since a reservoir needs far more units than a trained latent
# The settings, and the columns of result tables, that a hyperparameter of the same name would clash with.
RESERVED_NAMES = {
    "d", "L", "H", "fast", "own", "data", "model", "config", "seed", "steps_per_epoch", "max_epochs", "patience",
    "windows", "anchors", "builder", "loss", "error", "system", "epochs", "best_epoch", "diverged", "trial", "choices",
    "run", "profile", "max_steps", "method", "reference", "device",
}  # fmt: skip


def make_model(name: str, d: int, L: int = 144, H: int = 50, seed: int = 0, **options: Hyperparameter) -> Model:
    """Build an untrained model.

    Args:
        name: one of the paper's models, such as "koopman_gru", or one from `add_model`.
        d: the number of channels of a state.
        L: the number of past states that the model reads.
        H: the number of future states that it forecasts.
        seed: fixes the random weights.
        **options: other fields of `Config`, such as k, width or dropout, or an added model's hyperparameters. A field
            that the model never reads is refused.

    Returns:
        A torch module. For windows `past` of shape (B, L, d), `model(past)` is the forecast (B, H, d), and
        `model.encode(past)` is the latent (B, k).

    Example:
        >>> model = make_model("koopman_gru", d=3, L=10, H=4, k=8)
        >>> past = torch.zeros(5, 10, 3)
        >>> model.encode(past).shape, model(past).shape
        (torch.Size([5, 8]), torch.Size([5, 4, 3]))
    """
    config = configure(name, d, L=L, H=H, **options)
    with enough_memory("lower k, width, layers, L or H"):
        _check_options_are_read(name, config, options, seed)
        return _build_or_explain(name, config, seed)


def _build_or_explain(name: str, config: Config, seed: int) -> Model:
    """Build a registered model. A failure in a user's class becomes one line that names the model."""
    with blame(f"{name}: building it from the config", "its class takes one argument, the config"):
        return build(name, MODELS[name], config, seed)


def _check_options_are_read(name: str, config: Config, options: Mapping[str, Hyperparameter], seed: int) -> None:
    """Refuse a field of `Config` that was given and would change nothing."""

    def build_only(watched: Config) -> None:
        _build_or_explain(name, watched, seed)

    def build_and_use(watched: Config) -> None:
        generator = torch.Generator().manual_seed(0)
        windows = torch.randn(64, config.L + config.H, config.d, generator=generator)
        past, future = windows.split([config.L, config.H], dim=1)
        model = _build_or_explain(name, watched, seed)
        with blame(f"{name}, tried on random windows to see which options it reads,"):
            use_once(model, past, future)

    chosen_fields = options.keys() & set(OPTIONS)
    if not chosen_fields:
        return
    if chosen_fields <= names_read(config, build_only):  # most models read all their options as they are built
        return
    refuse_unread(name, config, options, names_read(config, build_and_use))


def configure(name: str, d: int, **options: Hyperparameter) -> Config:
    """Make and check the config of a model, with that model's defaults.

    Args:
        name: a registered model.
        d: the number of channels of a state.
        **options: fields of `Config`, or the model's own hyperparameters.

    Returns:
        The config.

    Example:
        >>> configure("gru", d=3).k, configure("esn", d=3).k, configure("esn", d=3, k=50).k
        (32, 200, 50)
    """
    check_choice("model", name, MODELS)
    hyperparameters = own_defaults(name)
    for option in options:
        check_choice("model option", option, [*OPTIONS, *hyperparameters])

    fields = {option: values[0] for option, values in SEARCHES.get(name, {}).items() if option in OPTIONS}
    if name == "esn":
        fields["k"] = ESN_RESERVOIR_SIZE
    for option, value in options.items():
        if option in hyperparameters:
            hyperparameters[option] = value
        else:
            fields[option] = value

    config = Config(d, own=hyperparameters, **fields)
    check_config(config)
    return config


def build(name: str, builder: Builder, config: Config, seed: int) -> Model:
    """Call a builder with the random generators seeded, and leave them as they were.

    Args:
        name: the model's name, which joins the seed. All models of a family would otherwise start from the same
            encoder, and align for that reason alone.
        builder: makes the model from the config.
        config: its sizes and options.
        seed: the run's seed.

    Returns:
        The untrained model.

    Example:
        >>> from relalign.models import readout
        >>> first, again, other = (build(name, readout, Config(d=3), seed=0) for name in ("a", "a", "b"))
        >>> torch.equal(first.weight, again.weight), torch.equal(first.weight, other.weight)
        (True, False)
    """
    with seeded(zlib.crc32(f"{name} {seed}".encode())):
        return builder(config)


def family(model: str) -> str:
    """The family of a model, by which figures and claims group it.

    Args:
        model: a model's name.

    Returns:
        "mlp", "gru", "transformer" or "esn". An added model is a family of its own, unless it has joined one.

    Example:
        >>> family("koopman_gru"), family("lstm")
        ('gru', 'lstm')
    """
    return FAMILIES.get(model, model)


def own_defaults(name: str) -> dict[str, Any]:
    """The hyperparameters that only this model has, which go into `Config.own`.

    Args:
        name: a model's name.

    Returns:
        The first value of each, by its name.

    Example:
        >>> add_model("mine", like="gru", search={"beta": [0.1, 1.0], "k": [8, 16]})
        >>> own_defaults("mine")
        {'beta': 0.1}
    """
    search = SEARCHES.get(name, {})
    return {option: values[0] for option, values in search.items() if option not in TUNABLE}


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
    """Add a whole model, or a copy of another model with some parts replaced.

    A model or a part is given as its class, or as a function, that takes a `Config` and returns a torch module.

    Args:
        name: what `make_model`, `ra.train` and `-p models` will call it.
        model: a whole model, with `encode`, (B, L, d) -> (B, k), and `forward`, (B, L, d) -> (B, H, d). If it has a
            method `loss(past, future)`, it trains on that.
        like: in place of `model`, the name of the model to copy.
        encoder: replaces the copy's encoder, (B, L, d) -> (B, k).
        propagator: replaces its propagator, (B, k) -> (B, H, k).
        decoder: replaces its decoder, (B, H, k) -> (B, H, d).
        search: values for the sweep to try, such as {"beta": [0, 0.1]}, which the model reads as `config.beta`. The
            first is the default. Naming k, width or lr replaces their usual values.
        family: a family to join, such as "gru". Otherwise the model stands alone.

    Example:
        >>> add_model("linear_gru", like="koopman_gru", decoder=lambda config: nn.Linear(config.k, config.d))
        >>> make_model("linear_gru", d=3).decoder
        Linear(in_features=32, out_features=3, bias=True)
    """
    check_new_name("model", name, BUILT_IN)
    roles = {"encoder": encoder, "propagator": propagator, "decoder": decoder}
    parts = {role: builder for role, builder in roles.items() if builder is not None}
    for role, builder in parts.items():
        _check_builder(name, role, builder)
    if model is not None:
        _check_builder(name, "model", model)
    if family is not None:
        known_families = dict.fromkeys([*FAMILIES.values(), name])
        check_choice("family", family, known_families)
    values_to_try = {option: _checked_values(name, option, values) for option, values in (search or {}).items()}

    if model is not None and like is None and not parts:
        MODELS[name] = model
        SEARCHES[name] = values_to_try
    elif model is None and like is not None:
        check_choice("model to start from", like, [other for other in MODELS if other != "esn"])
        MODELS[name] = partial(_replace_parts, MODELS[like], parts)
        SEARCHES[name] = SEARCHES.get(like, {}) | values_to_try
    else:
        raise InputError(f"{name}: give either a whole model's class, or like= with the parts to replace")
    FAMILIES[name] = family or name
    caller = inspect.stack(context=0)[1].frame
    ORIGINS[name] = Path(caller.f_globals.get("__file__", "")).name


def _check_builder(name: str, role: str, builder: object) -> None:
    """Each run needs fresh weights of its own sizes, so a module that is already built will not do."""
    if isinstance(builder, nn.Module) or not callable(builder):
        kind = "module" if isinstance(builder, nn.Module) else type(builder).__name__
        raise InputError(f"{name}: the {role} is a {kind}; give its class, or a function of the config")


def _replace_parts(original: Builder, parts: dict[str, Builder], config: Config) -> nn.Module:
    """Build the original model, and then put the new parts in the place of its own."""
    model = original(config)
    for role, builder in parts.items():
        if not hasattr(model, role):
            raise InputError(f"{type(model).__name__} has no {role} to replace; add a whole model instead")
        setattr(model, role, builder(config))
    return model


def _checked_values(name: str, option: str, values: object) -> list[Hyperparameter]:
    """The values of one hyperparameter of a search, as plain Python values that a table and a saved run can hold."""
    is_word = isinstance(option, str) and option.isidentifier()
    if not is_word or option in RESERVED_NAMES or option.endswith("_mse") or option.startswith("alignment"):
        raise InputError(f"{name}: {option!r} cannot name a hyperparameter; choose another name")

    plain_values = []
    if isinstance(values, Iterable) and not isinstance(values, str):
        plain_values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not plain_values or not all(isinstance(value, Hyperparameter) for value in plain_values):
        raise InputError(f"{name}: the search for {option} is {values!r}; give a list of numbers or words")
    return plain_values
