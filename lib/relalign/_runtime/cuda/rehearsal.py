"""A job's first steps, run eagerly on the GPU before the job trains there.

"Eagerly" means as torch usually runs: one operation after another, each launched from Python. The rehearsal shows
whether the job runs at all, whether it can use cuDNN, whether a graph could stand for its step, and which numbers
that graph would have to give. It always starts at step 0, so its findings do not depend on any checkpoint.
"""

import random
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from relalign._runtime.cuda.failures import explaining_errors, first_sentence, is_out_of_memory
from relalign._runtime.cuda.settings import cudnn_allowed, no_waiting
from relalign._runtime.engine.active_run import ActiveRun
from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.seeds import seed_all
from relalign.training import Evaluation, Job, Step, step_seed

STEPS = 3  # enough for a graph that is stuck on one batch, learning rate or random draw to show it

# How far a graph's numbers may be from the eager ones, as a share of their norm. Both run the same kernels, so they
# should be equal. The weights get more room, since Adam turns a gradient that is only rounding into a step.
TOLERANCES = {"errors": 1e-4, "weight updates": 1e-2, "buffer updates": 1e-2}

WOULD_BE_LOST = "which a graph would freeze and a checkpoint would lose"

Outcome = dict[str, Tensor]  # a vector for each name in TOLERANCES


class Launcher(Protocol):
    """A way to launch the loop's step and evaluation: eagerly, or as graphs."""

    def accelerate(self, step: Step, evaluate: Evaluation) -> tuple[Step, Evaluation]: ...

    def evaluate(self) -> Tensor: ...


class Eager:
    """Runs the loop's own step and evaluation, and keeps hold of them, so that they can be recorded afterwards."""

    loops_step: Step
    loops_evaluation: Evaluation

    def __init__(self, run: ActiveRun) -> None:
        self.run = run
        self.changed_by_first_step: list[str] = []

    def accelerate(self, step: Step, evaluate: Evaluation) -> tuple[Step, Evaluation]:
        self.loops_step = step
        self.loops_evaluation = evaluate
        return self.step, self.evaluate

    def step(self) -> None:
        self.loops_step()
        if self.run.state.step == 0:  # an evaluation may put back what a step has changed
            self.changed_by_first_step = self.run.unsaved_changes()

    def evaluate(self) -> Tensor:
        return self.loops_evaluation()


@dataclass
class Rehearsal:
    """What the first steps have shown. Each `why_no_...` is None if nothing speaks against it."""

    run: ActiveRun  # the steps have changed it
    step: Step  # the loop's own, on that run's tensors
    evaluate: Evaluation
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
        run = ActiveRun(job, "cuda")
        eager = Eager(run)
        outcome = first_steps(run, eager)
        changed = eager.changed_by_first_step + run.unsaved_changes()

        # A graph repeats the GPU's work alone. Whatever Python did while it was recorded stays as it was then.
        why_no_graph: str | None = None
        if changed:
            why_no_graph = f"training changes its {min(changed)!r}, {WOULD_BE_LOST}"
        elif _definitions(job) != definitions_before:
            why_no_graph = f"training changes a variable of its code or its loss, {WOULD_BE_LOST}"
        keeps_python_state = why_no_graph is not None
        if not keeps_python_state and callable(job.optimizer):
            why_no_graph = "the optimizer from a function has its rate in a Python number, which a graph would freeze"
        elif not keeps_python_state:
            why_no_graph = _why_a_step_needs_the_cpu(eager)
    return Rehearsal(
        run, eager.loops_step, eager.loops_evaluation, outcome, why_no_cudnn, why_no_graph, keeps_python_state
    )


def _definitions(job: Job) -> str:
    """A hash of the job's code and of the variables that it reaches, such as a loss's count of its calls."""
    return fingerprint([job.builder, job.loss, job.error])


def _why_a_step_needs_the_cpu(eager: Eager) -> str | None:
    """Asked before recording, which would fail on a read of a value, and would not notice a draw on the CPU."""
    generators_before = _cpu_generators()
    try:
        with no_waiting():
            eager.loops_step()
            eager.loops_evaluation()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "it moves values between the CPU and the GPU, as .item(), torch.tensor or an `if` on a tensor does"
    if _cpu_generators() != generators_before:
        return "it draws random numbers on the CPU"
    return None


def _cpu_generators() -> str:
    """A hash of the states of the CPU's three generators."""
    return fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])


def first_steps(run: ActiveRun, launcher: Launcher) -> Outcome:
    """Take a run at step 0 through the start of the training loop and an evaluation, and gather what came of them."""
    state = run.state
    model = state.model
    weights_before = _as_vector(list(model.parameters()))
    buffers_before = _as_vector(list(model.buffers()))

    for _ in run.loop(launcher.accelerate):
        if state.step == STEPS:
            break
    seed_all(step_seed(run.job, state.step), state.device)
    errors = launcher.evaluate()

    return {
        "errors": _as_vector([errors]),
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
        expected = eager[name]
        actual = replayed[name]
        finite = expected.isfinite()  # a run may diverge at once, and then its graph must do so too
        if not torch.equal(finite, actual.isfinite()):
            return name
        distance = (actual[finite] - expected[finite]).norm()
        if distance > tolerance * expected[finite].norm():
            return name
    return None
