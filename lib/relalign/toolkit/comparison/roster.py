"""Which models `compare` was given, with their seeds, and which pairs of spaces it scores."""

from collections.abc import Hashable, Mapping
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from relalign.errors import InputError

MAX_SPACES = 500


class ModelKey(NamedTuple):
    """Identifies a model. Its name is not enough, since `spaces` and `against` may use the same names."""

    is_against: bool
    name: Hashable


ModelPair = tuple[ModelKey, ModelKey]


class Roster:
    """Numbers every seed of every model, and lists the pairs to score.

    Args:
        spaces: As for `compare`.
        against: As for `compare`.

    Attributes:
        sources: What the user gave for each seed of each model, under the label that messages use for it.
        labels: The label of each model.
        seeds: For each model, the places of its seeds in `sources`.
        pairs: For every two models that meet, (P, 2) places: each seed of the first with each seed of the second.
            After those, a model with several seeds meets itself: each of its seeds with each later one.

    Example:
        >>> roster = Roster({"gru": {0: "gru0.npy", 1: "gru1.npy"}, "mlp": "mlp.npy"})
        >>> list(roster.sources)
        ['gru[0]', 'gru[1]', 'mlp']
        >>> roster.pairs[ModelKey(False, "gru"), ModelKey(False, "mlp")].tolist()
        [[0, 2], [1, 2]]
        >>> roster.pairs[ModelKey(False, "gru"), ModelKey(False, "gru")].tolist()
        [[0, 1]]
    """

    def __init__(self, spaces: Mapping, against: Mapping | None = None) -> None:
        _check_dicts(spaces, against)
        self.sources: dict[str, object] = {}
        self.labels: dict[ModelKey, str] = {}
        self.seeds: dict[ModelKey, list[int]] = {}
        for name, source in spaces.items():
            self._add(ModelKey(False, name), name, source)
        for name, source in (against or {}).items():
            label = f"{name} (against)" if name in spaces else name
            self._add(ModelKey(True, name), label, source)
        if len(self.sources) > MAX_SPACES:
            problem = f"{len(self.sources):,} spaces, seeds included, exceed the limit of {MAX_SPACES}"
            raise InputError(f"{problem}; compare them in parts")

        first_set = [model for model in self.seeds if not model.is_against]
        second_set = [model for model in self.seeds if model.is_against]
        model_pairs = product(first_set, second_set) if second_set else combinations(first_set, 2)
        self.pairs: dict[ModelPair, Array] = {}
        for a, b in model_pairs:
            self.pairs[a, b] = np.array(list(product(self.seeds[a], self.seeds[b])))
        for model, seeds in self.seeds.items():
            if len(seeds) > 1:
                self.pairs[model, model] = np.array(list(combinations(seeds, 2)))

    @property
    def all_pairs(self) -> Array:
        """(P, 2): the pairs of spaces of all models, in one array."""
        return np.concatenate(list(self.pairs.values()))

    def split(self, scores: Array) -> dict[ModelPair, Array]:
        """Share out (..., P) scores of `all_pairs` among the pairs of models."""
        ends = np.cumsum([len(pairs) for pairs in self.pairs.values()])
        return dict(zip(self.pairs, np.split(scores, ends[:-1], axis=-1), strict=True))

    def _add(self, model: ModelKey, label: str, source: object) -> None:
        """Enter one space, or a dict of them for the seeds of one model."""
        if isinstance(source, Mapping):
            _check_seeds(model.name, source)
            labelled = [(f"{label}[{seed!r}]", z) for seed, z in source.items()]
        else:
            labelled = [(label, source)]

        self.labels[model] = label
        self.seeds[model] = []
        for seed_label, z in labelled:
            if seed_label in self.sources:
                raise InputError(f"two spaces go by the name {seed_label!r}; rename one")
            self.seeds[model].append(len(self.sources))
            self.sources[seed_label] = z


def _check_dicts(spaces: object, against: object) -> None:
    """Refuse arguments that hold no pair to score."""
    if against is None:
        sources = list(spaces.values()) if isinstance(spaces, Mapping) else []
        has_several_seeds = any(isinstance(source, Mapping) and len(source) > 1 for source in sources)
        if len(sources) < 2 and not has_several_seeds:
            raise InputError("spaces must be a dict of at least two named arrays, such as {'a': z1, 'b': z2}")
    elif not all(isinstance(named, Mapping) and named for named in (spaces, against)):
        raise InputError("spaces and against must each be a dict of named arrays, such as {'a': z1}")


def _check_seeds(name: Hashable, seeds: Mapping) -> None:
    """Refuse a dict that does not hold the seeds of one model."""
    if not seeds:
        raise InputError(f"space {name!r} is an empty dict; give its seeds, as in {{0: z0, 1: z1}}")
    # `layers` also gives a dict, and leaves each layer's name on its tensor. A mean over layers would be no score.
    keys_name_layers = all(hasattr(z, "layer_name") and z.layer_name == key for key, z in seeds.items())
    if len(seeds) > 1 and keys_name_layers:
        problem = f"space {name!r} holds the layers of a model, which would be taken for its seeds"
        raise InputError(f"{problem}; pick one layer, or use compare(layers_of_a, against=layers_of_b)")
