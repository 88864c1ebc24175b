"""Priors under which the rows are independent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pytensor.tensor import TensorVariable
from scipy.linalg import orthogonal_procrustes

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, Mask, Point
from bayesmanifold.data import Dataset
from bayesmanifold.latent.embeddings import embed_isomap, embed_pca
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.priors.declarations import Tensors
from bayesmanifold.priors.distributions import (
    STANDARD_NORMAL,
    Prior,
    check_prior,
    compile_log_density,
    compute_location_scale,
    read_prior,
)

# The error of an initial embedding, as a fraction of the coordinates' standard deviation.
_EMBEDDING_SD = 0.2


@dataclass(frozen=True, eq=False)
class _IndependentPrior(LatentPrior):
    ignores_features = True

    @property
    def moments(self) -> tuple[Array, Array]:
        return np.zeros(self.rows.shape), np.ones(self.rows.shape)

    def compute_variance_term(self, sd: TensorVariable, parameters: Tensors) -> TensorVariable:
        return -(sd * sd / self.moments[1] ** 2).sum() / 2

    def compute_row_precision(self, point: Point) -> Array | float:
        if self.rows.has_unit_scale:
            return 0.0
        return self.moments[1][..., None] ** -2.0 * np.eye(self.rows.n_components)

    def compute_gradient(self, point: Point) -> Array:
        return (self.moments[0] - point["latent"]) / self.moments[1] ** 2

    def compute_expected_log_density(self, point: Point) -> float:
        mean, sd = self.moments
        squares = (point["latent"] - mean) ** 2 + point["latent_sd"] ** 2
        return -float(np.sum(squares / sd**2 + LOG_2PI + 2 * np.log(sd))) / 2

    def reset_missing_rows(self, point: Point) -> Array:
        return np.where(self.rows.is_missing[:, None], self.moments[0], point["latent"])

    @property
    def row_log_density(self) -> Callable[[Index, Array], Array]:
        return self._compute_row_log_density

    def _compute_row_log_density(self, index: Index, candidates: Array) -> Array:
        return -np.sum(candidates**2, axis=(1, 2)) / 2


@dataclass(frozen=True, eq=False)
class StandardNormal(_IndependentPrior):
    is_isotropic = is_normal = True

    @property
    def distribution(self) -> Prior:
        return STANDARD_NORMAL


@dataclass(frozen=True, eq=False)
class RowPrior(_IndependentPrior):
    """The user's distribution, whose parameters may differ by row and component."""

    prior: Prior
    sets_scale = True

    def _read(self, dataset: Dataset, rank: int) -> tuple[dict[str, Array], Array, Array]:
        """Return the parameters, means and standard deviations, with an entry for each row."""
        family, shared = read_prior("latent", self.prior)
        parameters = dict(
            read_prior("latent", (family, {**shared, **(dataset.row_prior or {})}))[1]
        )
        if rank == 1:
            parameters = {name: v[:, None] if v.ndim == 1 else v for name, v in parameters.items()}
        check_prior("latent", (family, parameters), shape := (dataset.shape[0], rank))
        # Only a normal or a per-row prior moves the origin and the unit of the latent space.
        has_moments = family == "Normal" or dataset.row_prior
        moments = compute_location_scale((family, parameters)) if has_moments else (0.0, 1.0)
        mean, sd = (np.broadcast_to(moment, shape) for moment in moments)
        if not (is_valid := np.isfinite(mean) & np.isfinite(sd) & (sd > 0)).all():
            raise ValueError(
                f"The prior for 'latent' is invalid in row {np.argwhere(~is_valid)[0, 0]}: each "
                "row needs a finite location and a positive scale. Give an unknown row a large one."
            )
        return {name: np.broadcast_to(v, shape) for name, v in parameters.items()}, mean, sd

    @cached_property
    def _arrays(self) -> tuple[dict[str, Array], Array, Array]:
        parameters, mean, sd = self._read(self.rows.dataset, self.rows.n_components)
        index = self.rows.index
        return {name: values[index] for name, values in parameters.items()}, mean[index], sd[index]

    def get_row_keys(self, dataset: Dataset, n_components: int) -> Array:
        return np.hstack(self._read(dataset, n_components)[1:])

    @property
    def distribution(self) -> Prior:
        return self.prior[0], self._arrays[0]

    @property
    def moments(self) -> tuple[Array, Array]:
        return self._arrays[1:]

    @property
    def is_normal(self) -> bool:  # type: ignore[override]
        return self.prior[0] == "Normal"

    @cached_property
    def _is_informative(self) -> Mask:
        """For each component, whether its prior differs between rows."""
        return np.ptp(self.moments, axis=1).any(axis=0)

    @property
    def varies_by_row(self) -> bool:  # type: ignore[override]
        return bool(self._is_informative.any())

    @property
    def unscaled_components(self) -> Mask:
        """The informative components do not stop the others from shrinking toward zero."""
        return ~self._is_informative & self.varies_by_row & self.is_normal

    @cached_property
    def location_scale(self) -> tuple[Array, Array]:
        mean, sd = self.moments
        # A few rows with very wide priors must not set the scale of all.
        weights = np.where(np.ptp(mean, axis=0) > 0, 1 / (sd**2 + mean.var(axis=0)), 1.0)
        origin = np.average(mean, axis=0, weights=weights)
        return origin, np.sqrt(np.average((mean - origin) ** 2 + sd**2, axis=0, weights=weights))

    @property
    def _standardized_mean(self) -> Array:
        return (self.moments[0] - self.rows.origin) / self.rows.unit

    def propose_embeddings(self, values: Array) -> list[Array]:
        """Regress the means on the values, and add the residuals' principal components.

        Also let the means help to determine which rows are neighbors.
        """
        target, rank = self._standardized_mean, self.rows.n_components
        if not (count := (target := target[:, target.std(axis=0) > 0]).shape[1]):
            return []
        scores = embed_pca(values, max(rank, min(30, values.shape[1], len(values) // 10)))
        fitted = scores @ np.linalg.lstsq(scores, target)[0]
        residuals = values - fitted @ np.linalg.lstsq(fitted, values)[0]
        others = np.zeros((len(values), rank - count))
        if count < rank and residuals.std() > 1e-6 * values.std():
            others = embed_pca(residuals, rank - count)
        joined = np.hstack([values, target * np.sqrt(values.var(axis=0).sum() / count / 4)])
        return [np.hstack([fitted, others]), embed_isomap(joined - joined.mean(axis=0), rank)]

    def adjust_embedding(self, embedding: Array) -> Array:
        relative_sd = self.moments[1] / self.rows.unit / _EMBEDDING_SD
        weights = self._is_informative / (1 + relative_sd**2)
        target = weights * self._standardized_mean
        if self.varies_by_row:
            # The identity determines the directions that the means say nothing about.
            embedding = embedding @ orthogonal_procrustes(embedding, target + 1e-9 * embedding)[0]
        return target + (1 - weights) * embedding / embedding.std(axis=0)

    def _compute_row_log_density(self, index: Index, candidates: Array) -> Array:
        family, parameters = self.distribution
        function = compile_log_density(family, tuple(parameters))
        return function(candidates, *(v[index] for v in parameters.values()))[0].sum(axis=(1, 2))

    def predict_rows(
        self, point: Point, query: Dataset, latent_variance: Array | float
    ) -> tuple[Array, Array] | None:
        if query.row_prior is None:
            return None
        _, mean, sd = self._read(query, self.rows.n_components)
        return mean, sd**2
