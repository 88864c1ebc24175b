"""A Matérn 3/2 process of unit variance over time, plus independent noise of sd `scatter`.

The state (value, velocity) is Markov, so its precision is banded and costs linear time. A row's
key is a complex number: its sequence index is the real part, and its time the imaginary part.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import get_lapack_funcs
from scipy.sparse.linalg import splu

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, split_rows

type Keys = NDArray[np.complex128]
# Parameters are complex during complex-step differentiation.
type Parameter = NDArray[np.inexact] | complex

# Added to each transition's variance, so that rows with equal times need no special case.
_JITTER = 1e-9
_MAX_CORRELATED_TIMESCALES = 30.0
_COMPLEX_STEP = 1e-9
_BANDWIDTH = 3
_NEIGHBOR_COUNT = 32


@dataclass(frozen=True, eq=False)
class TemporalDensity:
    """The density of the latent coordinates of `rows`, which are sorted by sequence and time.

    `gaps` is the time since the previous row, and infinite where a sequence starts.
    """

    rows: Index
    gaps: Array

    @classmethod
    def from_keys(cls, keys: Keys, rows: Index) -> TemporalDensity:
        rows = rows[np.argsort(keys[rows], kind="stable")]
        steps = np.diff(keys[rows], prepend=-1)
        return cls(rows, np.where(steps.real == 0, steps.imag, np.inf))

    def __call__(self, latent: Array, timescale: Array, scatter: Array) -> tuple[Array, ...]:
        """Return the log density of `latent`, (N, Q), and its gradient in each argument."""
        value, solved, *gradients = _differentiate(self.solve, latent, timescale, scatter)
        return value, -solved, *gradients

    def compute_variance_term(
        self, variances: Array, timescale: Array, scatter: Array
    ) -> tuple[Array, ...]:
        """Return -sum(variances * diag(precision)) / 2, and its gradient in each argument.

        Added to the log density at their means, this is the expected log density of independent
        normal coordinates with these `variances`, (N, Q).
        """
        return _differentiate(self._evaluate_variance_term, variances, timescale, scatter)

    def solve(
        self, latent: Array, timescale: Parameter, scatter: Parameter
    ) -> tuple[np.inexact, NDArray]:
        """Return the log density, and the inverse covariance times `latent`."""
        band, log_det = self._build_precision(timescale, scatter)
        values = latent[self.rows]
        right_side = np.zeros((band.shape[1], values.shape[1]), band.dtype, order="F")
        right_side[::2] = values / scatter**2
        solve_banded = get_lapack_funcs("gbsv", [band])
        factor, _, states, _ = solve_banded(_BANDWIDTH, _BANDWIDTH, band, right_side, True, True)
        pivots = factor[2 * _BANDWIDTH]
        log_det += np.log(pivots * np.sign(pivots.real)).sum()
        log_det += len(values) * (LOG_2PI + 2 * np.log(scatter))
        solved = np.zeros(latent.shape, band.dtype)
        solved[self.rows] = (values - states[::2]) / scatter**2
        return -(values.shape[1] * log_det + np.sum(latent * solved)) / 2, solved

    def _evaluate_variance_term(
        self, variances: Array, timescale: Parameter, scatter: Parameter
    ) -> tuple[np.inexact, NDArray]:
        """A state's marginal precision combines the forward and backward Schur complements."""
        band = self._build_precision(timescale, scatter)[0][_BANDWIDTH:]
        blocks = band[_BANDWIDTH, ::2], band[_BANDWIDTH + 1, ::2], band[_BANDWIDTH, 1::2]
        backward = _compute_schur_complements(band[::-1, ::-1])[::-1, ::-1]
        value, cross, velocity = _compute_schur_complements(band) + backward - np.array(blocks)
        state_variance = velocity / (value * velocity - cross**2)
        gradient = np.zeros(variances.shape, band.dtype)
        gradient[self.rows] = (state_variance[:, None] / scatter**2 - 1) / (2 * scatter**2)
        return np.sum(variances * gradient), gradient

    def _build_precision(self, timescale: Parameter, scatter: Parameter) -> tuple[NDArray, NDArray]:
        """Return the states' posterior precision as a LAPACK band, and log |prior covariance|."""
        is_correlated = self.gaps < _MAX_CORRELATED_TIMESCALES * np.asarray(timescale).real
        step = np.divide(np.sqrt(3) * np.where(is_correlated, self.gaps, 0), timescale)
        transition = is_correlated * np.exp(-step) * np.array([[1 + step, step], [-step, 1 - step]])
        transposed = transition.swapaxes(0, 1)
        (a, b), (_, d) = (1 + _JITTER) * np.eye(2)[:, :, None] - _multiply(transition, transposed)
        determinant = a * d - b * b
        diagonal = np.array([[d, -b], [-b, a]]) / determinant
        lower = -_multiply(diagonal, transition)
        diagonal[:, :, :-1] -= _multiply(transposed, lower)[:, :, 1:]
        diagonal[0, 0] += 1 / scatter**2

        band = np.zeros((3 * _BANDWIDTH + 1, 2 * len(step)), step.dtype, order="F")
        for i, j in np.ndindex(2, 2):
            band[2 * _BANDWIDTH + i - j, j::2] = diagonal[i, j]
            band[2 * _BANDWIDTH + 2 + i - j, j:-2:2] = lower[i, j, 1:]
            band[2 * _BANDWIDTH - 2 + j - i, 2 + i :: 2] = lower[i, j, 1:]
        return band, np.log(determinant).sum()


