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
    "Forecaster": "005464d883da6656fa60ce325dabc817",
    "MLPEncoder": "dce35150e3ddbc124ef76f0ba97ce157",
    "MLPDecoder": "3a973e276ce46ace4d8547e0b070d069",
    "Identity": "709ed030b8e0e84e250b12a747d3f02d",
    "Koopman": "ebff0bf02e96c86d85c38aa9ce8274fa",
    "NeuralODE": "cc93375ce5a85358b83987f0a1ce14b9",
    "GRUEncoder": "0508aaf2fca95536c081b43c5686002d",
    "LatentGRU": "2f4842f83bca5029724ae71e629c99b4",
    "AutoregressiveGRU": "99901c7b54dc8b7abeb9bb33da4e1eae",
    "GRUDecoder": "82216fe5b558fafa72185559966a4ef2",
    "Block": "262e9dfaf21e90923ae31dd2f82e7970",
    "CausalTransformer": "1e2136027b7a7c8aa7f5837223b215e1",
    "TransformerEncoder": "78c1d4995cd9d4a242e46a6e344760f0",
    "ESN": "664cf10c5ae30267209b268b46a0396d",
    STEP: "ac8ecd01cf2dcef7a9a36745b0ec52a6",
}
CLASSES = [
    Forecaster, MLPEncoder, MLPDecoder, Identity, Koopman, NeuralODE, GRUEncoder, LatentGRU, AutoregressiveGRU,
    GRUDecoder, Block, CausalTransformer, TransformerEncoder, ESN,
]  # fmt: skip


def step_code() -> list:
    """The code that the steps of `adam.py` and `step.py` stand for, or run beside.

    Only each function's own lines count: what it calls, such as the choice of batches, runs as written anyway.
    """
    functions = [
        training.training_loop,
        training.TrainingState.__init__,
        training.TrainingState.set_learning_rate,
        training.torch_optimizer,
        training.batch_loss,
        training.validate,
    ]
    own_lines = [getattr(function, "__code__", function) for function in functions]
    return [*own_lines, training.mse, training.clip_grad_norm_, training.OPTIMIZERS]


def pinned_code() -> dict[str, Any]:
    """All that is pinned, by its name in `PINS`."""
    return {cls.__name__: cls for cls in CLASSES} | {STEP: step_code()}


def step_is_edited() -> bool:
    """Whether the training loop differs from the one that the fast steps were written for."""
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
