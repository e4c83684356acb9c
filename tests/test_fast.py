"""The fast paths against the textbook. Those for CUDA are plain torch, so they are checked on the CPU as well."""

import copy
import functools
import importlib.util
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import relalign as ra
from relalign._runtime import fast
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.fast import blocks, cpu, guard, lanes, launches, pins
from relalign._runtime.fingerprint import fingerprint
from relalign.models import MODELS, Config, Forecaster, build, propagators
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import GRUDecoder
from relalign.models.transformer import Block
from relalign.training import Job, mse

PATHS = {"cpu": cpu.PATHS, "cuda": launches.PATHS}
ALL_PARTS = ["gru", "ar_gru", "koopman_gru", "transformer", "node_transformer"]
SIZES = [  # the batch, and the config
    (19, dict(d=3, L=13, H=7, k=11, width=10, layers=2)),
    (1, dict(d=1, L=1, H=1, k=1, width=4)),
    (33, dict(d=9, L=53, H=12, k=5, width=18)),
]
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=60))


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def job(model="mlp", **options):
    config = Config(d=3, L=5, H=4, k=6, width=8, dropout=0.1)
    return Job(lorenz(), model, config, **{"batch": 9, "steps_per_epoch": 2, "max_epochs": 2, "windows": 10} | options)


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)


def small(name):
    return job(name).untrained_model().eval()


def speed_up(model, device="cpu"):
    """Install the fast paths. Gives the set of the modules whose path has run since."""
    served = set()

    def watch(path):
        def watched(module, *args, **options):
            if (result := path(module, *args, **options)) is not NotImplemented:
                served.add(module)
            return result

        return watched

    guard.install(model, {key: watch(path) for key, path in PATHS[device].items()})
    return served


def assert_agree(model, textbook, loss=mse, B=5, L=5, H=4, d=3):
    """The loss within 1e-5, and each gradient within 1e-4 of its length; one that is 0 within rounding of the rest."""
    results = []
    for m in model, textbook:
        past = noise(B, L, d).requires_grad_()
        value = loss(m, past, noise(B, H, d))
        value.backward()
        results.append([value.item(), past.grad, *(p.grad for p in m.parameters())])
    (value, *gradients), (expected, *exact) = results
    assert value == pytest.approx(expected, rel=1e-5)
    floor = 1e-7 * max(g.norm() for g in exact if g is not None)
    for found, wanted in zip(gradients, exact, strict=True):
        assert found is None if wanted is None else (found - wanted).norm() <= 1e-4 * wanted.norm() + floor


def test_the_pins_are_those_of_the_textbook_code():
    """After an edit on purpose, make the fast path compute the same, and then copy the new value to `pins.PINS`."""
    ours = {cls for cls in [*guard.TEXTBOOK_LAYERS, Block, Forecaster] if cls not in (nn.GRU, nn.Linear)}
    assert ours == set(pins.CLASSES)
    now = {name: fingerprint(code) for name, code in pins.pinned_code().items()}
    assert now == pins.PINS, f"new values: {dict(now.items() - pins.PINS.items())}"


def make(name, **sizes):
    """Some of the sizes are of no use to some models, which `make_model` would refuse."""
    return build(name, MODELS[name], Config(**sizes), seed=0)


@pytest.mark.parametrize("device", PATHS)
@pytest.mark.parametrize(("B", "sizes"), SIZES)
@pytest.mark.parametrize("name", ALL_PARTS)
def test_values_and_gradients_are_the_textbooks(name, B, sizes, device):
    model, textbook = (make(name, **sizes) for _ in range(2))
    served = speed_up(model, device)
    assert_agree(model, textbook, mse, B, sizes["L"], sizes["H"], sizes["d"])
    assert served >= {part for part in model.children() if (type(part), "forward") in PATHS[device]} != set()
    with torch.no_grad():
        past = noise(B, sizes["L"], sizes["d"])
        assert_same(model(past), textbook(past), 1e-5)


@pytest.mark.parametrize(("B", "sizes"), SIZES)
def test_the_esn_is_the_textbooks_to_double_precision(B, sizes):
    model, textbook = (make("esn", **sizes | {"k": 7 * sizes["k"]}, ridge=1e-2) for _ in range(2))
    served, past = speed_up(model), noise(B, sizes["L"], sizes["d"])
    for m in model, textbook:
        m.fit(past, noise(B, sizes["H"], sizes["d"]))
    assert_same([model.states(past), model.W_out], [textbook.states(past), textbook.W_out], 1e-11)
    assert_same(model(past), textbook(past), 1e-6)
    assert served == {model} and model(past.requires_grad_()).requires_grad


