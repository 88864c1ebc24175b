"""The predictive distribution of a row: p(x) = ∫ N(x | m(z), diag(s² + v(z)) + ΛΛᵀ) p(z) dz."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayesmanifold.backend.arrays import Backend
from bayesmanifold.backend.linalg import Array, limit_blas_threads, split_rows
from bayesmanifold.linear.factor import compute_outer_products
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.basis import BasisPosterior
from bayesmanifold.prediction.factors import RowFactors
from bayesmanifold.prediction.latent_density import LatentKernelDensity
from bayesmanifold.prediction.latent_modes import LatentModes
from bayesmanifold.prediction.latent_posterior import LatentPosteriorSolver
from bayesmanifold.prediction.modes import Likelihood
from bayesmanifold.prediction.variational_em import Iterate

_VARIANCE_QUANTILES = (np.arange(4) + 0.5) / 4
_BLOCK_ENTRIES = 1 << 20
_MAX_REPLICATES = 20
# A mode only centers a proposal, for which a twentieth of a standard deviation is close enough.
_GAIN_TOLERANCE = 2.5e-3
_SAMPLE_COUNTS, _DEFAULT_SAMPLE_COUNT = {1: 256}, 1024


def build_solver(
    functions: BasisPosterior, latent: Array, density: LatentKernelDensity
) -> LatentPosteriorSolver:
    count = _SAMPLE_COUNTS.get(latent.shape[1], _DEFAULT_SAMPLE_COUNT)
    likelihood = Likelihood(functions, functions.loadings)
    return LatentPosteriorSolver(
        likelihood, latent, density, is_thorough=True, sample_count=count, tolerance=_GAIN_TOLERANCE
    )


@dataclass(frozen=True)
class PredictiveDistribution:
    """The `solver` sees standardized coordinates, and features less `mean`, over `noise_sd`.

    Attributes
    ----------
    iterate
        The end of EM, from which the bootstrap starts.
    anchor_variance
        The typical variance of the training rows' own priors, by component, or zero without any.
    prior
        The latent prior of the rows to predict, if their side inputs give one.
    """

    solver: LatentPosteriorSolver
    functions: BasisPosterior
    mean: Array
    noise_sd: Array
    iterate: Iterate
    anchor_variance: Array | float = 0.0
    prior: Moments | None = None

    def with_prior(self, prior: Moments) -> Self:
        return replace(self, prior=prior)

    def to_backend(self, backend: Backend) -> Self:
        """Return the distribution with its searches and importance weights computed there."""
        functions, solver = self.functions.to_backend(backend), self.solver
        return replace(self, solver=build_solver(functions, solver.latent, solver.latent_density))

    @property
    def noise_variances(self) -> Array:
        """Each feature's variance about its function."""
        return self.noise_sd**2 * (1 + np.sum(self.functions.loadings**2, axis=1))

    def _evaluate(
        self, summarize: Callable[[LatentModes], list[Array]], values: Array
    ) -> list[Array]:
        whitened = (values - self.mean) / self.noise_sd
        return list(
            map(np.asarray, self.solver.predict_from_modes(summarize, whitened, self.prior))
        )

    def infer_latent(self, values: Array) -> Moments:
        """The rows' priors alone determine which smooth map of the coordinates is meant.

        That map is like a regression on the priors' means, so its variance follows the leverage.
        """
        mean, variance = self._evaluate(self.solver.compute_latent_moments, values)
        leverage = np.minimum(self.functions.predict_moments(mean).variance, 1)
        return Moments(mean, variance + leverage * self.anchor_variance)

    def compute_log_density(self, values: Array) -> Array:
        (density,) = self._evaluate(
            lambda modes: [self.solver.compute_importance_weights(modes).log_density], values
        )
        return density - ~np.isnan(values) @ np.log(self.noise_sd)

    def _compute_function_variances(self, points: Array) -> Array:
        """Return v(z) over the noise variance, (n, D)."""
        everywhere = np.ones((len(points), len(self.mean)), bool)
        return self.functions.compute_variances(
            points[:, None], np.zeros((len(points), 1, 0)), everywhere
        )

    def predict_outputs(self, points: Array) -> Moments:
        mean = self.mean + self.noise_sd * self.functions.predict_moments(points).mean
        return Moments(mean, self.noise_sd**2 * self._compute_function_variances(points))

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        rows, loadings = np.empty((row_count, len(self.mean))), self.functions.loadings
        for block in split_rows(
            row_count, len(self.mean) + self.functions.support_size, _BLOCK_ENTRIES
        ):
            points = self.solver.latent_density.sample_rows(block.stop - block.start, rng)
            factors = rng.normal(size=(len(points), loadings.shape[1]))
            mean = self.functions.predict_moments(points).mean + factors @ loadings.T
            variance = self.functions.compute_variances(
                points[:, None], factors[:, None], np.ones(mean.shape, bool)
            )
            rows[block] = rng.normal(mean, np.sqrt(1 + variance))
        return self.mean + self.noise_sd * rows

    def _solve_factors(
        self, values: Array, observed: Array, factors: RowFactors, points: Array
    ) -> tuple[Array, Array, Array]:
        """At `points`, (n, S, Q), return the residuals, τ, and the factors' means, (n, S, R)."""
        mean, variance = self.solver.predict_observations(points.reshape(-1, points.shape[2]))
        residuals = (values[:, None] - mean.reshape(*points.shape[:2], -1)) * observed[:, None]
        scores = factors.project_residuals(self.functions.loadings, residuals)
        variance = variance.reshape(points.shape[:2])
        return residuals, variance, (factors.axes @ factors.solve(scores, variance)[1]).mT

    def impute_missing(self, values: Array) -> Moments:
        mean, variance = self._evaluate(self._compute_moments, values)
        return Moments(self.mean + self.noise_sd * mean, self.noise_sd**2 * variance)

    def _compute_moments(self, modes: LatentModes) -> list[Array]:
        solver, loadings, axes = self.solver, self.functions.loadings, modes.factors.axes
        sample, count = solver.compute_importance_weights(modes), len(solver.prior_samples)
        row_count, rank = axes.shape[:2]
        # The samples around modes are few enough to evaluate in full. The prior's are shared.
        mode_means = (axes[sample.mode_rows] @ sample.mode_factors).mT @ loadings.T
        mode_means += sample.mode_moments.mean
        prior_means, factors = (
            solver.candidate_moments.mean[:count],
            modes.candidate_factors[..., :count],
        )
        weighted = factors * sample.prior_weights[:, None]
        mean = (
            sample.average(prior_means, mode_means)
            + np.matvec(axes, weighted.sum(axis=2)) @ loadings.T
        )
        cross = (weighted.reshape(-1, count) @ prior_means).reshape(row_count, rank, len(loadings))
        square = sample.average(prior_means**2, mode_means**2)
        square += 2 * np.einsum("nrd,dr->nd", axes @ cross, loadings)

        points = solver.resample_points(sample, _VARIANCE_QUANTILES)
        _, scales, factor_means = self._solve_factors(
            modes.values, modes.observed, modes.factors, points
        )
        covariances = modes.factors.compute_covariances(scales.mean(axis=1, keepdims=True))
        products = axes @ (weighted @ factors.mT) @ axes.mT + covariances
        square += products.reshape(row_count, rank**2) @ compute_outer_products(loadings).T
        # Offsets of one standard deviation, with alternating signs, stand for the factors' spread.
        signs = (-1.0) ** (np.arange(points.shape[1])[:, None] >> np.arange(rank) % 2)
        factor_means += signs * np.sqrt(covariances.diagonal(axis1=1, axis2=2))[:, None]
        own = self.functions.compute_variances(points, factor_means, modes.observed == 0)
        # Those few points give the columns' proportions. All samples give the typical variance.
        typical = sample.average(
            solver.candidate_moments.variance[:count], sample.mode_moments.variance
        )
        own *= (typical - 1) / (scales.mean(axis=1, keepdims=True) - 1)
        return [mean, np.maximum(square - mean**2, 0) + 1 + own]

    @limit_blas_threads()
    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        """Each draw has its own weights, loadings and noise, which all rows share."""
        draws, count = np.empty((draw_count, *values.shape)), min(draw_count, _MAX_REPLICATES)
        for index in range(count):
            part = draws[index::count]
            part[:] = self._bootstrap(rng)._sample_completions(values, len(part), rng)
        return draws

    def _bootstrap(self, rng: np.random.Generator) -> Self:
        pairs = zip(self.iterate.bootstrap_functions(rng).parts, self.functions.parts, strict=True)
        functions = BasisPosterior(
            [
                replace(new, noise=old.noise, degrees_of_freedom=old.degrees_of_freedom)
                for new, old in pairs
            ]
        )
        return replace(
            self,
            functions=functions,
            solver=build_solver(functions, self.solver.latent, self.solver.latent_density),
        )

    def _sample_completions(
        self, values: Array, draw_count: int, rng: np.random.Generator
    ) -> Array:
        quantiles = rng.random((len(values), draw_count))
        # Blocks may run in threads, so each row's random numbers are fixed beforehand.
        points = self._resample_coordinates(values, quantiles)
        observed, whitened = (
            1.0 - np.isnan(values),
            np.nan_to_num((values - self.mean) / self.noise_sd),
        )
        draws = np.empty((draw_count, *values.shape))
        degrees = np.concatenate([part.degrees_of_freedom for part in self.functions.parts])
        for index in range(draw_count):
            mean, variance, loadings = self.functions.sample_functions(points[:, index], rng)
            factors = RowFactors.from_mask(loadings, observed)
            scores = factors.project_residuals(loadings, ((whitened - mean) * observed)[:, None])
            along_axes = factors.solve(scores, np.ones((1, 1)))[1][..., 0]
            along_axes = rng.normal(along_axes, (1 + factors.eigenvalues) ** -0.5)
            mean += np.matvec(factors.axes, along_axes) @ loadings.T
            draws[index] = rng.normal(
                mean, np.sqrt(variance + (degrees - 2) / rng.chisquare(degrees))
            )
        return self.mean + self.noise_sd * draws

    def _resample_coordinates(self, values: Array, quantiles: Array) -> Array:
        def resample(modes: LatentModes) -> list[Array]:
            sample = self.solver.compute_importance_weights(modes)
            return [self.solver.resample_points(sample, quantiles[modes.block])]

        return self._evaluate(resample, values)[0]

    @cached_property
    def _typical_variance(self) -> Array:
        return np.median(
            self.solver.predict_observations(self.solver.latent).variance, keepdims=True
        )

    def compute_distances(self, values: Array) -> Array:
        """Return the squared Mahalanobis distance from the row's best mode, plus that mode's own.

        A mode where the function is unusually uncertain also pays for its larger variance.
        """

        def compute_distance(modes: LatentModes) -> list[Array]:
            points = modes.points[modes.first_modes]
            residuals, variance, factors = (
                array[:, 0]
                for array in self._solve_factors(
                    modes.values, modes.observed, modes.factors, points[:, None]
                )
            )
            errors = residuals - factors @ self.functions.loadings.T * modes.observed
            excess = np.log(np.maximum(variance / self._typical_variance[0], 1))
            mean, prior_variance = modes.prior or (0.0, 1.0)
            distance = np.vecdot(errors, errors) / variance + np.vecdot(factors, factors)
            distance += np.sum((points - mean) ** 2 / prior_variance, axis=1)
            return [distance + modes.observed.sum(axis=1) * excess]

        return self._evaluate(compute_distance, values)[0] * ~np.isnan(values).all(axis=1)
