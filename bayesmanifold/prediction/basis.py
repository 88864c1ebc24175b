"""Gaussian processes in a finite basis, whose weights have a normal posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

import numpy as np
from scipy.linalg import block_diag

from bayesmanifold.backend.arrays import NUMPY_BACKEND, Backend, get_backend
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.gp.kernels import Kernel, KernelSum
from bayesmanifold.prediction.base import Moments

_MIN_RELATIVE_EIGENVALUE = 1e-10
_BLOCK_ENTRIES = 1 << 16


@dataclass(frozen=True)
class MappedKernel:
    """A kernel of `origin + points @ matrix`, for some columns of the data."""

    kernel: Kernel
    origin: Array
    matrix: Array
    columns: slice

    def map_points(self, points: Array) -> Array:
        return self.origin + points @ self.matrix


@dataclass(frozen=True)
class KernelBasis:
    """A constant, then a kernel's Nyström features, scaled to a mean prior variance of 1."""

    source: MappedKernel
    support: Array
    whitener: Array
    variance: float

    @classmethod
    def from_points(cls, source: MappedKernel, points: Array, min_variance: float) -> KernelBasis:
        """Leave out the eigenfunctions that have under `min_variance` of the prior variance."""
        support = source.map_points(points)
        covariance = source.kernel(support, support)
        variance = float(covariance.diagonal().mean())
        eigenvalues, axes = np.linalg.eigh(covariance / variance)
        minimum = len(points) * max(min(min_variance, 0.5 / len(points)), _MIN_RELATIVE_EIGENVALUE)
        mask = eigenvalues > minimum
        return cls(source, support, axes[:, mask] / np.sqrt(eigenvalues[mask]) / variance, variance)

    @property
    def size(self) -> int:
        return 1 + self.whitener.shape[1]

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return the features, (n, size), and the prior variance that they leave, (n,)."""
        kernel, mapped = self.source.kernel, self.source.map_points(points)
        xp = get_backend(cross := kernel(mapped, self.support)).xp
        features = xp.hstack([xp.ones((len(points), 1)), cross @ self.whitener])
        prior = kernel.compute_diagonal(mapped)[0] / self.variance
        return features, xp.maximum(prior + 1 - xp.vecdot(features, features), 0)

    def differentiate(self, points: Array, features: Array) -> tuple[Array, Array]:
        """Return the derivatives of both results of `evaluate`, (n, Q, size) and (n, Q)."""
        kernel, matrix, mapped = (
            self.source.kernel,
            self.source.matrix,
            self.source.map_points(points),
        )
        xp = get_backend(features).xp
        cross = xp.tensordot(matrix, kernel.compute_derivatives(mapped, self.support), 1)
        constant = xp.zeros((len(points), len(matrix), 1))
        tangents = xp.dstack([constant, (cross @ self.whitener).swapaxes(0, 1)])
        prior = kernel.compute_diagonal(mapped)[1] @ matrix.T / self.variance
        return tangents, prior - 2 * xp.matvec(tangents, features)


@dataclass(frozen=True)
class WeightPosterior:
    """The weights of `basis`, followed by the factors' loadings, for the basis's D columns.

    Attributes
    ----------
    means : (D, P)
    noise : (D,)
        The columns' noise variances, by which every covariance here is multiplied.
    factors, groups
        Matrices F, with FᵀF the covariance of a group of columns, and each column's group.
    degrees_of_freedom : (D,)
        Each column's observations, less its effective number of weights.
    signal_ratios : (D,)
        The function's prior variance over the noise.
    typical_covariance, typical_ratio
        Those of a column with the typical noise and number of observations.
    """

    basis: KernelBasis
    means: Array
    noise: Array
    factors: Array
    groups: Index
    degrees_of_freedom: Array
    signal_ratios: Array
    typical_covariance: Array
    typical_ratio: float

    @cached_property
    def whitened_means(self) -> Array:
        return self.means / np.sqrt(self.noise)[:, None]

    @cached_property
    def _typical_factor_variance(self) -> float:
        return float(self.typical_covariance.diagonal()[self.basis.size :].sum())

    def integrate_noise(self) -> Self:
        """Return the variances of Student's t, which allow for the noise being an estimate."""
        return replace(
            self, noise=self.noise * self.degrees_of_freedom / (self.degrees_of_freedom - 2)
        )

    def evaluate(self, points: Array, *, with_jacobians: bool) -> list[Array]:
        """Return the mean and the typical variance in units of the noise, as `linearize` does."""
        (features, remainder), size = self.basis.evaluate(points), self.basis.size
        weights, solved = (
            self.whitened_means[:, :size].T,
            features @ self.typical_covariance[:size, :size],
        )
        xp = get_backend(features).xp
        variance = xp.vecdot(solved, features) + self.typical_ratio * remainder
        moments = [features @ weights, variance[:, None] + self._typical_factor_variance]
        if not with_jacobians:
            return moments
        tangents, remainder_gradient = self.basis.differentiate(points, features)
        gradient = 2 * xp.matvec(tangents, solved) + self.typical_ratio * remainder_gradient
        return [*moments, tangents, gradient[..., None]]

    def compute_variances(self, inputs: Array, remainder: Array, is_needed: Array) -> Array:
        """Return each column's own variance in units of its noise, averaged over each row's inputs.

        `inputs`, (n, points, P), holds the features and any factors. Only the entries that
        `is_needed`, (n, D), marks are certain to be complete.
        """
        variances = remainder.mean(axis=1)[:, None] * self.signal_ratios
        for group, factor in enumerate(self.factors):
            columns = np.flatnonzero(self.groups == group)
            rows = np.flatnonzero(is_needed[:, columns].any(axis=1))
            flat = inputs[rows].reshape(-1, inputs.shape[2]) @ factor[:, : inputs.shape[2]].T
            squares = np.vecdot(flat, flat).reshape(len(rows), inputs.shape[1])
            variances[np.ix_(rows, columns)] += squares.mean(axis=1)[:, None]
        return variances

    def sample_weights(self, rng: np.random.Generator) -> Array:
        """Draw `whitened_means`."""
        draws = rng.normal(size=self.means.shape)
        for group, factor in enumerate(self.factors):
            draws[self.groups == group] @= factor
        return self.whitened_means + draws


