import functools
from dataclasses import replace

import pytest
import torch

import relalign as ra
from relalign.data import draw_anchors, sample_windows
from relalign.engine.grid import train
from relalign.engine.workers import train_slice
from relalign.fast import cuda
from relalign.models import BUILT_IN, MODELS, Config
from relalign.study.controls import persistence_mse
from relalign.training import Job, Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
lorenz = functools.cache(lambda: ra.load_system("lorenz"))


def job(model="mlp", dropout=0.1, **options):
    config = Config(d=3, L=8, H=6, k=8, width=8, dropout=dropout)
    sizes = {"batch": 8, "steps_per_epoch": 4, "max_epochs": 3, "windows": 60, "anchors": 10}
    return Job(lorenz(), model, config, **sizes | options)


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_the_summary_describes_the_restored_weights():
    [run] = train([job(steps_per_epoch=200, batch=32)])
    test, summary = sample_windows(lorenz().test, 8, 6, 60), run.summary()
    error = (run.model()(test.past) - test.future).square().mean().item()
    assert summary["test_mse"] == pytest.approx(error, rel=1e-5) and error < persistence_mse(test)
    untrained = ra.make_model("mlp", d=3, L=8, H=6, k=8, width=8)
    for column, model in {"alignment_true": run.model(), "alignment_untrained": untrained}.items():
        score = ra.alignment_score(model.encode(test.past), test.state, draw_anchors(60, 10))
        assert summary[column] == pytest.approx(score, abs=1e-6)


def test_early_stopping_waits_for_its_patience_and_keeps_the_best_weights():
    trainer, errors = Trainer(job(max_epochs=100)), iter([9.0, 5, 6, 4, *[4.5] * 50])
    while not trainer.done:
        trainer.model.decoder.net[0].bias.data.fill_(len(trainer.history))
        trainer.log(torch.tensor([0, next(errors), -len(trainer.history), 0]), torch.zeros(60, 8))
    assert len(trainer.history) - 1 == 3 + 20
    assert trainer.state()["best.decoder.net.0.bias"][0] == 3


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
    assert slices == (3 if model == "esn" else 16)
    assert_same(state, train([job(model)])[0].state)


def test_a_diverged_run_is_recorded_and_stops_no_other():
    bad, good = train([job(lr=1e30), job(steps_per_epoch=30)])
    assert bad.summary()["diverged"] and bad.summary()["epochs"] == 1 and bad.latents.isfinite().all()
    assert not good.summary()["diverged"]


def test_gpu_scheduler_interleaves_refills_and_checkpoints(monkeypatch):
    """The scheduling logic, with lanes that compute on the CPU."""
    opened = []

    class CpuLane:
        def __init__(self, job, state, slot):
            self.trainer, self.slot = Trainer(job), slot
            self.state, self.advance, self.ready = self.trainer.state, self.trainer.advance, lambda: True
            opened.append((slot, len(cuda.LANES)))

    monkeypatch.setattr(cuda, "Lane", CpuLane)
    monkeypatch.setattr(cuda, "has_room", lambda: len(cuda.LANES) < 2)
    jobs = {"a": job("gru"), "b": job("esn"), "c": job("mlp"), "d": job("mlp", seed=1)}
    work, done = {key: (j, None) for key, j in jobs.items()}, {}
    while work:
        for key, state in dict(cuda.interleave(work, seconds=0)).items():
            work[key] = jobs[key], state
            if state["done"]:
                done[key] = work.pop(key)[1]
    assert len(opened) == 4 and max(others for _, others in opened) == 1 and not cuda.LANES
    for key, run in zip(jobs, train(list(jobs.values())), strict=True):
        assert_same(done[key], run.state)


@needs_gpu
@pytest.mark.parametrize("model", BUILT_IN)
@pytest.mark.filterwarnings("error:.*trains eagerly")
def test_cuda_graphs_follow_the_eager_baseline(model):
    fast = job(model, dropout=0)
    eager = Trainer(replace(fast, config=replace(fast.config, fast=False, solver="rk4")), "cuda")
    while not eager.done:
        eager.advance()
    [run] = train([fast], device="cuda")
    assert_same(run.state["history"], eager.state()["history"], tolerance=5e-3)


@needs_gpu
def test_cuda_result_depends_on_neither_neighbours_nor_checkpoints():
    [alone] = train([job("ar_gru")], device="cuda")
    crowd = train([job(name, seed=1) for name in BUILT_IN] + [job("ar_gru")], device="cuda")
    assert_same(alone.state, crowd[-1].state, tolerance=1e-4)
    state = None
    while state is None or not state["done"]:
        state = train_slice({"run": (job("ar_gru"), state)}, "cuda", seconds=0.01)["run"]
        if int(state["step"]) > 0:
            cuda.LANES.clear()  # as after a restart
    assert_same(alone.state, state, tolerance=1e-4)


@needs_gpu
def test_a_model_that_reads_values_falls_back_to_eager():
    def branching(c):
        model = MODELS["mlp"](c)
        model.encoder.register_forward_hook(lambda module, args, z: z if z.sum().item() > 0 else -z)
        return model

    with pytest.warns(UserWarning, match="trains eagerly"):
        [run] = train([job(builder=branching)], device="cuda")
    assert run.summary()["epochs"] == 3
