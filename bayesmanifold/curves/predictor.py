"""Predictions from a fitted principal curve or surface."""

from functools import cached_property
from typing import cast

import numpy as np

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.curves.latent_fit import summarize_fit
from bayesmanifold.curves.model import CurveModel
from bayesmanifold.curves.quadrature import TANGENT_SD
from bayesmanifold.prediction.base import Moments, Predictor
from bayesmanifold.prediction.ensemble import DistributionMethods, Ensemble
from bayesmanifold.prediction.integrated import fit_predictive_distribution
from bayesmanifold.results.result import PredictorFactory, Result

_BAND_DRAW_COUNT = 1000
# A few duplicate rows lower every weight slightly.
_LOO_WEIGHT_TOLERANCE = 0.05


class CurvePredictor(DistributionMethods):
    """Latent coordinates refer to one manifold: the reference, or else the posterior mean."""

    def __init__(self, result: Result) -> None:
        model = cast(CurveModel, result.model)
        self.points, self.noise_sd = (
            result.select_draws(result.factory.draw_count),
            result.point["noise_sd"],
        )
        self.model, self.reference, self.grid = model, model.reference, model.reference.grid
        self.manifold, self.node_coordinates = self.reference.manifold, self.grid.nodes
        if not model.is_map:
            points = result.select_draws(_BAND_DRAW_COUNT)
            offsets = np.array([model.compute_offsets(point) for point in points])
            mean_points = self.reference.node_points + offsets.mean(axis=0)
            self.manifold = self.reference.build_manifold(mean_points)
            self.node_coordinates = self.manifold.vertex_coordinates
            self.band_sd = self._remove_tangential(offsets).std(axis=0)

    @cached_property
    def distribution(self) -> Ensemble:
        return fit_predictive_distribution(summarize_fit(self.model, self.manifold, self.noise_sd))

    def _remove_tangential(self, offsets: Array) -> Array:
        offsets = offsets / self.reference.feature_scales
        for tangent in self.reference.unit_tangents:
            offsets = offsets - np.vecdot(offsets, tangent)[..., None] * tangent
        return offsets * self.reference.feature_scales

    @cached_property
    def band_sd(self) -> Array:
        """The standard deviation normal to the manifold, (n_nodes, n_features).

        Without draws it is Wahba's (1983). The limit on `df` smooths more than that assumes, so
        an estimate of the smoothing bias is added in quadrature.
        """
        basis, (prior_sd, posterior_sd) = self.reference.basis, self.model.compute_mode_sds({})
        variance = basis**2 @ posterior_sd**2
        shrinkage = (posterior_sd / prior_sd) ** 2
        # The bias is a power series in `shrinkage`, whose later terms are mostly noise.
        bias_factors = (shrinkage + shrinkage**2) * posterior_sd
        bias = basis @ (bias_factors[:, None] * self.model.compute_reference_point()["modes"])
        normal_fraction = np.maximum(1 - np.sum(self.reference.unit_tangents**2, axis=0), 0)
        scales = self.reference.feature_scales
        normal_bias = self._remove_tangential(bias * scales)
        return np.sqrt(variance[:, None] * normal_fraction * scales**2 + normal_bias**2)

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        """Return the projection index, and the posterior mean squared distance from it."""
        latent, nodes = self.manifold.project_rows(values)[0], self.node_coordinates
        if not self.model.dataset.is_complete or np.isnan(values[:, 0]).any():
            latent[np.isnan(values).all(axis=1)] = np.exp(self.reference.log_weights) @ nodes
        variance, subtract = np.zeros(latent.shape), self.manifold.subtract_coordinates
        for quadrature in map(self.model.build_quadrature, self.points if return_variance else []):
            for block in quadrature.iterate_posteriors(values):
                for axis, scale in enumerate(TANGENT_SD * self.grid.step):
                    distances = subtract(nodes[:, axis], latent[block.rows, axis, None])
                    squares = (distances + scale * block.shifts[axis]) ** 2
                    shift_variance = block.shift_covariance[axis, axis]
                    squares += (scale * quadrature.common_sd) ** 2 * shift_variance
                    variance[block.rows, axis] += np.vecdot(block.responsibilities, squares)
        return Moments(latent, variance / len(self.points))

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        grid = self.grid
        scaled = latent * grid.span / self.manifold.span
        clipped = scaled if grid.closed else scaled.clip(grid.low, grid.low + grid.span)
        # Outside the domain the band is extrapolated linearly, but never narrows.
        band_sd = np.maximum(*(grid.interpolate(self.band_sd, at) for at in (scaled, clipped)))
        return Moments(self.manifold.evaluate_points(latent), band_sd**2)

    def sample_latent(
        self, point: Point, embedding: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Draw the training rows' coordinates, unwrapped around `embedding`; and log densities."""
        quadrature, draws, log_densities = self.model.build_quadrature(point), [], []
        for block in quadrature.iterate_posteriors(self.model.dataset.values):
            node, shifts = quadrature.sample_shifts(block, rng)
            draws.append(self.node_coordinates[node] + TANGENT_SD * self.grid.step * shifts)
            log_densities.append(block.log_density)
        displacements = self.manifold.subtract_coordinates(np.concatenate(draws), embedding)
        return embedding + displacements, np.concatenate(log_densities)


class CurvePredictorFactory(PredictorFactory):
    def build_average(self, result: Result) -> Predictor:
        return cast(Predictor, CurvePredictor(result))

    def sample_latent(
        self, result: Result, point: Point, rng: np.random.Generator
    ) -> tuple[Array, Array | None]:
        latent, log_densities = cast(CurvePredictor, result.predictor).sample_latent(
            point, result.embedding, rng
        )
        # `az.loo` does not estimate the effect of leaving out a weighted or an excluded row.
        weights = cast(CurveModel, result.model).likelihood_weights
        is_unweighted = np.abs(weights - 1).max() <= _LOO_WEIGHT_TOLERANCE
        return latent, log_densities if is_unweighted else None
