"""Independent spaces that no reordering can test get NaN for their p-value and their interval, with the reason."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from relalign import compare
from relalign.toolkit.comparison.compare import compare_keeping_invalid

T, TRIALS = np.linspace(0, 1, 300)[:, None], np.arange(300) // 30


def noise(rng, k=8, memory=0):
    return lfilter([1], [1, -memory], rng.normal(size=(400, k)), axis=0)[100:]


def cycle(rng, period, N=300, blur=0.3):
    phase = 2 * np.pi * np.arange(N) / period + rng.uniform(0, 7)
    return np.c_[np.sin(phase), np.cos(phase)] @ rng.normal(size=(2, 6)) + blur * rng.normal(size=(N, 6))


def tables(make, groups, n=20, **options):
    options = {"metrics": ["cosine", "cka", "rsa"], "anchors": 16, "resamples": 39, "groups": groups} | options
    generators = [np.random.default_rng(seed) for seed in range(n)]
    results = [compare_keeping_invalid({"a": make(rng), "b": make(rng)}, **options) for rng in generators]
    return pd.concat(result.table for result in results), results[0].notes


@pytest.mark.parametrize(
    "make, groups, sign",
    [
        (lambda rng: noise(rng) + 0.2 * noise(rng).cumsum(0), TRIALS, "swap, invalid: trials"),
        (lambda rng: noise(rng) * (1 + 2 * T), TRIALS, "swap, invalid: trials"),
        (lambda rng: cycle(rng, 23), TRIALS, "swap, invalid: trials"),
        (lambda rng: noise(rng, memory=0.8), range(300), "swap, invalid: trials"),
        (lambda rng: noise(rng) + 3 * T * rng.normal(size=8), None, "shift, invalid: drift"),
        (lambda rng: noise(rng) + 5 * np.exp(-T / 0.02) * rng.normal(size=8), None, "shift, invalid: drift"),
        (lambda rng: noise(rng) * (1 + 2 * T), None, "shift, invalid: drift"),
        (lambda rng: cycle(rng, 70), None, "shift, invalid: period"),
        (lambda rng: noise(rng, 400, 0.8), None, "shift, invalid: memory"),
    ],
)
@pytest.mark.slow
def test_false_alarms_are_marked(make, groups, sign):
    table, notes = tables(make, groups)
    alarms = table.p_value <= 0.05
    assert alarms.mean() > 0.2 and (alarms & (table["null"] != sign)).groupby(table.metric).sum().max() <= 1
    assert any(f"'{sign.split(', ')[1]}' there is no valid test" in note for note in notes)


@pytest.mark.parametrize(
    "make, groups, null",
    [
        (lambda rng: noise(rng).cumsum(0), None, "shift, invalid: drift"),
        (lambda rng: cycle(rng, 70), None, "shift, invalid: period"),
        (lambda rng: noise(rng) + 0.2 * noise(rng).cumsum(0), TRIALS, "swap, invalid: trials"),
    ],
)
def test_an_invalid_test_keeps_its_score_and_has_no_p_value_or_interval(make, groups, null):
    rng = np.random.default_rng(0)
    spaces = {"a": make(rng), "b": make(rng)}
    misleading = compare_keeping_invalid(spaces, groups=groups, metrics="cka").table.iloc[0]
    assert misleading.low > 0  # although the spaces are independent

    result = compare(spaces, groups=groups, metrics="cka")
    row = result.table.iloc[0]
    assert row[["low", "high", "p_value"]].isna().all()
    assert row.score == misleading.score and row["null"] == null
    assert any("the p-value and the interval are NaN" in note for note in result.notes)


@pytest.mark.parametrize("groups", [None, TRIALS])
def test_independent_samples_that_were_sorted_can_be_tested_once_shuffled(groups):
    rng = np.random.default_rng(0)
    condition = (TRIALS >= 5)[:, None]
    a, b = noise(rng) + 2 * condition, noise(rng) + 2 * condition
    assert np.isnan(compare({"a": a, "b": b}, groups=groups, metrics="cka").table.p_value.item())

    rows = np.arange(300) if groups is None else np.arange(300).reshape(10, 30)
    shuffled = rng.permutation(rows).ravel()
    assert compare({"a": a[shuffled], "b": b[shuffled]}, groups=groups, metrics="cka").table.p_value.item() < 0.05


@pytest.mark.parametrize("groups", [None, TRIALS])
@pytest.mark.slow
def test_sound_data_are_seldom_marked_even_when_aligned(groups):
    def sound(rng):
        return noise(rng, memory=0.7) if groups is None else rng.normal(size=(10, 30, 8)).cumsum(1).reshape(300, 8)

    spaces = (sound(np.random.default_rng(seed)) for seed in range(40))
    nulls = [compare({"a": z, "b": 2 * z}, groups=groups, metrics="cka", resamples=1).table["null"][0] for z in spaces]
    assert sum("invalid" in null for null in nulls) <= 3


def test_one_sound_space_keeps_the_test_valid():
    rng = np.random.default_rng(0)
    result = compare({"a": noise(rng).cumsum(0), "b": noise(rng), "c": noise(rng).cumsum(0)}, metrics="cka")
    assert result.table["null"].tolist() == ["shift", "shift, invalid: drift", "shift"]
    for column in ("low", "high", "p_value"):
        assert result.table[column].isna().tolist() == [False, True, False]


@pytest.mark.slow
def test_intervals_cover_zero_for_a_dozen_random_walks():
    lengths = np.random.default_rng(0).integers(10, 50, 12)

    def walks(rng):
        return np.vstack([rng.normal(size=(n, 8)).cumsum(0) for n in lengths])

    table, _ = tables(walks, np.repeat(range(12), lengths), 50, metrics=["cka", "procrustes"], resamples=1)
    assert (table.low <= 0).groupby(table.metric).mean().min() >= 0.88


@pytest.mark.parametrize("period", [20, 21, 40])
def test_the_subsample_meets_every_phase_of_a_cycle(period):
    rng = np.random.default_rng(0)
    shared = cycle(rng, period, 20_000, 0)
    spaces = {name: shared + 0.3 * rng.normal(size=shared.shape) for name in "ab"}
    table = compare_keeping_invalid(spaces, metrics="cka").table
    assert table.p_value.item() == 0.005
