"""The option `groups` of `compare`: from labels in any form to the number of each row's trajectory."""

import os
from collections.abc import Iterable, Mapping

import pandas as pd
import torch
from numpy import ndarray as Array

from relalign.errors import InputError
from relalign.toolkit.readers import read_labels

Groups = Iterable | os.PathLike | None  # a label for each row, or a file of them

NO_LABELS = "groups is not a list of labels; give one for each row, such as [0, 0, 1, 1]"


def number_groups(groups: Iterable | os.PathLike, sources: Mapping[str, object], shapes: list[tuple]) -> Array:
    """Number the trajectories in their order of appearance, and refuse labels that do not fit the spaces.

    Args:
        groups: A label for each row: a sequence, an array, a tensor, a pandas object or a file.
        sources: The spaces as the user gave them.
        shapes: Their (N, k) shapes, once read.

    Returns:
        (N,), the number of each row's trajectory.

    Example:
        >>> number_groups(["mouse", "rat", "mouse"], sources={}, shapes=[(3, 8)])
        array([0, 1, 0])
    """
    N = shapes[0][0]
    try:
        numbers, _ = pd.factorize(pd.Series(_plain_labels(groups, N), dtype=object))
    except TypeError:  # it cannot be listed, or its items cannot be labels
        raise InputError(NO_LABELS) from None

    if len(numbers) != N:
        look_transposed = all(k == len(numbers) for _, k in shapes)
        fix = "they look transposed, so give (samples, features)" if look_transposed else "give one for each row"
        raise InputError(f"groups has {len(numbers)} labels and the spaces have {N} rows; {fix}")
    if numbers.min() < 0:
        raise InputError(f"groups has no label in row {numbers.argmin()}; label every row")
    _check_index(groups, sources)
    return numbers


def _plain_labels(groups: Iterable | os.PathLike, N: int) -> list:
    """The labels as plain Python values. A masked one is None."""
    if isinstance(groups, str | os.PathLike):
        source = os.fspath(groups)
        if isinstance(groups, str) and not os.path.exists(source.partition(":")[0]):
            raise InputError(f"groups is the text {source[:80]!r}, which names no file; give a label for each row")
        return read_labels(source, N)[0].tolist()
    if isinstance(groups, Mapping | set | frozenset | bytes):  # these have items, but no item for each row in turn
        raise InputError(NO_LABELS)
    if isinstance(groups, pd.DataFrame):
        return list(groups.to_numpy().squeeze().tolist())
    if isinstance(groups, torch.Tensor | Array):
        return list(groups.squeeze().tolist())
    # Two tensors would count as two labels even if they held the same number.
    return [label.squeeze().tolist() if isinstance(label, torch.Tensor) else label for label in groups]


def _check_index(groups: object, sources: Mapping[str, object]) -> None:
    """Labels go to the rows by position. Refuse labels whose pandas index says that they belong to other rows."""
    indexes = {label: z.index for label, z in sources.items() if isinstance(z, pd.DataFrame | pd.Series)}
    if not indexes or not isinstance(groups, pd.DataFrame | pd.Series):
        return
    label, index = next(iter(indexes.items()))  # the other spaces are put in the order of this one
    if set(groups.index) == set(index) and list(groups.index) != list(index):
        problem = f"groups has the index of space {label!r} in another order"
        raise InputError(f"{problem}; sort both alike, or give groups.to_numpy() to take the labels as they stand")
