from dataclasses import replace

import numpy as np
import pytest
import torch

from relalign.grid import train
from relalign.models import PAPER_MODELS, Config
from relalign.relative import PAPER_METHOD
from relalign.systems import make_dataset, sample_windows
from relalign.training import Job


@pytest.fixture(scope="module")
def nb(notebook):
    return notebook("10")


@pytest.fixture(scope="module")
def runs(nb):
    """Plain and relative runs of two models of different widths, with two seeds each."""
    rng = np.random.default_rng(0)
    splits = [[np.sin(rng.uniform(0, 6, 2) + np.arange(60)[:, None] * [0.3, 0.5]) for _ in range(4)]
              for _ in range(3)]  # fmt: skip
    data = make_dataset("waves", *splits, dt=1)
    sizes = {"max_epochs": 1, "steps_per_epoch": 30, "windows": 100, "anchors": 10}
    jobs = [
        Job(data, model, Config(d=2, L=6, H=4, k=k, ridge=1e-4), seed, **sizes)
        for model, k in [("mlp", 6), ("esn", 12)]
        for seed in (0, 1)
    ]
    return train(jobs), train([nb.relative_job(job) for job in jobs])


def test_a_model_stitched_to_itself_keeps_its_error(nb, runs):
    table = nb.stitch_all(*runs)
    assert not table.diverged.any()
    own = table[(table.pair == "itself") & table.method.isin(["raw", "relative", "linear", "probe"])]
    assert len(own) == 16
    np.testing.assert_allclose(own.test_mse, own.unstitched_mse, rtol=0.01)
    others = table[(table.pair != "itself") & (table.method == "raw")]
    assert len(others) == 8
    assert (others.seed != others.decoder_seed).all()
    assert (others.test_mse > 2 * others.unstitched_mse).all()


def test_the_linear_map_recovers_a_rotated_copy_if_the_anchors_span_it(nb):
    def error(k):
        rng = np.random.default_rng(k)
        z = torch.from_numpy(rng.normal(size=(232, k)))
        copy = 3 * z @ torch.from_numpy(np.linalg.qr(rng.normal(size=(k, k))).Q) + 5
        return (nb.linear_map(copy[:32], z[:32], copy[32:]) - z[32:]).square().mean()

    assert error(8) < 1e-10
    assert error(64) > 0.3


def test_the_linear_map_does_not_memorise_unrelated_anchors(nb):
    source, target = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 232, 31)))
    assert (nb.linear_map(source[:32], target[:32], source[32:]) - target[32:]).square().mean() < 1.3


@torch.no_grad()
def test_a_relative_forecast_does_not_depend_on_its_batch(runs):
    for run in runs[1]:
        model, past = run.model(), sample_windows(run.job.data.test, 6, 4, 20).past
        torch.testing.assert_close(model(past[:1]), model(past)[:1], atol=1e-4, rtol=0)
        training = sample_windows(run.job.data.train, 6, 4).past
        assert (model.anchors[:, None] == training).flatten(2).all(2).any(1).sum() == 32


def test_plain_pairs_are_scored_by_the_method_of_their_runs(nb, runs):
    method = replace(PAPER_METHOD, similarity=lambda z, a: torch.exp(-torch.cdist(z, a)))
    plain, relative = ([replace(run, method=method) for run in half[:2]] for half in runs)
    found = nb.stitch_all(plain, relative).query("pair == 'across seeds' and method == 'raw'").alignment
    np.testing.assert_allclose(found, plain[0].scorer(plain[0].latents, plain[1].latents), atol=1e-5)
    assert found.iloc[0] != pytest.approx(runs[0][0].scorer(plain[0].latents, plain[1].latents), abs=0.01)


def test_a_relative_model_takes_its_width_from_the_latent(nb, runs):
    job = replace(runs[0][0].job, builder=lambda c: PAPER_MODELS["mlp"](replace(c, k=2 * c.k)))
    assert nb.relative_job(job).untrained_model()(torch.zeros(3, 6, 2)).shape == (3, 4, 2)
