"""The sizes and options that a model is built from, and the checks on them."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from relalign._runtime.limits import check_number, check_size
from relalign.errors import InputError, check_choice

SOLVERS = ("fixed", "euler", "midpoint", "rk4", "bosh3", "dopri5", "dopri8", "adaptive_heun")


@dataclass(frozen=True)
class Config:
    """The sizes and options of one model. Each part reads the fields that it needs.

    Args:
        d: the number of channels of a state.
        L: the number of past states that the model reads.
        H: the number of future states that it forecasts.
        k: the size of the latent. It is also the hidden size of a GRU encoder, and the size of the ESN's reservoir.
        width: the hidden size of MLPs, transformers, the neural ODE's field and GRU decoders.
        layers: the number of blocks in each transformer.
        dropout: the share of latent features that are set to zero in training.
        solver: the neural ODE's integrator: "fixed", or a method of torchdiffeq such as "dopri5".
        fast: whether training may use the fast paths. They are tested against what False computes.
        radius: the spectral radius of the ESN's reservoir.
        leak: the ESN's leak rate.
        ridge: the penalty on the ESN's read-out, per sample.
        own: the hyperparameters that only an added model has. Each can be read like a field.

    Example:
        >>> config = Config(d=3, k=8, own={"beta": 0.1})
        >>> config.k, config.H, config.beta
        (8, 50, 0.1)
    """

    d: int
    L: int = 144
    H: int = 50
    k: int = 32
    width: int = 32
    layers: int = 1
    dropout: float = 0.0
    solver: str = "fixed"
    fast: bool = True
    radius: float = 0.9
    leak: float = 0.5
    ridge: float = 1e-7
    own: dict[str, Any] = field(default_factory=dict, hash=False)

    def __getattr__(self, name: str) -> Any:
        """Python calls this for a name that is no field, so that `config.beta` gives `config.own["beta"]`."""
        hyperparameters = vars(self).get("own", {})  # a config that is being copied or unpickled has no fields yet
        if name not in hyperparameters and name in TUNABLE_IN_TRAINING:
            raise AttributeError(f"{name} is an option of training; give the model's own hyperparameter another name")
        if name not in hyperparameters:
            raise AttributeError(f"the config has no {name!r}; to tune it, name it in add_model's search")
        return hyperparameters[name]


# The fields that a user can set. `d` comes from the data.
OPTIONS = tuple(option.name for option in fields(Config) if option.name not in ("d", "own"))
TUNABLE_IN_TRAINING = ("lr", "batch", "optimizer", "weight_decay", "schedule")  # fields of a Job, not of a Config
# What the sweep can tune for any model. L and H define the task, and `fast` changes only the rounding.
TUNABLE = (*(name for name in OPTIONS if name not in ("L", "H", "fast")), *TUNABLE_IN_TRAINING)


def check_config(config: Config) -> None:
    """Raise an `InputError` that names the first field with an impossible value.

    Args:
        config: the config to check.

    Example:
        >>> check_config(Config(d=3, dropout=2))
        Traceback (most recent call last):
        relalign.errors.InputError: dropout is 2; give a number from 0 to 1
    """
    check_choice("solver", config.solver, SOLVERS)
    for name in ("d", "L", "H", "k", "width", "layers"):
        check_size(name, getattr(config, name))
    check_number("dropout", config.dropout, least=0, most=1)
    check_number("leak", config.leak, least=0, most=1)
    check_number("radius", config.radius, least=0)
    check_number("ridge", config.ridge, least=0)
    if not isinstance(config.fast, bool | np.bool_):
        raise InputError(f"fast is {config.fast!r}; give True or False")
