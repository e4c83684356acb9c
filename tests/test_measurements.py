"""What is read from a model: exact values and invariances, and the models that lack something."""

import numpy as np
import pytest
import torch
from tiny_jobs import SMALL, Small, lorenz
from torch import nn

import relalign as ra
from relalign import metrics
from relalign.errors import InputError
from relalign.measurements import BUILT_IN_MEASUREMENTS, decoder_metric
from relalign.models import Forecaster
from relalign.relative import METHODS, Method, Scorer
from relalign.study.claims import chance_level
from relalign.systems import sample_windows

L, H, K, ANCHORS = 6, 5, 4, range(0, 150, 10)


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def windows():
    return sample_windows(lorenz().test, L, H, 150)  # more than one batch


def model_of(name, windows):
    model = ra.make_model(name, d=3, L=L, H=H, k=K).double().eval()
    if name == "esn":
        model.fit(windows.past, windows.future)
    return model


def score(measurement, a, b, past, **options):
    spaces = [ra.measure(model, past, measurement) for model in (a, b)]
    return ra.alignment_score(*spaces, ANCHORS, method=Method(measurement=measurement), **options)


def linear_model(encoder, decoder):
    """forecast = past.flatten(1) @ encoder @ decoder."""
    layers = [nn.Linear(*weight.shape, bias=False).double() for weight in (encoder, decoder)]
    layers[0].weight.data, layers[1].weight.data = encoder.T, decoder.T
    return Forecaster(nn.Sequential(nn.Flatten(), layers[0]), layers[1], nn.Unflatten(1, (-1, 3)))


@pytest.mark.parametrize("name", ["mlp", "node_mlp", "gru", "ar_gru", "koopman_transformer", "esn"])
def test_the_pullback_ignores_a_linear_map_of_the_latent_and_the_last_two_ignore_any(notebook, windows, name):
    model, past = model_of(name, windows), windows.past
    A = random(K, K) * torch.tensor([10, 1, 1, 0.1])
    mean, std = ra.measure(model, past).mean(0), ra.measure(model, past).std(0)
    Disguised = notebook("04").Disguised
    mixed = Disguised(model, lambda z: z @ A + 3, lambda z: (z - 3) @ A.inverse())
    bent = Disguised(model, lambda z: ((z - mean) / std).sinh() @ A, lambda z: (z @ A.inverse()).asinh() * std + mean)
    tolerance = 1e-6 if name == "esn" else 1e-9  # the ESN rounds its forecast to float32

    original, after = (ra.measure(either, past, "pullback") for either in (model, mixed))
    products = original @ original.T
    assert (after @ after.T - products).abs().max() < 1e-7 * products.abs().max()
    for metric in ("cosine", "cka"):
        assert score("pullback", model, mixed, past, metric=metric) == pytest.approx(1, abs=1e-9)
    assert score("latent", model, mixed, past) < 0.999 and score("pullback", model, bent, past) < 0.999

    for measurement in ("sensitivity", "forecast"):
        original = ra.measure(model, past, measurement)
        for disguise in (mixed, bent):
            assert (ra.measure(disguise, past, measurement) - original).abs().max() < tolerance * original.abs().max()


def test_distances_in_the_pullback_of_a_linear_model_are_those_between_its_forecasts(windows):
    model = linear_model(random(3 * L, K), random(K, 3 * H, seed=1))  # 150 windows take each of its 15 rows 80 times
    pulled, forecasts = (ra.measure(model, windows.past, name) for name in ("pullback", "forecast"))
    torch.testing.assert_close(torch.pdist(pulled), torch.pdist(forecasts))


def test_the_decoders_metric_is_the_mean_of_its_jacobians_products(windows):
    model = model_of("node_mlp", windows)
    z = ra.measure(model, windows.past)
    J = torch.func.vmap(torch.func.jacrev(lambda row: model.decode(row[None]).flatten()))(z).detach()
    exact = (J.mT @ J).mean(0)
    torch.testing.assert_close(decoder_metric(model, z, rows=3 * H), exact)
    assert (decoder_metric(model, z) - exact).norm() < 0.02 * exact.norm()


def test_further_windows_are_placed_in_the_coordinates_of_the_first(windows):
    model = model_of("mlp", windows)
    together = ra.measure(model, windows.past, "pullback")
    torch.testing.assert_close(ra.measure(model, windows.past[:9], "pullback", around=windows.past), together[:9])


def test_the_sensitivity_is_the_derivative_of_one_projection_that_all_models_share(windows):
    past = windows.past.double()
    copies_the_window = linear_model(torch.eye(3 * L).double(), torch.eye(3 * L, 3 * H).double())
    v = ra.measure(copies_the_window, past, "sensitivity")[0, : 3 * H]
    assert float(v.norm()) == pytest.approx(1)

    model, step = model_of("gru", windows), 1e-5 * random(*past.shape)
    difference = (model(past + step) - model(past - step)).flatten(1) @ v / 2
    by_gradient = (ra.measure(model, past, "sensitivity") * step.flatten(1)).sum(1)
    torch.testing.assert_close(by_gradient, difference, rtol=1e-6, atol=1e-13)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_esn_has_every_measurement_but_three_are_constant_until_it_is_fitted():
    run = ra.train("esn", lorenz(), L=8, H=6, k=16, windows=60, ridge=1e-4)
    for name in ("pullback", "sensitivity", "forecast"):
        assert run.measure(name).isfinite().all() and run.measure(name).std(0).min() > 0
        before = run.measure(name, untrained=True)
        assert not before.any() and run.scorer(before) == 0
        assert np.isnan(ra.alignment_score(before, run.latents, [0], metric="cka"))
    torch.testing.assert_close(run.measure("latent", untrained=True), run.untrained)


