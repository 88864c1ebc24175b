"""The likelihood and latent posterior of rows from N(mu, WW' + diag(noise_sd²)), in NumPy or JAX.

A noise standard deviation or variance is a scalar, or has an entry for each feature.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array
from bayesmanifold.backend.spectrum import compute_leading_eigenpairs, compute_scatter_matrix
from bayesmanifold.data.out_of_core import sum_tuples

_BLOCK_ENTRIES = 1 << 18


class LatentPosterior(NamedTuple):
    """The latent posterior of a block of N rows. Complete rows share one covariance."""

    residuals: Array  # (N, D): the centered rows, zero where missing
    observed_mask: Array | None  # (N, D) ones and zeros, or None for complete rows
    means: Array  # (N, Q)
    covariance: Array  # (N or 1, Q, Q)
    log_det: Array  # (N or 1,), of the covariance

    @classmethod
    def from_residuals(
        cls, residuals: Array, observed_mask: Array | None, loadings: Array, variance: Array | float
    ) -> LatentPosterior:
        xp, rank = get_backend(residuals).xp, loadings.shape[1]
        weighted = (loadings.T / variance).T
        projections = residuals @ weighted
        if observed_mask is None:
            gram = (loadings.T @ weighted)[None]
        else:
            products = (compute_outer_products(loadings).T / variance).T
            gram = (observed_mask @ products).reshape(-1, rank, rank)
        precision = gram + xp.eye(rank)
        if observed_mask is None:
            covariance = xp.linalg.inv(precision)
            means = projections @ covariance[0]
        else:
            # On noiseless rows with fewer than Q entries a solve is accurate; the inverse is not.
            identities = xp.broadcast_to(xp.eye(rank), precision.shape)
            solved = xp.linalg.solve(precision, xp.dstack([identities, projections]))
            covariance, means = solved[:, :, :rank], solved[:, :, rank]
        return cls(residuals, observed_mask, means, covariance, -xp.linalg.slogdet(precision)[1])

    @classmethod
    def from_values(
        cls, values: Array, loadings: Array, mu: Array | float, variance: Array | float
    ) -> LatentPosterior:
        """`values` is NaN where missing."""
        xp, residuals = get_backend(values).xp, values - mu
        missing = xp.isnan(residuals)
        # Traced code cannot branch on the values.
        if xp is np and not missing.any():
            return cls.from_residuals(residuals, None, loadings, variance)
        residuals = xp.where(missing, 0.0, residuals)
        return cls.from_residuals(residuals, 1.0 - missing, loadings, variance)

    def compute_distances(self, loadings: Array, variance: Array | float) -> Array:
        """Return each row's squared Mahalanobis distance, over its observed entries."""
        xp = get_backend(self.means).xp
        errors = self.residuals - self.means @ loadings.T
        if self.observed_mask is not None:
            errors *= self.observed_mask
        errors *= errors
        precisions = 1 / xp.broadcast_to(variance, len(loadings))
        return errors @ precisions + xp.einsum("nq,nq->n", self.means, self.means)

    def compute_log_densities(self, loadings: Array, variance: Array | float) -> Array:
        xp, mask = get_backend(self.means).xp, self.observed_mask
        normalizers = LOG_2PI + xp.log(xp.broadcast_to(variance, len(loadings)))
        normalizer = normalizers.sum() if mask is None else mask @ normalizers
        return (self.log_det - self.compute_distances(loadings, variance) - normalizer) / 2

    def sample_latent(self, draw_count: int, rng: np.random.Generator) -> Array:
        """Return draws of shape (draw_count, N, Q)."""
        variances, axes = np.linalg.eigh(self.covariance)
        noise = rng.normal(size=(draw_count, *self.means.shape)) * np.sqrt(variances.clip(0))
        return self.means + np.matvec(axes, noise)


def compute_conditional_variances(loadings: Array, variance: Array) -> Array:
    """Return each feature's variance given all the others."""
    posterior = LatentPosterior.from_residuals(
        np.zeros((1, len(loadings))), None, loadings, variance
    )
    leverage = np.vecdot(loadings @ posterior.covariance[0], loadings) / variance
    return variance / np.maximum(1 - leverage, 1e-9)


def sum_like(by_feature: Array, noise: Array) -> Array:
    """Return one term for each feature if `noise` has one, or else their sum."""
    return by_feature.sum(axis=() if np.ndim(noise) else 0)


