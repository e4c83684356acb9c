"""Trying a job as a GPU would run it, so that one that mixes CPU and GPU tensors is refused before any training.

With a GPU at hand the job is simply run there. When only a cluster has GPUs, it is run on torch's `meta` device, whose
tensors have a shape and a device but no values. What that cannot show, the worker finds in the run's first steps.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from relalign._runtime.cuda.failures import explaining_errors, is_out_of_memory
from relalign._runtime.cuda.rehearsal import rehearse
from relalign._runtime.cuda.settings import cudnn_allowed, repeatable
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.devices import gpu_problem
from relalign._runtime.seeds import seeded
from relalign.models import PAPER_MODELS
from relalign.systems import sample_windows
from relalign.training import Job, mse

# Some operations take a CPU tensor beside a GPU tensor, as in x[indices]. These, and all elementwise ones, never do.
NEED_ONE_DEVICE = ("mm", "bmm", "addmm", "mv", "dot", "cat", "stack", "mse_loss", "convolution", "gather")


def check_jobs_on(device: str, jobs: list[Job]) -> None:
    """Try each different definition once. The paper's models, on the plain MSE, are tried by the tests."""
    tried = set()
    for job in jobs:
        is_the_papers = job.builder is PAPER_MODELS.get(job.model) and job.loss is mse and job.error is None
        definition = (id(job.builder), id(job.loss), id(job.error), id(job.optimizer), repr(job.config))
        if (callable(job.optimizer) or not is_the_papers) and definition not in tried:
            check_job_on(job, device)
            tried.add(definition)


def check_job_on(job: Job, device: str) -> None:
    """Refuse a job whose model or loss would mix a CPU tensor with those of the device."""
    if device != "cuda":
        return
    with seeded(0), explaining_errors(job):
        if gpu_problem() is None:
            _try_on_the_gpu(job)
        else:
            _try_without_values(job)


def _try_on_the_gpu(job: Job) -> None:
    """Run the job's first steps, or its whole fit, for real."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]), repeatable():
        try:
            if hasattr(job.untrained_model(), "fit"):
                _fit(job)
            else:
                rehearse(job)
        except RuntimeError as error:
            if not is_out_of_memory(error):  # that is for training to report, with its own advice
                raise


def _fit(job: Job) -> None:
    with cudnn_allowed(False):  # as in a lane
        ActiveRun(job, "cuda").finish()


def _try_without_values(job: Job) -> None:
    """Call the job's loss and its evaluation once on the meta device."""
    try:
        model = job.untrained_model().to("meta")
    except (RuntimeError, ValueError):  # not every kind of weight can be there
        return
    batch = sample_windows(job.data.train, job.config.L, job.config.H, job.batch)
    past = batch.past.to("meta")
    future = batch.future.to("meta")

    if hasattr(model, "fit"):
        _try_call(model.fit, past, future)
    elif hasattr(model, "loss"):
        _try_call(model.train().loss, past, future)
    else:
        _try_call(job.loss, model.train(), past, future)

    with torch.no_grad():
        _try_call(model.eval().encode, past)
        if job.error is None:
            _try_call(model, past)
        else:
            _try_call(job.error, model, past, future)


def _try_call(function: Callable[..., Any], *arguments: Any) -> None:
    """Any other failure proves nothing: `tensor.item()` fails without values, but works on a GPU."""
    watch = _WatchDevices()
    with suppress(Exception), _MetaAsCuda(), watch:
        function(*arguments)
        return  # also if it met the error and dealt with it
    if watch.error is not None:
        raise watch.error


class _WatchDevices(TorchDispatchMode):
    """Sees every operation of torch, and fails as a GPU would where one mixes devices."""

    error: RuntimeError | None = None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.error = None
        name = operation.overloadpacket.__name__
        if torch.Tag.pointwise in operation.tags or name in NEED_ONE_DEVICE:
            tensors = [value for value in tree_leaves([args, kwargs]) if isinstance(value, Tensor)]
            on_gpu = any(tensor.is_meta for tensor in tensors)
            # A tensor without axes counts as a number, which goes with any device.
            on_cpu = any(not tensor.is_meta and tensor.ndim > 0 and tensor.numel() > 0 for tensor in tensors)
            if on_gpu and on_cpu:
                self.error = RuntimeError(f"{name} needs its tensors on the same device, but one is on the CPU")
                raise self.error
        return operation(*args, **kwargs)


class _MetaAsCuda(TorchFunctionMode):
    """Makes meta tensors say that they are on a GPU, for code that asks, and puts those that it wants there on meta."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.cuda:
            return args[0].to("meta")
        if function == Tensor.device.__get__ and args[0].is_meta:  # type: ignore[attr-defined]
            return torch.device("cuda", 0)
        if function is Tensor.get_device and args[0].is_meta:
            return 0
        if function == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return args[0].is_meta
        if function is not torch.device:
            args, kwargs = tree_map(_cuda_to_meta, (args, kwargs))
        return function(*args, **(kwargs or {}))


def _cuda_to_meta(argument: Any) -> Any:
    names_a_gpu = isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "cuda"
    return torch.device("meta") if names_a_gpu else argument
