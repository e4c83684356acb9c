"""The spaces of one comparison, prepared once for all their pairs and metrics. Shapes: N rows, k features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy import ndarray as Array

from relalign._runtime.linalg import centred, whiten_in_place
from relalign.errors import InputError
from relalign.toolkit.comparison.options import Options

Step = TypeVar("Step")


@dataclass(eq=False)
class PreparedSpaces:
    """All that a metric needs to know. A space is known by its place in `spaces`.

    Args:
        lengths: The number of rows in each trajectory. The rows of every space are sorted by trajectory.
        options: The options of `compare`.
        keeps_originals: Whether to keep each space as it was given, too. An added metric may depend on its origin and
            its scale, which centring changes.
        advance: Is told of each share of a stage of the work that is done, for the progress bar.

    Example:
        >>> data = PreparedSpaces(lengths=np.array([2, 1]))
        >>> data.add("line", np.array([[0], [1], [2]]))
        >>> data.spaces[0].ravel(), data.trials
        (array([-0.5,  0. ,  0.5]), array([0, 0, 1]))
    """

    lengths: Array
    options: Options = field(default_factory=Options)
    keeps_originals: bool = False
    advance: Callable[[float], object] = lambda share: None
    spaces: list[Array] = field(default_factory=list, init=False)  # centred, and whitened on request
    originals: list[Array] = field(default_factory=list, init=False)  # as given, or else whitened
    labels: list[str] = field(default_factory=list, init=False)  # for messages

    def add(self, label: str, z: Array) -> None:
        """Enter a centred copy of a space, whitened if the options ask for that."""
        prepared = centred(z)
        if self.options.whiten:
            prepared = whiten_in_place(prepared)
            N, rank = prepared.shape
            if 2 * rank > N:
                raise InputError(
                    f"space {label!r} spans {rank} dimensions with {N} rows, so whitening "
                    "would erase its geometry; give at least twice as many rows as dimensions, or do not whiten"
                )
        self.spaces.append(prepared)
        if self.keeps_originals:
            self.originals.append(prepared if self.options.whiten else z)
        self.labels.append(label)

    @cached_property
    def N(self) -> int:
        """The number of rows."""
        return int(self.lengths.sum())

    @cached_property
    def trials(self) -> Array:
        """(N,): the number of each row's trajectory."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def rng(self, purpose: str) -> np.random.Generator:
        """A stream of random numbers for one purpose, so that no result depends on what else was asked for."""
        return np.random.default_rng([int(self.options.seed), *purpose.encode()])

    def with_progress(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Go through the steps of one stage of the work, and move the progress bar after each."""
        for step in steps:
            yield step
            self.advance(1 / len(steps))
