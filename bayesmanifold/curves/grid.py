"""A regular grid over the latent domain, with a spline basis on its nodes."""

from dataclasses import dataclass
from functools import cache, cached_property, reduce

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.interpolate import BSpline

from bayesmanifold.backend.linalg import Array

#: By the number of components: the available basis sizes, and the nodes for each knot.
BASIS_SIZES = {1: (17, 25, 37, 55, 81, 121), 2: (49, 100, 196)}
_NODES_PER_KNOT = {1: 6, 2: 3}
_MIN_KNOTS = 4


@dataclass(frozen=True, eq=False)
class Grid:
    """An interval or rectangle from `low` to `low + span`. A closed grid omits its upper end."""

    low: Array
    span: Array
    knots: tuple[int, ...]
    closed: bool = False

    @classmethod
    def from_bounds(cls, low: Array, high: Array, basis_size: int, closed: bool = False) -> Grid:
        """Divide about `basis_size` basis functions between the axes, according to their spans."""
        span = np.maximum(high - low, 1e-3 * (high - low).max())
        if len(span) == 1:
            return cls(low, span, (basis_size,), closed)
        knot_count = round(np.sqrt(basis_size * span[0] / span[1]))
        knot_count = int(np.clip(knot_count, _MIN_KNOTS, basis_size // _MIN_KNOTS))
        return cls(low, span, (knot_count, basis_size // knot_count))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(knots * _NODES_PER_KNOT[len(self.knots)] for knots in self.knots)

    @cached_property
    def step(self) -> Array:
        return self.span / (np.array(self.shape) - (not self.closed))

    @cached_property
    def nodes(self) -> Array:
        return self.low + self.step * np.indices(self.shape).reshape(len(self.shape), -1).T

    def find_corners(self, latent: Array) -> tuple[NDArray[np.int32], Array]:
        """Return the nodes around each latent point, and their multilinear weights."""
        nodes, weights = np.zeros((1, len(latent)), np.int32), np.ones((1, len(latent)))
        for count, scaled in zip(self.shape, ((latent - self.low) / self.step).T, strict=True):
            floor = np.floor(scaled) if self.closed else np.floor(scaled).clip(0, count - 2)
            fraction, lower = scaled - floor, floor.astype(np.int32)
            ends = (lower % count, (lower + 1) % count) if self.closed else (lower, lower + 1)
            nodes = np.concatenate([nodes * count + end for end in ends])
            weights = np.concatenate([weights * (1 - fraction), weights * fraction])
        return nodes.T, weights.T

    def build_binning_matrix(self, latent: Array, weights: Array) -> sparse.csc_array:
        """Return the weighted linear binning matrix, (n_nodes, n_rows)."""
        nodes, fractions = self.find_corners(latent)
        column_starts = np.arange(0, nodes.size + 1, nodes.shape[1], dtype=np.int32)
        entries = (fractions * weights[:, None]).ravel(), nodes.ravel(), column_starts
        return sparse.csc_array(entries, shape=(int(np.prod(self.shape)), len(latent)))

    def interpolate(self, node_values: Array, latent: Array) -> Array:
        return self.build_binning_matrix(latent, np.ones(len(latent))).T @ node_values

    def compute_differences(self, node_values: Array) -> Array:
        """Return central differences on each axis, (n_components, n_nodes, n_columns)."""
        if self.closed:
            return (np.roll(node_values, -1, axis=0) - np.roll(node_values, 1, axis=0))[None] / 2
        gridded = node_values.reshape(*self.shape, -1)
        differences = [np.gradient(gridded, axis=axis) for axis in range(len(self.shape))]
        return np.reshape(differences, (len(differences), *node_values.shape))

    def build_basis(self) -> tuple[Array, Array]:
        """Return the basis at the nodes, and the roughness penalty for a domain of unit size."""
        if self.closed:
            return _build_fourier_basis(self.knots[0], self.shape[0])
        bases, grams = zip(
            *map(_build_cubic_basis, self.knots, self.shape, strict=True), strict=True
        )
        if len(bases) == 1:
            return bases[0], grams[0][2]
        aspect = (self.span[0] / self.span[1]) ** 2
        # The thin-plate penalty.
        terms = zip((1 / aspect, 2, aspect), grams[0][::-1], grams[1], strict=True)
        penalty = reduce(np.add, (factor * np.kron(left, right) for factor, left, right in terms))
        return np.kron(*bases).astype(float), penalty


@cache
def _build_cubic_basis(size: int, node_count: int) -> tuple[Array, list[Array]]:
    """Return cubic B-splines on [0, 1], and the Gram matrices of their derivatives 0 to 2."""
    interval_count = size - 3
    splines = BSpline(np.arange(-3, size + 1) / interval_count, np.eye(size), 3)
    points, weights = np.polynomial.legendre.leggauss(4)
    points = (np.arange(interval_count)[:, None] + (points + 1) / 2).ravel() / interval_count
    root_weights = np.sqrt(np.tile(weights, interval_count) / 2 / interval_count)
    weighted = [splines(points, order).T * root_weights for order in range(3)]
    return splines(np.linspace(0, 1, node_count)), [values @ values.T for values in weighted]


@cache
def _build_fourier_basis(size: int, node_count: int) -> tuple[Array, Array]:
    """The first harmonic is unpenalized, so that a closed curve does not shrink."""
    harmonics = np.arange(1, size + 1) // 2
    phases = np.outer(np.arange(node_count) / node_count, 2 * np.pi * harmonics)
    penalty = (2 * np.pi) ** 4 / 2 * np.maximum(harmonics**2 - 1.0, 0) ** 2
    return np.cos(phases - np.pi / 2 * (np.arange(size) % 2)), np.diag(penalty)
