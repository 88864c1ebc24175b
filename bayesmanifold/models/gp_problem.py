"""The inference problem of a GP model: its settings, its orientation and its MCMC moves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.backend.optimization import InitialPoint, Iterate
from bayesmanifold.gp.moves import LatentMoves
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.linear.estimation import compute_principal_rotation
from bayesmanifold.models import gp_curvature, gp_inducing, gp_initialization, gp_tempering
from bayesmanifold.models.base import build_problem, compute_noise_inflation
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.gp_canonical import find_canonical_form
from bayesmanifold.models.problem import (
    InferenceProblem,
    MetropolisMoves,
    Moves,
    Orientation,
    SamplerSettings,
)
from bayesmanifold.models.solvers import Exact

# An inactive component's lengthscale starts a sampler at no more than this many typical ones.
_MAX_INITIAL_LENGTHSCALE_RATIO = 20.0
# Separating shared from private components gains a few nats a row, however wide a view is.
_MAX_MULTIVIEW_TOLERANCE_FEATURES = 20


@build_problem.register
def _build_gp_problem(model: GPModel) -> InferenceProblem:
    is_standard = not model.priors and all(prior.is_isotropic for prior in model.latent.priors)
    is_standard &= all(output.definition.has_standard_symmetry for output in model.outputs)
    tolerance, halving_schedule = _choose_stopping_rule(model)
    refine = partial(gp_inducing.refine_inducing_points, model)
    pattern_sizes = np.isnan(model.centered).sum(axis=0)
    if model.inducing_count:
        pattern_sizes = model.inducing_count * (pattern_sizes > 0)
    return InferenceProblem(
        build_model=model.build_model,
        build_objective=partial(_build_objective, model, tolerance),
        refine_point=refine if model.has_automatic_count else None,
        pattern_entries=int(np.sum(pattern_sizes**2)),
        dims=model.dims,
        max_matrix_size=max(model.dataset.shape),
        n_inducing=model.inducing_count,
        initial_points=partial(gp_initialization.list_initial_points, model),
        find_canonical_form=partial(_build_canonical_problem, model),
        find_cheaper_problem=partial(_build_cheaper_problem, model),
        compute_preconditioner=partial(gp_curvature.compute_preconditioner, model),
        tolerance=tolerance,
        halving_schedule=halving_schedule,
        compute_curvature=partial(gp_curvature.compute_whitening, model),
        sampler_settings=_choose_sampler_settings(len(model.centered)),
        sample_initial_point=partial(gp_initialization.sample_initial_point, model),
        compute_occam_factor=partial(gp_tempering.compute_occam_factor, model),
        compute_temperature=partial(gp_tempering.compute_temperature, model),
        funnels=gp_tempering.describe_funnels(model),
        get_sampler_initial_point=partial(_get_sampler_initial_point, model),
        supports_partial_rotation=True,
        build_moves=partial(_build_moves, model),
        orientation=Orientation(
            model.latent.parameterization.oriented,
            None if is_standard else partial(_create_test_point, model),
            partial(_correlate_features, model),
            partial(_compute_importance, model),
            partial(_canonicalize_scale, model),
        ),
    )


def _choose_sampler_settings(row_count: int) -> SamplerSettings:
    """The limits fall with the rows, as a step's cost rises."""
    return SamplerSettings(
        tune=300,
        min_draws=500,
        max_draws=100 * int(np.clip(80 * (150 / row_count) ** 2, 10, 80)),
        target_accept=0.9,
        window_ends=(),
        tree_depths=(4, 3, 4, 3, 6),
        max_pooled_steps=int(np.clip(40_000 * (500 / row_count) ** 3, 2000, 40_000)),
    )


def _choose_stopping_rule(model: GPModel) -> tuple[float, tuple[int, ...]]:
    """Return the tolerance over ten iterations, and the schedule of successive halving."""
    (row_count, feature_count), rank = model.centered.shape, model.n_components
    if "latent_sd" in model.dims:
        if len(model.outputs) > 1:
            feature_count = min(feature_count, _MAX_MULTIVIEW_TOLERANCE_FEATURES)
        # A start that unrolls a manifold trails the linear ones for its first 15 iterations or so.
        return 1e-3 * row_count * feature_count, (25, 25)
    # An early lead predicts little, so several starts continue for as long as iterations are cheap.
    schedule = (
        int(np.clip(10_000 / row_count, 10, 25)),
        int(np.clip((2000 / row_count) ** 3, 10, 100)),
    )
    spec = model.outputs[0].definition.spec
    if spec and set(spec.names) == {"linear"}:
        return 1e-8, schedule
    # What 0.1% less noise would gain. Where iterations are cheap, less is worth having.
    negligible = 1e-3 * feature_count * min(1, row_count / 1000) ** 3
    # With few entries for each free coordinate, further iterations overfit.
    overfitting = 0.02 * min(2, rank / max(feature_count - rank, 1))
    return row_count * max(negligible, overfitting), schedule


def _build_objective(model: GPModel, tolerance: float, point: Point) -> pm.Model:
    if model.inducing_count:
        return model.with_map_estimate(point).build_model()
    return model.with_solver(Exact(tolerance=tolerance / len(model.outputs))).build_model()


def _build_canonical_problem(
    model: GPModel,
) -> tuple[InferenceProblem, Callable[[Iterate], Iterate]] | None:
    form = find_canonical_form(model)
    return form and (build_problem(form[0]), form[1])


