"""MCMC moves that carry the latent coordinates of an exact GP model between posterior modes.

Each move resamples a row, or a cluster of similar rows, from its current location and some
candidates. Missing values are data augmentation: they are drawn from their exact conditional
before a move and discarded after it, so the marginal posterior is invariant.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from scipy.special import softmax

from bayesmanifold.backend.imports import import_lazily
from bayesmanifold.backend.linalg import Array, Index, matmul, multiply_lower
from bayesmanifold.gp.exact import ExactMarginalLikelihood, Factorization
from bayesmanifold.gp.kernels import Kernel
from bayesmanifold.gp.leave_one_out import LeaveOneOut
from bayesmanifold.gp.row_moves import LogPrior, MoveContext, OutputGP, resample_rows

_NEIGHBOR_COUNT = 24
_MAX_CLUSTER_COUNT, _MAX_CLUSTER_SIZE = 24, 30
_MIN_ISOLATION_RATIO = 1.2
_CLUSTER_POINT_BUDGET = 160
_MIN_MODE_DISTANCE = 0.4


def _compute_cluster_log_likelihood(
    output: OutputGP, latent: Array, cluster: Index, candidates: Array, rng: np.random.Generator
) -> Array:
    """Return the log density of the cluster's values at each candidate, given other rows."""
    values, column_count = output.likelihood.values, output.likelihood.n_columns
    if output.likelihood.missing_patterns:
        precision = LeaveOneOut(output.likelihood, output.kernel, latent, output.noise_sd).precision
        # Imputing a column that the whole cluster lacks would only tie it to its location.
        is_observed = output.likelihood.observed[cluster].any(axis=0)
        if not (column_count := int(is_observed.sum())):
            return np.zeros(len(candidates))
        values = output.sample_missing(precision, rng)[:, is_observed]
    count, size, rank = candidates.shape
    others, points = np.delete(latent, cluster, axis=0), candidates.reshape(-1, rank)
    factorization = Factorization(
        output.kernel.compute_lower_triangle(others),
        output.noise_sd,
        np.delete(values, cluster, axis=0),
    )
    cross_covariance = output.kernel(points, others)
    means = matmul(cross_covariance, factorization.weights).reshape(count, size, -1)
    whitened = multiply_lower(factorization.whitener, cross_covariance).reshape(count, size, -1)
    covariances = output.kernel(points, points).reshape(count, size, count, size)
    covariances = covariances.diagonal(axis1=0, axis2=2).T - whitened @ whitened.mT
    variances, axes = np.linalg.eigh(covariances)
    variances = np.maximum(variances, 0) + output.noise_sd**2
    squares = np.sum((axes.mT @ (values[cluster] - means)) ** 2, axis=2)
    return -np.sum(squares / variances + column_count * np.log(variances), axis=1) / 2