def test_gelu_and_its_slope_hold_far_from_zero():
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e6, 0, 1e6])])[None].requires_grad_()
    exact = nn.functional.gelu(x.double())
    y, pullback = blocks.gelu(lanes.pack(x), training=True)
    [slope] = pullback(lanes.pack(torch.ones_like(x)))
    found = [lanes.unpack(result, 1)[0] for result in (y, slope)]
    assert_same(found, [exact.float(), torch.autograd.grad(exact.sum(), x)[0]], 1e-6)


@pytest.mark.parametrize("name", ALL_PARTS)
def test_saturated_gates_and_sharp_attention_are_the_textbooks(name):
    model, textbook = small(name), small(name)
    speed_up(model)
    assert_same(model(1e4 * noise(5, 5, 3)), textbook(1e4 * noise(5, 5, 3)), 2e-3)


@pytest.mark.parametrize("name", [*ALL_PARTS, "esn"])
def test_nan_reaches_the_forecast_of_its_own_window_alone(name):
    model, past = small(name), noise(3, 5, 3)
    speed_up(model)
    past[1, 0, 0] = math.nan
    assert model(past).isnan().flatten(1).all(1).tolist() == [False, True, False] and model(past)[0].isfinite().all()


@pytest.mark.parametrize("name", ["mlp", "koopman_gru", "node_transformer"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_diverged_run_ends_as_diverged(name):
    history = ActiveRun(job(name, lr=1e30)).finish()["history"]
    assert len(history) == 2 and not history[-1, 1].isfinite()


class Mine(nn.Module):
    """A user's model: a plain nn.GRU, a weight that is never used, and one that has a gradient at some steps only."""

    def __init__(self, c, dtype=torch.float32):
        super().__init__()
        self.gru, self.head = nn.GRU(c.d, c.k, batch_first=True), nn.Linear(c.k, c.H * c.d)
        self.unused, self.seldom = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3, 2, dtype=dtype))

    def encode(self, past):
        states, last = self.gru(past)
        return states.mean(1) + last[0]

    def forward(self, past):
        y = self.head(self.encode(past)).view(len(past), -1, 3)
        return y * self.seldom.prod(1).float() if past[0, 0, 0] > 0 else y


def test_a_users_plain_gru_is_served_unless_it_is_given_a_state():
    textbook = Mine(job().config)
    served = speed_up(model := copy.deepcopy(textbook))
    start, past = noise(1, 5, 6), noise(5, 5, 3)
    assert_same(model.gru(past, start), textbook.gru(past, start))
    assert not served
    assert_agree(model, textbook)
    assert served == {model.gru}


def test_our_parts_are_served_beside_a_users_encoder():
    c = job().config
    textbook = Forecaster(nn.Sequential(nn.Flatten(), nn.Linear(15, 6)), Koopman(c), GRUDecoder(c))
    served = speed_up(model := copy.deepcopy(textbook))
    assert_agree(model, textbook)
    assert served == {model.propagator, model.decoder}


class Doubled(NeuralODE):
    def forward(self, z):
        return 2 * super().forward(z)


def as_buffer(layer):
    del layer.bias
    layer.register_buffer("bias", torch.ones(layer.out_features))


CHANGES = {  # to the neural ODE
    "swapped": lambda m: m.field.__setitem__(1, nn.GELU()),
    "deeper": lambda m: m.field.append(m.field[1]),
    "subclass": lambda m: setattr(m, "__class__", Doubled),
    "own forward": lambda m: setattr(m.field[1], "forward", torch.sin),
    "own method": lambda m: setattr(m, "fixed_steps", lambda z: z.expand(4, -1, -1)),
    "forward hook": lambda m: m.field[0].register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda m: m.field.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda m: m.field[1].register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "parametrized": lambda m: parametrizations.weight_norm(m.field[0]),
    "frozen": lambda m: m.field[2].requires_grad_(False),
    "no bias": lambda m: setattr(m.field[2], "bias", None),
    "buffer": lambda m: as_buffer(m.field[0]),
    "solver": lambda m: setattr(m, "solver", "euler"),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_part_runs_as_written_and_the_others_stay_fast(change, when):
    model, textbook = small("node_gru"), small("node_gru")
    served = speed_up(model) if when == "after" else None
    for m in model, textbook:
        CHANGES[change](m.propagator)
    served = speed_up(model) if when == "before" else served
    assert_agree(model, textbook)
    assert served >= {model.encoder, model.decoder} and model.propagator not in served


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("node_gru", lambda m: setattr(m, "propagator", NeuralODE(job().config, activation=nn.GELU)) or m.propagator),
        ("gru", lambda m: setattr(m.encoder, "gru", nn.GRU(3, 6, 2, batch_first=True)) or m.encoder),
        ("transformer", lambda m: setattr(m.encoder.net.blocks[0].mlp[2], "approximate", "tanh") or m.encoder),
        ("koopman_gru", lambda m: m.double().propagator),
        ("esn", lambda m: setattr(m, "step", lambda r, x: r + 1) or m),
    ],
)
def test_other_options_and_dtypes_run_as_written(name, change):
    part = change(model := small(name))
    past = noise(2, 5, 3).to(next(iter(model.state_dict().values())).dtype)
    expected, served = model(past), speed_up(model)
    assert_same(model(past), expected, 1e-5)
    assert part not in served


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
    served = speed_up(model := small("node_gru"))
    assert_agree(model, small("node_gru"))
    assert served >= {model.encoder, model.decoder} and model.propagator not in served


