"""Integrate each row's latent posterior by importance sampling.

The proposal is a fixed quasi-random mixture: samples from the prior for broad posteriors, and
samples around each mode for sharp ones.
"""

from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.latent_density import (
    compute_log_sum_exp,
    compute_standard_log_density,
)
from bayesmanifold.prediction.latent_modes import (
    MAX_LOG_RATIO,
    LatentModeFinder,
    LatentModes,
    find_first_modes,
)
from bayesmanifold.prediction.modes import (
    compute_normal_log_density,
)

# A mode's proposal is wider than its Laplace approximation, to cover heavier tails.
_PROPOSAL_SCALE = 1.4


@dataclass(frozen=True)
class ImportanceSample:
    """Weights of the prior samples and of each mode's samples. A row's weights sum to 1."""

    log_density: Array  # (rows,)
    prior_weights: Array  # (rows, prior samples)
    mode_weights: Array  # (modes, samples)
    mode_samples: Array  # (modes, samples, Q)
    mode_moments: Moments  # (modes, samples, D)
    mode_factors: Array  # (modes, R, samples), along the factors' axes
    mode_rows: Index  # (modes,)

    @property
    def first_modes(self) -> Index:
        return find_first_modes(self.mode_rows)

    def average(self, prior_values: Array, mode_values: Array) -> Array:
        """Return each row's expectation of a function, from its values at the samples."""
        backend = get_backend(self.prior_weights)
        mode_sums = backend.xp.vecmat(self.mode_weights, mode_values)
        row_sums = backend.xp.add.reduceat(mode_sums, self.first_modes)
        return backend.matmul(self.prior_weights, prior_values) + row_sums


class LatentPosteriorSolver(LatentModeFinder):
    """The integrals around the modes that its base class finds."""

    def compute_importance_weights(self, modes: LatentModes) -> ImportanceSample:
        """Draw samples around each distinct mode, and weight them with the prior samples."""
        xp, best = get_backend(modes.values).xp, modes.first_modes[modes.mode_rows]
        offsets = modes.points - modes.points[best]
        is_distinct = np.vecdot(offsets, np.matvec(modes.precision[best], offsets)) > 1
        is_likely = modes.log_joint > modes.log_joint[best] - MAX_LOG_RATIO
        mask = (best == np.arange(len(best))) | (is_distinct & is_likely)
        rows, centers = modes.mode_rows[mask], modes.points[mask]
        has_values = np.asarray(modes.observed.any(axis=1))
        is_normal = ~has_values[rows, None, None] & (modes.prior is not None)
        scales = np.where(is_normal, 1, _PROPOSAL_SCALE)
        factors = np.linalg.cholesky(modes.precision[mask]) / scales
        samples = xp.asarray(centers[:, None] + self.mode_offsets @ np.linalg.inv(factors))
        first_modes, mode_counts = find_first_modes(rows), np.bincount(rows)

        def compute_log_proposal(points: Array, point_rows: Index) -> Array:
            """Return the log of the number of samples per unit volume."""
            total = len(self.prior_samples) * xp.exp(compute_standard_log_density(points))
            total = total + xp.zeros((len(point_rows), 1))
            for rank in range(mode_counts.max()):
                index = np.flatnonzero(mode_counts[point_rows] > rank)
                mode = first_modes[point_rows[index]] + rank
                centered = (points[index] if points.ndim == 3 else points) - centers[mode, None]
                exponent = xp.maximum(compute_standard_log_density(centered @ factors[mode]), -600)
                scale = len(self.mode_offsets) * np.linalg.det(factors[mode])
                total = get_backend(total).add_at(total, index, scale[:, None] * xp.exp(exponent))
            return xp.log(total)

        flat = self.predict_observations(samples.reshape(-1, samples.shape[2]))
        moments = Moments(*(moment.reshape(*samples.shape[:2], -1) for moment in flat))
        index = np.s_[rows, None]
        mode_logs = compute_normal_log_density(modes.values[index], moments, modes.observed[index])
        factor_means = xp.zeros((len(rows), 0, samples.shape[1]))
        if (loadings := self.likelihood.loadings).size:
            residuals = (modes.values[index] - moments.mean) * modes.observed[index]
            scores = (row_factors := modes.factors.take(rows)).project_residuals(
                loadings, residuals
            )
            gain, factor_means = row_factors.solve(scores, moments.variance[..., 0])
            mode_logs += gain
        if modes.prior:
            mode_logs += compute_normal_log_density(samples, modes.prior.take(index))
        else:
            mode_logs += self.latent_density.compute_log_density(samples)
        mode_logs -= compute_log_proposal(samples, rows)
        log_proposal = compute_log_proposal(
            xp.asarray(self.prior_samples), np.arange(len(first_modes))
        )
        prior_logs = modes.candidate_log_joint[:, : len(self.prior_samples)] - log_proposal
        log_density = xp.logaddexp(
            compute_log_sum_exp(prior_logs, np.float64),
            xp.logaddexp.reduceat(compute_log_sum_exp(mode_logs, np.float64), first_modes),
        )
        return ImportanceSample(
            log_density * has_values,
            xp.exp(xp.maximum(prior_logs - log_density[:, None], -100)),
            xp.exp(mode_logs - log_density[index]),
            samples,
            moments,
            factor_means,
            rows,
        )

    def resample_points(self, sample: ImportanceSample, quantiles: Array) -> Array:
        """Return each row's weighted points at its `quantiles`, (rows, draws, components)."""
        modes, draws = np.split(np.arange(len(sample.mode_rows)), sample.first_modes[1:]), []
        quantiles = np.broadcast_to(quantiles, (len(modes), quantiles.shape[-1]))
        weights, samples = np.asarray(sample.mode_weights), np.asarray(sample.mode_samples)
        for prior_weights, indices, own in zip(
            np.asarray(sample.prior_weights), modes, quantiles, strict=True
        ):
            cumulative = np.concatenate([prior_weights, *weights[indices]]).cumsum()
            points = np.concatenate([self.prior_samples, *samples[indices]])
            draws.append(points[cumulative.searchsorted(own * cumulative[-1])])
        return np.array(draws)

    def compute_latent_moments(self, modes: LatentModes) -> list[Array]:
        """Return each row's posterior mean and variance."""
        sample = self.compute_importance_weights(modes)
        mean, square = (
            sample.average(self.prior_samples**k, sample.mode_samples**k) for k in (1, 2)
        )
        return [mean, np.maximum(square - mean**2, 0)]
