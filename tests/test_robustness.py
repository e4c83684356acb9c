"""The experiments of notebooks 09 to 09f, on small cases whose answers are known."""

from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from relalign._runtime.engine.keys import job_keys
from relalign.ablation.planning import plan
from relalign.ablation.running import train_and_score
from relalign.grid import train
from relalign.models import Config
from relalign.relative import PAPER_METHOD, Scorer, alignment
from relalign.stats import interval_text, verdict
from relalign.study import probing
from relalign.study.controls import with_controls
from relalign.study.panels import draw_means
from relalign.study.reporting import blank_diverged, report_sweep
from relalign.systems import make_dataset, sample_windows, with_splits
from relalign.training import Job

RBF = replace(
    PAPER_METHOD, similarity=lambda z, a: torch.exp(-torch.cdist(z, a).square() / z.var(0).sum()), reference="future"
)


@pytest.fixture(scope="module")
def waves():
    """Two channels a quarter turn apart, in trajectories of unequal length."""
    rng = np.random.default_rng(0)

    def trajectory(T):
        phase = rng.uniform(0, 6) + 0.3 * np.arange(T)[:, None]
        return np.sin(phase + [0, np.pi / 2])

    splits = [[trajectory(T) for T in (90, 70, 25)] for _ in range(3)]
    return make_dataset("waves", *splits, dt=1)


def esn_job(data):
    return Job(data, "esn", Config(data.d, L=8, H=4, k=16, ridge=1e-4), windows=100, anchors=10)


def behind(sensor, jobs, method=PAPER_METHOD, train=train):
    """The jobs trained on what a sensor shows, as an ablation with one condition."""
    return train_and_score(plan(jobs, {"sensor": [sensor]}, method), train)


def test_zero_noise_is_the_main_run(notebook, waves):
    add_noise = notebook("09").add_noise
    jobs = [esn_job(waves), esn_job(add_noise(waves, 0)), esn_job(add_noise(waves, 0.01))]
    main, silent, noisy = job_keys(jobs, "cpu")
    assert main == silent != noisy
    [reference] = train(jobs[:1])
    scores = behind(partial(add_noise, sigma=0), jobs[:1]).runs.iloc[0]
    for name in ("test_mse", "alignment_true", "alignment_untrained"):
        assert scores[name] == pytest.approx(reference.summary()[name], rel=1e-3)


def test_noisy_runs_are_scored_against_the_clean_state(notebook, waves):
    noisy = notebook("09").add_noise(waves, 0.5)
    for split in ("train", "val", "test"):
        added = getattr(noisy, split) - getattr(waves, split)
        assert torch.equal(added.isnan(), getattr(waves, split).isnan())
        assert added[added.isfinite()].std() == pytest.approx(0.5, rel=0.15)
    ablation = behind(partial(notebook("09").add_noise, sigma=0.5), [esn_job(waves)])
    [run] = ablation.cells[0].runs
    seen, clean = (sample_windows(data.test, 8, 4, 100) for data in (noisy, waves))
    expected = float((run.model()(seen.past) - clean.future).square().mean())
    scores = with_controls(ablation).iloc[0]
    assert scores.test_mse == pytest.approx(expected, rel=1e-3)
    assert scores.persistence_mse == pytest.approx(float((seen.past[:, -1:] - clean.future).square().mean()))
    assert expected < run.summary()["test_mse"] - 0.1


def test_lengths_must_fit(notebook, waves, capsys):
    nb = notebook("09")
    assert nb.lengths_that_fit(waves, (5, 40, 85, 200), H=4, anchors=10, method=PAPER_METHOD) == [5, 40]
    assert capsys.readouterr().out.count("is left out") == 2
    looks_back_8 = replace(PAPER_METHOD, reference="delay:8")
    assert nb.lengths_that_fit(waves, (5, 40), H=4, anchors=10, method=looks_back_8) == [40]


