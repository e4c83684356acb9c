"""Each model's step and evaluation on torch's `meta` device, where tensors have a device but no values.

A GPU cannot mix its tensors with the CPU's, and a CUDA graph cannot read a value. Both show here, without a GPU.
"""

import functools
import sys

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import relalign as ra
from relalign._runtime.cuda import setup
from relalign._runtime.cuda.settings import repeatable
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.fast import launches
from relalign.models import BUILT_IN, Config
from relalign.models.propagators import Koopman
from relalign.training import Job, mse, torch_optimizer

pytestmark = pytest.mark.slow

aten = torch.ops.aten
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=300))


class WouldFailOnAGpu(Exception):
    pass


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.seen.add(operation.overloadpacket.__name__)
        inputs = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor)]

        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation is aten.index.Tensor:  # only a mask gives a shape that depends on values
            needs_values = any(tensor.dtype is torch.bool for tensor in inputs[1:])
        copies_to_the_cpu = kwargs.get("device") == torch.device("cpu")
        if (needs_values or copies_to_the_cpu) and any(tensor.is_meta for tensor in inputs):
            raise WouldFailOnAGpu(f"{operation} reads a value")
        if any(not tensor.is_meta and tensor.ndim > 0 for tensor in inputs):
            raise WouldFailOnAGpu(f"{operation} takes a CPU tensor")
        if operation is aten._fused_adam_.tensor_lr:  # the meta device has no kernel for a rate in a tensor
            return None
        return operation(*args, **kwargs)


def step_and_evaluation_of(run):
    """The two functions that a GPU would record. The loop itself reads the errors, so it gets made-up ones."""
    functions = []

    def keep(step, evaluate):
        functions.extend([step, evaluate])
        return step, lambda: torch.full((3,), torch.nan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("relalign.training.copies_on_cpu", dict)  # the weights have no values to copy
        patch.setattr("relalign.training._log_test_windows", lambda job, state, epoch: state.latents.update({0: None}))
        list(run.loop(keep))
    return functions


def step_and_evaluate(model, fast=True, **options):
    """Returns the names of the operations that ran."""
    config = Config(d=3, L=4, H=3, k=8, width=8, layers=2, dropout=0.1, fast=fast)
    run = ActiveRun(Job(lorenz(), model, config, batch=8, windows=20, **options), "meta")
    step, evaluate = step_and_evaluation_of(run)
    with repeatable(), Watch() as watch:
        if run.state.closed_form:
            run.state.model.fit(*run.state.val_windows)
        else:
            step()
        errors = evaluate()
    assert errors.is_meta and errors.shape == (3,)
    return watch.seen


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """The fused Adam, the fused clipping and the fast paths, past torch's checks that they have a real device."""

    def optimizer(job, weights, lr):
        adam = torch_optimizer(job, weights, torch.zeros(()), fused=True, capturable=True)
        adam.param_groups[0]["lr"] = lr  # the constructor would read it
        return adam

    monkeypatch.setattr(setup, "recordable_optimizer", optimizer)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda weight: None)
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda device: True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": False)


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "textbook"])
@pytest.mark.parametrize("model", BUILT_IN)
def test_no_model_takes_a_cpu_tensor_or_reads_a_value(model, fast):
    operations = step_and_evaluate(model, fast)
    assert ("_linalg_solve_ex" if model == "esn" else "_fused_adam_") in operations


def koopman_without_a_device(module, z):
    return (z @ (torch.eye(len(module.A)) + module.A))[:, None].expand(-1, module.H, -1)


def koopman_that_looks_at_its_latents(module, z):
    if z.isnan().any():
        return NotImplemented
    return launches.koopman(module, z)


@pytest.mark.parametrize(
    ("path", "fault"), [(koopman_without_a_device, "takes a CPU tensor"), (koopman_that_looks_at_its_latents, "reads")]
)
def test_a_bug_planted_in_a_fast_path_is_caught(monkeypatch, path, fault):
    monkeypatch.setitem(launches.PATHS, (Koopman, "forward"), path)
    with pytest.raises(WouldFailOnAGpu, match=fault):
        step_and_evaluate("koopman_mlp")


def positive_part_only(model, past, future):
    return (model(past) - future)[future > 0].square().mean()


def with_a_bad_gradient(model, past, future):
    forecast = model(past)
    forecast.register_hook(lambda gradient: gradient * torch.ones(3))
    return (forecast - future).square().mean()


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"loss": positive_part_only}, "reads a value"),
        ({"loss": with_a_bad_gradient}, "takes a CPU tensor"),
        ({"error": lambda *arguments: mse(*arguments).cpu()}, "reads a value"),
    ],
    ids=["a mask", "the backward pass", "the evaluation"],
)
def test_a_bug_planted_elsewhere_is_caught(options, fault):
    with pytest.raises(WouldFailOnAGpu, match=fault):
        step_and_evaluate("mlp", **options)
