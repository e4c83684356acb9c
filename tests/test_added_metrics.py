"""`add_metric`: a function of two arrays gets the nulls and intervals of `compare`.

Run as a script, this prints the calibration that docs/statistics.md quotes.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import relalign as ra
from relalign import metrics
from relalign.errors import InputError
from relalign.toolkit.comparison.compare import compare_keeping_invalid

X, NOISE = np.random.default_rng(0).normal(size=(2, 120, 3))
Y = np.c_[X + 2 * NOISE, NOISE[:, 0] ** 2]
GROUPS = np.arange(120) // 10


def svcca(a, b):
    """The mean canonical correlation between the principal components that hold 99% of each space's variance."""

    def components(z):
        u, s, _ = np.linalg.svd(z - z.mean(0), full_matrices=False)
        return u[:, : np.searchsorted(np.cumsum(s**2) / np.sum(s**2), 0.99) + 1]

    return np.linalg.svd(components(a).T @ components(b), compute_uv=False).mean()


def biased_cka(a, b):
    a, b = a - a.mean(0), b - b.mean(0)
    return np.linalg.norm(a.T @ b) ** 2 / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)


def r_squared(a, b):
    """The share of b's variance that a linear map of a explains. It is not symmetric."""
    a, b = a - a.mean(0), b - b.mean(0)
    residual = b - a @ np.linalg.lstsq(a, b)[0]
    return 1 - np.sum(residual**2) / np.sum(b**2)


def negative_distance(a, b):
    return -100 * np.mean((a[:, 0] - b[:, 0]) ** 2)


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_a_built_in_metric_added_under_another_name_gets_the_same_scores_and_p_values(groups):
    ra.add_metric("mine", metrics.cka)
    spaces = {"x": X, "y": {0: Y, 1: Y[::-1]}, "noise": NOISE[::-1]}
    table = ra.compare(spaces, groups=groups, metrics=["cka", "mine"], resamples=39).table
    built_in, added = (table[table.metric == name].reset_index() for name in ("cka", "mine"))
    columns = ["a", "b", "score", "p_value", "null"]
    pd.testing.assert_frame_equal(added[columns], built_in[columns])
    assert added.p_value.nunique() > 1


def test_the_function_sees_the_values_as_given_and_its_range_is_not_cut():
    ra.add_metric("near", negative_distance)
    row = ra.compare({"x": X, "y": Y + 1}, groups=GROUPS, metrics="near", resamples=19).table.iloc[0]
    assert row.score == pytest.approx(negative_distance(X, Y + 1))
    assert row.low < row.score < row.high < -1


def test_the_interval_of_a_mean_over_rows_is_students_over_the_folds():
    ra.add_metric("near", negative_distance)
    row = ra.compare({"x": X, "y": Y}, metrics="near", resamples=1).table.iloc[0]
    by_fold = [negative_distance(a, b) for a, b in zip(np.split(X, 10), np.split(Y, 10), strict=True)]
    margin = 2.262157 * np.std(by_fold, ddof=1) / np.sqrt(10)
    assert [row.low, row.high] == pytest.approx([row.score - margin, row.score + margin])


def test_whitening_comes_before_the_function():
    ra.add_metric("mine", biased_cka)
    result = ra.compare({"x": X, "mixed": X @ np.tri(3)}, metrics="mine", whiten=True, resamples=0)
    assert result.table.score.item() == pytest.approx(1)


def test_a_function_may_change_its_arguments_draw_random_numbers_and_return_a_tensor():
    def careless(a, b):
        score = svcca(a, b) + 0.01 * np.random.rand()
        a[:] = 0
        return torch.tensor([score], requires_grad=True)

    ra.add_metric("careless", careless)
    x = X.copy()
    first, again = (ra.compare({"x": x, "y": Y}, metrics="careless", resamples=9).table for _ in range(2))
    pd.testing.assert_frame_equal(first, again)
    np.testing.assert_array_equal(x, X)


def test_closer_the_figure_and_latex_take_an_added_metric():
    ra.add_metric("not_far", negative_distance)
    result = ra.compare({"x": X, "near": X + NOISE, "far": Y}, metrics=["cka", "not_far"], resamples=9)
    closer = result.closer("x", "near", than="far").set_index("metric").loc["not_far"]
    assert closer.difference == pytest.approx(negative_distance(X, X + NOISE) - negative_distance(X, Y))
    assert closer.low > 0
    assert r"& not\_far &" in result.to_latex()

    of_cka, of_distance = (ax.collections[0].get_clim() for ax in result.plot().axes[:2])
    assert of_cka == (0, 1)
    assert of_distance[0] == pytest.approx(negative_distance(X, Y))


def test_a_note_names_a_metric_that_is_not_symmetric():
    ra.add_metric("r_squared", r_squared)
    ra.add_metric("svcca", svcca)
    result = ra.compare({"x": X, "y": Y}, metrics=["svcca", "r_squared"], resamples=0)
    assert result.table.score[1] == pytest.approx(r_squared(X, Y))
    assert [note.split()[0] for note in result.notes if "not symmetric" in note] == ["r_squared"]


def test_drifting_spaces_have_no_valid_test_by_an_added_metric_either():
    ra.add_metric("svcca", svcca)
    a, b = np.random.default_rng(1).normal(size=(2, 300, 8)).cumsum(axis=1)
    row = ra.compare({"a": a, "b": b}, metrics="svcca", resamples=9).table.iloc[0]
    assert row["null"] == "shift, invalid: drift"
    assert row[["low", "high", "p_value"]].isna().all()


