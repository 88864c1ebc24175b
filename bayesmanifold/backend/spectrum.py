"""The principal axes of a complete data matrix, by the cheapest exact method for its shape."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayesmanifold.backend.blas_threads import limit_blas_threads
from bayesmanifold.backend.linalg import Array, map_blocks, select_blas_threads, split_rows

_CACHE_ENTRIES = 1 << 16
_MIN_ITERATIVE_SIZE = 800
_KRYLOV_TOLERANCE = 1e-9
_MAX_DATA_PASSES = 7


@dataclass(frozen=True)
class Spectrum:
    """The mean and leading eigenpairs of a covariance (divisor N), and its trace, `total`."""

    mean: Array
    variances: Array
    axes: Array
    total: float


def should_use_scatter(row_count: int, feature_count: int) -> bool:
    """Return whether the scatter matrix is the cheapest method at every rank."""
    return feature_count <= min(row_count, _MIN_ITERATIVE_SIZE)


def compute_scatter_matrix(values: Array, copy: Array | None = None) -> tuple[Array, Array]:
    """Return the mean and the scatter matrix about it, in one pass that can also fill `copy`."""
    row_count, feature_count = values.shape
    origin = _estimate_center(values)
    # Shifting costs an extra pass, so do it only if the offset would cause cancellation.
    needs_shift = np.abs(origin).max() > 10 * np.abs(values[:64] - origin).mean(axis=0).min()
    origin *= needs_shift
    ones = np.ones(max(1024, _CACHE_ENTRIES // feature_count))

    def sum_moments(chunk: slice) -> tuple[Array, Array]:
        sums, products = np.zeros(feature_count), np.zeros((feature_count, feature_count))
        for rows in split_rows(chunk.stop - chunk.start, 1, len(ones)):
            block = values[chunk][rows]
            if copy is not None:
                copy[chunk][rows] = block
                block = copy[chunk][rows]
            with np.errstate(invalid="ignore", over="ignore"):
                shifted = block - origin if needs_shift else block
                sums += ones[: len(shifted)] @ shifted
                products += shifted.T @ shifted
        return sums, products

    chunk_entries = max(8 * _CACHE_ENTRIES, -(-row_count // 8) * feature_count)
    moments = map_blocks(sum_moments, split_rows(row_count, feature_count, chunk_entries))
    sums, products = map(sum, zip(*moments, strict=True))
    return origin + sums / row_count, products - np.outer(sums, sums / row_count)


def compute_spectrum(
    values: Array, rank: int, cached_scatter: tuple[Array, Array] | None = None
) -> Spectrum:
    """Find `rank` principal axes of `values`, (N, D), without a D x D matrix if D > N."""
    row_count, feature_count = values.shape
    is_iterative = min(values.shape) > max(_MIN_ITERATIVE_SIZE, 40 * rank)
    if row_count >= feature_count and not is_iterative:
        mean, products = cached_scatter or compute_scatter_matrix(values)
        squares, axes = compute_leading_eigenpairs(products, rank)
        return Spectrum(mean, squares / row_count, axes, np.trace(products) / row_count)

    origin = _estimate_center(values)
    centered = values - origin
    shift = np.ones(row_count) @ centered / row_count
    centered -= shift
    wide = centered if row_count < feature_count else centered.T
    pairs = None
    if is_iterative:
        # Well-separated components converge in a few passes over the data.
        pairs = _run_block_krylov(lambda x: x @ wide @ wide.T, len(wide), rank, _MAX_DATA_PASSES)
    squares, axes = pairs or compute_leading_eigenpairs(wide @ wide.T, rank)
    if row_count < feature_count:
        axes = np.linalg.qr((axes.T @ centered).T)[0]
    total_variance = np.vdot(centered, centered) / row_count
    return Spectrum(origin + shift, squares / row_count, axes, total_variance)


def compute_leading_eigenpairs(symmetric: Array, rank: int) -> tuple[Array, Array]:
    """Return the largest eigenvalues, descending and clipped at zero, and their eigenvectors."""
    size, pairs = len(symmetric), None
    if size > max(_MIN_ITERATIVE_SIZE // 3, 40 * rank):
        with select_blas_threads(size):
            pairs = _run_block_krylov(lambda x: x @ symmetric, size, rank, size // (3 * rank + 9))
    return pairs or _compute_dense_eigenpairs(symmetric, rank)


def _compute_dense_eigenpairs(symmetric: Array, rank: int) -> tuple[Array, Array]:
    size = len(symmetric)
    with limit_blas_threads():
        if 4 * rank < size:
            values, vectors = linalg.eigh(symmetric, subset_by_index=(size - rank, size - 1))
        # LAPACK's subset driver can return too few eigenvalues if they repeat.
        if 4 * rank >= size or len(values) < rank:
            values, vectors = np.linalg.eigh(symmetric)
    return np.maximum(values[::-1][:rank], 0.0), vectors[:, ::-1][:, :rank]


def _estimate_center(values: Array) -> Array:
    """The estimate is close enough to prevent cancellation, and exact for a constant column."""
    return values[0] + (values[:: max(1, len(values) // 64)] - values[0]).mean(axis=0)


def _run_block_krylov(
    multiply: Callable[[Array], Array], size: int, rank: int, max_steps: int
) -> tuple[Array, Array] | None:
    """Return a symmetric operator's leading eigenpairs, or None after `max_steps` products."""
    # ARPACK finds repeated eigenvalues only at tol=0, where it is slower, as LOBPCG is.
    block = np.random.default_rng(0).normal(size=(rank + 3, size))
    basis = images = np.empty((0, size))
    for step in range(max_steps):
        for _ in range(2):
            block = np.linalg.qr((block - block @ basis.T @ basis).T)[0].T
        block, basis = multiply(block), np.vstack([basis, block])
        images = np.vstack([images, block])
        if step < _MAX_DATA_PASSES or step % _MAX_DATA_PASSES == 0:
            values, vectors = _compute_dense_eigenpairs(images @ basis.T, rank)
            residuals = vectors.T @ images - values[:, None] * (vectors.T @ basis)
            errors = np.linalg.norm(residuals, axis=1)
            if np.all(errors <= _KRYLOV_TOLERANCE * values + 1e-14 * values[0]):
                return values, basis.T @ vectors
    return None
