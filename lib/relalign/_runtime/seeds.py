"""One seed for all three global random generators: torch's, NumPy's and Python's.

A user's model, loss or system may draw from any of them. They belong to the whole process, so only one thread at a
time may be inside `seeded`.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_GENERATORS_IN_USE = threading.RLock()


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the three generators of the CPU, and the generator of `device`.

    Call this inside `seeded`, which gives the CPU's generators their earlier states back.
    """
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)  # NumPy takes no larger seed
    random.seed(seed)
    if device is not None:
        generator_of(device).manual_seed(seed)


def generator_of(device: torch.device) -> torch.Generator:
    """The generator from which torch draws on a device."""
    if device.type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block with the three generators seeded. Afterwards they go on as if the block had never run.

    >>> with seeded(0):
    ...     first = random.random(), np.random.rand(), torch.rand(1)
    >>> with seeded(0):
    ...     again = random.random(), np.random.rand(), torch.rand(1)
    >>> first == again
    True
    """
    with _GENERATORS_IN_USE:
        torch_state = torch.get_rng_state()
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        try:
            seed_all(seed)
            yield
        finally:
            torch.set_rng_state(torch_state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def global_generators() -> dict[str, object]:
    """The objects behind `torch.rand`, `np.random.rand` and `random.random`, by the name of their library."""
    return {
        "torch": torch.default_generator,
        "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
        "random": random.seed.__self__,  # type: ignore[attr-defined]
    }
