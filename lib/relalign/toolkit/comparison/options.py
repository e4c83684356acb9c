"""The options of `compare` that say how to score, and their checks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from relalign.errors import InputError, check_choice, check_count
from relalign.metrics import DEFAULT_METRICS, METRICS


@dataclass
class Options:
    """The options of `compare` with their defaults, checked as they are set. `compare` describes each.

    Example:
        >>> Options(metrics="cka").metrics
        ['cka']
    """

    metrics: Iterable[str] = DEFAULT_METRICS
    anchors: int = 80
    whiten: bool = False
    resamples: int = 199
    seed: int = 0

    def __post_init__(self) -> None:
        self.metrics = check_metrics(self.metrics)
        check_count("anchors", self.anchors, 2)
        check_count("resamples", self.resamples, 0)
        check_count("seed", self.seed, 0)
        # To Python the text "False" and the share 0.95 are both true, so either would whiten in full.
        if not isinstance(self.whiten, int | np.integer | np.bool_) or self.whiten not in (0, 1):
            shown = repr(self.whiten) if np.isscalar(self.whiten) else f"a {type(self.whiten).__name__}"
            raise InputError(f"whiten is {shown}; give True or False, which holds for every space")


def check_metrics(metrics: Iterable[str]) -> list[str]:
    """Refuse anything but the names of metrics.

    Args:
        metrics: One name, or several.

    Returns:
        The names, each once.

    Example:
        >>> check_metrics(["rsa", "cka", "rsa"])
        ['rsa', 'cka']
    """
    choices = ", ".join(METRICS)
    if isinstance(metrics, Mapping):  # its keys alone would pass for names, and its values would be lost
        raise InputError(f"metrics is a dict, whose values cannot be used; give a list of names from {choices}")

    is_collection = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    names: list = list(metrics) if is_collection else [metrics]
    if not names:
        raise InputError(f"metrics is empty; choose from {choices}")
    for name in names:
        if callable(name):
            raise InputError("metrics holds a function, but takes only names; give it one with ra.add_metric")
        check_choice("metric", name, METRICS)

    if isinstance(metrics, set | frozenset):  # the order of a set changes from one run of Python to the next
        return [name for name in METRICS if name in metrics]
    return list(dict.fromkeys(names))