def _differentiate(
    function: Callable[..., tuple[np.inexact, NDArray]], array: Array, *parameters: Array
) -> tuple[Array, ...]:
    """Return both results of `function`, then the first one's complex-step derivatives."""
    derivatives = []
    for step in 1j * _COMPLEX_STEP * np.diag(parameters):
        value, by_row = function(array, *(parameters + step))
        derivatives.append(value.imag / step.imag.sum())
    return np.asarray(value.real), by_row.real, *derivatives


def _compute_schur_complements(band: NDArray) -> NDArray:
    """Return the three entries of each 2 x 2 pivot block of a symmetric banded matrix."""
    # LAPACK's banded LU always pivots, and its Cholesky conjugates a complex step.
    offsets, size = np.arange(_BANDWIDTH, -_BANDWIDTH - 1, -1), band.shape[1]
    matrix = sparse.dia_array((band, offsets), (size, size)).tocsc()
    try:
        upper = splu(matrix, "NATURAL", diag_pivot_thresh=0).U
    except RuntimeError as error:
        raise np.linalg.LinAlgError("The temporal precision is singular.") from error
    pivots, cross = upper.diagonal(), upper.diagonal(1)[::2]
    return np.array([pivots[::2], cross, pivots[1::2] + cross**2 / pivots[::2]])


def _multiply(left: NDArray, right: NDArray) -> NDArray:
    """Multiply 2 x 2 matrices that are stacked on the last axis."""
    return left[:, :1] * right[:1] + left[:, 1:] * right[1:]


def compute_matern(left: Keys, right: Keys, timescale: Array | float, order: int) -> Array:
    """Return the covariances of a process with `order` derivatives: 0, 1 or 2."""
    steps = np.sqrt(2 * order + 1) * np.abs((left - right).imag) / timescale
    polynomial = 1 + steps * ((order > 0) + (order > 1) / 3 * steps)
    return polynomial * np.exp(-steps) * (left.real == right.real)


def predict_path(
    training_keys: Keys,
    latent: Array,
    noise_variance: Array,
    query_keys: Keys,
    excluded_rows: Index,
    timescale: Array | float,
    order: int = 1,
) -> tuple[Array, Array]:
    """Return the process's mean and variance at `query_keys`, from the nearest training rows.

    `training_keys` is sorted. `noise_variance` is each training row's variance about the process.
    Each query ignores the training row that `excluded_rows` gives for it, or none for -1.
    """

    count = min(_NEIGHBOR_COUNT, len(training_keys))
    starts = (training_keys.searchsorted(query_keys) - count // 2).clip(0, len(latent) - count)
    mean, variance = np.empty((2, len(query_keys), latent.shape[1]))
    for block in split_rows(len(query_keys), latent.shape[1] * count**2, 1 << 20):
        neighbors = starts[block, None] + np.arange(count)
        keys, mask = training_keys[neighbors], neighbors != excluded_rows[block, None]
        cross = (compute_matern(keys, query_keys[block, None], timescale, order) * mask)[:, None]
        gram = compute_matern(keys[..., None], keys[:, None], timescale, order)
        gram *= mask[:, None] * mask[..., None]
        gram = gram[:, None] + noise_variance[neighbors].mT[..., None] * np.eye(count)
        weights = np.linalg.solve(gram, cross[..., None])[..., 0]
        mean[block] = np.vecdot(weights, latent[neighbors].mT)
        variance[block] = 1 - np.vecdot(weights, cross)
    return mean, np.maximum(variance, 0)
