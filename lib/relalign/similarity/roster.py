"""Which spaces `compare` was given, with their seeds, and which pairs of them it scores."""

from collections.abc import Hashable, Mapping
from itertools import combinations, product
from typing import Any

import numpy as np

from relalign.errors import InputError

MAX_SPACES = 500
Key = tuple[int, Hashable]  # 0 for `spaces` or 1 for `against`, and a name: the two may share names


class Roster:
    def __init__(self, spaces: Any, against: Any = None) -> None:
        sets = [spaces] if against is None else [spaces, against]
        if against is None and not (isinstance(spaces, Mapping) and len(spaces) > 1):
            raise InputError("spaces must be a dict of at least two named arrays, such as {'a': z1, 'b': z2}")
        if not all(isinstance(own, Mapping) and own for own in sets):
            raise InputError("spaces and against must each be a dict of named arrays, such as {'a': z1}")
        self.arrays: dict[Any, Any] = {}  # every seed of every space, under the label that messages give it
        self.seeds: dict[Key, list[int]] = {}  # places in `arrays`
        self.labels: dict[Key, Any] = {}
        for side, name, given in ((side, *item) for side, own in enumerate(sets) for item in own.items()):
            self.labels[side, name] = title = f"{name} (against)" if side and name in spaces else name
            seeds = given if isinstance(given, Mapping) else {None: given}
            if not seeds:
                raise InputError(f"space {name!r} is an empty dict; give its seeds, as in {{0: z0, 1: z1}}")
            self.seeds[side, name] = list(range(len(self.arrays), len(self.arrays) + len(seeds)))
            for seed, z in seeds.items():
                if (label := f"{title}[{seed!r}]" if seeds is given else title) in self.arrays:
                    raise InputError(f"two spaces go by the name {label!r}; rename one")
                self.arrays[label] = z
        if (n := len(self.arrays)) > MAX_SPACES:
            raise InputError(f"{n:,} spaces, seeds included, exceed the limit of {MAX_SPACES}; compare them in parts")
        sides = [[key for key in self.seeds if key[0] == side] for side in (0, 1)]
        self.couples = list(combinations(sides[0], 2) if against is None else product(sides[0], sides[1]))
        # For each couple of names, (seeds of a, seeds of b, 2): every seed of one meets every seed of the other.
        self.grids = [np.array([[(i, j) for j in self.seeds[b]] for i in self.seeds[a]]) for a, b in self.couples]
        self.pairs = np.concatenate([grid.reshape(-1, 2) for grid in self.grids])

    def by_couple(self, values: np.ndarray) -> list[np.ndarray]:
        """(..., P) values of the pairs as (..., seeds of a, seeds of b) for each couple."""
        parts = np.split(values, np.cumsum([grid.size // 2 for grid in self.grids])[:-1], axis=-1)
        return [x.reshape(*x.shape[:-1], *grid.shape[:2]) for x, grid in zip(parts, self.grids, strict=True)]