@pytest.mark.parametrize(("edit", "stays"), [("z = z @ K.T  # a remark", True), ("z = z @ K", False)])
def test_an_edit_of_the_source_counts_and_a_comment_does_not(tmp_path, edit, stays):
    source = Path(propagators.__file__).read_text(encoding="utf-8")
    (path := tmp_path / "propagators.py").write_text(source.replace("z = z @ K.T", edit), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(propagators.__name__, path)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    assert pins.is_edited(edited.Koopman) != stays


def twice(model, past, future):
    """Other batch sizes, and a forecast that is fed back."""
    again = model(torch.cat([past[:2, 4:], model(past[:2])], 1))
    return mse(model, past, future) + again.square().mean() + model.encode(past[1:]).abs().mean()


def adversarial(model, past, future):
    loss = mse(model, past, future)
    [push] = torch.autograd.grad(loss, past, retain_graph=True)
    return loss + mse(model, past + push, future)


def jacobian(model, past, future):
    """Second derivatives, through two uses of each weight."""
    y = model(torch.cat([past[:, 4:], model(past)], 1))
    return torch.autograd.grad(y.sum(), past, create_graph=True)[0].norm() + mse(model, past, future)


def vectorised(model, past, future):
    return torch.autograd.functional.jacobian(model, past[:1], vectorize=True).norm() * mse(model, past, future)


def transformed(model, past, future):
    return torch.func.vjp(model, past)[1](future)[0].norm()


def hooked(model, past, future):
    seen, layers = [], [m for m in model.modules() if isinstance(m, nn.Linear | nn.GRUCell)]
    with layers[-2].register_forward_hook(lambda _, x, y: seen.append(y)):
        return mse(model, past, future) + seen[0].square().mean()


def other_weights(model, past, future):
    doubled = {name: 2 * p for name, p in model.named_parameters()}
    return torch.func.functional_call(model, doubled, past, tie_weights=False).norm()


@pytest.mark.parametrize("device", PATHS)
@pytest.mark.parametrize("loss", [twice, adversarial, jacobian, vectorised, transformed, hooked, other_weights])
@pytest.mark.parametrize("name", ["ar_gru", "koopman_gru", "node_transformer"])
def test_any_loss_gets_the_textbooks_gradients(name, loss, device):
    speed_up(model := small(name), device)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # torch's other kernels have no second derivative
        assert_agree(model, small(name), loss)


def test_a_copy_of_a_model_computes_with_its_own_weights():
    run, past = ActiveRun(job("koopman_gru")), noise(2, 5, 3)
    teacher = copy.deepcopy(run.state.model).eval()
    run.finish()
    assert_same(teacher(past), small("koopman_gru")(past), 1e-5)


@pytest.mark.parametrize("name", ["gru", "transformer", "esn"])
def test_a_window_that_does_not_fit_is_refused_as_by_the_textbook(name):
    speed_up(model := MODELS[name](job().config))
    with pytest.raises(RuntimeError, match="input_size|shapes"):
        model(noise(2, 5, 4))


@pytest.mark.parametrize(
    ("file", "changed"),
    [("cuda/lane", {"cuda"}), ("fast/launches", {"cuda"}), ("fast/loops", {"cpu"}), ("fast/guard", {"cpu", "cuda"})],
)
def test_a_file_is_in_the_code_of_the_devices_that_run_it(monkeypatch, file, changed):
    before = {device: fast.code(device) for device in PATHS}
    monkeypatch.setitem(fast._SOURCES, file, fast._SOURCES[file] + b"x = 1\n")
    assert {device for device in PATHS if fast.code.__wrapped__(device) != before[device]} == changed


def test_numbas_version_is_in_the_code_of_the_cpu_alone(monkeypatch):
    before = {device: fast.code(device) for device in PATHS}
    monkeypatch.setattr(fast, "version", lambda package: "0")
    assert {device for device in PATHS if fast.code.__wrapped__(device) != before[device]} == {"cpu"}


def test_the_gpus_path_does_not_import_numba():
    script = "import sys, relalign.grid; relalign._runtime.fast.code('cuda'); sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
