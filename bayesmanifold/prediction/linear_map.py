"""The predictions of pPCA or factor analysis under MAP, with the estimate's uncertainty."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesmanifold.backend.linalg import Array, Point, select_blas_threads
from bayesmanifold.data.duplicates import label_duplicate_rows
from bayesmanifold.data.folds import rank_groups
from bayesmanifold.linear.estimation import read_row_sample
from bayesmanifold.linear.variational import FactorPosterior, VariationalFactorModel
from bayesmanifold.models.ppca import PPCAModel
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.linear import LinearPredictor, compute_prediction_error_ratio
from bayesmanifold.prediction.linear_calibration import FeatureCalibration, compute_leave_one_out

#: With this many observations for each of a feature's parameters, overfitting adds under 10% to
#: the squared error.
_MIN_OBSERVATIONS_PER_PARAMETER = 20
_FOLD_COUNT = 5
_MAX_BOOTSTRAP_ITERATIONS = 15


class MAPPredictor:
    """Coordinates, densities and new rows are the point estimate's.

    Imputations and distances are too, if the rows determine it. Otherwise they integrate the
    loadings out, and their variances are calibrated by cross-validation.
    """

    def __init__(self, model: PPCAModel, point: Point) -> None:
        self.model, self.point = model, point
        exact = LinearPredictor.from_ppca(model, point)
        self.infer_latent, self.predict_outputs = exact.infer_latent, exact.predict_outputs
        self.compute_log_density, self.sample_rows = exact.compute_log_density, exact.sample_rows

    @cached_property
    def for_new_rows(self) -> LinearPredictor:
        """The point estimate, with its noise raised from the training error to the test error."""
        ratio = compute_prediction_error_ratio(self.model)
        point = self.point | {"noise_sd": self.point["noise_sd"] * np.sqrt(ratio)}
        return LinearPredictor.from_point(point)

    @cached_property
    def _variational(self) -> VariationalFactorModel:
        per_feature = self.model.observation.per_feature
        return VariationalFactorModel.from_dataset(self.model.dataset, per_feature=per_feature)

    @cached_property
    def _is_determined(self) -> bool:
        min_count = np.isfinite(self._variational.values).sum(axis=0).min()
        return min_count >= _MIN_OBSERVATIONS_PER_PARAMETER * (self.model.n_components + 1)

    @cached_property
    def _posterior(self) -> FactorPosterior:
        return self._variational.fit_posterior(self.model.n_components)

    @cached_property
    def _predictive_point(self) -> Point:
        is_subsample = len(read_row_sample(self.model.dataset)) < self.model.dataset.shape[0]
        # The variational posterior would ignore the user's priors, and the other rows.
        if self._is_determined or self.model.priors or is_subsample:
            return self.point
        return self._variational.compute_predictive_point(self._posterior)

    @cached_property
    def _calibration(self) -> FeatureCalibration:
        with select_blas_threads(max(self._variational.values.shape)):
            errors, variances = compute_leave_one_out(
                self._variational.values, self._predictive_point
            )
            if not self._is_determined:
                errors = self._cross_validate(np.nansum(errors**2 / variances, axis=1))
        return FeatureCalibration.from_errors(errors, variances)

    def _cross_validate(self, sort_keys: Array) -> Array:
        """Return each entry's leave-one-out error under a fit to the other folds, inflated."""
        values = self._variational.values
        # Folds by `sort_keys` do not depend on the rows' order.
        folds = (
            rank_groups(label_duplicate_rows(values), sort_keys.round(8).argsort(kind="stable"))
            % _FOLD_COUNT
        )
        errors = np.full_like(values, np.nan)
        for fold in np.unique(folds):
            if len(training := values[folds != fold]) < 2:
                continue
            model = replace(self._variational, values=training)
            point = model.compute_predictive_point(model.fit_posterior(self.model.n_components))
            test = np.where(np.isnan(training).all(axis=0), np.nan, values[folds == fold])
            errors[folds == fold] = compute_leave_one_out(test, point).mean
        # A variance that is estimated from n errors gives Student's t, of variance n / (n - 2).
        counts = np.isfinite(errors).sum(axis=0)
        return errors * np.sqrt(counts / np.maximum(counts - 2, 1))

    def impute_missing(self, values: Array) -> Moments:
        predictor = LinearPredictor.from_point(self._predictive_point)
        return self._calibration.rescale(predictor.impute_missing(values))

    def compute_distances(self, values: Array) -> Array:
        if self._is_determined:
            return self.for_new_rows.compute_distances(values)
        predictor = LinearPredictor.from_point(self._predictive_point)
        noise_variance = predictor.noise_variance * self._calibration.factors
        return replace(predictor, noise_variance=noise_variance).compute_distances(values)

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        """Add a Bayesian bootstrap's change in the conditional means to each draw's residuals."""
        model, predictor = self._variational, LinearPredictor.from_point(self._predictive_point)
        predicted = predictor.impute_missing(values)
        draws = predictor.sample_missing(values, draw_count, rng)
        draws = self._calibration.rescale_draws(draws, predicted)
        mean, variance = self._calibration.rescale(predicted)
        row_count = len(model.values)
        # A subsample's estimate varies more than that of all rows.
        fraction = len(read_row_sample(self.model.dataset)) / self.model.dataset.shape[0]
        degrees = np.isfinite(model.values).sum(axis=0).clip(1) / fraction

        def impute_with_weights(weights: Array) -> Array:
            posterior = model.refine_posterior(self._posterior, weights, _MAX_BOOTSTRAP_ITERATIONS)
            refit = LinearPredictor.from_point(model.compute_predictive_point(posterior))
            return refit.impute_missing(values).mean

        with select_blas_threads(max(model.values.shape)):
            baseline = impute_with_weights(np.ones(row_count))
            for draw in draws:
                weights = row_count * rng.dirichlet(np.ones(row_count))
                shift = (impute_with_weights(weights) - baseline) * np.sqrt(fraction)
                # Each residual variance is inverse gamma, with the calibrated one as its mean.
                residuals = (draw - mean) * np.sqrt(degrees / rng.chisquare(degrees + 2))
                # The calibrated variance includes the estimate's, which `shift` must not add again.
                draw[:] = mean + (shift + residuals) / np.sqrt(1 + shift**2 / variance)
        return draws
