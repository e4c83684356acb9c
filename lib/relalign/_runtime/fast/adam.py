"""The CPU's step of training: clipping and Adam for all weights in one call, without torch.optim's slow import."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relalign._runtime.fast.guard import step_aside
from relalign._runtime.fast.lanes import zeros
from relalign._runtime.fast.simd import floats, kernel
from relalign.training import State, Trainer

BETA1, BETA2, EPS, MAX_NORM = 0.9, 0.98, 1e-8, 1.0  # as in the pinned `Trainer.optimizer` and `Trainer.update`


class Adam:
    """Has the state of torch's Adam, and like it leaves alone a weight that has no gradient."""

    def __init__(self, weights: list[Any]) -> None:
        self.weights = weights
        self.state: dict[Tensor, State] = defaultdict(dict)

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def clip_and_step(self, lr: Tensor) -> None:
        moved = [weight for weight in self.weights if weight.grad is not None]
        gradients = [weight.grad.contiguous() for weight in moved]
        # The kernel moves a flat array. A weight of another layout may share its memory with a second one, so it
        # must stay where it is: the kernel moves an array of zeros instead, which is then added to it.
        changes = {weight: weight.new_zeros(weight.shape) for weight in moved if not weight.is_contiguous()}

        table = []
        for weight, gradient in zip(moved, gradients, strict=True):
            state = self.state_of(weight)
            tensors = changes.get(weight, weight), gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
            table.append([weight.numel(), *map(Tensor.data_ptr, tensors)])
        _clip_and_step(np.array(table, np.int64).reshape(-1, 6), lr.numpy()[None], zeros(4).ravel())

        for weight, change in changes.items():
            weight.detach().add_(change)
        torch.autograd.graph.increment_version(moved)

    def state_of(self, weight: Any) -> State:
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
def _clip_and_step(table: Any, lr: Any, squares: Any) -> None:
    """A row of the table: a weight's size, and the addresses of it, its gradient, two moments and its step."""
    f, norm = np.float32, np.float32(0)
    for row in table:
        gradient = floats(row[2])
        for start in range(0, row[0], len(squares)):
            for i in range(min(len(squares), row[0] - start)):
                squares[i] += gradient[start + i] * gradient[start + i]
    for square in squares:
        norm += square
    clip = f(1 if np.sqrt(norm) + 1e-6 < MAX_NORM else MAX_NORM / (np.sqrt(norm) + 1e-6))
    for row in table:
        weight, gradient = floats(row[1]), floats(row[2])
        first, second, step = floats(row[3]), floats(row[4]), floats(row[5])
        step[0] += 1
        rate, unbias = f(np.float64(lr[0]) / (1 - BETA1 ** step[0])), f(1 / np.sqrt(1 - BETA2 ** step[0]))
        for i in range(row[0]):
            g = clip * gradient[i]
            m = first[i] = f(BETA1) * first[i] + f(1 - BETA1) * g
            v = second[i] = f(BETA2) * second[i] + f(1 - BETA2) * g * g
            weight[i] -= rate * m / (np.sqrt(v) * unbias + f(EPS))


class FusedTrainer(Trainer):
    def optimizer(self) -> Any:
        for weight in self.weights:
            can_train = weight.is_floating_point() or weight.is_complex()
            if can_train and weight.dtype is not torch.float32:
                step_aside(f"the step of {self.job.model}", f"it has a weight of type {weight.dtype}")
                return super().optimizer()
        return Adam(self.weights)

    def update(self) -> None:
        if not isinstance(self.adam, Adam):
            return super().update()
        L, H = self.job.config.L, self.job.config.H
        x = self.rows.unfold(0, L + H, 1).mT.index_select(0, self.batch)  # (B, L + H, d)
        self.adam.zero_grad()
        loss = self.loss(x[:, :L], x[:, L:]).sum()
        loss.backward()
        self.adam.clip_and_step(self.lr)
        self.loss_sum += loss.detach()
