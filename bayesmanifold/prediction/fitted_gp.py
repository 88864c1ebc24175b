"""The GP of one set of coordinates and hyperparameters, and the modes of rows under it."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from bayesmanifold.backend.linalg import MIN_THREADED_ROWS, Array, Index, Point
from bayesmanifold.data import Dataset, Times
from bayesmanifold.gp.inducing import select_spaced_rows
from bayesmanifold.gp.inducing_posterior import InducingPosterior, SufficientStatistics
from bayesmanifold.latent.temporal import TemporalPrior
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.gp_curvature import compute_row_information
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.design_effect import compute_design_effect
from bayesmanifold.prediction.gp_posterior import (
    ExactGPPosterior,
    GPPosterior,
    SparseGPPosterior,
    StackedGPPosterior,
)
from bayesmanifold.prediction.latent_density import LatentKernelDensity
from bayesmanifold.prediction.latent_modes import LatentModes
from bayesmanifold.prediction.latent_posterior import LatentPosteriorSolver
from bayesmanifold.prediction.modes import GAIN_TOLERANCE, Likelihood

_MAX_REFERENCE_ROWS = 2000
_RESAMPLED_COUNT = 64
# A fiftieth of a standard deviation in each draw is far below the Monte Carlo error of their mean.
_DRAW_GAIN_TOLERANCE = 4e-4


class FittedGP:
    """Internally, coordinates are standardized by their prior's `origin` and `unit`."""

    #: The prior of the rows to predict, if their side inputs give one.
    prior: Moments | None = None
    _times: Times | None = None
    _unconditioned: Self | None = None

    def __init__(
        self, model: GPModel, point: Point, statistics: list[SufficientStatistics] | None = None
    ) -> None:
        """`statistics`, one for each output, may cover more rows than the model has."""
        self.model, self.point, self.statistics = model, model.complete_point(point), statistics
        self.mu, self.rank = model.dataset.mean, model.n_components
        self.origin, self.unit = (
            np.full(self.rank, v) for v in (model.latent.rows.origin, model.latent.rows.unit)
        )
        self.active = model.latent.parameterization.find_active_components(self.point)

    @cached_property
    def _reference_rows(self) -> Index:
        """The training rows that have an observed entry, or a subsample of them."""
        index = np.flatnonzero(~self.model.latent.rows.is_missing)
        if "inducing" not in self.point:
            return index
        return index[select_spaced_rows(self.model.centered[index], _MAX_REFERENCE_ROWS)]

    @cached_property
    def posterior(self) -> StackedGPPosterior:
        point = self.model.device.to_device(self.point)
        index, parts = self._reference_rows, list[GPPosterior]()
        inflation = self.model.noise_inflation
        for i, output in enumerate(self.model.feature_outputs):
            kernel, noise_sd = (
                (parameters := output.get_parameters(point)).kernel,
                parameters.noise_sd,
            )
            if "inducing" in point:
                sums = (
                    self.statistics[i]
                    if self.statistics
                    else output.compute_statistics(point, output.centered)
                )
                parts.append(
                    SparseGPPosterior(
                        kernel, point["inducing"], InducingPosterior(sums, noise_sd), inflation
                    )
                )
            else:
                parts.append(
                    ExactGPPosterior(
                        kernel, point["latent"][index], noise_sd, output.centered[index], inflation
                    )
                )
        return StackedGPPosterior(parts, self.origin, self.unit)

    @cached_property
    def solver(self) -> LatentPosteriorSolver:
        latent = (self.point["latent"][self._reference_rows] - self.origin) / self.unit
        return LatentPosteriorSolver(
            Likelihood(self.posterior, np.zeros((len(self.mu), 0))),
            latent,
            LatentKernelDensity(latent, self.active),
            is_large=len(self.posterior.parts[0].support) >= MIN_THREADED_ROWS,
            tolerance=GAIN_TOLERANCE if self.model.is_map else _DRAW_GAIN_TOLERANCE,
        )

    @cached_property
    def _design_effect(self) -> float:
        """It sets the prior's strength under the fit's own GP, whose noise is independent."""
        index = self._reference_rows
        return compute_design_effect(
            [
                np.asarray(
                    part.compute_loo_residuals()
                    if isinstance(part, ExactGPPosterior)
                    else output.centered[index]
                    - part.predict_moments(self.point["latent"][index]).mean
                )
                for part, output in zip(
                    self.posterior.parts, self.model.feature_outputs, strict=True
                )
            ]
        )

    @property
    def _temporal_prior(self) -> TemporalPrior | None:
        return next((p for p in self.model.latent.priors if isinstance(p, TemporalPrior)), None)

    @cached_property
    def _latent_variance(self) -> Array | float:
        """The error of the training coordinates, which only a point estimate leaves out."""
        if not (self.model.is_map and self._temporal_prior):
            return 0.0
        information = compute_row_information(self.model, self.point) / self.model.noise_inflation
        information /= self._design_effect
        return np.linalg.inv(information + np.diag(self.unit**-2.0)).diagonal(axis1=1, axis2=2)

    def predict_prior(self, rows: Dataset) -> Moments | None:
        moments = self.model.latent.predict_rows(self.point, rows, self._latent_variance)
        return moments and Moments(
            (moments[0] - self.origin) / self.unit, moments[1] / self.unit**2
        )

    @property
    def _source(self) -> Self:
        """The unconditioned predictor, which keeps the caches."""
        return self._unconditioned or self

    def condition_on(self, rows: Dataset) -> Self:
        """Return the predictor for these rows alone, under the prior from their side inputs."""
        if (prior := self.predict_prior(rows)) is None:
            return self
        conditioned = copy(self)
        conditioned.prior, conditioned._times, conditioned._unconditioned = prior, rows.times, self
        return conditioned

    def infer_fit_latent(self, values: Array, *, return_variance: bool) -> Moments:
        """Do the same under the fit's own GP, without the predictive distribution."""
        best = self._find_best_points(values)
        if not return_variance:
            return self._restore_units(best, np.zeros((1, 1)))
        mean, variance = self._evaluate(self._source.solver.compute_latent_moments, values)
        return self._restore_units(best, variance + (mean - best) ** 2)

    def _restore_units(self, mean: Array, variance: Array) -> Moments:
        return Moments(self.origin + self.unit * mean, self.unit**2 * variance)

    def _find_best_points(self, values: Array) -> Array:
        encoded = self.model.latent.parameterization.encode(values, self.point)
        is_missing = np.isnan(values).all(axis=1, keepdims=True)
        # An encoder says nothing about a row with no observed entry, but its prior may.
        if encoded is not None:
            encoded = (encoded - self.origin) / self.unit
            return np.where(is_missing, self.prior.mean, encoded) if self.prior else encoded
        (best,) = self._evaluate(lambda modes: [modes.points[modes.first_modes]], values)
        return best if self.prior else best * ~is_missing

    def sample_coordinates(self, values: Array) -> Array:
        """Resample each row's weighted points systematically, (rows, draws, components)."""
        solver, quantiles = self.solver, (np.arange(_RESAMPLED_COUNT) + 0.5) / _RESAMPLED_COUNT
        (points,) = self._evaluate(
            lambda modes: [
                solver.resample_points(solver.compute_importance_weights(modes), quantiles)
            ],
            values,
        )
        return self.origin + self.unit * points

    def _evaluate(
        self, summarize: Callable[[LatentModes], list[Array]], values: Array
    ) -> list[Array]:
        source = self._source
        results = source.solver.predict_from_modes(
            summarize, values - self.mu, self.prior, source._design_effect
        )
        return list(map(np.asarray, results))
