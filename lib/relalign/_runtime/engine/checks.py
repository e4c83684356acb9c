"""Trying a job's definitions on one batch, so that a bad one is refused in one line before any training."""

from collections.abc import Callable

from torch import Tensor

from relalign._runtime.engine import optimizer_checks
from relalign._runtime.engine.keys import job_settings
from relalign._runtime.engine.repeatable import check_repeatable, trial_windows
from relalign._runtime.limits import check_epoch, check_number, check_size
from relalign._runtime.seeds import seeded
from relalign.errors import InputError, blame, enough_memory, stoppable
from relalign.models import PAPER_MODELS, check_config, check_shapes
from relalign.models.base import Model
from relalign.systems import draw_anchors, sample_windows, window_starts
from relalign.training import Job, mse

LOSS_ADVICE = "it must return one number as a tensor, such as (model(past) - future).abs().mean()"


def check_jobs(jobs: list[Job]) -> None:
    """Refuse the first job that could not train, or would not repeat. What several jobs share is tried once."""
    with stoppable("checking the jobs"), enough_memory("lower batch, L, k or width"):
        for job in jobs:
            check_sizes(job)
            optimizer_checks.check_optimizer_options(job)

        tried: set[tuple] = set()
        for job in jobs:
            for subject, check in _checks_for(job).items():
                if subject not in tried:
                    check(job)
                    tried.add(subject)


def check_sizes(job: Job) -> None:
    """Refuse a number that is out of its range."""
    check_config(job.config)
    for name in ("batch", "steps_per_epoch", "max_epochs", "patience", "windows", "anchors"):
        check_size(name, getattr(job, name))
    check_epoch(job.batch, job.steps_per_epoch)
    check_number("lr", job.lr, least=0)
    if job.lr == 0:
        raise InputError("lr is 0; give a positive number")


def check_job(job: Job) -> None:
    """Build the job's model, and try its shapes and its loss on one batch."""
    name = job.model
    if job.config.d != job.data.d:
        problem = f"the config has d = {job.config.d}, but {job.data.name} has {job.data.d} channels"
        raise InputError(f"{problem}; make them equal")
    batch = sample_windows(job.data.train, job.config.L, job.config.H, job.batch)
    with blame(f"{name}: building it from the config", "its class takes one argument, the config c"):
        model = job.untrained_model()

    with seeded(0):
        check_shapes(name, model, batch.past, batch.future)
        if hasattr(model, "fit"):
            windows = trial_windows(job)
            with blame(f"{name}: fit(past, future)"):
                model.fit(windows.past, windows.future)
        else:
            _check_loss(job, model.train(), batch.past, batch.future)


def _checks_for(job: Job) -> dict[tuple, Callable[[Job], None]]:
    """The checks that a job needs, in order. Each stands under all that its outcome depends on."""
    checks: dict[tuple, Callable[[Job], None]] = {}
    checks["windows", id(job.data), job.config.L + job.config.H, job.windows, job.anchors] = _check_windows

    code = (id(job.builder), id(job.loss))
    if not _is_the_papers(job):
        settings = job_settings(job) | {"seed": 0, "lr": 0}
        checks["shapes", code, job.data.d, repr(settings)] = check_job
        checks["repeats", code, repr(job.config.own)] = check_repeatable

    if optimizer_checks.changed_options(job):
        checks["gradients", code, repr(job.config)] = optimizer_checks.check_trains_by_gradient
    if callable(job.optimizer):
        subject = ("optimizer", code, repr(job.config), id(job.optimizer), job.weight_decay)
        checks[subject] = optimizer_checks.check_optimizer_function
    if callable(job.schedule):
        total_steps = job.max_epochs * job.steps_per_epoch
        checks["schedule", id(job.schedule), total_steps] = optimizer_checks.check_schedule_function
    return checks


def _is_the_papers(job: Job) -> bool:
    """The paper's models on the plain MSE are tried by the tests, so no user has to wait for that."""
    return job.builder is PAPER_MODELS.get(job.model) and job.loss is mse and job.config.d == job.data.d


def _check_windows(job: Job) -> None:
    """Every split must hold a window, and the test split enough of them for the anchors."""
    length = job.config.L + job.config.H
    window_starts(job.data.train, length)
    window_starts(job.data.val, length)
    test_count = len(window_starts(job.data.test, length))
    draw_anchors(min(test_count, job.windows), job.anchors)


def _check_loss(job: Job, model: Model, past: Tensor, future: Tensor) -> None:
    """The loss must be one finite number, with a gradient that the optimiser takes."""
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"{job.model} has no weights to train; give it some, or a method fit(past, future)")
    if hasattr(model, "loss"):
        what = f"{job.model}: its own loss"
        with blame(what, "it takes (past, future)"):
            loss = model.loss(past, future)
    else:
        what = f"{job.model}: the loss"
        with blame(what, "it takes (model, past, future)"):
            loss = job.loss(model, past, future)

    if not isinstance(loss, Tensor):
        raise InputError(f"{what} returns a {type(loss).__name__}, which is no scalar tensor; {LOSS_ADVICE}")
    if loss.numel() != 1:
        raise InputError(f"{what} returns shape {tuple(loss.shape)}, which is no scalar tensor; {LOSS_ADVICE}")
    if not loss.requires_grad:
        raise InputError(f"{what} has no gradient; compute it from the model's output with torch, without detaching")
    if not loss.isfinite():
        raise InputError(f"{what} is {loss.item()} on the first batch; guard its divisions, roots and logarithms")

    with blame(f"the gradient of {what}"):
        loss.backward()
    if any(weight.grad is not None and weight.grad.is_sparse for weight in model.parameters()):
        raise InputError(f"{job.model} has sparse gradients, which training does not take; build it with sparse=False")
