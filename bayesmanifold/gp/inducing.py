"""The number of inducing points, and the partitions of rows that place them or form blocks."""

import heapq
from numbers import Integral
from typing import Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.arrays import HOST_MEMORY_LIMIT
from bayesmanifold.backend.linalg import Array, Index, Mask
from bayesmanifold.backend.slices import select_spaced_indices
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.gp.exact import find_missing_patterns

type InducingChoice = int | Literal["auto"] | None

#: An exact fit holds up to four N x N arrays: the host's limit on memory at this size.
MAX_EXACT_ROWS = 10_000
# With more memory, on a device, this grows in proportion to the limit on rows.
_MAX_AUTO_EXACT_ROWS = 2000
_DEFAULT_COUNT, _MIN_COUNT = 500, 100
_MAX_GRAM_ENTRIES = 2.5e7
# In the time of floating-point operations: indexing one entry, and the calls for one pattern.
_INDEXING_COST, _PATTERN_COST = 300, 5e6


def estimate_exact_cost(missing: Mask) -> float:
    """Return the approximate operation count of one exact value and gradient."""
    row_count, sizes = len(missing), _count_pattern_rows(missing)
    incomplete_count = float(missing.any(axis=1).sum())
    shared = row_count**2 + incomplete_count * (row_count + incomplete_count)
    return row_count * shared + float(np.sum(sizes**2 * (2 * sizes + _INDEXING_COST)))


def estimate_sparse_cost(missing: Mask, counts: Index) -> Array:
    """Return that of the collapsed bound, for each of several numbers of inducing points."""
    (row_count, column_count), sizes = missing.shape, _count_pattern_rows(missing)
    by_row = 4 * counts * (row_count * (counts + column_count) + sizes.sum() * counts)
    return by_row + 4 * counts**3.0 + (1 + len(sizes)) * (2 * counts**3.0 + _PATTERN_COST)


def _count_pattern_rows(missing: Mask) -> Array:
    return np.array([len(pattern.rows) for pattern in find_missing_patterns(missing)], float)


def choose_count(
    choice: InducingChoice, missing: Mask, max_bytes: float = HOST_MEMORY_LIMIT
) -> int | None:
    """Return the number of inducing points, or None for the exact model. Check memory use."""
    row_count, sizes = len(missing), _count_pattern_rows(missing)
    if isinstance(choice, str) and choice == "auto":
        # Each missing pattern repeats part of the work, and has its own Gram matrices.
        time_limit = _DEFAULT_COUNT / (1 + sizes.sum() / row_count) ** 0.25
        memory_limit = np.sqrt(_MAX_GRAM_ENTRIES / (1 + len(sizes)))
        count = int(min(max(time_limit, _MIN_COUNT), max(memory_limit, 20)))
        max_rows = _MAX_AUTO_EXACT_ROWS * np.sqrt(max_bytes / HOST_MEMORY_LIMIT)
        is_cheap = estimate_exact_cost(missing) <= max_rows**3
        choice = None if is_cheap or row_count <= 2 * count else count
    elif choice is not None and (
        not isinstance(choice, Integral) or isinstance(choice, bool) or choice < 1
    ):
        raise ValueError(f"n_inducing must be 'auto', None or a positive integer; got {choice!r}.")
    if choice is None or choice >= row_count:
        byte_count = float(32 * row_count**2 + 8 * sizes @ sizes)
        _check_memory(f"An exact fit of these {row_count:,} rows", byte_count, max_bytes)
        return None
    byte_count = 8 * choice * (row_count + 4 * choice * (1 + len(sizes)))
    _check_memory(f"A fit through {choice:,} inducing points", byte_count, max_bytes)
    return int(choice)


def check_size(choice: InducingChoice, row_count: int, max_bytes: float) -> None:
    """Raise ValueError if `row_count` rows exceed the limit even with no missing value."""
    if choice != "auto":
        choose_count(choice, np.zeros((row_count, 0), bool), max_bytes)


def check_spectral_size(row_count: int, max_bytes: float) -> None:
    """Raise ValueError past the limit of an eigendecomposition, which doubles the arrays held."""
    description = f"An exact fit of these {row_count:,} rows with noise='per_feature'"
    _check_memory(description, 64 * row_count**2, max_bytes)


def _check_memory(description: str, byte_count: float, max_bytes: float) -> None:
    if byte_count > max_bytes:
        raise ValueError(
            f"{description} would need {byte_count / 1e9:.1f} GB, past the limit of "
            f"{max_bytes / 1e9:.1f} GB. Set n_inducing to 'auto', or to a few hundred."
        )


def _bisect_points(points: Array, first_count: int | None = None) -> list[Index]:
    """Split points along their principal axis: after `first_count` of them, or at their mean."""
    spectrum = compute_spectrum(points, 1)
    scores = (points - spectrum.mean) @ spectrum.axes[:, 0]
    first_count = first_count or int(np.clip(np.sum(scores < 0), 1, len(points) - 1))
    return np.split(np.argsort(scores, kind="stable"), [first_count])


def cluster_rows(points: Array, count: int) -> Index:
    """Label `count` clusters, by repeatedly bisecting the one with the largest sum of squares."""
    labels, queue = np.zeros(len(points), np.intp), [(0.0, 0, np.arange(len(points)))]
    for new_label in range(1, count):
        _, old_label, rows = heapq.heappop(queue)
        halves = [rows[indices] for indices in _bisect_points(points[rows])]
        for label, half in zip((old_label, new_label), halves, strict=True):
            labels[half] = label
            if len(half) > 1:
                heapq.heappush(queue, (-len(half) * points[half].var(axis=0).sum(), label, half))
    return labels


def partition_rows(points: Array, max_rows: int) -> list[Index]:
    """Return the rows of equal blocks of at most `max_rows` nearby points."""
    count = -(-len(points) // max_rows)
    if count == 1:
        return [np.arange(len(points))]
    halves = _bisect_points(points, len(points) * (count // 2) // count)
    return [half[rows] for half in halves for rows in partition_rows(points[half], max_rows)]


def compute_centroids[T: (Array, TensorVariable)](latent: T, labels: Index) -> T:
    """Return each cluster's mean coordinates. Rows with label -1 are ignored."""
    if labels.min() < 0:
        rows = np.flatnonzero(labels >= 0)
        latent, labels = latent[rows], labels[rows]
    sizes = np.bincount(labels)[:, None]
    if isinstance(latent, np.ndarray):
        return np.column_stack([np.bincount(labels, column) for column in latent.T]) / sizes
    # JAX needs a static shape.
    return pt.zeros((len(sizes), latent.type.shape[1]))[labels].inc(latent) / sizes


def select_spaced_rows(centered: Array, count: int) -> Index:
    """Return a sample that does not depend on the units, or on the order of rows and columns."""
    order = np.argsort(np.nansum(centered**2, axis=1), kind="stable")
    return np.sort(order[select_spaced_indices(len(order), count)])
