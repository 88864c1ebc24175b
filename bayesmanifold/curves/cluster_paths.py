"""A short path through cluster centers: an initial curve that can follow a spiral."""

from collections.abc import Iterator

import numpy as np

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.latent.embeddings import compute_squared_distances, iterate_farthest_rows

_KMEANS_ITERATIONS = 3


def iterate_farthest_points(centered: Array) -> Iterator[int]:
    """Yield row indices in farthest-first order, penalizing isolated rows."""
    squares = compute_squared_distances(centered)
    np.fill_diagonal(squares, np.inf)
    # Otherwise outliers would be selected first.
    isolation = 0.9 * squares.min(axis=1)
    np.fill_diagonal(squares, -np.inf)
    return iterate_farthest_rows(
        squares.__getitem__, int(np.vecdot(centered, centered).argmin()), isolation
    )


def compute_cluster_centers(centered: Array, weights: Array, seeds: list[int]) -> Array:
    """Run a few k-means iterations, in less time than scikit-learn's needs to start."""
    centers = centered[seeds]
    for _ in range(_KMEANS_ITERATIONS):
        nearest = (np.vecdot(centers, centers) / 2 - centered @ centers.T).argmin(axis=1)
        membership = np.zeros((len(centers), len(centered)))
        membership[nearest, np.arange(len(centered))] = weights
        sizes = membership.sum(axis=1)
        centers = (membership @ centered)[sizes > 0] / sizes[sizes > 0, None]
    return centers


def find_short_path(points: Array, closed: bool) -> Index:
    """Return a short Hamiltonian path or cycle, by greedy edge selection and 2-opt."""
    distances = np.sqrt(compute_squared_distances(points))
    tour = _build_greedy_path(distances)
    if not closed:
        # A dummy vertex at distance zero from all others reduces the path problem to a tour.
        distances, tour = np.pad(distances, (0, 1)), np.append(tour, len(points))
    while True:
        cycle = np.append(tour, tour[0])
        ordered = distances[cycle][:, cycle]
        edges = ordered.diagonal(1)
        savings = np.triu(edges + edges[:, None] - ordered[:-1, :-1] - ordered[1:, 1:], 2)
        first, last = divmod(int(savings.argmax()), len(tour))
        if savings[first, last] <= 1e-9 * edges.sum():
            return tour if closed else np.roll(tour, -tour.argmax())[1:]
        tour[first + 1 : last + 1] = tour[last:first:-1].copy()


def _build_greedy_path(distances: Array) -> Index:
    """Join the nearest endpoints of different fragments, until one fragment remains."""
    fragments = {point: [point] for point in range(len(distances))}
    pairs = np.column_stack(np.divmod(distances.argsort(axis=None), len(distances)))
    for head, tail in zip(*pairs[pairs[:, 0] < pairs[:, 1]].T.tolist(), strict=True):
        if head in fragments and tail in fragments and fragments[head] is not fragments[tail]:
            front, back = fragments.pop(head), fragments.pop(tail)
            path = front[:: 1 if front[-1] == head else -1] + back[:: 1 if back[0] == tail else -1]
            fragments[path[0]] = fragments[path[-1]] = path
    return np.array(next(iter(fragments.values())))
