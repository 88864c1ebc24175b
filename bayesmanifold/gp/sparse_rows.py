"""Each row's Fisher information and best candidate location, under a GP with inducing points."""

from collections.abc import Sequence

import numpy as np

from bayesmanifold.backend.linalg import (
    Array,
    Index,
    map_blocks,
    matmul,
    multiply_lower,
    split_rows,
)
from bayesmanifold.gp.collapsed import GroupedColumns
from bayesmanifold.gp.inducing_posterior import InducingPosterior
from bayesmanifold.gp.kernels import Kernel

_BLOCK_ENTRIES = 1 << 18
_MAX_CANDIDATES = 2000


class SparseRows:
    """`LeaveOneOut` for a GP posterior on which no single row has much influence."""

    def __init__(
        self,
        columns: GroupedColumns,
        bound: InducingPosterior,
        kernel: Kernel,
        latent: Array,
        inducing: Array,
    ) -> None:
        self.columns, self.bound, self.kernel = columns, bound, kernel
        self.latent, self.inducing = latent, inducing
        self.effective_df = bound.effective_df
        self.weights = bound.kernel_weights

    def compute_information(self) -> Array:
        """Return each row's Fisher information about its latent coordinates, (N, Q, Q)."""
        (row_count, rank), columns = self.latent.shape, self.columns
        weights = self.weights / np.sqrt(self.bound.noise_variance)

        def process_block(rows: slice) -> Array:
            derivatives = self.kernel.compute_derivatives(self.latent[rows], self.inducing)
            jacobian = matmul(derivatives.reshape(-1, len(self.inducing)), weights)
            jacobian = jacobian.reshape(rank, -1, columns.n_columns).transpose(1, 0, 2)
            if columns.missing_patterns:
                jacobian *= columns.observed[rows, None, :]
            return jacobian @ jacobian.mT

        blocks = split_rows(row_count, rank * max(self.weights.shape), _BLOCK_ENTRIES)
        return np.concatenate(list(map_blocks(process_block, blocks)))

    def predict_moments(self, points: Array) -> tuple[Array, Array]:
        """Return the GP posterior's means, (n, D), and its variance averaged over columns, (n,)."""
        bound = self.bound
        covariance = np.einsum(
            "g,gab->ab", bound.group_sizes / bound.group_sizes.sum(), bound.covariances
        )
        whitened = multiply_lower(bound.statistics.whitener, self.kernel(points, self.inducing))
        explained = np.vecdot(matmul(whitened, np.eye(len(covariance)) - covariance), whitened)
        return matmul(whitened, bound.weights), self.kernel.compute_diagonal(points)[0] - explained


class CandidateSearch:
    """Compares candidate locations over several outputs, each in units of its `noise_sd`."""

    def __init__(self, outputs: Sequence[SparseRows]) -> None:
        self.outputs, self.column_counts = outputs, [output.columns.n_columns for output in outputs]
        variances = [output.bound.noise_variance for output in outputs]
        self.noise_sd = np.sqrt(
            np.hstack([*map(np.full, self.column_counts, variances, strict=True)])
        )

    def _predict_moments(self, points: Array) -> tuple[Array, Array]:
        means, variances = zip(
            *(output.predict_moments(points) for output in self.outputs), strict=True
        )
        by_column = np.repeat(np.transpose(variances), self.column_counts, axis=1)
        return np.hstack(means) / self.noise_sd, by_column / self.noise_sd**2

    def select_candidates(self, centered: Array, candidates: Array) -> tuple[Index, Array]:
        """Return each row's candidate with the lowest expected squared error, and that error."""
        means, variances = self._predict_moments(candidates)
        squares = means**2 + variances
        # Single precision ranks the candidates, and the best one's error is then computed in full.
        dtype: np.dtype = np.dtype(np.float32)
        complete_terms = np.column_stack([-2 * means, squares.sum(axis=1)]).astype(dtype)
        incomplete_terms = np.hstack([-2 * means, squares]).astype(dtype)

        def process_block(rows: slice) -> tuple[Index, Array]:
            values = centered[rows] / self.noise_sd
            values[missing := np.isnan(values)] = 0.0
            observed = ~missing if (is_incomplete := missing.any()) else ~missing[:, :1]
            terms: Array = incomplete_terms if is_incomplete else complete_terms
            best = matmul(np.hstack([values, observed], dtype=dtype), terms.T).argmin(axis=1)
            return best, np.sum(((values - means[best]) ** 2 + variances[best]) * observed, axis=1)

        results = map_blocks(process_block, split_rows(len(centered), len(means), _BLOCK_ENTRIES))
        indices, costs = map(np.concatenate, zip(*results, strict=True))
        return indices, costs

    def find_best_locations(self, centered: Array) -> tuple[Index, Array]:
        """For each row, return the row at whose latent point it is likeliest, and the gain."""
        latent, inducing = self.outputs[0].latent, self.outputs[0].inducing
        candidate_rows = np.unique(np.linspace(0, len(latent) - 1, _MAX_CANDIDATES).astype(np.intp))
        indices, best_costs = self.select_candidates(centered, latent[candidate_rows])

        def compute_costs(rows: slice) -> Array:
            mean, variance = self._predict_moments(latent[rows])
            return np.nansum((centered[rows] / self.noise_sd - mean) ** 2 + variance, axis=1)

        blocks = split_rows(len(latent), 1, max(1024, _BLOCK_ENTRIES // len(inducing)))
        current_costs = np.concatenate(list(map_blocks(compute_costs, blocks)))
        return candidate_rows[indices], (current_costs - best_costs) / 2
