"""`ra.train`: one model on one data set, without a study."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol

import torch

from relalign import grid
from relalign._runtime.engine.checks import check_jobs
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.engine.options import check_options, check_search
from relalign.errors import InputError, check_choice, enough_memory, stoppable
from relalign.grid import Run
from relalign.models import MODELS, OPTIONS, SEARCHES, Config, configure, own_defaults
from relalign.relative import METHODS, Method, check_score, reference
from relalign.systems import Dataset, window_starts
from relalign.toolkit.recordings import load_recording
from relalign.toolkit.sources import load_source
from relalign.training import Job

# The options that set fields of a Job, and those that change no job.
TRAINING = (
    "lr", "batch", "steps_per_epoch", "max_epochs", "patience", "windows", "anchors", "loss", "optimizer",
    "weight_decay", "schedule",
)  # fmt: skip
OTHER = ("method", "reference", "metric", "measurement", "device")

# No one penalty serves the ESN: clean data need a small one, with which its forecast of noisy data blows up.
RIDGES = (Config.ridge, 1e-5, 1e-3, 1e-1, 10.0)


class _WindowLengths(Protocol):
    """A model's config, or a study's settings."""

    @property
    def L(self) -> int: ...

    @property
    def H(self) -> int: ...


def train(model: str, data: object, *, seed: int = 0, **options: Any) -> Run:
    """Train one model. Nothing is tuned, except that an ESN without a `ridge` takes the best of five on validation.

    Args:
        model: one of the eleven models, or an added one.
        data: a data set from `load_system`, a system's name, or a recording as `read` takes or returns it. How a
            recording was read and split is printed before the training.
        seed: sets the initial weights, the order of the batches, and every random draw in training.
        options: those of `make_model` (L, H, k, width, ...) and an added model's own; those of a `Job` (lr, batch,
            steps_per_epoch, max_epochs, patience, windows, loss, optimizer, weight_decay, schedule); device; and
            anchors, method, reference, metric and measurement, which only score the run. An option that the model
            would ignore is refused.

    Returns:
        The finished run.

    Example:
        >>> run = train("mlp", "hopf", L=8, H=4, max_epochs=1)
        >>> run.history.epoch.tolist(), run.summary()["test_mse"] < 0.1
        ([0, 1], True)
    """
    check_choice("model", model, MODELS)
    for name in options:
        check_choice("option", name, [*OPTIONS, *own_defaults(model), *TRAINING, *OTHER])

    with stoppable(model):
        score = {name: options.pop(name) for name in ("metric", "measurement") if name in options}
        method = choose_method(options.pop("method", "default"), options.pop("reference", "default"), **score)
        device = choose_device(options.pop("device", "auto"))
        lengths = configure(model, 1, **{name: options[name] for name in ("L", "H") if name in options})
        job = make_job(as_dataset(data, lengths.L, lengths.H), model, seed, **options)
        if "anchors" not in options:
            job = _with_no_more_anchors_than_windows(job)

        check_reference(method, job.config)
        check_jobs([job])
        with enough_memory("lower batch, L, k or width"):
            check_search(job)
            check_options(job, options)

        runs = grid.train(ridge_candidates(job, options), device=device, label=model, method=method)
        best = min(runs, key=lambda run: run.summary()["val_mse"])
        _check_learnt(best)
    return best


def make_job(data: Dataset, model: str, seed: int, **options: Any) -> Job:
    """Make a job from one flat set of options.

    Args:
        data: the trajectories to learn from.
        model: the model's name.
        seed: the run's seed.
        options: fields of `Job`, fields of `Config`, or the model's own hyperparameters. An option that the model
            searches over defaults to the first value of its search.

    Returns:
        The job.

    Example:
        >>> import relalign as ra
        >>> job = make_job(ra.load_system("hopf"), "gru", seed=0, k=16, lr=1e-3)
        >>> job.config.k, job.lr
        (16, 0.001)
    """
    search = SEARCHES.get(model, {})
    job_options = {name: values[0] for name, values in search.items() if name in TRAINING}
    model_options = {}
    for name, value in options.items():
        if name in TRAINING or name in ("builder", "error"):
            job_options[name] = value
        else:
            model_options[name] = value

    if "builder" in job_options:  # such a model need not be registered
        return Job(data, model, Config(data.d, **model_options), seed, **job_options)
    return Job(data, model, configure(model, data.d, **model_options), seed, **job_options)


def choose_method(method: str | Method, kind: str | Callable, **score: Any) -> Method:
    """Combine a method with a reference. For both, "default" means what notebook 04 defines.

    Args:
        method: a method, or its name.
        kind: what stands for the true system: "state", "delay:N", "future", or a function of (past, future).
        **score: the names of a `metric` and a `measurement`, to replace the method's own.

    Returns:
        The method, with those choices.

    Example:
        >>> choose_method("default", "future").reference
        'future'
    """
    if not isinstance(method, Method):
        check_choice("method", method, METHODS)
        method = METHODS[method]
    method = replace(method, **score)
    check_score(method.metric, method.measurement)
    if kind == "default":
        return replace(method, reference=METHODS["default"].reference)
    return replace(method, reference=kind)


def check_reference(method: Method, lengths: _WindowLengths) -> None:
    """Refuse a named reference that is unknown, or that windows of these lengths cannot give.

    Args:
        method: holds the reference.
        lengths: anything with the attributes L and H, such as a `Config`.

    Example:
        >>> check_reference(choose_method("default", "delay:4"), Config(d=3, L=8))
    """
    if not callable(method.reference):
        past = torch.zeros(1, lengths.L, 1)
        future = torch.zeros(1, lengths.H, 1)
        reference(past, future, method.reference)


def as_dataset(data: object, L: int, H: int) -> Dataset:
    """Turn whatever `train` takes as its data into a data set, and say how a recording was read.

    Args:
        data: a data set, a system's name, or a recording.
        L: the length of a window, which decides how a recording is split.
        H: the length of the horizon, likewise.

    Returns:
        The data set.

    Example:
        >>> as_dataset("hopf(n=2)", L=8, H=4).train.shape
        torch.Size([2, 500, 2])
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str | os.PathLike):
        dataset = load_source(os.fspath(data), L, H)
    else:
        dataset = load_recording(data, L, H)
    if dataset.note:
        print(dataset.note, flush=True)
    return dataset


