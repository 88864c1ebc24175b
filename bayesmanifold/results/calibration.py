"""Turn class means into probabilities, by how they fared on rows that a fit had not seen."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.data import ClassLabels
from bayesmanifold.prediction.base import Moments

# A mean m estimates the probability (m + 1) / 2, but strays past 0 and 1. The logarithms of
# those estimates are softened by this much, shared among the classes.
_SOFTENING = 0.1
# These weights use that estimate unchanged.
_DEFAULT_WEIGHTS = np.array([1e-3, 1.0, 0.0])
# Means that barely vary would otherwise earn huge weights by chance.
_WEIGHT_SD = 2.0


@dataclass(frozen=True, eq=False)
class Calibration:
    """A softmax over one increasing function of each class's mean, so the largest mean still wins.

    Attributes
    ----------
    rows, means
        The held-out rows' indices, and their class means from a fit without them.
    extra_variance
        By how much those means erred more than their Gaussian process expected.
    """

    rows: Index
    means: Array
    weights: Array
    extra_variance: float

    @classmethod
    def fit(cls, labels: ClassLabels, rows: Index, predicted: Moments) -> Calibration:
        if not len(rows):
            return cls(rows, predicted.mean, _DEFAULT_WEIGHTS, 0.0)
        signs, terms = labels.signs[rows], _compute_terms(predicted.mean)
        # As in Platt's scaling: n right answers do not prove that the next is certain.
        smoothing = 1 / (len(rows) + 2)
        targets = (1 - smoothing) * (signs > 0) + smoothing / signs.shape[1]

        def compute_loss(weights: Array) -> tuple[float, Array]:
            log_probabilities = log_softmax(terms @ weights, axis=1)
            prior_gradient = (weights - _DEFAULT_WEIGHTS) / _WEIGHT_SD**2
            value = prior_gradient @ (weights - _DEFAULT_WEIGHTS) / 2 - np.vdot(
                targets, log_probabilities
            )
            return value, prior_gradient + np.tensordot(np.exp(log_probabilities) - targets, terms)

        bounds = [(1e-3, None), (0, None), (0, None)]
        weights = minimize(compute_loss, _DEFAULT_WEIGHTS, jac=True, bounds=bounds, tol=1e-12).x
        extra = np.mean((signs - predicted.mean) ** 2 - predicted.variance)
        return cls(rows, predicted.mean, weights, max(float(extra), 0.0))

    def log_probabilities(self, means: Array) -> Array:
        return log_softmax(_compute_terms(means) @ self.weights, axis=1)

    def compute_losses(self, labels: ClassLabels) -> Array:
        """Return each held-out row's log loss."""
        return -self.log_probabilities(self.means)[labels.signs[self.rows] > 0]


def _compute_terms(means: Array) -> Array:
    """Return the means, and soft logarithms of their distances from -1 and from 1."""
    unit = 4 * _SOFTENING / means.shape[1]
    above, below = (np.arcsinh((1 + sign * means) / unit) for sign in (1, -1))
    return np.stack([means, above, -below], axis=-1)
