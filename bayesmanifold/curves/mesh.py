"""A triangulated surface over a rectangular grid, with local projection."""

import numpy as np
from scipy import ndimage

from bayesmanifold.backend.linalg import Array, map_blocks, split_rows
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.manifold import BLOCK_SIZE, mask_missing
from bayesmanifold.linear.estimation import compute_principal_rotation, compute_standard_signs

# In cyclic order. A node and two consecutive neighbors form a triangle.
_NEIGHBOR_OFFSETS = np.array([[1, 0], [1, 1], [0, 1], [-1, 0], [-1, -1], [0, -1]])


class TriangleMesh:
    """A `Manifold` whose latent coordinates are those of `grid`.

    Rows project only near nodes of positive `occupancy`: elsewhere the surface is extrapolated,
    and may intersect other rows.
    """

    def __init__(self, vertices: Array, grid: Grid, occupancy: Array) -> None:
        self.vertices, self.vertex_coordinates, self.span = vertices, grid.nodes, grid.span
        self._grid, self._occupancy = grid, occupancy * (occupancy > 1e-9 * occupancy.max())
        self._center = vertices[occupancy.argmax()]
        self._points = vertices - self._center
        is_occupied = self._occupancy.reshape(grid.shape) > 0
        self._support = np.flatnonzero(ndimage.binary_dilation(is_occupied, np.ones((3, 3)), 2))

    def build_grid(self, basis_size: int) -> Grid:
        return self._grid

    def reparameterize(self, latent: Array, weights: Array, basis_size: int) -> tuple[Grid, Array]:
        """Map the coordinates linearly to be isometric on average, and on principal axes."""
        mass = self._occupancy / self._occupancy.sum()
        tangents = self._grid.compute_differences(self._points) / self._grid.step[:, None, None]
        eigenvalues, axes = np.linalg.eigh(np.einsum("g,agd,bgd->ab", mass, tangents, tangents))
        metric_root = axes * np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[-1]))
        latent = (latent - weights @ latent / weights.sum()) @ metric_root
        rotation = compute_principal_rotation(latent * np.sqrt(weights[:, None]))
        nodes = (self._grid.nodes - mass @ self._grid.nodes) @ metric_root @ rotation
        latent = latent @ (rotation * compute_standard_signs(self._points.T * mass @ nodes))
        # The margin lets the surface extend toward rows outside its boundary.
        low, high, margin = latent.min(axis=0), latent.max(axis=0), np.ptp(latent, axis=0) / 30
        return Grid.from_bounds(low - margin, high + margin, basis_size), latent

    def orient(self, latent: Array, origin: Array | None) -> tuple[TriangleMesh, Array]:
        return self, latent  # `reparameterize` has oriented it

    def subtract_coordinates(self, latent: Array, origins: Array) -> Array:
        return latent - origins

    def compute_overshoot(self, latent: Array) -> Array | float:
        return 0.0  # projections stay inside the grid

    def evaluate_points(self, latent: Array) -> Array:
        shape, points = np.array(self._grid.shape), self._points
        scaled = (latent - self._grid.low) / self._grid.step
        corner = np.floor(scaled).clip(0, shape - 2).astype(np.intp)
        fractions, first = scaled - corner, corner @ [shape[1], 1]
        middle = points[first + np.where(fractions[:, 0] > fractions[:, 1], shape[1], 1)]
        smaller, larger = np.sort(fractions, axis=1).T[..., None]
        diagonal = (1 - larger) * points[first] + smaller * points[first + shape[1] + 1]
        return diagonal + (larger - smaller) * middle + self._center

    def project_rows(self, values: Array) -> tuple[Array, Array]:
        """Project each row on the triangles incident to its nearest vertex."""
        blocks = split_rows(len(values), len(self._support) + 6 * values.shape[1], BLOCK_SIZE)
        results = map_blocks(lambda rows: self._project_block(values[rows] - self._center), blocks)
        latent, squares = map(np.concatenate, zip(*results, strict=True))
        return latent, np.maximum(squares, 0)

    def _project_block(self, centered: Array) -> tuple[Array, Array]:
        centered, observed = mask_missing(centered)
        points, support, shape = self._points, self._points[self._support], self._grid.shape
        distances = observed @ (support**2).T - 2 * centered @ support.T
        nearest = self._support[distances.argmin(axis=1)]
        node = np.column_stack(np.unravel_index(nearest, shape))
        # Neighbors outside the grid are clipped to its boundary.
        neighbors = (node[:, None] + _NEIGHBOR_OFFSETS).clip(0, np.array(shape) - 1)
        residuals, steps = (centered - points[nearest]) * observed, neighbors - node[:, None]
        edges = (points[neighbors @ [shape[1], 1]] - points[nearest, None]) * observed[:, None]

        scores, norms = np.matvec(edges, residuals), np.vecdot(edges, edges) + 1e-300
        fractions = (scores / norms).clip(0, 1)
        next_scores, next_norms = np.roll(scores, -1, axis=1), np.roll(norms, -1, axis=1)
        cross = np.vecdot(edges, np.roll(edges, -1, axis=1))
        determinant = norms * next_norms - cross**2
        determinant[determinant <= 1e-9 * norms * next_norms] = np.inf
        # Barycentric coordinates of the projection on each triangle's plane.
        u = (scores * next_norms - next_scores * cross) / determinant
        v = (next_scores * norms - scores * cross) / determinant
        is_inside = (u >= 0) & (v >= 0) & (u + v <= 1)
        edge_gains = fractions * (2 * scores - fractions * norms)
        gains = np.hstack([edge_gains, is_inside * (u * scores + v * next_scores)])
        face_shifts = u[..., None] * steps + v[..., None] * np.roll(steps, -1, axis=1)
        shifts = np.hstack([fractions[..., None] * steps, face_shifts * is_inside[..., None]])
        best = np.arange(len(centered)), gains.argmax(axis=1)
        latent = self._grid.low + self._grid.step * (node + shifts[best])
        return latent, np.vecdot(residuals, residuals) - gains[best]
