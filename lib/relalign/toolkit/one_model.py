"""`ra.train`: one model on one data set, without a study."""

import os
from dataclasses import replace
from typing import Any

import torch

from relalign import grid
from relalign._runtime.engine.checks import check_jobs
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.engine.options import check_options, check_search
from relalign.errors import InputError, check_choice, enough_memory
from relalign.grid import Run
from relalign.models import MODELS, OPTIONS, SEARCHES, Config, configure, own_defaults
from relalign.relative import METHODS, Method, reference
from relalign.systems import Dataset, window_starts
from relalign.toolkit.recordings import load_recording
from relalign.toolkit.sources import load_source
from relalign.training import Job

TRAINING = ("lr", "batch", "steps_per_epoch", "max_epochs", "patience", "windows", "anchors", "loss")
OTHER = ("method", "reference", "device")
# No one penalty serves the ESN: clean data need a small one, with which its forecast of noisy data blows up.
RIDGES = (Config.ridge, 1e-5, 1e-3, 1e-1, 10.0)


def train(model: str, data: Any, *, seed: int = 0, **options: Any) -> Run:
    """Train one model on a data set from `load_system`, a system's name, or a recording as `read` takes or returns it.

    options: those of `make_model` (L, H, k, width, ...) and an added model's own; lr, batch, steps_per_epoch,
    max_epochs, patience, windows and loss; device; and anchors, method and reference, which only score the run.
    One that the model would ignore is refused. Without a `ridge`, the ESN takes the best of five on validation.
    """
    check_choice("model", model, MODELS)
    for name in options:
        check_choice("option", name, [*OPTIONS, *own_defaults(model), *TRAINING, *OTHER])
    method = choose_method(options.pop("method", "default"), options.pop("reference", "default"))
    device = choose_device(options.pop("device", "auto"))
    if not isinstance(data, Dataset):
        c = configure(model, 1, **{name: options[name] for name in ("L", "H") if name in options})
        named = isinstance(data, str | os.PathLike)
        data = load_source(os.fspath(data), c.L, c.H) if named else load_recording(data, c.L, c.H)
    job = make_job(data, model, seed, **options)
    if "anchors" not in options and isinstance(job.windows, int):
        N = len(window_starts(data.test, job.config.L + job.config.H))
        job = replace(job, anchors=min(job.anchors, job.windows, N))
    check_reference(method, job.config)
    check_jobs([job])
    with enough_memory("lower batch, L, k or width"):
        check_search(job)
        check_options(job, options)

    candidates = [job]
    if model == "esn" and "ridge" not in options:
        candidates = [replace(job, config=replace(job.config, ridge=ridge)) for ridge in RIDGES]
    runs = grid.train(candidates, device=device, label=model, method=method)
    best = min(runs, key=lambda run: run.summary()["val_mse"])
    _check_learnt(best)
    return best


def _check_learnt(run: Run) -> None:
    """A run keeps its best epoch. If that is the one before training, it holds an untrained model."""
    if run.summary()["best_epoch"] > 0:
        return
    job, errors = run.job, run.history.val_mse
    if job.model == "esn":
        fix = f"its forecast feeds on itself, so try a larger ridge than {job.config.ridge:g}, or a smaller radius"
    elif hasattr(job.untrained_model(), "fit"):
        fix = "check its method fit"
    else:
        fix = f"try a lower lr than {job.lr:g}, or more steps"
    outcome = f"its validation MSE went from {errors.iloc[0]:.3g} untrained to {errors.iloc[-1]:.3g}"
    raise InputError(f"{job.model} learnt nothing on {job.data.name}: {outcome}; {fix}")


def make_job(data: Dataset, model: str, seed: int, **options: Any) -> Job:
    """`options` set fields of `Job` or `Config`, or the model's own hyperparameters."""
    training = {name: values[0] for name, values in SEARCHES.get(model, {}).items() if name in TRAINING}
    training |= {name: options.pop(name) for name in (*TRAINING, "builder", "error") if name in options}
    config = Config(data.d, **options) if "builder" in training else configure(model, data.d, **options)
    return Job(data, model, config, seed, **training)


def choose_method(method: str | Method, kind: Any) -> Method:
    """A method, or its name, with a reference. "default" is what notebook 04 defines."""
    if not isinstance(method, Method):
        check_choice("method", method, METHODS)
        method = METHODS[method]
    return replace(method, reference=METHODS["default"].reference if kind == "default" else kind)


def check_reference(method: Method, c: Any) -> None:
    if not callable(method.reference):
        reference(torch.zeros(1, c.L, 1), torch.zeros(1, c.H, 1), method.reference)
