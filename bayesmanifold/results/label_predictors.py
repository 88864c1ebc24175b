"""How the label models average their predictors, and replicate their labels."""

from typing import Any

import numpy as np

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.models.problem import return_unchanged
from bayesmanifold.prediction.base import Mixture, Predictor
from bayesmanifold.results.gp_predictors import GPPredictorFactory
from bayesmanifold.results.result import PredictorFactory, Result


class ProjectionPredictorFactory(PredictorFactory):
    def build_average(self, result: Result) -> Predictor:
        """These predictors are small, so each is kept with its weights."""
        points = result.select_draws(self.draw_count)
        return Mixture(return_unchanged, [self.build(result.model, point) for point in points])

    def sample_latent(
        self, result: Result, point: Point, rng: np.random.Generator
    ) -> tuple[Array, Array | None]:
        return self.build(result.model, point).labels.latent, None

    def sample_replicate(self, result: Result, point: Point, rng: np.random.Generator) -> Point:
        labels = self.build(result.model, point).labels
        latent = rng.choice(labels.latent, result.dataset.shape[0])
        return {"Y": labels.sample_signs(latent, rng)}


class LabelledPredictorFactory(GPPredictorFactory):
    def sample_outputs(
        self, predictor: Any, latent: Array, noise_sd: Array, rng: np.random.Generator
    ) -> Point:
        features = super().sample_outputs(predictor, latent, noise_sd, rng)
        return features | {"Y": predictor.labels.sample_signs(latent, rng)}
