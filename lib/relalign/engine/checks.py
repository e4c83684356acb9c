"""Trying a job's definitions on one batch, so that a bad one is refused in one line before any training."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from relalign.data import draw_anchors, sample_windows, window_starts
from relalign.engine.keys import job_settings
from relalign.errors import InputError, blame, check_count
from relalign.models import PAPER_MODELS, Forecaster
from relalign.training import Job, mse

PARTS = 'parts map (B, L, d) -> (B, k) -> (B, H, k) -> (B, H, d), and only like="mlp" has H = 1 inside'
WHOLE = "encode maps (B, L, d) to (B, k), and forward maps it to (B, H, d)"
STATE = "keep all that it draws, fits or counts in parameters, or in tensors given to register_buffer"
LOSS = "it must return one number as a tensor, such as (model(past) - future).abs().mean()"


def check_jobs(jobs: list[Job]) -> None:
    tried: set[tuple] = set()
    for job in jobs:
        for name in ("batch", "steps_per_epoch", "max_epochs", "patience", "windows"):
            check_count(name, getattr(job, name))
        check_count("seed", job.seed, 0)
        if not isinstance(job.lr, int | float) or not job.lr > 0:
            raise InputError(f"lr is {job.lr!r}; give a positive number")
        sizes = id(job.data), job.config.L + job.config.H, job.windows, job.anchors
        if sizes not in tried:
            *_, N = (len(window_starts(split, sizes[1])) for split in (job.data.train, job.data.val, job.data.test))
            draw_anchors(min(N, job.windows), job.anchors)
        settings = job_settings(job) | {"seed": 0, "lr": 0}
        definition = id(job.builder), id(job.loss), job.data.d, repr(settings)
        untouched = job.builder is PAPER_MODELS.get(job.model) and job.loss is mse and job.config.d == job.data.d
        if definition not in tried and not untouched:
            check_job(job)
        tried |= {sizes, definition}


def check_job(job: Job) -> None:
    name, c = job.model, job.config
    if c.d != job.data.d:
        raise InputError(f"the config has d = {c.d}, but {job.data.name} has {job.data.d} channels; make them equal")
    batch = sample_windows(job.data.train, c.L, c.H, job.batch)
    past, future, B = batch.past, batch.future, len(batch.past)
    with blame(f"{name}: building it from the config", "its class takes one argument, the config c"):
        model = job.untrained_model()
    if not isinstance(model, nn.Module) or not callable(getattr(model, "encode", None)):
        raise InputError(f"{name}: a model is a torch module with the methods encode and forward; {WHOLE}")

    with torch.random.fork_rng(devices=[]):
        with torch.no_grad():
            x = past
            for role, shape in {"encoder": (B, -1), "propagator": None, "decoder": future.shape}.items():
                if type(model) is Forecaster:
                    x = _call(f"{name}: the {role}", getattr(model.eval(), role), x, shape, PARTS)
            _call(f"{name}: encode", model.eval().encode, past, (B, -1), WHOLE)
            _call(f"{name}: forward", model, past, future.shape, WHOLE)
        if hasattr(model, "fit"):
            fitted = sample_windows(job.data.train, c.L, c.H, job.windows // 2 + 1)
            with blame(f"{name}: fit(past, future)"):
                model.fit(fitted.past, fitted.future)
        else:
            _check_loss(job, model.train(), past, future)
        _check_state(job, model, past, future)


def _call(what: str, function: Any, x: Tensor, shape: tuple[int, ...] | None, advice: str) -> Tensor:
    with blame(f"{what}, given {tuple(x.shape)},", advice):
        y = function(x)
    found = tuple(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
    if not isinstance(y, Tensor) or shape and found != (shape[0], *(y.shape[-1:] if shape[1] < 0 else shape[1:])):
        wanted = str(tuple(shape)).replace("-1", "k") if shape else "a tensor"
        raise InputError(f"{what} returns {found}, not {wanted}; {advice}")
    return y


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


def _check_state(job: Job, model: Any, past: Tensor, future: Tensor) -> None:
    """A run is stored, resumed and loaded through `state_dict`, so whatever else a model remembers would be lost."""
    copies = [job.untrained_model() for _ in range(2)]
    with blame(f"{job.model}: loading its state_dict into a new model", STATE):
        for copy in copies:
            copy.load_state_dict(model.state_dict())

    def behaviour(net: Any) -> tuple[Tensor, Tensor]:
        torch.default_generator.manual_seed(0)
        with torch.no_grad():
            forecast = net.eval()(past)
        if hasattr(net, "fit"):
            return forecast, torch.zeros(())
        return forecast, net.train().loss(past, future) if hasattr(net, "loss") else job.loss(net.train(), past, future)

    with blame(f"{job.model}: a new model with its state_dict", STATE):
        (forecast, loss), (rebuilt, expected), (_, again) = map(behaviour, [model, *copies])
    same = partial(torch.allclose, rtol=1e-6, atol=1e-9, equal_nan=True)
    if not same(forecast, rebuilt) or same(expected, again) and not same(loss, expected):  # a loss may be noisy
        raise InputError(f"{job.model} behaves otherwise when it is rebuilt from its state_dict; {STATE}")
