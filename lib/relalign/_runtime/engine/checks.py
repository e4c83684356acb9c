"""Trying a job's definitions on one batch, so that a bad one is refused in one line before any training."""

from typing import Any

from torch import Tensor

from relalign._runtime.engine.keys import job_settings
from relalign._runtime.engine.repeatable import check_repeatable, trial_windows
from relalign._runtime.limits import check_epoch, check_number, check_size
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, enough_memory
from relalign.models import PAPER_MODELS, check_config, check_shapes
from relalign.systems import draw_anchors, sample_windows, window_starts
from relalign.training import Job, mse

LOSS = "it must return one number as a tensor, such as (model(past) - future).abs().mean()"


def check_sizes(job: Job) -> None:
    check_config(job.config)
    for name in ("batch", "steps_per_epoch", "max_epochs", "patience", "windows", "anchors"):
        check_size(name, getattr(job, name))
    check_epoch(job.batch, job.steps_per_epoch)
    check_number("lr", job.lr, least=0)
    if job.lr == 0:
        raise InputError("lr is 0; give a positive number")


def check_jobs(jobs: list[Job]) -> None:
    for job in jobs:
        check_sizes(job)
    tried: set[tuple] = set()
    for job in jobs:
        sizes = id(job.data), job.config.L + job.config.H, job.windows, job.anchors
        if sizes not in tried:
            *_, N = (len(window_starts(split, sizes[1])) for split in (job.data.train, job.data.val, job.data.test))
            draw_anchors(min(N, job.windows), job.anchors)
        settings = job_settings(job) | {"seed": 0, "lr": 0}
        definition = id(job.builder), id(job.loss), job.data.d, repr(settings)
        untouched = job.builder is PAPER_MODELS.get(job.model) and job.loss is mse and job.config.d == job.data.d
        behaviour = id(job.builder), id(job.loss), repr(job.config.own)  # which the sizes do not change
        with enough_memory("lower batch, L, k or width"):
            if definition not in tried and not untouched:
                check_job(job)
            if behaviour not in tried and not untouched:
                check_repeatable(job)
        tried |= {sizes, definition, behaviour}


def check_job(job: Job) -> None:
    name, c = job.model, job.config
    if c.d != job.data.d:
        raise InputError(f"the config has d = {c.d}, but {job.data.name} has {job.data.d} channels; make them equal")
    batch = sample_windows(job.data.train, c.L, c.H, job.batch)
    past, future = batch.past, batch.future
    with blame(f"{name}: building it from the config", "its class takes one argument, the config c"):
        model = job.untrained_model()

    with seeded(0):
        check_shapes(name, model, past, future)
        if hasattr(model, "fit"):
            fitted = trial_windows(job)
            with blame(f"{name}: fit(past, future)"):
                model.fit(fitted.past, fitted.future)
        else:
            _check_loss(job, model.train(), past, future)


def _check_loss(job: Job, model: Any, past: Tensor, future: Tensor) -> None:
    own = hasattr(model, "loss")
    what = f"{job.model}: {'its own' if own else 'the'} loss"
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"{job.model} has no weights to train; give it some, or a method fit(past, future)")
    with blame(what, f"it takes ({'' if own else 'model, '}past, future)"):
        loss = model.loss(past, future) if own else job.loss(model, past, future)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise InputError(f"{what} returns {found}, which is no scalar tensor; {LOSS}")
    if not loss.requires_grad:
        raise InputError(f"{what} has no gradient; compute it from the model's output with torch, without detaching")
    if not loss.isfinite():
        raise InputError(f"{what} is {loss.item()} on the first batch; guard its divisions, roots and logarithms")
    with blame(f"the gradient of {what}"):
        loss.backward()
    if any(weight.grad is not None and weight.grad.is_sparse for weight in model.parameters()):
        raise InputError(f"{job.model} has sparse gradients, which Adam does not take; build it with sparse=False")
