"""Which spaces `compare` was given, with their seeds, and which pairs of them it scores."""

from collections.abc import Hashable, Mapping
from itertools import combinations, product
from typing import Any

import numpy as np

from relalign.errors import InputError

MAX_SPACES = 500
Key = tuple[int, Hashable]  # 0 for `spaces` or 1 for `against`, and a name: the two may share names
Couple = tuple[Key, Key]  # two spaces that are scored against each other


class Roster:
    def __init__(self, spaces: Any, against: Any = None) -> None:
        sets = [spaces] if against is None else [spaces, against]
        if against is None and not (isinstance(spaces, Mapping) and len(spaces) > 1):
            raise InputError("spaces must be a dict of at least two named arrays, such as {'a': z1, 'b': z2}")
        if not all(isinstance(named, Mapping) and named for named in sets):
            raise InputError("spaces and against must each be a dict of named arrays, such as {'a': z1}")

        self.arrays: dict[Any, Any] = {}  # every seed of every space, under the label that messages give it
        self.seeds: dict[Key, list[int]] = {}  # places in `arrays`
        self.labels: dict[Key, Any] = {}
        for side, named in enumerate(sets):
            for name, space in named.items():
                self.labels[side, name] = f"{name} (against)" if side == 1 and name in spaces else name
                self._add((side, name), space)
        if len(self.arrays) > MAX_SPACES:
            problem = f"{len(self.arrays):,} spaces, seeds included, exceed the limit of {MAX_SPACES}"
            raise InputError(f"{problem}; compare them in parts")

        first_set = [key for key in self.seeds if key[0] == 0]
        second_set = [key for key in self.seeds if key[0] == 1]
        self.couples = list(combinations(first_set, 2) if against is None else product(first_set, second_set))
        # For each couple of names, (seeds of a, seeds of b, 2): every seed of one meets every seed of the other.
        self.grids = [np.array([[(i, j) for j in self.seeds[b]] for i in self.seeds[a]]) for a, b in self.couples]
        self.pairs = np.concatenate([grid.reshape(-1, 2) for grid in self.grids])

    def _add(self, key: Key, space: Any) -> None:
        """Enter one array, or a dict of them for the seeds of one model."""
        if isinstance(space, Mapping):
            _check_seeds(key[1], space)
            labelled = [(f"{self.labels[key]}[{seed!r}]", z) for seed, z in space.items()]
        else:
            labelled = [(self.labels[key], space)]

        self.seeds[key] = []
        for label, z in labelled:
            if label in self.arrays:
                raise InputError(f"two spaces go by the name {label!r}; rename one")
            self.seeds[key].append(len(self.arrays))
            self.arrays[label] = z

    def by_couple(self, values: np.ndarray) -> list[np.ndarray]:
        """(..., P) values of the pairs as (..., seeds of a, seeds of b) for each couple."""
        parts = np.split(values, np.cumsum([grid.size // 2 for grid in self.grids])[:-1], axis=-1)
        return [x.reshape(*x.shape[:-1], *grid.shape[:2]) for x, grid in zip(parts, self.grids, strict=True)]


def _check_seeds(name: Hashable, seeds: Mapping) -> None:
    if not seeds:
        raise InputError(f"space {name!r} is an empty dict; give its seeds, as in {{0: z0, 1: z1}}")
    # `layers` also gives a dict, and leaves each layer's name on its tensor. A mean over layers would be no score.
    keys_name_layers = all(hasattr(z, "from_layer") and z.from_layer == key for key, z in seeds.items())
    if len(seeds) > 1 and keys_name_layers:
        problem = f"space {name!r} holds the layers of a model, which would be taken for its seeds"
        raise InputError(f"{problem}; pick one layer, or use compare(layers_of_a, against=layers_of_b)")
