"""`compare`: scores with intervals and p-values for pairs of spaces. Shapes: N rows, k features."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array
from tqdm import tqdm

from relalign.errors import InputError, check_count, enough_memory
from relalign.similarity import notes, resampling, validity
from relalign.similarity.estimates import Estimate
from relalign.similarity.inputs import matched
from relalign.similarity.metrics import FAMILIES, METRICS, NEVER_NEGATIVE, check_metrics, families
from relalign.similarity.result import Comparison
from relalign.similarity.roster import Key, Roster
from relalign.similarity.spaces import Family, Work, centre, whitened

MAX_SQUARE = 20_000  # the side of the largest matrix that is decomposed
BAR = "compare: {percentage:3.0f}% |{bar:25}| {elapsed} spent"


def compare(
    spaces: Mapping[str, Any],
    *,
    against: Mapping[str, Any] | None = None,
    groups: Any = None,
    metrics: Iterable[str] = METRICS,
    anchors: int = 80,
    whiten: bool = False,
    resamples: int = 199,
    seed: int = 0,
) -> Comparison:
    """Score how alike each pair of spaces is, with a 95% interval and a p-value that suit time series.

    spaces: names -> (N, k) arrays, tensors, DataFrames or paths, or what `read` returns; k may differ. Row i is the
        same sample in each, unless the rows carry times or ids, which then match and order them. A dict in the place
        of an array holds several seeds of one model.
    against: a second such dict. Then only the pairs across the two are scored.
    groups: each row's trajectory. None takes the trials that the spaces carry; else one series, or independent rows.
    metrics: any of cosine, rank, top1, cka, rsa, procrustes, knn and dsa. Higher is more alike, and 1 is the most.
    anchors: how many rows serve as anchors for cosine, rank and top1; at most half of the rows do.
    whiten: make every score invariant to invertible linear maps of a space.
    resamples: the most draws from the null; p is at least 1 / (resamples + 1). With 0, the scores come alone.
    """
    return _compare(Roster(spaces, against), groups, metrics, anchors, whiten, resamples, seed)


def point_scores(
    spaces: Mapping[str, Any],
    *,
    metrics: Iterable[str] = METRICS,
    anchors: int = 80,
    whiten: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """The columns a, b, metric and score of `compare`, for arrays that hold nothing but latents."""
    return _compare(Roster(spaces), None, metrics, anchors, whiten, 0, seed, raw=True).table.iloc[:, :4]


@enough_memory("compare fewer or narrower spaces at a time")
def _compare(
    roster: Roster, groups: Any, metrics: Any, anchors: int, whiten: bool, resamples: int, seed: int, raw: bool = False
) -> Comparison:
    chosen = check_metrics(metrics)
    for name, value, least in [("anchors", anchors, 2), ("resamples", resamples, 0), ("seed", seed, 0)]:
        check_count(name, value, least)
    arrays, trials, said = matched(roster.arrays, groups, raw)
    _check_spaces(arrays, chosen, whiten)
    stages = len({FAMILIES[metric] for metric in chosen}) * (2 if resamples else 1) + 1
    with tqdm(total=stages + 1e-6, bar_format=BAR, delay=3, mininterval=1, miniters=0) as bar:
        work = Work([], np.bincount(trials), int(anchors), bool(whiten), int(seed), bar.update)
        work = replace(work, spaces=[_prepare(name, arrays.pop(name), whiten) for name in work.stage(list(arrays))])
        kinds = families(work, chosen)
        samples = resampling.fold_samples(work.lengths)[: None if resamples else 1]
        estimates: dict[str, list[Estimate]] = {}
        for kind in kinds:
            for metric, scores in zip(kind.metrics, kind.scores(roster.pairs, samples), strict=True):
                each = zip(roster.by_couple(scores.clip(-1, 1)), roster.couples, strict=True)
                estimates[metric] = [Estimate.of(own, *couple) for own, couple in each]
        p_values, nulls = _tests(kinds, roster, resamples)
        signs = _signs(work, roster) if resamples else {}
        bar.n = bar.total

    rows = []
    for i, (a, b) in enumerate(roster.couples):
        sign = validity.shared(signs[a], signs[b]) if signs else None
        for metric in chosen:
            estimate = estimates[metric][i]
            values = [estimate.value, *(estimate.interval(metric == "procrustes") if resamples else [np.nan] * 2)]
            null = nulls[metric].name + f", invalid: {sign}" * bool(sign) if metric in nulls else "none"
            values = [*np.clip(values, -(metric not in NEVER_NEGATIVE), 1), p_values[metric][i]]
            rows.append([a[1], b[1], metric, *values, null])
    table = pd.DataFrame(rows, columns=["a", "b", "metric", "score", "low", "high", "p_value", "null"])
    if len({type(name) for _, name in roster.seeds}) > 1:  # pandas would turn 1 into 1.0, and None into NaN
        table = table.assign(**{side: pd.Series([row[i] for row in rows], dtype=object) for i, side in enumerate("ab")})
    said += notes.on_method(work.lengths, roster, resamples, bool(nulls)) + notes.on_signs(signs, roster)
    said += [line for kind in kinds for line in kind.notes()] + notes.on_sizes(kinds, nulls, list(roster.arrays))
    kept = {metric: dict(zip(roster.couples, estimates[metric], strict=True)) for metric in chosen}
    return Comparison(table, said, kept)


def _tests(kinds: list[Family], roster: Roster, resamples: int) -> tuple[dict[str, Array], dict[str, resampling.Null]]:
    """Each metric's p-value for each couple of names, and the null of each metric that has one."""
    p_values = {metric: np.full(len(roster.couples), np.nan) for kind in kinds for metric in kind.metrics}
    nulls: dict[str, resampling.Null] = {}
    for kind in kinds if resamples else []:
        null, work = _null(kind.work, kind.most_tested), kind.work
        if statistic := kind.statistic(null.rows):
            orders = work.stage(list(null.orders(resamples, work.rng("null"))))
            p_values |= zip(kind.metrics, resampling.p_values(statistic, null, roster.grids, orders), strict=True)
            nulls |= dict.fromkeys(kind.metrics, null)
    return p_values, nulls


