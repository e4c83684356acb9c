"""Lanes and their scheduler: on a stand-in for CUDA, and on a GPU, which is skipped without one."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from stand_in_gpu import StandInGpu, aten
from tiny_jobs import assert_same, by_the_loop_alone
from torch import nn

import relalign as ra
from relalign import training
from relalign._runtime.cuda import rehearsal, scheduler
from relalign._runtime.cuda.lane import Lane
from relalign._runtime.cuda.settings import cudnn_allowed, repeatable
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.devices import gpu_problem
from relalign._runtime.seeds import seeded
from relalign.errors import InputError
from relalign.models import BUILT_IN, Config
from relalign.training import Job, mse

pytestmark = pytest.mark.slow

needs_gpu = pytest.mark.skipif(gpu_problem() is not None, reason="needs a CUDA GPU")
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=300))
cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


def job(model="mlp", L=8, H=6, size=8, layers=1, dropout=0.1, fast=True, **options):
    config = Config(d=3, L=L, H=H, k=size, width=size, layers=layers, dropout=dropout, fast=fast)
    return Job(lorenz(), model, config, **{"batch": 8, "steps_per_epoch": 4, "max_epochs": 2, "windows": 20} | options)


def eagerly(job):
    """The result with no lane, no rehearsal and no graph, on the stand-in if it is in place."""
    with seeded(0), repeatable():
        return ActiveRun(job, "cuda").finish()


def interleaved(jobs, seconds=600.0, restart=False):
    """The final state of each job. With `restart`, every slice that made progress is followed by a new lane."""
    work = {str(i): (job, None) for i, job in enumerate(jobs)}
    results = {}
    while work:
        with seeded(0):
            states = scheduler.interleave(work, seconds)
        for key, state in states.items():
            job, before = work[key]
            work[key] = job, state
            if state["done"]:
                results[key] = work.pop(key)[1]
            elif restart and before is not None and progress(state) > progress(before):
                scheduler.drop_lane(key)
    return [results[str(i)] for i in range(len(jobs))]


def progress(state):
    return int(state["step"]) + len(state["history"])


@pytest.fixture
def stand_in(monkeypatch):
    gpu = StandInGpu(monkeypatch)
    yield gpu
    assert gpu.is_clean()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=needs_gpu)])
def any_gpu(request):
    """Runs a test twice: on the stand-in, and on a GPU if there is one."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")


@pytest.fixture
def said(capsys):
    """Gives the lines that the user has been told."""
    return lambda: capsys.readouterr().err.splitlines()


