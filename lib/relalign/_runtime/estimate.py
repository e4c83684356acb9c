"""What a study is about to do: its device, its size, and roughly how long it will take."""

import time
from dataclasses import replace

from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.engine.devices import count_devices, gpus_in_use
from relalign._runtime.engine.workers import one_thread
from relalign._runtime.seeds import seeded
from relalign.study.settings import Settings
from relalign.training import Job

TIMED_WINDOWS = 32


def estimate(s: Settings, jobs: list[Job]) -> str:
    """`jobs` holds one final run of each model. A few of its steps are timed on one core."""
    runs_of_each_model = len(s.systems) * (s.seeds + s.trials * s.trial_share)
    seconds = runs_of_each_model * sum(_seconds(job) for job in jobs)
    final_runs = len(s.systems) * len(s.models) * s.seeds
    size = (
        f"{len(s.systems)} x {len(s.models)} systems and models: {final_runs} final runs of up to "
        f"{s.max_epochs * s.steps_per_epoch:,} steps, after a sweep"
    )

    if s.scheduler or s.device == "cuda":
        return f"Training on {_other_place(s)}. {size}. One core of this CPU would need roughly {_duration(seconds)}."

    available = count_devices("cpu")
    cores = min(s.workers or available, available)
    place = "the CPU, with 1 core" if cores == 1 else f"the CPU, with {cores} cores"
    return f"Training on {place}. {size}. Roughly {_duration(seconds / cores)}, less the runs that are stored."


def _other_place(s: Settings) -> str:
    """A cluster, or this machine's GPUs."""
    if s.scheduler:
        return f"the {s.device} workers of {s.scheduler}"
    names = gpus_in_use(s.device, remote=False)
    if not names:
        return "a GPU"
    count = min(s.workers or len(names), len(names))
    return f"{count} x {names[0]}"


def _seconds(job: Job) -> float:
    """How long one core would take for the whole job, judging by a very short one."""
    short_job = replace(job, steps_per_epoch=4, max_epochs=1, windows=TIMED_WINDOWS)
    times = []
    with one_thread(), seeded(0):
        run = ActiveRun(short_job)
        loop = run.loop()
        while not run.state.done:
            start = time.perf_counter()
            next(loop, None)
            times.append(time.perf_counter() - start)

    if run.state.closed_form:
        return sum(times[1:]) * job.windows / TIMED_WINDOWS
    step_seconds = min(times[1:-1])  # the first and the last are evaluations
    steps_per_evaluation = 0.7 * job.windows / job.batch  # an evaluation costs about as much as this many steps
    return job.max_epochs * (job.steps_per_epoch + steps_per_evaluation) * step_seconds


def _duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} hours"
    if seconds > 90:
        return f"{seconds / 60:.0f} minutes"
    return "a minute"
