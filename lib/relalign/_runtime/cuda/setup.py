"""Putting a job on a GPU: its model, its data, and an optimiser whose step can be recorded."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from relalign import training
from relalign._runtime.fast import guard, launches
from relalign._runtime.model_state import share_memory
from relalign.errors import InputError
from relalign.models.base import Model
from relalign.training import Job, TrainingState


def prepare(job: Job, model: Model, device: str) -> TrainingState:
    """The state from which the loop trains an untrained model on a GPU."""
    if share_memory(list(model.parameters())):  # `model.to` copies each weight by itself
        fix = 'use one parameter in both places, as in linear(z, self.encoder.weight.T), or give device="cpu"'
        raise InputError(f"{job.model} has weights that share their memory, which a GPU would untie; {fix}")
    state = TrainingState(job, model.to(device), device, recordable_optimizer)
    if job.config.fast:
        guard.install(state.model, launches.PATHS)
    return state


def recordable_optimizer(job: Job, weights: list[nn.Parameter], lr: Tensor) -> Optimizer:
    """The job's optimiser. A named one has its step count on the GPU, and is one kernel if the weights allow it."""
    options = {"fused": all(map(_can_be_fused, weights))}
    if job.optimizer != "sgd":  # which counts no steps
        options["capturable"] = True
    return training.torch_optimizer(job, weights, lr, **options)


def _can_be_fused(weight: nn.Parameter) -> bool:
    """torch's fused optimisers read each weight as one flat array of real numbers."""
    return weight.is_floating_point() and (is_lazy(weight) or weight.is_contiguous())
