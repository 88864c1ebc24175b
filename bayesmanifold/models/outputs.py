"""An output is one observed matrix, with a kernel, an observation model and a solver."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.data import ClassLabels, Dataset
from bayesmanifold.gp.adaptive import reduce_precision
from bayesmanifold.gp.collapsed import GroupedColumns
from bayesmanifold.gp.definitions import KernelChoice, KernelDefinition, add_bias
from bayesmanifold.gp.exact import ExactMarginalLikelihood
from bayesmanifold.gp.inducing_posterior import InducingPosterior, SufficientStatistics
from bayesmanifold.gp.leave_one_out import LeaveOneOut
from bayesmanifold.gp.sparse_rows import SparseRows
from bayesmanifold.models.base import declare_amplitude
from bayesmanifold.models.observed import Observed
from bayesmanifold.models.solvers import Collapsed, GPParameters, Solver
from bayesmanifold.observations.gaussian import Gaussian, NoisePooling
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors

# With the noise floor, this keeps the covariance positive definite on noiseless data.
_MAX_AMPLITUDE_RATIO = 100.0
#: Learned coordinates can gather each class at a point, where its labels would have no noise.
LABEL_NOISE = Gaussian(min_noise=0.15)


class RowSelection(Protocol):
    """The rows that a likelihood counts, among the user's."""

    def select(self, values: Array) -> Array: ...

    def average(self, values: Array) -> Array: ...

    def expand(self, values: Array) -> Array: ...


@dataclass(frozen=True)
class Features:
    """Some columns of the data matrix."""

    columns: slice = slice(None)
    dim: str = "feature"

    def read(self, name: str, dataset: Dataset, rows: RowSelection) -> tuple[Observed, float]:
        """Return the observed variable, and the scale of its columns."""
        values, mean = dataset.values[:, self.columns], dataset.mean[self.columns]
        scale = float(np.sqrt(np.mean(dataset.column_sd[self.columns] ** 2)))
        return Observed(name, values, ("row", self.dim), mean, rows.select, rows.expand), scale


@dataclass(frozen=True)
class Classes:
    """The class labels, as +1 and -1. Duplicate rows average theirs."""

    center: bool = True

    def read(self, name: str, dataset: Dataset, rows: RowSelection) -> tuple[Observed, float]:
        selected = rows.average(signs := cast(ClassLabels, dataset.class_labels).signs)
        if not (scale := compute_label_scale(selected)):
            raise ValueError("Every distinct row has the same mix of labels: nothing to learn.")
        mean = self.center * selected.mean(axis=0)
        return Observed(name, signs, ("row", "class"), mean, rows.average, rows.expand), scale


def compute_label_scale(signs: Array) -> float:
    return float(np.sqrt(signs.var(axis=0).mean()))


@dataclass(frozen=True)
class Scope:
    """Where an output's variables are: under a `prefix`, or at an `index` on the `view` axis."""

    prefix: str = ""
    index: tuple[int, ...] = ()

    def qualify_dims(self, dims: Dims) -> Dims:
        leading = ("view",) * len(self.index)
        return {
            self.prefix + name: (*leading, *map(self.qualify_dim, variable_dims))
            for name, variable_dims in dims.items()
        }

    def qualify_dim(self, dim: str) -> str:
        return dim if dim == "component" else self.prefix + dim

    def get_value[T: (Array, TensorVariable)](self, variables: Mapping[str, T], name: str) -> T:
        values = variables[self.prefix + name]
        return values[self.index] if self.index else values

    def update(self, point: Point, name: str, values: Array, view_count: int) -> None:
        """Set a variable of the point, or this scope's entry of it."""
        name = self.prefix + name
        if self.index:
            stacked = np.array(point.get(name, np.zeros((view_count, *np.shape(values)))))
            stacked[self.index] = values
            values = stacked
        point[name] = np.asarray(values)


@dataclass(frozen=True)
class ColumnScope(Scope):
    """An output's `columns` of a variable with an entry for each of `feature_count` features."""

    columns: slice = slice(None)
    feature_count: int = 0

    def get_value[T: (Array, TensorVariable)](self, variables: Mapping[str, T], name: str) -> T:
        return variables[name][self.columns]

    def update(self, point: Point, name: str, values: Array, view_count: int) -> None:
        point[name] = np.array(point.get(name, np.zeros(self.feature_count)))
        point[name][self.columns] = values


