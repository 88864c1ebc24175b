"""The exact likelihood to within a tolerance, by the cheapest method, for an optimizer.

A smooth kernel matrix has a low numerical rank, so a few rows as inducing points make the
collapsed bound tight. A rough one is well conditioned, so single precision suffices.
"""

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.exact import ExactMarginalLikelihood, ValueAndGradients
from bayesmanifold.gp.inducing import estimate_exact_cost, estimate_sparse_cost
from bayesmanifold.gp.kernels import Kernel, KernelSum
from bayesmanifold.gp.pivots import select_pivots

#: With fewer rows, the calls cost more than the arithmetic.
MIN_ROWS = 150
# The bound's gap, over the tolerance: at new pivots, and below which there are too many.
_INITIAL_GAP, _MIN_GAP = 0.25, 0.002
# While the rank is too high, it is measured at doubling intervals of up to this many calls.
_MAX_RETRY_INTERVAL = 32
# Below this rank the calls cost more than the arithmetic.
_MIN_USEFUL_RANK = 30
_SINGLE_PRECISION_COST = 0.6
_EPSILON = float(np.finfo(np.float32).eps)
# Limits on single precision: its error over the tolerance, and epsilon times the condition number.
_MAX_ROUNDING_ERROR, _MAX_RELATIVE_ERROR = 0.02, 0.05


def reduce_precision[K: Kernel](
    kernel: K, latent: Array, noise_sd: Array, max_error: float = _MAX_RELATIVE_ERROR
) -> K | KernelSum:
    """Return a single-precision kernel, if epsilon times the condition number is small enough."""
    if np.ndim(noise_sd) or not isinstance(kernel, KernelSum) or not kernel.backend.is_blocked:
        return kernel
    condition = len(latent) + kernel.compute_diagonal(latent)[0].sum() / noise_sd**2
    is_accurate = _EPSILON * condition < min(max_error, _MAX_RELATIVE_ERROR)
    return kernel.astype(np.float32) if is_accurate and len(latent) >= MIN_ROWS else kernel


class AdaptiveLikelihood:
    """A `Solver` whose log density is within about `tolerance` nats of the exact one.

    It keeps its pivots between calls, so it is not thread-safe, nor a function of the inputs alone.
    Under JAX, whose shapes are static, it is exact.
    """

    def __init__(self, values: Array, tolerance: float) -> None:
        self._exact, self._bound = ExactMarginalLikelihood(values), CollapsedBound(values)
        self.evaluate_covariances, self.tolerance = self._exact.evaluate_covariances, tolerance
        missing, ranks = np.isnan(values), np.arange(1, len(values))
        budget = _SINGLE_PRECISION_COST * estimate_exact_cost(missing)
        self._max_rank = int(np.sum(estimate_sparse_cost(missing, ranks) < budget))
        self._pivots: Index | None = None
        self._exact_call_count = 0

    def evaluate_kernel(
        self, kernel: KernelSum, latent: Array, noise_sd: Array
    ) -> ValueAndGradients:
        if not get_backend(latent).is_blocked:
            return self._exact.evaluate_kernel(kernel, latent, noise_sd)
        if results := self._evaluate_bound(kernel, latent, noise_sd):
            self._exact_call_count = 0
            return results
        self._exact_call_count += 1
        # Each entry of K is off by epsilon, in a gradient whose norm is about N sqrt(D) / σ².
        max_error = _MAX_ROUNDING_ERROR * self.tolerance / np.sqrt(self._exact.n_columns)
        kernel = reduce_precision(kernel, latent, noise_sd, max_error)
        return self._exact.evaluate_kernel(kernel, latent, noise_sd)

    def _evaluate_bound(
        self, kernel: KernelSum, latent: Array, noise_sd: Array
    ) -> ValueAndGradients | None:
        if self._pivots is not None:
            bound, finish = self._bound.linearize(kernel, latent, latent[self._pivots], noise_sd)
            is_minimal = len(self._pivots) <= _MIN_USEFUL_RANK
            if _MIN_GAP * (not is_minimal) <= abs(bound.trace_term) / self.tolerance <= 1:
                return self._merge_gradients(self._pivots, *finish())
        self._pivots = self._select_pivots(kernel, latent, noise_sd)
        if self._pivots is None:
            return None
        bound, finish = self._bound.linearize(kernel, latent, latent[self._pivots], noise_sd)
        # With very little noise, the jitter alone exceeds the tolerance.
        if not bound.trace_term <= self.tolerance:
            self._pivots = None
            return None
        return self._merge_gradients(self._pivots, *finish())

    def _select_pivots(self, kernel: KernelSum, latent: Array, noise_sd: Array) -> Index | None:
        is_due = self._exact_call_count.bit_count() <= 1
        is_due |= self._exact_call_count % _MAX_RETRY_INTERVAL == 0
        if self._max_rank < _MIN_USEFUL_RANK or not is_due:
            return None
        max_variance = self._bound.compute_max_variance(_INITIAL_GAP * self.tolerance, noise_sd)
        return select_pivots(kernel, latent, max_variance, self._max_rank)

    @staticmethod
    def _merge_gradients(pivots: Index, *results: Array | float) -> ValueAndGradients:
        value, latent_gradient, inducing_gradient, *others = map(np.asarray, results)
        latent_gradient[pivots] += inducing_gradient
        return value, latent_gradient, *others
