"""Recognising the errors that torch raises on a GPU, and wording them for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from relalign.errors import blame
from relalign.training import Job

MIXED_DEVICES = (  # how torch words the error, in lower case
    "same device",
    "expected a 'cuda' device type",
    "device type tensor to numpy",
    "and weight type (torch.",
    "indices should be either on cpu",
)
DEVICE_ADVICE = (
    "give each new tensor a device=, as in torch.randn(shape, device=past.device), "
    "keep constants in register_buffer, or train on the cpu"
)


@contextmanager
def explaining_errors(job: Job) -> Iterator[None]:
    """Turn an error in a job into one line that names its place, and the fix if it mixes CPU and GPU tensors."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):  # the scheduler may be able to wait for memory
            raise
        mixes_devices = any(words in str(error).lower() for words in MIXED_DEVICES)
        with blame(f"training {job.model} on a GPU", DEVICE_ADVICE if mixes_devices else ""):
            raise


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error depends on what else the card is doing, so it must not decide how a job trains."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "ALLOC" in str(error)


def first_sentence(error: BaseException) -> str:
    """The start of an error's message, for which torch often takes a dozen lines."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0] or type(error).__name__
