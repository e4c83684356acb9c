"""Refusing the options of a job, and the hyperparameters of a search, that would change nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relalign._runtime.engine.optimizer_checks import GRADIENT_OPTIONS
from relalign._runtime.engine.repeatable import trial_windows
from relalign._runtime.unread_options import names_read, refuse_unread, use_once
from relalign.errors import InputError, blame
from relalign.models import OPTIONS, SEARCHES, Config, build
from relalign.training import LOSSES, Job, mse


def options_read(job: Job) -> set[str]:
    """The options that have an effect on a job: those that its model and loss read, and those of its training."""
    windows = trial_windows(job)

    def use(watched: Config) -> None:
        model = build(job.model, job.builder, watched, job.seed)
        use_once(model, windows.past, windows.future, job.loss)

    with blame(job.model):
        read = names_read(job.config, use)
    untrained = job.untrained_model()
    if not hasattr(untrained, "fit"):
        read |= {"lr", "batch", *GRADIENT_OPTIONS}
        if not hasattr(untrained, "loss"):
            read.add("loss")
    return read


def options_read_in_search(job: Job) -> set[str]:
    """The options that are read under any one value of the model's search.

    A model may read `c.beta` only when `c.kind` is "vae", and so each value of each switch is tried.
    """
    read = options_read(job)
    for name, values in SEARCHES.get(job.model, {}).items():
        is_size = name in ("k", "width")
        if is_size or name not in read:
            continue
        for value in values[1:]:
            if name in job.config.own:
                config = replace(job.config, own=job.config.own | {name: value})
                read |= options_read(replace(job, config=config))
            elif name in OPTIONS:
                config = replace(job.config, **{name: value})
                read |= options_read(replace(job, config=config))
    return read


def check_search(job: Job) -> None:
    """Refuse a name in an added model's `search` that nothing reads."""
    searched = SEARCHES.get(job.model, {})
    read = options_read_in_search(job) if searched else set()
    for name in searched:
        if name not in read:
            fix = f"read c.{name} in the model's __init__, or take it out of the search"
            raise InputError(f"{job.model} searches over {name}, but nothing reads it; {fix}")


def check_options(job: Job, options: Mapping[str, Any]) -> None:
    """Refuse those of a user's options that the job would ignore. One that keeps its default says nothing false."""
    read = options_read(job)
    refuse_unread(job.model, job.config, options, read)
    defaults = {name: values[0] for name, values in SEARCHES.get(job.model, {}).items()}
    for name, value in job.config.own.items():
        if name not in read and value != defaults[name]:
            raise InputError(f"{job.model} does not read {name} with these options; leave out {name}={value!r}")
    if "lr" not in read and job.lr != Job.lr:
        raise InputError(f"{job.model} is fitted without gradients, so lr would change nothing; leave it out")
    if "loss" not in read and job.loss not in (mse, LOSSES["default"]):
        raise InputError(f"{job.model} has a loss or a fit of its own, so loss would change nothing; leave it out")
