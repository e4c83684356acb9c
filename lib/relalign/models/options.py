"""Which options a model really reads, found by watching its config while the model is built and used.

An option that nothing reads would be recorded as if it had been applied, so it is refused.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from relalign.errors import InputError
from relalign.models.base import Config

READ_BY_THE_TRAINER = {"d", "L", "H", "fast"}


def names_read(config: Config, use: Callable[[Config], object]) -> set[str]:
    """The options that `use(config)` reads.

    >>> sorted(names_read(Config(d=3), lambda c: c.k * c.width) - READ_BY_THE_TRAINER)
    ['k', 'width']
    """
    read = set(READ_BY_THE_TRAINER)

    class WatchedConfig(Config):
        def __getattribute__(self, name: str) -> Any:
            if not _only_passes_it_on(sys._getframe(1)):
                read.add(name)
            return super().__getattribute__(name)

    use(WatchedConfig(**vars(config)))
    if "__dict__" in read:  # as in vars(c), after which we cannot tell
        read |= {field.name for field in fields(Config)}
    if "own" in read:
        read |= set(config.own)
    return read


def _only_passes_it_on(caller: Any) -> bool:
    """`dataclasses.replace` reads every field to make a new config, which is watched in its turn."""
    is_replace = caller.f_globals.get("__name__") == "dataclasses" and caller.f_code.co_name.endswith("replace")
    return is_replace or caller.f_code is Config.__getattr__.__code__


def refuse_unread(model: str, config: Config, options: Mapping[str, Any], read: set[str]) -> None:
    """Refuse a field of `Config` that was given and not read, unless the model is as that option says anyway."""
    for name in options:
        if name in read or name not in vars(config):
            continue
        value = getattr(config, name)
        if value == getattr(Config, name):
            continue
        if name == "width" and "k" in read:  # a plain GRU and the ESN are as wide as their latent
            if value != config.k:
                raise InputError(f"{model} has no width but that of its latent; give k={value} in place of width")
            continue
        raise InputError(f"{model} never reads {name}, so {name}={value!r} would change nothing; leave it out")
