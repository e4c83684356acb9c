"""Sharing out the streams of one GPU among runs, and keeping each of them busy."""

import gc
import time
from functools import cache

import torch

from relalign._runtime.cuda import MAX_LANES
from relalign._runtime.cuda.failures import is_out_of_memory
from relalign._runtime.cuda.lane import Lane
from relalign._runtime.cuda.settings import repeatable
from relalign._runtime.engine.checkpoints import Unfinished
from relalign._runtime.tensors import Tensors
from relalign.training import Job

MAX_BYTES = 16 * 2**30  # no further run starts above this, or above 60% of the card

# By the key of their run. They are kept from one call to the next, so that a checkpoint costs no new recording.
OPEN_LANES: dict[str, Lane] = {}


def interleave(unfinished: Unfinished, seconds: float) -> dict[str, Tensors]:
    """Train for about `seconds`, and return the state of each run that was started.

    A run whose model changes outside its `state_dict` can have no checkpoint, so it goes on to its end.
    Training seeds the global generators, the GPU's too: the caller puts them back.
    """
    try:
        with repeatable():
            _drop_stale_lanes(unfinished)
            return _train(unfinished, seconds)
    except BaseException:
        for key in list(OPEN_LANES):  # any of them may be halfway through a step
            drop_lane(key)
        raise


def _drop_stale_lanes(unfinished: Unfinished) -> None:
    """A lane goes on only if its run is asked for again, from the step at which it stopped."""
    for key, lane in list(OPEN_LANES.items()):
        _, checkpoint = unfinished.get(key, (None, None))
        if checkpoint is None or int(checkpoint["step"]) != lane.run.state.step:
            drop_lane(key)


def _train(unfinished: Unfinished, seconds: float) -> dict[str, Tensors]:
    """Start runs as lanes come free, and feed the lanes in turn, until the time is up and all can be paused."""
    stop_time = time.monotonic() + seconds
    waiting = [key for key in unfinished if key not in OPEN_LANES]
    states: dict[str, Tensors] = {}
    room_for_more = has_room()
    time_is_up = False

    while waiting or OPEN_LANES:
        may_start = not OPEN_LANES or (room_for_more and len(OPEN_LANES) < MAX_LANES)
        if waiting and may_start and not time_is_up:
            started = _start_lane(waiting[0], *unfinished[waiting[0]])
            if started:
                waiting.pop(0)
            room_for_more = started and has_room()

        finished = _feed_ready_lanes()
        if finished:
            states |= finished
            room_for_more = has_room()

        time_is_up = time.monotonic() >= stop_time
        if time_is_up and _all_can_checkpoint():
            break

    for key in list(OPEN_LANES):
        states[key] = OPEN_LANES[key].checkpoint()
        if states[key]["done"]:
            drop_lane(key)
    return states


def _start_lane(key: str, job: Job, checkpoint: Tensors | None) -> bool:
    """Returns False if the card has no memory for this run until another has finished."""
    streams_in_use = [lane.stream for lane in OPEN_LANES.values()]
    free_stream = next(stream for stream in _streams() if stream not in streams_in_use)
    OPEN_LANES[key] = Lane(job, free_stream)
    try:
        OPEN_LANES[key].start(checkpoint)
    except RuntimeError as error:
        is_alone = len(OPEN_LANES) == 1
        if is_alone or not is_out_of_memory(error):
            raise
        drop_lane(key)
        return False
    return True


def _feed_ready_lanes() -> dict[str, Tensors]:
    """Give more work to each lane that has run out. Returns the results of those that are done, and drops them."""
    finished = {}
    for key, lane in list(OPEN_LANES.items()):
        if not lane.ready():
            continue
        if lane.run.state.done:
            finished[key] = lane.checkpoint()
            drop_lane(key)
        else:
            lane.launch()
    return finished


def _all_can_checkpoint() -> bool:
    if any(lane.keeps_python_state for lane in OPEN_LANES.values()):  # known already, whereas looking takes time
        return False
    return all(lane.run.state.done or lane.can_checkpoint() for lane in OPEN_LANES.values())


def drop_lane(key: str) -> None:
    """Close a run's lane, and free its stream."""
    OPEN_LANES[key].close()
    del OPEN_LANES[key]  # only now, so that a lane whose closing is interrupted still holds its stream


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
