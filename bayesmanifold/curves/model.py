"""A principal curve or surface as a PyMC model, built around the reference manifold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.ops import DensityFunction, RowDensities
from bayesmanifold.backend.optimization import InitialPoint, Preconditioner
from bayesmanifold.curves.quadrature import MixtureQuadrature
from bayesmanifold.curves.reference import ReferenceManifold
from bayesmanifold.data.gross_values import describe_gross_values
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import BlockWhitening, Whitening
from bayesmanifold.latent.parameterizations import Variables
from bayesmanifold.models.base import Model, build_problem
from bayesmanifold.models.observed import Observed, observe_rows
from bayesmanifold.models.problem import InferenceProblem, SamplerSettings
from bayesmanifold.observations.gaussian import Gaussian, NoisePooling
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors
from bayesmanifold.priors.distributions import FLAT
from bayesmanifold.priors.penalties import Penalty


@dataclass(frozen=True, eq=False, kw_only=True)
class CurveModel(Model):
    """Spline coefficients, their roughness and the noise; latent coordinates are integrated out.

    `modes` holds the coefficients in units of their approximate posterior standard deviation,
    given the roughness. That leaves no funnel, whether the curve is straight or not.
    """

    reference: ReferenceManifold
    learns_roughness: bool

    @property
    def _observation(self) -> Gaussian:
        reference = self.reference
        min_noise_sd = reference.min_noise_sd * reference.feature_scales.min()
        return Gaussian(min_noise_sd / self.dataset.scale, reference.noise_ratios is not None)

    @property
    def dims(self) -> Dims:
        dims = {"modes": ("mode", "feature"), "noise_sd": self._observation.dims}
        return dims | {"roughness": ()} if self.learns_roughness else dims

    @property
    def prior_names(self) -> list[str]:
        return list(self.dims)[1:]

    @property
    def hyperparameter_names(self) -> list[str]:
        return self.prior_names

    @property
    def coords(self) -> dict[str, pd.Index]:
        return super().coords | {"mode": pd.RangeIndex(len(self.reference.penalty))}

    @property
    def constants(self) -> Variables:
        return dict(self.reference.to_variables())

    @property
    def notes(self) -> list[str]:
        ordering = "The bands are conditional on the point estimate's ordering of the rows."
        count = len(self.reference.outliers)
        excluded = f"{count} outlying row(s) were excluded from the fit: see outliers_."
        return [ordering] * (not self.is_map) + [excluded] * (count > 0)

    def find_data_problems(self) -> list[str]:
        """Gross values do no harm in rows that are excluded or have no weight."""
        is_used = self.included_weights > 0
        return describe_gross_values(
            self.dataset if is_used.all() else self.dataset.take_rows(np.flatnonzero(is_used))
        )

    @cached_property
    def _weights(self) -> Array:
        weights = self.dataset.sample_weight
        return np.ones(self.dataset.shape[0]) if weights is None else weights

    @cached_property
    def included_weights(self) -> Array:
        """The sample weights, which are zero for outliers."""
        weights = self._weights.copy()
        weights[self.reference.outliers] = 0
        return weights

    @property
    def likelihood_weights(self) -> Array:
        """Each row's exponent. They sum to the effective number of distinct rows."""
        return self.included_weights * self.reference.occupancy.sum() / self.included_weights.sum()

    @property
    def _reference_roughness(self) -> float:
        return self.reference.noise_sd / np.sqrt(self.reference.smoothing_parameter)

    def compute_mode_sds(self, point: Point | Tensors) -> tuple[Array, Array]:
        """Return each mode's prior standard deviation, and its posterior's given the latents."""
        reference, roughness = self.reference, point.get("roughness", self._reference_roughness)
        # The unpenalized modes have a prior scale of ten times the manifold's span.
        vague_sd = 10 * reference.grid.span.max()
        vague = reference.information / reference.occupancy.sum() / vague_sd**2
        prior = roughness**-2 * reference.penalty + vague
        return prior**-0.5, (prior + reference.information / reference.noise_sd**2) ** -0.5

    def compute_offsets(self, point: Point | Tensors) -> Array:
        """Return the nodes' displacements from the reference manifold, as arrays or tensors."""
        coefficients = self.compute_mode_sds(point)[1][:, None] * point["modes"]
        coefficients = coefficients * self.reference.feature_scales
        return self.reference.basis @ coefficients - self.reference.centered_points

    def build_quadrature(self, point: Point) -> MixtureQuadrature:
        offsets = 0.0 if self.is_map else self.compute_offsets(point)
        return self.reference.build_quadrature(offsets, point["noise_sd"])

    def declare_model(self, declarations: Declarations) -> None:
        reference, dataset = self.reference, self.dataset
        observation, pooling = self._observation, None
        if observation.per_feature:
            pooling = NoisePooling.from_views([dataset.values], 0)
        noise_sd = observation.declare_parameters(declarations, dataset.scale, pooling=pooling)
        point = {}
        if self.learns_roughness:
            mu = np.log(reference.grid.span.max() / np.sqrt(dataset.shape[1]))
            point["roughness"] = declarations.declare(
                "roughness", ("LogNormal", {"mu": mu, "sigma": 2.0})
            )

        def compute_log_prior(modes: pt.TensorVariable, parents: Tensors) -> pt.TensorVariable:
            values = parents | {"modes": modes}
            prior_sd, posterior_sd = self.compute_mode_sds(values)
            offsets = self.compute_offsets(values) / reference.feature_scales
            # Tangential displacements only reparameterize the manifold, so they are penalized.
            shifts = pt.stack([(offsets * unit).sum(axis=1) for unit in reference.unit_tangents])
            penalty = (shifts**2 * reference.occupancy).sum() / reference.noise_sd**2 / 2
            prior = pm.Normal.dist(0, (prior_sd / posterior_sd)[:, None])
            return pm.logp(prior, modes).sum() - penalty

        modes = declarations.declare("modes", FLAT, penalty=Penalty(compute_log_prior, point))
        self._observe_rows(self.compute_offsets(point | {"modes": modes}), noise_sd)

    def _observe_rows(self, offsets: pt.TensorVariable, noise_sd: pt.TensorVariable) -> None:
        weights, build = self.likelihood_weights, self.reference.build_quadrature

        def compute_terms(values: Array, *parameters: Array) -> Array:
            return weights * build(*parameters).compute_log_density(values)

        def prepare_density(values: Array, factors: Array | float = 1.0) -> DensityFunction:
            return lambda *args: build(*args).compute_value_and_gradients(values, weights * factors)

        def sample_rows(rng: np.random.Generator, row_count: int, *parameters: Array) -> Array:
            return build(*parameters).sample_rows(row_count, rng)

        observed = Observed("X", self.dataset.values, ("row", "feature"))
        densities = RowDensities(compute_terms, prepare_density)
        signature = f"(n,d),({'d' * noise_sd.ndim})->(d)"
        observe_rows(observed, [offsets, noise_sd], signature, densities, sample_rows)

    def compute_reference_point(self) -> Point:
        """Return the reference manifold as the model's variables."""
        reference, point = self.reference, {}
        if self.learns_roughness:
            point["roughness"] = np.asarray(self._reference_roughness)
        basis = reference.basis
        coefficients = np.linalg.solve(basis.T @ basis, basis.T @ reference.centered_points)
        modes = coefficients / reference.feature_scales / self.compute_mode_sds(point)[1][:, None]
        noise_sd = np.asarray(reference.noise_sd * reference.feature_scales)
        return point | {"modes": modes, "noise_sd": noise_sd}

    def compute_log_likelihood(self, point: Point) -> float:
        log_densities = self.build_quadrature(point).compute_log_density(self.dataset.values)
        return float(self._weights @ log_densities)

    def list_initial_points(self, rng: np.random.Generator) -> list[InitialPoint]:
        return [InitialPoint(self.compute_reference_point())]

    def _estimate_variances(self) -> Point:
        codimension = max(self.dataset.shape[1] - self.n_components, 1)
        noise_information = 2 * self.reference.occupancy.sum() * codimension
        noise_information /= self.reference.feature_scales.size
        roughness_information = 1 + 2 * self.reference.df * self.dataset.shape[1]
        variances = {"noise_sd": 1 / noise_information, "roughness": 1 / roughness_information}
        return {key: np.asarray(variances.get(key, 1.0)) for key in self.dims}

    def compute_preconditioner(self, point: Point, *, with_proposal: bool) -> Preconditioner:
        return Preconditioner(self._estimate_variances())

    def compute_curvature(
        self, density: LogDensity, constraint: RotationConstraint, vectors: list[Array]
    ) -> Whitening:
        scales = np.ones(len(vectors[0]))
        for name, variance in self._estimate_variances().items():
            scales[density.slices[name]] = np.sqrt(variance)
        return BlockWhitening([], scales)


@build_problem.register
def _build_curve_problem(model: CurveModel) -> InferenceProblem:
    return InferenceProblem(
        build_model=model.build_model,
        dims=model.dims,
        max_matrix_size=len(model.reference.penalty),
        initial_points=model.list_initial_points,
        compute_preconditioner=model.compute_preconditioner,
        tolerance=0.1,
        compute_curvature=model.compute_curvature,
        sampler_settings=SamplerSettings(150, 500, tree_depths=(2, 2, 2, 5), near_normal=True),
    )
