"""An MCMC move that carries single rows of an exact GP model between their posterior modes.

A batch of rows shares a pool of candidate locations, drawn around the other rows. Each row in turn
may exchange its location with a candidate. That is a Gibbs step on the coordinates and the pool
together, so the pool need not be drawn again, and matrix products evaluate many rows at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from scipy.linalg import blas, cholesky, solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import softmax

from bayesmanifold.backend.linalg import Array, Index, matmul
from bayesmanifold.gp.base_kernels import compute_decay
from bayesmanifold.gp.exact import ExactMarginalLikelihood
from bayesmanifold.gp.kernels import Kernel
from bayesmanifold.gp.leave_one_out import LeaveOneOut, compute_location_costs

#: From row indices (R,) and candidates (K, R, Q) to the (K,) log prior, up to a constant.
type LogPrior = Callable[[Index, Array], Array]

_MAX_BATCH_SIZE = 128
# The rows after one that moves are evaluated again, so only this many are evaluated ahead.
_LOOKAHEAD_ROWS = 16
_BROAD_PROPOSAL_WEIGHT = 0.15
# Two locations are distinct modes if the function is expected to differ by 4 noise sd's between
# them, and the log density at their midpoint is this far below both.
_MIN_SQUARED_SEPARATION, _MIN_BARRIER_HEIGHT = 16.0, 1.0


@dataclass(frozen=True)
class OutputGP:
    """One output's data, with its hyperparameters fixed."""

    likelihood: ExactMarginalLikelihood
    kernel: Kernel
    noise_sd: Array

    def sample_missing(self, precision: Array, rng: np.random.Generator) -> Array:
        """Return the data matrix, with a draw from their conditional in the missing entries."""
        values = self.likelihood.values.copy()
        for pattern in self.likelihood.missing_patterns:
            rows, columns = pattern.rows, pattern.columns
            factor = cholesky(precision[np.ix_(rows, rows)], check_finite=False)
            whitened = matmul(precision[rows], values[:, columns])
            whitened = solve_triangular(factor, whitened, trans="T", check_finite=False)
            whitened = rng.normal(size=whitened.shape) - whitened
            values[np.ix_(rows, columns)] = solve_triangular(factor, whitened, check_finite=False)
        return values


@dataclass(frozen=True)
class MoveContext:
    """What a move conditions on. `origin` and `unit` are the latent space's center and scale."""

    outputs: Sequence[OutputGP]
    compute_log_prior: LogPrior
    origin: Array | float
    unit: Array | float
    rng: np.random.Generator


