"""Dense linear algebra that the likelihoods share.

NumPy and SciPy each bring a BLAS thread pool, and the two slow each other down. Loops that
factorize a covariance therefore multiply through `matmul`, which stays in SciPy's.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from numpy.typing import NDArray

from bayesmanifold.backend.blas_threads import get_thread_pools, limit_blas_threads
from bayesmanifold.backend.raw_blas import get_wrapper, multiply_rows

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Point = dict[str, Array]
type Index = NDArray[np.intp]

LOG_2PI = float(np.log(2 * np.pi))

MIN_THREADED_ROWS = 600
# OpenBLAS runs a smaller product in the calling thread.
_MAX_UNTHREADED_OPERATIONS = 64**3
_worker = threading.local()


def matmul(left: Array, right: Array) -> Array:
    """Return `left @ right` in C order, copying neither operand if it is contiguous.

    Both are matrices, or both are stacks of them.
    """
    if hasattr(_worker, "active"):
        # SciPy's wrapper holds the GIL, and here each pool has only one thread.
        return np.matmul(left, right, order="C")
    if left.ndim == 3:
        is_small = left[0].size * right.shape[2] <= _MAX_UNTHREADED_OPERATIONS
        return left @ right if is_small else np.array([*map(matmul, left, right, strict=True)])
    transpose_left, transpose_right = not left.flags.c_contiguous, not right.flags.c_contiguous
    return get_wrapper("gemm", np.promote_types(left.dtype, right.dtype).char)(
        1.0,
        right if transpose_right else right.T,
        left if transpose_left else left.T,
        trans_a=transpose_right,
        trans_b=transpose_left,
    ).T


def compute_lower_gram(
    rows: Array, weight: float = 1.0, total: Array | None = None, scale: float = 1.0
) -> Array:
    """Return the lower triangle of `weight * rows @ rows.T + scale * total`, over `total`."""
    is_transposed = not rows.flags.f_contiguous
    operand, update = rows.T if is_transposed else rows, get_wrapper("syrk", rows.dtype.char)
    return update(weight, operand, scale, total, is_transposed, lower=1, overwrite_c=1)


def compute_gram(columns: Array) -> Array:
    """Return `columns.T @ columns`, in half the operations of a general product."""
    if hasattr(_worker, "active"):
        return columns.T @ columns
    lower = compute_lower_gram(columns.T)
    return lower + lower.T - np.diag(lower.diagonal())


def multiply_lower(
    lower: Array, rows: Array, *, transpose: bool = False, overwrite: bool = False
) -> Array:
    """Multiply each of `rows` by a lower-triangular matrix, or by its transpose."""
    if hasattr(_worker, "active"):
        rows = np.array(rows, lower.dtype, order="C", copy=None if overwrite else True)
        multiply_rows(np.asfortranarray(lower), rows, transpose=transpose)
        return rows
    multiply = get_wrapper("trmm", lower.dtype.char)
    return multiply(1.0, lower, rows.T, lower=True, trans_a=transpose, overwrite_b=overwrite).T


def split_rows(row_count: int, entries_per_row: int, max_entries: int) -> list[slice]:
    """Split rows into blocks of at most `max_entries` entries, or of one row."""
    step = max(1, max_entries // entries_per_row)
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]


@contextmanager
def use_block_threads() -> Iterator[None]:
    """Reserve the cores for `map_blocks`: between its calls, BLAS's idle threads would spin."""
    previous_count, _worker.count = getattr(_worker, "count", None), _get_thread_count()
    try:
        with limit_blas_threads():
            yield
    finally:
        _worker.count = previous_count


def _get_thread_count() -> int:
    if count := getattr(_worker, "count", None):
        return count
    return min((pool["num_threads"] for pool in get_thread_pools().info()), default=1)


def select_blas_threads(row_count: int) -> AbstractContextManager[object]:
    """Use BLAS's threads only where a covariance over `row_count` is large enough to benefit."""
    return limit_blas_threads() if row_count < MIN_THREADED_ROWS else nullcontext()


def map_blocks[B, T](
    function: Callable[[B], T], blocks: list[B], max_threads: int = 1000
) -> Iterator[T]:
    """Apply `function` to the blocks in threads, since BLAS parallelizes tall products poorly."""
    if (
        len(blocks) <= 1
        or hasattr(_worker, "active")
        or (thread_count := min(max_threads, _get_thread_count())) == 1
    ):
        yield from map(function, blocks)
        return

    def process_block(block: B) -> T:
        _worker.active = True
        with limit_blas_threads():  # some BLAS builds keep a limit for each calling thread
            return function(block)

    # Finish before yielding, so that an abandoned generator holds no limit and no threads.
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
        results = list(pool.map(process_block, blocks))
    yield from results
