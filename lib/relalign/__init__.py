"""Compare the latent spaces of neural forecasters through anchor-based relative embeddings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relalign.data.readers import read
    from relalign.data.systems import add_flow, add_map, load_system
    from relalign.engine.run import load, pretrained
    from relalign.engine.single import train
    from relalign.models import add_model, make_model
    from relalign.relative import add_method, alignment_score, relative_embedding, score
    from relalign.similarity.activations import layers
    from relalign.similarity.comparison import compare
    from relalign.training import add_loss

__all__ = [
    "add_flow", "add_loss", "add_map", "add_method", "add_model", "alignment_score", "compare", "layers", "load",
    "load_system", "make_model", "pretrained", "read", "relative_embedding", "score", "train",
]  # fmt: skip
_HOMES = {
    "data.readers": ("read",),
    "data.systems": ("add_flow", "add_map", "load_system"),
    "engine.run": ("load", "pretrained"),
    "engine.single": ("train",),
    "models": ("add_model", "make_model"),
    "relative": ("add_method", "alignment_score", "relative_embedding", "score"),
    "similarity.activations": ("layers",),
    "similarity.comparison": ("compare",),
    "training": ("add_loss",),
}


def __getattr__(name: str) -> Any:
    """Names are imported at first use, since torch takes seconds to load and `relalign --help` does not need it."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"relalign.{home}"), name)
    if name in ("errors", "grid", "models", "study", "training"):
        return import_module(f"relalign.{name}")
    raise AttributeError(f"module 'relalign' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
