"""`compare`: its calibration, its nulls, the forms of input that it takes, and its messages."""

import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

from relalign.errors import InputError
from relalign.metrics import DEFAULT_METRICS
from relalign.toolkit.comparison.compare import compare, compare_keeping_invalid, point_scores
from relalign.toolkit.comparison.nulls import choose_null

MIX = np.random.default_rng(0).normal(size=(5, 8)) / 5**0.5
MIXED = [(1, 3), (0.2, 5), (0.1, 3), (0, 90)]  # the signal and the width of a space
X, Y = np.random.default_rng(1).normal(size=(2, 30, 3))


def autoregressive(rng, G, T, k):
    """G stationary trajectories of T steps, end to end, with variance 1 and lag-one correlation 0.8."""
    return lfilter([0.6], [1, -0.8], rng.normal(size=(G, T + 50, k)), axis=1)[:, 50:].reshape(-1, k)


def two_spaces(rng, G, T, copy):
    a, noise = autoregressive(rng, G, T, 5), autoregressive(rng, G, T, 8)
    return {"a": a, "b": a @ MIX + 0.5 * noise if copy else noise}


def labels(lengths):
    return np.repeat(np.arange(len(lengths)), lengths)


def quick(a, b, **options):
    return compare({"a": a, "b": b}, **{"resamples": 39, **options})


def trials(n, G, T, copy):
    options = {"groups": labels([T] * G), "resamples": 39, "anchors": 16}
    data = (two_spaces(np.random.default_rng([G, seed]), G, T, copy) for seed in range(n))
    return pd.concat(compare(spaces, seed=seed, **options).table for seed, spaces in enumerate(data))


def noted(result, words):
    return any(words in note for note in result.notes)


@pytest.mark.parametrize("G, T", [(20, 8), (1, 160), (3, 50)])
@pytest.mark.slow
def test_independent_autocorrelated_spaces_are_seldom_significant(G, T):
    table = trials(25, G, T, copy=False)
    assert ((table.p_value < 0.05).groupby(table.metric).sum() <= 4).all()  # P(5 or more of 25) < 1%
    assert table.p_value.mean() > 0.35


def test_the_same_spaces_fool_a_row_shuffle():
    spaces = two_spaces(np.random.default_rng(0), 1, 160, copy=False)
    assert compare_keeping_invalid(spaces, groups=range(160), metrics="cka").table.p_value.item() < 0.05
    assert np.isnan(compare(spaces, groups=range(160), metrics="cka").table.p_value.item())


@pytest.mark.parametrize("G, T", [(20, 8), (1, 160)])
@pytest.mark.slow
def test_a_noisy_copy_is_detected_and_intervals_cover(G, T):
    large = point_scores(two_spaces(np.random.default_rng(0), 20_000, 1, copy=True), anchors=16)
    table = trials(20, G, T, copy=True).merge(large[["metric", "score"]], on="metric", suffixes=("", "_large"))
    assert ((table.p_value < 0.05).groupby(table.metric).sum() >= 18).all()
    assert (table.score_large.between(table.low, table.high).groupby(table.metric).sum() >= 16).all()
    assert (table.high - table.low).mean() < 0.35


@pytest.mark.slow
def test_swaps_hold_for_random_walks_of_unequal_length():
    lengths, p_values = [10, 12, 12, 15, 20, 25, 30, 40], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        a, b = (np.vstack([rng.normal(size=(T, 4)).cumsum(0) for T in lengths]) for _ in range(2))
        result = quick(a, b, groups=labels(lengths), metrics=["cosine", "cka"], anchors=16, seed=seed)
        p_values.append(result.table.p_value)
    assert (np.sum(np.array(p_values) < 0.05, axis=0) <= 6).all()
    assert noted(result, "first 12 rows of the 7")


def test_a_shared_time_course_belongs_to_the_swap_null():
    course = np.tile(np.random.default_rng(0).normal(size=(10, 3)), (8, 1))
    table = quick(course, course, groups=labels([10] * 8)).table
    np.testing.assert_allclose(table.score, 1)
    assert (table.p_value == 1).all()


def test_one_drifting_series_gets_a_warning():
    rng = np.random.default_rng(0)
    result = quick(rng.normal(size=(300, 8)).cumsum(0), autoregressive(rng, 1, 300, 8), metrics="cka")
    assert noted(result, "'a' is still correlated") and not noted(result, "'b' is still correlated")


