"""The fast paths of the models' parts, against the textbook. `test_step.py` does the same for a whole step."""

import copy
import functools
import importlib.util
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fast_parts import ALL_PARTS, CONFIG, PATHS, noise, small, speed_up
from tiny_jobs import assert_same, job
from torch import nn
from torch.nn.utils import parametrizations

from relalign._runtime import fast
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.fast import blocks, guard, lanes, pins
from relalign._runtime.fingerprint import fingerprint
from relalign.models import Config, Forecaster, propagators
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import GRUDecoder
from relalign.models.transformer import Block
from relalign.training import mse

# Batches and sizes that fill no group of lanes, tile or pass exactly.
each_size = pytest.mark.parametrize(
    ("B", "config"),
    [
        (19, Config(d=3, L=13, H=7, k=11, width=10, layers=2)),
        (1, Config(d=1, L=1, H=1, k=1, width=4)),
        (33, Config(d=9, L=53, H=12, k=5, width=18)),
    ],
)


def loss_and_gradients(model, loss, B, config):
    """The gradients are those of the windows, and then of each weight."""
    past = noise(B, config.L, config.d).requires_grad_()
    value = loss(model, past, noise(B, config.H, config.d))
    value.backward()
    return value.item(), [past.grad, *(weight.grad for weight in model.parameters())]


def assert_agree(model, textbook, loss=mse, B=5, config=CONFIG):
    """The loss agrees within 1e-5, and each gradient within 1e-4 of its length."""
    value, gradients = loss_and_gradients(model, loss, B, config)
    expected_value, expected_gradients = loss_and_gradients(textbook, loss, B, config)
    assert value == pytest.approx(expected_value, rel=1e-5)

    # A gradient that is 0 in theory holds only the rounding errors of the others.
    rounding = 1e-7 * max(gradient.norm() for gradient in expected_gradients if gradient is not None)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        if expected is None:
            assert gradient is None
        else:
            assert (gradient - expected).norm() <= 1e-4 * expected.norm() + rounding


# The kernels compute what the textbook does.


def test_the_pins_are_those_of_the_textbook_code():
    """After an edit on purpose, make the fast path compute the same, and then copy the new value to `pins.PINS`."""
    guarded_classes = {*guard.TEXTBOOK_LAYERS, Block, Forecaster} - {nn.GRU, nn.Linear}
    assert guarded_classes == set(pins.CLASSES)
    current = {name: fingerprint(code) for name, code in pins.pinned_code().items()}
    assert current == pins.PINS, f"new values: {dict(current.items() - pins.PINS.items())}"


@pytest.mark.parametrize("device", PATHS)
@each_size
@pytest.mark.parametrize("name", ALL_PARTS)
def test_values_and_gradients_are_the_textbooks(name, B, config, device):
    model = small(name, config).train()
    textbook = small(name, config).train()
    served = speed_up(model, device)
    assert_agree(model, textbook, mse, B, config)

    parts_with_a_fast_path = {part for part in model.children() if (type(part), "forward") in PATHS[device]}
    assert parts_with_a_fast_path
    assert served >= parts_with_a_fast_path

    past = noise(B, config.L, config.d)
    with torch.no_grad():
        assert_same(model(past), textbook(past), 1e-5)


@each_size
def test_the_esn_is_the_textbooks_to_double_precision(B, config):
    config = replace(config, k=7 * config.k, ridge=1e-2)
    model = small("esn", config)
    textbook = small("esn", config)
    served = speed_up(model)
    past = noise(B, config.L, config.d)
    future = noise(B, config.H, config.d)
    model.fit(past, future)
    textbook.fit(past, future)

    assert_same(model.states(past), textbook.states(past), 1e-11)
    assert_same(model.W_out, textbook.W_out, 1e-11)
    assert_same(model(past), textbook(past), 1e-6)
    assert served == {model}
    assert model(past.requires_grad_()).requires_grad  # the kernel has no gradient, so the textbook takes over


def test_gelu_and_its_slope_hold_far_from_zero():
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e6, 0, 1e6])])[None].requires_grad_()
    exact = nn.functional.gelu(x.double())
    [exact_slope] = torch.autograd.grad(exact.sum(), x)

    y, pullback = blocks.gelu(lanes.pack(x), training=True)
    [slope] = pullback(lanes.pack(torch.ones_like(x)))
    assert_same(lanes.unpack(y, B=1)[0], exact.float(), 1e-6)
    assert_same(lanes.unpack(slope, B=1)[0], exact_slope, 1e-6)


@pytest.mark.parametrize("name", ALL_PARTS)
def test_saturated_gates_and_sharp_attention_are_the_textbooks(name):
    model = small(name)
    speed_up(model)
    huge = 1e4 * noise(5, 5, 3)
    assert_same(model(huge), small(name)(huge), 2e-3)


