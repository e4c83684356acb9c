"""The CPU's fast steps against the training loop's own, and against themselves recorded afresh."""

import functools
from dataclasses import replace

import pytest
import torch
from tiny_jobs import Small, assert_same, by_the_loop_alone, resumed_after_every_step, without_speed_ups
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import relalign as ra
from relalign import training
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.fast import guard
from relalign._runtime.fast.adam import FusedAdam
from relalign._runtime.fast.step import ReplayedStep
from relalign._runtime.flops import product_flops
from relalign.models import BUILT_IN, PAPER_MODELS, Config, Forecaster, compose, readout
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Koopman
from relalign.models.recurrent import GRUEncoder, LatentGRU
from relalign.training import Job, mse, step_seed

pytestmark = pytest.mark.slow

SIZES = [  # the batch, and the config
    (19, dict(L=13, H=7, k=11, width=10, layers=2, dropout=0.2)),
    (32, dict(L=1, H=1, k=1, width=4)),
]
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=60))


def job(model="mlp", B=19, sizes=SIZES[0][1], **options):
    options = {"steps_per_epoch": 4, "max_epochs": 1, "windows": 4} | options
    return Job(lorenz(), model, Config(d=3, **sizes), batch=B, **options)


def has_fast_parts(run):
    attributes = [value for module in run.state.model.modules() for value in vars(module).values()]
    return any(isinstance(value, guard.StandIn) for value in attributes)


@pytest.mark.parametrize(("B", "sizes"), SIZES)
@pytest.mark.parametrize("name", BUILT_IN[:-1])
def test_a_replay_has_the_textbooks_loss_and_gradients(name, B, sizes):
    """Each step on new weights, windows and dropout masks; so a value that the recording froze would show."""
    run = ActiveRun(job(name, B, sizes))
    state, loop, textbook = run.state, run.loop(), run.job.untrained_model()
    next(loop)
    for step in range(3):
        textbook.load_state_dict(state.model.state_dict())
        textbook.zero_grad()
        earlier_losses = state.loss_sum.item()
        next(loop)

        torch.manual_seed(step_seed(run.job, step))
        windows = state.rows[state.batch[:, None] + state.offsets]
        loss = mse(textbook, windows[:, : sizes["L"]], windows[:, sizes["L"] :])
        loss.backward()
        assert run.fast_step.calls
        assert state.loss_sum.item() - earlier_losses == pytest.approx(loss.item(), rel=1e-5)
        floor = 1e-7 * max(weight.grad.norm() for weight in textbook.parameters())
        for fast, exact in zip(state.weights, textbook.parameters(), strict=True):
            assert (fast.grad - exact.grad).norm() <= 1e-4 * exact.grad.norm() + floor


