"""The bound over normal latent coordinates (Titsias and Lawrence 2010), for an RBF kernel.

A row's expected covariance with an inducing point, or with a pair of them, is the exponential of
an inner product of the row's terms and the point's. So the psi statistics are matrix products.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from types import ModuleType

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, split_rows
from bayesmanifold.gp.collapsed import GroupedColumns
from bayesmanifold.gp.exact import ValueAndGradients
from bayesmanifold.gp.inducing_posterior import (
    InducingPosterior,
    SufficientStatistics,
    compute_whitener,
)

#: These statistics are whitened after summation, which needs more than `collapsed.JITTER`.
JITTER = 1e-6
_BLOCK_ENTRIES = 1 << 16
_MAX_CACHED_ENTRIES = 1 << 24
_MIN_EXPONENT = -100.0


def compute_psi_terms(
    points: Sequence[Array], lengthscale: Array | float, count: int, xp: ModuleType = np
) -> list[Array]:
    """Return the rows' and points' terms, those for pairs, and the points' unit covariance.

    `points` holds the rows' means, their standard deviations and `count` inducing points. `xp` is
    NumPy or `pytensor.tensor`.
    """
    latent, latent_sd, inducing = (values / lengthscale for values in points)

    def stack_columns(*parts: Array) -> Array:
        return xp.concatenate([part if part.ndim == 2 else part[:, None] for part in parts], axis=1)

    def compute_terms(power: int, centers: Array, offset: Array) -> list[Array]:
        variance = 1 + power * latent_sd * latent_sd
        linear_term = power * latent / variance
        constant = -(xp.log(variance) + linear_term * latent).sum(axis=1) / 2
        return [
            stack_columns(xp.ones_like(constant), constant, linear_term, power / variance),
            stack_columns(offset, xp.ones_like(offset), centers, -centers * centers / 2),
        ]

    first, second = np.tril_indices(count)
    differences = inducing[:, None, :] - inducing[None, :, :]
    squared_distances = (differences * differences).sum(axis=2)
    midpoints = (inducing[first] + inducing[second]) / 2
    return [
        *compute_terms(1, inducing, xp.zeros_like(inducing[:, 0])),
        *compute_terms(2, midpoints, -squared_distances[first, second] / 4),
        xp.exp(-squared_distances / 2),
    ]


def _compute_expectations(rows: Array, points: Array, out: Array | None = None) -> Array:
    backend = get_backend(rows)
    return backend.compute_clipped_exp(backend.matmul(rows, points.T), _MIN_EXPONENT, out)


class ExpectedCollapsedBound(GroupedColumns):
    """A `DensityFunction` of `compute_psi_terms`, then the amplitude and `noise_sd`."""

    supports_jax = True

    def _sum_over_rows(self, function: Callable[[list[slice]], Array], pairs: Array) -> Array:
        """Sum `function` over cache-sized blocks of rows, grouped into a few tasks for threads."""
        backend, max_entries = get_backend(pairs), max(_BLOCK_ENTRIES, 16 * len(pairs))
        blocks = backend.split_rows(len(self.values), len(pairs), max_entries)
        tasks = split_rows(len(blocks), 1, max(4, -(-len(blocks) // 8)))
        return reduce(add, backend.map_blocks(function, [blocks[task] for task in tasks]))

    def compute_statistics(
        self, terms: Sequence[Array], amplitude: Array, cache: Array | None = None
    ) -> SufficientStatistics:
        """`cache` receives the pairs' expectations, for the gradient."""
        rows, points, pair_rows, pairs, unit_covariance = terms
        backend = get_backend(rows)

        def sum_blocks(blocks: list[slice]) -> Array:
            total = backend.xp.zeros((self.group_mask.shape[1], len(pairs)))
            for block in blocks:
                out = None if cache is None else cache[block]
                expectations = _compute_expectations(pair_rows[block], pairs, out)
                total += backend.matmul(self.group_mask[block].T, expectations)
            return total

        def whiten_gram(_: None, packed: Array) -> tuple[None, Array]:
            half = backend.multiply_lower(whitener, packed[pair_indices])
            return None, backend.multiply_lower(whitener, half.T)

        whitener = compute_whitener(unit_covariance, JITTER)
        first, second = np.tril_indices(len(whitener))
        pair_indices = np.empty(whitener.shape, np.intp)
        pair_indices[first, second] = pair_indices[second, first] = np.arange(len(pairs))
        totals = amplitude**2 * self._sum_over_rows(sum_blocks, pairs)
        grams = backend.xp.asarray(backend.scan(whiten_gram, None, totals)[1])
        cross = backend.matmul(self.values.T, _compute_expectations(rows, points))
        cross = amplitude * backend.multiply_lower(whitener, cross).T
        variances = amplitude**2 * self.group_mask.sum(axis=0)
        return self._build_statistics(whitener / amplitude, cross, grams, variances)

    def __call__(self, *inputs: Array) -> ValueAndGradients:
        rows, points, pair_rows, pairs, unit_covariance, amplitude, noise_sd = inputs
        backend, cache = get_backend(rows), None
        xp, matmul = backend.xp, backend.matmul
        if backend.is_blocked and len(rows) * len(pairs) <= _MAX_CACHED_ENTRIES:
            cache = self._acquire_workspace(backend, len(pairs))
        statistics = self.compute_statistics(inputs[:-2], amplitude, cache)
        bound = InducingPosterior(statistics, noise_sd)
        value_weights = (amplitude**2 / bound.noise_variance * bound.kernel_weights).T
        exponent_gradient = matmul(self.values, value_weights) * _compute_expectations(rows, points)

        def pack_gradient(_: None, gradient: Array) -> tuple[None, Array]:
            return None, bound.unwhiten_gradient(gradient)[first, second]

        first, second = np.tril_indices(len(unit_covariance))
        pair_weights = xp.asarray(backend.scan(pack_gradient, None, bound.gram_gradient)[1])
        pair_weights *= amplitude**4 * (1 + (first != second))
        # With one group, each pair's weight can be folded into the products' other operands.
        folded_weights = np.ones(1) if self.missing_patterns else pair_weights[0]
        weighted_pairs, row_gradient = folded_weights[:, None] * pairs, xp.empty(pair_rows.shape)

        def sum_blocks(blocks: list[slice]) -> Array:
            nonlocal row_gradient
            total = xp.zeros(pairs.shape[::-1])
            for block in blocks:
                terms = pair_rows[block]
                weights = _compute_expectations(terms, pairs) if cache is None else cache[block]
                if self.missing_patterns:
                    weights *= matmul(self.group_mask[block], pair_weights)
                row_gradient = backend.set_at(row_gradient, block, matmul(weights, weighted_pairs))
                total += matmul(terms.T, weights)
            return total

        pair_gradient = folded_weights * self._sum_over_rows(sum_blocks, pairs)
        if cache is not None:
            self._release_workspace(cache)
        quadratic_terms = xp.sum(bound.gram_gradient * statistics.grams)
        quadratic_terms += bound.variance_gradient @ statistics.variances
        return (
            bound.log_likelihood,
            matmul(exponent_gradient, points),
            matmul(exponent_gradient.T, rows),
            row_gradient,
            pair_gradient.T,
            amplitude**2 * bound.compute_covariance_gradient(JITTER),
            (2 * quadratic_terms + xp.sum(bound.cross_gradient * statistics.cross)) / amplitude,
            bound.noise_sd_gradient,
        )
