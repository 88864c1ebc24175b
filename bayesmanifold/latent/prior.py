"""The interface of a prior on the latent coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array, Index, Mask, Point
from bayesmanifold.data import Dataset
from bayesmanifold.latent.rows import LatentRows
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors
from bayesmanifold.priors.distributions import Prior


@dataclass(frozen=True, eq=False)
class LatentPrior:
    """One factor of the prior. A subclass needs only `compute_log_density` or `distribution`.

    The log densities and precisions of a model's priors add. Per-row data comes from
    `rows.dataset`, since a fit also builds the model on subsets and permutations of the rows.
    `latent` has an entry for each distinct row; `point` holds it with every other variable.
    """

    rows: LatentRows = field(default=None, kw_only=True, repr=False)  # type: ignore[assignment]

    #: Whether the prior differs between rows, so that a training row keeps it in predictions.
    varies_by_row = False
    #: Whether it is invariant to rotations. If not, its symmetries are found numerically.
    is_isotropic = False
    #: Whether it ignores the units and the order of the features, which MAP then standardizes.
    ignores_features = False
    #: Whether it sets the scale of the coordinates. If none does, MAP constrains that scale.
    sets_scale = False
    #: Whether `compute_marginal_correction` integrates the coordinates out under MAP.
    integrates_latent = False
    #: Whether it is normal, as the variational bound requires.
    is_normal = False
    #: How many times a sampler should call `propose_move` between its steps.
    move_count = 0

    def bind(self, rows: LatentRows) -> Self:
        return replace(self, rows=rows)

    def get_row_keys(self, dataset: Dataset, n_components: int) -> Array:
        """Return columns in which rows with equal values may differ, and so stay distinct."""
        return np.empty((dataset.shape[0], 0))

    def find_ignored_rows(self, dataset: Dataset, duplicate_labels: Index) -> Mask:
        """Return which rows' values the likelihood should treat as missing."""
        return np.zeros(dataset.shape[0], bool)

    # The PyMC model.

    @property
    def dims(self) -> Dims:
        """The prior's own parameters, which are scalars."""
        return {}

    @property
    def distribution(self) -> Prior | None:
        """An elementwise distribution of the coordinates."""
        return None

    @property
    def moments(self) -> tuple[Array, Array] | None:
        """The mean and standard deviation of that distribution, (N, Q)."""
        return None

    @property
    def location_scale(self) -> tuple[Array, Array] | None:
        """The center and scale of each component, if those are not 0 and 1."""
        return None

    @property
    def unscaled_components(self) -> Mask | bool:
        """Which components MAP may constrain under ARD, although the prior `sets_scale`."""
        return False

    def declare_parameters(self, declarations: Declarations) -> Tensors:
        return {}

    def compute_log_density(
        self, latent: TensorVariable, parameters: Tensors
    ) -> TensorVariable | None:
        """Return a scalar term, besides any `distribution`."""
        return None

    def compute_variance_term(self, sd: TensorVariable, parameters: Tensors) -> TensorVariable:
        """For a normal prior: the expected log density, less the log density at the mean."""
        raise NotImplementedError

    def compute_marginal_correction(
        self, parameters: Tensors, compute_information: Callable[[], TensorVariable]
    ) -> TensorVariable | None:
        """Return a term for MAP, given a typical row's expected information in each component."""
        return None

    # Optimizers and samplers.

    def compute_row_precision(self, point: Point) -> Array | float:
        """Return the approximate curvature in each row, which broadcasts to (N, Q, Q)."""
        return 0.0

    def compute_dense_precision(self, point: Point) -> Array:
        """Return the approximate curvature in all coordinates, (NQ, NQ)."""
        row_count, rank = self.rows.shape
        precision, index = np.zeros((row_count, rank, row_count, rank)), np.arange(row_count)
        precision[index, :, index, :] = self.compute_row_precision(point)
        return precision.reshape(row_count * rank, -1)

    def compute_gradient(self, point: Point) -> Array | float:
        """Return the log density's gradient in the coordinates, if it `varies_by_row`."""
        return 0.0

    def compute_expected_log_density(self, point: Point) -> float:
        """For a normal prior, under independent normals with the point's `latent_sd`."""
        raise NotImplementedError

    def propose_embeddings(self, values: Array) -> list[Array]:
        """Return initial embeddings of the complete, centered `values`, besides the usual ones."""
        return []

    def adjust_embedding(self, embedding: Array) -> Array:
        """Move a standardized initial embedding toward the prior."""
        return embedding

    def initialize_parameters(self, latent: Array) -> Point:
        return {}

    def reset_missing_rows(self, point: Point) -> Array:
        """Return the coordinates, with each row that has no observed entry at its prior's mode."""
        return point["latent"]

    @property
    def row_log_density(self) -> Callable[[Index, Array], Array] | None:
        """If rows are independent: from R row indices and candidates (K, R, Q) to K terms."""
        return None

    def propose_move(self, values: Point, oriented: str, rng: np.random.Generator) -> float:
        """Change the unconstrained `values` in place, and return the log Jacobian."""
        raise NotImplementedError

    # Predictions.

    def predict_rows(
        self, point: Point, query: Dataset, latent_variance: Array | float
    ) -> tuple[Array, Array] | None:
        """Return the mean and variance of the query's coordinates, before its values are seen.

        `latent_variance` is that of the training coordinates, if they are point estimates.
        """
        return None
