"""The primitives through which one function runs on NumPy's arrays and on JAX's.

A density function takes arrays, and returns a log density and then its gradient in each of them.
`FusedDensity` traces it with JAX if it has the attribute `supports_jax = True`, and otherwise calls
it on the host. Its own gradients are JAX's derivative rule. To support JAX, a function must:

- get `backend = get_backend(an_input)`, and compute with `backend.xp` and the methods below;
- derive shapes, indices and branches from its prepared data, never from the inputs' values, so call
  neither `float` nor `np.*` on them;
- assign to entries only through `set_at` and `add_at` (`+=` on a whole array is fine);
- keep no traced array beyond the call. Prepared data stays in NumPy arrays.

A method that overwrites an argument does so only under NumPy, so always use its result. A failed
factorization raises `LinAlgError` under NumPy and gives NaN under JAX; both become density zero.

>>> class Normal:
...     supports_jax = True
...     def __call__(self, mean):
...         return -get_backend(mean).xp.vdot(mean, mean) / 2, -mean
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import numpy as np
from scipy.linalg import eigh

from bayesmanifold.backend import cholesky, linalg
from bayesmanifold.backend.imports import import_lazily
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.backend.precision import use_float64
from bayesmanifold.backend.raw_blas import get_wrapper

type Selection = int | slice | Index | tuple[int | slice | Index, ...]
#: Index vectors for each step of a scan: lists under NumPy, padded matrices under JAX.
type IndexBatch = tuple[Sequence[Index], ...]

#: Pads index vectors. Under JAX, `take` reads zero there, and `set_at` and `add_at` write nothing.
PADDING_INDEX = 2**31 - 1
# Below the rounding error, and far enough from zero that no product is subnormal.
_MIN_SINGLE_PRECISION_EXPONENT = -20.0
HOST_MEMORY_LIMIT = 3.2e9
_MAX_STACK_ENTRIES = 1 << 17


def _locate_blocks(size: int, indices: Index) -> Index:
    """Return flat indices, which NumPy follows several times faster than pairs of them."""
    return size * indices[:, :, None] + indices[:, None, :]


class Backend:
    """The primitives for NumPy, in place and in cache-sized blocks. `JaxBackend` overrides them."""

    xp: ModuleType = np
    #: Whether to split arrays into blocks that fit the CPU's cache, and to reuse their memory.
    is_blocked = True
    name = "numpy"

    def __reduce__(self) -> tuple[Callable[[str], Backend], tuple[str]]:
        return load_backend, (self.name,)

    def get_memory_limit(self) -> float:
        """Return the bytes that the arrays of one fit may take."""
        return HOST_MEMORY_LIMIT

    def to_device[T](self, arrays: T) -> T:
        """Move an array, or tuples and dicts of them, to where this back end computes."""
        return arrays

    def matmul(self, left: Array, right: Array) -> Array:
        """Multiply two matrices."""
        return linalg.matmul(left, right)

    def factor_cholesky(self, matrix: Array) -> Array:
        """Return L, where LL' is `matrix`. Reads the lower triangle."""
        return cholesky.factor_cholesky(matrix)

    def compute_inverse_choleskys(self, matrices: Array) -> Array:
        """Return L⁻¹ for each of a stack of symmetric matrices, which it may overwrite."""
        return cholesky.compute_inverse_choleskys(np.ascontiguousarray(matrices))

    def compute_inverse_cholesky(self, matrix: Array) -> Array:
        """Return L⁻¹, where LL' is `matrix`. Reads the lower triangle, and may overwrite it."""
        return cholesky.compute_inverse_cholesky(matrix)

    def invert_from_cholesky(self, inverse_factor: Array) -> Array:
        """Overwrite L⁻¹ with the lower triangle of (LL')⁻¹."""
        multiply = get_wrapper("lauum", inverse_factor.dtype.char)
        return multiply(inverse_factor, lower=True, overwrite_c=True)[0]

    def decompose_semidefinite(self, matrix: Array) -> tuple[Array, Array]:
        """Return the eigenvalues, clipped at 0, and the eigenvectors. Reads the lower triangle."""
        eigenvalues, eigenvectors = eigh(matrix, driver="evd", check_finite=False)
        return eigenvalues.clip(0.0), eigenvectors

    def multiply_lower(
        self, lower: Array, rows: Array, *, transpose: bool = False, overwrite: bool = False
    ) -> Array:
        """Multiply each of `rows` by a lower-triangular matrix, or by its transpose."""
        return linalg.multiply_lower(lower, rows, transpose=transpose, overwrite=overwrite)

    def compute_lower_gram(
        self, rows: Array, weight: float = 1.0, total: Array | None = None, scale: float = 1.0
    ) -> Array:
        """Return the lower triangle of `weight * rows @ rows.T + scale * total`, over `total`."""
        return linalg.compute_lower_gram(rows, weight, total, scale)

    def compute_gram(self, columns: Array) -> Array:
        """Return `columns.T @ columns`."""
        return linalg.compute_gram(columns)

    def take(self, array: Array, selection: Selection) -> Array:
        """Return the rows or the entries at indices that may be padded."""
        return array[selection]

    def take_blocks(self, symmetric: Array, indices: Index) -> Array:
        """Return a symmetric matrix's blocks at each row of `indices`, (G, m, m)."""
        return symmetric.ravel("K").take(_locate_blocks(len(symmetric), indices))

    def accumulate_blocks(self, total: Array, indices: Index, blocks: Array) -> Array:
        """Add each of `blocks`, (G, m, m), at its `indices`, (G, m), to a C-ordered matrix."""
        positions = _locate_blocks(len(total), indices)
        np.add.at(total.reshape(-1), positions.ravel(), blocks.ravel())
        return total

    def set_at(self, array: Array, selection: Selection, values: Array | float) -> Array:
        array[selection] = values
        return array

    def add_at(self, array: Array, selection: Selection, values: Array | float) -> Array:
        """`selection` must not repeat an entry."""
        array[selection] += values
        return array

    def add_to_diagonal(self, matrix: Array, values: Array | float) -> Array:
        np.einsum("ii->i", matrix)[...] += values
        return matrix

    def symmetrize_lower(self, lower: Array) -> Array:
        """Return the symmetric matrix of which `lower` holds one triangle, zero above it."""
        return self.add_to_diagonal(lower + lower.T, -lower.diagonal())

    def compute_clipped_exp(
        self, exponents: Array, minimum: float, out: Array | None = None
    ) -> Array:
        """Return exp of `exponents` clipped to [minimum, 0], in `out` or over `exponents`."""
        if exponents.dtype == np.float32:
            minimum = max(minimum, _MIN_SINGLE_PRECISION_EXPONENT)
        exponents.clip(minimum, 0.0, out=exponents)
        return np.exp(exponents, out=exponents if out is None else out)

    def select_largest(self, scores: Array, count: int) -> tuple[Array, Index]:
        """Return each row's largest scores, in decreasing order, and their columns."""
        columns = np.argpartition(scores, -count, axis=1)[:, -count:]
        rows = np.arange(len(scores))[:, None]
        columns = columns[rows, np.argsort(-scores[rows, columns], axis=1)]
        return scores[rows, columns], columns

    def pad_rows(self, row_count: int) -> Index | slice:
        """Select every row. JAX repeats some up to a power of two, to compile few shapes."""
        return slice(None)

    def select_branch[T](
        self, condition: bool, if_true: Callable[[], T], if_false: Callable[[], T]
    ) -> T:
        return if_true() if condition else if_false()

    def split_rows(self, row_count: int, entries_per_row: int, max_entries: int) -> list[slice]:
        """Return blocks of at most `max_entries` entries under NumPy, and far larger under JAX."""
        return linalg.split_rows(row_count, entries_per_row, max_entries)

    def map_blocks[B, T](self, function: Callable[[B], T], blocks: list[B]) -> Iterable[T]:
        """Apply `function` to each block, in threads under NumPy."""
        return linalg.map_blocks(function, blocks)

    def batch_indices(self, *index_lists: Sequence[Index]) -> list[IndexBatch]:
        """Group ragged index vectors, one from each list for each step, into batches for `scan`.

        JAX reorders the steps into a few batches of similar sizes, padded with `PADDING_INDEX`.
        """
        return [index_lists]

    def stack_indices(self, *index_lists: Sequence[Index]) -> list[tuple[Index, ...]]:
        """Like `batch_indices`, but with a matrix for each list, under NumPy of equal lengths."""
        groups = defaultdict(list)
        for vectors in zip(*index_lists, strict=True):
            groups[tuple(map(len, vectors))].append(vectors)
        return [
            tuple(map(np.array, zip(*steps[part], strict=True)))
            for lengths, steps in groups.items()
            for part in linalg.split_rows(len(steps), lengths[0] ** 2, _MAX_STACK_ENTRIES)
        ]

    def scan[C, T](
        self, step: Callable[..., tuple[C, T]], state: C, *sequences: Iterable[object]
    ) -> tuple[C, Sequence[T]]:
        """Run `state, output = step(state, *items)` along the sequences; collect the outputs."""
        outputs = []
        for items in zip(*sequences, strict=True):
            state, output = step(state, *items)
            outputs.append(output)
        return state, outputs

    def fold_indices[C](
        self, step: Callable[..., C], state: C, *indices: Sequence[Index], is_parallel: bool = False
    ) -> C:
        """Run `state = step(state, *indices)` over ragged index vectors, in any order.

        `step` updates arrays through `set_at` and `add_at`; `is_parallel` if at disjoint entries.
        """
        apply = self.map_blocks if is_parallel else map
        list(apply(lambda items: step(state, *items), list(zip(*indices, strict=True))))
        return state

    def check_precision(self) -> None:
        """Raise ValueError unless arrays are in double precision."""

    def jit[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """Compile a function of arrays. Those that it closes over must not change afterwards."""
        return function


NUMPY_BACKEND = Backend()
#: Importing `jax_dispatch` adds JAX's, so that a fit under NumPy never imports JAX.
BACKENDS = {"numpy": NUMPY_BACKEND}


def get_backend(array: Array | float) -> Backend:
    """Return the back end that owns `array`."""
    return load_backend("jax") if type(array).__module__.startswith("jax") else NUMPY_BACKEND


def load_backend(name: str) -> Backend:
    """Return the back end named "numpy" or "jax". JAX is imported on first use."""
    if name not in BACKENDS:
        with use_float64():  # PyTensor sets JAX's precision to its own.
            import_lazily(f"bayesmanifold.backend.{name}_dispatch")
    return BACKENDS[name]
