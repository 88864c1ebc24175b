"""Find the modes of each row's latent posterior, from the best of many fixed candidates.

The GP posterior's back end computes the densities. The modes, whose number varies, are selected on
the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import ndtri

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Mask
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.factors import RowFactors
from bayesmanifold.prediction.latent_density import (
    LatentKernelDensity,
    compute_standard_log_density,
)
from bayesmanifold.prediction.modes import (
    GAIN_TOLERANCE,
    Likelihood,
    ModeSearch,
    Targets,
    compute_normal_log_density,
)

_PRIOR_SAMPLE_COUNT, _SAMPLES_PER_COMPONENT = 2048, 16
_MAX_MODES, _TOP_CANDIDATES, _BASIN_NEIGHBORS = 3, 48, 12
MAX_LOG_RATIO, _MAX_VARIANCE_RATIO = 10.0, 4.0
_PATH_POINTS = 5
_BLOCK_ENTRIES = 1 << 20


@cache
def generate_normal_points(count: int, rank: int) -> Array:
    """Return antithetic Sobol points with exactly zero mean and identity covariance."""
    from scipy.stats import qmc  # slower to import than a small fit is to run

    half = ndtri(qmc.Sobol(rank, rng=np.random.default_rng(0)).random(count // 2))
    points = np.concatenate([half, -half])
    return points @ np.linalg.inv(np.linalg.cholesky(points.T @ points / count)).T


def _compute_basin_radii(points: Array, centers: Array) -> Array:
    return KDTree(points).query(centers, [_BASIN_NEIGHBORS])[0][:, 0]


@cache
def _compute_prior_radii(count: int, rank: int) -> Array:
    return _compute_basin_radii(*[generate_normal_points(count, rank)] * 2)


def find_first_modes(mode_rows: Index) -> Index:
    return np.flatnonzero(np.diff(mode_rows, prepend=-1))


@dataclass(frozen=True)
class LatentModes:
    """A block of rows, with their log joint density at each candidate, and their modes."""

    block: slice
    values: Array  # zero where missing
    observed: Array  # each entry's weight: zero where missing, otherwise 1 / temperature
    prior: Moments | None
    factors: RowFactors
    candidate_log_joint: Array
    candidate_factors: Array  # (rows, R, candidates), along the factors' axes
    mode_rows: Index  # each mode's row; sorted by row, and then by decreasing density
    points: Array
    log_joint: Array
    precision: Array

    @property
    def first_modes(self) -> Index:
        return find_first_modes(self.mode_rows)

    def take(self, rows: slice) -> LatentModes:
        modes, offset = (
            slice(*self.mode_rows.searchsorted([rows.start, rows.stop])),
            self.block.start,
        )
        return LatentModes(
            slice(offset + rows.start, offset + rows.stop),
            self.values[rows],
            self.observed[rows],
            self.prior and self.prior.take(rows),
            self.factors.take(rows),
            self.candidate_log_joint[rows],
            self.candidate_factors[rows],
            self.mode_rows[modes] - rows.start,
            self.points[modes],
            self.log_joint[modes],
            self.precision[modes],
        )


class LatentModeFinder:
    """Coordinates are standardized. `latent` holds the training rows', or a sample of them.

    With `is_large`, products gain more from BLAS's threads than from a thread for each block,
    and a search costs so much that each row's further starts are screened first.
    With `is_thorough`, integrals matter more than the highest mode: the search is wider, and
    a few components get more samples around each.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        latent: Array,
        latent_density: LatentKernelDensity,
        *,
        is_large: bool = False,
        is_thorough: bool = False,
        sample_count: int = _PRIOR_SAMPLE_COUNT,
        tolerance: float = GAIN_TOLERANCE,
    ) -> None:
        self.likelihood, self.latent, rank = likelihood, latent, latent.shape[1]
        self.latent_density, self.is_large, self.is_thorough = latent_density, is_large, is_thorough
        self.backend, self._search = likelihood.functions.backend, ModeSearch(likelihood, tolerance)
        self.prior_samples = generate_normal_points(sample_count, rank)
        self.mode_offsets = generate_normal_points(
            _SAMPLES_PER_COMPONENT << max((rank - 1).bit_length(), 2 * is_thorough), rank
        )
        self.candidates = np.concatenate([self.prior_samples, latent])

    def predict_observations(self, points: Array) -> Moments:
        mean, variance = self.likelihood.functions.predict_moments(points)
        return Moments(mean, variance + self.likelihood.functions.noise_variance)

    @cached_property
    def _candidate_log_prior(self) -> Array:
        return self.latent_density.compute_log_density(self.candidates)

    @cached_property
    def candidate_moments(self) -> Moments:
        return self.predict_observations(self.candidates)

    @cached_property
    def _coefficients(self) -> Array:
        """One product with these gives every row's log-likelihood at every candidate."""
        xp, (mean, variance) = self.backend.xp, self.candidate_moments
        constant = -(mean**2 / variance + xp.log(variance) + LOG_2PI) / 2
        return xp.hstack([-0.5 / variance, mean / variance, constant]).T

    @cached_property
    def _basin_radii(self) -> Array:
        training_radii = _compute_basin_radii(self.candidates, self.latent)
        return np.concatenate([_compute_prior_radii(*self.prior_samples.shape), training_radii])

    @cached_property
    def _neighbor_misfit(self) -> float:
        """The median loss in log density from a training point's mean to its neighbor's."""
        if not self.is_thorough:
            return 0.0
        neighbors = KDTree(self.latent).query(self.latent, [2])[1][:, 0] % len(self.latent)
        mean, variance = map(
            np.asarray, self.candidate_moments.take(np.s_[len(self.prior_samples) :])
        )
        return float(np.median(np.sum((mean - mean[neighbors]) ** 2 / variance, axis=1))) / 2

    def predict_from_modes(
        self,
        predict: Callable[[LatentModes], list[Array]],
        centered: Array,
        priors: Moments | None,
        temperature: float = 1.0,
    ) -> list[Array]:
        """Apply `predict` to the modes of each block of rows, and concatenate the results.

        Without `priors` of their own, rows have the kernel density estimate as their prior.
        The log-likelihood is divided by `temperature`, which must be 1 if the noise correlates.
        """
        # Fill the caches before the threads start.
        (mean, variance), *_ = self.candidate_moments, self._basin_radii, self._neighbor_misfit
        backend, loadings = self.likelihood.functions.backend, self.likelihood.loadings
        xp, log_prior = backend.xp, 0.0 if priors else self._candidate_log_prior
        coefficients = self._coefficients

        def predict_block(rows: slice) -> list[Array]:
            values, mask = xp.nan_to_num(centered[rows]), 1.0 - xp.isnan(centered[rows])
            squares = values**2 if variance.shape[1] > 1 else xp.vecdot(values, values)[:, None]
            log_joint = backend.matmul(
                xp.hstack([squares, values, mask]) / temperature, coefficients
            )
            factors = RowFactors.from_mask(loadings, mask)
            factor_means = xp.zeros((len(values), 0, len(mean)))
            if loadings.size:
                scores = factors.project_shared(loadings, values, mask, mean)
                gain, factor_means = factors.solve(scores, variance.T)
                log_joint += gain
            if prior := priors and priors.take(rows):
                log_joint += compute_normal_log_density(self.candidates, prior.take(np.s_[:, None]))
            else:
                log_joint += log_prior
            mask /= temperature
            modes = self._find_modes(values, mask, prior, factors, log_joint)
            found = LatentModes(rows, values, mask, prior, factors, log_joint, factor_means, *modes)
            # The samples around each mode take far more memory than the search did.
            parts = backend.split_rows(len(values), sample_entries, max_entries)
            results = [predict(found.take(part)) for part in parts]
            return list(map(xp.concatenate, zip(*results, strict=True)))

        max_entries = _BLOCK_ENTRIES * (1 + self.is_large)
        sample_entries = len(self.mode_offsets) * centered.shape[1]
        row_entries = len(self.candidates) * (1 + loadings.shape[1] // 2) + 8 * centered.shape[1]
        row_entries += self.latent.shape[1] * len(self.likelihood.functions.weights)
        blocks = backend.split_rows(len(centered), row_entries, max_entries)
        results = (map if self.is_large else backend.map_blocks)(predict_block, blocks)
        return list(map(xp.concatenate, zip(*results, strict=True)))

    def _select_candidates(
        self, values: Array, weights: Array, log_joint: Array
    ) -> tuple[Index, Index, Array]:
        """Return the row and the rank of each start, and each row's top candidates in order."""
        xp = self.backend.xp
        scores, top = self.backend.select_largest(log_joint, _TOP_CANDIDATES)
        # Candidates too sparse for a sharp posterior fit badly, and their ranking is unreliable.
        mean, variance = self.candidate_moments.take(top[:, 0])
        margin = xp.vecdot((values - mean) ** 2 / variance, weights) + MAX_LOG_RATIO
        # An incomplete row may fit another part of the manifold just as well, between candidates.
        margin += self._neighbor_misfit * (weights == 0).any(axis=1)
        is_start = scores >= scores[:, :1] - margin[:, None]

        # A candidate with a better one nearby would converge to the same mode.
        points, radii = (xp.asarray(array)[top] for array in (self.candidates, self._basin_radii))
        norms, ones = xp.vecdot(points, points), xp.ones(top.shape)
        left = xp.dstack([-2 * points, norms - radii**2, ones])
        is_near = left @ xp.dstack([points, ones, norms]).mT < 0
        is_near &= np.tri(_TOP_CANDIDATES, k=-1, dtype=bool)
        is_start &= ~is_near.any(axis=2)
        is_start &= is_start.cumsum(axis=1) <= _MAX_MODES
        rows, ranks = np.nonzero(np.asarray(is_start))
        return rows, ranks, np.asarray(points)

    def _find_overlooked_starts(
        self, values: Array, weights: Array, log_joint: Array
    ) -> tuple[Index, Array]:
        """With little noise, a row's top candidates may all be where the function is uncertain.

        Return the rows and the points of further starts for those rows, from elsewhere.
        """
        variances = np.asarray(self.candidate_moments.variance[:, 0])
        is_uncertain = variances > _MAX_VARIANCE_RATIO * variances[len(self.prior_samples) :].max()
        if not len(index := np.flatnonzero(is_uncertain[np.asarray(log_joint.argmax(axis=1))])):
            return index, self.latent[:0]
        scores = get_backend(values).xp.where(is_uncertain, -np.inf, log_joint[index])
        rows, ranks, candidates = self._select_candidates(values[index], weights[index], scores)
        return index[rows], candidates[rows, ranks]

    def _find_modes(
        self,
        values: Array,
        weights: Array,
        prior: Moments | None,
        factors: RowFactors,
        log_joint: Array,
    ) -> list[Any]:
        """Return the last four fields of `LatentModes`."""
        rows, ranks, candidates = self._select_candidates(values, weights, log_joint)
        starts = candidates[rows, ranks]
        if prior:
            # A narrow prior may have no candidate near it.
            starts = np.where((ranks == 0)[:, None], prior.mean[rows], starts)
            observed_rows = np.flatnonzero(weights.any(axis=1))
            rows = np.append(rows, observed_rows)
            starts = np.vstack([starts, candidates[observed_rows, 0]])
        elif self.is_thorough:
            extra_rows, extra_starts = self._find_overlooked_starts(values, weights, log_joint)
            rows, starts = np.append(rows, extra_rows), np.vstack([starts, extra_starts])
        search = partial(self._run_searches, values, weights, prior, factors)
        if self.is_large and not prior:
            modes = search(rows[ranks == 0], starts[ranks == 0])
            rows, starts = rows[ranks > 0], starts[ranks > 0]
            if (
                len(rows)
                and (
                    is_new := ~self._has_increasing_path(values, weights, rows, starts, modes[1])
                ).any()
            ):
                modes = list(
                    map(
                        np.concatenate,
                        zip(modes, search(rows[is_new], starts[is_new]), strict=True),
                    )
                )
        else:
            modes = search(rows, starts)
        order = np.lexsort((-np.round(modes[2], 3), modes[0]))
        return [array[order] for array in modes]

    def _run_searches(
        self,
        values: Array,
        weights: Array,
        prior: Moments | None,
        factors: RowFactors,
        rows: Index,
        starts: Array,
    ) -> list[Any]:
        """Return `rows`, and the point, log joint density and precision that each start reaches."""
        index, starts = rows[padded := self.backend.pad_rows(len(rows))], starts[padded]
        search_prior = prior.take(index) if prior else Moments(0 * starts, np.ones_like(starts))
        targets = Targets(values[index], weights[index], *search_prior, *factors.take(index))
        points, density, precision = self._search.find_modes(targets, starts)
        if not prior:
            density = density + self.latent_density.compute_log_density(points)
            density -= compute_standard_log_density(points)
        return [rows, *(np.asarray(array)[: len(rows)] for array in (points, density, precision))]

    def _has_increasing_path(
        self, values: Array, weights: Array, rows: Index, starts: Array, modes: Array
    ) -> Mask:
        """Return whether each start is far below its row's mode, on a line of increasing density.

        With many components, most further starts are distant, and would end at that mode.
        """
        index, starts = rows[padded := self.backend.pad_rows(len(rows))], starts[padded]
        path = (starts + step * (modes[index] - starts) for step in np.linspace(0, 1, _PATH_POINTS))
        densities = np.array(
            [
                compute_normal_log_density(
                    values[index], self.predict_observations(points), weights[index]
                )
                + compute_standard_log_density(points)
                for points in path
            ]
        )[:, : len(rows)]
        is_increasing = (np.diff(densities, axis=0) > 0).all(axis=0)
        return is_increasing & (densities[0] < densities[-1] - MAX_LOG_RATIO)
