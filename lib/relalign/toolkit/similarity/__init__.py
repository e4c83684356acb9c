"""`compare`: metrics, nulls and intervals for any latent spaces."""
