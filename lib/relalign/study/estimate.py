"""What a study is about to do: its device, its size, and roughly how long it will take."""

import shutil
import time
from dataclasses import replace

import torch

from relalign.engine.devices import count_devices
from relalign.engine.workers import one_thread
from relalign.fast import make_trainer
from relalign.study.settings import Settings
from relalign.training import Job


def estimate(s: Settings, jobs: list[Job]) -> str:
    """`jobs` holds one final run of each model. A few of its steps are timed on one core."""
    cells = len(s.systems) * len(s.models)
    seconds = len(s.systems) * (s.seeds + s.trials * s.trial_share) * sum(map(_seconds, jobs))
    size = (
        f"{len(s.systems)} x {len(s.models)} systems and models: {cells * s.seeds} final runs of up to "
        f"{s.max_epochs * s.steps_per_epoch:,} steps, after a sweep"
    )
    count = min(s.workers or count_devices(s.device), count_devices(s.device))
    if s.scheduler or s.device == "cuda":
        place = (
            f"the {s.device} workers of {s.scheduler}" if s.scheduler else f"{count} x {torch.cuda.get_device_name()}"
        )
        return f"Training on {place}. {size}. One core of this CPU would need roughly {_duration(seconds)}."
    unused = shutil.which("nvidia-smi") and not torch.cuda.is_available()
    why = f" (torch {torch.__version__} cannot use this machine's GPU; install a build that suits its driver)"
    place = f"the CPU, with {count} core{'s' * (count > 1)}{why if unused else ''}"
    return f"Training on {place}. {size}. Roughly {_duration(seconds / count)}, less the runs that are stored."


def _seconds(job: Job) -> float:
    with one_thread(), torch.random.fork_rng(devices=[]):
        trainer, times = make_trainer(replace(job, steps_per_epoch=4, max_epochs=1, windows=32), sealed=True), []
        while not trainer.done:
            start = time.perf_counter()
            trainer.advance()
            times.append(time.perf_counter() - start)
    if trainer.closed_form:
        return sum(times[1:]) * job.windows / 32
    return job.max_epochs * (job.steps_per_epoch + 0.7 * job.windows / job.batch) * min(times[1:-1])


def _duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} hours"
        if seconds > 5400
        else f"{seconds / 60:.0f} minutes"
        if seconds > 90
        else "a minute"
    )
