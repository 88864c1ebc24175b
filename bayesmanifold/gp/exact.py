"""The likelihood of a data matrix whose columns are independent draws from one Gaussian process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from bayesmanifold.backend.arrays import PADDING_INDEX, get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Mask
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.gp.spectral import SpectralFactorization

#: A log density, and then its gradient in each input.
type ValueAndGradients = tuple[Array | float, ...]


class MissingPattern(NamedTuple):
    """Columns that miss the same rows."""

    rows: Index
    columns: Index


def find_missing_patterns(missing: Mask) -> tuple[MissingPattern, ...]:
    """Group the incomplete columns by the rows that they miss."""
    groups: dict[bytes, list[int]] = {}
    for column in np.flatnonzero(missing.any(axis=0)):
        groups.setdefault(missing[:, column].tobytes(), []).append(int(column))
    return tuple(
        MissingPattern(np.flatnonzero(missing[:, columns[0]]), np.array(columns))
        for columns in groups.values()
    )


class Factorization:
    """A data matrix solved against its rows' covariance K, with missing values integrated out.

    One factorization serves every column: a missing pattern needs only its rows' block of K⁻¹.

    Parameters
    ----------
    lower
        K without the noise, in the lower triangle of a Fortran-ordered array. Overwritten.
    values
        The centered entries, (N, D), with any finite number for a missing one.
    n_columns
        How many columns `values` stands for, if it is a narrower factor of their scatter matrix.

    Attributes
    ----------
    whitener
        The inverse of K's lower Cholesky factor.
    weights
        K⁻¹ times `values`, zero in the missing entries.
    """

    def __init__(
        self,
        lower: Array,
        noise_sd: Array | float,
        values: Array,
        missing_patterns: tuple[MissingPattern, ...] = (),
        n_columns: int | None = None,
    ) -> None:
        backend = self._backend = get_backend(lower)
        xp, self.missing_patterns = backend.xp, missing_patterns
        self.n_columns = n_columns or values.shape[1]
        lower = backend.add_to_diagonal(lower, noise_sd**2)
        self.whitener = backend.compute_inverse_cholesky(lower)
        log_terms = self.n_columns * (xp.log(self.whitener.diagonal().astype(float)) - LOG_2PI / 2)
        total = log_terms.sum()
        #: For each stack of patterns: their indices, rows, column counts and blocks' whiteners.
        self._stacks: list[tuple[Index, Index, Index, Array]] = []
        if missing_patterns:
            values, normalizer = self._integrate_missing(xp.array(values, lower.dtype))
            total += normalizer
        whitened = backend.multiply_lower(self.whitener, values.T)
        self.log_likelihood: float = total - xp.square(whitened).sum(dtype=float) / 2
        self.weights = backend.multiply_lower(self.whitener, whitened, transpose=True).T

    @cached_property
    def _precision(self) -> Array:
        lower = self._backend.invert_from_cholesky(self.whitener.T.copy().T)
        return self._backend.symmetrize_lower(lower)

    def _integrate_missing(self, values: Array) -> tuple[Array, Array]:
        """Return the values with conditional means where missing, and their log normalizer."""
        backend, xp, patterns = self._backend, self._backend.xp, self.missing_patterns
        slopes, total = backend.matmul(self._precision, values), xp.zeros(())
        index_lists = *zip(*patterns, strict=True), list(np.arange(len(patterns))[:, None])
        for rows, columns, indices in backend.stack_indices(*index_lists):
            is_padding, counts = rows == PADDING_INDEX, np.sum(columns != PADDING_INDEX, axis=1)
            blocks = backend.take_blocks(self._precision, rows)
            if is_padding.any():
                blocks += is_padding[:, :, None] * xp.eye(rows.shape[1])
            factors = backend.compute_inverse_choleskys(blocks)
            entries = rows[:, :, None], columns[:, None, :]
            changes = backend.matmul(
                factors.mT, backend.matmul(factors, backend.take(slopes, entries))
            )
            values = backend.add_at(values, entries, -changes)
            log_terms = xp.log(factors.diagonal(axis1=1, axis2=2).astype(float))
            total += counts @ (log_terms + ~is_padding * (LOG_2PI / 2)).sum(axis=1)
            self._stacks.append((indices[:, 0], rows, counts, factors))
        return values, total

    @property
    def pattern_whiteners(self) -> list[Array]:
        """The inverse Cholesky factor of each missing pattern's block of K⁻¹."""
        factors = {
            index: factor
            for indices, *_, stack in self._stacks
            for index, factor in zip(indices, stack, strict=True)
        }
        sizes = (len(pattern.rows) for pattern in self.missing_patterns)
        return [factors[index][:size, :size] for index, size in enumerate(sizes)]

    def compute_gradient(self) -> Array:
        """Overwrite the whitener with the log-likelihood's gradient in K's lower triangle."""
        backend = self._backend
        if self.missing_patterns:
            lower = backend.xp.triu(self._precision).T
            directions = backend.xp.hstack([self.weights, self._factor_missing_covariance()])
        else:
            lower, directions = backend.invert_from_cholesky(self.whitener), self.weights
        gradient = backend.compute_lower_gram(directions, total=lower, scale=-self.n_columns)
        # An entry below the diagonal stands for its mirror image too.
        return backend.add_to_diagonal(gradient, -gradient.diagonal() / 2)

    def _factor_missing_covariance(self) -> Array:
        """Return K⁻¹ times a factor of the missing values' covariance, summed over the columns."""
        backend, dtype = self._backend, self._precision.dtype
        total = backend.xp.zeros(self._precision.shape, dtype)
        for _, rows, counts, factors in self._stacks:
            covariances = backend.matmul(factors.mT, factors)
            covariances *= counts[:, None, None].astype(dtype)
            total = backend.accumulate_blocks(total, rows, covariances)
        rows = np.unique(np.concatenate([pattern.rows for pattern in self.missing_patterns]))
        factor = backend.factor_cholesky(backend.take_blocks(total, rows[None])[0].T)
        return backend.multiply_lower(factor, self._precision[rows].T, transpose=True)


