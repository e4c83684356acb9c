"""Many small runs at once on one GPU: each is recorded as a CUDA graph and replayed on a stream of its own.

A training step of these models is thousands of tiny kernels, so launching them costs more than running them.
A graph launches a whole step with one call, and streams let the steps of different runs overlap.
This module shares out the streams. `cuda_lane.py` trains one run on one of them.
"""

import gc
import os
import time
from functools import cache

import torch

from relalign._runtime.fast.cuda_lane import Lane
from relalign._runtime.fast.cuda_rehearsal import is_out_of_memory
from relalign._runtime.fast.cuda_settings import repeatable
from relalign.training import Job, State

MAX_LANES = 32  # torch keeps this many streams
MAX_BYTES = 16 * 2**30  # no further run starts above this, or above 60% of the card
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(MAX_LANES))

Runs = dict[str, tuple[Job, State | None]]  # by key: a job and its last checkpoint
LANES: dict[str, Lane] = {}  # kept from one call to the next, so that a checkpoint costs no new recording


def interleave(work: Runs, seconds: float) -> dict[str, State]:
    """Train for about `seconds`, and return the state of each run that was started.

    A run whose model changes outside its `state_dict` can have no checkpoint, so it goes on to its end.
    Training seeds the global generators, the GPU's too: the caller puts them back.
    """
    try:
        with repeatable():
            _drop_stale_lanes(work)
            return _train(work, seconds)
    except BaseException:
        for key in list(LANES):  # any of them may be halfway through a step
            drop_lane(key)
        raise


def _drop_stale_lanes(work: Runs) -> None:
    """A lane goes on only if its run is asked for again, from the step at which it stopped."""
    for key, lane in list(LANES.items()):
        state = work[key][1] if key in work else None
        if state is None or int(state["step"]) != lane.trainer.step:
            drop_lane(key)


def _train(work: Runs, seconds: float) -> dict[str, State]:
    stop_time = time.monotonic() + seconds
    waiting = [key for key in work if key not in LANES]
    states: dict[str, State] = {}
    room_for_more = has_room()
    time_is_up = False

    while waiting or LANES:
        may_start = not LANES or (room_for_more and len(LANES) < MAX_LANES)
        if waiting and may_start and not time_is_up:
            started = _start_lane(waiting[0], *work[waiting[0]])
            if started:
                waiting.pop(0)
            room_for_more = started and has_room()

        finished = _advance_ready_lanes()
        if finished:
            states |= finished
            room_for_more = has_room()

        time_is_up = time.monotonic() >= stop_time
        if time_is_up and _all_can_checkpoint():
            break

    for key in list(LANES):
        states[key] = LANES[key].state()
        if states[key]["done"]:
            drop_lane(key)
    return states


def _start_lane(key: str, job: Job, state: State | None) -> bool:
    """Returns False if the card has no memory for this run until another has finished."""
    streams_in_use = [lane.stream for lane in LANES.values()]
    free_stream = next(stream for stream in _streams() if stream not in streams_in_use)
    LANES[key] = Lane(job, free_stream)
    try:
        LANES[key].start(state)
    except RuntimeError as error:
        is_alone = len(LANES) == 1
        if is_alone or not is_out_of_memory(error):
            raise
        drop_lane(key)
        return False
    return True


def _advance_ready_lanes() -> dict[str, State]:
    """Give more work to each lane that has run out. Returns the results of those that are done, and drops them."""
    finished = {}
    for key, lane in list(LANES.items()):
        if not lane.ready():
            continue
        if lane.trainer.done:
            finished[key] = lane.state()
            drop_lane(key)
        else:
            lane.advance()
    return finished


def _all_can_checkpoint() -> bool:
    if any(lane.keeps_python_state for lane in LANES.values()):  # known already, whereas looking takes time
        return False
    return all(lane.trainer.done or lane.can_checkpoint() for lane in LANES.values())


def drop_lane(key: str) -> None:
    LANES[key].close()
    del LANES[key]  # only now, so that a lane whose closing is interrupted still holds its stream


@cache
def _streams() -> list[torch.cuda.Stream]:
    """torch hands out its streams in a circle, so only those that are taken in one go are sure to differ."""
    return [torch.cuda.Stream() for _ in range(MAX_LANES)]


def has_room() -> bool:
    """Whether the card has memory for one more run."""
    limit = min(MAX_BYTES, 0.6 * torch.cuda.get_device_properties().total_memory)
    if torch.cuda.memory_reserved() > limit:
        gc.collect()  # a module and its stand-in refer to each other
        torch.cuda.empty_cache()  # gives back the memory of finished runs
    return torch.cuda.memory_reserved() <= limit
