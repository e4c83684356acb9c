"""The key of a run: a hash of all that can change its numbers, and of nothing else."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from relalign._runtime import fast
from relalign._runtime.fast import pins
from relalign._runtime.fingerprint import fingerprint, library_versions
from relalign.training import Job, Trainer


def trainer_key(device: str) -> str:
    code = [Trainer, library_versions(Trainer), fast.code(device), pins.step_is_edited()]
    return fingerprint([code, device, torch.get_default_dtype()])


def job_keys(jobs: list[Job], device: str, trainer_key: Callable[[str], str] = trainer_key) -> list[str]:
    """The data, the settings, the kind of device, and the code of the model, its loss, the trainer and `fast`."""
    known: dict[tuple[int, int], str] = {}

    def once(*shared: Any, value: Callable[[], Any]) -> str:  # jobs share their data and definitions
        if (identity := (id(shared[0]), id(shared[-1]))) not in known:
            known[identity] = fingerprint(value())
        return known[identity]

    def key(job: Job) -> str:
        d = job.data
        data = once(d, value=lambda: [d.train, d.val, d.test, d.mean, d.std, d.remainder, d.differenced])
        code = once(job.builder, job.loss, value=lambda: _definitions(job))
        settings = {name: value for name, value in job_settings(job).items() if name != "anchors"}
        return fingerprint([trainer, data, code, job.error, settings])

    trainer = trainer_key(device)
    return [key(job) for job in jobs]


def _definitions(job: Job) -> list:
    """The code of a job's model and loss, and the classes for which a fast path would step aside."""
    loss = job.loss if takes_loss(job) else None
    return [job.builder, loss, library_versions([job.builder, loss]), pins.edited_classes(job.untrained_model())]


def takes_loss(job: Job) -> bool:
    """A model that fits itself, or has a loss of its own, is not reached by the study's."""
    model = job.untrained_model()
    return not (hasattr(model, "fit") or hasattr(model, "loss"))


def job_settings(job: Job) -> dict[str, Any]:
    """The job's settings as plain values."""
    settings = {k: v for k, v in vars(job).items() if k not in ("data", "config", "builder", "loss", "error")}
    settings |= {k: v for k, v in vars(job.config).items() if k != "own"} | dict(sorted(job.config.own.items()))
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}
