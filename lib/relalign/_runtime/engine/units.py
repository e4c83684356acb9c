"""Between a user's windows, in the data's own units, and the z-scored tensors that a model takes and gives."""

import numpy as np
import torch
from torch import Tensor

from relalign.errors import InputError, blame
from relalign.systems import Dataset
from relalign.training import Job


def scaling(data: Dataset) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each channel, in float64."""
    if len(data.std) == 0:
        fix = "give z-scored windows to run.model(), or train again"
        raise InputError(f"this run was saved without the scaling of its data; {fix}")
    return data.mean.double() + data.remainder, data.std.double()


def checked_windows(job: Job, past: object) -> Tensor:
    """A user's windows as a float64 tensor, once they have the shape that the job's model takes."""
    scaling(job.data)  # without one, no shape would do
    with blame("reading past", "give an array of numbers"):
        windows = past.detach().cpu().double() if isinstance(past, Tensor) else torch.tensor(np.array(past, float))

    d = job.config.d
    length = job.config.L
    meaning = "L steps"
    if job.data.differenced:
        length += 1
        meaning = "L + 1 undifferenced steps, since this run was trained on differences,"
    if windows.ndim != 3 or windows.shape[1:] != (length, d) or len(windows) == 0:
        fix = f"give (B, {length}, {d}): B windows of {meaning} and d channels, such as x[None, -{length}:]"
        raise InputError(f"past has shape {tuple(windows.shape)}; {fix}")

    bad_places = (~windows.isfinite()).nonzero()
    if len(bad_places) > 0:
        raise InputError(f"window {int(bad_places[0, 0])} of past has a NaN or an infinity; drop it")
    return windows


def to_model_units(data: Dataset, observed: Tensor) -> Tensor:
    """(B, L, d): the windows after all that the training data went through."""
    mean, std = scaling(data)
    rows = observed.diff(dim=1) if data.differenced else observed
    return ((rows - mean) / std).float()


def to_data_units(data: Dataset, forecast: Tensor, observed: Tensor) -> Tensor:
    """(B, steps, d): a model's forecast as a continuation of the observed windows."""
    mean, std = scaling(data)
    future = forecast * std + mean
    if data.differenced:
        return observed[:, -1:] + future.cumsum(1)
    return future


def precision_of(array: object) -> torch.dtype:
    """float32 for an array or a tensor of that type, and float64 for anything else."""
    is_single = str(getattr(array, "dtype", "")).endswith("float32")
    return torch.float32 if is_single else torch.float64


def same_kind_as(users_input: object, result: Tensor) -> Tensor | np.ndarray:
    """A tensor on the same device for a tensor, and otherwise a NumPy array."""
    if isinstance(users_input, Tensor):
        return result.to(users_input.device)
    return result.numpy()
