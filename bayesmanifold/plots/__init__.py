"""Plots of a fitted estimator. Each draws on `ax`, or on a new figure, and returns the axes."""
