"""Each metric against an independent implementation, and what it is and is not invariant to."""

import sys

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import procrustes
from scipy.spatial.distance import cdist, pdist
from scipy.stats import ortho_group, rankdata, spearmanr

from relalign import load_system, relative_embedding
from relalign.errors import InputError
from relalign.relative import alignment, view
from relalign.toolkit.similarity.anchored import Anchored, centred_ranks
from relalign.toolkit.similarity.comparison import compare, point_scores
from relalign.toolkit.similarity.metrics import FAMILIES, METRICS, RELATIVE
from relalign.toolkit.similarity.spaces import Work, centre

PAIR = np.array([[0, 1]])


def family(metric, *spaces, **options):
    return FAMILIES[metric](Work([centre(z) for z in spaces], np.array([len(spaces[0])]), **options), [metric])


def without_each(folds):
    return folds != np.arange(-1, folds.max() + 1)[:, None]


def scores(x, y, **options):
    return point_scores({"x": x, "y": y}, **options).set_index("metric").score


def related(N=60, k1=4, k2=7, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, k1)) * rng.uniform(0.5, 3, k1) + 2
    return x, np.tanh(x @ rng.normal(size=(k1, k2)) / k1) + 0.3 * rng.normal(size=(N, k2))


def naive_cka(x, y):
    """The cosine between U-centred Gram matrices (Szekely and Rizzo's form of the unbiased HSIC)."""

    def u_centred(z):
        N, K = len(z), z @ z.T
        np.fill_diagonal(K, 0)
        K = K - K.sum(0) / (N - 2) - K.sum(1)[:, None] / (N - 2) + K.sum() / (N - 1) / (N - 2)
        np.fill_diagonal(K, 0)
        return K / np.linalg.norm(K)

    return (u_centred(x) * u_centred(y)).sum()


def scipy_procrustes(x, y):
    k = max(x.shape[1], y.shape[1])
    return np.sqrt(1 - procrustes(*(np.pad(z, [(0, 0), (0, k - z.shape[1])]) for z in (x, y)))[2])


def scipy_rsa(x, y):
    return spearmanr(pdist(x), pdist(y)).statistic


REFERENCES = {"cka": naive_cka, "rsa": scipy_rsa, "procrustes": scipy_procrustes}
WIDTHS = [(4, 7), (1, 3), (90, 5), (70, 80)]


@pytest.mark.parametrize("k1, k2", WIDTHS)
@pytest.mark.parametrize("metric", REFERENCES)
def test_matches_reference(metric, k1, k2):
    x, y = related(k1=k1, k2=k2)
    assert scores(x, y, metrics=metric)[metric] == pytest.approx(REFERENCES[metric](x, y), abs=1e-6)


@pytest.mark.parametrize("k1, k2", WIDTHS)
@pytest.mark.parametrize("metric", RELATIVE)
def test_relative_scores_are_the_papers_without_the_anchor_rows(metric, k1, k2):
    x, y = related(k1=k1, k2=k2)
    expected = [
        alignment(*(view(torch.from_numpy(relative_embedding(z, draw[:9])[draw[9:]]), metric) for z in (x, y)))
        for draw in Anchored(Work([], np.array([60]), seed=3), []).draws(len(x))
    ]
    assert scores(x, y, metrics=metric, anchors=9, seed=3)[metric] == pytest.approx(np.mean(expected))


def test_ranks_match_scipy_with_and_without_ties():
    rng = np.random.default_rng(0)
    r = np.vstack([rng.uniform(-1, 1, size=(5, 8)), rng.integers(-1, 2, size=(5, 8))])
    np.testing.assert_array_equal(centred_ranks(r), rankdata(r, axis=1) - 4.5)


@pytest.mark.parametrize("metric", ["cka", "procrustes"])
def test_subtracting_moments_equals_dropping_rows(metric):
    x, y = related()
    sample = x[:, 0] > np.quantile(x[:, 0], 0.3)  # moves the mean, so the centring has to follow
    score = family(metric, x, y).scores(PAIR, without_each(1 * sample))[0, 1, 0]
    assert score == pytest.approx(REFERENCES[metric](x[sample], y[sample]), abs=1e-6)


