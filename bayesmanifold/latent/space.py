"""A latent space: one parameterization, and any number of priors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Mask, Point
from bayesmanifold.data import Dataset, check_components
from bayesmanifold.data.dataset import encode_rows
from bayesmanifold.latent.independent import StandardNormal
from bayesmanifold.latent.parameterizations import Free
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.latent.rows import LatentRows, label_copies
from bayesmanifold.latent.transforms import UnitScale
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors


@dataclass(frozen=True, eq=False)
class LatentSpace:
    """`bind` attaches the space to a dataset; every other member needs that first."""

    n_components: int
    parameterization: Free = Free()
    priors: tuple[LatentPrior, ...] = (StandardNormal(),)

    def bind(
        self,
        dataset: Dataset,
        *,
        is_map: bool,
        is_scale_invariant: Mask | bool = True,
        is_minibatch: bool = False,
        duplicate_labels: Index | None = None,
    ) -> LatentSpace:
        """`is_scale_invariant` says which components the kernels can rescale.

        `duplicate_labels` replaces the search for near-duplicate rows. Equal rows always merge.
        """
        rank, row_count = check_components(self.n_components, dataset), dataset.shape[0]
        keys = [prior.get_row_keys(dataset, rank) for prior in self.priors]
        labels, has_near_duplicates = label_copies(dataset, rank + 1, duplicate_labels)
        identities = encode_rows(np.column_stack([labels, *keys]))
        inverse = pd.factorize(np.array(identities, dtype=object))[0]
        index = np.unique(inverse, return_index=True)[1]
        check_components(rank, dataset, len(index))
        masks = [
            np.zeros(row_count, bool),
            *(p.find_ignored_rows(dataset, labels) for p in self.priors),
        ]
        is_point_estimate = is_map and not self.parameterization.is_variational
        needs_scale = np.any(is_scale_invariant) and not any(p.sets_scale for p in self.priors)
        rows = LatentRows(
            dataset,
            rank,
            index,
            inverse,
            is_ignored=np.any(masks, axis=0)[index],
            is_merged=is_minibatch or len(index) < row_count,
            is_map=is_map,
            is_point_estimate=is_point_estimate,
            has_free_coordinates=self.parameterization.oriented == "latent",
            has_unit_scale=bool(is_point_estimate and needs_scale),
            near_duplicate_labels=labels if has_near_duplicates else None,
        )
        for prior in self.priors:
            if location_scale := prior.bind(rows).location_scale:
                rows = replace(rows, origin=location_scale[0], unit=location_scale[1])
        priors = tuple(prior.bind(rows) for prior in self.priors)
        return LatentSpace(rank, self.parameterization.bind(rows), priors)

    @property
    def rows(self) -> LatentRows:
        return self.parameterization.rows

    @property
    def prior_dims(self) -> Dims:
        return {name: dims for prior in self.priors for name, dims in prior.dims.items()}

    @property
    def varies_by_row(self) -> bool:
        return any(prior.varies_by_row for prior in self.priors)

    @property
    def is_integrated(self) -> bool:
        """Whether the objective accounts for the coordinates' uncertainty."""
        return not self.rows.is_point_estimate or any(p.integrates_latent for p in self.priors)

    def add_to_model(
        self, declarations: Declarations, ard: bool, is_scale_invariant: Mask | bool
    ) -> tuple[Tensors, Tensors]:
        """Return the coordinates' variables, and the priors' parameters."""
        parameters: Tensors = {}
        for prior in self.priors:
            parameters |= prior.declare_parameters(declarations)
        constraint = self._build_constraint(ard, np.asarray(is_scale_invariant))
        variables = self.parameterization.add_to_model(
            declarations, self.priors, parameters, constraint
        )
        variables["latent"] = pt.specify_shape(variables["latent"], self.rows.shape)
        return variables, parameters

    def _build_constraint(self, ard: bool, is_constrained: Mask) -> UnitScale | None:
        if not self.rows.has_unit_scale:
            is_constrained = is_constrained & ard & (not self.is_integrated)
            for prior in self.priors:
                is_constrained = is_constrained & (
                    not prior.sets_scale or prior.unscaled_components
                )
        if not is_constrained.any():
            return None
        by_column, rows = ard or not is_constrained.all(), self.rows
        return UnitScale(
            by_column, True, unit=rows.unit, origin=rows.origin, is_free=~is_constrained
        )

    def add_marginal_corrections(
        self, parameters: Tensors, compute_information: Callable[[], TensorVariable]
    ) -> None:
        for index, prior in enumerate(self.priors if self.rows.is_point_estimate else ()):
            term = prior.compute_marginal_correction(parameters, compute_information)
            if term is not None:
                pm.Potential(f"marginal_correction_{index}", term)

    def initialize(self, embedding: Array) -> Point:
        """Return the space's variables, from a standardized embedding."""
        for prior in self.priors:
            embedding = prior.adjust_embedding(embedding)
        point = self.parameterization.initialize(self.rows.origin + self.rows.unit * embedding)
        for prior in self.priors:
            point |= prior.initialize_parameters(point["latent"])
        if "latent_sd" in point:
            precision = np.diagonal(self.compute_row_precision(point), axis1=-2, axis2=-1)
            point["latent_sd"] = np.minimum(point["latent_sd"], precision**-0.5)
        return self.reset_missing_rows(point) if self.prior_dims else point

    def reset_missing_rows(self, point: Point) -> Point:
        """Put each row with no observed entry, which no gradient moves far, at its prior's mode."""
        if self.rows.has_free_coordinates:
            for prior in self.priors:
                point = point | {"latent": prior.reset_missing_rows(point)}
        return point

    def get_prior_moments(self) -> tuple[Array | float, Array | float]:
        """Return each row's prior mean and standard deviation, ignoring the other rows."""
        return next(filter(None, (prior.moments for prior in self.priors)), (0.0, 1.0))

    def compute_row_precision(self, point: Point) -> Array:
        zeros = np.zeros((self.n_components,) * 2)
        return zeros + sum(prior.compute_row_precision(point) for prior in self.priors)

    def compute_divergence(self, point: Point) -> float:
        """Return the KL divergence of a variational distribution from the prior, or else zero."""
        if "latent_sd" not in point:
            return 0.0
        entropy = float(np.sum(np.log(point["latent_sd"]) + (1 + LOG_2PI) / 2))
        return -entropy - sum(prior.compute_expected_log_density(point) for prior in self.priors)

    def predict_rows(
        self, point: Point, query: Dataset, latent_variance: Array | float
    ) -> tuple[Array, Array] | None:
        """Return the mean and variance of the product of the priors' predictions."""
        moments = [prior.predict_rows(point, query, latent_variance) for prior in self.priors]
        if not (pairs := list(filter(None, moments))):
            return None
        variance = 1 / np.asarray(sum(1 / own_variance for _, own_variance in pairs))
        return variance * sum(mean / own_variance for mean, own_variance in pairs), variance
