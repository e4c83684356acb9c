"""The state of an optimiser that a user's function has made, as tensors by name, and back.

Such a state may be any nest of tensors, numbers, lists and dicts. The tensors are saved one by one, and the nest
around them as JSON. torch's own `load_state_dict` would not do, since it casts every tensor to the weight's type.
"""

import json
from typing import Any

import torch
from torch import Tensor

from relalign._runtime.fingerprint import fingerprint
from relalign._runtime.tensors import Tensors, copy_on_cpu
from relalign.training import TrainingState

PLAIN_TYPES = (type(None), bool, int, float, str)


def to_tensors(state: TrainingState) -> Tensors:
    """The optimiser's `state`, and the settings of its groups of weights, which some optimisers change too."""
    optimizer = state.optimizer
    groups = []
    for group in optimizer.param_groups:
        groups.append({name: value for name, value in group.items() if _can_be_saved(value)})
    weight_states = {key: value for key, value in optimizer.state.items() if _can_be_saved((key, value))}

    packer = _Packer(state)
    nest = json.dumps(packer.pack([weight_states, groups]))
    return packer.tensors | {"nest": torch.frombuffer(bytearray(nest.encode()), dtype=torch.uint8)}


def restore(state: TrainingState, tensors: Tensors) -> None:
    """Give a new optimiser the state that `to_tensors` saved."""
    nest = json.loads(tensors["nest"].numpy().tobytes())
    weight_states, groups = _Unpacker(state, tensors).unpack(nest)
    state.optimizer.state.update(weight_states)
    for group, saved_group in zip(state.optimizer.param_groups, groups, strict=True):
        group.update(saved_group)


def unsaved_state(state: TrainingState) -> dict[str, str]:
    """A hash of each thing in the optimiser that `restore` would not bring back, by its name."""
    optimizer = state.optimizer
    unsaved = {name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")}
    unsaved["state"] = [item for item in optimizer.state.items() if not _can_be_saved(item)]
    unsaved["param_groups"] = []
    for group in optimizer.param_groups:
        unsaved["param_groups"].append([value for value in group.values() if not _can_be_saved(value)])

    weights = {f"weight {number}": weight for number, weight in enumerate(state.weights)}
    return {f"optimizer.{name}": fingerprint(value, known=weights) for name, value in unsaved.items()}


def _can_be_saved(value: Any) -> bool:
    """Subclasses do not count, since they would come back as their base class."""
    if type(value) is dict:
        return all(map(_can_be_saved, value.items()))
    if type(value) in (list, tuple):
        return all(map(_can_be_saved, value))
    if isinstance(value, Tensor):
        is_weight = isinstance(value, torch.nn.Parameter)
        return is_weight or (type(value) is Tensor and value.layout is torch.strided)
    return type(value) in PLAIN_TYPES


class _Packer:
    """Turns a nest into JSON, in which each thing that is not plain is a list that starts with its kind."""

    def __init__(self, state: TrainingState) -> None:
        self.weight_numbers = {id(weight): number for number, weight in enumerate(state.weights)}
        self.tensor_names: dict[int, str] = {}  # a tensor that is there twice must come back as one
        self.tensors: Tensors = {}

    def pack(self, value: Any) -> object:
        if isinstance(value, dict):
            return ["dict", [self.pack(item) for item in value.items()]]
        if isinstance(value, list | tuple):
            return [type(value).__name__, [self.pack(item) for item in value]]
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.weight_numbers:
            return ["weight", self.weight_numbers[id(value)]]

        name = self.tensor_names.setdefault(id(value), str(len(self.tensor_names)))
        self.tensors[name] = copy_on_cpu(value)
        # The order of the axes in memory changes how products are rounded.
        return ["tensor", {"name": name, "on_cpu": value.is_cpu, "axis_order": value.dim_order()}]


class _Unpacker:
    """The inverse of `_Packer`."""

    def __init__(self, state: TrainingState, tensors: Tensors) -> None:
        self.state = state
        self.saved = tensors
        self.restored: Tensors = {}

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        kind, content = packed
        if kind == "weight":
            return self.state.weights[content]
        if kind == "tensor":
            return self._tensor(**content)
        container = {"dict": dict, "list": list, "tuple": tuple}[kind]
        return container(self.unpack(item) for item in content)

    def _tensor(self, name: str, on_cpu: bool, axis_order: list[int]) -> Tensor:
        if name not in self.restored:
            saved = self.saved[name]
            device = "cpu" if on_cpu else self.state.device
            empty = torch.empty_permuted(saved.shape, axis_order, dtype=saved.dtype, device=device)
            self.restored[name] = empty.copy_(saved)
        return self.restored[name]