class _PointPredictions:
    """One output's predictions at fixed points, kept current by rank-one updates as rows move.

    `matrix` is [[K⁻¹, K⁻¹Y], [CK⁻¹, CK⁻¹Y]], where C holds the points' covariances with the rows.
    """

    def __init__(
        self, output: OutputGP, latent: Array, points: Array, rng: np.random.Generator
    ) -> None:
        self.likelihood, self.kernel, self.points = output.likelihood, output.kernel, points
        rows = LeaveOneOut(self.likelihood, self.kernel, latent, output.noise_sd)
        self.noise_variance, self.row_count = rows.noise_variance, len(latent)
        weights = rows.weights
        if self.likelihood.missing_patterns:
            weights = matmul(rows.precision, output.sample_missing(rows.precision, rng))
        self.matrix = np.hstack([rows.precision, weights])
        self.covariances = self.kernel(points, latent)
        self.prior_variances = self.kernel.compute_diagonal(points)[0]
        products, self.variances = self._predict_points(self.covariances, self.prior_variances)
        self.matrix = np.ascontiguousarray(np.vstack([self.matrix, products]))
        self.coefficients, self.means = np.hsplit(self.matrix[len(latent) :], [len(latent)])
        # Rounding error in an explicit inverse grows with the squared signal-to-noise ratio.
        signal_to_noise = self.prior_variances.max() / self.noise_variance
        self.is_well_conditioned = len(latent) * signal_to_noise**2 <= 1e14

    def _predict_points(self, covariances: Array, prior_variances: Array) -> tuple[Array, Array]:
        products = matmul(covariances, self.matrix[: self.row_count])
        return products, prior_variances - np.vecdot(products[:, : self.row_count], covariances)

    def compute_log_likelihoods(self, rows: Index) -> Array:
        """Return each row's log density at each point, given the other rows."""
        return self._tabulate_rows(rows, self.matrix[self.row_count :], self.variances)

    def evaluate_locations(self, latent: Array, rows: Index, locations: Array) -> Array:
        """Return each row's log density at its own one of `locations`."""
        prior = self.kernel(locations, latent), self.kernel.compute_diagonal(locations)[0]
        return self._tabulate_rows(rows, *self._predict_points(*prior)).diagonal()

    def _tabulate_rows(self, rows: Index, products: Array, variances: Array) -> Array:
        precisions = self.matrix[rows, rows][:, None]
        residuals = self.matrix[rows, self.row_count :] / precisions
        residuals *= self.likelihood.observed[rows]
        influences, means = products.T[rows], np.ascontiguousarray(products[:, self.row_count :])
        variances = np.maximum(variances + influences**2 / precisions, 0) + self.noise_variance
        terms = residuals, means, influences, variances
        return -compute_location_costs(self.likelihood, rows, *terms) / 2

    def compute_separations(self, rows: Index, locations: Index) -> Array:
        """Return the function's expected squared change from each row to each point, over noise."""
        changes = self.prior_variances[locations, None] - 2 * self.covariances.T[rows]
        return (changes + self.prior_variances) * (self.likelihood.n_columns / self.noise_variance)

    def move_row(self, row: int, index: int, rng: np.random.Generator) -> None:
        """Move `row` to the point `index`, and redraw its missing values."""
        self._add_outer(-1 / self.matrix[row, row], self.matrix[:, row].copy(), self.matrix[row])
        variance = max(self.variances[index], 0) + self.noise_variance
        residuals = self.likelihood.values[row] - self.means[index]
        if self.likelihood.missing_patterns:
            is_missing = self.likelihood.observed[row] == 0
            residuals[is_missing] = rng.normal(0, np.sqrt(variance), is_missing.sum())
        inserted = -self.coefficients[index]
        inserted[row] = 1.0
        self.covariances[:, row] = self.kernel(self.points[[index]], self.points)[0]
        column = np.concatenate([inserted, self.covariances @ inserted])
        self._add_outer(1 / variance, column, np.concatenate([inserted, residuals]))

    def _add_outer(self, scale: float, left: Array, right: Array) -> None:
        blas.dger(scale, right.copy(), left, a=self.matrix.T, overwrite_a=True)
        self.variances -= scale * left[self.row_count :] ** 2


def resample_rows(context: MoveContext, latent: Array, rows: Index, neighbors: Index) -> Array:
    """Move `rows` of `latent` in place, and return each one's probability of changing mode.

    `neighbors` lists each row's most similar rows, in order.
    """
    batch_size, probabilities = min(ceil(len(latent) / 3), _MAX_BATCH_SIZE), []
    for batch in np.array_split(rows, ceil(len(rows) / batch_size)):
        distinct, inverse = np.unique(batch, return_inverse=True)
        probabilities.append(_resample_batch(context, latent, distinct, neighbors)[inverse])
    return np.concatenate(probabilities)


