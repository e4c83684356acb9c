"""The scorecard of measures: its cases have the answers that they claim, and its grades count them rightly."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import relalign as ra
from relalign import metrics
from relalign._runtime import notebooks
from relalign.errors import InputError
from relalign.models import Config
from relalign.systems import in_batches, make_dataset, sample_windows
from relalign.systems.registry import find_system
from relalign.training import Job

NOTEBOOK = "08d"
L, H = 6, 4


@pytest.fixture(scope="module")
def nb(notebook):
    return notebook(NOTEBOOK)


@pytest.fixture(scope="module")
def waves():
    rng = np.random.default_rng(0)
    splits = np.sin(rng.uniform(0, 6, (3, 4, 1, 2)) + np.arange(100)[:, None] * [0.3, 0.5])
    return make_dataset("waves", *map(list, splits), dt=1)


@pytest.fixture(scope="module")
def bench(nb, waves):
    return nb.make_bench(waves, L, H, N=80, m=10)


def small_model(seed):
    return ra.make_model("mlp", d=2, L=L, H=H, k=4, seed=seed).eval()


def test_the_bench_has_successive_windows_and_keeps_overlapping_ones_apart(bench):
    assert bench.successive.time.reshape(4, 60).diff().eq(1).all()
    assert bench.test.trial[0] == bench.test.trial[1] and bench.test.time[1] - bench.test.time[0] < L
    assert not bench.apart[0, 1] and bench.apart[0, -1] and not bench.apart.diagonal().any()


def test_a_rewriting_moves_just_the_measures_that_can_see_it(nb, bench):
    measures = nb.all_measures()
    del measures["dsa"]  # slow to import
    partner = nb.read_model(small_model(1), measures, bench)

    def scores(model):
        return pd.Series(nb.score_pair(nb.read_model(model, measures, bench), partner, measures, bench))

    unmoved = {}
    for name, twin in nb.rewritten_models(small_model(0), bench, seed=0).items():
        change = (scores(twin) - scores(small_model(0))).abs()
        unmoved[name] = set(change.index[change < 1e-5]) - {"distance", "forecast", "sensitivity"}
        assert change[["distance", "forecast", "sensitivity"]].max() < 1e-5
    assert unmoved["linear"] == {"pullback", "whitened"}
    assert unmoved["nonlinear"] == set()
    assert {"pullback", "centred", "cka", "procrustes"} <= unmoved["silent"]
    assert not {"cosine", "whitened"} & unmoved["silent"]


def test_a_rewriting_that_changes_a_forecast_is_caught(nb, bench):
    model = small_model(0)
    model.register_forward_hook(lambda module, past, forecast: forecast + past[0][:, -1:])  # bypasses the latent
    with pytest.raises(AssertionError, match="changes a forecast"):
        nb.rewritten_models(model, bench, seed=0)


@pytest.mark.slow
def test_its_dsa_is_the_metric(nb, bench):
    a, b = small_model(0), small_model(1)
    latents = [in_batches(model.encode, bench.successive.past).double().numpy() for model in (a, b)]
    score = nb.by_eigenvalues(nb.read_dynamics(a, bench), nb.read_dynamics(b, bench), bench)
    assert score == pytest.approx(metrics.dsa(*latents, bench.successive.trial.numpy()))


def test_a_random_projection_forecasts_a_linear_system(nb, waves, bench):
    projection = nb.RandomProjection(Job(waves, "mlp", Config(d=2, L=L, H=H)), k=8)
    assert (projection(bench.test.past) - bench.test.future).square().mean() < 1e-6


def test_each_stitch_undoes_its_own_kind_of_map(nb, waves, bench):
    receiver = nb.RandomProjection(Job(waves, "mlp", Config(d=2, L=L, H=H)), k=5)
    receiver.weights, receiver.bias, receiver.projection = (
        part.float() for part in (receiver.weights, receiver.bias, receiver.projection)
    )
    receiver.encode = lambda past: past.flatten(1) @ receiver.projection / (2 * L) ** 0.5
    rotation = torch.linalg.qr(torch.randn(5, 5, generator=torch.Generator().manual_seed(0))).Q

    def errors(A):
        sender = nb.Rewritten(receiver, lambda z: z.float() @ A + 1, None)
        return nb.stitched_errors(sender, receiver, bench)

    rotated, stretched = errors(3 * rotation), errors(torch.diag(torch.tensor([9.0, 1, 1, 1, 1])))
    assert max(rotated["linear_mse"], rotated["rotation_mse"], stretched["linear_mse"]) < 1e-3
    assert stretched["rotation_mse"] > 0.1
    assert rotated["neighbour_mse"] == pytest.approx(errors(torch.eye(5))["neighbour_mse"], rel=1e-3)


def test_shuffling_exchanges_that_share_of_the_futures_and_nothing_else(nb, waves):
    clean = sample_windows(waves.train, L, H)
    changed = {}
    for share in (0, 0.25, 0.5):
        data = nb.shuffle_targets(waves, share, L, H, seed=1)
        past, future = data.train.split([L, H], dim=1)
        assert past.equal(clean.past) and data.test.equal(waves.test)
        assert future.flatten().sort().values.equal(clean.future.flatten().sort().values)
        changed[share] = (future != clean.future).flatten(1).any(1)
        assert changed[share].float().mean() == share
    assert changed[0.5][changed[0.25]].all()


def test_every_variant_changes_a_parameter_of_its_system_by_a_tenth(nb):
    for system, variant in nb.VARIANTS.items():
        usual = find_system(system).options[variant.parameter]
        assert abs(variant.value / usual - 1) == pytest.approx(0.1)


def test_rescaled_data_hold_the_same_states(nb, waves):
    other = make_dataset("other", *[list(3 * split.numpy() + 2) for split in (waves.train, waves.val, waves.test)], 1)
    rescaled = nb.scaled_like(other, waves)
    torch.testing.assert_close(rescaled.val * waves.std + waves.mean, 3 * waves.val + 2)


@pytest.fixture(scope="module")
def pairs(nb):
    """Made-up pairs of two models and three seeds. `ideal` is always right, and `reversed` wrong in tests 2 to 5."""
    penalties = {"untrained": 1, "projection": 1, "parameter": 1} | {name: 9 * x for name, x in nb.SHUFFLED.items()}
    conditions = ["trained", "linear", "nonlinear", "silent", *penalties]
    names = [nb.Name(*parts) for parts in product(conditions, ["mlp", "gru"], range(3))]
    rng = np.random.default_rng(0)
    quality = {(a[1:], b[1:]): rng.uniform(0, 0.5, 2) for a, b in product(names[:6], repeat=2)}
    rows = []
    for a, b in product(names, repeat=2):
        if a != b and nb.is_needed(a, b, seed_count=3):
            seen, hidden = quality[a[1:], b[1:]]  # only the first part shows in the forecasts
            scores = np.array([seen + hidden, seen]) - penalties.get(a.condition, 0)
            rows.append([*a, *b, *scores, *[2 - seen - hidden] * 3])
    columns = ["a", "model_a", "seed_a", "b", "model_b", "seed_b", "ideal", "distance", *nb.STITCHES.values()]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(reversed=-table.ideal, constant=1.0, rescaled=np.exp(5 * table.ideal))


def test_no_pair_shares_its_training_data(pairs):
    assert set(pairs.a[pairs.seed_a == pairs.seed_b]) == {"parameter"}


def test_grades_are_one_for_right_zero_for_wrong_and_a_half_for_a_constant(nb, pairs):
    ordered = list(nb.known_orders(pairs))
    assert len(ordered) == 10
    for measure, expected in {"ideal": 1, "reversed": 0, "constant": 0.5}.items():
        grades = pd.Series(nb.grade_measure(pairs, measure))
        assert (grades[ordered] == expected).all()


def test_no_grade_depends_on_the_scale_of_a_measure(nb, pairs):
    assert nb.grade_measure(pairs, "rescaled") == pytest.approx(nb.grade_measure(pairs, "ideal"))


def test_a_measure_that_drops_under_a_rewriting_keeps_half_of_its_orders(nb, pairs):
    fragile = pairs.assign(ideal=pairs.ideal - 5 * (pairs.a == "linear"))
    assert nb.share_kept(fragile, "linear", "ideal") == 0.5
    assert nb.share_kept(fragile, "silent", "ideal") == 1


def test_the_baseline_has_nothing_beyond_itself_although_it_predicts_a_stitch(nb, pairs):
    baseline, ideal = nb.grade_measure(pairs, "distance"), nb.grade_measure(pairs, "ideal")
    assert baseline["stitch"] > 0.6 and baseline["beyond"] == 0 and baseline["overlap"] == pytest.approx(1)
    assert ideal["beyond"] == pytest.approx(1) and ideal["overlap"] < 0.9


def test_verdicts_rest_on_the_interval_over_systems_and_rank_the_measures(nb):
    by_measure = {"distance": [0.8, 0.81, 0.82], "poor": [0.5, 0.51, 0.52], "unsteady": [0.6, 1, 1], "good": [1, 1, 1]}
    rows = []
    for (measure, values), test, system in product(by_measure.items(), nb.PASS_MARKS, range(3)):
        rows.append([measure, test, system, values[system]])
    card = nb.judge(pd.DataFrame(rows, columns=["metric", "test", "system", "value"]))

    stitch = card.xs("stitch", level="test")
    assert stitch.verdict.tolist() == ["passes", "fails", "undecided", "passes"]
    assert stitch.beats_baseline.tolist() == [False, False, False, True]
    ranking = nb.rank_measures(card)
    assert list(ranking.index) == ["good", "distance", "unsteady", "poor"]
    assert ranking.passed["distance"] == [2, 3, 4, 5] and ranking.failed["distance"] == [1]


def test_an_added_metric_cannot_take_the_name_of_a_measure(nb):
    with pytest.raises(InputError, match="give your metric another name"):
        nb.all_measures(["whitened"])


def test_the_answer_names_the_first_measure_that_is_not_about_forecasts_alone(nb):
    by_measure = {"distance": 0.99, "forecast": 0.99, "cosine": 0.6, "knn": 0.8}
    rows = []
    for (measure, value), test, system in product(by_measure.items(), [*nb.PASS_MARKS, "beyond"], range(3)):
        rows.append([measure, test, system, value + system / 1000])
    text = " ".join(nb.answer(pd.DataFrame(rows, columns=["metric", "test", "system", "value"])))
    assert "distance and forecast pass all five tests." in text
    assert "the best is knn, which passes 4 of the five and fails 1 of them;" in text
    assert "the paper's score passes 0 of the five and fails 5 of them." in text


@pytest.mark.slow
def test_a_metric_joins_by_one_edit_and_every_seed_has_its_own_data_in_one_scaling(lab):
    lab.edit(NOTEBOOK, "# ra.add_metric(", "ra.add_metric(")
    kernel = lab.run(NOTEBOOK, tags=("parameters", "setup"), windows=40, anchors=5, lr=0.01, device="cpu")
    [users_cell] = [cell.source for cell in notebooks.code_cells(kernel.path) if "def linear_fit" in cell.source]
    for source in [users_cell, *kernel.cells("result")]:
        kernel.execute(source)

    grades = pd.read_csv(lab.out / "tables" / "metric_tests.csv")
    assert list(grades.columns) == ["metric", "test", "system", "value", "profile"]
    assert grades.metric.nunique() == 13
    assert grades.query("metric == 'linear_fit' and test in ['untrained', 'parameter', 'seconds']").value.count() == 3

    with kernel.active():
        standard = kernel.simulate("lorenz", 0, T=20)
        jobs = kernel.plan_jobs("lorenz", standard, {"mlp": 0.01})
    unshuffled = [job for name, job in jobs.items() if name.condition in ("trained", "parameter")]
    first_states = {tuple(data.train[0, 0].tolist()) for data in [standard, *(job.data for job in unshuffled)]}
    assert len(first_states) == 5 and len({job.seed for job in unshuffled}) == 4
    assert all(job.data.mean.equal(standard.mean) and job.data.std.equal(standard.std) for job in jobs.values())
