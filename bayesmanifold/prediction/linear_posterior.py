"""The predictions of a sampled pPCA or factor analysis."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.linear.estimation import read_row_sample
from bayesmanifold.models.base import Model
from bayesmanifold.prediction.base import Mixture, Moments
from bayesmanifold.prediction.linear import LinearPredictor
from bayesmanifold.prediction.linear_calibration import FeatureCalibration, compute_leave_one_out


class CalibratedMixture(Mixture[Point]):
    """The average over `draws`, with imputation variances calibrated at their `mean`."""

    def __init__(self, model: Model, draws: Sequence[Point], mean: Point) -> None:
        super().__init__(partial(LinearPredictor.from_ppca, model), draws)  # type: ignore[arg-type]
        self.model, self.mean = model, mean

    @cached_property
    def calibration(self) -> FeatureCalibration:
        errors, variances = compute_leave_one_out(read_row_sample(self.model.dataset), self.mean)
        # The draws account for overfitting, so only differences between features count.
        if total := np.nansum(errors**2 / variances):
            errors *= np.sqrt(np.isfinite(variances).sum() / total)
        return FeatureCalibration.from_errors(errors, variances)

    def impute_missing(self, values: Array) -> Moments:
        return self.calibration.rescale(super().impute_missing(values))

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        draws = super().sample_missing(values, draw_count, rng)
        return self.calibration.rescale_draws(draws, super().impute_missing(values))
