"""The settings of a study, the three profiles, and the checks that refuse bad ones before any training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from relalign.data.systems import PAPER_SYSTEMS
from relalign.errors import InputError, check_choice
from relalign.models import BUILT_IN, SOLVERS


@dataclass(frozen=True)
class Settings:
    """The defaults are the `paper` profile. Every field can be set with `-p NAME VALUE`."""

    systems: tuple[str, ...] = tuple(system.__name__ for system in PAPER_SYSTEMS)
    models: tuple[str, ...] = BUILT_IN
    seeds: int = 5
    L: int = 144
    H: int = 50
    windows: int = 1000  # test windows on which models are compared
    anchors: int = 80
    batch: int = 256
    steps_per_epoch: int = 24  # at this batch size, one pass over the windows of 20 trajectories
    max_epochs: int = 60
    patience: int = 20
    trials: int = 8  # of the sweep, per system and model; the ESN gets twice as many
    trial_share: float = 0.25  # the length of a trial, as a share of a final run
    width: int = 64  # the size around which the sweep searches
    layers: int = 2
    solver: str = "fixed"
    plugins: tuple[str, ...] = ()  # Python files that add systems or models
    device: str = "auto"
    workers: int = 0  # 0 is one per core, or per GPU
    scheduler: str = ""
    checkpoint_seconds: float = 15.0


MACHINE = ("device", "workers", "scheduler", "checkpoint_seconds")  # where and how it runs, not what
PAPER = Settings()
QUICK = replace(PAPER, seeds=2, L=32, batch=32, steps_per_epoch=64, max_epochs=8, trials=4, width=32, layers=1)
SMOKE = replace(
    QUICK, systems=("lorenz", "logistic_map"), L=8, H=10, windows=200, anchors=20, batch=16, steps_per_epoch=8,
    max_epochs=2, trials=2, width=8, workers=1,
)  # fmt: skip
PROFILES = {"smoke": SMOKE, "quick": QUICK, "paper": PAPER}


def resolve(profile: str, changes: Mapping[str, Any]) -> Settings:
    """A profile with some settings changed. Values may be text, as the command line gives them."""
    check_choice("profile", profile, PROFILES)
    for name in changes:
        check_choice("parameter", name, [field.name for field in fields(Settings)])
    s = replace(PROFILES[profile], **{name: _convert(name, value) for name, value in changes.items()})
    check_choice("device", s.device, ("auto", "cpu", "cuda"))
    check_choice("solver", s.solver, SOLVERS)
    if s.width % 8:
        raise InputError(f"width is {s.width}; choose a multiple of 8")
    if s.device == "cuda" and not s.scheduler and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU; choose from auto, cpu")
    if s.device == "auto":
        s = replace(s, device="cuda" if torch.cuda.is_available() else "cpu")
    return s


def _convert(name: str, value: Any) -> Any:
    kind = type(getattr(PAPER, name))
    if kind is tuple:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        names = tuple(dict.fromkeys(filter(None, (str(item).strip() for item in items))))
        if not names and name != "plugins":
            raise InputError(f"{name} is empty; give one or more names, separated by commas")
        return names
    if kind is str:
        return str(value)
    lowest = 0 if name == "workers" else 2 if name == "windows" else 1
    wanted = f"a whole number of {lowest} or more" if kind is int else "a positive number"
    try:
        number = kind(str(value))
    except ValueError:
        number = math.nan
    if not (number >= lowest if kind is int else 0 < number < math.inf):
        raise InputError(f"{name} is {value!r}; give {wanted}")
    return number
