"""Each metric against an independent implementation, its speed-ups against it, and what it is invariant to."""

import sys

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import procrustes
from scipy.spatial.distance import cdist, pdist
from scipy.stats import ortho_group, rankdata, spearmanr

from relalign import load_system, metrics, relative_embedding
from relalign._runtime.linalg import WHITENING_TOLERANCE, centred, whiten_in_place
from relalign.errors import InputError
from relalign.metrics import DEFAULT_METRICS, METRICS, random_anchors
from relalign.stats import whiten
from relalign.toolkit.comparison.compare import compare, point_scores
from relalign.toolkit.comparison.evaluators import SPEED_UPS
from relalign.toolkit.comparison.evaluators.anchored import fast_centred_ranks
from relalign.toolkit.comparison.intervals import jackknife_subsets
from relalign.toolkit.comparison.options import Options
from relalign.toolkit.comparison.prepared import PreparedSpaces

PAIR = np.array([[0, 1]])
RELATIVE = ["cosine", "rank", "top1"]
WIDTHS = [(4, 7), (1, 3), (90, 5), (70, 80)]


def speed_up(metric, *spaces, **options):
    """The metric's fast evaluator, for spaces that are one series."""
    data = PreparedSpaces(np.array([len(spaces[0])]), Options(**options))
    for number, z in enumerate(spaces):
        data.add(str(number), z)
    return SPEED_UPS[metric](data, [metric])


def scores(x, y, **options):
    return point_scores({"x": x, "y": y}, **options).set_index("metric").score


def related(N=60, k1=4, k2=7, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, k1)) * rng.uniform(0.5, 3, k1) + 2
    return x, np.tanh(x @ rng.normal(size=(k1, k2)) / k1) + 0.3 * rng.normal(size=(N, k2))


def songs_cka(x, y):
    """From the unbiased HSIC, as Song et al. (2012) write it."""

    def hsic(a, b):
        N = len(a)
        K = a @ a.T * (1 - np.eye(N))
        L = b @ b.T * (1 - np.eye(N))
        return np.trace(K @ L) + K.sum() * L.sum() / (N - 1) / (N - 2) - 2 * (K @ L).sum() / (N - 2)

    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def scipy_procrustes(x, y):
    k = max(x.shape[1], y.shape[1])
    return np.sqrt(1 - procrustes(*(np.pad(z, [(0, 0), (0, k - z.shape[1])]) for z in (x, y)))[2])


def scipy_rsa(x, y):
    return spearmanr(pdist(x), pdist(y)).statistic


def sorted_knn(x, y):
    in_x, in_y = (cdist(z, z).argsort(axis=1)[:, 1:11] for z in (x, y))
    return np.mean([len(set(a) & set(b)) / 10 for a, b in zip(in_x, in_y, strict=True)])


REFERENCES = {"cka": songs_cka, "rsa": scipy_rsa, "procrustes": scipy_procrustes}


@pytest.mark.parametrize("k1, k2", WIDTHS)
@pytest.mark.parametrize("metric, reference", (REFERENCES | {"knn": sorted_knn}).items())
def test_the_definition_matches_an_independent_implementation(metric, reference, k1, k2):
    x, y = related(k1=k1, k2=k2)
    assert METRICS[metric](x, y) == pytest.approx(reference(x, y), abs=1e-9)


def test_relative_metrics_compare_the_papers_embeddings_without_the_anchor_rows():
    x, y = related()
    r_x, r_y = (relative_embedding(z, range(9))[9:] for z in (x, y))
    cosines = 1 - cdist(r_x, r_y, "cosine").diagonal()
    correlations = [spearmanr(a, b).statistic for a, b in zip(r_x, r_y, strict=True)]
    assert metrics.cosine(x, y, anchors=range(9)) == pytest.approx(cosines.mean())
    assert metrics.rank(x, y, anchors=range(9)) == pytest.approx(np.mean(correlations))
    assert metrics.top1(x, y, anchors=range(9)) == np.mean(r_x.argmax(axis=1) == r_y.argmax(axis=1))


@pytest.mark.parametrize("k1, k2", WIDTHS)
@pytest.mark.parametrize("metric", SPEED_UPS)
def test_every_speed_up_gives_the_score_of_the_definition(metric, k1, k2):
    N = 120 if metric == "dsa" else 60
    x, y = related(N, k1, k2)
    groups = range(N) if metric == "knn" else None  # so that any other row may be a neighbour
    table = compare({"x": x, "y": y}, groups=groups, metrics=metric, resamples=0).table
    assert table.score.item() == pytest.approx(METRICS[metric](x, y), abs=1e-6)


@pytest.mark.parametrize("metric", RELATIVE)
def test_the_number_and_the_seed_of_the_anchors_mean_the_same_in_the_definition(metric):
    x, y = related()
    assert scores(x, y, metrics=metric, anchors=9, seed=3)[metric] == pytest.approx(METRICS[metric](x, y, 9, seed=3))


@pytest.mark.parametrize("metric", [*DEFAULT_METRICS, "knn"])
def test_every_speed_up_gives_the_definitions_score_of_a_reordered_space(metric):
    x, y = related()
    rows = np.arange(60)
    order = np.roll(rows, 7)
    evaluator = speed_up(metric, x, y, anchors=10)
    options = {}
    if metric in RELATIVE:
        options = {"anchors": random_anchors(60, 10)[0]}
    if metric == "knn":
        options = {"allowed": evaluator.allowed_neighbours(rows)[0]}
    expected = METRICS[metric](x, y[order], **options)
    assert evaluator.statistic(rows).exact(order, PAIR).item() == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["cka", "procrustes"])
