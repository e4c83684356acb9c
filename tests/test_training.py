import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_jobs import assert_same, by_the_loop_alone, job, lorenz, without_speed_ups
from torch.nn.functional import mse_loss

import relalign as ra
from relalign._runtime.engine.slices import train_slice
from relalign.grid import train, untrained_mse
from relalign.models import BUILT_IN
from relalign.study.controls import linear_mse, persistence_mse
from relalign.systems import draw_anchors, make_dataset, sample_windows
from relalign.training import TrainingState, batches, learning_rate, mse, training_loop


def test_the_summary_describes_the_restored_weights():
    [run] = train([job(steps_per_epoch=200, batch=32)])
    test, summary = sample_windows(lorenz().test, 8, 6, 60), run.summary()
    error = (run.model()(test.past) - test.future).square().mean().item()
    assert summary["test_mse"] == pytest.approx(error, rel=1e-5) and error < persistence_mse(test)
    untrained = ra.make_model("mlp", d=3, L=8, H=6, k=8, width=8)
    for column, model in {"alignment_true": run.model(), "alignment_untrained": untrained}.items():
        score = ra.alignment_score(model.encode(test.past), test.state, draw_anchors(60, 10))
        assert summary[column] == pytest.approx(score, abs=1e-6)


def test_the_loop_is_adam_with_clipping_on_a_cosine_schedule():
    mine = job(dropout=0, loss=lambda model, past, future: 100 * mse_loss(model(past), future))  # so it is clipped
    model = mine.untrained_model()
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98))
    rows = lorenz().train.flatten(0, 1)
    for step, starts in enumerate(torch.cat([batches(mine, epoch) for epoch in range(3)])):
        windows = rows[starts[:, None] + torch.arange(8 + 6)]
        adam.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 12)) / 2
        adam.zero_grad()
        mine.loss(model, windows[:, :8], windows[:, 8:]).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        adam.step()

    state = TrainingState(mine, mine.untrained_model())
    pauses = len(list(training_loop(mine, state)))
    assert pauses == 12 + 3  # after each step, and after each epoch but the last
    assert_same(state.model.state_dict(), model.state_dict(), tolerance=1e-6)


def test_the_rate_rises_for_a_twentieth_of_the_steps():
    rates = [learning_rate(job(steps_per_epoch=100, max_epochs=2), step) for step in range(200)]
    assert np.argmax(rates) == 9 and rates[0] == pytest.approx(0.001)


@pytest.mark.parametrize("model", ["ar_gru", "esn"])
def test_without_speed_ups_a_run_is_the_loop_alone(model):
    [run] = train([without_speed_ups(job(model))])
    assert_same(run.state, by_the_loop_alone(job(model)))


def test_early_stopping_waits_for_its_patience_and_keeps_the_best_weights():
    mine = job(max_epochs=100)
    state = TrainingState(mine, mine.untrained_model())
    val_errors = iter([9.0, 5, 6, 4, *[4.5] * 50])

    def scripted_evaluation():
        epoch = len(state.history)
        state.model.decoder.net[0].bias.data.fill_(epoch)
        return torch.tensor([0, next(val_errors), 0])

    for _ in training_loop(mine, state, lambda step, evaluate: (step, scripted_evaluation)):
        pass
    assert len(state.history) - 1 == 3 + 20
    assert state.best_weights["decoder.net.0.bias"][0] == 3


def test_the_errors_by_window_and_before_training_are_those_of_the_history():
    [run] = train([job("gru")])
    test = sample_windows(lorenz().test, 8, 6, 60)
    by_window = (run.model()(test.past) - test.future).square().mean((1, 2)).detach()
    np.testing.assert_allclose(run.window_errors(), by_window, rtol=1e-4)
    assert untrained_mse(run.job) == pytest.approx(run.history.test_mse[0], rel=1e-5)


@pytest.mark.parametrize("model", ["gru", "esn"])
def test_test_data_has_no_influence_on_the_model(model):
    scrambled = replace(lorenz(), test=-3 * lorenz().test.flip(1))
    a, b = train([job(model), replace(job(model), data=scrambled)])
    assert_same(a.model().state_dict(), b.model().state_dict())
    assert a.summary()["test_mse"] != b.summary()["test_mse"]


