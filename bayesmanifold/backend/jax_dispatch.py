"""The primitives and the Ops in JAX, so that PyTensor can compile a whole model for a GPU."""

# JAX's arrays stand in for NumPy's here, with which they share no base class.
# mypy: disable-error-code="arg-type, return-value"

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from pytensor.link.jax.dispatch import jax_funcify

from bayesmanifold.backend.arrays import BACKENDS, PADDING_INDEX, Backend, IndexBatch, Selection
from bayesmanifold.backend.jax_functions import CompiledFunction
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.backend.ops import FusedDensity, NumpyOp, RowDensities

type Arrays = tuple[Array, ...]

_MAX_LEAF_ROWS = 256
# An entry of a block has about eight arrays alive at once.
_BYTES_PER_BLOCK_ENTRY = 64


def _join_lower(top: Array, corner: Array, bottom: Array) -> Array:
    return jnp.block([[top, jnp.zeros(corner.shape[::-1])], [corner, bottom]])


def _invert_lower(lower: Array) -> Array:
    """Halving skips the zero blocks, which a solve against the identity would multiply."""
    if len(lower) <= _MAX_LEAF_ROWS:
        return solve_triangular(lower, jnp.eye(len(lower)), lower=True)
    half = len(lower) // 2
    top, bottom = _invert_lower(lower[:half, :half]), _invert_lower(lower[half:, half:])
    return _join_lower(top, -bottom @ lower[half:, :half] @ top, bottom)


def _pad_indices(vectors: Sequence[Index]) -> Index:
    padded = np.full((len(vectors), max(map(len, vectors))), PADDING_INDEX)
    for row, vector in zip(padded, vectors, strict=True):
        row[: len(vector)] = vector
    return padded