def ridge_candidates(job: Job, chosen: Collection[str]) -> list[Job]:
    """The jobs among which the validation error decides.

    Args:
        job: what the user asked for.
        chosen: the names of the options that the user gave.

    Returns:
        For an ESN without a `ridge`, a job for each of `RIDGES`. Otherwise the job alone.

    Example:
        >>> len(ridge_candidates(make_job(as_dataset("hopf", 8, 4), "esn", seed=0), chosen=["k"]))
        5
    """
    if job.model != "esn" or "ridge" in chosen:
        return [job]
    return [replace(job, config=replace(job.config, ridge=ridge)) for ridge in RIDGES]


def _with_no_more_anchors_than_windows(job: Job) -> Job:
    """A short recording has fewer test windows than the usual number of anchors."""
    if not isinstance(job.windows, int):  # `check_jobs` refuses it
        return job
    test_count = len(window_starts(job.data.test, job.config.L + job.config.H))
    return replace(job, anchors=min(job.anchors, job.windows, test_count))


def _check_learnt(run: Run) -> None:
    """A run keeps its best epoch. If that is the one before training, it holds an untrained model."""
    if run.summary()["best_epoch"] > 0:
        return
    job = run.job
    if job.model == "esn":
        fix = f"its forecast feeds on itself, so try a larger ridge than {job.config.ridge:g}, or a smaller radius"
    elif hasattr(job.untrained_model(), "fit"):
        fix = "check its method fit"
    else:
        fix = f"try a lower lr than {job.lr:g}, or more steps"
        if job.weight_decay > 0:
            fix += f", or a lower weight_decay than {job.weight_decay:g}"
    errors = run.history.val_mse
    outcome = f"its validation MSE went from {errors.iloc[0]:.3g} untrained to {errors.iloc[-1]:.3g}"
    raise InputError(f"{job.model} learnt nothing on {job.data.name}: {outcome}; {fix}")