def _null(work: Work, limit: int) -> resampling.Null:
    return resampling.choose_null(work.lengths, limit, work.rng("test"), work.spaces)


def _signs(work: Work, roster: Roster) -> dict[Key, dict[str, float]]:
    """How strongly each space speaks against the null, as the median over its seeds."""
    null = _null(work, Family.most_tested)
    each = [validity.signs(z, null, work.rng("signs")) for z in work.spaces]
    return {
        key: {sign: float(np.median([each[i][sign] for i in seeds])) for sign in each[0]}
        for key, seeds in roster.seeds.items()
    }


def _check_spaces(arrays: dict[str, Array], metrics: list[str], whiten: bool) -> None:
    for name, z in arrays.items():
        if (z[:100] == z[0]).all() and (z == z[0]).all():
            raise InputError(f"space {name!r} is constant, so it has no geometry; leave it out")
        if min(z.shape) > MAX_SQUARE and (whiten or {"cka", "procrustes", "dsa"} & set(metrics)):
            problem = f"space {name!r} has over {MAX_SQUARE:,} of both rows and features"
            raise InputError(f"{problem}, the limit of cka, procrustes, dsa and whitening; give fewer of either")


def _prepare(name: str, z: Array, whiten: bool) -> Array:
    """A centred copy, whitened on request."""
    z = whitened(centre(z)) if whiten else centre(z)
    if whiten and 2 * z.shape[1] > len(z):
        raise InputError(
            f"space {name!r} spans {z.shape[1]} dimensions with {len(z)} rows, so whitening "
            "would erase its geometry; give at least twice as many rows as dimensions, or do not whiten"
        )
    return z