def _draw_pool(
    context: MoveContext, latent: Array, batch: Index, neighbors: Index
) -> tuple[Array, Array]:
    """Return the batch's locations followed by candidates, and the proposal's log density at each.

    The proposal has a narrow normal at each neighbor outside the batch, and a broad one.
    """
    rng, rank = context.rng, latent.shape[1]
    scaled = (latent - context.origin) / context.unit
    rank_weights = np.tile(1 / (3 + np.arange(neighbors.shape[1])), len(batch))
    weights = np.bincount(neighbors[batch].ravel(), rank_weights, len(latent))
    weights[batch] = 0.0
    centers, weights = scaled[weights > 0], weights[weights > 0]
    spacings = cdist(centers, centers, "sqeuclidean") + np.eye(len(centers))
    widths = np.append(np.sqrt(spacings.min(axis=1, initial=1.0)).clip(0.03, 0.3), 1.0)
    weights = (1 - _BROAD_PROPOSAL_WEIGHT) * weights / weights.sum()
    weights = np.append(weights, _BROAD_PROPOSAL_WEIGHT)
    centers = np.vstack([centers, np.zeros(rank)])

    # In a large batch, similar rows share their candidates.
    count = min(32 * len(batch), 128 + 7 * len(batch))
    chosen = rng.choice(len(weights), count, p=weights / weights.sum())
    candidates = centers[chosen] + widths[chosen, None] * rng.normal(size=(count, rank))
    exponents = cdist(np.vstack([scaled[batch], candidates]), centers, "sqeuclidean")
    exponents /= 2 * widths**2
    offsets = exponents.min(axis=1)
    densities = compute_decay(exponents - offsets[:, None]) @ (weights / widths**rank)
    points = np.vstack([latent[batch], context.origin + context.unit * candidates])
    return points, np.log(densities) - offsets


def _resample_batch(context: MoveContext, latent: Array, batch: Index, neighbors: Index) -> Array:
    """A row moves only to another mode: gradients are cheaper within one.

    That condition is symmetric in the two locations, so it keeps detailed balance.
    """
    points, log_proposals = _draw_pool(context, latent, batch, neighbors)
    outputs = [_PointPredictions(each, latent, points, context.rng) for each in context.outputs]
    probabilities, uniforms = np.zeros(len(batch)), context.rng.random((2, len(batch)))
    if not all(output.is_well_conditioned for output in outputs):
        return probabilities
    log_priors = np.array([context.compute_log_prior(r, points[:, None]) for r in batch[:, None]])
    # Until its turn, row i of the batch occupies point i.
    is_occupied, start = np.arange(len(points)) < len(batch), 0
    while len(turns := np.arange(start, min(start + _LOOKAHEAD_ROWS, len(batch)))):
        rows, is_own = batch[turns], turns[:, None] == np.arange(len(points))
        log_densities = sum((o.compute_log_likelihoods(rows) for o in outputs), log_priors[turns])
        log_weights = np.where(is_occupied & ~is_own, -np.inf, log_densities - log_proposals)
        separations = sum(output.compute_separations(rows, turns) for output in outputs)
        is_separated = np.greater(separations, _MIN_SQUARED_SEPARATION)
        cumulative = np.cumsum(softmax(log_weights, axis=1) * is_separated, axis=1)
        targets = np.argmax(cumulative > uniforms[0, turns, None] * cumulative[:, -1:], axis=1)

        at_ends = log_densities[is_own], log_densities[turns - start, targets]
        midpoints = (points[turns] + points[targets]) / 2
        at_midpoints = _evaluate_locations(context, outputs, latent, rows, midpoints)
        is_distinct = at_midpoints < np.minimum(*at_ends) - _MIN_BARRIER_HEIGHT
        # A very poor mode can lie below the midpoint. Draws from one mode rarely differ this much.
        is_distinct |= np.abs(np.subtract(*at_ends)) > 2 + latent.shape[1]
        probabilities[turns] = cumulative[:, -1] * is_distinct
        is_moving, start = uniforms[1, turns] < probabilities[turns], turns[-1] + 1
        if is_moving.any():
            turn, target = turns[is_moving][0], targets[is_moving][0]
            for output in outputs:
                output.move_row(batch[turn], target, context.rng)
            latent[batch[turn]], start = points[target], turn + 1
            is_occupied[[turn, target]] = False, True
    return probabilities


def _evaluate_locations(
    context: MoveContext,
    outputs: list[_PointPredictions],
    latent: Array,
    rows: Index,
    locations: Array,
) -> Array:
    """Return each row's conditional log density at its own one of `locations`."""
    pairs = zip(rows[:, None], locations[:, None, None], strict=True)
    log_likelihoods = (output.evaluate_locations(latent, rows, locations) for output in outputs)
    return sum(
        log_likelihoods, np.concatenate([context.compute_log_prior(*pair) for pair in pairs])
    )