class JaxBackend(Backend):
    """The primitives without side effects, on whole arrays."""

    xp = jnp
    is_blocked = False
    name = "jax"

    def get_memory_limit(self) -> float:
        """Nothing is overwritten here, so a fit takes about twice the arrays that it counts."""
        statistics = jnp.zeros(()).devices().pop().memory_stats()
        return statistics["bytes_limit"] / 2 if statistics else super().get_memory_limit()

    def check_precision(self) -> None:
        if not jax.config.jax_enable_x64:
            raise ValueError(
                "backend='jax' needs 64-bit floats, but jax_enable_x64 is False. Call "
                "jax.config.update('jax_enable_x64', True), or use backend='numpy'."
            )

    def to_device[T](self, arrays: T) -> T:
        self.check_precision()
        return jax.device_put(arrays)

    def matmul(self, left: Array, right: Array) -> Array:
        return jnp.matmul(left, right)

    def factor_cholesky(self, matrix: Array) -> Array:
        return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)

    def compute_inverse_choleskys(self, matrices: Array) -> Array:
        return jax.vmap(self.compute_inverse_cholesky)(matrices)

    def compute_inverse_cholesky(self, matrix: Array) -> Array:
        return _invert_lower(self.factor_cholesky(matrix))

    def invert_from_cholesky(self, inverse_factor: Array) -> Array:
        if len(inverse_factor) <= _MAX_LEAF_ROWS:
            return self.compute_lower_gram(inverse_factor.T)
        half = len(inverse_factor) // 2
        corner, bottom = inverse_factor[half:, :half], inverse_factor[half:, half:]
        top = self.compute_lower_gram(
            corner.T, total=self.invert_from_cholesky(inverse_factor[:half, :half])
        )
        return _join_lower(top, bottom.T @ corner, self.invert_from_cholesky(bottom))

    def decompose_semidefinite(self, matrix: Array) -> tuple[Array, Array]:
        eigenvalues, eigenvectors = jnp.linalg.eigh(matrix, "L", symmetrize_input=False)
        return eigenvalues.clip(0.0), eigenvectors

    def multiply_lower(
        self, lower: Array, rows: Array, *, transpose: bool = False, overwrite: bool = False
    ) -> Array:
        return jnp.matmul(rows, lower if transpose else lower.T)

    def compute_lower_gram(
        self, rows: Array, weight: float = 1.0, total: Array | None = None, scale: float = 1.0
    ) -> Array:
        gram = weight * jnp.tril(rows @ rows.T)
        return gram if total is None else gram + scale * total

    def compute_gram(self, columns: Array) -> Array:
        return columns.T @ columns

    def take(self, array: Array, selection: Selection) -> Array:
        return jnp.asarray(array).at[selection].get(mode="fill", fill_value=0)

    def take_blocks(self, symmetric: Array, indices: Index) -> Array:
        return self.take(symmetric, (indices[:, :, None], indices[:, None, :]))

    def accumulate_blocks(self, total: Array, indices: Index, blocks: Array) -> Array:
        return self.add_at(total, (indices[:, :, None], indices[:, None, :]), blocks)

    def set_at(self, array: Array, selection: Selection, values: Array | float) -> Array:
        return jnp.asarray(array).at[selection].set(values, mode="drop")

    def add_at(self, array: Array, selection: Selection, values: Array | float) -> Array:
        return jnp.asarray(array).at[selection].add(values, mode="drop")

    def add_to_diagonal(self, matrix: Array, values: Array | float) -> Array:
        return matrix + values * jnp.eye(len(matrix))

    def compute_clipped_exp(
        self, exponents: Array, minimum: float, out: Array | None = None
    ) -> Array:
        return jnp.exp(exponents.clip(minimum, 0.0))

    def select_largest(self, scores: Array, count: int) -> tuple[Array, Index]:
        return jax.lax.top_k(scores, count)

    def pad_rows(self, row_count: int) -> Index | slice:
        return np.arange(1 << (row_count - 1).bit_length()) % row_count

    def select_branch[T](
        self, condition: bool, if_true: Callable[[], T], if_false: Callable[[], T]
    ) -> T:
        return jax.lax.cond(condition, if_true, if_false)

    def split_rows(self, row_count: int, entries_per_row: int, max_entries: int) -> list[slice]:
        return super().split_rows(row_count, entries_per_row, self._max_block_entries)

    @cached_property
    def _max_block_entries(self) -> int:
        with jax.ensure_compile_time_eval():
            return int(self.get_memory_limit() / _BYTES_PER_BLOCK_ENTRY)

    def map_blocks[B, T](self, function: Callable[[B], T], blocks: list[B]) -> Iterable[T]:
        return map(function, blocks)

    def batch_indices(self, *index_lists: Sequence[Index]) -> list[IndexBatch]:
        # Within a batch, lengths above 16 differ by a factor of less than 2.
        batches = defaultdict(list)
        for vectors in zip(*index_lists, strict=True):
            batches[tuple(max(len(vector), 16).bit_length() for vector in vectors)].append(vectors)
        return [tuple(map(_pad_indices, zip(*steps, strict=True))) for steps in batches.values()]

    def stack_indices(self, *index_lists: Sequence[Index]) -> list[tuple[Index, ...]]:
        return self.batch_indices(*index_lists)

    def scan[C, T](
        self, step: Callable[..., tuple[C, T]], state: C, *sequences: Iterable[object]
    ) -> tuple[C, Sequence[T]]:
        return jax.lax.scan(lambda carry, items: step(carry, *items), state, sequences)

    def fold_indices[C](
        self, step: Callable[..., C], state: C, *indices: Sequence[Index], is_parallel: bool = False
    ) -> C:
        for batch in self.batch_indices(*indices):
            state, _ = self.scan(lambda *arguments: (step(*arguments), None), state, *batch)
        return state

    def jit[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        self.check_precision()
        return CompiledFunction(function)


BACKENDS["jax"] = JaxBackend()


def _call_on_host(op: NumpyOp, shapes: list[tuple[int, ...]], inputs: Arrays) -> Arrays:
    types = tuple(jax.ShapeDtypeStruct(shape, float) for shape in shapes)
    return jax.pure_callback(
        lambda *arrays: op.evaluate(*map(np.asarray, arrays)),
        types,
        *inputs,
        vmap_method="sequential",
    )


@jax_funcify.register(RowDensities)
def _convert_row_densities(op: RowDensities, **kwargs: object) -> Callable[..., Array]:
    @jax.custom_vjp
    def evaluate(*inputs: Array) -> Array:
        return _call_on_host(op, [np.shape(inputs[0])[:1]], inputs)[0]

    def compute_vjp(inputs: Arrays, weights: Array) -> tuple[Array | None, ...]:
        weighted_sum = _convert_fused_density(FusedDensity(op.compute_weighted_sum, data_count=2))
        return None, *weighted_sum(weights, *inputs)[1:]

    evaluate.defvjp(lambda *inputs: (evaluate(*inputs), inputs), compute_vjp)
    return evaluate


@jax_funcify.register(FusedDensity)
def _convert_fused_density(op: FusedDensity, **kwargs: object) -> Callable[..., Arrays]:
    @jax.custom_jvp
    def evaluate(*inputs: Array) -> Arrays:
        if not getattr(op.function, "supports_jax", False):
            return _call_on_host(op, [(), *map(np.shape, inputs[op.data_count :])], inputs)
        value, *gradients = op.function(*map(jnp.asarray, inputs))
        is_valid = jnp.isfinite(value)
        masked = (jnp.where(is_valid, gradient, 0.0) for gradient in gradients)
        return jnp.where(is_valid, value, -jnp.inf), *masked

    @evaluate.defjvp
    def compute_jvp(inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        _, *gradients = outputs = evaluate(*inputs)
        tangent = sum(map(jnp.vdot, gradients, tangents[op.data_count :], strict=True))
        # There are no second derivatives.
        return outputs, (tangent, *(jnp.full_like(gradient, jnp.nan) for gradient in gradients))

    return evaluate
