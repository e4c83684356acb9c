"""The bookkeeping of `grid.train`: reuse what is stored, train the rest, and save progress as it comes."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from relalign._runtime.engine import run_files, store
from relalign._runtime.engine.checkpoints import Unfinished
from relalign._runtime.engine.devices import count_devices
from relalign._runtime.engine.keys import job_keys, job_settings
from relalign._runtime.engine.parcels import CannotTravel
from relalign._runtime.engine.progress import ProgressBar
from relalign._runtime.engine.scheduling import train_all
from relalign._runtime.engine.workers import connect
from relalign._runtime.tensors import Tensors
from relalign.errors import InputError, Interrupted, TimeLimit, enough_memory
from relalign.training import Job


class JobQueue:
    """Jobs by their keys, with the latest state of each. Equal jobs have one key, and train once.

    `score` gives a finished run's alignment at each epoch, which its file holds too.
    """

    def __init__(
        self, jobs: list[Job], folder: Path | None, device: str, score: Callable[[Job, Tensors, str], np.ndarray]
    ) -> None:
        self.folder = Path(folder) if folder else None
        self.device = device
        self.score = score
        self.keys = job_keys(jobs, device)
        self.jobs = dict(zip(self.keys, jobs, strict=True))
        self.states: dict[str, Tensors] = {}
        if self.folder is not None:
            for key in self.jobs:
                state = store.load(self.folder, key)
                if state is not None:
                    self.states[key] = state

    def unfinished(self) -> Unfinished:
        """The jobs that are not done, each with its last checkpoint."""
        runs = {}
        for key, job in self.jobs.items():
            state = self.states.get(key)
            if state is None or not state["done"]:
                runs[key] = (job, state)
        return runs

    def train(self, bar: ProgressBar, workers: int, scheduler: str, checkpoint_seconds: float) -> None:
        """Finish every job, or raise an error that says how far training has come."""
        slice_length = partial(_slice_length, checkpoint_seconds)
        try:
            with enough_memory("lower batch, L, width or workers"):
                try:
                    self._train_on(self._worker_count(workers), scheduler, slice_length, bar)
                except CannotTravel as error:
                    if scheduler:
                        raise InputError(f"{error}; give the workers this environment and its files") from None
                    print(f"{error}, so this process trains alone", file=sys.stderr)
                    self._train_on(1, "", slice_length, bar)
        except KeyboardInterrupt:
            kept = "progress is kept, and running the cell again resumes"
            if self.folder is None:
                kept = "nothing is kept without a study"
            runs_left = f"{len(self.unfinished())} of {len(self.jobs)} runs to go"
            raise Interrupted(f"{bar.label} stopped with {runs_left}; {kept}") from None

        finished_count = len(self.jobs) - len(self.unfinished())
        if finished_count < len(self.jobs):
            raise TimeLimit(f"{bar.label}: {finished_count} of {len(self.jobs)} runs are finished")

    def _worker_count(self, requested: int) -> int:
        """0 asks for all. A core can serve several workers, but a GPU only one."""
        available = count_devices(self.device)
        if requested == 0:
            return available
        if self.device == "cuda":
            return min(requested, available)
        return requested

    def _train_on(self, workers: int, scheduler: str, slice_length: Callable[[], float], bar: ProgressBar) -> None:
        unfinished = self.unfinished()
        if not unfinished or slice_length() == 0:
            return
        bar.start(total=len(self.jobs), finished=len(self.jobs) - len(unfinished))
        with connect(self.device, min(workers, len(unfinished)), scheduler) as client:
            for key, state in train_all(unfinished, client, self.device, slice_length):
                self._save(key, state)
                self.states[key] = state
                bar.update(newly_finished=1 if state["done"] else 0)

    def _save(self, key: str, state: Tensors) -> None:
        if self.folder is None:
            return
        job = self.jobs[key]
        result_path, checkpoint_path = store.paths(self.folder, key)
        if state["done"]:
            run_files.save_run(result_path, job, state, self.score(job, state, key), key)
            checkpoint_path.unlink(missing_ok=True)
        else:
            store.write(checkpoint_path, state, job_settings(job), key)


def _slice_length(checkpoint_seconds: float) -> float:
    """The seconds until the next checkpoint, or 0 once the time limit is reached."""
    deadline = float(os.environ.get("RELALIGN_DEADLINE", "inf"))  # set by --time-limit
    return max(0, min(checkpoint_seconds, deadline - time.time()))
