"""Each row's predictive distribution given the other rows of an exact GP.

Leaving a row out is a rank-one change to the covariance's inverse, so one factorization serves all.
"""

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.gp.exact import ExactMarginalLikelihood
from bayesmanifold.gp.kernels import Kernel

_BLOCK_ENTRIES = 1 << 16


class LeaveOneOut:
    """The leave-one-out residuals, (N, D), and their uses. Approximate with missing values."""

    def __init__(
        self, columns: ExactMarginalLikelihood, kernel: Kernel, latent: Array, noise_sd: Array
    ) -> None:
        factorization = columns.factorize(kernel.compute_lower_triangle(latent), noise_sd)
        self.columns, self.kernel, self.latent = columns, kernel, latent
        self.noise_variance, self.weights = float(noise_sd**2), factorization.weights
        backend = self._backend = get_backend(self.weights)
        lower = backend.invert_from_cholesky(factorization.whitener)
        self.precision, self._diagonal = backend.symmetrize_lower(lower).T, lower.diagonal().copy()
        self.residuals = self.weights / self._diagonal[:, None]
        self._entry_counts = columns.observed.mean(axis=1) * columns.n_columns
        #: The effective number of parameters for each column.
        self.effective_df = len(latent) - self.noise_variance * float(
            self._diagonal.sum(dtype=float)
        )

    def compute_information(self) -> Array:
        """Return each row's Fisher information about its latent coordinates, (N, Q, Q)."""
        (row_count, rank), backend = self.latent.shape, self._backend

        def process_block(rows: slice) -> Array:
            derivatives = self.kernel.compute_derivatives(self.latent[rows], self.latent)
            leverage = backend.xp.einsum("qnm,nm->nq", derivatives, self.precision[rows])
            leverage = leverage.astype(float)[:, :, None]
            jacobian = backend.matmul(derivatives.reshape(-1, row_count), self.weights).astype(
                float
            )
            jacobian = jacobian.reshape(rank, len(leverage), -1).transpose(1, 0, 2)
            jacobian -= leverage * self.residuals[rows, None, :]
            jacobian *= self.columns.observed[rows, None, :]
            information = self._diagonal[rows, None, None] * (jacobian @ jacobian.mT)
            return information + 2 * self._entry_counts[rows, None, None] * leverage * leverage.mT

        blocks = backend.split_rows(row_count, row_count * rank, 4 * _BLOCK_ENTRIES)
        return np.concatenate([np.asarray(process_block(rows)) for rows in blocks])

    def find_best_locations(self) -> tuple[Index, Array]:
        """For each row, return the row at whose latent point it is likeliest, and the gain."""
        backend, noise, diagonal = self._backend, self.noise_variance, self._diagonal
        xp, count = backend.xp, len(diagonal)
        if self.columns.missing_patterns:
            means = backend.matmul(self.kernel(self.latent, self.latent), self.weights)
        else:
            means = (xp.asarray(self.columns.values, diagonal.dtype) - noise * self.weights).copy()
        residual_squares = xp.vecdot(self.residuals, self.residuals)
        current_costs = residual_squares * diagonal - self._entry_counts * xp.log(diagonal)
        targets, costs = np.empty(count, np.intp), np.empty(count)
        for rows in backend.split_rows(count, count, max(_BLOCK_ENTRIES, 64 * count)):
            influences = -noise * self.precision[rows]
            variances = noise * (2 - noise * diagonal) + influences**2 / diagonal[rows, None]
            terms = self.residuals[rows], means, influences, variances
            cost = compute_location_costs(self.columns, rows, *terms)
            cost = backend.set_at(cost, (np.arange(len(cost)), np.arange(count)[rows]), np.inf)
            targets[rows], costs[rows] = cost.argmin(axis=1), cost.min(axis=1)
        return targets, (np.asarray(current_costs) - costs) / 2


def compute_location_costs(
    columns: ExactMarginalLikelihood,
    rows: Index | slice,
    residuals: Array,
    means: Array,
    influences: Array,
    variances: Array,
) -> Array:
    """Return -2 times the log density of each of R `rows` at each of P points, up to a constant.

    `means`, (P, D), are the predictions from all rows. Leaving a row out takes its leave-one-out
    `residuals`, (R, D), off them in proportion to its `influences`, (R, P).
    """
    xp, matmul = get_backend(means).xp, get_backend(means).matmul
    values, observed = (a[rows].astype(means.dtype) for a in (columns.values, columns.observed))
    errors = xp.vecdot(values, values)[:, None] - 2 * matmul(values, means.T)
    errors += matmul(observed, means.T**2) if columns.missing_patterns else xp.vecdot(means, means)
    products = xp.vecdot(values, residuals)[:, None] - matmul(residuals, means.T)
    errors += influences * (2 * products + influences * xp.vecdot(residuals, residuals)[:, None])
    entry_counts = observed.mean(axis=1, keepdims=True) * columns.n_columns
    return errors / variances + entry_counts * xp.log(variances)