def _build_cheaper_problem(
    model: GPModel,
) -> tuple[InferenceProblem, Callable[[Point], InitialPoint]] | None:
    if subsample := gp_initialization.select_subsample(model):
        extend = partial(gp_initialization.extend_subsample, model, *subsample)
        return build_problem(subsample[0]), extend
    if imputed := gp_initialization.build_imputed_model(model):
        return build_problem(imputed), partial(gp_initialization.adopt_optimum, model, imputed)
    return None


def _get_sampler_initial_point(model: GPModel, optimum: Point) -> Point:
    if model.latent.parameterization.is_variational:
        point = model.latent.parameterization.disperse(optimum)
        for output in (
            output for output in model.outputs if "lengthscale" in output.definition.dims
        ):
            limit = _MAX_INITIAL_LENGTHSCALE_RATIO * output.typical_lengthscale
            output.set_value(
                point, "lengthscale", np.minimum(output.get_value(point, "lengthscale"), limit)
            )
        return point
    point = model.latent.reset_missing_rows(optimum)
    if "noise_sd" in model.priors or any(prior.integrates_latent for prior in model.latent.priors):
        return point
    inflation = compute_noise_inflation(model.dataset, model.n_components)
    return point | {"noise_sd": point["noise_sd"] * np.sqrt(inflation)}


# Orientation.


def _create_test_point(model: GPModel) -> Point:
    embedding = np.random.default_rng(0).normal(size=model.latent.rows.shape)
    return gp_initialization.create_point(model, embedding)


def _correlate_features(model: GPModel, oriented: Array) -> Array:
    point = model.add_latent({model.latent.parameterization.oriented: oriented})
    scales = [np.full(output.centered.shape[1], output.scale) for output in model.feature_outputs]
    covariances = np.nan_to_num(model.dataset.center_values()).T @ model.expand_rows(
        point["latent"]
    )
    return covariances / np.concatenate(scales)[:, None]


def _compute_importance(model: GPModel, oriented: Array, point: Point) -> Array:
    if not model.outputs[0].spec.ard:
        return np.sum(oriented**2, axis=0)
    return np.sum(
        [relevance / relevance.sum() for relevance in compute_relevance(model, point)], axis=0
    )


def compute_relevance(model: GPModel, point: Point) -> Array:
    """Return the variance of each feature output's derivative in each component, (outputs, Q)."""
    variances = [
        output.definition.compute_gradient_variance(
            output.definition.spec, output.get_parameters(point).values
        )
        for output in model.feature_outputs
    ]
    return np.array([np.broadcast_to(variance, model.n_components) for variance in variances])


def _canonicalize_scale(model: GPModel, optimum: Point) -> Point:
    rows, output, spec = model.latent.rows, model.outputs[0], model.outputs[0].definition.spec
    if rows.has_unit_scale or model.varies_by_row:
        optimum = model.latent.reset_missing_rows(optimum)
    is_one_kernel = len(model.outputs) == 1 and spec and spec.ard and not spec.is_composite
    is_free = (
        rows.has_unit_scale and rows.has_free_coordinates and "lengthscale" not in model.priors
    )
    if not (is_one_kernel and is_free and output.definition.has_standard_symmetry):
        return optimum
    # One kernel sees only latent / lengthscale, which at unit scale is still free to rotate.
    scaled = optimum["latent"] / optimum["lengthscale"]
    rotation = compute_principal_rotation(scaled)
    lengthscale = 1 / np.maximum((scaled @ rotation).std(axis=0), 1e-12 * scaled.std())
    transform = rotation * lengthscale / optimum["lengthscale"][:, None]
    rotated = {name: optimum[name] @ transform for name in optimum.keys() & {"latent", "inducing"}}
    return optimum | rotated | {"lengthscale": lengthscale}


# MCMC moves.


def _build_moves(model: GPModel) -> Moves | None:
    priors = model.latent.priors
    if prior := next((prior for prior in priors if prior.move_count), None):
        oriented = model.latent.parameterization.oriented
        return MetropolisMoves(prior.move_count, partial(_propose_prior_move, prior, oriented))
    is_exact = model.latent.rows.has_free_coordinates and not model.inducing_count
    # The moves update one inverse covariance for all of an output's columns.
    if (
        is_exact
        and not model.has_per_feature_noise
        and all(prior.row_log_density for prior in priors)
    ):
        return _RowMoves(model, LatentMoves([output.centered for output in model.outputs]))
    return None


def _propose_prior_move(
    prior: LatentPrior, oriented: str, values: Point, move: int, rng: np.random.Generator
) -> float:
    return prior.propose_move(values, oriented, rng)


@dataclass(frozen=True)
class _RowMoves:
    """Resample rows and small clusters of an exact model whose prior has independent rows."""

    model: GPModel
    moves: LatentMoves

    @property
    def count(self) -> int:
        return self.moves.count

    def _compute_log_prior(self, index: Index, candidates: Array) -> Array:
        functions = filter(None, (prior.row_log_density for prior in self.model.latent.priors))
        return sum(
            (function(index, candidates) for function in functions), np.zeros(len(candidates))
        )

    def apply(
        self, density: LogDensity, point: Point, moves: Index, rng: np.random.Generator
    ) -> tuple[Point, Array]:
        parameters, rows = (
            [output.get_parameters(point) for output in self.model.outputs],
            self.model.latent.rows,
        )
        kernels, noise_sds = (
            [entry.kernel for entry in parameters],
            [entry.noise_sd for entry in parameters],
        )
        prior = self._compute_log_prior, rows.origin, rows.unit
        latent, probabilities = self.moves.apply(
            kernels, noise_sds, point["latent"], *prior, moves, rng
        )
        return point | {"latent": latent}, probabilities
