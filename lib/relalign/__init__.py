"""Compare the latent spaces of neural forecasters through anchor-based relative embeddings."""

from relalign.data.systems import add_flow, add_map, load_system
from relalign.models import add_model, make_model
from relalign.relative import alignment_score, relative_embedding
from relalign.similarity.comparison import compare

__all__ = [
    "add_flow",
    "add_map",
    "add_model",
    "alignment_score",
    "compare",
    "load_system",
    "make_model",
    "relative_embedding",
]