def test_one_seed_gives_one_result_whatever_trains_beside_it():
    [alone] = train([job("ar_gru")])
    other, _, beside = train([job("ar_gru", seed=1), job("transformer"), job("ar_gru")])
    assert_same(alone.state, beside.state)
    assert not torch.equal(alone.latents, other.latents)


@pytest.mark.parametrize("model", BUILT_IN)
def test_stopping_after_every_step_changes_nothing(model):
    state, slices = None, 0
    while state is None or not state["done"]:
        state, slices = train_slice({"run": (job(model), state)}, "cpu", seconds=0)["run"], slices + 1
    assert slices == (2 if model == "esn" else 16)
    assert_same(state, train([job(model)])[0].state)


def test_a_diverged_run_is_recorded_and_stops_no_other():
    bad, good = train([job(lr=1e30), job(steps_per_epoch=30)])
    assert bad.summary()["diverged"] and bad.summary()["epochs"] == 1 and bad.latents.isfinite().all()
    assert not good.summary()["diverged"]


def test_a_neural_ode_that_blows_up_under_an_adaptive_solver_has_diverged():
    wild = job("node_mlp", lr=1e30)
    [run] = train([replace(wild, config=replace(wild.config, solver="dopri5"))])
    assert run.diverged


def test_a_run_keeps_a_dozen_epochs_and_scores_only_those():
    [run] = train([job(max_epochs=40, steps_per_epoch=1, patience=40)])
    history = run.history.set_index("epoch")
    kept = list(history.alignment_true.dropna().index)
    assert set(kept) == {0, 1, 2, 3, 5, 8, 12, 16, 21, 27, 33, 40, run.summary()["best_epoch"]}
    state = sample_windows(lorenz().test, 8, 6, 60).state
    assert history.alignment_true[12] == pytest.approx(
        ra.alignment_score(run.latents_at(12), state, draw_anchors(60, 10))
    )
    assert list(history.test_mse.dropna().index) == kept


def test_a_best_epoch_between_the_kept_ones_is_tested_with_its_own_weights():
    mine = job("gru", max_epochs=40, steps_per_epoch=1, patience=2)
    state = TrainingState(mine, mine.untrained_model())
    val_errors = iter([9.0, 8, 7, 6, 1, 5, 5])  # epoch 4 is not among the dozen
    for _ in training_loop(mine, state, lambda step, _: (step, lambda: torch.tensor([0, next(val_errors), 0]))):
        pass

    best_model = mine.untrained_model().eval()
    best_model.load_state_dict(state.best_weights)
    test = sample_windows(lorenz().test, 8, 6, 60)
    assert state.history[4][2] == pytest.approx(mse(best_model, test.past, test.future).item(), rel=1e-6)
    torch.testing.assert_close(state.latents[4], best_model.encode(test.past))
    assert not torch.allclose(state.latents[4], state.latents[6])


def test_under_another_loss_the_mse_columns_still_hold_the_mse():
    ra.add_loss("shifted", lambda model, past, future: (model(past) - future).abs().mean() + 100)
    [run] = train([job(loss="shifted", steps_per_epoch=30, dropout=0)])
    best, seen = run.history.iloc[run.summary()["best_epoch"]], sample_windows(lorenz().train, 8, 6, 30)
    assert best.train_loss > 100 and best.epoch > 0
    assert best.train_mse == pytest.approx((run.model()(seen.past) - seen.future).square().mean().item(), rel=1e-4)


@pytest.mark.slow
def test_the_linear_control_needs_memory_linear_in_the_channels():
    x = np.random.default_rng(0).normal(size=(3, 1, 150, 384))
    tracemalloc.start()
    linear_mse(make_dataset("wide", *x, dt=1), L=32, H=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8  # a table of features against features would take 1.2e9


def test_a_jobs_own_error_is_logged_for_all_three_splits():
    [run] = train([job(error=lambda model, past, future: mse(model, past, future) + 100)])
    last = run.history.iloc[-1]
    assert min(last.train_mse, last.val_mse, last.test_mse) > 100 > last.train_loss
