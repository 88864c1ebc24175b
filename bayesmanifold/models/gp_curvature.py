"""The curvature of a GP model's log density, for optimizers and samplers."""

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Mask, Point, matmul
from bayesmanifold.backend.optimization import Preconditioner
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import BlockWhitening, DenseWhitening, Whitening
from bayesmanifold.gp.curvature import compute_average_information
from bayesmanifold.gp.leave_one_out import LeaveOneOut
from bayesmanifold.gp.sparse_rows import CandidateSearch, SparseRows
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.outputs import GPOutput

# Where the data says little about a row, this keeps its steps well inside a lengthscale.
_ROW_DAMPING = 10.0
_MIN_RELATIVE_DAMPING = 1e-12
_MAX_DENSE_SIZE = 3000
_FINITE_DIFFERENCE_STEP = 1e-5
# An inducing point serves many rows, but changes their fit only by what it fails to explain.
_INDUCING_INFORMATION_RATIO = 3.0
_MIN_JUMP_GAIN = 0.1


def compute_block_information(
    model: GPModel, point: Point
) -> tuple[list[LeaveOneOut | SparseRows], Array, Point]:
    """Return each output's statistics, the rows' precisions and the hyperparameters' variances."""
    # The exact model's cost is cubic in the rows, and that of inducing points only linear.
    arrays = point if model.inducing_count else model.device.to_device(point)
    statistics = [output.compute_row_statistics(arrays) for output in model.outputs]
    information = model.latent.compute_row_precision(point)
    variances = dict.fromkeys(model.latent.prior_dims, np.asarray(1 / point["latent"].size))
    for output, rows in zip(model.outputs, statistics, strict=True):
        information = information + rows.compute_information()
        output.add_inverse_information(variances, rows)
    return statistics, information, variances


def compute_preconditioner(model: GPModel, point: Point, *, with_proposal: bool) -> Preconditioner:
    point = model.add_latent(point)
    statistics, information, variances = compute_block_information(model, point)
    for output in model.outputs:
        damping = _ROW_DAMPING / output.compute_min_lengthscale(point) ** 2
        # Where all rows coincide, a prior's curvature can exceed the damping by every digit.
        damping = np.maximum(damping, _MIN_RELATIVE_DAMPING * information)
        information += damping * np.eye(model.n_components)
    inverse_hessian = variances | model.latent.parameterization.invert_information(information)
    if "inducing" in point:
        row_variances = np.linalg.inv(information).diagonal(axis1=1, axis2=2)
        inverse_hessian["inducing"] = np.median(row_variances, axis=0) / _INDUCING_INFORMATION_RATIO
    if not (with_proposal and model.latent.rows.has_free_coordinates):
        return Preconditioner(inverse_hessian)
    return Preconditioner(inverse_hessian, _propose_relocation(model, point, statistics))


def _propose_relocation(model: GPModel, point: Point, statistics: list) -> Point | None:
    """Move rows to other rows' coordinates that fit them better. Gradients cannot cross a gap."""
    if model.inducing_count:
        search = CandidateSearch(statistics[: len(model.feature_outputs)])
        targets, gains = search.find_best_locations(model.centered)
    else:
        targets, gains = statistics[0].find_best_locations()
    latent = point["latent"]
    steps = latent[targets] - latent
    for prior in model.latent.priors:
        if prior.varies_by_row:
            curvature = np.matvec(prior.compute_row_precision(point), steps)
            gains = gains + np.vecdot(steps, prior.compute_gradient(point) - curvature / 2)
    is_moving = gains > _MIN_JUMP_GAIN
    is_moving &= ~is_moving[targets] | (gains > gains[targets])
    if not is_moving.any():
        return None
    return point | {"latent": np.where(is_moving[:, None], latent[targets], latent)}


def compute_row_information(model: GPModel, point: Point) -> Array:
    """Return the information in each row's coordinates from all outputs, (N, Q, Q)."""
    return np.sum(
        [output.compute_row_statistics(point).compute_information() for output in model.outputs],
        axis=0,
    )


