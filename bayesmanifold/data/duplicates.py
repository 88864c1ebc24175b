"""Groups of rows that are copies of each other, exactly or up to rounding or slight jitter."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from bayesmanifold.backend.linalg import Array, Index, map_blocks, split_rows
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.data.dataset import encode_rows

# Copies differ by at most this root mean square, in units of each column's standard deviation,
_MAX_DIFFERENCE = 0.05
# and by at most this fraction of their distance to the nearest other row.
_MAX_DISTANCE_RATIO = 0.2
_FALSE_DISCOVERY_RATE = 0.01
_NEIGHBOR_COUNT, _SEARCH_RANK = 32, 8
_MIN_ROWS = 9
_BLOCK_ENTRIES = 1 << 18


def label_duplicate_rows(values: Array) -> Index:
    """Give duplicate and near-duplicate rows one label: 0, 1, 2, ... in order of first appearance.

    `values` is (N, D), with NaN where missing, and the result is (N,). Near-duplicates miss the
    same entries, and are closer to each other than the density of the rows around them explains.
    The columns' units do not matter.
    """
    labels = pd.factorize(np.array(encode_rows(values), dtype=object))[0]
    distinct = values[np.unique(labels, return_index=True)[1]]
    if len(distinct) < _MIN_ROWS:
        return labels
    rows, copies = _find_near_duplicates(distinct)
    graph = coo_array((np.ones(len(rows)), (rows, copies)), shape=(len(distinct),) * 2)
    return pd.factorize(connected_components(graph, directed=False)[1][labels])[0]


def _find_near_duplicates(distinct: Array) -> tuple[Index, Index]:
    """Return pairs of rows, selected by the Benjamini-Hochberg procedure.

    Among random points of intrinsic dimension d, the ratio of a point's distances to two
    consecutive neighbors is below r with probability at most r^d.
    """
    is_missing, points = np.isnan(distinct), _standardize_columns(distinct)
    radius = _MAX_DIFFERENCE * np.sqrt(np.count_nonzero(points.any(axis=0)))
    rows, neighbors, distances = _find_neighbors(points, radius)
    if not len(rows):
        return rows, rows
    distances = np.maximum(distances, np.finfo(float).tiny)
    ratios = np.where(distances[:, :-1] <= radius, distances[:, :-1] / distances[:, 1:], 1.0)
    # The outer neighbors give the dimension, since doubling their number passes over any copies.
    growth = np.median(np.log(distances[:, -1] / distances[:, distances.shape[1] // 2 - 1]))
    dimension = np.minimum(np.log(2) / np.clip(growth, 1e-3, np.log(2)), (~is_missing[rows]).sum(1))
    p_values = np.where(ratios <= _MAX_DISTANCE_RATIO, ratios ** dimension[:, None], 1.0)
    ordered = np.sort(p_values.min(axis=1))
    limits = _FALSE_DISCOVERY_RATE * np.arange(1, len(rows) + 1) / len(distinct)
    is_gap = p_values <= limits[ordered <= limits].max(initial=-1.0)
    positions, ranks = np.nonzero(np.logical_or.accumulate(is_gap[:, ::-1], axis=1)[:, ::-1])
    rows, copies = rows[positions], neighbors[positions, ranks]
    has_same_pattern = (is_missing[rows] == is_missing[copies]).all(axis=1)
    return rows[has_same_pattern], copies[has_same_pattern]


def _standardize_columns(values: Array) -> Array:
    """A missing entry, and each entry of a constant column, becomes 0."""
    is_observed = ~np.isnan(values)
    counts = np.maximum(is_observed.sum(axis=0), 1)
    # Differences from a column's maximum keep a constant column exact at any offset.
    points = np.where(is_observed, values - np.fmax.reduce(values, axis=0), 0.0)
    points -= is_observed * (points.sum(axis=0) / counts)
    scales = np.sqrt(np.vecdot(points.T, points.T) / counts)
    return points / np.where(scales > 0, scales, 1.0)


def _find_neighbors(points: Array, radius: float) -> tuple[Index, Index, Array]:
    """Return the rows that may have a neighbor within `radius`, and their neighbors by distance.

    The search is among the leading principal components, and the distances are exact.
    """
    projected = points
    if min(points.shape) > _SEARCH_RANK:
        projected = points @ compute_spectrum(points, _SEARCH_RANK).axes[:, :_SEARCH_RANK]
    tree, count = KDTree(projected), min(_NEIGHBOR_COUNT, (len(points) - 1) // 2)
    rows = np.flatnonzero(np.isfinite(tree.query(projected, [2], distance_upper_bound=radius)[0]))
    neighbors, distances = (
        np.empty((len(rows), count + 1), np.intp),
        np.empty((len(rows), count + 1)),
    )

    def search_block(block: Index) -> None:
        neighbors[block] = tree.query(projected[rows[block]], count + 1)[1]
        differences = points[neighbors[block]]
        differences -= points[rows[block], None]
        distances[block] = np.sqrt(np.vecdot(differences, differences))

    # In the tree's order, consecutive rows share their neighbors, which stay in the cache.
    ordered = np.argsort(np.argsort(tree.indices)[rows])
    blocks = split_rows(len(rows), (count + 1) * points.shape[1], _BLOCK_ENTRIES)
    list(map_blocks(search_block, [ordered[block] for block in blocks]))
    order = np.where(neighbors == rows[:, None], -1.0, distances).argsort(axis=1)[:, 1:]
    return rows, np.take_along_axis(neighbors, order, 1), np.take_along_axis(distances, order, 1)
