"""The predictive distribution of a fit, and its average over draws."""
