"""The metrics of `compare`, by name. Higher is more alike, and 1 is the most."""

from collections.abc import Iterable

from relalign.errors import InputError, check_choice
from relalign.similarity.anchored import Anchored
from relalign.similarity.distances import Knn, Rsa
from relalign.similarity.dynamics import Dsa
from relalign.similarity.linear import Linear
from relalign.similarity.spaces import Family, Work

RELATIVE = ("cosine", "rank", "top1")
METRICS = (*RELATIVE, "cka", "rsa", "procrustes")  # the default
FAMILIES: dict[str, type[Family]] = dict.fromkeys(RELATIVE, Anchored)
FAMILIES |= {"cka": Linear, "rsa": Rsa, "procrustes": Linear, "knn": Knn, "dsa": Dsa}
NEVER_NEGATIVE = ("top1", "procrustes", "knn", "dsa")


def check_metrics(metrics: Iterable[str]) -> list[str]:
    names = list(metrics) if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
    if not names:
        raise InputError(f"metrics is empty; choose from {', '.join(FAMILIES)}")
    for name in names:
        check_choice("metric", name, FAMILIES)
    return list(dict.fromkeys(names))


def families(work: Work, metrics: list[str]) -> list[Family]:
    kinds = dict.fromkeys(FAMILIES[metric] for metric in metrics)
    return [kind(work, [metric for metric in metrics if FAMILIES[metric] is kind]) for kind in kinds]