@pytest.mark.parametrize(
    "name, function, message",
    [
        ("cka", svcca, "built-in metric"),
        ("my metric", svcca, "cannot name a metric"),
        ("bad", "svcca", "is a str; give a function"),
        ("bad", lambda a: 1, "fails with TypeError.*must take two NumPy arrays"),
        ("bad", lambda a, b: np.sum(a * b), r"shapes \(200, 24\) and \(200, 32\), fails with ValueError"),
        ("bad", lambda a, b: None, "returns a NoneType; return one real number"),
        ("bad", lambda a, b: a.T @ b, "returns several values"),
        ("bad", lambda a, b: (0.5, 0.01), "returns several values"),
        ("bad", lambda a, b: "0.5", "returns a str"),
        ("bad", lambda a, b: 1j, "returns a complex"),
        ("bad", lambda a, b: np.nan, "returns nan"),
        ("bad", lambda a, b: 1 - svcca(a, b), "if it is a distance, return its negative"),
    ],
)
def test_a_bad_function_is_refused_in_one_line_when_it_is_added(name, function, message):
    before = dict(metrics.METRICS)
    with pytest.raises(InputError, match=message) as error:
        ra.add_metric(name, function)
    assert "\n" not in str(error.value)
    assert before == metrics.METRICS


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda a, b: a[0, 20], r"the metric fragile, on spaces of shapes \(120, 3\) and \(120, 4\), fails with Index"),
        (lambda a, b: 1.0 if len(a) >= 120 else np.inf, r"returns inf on spaces of shapes \(108, 3\)"),
    ],
)
def test_a_function_that_fails_only_on_the_real_spaces_is_refused_when_it_is_used(function, message):
    ra.add_metric("fragile", function)
    with pytest.raises(InputError, match=message):
        ra.compare({"x": X, "y": Y}, metrics="fragile")


# Calibration. Space a has k features. Space b has k + 3: noise, plus a linear map of a times the strength.

ADDED = {"svcca": svcca, "biased_cka": biased_cka, "r_squared": r_squared}
STRENGTHS = {"independent": 0, "weak": 0.2, "strong": 1}
ROWS = {"independent rows": (1, 200, 0.0), "20 trials": (20, 10, 0.8), "one series": (1, 200, 0.8)}


def simulate(rng, trajectories, steps, memory, strength, k):
    """Three spaces a, b and c of AR(1) features. The last two are equally related to the first."""
    innovations = rng.normal(size=(trajectories, steps + 30, 3 * k + 6))
    features = lfilter([np.sqrt(1 - memory**2)], [1, -memory], innovations, axis=1)[:, 30:]
    a, noise_b, noise_c = np.split(features.reshape(trajectories * steps, -1), [k, 2 * k + 3], axis=1)
    signal = strength * a @ np.random.default_rng(0).normal(size=(k, k + 3)) / np.sqrt(k)
    return {"a": a, "b": signal + 0.5 * noise_b, "c": signal + 0.5 * noise_c}


@cache
def large_sample_score(metric, strength, k):
    if strength == 0:
        return 0.0
    spaces = simulate(np.random.default_rng(0), 1, 100_000, 0.0, strength, k)
    return ADDED[metric](spaces["a"], spaces["b"])


def calibrate(rows, relation, repeats, names=tuple(ADDED), k=5):
    """For each metric, how often p <= 0.05, how often the interval covers, and how often `closer` finds p < 0.05."""
    for name in names:
        ra.add_metric(name, ADDED[name])
    trajectories, steps, memory = ROWS[rows]
    strength = STRENGTHS[relation]
    groups = np.arange(trajectories * steps) // steps
    resamples = 1 if relation == "weak" else 19  # a weak relation has no right answer for the p-value

    outcomes = []
    for seed in range(repeats):
        a, b, c = simulate(np.random.default_rng([1, seed]), trajectories, steps, memory, strength, k).values()
        options = {"groups": groups, "metrics": names, "resamples": resamples, "seed": seed}
        result = compare_keeping_invalid({"a": a}, against={"b": b, "c": c}, **options)
        closer = result.closer("a", "b", than="c").set_index("metric")
        for row in result.table[result.table.b == "b"].itertuples():
            covers = row.low <= large_sample_score(row.metric, strength, k) <= row.high
            outcomes.append([row.metric, row.p_value <= 0.05, covers, closer.p_value[row.metric] < 0.05])
    return pd.DataFrame(outcomes, columns=["metric", "significant", "covered", "closer"]).groupby("metric").mean()


@pytest.mark.slow
@pytest.mark.parametrize("rows", ROWS)
def test_svcca_is_calibrated(rows):
    independent = calibrate(rows, "independent", repeats=25, names=["svcca"]).loc["svcca"]
    assert independent.significant <= 4 / 25  # at a true 5%, five or more have a chance below 1%
    assert independent.covered >= 0.8  # the plain jackknife covers in none
    assert independent.closer <= 4 / 25

    related = calibrate(rows, "strong", repeats=10, names=["svcca"]).loc["svcca"]
    assert related.significant == 1
    assert related.covered >= 0.8


if __name__ == "__main__":
    narrow = {(rows, relation): calibrate(rows, relation, 200) for rows in ROWS for relation in STRENGTHS}
    print(pd.concat(narrow).round(3).to_string())
    wide = {rows: calibrate(rows, "independent", 100, k=40) for rows in ROWS}
    print(pd.concat(wide).round(3).to_string())