def test_delays_recover_a_hidden_channel_unless_it_is_independent(notebook, waves):
    nb = notebook("09b")
    job = esn_job(waves)
    assert nb.best_delay_recovery(probing.probe_windows(waves, job), PAPER_METHOD, 10)["ridge_r2"] > 0.99
    noise = notebook("09").add_noise(with_splits(waves, lambda x: 0 * x), 1)
    assert nb.best_delay_recovery(probing.probe_windows(noise, job), PAPER_METHOD, 10)["ridge_r2"] < 0.1


@pytest.mark.parametrize("lag", [0, 3, 11])
def test_memory_measures_find_a_known_lag(notebook, lag):
    nb = notebook("09d")
    pasts = list(torch.randn(3, 400, 12, 2, generator=torch.Generator().manual_seed(0)))

    def encode(past):
        return past[:, -1 - lag] @ torch.tensor([[1.0, 2, 0], [-1, 1, 0]])  # the last feature is constant

    expected = np.eye(12)[lag]
    np.testing.assert_allclose(nb.probe_lags([encode(past) for past in pasts], pasts), expected, atol=0.06)
    np.testing.assert_allclose(nb.sensitivity(encode, pasts[0]), expected)
    for method in (PAPER_METHOD, RBF):
        scorer = Scorer(method, pasts[0], pasts[0], 10)
        torch.testing.assert_close(nb.stand_in(expected, scorer), scorer.embed(pasts[0][:, -1 - lag]))


def test_diverged_runs_keep_their_rows(notebook, waves):
    job = esn_job(waves)
    runs = train([replace(job, seed=seed) for seed in range(3)])
    runs[0].state["history"][-1, 1] = torch.nan
    table = blank_diverged(behind(None, [run.job for run in runs], train=lambda jobs: runs).runs)
    assert list(table.diverged) == list(table.test_mse.isna()) == [True, False, False]
    assert list(notebook("09e").disagreement_tables(runs)[0].with_error.isna()) == [True, False, False]


def test_each_verdict_can_come_out():
    cases = {"higher": [1, 1.1, np.nan], "lower": [-1, -1.1], "undecided": [1, -1]}
    assert [verdict(values) for values in cases.values()] == list(cases)
    assert verdict([5]) == "undecided"


def test_a_share_is_a_signed_squared_correlation_of_three_or_more_points(notebook):
    nb = notebook("09d")
    x = pd.Series([1.0, 2, 4])
    assert (nb.explained(x, 2 * x), nb.explained(x, -x)) == pytest.approx((1, -1))
    assert nb.explained(x, pd.Series([1.0, 4, 2])) == pytest.approx(1 / 49)
    assert np.isnan(nb.explained(x[:2], x[:2]))
    assert np.isnan(nb.explained(x, 0 * x))


def test_one_failed_probe_does_not_move_the_curve_of_its_model(notebook):
    curves = pd.DataFrame({"model": "gru", "lag": np.repeat([0, 9], 5), "probe": [1] * 5 + [0.4, 0.5, 0.6, 0.7, -144]})
    _, ax = plt.subplots()
    notebook("09d").draw_medians(ax, curves, "probe")
    assert ax.lines[0].get_ydata().tolist() == [1, 0.5]
    band = ax.collections[0].get_paths()[0].vertices
    assert band[:, 1].min() == pytest.approx(0.4)


def test_a_failed_probe_leaves_with_its_pairs_and_no_others(notebook):
    runs = pd.DataFrame({"model": ["mlp", "gru", "esn"] * 2, "seed": np.repeat([0, 1], 3), "diverged": False})
    runs["mean_probe"] = [0.5, 0.6, 0.7, 0.5, -28, 0.7]
    pairs = pd.DataFrame({"a": ["mlp", "mlp", "gru"] * 2, "b": ["gru", "esn", "esn"] * 2, "seed": runs.seed})
    kept_runs, kept_pairs = notebook("09d").without_failed_probes(runs, pairs)
    assert kept_runs.index.tolist() == [0, 1, 2, 3, 5]
    assert kept_pairs.index.tolist() == [0, 1, 2, 4]


