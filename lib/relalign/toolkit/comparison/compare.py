"""`compare`: scores with intervals and p-values for pairs of spaces. Shapes: N rows, k features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array
from tqdm import tqdm

from relalign.errors import InputError, enough_memory
from relalign.toolkit.comparison import notes, validity
from relalign.toolkit.comparison.carriers import check_carriers
from relalign.toolkit.comparison.evaluators import choose_evaluators
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.evaluators.plain import PlainEvaluator
from relalign.toolkit.comparison.groups import Groups
from relalign.toolkit.comparison.inputs import match_rows
from relalign.toolkit.comparison.intervals import MIN_SEEDS_WITHIN, JackknifedScore, assign_folds, jackknife_subsets
from relalign.toolkit.comparison.nulls import Null, choose_null, p_values
from relalign.toolkit.comparison.options import Options
from relalign.toolkit.comparison.prepared import PreparedSpaces
from relalign.toolkit.comparison.result import Comparison
from relalign.toolkit.comparison.roster import ModelKey, ModelPair, Roster

MAX_SQUARE = 20_000  # the side of the largest matrix that is decomposed
PROGRESS_BAR = "compare: {percentage:3.0f}% |{bar:25}| {elapsed} spent"
COLUMNS = ["a", "b", "metric", "score", "low", "high", "p_value", "null"]


def compare(
    spaces: Mapping,
    *,
    against: Mapping | None = None,
    groups: Groups = None,
    metrics: Iterable[str] = Options.metrics,
    anchors: int = Options.anchors,
    whiten: bool = Options.whiten,
    resamples: int = Options.resamples,
    seed: int = Options.seed,
) -> Comparison:
    """Score how alike each pair of spaces is, with a 95% interval and a p-value that suit time series.

    Args:
        spaces: Names, each with an (N, k) array, tensor, DataFrame or path, or what `read` returns; k may differ.
            Row i is the same sample in each, unless the rows carry times or ids, which then match and order them. A
            dict in the place of an array holds several seeds of one model, and a list holds trials or batches.
        against: A second such dict. Then only the pairs across the two are scored.
        groups: The trajectory of each row. None takes the trials that the spaces carry, and if there are none, treats
            the rows as one series. That also suits independent rows.
        metrics: Any of cosine, rank, top1, cka, rsa, procrustes, knn and dsa, which `relalign.metrics` defines, and
            any name given to `add_metric`.
        anchors: How many rows serve as anchors for cosine, rank and top1. At most half of the rows do.
        whiten: Make every score invariant to invertible linear maps of a space.
        resamples: The most draws from the null, so p is at least 1 / (resamples + 1). With 0, the scores come alone.
        seed: Fixes the anchors, the subsamples and the draws from the null.

    Returns:
        A `Comparison`. Its `table` has a row for each pair and metric, and `within` has the same between the seeds of
        each model. Where the data allow no valid test, as when both spaces drift, the p-value and the interval are NaN.
        The column `null` and the notes then give the reason.

    Example:
        >>> z, noise = np.random.default_rng(0).normal(size=(2, 200, 3))
        >>> result = compare({"z": z}, against={"copy": 5 * z, "noise": noise}, metrics="cka")
        >>> result.table.score.abs().round(1).tolist()
        [1.0, 0.0]
        >>> (result.table.p_value < 0.05).tolist()
        [True, False]
    """
    options = {"metrics": metrics, "anchors": anchors, "whiten": whiten, "resamples": resamples, "seed": seed}
    result = compare_keeping_invalid(spaces, against=against, groups=groups, **options)
    return replace(result, table=_without_invalid_tests(result.table), within=_without_invalid_tests(result.within))


def compare_keeping_invalid(
    spaces: Mapping, *, against: Mapping | None = None, groups: Groups = None, **options: Any
) -> Comparison:
    """As `compare`, but invalid tests keep their numbers. This serves to measure how wrong those numbers are.

    Args:
        spaces: As for `compare`.
        against: As for `compare`.
        groups: As for `compare`.
        **options: The other options of `compare`.

    Returns:
        A `Comparison` in which only the column `null` marks an invalid test.

    Example:
        Two independent random walks seem related.

        >>> a, b = np.random.default_rng(1).normal(size=(2, 300, 8)).cumsum(axis=1)
        >>> row = compare_keeping_invalid({"a": a, "b": b}, metrics="cka").table.iloc[0]
        >>> bool(row.low > 0), row["null"]
        (True, 'shift, invalid: drift')
    """
    return _compare(Roster(spaces, against), groups, Options(**options))


def point_scores(spaces: Mapping, **options: Any) -> pd.DataFrame:
    """Score each pair of spaces, without intervals or p-values.

    Args:
        spaces: As for `compare`.
        **options: `metrics`, `anchors`, `whiten` or `seed`, as for `compare`.

    Returns:
        The columns a, b, metric and score of the table of `compare`.

    Example:
        >>> z = np.random.default_rng(0).normal(size=(50, 3))
        >>> point_scores({"z": z, "copy": -z}, metrics="rsa").round(6)
           a     b metric  score
        0  z  copy    rsa    1.0
    """
    result = _compare(Roster(spaces), None, Options(resamples=0, **options))
    return result.table[["a", "b", "metric", "score"]].copy()


@dataclass
class _Findings:
    """What one metric finds for each pair of models. Without a test, the last two are None."""

    evaluator: Evaluator
    scores: dict[ModelPair, JackknifedScore]
    p_values: dict[ModelPair, float] | None = None
    null: Null | None = None


@enough_memory("compare fewer or narrower spaces at a time")
def _compare(roster: Roster, groups: Groups, options: Options) -> Comparison:
    """The steps of a comparison."""
    metrics = list(options.metrics)
    wants_tests = options.resamples > 0
    tables, trials, readings, input_notes = match_rows(roster.sources, groups)
    _check_spaces({label: table.values for label, table in tables.items()}, options)
    input_notes += check_carriers(tables, roster.all_pairs)
    metrics_by_evaluator = choose_evaluators(metrics)

    # The progress bar has a stage for preparing the spaces. Then each evaluator has one to score, and one to test.
    stages = 1 + len(metrics_by_evaluator) * (2 if wants_tests else 1)
    with tqdm(total=stages + 1e-6, bar_format=PROGRESS_BAR, delay=3, mininterval=1, miniters=0) as bar:
        data = PreparedSpaces(np.bincount(trials), options, PlainEvaluator in metrics_by_evaluator, bar.update)
        for label in data.with_progress(list(tables)):
            data.add(label, tables.pop(label).values)  # letting each array go halves the memory that is needed

        evaluators = [evaluator(data, names) for evaluator, names in metrics_by_evaluator.items()]
        findings: dict[str, _Findings] = {}
        for evaluator in evaluators:
            findings |= _score(evaluator, roster, with_intervals=wants_tests)
            if wants_tests:
                _test(evaluator, roster, findings)
        signs = _signs_by_model(data, roster) if wants_tests else {}
        bar.n = bar.total

    findings = {metric: findings[metric] for metric in metrics}  # in the order that was asked for
    nulls = {metric: finding.null for metric, finding in findings.items() if finding.null is not None}
    all_notes = input_notes + notes.describe(roster, evaluators, nulls, signs)
    scores = {metric: finding.scores for metric, finding in findings.items()}
    table = _table(roster, findings, signs, wants_tests)
    is_within = np.repeat([a == b for a, b in roster.pairs], len(metrics))
    between = table[~is_within].reset_index(drop=True)
    within = table[is_within].reset_index(drop=True)
    return Comparison(between, within, all_notes, scores, readings)


def _check_spaces(arrays: dict[str, Array], options: Options) -> None:
    """Refuse a space that is constant, or too large for what was asked."""
    needs_square_matrix = options.whiten or {"cka", "procrustes", "dsa"} & set(options.metrics)
    for label, z in arrays.items():
        if (z[:100] == z[0]).all() and (z == z[0]).all():  # the first test spares most spaces the second
            raise InputError(f"space {label!r} is constant, so it has no geometry; leave it out")
        if needs_square_matrix and min(z.shape) > MAX_SQUARE:
            problem = f"space {label!r} has over {MAX_SQUARE:,} of both rows and features"
            raise InputError(f"{problem}, the limit of cka, procrustes, dsa and whitening; give fewer of either")


def _score(evaluator: Evaluator, roster: Roster, with_intervals: bool) -> dict[str, _Findings]:
    """Score every pair of models by each of an evaluator's metrics."""
    subsets = jackknife_subsets(assign_folds(evaluator.data.lengths))
    if not with_intervals:
        subsets = subsets[:1]  # all rows

    findings = {}
    for metric, all_scores in zip(evaluator.metrics, evaluator.scores(roster.all_pairs, subsets), strict=True):
        _, most = evaluator.score_range(metric)
        all_scores = all_scores.clip(-most, most)  # a debiased score may be negative even if its metric never is
        scores = {}
        for (a, b), of_seeds in roster.split(all_scores).items():
            if a == b:
                scores[a, b] = JackknifedScore.within(a, len(roster.seeds[a]), of_seeds)
            else:
                seeds_by_seeds = of_seeds.reshape(-1, len(roster.seeds[a]), len(roster.seeds[b]))
                scores[a, b] = JackknifedScore.between(a, b, seeds_by_seeds)
        findings[metric] = _Findings(evaluator, scores)
    return findings


