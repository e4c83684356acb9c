"""Gradient clipping and Adam for all weights in one kernel, without the slow first import of torch.optim."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from relalign import training
from relalign._runtime.fast.guard import step_aside
from relalign._runtime.fast.lanes import zeros
from relalign._runtime.fast.simd import floats, kernel
from relalign._runtime.tensors import Tensors
from relalign.training import Job

# As in the pinned `OPTIMIZERS` and `training_loop`.
BETA1 = 0.9
BETA2 = 0.98
EPS = 1e-8
MAX_NORM = 1.0


def fastest_optimizer(job: Job, weights: list[nn.Parameter], lr: Tensor) -> "FusedAdam | Optimizer":
    """`FusedAdam` if it can stand for the job's optimiser, and otherwise torch's."""
    if job.optimizer not in ("adam", "adamw"):
        return training.torch_optimizer(job, weights, lr)
    objection = _objection(weights, job.weight_decay)
    if objection:
        step_aside(f"the step of {job.model}", objection)
        return training.torch_optimizer(job, weights, lr)
    return FusedAdam(weights, lr, job.weight_decay, decoupled=job.optimizer == "adamw")


def _objection(weights: list[nn.Parameter], weight_decay: float) -> str:
    """What speaks against the kernel, or "" if nothing does."""
    for weight in weights:
        can_train = weight.is_floating_point() or weight.is_complex()
        if can_train and weight.dtype is not torch.float32:
            return f"it has a weight of type {weight.dtype}"
        if weight_decay != 0 and not is_lazy(weight) and not weight.is_contiguous():
            return "it decays a weight that is not contiguous in memory"
    return ""


class FusedAdam:
    """Stands for torch's Adam, or with `decoupled` for AdamW.

    It has the same state, and like them it leaves alone a weight that has no gradient.
    """

    def __init__(self, weights: list[Any], lr: Tensor, weight_decay: float, decoupled: bool) -> None:
        self.weights = weights
        self.lr = lr
        self.weight_decay = float(weight_decay)
        self.decoupled = decoupled
        self.state: dict[Tensor, Tensors] = defaultdict(dict)

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def clip_and_step(self) -> None:
        """Do what `clip_grad_norm_` and Adam's `step` do, except that the gradients stay unclipped."""
        moved = [weight for weight in self.weights if weight.grad is not None]
        gradients = [weight.grad.contiguous() for weight in moved]
        # The kernel moves a flat array. A weight of another layout may share its memory with a second one, so it
        # must stay where it is: the kernel moves an array of zeros instead, which is then added to it.
        changes = {weight: weight.new_zeros(weight.shape) for weight in moved if not weight.is_contiguous()}
        if changes and self.weight_decay != 0:  # the kernel would decay the zeros
            raise RuntimeError("a weight that decays has changed its layout in memory; train with fast=False")

        table = []
        for weight, gradient in zip(moved, gradients, strict=True):
            state = self.state_of(weight)
            moved_array = changes.get(weight, weight)
            tensors = moved_array, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
            table.append([weight.numel(), *map(Tensor.data_ptr, tensors)])
        addresses = np.array(table, np.int64).reshape(-1, 6)
        _clip_and_step(addresses, self.lr.numpy()[None], self.weight_decay, self.decoupled, zeros(4).ravel())

        for weight, change in changes.items():
            weight.detach().add_(change)
        torch.autograd.graph.increment_version(moved)

    def state_of(self, weight: Any) -> Tensors:
        """A weight's step count and moments. The kernel trusts their sizes, so they are checked here."""
        state = self.state[weight]
        if not state:
            state["step"] = weight.new_zeros(())
            state["exp_avg"] = weight.new_zeros(weight.shape)
            state["exp_avg_sq"] = weight.new_zeros(weight.shape)
        same_size = weight.shape == weight.grad.shape == state["exp_avg"].shape
        if not same_size or weight.dtype is not torch.float32 or weight.grad.dtype is not torch.float32:
            raise RuntimeError(f"a weight of shape {tuple(state['exp_avg'].shape)} has changed its size or its type")
        return state


@kernel
def _clip_and_step(table: Any, lr: Any, weight_decay: float, decoupled: bool, squares: Any) -> None:
    """A row of the table: a weight's size, and the addresses of it, its gradient, two moments and its step."""
    float32 = np.float32

    # The norm of all gradients. Several partial sums let the processor add many squares at once.
    for row in table:
        size = row[0]
        gradient = floats(row[2])
        for start in range(0, size, len(squares)):
            for i in range(min(len(squares), size - start)):
                squares[i] += gradient[start + i] * gradient[start + i]
    squared_norm = float32(0)
    for square in squares:
        squared_norm += square
    norm = np.sqrt(squared_norm) + 1e-6
    clip = float32(1 if norm < MAX_NORM else MAX_NORM / norm)

    # Adam adds its weight decay to the gradient. AdamW shrinks the weights instead.
    penalty = float32(0 if decoupled else weight_decay)
    shrink = float32(1 - lr[0] * weight_decay if decoupled else 1)

    # Adam's update, with m and v as the running means of the gradient and of its square.
    for row in table:
        size = row[0]
        weight = floats(row[1])
        gradient = floats(row[2])
        first_moment = floats(row[3])
        second_moment = floats(row[4])
        step = floats(row[5])

        step[0] += 1
        rate = float32(np.float64(lr[0]) / (1 - BETA1 ** step[0]))
        unbias = float32(1 / np.sqrt(1 - BETA2 ** step[0]))
        if shrink != 1:
            for i in range(size):
                weight[i] *= shrink
        for i in range(size):
            g = clip * gradient[i]
            if penalty != 0:
                g += penalty * weight[i]
            m = float32(BETA1) * first_moment[i] + float32(1 - BETA1) * g
            first_moment[i] = m
            v = float32(BETA2) * second_moment[i] + float32(1 - BETA2) * g * g
            second_moment[i] = v
            weight[i] -= rate * m / (np.sqrt(v) * unbias + float32(EPS))