def _resample_cluster(context: MoveContext, latent: Array, cluster: Index) -> float:
    """Translate and rotate rows that constrain each other too tightly to move one at a time.

    The candidates scatter around a point that is itself scattered around the current
    location. That location is then exchangeable with them, so density alone selects one.
    """
    rng, current = context.rng, latent[cluster]
    count, rank = int(np.clip(_CLUSTER_POINT_BUDGET // len(cluster), 6, 32)), current.shape[1]
    shifts = np.exp(rng.uniform(np.log(0.1), np.log(1.5))) * rng.normal(size=(count, 1, rank))
    rotations = np.broadcast_to(np.eye(rank), (count, rank, rank))
    if rng.random() < 0.7:
        left, _, right = np.linalg.svd(rng.normal(size=rotations.shape))
        rotations = left @ right
    center = current.mean(axis=0)
    offsets = shifts - shifts[0] + (current - center) / context.unit @ rotations
    candidates = center + context.unit * offsets
    candidates[0] = current

    log_likelihoods = (
        _compute_cluster_log_likelihood(output, latent, cluster, candidates, rng)
        for output in context.outputs
    )
    probabilities = softmax(sum(log_likelihoods, context.compute_log_prior(cluster, candidates)))
    latent[cluster] = candidates[rng.choice(count, p=probabilities)]
    squared_distances = rank * np.mean(((candidates - current) / context.unit) ** 2, axis=(1, 2))
    return float(probabilities @ (squared_distances > _MIN_MODE_DISTANCE**2))


class LatentMoves:
    """One move for each row, then one for each isolated cluster of rows.

    Parameters
    ----------
    centered_outputs
        One centered (N, D_k) matrix for each output, with NaN for missing values.
    """

    def __init__(self, centered_outputs: Sequence[Array]) -> None:
        self._outputs = list(centered_outputs)

    @cached_property
    def _likelihoods(self) -> list[ExactMarginalLikelihood]:
        return [ExactMarginalLikelihood(values) for values in self._outputs]

    def _compute_row_distances(self) -> Array:
        """Return (N, N) distances over jointly observed entries, and NaN where there are none."""
        scaled = [values / (np.sqrt(np.nanmean(values**2)) or 1.0) for values in self._outputs]
        return import_lazily("sklearn.metrics.pairwise").nan_euclidean_distances(np.hstack(scaled))

    @cached_property
    def _neighbors(self) -> Index:
        distances = self._compute_row_distances()
        np.fill_diagonal(distances, -1.0)
        return distances.argsort(axis=1, kind="stable")[:, 1 : 1 + _NEIGHBOR_COUNT].copy()

    @cached_property
    def _clusters(self) -> list[Index]:
        """The single-linkage clusters that are most isolated, relative to their own spacing."""
        distances = squareform(self._compute_row_distances(), checks=False)
        # Rows without a distance join last, one at a time, and so form no cluster.
        distances[np.isnan(distances)] = np.nanmax(distances, initial=0.0)
        row_count = len(self._outputs[0])
        members, heights, isolated = list(np.arange(row_count)[:, None]), [0.0] * row_count, []
        for left, right, height, _ in linkage(distances, "single"):
            children = int(left), int(right)
            isolated += [
                (height - _MIN_ISOLATION_RATIO * heights[child], members[child])
                for child in children
                if 1 < len(members[child]) <= min(_MAX_CLUSTER_SIZE, row_count // 2)
            ]
            members.append(np.concatenate([members[child] for child in children]))
            heights.append(height)
        isolated.sort(key=lambda entry: -entry[0])
        return [rows for margin, rows in isolated[:_MAX_CLUSTER_COUNT] if margin > 0]

    @property
    def count(self) -> int:
        """The number of distinct moves."""
        return len(self._outputs[0]) + len(self._clusters)

    def apply(
        self,
        kernels: Sequence[Kernel],
        noise_sds: Sequence[Array],
        latent: Array,
        compute_log_prior: LogPrior,
        origin: Array | float,
        unit: Array | float,
        moves: Index,
        rng: np.random.Generator,
    ) -> tuple[Array, Array]:
        """Return new (N, Q) coordinates, and each move's probability of reaching another mode.

        `compute_log_prior` is a prior that is independent between rows, and may return -inf.
        `origin` and `unit`, scalars or (Q,), are the latent space's center and scale. `moves`
        holds indices below `count`.
        """
        outputs = list(map(OutputGP, self._likelihoods, kernels, noise_sds, strict=True))
        context, latent = MoveContext(outputs, compute_log_prior, origin, unit, rng), latent.copy()
        probabilities, is_row_move = np.zeros(len(moves)), moves < len(latent)
        if len(rows := moves[is_row_move]):
            probabilities[is_row_move] = resample_rows(context, latent, rows, self._neighbors)
        for index in np.flatnonzero(~is_row_move):
            cluster = self._clusters[moves[index] - len(latent)]
            probabilities[index] = _resample_cluster(context, latent, cluster)
        return latent, probabilities
