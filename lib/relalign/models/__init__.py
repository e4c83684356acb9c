"""The eleven forecasters of the paper, and the way to add a twelfth.

Shapes use fixed letters: B windows, L past steps, H future steps, d channels and k latent features.

| file | what it holds |
|---|---|
| `config.py` | `Config`: the sizes and options that a model is built from |
| `base.py` | `Forecaster`: an encoder, a propagator and a decoder in a row |
| `mlp.py`, `recurrent.py`, `transformer.py` | the parts of each family |
| `propagators.py` | the Koopman operator and the neural ODE, which any family can use |
| `esn.py` | the echo-state network |
| `paper.py` | the table that combines these parts into the paper's models |
| `registry.py` | `make_model` and `add_model`: models by name |
| `shapes.py` | `check_shapes`, which names a part that does not fit |
"""

from relalign.models.base import Builder, Forecaster, compose, readout
from relalign.models.config import OPTIONS, SOLVERS, TUNABLE, Config, check_config
from relalign.models.paper import BUILT_IN, PAPER_MODELS
from relalign.models.registry import (
    FAMILIES,
    MODELS,
    ORIGINS,
    SEARCHES,
    add_model,
    build,
    configure,
    family,
    make_model,
    own_defaults,
)
from relalign.models.shapes import check_shapes

__all__ = [
    "BUILT_IN", "FAMILIES", "MODELS", "OPTIONS", "ORIGINS", "PAPER_MODELS", "SEARCHES", "SOLVERS", "TUNABLE",
    "Builder", "Config", "Forecaster", "add_model", "build", "check_config", "check_shapes", "compose", "configure",
    "family", "make_model", "own_defaults", "readout",
]  # fmt: skip
