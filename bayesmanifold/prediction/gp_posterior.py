"""A Gaussian process's posterior over the latent space.

It is factorized and evaluated by the back end that owns the kernel's parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import block_diag

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.gp.exact import Factorization, find_missing_patterns
from bayesmanifold.gp.inducing_posterior import InducingPosterior
from bayesmanifold.gp.kernels import Kernel
from bayesmanifold.gp.spectral import SpectralFactorization
from bayesmanifold.prediction.base import Moments

_BLOCK_ENTRIES = 1 << 19


class GPPosterior(ABC):
    """The posterior of the noiseless, centered columns: its mean is k(z, support) @ weights.

    `inflation` scales the whole covariance, noise included, which leaves the mean unchanged.
    Variances have one column, or one for each feature if training values were missing or each
    feature has its own noise. `noise_variance` is a scalar, or has shape (D,).
    """

    log_likelihood: float
    #: Each column's group. Columns with the same missing pattern and noise share a variance.
    column_groups: Index | slice = slice(None)

    def __init__(
        self, kernel: Kernel, support: Array, weights: Array, variance: Array, inflation: float
    ) -> None:
        self.kernel, self.support, self.weights = kernel, support, weights
        self.backend = get_backend(weights)
        self.inflation, self.noise_variance = inflation, inflation * variance

    @abstractmethod
    def _explain_variance(self, cross: Array, tangents: Array) -> Iterator[tuple[Array, Array]]:
        """Yield reductions of the prior variance, and half their derivatives, by group.

        Each pair is one group's, or has a last axis over several.

        `cross` is the covariances with the support, (N, M), and `tangents` is their derivatives,
        (Q or 0, N, M).
        """

    def predict_moments(self, points: Array) -> Moments:
        return Moments(*self._evaluate(points, with_jacobians=False))

    def linearize(self, points: Array) -> tuple[Array, ...]:
        """See `FunctionPosterior`. The tangents are the covariances' derivatives."""
        return self._evaluate(points, with_jacobians=True)

    def average(self, points: Array) -> Array:
        """Average the mean over the middle axis of `points`, (N, draws, Q)."""
        backend, means, size = self.backend, [], len(self.support)
        for rows in backend.split_rows(len(points), points.shape[1] * size, _BLOCK_ENTRIES):
            cross = self.kernel(points[rows].reshape(-1, points.shape[2]), self.support)
            pooled = cross.reshape(-1, points.shape[1], size).mean(axis=1)
            means.append(backend.matmul(pooled, self.weights))
        return backend.xp.concatenate(means)

    def _evaluate(self, points: Array, *, with_jacobians: bool) -> tuple[Array, ...]:
        backend, xp, support, size = self.backend, self.backend.xp, self.support, len(self.support)

        def evaluate_block(block: Array) -> tuple[Array, ...]:
            cross = self.kernel(block, support)
            tangents = (
                self.kernel.compute_derivatives(block, support)
                if with_jacobians
                else cross[None][:0]
            )
            parts, derivatives = zip(*self._explain_variance(cross, tangents), strict=True)
            explained = xp.column_stack(parts)[..., self.column_groups]
            half_jacobian = xp.dstack(derivatives)[..., self.column_groups]
            prior, prior_gradient = self.kernel.compute_diagonal(block)
            mean = backend.matmul(cross, self.weights)
            variance = self.inflation * xp.maximum(prior[:, None] - explained, 0)
            if not with_jacobians:
                return mean, variance
            jacobian = prior_gradient[:, :, None] - 2 * half_jacobian.swapaxes(0, 1)
            return mean, variance, tangents.swapaxes(0, 1), self.inflation * jacobian

        blocks = backend.split_rows(len(points), size, max(_BLOCK_ENTRIES, 128 * size))
        results = [evaluate_block(points[rows]) for rows in blocks]
        return tuple(map(xp.concatenate, zip(*results, strict=True))) if results[1:] else results[0]


def _project(cross: Array, tangents: Array, basis: Array) -> Array:
    """Multiply the covariances and then their derivatives by `basis`, (1 + Q, N, columns)."""
    backend = get_backend(basis)
    stacked = backend.xp.concatenate([cross[None], tangents])
    return backend.matmul(stacked.reshape(-1, len(basis)), basis).reshape(*stacked.shape[:2], -1)


