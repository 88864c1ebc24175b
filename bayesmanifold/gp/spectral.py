"""The exact GP likelihood with a noise level for each column.

In the eigenbasis of the noiseless covariance K, every column's K + noise_sd² I is diagonal.
"""

import numpy as np

from bayesmanifold.backend.arrays import PADDING_INDEX, get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array, Index


class SpectralFactorization:
    """`Factorization` for a `noise_sd` of shape (D,). `values` has NaN where missing.

    Attributes
    ----------
    eigenvectors
        K's over the R rows with an observed entry, and zero in the others, (N, R).
    precisions
        The inverse eigenvalues of each column's covariance, (D, R).
    missing_rows
        Those of the R rows that each incomplete column misses, by the column's index.
    weights
        Each column's inverse covariance times its values, zero in the missing entries, (N, D).
    """

    def __init__(
        self, lower: Array, noise_sd: Array, values: Array, *, with_gradient: bool = False
    ) -> None:
        backend = self._backend = get_backend(lower)
        xp, matmul, missing = backend.xp, backend.matmul, np.isnan(values)
        is_counted = ~missing.all(axis=1)
        # Dropping a row with no observed entry is cheaper than projecting it out of each column.
        eigenvalues, axes = backend.decompose_semidefinite(lower[np.ix_(is_counted, is_counted)])
        zeros = xp.zeros((len(values), len(axes)))
        self.eigenvectors = backend.set_at(zeros, np.flatnonzero(is_counted), axes)
        is_projected = missing & is_counted[:, None]
        self.noise_sd, self.precisions = noise_sd, 1 / (eigenvalues + noise_sd[:, None] ** 2)
        columns = np.flatnonzero(is_projected.any(axis=0))
        self.missing_rows = {
            int(column): np.flatnonzero(is_projected[:, column]) for column in columns
        }

        def project_out(state: list[Array], rows: Index, column: Index) -> tuple[list[Array], None]:
            rotated, total, traces, correction = state
            directions, log_determinant = self.compute_lost_precision(rows, column[0])
            weights = backend.take(rotated, column) / backend.take(self.precisions, column)
            change = matmul(matmul(weights, directions.T), directions)
            traces = backend.add_at(traces, column, -xp.sum(directions**2))
            if with_gradient:
                correction = backend.compute_lower_gram(directions.T, total=correction)
            rotated = backend.add_at(rotated, column, -change)
            return [rotated, total + log_determinant, traces, correction], None

        rotated = matmul(np.where(missing, 0.0, values).T, self.eigenvectors) * self.precisions
        constant = (xp.log(self.precisions).sum() - np.sum(~missing) * LOG_2PI) / 2
        correction = xp.zeros(axes.shape if with_gradient else 0).T
        state = [rotated, constant, self.precisions.sum(axis=1), correction]
        for batch in backend.batch_indices([*self.missing_rows.values()], [*columns[:, None]]):
            state, _ = backend.scan(project_out, state, *batch)
        rotated, total, self._traces, self._correction = state
        self.log_likelihood: float = total - xp.sum(rotated**2 / self.precisions) / 2
        self.weights = matmul(self.eigenvectors, rotated.T)

    def compute_lost_precision(self, rows: Index, column: int) -> tuple[Array, Array]:
        """Return a factor of what missing `rows` subtract from a column's inverse covariance.

        It is (len(rows), R), in the eigenbasis. The change in the log normalizer comes second.
        """
        backend, scales = self._backend, self.precisions[column] ** 0.5
        directions = backend.take(self.eigenvectors, rows) * scales
        gram = backend.compute_lower_gram(directions)
        factor = backend.compute_inverse_cholesky(
            backend.add_to_diagonal(gram, rows == PADDING_INDEX)
        )
        return backend.matmul(factor, directions) * scales, backend.xp.log(factor.diagonal()).sum()

    def compute_gradients(self) -> tuple[Array, Array]:
        """Return the gradients in K's lower triangle and in `noise_sd`. Needs `with_gradient`."""
        backend, axes = self._backend, self.eigenvectors
        gradient = backend.compute_lower_gram(axes * self.precisions.sum(axis=0) ** 0.5, -1.0)
        if self.missing_rows:
            correction = backend.matmul(axes, backend.symmetrize_lower(self._correction))
            gradient += backend.xp.tril(backend.matmul(correction, axes.T))
        gradient = backend.compute_lower_gram(self.weights, total=gradient)
        # An entry below the diagonal stands for its mirror image too.
        gradient = backend.add_to_diagonal(gradient, -gradient.diagonal() / 2)
        return gradient, self.noise_sd * ((self.weights**2).sum(axis=0) - self._traces)
