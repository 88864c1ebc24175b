"""Maximize many rows' latent posteriors at once, by a BFGS step with static shapes."""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from bayesmanifold.backend.arrays import Backend, get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.factors import RowFactors

_MAX_ITERATIONS = 60
_MAX_STEP_LENGTH = 0.5
#: In log density: a step of a thousandth of a standard deviation.
GAIN_TOLERANCE = 1e-6


class FunctionPosterior(Protocol):
    """The distribution of the noiseless, centered features at latent points."""

    @property
    def backend(self) -> Backend: ...

    @property
    def noise_variance(self) -> Array: ...

    def predict_moments(self, points: Array) -> Moments: ...

    @property
    def weights(self) -> Array: ...

    def linearize(self, points: Array) -> tuple[Array, ...]:
        """Return the mean and variance, then tangents, (N, Q, M), and the variance's Jacobian.

        The mean's Jacobian, (N, Q, columns), is the tangents times `weights`.
        """


class Likelihood(NamedTuple):
    """With `loadings`, (D, R), the noise correlates, and all features must share one variance."""

    functions: FunctionPosterior
    loadings: Array


class Targets(NamedTuple):
    """For each search: a row, its entries' weights, a normal latent prior, and `RowFactors`."""

    values: Array
    observed: Array
    prior_mean: Array
    prior_variance: Array
    axes: Array
    eigenvalues: Array


class SearchState(NamedTuple):
    """For each search: the iterate, its log joint density and gradient, and the next step."""

    points: Array
    log_joint: Array
    gradient: Array
    inverse_hessian: Array
    step_scale: Array
    step: Array


def compute_normal_log_density(
    values: Array, moments: Moments, weights: Array | None = None
) -> Array:
    """Sum independent normal log densities over the last axis."""
    terms = (values - moments.mean) ** 2 / moments.variance
    xp = get_backend(terms).xp
    terms += xp.log(moments.variance) + LOG_2PI
    return -xp.vecdot(terms, xp.ones(terms.shape[-1]) if weights is None else weights) / 2


class Modes(NamedTuple):
    """Where each search ended, with the log joint density and the expected information there."""

    points: Array
    log_joint: Array
    information: Array


class _Linearization:
    """The log joint density at `points`. A gradient needs no Jacobian, which costs Q times more."""

    def __init__(self, likelihood: Likelihood, targets: Targets, points: Array) -> None:
        self.backend, (functions, self.loadings) = get_backend(points), likelihood
        self.targets, self.weights, xp = targets, functions.weights, self.backend.xp
        values, counts, prior_mean, prior_variance, *factor_fields = targets
        mean, variance, self.tangents, self.variance_jacobian = functions.linearize(points)
        variance = self.variance = variance + functions.noise_variance
        log_joint = compute_normal_log_density(values, Moments(mean, variance), counts)
        log_joint += compute_normal_log_density(points, Moments(prior_mean, prior_variance))
        residuals, precision, self.absorbed = values - mean, counts / variance, 0.0
        if self.loadings.size:
            factors = self.factors = RowFactors(*factor_fields)
            scores = factors.project_residuals(self.loadings, (residuals * counts)[:, None])
            gain, factor_means = factors.solve(scores, variance)
            log_joint += gain[:, 0]
            residuals -= (factors.axes @ factor_means)[..., 0] @ self.loadings.T
            shares = factors.eigenvalues / (variance + factors.eigenvalues)
            self.absorbed = xp.sum(shares, axis=1, keepdims=True)
        mean_score = residuals * precision
        variance_score = (residuals * mean_score - counts) / variance / 2
        if variance.shape[1] == 1:
            variance_score = variance_score.sum(1, keepdims=True) + self.absorbed / variance / 2
        gradient = xp.matvec(self.tangents, self.backend.matmul(mean_score, self.weights.T))
        gradient += xp.matvec(self.variance_jacobian, variance_score)
        #: The first three fields of a `SearchState`.
        self.fields = points, log_joint, gradient - (points - prior_mean) / prior_variance

    def compute_information(self) -> Array:
        xp, counts, variance = self.backend.xp, self.targets.observed, self.variance
        jacobian = self.backend.matmul(self.tangents.reshape(-1, len(self.weights)), self.weights)
        jacobian = jacobian.reshape(*self.tangents.shape[:2], -1)
        information = jacobian * (counts / variance)[:, None] @ jacobian.mT
        if self.loadings.size:
            totals = variance + self.factors.eigenvalues
            overlap = self.factors.project_residuals(self.loadings, jacobian * counts[:, None])
            information -= overlap.mT / (variance * totals)[:, None] @ overlap
        if variance.shape[1] == 1:
            counts = counts.sum(1, keepdims=True) - self.absorbed
        weighted = self.variance_jacobian * (counts / variance**2 / 2)[:, None]
        information += weighted @ self.variance_jacobian.mT
        return information + xp.eye(jacobian.shape[1]) / self.targets.prior_variance[:, None]


