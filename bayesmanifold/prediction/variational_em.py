"""Variational EM for the predictive distribution.

Standardized feature d of a row is f_d(z) + loadings_d · u + noise_d. Here u is standard normal, and
f_d is a GP in a finite basis. Its weights and the loadings have a normal posterior.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.cholesky import compute_inverse_cholesky
from bayesmanifold.backend.linalg import LOG_2PI, Array, Mask
from bayesmanifold.prediction.basis import (
    BasisPosterior,
    KernelBasis,
    MappedKernel,
    WeightPosterior,
)
from bayesmanifold.prediction.training_rows import RowPosteriors

# Each feature's noise variance has a prior at the median of its output's, worth this many rows
# plus this fraction of its own. Otherwise a coordinate would copy one feature exactly.
_NOISE_PRIOR_ROWS, _NOISE_PRIOR_FRACTION = 3.0, 0.02
_MIN_DEGREES_OF_FREEDOM, _BOOTSTRAP_ITERATIONS = 3.0, 5
_MIN_VARIANCE, _MAX_SIGNAL_VARIANCE = 1e-6, 1e4
# An eigenfunction is left out if all rows together say less than this about its weight.
_MIN_INFORMATION = 0.02
# A factor is dropped once the data determines under this fraction of its loadings.
_MIN_DETERMINED_FRACTION = 0.15
# A new factor's axis must reach this fraction of the longest that pure noise would have.
_EDGE_FRACTION = 0.85
_LENGTHSCALE_STEP, _MAX_LENGTHSCALE_STEP, _MAX_LOG_STRETCH = 0.3, 0.6, 3.0


@dataclass(frozen=True)
class OutputState:
    """The hyperparameters of one kernel's columns.

    Attributes
    ----------
    log_stretch, step
        The logarithm of a factor on the lengthscales, and the change to try next.
    factor_variances
        The prior variance of each factor's loadings.
    """

    kernel: MappedKernel
    noise: Array
    signal_variance: float
    factor_variances: Array
    log_stretch: float = 0.0
    step: float = _LENGTHSCALE_STEP


class _Regression(NamedTuple):
    """An output's weights, with what the updates of its hyperparameters need."""

    state: OutputState
    weights: WeightPosterior
    bound: float
    divergence: float
    squared_errors: Array  # (D,), expected
    determined: Array  # (P,): the effective number of weights on each input
    squares: Array  # (P,): the sum of their squared means


@dataclass(frozen=True)
class Settings:
    """What stays fixed during EM.

    Attributes
    ----------
    support
        The basis's inducing points.
    is_stretched
        The components whose lengthscales may change.
    min_noise, max_noise
        Bounds on each feature's noise variance.
    """

    support: Array
    is_stretched: Mask
    min_noise: Array
    max_noise: Array


def _regress_columns(
    state: OutputState, posteriors: RowPosteriors, settings: Settings
) -> _Regression:
    rows, columns, noise = posteriors.rows, state.kernel.columns, state.noise
    counts, stretch = rows.counts[columns], np.exp(state.log_stretch * settings.is_stretched)
    source = replace(state.kernel, matrix=state.kernel.matrix / stretch[:, None])
    min_variance = (
        _MIN_INFORMATION * np.mean(1 / noise) ** -1 / state.signal_variance / counts.max()
    )
    basis = KernelBasis.from_points(source, settings.support, min_variance)
    statistics = posteriors.compute_statistics(basis)
    prior = np.r_[1, np.full(basis.size - 1, state.signal_variance), state.factor_variances]
    precision = np.diag(1 / prior)
    total = statistics.compute_gram(np.arange(len(rows.weights)))

    def factorize(gram: Array, level: float) -> Array:
        # The transpose of the symmetric sum is in Fortran order.
        return compute_inverse_cholesky((gram + level * precision).T)

    # Columns with similar noise share a factorization: their prior variances absorb the rest.
    octaves = np.floor(np.log2(noise / noise.min()) + 0.5)
    keys, groups = np.unique(rows.pattern_indices[columns] + 1j * octaves, return_inverse=True)
    group_levels = np.bincount(groups, noise) / np.bincount(groups)
    factors = np.empty((len(keys), *total.shape))
    for pattern, members in groupby(range(len(keys)), key=keys.real.astype(np.intp).__getitem__):
        gram = (
            total - statistics.compute_gram(rows.patterns[pattern - 1].rows) if pattern else total
        )
        for group in members:
            factors[group] = factorize(gram, group_levels[group])
    means = np.empty(statistics.cross.shape)
    for group, factor in enumerate(factors):
        mask = groups == group
        means[mask] = statistics.cross[mask] @ factor.T @ factor
    levels, variances = group_levels[groups], np.einsum("gij,gij->gj", factors, factors)[groups]
    diagonals = factors.diagonal(axis1=1, axis2=2)[groups]
    log_determinants = np.log(diagonals**2 * levels[:, None] / prior).sum(axis=1)

    ratios = state.signal_variance / levels
    determined = 1 - variances * levels[:, None] / prior
    penalties = levels * (means**2 @ (1 / prior))
    errors = rows.weights @ rows.values[:, columns] ** 2 - np.vecdot(means, statistics.cross)
    errors += noise * ratios * statistics.remainders
    bound = log_determinants - errors / noise - counts * (np.log(noise) + LOG_2PI)
    level = float(np.exp(np.log(noise).mean()))
    typical = factorize(total * counts.mean() / rows.weights.sum(), level)
    weights = WeightPosterior(
        basis,
        means,
        noise,
        factors,
        groups,
        np.maximum(counts - determined.sum(axis=1), _MIN_DEGREES_OF_FREEDOM),
        ratios,
        typical.T @ typical,
        state.signal_variance / level,
    )
    divergence = np.sum(penalties / noise - determined.sum(axis=1) - log_determinants) / 2
    summed = determined.sum(axis=0)
    summed[1] += ratios @ statistics.remainders
    errors += noise * determined.sum(axis=1) - penalties
    return _Regression(
        state, weights, bound.sum() / 2, divergence, errors, summed, levels / noise @ means**2
    )


