"""Sharing out unfinished runs among the workers, one slice of time after another."""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import cloudpickle

from relalign._runtime.cuda import MAX_LANES
from relalign._runtime.engine import parcels
from relalign._runtime.engine.checkpoints import Unfinished
from relalign._runtime.engine.keys import portable_keys, training_code_hash
from relalign._runtime.engine.slices import train_slice
from relalign._runtime.notices import say_once
from relalign._runtime.tensors import Tensors
from relalign.errors import ResourceError

if TYPE_CHECKING:
    from distributed import Client, Future

Group = list[str]  # the keys of the runs that one worker trains together
Update = tuple[str, Tensors]  # a run's key, and its new state


def train_all(
    unfinished: Unfinished, client: "Client | None", device: str, slice_length: Callable[[], float]
) -> Iterator[Update]:
    """Yield every checkpoint and every result, until all runs are done or `slice_length()` is 0."""
    backlog = _Backlog(unfinished, device)
    if client is None:
        return _train_here(backlog, slice_length)
    return _train_on_workers(backlog, client, slice_length)


class _Backlog:
    """The runs that are not done, and the order in which they start."""

    def __init__(self, unfinished: Unfinished, device: str) -> None:
        self.unfinished = dict(unfinished)
        self.not_started = deque(unfinished)
        self.device = device

    def top_up(self, group: Group, worker_count: int) -> Group:
        """Keep a group's unfinished runs and add new ones: a core takes one run, a GPU enough to stay busy."""
        size = 1
        if self.device == "cuda":
            fair_share = math.ceil(len(self.unfinished) / worker_count)
            size = min(4 * MAX_LANES, fair_share)
        group = [key for key in group if key in self.unfinished]
        while self.not_started and len(group) < size:
            group.append(self.not_started.popleft())
        return group

    def runs_of(self, group: Group) -> Unfinished:
        return {key: self.unfinished[key] for key in group}

    def record(self, states: dict[str, Tensors]) -> None:
        """Note the new checkpoints, and strike off the runs that are done."""
        for key, state in states.items():
            job, _ = self.unfinished[key]
            self.unfinished[key] = (job, state)
            if state["done"]:
                del self.unfinished[key]


def _train_here(backlog: _Backlog, slice_length: Callable[[], float]) -> Iterator[Update]:
    group: Group = []
    while True:
        group = backlog.top_up(group, worker_count=1)
        seconds = slice_length()
        if not group or seconds == 0:
            return
        states = train_slice(backlog.runs_of(group), backlog.device, seconds)
        backlog.record(states)
        yield from states.items()


def _train_on_workers(backlog: _Backlog, client: "Client", slice_length: Callable[[], float]) -> Iterator[Update]:
    jobs = [job for job, _ in backlog.unfinished.values()]
    portable = portable_keys(jobs, training_code_hash(backlog.device))
    portable_by_key = dict(zip(backlog.unfinished, portable, strict=True))

    running: dict[Future, Group] = {}
    returned: list[tuple[Group, str | None]] = []  # groups, each with the worker whose GPU has its graphs
    had_workers = True
    while running or (backlog.unfinished and slice_length() > 0):
        workers_present = len(client.nthreads())
        if had_workers and workers_present == 0:
            print("\nthe cluster has no workers; training goes on as soon as one joins", file=sys.stderr, flush=True)
        had_workers = workers_present > 0

        # Send the groups that have come back out again, and start a new group for each idle worker.
        worker_count = max(1, workers_present)
        idle_count = worker_count - len(running) - len(returned)
        for group, worker in returned + [([], None)] * idle_count:
            group = backlog.top_up(group, worker_count)
            seconds = slice_length()
            if group and seconds > 0:
                expected_keys = [portable_by_key[key] for key in group]
                parcel = parcels.pack(backlog.runs_of(group), expected_keys, backlog.device, seconds)
                running[_submit(client, parcel, worker)] = group

        returned = []
        for future in _wait_for_any(client, list(running)):
            group = running.pop(future)
            first_job, _ = backlog.unfinished[group[0]]
            reply = _read_reply(future, first_job.model)
            backlog.record(reply.states)
            yield from reply.states.items()
            returned.append((group, reply.worker))


def _submit(client: "Client", parcel: bytes, preferred_worker: str | None) -> "Future":
    placement = {}
    if preferred_worker is not None:
        placement = {"workers": [preferred_worker], "allow_other_workers": True}
    with warnings.catch_warnings(action="ignore"):  # Dask remarks on large parcels
        return client.submit(parcels.train_parcel, parcel, pure=False, **placement)


def _wait_for_any(client: "Client", futures: list["Future"]) -> list["Future"]:
    """The futures that have finished. After five seconds it gives up, so that the caller can look for new workers."""
    from distributed import wait

    try:
        with client.as_current():
            return list(wait(futures, timeout=5, return_when="FIRST_COMPLETED").done)
    except TimeoutError:
        return []


def _read_reply(future: "Future", model: str) -> parcels.Reply:
    """Unpack a worker's reply, and pass its warnings and notices on to the user."""
    from distributed import KilledWorker

    try:
        reply = cloudpickle.loads(future.result())
    except KilledWorker:
        raise ResourceError(f"workers keep dying on {model}; give them more memory, or use fewer") from None
    for text in reply.warning_texts:
        warnings.warn(text, stacklevel=1)
    for line in reply.notices:
        say_once(line)
    return reply
