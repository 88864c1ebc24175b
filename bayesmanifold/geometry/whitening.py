"""Linear changes of variable under which a posterior is roughly standard normal.

They are built on the host. `apply`, `unwhiten` and `compute_vjp` take NumPy or JAX arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.linalg import blas

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.cholesky import compute_inverse_cholesky
from bayesmanifold.backend.linalg import Array

_DIFFERENCE_STEP = 1e-3
# Along a flat or convex direction, terms beyond the quadratic bound the posterior.
_MIN_CURVATURE = 0.05


class Whitening(Protocol):
    """A matrix A such that AA' approximates the posterior covariance.

    `unwhiten`, `compute_vjp` and `whiten` multiply by A, its transpose and its inverse.
    """

    def unwhiten(self, whitened: Array) -> Array: ...
    def compute_vjp(self, gradient: Array) -> Array: ...
    def whiten(self, vector: Array) -> Array: ...
    def compute_log_determinant(self) -> float: ...


class DenseWhitening:
    """The whitening of a dense precision matrix."""

    def __init__(self, precision: Array) -> None:
        self.inverse_factor = compute_inverse_cholesky(precision)

    def _multiply(self, vector: Array, *, transpose: bool) -> Array:
        if isinstance(vector, np.ndarray):
            return blas.dtrmv(self.inverse_factor, vector, lower=True, trans=transpose)
        return vector @ (self.inverse_factor if transpose else self.inverse_factor.T)

    def unwhiten(self, whitened: Array) -> Array:
        return self._multiply(whitened, transpose=True)

    def compute_vjp(self, gradient: Array) -> Array:
        return self._multiply(gradient, transpose=False)

    def whiten(self, vector: Array) -> Array:
        return blas.dtrsv(self.inverse_factor, vector, lower=True, trans=True)

    def compute_log_determinant(self) -> float:
        return float(np.log(self.inverse_factor.diagonal()).sum())


class FiniteDifferenceWhitening:
    """From the Hessian at `center`, by differences of the gradient along the axes of `basis`."""

    def __init__(self, gradient: Callable[[Array], Array], center: Array, basis: Whitening) -> None:
        directions = np.array([basis.unwhiten(axis) for axis in np.eye(len(center))])
        gradients = np.array([gradient(center + step) for step in _DIFFERENCE_STEP * directions])
        hessian = np.nan_to_num(directions @ (gradients - gradient(center)).T / _DIFFERENCE_STEP)
        curvatures, axes = np.linalg.eigh(-(hessian + hessian.T) / 2)
        curvatures = np.maximum(np.abs(curvatures), _MIN_CURVATURE)
        self.matrix = directions.T @ (axes / np.sqrt(curvatures) @ axes.T)

    def unwhiten(self, whitened: Array) -> Array:
        return self.matrix @ whitened

    def compute_vjp(self, gradient: Array) -> Array:
        return gradient @ self.matrix

    def whiten(self, vector: Array) -> Array:
        return np.linalg.solve(self.matrix, vector)

    def compute_log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.matrix)[1])


class RowScales(NamedTuple):
    """One symmetric (Q, Q) matrix for each row of a variable."""

    blocks: Array

    @classmethod
    def from_precision(cls, blocks: Array) -> Self:
        """Return the inverse square roots of the precision matrices `blocks`."""
        values, axes = np.linalg.eigh(blocks)
        return cls(axes / np.sqrt(values)[:, None, :] @ axes.mT)

    def apply(self, values: Array) -> Array:
        rows = values.reshape(len(self.blocks), -1)
        return get_backend(values).xp.matvec(self.blocks, rows).ravel()

    def invert(self) -> Self:
        return type(self)(np.linalg.inv(self.blocks))

    def compute_log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.blocks)[1].sum())


class ColumnScales(RowScales):
    """One symmetric matrix for each column of a variable."""

    def apply(self, values: Array) -> Array:
        columns = values.reshape(-1, len(self.blocks)).T
        return get_backend(values).xp.matvec(self.blocks, columns).T.ravel()


class SubspaceScales(NamedTuple):
    """Scales for each column of a matrix: along each axis, and in their orthogonal complement."""

    axes: Array  # (n, Q), orthonormal
    axis_scales: Array  # (Q, columns)
    complement_scales: Array  # (columns,)

    def apply(self, values: Array) -> Array:
        matrix = values.reshape(len(self.axes), -1)
        corrections = (self.axis_scales - self.complement_scales) * (self.axes.T @ matrix)
        return (self.complement_scales * matrix + self.axes @ corrections).ravel()

    def invert(self) -> SubspaceScales:
        return SubspaceScales(self.axes, 1 / self.axis_scales, 1 / self.complement_scales)

    def compute_log_determinant(self) -> float:
        isotropic_term = len(self.axes) * np.log(self.complement_scales).sum()
        return float(isotropic_term + np.log(self.axis_scales / self.complement_scales).sum())


@dataclass(frozen=True)
class BlockWhitening:
    """A symmetric operator on each of some slices of the vector, then a scale for every entry."""

    blocks: Sequence[tuple[slice, RowScales | SubspaceScales]]
    scales: Array

    def unwhiten(self, whitened: Array) -> Array:
        return self._apply_blocks(whitened.copy()) * self.scales

    def compute_vjp(self, gradient: Array) -> Array:
        return self._apply_blocks(gradient * self.scales)

    def whiten(self, vector: Array) -> Array:
        inverses = [(entries, operator.invert()) for entries, operator in self.blocks]
        return BlockWhitening(inverses, 1 / self.scales).compute_vjp(vector)

    def compute_log_determinant(self) -> float:
        block_terms = [operator.compute_log_determinant() for _, operator in self.blocks]
        return float(np.log(self.scales).sum() + sum(block_terms))

    def _apply_blocks(self, vector: Array) -> Array:
        for entries, operator in self.blocks:
            vector = get_backend(vector).set_at(vector, entries, operator.apply(vector[entries]))
        return vector