class BasisPosterior:
    """The functions of all columns, each in units of its noise, with one variance for them all.

    One factorization of a row's noise then serves every latent point.
    """

    noise_variance = np.ones(1)

    def __init__(self, parts: Sequence[WeightPosterior], backend: Backend = NUMPY_BACKEND) -> None:
        self.backend = backend
        self.parts, self.noise = parts, np.concatenate([part.noise for part in parts])
        self.loadings = np.vstack([part.whitened_means[:, part.basis.size :] for part in parts])
        self.weights = block_diag(*(part.whitened_means[:, : part.basis.size].T for part in parts))
        self.support_size = max(len(part.basis.support) for part in parts)

    def to_backend(self, backend: Backend) -> BasisPosterior:
        """Return the functions with their moments and Jacobians computed there."""

        def move_part(part: WeightPosterior) -> WeightPosterior:
            kernel = cast(KernelSum, part.basis.source.kernel).to_backend(backend)
            return replace(
                part, basis=replace(part.basis, source=replace(part.basis.source, kernel=kernel))
            )

        return BasisPosterior(list(map(move_part, self.parts)), backend)

    def _evaluate(self, points: Array, *, with_jacobians: bool) -> tuple[Array, ...]:
        xp, sizes = self.backend.xp, np.array([len(part.noise) for part in self.parts])

        def combine_parts(index: int, *arrays: Array) -> Array:
            if index % 2 == 0:
                return xp.concatenate(arrays, axis=-1)
            return xp.average(xp.stack(arrays), axis=0, weights=sizes)

        def evaluate_block(rows: slice) -> list[Array]:
            results = [p.evaluate(points[rows], with_jacobians=with_jacobians) for p in self.parts]
            return (
                list(map(combine_parts, range(len(results[0])), *results, strict=True))
                if results[1:]
                else results[0]
            )

        blocks = self.backend.split_rows(len(points), self.support_size, _BLOCK_ENTRIES)
        return tuple(map(xp.concatenate, zip(*map(evaluate_block, blocks), strict=True)))

    def predict_moments(self, points: Array) -> Moments:
        return Moments(*self._evaluate(points, with_jacobians=False))

    def linearize(self, points: Array) -> tuple[Array, ...]:
        """See `FunctionPosterior`. The tangents are the features' derivatives."""
        return self._evaluate(points, with_jacobians=True)

    def compute_variances(self, points: Array, factors: Array, is_needed: Array) -> Array:
        """Return each column's own variance, averaged over `points`, (n, points, Q).

        `factors` is (n, points, R), or has no last entries for the function alone.
        """
        variances = []
        for part in self.parts:
            features, remainder = part.basis.evaluate(points.reshape(-1, points.shape[2]))
            inputs = np.concatenate([features.reshape(*points.shape[:2], -1), factors], axis=2)
            mask = is_needed[:, part.basis.source.columns]
            variances.append(
                part.compute_variances(inputs, remainder.reshape(points.shape[:2]), mask)
            )
        return np.hstack(variances)

    def sample_functions(self, points: Array, rng: np.random.Generator) -> tuple[Array, ...]:
        """Draw weights. Return the functions, the bases' remaining variance and the loadings."""
        results = []
        for part in self.parts:
            (features, remainder), size = part.basis.evaluate(points), part.basis.size
            weights = part.sample_weights(rng).T
            variance = remainder[:, None] * part.signal_ratios
            results.append((features @ weights[:size], variance, weights[size:]))
        mean, variance, loadings = map(np.hstack, zip(*results, strict=True))
        return mean, variance, loadings.T