def _select_regression(
    state: OutputState, posteriors: RowPosteriors, settings: Settings, tries_lengthscale: bool
) -> _Regression:
    """Keep a trial lengthscale if it raises the bound, and otherwise reverse the next trial."""
    current = _regress_columns(state, posteriors, settings)
    if not (tries_lengthscale and settings.is_stretched.any()):
        return current
    if abs(log_stretch := state.log_stretch + state.step) <= _MAX_LOG_STRETCH:
        # The best signal variance grows with the lengthscale.
        variance = state.signal_variance * np.exp(state.step)
        trial = replace(state, log_stretch=log_stretch, signal_variance=variance)
        if (regression := _regress_columns(trial, posteriors, settings)).bound > current.bound:
            step = float(np.clip(1.5 * state.step, -_MAX_LENGTHSCALE_STEP, _MAX_LENGTHSCALE_STEP))
            return regression._replace(state=replace(trial, step=step))
    return current._replace(state=replace(state, step=-0.6 * state.step))


def _update_hyperparameters(
    regression: _Regression, counts: Array, settings: Settings
) -> OutputState:
    state, weights, _, _, errors, determined, squares = regression
    columns, size = state.kernel.columns, weights.basis.size
    # MacKay's fixed point switches an unused part off much faster than EM's update.
    starts = np.r_[1, size : len(squares)]
    variances = np.add.reduceat(squares, starts) + _MIN_VARIANCE
    variances /= np.add.reduceat(determined, starts) + 1e-3
    prior_counts = _NOISE_PRIOR_ROWS + _NOISE_PRIOR_FRACTION * counts[columns]
    # Constant columns have no lower bound, and say nothing about the others.
    is_varying = settings.min_noise[columns] > 0
    noise = errors + prior_counts * np.median(
        (errors / counts[columns])[is_varying | ~is_varying.any()]
    )
    noise = np.maximum(noise / (counts[columns] + prior_counts), _MIN_VARIANCE)
    return replace(
        state,
        noise=noise.clip(settings.min_noise[columns], settings.max_noise[columns]),
        signal_variance=min(float(variances[0]), _MAX_SIGNAL_VARIANCE),
        factor_variances=variances[1:],
    )


