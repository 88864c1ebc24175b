"""Add an observed data matrix to the current PyMC model. Arguments are not validated here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.backend.ops import DensityFunction, RowDensities, fuse_density
from bayesmanifold.backend.random_variables import FunctionRV
from bayesmanifold.gp.adaptive import MIN_ROWS, AdaptiveLikelihood
from bayesmanifold.gp.collapsed import JITTER, CollapsedBound
from bayesmanifold.gp.exact import (
    BlockedMarginalLikelihood,
    ExactMarginalLikelihood,
    GPDensity,
    Solver,
)
from bayesmanifold.gp.expected import ExpectedCollapsedBound, compute_psi_terms
from bayesmanifold.gp.inducing_posterior import compute_whitener
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.linear.dual import prepare_dual_density
from bayesmanifold.linear.factor import compute_row_log_densities, prepare_factor_density


def _return_rows(values: Array) -> Array:
    return values


@dataclass(frozen=True, eq=False)
class Observed:
    """An observed variable that has every one of the user's rows.

    Attributes
    ----------
    values
        An array, or a tensor such as `pm.Data`. NaN marks a missing value.
    mean
        The columns' fixed means. None takes those of the current values.
    select_rows, expand_rows
        From all rows to those that the likelihood counts, and back.
    """

    name: str
    values: Array | TensorVariable
    dims: Sequence[str] | None = None
    mean: Array | None = None
    select_rows: Callable[[Array], Array] = _return_rows
    expand_rows: Callable[[Array], Array] = _return_rows

    @property
    def tensor(self) -> TensorVariable:
        # As a constant, an array keeps its NaN, which PyMC would otherwise impute.
        return self.values if isinstance(self.values, TensorVariable) else pt.constant(self.values)

    def center_rows(self, values: Array) -> Array:
        mean = np.nanmean(values, axis=0) if self.mean is None else self.mean
        return self.select_rows(values) - mean


def observe_rows(
    observed: Observed,
    parameters: Sequence[TensorVariable],
    signature: str,
    densities: RowDensities,
    draw: Callable[..., Array],
) -> TensorVariable:
    """Observe independent rows, with a term for each. `draw` takes a generator and a row count."""
    data = observed.tensor

    def draw_rows(rng: np.random.Generator, size: tuple[int, ...], *inputs: Array) -> Array:
        return draw(rng, int(np.prod(size)), *inputs).reshape(*size, -1)

    variable = FunctionRV(densities, draw_rows, signature=signature)
    size = [data.type.shape[0] or data.shape[0]]
    return variable.add_to_model(observed.name, parameters, size, observed=data, dims=observed.dims)


def _observe_columns(
    observed: Observed,
    parameters: Sequence[TensorVariable],
    prepare: Callable[[Array], DensityFunction],
    draw: Callable[..., Array],
    transform_inputs: Callable[..., Sequence[TensorVariable]] = lambda *inputs: inputs,
) -> TensorVariable:
    """Observe dependent rows, with one term. `prepare` and `draw` deal in centered values."""
    tensors, data = list(map(pt.as_tensor, parameters)), observed.tensor
    cores = [",".join(f"p{i}_{axis}" for axis in range(t.ndim)) for i, t in enumerate(tensors)]
    mean = observed.mean
    if mean is None:
        mean = pt.where(pt.isnan(data), 0, data).sum(axis=0) / (~pt.isnan(data)).sum(axis=0)

    def prepare_values(values: Array) -> DensityFunction:
        return prepare(observed.center_rows(values))

    def compute_log_density(
        value: TensorVariable, _rows: TensorVariable, _mean: TensorVariable, *inputs: TensorVariable
    ) -> TensorVariable:
        return fuse_density(prepare_values, value, *transform_inputs(*inputs))

    def draw_values(
        rng: np.random.Generator, size: object, _rows: TensorVariable, mean: Array, *inputs: Array
    ) -> Array:
        return observed.expand_rows(mean + draw(rng, len(mean), *inputs))

    # This placeholder gives PyMC the number of rows.
    rows = np.zeros(data.type.shape[0]) if data.type.shape[0] else pt.zeros(data.shape[:1])
    signature = ",".join(f"({core})" for core in ["n", "d", *cores]) + "->(n,d)"
    variable = FunctionRV(compute_log_density, draw_values, signature=signature)
    inputs = [rows, mean, *tensors]
    return variable.add_to_model(observed.name, inputs, None, observed=data, dims=observed.dims)


def observe_ppca(
    observed: Observed, loadings: TensorVariable, mu: TensorVariable, noise_sd: TensorVariable
) -> TensorVariable:
    def draw(rng: np.random.Generator, count: int, loadings: Array, mu: Array, sd: Array) -> Array:
        return rng.normal(rng.normal(size=(count, loadings.shape[1])) @ loadings.T + mu, sd)

    densities = RowDensities(compute_row_log_densities, prepare_factor_density)
    signature = f"(d,q),(d),({'d' * noise_sd.ndim})->(d)"
    return observe_rows(observed, [loadings, mu, noise_sd], signature, densities, draw)


def observe_dual_ppca(
    observed: Observed, scaled_latent: TensorVariable, noise_sd: TensorVariable
) -> TensorVariable:
    def draw(rng: np.random.Generator, count: int, latent: Array, noise_sd: Array) -> Array:
        return rng.normal(latent @ rng.normal(size=(latent.shape[1], count)), noise_sd)

    return _observe_columns(
        observed,
        [scaled_latent, noise_sd],
        lambda centered: prepare_dual_density(centered, per_feature=np.ndim(noise_sd) > 0),
        draw,
    )


def observe_gp(
    observed: Observed,
    kernel: KernelSpec | pm.gp.cov.BaseCovariance,
    latent: TensorVariable,
    noise_sd: TensorVariable,
    inducing: TensorVariable | None = None,
    blocks: Sequence[Index] | None = None,
    tolerance: float = 0.0,
    **parameters: TensorVariable,
) -> TensorVariable:
    """`parameters` are those of a `KernelSpec`. With a `tolerance`, see `AdaptiveLikelihood`."""
    points = [pt.as_tensor(matrix) for matrix in (latent, inducing) if matrix is not None]
    spec = kernel if isinstance(kernel, KernelSpec) else None
    if spec:
        inputs = [*points, noise_sd, *(parameters[name] for name in spec.owners)]
    elif inducing is None:
        inputs = [kernel(*points), noise_sd]  # type: ignore[operator]
    else:
        inputs = [kernel(*points), kernel(points[1]), kernel(points[0], diag=True), noise_sd]  # type: ignore[operator]

    def prepare_exact(centered: Array) -> Solver:
        if tolerance and spec and len(centered) >= MIN_ROWS:
            return AdaptiveLikelihood(centered, tolerance / len(blocks or [None]))
        return ExactMarginalLikelihood(centered)

    def prepare(centered: Array) -> DensityFunction:
        if blocks:
            return GPDensity(BlockedMarginalLikelihood(centered, blocks, prepare_exact), spec)
        return GPDensity(
            prepare_exact(centered) if inducing is None else CollapsedBound(centered), spec
        )

    def draw(rng: np.random.Generator, column_count: int, *inputs: Array) -> Array:
        *covariances, noise_sd = inputs[: len(inputs) - len(parameters)]
        if spec:
            values = dict(zip(spec.owners, inputs[-len(parameters) :], strict=True))
            covariances = _compute_covariances(KernelSum(spec, values), *covariances)
        if inducing is None:
            return _draw_exact(rng, column_count, covariances[0], noise_sd, blocks)
        return _draw_sparse(rng, column_count, covariances, noise_sd)

    return _observe_columns(observed, inputs, prepare, draw)


def observe_variational_gp(
    observed: Observed,
    latent: TensorVariable,
    latent_sd: TensorVariable,
    inducing: TensorVariable,
    amplitude: TensorVariable,
    lengthscale: TensorVariable,
    noise_sd: TensorVariable,
) -> TensorVariable:
    """Observe the expectation of the collapsed bound of an RBF kernel, over normal coordinates.

    `inducing` must have a static shape. The KL divergence is left to the model.
    """
    count, rank = pt.as_tensor(inducing).type.shape
    sizes = *[len(observed.select_rows(observed.values))] * 2, count

    def transform_inputs(*inputs: TensorVariable) -> Sequence[TensorVariable]:
        *points, lengthscale, amplitude, noise_sd = inputs
        # JAX needs the shapes while the graph is built.
        points = [
            pt.specify_shape(matrix, (n, rank)) for matrix, n in zip(points, sizes, strict=True)
        ]
        return *compute_psi_terms(points, lengthscale, count, pt), amplitude, noise_sd

    def draw(rng: np.random.Generator, column_count: int, *inputs: Array) -> Array:
        mean, sd, inducing, lengthscale, amplitude, noise_sd = inputs
        parameters = {"amplitude": amplitude, "lengthscale": lengthscale}
        kernel = KernelSum(KernelSpec(("rbf",), ard=True), parameters)
        covariances = _compute_covariances(kernel, rng.normal(mean, sd), inducing)
        return _draw_sparse(rng, column_count, covariances, noise_sd)

    inputs = [latent, latent_sd, inducing, lengthscale, amplitude, noise_sd]
    return _observe_columns(observed, inputs, ExpectedCollapsedBound, draw, transform_inputs)


def _compute_covariances(
    kernel: KernelSum, latent: Array, inducing: Array | None = None
) -> list[Array]:
    if inducing is None:
        return [kernel(latent, latent)]
    return [
        kernel(latent, inducing),
        kernel(inducing, inducing),
        kernel.compute_diagonal(latent)[0],
    ]


def _draw_exact(
    rng: np.random.Generator,
    column_count: int,
    covariance: Array,
    noise_sd: Array,
    blocks: Sequence[Index] | None,
) -> Array:
    values = rng.normal(size=(len(covariance), column_count))
    for rows in blocks or [np.arange(len(values))]:
        variances, axes = np.linalg.eigh(covariance[np.ix_(rows, rows)])
        scales = np.sqrt(np.maximum(variances, 0)[:, None] + noise_sd**2)
        values[rows] = axes @ (scales * values[rows])
    return values


def _draw_sparse(
    rng: np.random.Generator, column_count: int, covariances: list[Array], noise_sd: Array
) -> Array:
    """The variance that the inducing points do not explain is drawn as more noise."""
    cross_covariance, inducing_covariance, diagonal = covariances
    whitened = cross_covariance @ compute_whitener(inducing_covariance, JITTER).T
    variance = np.maximum(diagonal - np.vecdot(whitened, whitened), 0)[:, None] + noise_sd**2
    mean = whitened @ rng.normal(size=(len(inducing_covariance), column_count))
    return rng.normal(mean, np.sqrt(variance))
