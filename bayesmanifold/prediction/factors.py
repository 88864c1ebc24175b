"""Noise that correlates across features: variance τ on the diagonal, plus ΛΛᵀ.

Each row diagonalizes ΛᵀΛ over its observed features once, which then serves every τ.
"""

from typing import NamedTuple

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Index


class RowFactors(NamedTuple):
    """The eigenvectors, (n, R, R), and eigenvalues, (n, R), of each row's ΛᵀΛ."""

    axes: Array
    eigenvalues: Array

    @classmethod
    def from_mask(cls, loadings: Array, observed: Array) -> RowFactors:
        xp, rank = get_backend(observed).xp, loadings.shape[1]
        masks = observed[:1] if (observed == observed[:1]).all() else observed
        eigenvalues, axes = xp.linalg.eigh(loadings.T * masks[:, None, :] @ loadings)
        return cls(
            xp.broadcast_to(axes, (len(observed), rank, rank)),
            xp.broadcast_to(xp.maximum(eigenvalues, 0), (len(observed), rank)),
        )

    def take(self, rows: Index | slice) -> RowFactors:
        return RowFactors(self.axes[rows], self.eigenvalues[rows])

    def project_residuals(self, loadings: Array, residuals: Array) -> Array:
        """Map residuals, (n, points, D) and zero where missing, to scores, (n, R, points)."""
        flat = residuals.reshape(-1, len(loadings)) @ loadings
        return (flat.reshape(*residuals.shape[:2], loadings.shape[1]) @ self.axes).mT

    def project_shared(
        self, loadings: Array, values: Array, observed: Array, means: Array
    ) -> Array:
        """Return the scores of each row's residuals about every one of `means`, (n, R, points)."""
        own = self.project_residuals(loadings, values[:, None])
        if (observed == observed[:1]).all():
            return own - (means @ (loadings * observed[0, :, None]) @ self.axes[0]).T
        weighted = (loadings @ self.axes).mT * observed[:, None, :]
        scores = weighted.reshape(-1, len(loadings)) @ -means.T
        scores = scores.reshape(*weighted.shape[:2], len(means))
        scores += own
        return scores

    def solve(self, scores: Array, variance: Array) -> tuple[Array, Array]:
        """Return the factors' gain in log density, (n, points), and their means along `axes`.

        `variance` is τ, of shape (n or 1, points or 1).
        """
        xp, eigenvalues = get_backend(scores).xp, self.eigenvalues[..., None]
        totals = variance[:, None, :] + eigenvalues
        means = scores / totals
        # Dividing first keeps the product far from overflow.
        totals /= 1 + eigenvalues
        log_determinant = xp.log(totals.prod(axis=1)) - totals.shape[1] * xp.log(variance)
        log_determinant += xp.log1p(eigenvalues).sum(axis=1)
        squares = xp.einsum("nrk,nrk->nk", scores, means)
        return (squares / variance - log_determinant) / 2, means

    def compute_covariances(self, variance: Array) -> Array:
        """Return the factors' posterior covariances, (n, R, R), for τ of shape (n or 1, 1)."""
        return self.axes * (variance / (variance + self.eigenvalues))[:, None, :] @ self.axes.mT
