"""Fit the predictive distribution, with the training rows' coordinates integrated out.

Where a row says little about its coordinates, a point estimate folds the manifold through the
noise, and no rescaling repairs its predictions. So the functions are fitted again. EM finds local
optima, so other runs start from linear models, and the good ones are averaged.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Self

import numpy as np
from scipy.special import softmax

from bayesmanifold.backend.linalg import Array, use_block_threads
from bayesmanifold.gp.inducing import cluster_rows, compute_centroids
from bayesmanifold.prediction.basis import BasisPosterior, MappedKernel
from bayesmanifold.prediction.distribution import PredictiveDistribution, build_solver
from bayesmanifold.prediction.ensemble import Ensemble
from bayesmanifold.prediction.latent_density import LatentKernelDensity
from bayesmanifold.prediction.latent_fit import LatentFit
from bayesmanifold.prediction.latent_modes import generate_normal_points
from bayesmanifold.prediction.training_rows import RowPosteriors, TrainingRows
from bayesmanifold.prediction.variational_em import Iterate, OutputState, Settings

# By number of components. With more, shared nodes are too far apart.
_NODE_COUNTS = {1: 128, 2: 512, 3: 512}
# Sharp posteriors need no nodes, and their little noise makes more rows worth reading.
_MAX_ROWS, _MAX_SHARP_ROWS, _MAX_SHARP_NODE_FRACTION = 2000, 10_000, 0.05
_MAX_DENSITY_ROWS = 1000
# Along one component: a standard normal spans about six units.
_POINTS_PER_LENGTHSCALE = 16
_MIN_BASIS_SIZE, _MAX_BASIS_SIZE, _ROWS_PER_BASIS_FUNCTION, _MAX_FACTORS = 128, 400, 8, 24
# The operations that the factorizations of all missing patterns may take in one iteration.
_MAX_FACTORIZATION_COST = 1e8
_INITIAL_ITERATIONS, _ROUND_ITERATIONS, _MAX_ROUNDS, _DRAW_ITERATIONS = 4, 6, 4, 4
# These three are in nats for each entry. Scores are too rough to weigh the runs untempered.
_TOLERANCE, _ROUND_TOLERANCE, _TEMPERATURE = 2e-3, 1e-2, 0.05
_MIN_WEIGHT = 0.15
# A start that trails by more has too little weight to be worth finishing.
_MAX_DEFICIT = 2.5 * _TEMPERATURE
# Between these shares of its column, a value becomes a point mass.
_POINT_MASS_SHARES = (0.1, 0.4)


@dataclass(frozen=True, eq=False)
class _Run:
    """EM from one start, in rounds: weak factors stand out once stronger ones lower the noise."""

    fit: LatentFit
    iterate: Iterate
    is_converged: bool = False

    @classmethod
    def start(cls, fit: LatentFit, iteration_count: int, *, has_nodes: bool = True) -> Self:
        """Iterate without factors, and then run the first round."""
        iterate = _initialize(fit, has_nodes).converge(iteration_count, _TOLERANCE)
        return cls(fit, iterate)._run_round()

    def _run_round(self) -> Self:
        fit, (row_count, feature_count) = self.fit, self.fit.values.shape
        max_count = 0 if fit.keeps_noise else min(_MAX_FACTORS, feature_count - 1, row_count // 2)
        iteration_count = _DRAW_ITERATIONS if fit.is_draw else _ROUND_ITERATIONS
        iterate = self.iterate.add_factors(max_count).converge(iteration_count, _TOLERANCE)
        gain = (iterate.elbo - self.iterate.elbo) / iterate.posteriors.rows.counts.sum()
        return replace(self, iterate=iterate, is_converged=bool(gain < _ROUND_TOLERANCE))

    def finish(self) -> Self:
        run = self
        for _ in range(_MAX_ROUNDS - 1):
            run = run if run.is_converged else run._run_round()
        return run

    @cached_property
    def distribution(self) -> PredictiveDistribution:
        return _build_distribution(self.fit, self.iterate)

    @property
    def score(self) -> float:
        """For each entry, with the fitted latent prior's gain on the standard normal."""
        rows, gain = self.iterate.posteriors.rows, self.distribution.solver.latent_density.gain
        return (self.iterate.score + rows.weights.sum() * gain) / rows.counts.sum()


@use_block_threads()
def fit_predictive_distribution(fit: LatentFit) -> Ensemble:
    """Return the average of runs with the fit's components, and one that is nearly linear."""
    if fit.is_draw:
        return Ensemble.from_member(_Run.start(fit.select_rows(_MAX_SHARP_ROWS), 1).distribution)
    subsample, rank = fit.select_rows(_MAX_ROWS), fit.latent.shape[1]
    starts, linear = [_Run.start(subsample, _INITIAL_ITERATIONS)], None
    # A linear model would ignore what the user's priors say.
    if not (fit.prior or fit.keeps_noise):
        linear = _Run.start(subsample.restart_linearly(1), 0)
        if not fit.is_integrated and fit.is_stretched.all():
            starts.append(
                linear
                if rank == 1
                else _Run.start(subsample.restart_linearly(rank), _INITIAL_ITERATIONS)
            )
    best = max(starts, key=attrgetter("score"))
    rivals = [run for run in starts if run.score > best.score - _MAX_DEFICIT]
    # The best comes first, and each run once.
    runs = [run.finish() for run in dict.fromkeys(filter(None, [best, *rivals, linear]))]
    weights = softmax(np.array([run.score for run in runs]) / _TEMPERATURE)
    is_sharp = runs[0].iterate.posteriors.node_fraction < _MAX_SHARP_NODE_FRACTION
    if len(fit.latent) > _MAX_ROWS and is_sharp and best is starts[0] and weights[0] >= _MIN_WEIGHT:
        runs[0] = _Run.start(
            fit.select_rows(_MAX_SHARP_ROWS), _DRAW_ITERATIONS, has_nodes=False
        ).finish()
    index = np.flatnonzero(weights >= _MIN_WEIGHT)
    members = [runs[i].distribution for i in index]
    return Ensemble(runs[0].distribution, members, weights[index] / weights[index].sum())


