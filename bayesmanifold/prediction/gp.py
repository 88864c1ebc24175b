"""The GPLVM's predictions: the fit's own means, with the predictive distribution's uncertainty."""

from dataclasses import replace
from functools import cached_property
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from bayesmanifold.backend.arrays import NUMPY_BACKEND
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.data import Dataset, Times
from bayesmanifold.latent.temporal import TemporalPrior
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.outputs import Features
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.basis import MappedKernel
from bayesmanifold.prediction.ensemble import DistributionMethods, Ensemble
from bayesmanifold.prediction.fitted_gp import FittedGP
from bayesmanifold.prediction.gaps import GapWeights
from bayesmanifold.prediction.integrated import fit_predictive_distribution
from bayesmanifold.prediction.latent_fit import LatentFit, count_independent_rows
from bayesmanifold.prediction.series import ColumnSeries

# The draws of one model share these.
_GAP_WEIGHTS = WeakKeyDictionary[GPModel, GapWeights]()


class GPPredictor(FittedGP, DistributionMethods):
    """The predictor of one set of latent coordinates and hyperparameters.

    The means of `infer_latent` and `predict_outputs` are those of that GP. Everything else comes
    from the predictive `distribution`, which is fitted on first use.
    """

    @cached_property
    def _fitted_distribution(self) -> Ensemble:
        ensemble, backend = fit_predictive_distribution(summarize_fit(self)), self.model.device
        return ensemble if backend is NUMPY_BACKEND else ensemble.to_backend(backend)

    @property
    def distribution(self) -> Ensemble:
        distribution = self._source._fitted_distribution
        if not self.prior:
            return distribution
        prior = self.prior.take(np.s_[:, self.active])
        return Ensemble.from_member(distribution.aligned.with_prior(prior))

    @property
    def noise_variance(self) -> Array | float:
        """About the functions: each feature's, or their mean if the noise is shared."""
        variances = self.distribution.aligned.noise_variances
        return variances if self.point["noise_sd"].ndim else float(variances.mean())

    @cached_property
    def _series(self) -> ColumnSeries:
        prior = cast(TemporalPrior, self._temporal_prior)
        return ColumnSeries(prior.times.keys, self.model.centered + self.mu, prior.time_range)

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        """Return the GP's mean and, about it, the predictive distribution's variance."""
        points = (latent - self.origin) / self.unit
        mean, variance = map(np.array, self.posterior.predict_moments(points))
        mean += self.mu
        if not (self.model.is_map and calibrated):
            return Moments(mean, variance)
        expected, variance = self.distribution.aligned.predict_outputs(points[:, self.active])
        return Moments(mean, variance + (expected - mean) ** 2)

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        """Return the highest mode, or the encoder's output, and the variance about it."""
        if not (self.model.is_map and return_variance):
            return self.infer_fit_latent(values, return_variance=return_variance)
        best = self._find_best_points(values)
        mean, variance = map(np.array, self.prior or (0 * best, np.ones(best.shape)))
        # A row with no observed entry keeps its prior, as inactive components do.
        is_informed, active = ~np.isnan(values).all(axis=1, keepdims=True), self.active
        for array, moment in zip(
            (mean, variance), self.distribution.aligned.infer_latent(values), strict=True
        ):
            array[:, active] = np.where(is_informed, moment, array[:, active])
        return self._restore_units(best, variance + (mean - best) ** 2)

    def _impute_both(self, values: Array) -> tuple[Moments, Moments]:
        series = self._source._series.predict(cast(Times, self._times).keys, np.isnan(values))
        return self.distribution.impute_missing(values), series

    def _average_both(self, values: Array, *predictions: Moments) -> Moments:
        if self.model not in _GAP_WEIGHTS:
            _GAP_WEIGHTS[self.model] = GapWeights.from_refit(self.model, _impute_training_rows)
        return _GAP_WEIGHTS[self.model].average(np.isnan(values), *predictions)

    def impute_missing(self, values: Array) -> Moments:
        if not self._times:
            return self.distribution.impute_missing(values)
        return self._average_both(values, *self._impute_both(values))

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        draws = self.distribution.sample_missing(values, draw_count, rng)
        if not self._times:
            return draws
        # The draws take the moments that `impute_missing` reports.
        latent, series = self._impute_both(values)
        mean, variance = self._average_both(values, latent, series)
        return mean + (draws - latent.mean) * np.sqrt(variance / latent.variance)


def summarize_fit(gp: FittedGP) -> LatentFit:
    """Return the start of the predictive stage, in the active components only."""
    model, point, rows, active = gp.model, gp.point, gp.model.latent.rows, gp.active
    index = np.flatnonzero(~rows.is_missing)
    training = replace(model.dataset.take_rows(rows.index[index]), training_index=rows.index[index])
    prior = gp.predict_prior(training) if model.varies_by_row and model.is_map else None
    frequencies, matrix = np.bincount(rows.inverse)[index], np.diag(gp.unit)[active]
    kernels = []
    for output in model.feature_outputs:
        kernel = output.definition.bind_parameters(output.get_parameters(point).values)
        source = cast(Features, output.spec.source)
        kernels.append(MappedKernel(kernel, gp.origin, matrix, source.columns))
    keeps_noise = "noise_sd" in model.priors
    inflation = 1 if keeps_noise else model.noise_inflation
    is_free = model.is_map and "lengthscale" not in model.priors
    return LatentFit(
        values=training.values,
        weights=count_independent_rows(training.values, frequencies),
        frequencies=frequencies,
        latent=((point["latent"][index] - gp.origin) / gp.unit)[:, active],
        kernels=kernels,
        lengthscale=(model.compute_min_lengthscale(point) / gp.unit)[active],
        noise_variance=inflation * model.get_noise_sd(point) ** 2,
        is_stretched=np.full(gp.rank, model.is_scale_invariant & is_free)[active],
        is_draw=not model.is_map,
        is_integrated=model.latent.is_integrated,
        prior=prior and prior.take(np.s_[:, active]),
        keeps_noise=keeps_noise,
    )


def _impute_training_rows(model: GPModel, point: Point, rows: Dataset) -> tuple[Moments, Moments]:
    query = replace(rows, training_index=np.arange(rows.shape[0]))
    return GPPredictor(model, point).condition_on(query)._impute_both(rows.values)
