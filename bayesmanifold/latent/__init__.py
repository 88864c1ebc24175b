"""The latent space: its priors, parameterizations, encoders and initial embeddings."""