def test_a_mean_has_students_interval_which_does_not_stretch_the_panel():
    _, ax = plt.subplots()
    draw_means(ax, [0, 0, 0, 1, 1], pd.Series([1.0, 2, 3, 5, np.nan]), "mlp")
    assert ax.lines[0].get_ydata().tolist() == [2, 5]
    [bar] = ax.collections[0].get_segments()  # the single value has none
    np.testing.assert_allclose(bar[:, 1], [-0.484, 4.484], atol=1e-3)
    assert ax.get_ylim()[0] > 1


class Whole(torch.nn.Module):
    """A model without `decode`, whose latent is not `c.k` wide and passes no gradient to its input."""

    def __init__(self, c):
        super().__init__()
        self.head = torch.nn.Linear(3 * c.d, c.H * c.d)

    def encode(self, past):
        return past[:, -3:].flatten(1).detach()

    def forward(self, past):
        return self.head(self.encode(past)).unflatten(1, (-1, past.shape[2]))


@pytest.mark.slow
def test_a_whole_model_is_scored_by_the_method_of_its_run(notebook, waves):
    def both(data):
        job = replace(esn_job(data), max_epochs=1)
        return train([replace(job, model="whole", builder=Whole), job], method=RBF)

    runs = both(waves)
    noisy = behind(partial(notebook("09").add_noise, sigma=0.1), [run.job for run in runs], RBF)
    test = sample_windows(waves.test, 8, 4, 100)
    scorer = Scorer(RBF, test.past, test.future, 10)
    expected = scorer(test.past[:, -3:])
    assert expected != pytest.approx(Scorer(PAPER_METHOD, test.past, test.future, 10)(test.past[:, -3:]))
    assert noisy.runs.alignment_true[0] == pytest.approx(scorer(noisy.cells[0].runs[0].latents))

    nb = notebook("09b")
    assert nb.score_partial(both(nb.observe_first(waves)), runs)[0]["alignment_full"] == pytest.approx(expected)
    memory = notebook("09d").memory_tables(runs)[0]
    assert memory.alignment_true[0] == pytest.approx(expected)
    assert list(memory.mean_lag.isna()) == [True, False]
    windows = notebook("09e").disagreement_tables(runs)[1]
    rows = alignment(*(scorer.embed(run.latents) for run in runs), by_row=True)
    np.testing.assert_allclose(windows.disagreement, 1 - rows)


@pytest.mark.slow
def test_the_periodic_window_holds_a_closed_orbit_and_chaos_does_not(notebook):
    def recurrence(rho):
        """How close each trajectory comes to repeating itself."""
        z = notebook("09f").lorenz_at(rho, n=3).train[..., 2]
        gaps = [(z[:, period : period + 200] - z[:, :200]).std(1) for period in range(20, 300)]
        return torch.stack(gaps).amin(0).median()

    assert recurrence(160) < 0.03 < recurrence(28)


def test_a_report_skips_levels_that_diverged(capsys):
    table = pd.DataFrame({"noise": np.repeat([0, 0.1, 0.5], 2), "seed": [0, 1] * 3, "test_mse": [1, 1, 4, 4.1, 9, 9]})
    table = table.assign(system="waves", model="mlp", diverged=table.noise == 0.5, persistence_mse=2.0, linear_mse=5.0)
    report_sweep(table.assign(alignment_true=0.8, alignment_untrained=0.5), "noise")
    text = " ".join(capsys.readouterr().out.split())
    assert "2 of 6 runs here diverged" in text and "From noise = 0 to 0.1 its error is multiplied by 4.05" in text
    assert "Against persistence its error is lower at 0 and higher at 0.1 and no value at 0.5;" in text


def test_an_interval_that_excludes_zero_is_never_printed_as_zero():
    assert interval_text([-0.0021, -0.002, -0.0019]) == "-0.002 [-0.002, -0.002]"
    assert interval_text([0.02, 0.021, 0.035]) == "0.03 [0.005, 0.05]"
    assert interval_text([0.0, 0.0]) == "0.00 [0.00, 0.00]" and interval_text([0.5]) == "0.50"