@pytest.mark.parametrize(
    "lengths, null, words",
    [
        ([60], "shift", "stationary"),
        ([30, 30], "shift", "too few trajectories"),
        ([25, 20, 14, 1], "shift", "too few trajectories"),
        ([52, 2, 2, 2, 2], "shift", "differ too much in length"),
        ([30, 30, 30, 30, 1], "shift", "differ too much in length"),
        ([12] * 5, "swap", "whole trajectories"),
        ([1] * 60, "swap", "whole trajectories"),
    ],
)
def test_every_grouping_gets_a_null_that_can_reject(lengths, null, words):
    z = np.random.default_rng(0).normal(size=(sum(lengths), 3))
    result = quick(z, z, groups=labels(lengths), resamples=199)
    assert set(result.table["null"]) == {null} and noted(result, words)
    assert result.table.notna().all(axis=None) and (result.table.p_value < 0.05).all()


@pytest.mark.parametrize("lengths", [[5000], [900, 70, 3], [40] * 30, [2] * 900, [3000] + [1] * 2000])
def test_nulls_stay_in_their_limit_and_keep_trajectories_whole(lengths):
    rng = np.random.default_rng(0)
    null = choose_null(np.array(lengths), 200, rng)
    order, group = null.draw_order(rng), labels(lengths)[null.rows]
    assert 100 < len(order) <= 200 and sorted(order) == list(range(len(order)))
    assert len(set(zip(group, group[order], strict=True))) == len(set(group))


@pytest.mark.parametrize("groups, orders", [(None, 30), (labels([6] * 5), 120), (labels([20, 10]), 200)])
def test_few_orders_are_all_tried_once(groups, orders):
    table = quick(X, X, groups=groups, metrics="cka", resamples=999).table
    assert table.p_value.item() == 1 / orders


def test_scores_alone_are_the_same_scores():
    spaces = {"x": X, "wide": np.tanh(np.tile(X, 20) * np.arange(1, 61)), "y": Y}
    full, alone = (compare(spaces, metrics=[*DEFAULT_METRICS, "knn"], resamples=n).table for n in (9, 0))
    pd.testing.assert_frame_equal(alone.iloc[:, :4], full.iloc[:, :4], atol=1e-12)
    assert alone[["low", "high", "p_value"]].isna().all(axis=None) and set(alone["null"]) == {"none"}


def test_a_pair_has_the_same_p_values_among_others_as_alone():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 4))
    spaces = {i: s * x @ rng.normal(size=(4, k)) + rng.normal(size=(80, k)) for i, (s, k) in enumerate(MIXED)}
    options = {"metrics": [*DEFAULT_METRICS, "knn"], "resamples": 59, "anchors": 8}
    together = compare(spaces, **options).table
    alone = pd.concat(compare({a: spaces[a], b: spaces[b]}, **options).table for a, b in combinations(spaces, 2))
    pd.testing.assert_frame_equal(together, alone.reset_index(drop=True))
    assert together.p_value.nunique() > 15


def test_against_scores_the_pairs_across_two_sets_whose_names_may_repeat():
    result = compare({"0": X, "1": X + Y}, against={"0": Y, "1": X, "2": X - Y}, resamples=9)
    assert result.matrix("cka").shape == (2, 3) and result.matrix("cka").loc["0", "1"] == pytest.approx(1)
    alone = quick(X + Y, Y, resamples=9).table
    pd.testing.assert_frame_equal(result.table.iloc[18:24, 2:].reset_index(drop=True), alone.iloc[:, 2:])


def test_the_scores_of_the_first_release_stay():
    table = compare({"a": X, "b": np.tanh(X + Y)}, groups=labels([5] * 6)).table
    np.testing.assert_allclose(
        table.score, [0.3205027187, 0.3276190476, 0.0833333333, 0.4182242088, 0.3471352325, 0.6731281044], atol=1e-9
    )
    np.testing.assert_allclose(table.p_value, [0.005, 0.005, 0.6666666666666666, 0.005, 0.005, 0.005])


@pytest.mark.parametrize(
    "spaces, message",
    [
        (dict.fromkeys(range(501), "absent.npy"), "501 spaces, seeds included, exceed the limit of 500"),
        ({"a": dict.fromkeys(range(500), X), "b": X}, "501 spaces"),
        ({"a": X[:10], "b": np.broadcast_to(np.float32(Y[:10, :1]), (10, 1_000_001))}, "limit of 1,000,000"),
    ],
)
def test_input_past_a_limit_is_refused(spaces, message):
    with pytest.raises(InputError, match=message):
        compare(spaces)


