"""`ra.train`: one model on one data set, without a study."""

import os
from dataclasses import replace
from typing import Any

import torch

from relalign.data import Dataset, window_starts
from relalign.data.recordings import load_recording
from relalign.data.sources import load_source
from relalign.engine import grid
from relalign.engine.devices import choose_device
from relalign.engine.run import Run
from relalign.errors import check_choice
from relalign.models import MODELS, OPTIONS, SEARCHES, Config, configure, own_defaults
from relalign.relative import METHODS, Method, reference
from relalign.training import Job

TRAINING = ("lr", "batch", "steps_per_epoch", "max_epochs", "patience", "windows", "anchors", "loss")
OTHER = ("method", "reference", "device")


def train(model: str, data: Any, *, seed: int = 0, **options: Any) -> Run:
    """Train one model on a data set from `load_system`, a system's name, or a recording as `read` takes or returns it.

    options: those of `make_model` (L, H, k, width, ...) and an added model's own; lr, batch, steps_per_epoch,
    max_epochs, patience, windows and loss; device; and anchors, method and reference, which only score the run.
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
    return grid.train([job], device=device, label=model, method=method)[0]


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
