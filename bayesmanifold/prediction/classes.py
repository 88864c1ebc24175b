"""From a row to each class's mean: infer its coordinates, then regress the labels on those."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from bayesmanifold.backend.linalg import Array, Index, Point, map_blocks, matmul, split_rows
from bayesmanifold.gp.adaptive import reduce_precision
from bayesmanifold.gp.inducing import compute_centroids
from bayesmanifold.gp.inducing_posterior import InducingPosterior
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.outputs import compute_label_scale
from bayesmanifold.models.projection import LabelModel
from bayesmanifold.models.solvers import Collapsed, GPParameters
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.gp import GPPredictor
from bayesmanifold.prediction.gp_posterior import ExactGPPosterior, GPPosterior, SparseGPPosterior

_BLOCK_ENTRIES = 1 << 19
_MIN_SINGLE_PRECISION_ROWS = 2000
# The labels' least noise, over the signal's standard deviation, if they use the features' kernel.
_MIN_BORROWED_NOISE = 0.3


@dataclass(frozen=True, eq=False)
class LabelRegression:
    """The labels' Gaussian process. It keeps the weights for its means, and no N x N factor."""

    parameters: GPParameters
    latent: Array
    signs: Array
    mean: Array
    inducing: Array | None
    variance_scale: float = 1.0

    def with_reduced_precision(self) -> LabelRegression:
        """Return the process in single precision, if it is large and that is accurate enough."""
        if self.inducing is not None or len(self.latent) < _MIN_SINGLE_PRECISION_ROWS:
            return self
        kernel = reduce_precision(self.parameters.kernel, self.latent, self.parameters.noise_sd)
        return replace(self, parameters=replace(self.parameters, kernel=kernel))

    def _build_posterior(self) -> GPPosterior:
        centered, kernel, noise_sd = (
            self.signs - self.mean,
            self.parameters.kernel,
            self.parameters.noise_sd,
        )
        if self.inducing is None:
            return ExactGPPosterior(kernel, self.latent, noise_sd, centered, self.variance_scale)
        point = {"latent": self.latent, "inducing": self.inducing}
        posterior = InducingPosterior(
            Collapsed().compute_statistics(centered, self.parameters, point), noise_sd
        )
        return SparseGPPosterior(kernel, self.inducing, posterior, self.variance_scale)

    @cached_property
    def solution(self) -> tuple[Array, float]:
        """The weights, and the labels' log-likelihood."""
        return (posterior := self._build_posterior()).weights, posterior.log_likelihood

    def predict(self, points: Array, *, return_variance: bool) -> Moments:
        """The variance includes the noise."""
        if return_variance:
            mean, variance = (posterior := self._build_posterior()).predict_moments(points)
            return Moments(mean + self.mean, variance + posterior.noise_variance)
        weights, support = self.solution[0], self.latent if self.inducing is None else self.inducing
        kernel = self.with_reduced_precision().parameters.kernel

        def predict_block(rows: slice) -> Array:
            return matmul(kernel(points[rows], support), weights)

        means = map_blocks(predict_block, split_rows(len(points), len(weights), _BLOCK_ENTRIES))
        return Moments(np.concatenate(list(means)) + self.mean, np.zeros((1, 1)))

    def predict_by_block(self, points: Array, blocks: list[Index]) -> Array:
        """Predict each point's means from the block that holds its nearest row."""
        nearest = pairwise_distances_argmin(points, self.latent)
        means = np.empty((len(points), len(self.mean)))
        for rows in blocks:
            if (mask := np.isin(nearest, rows)).any():
                block = replace(
                    self, latent=self.latent[rows], signs=self.signs[rows], inducing=None
                )
                means[mask] = block.predict(points[mask], return_variance=False).mean
        return means

    def sample_signs(self, points: Array, rng: np.random.Generator) -> Array:
        mean, variance = self.predict(points, return_variance=True)
        return rng.normal(mean, np.sqrt(variance))


class _Classifier(ABC):
    labels: LabelRegression

    @abstractmethod
    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments: ...

    @abstractmethod
    def sample_coordinates(self, values: Array) -> Array:
        """Return equally weighted coordinates for each row, (rows, draws, components)."""

    def classify(self, values: Array, *, return_variance: bool) -> Moments:
        """A row with missing values gets the average over its possible coordinates."""
        latent = self.infer_latent(values, return_variance=False).mean
        mean, variance = self.labels.predict(latent, return_variance=return_variance)
        variance = variance + np.zeros((len(values), 1))
        if (has_missing := np.isnan(values).any(axis=1)).any():
            points = self.sample_coordinates(values[has_missing])
            draws = self.labels.predict(
                points.reshape(-1, points.shape[2]), return_variance=False
            ).mean
            draws = draws.reshape(*points.shape[:2], -1)
            mean[has_missing] = draws.mean(axis=1)
            variance[has_missing] += draws.var(axis=1).mean(axis=1, keepdims=True)
        return Moments(mean, variance)


class ProjectionPredictor(_Classifier):
    """The predictor of one projection and one set of hyperparameters."""

    def __init__(self, model: LabelModel, point: Point) -> None:
        self.encoder, self.point = model.encoder, model.fixed_encoder | point
        latent, signs = model.compute_latent(self.point), model.labels.signs[model.prediction_rows]
        inducing = (
            compute_centroids(latent, model.prediction_clusters)
            if model.spec.inducing_count
            else None
        )
        parameters, mean = (
            model.output.get_parameters(point),
            np.asarray(model.output.observed.mean),
        )
        self.labels = LabelRegression(parameters, latent, signs, mean, inducing)

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        return Moments(self.encoder.encode(values, self.point), np.zeros((1, 1)))

    def sample_coordinates(self, values: Array) -> Array:
        draws = self.encoder.sample_imputations(values)
        return np.stack([self.encoder.encode(rows, self.point) for rows in draws], axis=1)


class LabelledGPPredictor(GPPredictor, _Classifier):
    """A GPLVM's predictor, which infers a row's coordinates without its label."""

    def __init__(self, model: GPModel, point: Point) -> None:
        super().__init__(model, point)
        all_signs, latent = model.dataset.class_labels.signs, self.point["latent"]  # type: ignore[union-attr]
        parameters, variance_scale = model.outputs[-1].get_parameters(self.point), 1.0
        if model.outputs[-1] in model.feature_outputs:
            # The labels have no kernel of their own, so that of the features is rescaled to them.
            signal = float(parameters.kernel.compute_diagonal(latent)[0].mean())
            signal -= model.outputs[-1].mean_variance
            noise_sd = np.maximum(parameters.common_noise_sd, _MIN_BORROWED_NOISE * np.sqrt(signal))
            parameters = replace(parameters, noise_sd=noise_sd)
            variance_scale = compute_label_scale(all_signs) ** 2 / float(signal + noise_sd**2)
        signs, inducing = model.latent.rows.average(all_signs), self.point.get("inducing")
        self.labels = LabelRegression(
            parameters, latent, signs, signs.mean(axis=0), inducing, variance_scale
        )
