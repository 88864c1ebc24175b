"""Variational Bayes for a factor model (Bishop 1999; Ilin and Raiko 2010), with missing values.

Each feature's loadings have the prior N(0, L), and L is estimated. It shrinks the components that
few rows cannot determine, on which maximum likelihood overfits.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.linalg import Array, Mask, Point, select_blas_threads
from bayesmanifold.data import Dataset
from bayesmanifold.data.out_of_core import sum_tuples
from bayesmanifold.linear.estimation import MIN_NOISE_SD, initialize_factors, read_row_sample
from bayesmanifold.linear.factor import IncompleteRows, compute_outer_products, split_rows
from bayesmanifold.linear.factor_analysis import compute_feature_scales

_MAX_ITERATIONS, _LOG_VARIANCE_TOLERANCE = 40, 1e-3
#: In standardized units.
_MEAN_PRIOR_SD = 10.0
#: The weight of the median noise variance in each feature's own, in observations.
_NOISE_PRIOR_COUNT = 2.0


class FactorPosterior(NamedTuple):
    """A normal posterior for each feature's loadings and, in the last position, its mean."""

    means: Array  # (D, Q + 1)
    covariances: Array  # (D, Q + 1, Q + 1)
    noise_variance: Array  # (D,)

    @property
    def predictive_noise_variance(self) -> Array:
        """The features' posteriors are independent, so their variance acts as noise."""
        return self.noise_variance + np.trace(self.covariances, axis1=1, axis2=2)