def compute_outer_products(rows: Array) -> Array:
    """Return each row's outer product with itself, flattened: (N, Q²)."""
    return (rows[:, :, None] * rows[:, None, :]).reshape(len(rows), -1)


def split_rows(row_count: int, loadings: Array) -> list[slice]:
    feature_count, rank = loadings.shape
    max_entries = max(_BLOCK_ENTRIES, 32 * feature_count)
    return get_backend(loadings).split_rows(row_count, feature_count + rank**2, max_entries)


def iterate_posteriors(
    values: Array, loadings: Array, mu: Array, variance: Array | float
) -> Iterable[tuple[slice, LatentPosterior]]:
    backend = get_backend(values)
    return backend.map_blocks(
        lambda rows: (rows, LatentPosterior.from_values(values[rows], loadings, mu, variance)),
        split_rows(len(values), backend.xp.asarray(loadings)),
    )


def compute_row_log_densities(
    values: Array, loadings: Array, mu: Array, noise_sd: Array | float
) -> Array:
    blocks = iterate_posteriors(values, loadings, mu, noise_sd**2)
    densities = [block.compute_log_densities(loadings, noise_sd**2) for _, block in blocks]
    return get_backend(values).xp.concatenate(densities)


class CompleteRows:
    """Complete rows, reduced to their mean and a square root of their scatter matrix."""

    supports_jax = True

    def __init__(self, values: Array) -> None:
        self.row_count, feature_count = values.shape
        if self.row_count > feature_count:
            self.mean, products = compute_scatter_matrix(values)
            squares, axes = compute_leading_eigenpairs(products, feature_count)
            self.scatter_factor = np.sqrt(squares)[:, None] * axes.T
        else:
            self.mean = values.mean(axis=0)
            self.scatter_factor = values - self.mean

    def __call__(self, loadings: Array, mu: Array, noise_sd: Array) -> tuple[Array, ...]:
        """Return the log-likelihood and its gradients."""
        backend, variance = get_backend(loadings), noise_sd**2
        xp, row_count, (feature_count, rank) = backend.xp, self.row_count, loadings.shape
        rows = xp.concatenate([self.scatter_factor, row_count**0.5 * (self.mean - mu)[None]])
        weighted = (loadings.T / variance).T
        factor = backend.compute_inverse_cholesky(loadings.T @ weighted + xp.eye(rank))
        gain = weighted @ (factor.T @ factor)
        latent = rows @ gain
        residuals = (rows - latent @ loadings.T) / variance
        if np.ndim(noise_sd):
            squares = xp.einsum("nd,nd->d", residuals, residuals) * variance
            residual_degrees = 1 - xp.einsum("dq,dq->d", gain, loadings)
            total_squares, log_variance = squares.sum(), xp.log(variance).mean()
        else:
            squares = xp.vdot(residuals, residuals) * variance
            residual_degrees = feature_count - rank + xp.vdot(factor, factor)
            total_squares, log_variance = squares, xp.log(variance)
        log_det = 2 * xp.log(factor.diagonal()).sum() - feature_count * (LOG_2PI + log_variance)
        return (
            (row_count * log_det - total_squares - xp.vdot(latent, latent)) / 2,
            residuals.T @ latent - row_count * gain,
            row_count**0.5 * residuals[-1],
            (squares - row_count * residual_degrees) / noise_sd,
        )


class Expectations(NamedTuple):
    """Sums over rows, expected under the latent posterior, with z extended by a final 1."""

    log_likelihood: Array
    latent_moments: Array  # (Q + 1, Q + 1), over all rows
    feature_moments: Array  # (D, Q + 1, Q + 1), over the rows in which each feature is observed
    cross_moments: Array  # (D, Q + 1), of the residuals and z
    residual_sum_of_squares: Array  # (D,)
    latent_variance_sums: Array  # (D,), the part of that which is due to the variance of z


