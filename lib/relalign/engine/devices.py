"""Which device trains, and how many of them there are."""

import torch

from relalign.errors import InputError, check_choice


def choose_device(device: str, remote: bool = False) -> str:
    check_choice("device", device, ("auto", "cpu", "cuda"))
    if device == "cuda" and not remote and not torch.cuda.is_available():
        raise InputError("device is cuda, but torch finds no GPU; choose from auto, cpu")
    return ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device


def count_devices(device: str) -> int:
    if device == "cuda":
        return torch.cuda.device_count()
    from dask.system import CPU_COUNT  # respects affinity and a container's quota

    return CPU_COUNT
