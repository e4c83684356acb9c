"""Refusing, before any training, a model or loss whose result would depend on more than its seed and settings."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from relalign._runtime.engine.active_run import KEEP_IN_BUFFERS
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.seeds import seeded
from relalign._runtime.unread_options import use_once
from relalign.errors import InputError, blame
from relalign.models.base import Model
from relalign.systems import Windows, sample_windows
from relalign.training import Job

OWN_GENERATOR = "draw from torch, np.random or random themselves, and not from a generator such as default_rng()"


def trial_windows(job: Job, seed: int = 0) -> Windows:
    """As many training windows as one call of the job's loss gets, or of its model's `fit`."""
    count = job.windows // 2 + 1 if hasattr(job.untrained_model(), "fit") else job.batch
    return sample_windows(job.data.train, job.config.L, job.config.H, count, seed)


def check_repeatable(job: Job) -> None:
    """Refuse a job whose result would depend on earlier runs, on chance, or on where its checkpoints fall."""
    windows = trial_windows(job)
    _check_new_weights(job)
    _check_no_outside_memory(job, windows)
    _check_state_dict_suffices(job, windows)


def _check_new_weights(job: Job) -> None:
    """Two models from one builder must not share a weight that is trained."""
    first = job.untrained_model()
    second = job.untrained_model()
    for weight, other in zip(first.parameters(), second.parameters(), strict=False):
        is_trained = weight.requires_grad and not is_lazy(weight) and weight.numel() > 0
        if is_trained and weight.data_ptr() == other.data_ptr():
            fix = "build each part anew, or give copy.deepcopy(part)"
            raise InputError(f"all runs of {job.model} would train one and the same weights, one after another; {fix}")


def _check_no_outside_memory(job: Job, windows: Windows) -> None:
    """A new model on the same windows must give the same, whatever was computed in between."""
    other_windows = trial_windows(job, seed=1)

    def outcome(batch: Windows) -> list[Tensor]:
        with blame(job.model):
            return use_once(job.untrained_model(), batch.past, batch.future, job.loss)

    outcome(windows)  # fills whatever the code caches for good
    first = outcome(windows)
    definitions = fingerprint([job.builder, job.loss])
    outcome(other_windows)
    again = outcome(windows)
    if fingerprint([job.builder, job.loss]) != definitions:
        problem = "changes a value outside the model, such as a counter, a list or a generator"
        fix = "each run would inherit it from the last, so keep it in an attribute or a buffer of the model"
        raise InputError(f"{job.model} or its loss {problem}; {fix}")
    if not all(map(_same, first, again)):
        raise InputError(f"{job.model} or its loss gives another result each time with one seed; {OWN_GENERATOR}")


def _check_state_dict_suffices(job: Job, windows: Windows) -> None:
    """A run is stored and loaded through `state_dict`, so its forecasts may depend on nothing else."""
    used = job.untrained_model()
    rebuilt = job.untrained_model()
    with blame(job.model):
        use_once(used, windows.past, windows.future, job.loss)
    with blame(f"{job.model}: a new model with its state_dict", KEEP_IN_BUFFERS):
        rebuilt.load_state_dict(used.state_dict())
        same = _same(_forecast(used, windows), _forecast(rebuilt, windows))
    if not same:
        raise InputError(f"{job.model} behaves otherwise when it is rebuilt from its state_dict; {KEEP_IN_BUFFERS}")


def _forecast(model: Model, windows: Windows) -> Tensor:
    with seeded(0), torch.no_grad():
        return model.eval()(windows.past)


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-6, atol=1e-9, equal_nan=True)
