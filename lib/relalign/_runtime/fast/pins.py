"""Which code is still the textbook code that the fast paths were written for.

A pin is the `fingerprint` of that code, so "edited" means here what it means for the key of a run. The key also lists
what is edited, so two runs with one key always took the same paths.
"""

from typing import Any

from torch import nn

from relalign import training
from relalign._runtime.fingerprint import fingerprint
from relalign.models.base import Forecaster
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity, Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import Block, CausalTransformer, TransformerEncoder

STEP = "the training step"
PINS = {  # after an edit on purpose, tests/test_fast.py prints the new value
    "Forecaster": "1abc4aaee17ed822d8e8e5d11d227910",
    "MLPEncoder": "dcc534385b7ce9bae4b24c9c49c5df31",
    "MLPDecoder": "91373d39ebd7f3716d62e17d0e0668d0",
    "Identity": "3593a7562801f9bb986d82815a47e6b2",
    "Koopman": "e97d167cf980f83d9ad3263fb8a37e44",
    "NeuralODE": "82b04f649771e9e8775af691f1a92fb6",
    "GRUEncoder": "3b82a5ec4b189bcfcc823cada86dbd85",
    "LatentGRU": "4a42c04c1343a401c9ade74aefd59750",
    "AutoregressiveGRU": "2b05be1a921de4722c81fc63187ac525",
    "GRUDecoder": "bb4bce75343e6307e6d0bd1814f547dc",
    "Block": "cc1b3d0e51e562e45dde2d0b3e5b6e36",
    "CausalTransformer": "5d95df13ebe70061c9b8d58cf499beb0",
    "TransformerEncoder": "ac9d0ba1afc873df868902a1ce063550",
    "ESN": "6aa0a09afb7e16f67ddf081d853af753",
    STEP: "c619d1b0534ffa06a771d68e61a8cc56",
}
CLASSES = [
    Forecaster, MLPEncoder, MLPDecoder, Identity, Koopman, NeuralODE, GRUEncoder, LatentGRU, AutoregressiveGRU,
    GRUDecoder, Block, CausalTransformer, TransformerEncoder, ESN,
]  # fmt: skip


def step_code() -> list:
    """The functions that the steps of `adam.py` and `step.py` stand for, or run beside."""
    trainer = training.Trainer
    return [trainer.update, trainer.loss, trainer.optimizer, trainer.measure, training.mse]


def pinned_code() -> dict[str, Any]:
    return {cls.__name__: cls for cls in CLASSES} | {STEP: step_code()}


def step_is_edited() -> bool:
    return fingerprint(step_code()) != PINS.get(STEP)


def is_edited(cls: Any) -> bool:
    """Whether a class of torch has lost torch's own `forward`, or another class is not one of the pinned ones."""
    if _is_torchs(cls.__module__):
        forward_home = getattr(cls.forward, "__globals__", {}).get("__name__", "")
        return not _is_torchs(forward_home)
    return not cls.__module__.startswith("relalign.") or fingerprint(cls) != PINS.get(cls.__name__)


def edited_classes(model: nn.Module) -> list[str]:
    """The names of the classes in a model that are edited."""
    classes = {type(module) for module in model.modules()}
    return sorted(cls.__name__ for cls in classes if is_edited(cls))


def _is_torchs(module_name: str) -> bool:
    return module_name.startswith("torch.nn.modules.")
