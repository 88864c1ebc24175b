"""Labels as a Gaussian process over a learned projection of the rows: SLLGPLVM and MSMK-GPLVM."""

from abc import abstractmethod
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable
from scipy.linalg import orthogonal_procrustes

from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.data import ClassLabels
from bayesmanifold.gp.definitions import KernelDefinition
from bayesmanifold.gp.inducing import cluster_rows, compute_centroids, partition_rows
from bayesmanifold.latent.encoder import Encoder, compute_principal_axes
from bayesmanifold.latent.parameterizations import Variables
from bayesmanifold.models.base import Model
from bayesmanifold.models.outputs import GPOutput, Output
from bayesmanifold.models.solvers import Collapsed, Exact, Solver
from bayesmanifold.observations.gaussian import Gaussian
from bayesmanifold.priors.declarations import Declarations, Dims

ENCODER_DIMS: Dims = {"projection": ("input", "component"), "bias": ("scale", "component")}

# The coordinates' root mean square at the prior's mean, where an activation is still nearly linear.
_LATENT_SCALE = 0.5
# Each principal axis is divided by this power of its variance: a quarter of the way to whitening.
_WHITENING_POWER = 0.125
# Coordinates that have not seen their labels cannot gather a class at a point.
_HELD_OUT_NOISE = Gaussian(min_noise=0.01)


@dataclass(frozen=True, eq=False)
class ProjectionSpec:
    """What stays the same while a model is fitted to different rows."""

    encoder: Encoder
    output: Output
    definition: KernelDefinition
    block_size: int | None
    inducing_count: int | None


