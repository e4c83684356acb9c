"""A study's data sets by name. Each is made when it is first used, and again if its definition changes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from relalign.errors import InputError
from relalign.study import define
from relalign.study.settings import Settings
from relalign.systems import Dataset
from relalign.systems.registry import SYSTEMS
from relalign.toolkit.sources import load_source, source_name, split_options


@dataclass(eq=False, repr=False)
class Datasets(Mapping[str, Dataset]):
    settings: Callable[[], Settings]
    locate: Callable[[str], str]  # finds a recording whose path is relative to another working folder
    defined: bool  # whether notebook 01's parameters apply
    made: dict[str, tuple[Any, Dataset]] = field(default_factory=dict)

    def sources(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for source in self.settings().systems:
            if found.setdefault(name := source_name(source), source) != source:
                raise InputError(f"two systems are called {name!r}; rename one of the files")
        return found

    def __getitem__(self, name: str) -> Dataset:
        source, s = self.sources()[name], self.settings()
        options = define.options(source) if self.defined else {}
        definition = options, SYSTEMS.get(path := split_options(source)[0])
        if name not in self.made or self.made[name][0] != definition:
            self.made[name] = definition, load_source(self.locate(path) + source[len(path) :], s.L, s.H, **options)
        return self.made[name][1]

    def __contains__(self, name: object) -> bool:
        return name in self.sources()

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources())

    def __len__(self) -> int:
        return len(self.sources())
