"""When a fast path may stand in for a textbook module: only while its code, its parts and its use are the known ones.

A fast path is a function that computes what one method of one textbook class computes. It does not read that method,
so it would silently ignore an edit, a swapped layer or a hook. This module looks for all of those.

Code and structure are checked when a trainer is made. All else is checked at every call, since a loss may add a hook
as it runs. Each check gives its objection in words, or "" if it has none, so that the user can be told.
"""

import re
from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from relalign._runtime.fast import pins
from relalign._runtime.model_state import SpeedUp
from relalign._runtime.notices import held_back, say_once
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity, Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import CausalTransformer, TransformerEncoder

# It takes the module and the method's arguments. It may return NotImplemented, to leave a call to the textbook.
FastPath = Callable[..., Any]
Paths = Mapping[tuple[type, str], FastPath]  # by the class, and the name of the method

# The constants that the fast paths were written for. An import from `models` could catch them while they are patched.
HEADS = 2
ODE_STEPS = 10

# The submodules that each part must have: a regular expression for their class names, in the order of `modules()`.
_MLP = "Sequential Linear GELU Linear GELU Linear "
_BLOCK = "Block LayerNorm Linear Linear Linear Sequential LayerNorm Linear GELU Linear "
_TRANSFORMER = f"Linear ModuleList ({_BLOCK})+Linear "
TEXTBOOK_LAYERS: dict[type, str] = {
    MLPEncoder: _MLP,
    MLPDecoder: _MLP,
    Identity: "",
    nn.Linear: "",
    Koopman: "",
    NeuralODE: "Sequential Linear Tanh Linear ",
    nn.GRU: "",
    GRUEncoder: "GRU ",
    LatentGRU: "GRUCell ",
    AutoregressiveGRU: "GRUCell Linear ",
    GRUDecoder: "Linear GRUCell Linear ",
    CausalTransformer: _TRANSFORMER,
    TransformerEncoder: "CausalTransformer " + _TRANSFORMER,
    ESN: "",
}
# The parameters that each class must hold itself, in order, with their numbers of axes. Any other class has none.
TEXTBOOK_WEIGHTS: dict[type, list[tuple[str, int]]] = {
    nn.Linear: [("weight", 2), ("bias", 1)],
    nn.LayerNorm: [("weight", 1), ("bias", 1)],
    nn.GRUCell: [("weight_ih", 2), ("weight_hh", 2), ("bias_ih", 1), ("bias_hh", 1)],
    nn.GRU: [("weight_ih_l0", 2), ("weight_hh_l0", 2), ("bias_ih_l0", 1), ("bias_hh_l0", 1)],
    Koopman: [("A", 2)],
    CausalTransformer: [("position", 2)],
}
# The attributes of NeuralODE, nn.GELU and nn.GRU that choose another computation.
TEXTBOOK_SETTINGS = {"solver": "fixed", "approximate": "none", "batch_first": True}
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # torch's names


def step_aside(what: str, objection: str) -> None:
    """Tell the user, once, why something does without its fast path."""
    say_once(f"{what} runs as plain PyTorch, which is slower, since {objection}")


def install(model: nn.Module, paths: Paths) -> None:
    """Give every known part of a model its stand-in. Parameters and their names stay as they are."""
    reported: set[nn.Module] = set()  # one objection to a part also covers the parts inside it
    for module in model.modules():
        methods = [method for cls, method in paths if cls is type(module)]
        if not methods:
            continue
        objection = objection_to_structure(module)
        if any(method in vars(module) for method in methods):
            objection = "one of its methods was replaced"
        if objection:
            if module not in reported:
                step_aside(type(module).__name__, objection)
            reported.update(module.modules())
            continue
        for method in methods:
            # An attribute of the instance hides the method of its class, so no other model is touched.
            setattr(module, method, StandIn(module, method, paths[type(module), method]))
        vars(module)["__getstate__"] = StateForCopies(module)