def test_only_the_metrics_that_decompose_a_space_limit_its_smaller_side(monkeypatch):
    monkeypatch.setattr("relalign.toolkit.comparison.compare.MAX_SQUARE", 2)
    assert quick(X, X, metrics="cosine").table.score.item() == pytest.approx(1)
    with pytest.raises(InputError, match="over 2 of both rows and features"):
        quick(X, X, metrics="cka")


def test_wide_noise_scores_low_by_default():
    result = compare(dict(zip("ab", np.random.default_rng(0).normal(size=(2, 100, 1000)), strict=True)))
    assert result.table.set_index("metric").score["cosine"] < 0.15
    assert noted(result, "50 (reduced from 80") and noted(result, "more features than rows")


@pytest.mark.slow
def test_memory_is_linear_in_the_rows_and_subsampling_is_reported():
    a, b = np.random.default_rng(0).normal(size=(2, 50_000, 4))
    tracemalloc.start()
    result = quick(a, b, resamples=3, anchors=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * a.nbytes
    assert noted(result, "cosine, rank, top1 use a subsample of 5000 of the 50000 rows")
    assert noted(result, "rsa use a subsample of 500 ") and noted(result, "p-values of cosine")


def test_table_is_reproducible_and_independent_of_what_else_is_compared():
    spaces = {"x": X, "y": Y, "z": X + Y}
    result = compare(spaces, resamples=39)
    table = result.table
    assert list(table) == ["a", "b", "metric", "score", "low", "high", "p_value", "null"]
    assert list(table.a + table.b + table.metric) == [p + m for p in ("xy", "xz", "yz") for m in DEFAULT_METRICS]
    assert table.score.between(table.low, table.high).all()
    assert "procrustes" in repr(result) and result.notes[0] in repr(result)
    pd.testing.assert_frame_equal(point_scores(spaces), table.iloc[:, :4])
    alone = compare({"y": Y, "z": X + Y}, metrics=["rank"], resamples=39).table
    pd.testing.assert_frame_equal(alone, table.iloc[[13]].reset_index(drop=True))
    assert compare(spaces, metrics="cosine", seed=1).table.score[0] != table.score[0]


def test_whitening_makes_the_whole_table_invariant():
    mapped = quick(X @ [[5, 1, 0], [0, 1, 2], [1, 0, 0.1]], X + Y, whiten=True).table
    pd.testing.assert_frame_equal(mapped, quick(X, X + Y, whiten=True).table, atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        lambda z: torch.tensor(z, requires_grad=True),
        lambda z: torch.tensor(z).half(),
        lambda z: torch.tensor(z).bfloat16(),
        lambda z: pd.DataFrame(z).astype("Int64"),
        lambda z: z.astype(np.int8),
        lambda z: z.tolist(),
    ],
)
def test_forms_of_a_space(convert):
    z = (40 * X).round().clip(-127, 127)
    pd.testing.assert_frame_equal(quick(convert(z), Y).table, quick(z, Y).table)


def test_a_vector_is_one_feature_and_input_is_not_changed():
    x, y = X.copy(), Y.copy()
    pd.testing.assert_frame_equal(quick(x[:, 0], y, whiten=True).table, quick(x[:, :1], y, whiten=True).table)
    assert (x == X).all() and (y == Y).all()


def test_groups_may_be_interleaved_and_of_any_type():
    expected, groups = quick(X, X + Y, groups=labels([5] * 6)).table, labels([5] * 6)
    order, names = np.arange(30).reshape(6, 5).T.ravel(), ["b", 1, "1", ("s", 2), 2.5, frozenset()]
    for given in [
        [names[g] for g in groups[order]],
        torch.tensor(groups[order]),
        list(torch.tensor(groups[order])),  # a tensor for each row, as a loop over a data loader leaves them
        pd.DataFrame(groups[order]),
    ]:
        pd.testing.assert_frame_equal(quick(X[order], (X + Y)[order], groups=given).table, expected)


def test_groups_whose_index_is_in_another_order_than_the_rows_are_refused():
    ids = [f"sample {i}" for i in range(30)]
    a, b = pd.DataFrame(X, index=ids), pd.DataFrame(X + Y, index=ids)
    groups = pd.Series(labels([5] * 6), index=ids)
    pd.testing.assert_frame_equal(quick(a, b, groups=groups).table, quick(X, X + Y, groups=labels([5] * 6)).table)
    with pytest.raises(InputError, match="groups has the index of space 'a' in another order; sort both alike"):
        quick(a, b, groups=groups.sample(frac=1, random_state=0))


