"""Training for a slice of time: jobs and their last checkpoints go in, and new checkpoints come out.

Checkpoints, the time limit, dead workers and clusters without a shared disk all rest on this one operation.
"""

import time

import torch

from relalign._runtime.cuda.scheduler import interleave
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.checkpoints import Unfinished
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.seeds import seeded
from relalign._runtime.tensors import Tensors
from relalign.errors import blame
from relalign.training import Job


def train_slice(unfinished: Unfinished, device: str, seconds: float) -> dict[str, Tensors]:
    """Train runs for about `seconds`, and return the new states of those that moved, by their keys."""
    if device == "cuda":
        choose_device("cuda")  # a cluster's worker may have a card that this torch cannot use
        with seeded(0), torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            return interleave(unfinished, seconds)

    states = {}
    with seeded(0), one_thread():
        stop_time = time.monotonic() + seconds
        for key, (job, checkpoint) in unfinished.items():
            with blame(f"training {job.model}"):
                states[key] = _train_until(stop_time, job, checkpoint)
            if time.monotonic() >= stop_time:
                break
    return states


def _train_until(stop_time: float, job: Job, checkpoint: Tensors | None) -> Tensors:
    """Take at least one step or evaluation, and go on until the clock shows `stop_time`."""
    run = ActiveRun(job)
    if checkpoint is not None:
        run.restore(checkpoint)

    may_pause = True
    for _ in run.loop():
        if may_pause and time.monotonic() >= stop_time:
            if run.can_checkpoint():
                break
            may_pause = False
    return run.checkpoint()
