"""Which free variables determine the latent coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Point
from bayesmanifold.geometry.whitening import RowScales
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.latent.rows import ROW_DIMS, LatentRows
from bayesmanifold.latent.transforms import UnitScale
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors
from bayesmanifold.priors.distributions import FLAT, HALF_FLAT, build_distribution
from bayesmanifold.priors.penalties import Penalty

#: Arrays by name, each with its dimensions.
type Variables = dict[str, tuple[tuple[str, ...], Array | Index | float | str]]

_INITIAL_SD = 0.1
# A component is active if the rows' means account for this fraction of its variance.
_MIN_ACTIVE_FRACTION = 0.1


def sum_log_densities(
    priors: Sequence[LatentPrior], latent: TensorVariable, parameters: Tensors, skip: int = 0
) -> TensorVariable | None:
    """Sum every prior's terms, but for the first `skip` elementwise distributions."""
    distributions = [prior.distribution for prior in priors if prior.distribution][skip:]
    terms = [
        pm.logp(build_distribution(distribution), latent).sum() for distribution in distributions
    ]
    terms += [prior.compute_log_density(latent, parameters) for prior in priors]
    terms = [term for term in terms if term is not None]
    return sum(terms[1:], terms[0]) if terms else None


@dataclass(frozen=True, eq=False)
class Free:
    """Each distinct row's coordinates are free. The other parameterizations extend this one.

    The `information` that a method takes is the precision of each row, (N, Q, Q).
    """

    rows: LatentRows = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]

    #: The free variable with a column for each component.
    oriented = "latent"
    #: Whether MAP fits a distribution of the coordinates, rather than a point.
    is_variational = False
    embedding_methods: tuple[str, ...] = field(default=("pca", "isomap", "tsne"), kw_only=True)
    #: The initial noise, as a fraction of the data's scale.
    initial_noise = 0.3

    def bind(self, rows: LatentRows) -> Self:
        return replace(self, rows=rows)

    @property
    def dims(self) -> Dims:
        return {"latent": ROW_DIMS}

    @property
    def coords(self) -> dict[str, pd.Index]:
        return {}

    @property
    def constants(self) -> Variables:
        return {}

    def add_to_model(
        self,
        declarations: Declarations,
        priors: Sequence[LatentPrior],
        parameters: Tensors,
        constraint: UnitScale | None,
    ) -> Tensors:
        """Return `latent`, and `latent_sd` if there is one. `parameters` are the priors' own."""
        base = next((prior.distribution for prior in priors if prior.distribution), FLAT)
        penalty = None
        if sum_log_densities(priors, pt.zeros(self.rows.shape), parameters, skip=1) is not None:
            penalty = Penalty(
                lambda z, parents: sum_log_densities(priors, z, parents, skip=1), parameters
            )
        return {"latent": self.rows.add_variable("latent", base, constraint, penalty)}

    def add_latent(self, point: Point) -> Point:
        """Add `latent` to a point or to draws, if it is not free."""
        return point

    def initialize(self, latent: Array) -> Point:
        return {"latent": latent}

    def adapt(self, point: Point) -> Point:
        """Set the free variables from `latent`, in a point from a fit to other rows."""
        return point

    def disperse(self, optimum: Point) -> Point:
        """Move a MAP estimate's coordinates toward the posterior's typical set."""
        return optimum

    def invert_information(self, information: Array) -> dict[str, Array | RowScales]:
        """Return the free variables' part of a preconditioner."""
        return {"latent": np.linalg.inv(information)}

    def build_whitening(self, information: Array) -> RowScales:
        return RowScales.from_precision(information)

    def project_precision(self, precision: Array) -> Array:
        """Change the leading NQ variables of a dense precision from `latent` to `oriented`."""
        return precision

    def encode(self, values: Array, point: Point) -> Array | None:
        """Return rows' coordinates, if they are a function of the values."""
        return None

    def find_active_components(self, point: Point) -> Index:
        return np.arange(self.rows.n_components)


@dataclass(frozen=True, eq=False)
class Variational(Free):
    """Under MAP each row has independent normal coordinates (Titsias and Lawrence 2010).

    Samplers get free coordinates, and start from that distribution.
    """

    is_variational = True
    embedding_methods: tuple[str, ...] = field(default=("pca", "isomap"), kw_only=True)
    # With more, the bound explains everything as noise.
    initial_noise = 0.1

    @property
    def dims(self) -> Dims:
        return super().dims | ({"latent_sd": ROW_DIMS} if self.rows.is_map else {})

    def add_to_model(
        self,
        declarations: Declarations,
        priors: Sequence[LatentPrior],
        parameters: Tensors,
        constraint: UnitScale | None,
    ) -> Tensors:
        variables = super().add_to_model(declarations, priors, parameters, constraint)

        def compute_sd_terms(sd: TensorVariable, parents: Tensors) -> TensorVariable:
            """With the priors' densities at the means, this is minus the KL divergence."""
            entropy = pt.sum(pt.log(sd) + (1 + LOG_2PI) / 2)
            return sum((prior.compute_variance_term(sd, parents) for prior in priors), entropy)

        if self.rows.is_map:
            penalty = Penalty(compute_sd_terms, parameters)
            variables["latent_sd"] = self.rows.add_variable("latent_sd", HALF_FLAT, None, penalty)
        return variables

    def initialize(self, latent: Array) -> Point:
        sd = np.full(latent.shape, _INITIAL_SD * self.rows.unit)
        return {"latent": latent} | ({"latent_sd": sd} if self.rows.is_map else {})

    def disperse(self, optimum: Point) -> Point:
        """Draw from the variational distribution, which also fills the inactive components."""
        latent = np.random.default_rng(0).normal(optimum["latent"], optimum.get("latent_sd", 0.0))
        return optimum | {"latent": latent}

    def invert_information(self, information: Array) -> dict[str, Array | RowScales]:
        return super().invert_information(information) | {"latent_sd": np.asarray(0.5)}

    def find_active_components(self, point: Point) -> Index:
        if not self.rows.is_map:
            return super().find_active_components(point)
        fractions = 1 - np.mean(point["latent_sd"] ** 2, axis=0) / np.square(self.rows.unit)
        return np.flatnonzero(fractions >= min(_MIN_ACTIVE_FRACTION, fractions.max()))
