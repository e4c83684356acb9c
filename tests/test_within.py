"""`within`: the alignment between the seeds of one model.

Run as a script, this prints the coverage that docs/statistics.md quotes.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy.signal import lfilter
from scipy.stats import t as student

from relalign import compare
from relalign.toolkit.comparison.compare import compare_keeping_invalid
from relalign.toolkit.comparison.intervals import JackknifedScore

GROUPS = np.arange(200) // 10
STATE = np.random.default_rng(0).normal(size=(200, 4))


def seeds(count, noise, seed=1):
    rng = np.random.default_rng(seed)
    return {i: STATE + noise * rng.normal(size=STATE.shape) for i in range(count)}


@pytest.fixture(scope="module")
def result():
    spaces = {"three": seeds(3, 0.5), "one": STATE, "two": seeds(2, 1, seed=2)}
    return compare(spaces, groups=GROUPS, metrics=["cka", "cosine"], resamples=19)


def test_within_is_the_mean_over_pairs_of_different_seeds(result):
    each_pair = compare(seeds(3, 0.5), groups=GROUPS, metrics=["cka", "cosine"], resamples=0).table
    assert list(result.within) == list(result.table)
    assert result.within.a.tolist() == result.within.b.tolist() == ["three", "three", "two", "two"]
    np.testing.assert_allclose(result.within.score[:2], each_pair.groupby("metric").score.mean())
    assert (result.within.p_value == 1 / 20).all()
    assert (result.table.a != result.table.b).all()


def test_an_interval_needs_three_seeds(result):
    three, two = result.within[:2], result.within[2:]
    assert ((three.low < three.score) & (three.score < three.high)).all()
    assert two[["low", "high"]].isna().all(axis=None)
    assert any("needs 3 seeds" in note for note in result.notes)


def test_if_each_seed_adds_its_own_effect_the_interval_is_students_for_twice_the_mean_effect():
    effects = np.array([0.1, 0.3, 0.2, 0.45, 0.25])
    first, second = np.triu_indices(5, 1)
    scores = np.tile(effects[first] + effects[second], (12, 1))
    expected = student.interval(0.95, 4, 2 * effects.mean(), 2 * effects.std(ddof=1) / np.sqrt(5))
    assert JackknifedScore.within("model", 5, scores).interval() == pytest.approx(expected)


def test_the_diagonal_is_within_everywhere_and_empty_for_one_seed(result, tmp_path):
    three, two = result.within.query("metric == 'cka'").score
    assert list(result.matrix()) == ["three", "one", "two"]
    np.testing.assert_array_equal(np.diag(result.matrix("cka")), [three, np.nan, two])

    cells = {text.get_position(): text.get_text() for text in result.plot("cka").axes[0].texts}
    assert [cells.get((i + 0.5, i + 0.5)) for i in range(3)] == [f"{three:.2f}", None, f"{two:.2f}"]
    assert BeautifulSoup(result._repr_html_(), "html.parser").td.text == f"{three:.2f}"

    latex = result.to_latex("cka")
    assert f"three & three & cka & ${three:.3f}$ & $[" in latex
    assert f"two & two & cka & ${two:.3f}$ & -- & 0.05" in latex
    assert "one & one" not in latex

    result.to_csv(tmp_path / "all.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "all.csv").score, [*result.table.score, *result.within.score])


def test_the_seeds_of_one_model_can_be_compared_alone(result):
    alone = compare({"three": seeds(3, 0.5)}, groups=GROUPS, metrics=["cka", "cosine"], resamples=19)
    assert alone.table.empty
    pd.testing.assert_frame_equal(alone.within, result.within[:2])
    assert alone.matrix().shape == (1, 1)
    assert f"{alone.within.score[0]:.3f}" in repr(alone)
    assert alone.plot().axes[0].texts[0].get_text() == f"{alone.within.score[0]:.2f}"


def test_without_seeds_within_is_empty():
    within = compare(seeds(2, 1), metrics="cka", resamples=0).within
    assert within.empty and "score" in within


def test_with_against_each_set_has_its_own_within_and_the_matrix_has_no_diagonal():
    result = compare({"gru": seeds(2, 0.2)}, against={"gru": seeds(3, 2, seed=2)}, metrics="cka", resamples=0)
    assert result.within.a.tolist() == ["gru", "gru (against)"]
    assert result.within.score[0] > 0.9 > 0.3 > result.within.score[1]
    assert result.matrix().to_numpy().tolist() == [[result.table.score.item()]]


def test_seeds_that_drift_have_no_valid_test():
    walks = np.random.default_rng(1).normal(size=(3, 300, 8)).cumsum(axis=1)
    row = compare({"walk": dict(enumerate(walks))}, metrics="cka", resamples=9).within.iloc[0]
    assert row["null"] == "shift, invalid: drift"
    assert row[["low", "high", "p_value"]].isna().all()


def test_closer_asks_whether_a_model_is_closer_to_its_own_seeds(result):
    row = result.closer("three", "three", than="two").iloc[0]
    scores = result.matrix().loc["three"]
    assert row.difference == pytest.approx(scores["three"] - scores["two"])
    assert row.low < row.difference < row.high
    assert np.isnan(result.closer("two", "two", than="three").p_value[0])


# Calibration. Every seed is a noisy function of one AR(1) state with 4 features, in 20 trials of 10 steps.


def with_own_noise_level(state, rng):
    return state + rng.lognormal(-0.5, 0.4) * rng.normal(size=state.shape)


def with_own_linear_map(state, rng):
    return state @ rng.normal(size=(4, 6)) + 0.5 * rng.normal(size=(len(state), 6))


def with_rare_failures(state, rng):
    has_failed = rng.random() < 0.1
    return state + (3 if has_failed else 0.3) * rng.normal(size=state.shape)


@cache
def large_sample_scores(make_seed, metrics):
    rng = np.random.default_rng(0)
    tables = []
    for _ in range(8):
        state = rng.normal(size=(1000, 4))
        model = {seed: make_seed(state, rng) for seed in range(25)}
        tables.append(compare({"model": model}, metrics=metrics, anchors=16, resamples=0).within)
    return pd.concat(tables).groupby("metric").score.mean()


def coverage(make_seed, seed_count, repeats, metrics=("cosine", "cka", "procrustes")):
    """For each metric, how often the interval covers the score of infinitely many rows and seeds."""
    tables = []
    for repeat in range(repeats):
        rng = np.random.default_rng([seed_count, repeat])
        state = lfilter([0.6], [1, -0.8], rng.normal(size=(20, 40, 4)), axis=1)[:, 30:].reshape(200, 4)
        model = {seed: make_seed(state, rng) for seed in range(seed_count)}
        options = {"groups": GROUPS, "metrics": metrics, "anchors": 16, "resamples": 1, "seed": repeat}
        tables.append(compare_keeping_invalid({"model": model}, **options).within)
    table = pd.concat(tables, ignore_index=True)
    true_scores = table.metric.map(large_sample_scores(make_seed, metrics))
    return true_scores.between(table.low, table.high).groupby(table.metric).mean()


@pytest.mark.slow
@pytest.mark.parametrize("make_seed", [with_own_noise_level, with_own_linear_map])
def test_the_interval_covers_although_pairs_share_seeds(make_seed):
    assert coverage(make_seed, seed_count=5, repeats=30, metrics=("cka",)).item() >= 0.85


if __name__ == "__main__":
    for make_seed in (with_own_noise_level, with_own_linear_map, with_rare_failures):
        by_count = {count: coverage(make_seed, count, repeats=150) for count in (3, 5, 10)}
        print(make_seed.__name__, pd.DataFrame(by_count).round(3), sep="\n")
