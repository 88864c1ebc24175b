"""Kernels, and the solvers of Gaussian process likelihoods."""
