"""Dual probabilistic PCA (Lawrence 2005): pPCA of the transposed data, with no mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.optimization import Iterate, Preconditioner
from bayesmanifold.backend.spectrum import Spectrum, compute_spectrum
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import BlockWhitening, Whitening
from bayesmanifold.latent.transforms import UnitScale
from bayesmanifold.linear import estimation
from bayesmanifold.linear.dual import prepare_dual_density
from bayesmanifold.linear.factor import IncompleteRows, sum_like
from bayesmanifold.linear.variational import VariationalFactorModel
from bayesmanifold.models.base import build_problem, compute_noise_inflation, declare_amplitude
from bayesmanifold.models.observed import Observed, observe_dual_ppca
from bayesmanifold.models.ppca import LinearModel
from bayesmanifold.models.problem import InferenceProblem, Orientation
from bayesmanifold.observations.gaussian import NoisePooling
from bayesmanifold.priors.declarations import Declarations, Dims
from bayesmanifold.priors.distributions import STANDARD_NORMAL

_MAX_AMPLITUDE_RATIO = 1e6
#: The likelihood then moves a ratio of noise variances by at most about a tenth.
_RATIO_COUNT_PER_ROW = 10.0


@dataclass(frozen=True, eq=False)
class _RatioPooling(NoisePooling):
    """Holds the noise levels near `ratios`, up to a common factor.

    Pooled only toward their mean, they let an optimized coordinate copy the noisiest feature.
    """

    ratios: Array

    def compute_log_density(self, noise_sd: pt.TensorVariable) -> pt.TensorVariable:
        return super().compute_log_density(noise_sd / self.ratios)


@dataclass(frozen=True, eq=False, kw_only=True)
class DualPPCAModel(LinearModel):
    @property
    def dims(self) -> Dims:
        return {"latent": ("row", "component"), "amplitude": (), "noise_sd": self.observation.dims}

    def declare_model(self, declarations: Declarations) -> None:
        dataset = self.dataset
        # The optimum is centered already, unless values are missing.
        constraint = UnitScale(by_column=False, center=False) if self.is_map else None
        latent = declarations.declare("latent", STANDARD_NORMAL, constraint)
        amplitude = declare_amplitude(declarations, dataset.scale, _MAX_AMPLITUDE_RATIO)
        observe_dual_ppca(
            Observed("X", dataset.values, ("row", "feature"), dataset.mean),
            scaled_latent=amplitude * pt.specify_shape(latent, (dataset.shape[0], None)),
            noise_sd=self.observation.declare_parameters(
                declarations, dataset.scale, pooling=self._pooling
            ),
        )

    @cached_property
    def _noise_ratios(self) -> Array:
        """Each feature's relative noise sd, estimated with the coordinates integrated out."""
        if not self.observation.per_feature:
            return np.ones(())
        model = VariationalFactorModel.from_dataset(self.dataset, per_feature=True)
        noise_sd = np.sqrt(model.fit_posterior(self.n_components).noise_variance) * model.scales
        return np.maximum(noise_sd / noise_sd.max(), self.observation.min_noise)

    @property
    def _pooling(self) -> NoisePooling | None:
        if not self.observation.per_feature:
            return None
        row_count, feature_count = self.dataset.shape
        if self.is_map and "noise_sd" not in self.priors:
            counts = np.full(feature_count, _RATIO_COUNT_PER_ROW * row_count)
            return _RatioPooling((feature_count,), counts, self._noise_ratios)
        optimized_count = row_count * self.n_components * self.is_map
        return NoisePooling.from_views([self.dataset.values], optimized_count)

    def solve_exactly(self) -> Iterator[Iterate] | None:
        return None if self.observation.per_feature else super().solve_exactly()

    def compute_log_likelihood(self, point: Point) -> float:
        centered, per_feature = self.dataset.center_values(), self.observation.per_feature
        density = prepare_dual_density(centered, per_feature=per_feature)
        return float(density(point["amplitude"] * point["latent"], point["noise_sd"])[0])

    @property
    def noise_inflation(self) -> float:
        return compute_noise_inflation(self.dataset, self.n_components) if self.is_map else 1.0

    def iterate_maximum_likelihood(self) -> Iterator[Iterate]:
        """With `per_feature` noise this fits the whitened columns, and is only an initial point."""
        (row_count, feature_count), rank = self.dataset.shape, self.n_components
        centered = self.dataset.center_values()
        if self.observation.per_feature:
            centered /= self._noise_ratios
        if self.dataset.is_complete:
            spectrum, ratio = compute_spectrum(centered, rank), row_count / feature_count
            axes, triangle = np.linalg.qr(centered @ spectrum.axes)
            axes *= np.where(triangle.diagonal() < 0, -1, 1)
            dual = Spectrum(
                np.zeros(row_count), spectrum.variances * ratio, axes, spectrum.total * ratio
            )
            iterates = iter([estimation.solve_closed_form(dual, feature_count, rank)])
        else:
            iterates = estimation.iterate_em(IncompleteRows(centered.T), rank, fit_mean=False)
        for value, point in iterates:
            scale = np.sqrt(np.mean(point["loadings"][~self.dataset.is_fully_missing] ** 2))
            amplitude = max(scale, 1e-12 * point["noise_sd"])
            latent = point["loadings"] / amplitude
            noise_sd = point["noise_sd"]
            if self.observation.per_feature:
                min_noise_sd = 2 * self.observation.min_noise * self.dataset.scale
                noise_sd = np.maximum(noise_sd * self._noise_ratios, min_noise_sd)
                amplitude *= np.sqrt(np.mean(self._noise_ratios**2))
            yield Iterate(value, {"latent": latent, "amplitude": amplitude, "noise_sd": noise_sd})

    def compute_preconditioner(self, point: Point, *, with_proposal: bool) -> Preconditioner:
        row_count, feature_count = self.dataset.shape
        return Preconditioner(
            {
                "latent": 1 / (1 + feature_count * _compute_relative_noise(point) ** -2),
                "amplitude": np.asarray(1 / (2 * feature_count * self.n_components)),
                "noise_sd": np.asarray(point["noise_sd"].size / (2 * row_count * feature_count)),
            }
        )

    def compute_whitening(
        self, density: LogDensity, constraint: RotationConstraint, vectors: list[Array]
    ) -> Whitening:
        point = density.to_point(np.mean(vectors, axis=0))
        count = self.dataset.shape[1] * self.dataset.observed_fraction
        latent = estimation.compute_loading_scales(
            constraint, point["latent"], _compute_relative_noise(point), count, 1.0
        )
        scales = np.ones(len(vectors[0]))
        scales[density.slices["amplitude"]] = (2 * count * self.n_components) ** -0.5
        counts = np.isfinite(self.dataset.values).sum(axis=0)
        scales[density.slices["noise_sd"]] = (2 * sum_like(counts, point["noise_sd"])) ** -0.5
        return BlockWhitening([(density.slices["latent"], latent)], scales)

    def get_sampler_initial_point(self, optimum: Point) -> Point:
        if "noise_sd" in self.priors:
            return optimum
        inflation = compute_noise_inflation(self.dataset, self.n_components)
        return optimum | {"noise_sd": optimum["noise_sd"] * np.sqrt(inflation)}

    def correlate_features(self, latent: Array) -> Array:
        return np.nan_to_num(self.dataset.center_values()).T @ latent


def _compute_relative_noise(point: Point) -> Array:
    """Return the shared noise_sd / amplitude that is as informative about a row's coordinates."""
    return np.asarray(np.mean((point["amplitude"] / point["noise_sd"]) ** 2) ** -0.5)


@build_problem.register
def _build_dual_problem(model: DualPPCAModel) -> InferenceProblem:
    create_test_point = model.create_test_point if model.priors else None
    return InferenceProblem(
        build_model=model.build_model,
        dims=model.dims,
        max_matrix_size=max(model.dataset.shape),
        solve_exactly=model.solve_exactly,
        initial_points=model.list_initial_points,
        compute_preconditioner=model.compute_preconditioner,
        compute_curvature=model.compute_whitening,
        get_sampler_initial_point=model.get_sampler_initial_point,
        orientation=Orientation("latent", create_test_point, model.correlate_features),
    )