def test_a_model_without_decode_has_all_but_the_pullback_which_is_refused_before_training():
    ra.add_model("small", Small)
    options = {name: value for name, value in SMALL.items() if name != "width"}
    run = ra.train("small", lorenz(), measurement="sensitivity", **options)
    assert run.latents.shape == run.untrained.shape == (60, 24) and run.measure("forecast").shape == (60, 18)
    assert run.summary()["alignment_true"] == run.scorer(run.measure("sensitivity"))
    assert run.history.alignment_true.notna().tolist() == [True, False, True]  # only the two ends have weights
    with pytest.raises(InputError, match="^small: the pullback needs the model's method decode; add that"):
        ra.train("small", lorenz(), measurement="pullback", **options | {"max_epochs": 10_000, "patience": 10_000})


def test_a_decoder_that_has_blown_up_gives_nan(windows):
    model = linear_model(random(3 * L, K), random(K, 3 * H) * torch.inf)
    pulled = ra.measure(model, windows.past, "pullback")
    for metric in ("cosine", "top1", "cka"):
        assert np.isnan(Scorer(Method(metric=metric), windows.past, None, 10)(pulled))


def test_an_added_measurement_is_seeded_flattened_and_cannot_change_the_windows(windows):
    ra.add_measurement("noisy", lambda model, past: past.add_(torch.randn_like(past)).numpy())
    past = windows.past.clone()
    first, second = (ra.measure(model_of("mlp", windows), past, "noisy") for _ in range(2))
    assert first.shape == (150, 3 * L) and torch.equal(first, second) and torch.equal(past, windows.past)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, past: model.hidden(past), "the measurement mine fails with AttributeError"),
        (lambda model, past: model.encode(past).T, r"shape \(4, 150\) for 150 windows; return a row"),
        (lambda model, past: (past, past), "returns a tuple"),
        ("encode", "is a str; give a function"),
    ],
)
def test_a_broken_measurement_is_one_line(windows, function, message):
    with pytest.raises(InputError, match=message):
        ra.add_measurement("mine", function)
        ra.measure(model_of("mlp", windows), windows.past, "mine")


@pytest.mark.parametrize("name", [*BUILT_IN_MEASUREMENTS, "default"])
def test_a_built_in_name_cannot_be_taken(name):
    with pytest.raises(InputError, match="is a built-in measurement"):
        ra.add_measurement(name, lambda model, past: past)


def test_centred_ignores_a_rotation_and_a_faint_feature_and_the_papers_method_does_not():
    z = random(150, 2) * torch.tensor([10, 1])
    turned = z @ torch.linalg.qr(random(2, 2, seed=1)).Q + 5
    with_a_faint_feature = torch.cat([z, 1e-6 * random(150, 1, seed=2)], 1)
    for changed in (turned, with_a_faint_feature):
        assert ra.alignment_score(z, changed, ANCHORS, method="centred") == pytest.approx(1, abs=1e-9)
        assert ra.alignment_score(z, changed, ANCHORS) < 0.9
    assert ra.alignment_score(z, z * torch.tensor([0.1, 10]), ANCHORS, method=METHODS["centred"]) < 0.9


@pytest.mark.parametrize("metric", ["cka", "rsa", "procrustes", "knn", "rank", "top1", "one_way"])
def test_a_scorer_gives_the_metric_itself_in_both_directions(windows, metric):
    ra.add_metric("one_way", lambda a, b: -np.linalg.lstsq(a, b)[1].sum())
    a, b = windows.past[:, 0].double().numpy(), windows.future[:, -1, :2].double().numpy() * [9, 1]
    scorer = Scorer(Method(metric=metric), windows.past, None, ANCHORS)
    pairs = [(a, b), (b, a), (a, windows.state.double().numpy())]
    expected = [ra.alignment_score(*pair, ANCHORS, metric=metric) for pair in pairs]
    if metric not in ("rank", "top1"):
        assert expected == pytest.approx([metrics.METRICS[metric](*pair) for pair in pairs])
    matrix = scorer.matrix([a, b])
    assert [matrix[0, 1], matrix[1, 0], scorer(a)] == pytest.approx(expected)


def test_a_normalisation_of_ones_own_comes_before_a_metric_without_anchors():
    z = random(150, 2)
    first_feature = Method(normalize=lambda z: z[:, :1], metric="cka")
    assert ra.alignment_score(z, z * torch.tensor([1, 0]), [0], method=first_feature) == pytest.approx(1)


def test_a_claims_limits_follow_a_metrics_chance_level_unless_its_best_score_is_not_one(windows):
    ra.add_metric("squeezed", lambda a, b: 0.6 + 0.4 * metrics.cka(a, b))
    ra.add_metric("percent", lambda a, b: 100 * metrics.cka(a, b))
    squeezed, percent = (Scorer(Method(metric=name), windows.past, None, 10) for name in ("squeezed", "percent"))
    assert chance_level(squeezed, [windows.past]) == pytest.approx(0.6, abs=0.02)
    assert np.isnan(chance_level(percent, [windows.past]))


def test_a_loss_cannot_use_a_metric_without_a_gradient():
    with pytest.raises(InputError, match="the metric cka has no gradient"):
        ra.score(random(9, 2), random(9, 2), method=Method(metric="cka"))