@pytest.mark.parametrize("name", [*ALL_PARTS, "esn"])
def test_nan_reaches_the_forecast_of_its_own_window_alone(name):
    model = small(name)
    speed_up(model)
    past = noise(3, 5, 3)
    past[1, 0, 0] = math.nan
    forecast = model(past)
    assert forecast[1].isnan().all()
    assert forecast[[0, 2]].isfinite().all()


@pytest.mark.parametrize("name", ["mlp", "koopman_gru", "node_transformer"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_diverged_run_ends_as_diverged(name):
    history = ActiveRun(job(name, lr=1e30)).finish()["history"]
    assert len(history) == 2
    assert not history[-1, 1].isfinite()


@pytest.mark.parametrize("name", ["gru", "transformer", "esn"])
def test_a_window_that_does_not_fit_is_refused_as_by_the_textbook(name):
    model = small(name)
    speed_up(model)
    with pytest.raises(RuntimeError, match="input_size|shapes"):
        model(noise(2, 5, 4))


# They also serve inside a user's model.


class WithPlainGRU(nn.Module):
    """A user's model that reads both results of an nn.GRU."""

    def __init__(self, config):
        super().__init__()
        self.gru = nn.GRU(config.d, config.k, batch_first=True)
        self.head = nn.Linear(config.k, config.H * config.d)

    def forward(self, past):
        states, last = self.gru(past)
        z = states.mean(1) + last[0]
        return self.head(z).view(len(past), -1, past.shape[2])


def test_a_users_plain_gru_is_served_unless_it_is_given_a_state():
    textbook = WithPlainGRU(CONFIG)
    model = copy.deepcopy(textbook)
    served = speed_up(model)

    past = noise(5, 5, 3)
    start = noise(1, 5, 6)
    assert_same(model.gru(past, start), textbook.gru(past, start))
    assert not served

    assert_agree(model, textbook)
    assert served == {model.gru}


def test_our_parts_are_served_beside_a_users_encoder():
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(15, 6))
    textbook = Forecaster(encoder, Koopman(CONFIG), GRUDecoder(CONFIG))
    model = copy.deepcopy(textbook)
    served = speed_up(model)
    assert_agree(model, textbook)
    assert served == {model.propagator, model.decoder}


def test_a_copy_of_a_model_computes_with_its_own_weights():
    training_job = job("koopman_gru")
    run = ActiveRun(training_job)
    teacher = copy.deepcopy(run.state.model).eval()
    run.finish()

    past = noise(2, training_job.config.L, 3)
    assert_same(teacher(past), training_job.untrained_model().eval()(past), 1e-5)


# The guard leaves a changed part to the textbook.


class Doubled(NeuralODE):
    def forward(self, z):
        return 2 * super().forward(z)


def turn_bias_into_buffer(layer):
    del layer.bias
    layer.register_buffer("bias", torch.ones(layer.out_features))


CHANGES = {
    "swapped": lambda ode: ode.field.__setitem__(1, nn.GELU()),
    "deeper": lambda ode: ode.field.append(ode.field[1]),
    "subclass": lambda ode: setattr(ode, "__class__", Doubled),
    "own forward": lambda ode: setattr(ode.field[1], "forward", torch.sin),
    "own method": lambda ode: setattr(ode, "fixed_steps", lambda z: z.expand(4, -1, -1)),
    "forward hook": lambda ode: ode.field[0].register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda ode: ode.field.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda ode: ode.field[1].register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "parametrized": lambda ode: parametrizations.weight_norm(ode.field[0]),
    "frozen": lambda ode: ode.field[2].requires_grad_(False),
    "no bias": lambda ode: setattr(ode.field[2], "bias", None),
    "buffer": lambda ode: turn_bias_into_buffer(ode.field[0]),
    "solver": lambda ode: setattr(ode, "solver", "euler"),
}


def assert_only_the_propagator_is_left_to_the_textbook(model, served):
    assert model.propagator not in served
    assert served >= {model.encoder, model.decoder}


@pytest.mark.parametrize("when", ["before the guard is installed", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_part_runs_as_written_and_the_others_stay_fast(change, when):
    textbook = small("node_gru")
    CHANGES[change](textbook.propagator)
    model = small("node_gru")
    if when == "after":
        served = speed_up(model)
        CHANGES[change](model.propagator)
    else:
        CHANGES[change](model.propagator)
        served = speed_up(model)

    assert_agree(model, textbook)
    assert_only_the_propagator_is_left_to_the_textbook(model, served)


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("node_gru", "propagator", lambda model: setattr(model, "propagator", NeuralODE(CONFIG, activation=nn.GELU))),
        ("gru", "encoder", lambda model: setattr(model.encoder, "gru", nn.GRU(3, 6, 2, batch_first=True))),
        ("transformer", "encoder", lambda model: setattr(model.encoder.net.blocks[0].mlp[2], "approximate", "tanh")),
        ("koopman_gru", "propagator", lambda model: model.double()),
        ("esn", "", lambda model: setattr(model, "step", lambda r, x: r + 1)),
    ],
)
def test_other_options_and_dtypes_run_as_written(name, part, change):
    model = small(name)
    change(model)
    first_weight = next(iter(model.state_dict().values()))
    past = noise(2, 5, 3).to(first_weight.dtype)
    expected = model(past)

    served = speed_up(model)
    assert_same(model(past), expected, 1e-5)
    assert model.get_submodule(part) not in served


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (NeuralODE, "fixed_steps", lambda self, z: z.expand(4, -1, -1)),
        (nn.Tanh, "forward", functools.wraps(nn.Tanh.forward)(lambda self, x: x.sin())),
        (propagators, "ODE_STEPS", 5),
    ],
)
def test_monkeypatched_code_runs_as_written(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    model = small("node_gru")
    served = speed_up(model)
    assert_agree(model, small("node_gru"))
    assert_only_the_propagator_is_left_to_the_textbook(model, served)


@pytest.mark.parametrize(("new_line", "is_an_edit"), [("z = z @ K.T  # a remark", False), ("z = z @ K", True)])
def test_an_edit_of_the_source_counts_and_a_comment_does_not(tmp_path, new_line, is_an_edit):
    source = Path(propagators.__file__).read_text(encoding="utf-8")
    assert "z = z @ K.T" in source
    file = tmp_path / "propagators.py"
    file.write_text(source.replace("z = z @ K.T", new_line), encoding="utf-8")

    spec = importlib.util.spec_from_file_location(propagators.__name__, file)
    edited = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(edited)
    assert pins.is_edited(edited.Koopman) == is_an_edit


# A loss may do anything with the model.


def fed_back(model, past):
    """The forecast from a window that ends with the model's own forecast. Each weight is used twice."""
    return model(torch.cat([past[:, CONFIG.H :], model(past)], dim=1))


def other_batch_sizes(model, past, future):
    return mse(model, past, future) + fed_back(model, past[:2]).square().mean() + model.encode(past[1:]).abs().mean()


def adversarial(model, past, future):
    """It goes backward through one forecast twice."""
    loss = mse(model, past, future)
    [push] = torch.autograd.grad(loss, past, retain_graph=True)
    return loss + mse(model, past + push, future)


def second_derivatives(model, past, future):
    [slope] = torch.autograd.grad(fed_back(model, past).sum(), past, create_graph=True)
    return slope.norm() + mse(model, past, future)


def vectorised(model, past, future):
    jacobian = torch.autograd.functional.jacobian(model, past[:1], vectorize=True)
    return jacobian.norm() * mse(model, past, future)


def transformed(model, past, future):
    _, pullback = torch.func.vjp(model, past)
    [d_past] = pullback(future)
    return d_past.norm()


def hooked(model, past, future):
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.GRUCell)]
    outputs = []
    with layers[-2].register_forward_hook(lambda _, x, y: outputs.append(y)):
        return mse(model, past, future) + outputs[0].square().mean()


