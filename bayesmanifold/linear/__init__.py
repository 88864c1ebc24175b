"""Linear factor models."""