class StandIn(SpeedUp):
    """Takes the place of one method of one module, and calls the fast path or the textbook method."""

    def __init__(self, module: nn.Module, method: str, fast_path: FastPath) -> None:
        self.module = module
        self.method = method
        self.fast_path = fast_path

        # The module as it was when its structure was checked.
        self.modules = list(module.modules())
        self.members = self.current_members()
        self.weights = list(module.parameters())
        self.shapes = [weight.shape for weight in self.weights]

        # For `cpu.serve`: each shape of a window that the textbook has accepted, and how many axes its result had.
        self.result_ndims: dict[torch.Size, int] = {}

    def __call__(self, *args: object, **options: object) -> Any:
        """The method's result, by the fast path unless something speaks against it."""
        textbook = getattr(type(self.module), self.method)
        if torch.compiler.is_compiling():  # the user has chosen another way to be fast
            return textbook(self.module, *args, **options)

        objection = self.objection(args)
        if not objection:
            result = self.fast_path(self.module, *args, **options)
            if result is not NotImplemented:
                return result
            objection = "it is called with arguments that its fast path does not take"
        step_aside(type(self.module).__name__, objection)
        with held_back():  # the parts inside it would only repeat that
            return textbook(self.module, *args, **options)

    def objection(self, args: tuple) -> str:
        """What speaks against the fast path for this call. It runs at every call, so it must be quick."""
        if not args or type(args[0]) is not Tensor or args[0].numel() == 0:
            return "its first argument is no plain tensor with values"
        members = self.current_members()
        same_members = len(members) == len(self.members) and all(map(is_, members, self.members))
        if not same_members:
            return "one of its weights, parts or methods was replaced"
        if [weight.shape for weight in self.weights] != self.shapes:  # a kernel would read beyond its end
            return "one of its weights has changed its size"
        return objection_to_mode(args[0].device) or objection_to_settings(self.modules)

    def current_members(self) -> list[object]:
        """All submodules, parameters and methods. They are compared by identity, to see whether one was replaced."""
        members: list[object] = []
        for module in self.modules:
            members += module._modules.values()
            members += module._parameters.values()
            members += filter(callable, vars(type(module)).values())
        return members


class StateForCopies(SpeedUp):
    """A module's `__getstate__`, which `copy` and `pickle` call. It leaves out the stand-ins.

    They belong to the original, so a copy that kept them would compute with the original's attributes.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> dict[str, object]:
        """The module's attributes, without the stand-ins and without this object."""
        state: Any = type(self.module).__getstate__(self.module)
        return {name: value for name, value in state.items() if not isinstance(value, SpeedUp)}


def objection_to_structure(part: nn.Module) -> str:
    """A part must have the submodules, the parameters and the code that its fast path stands for."""
    modules = list(part.modules())
    class_names = "".join(f"{type(module).__name__} " for module in modules[1:])
    if not re.fullmatch(TEXTBOOK_LAYERS[type(part)], class_names):
        return "it has other layers than the textbook's"
    modules_with_repeats = list(part.named_modules(remove_duplicate=False))
    if len(modules_with_repeats) != len(modules):
        return "it uses one layer twice"
    for module in modules:
        weights = [(name, weight.ndim) for name, weight in module.named_parameters(recurse=False)]
        if weights != TEXTBOOK_WEIGHTS.get(type(module), []):
            return "it has other weights than the textbook's"
    if not all(map(sizes_agree, modules)):
        return "its sizes rely on broadcasting"
    edited = pins.edited_classes(part)
    if edited:
        return f"the code of {edited[0]} was edited"
    return ""


def sizes_agree(module: Any) -> bool:
    """Whether a module does without broadcasting, by which torch stretches an axis of length 1 to fit.

    A kernel would read beyond the end of such an axis. Other sizes that do not fit make the textbook raise an error.
    """
    for name, bias in module.named_parameters(recurse=False):
        if name.startswith("bias"):
            weight = getattr(module, name.replace("bias", "weight"))
            if len(bias) != len(weight):
                return False
    if type(module) is NeuralODE:
        first, _, last = module.field.children()
        return last.weight.shape[0] == first.weight.shape[1]  # type: ignore[index]
    if type(module) is CausalTransformer:
        widths: list[float] = [module.position.shape[1], len(module.embed.weight)]
        blocks: Any = module.blocks
        for block in blocks:
            widths += [len(layer.weight) for layer in (block.query, block.mix, block.mlp[-1])]
            widths.append(len(block.key_value.weight) / 2)
        return len(set(widths)) == 1
    return True


def objection_to_settings(modules: list[nn.Module]) -> str:
    """No module may have a hook, a method of its own, an unusual option, or a weight that is frozen or not float32."""
    for module in modules:
        attributes = vars(module)
        if any(map(attributes.get, HOOK_TABLES)):
            return "it has a hook"
        hidden_class_attributes = attributes.keys() & vars(type(module)).keys()
        for name in hidden_class_attributes:
            if not isinstance(attributes[name], SpeedUp):
                return "one of its methods was replaced"
        for name in attributes.keys() & TEXTBOOK_SETTINGS.keys():
            if attributes[name] != TEXTBOOK_SETTINGS[name]:
                return f"its {name} is {attributes[name]!r}"
        for weight in attributes["_parameters"].values():
            if weight is None:  # such as the bias of a layer with bias=False
                continue
            if not weight.requires_grad:
                return "it has a frozen weight"
            if weight.dtype is not torch.float32:
                return f"it has a weight of type {weight.dtype}"
    return ""


def objection_to_mode(device: torch.device) -> str:
    """torch must be in its ordinary eager mode."""
    if nn.modules.module._has_any_global_hook():
        return "a global hook is set"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is called under torch.func or forward-mode differentiation"
    return ""


def first_order(gradient: Tensor) -> bool:
    """Within a backward pass: whether it is a plain one, neither to be differentiated again nor vectorised."""
    differentiated_again = torch.is_grad_enabled()
    vectorised = not torch._C._has_storage(gradient)
    return not (differentiated_again or vectorised)