def _test(evaluator: Evaluator, roster: Roster, findings: dict[str, _Findings]) -> None:
    """Add p-values to the findings of an evaluator's metrics, if they have a test."""
    data = evaluator.data
    null = choose_null(data.lengths, evaluator.most_tested_rows, data.rng("test"), data.spaces)
    statistic = evaluator.statistic(null.rows)
    if statistic is None:
        return
    orders = list(null.orders(data.options.resamples, data.rng("null")))
    p_by_metric = p_values(statistic, null, list(roster.pairs.values()), data.with_progress(orders))
    for metric, p_by_pair in zip(evaluator.metrics, p_by_metric, strict=True):
        findings[metric].p_values = dict(zip(roster.pairs, p_by_pair, strict=True))
        findings[metric].null = null


def _signs_by_model(data: PreparedSpaces, roster: Roster) -> dict[ModelKey, validity.Signs]:
    """How strongly each model speaks against the assumptions of the null, as the median over its seeds."""
    null = choose_null(data.lengths, Evaluator.most_tested_rows, data.rng("test"), data.spaces)
    by_space = [validity.measure_signs(z, null, data.rng("signs")) for z in data.spaces]
    by_model = {}
    for model, seeds in roster.seeds.items():
        by_model[model] = {sign: float(np.median([by_space[seed][sign] for seed in seeds])) for sign in by_space[0]}
    return by_model


