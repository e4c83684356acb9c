"""Data sets of trajectories, and the windows cut from them.

Shapes: n trajectories of T steps and d channels; N windows of L past and H future steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relalign._runtime.seeds import seeded
from relalign.errors import InputError


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three z-scored (n, T, d) splits. Trajectories shorter than T end in NaN, which no window touches."""

    name: str
    train: Tensor
    val: Tensor
    test: Tensor
    mean: Tensor
    std: Tensor
    dt: float
    note: str = ""  # for a recording: what was read and how it was split
    remainder: Tensor | float = 0.0  # what float32 rounds off the mean; it matters for data far from 0
    recorded: bool = False
    delays: int = 1  # how many successive states stand for the true one
    differenced: bool = False  # whether each state is the change from one row of a recording to the next

    @property
    def d(self) -> int:
        return self.train.shape[-1]


def make_dataset(
    name: str,
    train: Sequence[np.ndarray],
    val: Sequence[np.ndarray],
    test: Sequence[np.ndarray],
    dt: float,
    channels: Sequence[str] | None = None,
) -> Dataset:
    """Z-score three lists of (T, d) trajectories with the statistics of the training list alone."""
    states = np.concatenate(list(train)).astype(np.float64)
    mean, std = states.mean(0), states.std(0)
    if (constant := np.flatnonzero(np.ptp(states, axis=0) == 0)).size:
        names = ", ".join(repr(channels[j]) if channels else str(j + 1) for j in constant[:20])
        which = (
            f"channels {names}{' and more' * (constant.size > 20)} are" if constant.size > 1 else f"channel {names} is"
        )
        raise InputError(f"{name}: {which} constant in the training data; choose the others with columns=[...]")

    def scale(split: Sequence[np.ndarray]) -> Tensor:
        scaled = [torch.tensor((x - mean) / std, dtype=torch.float32) for x in split]
        return pad_sequence(scaled, batch_first=True, padding_value=torch.nan)

    centre, spread = (torch.tensor(s, dtype=torch.float32) for s in (mean, std))
    remainder = torch.tensor(mean) - centre
    return Dataset(name, scale(train), scale(val), scale(test), centre, spread, dt, remainder=remainder)


@dataclass(frozen=True, eq=False)
class Windows:
    """N windows, ordered by trajectory and time."""

    past: Tensor  # (N, L, d)
    future: Tensor  # (N, H, d)
    trial: Tensor  # (N,) the trajectory that each window comes from
    time: Tensor  # (N,) the step of its last observed state

    @property
    def state(self) -> Tensor:
        """(N, d): the last observed state, which stands for the "true system"."""
        return self.past[:, -1]


def window_starts(split: Tensor, length: int) -> Tensor:
    """The first row of every whole window, as indices into the flattened (n T, d) split."""
    steps = split.isfinite().all(-1).sum(1, keepdim=True)
    starts = (torch.arange(split.shape[1]) + length <= steps).flatten().nonzero()[:, 0]
    if not len(starts):
        longest = int(steps.max())
        raise InputError(f"L + H = {length} exceeds a trajectory's {longest} steps; keep L + H <= {longest}")
    return starts


def sample_windows(split: Tensor, L: int, H: int, N: int = 1000, seed: int = 0) -> Windows:
    """N different windows, or all if there are fewer. With one seed, a larger N includes a smaller N's."""
    starts = window_starts(split, L + H)
    starts = starts[np.sort(np.random.default_rng(seed).permutation(len(starts))[:N])]
    x = split.flatten(0, 1)[starts[:, None] + torch.arange(L + H)]
    T = split.shape[1]
    return Windows(x[:, :L], x[:, L:], starts // T, starts % T + L - 1)


def draw_anchors(N: int, m: int, seed: int = 0) -> Tensor:
    """m different row indices out of N."""
    if not 1 <= m <= N:
        raise InputError(f"{m} anchors cannot be drawn from {N} windows; choose from 1 to {N} anchors")
    return torch.from_numpy(np.random.default_rng([seed, 1]).permutation(N)[:m])


@torch.no_grad()
def in_batches(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` without gradients, 128 rows at a time. It is seeded, for models that sample as they forecast."""
    with seeded(0):
        return torch.cat([function(batch) for batch in x.split(128)])
