"""Naive reference implementations, which share no code with the package."""

import numpy as np
from pytensor.compile.mode import Mode
from scipy.stats import multivariate_normal

PYTHON = Mode("py", "fast_compile")


def compute_column_log_likelihood(centered, covariance):
    total = 0.0
    for column in centered.T:
        observed_mask = ~np.isnan(column)
        total += multivariate_normal(cov=covariance[np.ix_(observed_mask, observed_mask)]).logpdf(
            column[observed_mask]
        )
    return total


def compute_jacobians(posterior, points):
    """Return a GP posterior's mean and variance, then their Jacobians."""
    mean, variance, tangents, variance_jacobian = posterior.linearize(points)
    return mean, variance, tangents @ posterior.weights, variance_jacobian


def rbf(left, right, amplitude, lengthscale):
    squares = np.sum(((left[:, None] - right) / lengthscale) ** 2, axis=2)
    return amplitude**2 * np.exp(-squares / 2)


def compute_numerical_gradient(function, point, step=1e-6):
    gradient = np.zeros(np.shape(point))
    for index in np.ndindex(gradient.shape):
        perturbation = np.zeros(gradient.shape)
        perturbation[index] = step
        gradient[index] = (function(point + perturbation) - function(point - perturbation)) / (
            2 * step
        )
    return gradient


def get_point_estimate(fit):
    return {name: draws.values[0, 0] for name, draws in fit.idata_["posterior"].items()}


def get_joint_noise_variance(fit):
    return float(get_point_estimate(fit)["noise_sd"] ** 2)


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((np.asarray(actual) - expected) ** 2))
