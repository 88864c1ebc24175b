"""Rescale a linear model's imputation variances by feature, to match its held-out errors."""

from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.linear.factor import compute_outer_products, iterate_posteriors
from bayesmanifold.prediction.base import Moments

#: A common factor on the variances within this ratio of 1 costs under two points of 90% coverage.
_MAX_IGNORED_RATIO = 1.1
#: A feature keeps the common factor unless its own differs by this many standard errors.
_THRESHOLD = 2.0
_MIN_FACTOR = 1e-6


def compute_leave_one_out(values: Array, point: Point) -> Moments:
    """Return each observed entry's error and variance, given its row's other entries.

    Both are NaN where the entry is missing, or where rounding error dominates them.
    """
    loadings, noise = point["loadings"], point["noise_sd"] ** 2
    products, (errors, variances) = compute_outer_products(loadings).T, np.empty((2, *values.shape))
    for rows, block in iterate_posteriors(values, loadings, point["mu"], noise):
        complement = 1 - block.covariance.reshape(-1, len(products)) @ products / noise
        complement = np.where((complement > 1e-8) & ~np.isnan(values[rows]), complement, np.nan)
        errors[rows] = (block.residuals - block.means @ loadings.T) / complement
        variances[rows] = noise / complement
    return Moments(errors, variances)


def shrink_ratios(ratios: Array) -> Array:
    """Return a factor for each column, from squared standardized errors that are NaN if unknown."""
    counts = np.isfinite(ratios).sum(axis=0)
    means = np.nansum(ratios, axis=0) / np.maximum(counts, 1)
    if not (is_informative := means > _MIN_FACTOR).any():
        return np.ones(len(means))
    log_means = np.log(np.maximum(means, _MIN_FACTOR))
    # The median of a few squares is below their mean, so it only selects the columns to pool.
    median = np.quantile(log_means[is_informative], 0.5, method="higher")
    is_pooled = is_informative & ((log_means - median) ** 2 * counts / 2 <= _THRESHOLD**2)
    common = np.log(np.average(means[is_pooled], weights=counts[is_pooled]))
    common *= abs(common) > np.log(_MAX_IGNORED_RATIO)
    # The nonnegative garrote zeroes a small deviation, and barely shrinks a large one.
    # By the rule of succession, n errors of zero leave 1 / (n + 1) of the common variance.
    deviations = np.where(is_informative, log_means - common, -np.log1p(counts))
    statistics = np.maximum(deviations**2 * counts / 2, _THRESHOLD**2)
    return np.exp(common + deviations * (1 - _THRESHOLD**2 / statistics))


class FeatureCalibration(NamedTuple):
    """Each feature's variance factor, and its typical variance given the other features."""

    factors: Array
    typical_variances: Array

    @classmethod
    def from_errors(cls, errors: Array, variances: Array) -> FeatureCalibration:
        """Both arguments have an entry for each training entry, which is NaN if unknown."""
        counts = np.isfinite(variances).sum(axis=0)
        log_variances = np.nansum(np.log(variances), axis=0) / np.maximum(counts, 1)
        typical = np.where(counts > 0, np.exp(log_variances), 0.0)
        return cls(shrink_ratios(errors**2 / variances), typical)

    def rescale(self, predicted: Moments) -> Moments:
        """Variance beyond the typical one comes from a row's missing entries, and is not scaled."""
        change = (self.factors - 1) * np.minimum(predicted.variance, self.typical_variances)
        return Moments(predicted.mean, predicted.variance + change)

    def rescale_draws(self, draws: Array, predicted: Moments) -> Array:
        """Give `draws`, whose moments are `predicted`, the calibrated variances."""
        ratios = self.rescale(predicted).variance / predicted.variance
        return predicted.mean + (draws - predicted.mean) * np.sqrt(ratios)
