"""What a study's record says of the code and the machine that made it."""

import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

import psutil

from relalign._runtime import notebooks
from relalign._runtime.engine.devices import count_devices, gpus_in_use

LIBRARIES = ("relalign", "torch", "torchdiffeq", "numpy", "scipy", "pandas", "matplotlib", "distributed")


def machine_record(device: str, on_cluster: bool) -> dict[str, object]:
    hardware = {
        "device": device,
        "on_cluster": on_cluster,
        "cpu": _processor(),
        "cores": count_devices("cpu"),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": gpus_in_use(device, remote=on_cluster),
        "os": platform.system(),
    }
    return {
        "commit": commit(),
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        "hardware": hardware,
    }


@cache
def commit() -> str | None:
    """The commit of a checkout, marked "-dirty" if it has uncommitted changes."""
    if notebooks.CHECKOUT is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=notebooks.CHECKOUT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
