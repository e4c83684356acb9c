"""The joins of notebook 10, and how their errors are summed up."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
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

    def trajectory():
        return np.sin(rng.uniform(0, 6, 2) + np.arange(60)[:, None] * [0.3, 0.5])

    splits = [[trajectory() for _ in range(4)] for _ in range(3)]
    data = make_dataset("waves", *splits, dt=1)
    sizes = {"max_epochs": 1, "steps_per_epoch": 30, "windows": 100, "anchors": 10}
    jobs = [
        Job(data, model, Config(d=2, L=6, H=4, k=k, ridge=1e-4), seed, **sizes)
        for model, k in [("mlp", 6), ("esn", 12)]
        for seed in (0, 1)
    ]
    return train(jobs), train([nb.relative_job(job) for job in jobs])


@pytest.mark.slow
def test_a_model_stitched_to_itself_keeps_its_error(nb, runs):
    table = nb.stitch_all(*runs)
    assert not table.diverged.any()
    with_itself = table[(table.pair == "itself") & table.method.isin(["raw", "relative", "linear", "probe"])]
    assert len(with_itself) == 16
    np.testing.assert_allclose(with_itself.test_mse, with_itself.unstitched_mse, rtol=0.01)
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


@pytest.mark.slow
@torch.no_grad()
def test_a_relative_forecast_does_not_depend_on_its_batch(runs):
    for run in runs[1]:
        model = run.model()
        past = sample_windows(run.job.data.test, 6, 4, 20).past
        torch.testing.assert_close(model(past[:1]), model(past)[:1], atol=1e-4, rtol=0)
        training = sample_windows(run.job.data.train, 6, 4).past
        assert (model.anchors[:, None] == training).flatten(2).all(2).any(1).sum() == 32


@pytest.mark.slow
def test_plain_pairs_are_scored_by_the_method_of_their_runs(nb, runs):
    method = replace(PAPER_METHOD, similarity=lambda z, a: torch.exp(-torch.cdist(z, a)))
    plain, relative = ([replace(run, method=method) for run in half[:2]] for half in runs)
    scores = nb.stitch_all(plain, relative).query("pair == 'across seeds' and method == 'raw'").alignment
    np.testing.assert_allclose(scores, plain[0].scorer(plain[0].latents, plain[1].latents), atol=1e-5)
    assert scores.iloc[0] != pytest.approx(runs[0][0].scorer(plain[0].latents, plain[1].latents), abs=0.01)


@pytest.mark.slow
def test_a_relative_model_takes_its_width_from_the_latent(nb, runs):
    job = replace(runs[0][0].job, builder=lambda c: PAPER_MODELS["mlp"](replace(c, k=2 * c.k)))
    assert nb.relative_job(job).untrained_model()(torch.zeros(3, 6, 2)).shape == (3, 4, 2)


@pytest.fixture
def stitches():
    """Two seeds of relative stitches. Between networks the error is 0.1, and into the ESN it is 1e5."""
    rows = []
    for seed in (0, 1):
        for encoder, decoder, error in [("mlp", "gru", 0.1), ("gru", "mlp", 0.1), ("mlp", "esn", 1e5)]:
            rows.append({"seed": seed, "encoder": encoder, "decoder": decoder, "test_mse": error})
    shared = {"system": "waves", "method": "relative", "pair": "across models", "diverged": False}
    errors = {"unstitched_mse": 0.01, "persistence_mse": 1.0, "linear_mse": 0.05}
    return pd.DataFrame(rows).assign(alignment=0.9, **shared, **errors)


def test_the_esn_enters_no_mean_between_networks(nb, stitches, capsys):
    groups = nb.swaps_by_group(stitches)
    np.testing.assert_allclose(np.exp(nb.log_error_by_seed(groups["between networks"])), [0.1, 0.1])
    np.testing.assert_allclose(np.exp(nb.log_error_by_seed(groups["to or from the ESN"])), [1e5, 1e5])

    nb.report_swaps(groups["between networks"])
    text = " ".join(capsys.readouterr().out.split())
    assert "10 [10, 10] times the unstitched error, and 4 of 4 beat persistence" in text
    assert "better than persistence; worse than a linear forecast" in text


def test_a_cell_leaves_out_a_diverged_run_and_marks_it(nb, stitches):
    stitches.loc[0, ["diverged", "test_mse"]] = True, 1e9
    _, ax = plt.subplots()
    nb.draw_matrix(ax, stitches, "relative")
    assert sorted(text.get_text() for text in ax.texts) == ["0.1", "0.1†", "1e5"]


def test_every_join_is_drawn_on_the_same_logarithmic_axis(nb, stitches):
    axes = nb.draw_stitching_alignment(stitches).axes
    for ax in axes:
        low, middle, high = ax.transData.transform([(0.9, 0.1), (0.9, 1), (0.9, 10)])[:, 1]
        assert middle - low == pytest.approx(high - middle)
        assert ax.get_ylim() == axes[0].get_ylim()
