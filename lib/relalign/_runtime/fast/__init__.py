"""Speed-ups for the parts of a model, and for the CPU's step. They apply only to code that nobody has changed.

`guard.py` decides when one applies. The graphs and streams of a GPU are in `_runtime/cuda`.
"""

import ast
from functools import cache
from importlib.metadata import version
from pathlib import Path

from relalign._runtime.fast import guard, pins
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.syntax import outline
from relalign.models.base import Model
from relalign.training import Job, Step, TrainingState

_RUNTIME = Path(__file__).parents[1]
_FILES = sorted([*_RUNTIME.glob("fast/*.py"), *_RUNTIME.glob("cuda/*.py")])
# They are read on import, so that a later edit of a file is not taken for the code that runs.
_SOURCES = {f"{path.parent.name}/{path.stem}": path.read_bytes() for path in _FILES}
_ON_BOTH_DEVICES = ("fast/__init__", "fast/guard", "fast/pins")


@cache
def code(device: str) -> str:
    """A hash of the speed-ups that train on this kind of device. Their rounding is part of a run's result."""
    outlines = {}
    for name, source in _SOURCES.items():
        is_for_gpus = name.startswith("cuda/") or name == "fast/launches"
        if name in _ON_BOTH_DEVICES or is_for_gpus == (device == "cuda"):
            outlines[name] = repr(outline(ast.parse(source)))
    compilers = [version("numba"), version("llvmlite")] if device == "cpu" else []
    return fingerprint([outlines, compilers])


def fast_model(job: Job) -> Model:
    """A job's untrained model for the CPU, with its fast parts unless the job asks for the textbook."""
    model = job.untrained_model()
    if job.config.fast:
        _install_fast_parts(model)
    return model


def prepare(job: Job, model: Model) -> tuple[TrainingState, Step | None]:
    """The state from which the loop trains an untrained model on the CPU, and a faster step if there is one."""
    if not job.config.fast:
        return TrainingState(job, model), None
    from relalign._runtime.fast import adam, step  # they import Numba, which is slow, and which a GPU does without

    if pins.step_is_edited():
        guard.step_aside(pins.STEP, "its code was edited")
        state = TrainingState(job, model)
        fast_step = None
    else:
        state = TrainingState(job, model, make_optimizer=adam.fastest_optimizer)
        fast_step = step.fastest_step(job, state)
    _install_fast_parts(model)
    return state, fast_step


def _install_fast_parts(model: Model) -> None:
    from relalign._runtime.fast import cpu  # imports Numba

    guard.install(model, cpu.PATHS)
