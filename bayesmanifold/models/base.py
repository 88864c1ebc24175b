"""What every family of models offers to results, predictions and files."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Self

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.precision import use_float64
from bayesmanifold.data import Dataset, OutOfCoreDataset
from bayesmanifold.data.gross_values import describe_gross_values
from bayesmanifold.data.labels import make_labels_unique
from bayesmanifold.latent.parameterizations import Variables
from bayesmanifold.latent.transforms import UnitScale
from bayesmanifold.models.problem import InferenceProblem
from bayesmanifold.priors.declarations import Declarations, Dims
from bayesmanifold.priors.distributions import Prior, Priors, read_priors
from bayesmanifold.priors.improper import PointEstimateModel, mark_improper


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(ABC):
    """One model of one dataset. With `is_map`, the default priors of hyperparameters are flat."""

    dataset: Dataset
    n_components: int
    is_map: bool
    user_priors: Priors | None = None

    #: Whether the latent prior differs between rows.
    varies_by_row = False
    #: Whether a sampled fit's coordinates vary between draws.
    has_latent_draws = True
    #: Whether the posterior has a mode for each arrangement of the rows.
    is_multimodal = False
    #: Whether a user's function declares some of the variables.
    has_custom_kernel = False

    def __post_init__(self) -> None:
        _ = self.priors  # Invalid priors raise here, before any work.

    @cached_property
    def priors(self) -> dict[str, Prior]:
        return read_priors(self.user_priors, self.prior_names)

    @property
    @abstractmethod
    def dims(self) -> Dims:
        """The dimensions of each free variable."""

    @property
    def prior_names(self) -> list[str]:
        return list(self.dims)

    @property
    def hyperparameter_names(self) -> list[str]:
        """The free variables, except those that give the latent coordinates or a curve's shape."""
        return [name for name in self.dims if name != "latent"]

    @property
    def coords(self) -> dict[str, pd.Index]:
        return {
            "row": self.dataset.row_labels,
            "feature": self.dataset.feature_labels,
            "component": pd.RangeIndex(self.n_components),
        }

    @property
    def constants(self) -> Variables:
        """What was estimated first, and is then taken as given."""
        return {}

    @property
    def notes(self) -> list[str]:
        """Caveats for `diagnose`."""
        return []

    def find_data_problems(self) -> list[str]:
        """Return what `diagnose` should report about values that are in memory."""
        return (
            []
            if isinstance(self.dataset, OutOfCoreDataset)
            else describe_gross_values(self.dataset)
        )

    @use_float64()
    def build_model(self) -> pm.Model:
        """Build the PyMC model, over all of the user's rows and apart from any enclosing model."""
        model_type = PointEstimateModel if self.is_map else pm.Model
        coords = {dim: make_labels_unique(labels) for dim, labels in self.coords.items()}
        with model_type(coords=coords, model=None) as model:
            self.declare_model(Declarations(self.dims, self.priors, self.is_map))
        for variable in model.free_RVs:
            # A custom kernel's `initval` would make `pm.do` and `compute_log_prior` raise.
            model.set_initval(variable, None)
            is_flat = isinstance(variable.owner.op, pm.Flat | pm.HalfFlat)
            # A unit scale leaves the norm of the unconstrained values without any prior.
            if self.is_map and (
                is_flat or isinstance(model.rvs_to_transforms[variable], UnitScale)
            ):
                mark_improper(variable)
        return model

    @abstractmethod
    def declare_model(self, declarations: Declarations) -> None:
        """Add the priors and the likelihood to the current PyMC model."""

    @abstractmethod
    def compute_log_likelihood(self, point: Point) -> float:
        """Evaluate the likelihood, constants included and priors left out."""

    def list_map_models(self) -> list[Model]:
        """Return the models whose optima the chains start from, in turn."""
        return [self]

    def with_map_estimate(self, optimum: Point) -> Self:
        """Return the model with any `constants` and sizes taken from that optimum."""
        return self

    def add_latent(self, point: Point) -> Point:
        """Add `latent` to a point or to draws, if it is a function of the free variables."""
        return point

    def expand_rows(self, values: Array) -> Array:
        """Give a per-row variable an entry for each of the user's rows."""
        return values

    def select_rows(self, values: Array) -> Array:
        """Undo `expand_rows`."""
        return values

    def get_distinct_draws(self, draws: Point) -> Point:
        """Return the draws of the free variables that have an entry for each distinct row only."""
        return {}

    def get_noise_sd(self, point: Point) -> Array:
        """Return the noise's standard deviation, which broadcasts against a row."""
        return point["noise_sd"]

    @property
    def noise_inflation(self) -> float:
        """The factor by which the estimate understates the noise variance."""
        return 1.0


@singledispatch
def build_problem(model: Model) -> InferenceProblem:
    """Return what inference needs of a model. Each family registers its own."""
    raise NotImplementedError(f"{type(model).__name__} has no inference problem.")


def compute_noise_inflation(dataset: Dataset, n_components: int) -> float:
    """Return the factor by which optimized coordinates understate the noise variance.

    A row's coordinates absorb `n_components` of its entries, whose noise then counts as zero.
    """
    count = dataset.shape[1] * dataset.observed_fraction / (1 - dataset.is_fully_missing.mean())
    return count / max(count - n_components, count / 10)


def declare_amplitude(
    declarations: Declarations, scale: Array | float, max_ratio: float, name: str = "amplitude"
) -> TensorVariable:
    prior = "LogNormal", {"mu": np.log(scale), "sigma": 1.5}
    return declarations.declare_positive(name, prior, (0.0, max_ratio * scale), np.asarray(scale))