def compute_whitening(
    model: GPModel, density: LogDensity, constraint: RotationConstraint, vectors: list[Array]
) -> Whitening:
    """Average the curvature over some draws. The oriented variable is first in each vector.

    Given the others a row is tightly constrained, yet all rows can move together along smooth warps
    of the latent space. Only a dense matrix captures both; a large model gets its diagonal blocks
    at the latest point. The exact model's matrix serves for a sparse one too.
    """
    point, parameterization = (
        model.complete_point(density.to_point(vectors[-1])),
        model.latent.parameterization,
    )
    oriented, size = density.slices[parameterization.oriented], point["latent"].size
    measured = _measure_user_curvature(model, density, vectors[-1])
    if size + len(vectors[0]) - oriented.stop > _MAX_DENSE_SIZE:
        _, information, variances = compute_block_information(model, point)
        diagonal = np.ones(len(vectors[0]))
        for name, variance in variances.items():
            diagonal[density.slices[name]] = np.broadcast_to(variance, density.shapes[name]).ravel()
        diagonal /= np.maximum(diagonal * measured, 1.0)
        parts = [(oriented, parameterization.build_whitening(information))]
        return BlockWhitening(parts, np.sqrt(diagonal))

    terms = (
        _compute_dense_information(model, output, density, v)
        for output in model.outputs
        for v in vectors
    )
    precision = np.asarray(sum(terms)) / len(vectors)
    for prior in model.latent.priors:
        precision[:size, :size] += prior.compute_dense_precision(point)
    precision = parameterization.project_precision(precision)
    diagonal = (np.arange(len(precision)) >= oriented.stop).astype(float)
    for name in model.latent.prior_dims:
        diagonal[density.slices[name]] += size / 2
    # Only a clear excess over the likelihood's curvature is the prior's.
    precision += np.diag(diagonal + np.maximum(measured - 2 * precision.diagonal(), 0.0))
    # Rounding can leave the directions of highest curvature slightly indefinite.
    precision.flat[:: len(precision) + 1] *= 1 + 1e-7
    return DenseWhitening(constraint.constrain_precision(precision))


def _measure_user_curvature(model: GPModel, density: LogDensity, vector: Array) -> Array:
    """Return the curvature in each hyperparameter with a user's prior, which may be very narrow."""
    curvature, custom_names = np.zeros(len(vector)), set[str]()
    for output in model.outputs:
        custom_names |= output.dims.keys() - output.prior_names
    for name in (model.priors.keys() | custom_names) & set(model.hyperparameter_names):
        entries, step = density.slices[name], np.zeros(len(vector))
        step[entries] = _FINITE_DIFFERENCE_STEP
        change = density(vector - step)[1] - density(vector + step)[1]
        curvature[entries] = change[entries] / (2 * _FINITE_DIFFERENCE_STEP)
    return np.nan_to_num(curvature, posinf=0.0)


def _compute_dense_information(
    model: GPModel, output: GPOutput, density: LogDensity, vector: Array
) -> Array:
    rows = output.compute_leave_one_out(model.add_latent(density.to_point(vector)))
    start = density.slices[model.latent.parameterization.oriented].stop

    def multiply_weights(vector: Array) -> Array:
        parameters = output.get_parameters(density.to_point(vector))
        covariance = parameters.kernel(rows.latent, rows.latent)
        return matmul(covariance, rows.weights) + parameters.common_noise_sd**2 * rows.weights

    # Per-feature noise levels are too many for finite differences, and nearly independent.
    noise_indices = np.arange(len(vector))[density.slices["noise_sd"]]
    skipped = noise_indices if model.has_per_feature_noise else noise_indices[:0]
    varied = np.setdiff1d(np.arange(start, len(vector)), skipped)
    steps = _FINITE_DIFFERENCE_STEP * (varied[:, None] == np.arange(len(vector)))
    differences = [
        multiply_weights(vector + step) - multiply_weights(vector - step) for step in steps
    ]
    tangents = np.reshape(differences, (-1, *rows.weights.shape)) / (2 * _FINITE_DIFFERENCE_STEP)
    offset = rows.latent.size - start
    indices = np.concatenate([np.arange(rows.latent.size), varied + offset])
    information = np.zeros((len(vector) + offset,) * 2)
    information[np.ix_(indices, indices)] = compute_average_information(rows, tangents)
    if output.noise_pooling:
        variances: Point = {}
        output.add_inverse_information(variances, rows)
        is_own = variances["noise_sd"] > 0
        indices = skipped[is_own] + offset
        information[indices, indices] = 1 / variances["noise_sd"][is_own]
    # That treats missing values as observed, which is wrong for a row that has no others.
    missing = np.flatnonzero(np.repeat(np.isnan(output.centered).all(axis=1), model.n_components))
    information[missing], information[:, missing] = 0.0, 0.0
    return information


def _compute_chance_information(row_count: int, feature_count: int) -> float:
    """Return the information, at least 1, of a component that fits the noise's leading eigenvector.

    Its eigenvalue is at the Marchenko-Pastur edge, relative to the variance of centered columns.
    """
    ratio = row_count / feature_count
    eigenvalue = (1 + ratio**0.5) ** 2 * row_count / max(row_count - 1, 1)
    return (eigenvalue - 1) ** 2 / (eigenvalue * ratio)


def find_informed_components(model: GPModel, point: Point) -> Mask:
    """Return whether each output outweighs the prior and chance, by component, in a typical row."""
    point, is_informed = model.complete_point(point), []
    for output in model.feature_outputs:
        information = output.compute_row_statistics(point).compute_information()
        is_observed = ~np.isnan(output.centered).all(axis=1)
        medians = np.median(information[is_observed].diagonal(axis1=1, axis2=2), axis=0)
        threshold = _compute_chance_information(int(is_observed.sum()), output.centered.shape[1])
        is_informed.append(medians * model.latent.rows.unit**2 > threshold)
    active = model.latent.parameterization.find_active_components(point)
    return np.array(is_informed) & np.isin(range(model.n_components), active)
