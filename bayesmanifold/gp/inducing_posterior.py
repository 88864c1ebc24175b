"""Titsias's collapsed bound on a GP's likelihood, from sufficient statistics of the rows.

These are sums of each row's covariances with the inducing points, whitened by those points' own
covariance. Columns that miss the same rows form a group, and share them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesmanifold.backend.arrays import PADDING_INDEX, get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Mask


def compute_whitener(inducing_covariance: Array, jitter: float) -> Array:
    """Return the inverse Cholesky factor, after scaling the diagonal by 1 + `jitter`."""
    jittered = inducing_covariance * (1 + jitter * np.eye(len(inducing_covariance)))
    return get_backend(jittered).compute_inverse_cholesky(jittered)


@dataclass(frozen=True)
class SufficientStatistics:
    """All that the bound needs of some rows. Those of two batches add.

    Attributes
    ----------
    cross
        The whitened covariances times the data, (M, D).
    grams, variances
        Sums over each group's rows: of the whitened covariances' outer products, (G, M, M), and of
        the prior variances, (G,).
    group_indices
        Each column's group, (D,).
    entry_counts, sums_of_squares
        Over each column's observed entries, (D,).
    """

    whitener: Array
    cross: Array
    grams: Array
    variances: Array
    group_indices: Index
    entry_counts: Array
    sums_of_squares: Array

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        pairs = np.stack([self.group_indices, other.group_indices])
        (groups, other_groups), group_indices = np.unique(pairs, axis=1, return_inverse=True)
        return SufficientStatistics(
            self.whitener,
            self.cross + other.cross,
            self.grams[groups] + other.grams[other_groups],
            self.variances[groups] + other.variances[other_groups],
            group_indices,
            self.entry_counts + other.entry_counts,
            self.sums_of_squares + other.sums_of_squares,
        )


class InducingPosterior:
    """The optimal distribution of the inducing values, the bound there, and the bound's gradients.

    `noise_sd` is a scalar or has shape (D,), and `noise_variance` has the same shape.

    Attributes
    ----------
    weights, covariances
        That distribution's whitened means, (M, D), and its covariance, averaged over each group's
        columns, (G, M, M).
    trace_term
        What the unexplained variance takes off the bound: about its gap to the exact likelihood.
    is_mixed
        Whether a group's columns have different noise levels, and so different covariances.
    """

    def __init__(self, statistics: SufficientStatistics, noise_sd: Array | float) -> None:
        backend = self._backend = get_backend(statistics.cross)
        xp, grams, indices = backend.xp, statistics.grams, statistics.group_indices
        self.statistics = statistics
        self.noise_variance: Array = xp.asarray(noise_sd**2)[()]
        self._precisions = xp.broadcast_to(1 / self.noise_variance, indices.shape)
        self.group_sizes = np.bincount(indices, minlength=len(grams))
        self.group_columns = np.split(indices.argsort(stable=True), self.group_sizes.cumsum()[:-1])
        self.is_mixed = (self.group_sizes > 1) & (np.ndim(noise_sd) > 0)

        state = [xp.empty(statistics.cross.shape).T, xp.zeros(len(grams)), xp.zeros(grams.shape)]
        state = self._fold_groups(self._solve_by_cholesky, state, ~self.is_mixed)
        state += [state[2].trace(axis1=1, axis2=2)[indices], state[2]]
        if self.is_mixed.any():
            state[4] = state[2].copy()
            state = self._fold_groups(self._solve_by_eigenvectors, state, self.is_mixed)
        means, log_determinants, self.covariances, self._traces, self._weighted_covariances = state
        self.weights = means.T
        unexplained = (statistics.variances - grams.trace(axis1=1, axis2=2))[indices]
        residual = statistics.sums_of_squares - xp.sum(statistics.cross * self.weights, axis=0)
        self.trace_term: float = xp.sum(unexplained * self._precisions) / 2
        self._quadratic_terms = (residual + unexplained) * self._precisions
        constants = statistics.entry_counts * (LOG_2PI - xp.log(self._precisions))
        self.log_likelihood: float = (
            log_determinants.sum() - xp.sum(constants + self._quadratic_terms) / 2
        )

    def _fold_groups[C](self, step: Callable[..., C], state: C, mask: Mask | bool = True) -> C:
        """Run `state = step(state, group, columns)` over the nonempty groups in `mask`."""
        groups = np.flatnonzero(mask & (self.group_sizes > 0))
        columns = [self.group_columns[group] for group in groups]
        return self._backend.fold_indices(step, state, list(groups[:, None]), columns)

    def _solve_by_cholesky(self, state: list[Array], group: Index, columns: Index) -> list[Array]:
        backend, statistics = self._backend, self.statistics
        precision = self._precisions[columns[0]]
        matrix = backend.add_to_diagonal(statistics.grams[group[0]] * precision, 1.0)
        factor = backend.compute_inverse_cholesky(matrix.T)
        means = backend.multiply_lower(factor, backend.take(statistics.cross.T, columns))
        means = backend.multiply_lower(factor, means * precision, transpose=True)
        column_count = backend.xp.count_nonzero(columns != PADDING_INDEX)
        log_determinant = column_count * backend.xp.log(factor.diagonal()).sum()
        covariance = backend.symmetrize_lower(backend.invert_from_cholesky(factor))
        selections, values = (columns, group, group), (means, log_determinant, covariance)
        return list(map(backend.set_at, state, selections, values, strict=True))

    def decompose_covariances(self, group: int, columns: Index) -> tuple[Array, Array]:
        """Return a group's covariances as shared eigenvectors, and eigenvalues, (C, M)."""
        eigenvalues, axes = self._backend.decompose_semidefinite(self.statistics.grams[group])
        return axes, 1 / (1 + self._backend.take(self._precisions, columns)[:, None] * eigenvalues)

    def _solve_by_eigenvectors(
        self, state: list[Array], group: Index, columns: Index
    ) -> list[Array]:
        """Also average the covariances with the columns' precisions as weights, for gradients."""
        backend, matmul = self._backend, self._backend.matmul
        axes, variances = self.decompose_covariances(group[0], columns)
        precisions = backend.take(self._precisions, columns)
        rotated = matmul(backend.take(self.statistics.cross.T, columns), axes)
        means = matmul(rotated * variances * precisions[:, None], axes.T)
        covariance, weighted_covariance = (
            matmul(axes * (weights @ variances / weights.sum()), axes.T)
            for weights in (1.0 * (columns != PADDING_INDEX), precisions)
        )
        log_determinant = backend.xp.log(variances).sum() / 2
        values = means, log_determinant, covariance, variances.sum(axis=1), weighted_covariance
        selections = columns, group, group, columns, group
        return list(map(backend.set_at, state, selections, values, strict=True))

    @cached_property
    def kernel_weights(self) -> Array:
        """What the GP posterior mean multiplies the unwhitened covariances by, (M, D)."""
        return self._backend.multiply_lower(
            self.statistics.whitener, self.weights.T, transpose=True
        ).T

    @property
    def effective_df(self) -> float:
        """The effective number of parameters for each column."""
        return len(self.weights) - self._traces.mean()

    @property
    def noise_sd_gradient(self) -> Array:
        complexity = len(self.weights) - self._traces - (self.weights**2).sum(axis=0)
        log_gradient = self._quadratic_terms + complexity - self.statistics.entry_counts
        gradient = log_gradient * self._precisions**0.5
        return gradient if self.noise_variance.ndim else gradient.sum()

    @property
    def cross_gradient(self) -> Array:
        return self.weights / self.noise_variance

    @cached_property
    def variance_gradient(self) -> Array:
        membership = np.arange(len(self.group_sizes))[:, None] == self.statistics.group_indices
        return -(membership * self._precisions).sum(axis=1) / 2

    @cached_property
    def gram_gradient(self) -> Array:
        backend, scaled = self._backend, (self.weights * (self._precisions / 2) ** 0.5).T

        def subtract_group(gradient: Array, group: Index, columns: Index) -> Array:
            weights = backend.take(scaled, columns)
            return backend.add_at(gradient, group[0], backend.matmul(-weights.T, weights))

        gradient = self._weighted_covariances - np.eye(len(self.weights))
        gradient *= self.variance_gradient[:, None, None]
        return self._fold_groups(subtract_group, gradient)

    def compute_covariance_gradient(self, jitter: float) -> Array:
        """Return the gradient in the inducing points' covariance."""
        backend, identity = self._backend, np.eye(len(self.weights))
        second_moment = backend.xp.einsum("g,gab->ab", self.group_sizes, self.covariances)
        second_moment += backend.matmul(self.weights, self.weights.T)
        whitened = (self.group_sizes.sum() * identity - second_moment) / 2
        whitened += backend.xp.einsum("g,gab->ab", self.variance_gradient, self.statistics.grams)
        return self.unwhiten_gradient(whitened) * (1 + jitter * identity)

    def unwhiten_gradient(self, symmetric: Array) -> Array:
        """Convert a gradient in a whitened matrix to that in the original one."""
        half = self._backend.multiply_lower(self.statistics.whitener, symmetric, transpose=True)
        return self._backend.multiply_lower(self.statistics.whitener, half.T, transpose=True)