def other_weights(model, past, future):
    doubled = {name: 2 * weight for name, weight in model.named_parameters()}
    return torch.func.functional_call(model, doubled, past, tie_weights=False).norm()


@pytest.mark.parametrize("device", PATHS)
@pytest.mark.parametrize(
    "loss", [other_batch_sizes, adversarial, second_derivatives, vectorised, transformed, hooked, other_weights]
)
@pytest.mark.parametrize("name", ["ar_gru", "koopman_gru", "node_transformer"])
def test_any_loss_gets_the_textbooks_gradients(name, loss, device):
    model = small(name)
    speed_up(model, device)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # torch's other kernels have no second derivative
        assert_agree(model, small(name), loss)


# A run's key covers the speed-ups of its own device.


def code_by_device():
    """`fast.code` without its cache."""
    return {device: fast.code.__wrapped__(device) for device in PATHS}


def devices_with_other_code(before):
    return {device for device, code in code_by_device().items() if code != before[device]}


@pytest.mark.parametrize(
    ("file", "devices"),
    [("cuda/lane", {"cuda"}), ("fast/launches", {"cuda"}), ("fast/loops", {"cpu"}), ("fast/guard", {"cpu", "cuda"})],
)
def test_a_file_is_in_the_code_of_the_devices_that_run_it(monkeypatch, file, devices):
    before = code_by_device()
    monkeypatch.setitem(fast._SOURCES, file, fast._SOURCES[file] + b"x = 1\n")
    assert devices_with_other_code(before) == devices


def test_numbas_version_is_in_the_code_of_the_cpu_alone(monkeypatch):
    before = code_by_device()
    monkeypatch.setattr(fast, "version", lambda package: "0")
    assert devices_with_other_code(before) == {"cpu"}