def _table(
    roster: Roster, findings: dict[str, _Findings], signs: dict[ModelKey, validity.Signs], with_intervals: bool
) -> pd.DataFrame:
    """A row for each pair of models and each metric, with the rows of a model against itself last."""
    rows = []
    for a, b in roster.pairs:
        names = [a.name, b.name]
        has_interval = with_intervals
        if a == b:
            names = [roster.labels[a], roster.labels[a]]  # the label tells apart two sets' models of one name
            has_interval = with_intervals and len(roster.seeds[a]) >= MIN_SEEDS_WITHIN

        for metric, finding in findings.items():
            score = finding.scores[a, b]
            low, high = finding.evaluator.interval(metric, score) if has_interval else (np.nan, np.nan)
            numbers = np.clip([score.value, low, high], *finding.evaluator.score_range(metric))
            if finding.null is None or finding.p_values is None:
                p_value, null = np.nan, "none"
            else:
                p_value = finding.p_values[a, b]
                null = validity.describe_null(finding.null.name, validity.shared_sign(signs[a], signs[b]))
            rows.append([*names, metric, *numbers, p_value, null])

    table = pd.DataFrame(rows, columns=COLUMNS)
    if len({type(model.name) for model in roster.seeds}) > 1:  # pandas would turn 1 into 1.0, and None into NaN
        table["a"] = pd.Series([row[0] for row in rows], dtype=object)
        table["b"] = pd.Series([row[1] for row in rows], dtype=object)
    return table


def _without_invalid_tests(table: pd.DataFrame) -> pd.DataFrame:
    """The interval goes with the p-value, since for independent drifting spaces it excludes 0 just as often."""
    table = table.copy()
    table.loc[validity.is_invalid(table), ["low", "high", "p_value"]] = np.nan
    return table