def _add_step(*fields: Array) -> SearchState:
    *_, gradient, inverse_hessian, step_scale = fields
    xp = get_backend(gradient).xp
    direction = xp.matvec(inverse_hessian, gradient)
    excess = xp.maximum(xp.sqrt(xp.vecdot(direction, direction)) / _MAX_STEP_LENGTH, 1)
    return SearchState._make([*fields, direction * (step_scale / excess)[:, None]])


def initialize_search(likelihood: Likelihood, targets: Targets, points: Array) -> SearchState:
    xp, local = get_backend(points).xp, _Linearization(likelihood, targets, points)
    return _add_step(
        *local.fields, xp.linalg.inv(local.compute_information()), xp.ones(len(points))
    )


def _compute_information(likelihood: Likelihood, targets: Targets, points: Array) -> Array:
    return _Linearization(likelihood, targets, points).compute_information()


def step_search(
    likelihood: Likelihood, tolerance: float, targets: Targets, state: SearchState
) -> SearchState:
    """Take one BFGS step, or shorten the next one. A converged search stays at its point."""
    xp, step = get_backend(state.points).xp, state.step

    def select_rows(mask: Array, chosen: Array, default: Array) -> Array:
        return xp.where(mask, chosen.T, default.T).T

    _, log_joint, gradient = trial = _Linearization(likelihood, targets, state.points + step).fields
    gain, change = xp.vecdot(step, state.gradient), state.gradient - gradient
    is_accepted = (gain > tolerance) & (log_joint - state.log_joint > 1e-4 * gain)
    curvature = xp.vecdot(step, change)
    scaled_step = (step / xp.where(curvature > 0, curvature, 1)[:, None])[:, :, None]
    projection = xp.eye(step.shape[1]) - scaled_step * change[:, None]
    updated = projection @ state.inverse_hessian @ projection.mT + scaled_step * step[:, None]
    # Where the log density is convex BFGS has no update, and the step was too short.
    inverse_hessian = select_rows(curvature > 0, updated, 4 * state.inverse_hessian)
    fields = map(partial(select_rows, is_accepted), (*trial, inverse_hessian), state, strict=False)
    return _add_step(*fields, xp.where(is_accepted, 1.0, state.step_scale / 4))


class ModeSearch:
    """Searches end once a step would gain under `tolerance` nats. JAX compiles each shape once."""

    def __init__(self, likelihood: Likelihood, tolerance: float = GAIN_TOLERANCE) -> None:
        self.backend, self.tolerance = likelihood.functions.backend, tolerance
        self._initialize = self.backend.jit(partial(initialize_search, likelihood))
        self._take_step = self.backend.jit(partial(step_search, likelihood, tolerance))
        self._compute_information = self.backend.jit(partial(_compute_information, likelihood))

    def find_modes(self, targets: Targets, points: Array) -> Modes:
        """Run a search from each of `points` until all have converged."""
        backend, targets = self.backend, self.backend.to_device(targets)
        state = self._initialize(targets, points.copy())
        for _ in range(_MAX_ITERATIONS):
            is_active = backend.xp.vecdot(state.step, state.gradient) > self.tolerance
            if not is_active.any():
                break
            # Only NumPy skips the converged searches, which changes the shapes.
            if not backend.is_blocked or is_active.all():
                state = self._take_step(targets, state)
                continue
            rows = np.flatnonzero(is_active)
            active_targets = Targets._make(array[rows] for array in targets)
            updates = self._take_step(active_targets, SearchState._make(a[rows] for a in state))
            for array, update in zip(state, updates, strict=True):
                array[rows] = update
        return Modes(*state[:2], self._compute_information(targets, state.points))
