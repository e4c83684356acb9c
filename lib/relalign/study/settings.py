"""The settings of a study, the three profiles, and the checks that refuse bad ones before any training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from relalign._runtime.limits import check_size
from relalign.errors import InputError, check_choice


@dataclass(frozen=True)
class Settings:
    """The defaults are the `paper` profile. Every field can be set with `-p NAME VALUE`."""

    systems: tuple[str, ...] = ()  # those of notebook 01
    models: tuple[str, ...] = ()  # those of notebook 02
    seeds: int = 5
    L: int = 144
    H: int = 50
    windows: int = 1000  # test windows on which models are compared
    anchors: int = 80
    batch: int = 32
    steps_per_epoch: int = 64
    max_epochs: int = 64
    patience: int = 20
    trials: int = 12  # of the sweep, per system and model; the ESN gets twice as many
    trial_share: float = 0.25  # the length of a trial, as a share of a final run
    width: int = 32  # the size around which the sweep searches
    layers: int = 1
    solver: str = "fixed"
    loss: str = "default"  # as notebook 03 defines it; or "mse", or a name given to add_loss
    method: str = "default"  # as notebook 04 defines it; or "cosine", or a name given to add_method
    reference: str = "default"  # as notebook 04 defines it; or "state", "delay:N" or "future"
    plugins: tuple[str, ...] = ()  # Python files that add systems, models, losses or methods
    flows: tuple[str, ...] = ("1/1",)  # of notebook 14: names in the dysts catalogue, or shares of it
    device: str = "auto"
    workers: int = 0  # 0 is one per core, or per GPU
    scheduler: str = ""
    checkpoint_seconds: float = 15.0


MACHINE = ("device", "workers", "scheduler", "checkpoint_seconds")  # where and how it runs, not what
GRID = ("systems", "models", "flows", "seeds", "plugins")  # which runs there are, not how each is trained
SCORING = ("method", "reference", "anchors")  # a change of these retrains nothing
PAPER = Settings()
FEW_FLOWS = ("Aizawa", "Chen", "Chua", "Duffing", "HyperPang", "SprottD")
QUICK = replace(PAPER, flows=FEW_FLOWS, seeds=2, L=32, max_epochs=8, trials=4, trial_share=0.125)
SMOKE = replace(
    QUICK, systems=("lorenz", "logistic_map"), L=8, H=10, windows=200, anchors=20, batch=16, steps_per_epoch=8,
    max_epochs=2, trials=2, trial_share=0.25, width=8, workers=1, flows=("Chen", "KawczynskiStrizhak", "Rucklidge"),
)  # fmt: skip
PROFILES = {"smoke": SMOKE, "quick": QUICK, "paper": PAPER}


def check_changes(profile: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes as values of the right type, from values or the command line's text. Lists are left as they are."""
    check_choice("profile", profile, PROFILES)
    for name in changes:
        check_choice("parameter", name, [field.name for field in fields(Settings)])
    return {name: _convert(name, value) for name, value in changes.items()}


def _convert(name: str, value: Any) -> Any:
    kind = type(getattr(PAPER, name))
    if kind in (tuple, str):
        return value if kind is tuple else str(value)
    lowest = 0 if name == "workers" else 2 if name == "windows" else 1
    wanted = f"a whole number of {lowest} or more" if kind is int else "a positive number"
    try:
        number = kind(str(value))
    except ValueError:
        number = math.nan
    if not (number >= lowest if kind is int else 0 < number < math.inf):
        raise InputError(f"{name} is {value!r}; give {wanted}")
    if kind is int:
        check_size(name, number, lowest)
    if name == "trial_share" and number > 1:
        raise InputError(f"trial_share is {number:g}, but a candidate is no longer than a final run; give at most 1")
    if name == "width" and number % 8:
        raise InputError(f"width is {number}; choose a multiple of 8")
    return number
