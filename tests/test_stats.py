"""The interval, the whitening and the ridge regression, against SciPy and scikit-learn."""

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn import linear_model
from sklearn.decomposition import PCA
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

from relalign import stats

CLOUD = np.random.default_rng(0).normal(size=(200, 3))
MIXING = np.eye(3) + 3


def test_the_half_width_is_students_and_unbounded_without_a_standard_error():
    _, upper = scipy.stats.t.interval(0.9, df=3.5, scale=2)
    assert stats.half_width(2, df=3.5, level=0.9) == pytest.approx(upper)
    assert stats.half_width(np.nan, df=3) == stats.half_width(1, df=0) == np.inf


@pytest.mark.parametrize("level, tests, corrected", [(0.95, 1, 0.95), (0.8, 1, 0.8), (0.95, 9, 1 - 0.05 / 9)])
def test_the_interval_is_students_with_bonferronis_correction(level, tests, corrected):
    values = CLOUD[:12, 0]
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval(corrected)
    assert stats.mean_interval([*values, np.nan, -np.inf], level, tests) == pytest.approx((values.mean(), low, high))


def test_one_value_leaves_the_interval_unbounded_and_none_leaves_it_unknown():
    assert stats.mean_interval([1.0]) == (1, -np.inf, np.inf)
    assert np.isnan(stats.mean_interval([])).all()


def test_an_infinite_seed_is_not_hidden_by_the_others():
    differences = [-1.0, -1.1, -0.9, np.inf]
    assert stats.verdict(differences[:3]) == "lower"
    assert stats.verdict(differences) == "undecided"
    assert stats.interval_text(differences) == "inf"


def test_an_interval_of_logarithms_is_shown_as_ratios():
    assert stats.interval_text(np.log([1, 2, 4]), log=True) == "2 [0.357, 11.2]"
    assert stats.interval_text([np.nan]) == "no value"


def test_whitening_is_scikit_learns_up_to_a_rotation_and_undoes_a_linear_map():
    expected = PCA(whiten=True).fit_transform(CLOUD) * np.sqrt(200 / 199)  # it divides the variance by N - 1
    white = stats.whiten(torch.from_numpy(CLOUD @ MIXING + 5)).numpy()
    np.testing.assert_allclose(white @ white.T, expected @ expected.T, atol=1e-9)


def test_whitening_drops_the_directions_below_its_tolerance():
    faint = torch.from_numpy(np.c_[CLOUD[:, :2], CLOUD[:, 0] + 1e-8 * CLOUD[:, 2]])
    assert stats.whiten(faint).shape == (200, 2)
    assert stats.whiten(faint, tolerance=1e-10).shape == (200, 3)
    assert torch.equal(stats.whiten(torch.ones(5, 3)), torch.zeros(5, 1))


def test_soft_whitening_shrinks_each_variance_and_has_a_gradient():
    z = torch.from_numpy(CLOUD @ MIXING)
    before = np.linalg.eigvalsh(np.corrcoef(z.T))
    after = np.linalg.eigvalsh(np.cov(stats.soft_whiten(z, epsilon=0.25).T, bias=True))
    np.testing.assert_allclose(after, before / (before + 0.25), atol=1e-9)
    assert torch.autograd.gradcheck(stats.soft_whiten, z[:6].clone().requires_grad_())


def noisy_linear_data(features):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(90, features)) + 2
    y = x @ rng.normal(size=(features, 2)) + 3 * rng.normal(size=(90, 2))
    return x, y


@pytest.mark.parametrize("features", [10, 80])
def test_ridge_is_scikit_learns_with_fewer_or_more_features_than_samples(features):
    x, y = noisy_linear_data(features)
    expected = linear_model.Ridge(alpha=40 * 0.3).fit(x[:40], y[:40])
    ridge = stats.Ridge(x[:40], y[:40])
    np.testing.assert_allclose(ridge.weights(0.3), expected.coef_.T, atol=1e-9)
    np.testing.assert_allclose(ridge.bias(0.3), expected.intercept_, atol=1e-9)
    np.testing.assert_allclose(ridge.predict(x[40:], 0.3), expected.predict(x[40:]), atol=1e-9)


@pytest.mark.parametrize("features", [10, 80])
def test_the_penalty_is_chosen_on_validation_data_and_a_constant_input_is_harmless(features):
    x, y = noisy_linear_data(features)
    z = (x - x[:40].mean(0)) / x[:40].std(0)
    fits = [linear_model.Ridge(40 * penalty).fit(z[:40], y[:40]) for penalty in stats.PENALTIES]
    best = min(fits, key=lambda fit: np.square(fit.predict(z[40:70]) - y[40:70]).mean())
    x = np.c_[x, np.full(90, 0.1)]
    predicted = stats.ridge_predict((x[:40], y[:40]), (x[40:70], y[40:70]), x[70:])
    np.testing.assert_allclose(predicted, best.predict(z[70:]), atol=1e-5)


@pytest.mark.parametrize(
    "trial, folds",
    [(np.arange(200) // 10, np.arange(200) // 10 % 5), (np.arange(200) // 50, np.arange(200) // 40)],
    ids=["whole trajectories", "stretches"],
)
def test_the_probe_is_cross_validated_ridge_regression(trial, folds):
    z = np.tanh(CLOUD @ MIXING)
    predicted = cross_val_predict(linear_model.Ridge(160 * 1e-4), scale(z), CLOUD, cv=PredefinedSplit(folds))
    assert stats.probe(z, CLOUD, trial) == pytest.approx(r2_score(CLOUD, predicted, multioutput="variance_weighted"))


@pytest.mark.parametrize("trial", [np.zeros(200), np.arange(200) // 10])
def test_the_probe_tells_lost_from_rearranged_and_cannot_memorise(trial):
    assert stats.probe(CLOUD @ MIXING, CLOUD, trial) > 0.99
    assert stats.probe(CLOUD[:, :2], CLOUD, trial) == pytest.approx(2 / 3, abs=0.06)
    assert stats.probe(np.random.default_rng(1).normal(size=(200, 100)), CLOUD, trial) < 0
    assert np.isnan(stats.probe(CLOUD * np.nan, CLOUD, trial))
