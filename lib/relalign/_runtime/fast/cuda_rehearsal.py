"""A job's first steps, run eagerly on the GPU before the job trains there.

"Eagerly" means as torch usually runs: one operation after another, each launched from Python. The rehearsal shows
whether the job runs at all, whether it can use cuDNN, whether a graph could stand for its step, and which numbers
that graph would have to give. It always starts at step 0, so its findings do not depend on any checkpoint.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from relalign._runtime.fast import make_trainer
from relalign._runtime.fast.cuda_settings import cudnn_allowed, no_waiting
from relalign._runtime.fingerprint import fingerprint
from relalign.errors import blame
from relalign.training import Job, Trainer

STEPS = 3  # enough for a graph that is stuck on one batch, learning rate or random draw to show it

# How far a graph's numbers may be from the eager ones, as a share of their norm. Both run the same kernels, so they
# should be equal. The weights get more room, since Adam turns a gradient that is only rounding into a step.
TOLERANCES = {"errors": 1e-4, "latents": 1e-4, "weight updates": 1e-2, "buffer updates": 1e-2}

MIXED_DEVICES = (  # how torch words the error, in lower case
    "same device",
    "expected a 'cuda' device type",
    "device type tensor to numpy",
    "and weight type (torch.",
    "indices should be either on cpu",
)
DEVICE_ADVICE = (
    "give each new tensor a device=, as in torch.randn(shape, device=past.device), "
    "keep constants in register_buffer, or train on the cpu"
)
WOULD_BE_LOST = "which a graph would freeze and a checkpoint would lose"

Outcome = dict[str, Tensor]  # a vector for each name in TOLERANCES


@dataclass
class Rehearsal:
    trainer: Trainer  # the steps have changed it
    outcome: Outcome
    why_no_cudnn: str | None
    why_no_graph: str | None
    keeps_python_state: bool  # which a checkpoint would lose


def rehearse(job: Job) -> Rehearsal:
    """Try a job that trains by gradient. One that mixes CPU and GPU tensors is refused."""
    with explaining_errors(job):
        if _has_rnn_dropout(job.untrained_model()):
            return _rehearse(job, why_no_cudnn="cuDNN draws the dropout of all RNNs from one buffer")
        try:
            return _rehearse(job, why_no_cudnn=None)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # cuDNN's RNNs have no second derivative, for one. An error with another cause comes again below.
            reason = f'with cuDNN it fails with "{first_sentence(error)}"'
        return _rehearse(job, why_no_cudnn=reason)


def _has_rnn_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase) and module.dropout > 0 for module in model.modules())


def _rehearse(job: Job, why_no_cudnn: str | None) -> Rehearsal:
    with cudnn_allowed(why_no_cudnn is None):
        definitions_before = _definitions(job)
        trainer = make_trainer(job, "cuda")
        changed = set()

        def step() -> None:
            trainer.seed_generators()
            trainer.update()
            if trainer.step == 0:  # an evaluation may put back what a step has changed
                changed.update(trainer.unsaved_changes())

        def evaluate() -> tuple[Tensor, Tensor]:
            trainer.seed_generators()
            return trainer.evaluate()

        outcome = first_steps(trainer, step, evaluate)
        changed.update(trainer.unsaved_changes())

        # A graph repeats the GPU's work alone. Whatever Python did while it was recorded stays as it was then.
        why_no_graph: str | None = None
        if changed:
            why_no_graph = f"training changes its {min(changed)!r}, {WOULD_BE_LOST}"
        elif _definitions(job) != definitions_before:
            why_no_graph = f"training changes a variable of its code or its loss, {WOULD_BE_LOST}"
        keeps_python_state = why_no_graph is not None
        if not keeps_python_state:
            why_no_graph = _why_a_step_needs_the_cpu(trainer)
    return Rehearsal(trainer, outcome, why_no_cudnn, why_no_graph, keeps_python_state)


def _definitions(job: Job) -> str:
    """A hash of the job's code and of the variables that it reaches, such as a loss's count of its calls."""
    return fingerprint([job.builder, job.loss, job.error])


def _why_a_step_needs_the_cpu(trainer: Trainer) -> str | None:
    """Asked before recording, which would fail on a read of a value, and would not notice a draw on the CPU."""
    generators_before = _cpu_generators()
    try:
        with no_waiting():
            trainer.update()
            trainer.evaluate()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "it moves values between the CPU and the GPU, as .item(), torch.tensor or an `if` on a tensor does"
    if _cpu_generators() != generators_before:
        return "it draws random numbers on the CPU"
    return None


def _cpu_generators() -> str:
    return fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])


def first_steps(trainer: Trainer, step: Callable[[], None], evaluate: Callable[[], tuple[Tensor, Tensor]]) -> Outcome:
    """Take a trainer at step 0 through a few steps and an evaluation, and gather what came of them."""
    model = trainer.model
    weights_before = _as_vector(list(model.parameters()))
    buffers_before = _as_vector(list(model.buffers()))

    for _ in range(STEPS):
        trainer.load_batch()
        step()
        trainer.step += 1
    errors, latents = evaluate()

    return {
        "errors": _as_vector([errors]),
        "latents": _as_vector([latents]),
        "weight updates": _change(weights_before, _as_vector(list(model.parameters()))),
        "buffer updates": _change(buffers_before, _as_vector(list(model.buffers()))),
    }


def _as_vector(tensors: list[Tensor]) -> Tensor:
    """A copy of all their numbers on the CPU, in one row."""
    pieces = [torch.zeros(0, dtype=torch.float64)]
    for tensor in tensors:
        if is_lazy(tensor):  # a lazy layer before its first call
            continue
        values = tensor.detach().cpu().to_dense()
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        pieces.append(values.flatten().double())
    return torch.cat(pieces)


def _change(before: Tensor, after: Tensor) -> Tensor:
    """The first steps move the weights very little, so a wrong step would hardly show in the weights themselves."""
    if before.shape != after.shape:  # the model has grown, and will not be recorded
        return after
    return after - before


def what_differs(eager: Outcome, replayed: Outcome) -> str | None:
    """The name of the first part of an outcome that a graph got wrong, or None."""
    for name, tolerance in TOLERANCES.items():
        expected, found = eager[name], replayed[name]
        finite = expected.isfinite()  # a run may diverge at once, and then its graph must do so too
        if not torch.equal(finite, found.isfinite()):
            return name
        distance = (found[finite] - expected[finite]).norm()
        if distance > tolerance * expected[finite].norm():
            return name
    return None


@contextmanager
def explaining_errors(job: Job) -> Iterator[None]:
    """Turn an error in a job into one line that names its place, and the fix if it mixes CPU and GPU tensors."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):  # the scheduler may be able to wait for memory
            raise
        mixes_devices = any(words in str(error).lower() for words in MIXED_DEVICES)
        with blame(f"training {job.model} on a GPU", DEVICE_ADVICE if mixes_devices else ""):
            raise


def is_out_of_memory(error: BaseException) -> bool:
    """Such an error depends on what else the card is doing, so it must not decide how a job trains."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "ALLOC" in str(error)


def first_sentence(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0] or type(error).__name__
