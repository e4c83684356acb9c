"""Evaluators compute a metric on the many subsets and orders of rows that an interval and a p-value need.

`PlainEvaluator` does that for any function of two arrays, by calling it again and again. The others are speed-ups for
the functions of `relalign.metrics`: they give the same numbers, but share work between pairs, subsets and orders. Each
also knows a way to debias its own metrics. A new metric needs nothing here.
"""

from collections import defaultdict

from relalign.toolkit.comparison.evaluators.anchored import AnchoredEvaluator
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.evaluators.distances import KnnEvaluator, RsaEvaluator
from relalign.toolkit.comparison.evaluators.dynamics import DsaEvaluator
from relalign.toolkit.comparison.evaluators.linear import LinearEvaluator
from relalign.toolkit.comparison.evaluators.plain import PlainEvaluator

SPEED_UPS: dict[str, type[Evaluator]] = {
    "cosine": AnchoredEvaluator,
    "rank": AnchoredEvaluator,
    "top1": AnchoredEvaluator,
    "cka": LinearEvaluator,
    "procrustes": LinearEvaluator,
    "rsa": RsaEvaluator,
    "knn": KnnEvaluator,
    "dsa": DsaEvaluator,
}


def choose_evaluators(names: list[str]) -> dict[type[Evaluator], list[str]]:
    """Find the evaluator of each metric.

    Args:
        names: Names in `relalign.metrics.METRICS`.

    Returns:
        Each class of evaluator that is needed, with the metrics that it computes together.

    Example:
        >>> list(choose_evaluators(["cosine", "cka", "rank"]).values())
        [['cosine', 'rank'], ['cka']]
    """
    names_by_class = defaultdict(list)
    for name in names:
        names_by_class[SPEED_UPS.get(name, PlainEvaluator)].append(name)
    return dict(names_by_class)
