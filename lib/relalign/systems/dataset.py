"""A data set: trajectories for training, validation and testing. Shapes: n trajectories of T steps and d channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relalign.errors import InputError

MOST_NAMED_CHANNELS = 20  # in one message


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three z-scored splits of trajectories. `make_dataset` builds one.

    A trajectory that is shorter than the longest of its split ends in NaN, which no window touches.

    Attributes:
        name: what tables and figures call it.
        train: (n, T, d), in float32.
        val: likewise, for validation.
        test: likewise, for testing.
        mean: (d,) that of the training states, before they were z-scored.
        std: (d,) their standard deviation.
        dt: the time between two steps.
        note: for a recording, what was read and how it was split.
        remainder: what float32 rounds off the mean. It matters for data far from 0.
        recorded: whether it is a user's recording, and not one of the systems.
        delays: how many successive states stand for the true state.
        differenced: whether each state is the change from one row of a recording to the next.

    Example:
        >>> trajectory = np.array([[1.0], [5.0]])
        >>> data = make_dataset("steps", [trajectory], [trajectory], [trajectory], dt=1.0)
        >>> (data.train * data.std + data.mean).flatten()  # back in the original units
        tensor([1., 5.])
    """

    name: str
    train: Tensor
    val: Tensor
    test: Tensor
    mean: Tensor
    std: Tensor
    dt: float
    note: str = ""
    remainder: Tensor | float = 0.0
    recorded: bool = False
    delays: int = 1
    differenced: bool = False

    @property
    def d(self) -> int:
        """The number of channels."""
        return self.train.shape[-1]


def make_dataset(
    name: str,
    train: Sequence[np.ndarray],
    val: Sequence[np.ndarray],
    test: Sequence[np.ndarray],
    dt: float,
    channels: Sequence[str] | None = None,
) -> Dataset:
    """Z-score three lists of trajectories, with the mean and standard deviation of the training list alone.

    Args:
        name: what tables and figures call the data set.
        train: (T, d) trajectories, whose lengths may differ.
        val: likewise, for validation.
        test: likewise, for testing.
        dt: the time between two steps.
        channels: the names of the d channels, for messages.

    Returns:
        The data set.

    Example:
        >>> trajectory = np.array([[1.0], [5.0]])
        >>> data = make_dataset("steps", [trajectory], [trajectory], [trajectory + 2], dt=1.0)
        >>> data.train.flatten(), data.test.flatten()
        (tensor([-1.,  1.]), tensor([0., 2.]))
    """
    states = np.concatenate(list(train)).astype(np.float64)
    _check_channels_vary(name, states, channels)
    mean = states.mean(0)
    std = states.std(0)

    def zscored(split: Sequence[np.ndarray]) -> Tensor:
        trajectories = [torch.tensor((x - mean) / std, dtype=torch.float32) for x in split]
        return pad_sequence(trajectories, batch_first=True, padding_value=torch.nan)

    rounded_mean = torch.tensor(mean, dtype=torch.float32)
    return Dataset(
        name,
        train=zscored(train),
        val=zscored(val),
        test=zscored(test),
        mean=rounded_mean,
        std=torch.tensor(std, dtype=torch.float32),
        dt=dt,
        remainder=torch.tensor(mean) - rounded_mean,
    )


def with_splits(data: Dataset, change: Callable[[Tensor], Tensor]) -> Dataset:
    """A variant of a data set, in which one function has changed the training, validation and test trajectories.

    Args:
        data: the original.
        change: takes and returns the z-scored (n, T, d) trajectories of one split.

    Returns:
        The variant. It keeps the name and the scaling of the original.

    Example:
        >>> from relalign import load_system
        >>> with_splits(load_system("hopf"), lambda x: x[:, :40]).test.shape[1]
        40
    """
    return replace(data, train=change(data.train), val=change(data.val), test=change(data.test))


def _check_channels_vary(name: str, states: np.ndarray, channels: Sequence[str] | None) -> None:
    """Refuse (N, d) training states with a constant channel, which cannot be z-scored."""
    constant = np.flatnonzero(np.ptp(states, axis=0) == 0).tolist()
    if not constant:
        return
    labels = [repr(channels[j]) if channels else str(j + 1) for j in constant]
    listed = ", ".join(labels[:MOST_NAMED_CHANNELS])
    if len(labels) > MOST_NAMED_CHANNELS:
        listed += " and more"
    subject = f"channel {listed} is" if len(labels) == 1 else f"channels {listed} are"
    raise InputError(f"{name}: {subject} constant in the training data; choose the others with columns=[...]")
