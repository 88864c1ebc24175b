"""The fewest rows that explain a kernel matrix, by a pivoted Cholesky factorization.

Pivots are drawn in blocks, in proportion to the variance that is still unexplained (Chen, Epperly,
Tropp and Webber 2025). The draws are systematic, so the result is deterministic.
"""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from bayesmanifold.backend.linalg import Array, Index, matmul
from bayesmanifold.gp.kernels import Kernel

_MIN_BLOCK_SIZE = 32


def select_pivots(
    kernel: Kernel, points: Array, max_variance: float, max_count: int
) -> Index | None:
    """Return rows that leave a mean variance of `max_variance`, or None past `max_count` rows."""
    residuals = np.array(kernel.compute_diagonal(points)[0])
    factor, pivots = np.empty((max_count, len(points))), np.empty(0, np.intp)
    while residuals.mean() > max_variance or not len(pivots):
        if (count := len(pivots)) == max_count:
            return None
        candidates = _sample_candidates(residuals, max(_MIN_BLOCK_SIZE, count // 2))
        covariances = kernel(points[candidates], points)
        if count:
            covariances -= matmul(factor[:count, candidates].T, factor[:count])
        lower, order, rank, _ = lapack.dpstrf(covariances[:, candidates], max_variance, lower=True)
        if not rank:  # Rounding error is all that remains.
            return None
        order = order[: min(rank, max_count - count)] - 1
        triangle = lower[: len(order), : len(order)]
        added = solve_triangular(triangle, covariances[order], lower=True, check_finite=False)
        remaining = residuals.mean() - np.cumsum(np.vecdot(added, added)) / len(points)
        added = added[: 1 + np.sum(remaining > max_variance)]
        factor[count : count + len(added)] = added
        residuals = np.maximum(residuals - np.einsum("mn,mn->n", added, added), 0.0)
        pivots = np.append(pivots, candidates[order[: len(added)]])
    return pivots


def _sample_candidates(residuals: Array, count: int) -> Index:
    """The largest residual is included, so that each block has a pivot above the mean."""
    cumulative = residuals.cumsum()
    drawn = cumulative.searchsorted((np.arange(count) + 0.5) / count * cumulative[-1])
    return np.union1d(drawn, residuals.argmax())
