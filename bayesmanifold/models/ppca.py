"""Probabilistic PCA (Tipping and Bishop 1999) and factor analysis, with z integrated out."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.optimization import InitialPoint, Iterate, Preconditioner
from bayesmanifold.data import Dataset, OutOfCoreDataset, check_components, read_dataset
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import (
    BlockWhitening,
    FiniteDifferenceWhitening,
    SubspaceScales,
    Whitening,
)
from bayesmanifold.linear import estimation, factor_analysis
from bayesmanifold.linear.factor import (
    compute_conditional_variances,
    prepare_factor_density,
    sum_like,
)
from bayesmanifold.linear.rank import choose_rank
from bayesmanifold.models.base import Model, build_problem
from bayesmanifold.models.observed import Observed, observe_ppca
from bayesmanifold.models.problem import InferenceProblem, Orientation, SamplerSettings
from bayesmanifold.observations.gaussian import Gaussian, check_noise
from bayesmanifold.priors.declarations import Declarations, Dims
from bayesmanifold.priors.distributions import FLAT, Prior, Priors

_INITIAL_EM_ITERATIONS = 100
# Up to this many parameters the sampler's curvature is measured, not taken from its expectation.
_MAX_MEASURED_SIZE = 600
_SHARED_NOISE = Gaussian(estimation.MIN_NOISE_SD)
_PER_FEATURE_NOISE = Gaussian(factor_analysis.MIN_NOISE_SD, per_feature=True)
_ROTATIONS = {
    None: estimation.compute_principal_rotation,
    "varimax": estimation.compute_varimax_rotation,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearModel(Model):
    """A model whose maximum likelihood estimate has a closed form, or follows from EM."""

    observation: Gaussian = _SHARED_NOISE

    @classmethod
    def from_settings(
        cls,
        dataset: Dataset,
        rank: int | str,
        priors: Priors | None,
        is_map: bool,
        noise: str = "shared",
    ) -> Self:
        observation = _PER_FEATURE_NOISE if check_noise(noise) else _SHARED_NOISE
        return cls(
            dataset=dataset,
            n_components=check_components(rank, dataset),
            is_map=is_map,
            user_priors=priors,
            observation=observation,
        )

    @abstractmethod
    def iterate_maximum_likelihood(self) -> Iterator[Iterate]: ...

    def solve_exactly(self) -> Iterator[Iterate] | None:
        return self.iterate_maximum_likelihood() if self.is_map and not self.priors else None

    def list_initial_points(self, rng: np.random.Generator) -> list[InitialPoint]:
        iterates = islice(self.iterate_maximum_likelihood(), _INITIAL_EM_ITERATIONS)
        return [InitialPoint(deque(iterates, maxlen=1)[0].point)]

    def create_test_point(self) -> Point:
        return self.list_initial_points(np.random.default_rng(0))[0].point

    def list_map_models(self) -> list[Model]:
        return [replace(self, is_map=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PPCAModel(LinearModel):
    rotation: str | None = None

    @classmethod
    def from_settings(
        cls,
        dataset: Dataset,
        rank: int | str,
        priors: Priors | None,
        is_map: bool,
        noise: str = "shared",
        rotation: str | None = None,
    ) -> Self:
        if rotation not in list(_ROTATIONS):
            raise ValueError(f"rotation must be None or 'varimax'; got {rotation!r}.")
        if isinstance(rank, str) and rank == "auto":
            rank = choose_rank(dataset, per_feature=check_noise(noise))
        model = super().from_settings(dataset, rank, priors, is_map, noise)
        return replace(model, rotation=rotation)

    @property
    def dims(self) -> Dims:
        noise_dims = self.observation.dims
        return {"loadings": ("feature", "component"), "mu": ("feature",), "noise_sd": noise_dims}

    def declare_model(self, declarations: Declarations) -> None:
        dataset = self.dataset
        noise_scale: Array | float = dataset.scale
        loadings_sd = column_sd = np.asarray(dataset.column_sd.max())
        if self.observation.per_feature:
            noise_scale = column_sd = factor_analysis.compute_feature_scales(dataset)
            loadings_sd = column_sd[:, None]
        loadings_prior: Prior = "Normal", {"mu": 0.0, "sigma": loadings_sd}
        mu_prior: Prior = "Normal", {"mu": dataset.mean, "sigma": 10 * column_sd}
        # Out-of-core data is loaded only here, since its fit needs no PyMC model.
        is_loaded = not isinstance(dataset, OutOfCoreDataset)
        values = dataset.values if is_loaded else read_dataset(dataset.values).values
        observe_ppca(
            Observed("X", values, ("row", "feature")),
            loadings=declarations.declare("loadings", FLAT if self.is_map else loadings_prior),
            mu=declarations.declare("mu", FLAT if self.is_map else mu_prior),
            noise_sd=self.observation.declare_parameters(declarations, noise_scale),
        )

    def compute_log_likelihood(self, point: Point) -> float:
        density = prepare_factor_density(self.dataset.values)
        return float(density(point["loadings"], point["mu"], point["noise_sd"])[0])

    def iterate_maximum_likelihood(self) -> Iterator[Iterate]:
        dataset, rank = self.dataset, self.n_components
        if self.observation.per_feature:
            yield from factor_analysis.iterate_maximum_likelihood(dataset, rank)
            return
        if dataset.is_complete:
            yield estimation.solve_closed_form(
                estimation.compute_dataset_spectrum(dataset, rank), dataset.shape[0], rank
            )
            return
        rows = estimation.center_rows(dataset)
        for value, point in estimation.iterate_em(rows, rank, fit_mean=True):
            yield Iterate(value, point | {"mu": point["mu"] + dataset.mean})

    @property
    def is_small(self) -> bool:
        return self.dataset.shape[1] * (self.n_components + 1) < _MAX_MEASURED_SIZE

    def compute_preconditioner(self, point: Point, *, with_proposal: bool) -> Preconditioner:
        row_count, feature_count = self.dataset.shape
        variance = self.raise_small_noise(point)["noise_sd"] ** 2 / row_count
        noise_variance = np.asarray(variance.size / (2 * row_count * feature_count))
        return Preconditioner(
            {
                "loadings": np.reshape(variance, (-1, 1)) if variance.ndim else variance,
                "mu": variance,
                "noise_sd": noise_variance,
            }
        )

    def raise_small_noise(self, point: Point) -> Point:
        """Move a Heywood case from its bound to a noise that is typical of its posterior."""
        if not self.observation.per_feature:
            return point
        variance, row_count = point["noise_sd"] ** 2, self.dataset.shape[0]
        # The likelihood resolves a feature's variance given the others to about 1 / sqrt(N) of it.
        resolution = compute_conditional_variances(point["loadings"], variance) / np.sqrt(row_count)
        return point | {"noise_sd": np.sqrt(np.maximum(variance, resolution))}

    def compute_whitening(
        self, density: LogDensity, constraint: RotationConstraint, vectors: list[Array]
    ) -> Whitening:
        point = density.to_point(center := np.mean(vectors, axis=0))
        counts = np.isfinite(self.dataset.values).sum(axis=0)
        weights, noise_sd, row_count = point["loadings"], point["noise_sd"], counts.mean()
        frame, prior_sd, scales = constraint, self.dataset.column_sd.max(), np.ones(len(center))
        scales[density.slices["noise_sd"]] = (2 * sum_like(counts, noise_sd)) ** -0.5
        if self.observation.per_feature:
            # In units of each feature's noise, the model is pPCA.
            units = self.raise_small_noise(point)["noise_sd"]
            weights, noise_sd = weights / units[:, None], np.ones(())
            frame = RotationConstraint(constraint.entries, weights, free_to_rotate=False)
            prior_sd = (
                np.mean((units / factor_analysis.compute_feature_scales(self.dataset)) ** 2) ** -0.5
            )
            scales[density.slices["loadings"]] = np.repeat(units, self.n_components)
            scales[density.slices["mu"]] = units
        loadings = estimation.compute_loading_scales(frame, weights, noise_sd, row_count, prior_sd)
        total_sd = np.sqrt(np.sum((frame.axes.T @ weights) ** 2, axis=1) + noise_sd**2)
        mu = SubspaceScales(
            frame.axes, total_sd[:, None] / row_count**0.5, noise_sd[None] / row_count**0.5
        )
        parts = [(density.slices["loadings"], loadings), (density.slices["mu"], mu)]
        expected = BlockWhitening(parts, scales)
        if not self.is_small:
            return expected
        # Real data's discarded variances are unequal, so its posterior is wider than expected.
        return FiniteDifferenceWhitening(
            lambda vector: constraint(density, vector)[1], center, expected
        )


@build_problem.register
def _build_ppca_problem(model: PPCAModel) -> InferenceProblem:
    small_settings = SamplerSettings(
        120, window_ends=(0.5,), tree_depths=(2, 2, 2, 10), near_normal=True
    )
    is_near_normal = model.is_small and not model.observation.per_feature
    create_test_point = model.create_test_point if model.priors else None
    problem = InferenceProblem(
        build_model=model.build_model,
        dims=model.dims,
        max_matrix_size=max(model.dataset.shape),
        solve_exactly=model.solve_exactly,
        initial_points=model.list_initial_points,
        compute_preconditioner=model.compute_preconditioner,
        compute_curvature=model.compute_whitening,
        sampler_settings=small_settings if is_near_normal else SamplerSettings(),
        get_sampler_initial_point=model.raise_small_noise,
        orientation=Orientation(
            "loadings", create_test_point, compute_rotation=_ROTATIONS[model.rotation]
        ),
    )
    if (
        model.rotation
        and model.n_components > 1
        and problem.symmetry
        and not problem.symmetry.rotation
    ):
        raise ValueError(
            f"rotation={model.rotation!r} needs a prior on loadings that is invariant to "
            "rotations; set rotation=None."
        )
    return problem
