"""The inference problems of the label models with a projection."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.backend.optimization import InitialPoint, Preconditioner
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import (
    BlockWhitening,
    FiniteDifferenceWhitening,
    SubspaceScales,
    Whitening,
)
from bayesmanifold.gp.exact import ExactMarginalLikelihood
from bayesmanifold.gp.leave_one_out import LeaveOneOut
from bayesmanifold.models.base import build_problem
from bayesmanifold.models.problem import (
    InferenceProblem,
    MetropolisMoves,
    Moves,
    Orientation,
    SamplerSettings,
)
from bayesmanifold.models.projection import ConditionalModel, LabelModel, ProjectionModel

_MAX_SUBSAMPLE_ROWS = 150
_MOVES_PER_KERNEL = 8
_MOVE_SDS = {"amplitude": 0.7, "lengthscale": 1.2}
_WINDOW_ENDS = (0.1, 0.3, 0.7)


@build_problem.register
def _build_projection_problem(model: ProjectionModel) -> InferenceProblem:
    compute_preconditioner = partial(_precondition_projection, model)
    tolerance = 3e-3 * model.output.centered.size
    # The default prior has a mean, and so no symmetry.
    orientation = Orientation("projection", partial(_create_test_point, model))
    return InferenceProblem(
        build_model=model.build_model,
        dims=model.dims,
        max_matrix_size=len(model.output.centered),
        initial_points=partial(_list_projection_points, model),
        compute_preconditioner=compute_preconditioner,
        tolerance=tolerance,
        build_objective=lambda _: model.replace_settings(tolerance=tolerance).build_model(),
        convergence_window=3,
        compute_curvature=partial(_measure_whitening, compute_preconditioner),
        sampler_settings=SamplerSettings(200, 500, 2000, 0.85, _WINDOW_ENDS, tree_depths=(4, 3, 6)),
        build_moves=partial(_build_moves, model),
        orientation=orientation if "projection" in model.priors else None,
    )


@build_problem.register
def _build_conditional_problem(model: ConditionalModel) -> InferenceProblem:
    compute_preconditioner = partial(_precondition_kernel, model)
    return InferenceProblem(
        build_model=model.build_model,
        dims=model.dims,
        max_matrix_size=len(model.output.centered),
        initial_points=partial(_list_kernel_points, model),
        compute_preconditioner=compute_preconditioner,
        tolerance=0.01,
        convergence_window=3,
        halving_schedule=(100, 100, 100),
        compute_curvature=partial(_measure_whitening, compute_preconditioner),
        sampler_settings=SamplerSettings(
            150, 400, 3000, 0.95, _WINDOW_ENDS, tree_depths=(2, 3, 2, 4)
        ),
        build_moves=partial(_build_moves, model),
    )


def _initialize_output(model: LabelModel) -> Point:
    point: Point = {}
    model.output.initialize(point, noise=0.5)
    return point


def _list_projection_points(model: ProjectionModel, rng: np.random.Generator) -> list[InitialPoint]:
    return [InitialPoint(model.prior_mean | _initialize_output(model) | model.warm_start)]


def _list_kernel_points(model: ConditionalModel, rng: np.random.Generator) -> list[InitialPoint]:
    """Let each kernel of a sum dominate in turn: the posterior has a mode for each."""
    point, spec = _initialize_output(model), model.spec.definition.spec
    if not (spec and spec.is_composite):
        return [InitialPoint(point)]
    weights = 0.1 + np.eye(len(point["amplitude"]))
    return [
        InitialPoint(point | {"amplitude": point["amplitude"] * factors}) for factors in weights
    ]


def _create_test_point(model: ProjectionModel) -> Point:
    point = _list_projection_points(model, rng := np.random.default_rng(0))[0].point
    # A bias of zero would hide that it breaks the symmetry of signs.
    return point | ({"bias": rng.normal(size=point["bias"].shape)} if "bias" in point else {})


def _fit_subsample(
    model: LabelModel, point: Point, compute_latent: Callable[[Index], Array]
) -> tuple[LeaveOneOut, Point]:
    """Return a GP on a subsample of the rows, and from it the hyperparameters' variances."""
    output, variances = model.output, dict[str, Array]()
    step = -(-len(output.centered) // _MAX_SUBSAMPLE_ROWS)
    index = np.argsort(model.initial_latent[:, 0], kind="stable")[::step]
    likelihood, parameters = (
        ExactMarginalLikelihood(output.centered[index]),
        output.get_parameters(point),
    )
    rows = LeaveOneOut(likelihood, parameters.kernel, compute_latent(index), parameters.noise_sd)
    output.add_inverse_information(variances, rows)
    return rows, {name: variance / step for name, variance in variances.items()}


def _precondition_kernel(
    model: ConditionalModel, point: Point, *, with_proposal: bool
) -> Preconditioner:
    return Preconditioner(_fit_subsample(model, point, model.held_out_latent.__getitem__)[1])


def _precondition_projection(
    model: ProjectionModel, point: Point, *, with_proposal: bool
) -> Preconditioner:
    def compute_latent(index: Index) -> Array:
        return model.encoder.compute_latent([part[index] for part in model.inputs], point)

    rows, variances = _fit_subsample(model, point, compute_latent)
    information = (
        len(model.output.centered) * np.einsum("nqq->nq", rows.compute_information()).mean()
    )
    prior_precision = (model.flexibility_value * model.prior_unit) ** -2
    if "projection" in model.priors:
        prior_precision = 1e-3 * information
    axes, axis_variances = model.principal_axes
    along_axes = np.outer(
        1 / (prior_precision + information * axis_variances), np.ones(model.n_components)
    )
    encoder = SubspaceScales(axes, along_axes, along_axes[-1]), 1 / (prior_precision + information)
    return Preconditioner(variances | dict(zip(model.encoder_dims, encoder, strict=False)))


def _measure_whitening(
    compute_preconditioner: Callable[..., Preconditioner],
    density: LogDensity,
    constraint: RotationConstraint,
    vectors: list[Array],
) -> Whitening:
    center, scales = np.mean(vectors, axis=0), np.ones(len(vectors[0]))
    preconditioner = compute_preconditioner(density.to_point(center), with_proposal=False)
    for name, variance in preconditioner.inverse_hessian.items():
        max_variance = (
            variance.complement_scales.max() if isinstance(variance, SubspaceScales) else variance
        )
        scales[density.slices[name]] = np.sqrt(np.asarray(max_variance))
    return FiniteDifferenceWhitening(
        lambda v: constraint(density, v)[1], center, BlockWhitening([], scales)
    )


def _build_moves(model: LabelModel) -> Moves | None:
    """Take long Metropolis steps in each kernel of a sum: a weak one has several modes."""
    dims = model.spec.definition.dims
    if not dims.get("amplitude") == dims.get("lengthscale") == ("kernel",):
        return None
    return MetropolisMoves(_MOVES_PER_KERNEL * len(model.output.coords["kernel"]), _perturb_kernel)


def _perturb_kernel(values: Point, move: int, rng: np.random.Generator) -> float:
    for name, sd in _MOVE_SDS.items():
        values[name][move // _MOVES_PER_KERNEL] += rng.normal(0, sd)
    return 0.0
