"""Which options a model really reads, found by watching its config while the model is built and used.

An option that nothing reads would be recorded as if it had been applied, so it is refused.
"""

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from relalign._runtime.seeds import seeded
from relalign.errors import InputError

READ_BY_THE_TRAINER = {"d", "L", "H", "fast"}


class ModelConfig(Protocol):
    """What this module needs of `relalign.models.Config`. It cannot import that class, since `models` imports it."""

    @property
    def k(self) -> int: ...

    @property
    def own(self) -> Mapping[str, object]: ...


ConfigType = TypeVar("ConfigType", bound=ModelConfig)


def names_read(config: ConfigType, use: Callable[[ConfigType], object]) -> set[str]:
    """The options that `use(config)` reads.

    >>> from relalign.models import Config
    >>> sorted(names_read(Config(d=3), lambda config: config.k * config.width) - READ_BY_THE_TRAINER)
    ['k', 'width']
    """
    read = set(READ_BY_THE_TRAINER)
    config_class: type = type(config)

    class WatchedConfig(config_class):
        def __getattribute__(self, name: str) -> object:
            if not _only_passes_it_on(sys._getframe(1), config_class):
                read.add(name)
            return super().__getattribute__(name)

    use(WatchedConfig(**vars(config)))
    if "__dict__" in read:  # after `vars(config)`, any field may have been read
        read |= set(vars(config))
    if "own" in read:  # likewise for `config.own`
        read |= set(config.own)
    return read


def _only_passes_it_on(caller: FrameType, config_class: type) -> bool:
    """Whether the caller reads a field on behalf of other code, and not to use its value.

    `dataclasses.replace` reads every field to make a new config, which is watched in its turn. The config's own
    `__getattr__` reads `own` to look up one name there.
    """
    in_dataclasses = caller.f_globals.get("__name__") == "dataclasses"
    if in_dataclasses and caller.f_code.co_name.endswith("replace"):
        return True
    return caller.f_code is config_class.__getattr__.__code__  # type: ignore[attr-defined]


def use_once(model: Any, past: Tensor, future: Tensor, loss: Callable[..., Tensor] | None = None) -> list[Tensor]:
    """Call all that training would call, with a fixed seed. Gives the loss, if any, the latents and the forecast."""
    outputs = []
    with seeded(0):
        model.eval()
        with torch.no_grad():
            model(past)  # a run starts with an evaluation, in which lazy layers make their weights

        model.train()
        if hasattr(model, "fit"):
            model.fit(past, future)
        elif hasattr(model, "loss"):
            outputs.append(model.loss(past, future).detach())
        elif loss is not None:
            outputs.append(loss(model, past, future).detach())
        else:
            model(past)

        model.eval()
        with torch.no_grad():
            outputs.append(model.encode(past))
            outputs.append(model(past))
    return outputs


def refuse_unread(model: str, config: ModelConfig, options: Mapping[str, object], read: set[str]) -> None:
    """Refuse a field of the config that was given and not read, unless the model is as that option says anyway."""
    for name in options:
        if name in read or name not in vars(config):
            continue
        value = getattr(config, name)
        default = getattr(type(config), name)
        if value == default:
            continue
        if name == "width" and "k" in read:  # a plain GRU and the ESN are as wide as their latent
            if value != config.k:
                raise InputError(f"{model} has no width but that of its latent; give k={value} in place of width")
            continue
        raise InputError(f"{model} never reads {name}, so {name}={value!r} would change nothing; leave it out")
