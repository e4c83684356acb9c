"""Speed-ups for the CPU and for CUDA. They apply only to parts that nobody changed: see `guard.py`."""

import ast
from functools import cache
from importlib.metadata import version
from pathlib import Path

from relalign._runtime.fast import guard, launches, pins
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.syntax import outline
from relalign.training import Job, Trainer

_SOURCES = {path.stem: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))}
_NOT_ON = {
    "cpu": ("cuda", "cuda_graphs", "cuda_lane", "cuda_rehearsal", "cuda_settings", "launches"),
    "cuda": ("adam", "blocks", "cpu", "gru", "lanes", "loops", "products", "replay", "simd", "step", "tape"),
}


@cache
def code(device: str) -> str:
    """A hash of the speed-ups that train on this kind of device. Their rounding is part of a run's result."""
    trees = {name: repr(outline(ast.parse(text))) for name, text in _SOURCES.items() if name not in _NOT_ON[device]}
    return fingerprint([trees, [version("numba"), version("llvmlite")] if device == "cpu" else []])


def make_trainer(job: Job, device: str = "cpu", sealed: bool = False) -> Trainer:
    """A trainer that computes what `Trainer(job, device)` does, up to rounding.

    `sealed` promises that nobody touches the trainer or its model, so that what was checked once stays true.
    """
    if not job.config.fast:
        return Trainer(job, device)
    if device != "cpu":
        trainer = Trainer(job, device)
        guard.install(trainer.model, launches.PATHS)
        return trainer
    from relalign._runtime.fast import adam, cpu, step  # they import Numba

    if pins.step_is_edited():
        guard.step_aside(pins.STEP, "its code was edited")
        trainer = Trainer(job)
    elif sealed:
        trainer = step.ReplayingTrainer(job)
    else:
        trainer = adam.FusedTrainer(job)
    guard.install(trainer.model, cpu.PATHS)
    return trainer
