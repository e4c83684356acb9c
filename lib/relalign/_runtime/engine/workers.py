"""Where training happens: on one thread of this process, on local Dask workers, or on an existing cluster."""

import ctypes
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING

import torch

from relalign._runtime.forking import can_fork
from relalign.errors import InputError

if TYPE_CHECKING:  # Dask is slow to import, and one core or one GPU does without it
    from distributed import Client, SpecCluster

QUIET_MONITORS = {  # Dask's monitors wake many times a second, and take that time from the cores that train
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}
# Workers are forked from a process that has imported these. It outlives the cluster, so the next one starts at once.
WORKER_MODULES = ["distributed", "relalign._runtime.engine.parcels", "relalign._runtime.fast.step"]
M_TRIM_THRESHOLD = -1  # the numbers of two options of glibc's `mallopt`
M_MMAP_THRESHOLD = -3


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one thread. Small models gain nothing from more, and sums then round alike on any machine."""
    _keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _keep_freed_memory() -> None:
    """Let a step reuse the memory of the last one. Dask's settings would return it to the system each time."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)


@contextmanager
def connect(device: str, workers: int, scheduler: str) -> Iterator["Client | None"]:
    """A Dask client, or None when one local device does all the work."""
    if not scheduler and workers <= 1:
        yield None
        return
    import dask.config
    from distributed import Client
    from distributed.utils import get_mp_context

    with ExitStack() as stack:
        if scheduler:
            try:
                client = stack.enter_context(Client(scheduler, timeout=15, set_as_default=False))
            except (OSError, ValueError) as error:
                raise InputError(f"no Dask scheduler answers at {scheduler}; check the address") from error
        else:
            stack.enter_context(dask.config.set(QUIET_MONITORS))
            if device == "cpu" and can_fork():
                stack.enter_context(dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}))
                get_mp_context().set_forkserver_preload(WORKER_MODULES)
            with _stop_button_postponed(), _children_ignore_the_stop_button():
                cluster = stack.enter_context(_local_cluster(device, workers))
                client = stack.enter_context(Client(cluster, set_as_default=False))
        yield client


def _local_cluster(device: str, workers: int) -> "SpecCluster":
    """One process with one thread for each core or GPU. All listen on this machine only."""
    from distributed import Nanny, Scheduler, SpecCluster

    local_only = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    worker_options = local_only | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    all_gpus = ",".join(str(number) for number in range(workers))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")

    nannies = {}
    for number in range(workers):
        environment = {"CUDA_VISIBLE_DEVICES": gpus[number] if device == "cuda" else ""}
        nannies[number] = {"cls": Nanny, "options": worker_options | {"env": environment}}
    return SpecCluster(nannies, {"cls": Scheduler, "options": local_only}, silence_logs=logging.CRITICAL)


@contextmanager
def _stop_button_postponed() -> Iterator[None]:
    """Act on the stop button only after the block. A cluster that is half started cannot be closed cleanly."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    presses = []
    signal.signal(signal.SIGINT, lambda number, frame: presses.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if presses:
        handler(signal.SIGINT, None)


@contextmanager
def _children_ignore_the_stop_button() -> Iterator[None]:
    """The stop button signals the kernel's whole group. Workers started here ignore it, and are ended by the kernel."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # its first start would lift the mask
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