@pytest.mark.parametrize("metric", [*METRICS, "knn"])
def test_null_statistic_equals_that_of_a_reordered_space(metric):
    (x, y), rows = related(), np.arange(60)
    expected = family(metric, x, np.roll(y, 7, 0), anchors=10).statistic(rows).exact(rows, PAIR)
    assert family(metric, x, y, anchors=10).statistic(rows).exact(np.roll(rows, 7), PAIR) == pytest.approx(expected)


@pytest.mark.parametrize("k1, k2", WIDTHS + [(1, 1)])
@pytest.mark.parametrize("metric", ["cka", "procrustes"])
def test_the_ceiling_is_never_below_the_statistic(metric, k1, k2):
    (x, y), rows = related(k1=k1, k2=k2), np.arange(60)
    statistic, pairs = family(metric, x, y, y**3).statistic(rows), np.array([[0, 1], [0, 2], [1, 2]])
    for order in (np.roll(rows, lag) for lag in range(60)):
        assert (statistic.ceiling(order, pairs) >= statistic.exact(order, pairs)).all()


@pytest.mark.parametrize("metric", ["top1", "cka", "procrustes"])
def test_held_out_score_ignores_closeness_within_a_trajectory(metric):
    rng, folds = np.random.default_rng(0), np.repeat(np.arange(10), 20)
    spaces = [rng.normal(size=(10, 8))[folds] + 0.1 * rng.normal(size=(200, 8)) for _ in range(2)]
    inside, *_, held_out = family(metric, *spaces).scores(PAIR, without_each(folds)).ravel()
    assert held_out < inside / 2


def test_held_out_cka_of_single_rows_is_the_debiased_cka():
    x, y = related(N=12)
    assert family("cka", x, y).scores(PAIR, without_each(np.arange(12)))[0, -1, 0] == pytest.approx(naive_cka(x, y))


def test_held_out_cka_correlates_what_row_effects_leave_of_the_kernels():
    (x, y), folds = related(N=20), np.repeat(range(5), [2, 3, 4, 10, 1])
    i, j = np.nonzero(folds[:, None] != folds)
    design, kernels = np.eye(20)[i] + np.eye(20)[j], np.array([(z @ z.T)[i, j] for z in (x, y)]).T
    expected = np.corrcoef((kernels - design @ np.linalg.lstsq(design, kernels)[0]).T)[0, 1]
    assert family("cka", x, y).scores(PAIR, without_each(folds))[0, -1, 0] == pytest.approx(expected)


def test_knn_counts_the_shared_neighbours_from_other_trajectories():
    (x, y), groups = related(N=120), np.arange(120) // 12
    nearest = [np.where(groups[:, None] == groups, np.inf, cdist(z, z)).argsort(1)[:, :10] for z in (x, y)]
    expected = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*nearest, strict=True)])
    table = compare(
        {"x": x, "y": y, "turned": 3 * x @ ortho_group.rvs(4, random_state=0)}, groups=groups, metrics="knn"
    )
    assert table.matrix().loc["x"].tolist() == pytest.approx([1, expected, 1])


def test_knn_leaves_out_neighbours_in_time():
    a, b = gaussian_filter1d(np.random.default_rng(0).normal(size=(2, 600, 12)), 4, axis=1)
    in_time, as_if_independent = (compare({"a": a, "b": b}, groups=g, metrics="knn").table for g in (None, range(600)))
    assert in_time.score.item() < 0.05 and in_time.p_value.item() > 0.05 and as_if_independent.score.item() > 0.7


def test_ties_do_not_pass_for_shared_neighbours():
    rng = np.random.default_rng(0)
    a, b = (rng.random((2, 500, 5)) < 0.02) * rng.exponential(size=(2, 500, 5))
    others = {"unrelated": b, "copy": a + 0.01 * rng.normal(size=a.shape)}
    result = compare({"a": a}, against=others, metrics="knn", resamples=0)
    assert result.table.score[0] == pytest.approx(10 / 449, abs=0.005) and result.table.score[1] > 0.06
    assert any("ties leave neighbours open" in note for note in result.notes)


def test_dsa_finds_faint_dynamics_among_many_noisy_features():
    noise, other = np.random.default_rng(0).normal(size=(2, 2000, 60))
    z = np.c_[0.1 * circle(0.2, 2000), noise]
    scores = compare({"z": z}, against={"units": z * np.r_[100, 100, [1] * 60], "noise": other}, metrics="dsa")
    assert scores.table.score[0] == pytest.approx(1, abs=1e-3) and scores.table.score[1] < 0.5


