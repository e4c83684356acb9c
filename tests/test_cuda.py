"""The GPU's scheduler and settings, on the CPU; and training on a GPU, which is skipped without one."""

import functools
from dataclasses import replace

import pytest
import torch

import relalign as ra
from relalign.fast import cuda
from relalign.models import BUILT_IN, MODELS, Config
from relalign.training import Job, Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=300))
cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


def job(model="mlp", L=8, H=6, size=8, layers=1, dropout=0.1, **options):
    config = Config(d=3, L=L, H=H, k=size, width=size, layers=layers, dropout=dropout)
    return Job(lorenz(), model, config, **{"batch": 8, "steps_per_epoch": 4, "max_epochs": 2, "windows": 20} | options)


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


def finish(trainer):
    while not trainer.done:
        trainer.advance()
    return trainer.state()


def interleaved(jobs, seconds=60.0, restart=False):
    """The final state of each job. With `restart`, every slice that made progress is followed by new recordings."""
    work, done = {str(i): (j, None) for i, j in enumerate(jobs)}, {}
    while work:
        for key, state in cuda.interleave(work, seconds).items():
            before, work[key] = work[key][1], (work[key][0], state)
            if state["done"]:
                done[key] = work.pop(key)[1]
            elif restart and before is not None and len(state["history"]) > len(before["history"]):
                cuda.LANES.pop(key).stream.synchronize()
    return [done[str(i)] for i in range(len(jobs))]


@pytest.fixture
def cpu_lanes(monkeypatch):
    """Lanes that compute on the CPU, two at a time. Gives the slots in use whenever one was opened."""
    opened = []

    class CpuLane:
        def __init__(self, job, state, slot):
            self.trainer, self.slot = Trainer(job), slot
            self.state, self.advance, self.ready = self.trainer.state, self.trainer.advance, lambda: True
            opened.append([slot, *(lane.slot for lane in cuda.LANES.values())])

    monkeypatch.setattr(cuda, "Lane", CpuLane)
    monkeypatch.setattr(cuda, "LANES", {})
    monkeypatch.setattr(cuda, "has_room", lambda: len(cuda.LANES) < 2)
    return opened


def test_the_scheduler_interleaves_refills_and_checkpoints(cpu_lanes):
    jobs = [job("gru"), job("esn"), job("mlp"), job("mlp", seed=1)]
    states = interleaved(jobs, seconds=0)
    assert len(cpu_lanes) == 4 and max(map(len, cpu_lanes)) == 2 and not cuda.LANES
    assert all(len(set(slots)) == len(slots) for slots in cpu_lanes)
    assert_same(states, [finish(Trainer(j)) for j in jobs])


def settings():
    precisions = [backend.fp32_precision for backend in (cudnn.rnn, cudnn.conv, matmul)]
    attention = [torch.backends.cuda.mem_efficient_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()]
    return [*precisions, *attention, cudnn.benchmark, cudnn.deterministic]


@pytest.mark.parametrize("user", ["defaults", "older switches", "newer switches"])
def test_lanes_run_in_float32_with_repeatable_kernels_and_the_settings_come_back(cpu_lanes, user):
    seen = []

    def watching(model, past, future):
        seen.append(settings())
        if user != "newer switches":
            assert not cudnn.allow_tf32 and not matmul.allow_tf32
        raise KeyboardInterrupt

    with cuda.repeatable():  # undoes this test's own changes
        cudnn.allow_tf32, cudnn.deterministic = True, False
        torch.backends.cuda.enable_mem_efficient_sdp(True)
        if user == "older switches":
            cudnn.benchmark = True
            torch.set_float32_matmul_precision("medium")
        if user == "newer switches":
            cudnn.conv.fp32_precision, matmul.fp32_precision = "ieee", "tf32"
        before = settings()
        with pytest.raises(KeyboardInterrupt):
            interleaved([job(loss=watching)])
        assert seen == [["ieee", "ieee", "ieee", False, False, False, True]] and settings() == before != seen[0]
        if user == "older switches":
            assert cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "medium"


def test_restoring_the_fresh_state_undoes_the_steps_before_a_recording():
    trainer = Trainer(job())
    fresh = trainer.state()
    trainer.load_batch()
    trainer.update()
    trainer.evaluate()
    trainer.restore(fresh)
    assert_same(finish(trainer), finish(Trainer(job())))


@needs_gpu
@pytest.mark.parametrize("model", BUILT_IN)
@pytest.mark.filterwarnings("error:.*trains eagerly")
def test_graphs_follow_the_textbook_on_the_cpu(model):
    [state] = interleaved([job(model, dropout=0)])
    assert_same(state["history"], finish(Trainer(job(model, dropout=0)))["history"], tolerance=1e-3)


@needs_gpu
@pytest.mark.parametrize("model", BUILT_IN)
@pytest.mark.filterwarnings("error:.*trains eagerly")
def test_a_seed_repeats_exactly_whatever_its_neighbours_and_checkpoints(model):
    long = job(model, L=144, H=50, size=32, layers=2, batch=32)
    [alone] = interleaved([long])
    assert_same(alone, interleaved([replace(long, seed=1), job("transformer"), long])[-1])
    assert_same(alone, interleaved([long], seconds=0, restart=True)[0])


@needs_gpu
def test_a_gru_computes_in_float32():
    model, past = ra.make_model("gru", d=3, k=128), lorenz().train[:, :144]
    exact = model.double().encode(past.double())
    with cuda.repeatable():
        z = model.float().cuda().encode(past.cuda())
    assert (z.cpu() - exact).norm() < 1e-5 * exact.norm()


@needs_gpu
def test_a_model_that_reads_values_trains_eagerly():
    def branching(c):
        model = MODELS["mlp"](c)
        model.encoder.register_forward_hook(lambda module, args, z: z if z.sum().item() > 0 else -z)
        return model

    with pytest.warns(UserWarning, match="trains eagerly"):
        [state] = interleaved([job(builder=branching)])
    assert len(state["history"]) == 3
