"""`compare`: scores with intervals and p-values for pairs of spaces. Shapes: N rows, k features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array
from tqdm import tqdm

from relalign.errors import InputError, check_count, enough_memory
from relalign.toolkit.similarity import notes, resampling, validity
from relalign.toolkit.similarity.estimates import Estimate
from relalign.toolkit.similarity.inputs import matched
from relalign.toolkit.similarity.metrics import FAMILIES, METRICS, NEVER_NEGATIVE, RELATIVE, check_metrics, families
from relalign.toolkit.similarity.result import Comparison
from relalign.toolkit.similarity.roster import Couple, Key, Roster
from relalign.toolkit.similarity.spaces import Family, Work, centre, whitened

MAX_SQUARE = 20_000  # the side of the largest matrix that is decomposed
BAR = "compare: {percentage:3.0f}% |{bar:25}| {elapsed} spent"


@dataclass
class Options:
    """The options of `compare` that say how to score, checked as they are set."""

    metrics: Iterable[str] = METRICS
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


def compare(
    spaces: Mapping[str, Any],
    *,
    against: Mapping[str, Any] | None = None,
    groups: Any = None,
    metrics: Iterable[str] = Options.metrics,
    anchors: int = Options.anchors,
    whiten: bool = Options.whiten,
    resamples: int = Options.resamples,
    seed: int = Options.seed,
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
    seed: fixes the anchors, the subsamples and the draws from the null.

    Where the data allow no valid test, as when both spaces drift, the p-value and the interval are NaN. The column
    `null` and the notes then give the reason.
    """
    result = compare_keeping_invalid(
        spaces,
        against=against,
        groups=groups,
        metrics=metrics,
        anchors=anchors,
        whiten=whiten,
        resamples=resamples,
        seed=seed,
    )
    table = result.table.copy()
    # The interval goes with the p-value: for independent drifting spaces it excludes 0 just as often.
    table.loc[validity.is_invalid(table), ["low", "high", "p_value"]] = np.nan
    return replace(result, table=table)


def compare_keeping_invalid(
    spaces: Mapping[str, Any], *, against: Mapping[str, Any] | None = None, groups: Any = None, **options: Any
) -> Comparison:
    """As `compare`, but invalid tests keep their numbers. This serves to measure how wrong those numbers are."""
    return _compare(Roster(spaces, against), groups, Options(**options))


def point_scores(spaces: Mapping[str, Any], **options: Any) -> pd.DataFrame:
    """The columns a, b, metric and score of `compare`, for arrays that hold nothing but latents.

    The options are `metrics`, `anchors`, `whiten` and `seed`.
    """
    result = _compare(Roster(spaces), None, Options(resamples=0, **options), raw=True)
    return result.table[["a", "b", "metric", "score"]].copy()


@enough_memory("compare fewer or narrower spaces at a time")
def _compare(roster: Roster, groups: Any, options: Options, raw: bool = False) -> Comparison:
    metrics, resamples, whiten = list(options.metrics), options.resamples, bool(options.whiten)
    arrays, trials, remarks = matched(roster.arrays, groups, raw)
    _check_spaces(arrays, metrics, whiten)

    # The progress bar has a stage for preparing the spaces; then each family of metrics is scored, and tested.
    family_count = len({FAMILIES[metric] for metric in metrics})
    stages = 1 + family_count * (2 if resamples else 1)
    with tqdm(total=stages + 1e-6, bar_format=BAR, delay=3, mininterval=1, miniters=0) as bar:
        work = Work([], np.bincount(trials), int(options.anchors), whiten, int(options.seed), bar.update)
        # Each array is let go once its copy is made, which halves the memory that is needed.
        prepared = [_prepare(name, arrays.pop(name), whiten) for name in work.stage(list(arrays))]
        work = replace(work, spaces=prepared)
        kinds = families(work, metrics)
        estimates = _estimates(kinds, roster, with_intervals=resamples > 0)
        p_values, nulls = _tests(kinds, roster, resamples)
        signs = _signs(work, roster) if resamples else {}
        bar.n = bar.total

    rows = []
    for i, (a, b) in enumerate(roster.couples):
        sign = validity.shared(signs[a], signs[b]) if signs else None
        for metric in metrics:
            score, low, high = _score_and_interval(estimates[metric][a, b], metric, with_interval=resamples > 0)
            null = validity.describe_null(nulls[metric].name, sign) if metric in nulls else "none"
            rows.append([a[1], b[1], metric, score, low, high, p_values[metric][i], null])
    table = pd.DataFrame(rows, columns=["a", "b", "metric", "score", "low", "high", "p_value", "null"])
    if len({type(name) for _, name in roster.seeds}) > 1:  # pandas would turn 1 into 1.0, and None into NaN
        table["a"] = pd.Series([row[0] for row in rows], dtype=object)
        table["b"] = pd.Series([row[1] for row in rows], dtype=object)

    remarks += notes.on_method(work.lengths, roster, resamples, tested=bool(nulls))
    remarks += notes.on_signs(signs, roster, tested=bool(nulls))
    for kind in kinds:
        remarks += kind.notes()
    if options.anchors != Options.anchors and not set(metrics) & set(RELATIVE):
        remarks.append(f"anchors={options.anchors} has no effect, since only {', '.join(RELATIVE)} use anchors")
    remarks += notes.on_sizes(kinds, nulls, list(roster.arrays))
    return Comparison(table, remarks, {metric: estimates[metric] for metric in metrics})


def _estimates(kinds: list[Family], roster: Roster, with_intervals: bool) -> dict[str, dict[Couple, Estimate]]:
    """Each metric's estimate for each couple of names."""
    samples = resampling.fold_samples(kinds[0].work.lengths)
    if not with_intervals:
        samples = samples[:1]  # all rows, and no jackknife

    estimates = {}
    for kind in kinds:
        scores_by_metric = kind.scores(roster.pairs, samples).clip(-1, 1)
        for metric, scores in zip(kind.metrics, scores_by_metric, strict=True):
            scores_by_couple = zip(roster.couples, roster.by_couple(scores), strict=True)
            estimates[metric] = {couple: Estimate.of(grid, *couple) for couple, grid in scores_by_couple}
    return estimates


def _score_and_interval(estimate: Estimate, metric: str, with_interval: bool) -> Array:
    """The score and the two limits of its interval, cut to the range that the metric can take."""
    low, high = estimate.interval(norm=metric == "procrustes") if with_interval else (np.nan, np.nan)
    least_possible = 0 if metric in NEVER_NEGATIVE else -1
    return np.clip([estimate.value, low, high], least_possible, 1)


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
