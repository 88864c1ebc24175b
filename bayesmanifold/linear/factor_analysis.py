"""Maximum likelihood with a noise variance for each feature. The solvers take standardized data."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, minimize

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Mask
from bayesmanifold.backend.optimization import Iterate
from bayesmanifold.backend.spectrum import compute_leading_eigenpairs
from bayesmanifold.data import Dataset, OutOfCoreDataset
from bayesmanifold.linear import estimation
from bayesmanifold.linear.factor import compute_conditional_variances

#: As a fraction of the feature's variance. A Heywood case reaches it.
MIN_UNIQUENESS = 1e-6
#: A model's bound on the relative noise sd, low enough that the solvers satisfy it.
MIN_NOISE_SD = MIN_UNIQUENESS**0.5 / 2

_MAX_LBFGS_ITERATIONS = 5000
_MAX_EM_ITERATIONS = 40
_MAX_STEP_RATIO = 2.0
#: A solution with a smaller noise variance may be a local maximum, so a second start is tried.
_HEYWOOD_UNIQUENESS = 0.005


def find_varying_columns(dataset: Dataset) -> Mask:
    return dataset.column_sd > 1e-15 * np.abs(dataset.mean)


def compute_feature_scales(dataset: Dataset) -> Array:
    """Return each column's standard deviation, or the dataset's scale if it is constant."""
    return np.where(find_varying_columns(dataset), dataset.column_sd, dataset.scale)


class Covariance:
    """The covariance of complete rows: `matrix`, or `factor.T @ factor` if they are wide."""

    def __init__(
        self, dataset: Dataset, scales: Array, columns: Index | slice = slice(None)
    ) -> None:
        row_count, scales = dataset.shape[0], scales[columns]
        self.shape = row_count, len(scales)
        self.variances, self.factor = (dataset.column_sd[columns] / scales) ** 2, None
        if isinstance(dataset, OutOfCoreDataset):
            matrix = estimation.compute_pairwise_covariance(estimation.center_rows(dataset))
            matrix = matrix[columns][:, columns]
        elif dataset.scatter:
            matrix = dataset.scatter[1][columns][:, columns] / row_count
        else:
            centered = dataset.center_values()[:, columns] / row_count**0.5
            if row_count < len(scales):
                self.factor = centered / scales
                return
            matrix = centered.T @ centered
        self.matrix = matrix / scales / scales[:, None]

    @cached_property
    def regression_variances(self) -> Array:
        """Each feature's residual variance, in a regression on all the others."""
        return 1 / np.linalg.inv(self.matrix + MIN_UNIQUENESS * np.eye(self.shape[1])).diagonal()

    def compute_eigenpairs(self, noise_sd: Array, rank: int) -> tuple[Array, Array]:
        """Return the leading eigenpairs after dividing each feature by its `noise_sd`."""
        if self.factor is None:
            return compute_leading_eigenpairs(self.matrix / np.outer(noise_sd, noise_sd), rank)
        scaled = self.factor / noise_sd
        variances, axes = compute_leading_eigenpairs(scaled @ scaled.T, rank)
        return variances, scaled.T @ axes / np.sqrt(np.maximum(variances, 1e-30))


def _maximize_within_bounds(
    evaluate: Callable[[Array], tuple[Iterate, Array]],
    initial: Array,
    bounds: Bounds,
    row_count: int,
    tolerance: float,
) -> list[Iterate]:
    """Run L-BFGS-B until an iteration gains under `tolerance`. `evaluate` adds the gradient."""
    iterates: list[Iterate] = []
    latest: list[Iterate] = []

    def compute_loss(vector: Array) -> tuple[float, Array]:
        iterate, gradient = evaluate(vector)
        latest[:] = [iterate]
        if not iterates:
            iterates.append(iterate)
        return -iterate.objective / row_count, -gradient / row_count

    def record_iterate(intermediate_result: OptimizeResult) -> None:
        iterates.extend(latest)
        if iterates[-1].objective - iterates[-2].objective < tolerance:
            raise StopIteration

    options = {"maxiter": _MAX_LBFGS_ITERATIONS, "ftol": 1e-13, "gtol": 1e-7, "maxcor": 20}
    minimize(
        compute_loss,
        initial,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        callback=record_iterate,
        options=options,
    )
    return iterates


