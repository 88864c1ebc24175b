"""How the GP models average their predictors over a sampler's draws."""

from bayesmanifold.data import Dataset
from bayesmanifold.models.problem import return_unchanged
from bayesmanifold.prediction.base import Mixture, Predictor
from bayesmanifold.prediction.ensemble import DistributionMethods
from bayesmanifold.results.result import PredictorFactory, Result

# Each draw's functions are integrated out, so few draws are needed.
_DISTRIBUTION_DRAW_COUNT = 12
# A predictor holds a matrix of rows by rows, and about this many numbers for each feature.
_CANDIDATE_ENTRIES = 8000
# Predictors up to this size keep those between calls, which takes at most 250 MB for 32 draws.
_MAX_KEPT_ENTRIES = 1_000_000


class _PosteriorPredictor(DistributionMethods, Mixture):
    """`kept` holds a few draws' predictors, whose predictive distributions are slow to fit."""

    def __init__(self, average: Mixture, kept: Mixture) -> None:
        super().__init__(average.build, average.points, average.latent_points)
        self._kept = kept

    @property
    def distribution(self) -> Mixture:
        return self._kept

    def condition_on(self, rows: Dataset) -> _PosteriorPredictor:
        return _PosteriorPredictor(super().condition_on(rows), self._kept.condition_on(rows))


class GPPredictorFactory(PredictorFactory):
    def build_average(self, result: Result) -> Predictor:
        if not isinstance(average := super().build_average(result), Mixture):
            return average
        predictors = list(map(average.build, result.select_draws(_DISTRIBUTION_DRAW_COUNT)))
        row_count, feature_count = result.model.dataset.shape
        if row_count**2 + _CANDIDATE_ENTRIES * feature_count <= _MAX_KEPT_ENTRIES:
            draws = average.points, average.latent_points
            average = Mixture(return_unchanged, *([*map(average.build, each)] for each in draws))
        return _PosteriorPredictor(average, Mixture(return_unchanged, predictors))