class IncompleteRows:
    """Rows with missing values, which are integrated out. `weights` multiply the rows' terms."""

    supports_jax = True

    def __init__(self, values: Array, weights: Array | None = None) -> None:
        xp = get_backend(values).xp
        missing = xp.isnan(values)
        self.values, self.observed_mask = xp.where(missing, 0.0, values), 1.0 - missing
        self.shape, self.weights = values.shape, weights
        self.observed_counts = (
            xp.ones(len(values)) if weights is None else weights
        ) @ self.observed_mask
        self.entry_count = self.observed_counts.sum()
        self.sum_of_squares = xp.vdot(self._weight_rows(self.values), self.values)

    def _weight_rows(self, array: Array, rows: slice = slice(None)) -> Array:
        return array if self.weights is None else (array.T * self.weights[rows]).T

    def sum_products(self) -> tuple[Array, Array]:
        """Return each pair of columns' sum of products, and its number of terms."""
        values, mask = self.values, self.observed_mask
        return self._weight_rows(values).T @ values, self._weight_rows(mask).T @ mask

    def compute_expectations(self, loadings: Array, mu: Array, variance: Array) -> Expectations:
        """Take EM's expectation step."""
        backend, rank = get_backend(loadings), loadings.shape[1]
        xp = backend.xp

        def sum_block(rows: slice) -> tuple[Array, ...]:
            weight_rows = partial(self._weight_rows, rows=rows)
            mask = self.observed_mask[rows]
            residuals = (self.values[rows] - mu) * mask
            posterior = LatentPosterior.from_residuals(residuals, mask, loadings, variance)
            *_, means, covariance, log_det = posterior
            residuals -= (means @ loadings.T) * mask
            extended = xp.column_stack([means, xp.ones(len(means))])
            moments = extended[:, :, None] * extended[:, None, :]
            moments = weight_rows(backend.add_at(moments, np.s_[:, :rank, :rank], covariance))
            return (
                weight_rows(log_det).sum() - xp.vdot(weight_rows(means), means),
                xp.einsum("nd,nd->d", weight_rows(residuals), residuals),
                moments.sum(axis=0),
                mask.T @ moments.reshape(len(means), -1),
                residuals.T @ weight_rows(extended),
                mask.T @ weight_rows(covariance).reshape(len(means), -1),
            )

        sums = sum_tuples(backend.map_blocks(sum_block, split_rows(self.shape[0], loadings)))
        latent_terms, squares, latent_moments, feature_moments, cross_moments, covariances = sums
        correction = xp.einsum("dab,db->da", covariances.reshape(-1, rank, rank), loadings)
        variance_sums = xp.einsum("dq,dq->d", correction, loadings)
        entry_terms = squares / variance + self.observed_counts * (LOG_2PI + xp.log(variance))
        return Expectations(
            (latent_terms - entry_terms.sum()) / 2,
            latent_moments,
            feature_moments.reshape(-1, rank + 1, rank + 1),
            backend.add_at(cross_moments, np.s_[:, :rank], -correction),
            squares + variance_sums,
            variance_sums,
        )

    def __call__(self, loadings: Array, mu: Array, noise_sd: Array) -> tuple[Array, ...]:
        """Return the log-likelihood and its gradients, which are EM's expected scores."""
        sums = self.compute_expectations(loadings, mu, noise_sd**2)
        scores = (sums.cross_moments.T / noise_sd**2).T
        excess = sum_like(
            sums.residual_sum_of_squares / noise_sd**2 - self.observed_counts, noise_sd
        )
        return sums.log_likelihood, scores[:, :-1], scores[:, -1], excess / noise_sd


def compress_complete_rows(values: Array) -> IncompleteRows:
    """Replace many complete rows by 2D weighted ones, with the same mean and scatter matrix."""
    is_complete, feature_count = ~np.isnan(values).any(axis=1), values.shape[1]
    if (count := int(is_complete.sum())) < max(4 * feature_count, len(values) / 4):
        return IncompleteRows(values)
    mean = (complete := values[is_complete]).mean(axis=0)
    offsets = np.linalg.qr(complete - mean, mode="r") * np.sqrt(feature_count / count)
    rows = np.vstack([mean + offsets, mean - offsets, values[~is_complete]])
    weights = np.ones(len(rows))
    weights[: 2 * feature_count] = count / (2 * feature_count)
    return IncompleteRows(rows, weights)


def prepare_factor_density(
    values: Array, weights: Array | None = None
) -> CompleteRows | IncompleteRows:
    """Return the function from (loadings, mu, noise_sd) to log-likelihood and gradients."""
    if weights is None and not np.isnan(values).any():
        return CompleteRows(values)
    return IncompleteRows(values, weights)
