"""The CPU's faster versions of the training loop's `gradient_step`.

Any float32 model gets `autograd_step`, in which clipping and Adam are one kernel. A model of known parts on the plain
MSE gets `ReplayedStep`, which needs no autograd: its kernel calls are recorded once, and then replayed.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from relalign._runtime.fast import blocks, cpu, guard, lanes, pins, products
from relalign._runtime.fast.adam import FusedAdam
from relalign._runtime.fast.lanes import Array, Result, pack, unpack
from relalign._runtime.fast.replay import computed, do, record
from relalign._runtime.fast.tape import KernelForward, Tape
from relalign.models.base import Forecaster, Model
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity
from relalign.training import Job, Step, TrainingState, batch_loss, mse


def fastest_step(job: Job, state: TrainingState) -> Step | None:
    """The fastest step that computes what the loop's own does, up to rounding. None if that is the loop's own."""
    if not isinstance(state.optimizer, FusedAdam):
        return None
    if _has_only_known_parts(job, state.model):
        objection = _objection_to_replay(state)
        if not objection:
            return ReplayedStep(job, state)
        guard.step_aside(f"the step of {job.model}", objection)
    return partial(autograd_step, job, state)


def autograd_step(job: Job, state: TrainingState) -> None:
    """The loop's step, with a cheaper way to gather the batch, and with clipping and Adam as one kernel."""
    L = job.config.L
    windows = _all_windows(job, state).index_select(0, state.batch)  # (B, L + H, d)
    state.optimizer.zero_grad()
    loss = batch_loss(job, state.model, windows[:, :L], windows[:, L:])
    loss.backward()
    state.optimizer.clip_and_step()
    state.loss_sum += loss.detach()


class ReplayedStep:
    """The loop's step as a list of kernel calls on fixed arrays. The first call takes a step and writes the list."""

    def __init__(self, job: Job, state: TrainingState) -> None:
        self.job = job
        self.state = state
        self.calls: list[Callable[[], object]] = []

    @np.errstate(all="ignore")  # as in torch, a run diverges without warnings
    def __call__(self) -> None:
        if not self.calls:
            self.calls = record(self._first_step)
            return
        for call in self.calls:
            call()

    def _first_step(self) -> None:
        """All that touches values goes through the tape, `computed` or `do`, and so is recorded."""
        state = self.state
        L = self.job.config.L
        windows = _all_windows(self.job, state).numpy()
        batch = state.batch.numpy()
        past = computed(lambda: windows[batch, :L])
        future = computed(lambda: windows[batch, L:])

        # Forward.
        tape = Tape(training=True)
        forecast = _forecast(tape, state.model, torch.from_numpy(past))
        error = computed(np.subtract, forecast.numpy().reshape(future.shape), future)

        # Backward, from the derivative of the MSE with respect to the forecast.
        d_forecast = computed(np.multiply, error, 2 / error.size)
        gradients = tape.gradients(pack(torch.from_numpy(d_forecast)))
        for weight in state.weights:
            if id(weight) in gradients:
                weight.grad = torch.from_numpy(gradients[id(weight)])

        state.optimizer.clip_and_step()
        do(lambda total: np.add(total, np.square(error).mean(), out=total), state.loss_sum.numpy())


def _all_windows(job: Job, state: TrainingState) -> Tensor:
    """(rows, L + H, d): the window that starts at each row of the training data. It is a view, and copies nothing."""
    return state.rows.unfold(0, job.config.L + job.config.H, 1).mT


def _forecast(tape: Tape, model: Model, past: Tensor) -> Tensor:
    """`Forecaster.forward` in training mode, on the tape."""
    B = len(past)
    z = FORWARDS[type(model.encoder)](tape, model.encoder, tape.start(past))
    if model.dropout.p > 0:
        k = z.shape[2]
        mask = computed(lambda: model.dropout(torch.ones(B, k)).numpy())  # torch draws it, so it is the textbook's
        z = tape(lanes.multiply, z, pack(torch.from_numpy(mask)))
    path = FORWARDS[type(model.propagator)](tape, model.propagator, z)
    forecast = FORWARDS[type(model.decoder)](tape, model.decoder, path)
    return unpack(forecast, B)


def _has_only_known_parts(job: Job, model: Model) -> bool:
    """Whether there is a replay to offer at all. A user's own loss or part needs autograd."""
    trains_on_the_mse = job.loss is mse and job.error is None and not hasattr(model, "loss")
    if not trains_on_the_mse or type(model) is not Forecaster:
        return False
    parts = [model.encoder, model.propagator, model.decoder]
    return all(type(part) in FORWARDS for part in parts) and type(model.dropout) is nn.Dropout


def _objection_to_replay(state: TrainingState) -> str:
    """What speaks against the replay, or "" if nothing does."""
    model = state.model
    for part in (model.encoder, model.propagator, model.decoder):
        objection = guard.objection_to_structure(part)
        if objection:
            return objection
        if not isinstance(getattr(part, "scale", 1.0), int | float):
            return "its scale is no plain number"
    for cls in (Forecaster, nn.Dropout):
        if pins.is_edited(cls):
            return f"the code of {cls.__name__} was edited"
    for weight in state.weights:
        if not weight.is_contiguous():
            return "it has a weight that is not contiguous in memory"
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            return "it has a hook"
    return guard.objection_to_mode(state.device) or guard.objection_to_settings(list(model.modules()))


# An MLP gains from kernels only when the whole step is replayed, so its forward passes are here and not in cpu.py.


def _reshape(x: Array, T: int) -> Result:
    """The same features, shared out among T time steps."""

    def pullback(dy: Array) -> tuple:
        return (dy.reshape(x.shape),)

    return x.reshape(len(x), T, -1, x.shape[-1]), pullback


def _mlp(tape: Tape, module: Model, x: Array) -> Array:
    """What both MLP parts do: flatten, scale, and apply three layers."""
    first, _, second, _, last = module.net
    if x is tape.x:  # the data need no gradient, so the tape need not know where they came from
        flat, _ = _reshape(x, 1)
        x = tape(products.dense, lanes.times(flat, np.float32(module.scale)), first.weight, first.bias, wants_dx=False)
    else:
        x = tape(lanes.multiply, tape(_reshape, x, 1), np.float32(module.scale))
        x = tape(products.dense, x, first.weight, first.bias, wants_dx=True)
    for layer in (second, last):
        x = tape(blocks.gelu, x, tape.training)
        x = tape(products.dense, x, layer.weight, layer.bias, wants_dx=True)
    return x


def _mlp_decoder(tape: Tape, module: Model, path: Array) -> Array:
    return tape(_reshape, _mlp(tape, module, path), module.H)


def _identity(tape: Tape, module: Model, z: Array) -> Array:
    return z


# For each class that can be a part of a replayed model, its `forward` on the tape.
FORWARDS: dict[type, KernelForward] = {cls: forward for cls, (forward, _) in cpu.PARTS.items()}
FORWARDS |= {MLPEncoder: _mlp, MLPDecoder: _mlp_decoder, Identity: _identity, nn.Linear: Tape.linear}