class ExactGPPosterior(GPPosterior):
    """The posterior given every training row."""

    def __init__(
        self, kernel: Kernel, latent: Array, noise_sd: Array, values: Array, inflation: float = 1.0
    ) -> None:
        covariance, self.spectral = kernel.compute_lower_triangle(latent), None
        if np.ndim(noise_sd):
            spectral = self.spectral = SpectralFactorization(covariance, noise_sd, values)
            super().__init__(kernel, latent, spectral.weights, noise_sd**2, inflation)
            self.log_likelihood = float(spectral.log_likelihood)
            self.lost_precisions = {
                column: spectral.compute_lost_precision(rows, column)[0]
                for column, rows in spectral.missing_rows.items()
            }
            return
        self.patterns = patterns = find_missing_patterns(np.isnan(values))
        solved = Factorization(covariance, noise_sd, np.nan_to_num(values), patterns)
        super().__init__(kernel, latent, solved.weights, noise_sd**2, inflation)
        self.whitener, self.pattern_whiteners = solved.whitener, solved.pattern_whiteners
        self.log_likelihood = float(solved.log_likelihood)
        if patterns:
            self.column_groups = np.zeros(values.shape[1], np.intp)
            for group, pattern in enumerate(patterns, 1):
                self.column_groups[pattern.columns] = group

    def compute_loo_residuals(self) -> Array:
        """Return each training row's standardized leave-one-out residual."""
        if spectral := self.spectral:
            # A row with no observed entry has zero precision, and zero weights.
            precisions = spectral.eigenvectors**2 @ spectral.precisions.T
            return self.weights / precisions.clip(np.finfo(float).tiny) ** 0.5
        precision_diagonal = self.backend.xp.vecdot(self.whitener.T, self.whitener.T)
        return self.weights / precision_diagonal[:, None] ** 0.5

    def _explain_by_column(
        self, spectral: SpectralFactorization, cross: Array, tangents: Array
    ) -> tuple[Array, Array]:
        backend = self.backend
        rotated = _project(cross, tangents, spectral.eigenvectors)
        products = (rotated * rotated[0]) @ spectral.precisions.T
        for column, factor in self.lost_precisions.items():
            lost = _project(rotated[0], rotated[1:], factor.T)
            selection = slice(None), slice(None), column
            products = backend.add_at(products, selection, -backend.xp.vecdot(lost, lost[0]))
        return products[0], products[1:]

    def _explain_variance(self, cross: Array, tangents: Array) -> Iterator[tuple[Array, Array]]:
        if self.spectral:
            yield self._explain_by_column(self.spectral, cross, tangents)
            return
        multiply, vecdot = self.backend.multiply_lower, self.backend.xp.vecdot
        whitened = multiply(self.whitener, cross)
        explained, half_jacobian = vecdot(whitened, whitened), tangents[:, :, 0]
        if len(tangents) or self.patterns:
            solved = multiply(self.whitener, whitened, transpose=True)
            half_jacobian = vecdot(tangents, solved)
        yield explained, half_jacobian

        if len(tangents) and self.patterns:
            whitened = multiply(self.whitener, tangents.reshape(-1, len(self.support)))
            tangents = multiply(self.whitener, whitened, transpose=True).reshape(tangents.shape)
        # Subtract the contribution of the rows that a pattern misses.
        for pattern, whitener in zip(self.patterns, self.pattern_whiteners, strict=True):
            lost, jacobian = multiply(whitener, solved[:, pattern.rows]), half_jacobian
            if len(tangents):
                lost_weights = multiply(whitener, lost, transpose=True)
                jacobian = jacobian - vecdot(tangents[:, :, pattern.rows], lost_weights)
            yield explained - vecdot(lost, lost), jacobian


class SparseGPPosterior(GPPosterior):
    """The posterior given the distribution of the inducing values."""

    def __init__(
        self, kernel: Kernel, inducing: Array, bound: InducingPosterior, inflation: float = 1.0
    ) -> None:
        super().__init__(kernel, inducing, bound.kernel_weights, bound.noise_variance, inflation)
        self.log_likelihood, self.whitener = float(bound.log_likelihood), bound.statistics.whitener
        groups = np.flatnonzero(~bound.is_mixed & (bound.group_sizes > 0))
        self.reductions = [
            self.backend.multiply_lower(self.whitener, reduction, transpose=True)
            for reduction in np.eye(len(inducing)) - bound.covariances[groups]
        ]
        column_groups = groups.searchsorted(bound.statistics.group_indices)
        self.spectra, group_count = list[tuple[Array, Array]](), len(groups)
        for group in np.flatnonzero(bound.is_mixed).tolist():
            columns = bound.group_columns[group]
            axes, variances = bound.decompose_covariances(group, columns)
            self.spectra.append((self.whitener.T @ axes, 1 - variances.T))
            column_groups[columns] = group_count + np.arange(len(columns))
            group_count += len(columns)
        if group_count > 1:
            self.column_groups = column_groups

    def _explain_variance(self, cross: Array, tangents: Array) -> Iterator[tuple[Array, Array]]:
        backend = self.backend
        whitened = backend.multiply_lower(self.whitener, cross)
        for reduction in self.reductions:
            solved = backend.matmul(whitened, reduction)
            yield backend.xp.vecdot(solved, cross), backend.xp.vecdot(tangents, solved)
        for basis, reductions in self.spectra:
            rotated = _project(cross, tangents, basis)
            products = (rotated * rotated[0]) @ reductions
            yield products[0], products[1:]


class StackedGPPosterior:
    """Several outputs' posteriors, stacked by column, as functions of (z - origin) / unit."""

    def __init__(
        self, parts: list[GPPosterior], origin: Array | float, unit: Array | float
    ) -> None:
        self.parts, self.origin, self.unit, self.backend = parts, origin, unit, parts[0].backend
        self.weights = (
            parts[0].weights
            if len(parts) == 1
            else block_diag(*(np.asarray(part.weights) for part in parts))
        )
        self.noise_variance = self._stack([np.atleast_1d(part.noise_variance) for part in parts])

    def _stack(self, arrays: Sequence[Array]) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        xp = self.backend.xp
        shapes = [(*arrays[0].shape[:-1], part.weights.shape[1]) for part in self.parts]
        return xp.concatenate(list(map(xp.broadcast_to, arrays, shapes, strict=True)), axis=-1)

    def predict_moments(self, points: Array) -> Moments:
        results = (part.predict_moments(self.origin + self.unit * points) for part in self.parts)
        return Moments(*map(self._stack, zip(*results, strict=True)))

    def linearize(self, points: Array) -> tuple[Array, ...]:
        results = (part.linearize(self.origin + self.unit * points) for part in self.parts)
        means, variances, tangents, jacobians = zip(*results, strict=True)
        joined = self.backend.xp.concatenate(tangents, axis=2) if tangents[1:] else tangents[0]
        derivatives: tuple[Array, ...] = joined, self._stack(jacobians)
        if np.any(self.unit != 1):
            derivatives = tuple(array * np.reshape(self.unit, (-1, 1)) for array in derivatives)
        return self._stack(means), self._stack(variances), *derivatives
