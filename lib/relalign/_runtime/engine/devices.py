"""Which device trains, and how many of them there are. A GPU is chosen only after it has computed something."""

import os
import shutil
import warnings
from functools import cache

import torch

from relalign._runtime.cuda.failures import first_sentence
from relalign._runtime.notices import say_once
from relalign.errors import InputError, check_choice


def choose_device(device: str, remote: bool = False) -> str:
    """Turn "auto", "cpu" or "cuda" into the device that trains. With "cpu", CUDA is left untouched.

    `remote` says that a cluster's workers train, so that "cuda" needs no GPU on this machine.
    """
    check_choice("device", device, ("auto", "cpu", "cuda"))
    if device == "cpu" or (device == "cuda" and remote):
        return device

    problem = gpu_problem()
    if problem is None:
        return "cuda"
    if device == "cuda":
        raise InputError(f"device is cuda, but {problem}; {_remedy(problem)}, or choose from auto, cpu")
    if _seems_to_have_a_gpu():
        say_once(f"Using the CPU, since {problem}; to use the GPU, {_remedy(problem)}")
    return "cpu"


def gpu_problem() -> str | None:
    """Why this process cannot train on a GPU, or None if it can.

    `torch.cuda.is_available()` is not enough: it is also true for a card that torch has no kernels for.
    """
    with warnings.catch_warnings(action="ignore"):  # torch explains an old driver or card in a dozen lines
        available = torch.cuda.is_available()
        if available or _seems_to_have_a_gpu():
            failure = _try_a_kernel()
            if failure is not None:
                return f'torch {torch.__version__} fails on this machine\'s GPU with "{failure}"'
    return None if available else "torch finds no GPU"


def _seems_to_have_a_gpu() -> bool:
    """Whether the user would expect a GPU to train, whether or not torch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.device_count() > 0 or shutil.which("nvidia-smi") is not None


@cache
def _try_a_kernel() -> str | None:
    """The first sentence of the error that a small computation on the GPU raises, or None if there is none."""
    try:
        ones = torch.ones(2, 2, device="cuda")  # a kernel of torch's own
        product = ones @ ones  # and one of cuBLAS
        product.sum().item()  # kernels run in the background, so wait for them
    except Exception as error:  # torch raises several kinds, AssertionError among them
        return first_sentence(error)
    return None


def _remedy(problem: str) -> str:
    """What a user can do about a `gpu_problem`."""
    if "driver" in problem:
        return "update the NVIDIA driver, or install a build of torch for an older CUDA"
    if "no kernel image" in problem:
        return "install a build of torch that supports this card"
    if "not compiled" in problem:
        return "install a build of torch for CUDA"
    if "out of memory" in problem or "ALLOC_FAILED" in problem or "busy" in problem:
        return "name a free card in CUDA_VISIBLE_DEVICES"
    return "check that nvidia-smi lists a card and that CUDA_VISIBLE_DEVICES does not hide it"


def count_devices(device: str) -> int:
    """The number of GPUs for "cuda", and of cores for "cpu"."""
    if device == "cuda":
        return torch.cuda.device_count()
    from dask.system import CPU_COUNT  # respects affinity and a container's quota

    return CPU_COUNT


def gpus_in_use(device: str, remote: bool) -> list[str]:
    """The names of this machine's GPUs, if they are what trains. Asking for a name starts CUDA, which can fail."""
    if device != "cuda" or remote or gpu_problem() is not None:
        return []
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
