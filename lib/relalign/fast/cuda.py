"""Many small runs at once on one GPU: each is recorded as a CUDA graph and replayed on a stream of its own.

A training step of these models is thousands of tiny kernels, so launching them costs more than running them.
A graph launches a whole step with one call, and streams let the steps of different runs overlap.
"""

import gc
import os
import random
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from relalign.fast import make_trainer
from relalign.fingerprint import fingerprint
from relalign.training import Job, State, Trainer

MAX_LANES = 32  # torch keeps this many streams
MAX_QUEUED = 32  # steps in flight on one stream
MAX_BYTES = 16 * 2**30  # no further run starts above this, or above 60% of the card
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(MAX_LANES))


@contextmanager
def repeatable() -> Iterator[None]:
    """Full float32 for every family, and no kernel whose sums depend on timing. The user's settings come back after.

    By default cuDNN runs GRUs in TF32, and the backward pass of memory-efficient attention does not repeat.
    """
    cudnn = torch.backends.cudnn
    backends: list[Any] = [cudnn.rnn, cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    settings: list[tuple] = [(backend, "fp32_precision", "ieee") for backend in backends]
    settings += [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    with ExitStack() as undo, sdpa_kernel(SDPBackend.MATH):
        for owner, name, _ in settings:
            undo.callback(setattr, owner, name, getattr(owner, name))
        # torch's older switches must agree with `fp32_precision`; they cannot be read once a user has set that alone
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for owner, name, value in settings:
            setattr(owner, name, value)
        yield


class Lane:
    """One trainer on one stream, with a random generator of its own, so that neighbours cannot affect it."""

    def __init__(self, job: Job, state: State | None, slot: int) -> None:
        self.slot, self.stream, self.event = slot, _stream(slot), torch.cuda.Event()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.evaluating = False
        with torch.cuda.stream(self.stream):
            self.trainer = make_trainer(job, "cuda")
            if not self.trainer.closed_form:
                warnings.filterwarnings("ignore", ".*capturable=True")  # Adam remarks on every unrecorded step
                fresh = self.trainer.state()
                self._record()
                self.trainer.restore(fresh)  # the warm-up steps changed the weights
            if state is not None:
                self.trainer.restore(state)

    def _record(self) -> None:
        trainer, default = self.trainer, self.trainer.generator()
        shared, self.generator = default.graphsafe_get_state(), default.clone_state()
        trainer.load_batch()
        for _ in range(3):
            trainer.update()
        trainer.evaluate()
        if not (reason := _why_not_recordable(trainer)):
            trainer.model.zero_grad()
            self.stream.synchronize()
            default.graphsafe_set_state(self.generator)
            try:
                update, _ = _capture(trainer.update)
                evaluate, self.outputs = _capture(trainer.evaluate, update.pool())
                self.graphs = [update, evaluate]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                reason = str(error).splitlines()[0]
            finally:
                default.graphsafe_set_state(shared)
        if reason:
            trainer.model.train()
            warnings.warn(f"{trainer.job.model} trains eagerly, without CUDA graphs: {reason}", stacklevel=1)

    def ready(self) -> bool:
        return self.event.query()

    def advance(self) -> None:
        """Launch the next piece of work without waiting for it. Call this only when `ready`."""
        trainer = self.trainer
        with torch.cuda.stream(self.stream):
            if not self.graphs:
                trainer.advance()
            elif self.evaluating:
                trainer.log(*self.outputs)
                self.evaluating = False
            elif trainer.evaluation_due:
                self.generator.manual_seed(trainer.noise_seed)
                self.graphs[1].replay()
                self.evaluating = True
            else:
                while not trainer.evaluation_due:  # enough work to last while other lanes are set up
                    trainer.load_batch()
                    self.generator.manual_seed(trainer.noise_seed)
                    self.graphs[0].replay()
                    trainer.step += 1
                    if trainer.step % MAX_QUEUED == 0:
                        break
            self.event.record()

    def state(self) -> State:
        with torch.cuda.stream(self.stream):
            if self.evaluating:
                self.advance()  # waits for the evaluation in flight, and logs it
            return self.trainer.state()


@cache
def _stream(slot: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(work: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return graph, work()
    finally:
        graph.capture_end()


def _why_not_recordable(trainer: Trainer) -> str:
    """Asked beforehand, since a failed capture can spoil its stream, and a graph freezes the host's choices."""

    def host_randomness() -> str:
        return fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])

    before = host_randomness()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.update()
        trainer.evaluate()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"it reads a value back from the GPU ({str(error).splitlines()[0]})"
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "" if host_randomness() == before else "it draws random numbers on the CPU"


def has_room() -> bool:
    limit = min(MAX_BYTES, 0.6 * torch.cuda.get_device_properties().total_memory)
    if torch.cuda.memory_reserved() > limit:
        gc.collect()  # a module and its stand-in refer to each other
        torch.cuda.empty_cache()  # releases the graphs of finished runs
    return torch.cuda.memory_reserved() <= limit


LANES: dict[str, Lane] = {}  # kept from one call to the next, so that a checkpoint costs no new recording


@repeatable()
def interleave(work: dict[str, tuple[Job, State | None]], seconds: float) -> dict[str, State]:
    """Train for about `seconds`, and return the state of each run that was started. A finished run frees its lane."""
    for key in list(LANES):
        state = work[key][1] if key in work else None
        if state is None or int(state["step"]) != LANES[key].trainer.step:
            LANES.pop(key).stream.synchronize()
    waiting, stop = [key for key in work if key not in LANES], time.monotonic() + seconds
    full, states = not has_room(), {}
    while waiting or LANES:
        if waiting and (not LANES or (not full and len(LANES) < MAX_LANES)):
            slot = min(set(range(MAX_LANES)) - {lane.slot for lane in LANES.values()})
            try:
                LANES[waiting[0]] = Lane(*work[waiting[0]], slot)
                waiting.pop(0)
                full = not has_room()
            except torch.OutOfMemoryError:
                if not LANES:
                    raise
                full = True
        for key in [key for key, lane in LANES.items() if lane.ready()]:
            if LANES[key].trainer.done:
                states[key] = LANES.pop(key).state()
                full = not has_room()
            else:
                LANES[key].advance()
        if time.monotonic() > stop:
            break
    states |= {key: lane.state() for key, lane in LANES.items()}
    for key in [key for key, lane in LANES.items() if lane.trainer.done]:
        del LANES[key]
    return states
