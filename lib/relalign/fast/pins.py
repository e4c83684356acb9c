"""Which code is still the textbook code that the fast paths were written for.

A pin is a hash of source text, in which comments and the names of local variables do not count. It is compared once,
on import. From then on, "edited" means what it means for the key of a run: that the loaded code has another
`fingerprint`. The key also lists what is edited, so two runs with one key always took the same paths.
"""

from typing import Any

from torch import nn

from relalign import training
from relalign.fingerprint import digest, fingerprint
from relalign.models.base import Forecaster
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity, Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU, GRUDecoder, GRUEncoder, LatentGRU
from relalign.models.transformer import Block, CausalTransformer, TransformerEncoder

STEP = "the training step"
PINS = {  # after an edit on purpose, tests/test_fast.py prints the new value
    "Forecaster": "9818deb65ff16b90",
    "MLPEncoder": "5f87160c9e972ad4",
    "MLPDecoder": "e0ccd6429cb2fe6c",
    "Identity": "7c320bef157fae01",
    "Koopman": "3715a14ba96aab55",
    "NeuralODE": "e0a5fbeef723aff2",
    "GRUEncoder": "4bfa2047e87d6622",
    "LatentGRU": "19f1dc374b16f7d0",
    "AutoregressiveGRU": "37d68319250be0da",
    "GRUDecoder": "30b85e531e483b2b",
    "Block": "2628a34f6a59f41a",
    "CausalTransformer": "db734c2e09213090",
    "TransformerEncoder": "79b306419a0c804b",
    "ESN": "f3afa1171718ffbe",
    STEP: "eddb44752dfce691",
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


# The fingerprints of all whose source matched its pin. What is missing here was edited in its file.
TEXTBOOK = {name: fingerprint(code) for name, code in pinned_code().items() if digest(code, own=True) == PINS.get(name)}


def step_is_edited() -> bool:
    return fingerprint(step_code()) != TEXTBOOK.get(STEP)


def is_edited(cls: Any) -> bool:
    """Whether a class of torch has lost torch's own `forward`, or another class is not one of the pinned ones."""
    if _is_torchs(cls.__module__):
        forward_home = getattr(cls.forward, "__globals__", {}).get("__name__", "")
        return not _is_torchs(forward_home)
    return not cls.__module__.startswith("relalign.") or fingerprint(cls) != TEXTBOOK.get(cls.__name__)


def edited_classes(model: nn.Module) -> list[str]:
    """The names of the classes in a model that are edited."""
    classes = {type(module) for module in model.modules()}
    return sorted(cls.__name__ for cls in classes if is_edited(cls))


def _is_torchs(module_name: str) -> bool:
    return module_name.startswith("torch.nn.modules.")