class Small(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.first = nn.Linear(c.L * c.d, c.k)
        self.last = nn.Linear(c.k, c.H * c.d)
        self.H = c.H

    def encode(self, past):
        return self.first(past.flatten(1))

    def forward(self, past):
        return self.last(self.encode(past)).unflatten(1, (self.H, -1))


# Graphs that are right


@pytest.mark.parametrize("model", BUILT_IN)
def test_graphs_reproduce_the_eager_run(stand_in, said, model):
    [state] = interleaved([job(model)])
    assert_same(state, eagerly(job(model)))
    assert said() == []
    replays_of_the_check, replays_of_the_run = rehearsal.STEPS + 2, 8 + 3
    assert stand_in.replays == (0 if model == "esn" else replays_of_the_check + replays_of_the_run)


class Normalised(Small):
    def __init__(self, c):
        super().__init__(c)
        self.norm = nn.BatchNorm1d(c.k)
        self.unused = nn.Parameter(torch.ones(2))

    def encode(self, past):
        return self.norm(super().encode(past))


def noisy(model, past, future):
    return mse(model, past + 0.1 * torch.randn_like(past), future)


@pytest.mark.parametrize(
    "options",
    [{}, {"builder": Normalised}, {"loss": noisy}, {"steps_per_epoch": 1, "max_epochs": 1}, {"steps_per_epoch": 35}],
    ids=["dropout", "buffers", "noise", "shorter than the check", "longer than the queue"],
)
def test_neither_the_check_nor_checkpoints_nor_neighbours_change_a_result(any_gpu, said, options):
    [alone] = interleaved([job(**options)])
    assert_same(alone, eagerly(job(**options)))
    assert_same(alone, interleaved([job(**options)], seconds=0, restart=True)[0])
    assert_same(alone, interleaved([job(seed=1), job(**options)], seconds=0)[1])
    assert said() == []


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_every_named_optimizer_is_recorded_and_follows_its_schedule(any_gpu, said, optimizer):
    mine = job(dropout=0, optimizer=optimizer, weight_decay=0.3, schedule=lambda step, total: 1 if step < 5 else 0.1)
    [state] = interleaved([mine], seconds=0, restart=True)
    assert_same(state, eagerly(mine))
    assert_same(state["history"], by_the_loop_alone(mine)["history"], tolerance=1e-4)
    assert said() == []


def test_an_optimizer_from_a_function_trains_without_graphs_and_resumes(any_gpu, said):
    mine = job(optimizer=torch.optim.RMSprop)
    assert_same(interleaved([mine], seconds=0, restart=True)[0], eagerly(mine))
    [line] = said()
    assert line.startswith("mlp trains without CUDA graphs") and "its rate in a Python number" in line


def test_a_run_that_diverges_at_once_keeps_its_graphs(stand_in, said):
    [state] = interleaved([job(lr=1e30)])
    assert not state["history"][-1, 1].isfinite()
    assert said() == []


def test_the_textbook_is_not_recorded(stand_in, said):
    assert_same(interleaved([job(fast=False)])[0], eagerly(job(fast=False)))
    assert stand_in.captures == 0 and said() == []


# Graphs that are wrong, or cannot be made


def without(*names):
    return lambda operations: [entry for entry in operations if entry[0].overloadpacket.__name__ not in names]


def without_the_last(name):
    def tamper(operations):
        places = [i for i, entry in enumerate(operations) if entry[0].overloadpacket.__name__ == name]
        return [entry for i, entry in enumerate(operations) if i not in places[-1:]]

    return tamper


@pytest.mark.parametrize(
    ("tamper", "options", "part"),
    [
        (without("_fused_adam_"), {}, "errors"),
        (without("_fused_adam_"), {"lr": 1e-6}, "weight updates"),
        (without("index"), {}, "errors"),
        (without("bernoulli_", "div_"), {}, "errors"),
        (without_the_last("stack"), {}, "errors"),
    ],
    ids=["no update", "no update at a tiny rate", "one batch", "one dropout mask", "stale errors"],
)
def test_a_wrong_graph_is_noticed_and_the_run_trains_eagerly(stand_in, said, tamper, options, part):
    stand_in.tamper = tamper
    jobs = [job(seed=seed, **options) for seed in (0, 1)]
    assert_same(interleaved(jobs), [eagerly(job) for job in jobs])
    reason = f"in its first steps, the graph gives other {part} than eager torch"
    assert said() == [f"mlp trains without CUDA graphs, which is slower, since {reason}"]


def test_without_the_check_a_wrong_graph_would_change_the_result(stand_in, monkeypatch):
    stand_in.tamper = without("index")
    monkeypatch.setattr("relalign._runtime.cuda.lane.what_differs", lambda eager, replayed: None)
    [state] = interleaved([job()])
    assert abs(state["history"][-1, 1] - eagerly(job())["history"][-1, 1]) > 1e-3


@pytest.mark.parametrize("is_torch_2_11", [True, False])
@pytest.mark.parametrize("operation", [aten.gelu_backward.default, aten.cat.default], ids=["step", "evaluation"])
def test_a_failed_capture_falls_back_and_leaves_nothing_in_capture_mode(stand_in, said, is_torch_2_11, operation):
    stand_in.is_torch_2_11 = is_torch_2_11
    stand_in.cannot_capture = lambda candidate: candidate is operation
    [state] = interleaved([job()])
    assert_same(state, eagerly(job()))
    reason = 'recording it fails with "CUDA error: operation not permitted when stream is capturing"'
    assert said() == [f"mlp trains without CUDA graphs, which is slower, since {reason}"]
    assert stand_in.pools_capturing == set()
    assert stand_in.pools_released == ([0] if is_torch_2_11 else [])


class Branching(Small):
    def encode(self, past):
        z = super().encode(past)
        return z if z.sum().item() > 0 else -z


def scaled_by_numpy(model, past, future):
    return np.random.rand() * mse(model, past, future)


def scaled_by_random(model, past, future):
    return random.random() * mse(model, past, future)


def scaled_by_torch(model, past, future):
    return torch.rand(()) * mse(model, past, future)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"builder": Branching}, "moves values between the CPU and the GPU"),
        ({"loss": scaled_by_numpy}, "draws random numbers on the CPU"),
        ({"loss": scaled_by_random}, "draws random numbers on the CPU"),
        ({"loss": scaled_by_torch}, "draws random numbers on the CPU"),
    ],
)
def test_a_step_that_needs_the_cpu_trains_eagerly_and_repeats(any_gpu, said, options, reason):
    states = interleaved([job(seed=1, **options), job(**options)], seconds=0, restart=True)
    assert_same(states[1], eagerly(job(**options)))
    [line] = said()
    assert line.startswith("mlp trains without CUDA graphs") and reason in line


