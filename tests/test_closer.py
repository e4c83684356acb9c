"""Seeds and paired differences."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_1samp, ttest_ind

from relalign import compare
from relalign.errors import InputError
from relalign.toolkit.comparison.intervals import JackknifedScore

GROUPS = np.arange(200) // 10
RNG = np.random.default_rng(0)
STATE = RNG.normal(size=(200, 4))


def seeds(*noises, rng=RNG):
    return {i: STATE + noise * rng.normal(size=STATE.shape) for i, noise in enumerate(noises)}


def closer(a, b, c, **options):
    options = {"groups": GROUPS, "metrics": "cka", "resamples": 1} | options
    return compare({"a": a, "b": b, "c": c}, **options).closer("a", "b", than="c")


def test_the_jackknife_of_a_mean_gives_students_interval_and_test():
    x = np.random.default_rng(0).normal(size=8) + 0.5
    estimate = JackknifedScore(x.mean(), x.mean(), (x.sum() - x) / 7, {})
    np.testing.assert_allclose(estimate.interval(), ttest_1samp(x, 0).confidence_interval())
    assert estimate.p_value() == pytest.approx(ttest_1samp(x, 0, alternative="greater").pvalue)


def test_seeds_alone_give_welchs_test():
    b, c = np.random.default_rng(0).normal([[0.5], [0.6]], [[0.1], [0.3]], size=(2, 5))
    with_b = JackknifedScore.between("a", "b", np.tile(b, (12, 1, 1)))
    with_c = JackknifedScore.between("a", "c", np.tile(c, (12, 1, 1)))
    difference = with_b - with_c
    np.testing.assert_allclose(difference.interval(), ttest_ind(b, c, equal_var=False).confidence_interval())
    assert difference.p_value() == pytest.approx(ttest_ind(b, c, equal_var=False, alternative="greater").pvalue)


def test_a_row_is_the_mean_over_all_pairs_of_seeds():
    a, b = seeds(0.2, 1), seeds(0.5, 0.5, 2)
    table = compare({"a": a, "b": b}, groups=GROUPS, resamples=39).table
    each = compare(a, against=b, groups=GROUPS, resamples=0).table.groupby("metric", sort=False).score.mean()
    assert (table.a + table.b).tolist() == ["ab"] * 6 and (table.p_value == 1 / 40).all()
    np.testing.assert_allclose(table.score, each)


def test_one_seed_is_a_plain_space():
    a, b = seeds(1), seeds(1)
    pd.testing.assert_frame_equal(*(compare({"a": z, "b": b}, resamples=9).table for z in (a, a[0])))


def test_pairing_shows_a_difference_that_overlapping_intervals_hide():
    rng = np.random.default_rng(1)
    noise = rng.normal(size=STATE.shape) * rng.uniform(0, 2, 20)[GROUPS, None]
    result = compare({"a": STATE, "b": STATE + noise, "c": STATE + 1.2 * noise}, groups=GROUPS, metrics="cka")
    ab, ac = result.table.iloc[0], result.table.iloc[1]
    found, back = result.closer("a", "b", than="c").iloc[0], result.closer("a", "c", than="b").iloc[0]
    assert list(found.index) == ["metric", "difference", "low", "high", "p_value"]
    assert ab.low < ac.high and found.low > 0 and found.p_value < 0.001 < 0.999 < back.p_value
    assert [found.difference, found.low] == pytest.approx([ab.score - ac.score, -back.high])


def test_one_lucky_seed_is_not_a_closer_model():
    a, b, c = seeds(0.3), seeds(0.2, 1.5, 1), seeds(1, 0.9, 1.1)
    assert closer(a, b[0], c).p_value.item() < 0.01 < 0.1 < closer(a, b, c).p_value.item()


@pytest.mark.parametrize("n", [2, 4])
@pytest.mark.slow
def test_equal_models_seldom_differ(n):
    rng = np.random.default_rng(n)
    models = ([seeds(*rng.lognormal(0, 0.3, n), rng=rng) for _ in range(3)] for _ in range(50))
    table = pd.concat(closer(*three) for three in models)
    assert (table.p_value < 0.05).mean() <= 0.08 and ((table.low < 0) & (table.high > 0)).mean() >= 0.88


def test_a_copy_is_no_closer():
    b = seeds(1)[0]
    table = closer(STATE, b, 3 * b[:, ::-1], metrics=["cosine", "cka", "procrustes"])
    assert (table.p_value == 0.5).all() and table.difference.abs().max() < 1e-12


def test_closer_reaches_across_sets_from_either_side():
    near, far = seeds(0.3, 2).values()
    result = compare({"0": STATE, "1": far}, against={"0": near, "2": far + near}, metrics="cka", resamples=1)
    scores = result.matrix()
    assert result.closer("0", "0", than="2").difference.item() == scores.loc["0", "0"] - scores.loc["0", "2"]
    assert result.closer("2", "0", than="1").difference.item() == scores.loc["0", "2"] - scores.loc["1", "2"]


def test_closer_has_no_p_value_or_interval_if_one_of_its_scores_has_no_valid_test():
    rng = np.random.default_rng(0)
    spaces = {"walk": rng.normal(size=(200, 4)).cumsum(0), "other walk": rng.normal(size=(200, 4)).cumsum(0)}
    spaces |= {"noise": rng.normal(size=(200, 4)), "other noise": rng.normal(size=(200, 4))}
    result = compare(spaces, metrics="cka", resamples=1)
    scores = result.matrix().loc["walk"]

    for b, than in [("other walk", "noise"), ("noise", "other walk")]:
        row = result.closer("walk", b, than=than).iloc[0]
        assert row[["low", "high", "p_value"]].isna().all() and row.warning == "invalid: drift"
        assert row.difference == pytest.approx(scores[b] - scores[than])

    valid = result.closer("walk", "noise", than="other noise")
    assert valid.notna().all(axis=None) and "warning" not in valid


@pytest.mark.slow
def test_closer_by_dsa_does_not_depend_on_the_other_metrics():
    pytest.importorskip("DSA")
    walks = np.random.default_rng(0).normal(size=(3, 200, 4)).cumsum(1)
    alone = closer(*walks, groups=None, metrics="dsa")
    beside_cka = closer(*walks, groups=None, metrics=["dsa", "cka"])
    assert beside_cka.p_value[0] == alone.p_value[0] and np.isnan(beside_cka.p_value[1])
    assert beside_cka.warning.tolist() == ["", "invalid: drift"]


@pytest.mark.parametrize(
    "names, resamples, message",
    [("abd", 1, "unknown space 'd'; choose from 'a'"), ("abb", 1, "three different"), ("abc", 0, "resamples above 0")],
)
def test_closer_refuses_in_one_line(names, resamples, message):
    result = compare(dict(zip("abc", seeds(1, 1, 1).values(), strict=True)), metrics="cka", resamples=resamples)
    with pytest.raises(InputError, match=message):
        result.closer(*names[:2], than=names[2])
