"""The interface of a piecewise linear manifold."""

from typing import Protocol, Self

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.curves.grid import Grid

BLOCK_SIZE = 1 << 18  # entries in one block of rows


class FittedManifold(Protocol):
    """Latent coordinates have shape (n_rows, n_components), in the data's units of length."""

    @property
    def vertices(self) -> Array:
        """(n_vertices, n_features)."""

    @property
    def vertex_coordinates(self) -> Array:
        """(n_vertices, n_components)."""

    @property
    def span(self) -> Array:
        """The extent of the latent domain, (n_components,)."""

    def project_rows(self, values: Array) -> tuple[Array, Array]:
        """Return each row's projection index and squared distance, over its observed entries."""

    def evaluate_points(self, latent: Array) -> Array:
        """Return the points at `latent`, extrapolated linearly outside the domain."""

    def subtract_coordinates(self, latent: Array, origins: Array) -> Array:
        """Return the shortest displacement from `origins` to `latent`."""


class Manifold(FittedManifold, Protocol):
    """What fitting needs besides."""

    def build_grid(self, basis_size: int) -> Grid:
        """Return a grid over the whole latent domain."""

    def reparameterize(self, latent: Array, weights: Array, basis_size: int) -> tuple[Grid, Array]:
        """Return the grid of the next smoothing step, and the rows' coordinates on it."""

    def orient(self, latent: Array, origin: Array | None) -> tuple[Self, Array]:
        """Return the manifold and `latent` in the canonical orientation."""

    def compute_overshoot(self, latent: Array) -> Array | float:
        """Return the distance by which each row exceeds the trusted range of extrapolation."""


def mask_missing(values: Array) -> tuple[Array, Array]:
    """Return `values` with 0 for NaN, and a 0/1 observed mask: one row if all are complete."""
    is_missing = np.isnan(values)
    if is_missing.any():
        return np.where(is_missing, 0, values), 1.0 - is_missing
    return values, np.ones((1, values.shape[1]))