@dataclass(frozen=True)
class Output:
    """The specification. `bounds_lengthscale` keeps MAP's above the spacing of the rows."""

    name: str = "X"
    kernel: KernelChoice = "rbf"
    observation: Gaussian = Gaussian()
    solver: Solver = Collapsed()
    source: Features | Classes = Features()
    ard: bool = False
    kernel_scope: Scope = Scope()
    noise_scope: Scope = Scope()
    bounds_lengthscale: bool = False


@dataclass(frozen=True, eq=False)
class GPOutput:
    """An `Output` that is bound to its data.

    Attributes
    ----------
    view_scales
        The scales of all outputs on the `view` axis.
    noise_pooling
        The prior of all features' noise levels, if each has its own.
    mean_variance
        The prior variance of each column's mean about the observed one, which is integrated out.
    """

    spec: Output
    definition: KernelDefinition
    solver: Solver
    observed: Observed
    scale: float
    typical_lengthscale: Array | float
    min_lengthscale: float = 0.0
    view_scales: tuple[float, ...] = ()
    noise_pooling: NoisePooling | None = None
    mean_variance: float = 0.0

    @cached_property
    def centered(self) -> Array:
        """The rows that the likelihood counts, less the column means."""
        return self.observed.center_rows(self.observed.values)

    @cached_property
    def exact_likelihood(self) -> ExactMarginalLikelihood:
        return ExactMarginalLikelihood(self.centered)

    @cached_property
    def _grouped_columns(self) -> GroupedColumns:
        return GroupedColumns(self.centered)

    @property
    def dims(self) -> Dims:
        noise = self._get_scope("noise_sd").qualify_dims({"noise_sd": self.spec.observation.dims})
        return noise | self.spec.kernel_scope.qualify_dims(self.definition.dims)

    @property
    def coords(self) -> dict[str, pd.Index]:
        qualify = self.spec.kernel_scope.qualify_dim
        return {qualify(dim): labels for dim, labels in self.definition.coords.items()}

    @property
    def prior_names(self) -> list[str]:
        """A custom kernel's function declares its own priors."""
        return [
            name for name in self.dims if self.definition.spec or name not in self.definition.dims
        ]

    def add_to_model(
        self, declarations: Declarations, coordinates: Tensors
    ) -> Callable[[], TensorVariable]:
        """Add the variables and the likelihood, and return a builder of a row's information."""
        model = pm.modelcontext(None)

        def declare(name: str, typical: float | None) -> TensorVariable:
            scope = self._get_scope(name)
            # The first output on the `view` axis declares the variable for all of them.
            if scope.prefix + name not in model.named_vars:
                self._declare_variable(declarations, scope, name, typical)
            return scope.get_value(model.named_vars, name)

        noise_sd = declare("noise_sd", None)
        kernel, parameters = self.definition.declare_parameters(declare)
        self.solver.observe(
            self.observed,
            add_bias(kernel, self.mean_variance),
            noise_sd,
            **coordinates,
            **parameters,
        )

        def compute_information() -> TensorVariable:
            counts = np.isfinite(self.centered).sum(axis=1)
            variance = self.definition.compute_gradient_variance(kernel, parameters)
            size = (
                self.definition.n_components
                if self.spec.ard or not self.definition.has_standard_symmetry
                else 1
            )
            return counts[counts > 0].mean() * variance * (noise_sd**-2).mean() + np.zeros(size)

        return compute_information

    def _declare_variable(
        self, declarations: Declarations, scope: Scope, name: str, typical: float | None
    ) -> None:
        qualified, scale = scope.prefix + name, np.asarray(self.scale)
        if scope.index:
            scale = np.reshape(
                self.view_scales, (-1,) + (1,) * (len(declarations.dims[qualified]) - 1)
            )
        if name == "noise_sd":
            if pooling := self.noise_pooling:
                sizes = pooling.view_sizes
                scale = np.repeat(self.view_scales[: len(sizes)], sizes)
            self.spec.observation.declare_parameters(declarations, scale, qualified, pooling)
        elif name == "amplitude":
            declare_amplitude(declarations, scale, _MAX_AMPLITUDE_RATIO, qualified)
        else:
            prior = "LogNormal", {"mu": np.log(typical or self.typical_lengthscale), "sigma": 1.0}
            bounds = (self.min_lengthscale, None) if self.min_lengthscale and not typical else None
            initial = np.maximum(np.mean(self.typical_lengthscale), 1.2 * self.min_lengthscale)
            declarations.declare_positive(qualified, prior, bounds, initial)

    def initialize(self, point: Point, noise: float, width: Array | float = 1.0) -> None:
        """Set the variables. `noise` and `width` are multiples of the typical scales."""
        lengthscale = np.maximum(width * self.typical_lengthscale, 1.2 * self.min_lengthscale)
        if self.spec.ard:
            lengthscale = np.broadcast_to(lengthscale, self.definition.n_components)
        initial = self.definition.get_initial_point(self.scale, np.asarray(lengthscale))
        for name, values in (initial | {"noise_sd": np.asarray(noise * self.scale)}).items():
            self.set_value(point, name, values)

    def _get_scope(self, name: str) -> Scope:
        if name != "noise_sd":
            return self.spec.kernel_scope
        if not self.noise_pooling:
            return self.spec.noise_scope
        columns = cast(Features, self.spec.source).columns
        return ColumnScope(columns=columns, feature_count=sum(self.noise_pooling.view_sizes))

    def get_value(self, point: Point, name: str) -> Array:
        return self._get_scope(name).get_value(point, name)

    def set_value(self, point: Point, name: str, values: Array) -> None:
        self._get_scope(name).update(point, name, values, len(self.view_scales))

    def get_parameters(self, point: Point) -> GPParameters:
        values = {name: self.get_value(point, name) for name in self.definition.dims}
        kernel = self.definition.bind_parameters(values, self.mean_variance)
        return GPParameters(kernel, self.get_value(point, "noise_sd"), values)

    def compute_min_lengthscale(self, point: Point) -> Array:
        return self.definition.compute_min_lengthscale(self.get_parameters(point).values)

    def compute_log_likelihood(self, point: Point, centered: Array) -> float:
        return self.solver.compute_log_likelihood(centered, self.get_parameters(point), point)

    def compute_statistics(self, point: Point, centered: Array) -> SufficientStatistics:
        """Sum over any rows, at the point's coordinates and inducing points."""
        solver = self.solver if isinstance(self.solver, Collapsed) else Collapsed()
        return solver.compute_statistics(centered, self.get_parameters(point), point)

    def compute_leave_one_out(self, point: Point, *, is_approximate: bool = False) -> LeaveOneOut:
        """Features with their own noise levels are rescaled to a common one, an approximation."""
        parameters = self.get_parameters(point)
        noise_sd, likelihood = parameters.common_noise_sd, self.exact_likelihood
        if self.noise_pooling:
            likelihood = ExactMarginalLikelihood(self.centered * (noise_sd / parameters.noise_sd))
        kernel, latent = parameters.kernel, point["latent"]
        if is_approximate:
            kernel = reduce_precision(kernel, latent, noise_sd)
        return LeaveOneOut(likelihood, kernel, latent, noise_sd)

    def compute_sparse_rows(self, point: Point) -> SparseRows:
        parameters = self.get_parameters(point)
        posterior = InducingPosterior(
            self.compute_statistics(point, self.centered), parameters.noise_sd
        )
        points = point["latent"], point["inducing"]
        return SparseRows(self._grouped_columns, posterior, parameters.kernel, *points)

    def compute_row_statistics(self, point: Point) -> LeaveOneOut | SparseRows:
        """Return what the other rows say about each one, to a few digits."""
        if self.solver.count:
            return self.compute_sparse_rows(point)
        return self.compute_leave_one_out(point, is_approximate=True)

    def add_inverse_information(self, variances: Point, rows: LeaveOneOut | SparseRows) -> None:
        """Set roughly the inverse Fisher information in each hyperparameter's logarithm."""
        fitted = max(rows.effective_df, 1.0)
        per_column = {
            "amplitude": 2 * fitted,
            "rq_shape": fitted / 4,
            "noise_sd": 2 * max(len(rows.latent) - fitted, 1.0),
        }
        for name, dims in ({"noise_sd": ()} | self.definition.dims).items():
            information = per_column.get(name, 8 * fitted) * self.centered.shape[1]
            self.set_value(variances, name, np.full((1,) * len(dims), 1 / information))
        if self.noise_pooling:
            counts = self.noise_pooling.pseudo_counts[cast(Features, self.spec.source).columns]
            self.set_value(variances, "noise_sd", 1 / (per_column["noise_sd"] + 2 * counts))
