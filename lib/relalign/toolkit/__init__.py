"""For users' own data and models: reading files, comparing latent spaces, and taking a model's layers."""
