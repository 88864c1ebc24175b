"""Initial latent coordinates for a GPLVM, each from a complete, centered data matrix."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph

from bayesmanifold.backend.linalg import Array, Index, split_rows
from bayesmanifold.backend.spectrum import compute_leading_eigenpairs, compute_spectrum
from bayesmanifold.data import read_dataset
from bayesmanifold.linear.estimation import compute_standard_signs

_ISOMAP_NEIGHBORS, _ISOMAP_LANDMARKS = 8, 100
_TSNE_NEIGHBORS = 30
_TSNE_ITERATIONS, _EXAGGERATED_ITERATIONS, _EXAGGERATION = 120, 40, 8.0


def standardize_embedding(latent: Array) -> Array:
    centered = latent - latent.mean(axis=0)
    return centered / np.sqrt(np.mean(centered**2))


def embed_pca(values: Array, n_components: int) -> Array:
    axes = compute_spectrum(values, n_components).axes
    return standardize_embedding(values @ (axes * compute_standard_signs(axes)))


def _embed_kernel_pca(values: Array, n_components: int) -> Array:
    from sklearn.decomposition import KernelPCA  # slow to import, and not used by default

    gamma = 1 / (2 * values.var(axis=0).sum())
    fit = KernelPCA(n_components, kernel="rbf", gamma=gamma, random_state=0).fit(values)
    return standardize_embedding(fit.eigenvectors_ * np.sqrt(fit.eigenvalues_))


def embed_isomap(values: Array, n_components: int) -> Array:
    """Apply classical scaling to geodesic distances from a few landmark rows."""
    squares = compute_squared_distances(values)
    nearest = find_nearest_rows(squares, _ISOMAP_NEIGHBORS)
    # The offset keeps a zero distance an edge.
    lengths = np.sqrt(squares, out=squares) + 1e-9 * squares.max()
    graph = _build_graph(nearest, np.take_along_axis(lengths, nearest, axis=1)).tolil()
    _connect_components(graph, lengths)
    stride = max(1, len(values) // max(_ISOMAP_LANDMARKS, 2 * n_components))
    landmarks = np.arange(0, len(values), stride)
    geodesics = csgraph.dijkstra(graph, directed=False, indices=landmarks) ** 2
    gram = geodesics[:, landmarks].mean(axis=0) - geodesics[:, landmarks]
    variances, axes = compute_leading_eigenpairs(gram - gram.mean(axis=1)[:, None], n_components)
    scales = np.where(variances > 1e-9 * variances[0], variances, np.inf) ** -0.5
    return standardize_embedding(-geodesics.T @ axes * scales)


def _embed_tsne(values: Array, n_components: int) -> Array:
    """Run a short, exact t-SNE in single precision: a tenth of scikit-learn's time."""
    row_count = len(values)
    neighbor_count = min(_TSNE_NEIGHBORS, max(2, row_count // 4))
    nearest = find_nearest_rows(compute_squared_distances(values), neighbor_count)
    ranks = np.arange(1, nearest.shape[1] + 1)
    rank_weights = np.exp(-2 * ranks / len(ranks)) / ranks**0.5
    affinity = _build_graph(nearest, np.tile(rank_weights, (row_count, 1)))
    affinity = affinity + affinity.T
    affinity = (affinity / affinity.sum()).astype(np.float32)
    (heads, tails), probabilities = affinity.tocoo().coords, affinity.data.copy()

    # Neighbor ranks and rounded initial points make the result insensitive to rounding errors.
    points = (np.round(embed_pca(values, n_components), 2) / 10).astype(np.float32)
    velocity, gains = np.zeros_like(points), np.ones_like(points)
    ones = np.ones((row_count, 1), np.float32)
    for step in range(_TSNE_ITERATIONS):
        norms = np.sum(points**2, axis=1, keepdims=True)
        left, right = np.hstack([-2 * points, norms + 1, ones]), np.hstack([points, ones, norms])
        repulsion, total = np.empty_like(right), -float(row_count)
        for rows in split_rows(row_count, row_count, 1 << 16):
            similarity = left[rows] @ right.T
            total += np.reciprocal(similarity, out=similarity).sum()
            repulsion[rows] = np.square(similarity, out=similarity) @ right
        affinity.data = probabilities / np.einsum("eq,eq->e", left[heads], right[tails])
        weight = _EXAGGERATION if step < _EXAGGERATED_ITERATIONS else 1.0
        sums = weight * (affinity @ right) - repulsion / total
        gradient = sums[:, -2:-1] * points - sums[:, :-2]
        gains = np.where(gradient * velocity < 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
        velocity = 0.8 * velocity - row_count / weight * gains * gradient
        points += velocity
    return standardize_embedding(points.astype(np.float64))


EMBEDDINGS: dict[str, Callable[[Array, int], Array]] = {
    "pca": embed_pca,
    "kernel_pca": _embed_kernel_pca,
    "isomap": embed_isomap,
    "tsne": _embed_tsne,
}


def read_init(init: str | ArrayLike, shape: tuple[int, int], *, several: bool) -> str | Array:
    """Return a method's name, or a stack of coordinates: with `several`, one set for each chain."""
    if isinstance(init, str):
        if init not in (names := ("auto", *EMBEDDINGS, "random")):
            raise ValueError(f"init must be an array or one of {names}; got {init!r}.")
        return init
    arrays = np.ma.asarray(init) if several and np.ndim(init) == 3 else [init]
    datasets = [read_dataset(array) for array in arrays]
    for data in datasets:
        if data.shape != shape or not data.is_complete or not np.ptp(data.values, axis=0).any():
            raise ValueError(f"init must hold {shape} finite numbers, with rows that differ.")
    return np.stack([data.values for data in datasets])


def compute_squared_distances(values: Array) -> Array:
    squares = values @ values.T
    norms = squares.diagonal().copy()
    squares *= -2
    squares += norms
    squares += norms[:, None]
    return np.maximum(squares, 0, out=squares)


def iterate_farthest_rows(
    get_squared_distances: Callable[[int], Array], row: int, penalty: Array | float = 0.0
) -> Iterator[int]:
    """Yield every row in farthest-point order from `row`, with `penalty` off its distance."""
    distances = get_squared_distances(row).copy()
    for _ in range(len(distances)):
        yield row
        distances[row] = -np.inf
        row = int((distances - penalty).argmax())
        np.minimum(distances, get_squared_distances(row), out=distances)


def find_nearest_rows(squares: Array, count: int) -> Index:
    """Return each row's nearest neighbors, with near ties going to the earlier row."""
    row_count = len(squares)
    count = min(count, row_count - 1)
    nearest = np.empty((row_count, count), np.intp)
    for rows in split_rows(row_count, row_count, 1 << 16):
        # Non-negative floats sort like their bits: keep the leading ones, and append the row.
        keys = (squares[rows].view(np.int64) >> 34 << 34) + np.arange(row_count)
        keys[np.arange(len(keys)), np.arange(row_count)[rows]] = np.iinfo(np.int64).max
        nearest[rows] = np.sort(np.partition(keys, count - 1)[:, :count]) % (1 << 34)
    return nearest


def _build_graph(nearest: Index, weights: Array) -> sparse.csr_array:
    row_count, count = nearest.shape
    entries = weights.ravel(), nearest.ravel(), np.arange(row_count + 1) * count
    return sparse.csr_array(entries, shape=(row_count, row_count))


def _connect_components(graph: sparse.lil_array, lengths: Array) -> None:
    """Link each connected component to the nearest other one, until the graph is connected."""
    while (labels := csgraph.connected_components(graph, directed=False)[1]).any():
        for label in np.unique(labels):
            inside, outside = np.flatnonzero(labels == label), np.flatnonzero(labels != label)
            distances = lengths[np.ix_(inside, outside)]
            head, tail = np.unravel_index(distances.argmin(), distances.shape)
            graph[inside[head], outside[tail]] = distances[head, tail]
