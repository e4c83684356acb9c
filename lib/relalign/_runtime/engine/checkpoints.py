"""The state of the training loop as tensors by name, and back.

Every run has `history`, `step`, `done`, `best.*` (the best weights), and the latents `untrained` and `epoch.*`. A
finished run has those of its best epoch under `latents`. An unfinished one has `model.*`, `optimizer.*` and `loss_sum`.
"""

import torch
from torch import Tensor

from relalign._runtime.engine import optimizer_state
from relalign._runtime.tensors import Tensors, copies_on_cpu, copy_on_cpu, under_prefix, with_prefix
from relalign.models.base import Model
from relalign.training import HISTORY, Job, TrainingState, best_epoch

Unfinished = dict[str, tuple[Job, Tensors | None]]  # by key: a job, and its last checkpoint if it has one


def to_tensors(state: TrainingState) -> Tensors:
    """The result of a finished run. For an unfinished one, also all that is needed to go on."""
    tensors = {
        "history": torch.tensor(state.history, dtype=torch.float64).reshape(-1, len(HISTORY)),
        "step": torch.tensor(state.step),
        "done": torch.tensor(state.done),
    }
    tensors |= with_prefix("best.", state.best_weights)
    for epoch, latents in state.latents.items():
        name = "untrained" if epoch == 0 else f"epoch.{epoch}"
        tensors[name] = latents

    if state.done:
        best = best_epoch(state.history)
        tensors["latents"] = state.latents[best].clone()  # a file cannot hold one tensor under two names
        tensors.pop(f"epoch.{best}", None)
    else:
        tensors["loss_sum"] = copy_on_cpu(state.loss_sum)
        tensors |= with_prefix("model.", copies_on_cpu(state.model.state_dict()))
        tensors |= with_prefix("optimizer.", _optimizer_tensors(state))
    return tensors


def restore(state: TrainingState, tensors: Tensors) -> None:
    """Put a state back to an unfinished run's. Its tensors are overwritten in place, since a recording may use them."""
    state.step = int(tensors["step"])
    state.history = tensors["history"].tolist()
    state.done = False
    state.best_weights = best_weights(tensors)
    state.latents = _latents_by_epoch(tensors)
    state.loss_sum.copy_(tensors["loss_sum"])
    state.model.load_state_dict(under_prefix("model.", tensors))
    _restore_optimizer(state, under_prefix("optimizer.", tensors))


def best_weights(tensors: Tensors) -> Tensors:
    """The model's `state_dict` at its best epoch."""
    return under_prefix("best.", tensors)


def best_model(job: Job, tensors: Tensors) -> Model:
    """A new model with a run's best weights, in evaluation mode."""
    model = job.untrained_model()
    model.load_state_dict(best_weights(tensors))
    return model.eval()


def kept_latents(tensors: Tensors) -> dict[int, Tensor]:
    """All latents of a finished run, in the order of their epochs."""
    by_epoch = _latents_by_epoch(tensors)
    by_epoch[best_epoch(tensors["history"].tolist())] = tensors["latents"]
    return dict(sorted(by_epoch.items()))


def _latents_by_epoch(tensors: Tensors) -> dict[int, Tensor]:
    by_epoch = {int(epoch): latents for epoch, latents in under_prefix("epoch.", tensors).items()}
    if "untrained" in tensors:
        by_epoch[0] = tensors["untrained"]
    return by_epoch


def _optimizer_tensors(state: TrainingState) -> Tensors:
    """For a named optimiser, each weight's step count and moments, under the weight's number."""
    if state.has_users_optimizer:
        return optimizer_state.to_tensors(state)
    tensors: Tensors = {}
    for number, weight in enumerate(state.weights):
        moments = state.optimizer.state.get(weight, {})
        tensors |= with_prefix(f"{number}.", copies_on_cpu(moments))
    return tensors


def _restore_optimizer(state: TrainingState, tensors: Tensors) -> None:
    """A moment that the checkpoint lacks is set to zero, which is how Adam would start it."""
    if state.has_users_optimizer:  # it is never recorded, so its tensors may be replaced
        optimizer_state.restore(state, tensors)
        return
    for number, weight in enumerate(state.weights):
        saved = under_prefix(f"{number}.", tensors)
        moments = state.optimizer.state[weight]
        for name in saved.keys() - moments.keys():
            moments[name] = torch.empty_like(saved[name], device=state.device)
        for name, moment in moments.items():
            moment.copy_(saved.get(name, torch.zeros(())))
