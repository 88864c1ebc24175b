"""Coordinates that are a smooth function of the rows (Lawrence and Quiñonero-Candela 2006)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from sklearn.utils import check_scalar

from bayesmanifold.backend.linalg import Array, Point, matmul
from bayesmanifold.geometry.whitening import ColumnScales, RowScales
from bayesmanifold.latent.encoder import Encoder, KernelFeatures
from bayesmanifold.latent.parameterizations import Free, Variables, sum_log_densities
from bayesmanifold.latent.pooling import Pooling
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.latent.transforms import UnitScale
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors
from bayesmanifold.priors.penalties import Penalty

_MAX_INPUTS = 400
# The initial projection is the prior's regression on an embedding, with noise of this size.
_EMBEDDING_SD = 0.5


@dataclass(frozen=True, eq=False)
class BackConstraint(Free):
    """The encoder's inputs are uncorrelated, so `projection` is the coordinates in another basis.

    Any latent priors act as penalties. `saved` holds the `constants` of a saved fit.
    """

    kind: str
    smoothness: float
    saved: Point = field(default_factory=dict)
    oriented = "projection"

    @classmethod
    def from_settings(cls, kind: bool | str, smoothness: float, saved: Point) -> Self:
        if kind is not True and kind not in ("kernel", "linear"):
            raise ValueError(f"back_constraint must be None, 'kernel' or 'linear'; got {kind!r}.")
        check_scalar(smoothness, "smoothness", Real, min_val=0.01, max_val=100)
        return cls("kernel" if kind is True else kind, smoothness, saved)

    @cached_property
    def encoder(self) -> Encoder:
        rows, saved = self.rows, self.saved
        dataset = rows.dataset.take_subsample(rows.index[~rows.is_missing])
        layer: Pooling | KernelFeatures = Pooling(None, (1,), "mean")
        if "centres" in saved:
            layer = KernelFeatures(saved["centres"], float(saved["width"]))
        elif self.kind == "kernel":
            layer = KernelFeatures.from_dataset(dataset, _MAX_INPUTS, self.smoothness)
        bases = {0: saved["basis"]} if "basis" in saved else {}
        encoder = Encoder(dataset, layer, "identity", _MAX_INPUTS, bases, whiten=True)
        if encoder.n_inputs < rows.n_components:
            raise ValueError(
                f"n_components={rows.n_components} is too many: this back constraint spans "
                f"{encoder.n_inputs}."
            )
        return encoder

    @cached_property
    def _inputs(self) -> Array:
        """A row with no observed entry lies at the origin."""
        inputs = np.zeros((self.rows.shape[0], self.encoder.n_inputs))
        inputs[~self.rows.is_missing] = self.encoder.inputs[0]
        return inputs

    @cached_property
    def _prior_variances(self) -> Array:
        """Those of a Gaussian process over the rows, with a total of 1."""
        variances = np.linalg.norm(self.encoder.bases[0], axis=0) ** (-1 - (self.kind == "linear"))
        return variances / variances.sum()

    @property
    def dims(self) -> Dims:
        return {"projection": ("input", "component")}

    @property
    def coords(self) -> dict[str, pd.Index]:
        return {"input": pd.RangeIndex(self.encoder.n_inputs)}

    @property
    def constants(self) -> Variables:
        """The keys and dimensions are part of the file format."""
        constants: Variables = {"basis": (("centre", "input"), self.encoder.bases[0])}
        if isinstance(layer := self.encoder.layer, KernelFeatures):
            constants |= {
                "centres": (("centre", "feature"), layer.centers),
                "width": ((), layer.width),
            }
        return constants

    def add_to_model(
        self,
        declarations: Declarations,
        priors: Sequence[LatentPrior],
        parameters: Tensors,
        constraint: UnitScale | None,
    ) -> Tensors:
        inputs = pytensor.shared(self._inputs, borrow=True, shape=self._inputs.shape)

        def compute_penalty(projection: TensorVariable, parents: Tensors) -> TensorVariable | None:
            return sum_log_densities(
                priors, self._unstandardize(pt.dot(inputs, projection)), parents
            )

        if constraint:
            unit, is_free = self.encoder.n_inputs**-0.5, constraint.is_free
            constraint = UnitScale(constraint.axis == 0, False, unit=unit, is_free=is_free)
        prior = "Normal", {"sigma": np.sqrt(self._prior_variances)[:, None]}
        penalty = Penalty(compute_penalty, parameters) if priors else None
        projection = declarations.declare("projection", prior, constraint, penalty)
        latent = self._unstandardize(pt.dot(inputs, projection))
        return {"latent": self.rows.add_deterministic("latent", latent)}

    def _unstandardize[T: (Array, TensorVariable)](self, latent: T) -> T:
        return self.rows.origin + self.rows.unit * latent

    def add_latent(self, point: Point) -> Point:
        multiply = matmul if point["projection"].ndim == 2 else np.matmul
        return point | {"latent": self._unstandardize(multiply(self._inputs, point["projection"]))}

    def initialize(self, latent: Array) -> Point:
        shrinkage = 1 / (1 + _EMBEDDING_SD**2 / len(latent) / self._prior_variances)
        projection = shrinkage[:, None] * self.adapt({"latent": latent})["projection"]
        return self.add_latent({"projection": projection})

    def adapt(self, point: Point) -> Point:
        latent = (point["latent"] - self.rows.origin) / self.rows.unit
        projection = matmul(self._inputs.T, latent) / len(self.encoder.inputs[0])
        return self.add_latent(point | {"projection": projection})

    def _compute_column_precisions(self, information: Array) -> Array:
        """Return the precision of each column of the projection, (Q, M, M)."""
        weights = (np.sqrt(information.diagonal(axis1=1, axis2=2)) * self.rows.unit).T
        scaled = (self._inputs * weight[:, None] for weight in weights)
        return np.array([matmul(inputs.T, inputs) for inputs in scaled]) + np.diag(
            1 / self._prior_variances
        )

    def invert_information(self, information: Array) -> dict[str, Array | RowScales]:
        covariances = np.linalg.inv(self._compute_column_precisions(information))
        return {"projection": ColumnScales(covariances)}

    def build_whitening(self, information: Array) -> RowScales:
        return ColumnScales.from_precision(self._compute_column_precisions(information))

    def project_precision(self, precision: Array) -> Array:
        row_count, rank = self.rows.shape
        size, units = row_count * rank, np.resize(self.rows.unit, self.encoder.n_inputs * rank)
        for _ in range(2):
            projected = matmul(self._inputs.T, precision[:size].reshape(row_count, -1))
            precision = np.vstack(
                [units[:, None] * projected.reshape(len(units), -1), precision[size:]]
            ).T
        precision[np.diag_indices(len(units))] += np.repeat(1 / self._prior_variances, rank)
        return precision

    def encode(self, values: Array, point: Point) -> Array:
        is_observed = ~np.isnan(values).all(axis=1, keepdims=True)
        return self._unstandardize(self.encoder.encode(values, point) * is_observed)
