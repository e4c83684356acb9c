"""The windows that are cut from trajectories: L past steps for a model to read, and H future steps to forecast.

Shapes: n trajectories of T steps and d channels; N windows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relalign._runtime.seeds import seeded
from relalign.errors import InputError


@dataclass(frozen=True, eq=False)
class Windows:
    """N windows, ordered by trajectory and time. `sample_windows` cuts them.

    Attributes:
        past: (N, L, d).
        future: (N, H, d).
        trial: (N,) the trajectory that each window comes from.
        time: (N,) the step of each window's last observed state.

    Example:
        >>> windows = sample_windows(torch.zeros(2, 5, 1), L=3, H=1)
        >>> windows.trial.tolist(), windows.time.tolist()
        ([0, 0, 1, 1], [2, 3, 2, 3])
    """

    past: Tensor
    future: Tensor
    trial: Tensor
    time: Tensor

    @property
    def state(self) -> Tensor:
        """(N, d): the last observed state, which stands for the "true system"."""
        return self.past[:, -1]


def sample_windows(split: Tensor, L: int, H: int, N: int = 1000, seed: int = 0) -> Windows:
    """Draw N different windows from a split, or all of them if it has fewer.

    Args:
        split: (n, T, d) trajectories, such as `data.test`.
        L: the number of past steps.
        H: the number of future steps.
        N: the number of windows.
        seed: of the draw. With one seed, the windows of a larger N include those of a smaller one.

    Returns:
        The windows.

    Example:
        >>> ramp = torch.arange(5.0).reshape(1, 5, 1)
        >>> windows = sample_windows(ramp, L=3, H=1)
        >>> windows.past[..., 0].tolist(), windows.future[..., 0].tolist()
        ([[0.0, 1.0, 2.0], [1.0, 2.0, 3.0]], [[3.0], [4.0]])
    """
    all_starts = window_starts(split, L + H)
    chosen = np.random.default_rng(seed).permutation(len(all_starts))[:N]
    starts = all_starts[np.sort(chosen)]

    rows = starts[:, None] + torch.arange(L + H)  # (N, L + H)
    states = split.flatten(0, 1)[rows]  # (N, L + H, d)
    T = split.shape[1]
    return Windows(past=states[:, :L], future=states[:, L:], trial=starts // T, time=starts % T + L - 1)


def window_starts(split: Tensor, length: int) -> Tensor:
    """Find every place where a whole window fits inside one trajectory.

    Args:
        split: (n, T, d) trajectories. Short ones end in NaN.
        length: the number of steps in a window, L + H.

    Returns:
        The first row of each window, as indices into the split flattened to (n T, d).

    Example:
        >>> window_starts(torch.zeros(2, 4, 1), length=3)
        tensor([0, 1, 4, 5])
    """
    trajectory_lengths = split.isfinite().all(-1).sum(1, keepdim=True)  # (n, 1)
    fits = torch.arange(split.shape[1]) + length <= trajectory_lengths  # (n, T)
    if not fits.any():
        longest = int(trajectory_lengths.max())
        raise InputError(f"L + H = {length} exceeds a trajectory's {longest} steps; keep L + H <= {longest}")
    return fits.flatten().nonzero()[:, 0]


def draw_anchors(N: int, m: int, seed: int = 0) -> Tensor:
    """Draw m different windows out of N, at random, to serve as anchors.

    Args:
        N: the number of windows.
        m: the number of anchors.
        seed: of the draw. With one seed, the anchors of a larger m begin with those of a smaller one.

    Returns:
        (m,) row indices.

    Example:
        >>> sorted(draw_anchors(N=4, m=4).tolist())
        [0, 1, 2, 3]
    """
    if not 1 <= m <= N:
        raise InputError(f"{m} anchors cannot be drawn from {N} windows; choose from 1 to {N} anchors")
    rng = np.random.default_rng([seed, 1])  # a stream of its own, unrelated to the one that drew the windows
    return torch.from_numpy(rng.permutation(N)[:m])


@torch.no_grad()
def in_batches(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function to many windows, 512 at a time and without gradients, so that little memory is needed.

    The generators are seeded, so that a model that samples as it forecasts gives one answer.

    Args:
        function: such as a model, or its `encode`.
        x: (N, ...) inputs.

    Returns:
        (N, ...): the results, joined.

    Example:
        >>> in_batches(lambda past: past.mean(1), torch.ones(600, 8, 3)).shape
        torch.Size([600, 3])
    """
    with seeded(0):
        return torch.cat([function(batch) for batch in x.split(512)])
