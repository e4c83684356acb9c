"""Refusing, before any training, an optimiser, a weight decay or a schedule that would fail or would be ignored."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from relalign._runtime.engine.repeatable import trial_windows
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.limits import check_number
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame
from relalign.training import OPTIMIZERS, SCHEDULES, Job, batch_loss, takes_weight_decay, torch_optimizer

GRADIENT_OPTIONS = ("optimizer", "weight_decay", "schedule")
OPTIMIZER_FUNCTION = "a function of (parameters, lr) that returns a torch optimiser"
SCHEDULE_FUNCTION = "a function of (step, total_steps) that returns a factor"
MOST_STEPS_TRIED = 10_000  # of a longer schedule, this many evenly spaced steps are tried


def check_optimizer_options(job: Job) -> None:
    """The checks that call none of a user's code."""
    _check_name_or_function("optimizer", job.optimizer, OPTIMIZERS, OPTIMIZER_FUNCTION)
    _check_name_or_function("schedule", job.schedule, SCHEDULES, SCHEDULE_FUNCTION)
    check_number("weight_decay", job.weight_decay, least=0)
    if not callable(job.optimizer):
        return

    if isinstance(job.optimizer, partial) and "weight_decay" in job.optimizer.keywords:
        fix = "take it out of the partial, and give weight_decay= beside optimizer="
        raise InputError(f"the optimizer fixes a weight_decay, which the job's own would overrule; {fix}")
    with blame("the optimizer", f"give {OPTIMIZER_FUNCTION}"):  # some built-in functions have no signature
        receives_weight_decay = takes_weight_decay(job.optimizer)
    if job.weight_decay != 0 and not receives_weight_decay:
        fix = "make it a function of (parameters, lr, weight_decay), or leave weight_decay out"
        raise InputError(f"the optimizer would not receive weight_decay={job.weight_decay:g}; {fix}")


def changed_options(job: Job) -> list[str]:
    """Those of `GRADIENT_OPTIONS` that a job does not leave at their defaults."""
    return [name for name in GRADIENT_OPTIONS if getattr(job, name) != getattr(Job, name)]


def check_trains_by_gradient(job: Job) -> None:
    """A fit in closed form, like the ESN's, has no optimiser and no schedule."""
    changed = changed_options(job)
    if changed and hasattr(job.untrained_model(), "fit"):
        problem = f"{job.model} is fitted without gradients, so {changed[0]} would change nothing"
        raise InputError(f"{problem}; leave it out")


def check_schedule_function(job: Job) -> None:
    """Every factor must be a finite number of 0 or more, and must depend on the step alone."""
    assert callable(job.schedule)
    total_steps = job.max_epochs * job.steps_per_epoch
    steps = np.linspace(0, total_steps - 1, min(total_steps, MOST_STEPS_TRIED)).round().astype(int).tolist()

    factors = {}
    with seeded(0), blame("the schedule", f"give {SCHEDULE_FUNCTION}"):
        for step in steps:
            factors[step] = job.schedule(step, total_steps)
            check_number(f"the schedule's factor at step {step}", factors[step], least=0)
        repeats = all(job.schedule(step, total_steps) == factors[step] for step in reversed(steps))
    if not repeats:
        raise InputError("the schedule gives two factors for one step; compute it from step and total_steps alone")
    if not any(factors.values()):
        raise InputError("the schedule's factor is 0 at every step, so nothing would be learnt; return a positive one")


def check_optimizer_function(job: Job) -> None:
    """Make the optimiser for the job's model, and take one step with it."""
    model = job.untrained_model().train()
    windows = trial_windows(job)
    with seeded(0):
        batch_loss(job, model, windows.past, windows.future).backward()
    weights = list(model.parameters())

    optimizer = _made_by_the_function(job, weights)
    with seeded(0), blame("the optimizer's step()", "choose one whose step needs no closure and suits these weights"):
        optimizer.step()

    code_before = fingerprint(job.optimizer)
    with_double_rate = _made_by_the_function(replace(job, lr=2 * job.lr), weights)
    if _rates(with_double_rate) == _rates(_made_by_the_function(job, weights)):
        raise InputError("the optimizer does not use the lr that it is given; pass it on, as in SGD(parameters, lr)")
    with seeded(0):
        optimizer.step()
    if fingerprint(job.optimizer) != code_before:
        fix = "each run would inherit it from the last, so keep it in the optimiser's state"
        raise InputError(f"the optimizer changes a value outside itself, such as a counter; {fix}")


def _check_name_or_function(option: str, value: object, names: dict, function: str) -> None:
    if callable(value) or (isinstance(value, str) and value in names):
        return
    shown = repr(value) if isinstance(value, str | int | float | None) else f"of type {type(value).__name__}"
    raise InputError(f"unknown {option} {shown}; choose from {', '.join(names)}, or give {function}")


def _made_by_the_function(job: Job, weights: list[nn.Parameter]) -> Optimizer:
    """The function's result, once it is an optimiser of these very weights."""
    with blame("the optimizer", f"give {OPTIMIZER_FUNCTION}"):
        optimizer: object = torch_optimizer(job, weights, torch.tensor(job.lr))
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"the optimizer returns a {type(optimizer).__name__}; give {OPTIMIZER_FUNCTION}")

    held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if not held <= {id(weight) for weight in weights}:
        raise InputError("the optimizer holds weights of another model; make a new one from the parameters it is given")
    # Nothing would zero the gradient of a weight that is left out, and it would grow until it dominated the clipping.
    if any(weight.requires_grad and id(weight) not in held for weight in weights):
        fix = "give it all of them, and freeze the others in the model with requires_grad_(False)"
        raise InputError(f"the optimizer leaves out some of the parameters; {fix}")
    return optimizer


def _rates(optimizer: Optimizer) -> list[float]:
    with blame("reading the optimizer's learning rates", "each of its param_groups needs a number as its lr"):
        return [float(group["lr"]) for group in optimizer.param_groups]
