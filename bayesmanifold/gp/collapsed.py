"""The collapsed bound at known latent coordinates, at a cost linear in the rows."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from bayesmanifold.backend.arrays import Backend, get_backend
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.gp.exact import ValueAndGradients, find_missing_patterns
from bayesmanifold.gp.inducing_posterior import (
    InducingPosterior,
    SufficientStatistics,
    compute_whitener,
)
from bayesmanifold.gp.kernels import Kernel, KernelSum

#: The fraction added to each inducing point's variance, so that close points can be factorized.
JITTER = 1e-8
# Up to this size the kernel's values are kept for the gradient, at another N x M array a term.
_MAX_CACHED_ENTRIES = 1 << 24


class GroupedColumns:
    """A centered data matrix, in groups: the complete columns, then each missing pattern's."""

    def __init__(self, values: Array) -> None:
        missing = np.isnan(values)
        self.missing_patterns, self.n_columns = find_missing_patterns(missing), values.shape[1]
        self.values = np.where(missing, 0.0, values)
        self._totals = np.sum(~missing, axis=0, dtype=float), np.sum(self.values**2, axis=0)
        self._workspaces: list[Array] = []
        self.group_indices = np.zeros(self.n_columns, np.intp)
        #: 1 where a group's columns observe a row, (N, G).
        self.group_mask = np.ones((len(values), 1 + len(self.missing_patterns)))
        for group, pattern in enumerate(self.missing_patterns, 1):
            self.group_indices[pattern.columns], self.group_mask[pattern.rows, group] = group, 0.0

    @cached_property
    def observed(self) -> Array:
        return self.group_mask[:, self.group_indices]

    def compute_max_variance(self, trace_term: float, noise_sd: Array) -> float:
        """Return the unexplained variance, in every row, that gives the bound this trace term."""
        return float(2 * trace_term / np.sum(self._totals[0] / noise_sd**2))

    def _acquire_workspace(self, backend: Backend, width: int) -> Array:
        """Reuse memory, which avoids page faults. Chains in threads each get their own."""
        if backend.is_blocked:
            with suppress(IndexError):
                if (workspace := self._workspaces.pop()).shape[1] == width:
                    return workspace
        return backend.xp.empty((len(self.values), width))

    def _release_workspace(self, workspace: Array) -> None:
        if get_backend(workspace).is_blocked:
            self._workspaces.append(workspace)

    def _build_statistics(
        self, whitener: Array, cross: Array, grams: Array, variances: Array
    ) -> SufficientStatistics:
        return SufficientStatistics(
            whitener, cross, grams, variances, self.group_indices, *self._totals
        )


