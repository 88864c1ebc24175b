"""Choose the number of components by penalized likelihood."""

from collections import deque
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy import linalg

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.backend.spectrum import Spectrum
from bayesmanifold.data import Dataset
from bayesmanifold.data.dataset import encode_rows
from bayesmanifold.linear import estimation, factor_analysis
from bayesmanifold.linear.factor_analysis import Covariance

_TRACY_WIDOM_99 = 2.02
#: An eigenvalue of the correlation matrix below this marks an exact linear dependence.
_MAX_NULL_EIGENVALUE = 1e-10
#: pPCA considers unequal noise only as an explanation with fewer factors than this.
_MAX_ALTERNATIVE_RANK = 32
#: A solver converges slowly on a noise component, and need not finish to reject it.
_TOLERANCE_PER_PENALTY = 0.02

#: From a rank to its maximum log-likelihood.
type Likelihood = Callable[[int], float]


def choose_rank(dataset: Dataset, *, per_feature: bool) -> int:
    """Return the number of components that stand out from shared or `per_feature` noise."""
    varying = np.flatnonzero(factor_analysis.find_varying_columns(dataset))
    columns = _select_independent_columns(dataset, varying)
    if 2 * len(columns) < len(varying):
        return len(columns)  # The data is noiseless.
    row_count, feature_count = shape = dataset.shape[0], len(columns)
    # A feature's noise is estimated from at least half of its observations' degrees of freedom.
    observed_count = round(row_count * dataset.observed_fraction)
    if (max_rank := min(observed_count // 2, row_count - 2, feature_count - 1)) <= 1:
        return 1
    null_gains = _compute_null_gains(shape, max_rank)
    # For a factor of few features and many rows, the BIC's penalty is the larger one.
    bic_gains = (min(shape) - np.arange(max_rank)) / 2 * np.log(row_count)
    penalties = np.cumsum([0, *np.maximum(null_gains, bic_gains)[1:]])
    tolerance = _TOLERANCE_PER_PENALTY * null_gains[0]
    if per_feature:
        return _search_rank(_prepare_factor_analysis(dataset, columns, tolerance), penalties)

    rank, shared_likelihood = _choose_shared_rank(dataset, columns, null_gains)
    if rank > 1:
        # Shared noise spends components on the noisiest features, which factor analysis does not.
        likelihood = _prepare_factor_analysis(dataset, columns, tolerance)
        count = _search_rank(likelihood, penalties[: min(rank, _MAX_ALTERNATIVE_RANK)])
        noise_penalty = feature_count / 2 * np.log(row_count)
        is_unequal = likelihood(count) - shared_likelihood(count) > noise_penalty
        # The further components must then outweigh the noise variances, under both penalties.
        required_gain = max(
            penalties[rank - 1] - penalties[count - 1] - noise_penalty,
            null_gains[count:rank].sum() - feature_count / 2,
        )
        gain = shared_likelihood(rank) - likelihood(count)
        if is_unequal and count < _MAX_ALTERNATIVE_RANK and gain < required_gain:
            rank = count
    if dataset.is_complete and len(columns) < len(varying):
        # A constraint on all columns, such as centered rows, leaves isotropic noise in a subspace.
        likelihoods = _compute_closed_form_likelihoods(dataset, varying, feature_count, max_rank)
        rank = min(rank, int(np.argmax(likelihoods - np.cumsum([0, *null_gains[1:]]))) + 1)
    return rank


def _select_independent_columns(dataset: Dataset, columns: Index) -> Index:
    """Drop one column for each exact linear dependence that enough complete rows reveal."""
    if dataset.shape[0] <= len(columns) + 1:
        return columns
    rows = estimation.read_row_sample(dataset)[:, columns]
    rows = rows[~np.isnan(rows).any(axis=1)]
    if len(set(encode_rows(rows))) <= len(columns) + 1:
        return columns
    centered = (rows - rows.mean(axis=0)) / dataset.column_sd[columns]
    # A column that varies only outside these rows is not known to be dependent.
    gram = centered.T @ centered / len(rows) + np.diag(np.ptp(rows, axis=0) == 0)
    variances, axes = np.linalg.eigh(gram)
    if not (null_count := np.count_nonzero(variances < _MAX_NULL_EIGENVALUE)):
        return columns
    # Of two copies of a column, the later one is dropped.
    null_axes = axes[:, :null_count].T * (1 + 1e-6 * np.arange(len(columns)))
    pivots = linalg.qr(null_axes, mode="r", pivoting=True)[1]
    return np.delete(columns, pivots[:null_count])


def _compute_closed_form_likelihoods(
    dataset: Dataset, columns: Index, dimension: int, max_rank: int
) -> Array:
    """Return pPCA's log-likelihoods from rank 1, in the `dimension` axes that `columns` span."""
    covariance = Covariance(dataset, np.ones(dataset.shape[1]), columns)
    variances = covariance.compute_eigenpairs(np.ones(len(columns)), max_rank)[0]
    spectrum = Spectrum(
        np.zeros(dimension), variances, np.empty((0, max_rank)), covariance.variances.sum()
    )
    ranks = range(1, max_rank + 1)
    return np.array(
        [estimation.solve_closed_form(spectrum, dataset.shape[0], r).objective for r in ranks]
    )


def _choose_shared_rank(
    dataset: Dataset, columns: Index, null_gains: Array
) -> tuple[int, Likelihood]:
    """Return pPCA's best rank, and the log-likelihood of any rank."""
    penalties = np.cumsum([0, *null_gains[1:]])
    if dataset.is_complete:
        likelihoods = _compute_closed_form_likelihoods(
            dataset, columns, len(columns), len(penalties)
        )
        return int(np.argmax(likelihoods - penalties)) + 1, lambda rank: likelihoods[rank - 1]
    rows = estimation.center_rows(dataset, columns=columns)

    @cache
    def compute_likelihood(rank: int) -> float:
        best = -np.inf
        for objective, _ in estimation.iterate_em(rows, rank, fit_mean=True):
            best, gain = objective, objective - best
            if gain < _TOLERANCE_PER_PENALTY * null_gains[0]:
                break
        return best

    return _search_rank(compute_likelihood, penalties), compute_likelihood


def _prepare_factor_analysis(dataset: Dataset, columns: Index, tolerance: float) -> Likelihood:
    scales = factor_analysis.compute_feature_scales(dataset)
    prepare = Covariance if dataset.is_complete else estimation.center_rows
    statistics = prepare(dataset, scales, columns)

    @cache
    def compute_likelihood(rank: int) -> float:
        counts: Array | int = dataset.shape[0]
        if isinstance(statistics, Covariance):
            iterates = factor_analysis.iterate_profile_likelihood(statistics, rank, tolerance)
        else:
            iterates = factor_analysis.iterate_em(statistics, rank, tolerance)
            counts = statistics.observed_counts
        return deque(iterates, maxlen=1)[0].objective - np.sum(counts * np.log(scales[columns]))

    return compute_likelihood


def _search_rank(likelihood: Likelihood, penalties: Array) -> int:
    """Each rank costs a fit, so use exponential search and then bisection."""

    def score_rank(rank: int) -> float:
        return likelihood(rank) - penalties[rank - 1] if 1 <= rank <= len(penalties) else -np.inf

    rank, stride = 1, 1
    while score_rank(rank + stride) > score_rank(rank):
        rank, stride = rank + stride, 2 * stride
    while stride := stride // 2:
        rank = max(rank, rank - stride, rank + stride, key=score_rank)
    return rank


def _compute_null_gains(shape: tuple[int, int], max_rank: int) -> Array:
    """Return each component's likelihood gain, at pure noise's 99th percentile."""
    n, d = shape[0] - 1 - np.arange(max_rank), shape[1] - np.arange(max_rank)
    edge = np.sqrt(n) + np.sqrt(d)
    ratio = (edge**2 + _TRACY_WIDOM_99 * edge * (n**-0.5 + d**-0.5) ** (1 / 3)) / n
    with np.errstate(divide="ignore"):
        return -shape[0] / 2 * (np.log(ratio) + (d - 1) * np.log((d - ratio).clip(0) / (d - 1)))