def _initialize(fit: LatentFit, has_nodes: bool) -> Iterate:
    rows, latent, rank = fit.standardize_rows(), fit.latent, fit.latent.shape[1]
    noise = (fit.noise_variance / fit.scale**2).clip(1e-6, None if fit.keeps_noise else 1)
    has_nodes &= not (fit.is_draw or fit.prior) and rank in _NODE_COUNTS
    nodes = generate_normal_points(_NODE_COUNTS[rank], rank) if has_nodes else latent[:0]
    # A wider start would blur the fit's functions.
    sd = 0.0 if fit.is_draw else np.sqrt(np.median(noise)) * min(fit.lengthscale.min(), 1) / 5
    size = np.clip(len(latent) // _ROWS_PER_BASIS_FUNCTION, _MIN_BASIS_SIZE, _MAX_BASIS_SIZE)
    size = int(
        min(
            size,
            _count_basis_functions(fit),
            np.cbrt(_MAX_FACTORIZATION_COST / (1 + len(rows.patterns))),
        )
    )
    # A few nodes extend the basis to wherever the prior lets a row go.
    support = np.vstack([latent, nodes[:: 1 + len(nodes) // (len(latent) // 2 + 1)]])
    if size < len(support):
        support = compute_centroids(support, cluster_rows(support / fit.lengthscale, size))
    bounds = (
        (noise, noise) if fit.keeps_noise else (_compute_rounding_variance(rows), noise + np.inf)
    )
    states = [
        OutputState(
            kernel, noise[kernel.columns], _compute_signal_variance(fit, kernel), np.zeros(0)
        )
        for kernel in fit.kernels
    ]
    posteriors = RowPosteriors.from_points(rows, latent, sd, nodes)
    iterate = Iterate.from_posteriors(
        Settings(support, fit.is_stretched, *bounds), posteriors, states
    )
    # Those narrow posteriors say nothing about the hyperparameters.
    return replace(iterate, states=states)


def _count_basis_functions(fit: LatentFit) -> float:
    """Return how many inducing points leave room for a lengthscale of half the fit's."""
    return np.prod(2 + _POINTS_PER_LENGTHSCALE / np.minimum(fit.lengthscale, 2))


def _compute_signal_variance(fit: LatentFit, kernel: MappedKernel) -> float:
    variance = kernel.kernel.compute_diagonal(kernel.map_points(fit.latent))[0].mean()
    return max(float(variance / np.mean(fit.scale[kernel.columns] ** 2)), 1e-3)


def _compute_rounding_variance(rows: TrainingRows) -> Array:
    """Values rounded to a step h have a variance of h² / 12, unless nearly all are equal.

    A very common value, such as a count of zero, is as discrete as a binary feature's. Its step
    is the mean distance to the other values. Without that, the noise collapses on its rows.
    """
    steps = np.zeros(len(rows.counts))
    for column, mask in enumerate(rows.observed.T > 0):
        levels, counts = np.unique(rows.values[mask, column].round(9), return_counts=True)
        if len(levels) > 1:
            mode, distances = counts.argmax(), np.abs(levels - levels[counts.argmax()])
            share = np.interp((counts[mode] - 1) / counts.sum(), _POINT_MASS_SHARES, (0, 1))
            step = share * (distances @ counts) / (counts.sum() - counts[mode])
            steps[column] = max(np.diff(levels).min(), step)
    return np.minimum(steps**2 / 12, 1)


def _build_distribution(fit: LatentFit, iterate: Iterate) -> PredictiveDistribution:
    functions, posteriors, rank = iterate.functions, iterate.posteriors, fit.latent.shape[1]
    if not fit.keeps_noise:
        functions = BasisPosterior([part.integrate_noise() for part in functions.parts])
    # The likelihood discounts copies, so the latent prior must restore their frequencies.
    cumulative = np.cumsum(fit.frequencies)
    count = int(np.clip(round(cumulative[-1]), 2, _MAX_DENSITY_ROWS))
    index = cumulative.searchsorted((np.arange(count) + 0.5) * cumulative[-1] / count)
    draws = posteriors.sample_coordinates(index, np.random.default_rng(0))
    density = LatentKernelDensity(draws, np.arange(rank))
    solver = build_solver(functions, posteriors.normals.centers[np.unique(index)], density)
    noise_sd = fit.scale * np.sqrt(functions.noise)
    anchor_variance = 1 / np.mean(1 / fit.prior.variance, axis=0) if fit.prior else 0.0
    return PredictiveDistribution(
        solver, functions, fit.mean, noise_sd, iterate.drop_points(), anchor_variance
    )
