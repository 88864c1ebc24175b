"""The interface of a predictor, and the average of several."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

from bayesmanifold.backend.linalg import Array, Index, Mask, map_blocks
from bayesmanifold.data import Dataset

# Each predictor may hold a matrix of rows by rows.
_MAX_CONCURRENT_PREDICTORS = 4
# A quicker prediction holds the GIL for most of its time, so that threads slow it down.
_MIN_THREADED_SECONDS = 0.08


class Moments(NamedTuple):
    """A mean, and a variance that broadcasts against it."""

    mean: Array
    variance: Array

    def take(self, rows: Index | Mask | slice | tuple) -> Moments:
        return Moments(self.mean[rows], self.variance[rows])


class Predictor(Protocol):
    """Predictions in the data's units. Rows may hold NaN, and none affects another's result."""

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        """Return each row's coordinates. The variance may be left out, unless it is requested."""

    def impute_missing(self, values: Array) -> Moments:
        """Predict the missing values, noise included. The result for the others is unused."""

    def compute_log_density(self, values: Array) -> Array:
        """Return each row's log density, with its coordinates integrated out."""

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        """Return the noiseless function at latent points.

        Unless `calibrated`, the variance may be the fitted model's own, which is quicker.
        """

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        """Draw new rows."""

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        """Draw the missing values jointly: shape (draw_count, *values.shape).

        The rows of one draw share one draw of the parameters. Observed positions are unused.
        """

    def compute_distances(self, values: Array) -> Array:
        """Return each row's squared Mahalanobis distance, or its nonlinear analogue.

        Under the model it is chi-square, with a degree of freedom for each observed entry.
        """

    def classify(self, values: Array, *, return_variance: bool) -> Moments:
        """Return each class's mean, for a model with labels."""

    def condition_on(self, rows: Dataset) -> Predictor:
        """Return the predictor for these rows alone, under the prior from their side inputs."""


class Mixture[T]:
    """The average of some draws' predictors. Each is built when it is needed, and then dropped.

    What involves latent coordinates uses `latent_points`, if given, which share an embedding.
    """

    def __init__(
        self, build: Callable[[T], Predictor], points: Sequence[T], latent_points: Sequence[T] = ()
    ) -> None:
        self.build, self.points, self.latent_points = build, points, latent_points or points

    def condition_on(self, rows: Dataset) -> Mixture[T]:
        return Mixture(
            lambda point: self.build(point).condition_on(rows), self.points, self.latent_points
        )

    def _evaluate[R](self, predict: Callable[[Predictor], R]) -> Iterator[R]:
        """The first draw runs alone, and fills the caches that the others share."""
        start_time = time.perf_counter()
        yield predict(self.build(self.points[0]))
        is_slow = time.perf_counter() - start_time > _MIN_THREADED_SECONDS
        max_threads = _MAX_CONCURRENT_PREDICTORS if is_slow else 1
        yield from map_blocks(
            lambda point: predict(self.build(point)), list(self.points[1:]), max_threads
        )

    def _average(self, predict: Callable[[Predictor], Moments]) -> Moments:
        """Add the variance of the means to the mean variance, by Welford's updates."""
        mean = total = np.zeros(())
        for count, moments in enumerate(self._evaluate(predict), 1):
            difference = moments.mean - mean
            mean = mean + difference / count
            total = total + moments.variance + difference**2 * (1 - 1 / count)
        return Moments(mean, total / len(self.points))

    def infer_latent(self, values: Array, *, return_variance: bool) -> Moments:
        return Mixture(self.build, self.latent_points)._average(
            lambda one: one.infer_latent(values, return_variance=return_variance)
        )

    def impute_missing(self, values: Array) -> Moments:
        return self._average(lambda one: one.impute_missing(values))

    def predict_outputs(self, latent: Array, *, calibrated: bool = True) -> Moments:
        return Mixture(self.build, self.latent_points)._average(
            lambda one: one.predict_outputs(latent, calibrated=calibrated)
        )

    def classify(self, values: Array, *, return_variance: bool) -> Moments:
        return self._average(lambda one: one.classify(values, return_variance=return_variance))

    def compute_log_density(self, values: Array) -> Array:
        densities = self._evaluate(lambda one: one.compute_log_density(values))
        return reduce(np.logaddexp, densities) - np.log(len(self.points))

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        indices, counts = np.unique(
            rng.integers(len(self.points), size=row_count), return_counts=True
        )
        pairs = zip(indices, counts, strict=True)
        parts = [self.build(self.points[index]).sample_rows(count, rng) for index, count in pairs]
        return rng.permutation(np.concatenate(parts))

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        """Each draw has a predictor of its own, until all have been used."""
        draws, point_count = np.empty((draw_count, *values.shape)), len(self.points)
        for start, index in enumerate(rng.permutation(point_count)[:draw_count]):
            part = draws[start::point_count]
            part[:] = self.build(self.points[index]).sample_missing(values, len(part), rng)
        return draws

    def compute_distances(self, values: Array) -> Array:
        distances = self._evaluate(lambda one: one.compute_distances(values))
        return reduce(np.add, distances) / len(self.points)