@dataclass(frozen=True, eq=False)
class RowSubset:
    """The `RowSelection` of some rows. The others are NaN in a draw."""

    index: Index | slice
    row_count: int

    def select(self, values: Array) -> Array:
        return values[self.index]

    average = select

    def expand(self, values: Array) -> Array:
        expanded = np.full((self.row_count, values.shape[1]), np.nan)
        expanded[self.index] = values
        return expanded


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelModel(Model):
    """The labels of some `rows`, as a Gaussian process over their coordinates.

    Attributes
    ----------
    flexibility
        Scales the projection's prior. A refit's is shared, so that one graph serves every value.
    saved_clusters
        A saved fit's `prediction_clusters`.
    tolerance
        The error, in nats, that an optimizer allows the likelihood.
    """

    spec: ProjectionSpec
    flexibility: float | SharedVariable
    rows: Index | slice = slice(None)
    saved_clusters: Index | None = None
    tolerance: float = 0.0

    def declare_model(self, declarations: Declarations) -> None:
        latent = pt.specify_shape(self.declare_latent(declarations), (None, self.n_components))
        coordinates = {"latent": latent}
        if self.output.solver.count:
            coordinates["inducing"] = compute_centroids(
                latent, self._cluster_rows(self.initial_latent)
            )
        self.output.add_to_model(declarations, coordinates)

    @abstractmethod
    def declare_latent(self, declarations: Declarations) -> TensorVariable: ...

    @property
    @abstractmethod
    def initial_latent(self) -> Array: ...

    @abstractmethod
    def compute_latent(self, point: Point) -> Array:
        """Return the coordinates of the rows that predictions rest on."""

    @property
    def encoder(self) -> Encoder:
        return self.spec.encoder

    @property
    def labels(self) -> ClassLabels:
        return cast(ClassLabels, self.dataset.class_labels)

    @property
    def fixed_encoder(self) -> Point:
        """The encoder's variables, if they are not free."""
        return {}

    @property
    def prediction_rows(self) -> Index | slice:
        return self.rows

    @property
    def flexibility_value(self) -> float:
        flexibility = self.flexibility
        return float(
            flexibility.get_value() if isinstance(flexibility, SharedVariable) else flexibility
        )

    @cached_property
    def blocks(self) -> list[Index] | None:
        size = self.spec.block_size
        return (
            partition_rows(self.initial_latent, size)
            if size and len(self.labels.codes[self.rows]) > size
            else None
        )

    @cached_property
    def output(self) -> GPOutput:
        spec, count = self.spec.output, self.spec.inducing_count
        rows = RowSubset(self.rows, self.dataset.shape[0])
        observed, scale = spec.source.read(spec.name, self.dataset, rows)
        solver: Solver = (
            Collapsed(count) if count and not self.blocks else Exact(self.blocks, self.tolerance)
        )
        lengthscale = _LATENT_SCALE * np.sqrt(self.n_components)
        return GPOutput(spec, self.spec.definition, solver, observed, scale, lengthscale)

    @property
    def encoder_dims(self) -> Dims:
        return dict(list(ENCODER_DIMS.items())[: 1 + self.encoder.has_bias])

    @property
    def prior_names(self) -> list[str]:
        kernel_names = list(self.spec.definition.dims) if self.spec.definition.spec else []
        return [*self.encoder_dims, "noise_sd", *kernel_names]

    @property
    def hyperparameter_names(self) -> list[str]:
        return list(self.output.dims)

    @property
    def has_custom_kernel(self) -> bool:  # type: ignore[override]
        return self.spec.definition.spec is None

    @property
    def coords(self) -> dict[str, pd.Index]:
        encoder = {
            "input": pd.RangeIndex(self.encoder.n_inputs),
            "scale": pd.Index(self.encoder.layer.scales),
        }
        return (
            self.output.coords | super().coords | encoder | {"class": pd.Index(self.labels.classes)}
        )

    @property
    def constants(self) -> Variables:
        """The keys and dimensions are part of the file format."""
        constants: Variables = {"flexibility": ((), self.flexibility_value)}
        for scale, basis in self.encoder.bases.items():
            constants[f"basis_{scale}"] = (f"pixel_{scale}", f"axis_{scale}"), basis
        if self.spec.inducing_count:
            constants["group"] = ("row",), self.prediction_clusters
        return constants

    def _cluster_rows(self, latent: Array) -> Index:
        return cluster_rows(latent, min(self.spec.inducing_count or 1, len(latent)))

    @cached_property
    def prediction_clusters(self) -> Index:
        """The clusters of `prediction_rows`, whose means are the inducing points."""
        if self.saved_clusters is not None:
            return self.saved_clusters
        return self._cluster_rows(
            self.compute_latent({}) if self.fixed_encoder else self.initial_latent
        )

    def compute_log_likelihood(self, point: Point) -> float:
        """Cover all rows, without blocks."""
        latent = self.encoder.compute_latent(self.encoder.inputs, self.fixed_encoder | point)
        point, solver = (
            point | {"latent": latent},
            Collapsed() if self.spec.inducing_count else Exact(),
        )
        if self.spec.inducing_count:
            point["inducing"] = compute_centroids(latent, self.prediction_clusters)
        centered = self.labels.signs - np.asarray(self.output.observed.mean)
        return solver.compute_log_likelihood(centered, self.output.get_parameters(point), point)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProjectionModel(LabelModel):
    """The projection has far more entries than the labels constrain, so its prior is centered on
    the principal axes. `warm_start` holds initial values for any of the variables.
    """

    warm_start: Point = field(default_factory=dict)

    @property
    def dims(self) -> Dims:
        return self.encoder_dims | self.output.dims

    @cached_property
    def inputs(self) -> list[Array]:
        return [part[self.rows] for part in self.encoder.inputs]

    @cached_property
    def principal_axes(self) -> tuple[Array, Array]:
        joined = np.hstack(self.inputs)
        return compute_principal_axes(joined - joined.mean(axis=0), self.n_components)

    @cached_property
    def prior_mean(self) -> Point:
        axes, variances = self.principal_axes
        weights = variances**-_WHITENING_POWER
        weights *= _LATENT_SCALE * np.sqrt(self.n_components / (variances @ weights**2))
        projection = np.pad(axes * weights, [(0, 0), (0, self.n_components - len(weights))])
        bias = np.zeros((len(self.inputs), self.n_components))
        return dict(zip(self.encoder_dims, (projection, bias), strict=False))

    @property
    def prior_unit(self) -> float:
        """The labels' information grows with their number, so the prior's precision does too."""
        label_count = len(self.inputs[0]) * len(self.labels.classes)
        return float(np.linalg.norm(self.prior_mean["projection"]) / np.sqrt(label_count))

    def declare_latent(self, declarations: Declarations) -> TensorVariable:
        sd = self.flexibility * self.prior_unit
        variables = {
            name: declarations.declare(name, ("Normal", {"mu": mean, "sigma": sd}))
            for name, mean in self.prior_mean.items()
        }
        inputs = [pytensor.shared(part, borrow=True, shape=part.shape) for part in self.inputs]
        return self.encoder.compute_latent(inputs, variables, pt)

    def compute_latent(self, point: Point) -> Array:
        return self.encoder.compute_latent(self.inputs, point)

    @cached_property
    def initial_latent(self) -> Array:
        return self.compute_latent(self.prior_mean)

    def with_warm_start(self, other: ProjectionModel, point: Point) -> Self:
        """Start at a fit to other rows, rotated from their principal axes to these rows'."""
        rotation = orthogonal_procrustes(
            other.prior_mean["projection"], self.prior_mean["projection"]
        )[0]
        encoder = {
            name: mean + (point[name] - other.prior_mean[name]) @ rotation
            for name, mean in self.prior_mean.items()
        }
        return self.replace_settings(warm_start=point | encoder)

    def replace_settings(self, **changes: Any) -> Self:
        """Change fields other than the rows."""
        model = replace(self, **changes)
        vars(model).update(principal_axes=self.principal_axes)  # It is costly, and unchanged.
        return model


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalModel(LabelModel):
    """The kernel and noise alone, for a projection that is too large to sample.

    A fitted projection has adapted to its rows' labels, and would understate the noise. So the
    `rows` here are at `held_out_latent`, from projections that were fitted without them.
    """

    encoder_values: Point
    held_out_latent: Array
    has_latent_draws = False

    @classmethod
    def from_model(cls, model: LabelModel, encoder: Point, rows: Index, latent: Array) -> Self:
        shared = {entry.name: getattr(model, entry.name) for entry in fields(LabelModel)}
        spec = replace(model.spec, output=replace(model.spec.output, observation=_HELD_OUT_NOISE))
        shared |= {"spec": spec, "rows": rows, "is_map": False}
        return cls(**shared, encoder_values=encoder, held_out_latent=latent)

    @property
    def dims(self) -> Dims:
        return self.output.dims

    @property
    def fixed_encoder(self) -> Point:
        return self.encoder_values

    @property
    def prediction_rows(self) -> slice:
        """The projection was fitted to all rows, whichever of them the posterior saw."""
        return slice(None)

    @property
    def constants(self) -> Variables:
        constants = super().constants | {
            "unseen": (("held_row", "component"), self.held_out_latent)
        }
        return constants | {
            name: (ENCODER_DIMS[name], v) for name, v in self.encoder_values.items()
        }

    @property
    def notes(self) -> list[str]:
        return [
            "The projection is too large to sample. The posterior is conditional on the "
            f"coordinates of {len(self.held_out_latent)} rows, each from a projection that was "
            "fitted without it."
        ]

    def declare_latent(self, declarations: Declarations) -> TensorVariable:
        return pt.as_tensor(self.held_out_latent)

    @property
    def initial_latent(self) -> Array:
        return self.held_out_latent

    def compute_latent(self, point: Point) -> Array:
        return self.encoder.compute_latent(self.encoder.inputs, self.encoder_values)
