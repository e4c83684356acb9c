"""The metrics of `compare`, by name. Higher is more alike, and 1 is the most."""

from collections.abc import Iterable, Mapping
from typing import Any

from relalign.errors import InputError, check_choice
from relalign.toolkit.similarity.anchored import Anchored
from relalign.toolkit.similarity.distances import Knn, Rsa
from relalign.toolkit.similarity.dynamics import Dsa
from relalign.toolkit.similarity.linear import Linear
from relalign.toolkit.similarity.spaces import Family, Work

RELATIVE = ("cosine", "rank", "top1")
METRICS = (*RELATIVE, "cka", "rsa", "procrustes")  # the default
FAMILIES: dict[str, type[Family]] = dict.fromkeys(RELATIVE, Anchored)
FAMILIES |= {"cka": Linear, "rsa": Rsa, "procrustes": Linear, "knn": Knn, "dsa": Dsa}
NEVER_NEGATIVE = ("top1", "procrustes", "knn", "dsa")


def check_metrics(metrics: Any) -> list[str]:
    """The names of the metrics that were asked for, each once. `metrics` is one name, or several."""
    choices = ", ".join(FAMILIES)
    if isinstance(metrics, Mapping):  # its keys alone would pass for names, and its values would be lost
        raise InputError(f"metrics is a dict, whose values cannot be used; give a list of names from {choices}")

    is_collection = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    names = list(metrics) if is_collection else [metrics]
    if not names:
        raise InputError(f"metrics is empty; choose from {choices}")
    for name in names:
        if callable(name):
            raise InputError(f"metrics holds a function, but takes only names; choose from {choices}")
        check_choice("metric", name, FAMILIES)

    if isinstance(metrics, set | frozenset):  # the order of a set changes from one run of Python to the next
        return [name for name in FAMILIES if name in metrics]
    return list(dict.fromkeys(names))


def families(work: Work, metrics: list[str]) -> list[Family]:
    kinds = dict.fromkeys(FAMILIES[metric] for metric in metrics)
    return [kind(work, [metric for metric in metrics if FAMILIES[metric] is kind]) for kind in kinds]
