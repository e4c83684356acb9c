"""Training a list of jobs: reuse what is stored, run the rest, and save progress as it comes."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from torch.nn.functional import mse_loss
from tqdm import tqdm

from relalign._runtime.engine import store
from relalign._runtime.engine.checks import check_jobs
from relalign._runtime.engine.device_checks import check_jobs_on
from relalign._runtime.engine.devices import count_devices
from relalign._runtime.engine.keys import job_keys, job_settings
from relalign._runtime.engine.run import Run
from relalign._runtime.engine.workers import CannotTravel, connect, one_thread, train_all
from relalign._runtime.fast import make_trainer
from relalign.errors import InputError, Interrupted, TimeLimit, enough_memory
from relalign.relative import METHODS, Method
from relalign.systems import in_batches, sample_windows
from relalign.training import Job, State

BAR = "{desc}: {n}/{total} runs |{bar:25}| {elapsed} spent, {remaining} left"


def train(
    jobs: list[Job],
    folder: Path | None = None,
    *,
    device: str = "cpu",
    workers: int = 1,
    scheduler: str = "",
    checkpoint_seconds: float = 15,
    label: str = "training",
    method: Method | None = None,
) -> list[Run]:
    """One run per job, in order. Runs are kept in `folder`, if given. `workers=0` uses every core or GPU."""
    check_jobs(jobs)
    check_jobs_on(device, jobs)
    keys, scoring = job_keys(jobs, device), method or METHODS["default"]
    for job in {(job.data, job.config.L, job.config.H): job for job in jobs}.values():
        Run(job, {}, scoring).scorer  # noqa: B018 - refuses a method that cannot score these windows
    by_key = dict(zip(keys, jobs, strict=True))
    states = {key: store.load(Path(folder), key) if folder else None for key in by_key}
    available = count_devices(device)
    workers = min(workers or available, available) if device == "cuda" else workers or available
    deadline = float(os.environ.get("RELALIGN_DEADLINE", "inf"))  # set by --time-limit

    def slice_length() -> float:
        return max(0, min(checkpoint_seconds, deadline - time.time()))

    def left() -> dict[str, tuple[Job, State | None]]:
        return {key: (by_key[key], state) for key, state in states.items() if state is None or not state["done"]}

    def work_through(workers: int) -> None:
        count = {"total": len(by_key), "initial": len(by_key) - len(work := left())}
        with (
            connect(device, min(workers, len(work)), scheduler) as client,
            tqdm(desc=label, bar_format=BAR, smoothing=0, mininterval=2, delay=3, **count) as bar,
        ):
            for key, state in train_all(work, client, device, slice_length):
                states[key] = state
                if folder:
                    _save(Path(folder), Run(by_key[key], state, scoring, key))
                if state["done"]:
                    bar.update()

    try:
        with enough_memory("lower batch, L, width or workers"):
            try:
                if left() and slice_length():
                    work_through(workers)
            except CannotTravel as error:
                if scheduler:
                    raise InputError(f"{error}; give the workers this environment and its files") from None
                print(f"{error}, so this process trains alone", file=sys.stderr)
                work_through(1)
    except KeyboardInterrupt:
        kept = "progress is kept, and running the cell again resumes" if folder else "nothing is kept without a study"
        raise Interrupted(f"{label} stopped with {len(left())} of {len(by_key)} runs to go; {kept}") from None
    if left():
        raise TimeLimit(f"{label}: {len(by_key) - len(left())} of {len(by_key)} runs are finished")
    return [Run(job, states[key] or {}, scoring, key) for key, job in zip(keys, jobs, strict=True)]


def untrained_mse(job: Job) -> float:
    """The test MSE of a job's model before any training, on the job's evaluation windows."""
    windows = sample_windows(job.data.test, job.config.L, job.config.H, job.windows)
    model = make_trainer(replace(job, windows=2)).model.eval()
    with one_thread():
        return mse_loss(in_batches(model, windows.past), windows.future).item()


def _save(folder: Path, run: Run) -> None:
    result, checkpoint = store.paths(folder, run.key)
    if run.state["done"]:
        run.save(result)
        checkpoint.unlink(missing_ok=True)
    else:
        store.write(checkpoint, run.state, job_settings(run.job), run.key)