def test_a_loss_that_counts_its_calls_is_not_frozen(stand_in, said):
    calls = []

    def late_penalty(model, past, future):
        calls.append(None)
        return mse(model, past, future) * (2 if len(calls) > 100 else 1)

    interleaved([job(loss=late_penalty)])
    [line] = said()
    assert "a graph would freeze" in line and stand_in.captures == 0


# Models that keep something outside their state_dict


class Annealed(Small):
    """Its first steps are those of `Small`, so a comparison of the first steps could not tell."""

    def __init__(self, c):
        super().__init__(c)
        self.calls = 0

    def forward(self, past):
        self.calls += self.training
        return super().forward(past) * (0.5 if self.calls > 6 else 1)


class Alternating(Small):
    """It is back at its first state after every second step, and after an evaluation."""

    def __init__(self, c):
        super().__init__(c)
        self.odd = False

    def forward(self, past):
        self.odd = self.training and not self.odd
        return super().forward(past) * (0.5 if self.odd else 1)


class Lazy(Small):
    def __init__(self, c):
        super().__init__(c)
        self.first = nn.LazyLinear(c.k)


@pytest.mark.parametrize(("builder", "attribute"), [(Annealed, "calls"), (Alternating, "odd")])
def test_python_state_is_neither_frozen_nor_warmed_up_nor_checkpointed(any_gpu, said, builder, attribute):
    with seeded(0):
        states = scheduler.interleave({"run": (job(builder=builder), None)}, seconds=0)
    assert states["run"]["done"]
    assert_same(states["run"], eagerly(job(builder=builder)))
    [line] = said()
    assert f"training changes its {attribute!r}" in line


def test_a_lazy_layer_trains_eagerly_to_its_end(stand_in):
    with seeded(0):
        states = scheduler.interleave({"run": (job(builder=Lazy), None)}, seconds=0)
    assert_same(states["run"], eagerly(job(builder=Lazy)))


class Switching(Small):
    """Its Python state changes only after the rehearsal's steps."""

    def __init__(self, c):
        super().__init__(c)
        self.register_buffer("steps", torch.zeros(()))
        self.late_steps = 0

    def forward(self, past):
        if self.training:
            self.steps += 1
            self.late_steps += self.steps.item() > 5
        return super().forward(past) / (1 + self.late_steps)


def test_checkpoints_stop_when_python_state_begins_to_change(stand_in, said):
    switching, state, checkpoints = job(builder=Switching), None, []
    while state is None or not state["done"]:
        with seeded(0):
            state = scheduler.interleave({"run": (switching, state)}, seconds=0)["run"]
        checkpoints.append(int(state["step"]))
        if not state["done"]:
            scheduler.drop_lane("run")
    assert sorted(set(checkpoints)) == [0, 1, 2, 3, 4, 5, 8]
    assert_same(state, eagerly(switching))
    assert said()[-1] == "mlp trains without checkpoints, since one would lose the changes to its 'late_steps'"


def test_no_run_starts_while_another_overruns_the_slice(stand_in):
    with seeded(0):
        states = scheduler.interleave({"first": (job(builder=Annealed), None), "second": (job(), None)}, seconds=0)
    assert list(states) == ["first"]


# cuDNN


class Recurrent(Small):
    def __init__(self, c, rnn=nn.GRU, dropout=0.0):
        super().__init__(c)
        self.first = rnn(c.d, c.k, num_layers=2, dropout=dropout, batch_first=True)

    def encode(self, past):
        return self.first(past)[0][:, -1]


def gradient_penalty(model, past, future):
    past = past.clone().requires_grad_()
    error = mse(model, past, future)
    [slope] = torch.autograd.grad(error, past, create_graph=True)
    return error + slope.square().sum()


