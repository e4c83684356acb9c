"""Compare the latent spaces of neural forecasters through anchor-based relative embeddings.

The usual way in is `import relalign as ra`. `_HOMES` below says in which module each public name is defined.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relalign.ablation import ablate
    from relalign.grid import load, pretrained
    from relalign.measurements import add_measurement, measure
    from relalign.metrics import add_metric
    from relalign.models import add_model, make_model
    from relalign.relative import add_method, alignment_score, relative_embedding, score
    from relalign.systems.registry import add_flow, add_map, load_system
    from relalign.toolkit.activations import layers
    from relalign.toolkit.comparison.compare import compare
    from relalign.toolkit.one_model import train
    from relalign.toolkit.readers import read
    from relalign.training import add_loss

__all__ = [
    "ablate",
    "add_flow", "add_loss", "add_map", "add_measurement", "add_method", "add_metric", "add_model", "alignment_score",
    "compare", "layers", "load", "load_system", "make_model", "measure", "pretrained", "read", "relative_embedding",
    "score", "train",
]  # fmt: skip
_HOMES = {
    "ablation": ("ablate",),
    "grid": ("load", "pretrained"),
    "measurements": ("add_measurement", "measure"),
    "metrics": ("add_metric",),
    "models": ("add_model", "make_model"),
    "relative": ("add_method", "alignment_score", "relative_embedding", "score"),
    "systems.registry": ("add_flow", "add_map", "load_system"),
    "toolkit.activations": ("layers",),
    "toolkit.one_model": ("train",),
    "toolkit.readers": ("read",),
    "toolkit.comparison.compare": ("compare",),
    "training": ("add_loss",),
}


def __getattr__(name: str) -> Any:
    """Names are imported at first use, since torch takes seconds to load and `relalign --help` does not need it."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"relalign.{home}"), name)
    if name in ("errors", "grid", "measurements", "metrics", "models", "study", "training"):
        return import_module(f"relalign.{name}")
    raise AttributeError(f"module 'relalign' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
