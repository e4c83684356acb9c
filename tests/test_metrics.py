"""Each metric against an independent implementation, and what it is and is not invariant to."""

import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from scipy.spatial import procrustes
from scipy.spatial.distance import pdist
from scipy.stats import ortho_group, rankdata, spearmanr

from relalign import relative_embedding
from relalign.relative import alignment, view
from relalign.similarity.comparison import point_scores
from relalign.similarity.metrics import (
    METRICS,
    RELATIVE,
    Sampling,
    centred_ranks,
    moment_scores,
    sample_scores,
    statistic,
)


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
        for draw in Sampling(9, False, 3).draws(len(x))
    ]
    assert scores(x, y, metrics=metric, anchors=9, seed=3)[metric] == pytest.approx(np.mean(expected))


def test_ranks_match_scipy_with_and_without_ties():
    rng = np.random.default_rng(0)
    r = np.vstack([rng.normal(size=(5, 8)), rng.integers(3, size=(5, 8))])
    np.testing.assert_array_equal(centred_ranks(r), rankdata(r, axis=1) - 4.5)


@pytest.mark.parametrize("metric", ["cka", "procrustes"])
def test_subtracting_moments_equals_dropping_rows(metric):
    x, y = related()
    sample = x[:, 0] > np.quantile(x[:, 0], 0.3)  # moves the mean, so the centring has to follow
    score = moment_scores(metric, [x, y], sample[None]).item()
    assert score == pytest.approx(REFERENCES[metric](x[sample], y[sample]), abs=1e-6)


@pytest.mark.parametrize("metric", METRICS)
def test_null_statistic_equals_that_of_a_reordered_space(metric):
    x, y = related()
    order, sampling = np.roll(np.arange(len(x)), 7), Sampling(10, False, 0)
    expected = statistic(metric, x, y[order], sampling)(np.arange(len(x)))
    assert statistic(metric, x, y, sampling)(order) == pytest.approx(expected)


def test_held_out_score_ignores_closeness_within_a_trajectory():
    rng, folds = np.random.default_rng(0), np.repeat(np.arange(10), 20)
    spaces = [rng.normal(size=(10, 4))[folds] + 0.1 * rng.normal(size=(200, 4)) for _ in range(2)]
    samples = folds != np.arange(-1, 10)[:, None]
    inside, held_out = sample_scores("top1", spaces, samples, Sampling(80, False, 0))
    assert held_out.item() < inside[0, 0] / 2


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