class CollapsedBound(GroupedColumns):
    """A `Solver` whose points are the latent coordinates, (N, Q), and inducing points, (M, Q)."""

    def compute_statistics(
        self, kernel: Kernel, latent: Array, inducing: Array
    ) -> SufficientStatistics:
        covariance, diagonal = kernel(inducing, inducing), kernel.compute_diagonal(latent)[0]
        whitened, statistics = self._whiten_covariances(
            lambda rows: kernel(latent[rows], inducing), covariance, diagonal
        )
        self._release_workspace(whitened)
        return statistics

    def _split_rows(self, backend: Backend, width: int) -> list[slice]:
        return backend.split_rows(len(self.values), width, max(1024 * width, 1 << 18))

    def _whiten_covariances(
        self, compute_cross: Callable[[slice], Array], inducing_covariance: Array, diagonal: Array
    ) -> tuple[Array, SufficientStatistics]:
        """Return the whitened cross-covariances and their sums. `compute_cross` must copy."""
        backend, whitener = get_backend(diagonal), compute_whitener(inducing_covariance, JITTER)
        xp, whitened = backend.xp, self._acquire_workspace(backend, len(whitener))

        def whiten_block(rows: slice) -> tuple[Array, Array]:
            nonlocal whitened
            block = backend.multiply_lower(whitener, compute_cross(rows), overwrite=True)
            whitened = backend.set_at(whitened, rows, block)
            return backend.compute_gram(block), backend.matmul(block.T, self.values[rows])

        def subtract_missing_rows(grams: Array, group: Index, rows: Index) -> Array:
            block = backend.take(whitened, rows)
            return backend.set_at(grams, group[0], gram - backend.compute_gram(block))

        gram, cross = xp.zeros(whitener.shape), xp.zeros((len(whitener), self.n_columns))
        blocks = self._split_rows(backend, len(gram))
        for block_gram, block_cross in backend.map_blocks(whiten_block, blocks):
            gram += block_gram
            cross += block_cross
        grams = backend.set_at(xp.empty((1 + len(self.missing_patterns), *gram.shape)), 0, gram)
        missing_rows = self._list_missing_rows(slice(0, len(diagonal)))
        grams = backend.fold_indices(subtract_missing_rows, grams, *missing_rows, is_parallel=True)
        variances = xp.einsum("n,ng->g", diagonal, self.group_mask)
        return whitened, self._build_statistics(whitener, cross, grams, variances)

    def _list_missing_rows(self, block: slice) -> tuple[list[Index], list[Index]]:
        """Return the groups that miss some rows of `block`, and those rows' indices within it."""
        groups, rows = [], []
        for group, pattern in enumerate(self.missing_patterns, 1):
            start, stop = pattern.rows.searchsorted((block.start, block.stop))
            if start < stop:
                groups.append(np.array([group]))
                rows.append(pattern.rows[start:stop] - block.start)
        return groups, rows

    def _map_gradients[T](
        self, whitened: Array, bound: InducingPosterior, function: Callable[..., T]
    ) -> list[T]:
        """Pass each block of rows, and the gradients in its covariances and variances."""
        backend, whitener = get_backend(whitened), bound.statistics.whitener
        gram_weights = 2 * bound.gram_gradient
        row_weights = backend.multiply_lower(whitener, gram_weights.sum(axis=0), transpose=True)
        value_weights = (bound.kernel_weights / bound.noise_variance).T
        diagonal_gradient = backend.xp.einsum("ng,g->n", self.group_mask, bound.variance_gradient)

        def process_block(block: slice) -> T:
            def add_missing_rows(total: Array, group: Index, rows: Index) -> Array:
                change = backend.matmul(backend.take(whitened[block], rows), gram_weights[group[0]])
                return backend.add_at(total, rows, change)

            gradient = backend.matmul(whitened[block], row_weights)
            gradient += backend.matmul(self.values[block], value_weights)
            if self.missing_patterns:
                excess, indices = backend.xp.zeros(gradient.shape), self._list_missing_rows(block)
                excess = backend.fold_indices(add_missing_rows, excess, *indices)
                gradient -= backend.matmul(excess, whitener)
            return function(block, gradient, diagonal_gradient[block])

        results = list(backend.map_blocks(process_block, self._split_rows(backend, len(whitener))))
        self._release_workspace(whitened)
        return results

    def evaluate_covariances(
        self, cross: Array, inducing_covariance: Array, diagonal: Array, noise_sd: Array
    ) -> ValueAndGradients:
        whitened, statistics = self._whiten_covariances(
            lambda rows: cross[rows].copy(), inducing_covariance, diagonal
        )
        bound = InducingPosterior(statistics, noise_sd)
        blocks = self._map_gradients(whitened, bound, lambda _, *gradients: gradients)
        concatenate = get_backend(cross).xp.concatenate
        cross_gradient, diagonal_gradient = map(concatenate, zip(*blocks, strict=True))
        gradients = cross_gradient, bound.compute_covariance_gradient(JITTER), diagonal_gradient
        return bound.log_likelihood, *gradients, bound.noise_sd_gradient

    def evaluate_kernel(
        self, kernel: KernelSum, latent: Array, inducing: Array, noise_sd: Array
    ) -> ValueAndGradients:
        return self.linearize(kernel, latent, inducing, noise_sd)[1]()

    def linearize(
        self, kernel: KernelSum, latent: Array, inducing: Array, noise_sd: Array
    ) -> tuple[InducingPosterior, Callable[[], ValueAndGradients]]:
        """Return the bound, and a function that completes `evaluate_kernel`, to be called once."""
        count, vjps = len(inducing), dict[int, Callable[..., list[Array]]]()

        def compute_cross(rows: slice) -> Array:
            if len(latent) * count > _MAX_CACHED_ENTRIES:
                vjps[rows.start] = partial(kernel.compute_vjp, latent[rows], inducing)
                return kernel(latent[rows], inducing)
            cross, vjps[rows.start] = kernel.linearize(latent[rows], inducing)
            return cross

        covariance, compute_inducing_vjp = kernel.linearize(inducing, inducing)
        diagonal = kernel.compute_diagonal(latent)[0]
        whitened, statistics = self._whiten_covariances(compute_cross, covariance, diagonal)
        bound = InducingPosterior(statistics, noise_sd)

        def compute_vjp(rows: slice, *gradients: Array) -> list[Array]:
            stacked, *parameter_gradients = vjps.pop(rows.start)(*gradients)
            return [stacked[:-count], stacked[-count:], *parameter_gradients]

        def compute_gradients() -> ValueAndGradients:
            stacked, *initial = compute_inducing_vjp(bound.compute_covariance_gradient(JITTER))
            initial = [stacked[:count] + stacked[count:], *initial]
            blocks = self._map_gradients(whitened, bound, compute_vjp)
            latent_blocks, *others = zip(*blocks, strict=True)
            inducing_gradient, *parameter_gradients = map(sum, others, initial, strict=True)
            gradients = get_backend(latent).xp.concatenate(latent_blocks), inducing_gradient
            return bound.log_likelihood, *gradients, bound.noise_sd_gradient, *parameter_gradients

        return bound, compute_gradients