def test_dsa_refuses_an_interval_from_one_long_trajectory_among_single_rows():
    with pytest.raises(InputError, match="too few long trajectories"):
        compare({"a": circle(0.1, 200), "b": circle(0.2, 200)}, groups=np.r_[[0] * 100, 1:101], metrics="dsa")


def circle(step, N=600):
    return np.c_[np.cos(step * np.arange(N)), np.sin(step * np.arange(N))]


@pytest.mark.parametrize("groups", [None, np.repeat(range(6), [200, 150, 100, 96, 50, 4])])
def test_dsa_tells_circles_apart_by_their_speed_and_not_by_their_shape(groups):
    others = {"sheared": circle(0.1) @ [[1, 2, 0], [0, 30, 1]], "faster": circle(0.3)}
    result = compare({"circle": circle(0.1)}, against=others, groups=groups, metrics="dsa")
    a, b = np.exp([0.1j, 0.3j])  # the eigenvalues of a step
    assert result.table.score.tolist() == pytest.approx([1, 1 - abs(a - b) / (abs(a - 1) + abs(b - 1))], abs=1e-3)
    assert result.table.p_value.isna().all() and set(result.table["null"]) == {"none"}
    assert result.closer("circle", "sheared", than="faster").p_value.item() < 0.01


def test_dsa_knows_lorenz_in_other_coordinates_and_on_another_orbit_but_not_by_its_shape():
    rng, (a, other) = np.random.default_rng(0), load_system("lorenz", n=2, T=1500, dt=0.02, warmup=500).train.numpy()
    others = {
        "mixed": a @ rng.normal(size=(3, 3)) * [30, 1, 0.1],
        "noisy": a @ rng.normal(size=(3, 40)) + 0.1 * rng.normal(size=(1500, 40)),
        "other": other,
        "shuffled": rng.permutation(a),
    }
    score = compare({"a": a}, against=others, metrics="dsa", resamples=0).matrix().loc["a"]
    assert score.mixed == pytest.approx(1, abs=1e-3) and min(score.noisy, score.other) > 0.9 and score.shuffled < 0.3


def test_dsa_names_its_package_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "DSA", None)
    with pytest.raises(InputError, match="pip install dsa-metric"):
        compare({"a": circle(0.1), "b": circle(0.2)}, metrics=["cka", "dsa"])


@pytest.mark.parametrize("seed", range(3))
def test_invariant_to_shift_scale_and_column_order_and_symmetric(seed):
    x, y = related(seed=seed)
    np.testing.assert_allclose(scores(x, -1e-30 * x[:, ::-1]), 1, atol=1e-6)
    np.testing.assert_allclose(scores(y, 1e200 * (x[:, ::-1] + 1e4)), scores(x, y), atol=1e-6)
    np.testing.assert_allclose(scores(np.c_[x, np.full(len(x), 0.1)], y), scores(x, y), atol=1e-6)


def test_only_the_classical_metrics_ignore_rotation():
    x = np.random.default_rng(0).normal(size=(300, 2)) * [10, 1]
    result = scores(x, x @ [[1, 1], [-1, 1]])
    np.testing.assert_allclose(result[list(REFERENCES)], 1)
    assert (result[list(RELATIVE)] < 0.99).all() and result["cosine"] < 0.8


def test_only_the_relative_metrics_ignore_the_units_of_a_column():
    x = np.random.default_rng(0).normal(size=(300, 3))
    result = scores(x, x * [30, 1, 1])
    np.testing.assert_allclose(result[list(RELATIVE)], 1)
    assert (result[list(REFERENCES)] < 0.8).all()


@pytest.mark.parametrize("k", [4, 9, 100])
def test_whitening_undoes_any_invertible_map_but_not_a_nonlinear_one(k):
    x, y = related()
    mapped = (x * [100, 10, 1, 0.1]) @ ortho_group.rvs(k, random_state=0)[:4]
    np.testing.assert_allclose(scores(mapped, y, whiten=True), scores(x, y, whiten=True), atol=1e-6)
    assert (scores(x, mapped) < 0.95).all()
    assert (scores(x, np.sin(2 * x), whiten=True) < 0.7).all()


def test_whitened_procrustes_is_the_mean_canonical_correlation():
    x, y = related(k2=4)
    expected = np.cos(subspace_angles(x - x.mean(0), y - y.mean(0))).mean()
    assert scores(x, y, whiten=True)["procrustes"] == pytest.approx(expected)