def test_a_set_of_metrics_has_one_order():
    table = quick(X, Y, metrics={"knn", "procrustes", "rsa", "cka", "top1", "rank", "cosine"}, resamples=0).table
    assert table.metric.tolist() == ["cosine", "rank", "top1", "cka", "rsa", "procrustes", "knn"]


def test_a_note_says_when_no_metric_uses_the_anchors_that_were_asked_for():
    assert noted(quick(X, Y, metrics="cka", anchors=5), "anchors=5 has no effect")
    assert not noted(quick(X, Y, metrics=["cka", "rank"], anchors=5), "no effect")
    assert not noted(quick(X, Y, metrics="cka"), "no effect")


@pytest.mark.parametrize("z", [np.eye(10)[0], np.arange(10) % 2, np.eye(10)])
def test_degenerate_spaces_give_numbers(z):
    table = quick(z, X[:10], anchors=2).table
    assert np.isfinite(table[["score", "low", "high", "p_value"]]).all(axis=None)


@pytest.mark.parametrize(
    "spaces, options, message",
    [
        ({"a": X}, {}, "at least two"),
        ({"a": {0: X}}, {}, "at least two"),
        ([X, Y], {}, "dict"),
        (
            {"a": X, "b": np.where(np.arange(30)[:, None] == 7, np.nan, Y)},
            {},
            "'b': there is a NaN.* row 7, column 1; fill",
        ),
        ({"a": X, "b": Y[:20]}, {}, "'a' has 30 rows and space 'b' has 20; give"),
        ({"a": X.T, "b": Y}, {}, "'a' looks transposed"),
        ({"a": X.T, "b": Y.T}, {}, "looks transposed"),
        ({"a": X[:5], "b": Y[:5]}, {}, "10 rows or more"),
        ({"a": X, "b": np.full((30, 2), 0.1)}, {}, "'b' is constant"),
        ({"a": X, "b": Y[:0]}, {}, r"'b': it has shape \(0, 3\)"),
        ({"a": X, "b": Y + 1j}, {}, "'b'.*real numbers"),
        ({"a": X, "b": [[1], [1, 2]]}, {}, "'b': it is not one table"),
        ({"a": X, "b": pd.DataFrame(Y).assign(kind=["cat", "dog"] * 15)}, {}, "'b'.*column 'kind'"),
        ({"a": X, "b": np.eye(30)}, {"whiten": True}, "'b' spans 29 dimensions"),
        (None, {"metrics": ["cca"]}, "unknown metric 'cca'; choose from cosine"),
        (None, {"metrics": {"cka": np.vdot}}, "metrics is a dict, whose values cannot be used; give a list of names"),
        (None, {"metrics": ["cka", np.vdot]}, "holds a function"),
        (None, {"metrics": np.vdot}, "holds a function"),
        (None, {"whiten": "False"}, "whiten is 'False'; give True or False"),
        (None, {"whiten": 0.95}, "whiten is 0.95"),
        (None, {"whiten": ["a"]}, "whiten is a list"),
        (None, {"groups": set(range(30))}, "not a list of labels"),
        (None, {"groups": "absent.npy"}, "'absent.npy', which names no file"),
        (None, {"groups": np.ma.masked_equal(np.arange(30) // 5, 2)}, "no label in row 10"),
        (None, {"metrics": []}, "metrics is empty"),
        (None, {"groups": [0, 1]}, "2 labels and the spaces have 30 rows"),
        (None, {"groups": [0] * 29 + [None]}, "no label in row 29"),
        (None, {"groups": 5}, "not a list of labels"),
        (None, {"anchors": [0, 1]}, "anchors is a list"),
        (None, {"anchors": 1}, "2 or more"),
        (None, {"resamples": -1}, "resamples is -1"),
        (None, {"against": [X]}, "against must each be a dict"),
        ({"a": X, "b": {}}, {}, "'b' is an empty dict"),
        ({"a": X, "b": {0: Y, 1: Y[:20]}}, {}, r"'b\[1\]' has 20"),
        (None, {"metrics": "dsa"}, "needs 100 rows"),
        (None, {"seed": -1}, "seed is -1"),
    ],
)
def test_bad_input_gets_one_line(spaces, options, message):
    with pytest.raises(InputError, match=message) as error:
        compare(spaces or {"a": X, "b": Y}, **options)
    assert "\n" not in str(error.value)
