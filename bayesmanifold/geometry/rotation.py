"""Select one member of each orbit of a rotation symmetry, so that no sampler explores the orbit.

A matrix V represents its orbit when U'V is lower-triangular, for fixed orthonormal axes U. The
entries above that diagonal then hold auxiliary variables: independent normals of scale `unit`.
"""

from collections.abc import Callable

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array

#: From a vector to a log density and its gradient.
type Objective = Callable[[Array], tuple[float, Array]]


class RotationConstraint:
    """The density of such representatives, where U holds the principal axes of `reference`.

    The matrix is `vector[entries]`, and only its `columns` rotate. Unless it is `free_to_rotate`,
    the constraint changes nothing.
    """

    def __init__(
        self,
        entries: slice,
        reference: Array,
        *,
        free_to_rotate: bool,
        columns: slice = slice(None),
    ) -> None:
        self.entries, self.columns = entries, columns
        self._column_selector = np.eye(reference.shape[1])[columns]
        left, _, right = np.linalg.svd(reference[:, columns], full_matrices=False)
        rank = len(right)
        self.is_active = free_to_rotate and rank > 1
        self.axes = left if self.is_active else left @ right
        self.auxiliary_mask = np.triu(np.full((rank, rank), float(self.is_active)), 1)
        # Auxiliary variables take the matrix's scale, so that rounding error dominates neither.
        self.unit = float(np.sqrt(np.mean(reference[:, columns] ** 2))) + 1e-300
        self._jacobian_exponents = np.arange(rank - 1, 0, -1.0)

    def _get_matrix(self, vector: Array) -> Array:
        return vector[self.entries].reshape(len(self.axes), -1)[:, self.columns]

    def _add_along_axes(self, vector: Array, coordinates: Array) -> Array:
        """Add `axes @ coordinates` to the matrix. NumPy overwrites `vector`."""
        change = self.axes @ (coordinates @ self._column_selector)
        return get_backend(vector).add_at(vector, self.entries, change.ravel())

    def drop_auxiliary(self, vector: Array) -> Array:
        """Return the model's vector that a constrained vector represents."""
        auxiliary = self.auxiliary_mask * (self.axes.T @ self._get_matrix(vector))
        return self._add_along_axes(vector.copy(), -auxiliary)

    def constrain(self, vector: Array, like: Array | None = None) -> Array:
        """Rotate a model's vector, and give it the signs and auxiliary variables of `like`."""
        vector = vector.copy()
        if self.is_active:
            matrix, identity = self._get_matrix(vector), np.eye(len(self.auxiliary_mask))
            target = identity if like is None else self.axes.T @ self._get_matrix(like)
            rotation, triangle = np.linalg.qr(matrix.T @ self.axes)
            rotation *= np.where(triangle.diagonal() * target.diagonal() < 0, -1, 1)
            matrix[:] = matrix @ rotation + self.axes @ (self.auxiliary_mask * target)
        return vector

    def __call__(self, density: Objective, vector: Array) -> tuple[float, Array]:
        """Return the constrained log density, with its Jacobian, and the gradient."""
        if not self.is_active:
            return density(vector)
        backend, coordinates = get_backend(vector), self.axes.T @ self._get_matrix(vector)
        auxiliary, diagonal = self.auxiliary_mask * coordinates, coordinates.diagonal()[:-1]
        value, gradient = density(self._add_along_axes(vector.copy(), -auxiliary))
        auxiliary /= self.unit
        log_jacobian = self._jacobian_exponents @ backend.xp.log(abs(diagonal))
        value += log_jacobian - backend.xp.vdot(auxiliary, auxiliary) / 2

        change = (
            -self.auxiliary_mask * (self.axes.T @ self._get_matrix(gradient))
            - auxiliary / self.unit
        )
        on_diagonal = slice(None, -1, len(change) + 1)
        change = backend.set_at(change.ravel(), on_diagonal, self._jacobian_exponents / diagonal)
        return value, self._add_along_axes(gradient, change.reshape(auxiliary.shape))

    def constrain_precision(self, precision: Array) -> Array:
        """Convert the model's precision matrix to that of the constrained density."""
        axes, columns = np.nonzero(self.auxiliary_mask)
        directions = np.zeros((len(axes), len(precision)))
        for direction, axis, column in zip(directions, axes, columns, strict=True):
            self._get_matrix(direction)[:, column] = self.axes[:, axis]
        precision = precision - directions.T @ (directions @ precision)
        return precision - (precision @ directions.T - directions.T / self.unit**2) @ directions
