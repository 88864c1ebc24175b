"""Priors as data, and how they become variables of a PyMC model."""
