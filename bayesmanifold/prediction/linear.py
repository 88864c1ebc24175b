"""Closed-form predictions of a factor model. All but the samplers accept JAX's arrays too."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.linear.factor import (
    LatentPosterior,
    compute_outer_products,
    compute_row_log_densities,
    iterate_posteriors,
)
from bayesmanifold.models.base import Model
from bayesmanifold.prediction.base import Moments


def compute_prediction_error_ratio(model: Model) -> float:
    """Return Akaike's factor from training to test error: each feature is a regression on z."""
    observed_count = model.dataset.shape[0] * model.dataset.observed_fraction
    fitted_count = model.n_components + 1
    return (observed_count + fitted_count) / max(observed_count - fitted_count, 1.0)


@dataclass(frozen=True)
class LinearPredictor:
    """x = mu + loadings @ z + noise, with z standard normal.

    Attributes
    ----------
    parameter_variance
        The variance of each entry of `mu` and `loadings`, if they are point estimates.
    """

    loadings: Array
    mu: Array
    noise_variance: Array | float
    parameter_variance: Array | float = 0.0

    @classmethod
    def from_point(cls, point: Point) -> LinearPredictor:
        return cls(point["loadings"], point["mu"], point["noise_sd"] ** 2)

    @classmethod
    def from_ppca(cls, model: Model, point: Point) -> LinearPredictor:
        dataset = model.dataset
        loadings, mu, variance = point["loadings"], point["mu"], point["noise_sd"] ** 2
        if not model.is_map:
            return cls(loadings, mu, variance)
        observed_count = dataset.shape[0] * dataset.observed_fraction
        error = variance * compute_prediction_error_ratio(model) / observed_count
        return cls(loadings, mu, variance, error)

    def map_moments(
        self, function: Callable[[LatentPosterior], Moments], values: Array, column_count: int
    ) -> Moments:
        """Stack the moments that `function` computes from each block's latent posterior."""
        backend = get_backend(values)
        mean, variance = backend.xp.empty((2, len(values), column_count))
        for rows, block in iterate_posteriors(values, self.loadings, self.mu, self.noise_variance):
            moments = function(block)
            mean = backend.set_at(mean, rows, moments.mean)
            variance = backend.set_at(variance, rows, moments.variance)
        return Moments(mean, variance)

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        def get_moments(block: LatentPosterior) -> Moments:
            return Moments(block.means, block.covariance.diagonal(axis1=1, axis2=2))

        return self.map_moments(get_moments, values, self.loadings.shape[1])

    def impute_missing(self, values: Array) -> Moments:
        products = compute_outer_products(self.loadings).T

        def predict_block(block: LatentPosterior) -> Moments:
            variance = (block.covariance.reshape(-1, len(products)) @ products).clip(0)
            variance += self.noise_variance
            return Moments(block.means @ self.loadings.T + self.mu, variance)

        return self.map_moments(predict_block, values, len(self.mu))

    def compute_log_density(self, values: Array) -> Array:
        return compute_row_log_densities(values, self.loadings, self.mu, self.noise_variance**0.5)

    def compute_distances(self, values: Array) -> Array:
        blocks = iterate_posteriors(values, self.loadings, self.mu, self.noise_variance)
        return get_backend(values).xp.concatenate(
            [block.compute_distances(self.loadings, self.noise_variance) for _, block in blocks]
        )

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        draws = rng.normal(self.mu, np.sqrt(self.noise_variance), (draw_count, *values.shape))
        for rows, block in iterate_posteriors(values, self.loadings, self.mu, self.noise_variance):
            draws[:, rows] += block.sample_latent(draw_count, rng) @ self.loadings.T
        return draws

    def sample_latent(self, values: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return a posterior draw of each row's latent coordinates, and each row's log density."""
        draws, densities = [], []
        for _, block in iterate_posteriors(values, self.loadings, self.mu, self.noise_variance):
            draws.append(block.sample_latent(1, rng)[0])
            densities.append(block.compute_log_densities(self.loadings, self.noise_variance))
        return np.concatenate(draws), np.concatenate(densities)

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        variance = self.parameter_variance * (1 + (latent**2).sum(axis=1, keepdims=True))
        return Moments(latent @ self.loadings.T + self.mu, variance)

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        latent = rng.normal(size=(row_count, self.loadings.shape[1]))
        return rng.normal(self.predict_outputs(latent).mean, np.sqrt(self.noise_variance))
