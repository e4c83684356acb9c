"""A whole step of training on the CPU, for a model of known parts on the plain MSE: recorded once, then replayed."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from relalign._runtime.fast import blocks, cpu, guard, lanes, pins, products
from relalign._runtime.fast.adam import FusedTrainer
from relalign._runtime.fast.cpu import Tape
from relalign._runtime.fast.lanes import Array, Result, empty, pack, unpack
from relalign._runtime.fast.replay import computed, do, record
from relalign.models.base import Forecaster
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity
from relalign.training import Job, mse


def dense(x: Array, W: Array, b: Array) -> Result:
    """`products.linear` for a single step, where each weight meets too few values to pay for a kernel's tiles."""
    y = products.linear(x, W, b)[0]

    def pullback(dy: Array) -> tuple:
        dx, dW = empty(*x.shape[:3]), torch.empty(W.shape)
        rows, d_rows, out = (torch.from_numpy(a[:, 0]) for a in (x, dy, dx))
        do(partial(torch.bmm, out=out), torch.from_numpy(W.T).expand(len(x), -1, -1), d_rows)
        do(partial(dW.addbmm_, beta=0), d_rows, rows.mT)
        return dx, dW.numpy(), computed(np.sum, dy, (0, 1, 3))

    return y, pullback


def reshape(x: Array, T: int) -> Result:
    return x.reshape(len(x), T, -1, x.shape[-1]), lambda d: (d.reshape(x.shape),)


def mlp(run: Tape, m: Any, x: Array) -> Array:
    first, _, second, _, last = m.net
    x = run(lanes.multiply, run(reshape, x, 1), np.float32(m.scale))
    for layer in first, second:
        x = run(blocks.gelu, run(dense, x, layer.weight, layer.bias), True)
    return run(dense, x, last.weight, last.bias)


PATHS: dict[type, cpu.KernelForward] = {cls: path for cls, (path, _) in cpu.PARTS.items()} | {
    MLPEncoder: mlp,
    MLPDecoder: lambda run, m, path: run(reshape, mlp(run, m, path), m.H),
    Identity: lambda run, m, z: z,
    nn.Linear: Tape.linear,
}


class ReplayingTrainer(FusedTrainer):
    """The model is checked once for all, so nobody else may hold this trainer."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.calls: list = []
        self.replays = self.has_only_known_parts()
        if self.replays:
            objection = self.objection()
            if objection:
                self.replays = False
                guard.step_aside(f"the step of {job.model}", objection)

    def has_only_known_parts(self) -> bool:
        """Whether there is a replay to offer at all. A user's own loss or part needs autograd."""
        model = self.model
        if self.job.loss is not mse or self.job.error or self.own_loss or type(model) is not Forecaster:
            return False
        parts = [model.encoder, model.propagator, model.decoder]
        return all(type(part) in PATHS for part in parts) and type(model.dropout) is nn.Dropout

    def objection(self) -> str:
        """What speaks against the replay; "" if nothing does."""
        model = self.model
        for part in (model.encoder, model.propagator, model.decoder):
            objection = guard.objection_to_structure(part)
            if objection:
                return objection
            if not isinstance(getattr(part, "scale", 1.0), int | float):
                return "its scale is no plain number"
        for cls in (Forecaster, nn.Dropout):
            if pins.is_edited(cls):
                return f"the code of {cls.__name__} was edited"
        for weight in self.weights:
            if not weight.is_contiguous():
                return "it has a weight that is not contiguous in memory"
            if weight._backward_hooks or weight._post_accumulate_grad_hooks:
                return "it has a hook"
        return guard.objection_to_mode(self.device) or guard.objection_to_settings(list(model.modules()))

    @np.errstate(all="ignore")  # as in torch, a run diverges without warnings
    def update(self) -> None:
        if not self.replays:
            return super().update()
        for call in self.calls:
            call()
        self.calls = self.calls or record(self.first_update)

    def first_update(self) -> None:
        model, c, B = self.model, self.job.config, self.job.batch
        windows, batch = self.rows.unfold(0, c.L + c.H, 1).mT.numpy(), self.batch.numpy()
        past, future = computed(lambda: windows[batch, : c.L]), computed(lambda: windows[batch, c.L :])
        run = Tape(training=True)
        x = PATHS[type(model.encoder)](run, model.encoder, run.start(torch.from_numpy(past)))
        if model.dropout.p:
            mask = computed(lambda k: model.dropout(torch.ones(B, k)).numpy(), x.shape[2])
            x = run(lanes.multiply, x, pack(torch.from_numpy(mask)))
        for part in model.propagator, model.decoder:
            x = PATHS[type(part)](run, part, x)
        error = computed(np.subtract, unpack(x, B).numpy().reshape(future.shape), future)
        found = run.gradients(pack(torch.from_numpy(computed(np.multiply, error, 2 / error.size))))
        for weight in (weight for weight in self.weights if id(weight) in found):
            weight.grad = torch.from_numpy(found[id(weight)])
        self.adam.clip_and_step(self.lr)
        do(lambda total: np.add(total, np.square(error).mean(), out=total), self.loss_sum.numpy())