@dataclass(frozen=True)
class Iterate:
    """`functions` is optimal for `posteriors`. `states` holds the next hyperparameters."""

    settings: Settings
    posteriors: RowPosteriors
    states: Sequence[OutputState]
    functions: BasisPosterior
    elbo: float
    #: Estimates the leave-one-out log density of the rows.
    score: float
    #: Whether the data determines enough of each factor's loadings to keep it.
    is_used: Mask

    @classmethod
    def from_posteriors(
        cls,
        settings: Settings,
        posteriors: RowPosteriors,
        states: Sequence[OutputState],
        *,
        tries_lengthscale: bool = False,
    ) -> Iterate:
        """Run the M-step."""
        fits = [_select_regression(s, posteriors, settings, tries_lengthscale) for s in states]
        fractions = [
            fit.determined[fit.weights.basis.size :] / len(fit.state.noise) for fit in fits
        ]
        elbo = sum(fit.bound for fit in fits) - posteriors.divergence
        # A new row pays about a nat for each effective weight, not the weights' whole divergence.
        gains = [fit.divergence - fit.determined.sum() for fit in fits]
        return cls(
            settings,
            posteriors,
            [_update_hyperparameters(fit, posteriors.rows.counts, settings) for fit in fits],
            BasisPosterior([fit.weights for fit in fits]),
            elbo,
            elbo + sum(gains),
            np.max(fractions, axis=0) > _MIN_DETERMINED_FRACTION,
        )

    def step(self, *, tries_lengthscale: bool = False) -> Iterate:
        posteriors, states = self.posteriors.update(self.functions), self.states
        if not self.is_used.all():
            posteriors = posteriors.take_factors(index := np.flatnonzero(self.is_used))
            states = [replace(s, factor_variances=s.factor_variances[index]) for s in states]
        return self.from_posteriors(
            self.settings, posteriors, states, tries_lengthscale=tries_lengthscale
        )

    def converge(self, max_iterations: int, tolerance: float) -> Iterate:
        """Iterate until four steps together gain under `tolerance` for each entry."""
        iterate, elbos, entry_count = self, [self.elbo], self.posteriors.rows.counts.sum()
        for index in range(max_iterations):
            iterate = iterate.step(tries_lengthscale=index % 2 == 1)
            elbos.append(iterate.elbo)
            if index > 2 and np.ptp(elbos[-5:]) < tolerance * entry_count:
                break
        return iterate

    def drop_points(self) -> Iterate:
        """Return a copy without the large arrays, which the next E-step computes again."""
        return replace(self, posteriors=replace(self.posteriors, parts=[]))

    def bootstrap_functions(self, rng: np.random.Generator) -> BasisPosterior:
        """Refit the weights under random weights on the rows: the Bayesian bootstrap.

        The weights' own posterior takes the rows' coordinates as known, and so is too narrow.
        """
        rows, functions = self.posteriors.rows, self.functions
        weights = np.maximum(rng.gamma(rows.weights), _MIN_VARIANCE)
        posteriors = replace(self.posteriors, rows=replace(rows, weights=weights))
        for _ in range(_BOOTSTRAP_ITERATIONS):
            posteriors = posteriors.update(functions)
            fits = [_regress_columns(state, posteriors, self.settings) for state in self.states]
            functions = BasisPosterior([fit.weights for fit in fits])
        return functions

    def add_factors(self, max_count: int) -> Iterate:
        """Add the residuals' principal axes as factors, up to `max_count` in all."""
        rows, functions = self.posteriors.rows, self.functions
        scale, old_count = np.sqrt(functions.noise), functions.loadings.shape[1]
        residuals = rows.values / scale - self.posteriors.compute_fitted_values(functions)
        residuals *= rows.observed * np.sqrt(rows.weights[:, None] / rows.counts)
        lengths, axes = np.linalg.svd(residuals, full_matrices=False)[1:]
        # Marchenko and Pastur's law gives the longest axis, and roughly the median, of pure noise.
        ratio = np.sqrt(len(scale) / len(residuals))
        threshold = _EDGE_FRACTION * (1 + ratio) * max(1, np.median(lengths) / max(1, ratio))
        if not (count := int(np.sum(lengths[: max_count - old_count] > threshold))):
            return self
        # The noise still holds the same variance, so the factors start shorter than the axes.
        loadings = 0.8 * axes[:count].T * lengths[:count] * scale[:, None]
        parts, states = [], []
        for part, state in zip(functions.parts, self.states, strict=True):
            own, covariance = (
                loadings[state.kernel.columns],
                np.pad(part.typical_covariance, (0, count)),
            )
            parts.append(
                replace(part, means=np.hstack([part.means, own]), typical_covariance=covariance)
            )
            variances = np.append(state.factor_variances, np.mean(own**2, axis=0) + _MIN_VARIANCE)
            states.append(replace(state, factor_variances=variances))
        is_used = np.append(self.is_used, np.ones(count, bool))
        return replace(self, functions=BasisPosterior(parts), states=states, is_used=is_used).step()
