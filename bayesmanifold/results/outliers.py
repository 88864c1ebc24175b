"""The distribution of ordinary rows' distances, which turns a distance into a p-value."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import betaln, digamma, fdtrc, polygamma, softmax, stdtrit

from bayesmanifold.backend.linalg import Array, Mask

# 1 / sqrt(dof), from chi-square in effect to the heaviest tail with a finite mean.
_SPREAD_BOUNDS = 0.01, 0.5**0.5
# The grid of (log scale, spread) extends this far from the optimum, over the root of the row count.
_GRID_HALF_WIDTHS, _GRID_SIZE = np.array([8.0, 4.0]), 21
_MIN_ROW_COUNT = 2
# The fit takes 1% of rows to be outliers, whose log distances are uniform over 20 nats.
_LOG_OUTLIER_DENSITY = np.log(0.01 / 20)


def compute_log_ratios(distances: Array, counts: Array) -> Array:
    """Return the log distance for each entry, of the rows for which it is finite."""
    is_used = _is_informative(distances, counts)
    return np.log(distances[is_used] / counts[is_used])


def _is_informative(distances: Array, counts: Array) -> Mask:
    return (counts > 0) & (distances > 0) & np.isfinite(distances)


def estimate_relative_scale(log_ratios: Array, pooled_log_ratios: Array) -> float:
    """Return the ratio of one refit's distances to all refits', or 1 unless it clearly differs.

    An outlier inflates the noise of every refit but the one that holds it out.
    """
    if min(len(log_ratios), len(pooled_log_ratios)) < 2:
        return 1.0
    difference = np.median(log_ratios) - np.median(pooled_log_ratios)
    # The standard error of a normal median is 1.86 median absolute deviations over sqrt(n).
    error = 1.86 * np.median(np.abs(log_ratios - np.median(log_ratios))) / np.sqrt(len(log_ratios))
    threshold = max(np.log(2), stdtrit(len(log_ratios) - 1, 0.9985) * error)
    return float(np.exp(difference)) if abs(difference) > threshold else 1.0


@dataclass(frozen=True)
class DistanceNull:
    """A row of k observed entries has squared distance `k * scale * F(k, dof)`.

    That is chi-square times a variance of the row's own, which is inverse gamma across rows.
    """

    scale: float
    dof: float

    @classmethod
    def from_distances(cls, distances: Array, counts: Array) -> DistanceNull | None:
        """Return the posterior predictive distribution, or None without two informative rows.

        Both arrays have shape (n_rows,), or (n_copies, n_rows) for copies of the same rows.
        The likelihood is a mixture with outliers, so that those have no influence.
        """
        is_used, copy_count = _is_informative(distances, counts), len(np.atleast_2d(counts))
        if (row_count := is_used.sum() / copy_count) < _MIN_ROW_COUNT:
            return None
        log_ratios, shapes = compute_log_ratios(distances, counts), counts[is_used] / 2

        def compute_loss(parameters: Array) -> Array:
            log_scale, shape = parameters[0, ..., None], 0.5 / parameters[1, ..., None] ** 2
            logits = log_ratios - log_scale + np.log(shapes / shape)
            densities = shapes * logits - (shapes + shape) * np.logaddexp(0, logits)
            densities = np.logaddexp(densities - betaln(shapes, shape), _LOG_OUTLIER_DENSITY)
            return -densities.sum(axis=-1) / copy_count

        bounds = np.array([(-np.inf, np.inf), _SPREAD_BOUNDS])
        optimum = minimize(compute_loss, [np.median(log_ratios), 0.5], bounds=bounds).x
        limits = optimum + np.outer([-1, 1], _GRID_HALF_WIDTHS) / np.sqrt(row_count)
        lower, upper = limits.clip(*bounds.T)
        grid = np.array(np.meshgrid(*np.linspace(lower, upper, _GRID_SIZE).T))
        return cls._match_moments(grid[0], 0.5 / grid[1] ** 2, softmax(-compute_loss(grid)))

    @classmethod
    def _match_moments(cls, log_scales: Array, shapes: Array, weights: Array) -> DistanceNull:
        """Match the mean and variance of a row's log variance, in a mixture of nulls."""
        means = log_scales + np.log(shapes) - digamma(shapes)
        mean = np.sum(weights * means)
        variance = np.sum(weights * (polygamma(1, shapes) + (means - mean) ** 2))
        shape = brentq(lambda shape: polygamma(1, shape) - variance, 1e-3, 1e6)
        return cls(float(np.exp(mean + digamma(shape)) / shape), 2 * shape)

    def compute_p_values(self, distances: Array, counts: Array) -> Array:
        """A row with no observed entry gets 1."""
        dof = np.maximum(counts, 1)
        ratios = np.maximum(distances, 0) / (dof * self.scale)
        return np.where(counts > 0, fdtrc(dof, self.dof, ratios), 1.0)
