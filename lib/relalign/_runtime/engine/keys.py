"""The key of a run: a hash of all that can change its numbers, and of nothing else.

Most of it is the same on every machine: the data, the settings and the code. That part is the *portable key*, by which
a worker shows that it has the same code. A user's model may also read a file as it is built, which no code reveals.
So its key holds the built model too, whose last bits can differ between machines.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from relalign import training
from relalign._runtime import fast
from relalign._runtime.engine import checkpoints
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.fast import pins
from relalign._runtime.fingerprint import fingerprint, library_versions
from relalign._runtime.model_state import unsaved_state
from relalign.models import PAPER_MODELS
from relalign.systems import Dataset
from relalign.training import Job

NOT_SETTINGS = ("data", "config", "builder", "loss", "error")  # the fields of a job that are no plain values


def job_keys(jobs: list[Job], device: str) -> list[str]:
    """The names under which the jobs' runs are stored."""
    is_the_papers: dict[tuple, bool] = {}  # many jobs share a builder, and all seeds share a config
    built_hashes: dict[tuple, str] = {}
    keys = []
    for job, portable_key in zip(jobs, portable_keys(jobs, training_code_hash(device)), strict=True):
        builder = (job.model, id(job.builder))
        if builder not in is_the_papers:
            is_the_papers[builder] = fingerprint(job.builder) == fingerprint(PAPER_MODELS.get(job.model))
        if is_the_papers[builder]:
            keys.append(portable_key)
            continue

        recipe = (builder, repr(job.config))
        if recipe not in built_hashes:
            built_hashes[recipe] = _built_model_hash(job)
        keys.append(fingerprint([portable_key, built_hashes[recipe]]))
    return keys


def portable_keys(jobs: list[Job], training_code: str) -> list[str]:
    """For each job, a hash of its data, its settings, its definitions and the `training_code_hash`."""
    data_hashes: dict[int, str] = {}  # many jobs share their data and their definitions, which are slow to hash
    definition_hashes: dict[tuple[int, int], str] = {}
    keys = []
    for job in jobs:
        if id(job.data) not in data_hashes:
            data_hashes[id(job.data)] = _data_hash(job.data)
        definitions = (id(job.builder), id(job.loss))
        if definitions not in definition_hashes:
            definition_hashes[definitions] = _definition_hash(job)

        settings = job_settings(job)
        del settings["anchors"]  # they only score the run
        for name in ("optimizer", "schedule"):
            function = getattr(job, name)
            if callable(function):  # it counts by its code, and not by its name
                settings[name] = [function, library_versions(function)]
        parts = [training_code, data_hashes[id(job.data)], definition_hashes[definitions], job.error, settings]
        keys.append(fingerprint(parts))
    return keys


def training_code_hash(device: str) -> str:
    """A hash of the code that trains every job on this kind of device."""
    code = [training.training_loop, training.TrainingState, checkpoints.to_tensors, checkpoints.restore]
    speed_ups = [fast.code(device), pins.step_is_edited()]
    return fingerprint([code, library_versions(code), speed_ups, device, torch.get_default_dtype()])


def job_settings(job: Job) -> dict[str, Any]:
    """The job's settings as plain values. A function is given by its name."""
    settings = {name: value for name, value in vars(job).items() if name not in NOT_SETTINGS}
    settings["weight_decay"] = float(job.weight_decay)  # so that 0 and 0.0 are one run
    settings |= {name: value for name, value in vars(job.config).items() if name != "own"}
    settings |= dict(sorted(job.config.own.items()))
    return {name: _plain(value) for name, value in settings.items()}


def takes_loss(job: Job) -> bool:
    """Whether the job's loss reaches its model. One that fits itself, or has a loss of its own, never calls it."""
    model = job.untrained_model()
    return not (hasattr(model, "fit") or hasattr(model, "loss"))


def _plain(value: object) -> object:
    if callable(value):
        function = value.func if isinstance(value, partial) else value
        return f"function {getattr(function, '__name__', type(function).__name__)}"
    return value.item() if isinstance(value, np.generic) else value


def _data_hash(data: Dataset) -> str:
    return fingerprint([data.train, data.val, data.test, data.mean, data.std, data.remainder, data.differenced])


def _definition_hash(job: Job) -> str:
    """The code of a job's model and loss, and the classes for which a fast path would step aside."""
    loss = job.loss if takes_loss(job) else None
    code = [job.builder, loss]
    return fingerprint([code, library_versions(code), pins.edited_classes(job.untrained_model())])


def _built_model_hash(job: Job) -> str:
    """A hash of what a model holds when it has just been built: its weights, buffers and plain attributes.

    What differs between two builds says nothing about the model, so it is left out. torch numbers its hooks, for one.
    """
    first_seed = replace(job, seed=0)
    first = _contents_of_new_model(first_seed)
    second = _contents_of_new_model(first_seed)
    return fingerprint({name: digest for name, digest in first.items() if second.get(name) == digest})


def _contents_of_new_model(job: Job) -> dict[str, str]:
    with one_thread():  # as in training, so that the number of cores changes no rounding
        model = job.untrained_model()
    contents = unsaved_state(model)
    for name, value in model.state_dict().items():
        if not (isinstance(value, Tensor) and is_lazy(value)):  # a lazy layer has no values yet
            contents[f"values of {name}"] = fingerprint(value)
    return contents
