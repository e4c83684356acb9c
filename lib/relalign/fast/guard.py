"""When a fast path may stand in for a textbook module: only while its code, its parts and its use are the known ones.

Code is checked when a trainer is made. All else is checked at every call, since a loss may add a hook as it runs.
"""

import re
from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from relalign.fingerprint import digest
from relalign.models.esn import ESN
from relalign.models.memory import SpeedUp
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity, Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import CausalTransformer, TransformerEncoder
from relalign.training import Trainer, mse

Paths = Mapping[tuple[type, str], Callable[..., Any]]  # (class, method) -> path(module, *arguments)

PINS = {  # the code that the fast paths were written for; tests/test_fast.py prints the new value after an edit
    "Forecaster": "9818deb65ff16b90",
    "MLPEncoder": "4158d4d65350b422",
    "MLPDecoder": "ad843ef11c295e0b",
    "Identity": "7c320bef157fae01",
    "Koopman": "1b31f171ec759144",
    "NeuralODE": "3d4c0d673fc0333c",
    "GRUEncoder": "4bfa2047e87d6622",
    "LatentGRU": "74a9f482289015fc",
    "AutoregressiveGRU": "a09ed1390600fe63",
    "GRUDecoder": "5d43c0ac6eb063ec",
    "Block": "76766d078fc9ac4c",
    "CausalTransformer": "22053a484c4dc301",
    "TransformerEncoder": "3ab384d9a78e5b44",
    "ESN": "bb2fa1fe330e4462",
    "step": "8e1a60e65e975ccf",
}
HEADS, ODE_STEPS = 2, 10  # as pinned; an import could catch the models' own while they are patched
_BLOCK = "Block LayerNorm Linear Linear Linear Sequential LayerNorm Linear GELU Linear "
_TRANSFORMER = f"Linear ModuleList ({_BLOCK})+Linear "
_MLP = "Sequential Linear GELU Linear GELU Linear "
INSIDE = {  # the classes of a part's submodules, in order and as a regular expression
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
_GRU = {"weight_ih": 2, "weight_hh": 2, "bias_ih": 1, "bias_hh": 1}
WEIGHTS = {  # each class's own parameters, in order, with their ndim
    nn.Linear: {"weight": 2, "bias": 1},
    nn.LayerNorm: {"weight": 1, "bias": 1},
    nn.GRUCell: _GRU,
    nn.GRU: {f"{name}_l0": ndim for name, ndim in _GRU.items()},
    Koopman: {"A": 2},
    CausalTransformer: {"position": 2},
}
OPTIONS = dict(solver="fixed", approximate="none", batch_first=True)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def unedited(cls: Any) -> bool:
    """Whether a class of ours has its pinned code, or a class of torch has torch's own `forward`."""
    if cls.__module__.startswith("torch.nn.modules."):
        return getattr(cls.forward, "__globals__", {}).get("__name__", "").startswith("torch.nn.modules.")
    return cls.__name__ in PINS and cls.__module__.startswith("relalign.") and digest(cls, True) == PINS[cls.__name__]


def step_digest() -> str:
    """Of the code that the steps of `adam.py` and `step.py` stand for, or run beside."""
    return digest([Trainer.update, Trainer.loss, Trainer.optimizer, Trainer.measure, mse], own=True)


def as_written(part: nn.Module) -> bool:
    """Whether a part has the submodules, the parameters and the code that its fast path stands for."""
    modules = list(part.modules())
    weights = [[(name, p.ndim) for name, p in m.named_parameters(recurse=False)] for m in modules]
    return (
        re.fullmatch(INSIDE[type(part)], "".join(f"{type(m).__name__} " for m in modules[1:])) is not None
        and len(modules) == len(list(part.named_modules(remove_duplicate=False)))
        and weights == [list(WEIGHTS.get(type(m), {}).items()) for m in modules]
        and all(map(unedited, set(map(type, modules))))
    )


def install(model: nn.Module, paths: Paths) -> None:
    """Give every known part of a model its stand-in. Parameters and their names stay as they are."""
    for module in model.modules():
        for (cls, method), path in paths.items():
            if type(module) is cls and method not in vars(module) and as_written(module):
                setattr(module, method, StandIn(module, method, path))


class StandIn(SpeedUp):
    """Takes the place of one method of one module, and calls the fast path or the textbook method."""

    def __init__(self, module: nn.Module, method: str, path: Callable[..., Any]) -> None:
        self.module, self.method, self.path = module, method, path
        self.modules = list(module.modules())
        self.members, self.weights = self.current_members(), list(module.parameters())
        self.tried: dict[torch.Size, int] = {}  # shapes of a window that the textbook accepts, and its result's ndim

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args and ordinary(args[0]) and self.untouched():
            result = self.path(self.module, *args, **options)
            if result is not NotImplemented:
                return result
        return getattr(type(self.module), self.method)(self.module, *args, **options)

    def current_members(self) -> list:
        """All submodules, parameters and methods."""
        found: list = []
        for m in self.modules:
            found += *m._modules.values(), *m._parameters.values(), *filter(callable, vars(type(m)).values())
        return found

    def untouched(self) -> bool:
        members = self.current_members()
        return (
            len(members) == len(self.members) and all(map(is_, members, self.members)) and all(map(plain, self.modules))
        )


def plain(module: nn.Module) -> bool:
    """No hook, no method of its own, no unusual option, and only weights that train in float32."""
    own = vars(module)
    return (
        not any(map(own.get, HOOKS))
        and all(type(own[name]) is StandIn for name in own.keys() & vars(type(module)).keys())
        and all(own[name] == OPTIONS[name] for name in own.keys() & OPTIONS.keys())
        and all(p.requires_grad and p.dtype is torch.float32 for p in own["_parameters"].values())
    )


def ordinary(x: Any) -> bool:
    """A tensor with values, in eager mode: no global hook, autocast, torch.func, torch.compile or forward-mode AD."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.numel() > 0
        and not nn.modules.module._has_any_global_hook()
        and not torch.is_autocast_enabled(x.device.type)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def first_order(gradient: Tensor) -> bool:
    """Within a backward pass: whether it is a plain one, neither to be differentiated again nor vectorised."""
    return not torch.is_grad_enabled() and torch._C._has_storage(gradient)
