"""Compare the latent spaces of neural forecasters through anchor-based relative embeddings."""

from relalign.relative import alignment_score, relative_embedding

__all__ = ["alignment_score", "relative_embedding"]
