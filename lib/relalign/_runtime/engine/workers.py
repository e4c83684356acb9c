"""Where training happens: in this process, on local Dask workers, or on an existing cluster.

Work goes out as jobs with their last states and comes back, a slice of time later, as new states. So workers
need no disk, and a worker that dies takes one slice with it.
"""

import ctypes
import importlib.util
import io
import logging
import marshal
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from multiprocessing import resource_tracker
from types import CodeType
from typing import Any

import cloudpickle
import torch

from relalign._runtime import syntax
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.engine.keys import job_keys, trainer_key
from relalign._runtime.fast import cuda, make_trainer
from relalign._runtime.notices import held_back, say_once
from relalign._runtime.seeds import global_generators, seeded
from relalign.errors import InputError, ResourceError, blame
from relalign.training import Job, State

Work = dict[str, tuple[Job, State | None]]
Update = tuple[str, State]
_ONE_AT_A_TIME = threading.Lock()  # the threads of one worker would catch each other's warnings
_as_imported = cache(trainer_key)  # a worker's trainer never changes
UNWATCHED = {  # Dask's monitors wake many times a second, and take that time from the cores that train
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


class CannotTravel(Exception):
    """The workers would not run the code that this process has."""


def train_slice(work: Work, device: str, seconds: float) -> dict[str, State]:
    """Advance runs for about `seconds`, and return the states of those that moved."""
    if device == "cuda":
        choose_device("cuda")  # a cluster's worker may have a card that this torch cannot use
        with seeded(0), torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            return dict(cuda.interleave(work, seconds))
    states = {}
    with seeded(0), one_thread():
        stop = time.monotonic() + seconds
        for key, (job, state) in work.items():
            with blame(f"training {job.model}"):
                states[key] = _train_until(stop, job, state)
            if time.monotonic() >= stop:
                break
    return states


def _train_until(stop: float, job: Job, state: State | None) -> State:
    """Do at least one piece of work, and go on until the clock shows `stop`."""
    trainer = make_trainer(job, sealed=True)
    if state is not None:
        trainer.restore(state)
    trainer.advance()
    while not trainer.done and time.monotonic() < stop:
        trainer.advance()

    changed = [] if trainer.done else trainer.unsaved_changes()
    if changed:
        say_once(f"{job.model} trains without checkpoints, since one would lose the changes to its {changed[0]!r}")
        while not trainer.done:
            trainer.advance()
    return trainer.state()


@contextmanager
def one_thread() -> Iterator[None]:
    """Small models gain nothing from threads, and sums then round alike whatever the number of cores."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-1, 2**28)  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD: reuse the memory of the last step,
        libc.mallopt(-3, 2**25)  # which Dask otherwise returns to the system after every operation
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def connect(device: str, workers: int, scheduler: str) -> Iterator[Any]:
    """A Dask client, or None when one local device does all the work."""
    if not scheduler and workers <= 1:
        yield None
        return
    import dask.config
    from distributed import Client, Nanny, Scheduler, SpecCluster

    with ExitStack() as stack:
        if scheduler:
            try:
                client = Client(scheduler, timeout=15, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(f"no Dask scheduler answers at {scheduler}; check the address") from error
        else:
            stack.enter_context(dask.config.set(UNWATCHED))
            local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
            options = local | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(workers)))).split(",")
            environments = [{"CUDA_VISIBLE_DEVICES": gpus[i] if device == "cuda" else ""} for i in range(workers)]
            nannies = {i: {"cls": Nanny, "options": options | {"env": env}} for i, env in enumerate(environments)}
            with _deaf_children():
                cluster = SpecCluster(nannies, {"cls": Scheduler, "options": local}, silence_logs=logging.CRITICAL)
                stack.enter_context(cluster)
            client = Client(cluster, set_as_default=False)
        yield stack.enter_context(client)


@contextmanager
def _deaf_children() -> Iterator[None]:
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


def train_all(work: Work, client: Any, device: str, slice_length: Callable[[], float]) -> Iterator[Update]:
    """Yield every checkpoint and every result, until all runs are done or `slice_length()` is 0."""
    work = dict(work)
    queue = deque(work)

    def take(group: list[str], slots: int) -> list[str]:
        """Keep a group's unfinished runs and top it up: a core takes one run, a GPU enough to stay busy."""
        group = [key for key in group if key in work]
        size = min(4 * cuda.MAX_LANES, -(-len(work) // slots)) if device == "cuda" else 1
        return group + [queue.popleft() for _ in range(min(len(queue), size - len(group)))]

    def collect(states: dict[str, State]) -> Iterator[Update]:
        for key, state in states.items():
            work[key] = work[key][0], state
            if state["done"]:
                del work[key]
            yield key, state

    if client is None:
        group: list[str] = []
        while (group := take(group, 1)) and (seconds := slice_length()):
            yield from collect(train_slice({key: work[key] for key in group}, device, seconds))
        return

    from distributed import KilledWorker, wait

    staffed = True
    running: dict[Any, list[str]] = {}
    returned: list[tuple[list[str], str | None]] = []  # groups, and the worker whose GPU has them recorded
    while running or (work and slice_length()):
        if not (present := len(client.nthreads())) and staffed:
            print("\nthe cluster has no workers; training goes on as soon as one joins", file=sys.stderr, flush=True)
        slots, staffed = max(1, present), bool(present)
        for group, worker in returned + [([], None)] * (slots - len(running) - len(returned)):
            if (group := take(group, slots)) and (seconds := slice_length()):
                parcel = _parcel({key: work[key] for key in group}, device, seconds)
                place = {"workers": [worker], "allow_other_workers": True} if worker else {}
                with warnings.catch_warnings(action="ignore"):  # Dask remarks on large parcels
                    running[client.submit(_on_worker, parcel, pure=False, **place)] = group
        returned = []
        with client.as_current(), suppress(TimeoutError):  # look for new workers now and then
            for future in wait(list(running), timeout=5, return_when="FIRST_COMPLETED").done:
                try:
                    worker, states, messages, notices = cloudpickle.loads(future.result())
                except KilledWorker:
                    model = work[running[future][0]][0].model
                    raise ResourceError(f"workers keep dying on {model}; give them more memory, or use fewer") from None
                for message in messages:
                    warnings.warn(message, stacklevel=1)
                for line in notices:
                    say_once(line)
                yield from collect(states)
                returned.append((running.pop(future), worker))


class _Packer(cloudpickle.Pickler):
    """Pickles jobs so that they have the same key and the same random draws on a worker as here."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # a worker has no source for the code of a cell
            return _unpack_code, (marshal.dumps(value), syntax.outline_of_code(value))
        # After `from random import random`, a loss holds the global generator itself. No seed would reach a copy.
        for library, generator in global_generators().items():
            if value is generator:
                return _global_generator, (library,)
        return super().reducer_override(value)


def _unpack_code(packed: bytes, outline: str) -> CodeType:
    code = marshal.loads(packed)
    syntax.KNOWN_OUTLINES[code.co_filename, code] = outline
    return code


def _global_generator(library: str) -> object:
    return global_generators()[library]


def _parcel(work: Work, device: str, seconds: float) -> bytes:
    try:
        parcel = io.BytesIO()
        _Packer(parcel).dump((work, device, seconds))
        return parcel.getvalue()
    except (TypeError, AttributeError, RuntimeError, pickle.PickleError) as error:
        raise CannotTravel(f"a definition cannot be sent to the workers ({error})") from error


@cache
def _give_dask_its_own_generator() -> None:
    """A worker's other threads draw from `random` for every heartbeat, which would shift the draws of a seeded run."""
    spec: Any = importlib.util.find_spec("random")
    second_random = importlib.util.module_from_spec(spec)  # another copy of the module has another generator
    spec.loader.exec_module(second_random)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("dask", "distributed", "tornado") and vars(module).get("random") is random:
            vars(module)["random"] = second_random


def _on_worker(parcel: bytes) -> bytes:
    """A run is stored under its key, so the code that arrives here must have that very key."""
    from distributed import get_worker

    _give_dask_its_own_generator()
    with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught, held_back() as notices:
        try:
            work, device, seconds = cloudpickle.loads(parcel)
        except (ImportError, AttributeError) as error:
            raise CannotTravel(f"a worker cannot load a definition ({error})") from None
        if job_keys([job for job, _ in work.values()], device, _as_imported) != list(work):
            raise CannotTravel("the code in this process differs from what the workers import")
        states = train_slice(work, device, seconds)
    return cloudpickle.dumps((get_worker().address, states, [str(w.message) for w in caught], notices))