def gradient_at_rest(model, past, future):
    model.eval()
    error = mse(model, past, future)
    model.train()
    return error


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Gives the CPU's RNNs the limits of cuDNN's while it is enabled. Lists, for each call, whether it was."""
    calls = []

    def limit(rnn):
        forward = rnn.forward

        def limited(self, x):
            calls.append(cudnn.enabled)
            output, last = forward(self, x)
            if cudnn.enabled and output.requires_grad:
                output.register_hook(functools.partial(refuse, self.training))
                last.register_hook(functools.partial(refuse, self.training))
            return output, last

        monkeypatch.setattr(rnn, "forward", limited)

    def refuse(was_training, gradient):
        if not was_training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        if torch.is_grad_enabled():
            raise NotImplementedError("the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards")

    limit(nn.GRU)
    limit(nn.RNN)
    return calls


WITHOUT_CUDNN = {
    "GRU with dropout": ({"builder": functools.partial(Recurrent, dropout=0.3)}, "from one buffer"),
    "RNN with dropout": ({"builder": functools.partial(Recurrent, rnn=nn.RNN, dropout=0.3)}, "from one buffer"),
    "second derivative": ({"model": "gru", "loss": gradient_penalty}, "_cudnn_rnn_backward"),
    "gradient in evaluation mode": ({"builder": Recurrent, "loss": gradient_at_rest}, "training mode"),
}


@pytest.mark.parametrize(("options", "reason"), WITHOUT_CUDNN.values(), ids=WITHOUT_CUDNN)
def test_what_cudnn_cannot_do_trains_without_it(stand_in, cudnn_calls, said, options, reason):
    with cudnn_allowed(False):
        expected = eagerly(job(**options))
    cudnn_calls.clear()
    assert_same(interleaved([job(**options)], seconds=0, restart=True)[0], expected)
    [line] = said()
    assert "trains without cuDNN" in line and reason in line
    assert not cudnn_calls[-1] and cudnn.enabled
    if "buffer" in reason:
        assert not any(cudnn_calls)


def test_an_eager_lane_keeps_cudnn_beside_one_that_does_without(stand_in, cudnn_calls):
    interleaved([job("gru", fast=False)])
    alone = len(cudnn_calls)
    assert all(cudnn_calls)
    cudnn_calls.clear()
    interleaved([job("gru", fast=False), job(builder=functools.partial(Recurrent, dropout=0.3), fast=False)])
    assert cudnn_calls.count(True) == alone and False in cudnn_calls


# The scheduler


def test_the_scheduler_interleaves_refills_and_checkpoints(stand_in, monkeypatch):
    stand_in.room = 2
    streams_at_each_start = []
    start = Lane.start

    def watched_start(self, state):
        streams_at_each_start.append([lane.stream for lane in scheduler.OPEN_LANES.values()])
        start(self, state)

    monkeypatch.setattr(Lane, "start", watched_start)
    jobs = [job("gru"), job("esn"), job("mlp"), job("mlp", seed=1)]
    assert_same(interleaved(jobs, seconds=0), [eagerly(job) for job in jobs])
    assert len(streams_at_each_start) == 4  # a checkpoint costs no new lane
    assert max(len(streams) for streams in streams_at_each_start) == 2
    assert all(len(set(streams)) == len(streams) for streams in streams_at_each_start)


def test_a_run_that_is_no_longer_asked_for_frees_its_stream_first(stand_in):
    with seeded(0):
        scheduler.interleave({"abandoned": (job(), None)}, seconds=0)
    abandoned = scheduler.OPEN_LANES["abandoned"]  # as a traceback would hold it
    interleaved([job(seed=1)])
    assert abandoned.recording is None and stand_in.streams_reused_too_early == 0


@pytest.mark.parametrize(("error", "shown"), [(KeyboardInterrupt, KeyboardInterrupt), (ZeroDivisionError, InputError)])
def test_an_error_while_training_resets_the_graphs_of_every_lane(stand_in, monkeypatch, error, shown):
    best_epoch = training.best_epoch

    def failing_in_the_loop(history):
        if len(stand_in.live_graphs) == 4 and len(history) > 1:  # both lanes are past the check of their graphs
            raise error
        return best_epoch(history)

    with monkeypatch.context() as patch, pytest.raises(shown) as traceback_that_holds_the_lanes:
        patch.setattr(training, "best_epoch", failing_in_the_loop)
        interleaved([job(), job(seed=1)])
    assert stand_in.captures == 4 and stand_in.is_clean(), traceback_that_holds_the_lanes
    assert_same(interleaved([job()])[0], eagerly(job()))


def test_an_interrupt_in_a_capture_ends_it_and_is_not_taken_for_a_failure(stand_in, said):
    def interrupt_the_second_lane(operation):
        if stand_in.captures == 4:
            stand_in.capturing.spoilt = True
            raise KeyboardInterrupt

    stand_in.is_torch_2_11 = True
    stand_in.cannot_capture = interrupt_the_second_lane
    with pytest.raises(KeyboardInterrupt):
        interleaved([job(), job(seed=1)])
    assert stand_in.is_clean() and said() == []


def test_a_run_that_finds_no_memory_waits_and_then_gets_its_graphs(stand_in, said):
    def full_with_two_lanes(operation):
        if len(scheduler.OPEN_LANES) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    stand_in.cannot_capture = full_with_two_lanes
    jobs = [job(), job(seed=1)]
    assert_same(interleaved(jobs), [eagerly(job) for job in jobs])
    assert stand_in.captures == 2 + 1 + 2 and said() == []


def test_a_run_that_finds_no_memory_on_an_empty_card_fails(stand_in):
    def too_large(model, past, future):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        interleaved([job(loss=too_large)])


def test_a_lane_names_the_fix_for_a_cpu_tensor_that_no_earlier_check_met(stand_in):
    def mixing(model, past, future):
        raise RuntimeError("Expected all tensors to be on the same device, but found at least two devices")

    with pytest.raises(InputError, match=r"line \d+ of test_cuda.py\); give each new tensor a device="):
        interleaved([job(loss=mixing)])


def settings():
    precisions = [backend.fp32_precision for backend in (cudnn.rnn, cudnn.conv, matmul)]
    attention = [torch.backends.cuda.mem_efficient_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()]
    return [*precisions, *attention, cudnn.benchmark, cudnn.deterministic]


@pytest.mark.parametrize("user", ["defaults", "older switches", "newer switches"])
def test_lanes_run_in_float32_with_repeatable_kernels_and_the_settings_come_back(stand_in, monkeypatch, user):
    seen = []

    def watching(*batch):
        seen.append(settings())
        if user != "newer switches":
            assert not cudnn.allow_tf32 and not matmul.allow_tf32
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "batch_loss", watching)
    with repeatable():  # undoes this test's own changes
        cudnn.allow_tf32, cudnn.deterministic = True, False
        torch.backends.cuda.enable_mem_efficient_sdp(True)
        if user == "older switches":
            cudnn.benchmark = True
            torch.set_float32_matmul_precision("medium")
        if user == "newer switches":
            cudnn.conv.fp32_precision, matmul.fp32_precision = "ieee", "tf32"
        before = settings()
        with pytest.raises(KeyboardInterrupt):
            interleaved([job()])
        assert seen == [["ieee", "ieee", "ieee", False, False, False, True]] and settings() == before != seen[0]
        if user == "older switches":
            assert cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "medium"


# What only a GPU can show


@needs_gpu
@pytest.mark.parametrize("model", BUILT_IN)
def test_graphs_follow_the_textbook_on_the_cpu(said, model):
    [state] = interleaved([job(model, dropout=0)])
    assert_same(state["history"], by_the_loop_alone(job(model, dropout=0))["history"], tolerance=1e-3)
    assert said() == []


@needs_gpu
@pytest.mark.parametrize("model", BUILT_IN)
def test_a_seed_repeats_exactly_whatever_its_neighbours_and_checkpoints(said, model):
    long = job(model, L=144, H=50, size=32, layers=2, batch=32)
    [alone] = interleaved([long])
    assert_same(alone, interleaved([replace(long, seed=1), job("transformer"), long])[-1])
    assert_same(alone, interleaved([long], seconds=0, restart=True)[0])
    assert said() == []


@needs_gpu
def test_a_gru_computes_in_float32():
    model, past = ra.make_model("gru", d=3, k=128), lorenz().train[:, :144]
    exact = model.double().encode(past.double())
    with repeatable():
        z = model.float().cuda().encode(past.cuda())
    assert (z.cpu() - exact).norm() < 1e-5 * exact.norm()


@needs_gpu
@pytest.mark.parametrize(("options", "reason"), WITHOUT_CUDNN.values(), ids=WITHOUT_CUDNN)
def test_what_the_real_cudnn_cannot_do_trains_without_it(said, options, reason):
    with cudnn_allowed(False):
        expected = eagerly(job(**options))
    assert_same(interleaved([job(seed=1, **options), job(**options)])[1], expected)
    assert any("trains without cuDNN" in line and reason in line for line in said())


@needs_gpu
def test_after_a_really_failed_capture_torch_draws_frees_memory_and_records_again(said):
    def reads_while_recorded(model, past, future):
        if torch.cuda.is_current_stream_capturing():
            past.sum().item()
        return mse(model, past, future)

    assert_same(interleaved([job(loss=reads_while_recorded)])[0], eagerly(job(loss=reads_while_recorded)))
    [line] = said()
    assert "recording it fails" in line

    large = torch.rand(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del large
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30

    assert_same(interleaved([job()])[0], eagerly(job()))
    assert said() == []