def iterate_profile_likelihood(
    covariance: Covariance, rank: int, tolerance: float = 0.0
) -> Iterator[Iterate]:
    """Optimize the log noise variances, given which the loadings have a closed form.

    This is Jöreskog's (1967) method. It stops once an iteration gains less than `tolerance`.
    """
    row_count, feature_count = covariance.shape

    def evaluate(log_noise: Array) -> tuple[Iterate, Array]:
        noise_sd = np.exp(log_noise / 2)
        variances, axes = covariance.compute_eigenpairs(noise_sd, rank)
        signal, scaled = np.maximum(variances - 1, 0), covariance.variances / noise_sd**2
        deviance = np.sum(LOG_2PI + log_noise + scaled) + np.sum(np.log1p(signal) - signal)
        loadings = noise_sd[:, None] * axes * np.sqrt(signal)
        point = {"loadings": loadings, "mu": np.zeros(feature_count), "noise_sd": noise_sd}
        gradient = row_count / 2 * (scaled - 1 - axes**2 @ signal)
        return Iterate(-row_count / 2 * deviance, point), gradient

    def optimize_from(noise: Array) -> list[Iterate]:
        initial, bounds = np.log(noise.clip(MIN_UNIQUENESS, 1)), Bounds(np.log(MIN_UNIQUENESS), 1.0)
        return _maximize_within_bounds(evaluate, initial, bounds, row_count, tolerance)

    # The likelihood can have several maxima. Squared multiple correlations are the best start.
    iterates = None
    if row_count > 2 * feature_count:
        iterates = optimize_from((1 - rank / feature_count / 2) * covariance.regression_variances)
    if iterates is None or iterates[-1].point["noise_sd"].min() ** 2 < _HEYWOOD_UNIQUENESS:
        variances, axes = covariance.compute_eigenpairs(np.ones(feature_count), rank)
        shared = (covariance.variances.sum() - variances.sum()) / max(feature_count - rank, 1)
        from_ppca = optimize_from(
            covariance.variances - axes**2 @ np.maximum(variances - shared, 0)
        )
        # Runs that reach one optimum tie, so rounding error does not select among them.
        if iterates is None or from_ppca[-1].objective > iterates[-1].objective + 1e-3:
            iterates = from_ppca
    yield from iterates


def iterate_em(rows: estimation.Rows, rank: int, tolerance: float = 0.0) -> Iterator[Iterate]:
    """Yield iterates of increasing likelihood, until one gains less than `tolerance`.

    EM's own update of a small noise variance converges sublinearly. So MacKay's fixed-point update
    is tried first, and kept if it raises the likelihood. L-BFGS-B finishes a slow run.
    """
    tolerance = max(tolerance, 10 * estimation.EM_TOLERANCE_PER_ENTRY * rows.entry_count)
    loadings, shared = estimation.initialize_factors(rows, rank)
    mu, counts = np.zeros(len(loadings)), np.maximum(rows.observed_counts, 1)
    variance, previous = np.full(len(mu), max(shared, MIN_UNIQUENESS)), -np.inf
    sums = rows.compute_expectations(loadings, mu, variance)
    for _ in range(_MAX_EM_ITERATIONS):
        if sums.log_likelihood - previous < tolerance:
            return
        previous = float(sums.log_likelihood)
        yield Iterate(previous, {"loadings": loadings, "mu": mu, "noise_sd": np.sqrt(variance)})

        loadings, mu, squares = estimation.maximize_expectation(sums, loadings, mu, fit_mean=True)
        em_variance = np.maximum(squares / counts, MIN_UNIQUENESS)
        degrees = np.maximum(counts - sums.latent_variance_sums / variance, 1e-9)
        proposal = (squares - sums.latent_variance_sums) / degrees
        proposal = proposal.clip(em_variance / _MAX_STEP_RATIO, em_variance * _MAX_STEP_RATIO)
        for variance in (np.maximum(proposal, MIN_UNIQUENESS), em_variance):
            sums = rows.compute_expectations(loadings, mu, variance)
            if sums.log_likelihood - previous >= tolerance:
                break
    yield from _refine_estimate(rows, loadings, mu, variance, tolerance / 10)


def _refine_estimate(
    rows: estimation.Rows, loadings: Array, mu: Array, variance: Array, tolerance: float
) -> list[Iterate]:
    """Optimize the variances themselves, in which a Heywood case reaches its bound at once."""
    units = np.sqrt(compute_conditional_variances(loadings, variance))
    scales = np.column_stack([*[units] * (loadings.shape[1] + 1), units**2])

    def evaluate(vector: Array) -> tuple[Iterate, Array]:
        parameters = vector.reshape(scales.shape) * scales
        loadings, mu, variance = parameters[:, :-2], parameters[:, -2], parameters[:, -1]
        sums = rows.compute_expectations(loadings, mu, variance)
        excess = sums.residual_sum_of_squares / variance - rows.observed_counts
        gradient = np.column_stack([sums.cross_moments, excess / 2]) / variance[:, None]
        point = {"loadings": loadings, "mu": mu, "noise_sd": np.sqrt(variance)}
        return Iterate(float(sums.log_likelihood), point), (gradient * scales).ravel()

    lower = np.full(scales.shape, -np.inf)
    lower[:, -1] = MIN_UNIQUENESS
    initial, bounds = (
        np.column_stack([loadings, mu, variance]) / scales,
        Bounds((lower / scales).ravel()),
    )
    row_count = int(rows.observed_counts.max().round())
    return _maximize_within_bounds(evaluate, initial.ravel(), bounds, row_count, tolerance)


def iterate_maximum_likelihood(dataset: Dataset, rank: int) -> Iterator[Iterate]:
    """Yield iterates in the units of `dataset`."""
    scales = compute_feature_scales(dataset)
    if dataset.is_complete:
        iterates = iterate_profile_likelihood(Covariance(dataset, scales), rank)
        log_jacobian = dataset.shape[0] * np.log(scales).sum()
    else:
        rows = estimation.center_rows(dataset, scales)
        iterates, log_jacobian = iterate_em(rows, rank), rows.observed_counts @ np.log(scales)
    for objective, point in iterates:
        rescaled = {name: (values.T * scales).T for name, values in point.items()}
        yield Iterate(objective - log_jacobian, rescaled | {"mu": rescaled["mu"] + dataset.mean})