@dataclass(frozen=True, eq=False)
class VariationalFactorModel:
    """The model of `values`, NaN where missing, centered by `center` and divided by `scales`."""

    values: Array
    center: Array
    scales: Array
    per_feature: bool

    @classmethod
    def from_dataset(cls, dataset: Dataset, *, per_feature: bool) -> VariationalFactorModel:
        """Take a subsample of the rows, if they are many."""
        values, scales = read_row_sample(dataset), compute_feature_scales(dataset)
        if not per_feature:
            scales = np.full_like(scales, dataset.scale)
        return cls(values[~np.isnan(values).all(axis=1)], dataset.mean, scales, per_feature)

    @cached_property
    def _rows(self) -> IncompleteRows:
        return IncompleteRows((self.values - self.center) / self.scales)

    @cached_property
    def _noise_features(self) -> Mask:
        """The features that inform the common noise level. A constant one would lower it."""
        is_varying = np.fmax.reduce(self.values) > np.fmin.reduce(self.values)
        return is_varying if is_varying.any() else ~is_varying

    def _initialize_posterior(self, rank: int) -> FactorPosterior:
        row_count, feature_count = self.values.shape
        # The noise is estimated from at least half of the rows' degrees of freedom.
        rank = max(1, min(rank, row_count // 2, feature_count - 1))
        loadings, noise = np.zeros((feature_count, rank)), np.ones(())
        if self._rows.sum_of_squares > 0:
            loadings, noise = initialize_factors(self._rows, rank)
        means = np.column_stack([loadings, np.zeros(feature_count)])
        covariances = np.zeros((*means.shape, means.shape[1]))
        return FactorPosterior(means, covariances, np.full(feature_count, noise))

    def fit_posterior(self, rank: int) -> FactorPosterior:
        with select_blas_threads(max(self.values.shape)):
            return self.refine_posterior(self._initialize_posterior(rank))

    def refine_posterior(
        self,
        posterior: FactorPosterior,
        weights: Array | None = None,
        max_iterations: int = _MAX_ITERATIONS,
    ) -> FactorPosterior:
        """Run coordinate ascent from `posterior`. `weights` multiply the rows' terms."""
        weights = np.ones(len(self.values)) if weights is None else weights
        for _ in range(max_iterations):
            previous = posterior.predictive_noise_variance
            posterior = self._update_posterior(posterior, weights)
            change = np.log(posterior.predictive_noise_variance / previous)
            if np.abs(change).max() < _LOG_VARIANCE_TOLERANCE:
                break
        return posterior

    def compute_predictive_point(self, posterior: FactorPosterior) -> Point:
        """Return the factor model with a new row's predictive moments, in the units of `values`."""
        return {
            "loadings": posterior.means[:, :-1] * self.scales[:, None],
            "mu": posterior.means[:, -1] * self.scales + self.center,
            "noise_sd": np.sqrt(posterior.predictive_noise_variance) * self.scales,
        }

    def _sum_latent_moments(self, posterior: FactorPosterior, weights: Array) -> tuple[Array, ...]:
        """Infer z, extended by a final 1. Return the sums that regress each feature on it."""
        (means, covariances, noise), rows = posterior, self._rows
        size, is_complete = means.shape[1], rows.observed_mask.all()
        products = compute_outer_products(means) + covariances.reshape(len(means), -1)
        products /= noise[:, None]

        def sum_block(block: slice) -> tuple[Array, ...]:
            values, mask, weight = rows.values[block], rows.observed_mask[block], weights[block]
            grams = ((mask[:1] if is_complete else mask) @ products).reshape(-1, size, size)
            precision = grams[:, :-1, :-1] + np.eye(size - 1)
            projections = values @ (means[:, :-1] / noise[:, None]) - grams[:, :-1, -1]
            covariance = np.linalg.inv(precision)
            latent = np.column_stack([np.matvec(covariance, projections), np.ones(len(values))])
            moments = latent[:, :, None] * latent[:, None, :]
            moments[:, :-1, :-1] += covariance
            moments = moments.reshape(len(values), -1) * weight[:, None]
            total = moments.sum(axis=0)
            return (
                total,
                total[None] if is_complete else mask.T @ moments,
                values.T @ (latent * weight[:, None]),
                weight @ values**2,
            )

        total, grams, cross_moments, squares = sum_tuples(
            map(sum_block, split_rows(len(weights), means))
        )
        return total.reshape(size, size), grams.reshape(-1, size, size), cross_moments, squares

    def _update_posterior(self, posterior: FactorPosterior, weights: Array) -> FactorPosterior:
        total, grams, cross_moments, squares = self._sum_latent_moments(posterior, weights)
        (means, covariances, noise), size = posterior, len(total)
        prior_covariance = (means.T @ means + covariances.sum(axis=0))[:-1, :-1] / len(means)
        variances, axes = np.linalg.eigh(prior_covariance)
        prior_factor = _MEAN_PRIOR_SD * np.eye(size)
        prior_factor[:-1, :-1] = axes * np.sqrt(variances.clip(0))

        whitened = prior_factor.T @ grams @ prior_factor
        if len(grams) == 1:
            # One eigendecomposition serves every feature's noise.
            variances, axes = np.linalg.eigh(whitened[0])
            inverse = 1 / (variances.clip(0) + noise[:, None])
            inverse = inverse @ compute_outer_products((prior_factor @ axes).T)
            inverse = inverse.reshape(-1, size, size)
        else:
            inverse = np.linalg.inv(whitened + noise[:, None, None] * np.eye(size))
            inverse = prior_factor @ inverse @ prior_factor.T
        means, covariances = np.matvec(inverse, cross_moments), noise[:, None, None] * inverse
        squares = squares + np.vecdot(means, np.matvec(grams, means) - 2 * cross_moments)
        squares = squares.clip(0) + np.einsum("...ab,...ab->...", covariances, grams)
        noise = self._estimate_noise(squares, np.broadcast_to(grams[:, -1, -1], len(means)))

        # Parameter expansion: the loadings absorb the mean and covariance of z.
        order = np.roll(np.arange(size), 1)
        factor = np.empty_like(total)
        factor[np.ix_(order, order)] = np.linalg.cholesky(total[np.ix_(order, order)])
        factor /= factor[-1, -1]
        return FactorPosterior(means @ factor, factor.T @ covariances @ factor, noise)

    def _estimate_noise(self, squares: Array, counts: Array) -> Array:
        is_used = self._noise_features & (counts > 0)
        if self.per_feature:
            prior_squares = _NOISE_PRIOR_COUNT * np.median(squares[is_used] / counts[is_used])
            noise = (squares + prior_squares) / (counts + _NOISE_PRIOR_COUNT)
        else:
            noise = np.full(len(squares), squares[is_used].sum() / counts[is_used].sum())
        return np.maximum(noise, MIN_NOISE_SD**2)