class ExactMarginalLikelihood:
    """A centered data matrix, (N, D) with NaN where missing, prepared for repeated evaluation.

    `noise_sd` is a scalar or has shape (D,), except in `factorize`, which takes a scalar.
    """

    def __init__(self, values: Array) -> None:
        self._centered, missing = values, np.isnan(values)
        self.missing_patterns, self.n_columns = find_missing_patterns(missing), values.shape[1]
        if not self.missing_patterns and self.n_columns > len(values):
            # The likelihood depends only on the rows' inner products, which this factor keeps.
            values = np.linalg.qr(values.T, mode="r").T
            missing = np.zeros(values.shape, bool)
        self.observed = 1.0 - missing
        self.values = np.asfortranarray(np.where(missing, 0.0, values))

    def factorize(self, lower: Array, noise_sd: Array | float) -> Factorization:
        return Factorization(lower, noise_sd, self.values, self.missing_patterns, self.n_columns)

    def compute_log_likelihood(self, lower: Array, noise_sd: Array) -> float:
        if np.ndim(noise_sd):
            return SpectralFactorization(lower, noise_sd, self._centered).log_likelihood
        return self.factorize(lower, noise_sd).log_likelihood

    def _evaluate_lower(self, lower: Array, noise_sd: Array) -> tuple[float, Array, Array]:
        if np.ndim(noise_sd):
            spectral = SpectralFactorization(lower, noise_sd, self._centered, with_gradient=True)
            return spectral.log_likelihood, *spectral.compute_gradients()
        factorization = self.factorize(lower, noise_sd)
        gradient = factorization.compute_gradient()
        return factorization.log_likelihood, gradient, 2 * noise_sd * gradient.trace(dtype=float)

    def evaluate_covariances(self, covariance: Array, noise_sd: Array) -> ValueAndGradients:
        # The transpose of the symmetric copy is in Fortran order.
        value, gradient, noise_gradient = self._evaluate_lower(covariance.copy().T, noise_sd)
        return value, (gradient + gradient.T) / 2, noise_gradient

    def evaluate_kernel(
        self, kernel: KernelSum, latent: Array, noise_sd: Array
    ) -> ValueAndGradients:
        """With a scalar `noise_sd` and no missing value, holds one N x N array throughout."""
        lower, compute_vjp = kernel.linearize_lower_triangle(latent)
        value, gradient, noise_gradient = self._evaluate_lower(lower, noise_sd)
        latent_gradient, *parameter_gradients = compute_vjp(gradient)
        return value, latent_gradient, noise_gradient, *parameter_gradients


class BlockedMarginalLikelihood:
    """`ExactMarginalLikelihood` where `blocks` partitions the rows into independent groups."""

    def __init__(
        self,
        values: Array,
        blocks: Sequence[Index],
        prepare_block: Callable[[Array], Solver] = ExactMarginalLikelihood,
    ) -> None:
        self.blocks = [(np.asarray(rows), prepare_block(values[rows])) for rows in blocks]
        self._inverse_order = np.argsort(np.concatenate(blocks))

    def evaluate_covariances(self, covariance: Array, noise_sd: Array) -> ValueAndGradients:
        backend = get_backend(covariance)
        gradient, (value, noise_gradient) = backend.xp.zeros(covariance.shape), backend.xp.zeros(2)
        for rows, likelihood in self.blocks:
            block = np.ix_(rows, rows)
            results = likelihood.evaluate_covariances(covariance[block], noise_sd)
            gradient = backend.set_at(gradient, block, results[1])
            value, noise_gradient = value + results[0], noise_gradient + results[2]
        return value, gradient, noise_gradient

    def evaluate_kernel(
        self, kernel: KernelSum, latent: Array, noise_sd: Array
    ) -> ValueAndGradients:
        def evaluate_block(block: tuple[Index, Solver]) -> ValueAndGradients:
            rows, likelihood = block
            with np.errstate(all="ignore"):  # the caller's state does not reach other threads
                return likelihood.evaluate_kernel(kernel, latent[rows], noise_sd)

        backend = get_backend(latent)
        results = backend.map_blocks(evaluate_block, self.blocks)
        values, latent_gradients, *others = zip(*results, strict=True)
        latent_gradient = backend.xp.concatenate(latent_gradients)[self._inverse_order]
        return sum(values), latent_gradient, *map(sum, others)


class Solver(Protocol):
    """Prepared data. Each method returns the log density, then its gradients in input order."""

    @property
    def evaluate_covariances(self) -> Callable[..., ValueAndGradients]:
        """Takes covariance matrices, then `noise_sd`."""

    @property
    def evaluate_kernel(self) -> Callable[..., ValueAndGradients]:
        """Takes a kernel, points and `noise_sd`. The kernel's parameters' gradients come last."""


@dataclass(frozen=True, eq=False)
class GPDensity:
    """A `DensityFunction` of a solver's inputs and then, given `spec`, the kernel's parameters."""

    solver: Solver
    spec: KernelSpec | None
    supports_jax = True

    def __call__(self, *inputs: Array) -> ValueAndGradients:
        if self.spec is None:
            return self.solver.evaluate_covariances(*inputs)
        count = len(self.spec.owners)
        kernel = KernelSum(self.spec, dict(zip(self.spec.owners, inputs[-count:], strict=True)))
        return self.solver.evaluate_kernel(kernel, *inputs[:-count])
