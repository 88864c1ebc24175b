"""The point estimate of a manifold, around which its probabilistic model is built."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.curves.algorithm import MANIFOLDS, HastieStuetzle, Projection
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.manifold import FittedManifold
from bayesmanifold.curves.noise import WhitenedManifold
from bayesmanifold.curves.quadrature import TANGENT_SD, MixtureQuadrature
from bayesmanifold.curves.smoothers import DemmlerReinschBasis
from bayesmanifold.curves.weighted_rows import WeightedRows


@dataclass(frozen=True, eq=False)
class ReferenceManifold:
    """A fitted manifold, with a grid and a spline basis over it."""

    grid: Grid
    vertices: Array
    occupancy: Array  # the effective number of rows at each node
    basis: Array  # (n_nodes, n_modes); the next two are diagonal in it
    information: Array
    penalty: Array
    df: float
    smoothing_parameter: float  # the multiple of `penalty` that gives `df`
    residual_sd: float
    outliers: Index
    #: Each feature's noise sd over their geometric mean, or None if the noise is shared. The grid,
    #: the basis and the scalar noise levels refer to the features divided by these.
    noise_ratios: Array | None = None

    @classmethod
    def from_projection(
        cls, rows: WeightedRows, state: Projection, algorithm: HastieStuetzle, outliers: Index
    ) -> ReferenceManifold:
        grid = state.manifold.build_grid(algorithm.select_basis_size(state.df))
        total_weight, row_count = rows.weights.sum(), rows.subsample.effective_count
        nodes, weights = grid.find_corners(state.latent.clip(grid.low, grid.low + grid.span))
        counts = np.bincount(nodes.T.ravel(), (weights.T * rows.weights).ravel(), len(grid.nodes))
        occupancy = np.maximum(counts, 0) * row_count / total_weight
        modes = DemmlerReinschBasis.from_weights(grid, occupancy[:, None])
        # Each row loses one degree of freedom for each latent coordinate, and the fit uses `df`.
        observed_count = rows.column_weights.sum() / total_weight
        df_per_row = max(observed_count - len(grid.knots), observed_count / 10)
        residual_fraction = max(1 - state.df / row_count, 0.1)
        return cls(
            grid,
            state.manifold.vertices,
            occupancy,
            modes.splines @ modes.transform[0],
            modes.information[0],
            modes.penalty[0] / modes.penalty_scale,
            state.df,
            modes.find_smoothing_parameter(state.df) * modes.penalty_scale,
            float(np.sqrt(state.d2 / total_weight / df_per_row / residual_fraction)),
            outliers,
        )

    @classmethod
    def from_arrays(cls, arrays: Point, closed: bool) -> ReferenceManifold:
        """Invert `to_variables`."""
        grid = Grid(arrays["low"], arrays["span"], tuple(arrays["knots"].tolist()), closed)
        keys = "vertices", "occupancy", "mode_shapes", "information", "penalty"
        vertices, occupancy, basis, information, penalty = (arrays[key] for key in keys)
        df, smoothing, sd = (float(arrays[key]) for key in ("df", "stiffness", "residual_sd"))
        outliers = arrays["outliers"].astype(np.intp)
        return cls(
            grid,
            vertices,
            occupancy,
            basis,
            information,
            penalty,
            df,
            smoothing,
            sd,
            outliers,
            arrays.get("noise_ratios"),
        )

    def to_variables(self) -> dict[str, tuple[tuple[str, ...], Array | Index | float]]:
        """The keys and dimensions are part of the file format."""
        variables: dict[str, tuple[tuple[str, ...], Array | Index | float]] = {
            "vertices": (("vertex", "feature"), self.vertices),
            "low": (("component",), self.grid.low),
            "span": (("component",), self.grid.span),
            "knots": (("component",), np.array(self.grid.knots)),
            "occupancy": (("node",), self.occupancy),
            "mode_shapes": (("node", "mode"), self.basis),
            "information": (("mode",), self.information),
            "penalty": (("mode",), self.penalty),
            "df": ((), self.df),
            "stiffness": ((), self.smoothing_parameter),
            "residual_sd": ((), self.residual_sd),
            "outliers": (("outlier",), self.outliers),
        }
        if self.noise_ratios is not None:
            variables["noise_ratios"] = ("feature",), self.noise_ratios
        return variables

    @property
    def feature_scales(self) -> Array:
        """The factors from whitened features to the data's."""
        return np.ones(()) if self.noise_ratios is None else self.noise_ratios

    def build_manifold(self, vertices: Array) -> FittedManifold:
        build = MANIFOLDS[len(self.grid.knots)]
        whitened = build(vertices / self.feature_scales, self.grid, self.occupancy)
        ratios = self.noise_ratios
        return whitened if ratios is None else WhitenedManifold(whitened, ratios)

    def build_quadrature(self, offsets: Array | float, noise_sd: Array) -> MixtureQuadrature:
        centers, noise = (
            self.node_points + offsets,
            noise_sd if np.ndim(noise_sd) else float(noise_sd),
        )
        return MixtureQuadrature(centers, self.tangents, self.log_weights, noise)

    @cached_property
    def manifold(self) -> FittedManifold:
        return self.build_manifold(self.vertices)

    @cached_property
    def node_points(self) -> Array:
        return self.manifold.evaluate_points(self.grid.nodes)

    @cached_property
    def centered_points(self) -> Array:
        return self.node_points - np.average(self.node_points, axis=0, weights=self.occupancy)

    @cached_property
    def tangents(self) -> Array:
        return TANGENT_SD * self.grid.compute_differences(self.node_points)

    @cached_property
    def unit_tangents(self) -> Array:
        """Orthonormal at each node after whitening, (n_components, n_nodes, n_features)."""
        tangents = self.tangents / self.feature_scales
        return np.linalg.qr(tangents.transpose(1, 2, 0))[0].transpose(2, 0, 1)

    @cached_property
    def min_noise_sd(self) -> float:
        """The quadrature's error from curvature: no smaller noise can be resolved."""
        tangents = self.tangents / self.feature_scales
        terms = [self.grid.compute_differences(t)[axis] for axis, t in enumerate(tangents)]
        square = np.average(np.mean(np.sum(terms, axis=0) ** 2, axis=1), weights=self.occupancy)
        return float(np.sqrt(square) / 4 + 1e-6 * self.grid.span.max())

    @property
    def noise_sd(self) -> float:
        return max(self.residual_sd, 2 * self.min_noise_sd)

    @cached_property
    def log_weights(self) -> Array:
        """The nodes' log prior: a kernel density estimate, plus one uniform pseudo-count."""
        shape, row_count = np.array(self.grid.shape), self.occupancy.sum()
        bandwidths = shape * row_count ** (-1 / (2 + len(shape))) / 3
        mode = "wrap" if self.grid.closed else "reflect"
        counts = ndimage.gaussian_filter(self.occupancy.reshape(shape), bandwidths, mode=mode)
        counts = counts.ravel() + 1 / counts.size
        return np.log(counts / counts.sum())
