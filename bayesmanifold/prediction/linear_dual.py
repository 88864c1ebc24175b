"""Closed-form predictions of dual pPCA."""

from collections import deque
from functools import cached_property
from itertools import islice

import numpy as np

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.linear.dual import DualColumns
from bayesmanifold.linear.factor import LatentPosterior, compute_outer_products
from bayesmanifold.models.dual import DualPPCAModel
from bayesmanifold.models.ppca import PPCAModel
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.linear import LinearPredictor
from bayesmanifold.prediction.linear_map import MAPPredictor

_MAX_EM_ITERATIONS = 500


class DualPredictor:
    """The linear map with its weights integrated out, given the training latent coordinates.

    New rows have the training rows' latent covariance. Their coordinates come from the same
    projection, once their missing values are imputed.
    """

    def __init__(self, model: DualPPCAModel, point: Point) -> None:
        dataset, latent, amplitude = model.dataset, point["latent"], point["amplitude"]
        inflation = model.noise_inflation
        (row_count, rank), variance = latent.shape, point["noise_sd"] ** 2
        weights = DualColumns(dataset.center_values()).infer_weights(amplitude * latent, variance)
        self.mu, self.weights = dataset.mean, amplitude * weights.means
        covariance = amplitude**2 * weights.covariance
        weighted = self.weights.T / variance
        expected_gram = weighted @ self.weights + (covariance.T / variance).sum(axis=2)
        self.projection = np.linalg.solve(expected_gram, weighted).T
        self.weight_covariance = inflation * covariance.reshape(-1, rank**2)

        observed = latent[~dataset.is_fully_missing]
        variances, axes = np.linalg.eigh(observed.T @ observed / len(observed))
        self.latent_factor = axes * np.sqrt(np.maximum(variances, 0))
        noise = variance * inflation * (1 + (rank + 1) / (row_count * dataset.observed_fraction))
        self.primal = LinearPredictor(self.weights @ self.latent_factor, self.mu, noise)
        self.model = model

    @cached_property
    def marginal(self) -> LinearPredictor | MAPPredictor:
        """The distribution of a row. Optimized coordinates overfit, so MAP takes pPCA's."""
        model = self.model
        if not model.is_map:
            return self.primal
        ppca = PPCAModel(
            dataset=model.dataset,
            n_components=model.n_components,
            is_map=True,
            observation=model.observation,
        )
        iterates = islice(ppca.iterate_maximum_likelihood(), _MAX_EM_ITERATIONS)
        return MAPPredictor(ppca, deque(iterates, maxlen=1)[0].point)

    @cached_property
    def density(self) -> LinearPredictor:
        return (
            self.marginal.for_new_rows if isinstance(self.marginal, MAPPredictor) else self.primal
        )

    def impute_missing(self, values: Array) -> Moments:
        return self.marginal.impute_missing(values)

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        return self.marginal.sample_missing(values, draw_count, rng)

    def compute_distances(self, values: Array) -> Array:
        return self.marginal.compute_distances(values)

    def compute_log_density(self, values: Array) -> Array:
        return self.density.compute_log_density(values)

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        return self.density.sample_rows(row_count, rng)

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        def project_block(block: LatentPosterior) -> Moments:
            filled, factor = block.residuals, self.latent_factor
            if block.observed_mask is not None:
                filled = filled + (1 - block.observed_mask) * (block.means @ self.primal.loadings.T)
            return Moments(filled @ self.projection, (factor @ block.covariance * factor).sum(2))

        return self.primal.map_moments(project_block, values, len(self.latent_factor))

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        variance = compute_outer_products(latent) @ self.weight_covariance.T
        return Moments(latent @ self.weights.T + self.mu, variance)
