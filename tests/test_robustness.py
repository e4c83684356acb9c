from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from relalign.data import make_dataset, sample_windows
from relalign.engine.grid import train
from relalign.engine.store import job_keys
from relalign.models import Config
from relalign.training import Job


@pytest.fixture(scope="module")
def nb(notebook):
    return notebook("09")


@pytest.fixture(scope="module")
def waves():
    """Two channels a quarter turn apart, in trajectories of unequal length."""
    rng = np.random.default_rng(0)
    splits = [[np.sin(rng.uniform(0, 6) + 0.3 * np.arange(T)[:, None] + [0, np.pi / 2]) for T in (90, 70, 25)]
              for _ in range(3)]  # fmt: skip
    return make_dataset("waves", *splits, dt=1)


def esn_job(data):
    return Job(data, "esn", Config(data.d, L=8, H=4, k=16, ridge=1e-4), windows=100, anchors=10)


def test_zero_noise_is_the_main_run(nb, waves):
    jobs = [esn_job(data) for data in (waves, nb.add_noise(waves, 0), nb.add_noise(waves, 0.01))]
    main, silent, noisy = job_keys(jobs, "cpu")
    assert main == silent != noisy
    [reference], runs = train(jobs[:1]), train(jobs[1:2])
    scores = nb.score_runs(runs, waves).iloc[0]
    for name in ("test_mse", "alignment_true", "alignment_untrained"):
        assert scores[name] == pytest.approx(reference.summary()[name], rel=1e-3)


def test_noisy_runs_are_scored_against_the_clean_state(nb, waves):
    noisy = nb.add_noise(waves, 0.5)
    for split in ("train", "val", "test"):
        added = getattr(noisy, split) - getattr(waves, split)
        assert torch.equal(added.isnan(), getattr(waves, split).isnan())
        assert added[added.isfinite()].std() == pytest.approx(0.5, rel=0.15)
    [run] = train([esn_job(noisy)])
    seen, clean = (sample_windows(data.test, 8, 4, 100) for data in (noisy, waves))
    expected = float((run.model()(seen.past) - clean.future).square().mean())
    assert nb.score_runs([run], waves).test_mse[0] == pytest.approx(expected, rel=1e-3)
    assert expected < run.summary()["test_mse"] - 0.1


def test_lengths_share_their_targets_and_must_fit(nb, waves, capsys):
    assert nb.lengths_that_fit(waves, (5, 40, 85, 200), H=4, anchors=10) == [5, 40]
    assert capsys.readouterr().out.count("is left out") == 2
    short, long = (sample_windows(nb.crop(waves, 40 - L).test, L, 4, 50) for L in (5, 40))
    assert torch.equal(short.future, long.future)
    assert torch.equal(short.past, long.past[:, -5:])


def test_delays_recover_a_hidden_channel_unless_it_is_independent(nb, waves):
    job = esn_job(waves)
    assert nb.delay_recovery(nb.windows_of(waves, job), 10)["ridge_r2"] > 0.99
    noise = nb.add_noise(nb.with_splits(waves, lambda x: 0 * x), 1)
    assert nb.delay_recovery(nb.windows_of(noise, job), 10)["ridge_r2"] < 0.1


@pytest.mark.parametrize("lag", [0, 3, 11])
def test_memory_measures_find_a_known_lag(nb, lag):
    pasts = list(torch.randn(3, 400, 12, 2, generator=torch.Generator().manual_seed(0)))

    def encode(past):
        return past[:, -1 - lag] @ torch.tensor([[1.0, 2, 0], [-1, 1, 0]])  # the last feature is constant

    expected = np.eye(12)[lag]
    np.testing.assert_allclose(nb.probe_lags([encode(past) for past in pasts], pasts), expected, atol=0.06)
    np.testing.assert_allclose(nb.sensitivity(encode, pasts[0]), expected)
    torch.testing.assert_close(nb.stand_in(pasts[0], expected, 10), nb.relative(pasts[0][:, -1 - lag], 10))


def test_diverged_runs_keep_their_rows(nb, waves):
    job = esn_job(waves)
    runs = train([replace(job, seed=seed) for seed in range(3)])
    runs[0].state["history"][-1, 1] = torch.nan
    table = nb.converged(nb.score_runs(runs, waves))
    assert list(table.diverged) == list(table.test_mse.isna()) == [True, False, False]
    assert list(nb.locate_disagreement(runs)["disagreement"].with_error.isna()) == [True, False, False]


def test_each_verdict_can_come_out(nb):
    cases = {"higher": [1, 1.1, np.nan], "lower": [-1, -1.1], "undecided": [1, -1]}
    assert [nb.verdict(values) for values in cases.values()] == list(cases)
    assert nb.verdict([5]) == "undecided"
    x = pd.Series([1.0, 2, 4])
    assert (nb.explained(x, 2 * x), nb.explained(x, -x)) == pytest.approx((1, -1))
    assert np.isnan(nb.explained(x[:2], x[:2]))