@pytest.mark.parametrize("loss", [mse, lambda *batch: mse(*batch)], ids=["replayed", "autograd"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_fast_step_follows_the_loops_own_and_resumes_exactly_after_every_step(name, loss):
    mine = job(name, loss=loss)
    run = ActiveRun(mine)
    assert has_fast_parts(run) or name == "mlp"
    assert run.fast_step is not None or name == "esn"

    result, textbook = run.finish(), by_the_loop_alone(mine)
    assert_same(result, resumed_after_every_step(mine))
    assert result.keys() == textbook.keys()
    for part in ("history", "latents"):
        assert_same(result[part], textbook[part], 1e-4)


def test_fast_false_takes_no_speed_up():
    run = ActiveRun(without_speed_ups(job("gru")))
    assert run.fast_step is None and not has_fast_parts(run)


class Patchy(Small):
    """Has a weight that is never used, and one that has a gradient at some steps only."""

    def __init__(self, c, dtype):
        super().__init__(c)
        self.unused = nn.Parameter(torch.ones(2))
        self.seldom = nn.Parameter(torch.ones(3, 2, dtype=dtype))

    def forward(self, past):
        forecast = super().forward(past)
        return forecast * self.seldom.prod(1).float() if past[0, 0, 0] > 0 else forecast


def checkpoint_after(steps, run):
    for _ in run.loop():
        if run.state.step == steps:
            return run.checkpoint()


@pytest.mark.parametrize("scale", [1e-2, 1e2])  # of the loss: without clipping, and with
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adam_is_torchs_also_for_weights_without_a_gradient(dtype, scale):
    mine = job(builder=functools.partial(Patchy, dtype=dtype), loss=lambda *a: scale * mse(*a), steps_per_epoch=20)
    run = ActiveRun(mine)
    state = checkpoint_after(11, run)
    assert_same(state, checkpoint_after(11, ActiveRun(without_speed_ups(mine))), 1e-4)
    assert "optimizer.0.step" not in state
    assert 0 < state["optimizer.1.step"] < state["optimizer.2.step"] == 11
    assert isinstance(run.state.optimizer, FusedAdam) == (dtype is torch.float32)


@pytest.mark.parametrize("name", ["training_loop", "batch_loss", "torch_optimizer", "validate"])
def test_a_patched_loop_runs_as_written(monkeypatch, capsys, name):
    original = getattr(training, name)
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(training, name, counted)
    run = ActiveRun(job())
    run.finish()
    assert calls and run.fast_step is None
    assert "the training step runs as plain PyTorch" in capsys.readouterr().err


def changed(change):
    def builder(c):
        change(model := PAPER_MODELS["koopman_mlp"](c))
        return model

    return {"builder": builder}


class Halved(Forecaster):
    def forward(self, past):
        return super().forward(past) / 2


@pytest.mark.parametrize(
    ("options", "replays"),
    [
        ({"builder": compose(GRUEncoder, Koopman, MLPDecoder)}, True),
        ({"builder": compose(MLPEncoder, LatentGRU, readout)}, True),
        (changed(lambda m: setattr(m, "unused", nn.Parameter(torch.ones(2)))), True),
        (changed(lambda m: setattr(m.decoder, "scale", 2.0)), True),
        (changed(lambda m: setattr(m.encoder, "scale", torch.linspace(0, 1, 39))), False),
        ({"loss": lambda *a: mse(*a).sqrt()}, False),
        (changed(lambda m: setattr(m, "loss", lambda x, y: (m(x) - y).abs().mean())), False),
        (changed(lambda m: setattr(m, "__class__", Halved)), False),
        (changed(lambda m: setattr(m, "encode", lambda x: m.encoder(x).tanh())), False),
        (changed(lambda m: setattr(m, "dropout", nn.Tanh())), False),
        (changed(lambda m: m.register_forward_hook(lambda _, x, y: 2 * y)), False),
        (changed(lambda m: m.encoder.net.__setitem__(1, nn.ReLU())), False),
        (changed(lambda m: setattr(m.encoder.net[1], "approximate", "tanh")), False),
        (changed(lambda m: m.encoder.requires_grad_(False)), False),
        (changed(lambda m: m.propagator.A.register_hook(lambda g: 0 * g)), False),
        (changed(lambda m: setattr(m.propagator, "A", nn.Parameter(m.propagator.A.T))), False),
    ],
)
def test_a_users_model_is_replayed_only_if_all_of_it_is_known(options, replays):
    run = ActiveRun(job(**options))
    assert_same(run.finish(), by_the_loop_alone(job(**options)), 1e-4)
    assert isinstance(run.fast_step, ReplayedStep) == replays


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (Forecaster, "forward", lambda self, past: self.decode(self.encode(-past))),
        (MLPEncoder, "forward", lambda self, past: self.net(past.flatten(1))),
        (training.mse, "__code__", (lambda model, past, future: (model(past) - future).abs().mean()).__code__),
    ],
)
def test_edited_code_is_not_replayed(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert_same(ActiveRun(job()).finish(), by_the_loop_alone(job()), 1e-4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["mlp", "node_transformer"])
def test_a_replayed_run_diverges_without_warnings(name):
    assert not ActiveRun(replace(job(name), lr=1e30)).finish()["history"][-1, 1].isfinite()


@pytest.mark.parametrize("name", ["mlp", "koopman_mlp", "gru", "transformer"])
def test_the_products_that_are_counted_are_the_textbooks_unless_the_kernels_avoid_some(name):
    mine = job(name, 32, dict(L=13, H=7, k=8, width=8))
    run = ActiveRun(mine)
    run.fast_step()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as textbook:
        mine.untrained_model()(torch.zeros(32, 13, 3)).sum().backward()

    share = product_flops(run.fast_step) / textbook.get_total_flops()
    if name == "transformer":  # its encoder computes one of 13 tokens, and its propagator all 7
        assert 7 / 20 < share < 0.6
    else:
        assert share == pytest.approx(1, abs=0.02)
