"""A prior that separates classes (Urtasun and Darrell 2007)."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.linalg import eigh

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.data import ClassLabels
from bayesmanifold.latent.embeddings import embed_pca
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.latent.rows import LatentRows
from bayesmanifold.priors.declarations import Tensors

# This fraction of the total covariance is added to the within-class one, which keeps J finite.
_RIDGE = 0.01
_JITTER = 1e-9
_MAX_PRINCIPAL_COMPONENTS = 40


def _get_memberships(rows: LatentRows) -> Array:
    return (rows.average(cast(ClassLabels, rows.dataset.class_labels).signs) + 1) / 2


def _compute_covariances[T: (Array, TensorVariable)](memberships: Array, latent: T) -> tuple[T, T]:
    """Return the covariances within and between classes."""
    centered = latent - latent.mean(axis=0)
    sums = (memberships / np.sqrt(memberships.sum(axis=0) + 1e-300)).T @ centered
    between, total = sums.T @ sums / len(memberships), centered.T @ centered / len(memberships)
    return (1 + _RIDGE) * total - between, between


def compute_discriminants(rows: LatentRows, values: Array) -> Array:
    """Return an initial embedding: linear discriminants, padded with principal components."""
    rank = max(rows.n_components, min(_MAX_PRINCIPAL_COMPONENTS, len(values) // 2, values.shape[1]))
    within, between = _compute_covariances(
        _get_memberships(rows), scores := embed_pca(values, rank)
    )
    axes = eigh(between + 0.01 * within, within + 0.1 * np.eye(rank))[1]
    return scores @ axes[:, : -rows.n_components - 1 : -1]


@dataclass(frozen=True, eq=False)
class DiscriminativePrior(LatentPrior):
    """exp(-1 / (s² J)), where 1 / s² is `strength` times the number of entries in the data."""

    strength: float
    is_isotropic = ignores_features = True

    @cached_property
    def _memberships(self) -> Array:
        return _get_memberships(self.rows)

    @property
    def _inverse_variance(self) -> float:
        return self.strength * self.rows.shape[0] * self.rows.dataset.shape[1]

    def compute_log_density(self, latent: TensorVariable, parameters: Tensors) -> TensorVariable:
        within, between = _compute_covariances(self._memberships, latent)
        identity = np.eye(self.rows.n_components)
        separation = (pt.linalg.solve(within + _JITTER * identity, between) * identity).sum()
        return -self._inverse_variance / (separation + _JITTER)

    def compute_row_precision(self, point: Point) -> Array:
        within, between = _compute_covariances(self._memberships, point["latent"])
        inverse = np.linalg.inv(within + _JITTER * np.eye(self.rows.n_components))
        derivative = self._inverse_variance / (np.vdot(inverse, between) + _JITTER) ** 2
        return 2 * derivative / self.rows.shape[0] * inverse @ between @ inverse
