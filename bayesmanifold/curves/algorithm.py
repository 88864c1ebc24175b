"""Hastie and Stuetzle's algorithm: alternate a smoothing step and a projection step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.curves.grid import BASIS_SIZES, Grid
from bayesmanifold.curves.manifold import Manifold
from bayesmanifold.curves.mesh import TriangleMesh
from bayesmanifold.curves.polyline import Polyline
from bayesmanifold.curves.smoothers import SMOOTHERS, RegularizationPath
from bayesmanifold.curves.weighted_rows import WeightedRows

# Projection correlates the rows' coordinates with the fit's errors, so AIC's 2 is too small.
DF_PENALTY = 4.0
# One iteration multiplies a perturbation of wavenumber k by k²s² times the smoother's gain, for
# residuals of standard deviation s. With this many s of length for each degree of freedom every
# perturbation decays, even one that has itself reduced the residuals.
_MIN_RESIDUAL_SDS_PER_DF = 5.2
#: D² below this fraction of the total sum of squares counts as zero.
NEGLIGIBLE_FRACTION = 1e-5
# As rows alternate between segments, D² can oscillate indefinitely by many times `tol`.
_OSCILLATION_WINDOW, _MAX_OSCILLATION = 4, 200

#: By the number of components: a constructor from the points at a grid's nodes, and their weights.
MANIFOLDS: dict[int, Callable[[Array, Grid, Array], Manifold]] = {
    1: lambda vertices, grid, _: Polyline(vertices, grid.closed),
    2: TriangleMesh,
}


@dataclass(frozen=True, eq=False)
class Projection:
    """One iterate: a manifold of `df` degrees of freedom, with the rows projected on it."""

    manifold: Manifold
    df: float
    latent: Array
    squared_distances: Array
    d2: float  # their weighted sum
    residual_variances: Array  # along the residuals' principal axes, in decreasing order
    converged: bool = False

    @classmethod
    def from_manifold(cls, rows: WeightedRows, manifold: Manifold, df: float) -> Projection:
        latent, squares = manifold.project_rows(rows.values)
        indices, weights = rows.subsample.indices, rows.subsample.weights
        residuals = rows.values[indices] - manifold.evaluate_points(latent[indices])
        residuals[np.isnan(residuals)] = 0
        residuals *= np.sqrt(weights / weights.sum())[:, None]
        wide = residuals if len(residuals) < residuals.shape[1] else residuals.T
        variances = np.linalg.eigvalsh(wide @ wide.T)[::-1]
        # The normals rotate along the manifold, which distributes their variance over more axes.
        codimension = max(residuals.shape[1] - latent.shape[1], 1)
        variances[0] = max(variances[0], variances.sum() / codimension, 1e-300)
        d2 = float(rows.weights @ squares)
        return cls(manifold, df, latent, squares, d2, variances[:codimension])


@dataclass(frozen=True)
class HastieStuetzle:
    """The algorithm and its settings. If `df` is None, each iteration selects it."""

    n_components: int
    closed: bool
    smoother: str
    df: float | None
    tol: float

    @property
    def min_df(self) -> int:
        """The degrees of freedom of a line, an ellipse or a plane."""
        return 1 + self.n_components + self.closed

    def select_basis_size(self, df: float) -> int:
        sizes = BASIS_SIZES[self.n_components]
        return next((size for size in sizes if size >= 2 * (self.df or df) + 6), sizes[-1])

    def iterate(self, rows: WeightedRows, manifold: Manifold, df: float) -> Iterator[Projection]:
        """Yield the initial projection and each later one, until D² converges."""
        yield (state := Projection.from_manifold(rows, manifold, df))
        d2_history = [state.d2]
        basis_size, negligible = 0, NEGLIGIBLE_FRACTION * rows.sum_of_squares
        while not state.converged:
            basis_size = max(basis_size, self.select_basis_size(state.df))
            grid, latent = state.manifold.reparameterize(state.latent, rows.weights, basis_size)
            residual_sd = np.sqrt(state.residual_variances[0])
            max_df = float(np.prod(1 + grid.span / (_MIN_RESIDUAL_SDS_PER_DF * residual_sd)))
            state = Projection.from_manifold(rows, *self.smooth_rows(rows, grid, latent, max_df))
            d2_history.append(state.d2)
            changes = np.diff(d2_history[-1 - _OSCILLATION_WINDOW :]) / (state.d2 + negligible)
            variation = np.abs(changes).sum() if len(changes) == _OSCILLATION_WINDOW else np.inf
            oscillates = 2 * abs(changes.sum()) < variation < _MAX_OSCILLATION * self.tol
            repeats = np.abs(changes[::-1].cumsum()).min() < self.tol
            yield (state := replace(state, converged=bool(repeats or oscillates)))

    def smooth_rows(
        self, rows: WeightedRows, grid: Grid, latent: Array, max_df: float
    ) -> tuple[Manifold, float]:
        """Return the smoothed manifold and its df, which is at most `max_df` if selected here."""
        weights, sums = rows.compute_binned_sums(grid, latent)
        path = SMOOTHERS[self.smoother](grid, weights, sums)
        indices = np.arange(len(path.df))
        index = float(np.interp(self.df or max_df, path.df, indices))
        if not self.df:
            index = min(_minimize_aicc(path, rows, grid), index)
        vertices = path.evaluate_fit(index) + rows.mean
        manifold = MANIFOLDS[self.n_components](vertices, grid, weights.mean(axis=1))
        return manifold, float(np.interp(index, indices, path.df))


def _minimize_aicc(path: RegularizationPath, rows: WeightedRows, grid: Grid) -> float:
    """Return the best index on `path`: a fractional one, so that the iteration can converge."""
    # Linear binning adds about this much to the residual sum of squares.
    binning_error = rows.column_weights.mean() * np.sum(grid.step**2) / 6
    rss = rows.sum_of_squares - path.explained_squares
    rss = np.maximum(rss - min(binning_error, 0.9 * rss.min()), 1e-12 * rows.sum_of_squares)
    residual_df = np.maximum(rows.subsample.effective_count - path.df - 2, 1e-3)
    aicc = np.log(rss) + DF_PENALTY * (path.df + 1) / residual_df
    if (best := int(aicc.argmin())) in (0, len(aicc) - 1):
        return best
    before, minimum, after = aicc[best - 1 : best + 2]
    return best + (before - after) / (2 * (before + after - 2 * minimum) + 1e-12)