def test_subtracting_moments_equals_dropping_rows(metric):
    x, y = related()
    is_kept = x[:, 0] > np.quantile(x[:, 0], 0.3)  # moves the mean, so the centring has to follow
    score = speed_up(metric, x, y).scores(PAIR, jackknife_subsets(1 * is_kept))[0, 1, 0]
    assert score == pytest.approx(METRICS[metric](x[is_kept], y[is_kept]), abs=1e-6)


@pytest.mark.parametrize("metric", RELATIVE)
def test_leaving_out_a_fold_drops_its_rows_and_its_anchors(metric):
    x, y = related()
    kept = np.arange(20, 60)
    by_draw = []
    rows_scored = []
    for anchors in random_anchors(60, 12):
        remaining = anchors[anchors >= 20] - 20
        by_draw.append(METRICS[metric](x[kept], y[kept], anchors=remaining))
        rows_scored.append(len(kept) - len(remaining))
    score = speed_up(metric, x, y, anchors=12).scores(PAIR, jackknife_subsets(np.arange(60) // 20))[0, 1, 0]
    assert score == pytest.approx(np.average(by_draw, weights=rows_scored))


def test_fast_ranks_match_scipy_with_and_without_ties():
    rng = np.random.default_rng(0)
    r = np.vstack([rng.uniform(-1, 1, size=(5, 8)), rng.integers(-1, 2, size=(5, 8))])
    np.testing.assert_array_equal(fast_centred_ranks(r), rankdata(r, axis=1) - 4.5)


@pytest.mark.parametrize("k", [4, 9, 100])
def test_whitening_in_place_is_the_packages_whitening_up_to_a_rotation(k):
    z = centred(related()[0] @ np.random.default_rng(0).normal(size=(4, k)))
    expected = whiten(torch.from_numpy(z), WHITENING_TOLERANCE).numpy()
    fast = whiten_in_place(z.copy())
    assert fast.shape == expected.shape == (60, 4)
    np.testing.assert_allclose(fast @ fast.T, expected @ expected.T, atol=1e-8)


@pytest.mark.parametrize("k1, k2", WIDTHS + [(1, 1)])
@pytest.mark.parametrize("metric", ["cka", "procrustes"])
def test_the_ceiling_is_never_below_the_statistic(metric, k1, k2):
    (x, y), rows = related(k1=k1, k2=k2), np.arange(60)
    statistic, pairs = speed_up(metric, x, y, y**3).statistic(rows), np.array([[0, 1], [0, 2], [1, 2]])
    for order in (np.roll(rows, lag) for lag in range(60)):
        assert (statistic.ceiling(order, pairs) >= statistic.exact(order, pairs)).all()


@pytest.mark.parametrize("metric", ["top1", "cka", "procrustes"])
def test_the_debiased_score_ignores_closeness_within_a_trajectory(metric):
    rng, folds = np.random.default_rng(0), np.repeat(np.arange(10), 20)
    spaces = [rng.normal(size=(10, 8))[folds] + 0.1 * rng.normal(size=(200, 8)) for _ in range(2)]
    inside, *_, debiased = speed_up(metric, *spaces).scores(PAIR, jackknife_subsets(folds)).ravel()
    assert debiased < inside / 2


def test_the_debiased_cka_of_single_rows_is_the_unbiased_cka():
    x, y = related(N=12)
    assert speed_up("cka", x, y).scores(PAIR, jackknife_subsets(np.arange(12)))[0, -1, 0] == pytest.approx(
        songs_cka(x, y)
    )


def test_the_debiased_cka_correlates_what_row_effects_leave_of_the_kernels():
    (x, y), folds = related(N=20), np.repeat(range(5), [2, 3, 4, 10, 1])
    i, j = np.nonzero(folds[:, None] != folds)
    design, kernels = np.eye(20)[i] + np.eye(20)[j], np.array([(z @ z.T)[i, j] for z in (x, y)]).T
    expected = np.corrcoef((kernels - design @ np.linalg.lstsq(design, kernels)[0]).T)[0, 1]
    assert speed_up("cka", x, y).scores(PAIR, jackknife_subsets(folds))[0, -1, 0] == pytest.approx(expected)


def test_knn_counts_the_shared_neighbours_from_other_trajectories():
    (x, y), groups = related(N=120), np.arange(120) // 12
    nearest = [np.where(groups[:, None] == groups, np.inf, cdist(z, z)).argsort(1)[:, :10] for z in (x, y)]
    expected = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*nearest, strict=True)])
    table = compare(
        {"x": x, "y": y, "turned": 3 * x @ ortho_group.rvs(4, random_state=0)}, groups=groups, metrics="knn"
    )
    assert table.matrix().loc["x", ["y", "turned"]].tolist() == pytest.approx([expected, 1])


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


@pytest.mark.slow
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
    assert (result[RELATIVE] < 0.99).all() and result["cosine"] < 0.8


def test_only_the_relative_metrics_ignore_the_units_of_a_column():
    x = np.random.default_rng(0).normal(size=(300, 3))
    result = scores(x, x * [30, 1, 1])
    np.testing.assert_allclose(result[RELATIVE], 1)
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
