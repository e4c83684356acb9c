"""The checks of what a user hands to `relative.py` and `measurements.py`, kept apart from their mathematics."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from relalign.errors import InputError


def as_latents(z: Tensor | ArrayLike, name: str) -> Tensor:
    """A user's latents as a finite (N, k) tensor of float32 or float64. `name` is what an error calls them."""
    if not isinstance(z, Tensor):
        array = np.asarray(z)
        if array.dtype.kind not in "biuf":  # booleans, integers, unsigned integers, floats
            raise InputError(f"{name} holds values of type {array.dtype}; give real numbers")
        precision = np.float32 if array.dtype == np.float32 else np.float64
        z = torch.from_numpy(array.astype(precision, order="C"))
    if z.ndim != 2 or z.shape[0] < 2 or z.shape[1] < 1:
        raise InputError(f"{name} has shape {tuple(z.shape)}; give (samples, features) with 2 rows or more")
    if not z.isfinite().all():
        first_bad_row = int((~z.isfinite()).nonzero()[0, 0])
        raise InputError(f"{name} has a NaN or an infinity in row {first_bad_row}; drop that row from every space")
    return z if z.dtype in (torch.float32, torch.float64) else z.float()


def as_anchors(anchors: Tensor | np.ndarray | Sequence[int], N: int) -> Tensor:
    """A user's anchors as a tensor of indices into N rows."""
    rows = np.asarray(anchors.cpu() if isinstance(anchors, Tensor) else anchors)
    if rows.ndim != 1 or rows.size == 0 or not _are_integers(rows):
        raise InputError("anchors must be a non-empty list of row indices, such as [0, 17, 42]")
    if rows.min() < 0 or rows.max() >= N:
        raise InputError(f"anchors run from {rows.min()} to {rows.max()}; choose rows from 0 to {N - 1}")
    return torch.from_numpy(rows.astype(np.int64))


def as_windows(past: Tensor | ArrayLike, model: object) -> Tensor:
    """A copy of a user's (N, L, d) windows, in the precision of the model's parameters, or else in float32."""
    windows = torch.as_tensor(past)
    if windows.ndim != 3 or len(windows) == 0:
        raise InputError(f"past has shape {tuple(windows.shape)}; give (N, L, d): windows, steps and channels")
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else iter(())
    precision = next(parameters, torch.zeros(())).dtype
    return windows.detach().to(precision, copy=True)


def as_measured(values: object, N: int, name: str) -> Tensor:
    """What a measurement returned for N windows, as an (N, k) tensor of float32 or float64."""
    if not isinstance(values, Tensor | np.ndarray):
        raise InputError(f"the measurement {name} returns a {type(values).__name__}; return one (N, k) tensor")
    z = torch.as_tensor(values).detach()
    if z.shape[:1] != (N,) or z.numel() == 0 or z.is_complex():
        problem = f"the measurement {name} returns {z.dtype} of shape {tuple(z.shape)} for {N} windows"
        raise InputError(f"{problem}; return a row of real numbers for each window")
    z = z.reshape(N, -1)
    return z if z.dtype == torch.float64 else z.float()


def check_chosen_anchors(rows: np.ndarray, m: int, advice: str) -> None:
    """Refuse the result of a method's rule for anchors, unless it is m whole numbers."""
    if rows.shape != (m,) or not _are_integers(rows):
        raise InputError(f"the anchors have shape {rows.shape} and type {rows.dtype} for m = {m}; {advice}")


def check_embedding(r: Tensor, shape: tuple[int, int], advice: str) -> None:
    """Refuse a method's embedding of finite latents, unless it is finite and has the shape (N, m)."""
    if r.shape != shape:
        raise InputError(f"the method gives {tuple(r.shape)}, not {shape}; {advice}")
    if not r.isfinite().all():
        raise InputError("the method gives NaN or infinity for finite latents; guard its divisions and roots")


def _are_integers(values: np.ndarray) -> bool:
    """Whether the array's type is an integer one, signed or unsigned."""
    return values.dtype.kind in "iu"
