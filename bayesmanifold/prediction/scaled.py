"""Predictions in the user's units, from a model of standardized columns."""

from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import Dataset
from bayesmanifold.data.scaling import Scaling
from bayesmanifold.data.standardization import standardize_dataset
from bayesmanifold.prediction.base import Moments, Predictor


@dataclass(frozen=True, eq=False)
class ScaledPredictor:
    """Standardizes the rows that `predictor` takes, and restores the units of its results."""

    predictor: Predictor
    scaling: Scaling

    def _standardize(self, values: Array) -> Array:
        return self.scaling.standardize_values(values)

    def _restore_moments(self, moments: Moments) -> Moments:
        mean, variance = moments
        return Moments(self.scaling.restore_values(mean), variance * self.scaling.scale**2)

    def condition_on(self, rows: Dataset) -> ScaledPredictor:
        conditioned = self.predictor.condition_on(standardize_dataset(rows, self.scaling))
        return ScaledPredictor(conditioned, self.scaling)

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        values = self._standardize(values)
        return self.predictor.infer_latent(values, return_variance=return_variance)

    def classify(self, values: Array, *, return_variance: bool) -> Moments:
        return self.predictor.classify(self._standardize(values), return_variance=return_variance)

    def impute_missing(self, values: Array) -> Moments:
        return self._restore_moments(self.predictor.impute_missing(self._standardize(values)))

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        return self._restore_moments(self.predictor.predict_outputs(latent, calibrated=calibrated))

    def compute_log_density(self, values: Array) -> Array:
        log_densities = self.predictor.compute_log_density(self._standardize(values))
        return log_densities + self.scaling.compute_log_jacobians(values)

    def compute_distances(self, values: Array) -> Array:
        return self.predictor.compute_distances(self._standardize(values))

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        return self.scaling.restore_values(self.predictor.sample_rows(row_count, rng))

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        draws = self.predictor.sample_missing(self._standardize(values), draw_count, rng)
        return self.scaling.restore_values(draws)
