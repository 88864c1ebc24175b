"""A polygonal line parameterized by arc length, with exact projection."""

from functools import cached_property

import numpy as np

from bayesmanifold.backend.linalg import Array, Index, Mask, map_blocks, split_rows
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.manifold import BLOCK_SIZE, mask_missing
from bayesmanifold.linear.estimation import compute_standard_signs

_CACHE_BLOCK_SIZE = 1 << 16
# Squared distances that agree to this relative tolerance are tied. The largest arc length wins.
_TIE_TOLERANCE = 1e-13


class Polyline:
    """A `Manifold` whose latent coordinate is the arc length from the first vertex."""

    def __init__(self, vertices: Array, closed: bool = False) -> None:
        self.vertices, self.closed = vertices, closed
        # Centering prevents cancellation in the expanded squared distances.
        self._center = vertices[len(vertices) // 2]
        self._points = (np.vstack([vertices, vertices[:1]]) if closed else vertices) - self._center
        self._edges = self._points[1:] - self._points[:-1]
        lengths = np.sqrt(np.vecdot(self._edges, self._edges))
        self._lengths = np.maximum(lengths, 1e-12 * lengths.max() + 1e-150)
        self._arcs = np.concatenate([[0], self._lengths.cumsum()])
        self.vertex_coordinates, self.span = self._arcs[: len(vertices), None], self._arcs[-1:]
        self.length = float(self._arcs[-1])

    def build_grid(self, basis_size: int) -> Grid:
        return Grid.from_bounds(np.zeros(1), self.span, basis_size, self.closed)

    def reparameterize(self, latent: Array, weights: Array, basis_size: int) -> tuple[Grid, Array]:
        if self.closed:
            return self.build_grid(basis_size), latent
        low, high = latent.min(axis=0), latent.max(axis=0)
        return Grid.from_bounds(low, np.maximum(high, low + 1e-9 * self.length), basis_size), latent

    def orient(self, latent: Array, origin: Array | None) -> tuple[Polyline, Array]:
        """Start a closed curve at `origin`, and an open one at the end nearer in arc length."""
        vertices, length = self.vertices, self.length
        start = None if origin is None else self.project_rows(origin[None])[0]
        if not self.closed:
            sign = compute_standard_signs((vertices[-1] - vertices[0])[:, None])[0]
            reverse = sign < 0 if start is None else start.item() > length / 2
            return (Polyline(vertices[::-1].copy()), length - latent) if reverse else (self, latent)
        axes = compute_spectrum(vertices, min(2, vertices.shape[1])).axes
        x, y = (self._points[:-1] @ (axes * compute_standard_signs(axes))).T[[0, -1]]
        direction = -1 if x @ (np.roll(y, -1) - np.roll(y, 1)) < 0 else 1
        start = self.project_rows(vertices[[x.argmin()]])[0] if start is None else start
        arcs = (self._arcs[:-1] - start[0]) % length
        # A vertex that coincides with the start is dropped.
        kept = np.flatnonzero(np.abs(arcs / length - 0.5) < 0.5 - 1e-7)
        kept = kept[np.argsort(direction * arcs[kept])]
        oriented = Polyline(np.vstack([self.evaluate_points(start), vertices[kept]]), closed=True)
        return oriented, direction * (latent - start) % length

    def subtract_coordinates(self, latent: Array, origins: Array) -> Array:
        half = self.length / 2
        return (latent - origins + half) % self.length - half if self.closed else latent - origins

    def compute_overshoot(self, latent: Array) -> Array | float:
        """Extrapolation is trusted for half the curve's length past each end."""
        return np.maximum(np.abs(latent[:, 0] - self.length / 2) - self.length, 0)

    def evaluate_points(self, latent: Array) -> Array:
        arcs = latent[:, 0] % self.length if self.closed else latent[:, 0]
        segment = self._arcs[1:-1].searchsorted(arcs)
        fractions = (arcs - self._arcs[segment]) / self._lengths[segment]
        return self._points[segment] + fractions[:, None] * self._edges[segment] + self._center

    def project_rows(self, values: Array) -> tuple[Array, Array]:
        arcs, squares = np.empty((2, len(values)))

        def store_block(rows: slice) -> None:
            arcs[rows], squares[rows] = self._project_block(values[rows])

        list(map_blocks(store_block, split_rows(len(values), values.shape[1], BLOCK_SIZE)))
        return arcs[:, None], np.maximum(squares, 0, out=squares)

    def _project_block(self, values: Array) -> tuple[Array, Array]:
        augmented = np.ones((len(values), values.shape[1] + 1))
        centered = np.subtract(values, self._center, out=augmented[:, :-1])
        arcs, squares, is_exact = self._search_locally(augmented, np.vecdot(centered, centered))
        pending = np.flatnonzero(~is_exact)
        for block in split_rows(len(pending), len(self._edges), _CACHE_BLOCK_SIZE):
            indices = pending[block]
            arcs[indices], squares[indices] = self._search_exhaustively(centered[indices])
        margin = 1e-9 * self.length
        if self.closed:
            return np.where((arcs < 0) | (arcs > self.length - margin), 0, arcs), squares
        for end, rows in ((0, arcs < margin), (-1, arcs > self.length - margin)):
            residuals, observed = mask_missing(centered[rows] - self._points[end])
            tangent = self._edges[end] / self._lengths[end]
            scores, observed_norm = residuals @ tangent, observed @ tangent**2
            # The floor bounds the extrapolation of a row that lacks the tangent's main features.
            shifts = scores / np.maximum(observed_norm, 0.25)
            arcs[rows] = self._arcs[end] + shifts
            squares[rows] -= shifts * (2 * scores - shifts * observed_norm)
        return arcs, squares

    @cached_property
    def _vertex_index(self) -> tuple[Index, Array, Array, Array]:
        """By vertex: neighbors, segment lengths, slack, and the linear map to a distance bound."""
        count = len(self.vertices)
        points, neighbors = self._points[:count], np.arange(count) + np.c_[-1:2]
        neighbors = neighbors % count if self.closed else neighbors.clip(0, count - 1)
        cyclic = self._lengths if self.closed else np.append(self._lengths, 1e-150)
        lengths = np.array([np.roll(cyclic, 1), cyclic])
        # The squared distance to a segment is at least that to its nearer end, minus this.
        slack = lengths.max(axis=0) ** 2 / 4
        bound_matrix = np.vstack([-2 * points.T, np.vecdot(points, points) - slack])
        return neighbors, lengths, slack, bound_matrix

    def _search_locally(self, augmented: Array, norms: Array) -> tuple[Array, Array, Mask]:
        """Project on the two segments at the best vertex, and flag where that is provably exact."""
        neighbors, lengths, slack, bound_matrix = self._vertex_index
        nearest = np.empty((3, len(augmented)), np.intp)
        squares, second_bound = np.empty(nearest.shape), np.empty(len(augmented))
        for rows in split_rows(len(augmented), len(slack), _CACHE_BLOCK_SIZE):
            bounds = augmented[rows] @ bound_matrix
            row_starts = np.arange(0, bounds.size, len(slack))
            nearest[:, rows] = candidates = neighbors.take(bounds.argmin(axis=1), axis=1)
            squares[:, rows] = bounds.take(candidates + row_starts)
            bounds.put(candidates[1] + row_starts, np.inf)
            second_bound[rows] = bounds.take(bounds.argmin(axis=1) + row_starts)
        squares += slack.take(nearest)
        lengths = lengths.take(nearest[1], axis=1)
        scores = (squares[1] - squares[::2] + lengths**2) / (2 * lengths)
        shifts = np.minimum(np.maximum(scores, 0), lengths)
        gains = shifts * (2 * scores - shifts)
        minimum = squares[1] - np.maximum(*gains)
        arcs = self._arcs.take(nearest[1]) + np.where(gains[0] > gains[1], -shifts[0], shifts[1])
        tolerance = _TIE_TOLERANCE * (norms + self.length**2)
        is_untied = (np.abs(gains[0] - gains[1]) > tolerance) | (shifts[0] == 0)
        is_exact = (second_bound > minimum + tolerance) & is_untied
        return arcs % self.length if self.closed else arcs, minimum + norms, is_exact

    def _search_exhaustively(self, centered: Array) -> tuple[Array, Array]:
        centered, observed = mask_missing(centered)
        starts, tangents = self._points[:-1], self._edges / self._lengths[:, None]
        scores = centered @ tangents.T - observed @ (starts * tangents).T
        observed_norms = observed @ (tangents**2).T
        shifts = np.minimum(np.maximum(scores / (observed_norms + 1e-30), 0), self._lengths)
        squares = observed @ (starts**2).T - 2 * centered @ starts.T
        squares -= shifts * (2 * scores - shifts * observed_norms)
        norms, minimum = np.vecdot(centered, centered), squares.min(axis=1)
        is_tied = squares <= (minimum + _TIE_TOLERANCE * (norms + self.length**2))[:, None]
        segment = len(starts) - 1 - is_tied[:, ::-1].argmax(axis=1)
        return self._arcs[segment] + shifts[np.arange(len(centered)), segment], minimum + norms
