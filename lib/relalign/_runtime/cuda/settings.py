"""The switches of torch under which a GPU trains. The user's own settings come back afterwards."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def repeatable() -> Iterator[None]:
    """Full float32 for every family, and no kernel whose sums depend on timing.

    By default cuDNN runs GRUs in TF32, and the backward pass of memory-efficient attention does not repeat.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    settings = [
        (cudnn.rnn, "fp32_precision", "ieee"),
        (cudnn.conv, "fp32_precision", "ieee"),
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.mkldnn.matmul, "fp32_precision", "ieee"),
        (cudnn, "deterministic", True),
        (cudnn, "benchmark", False),
    ]
    with ExitStack() as undo, sdpa_kernel(SDPBackend.MATH):
        for owner, name, _ in settings:
            undo.callback(setattr, owner, name, getattr(owner, name))

        # torch's older switches must agree with `fp32_precision`. They cannot be read once a user has set that alone.
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")

        for owner, name, value in settings:
            setattr(owner, name, value)

        # An optimiser that can be recorded remarks on steps that are not, and every run begins with such steps.
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*capturable=True")
        yield


@contextmanager
def cudnn_allowed(allowed: bool) -> Iterator[None]:
    """Turn cuDNN off for a block, unless it is allowed. `torch.backends.cudnn.flags` would reset other switches too."""
    was_enabled = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = was_enabled and allowed
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextmanager
def no_waiting() -> Iterator[None]:
    """Make torch raise a RuntimeError where it would wait for the GPU, as in `tensor.item()`."""
    mode_before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch says that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode_before)
