"""Remove a model's symmetries from its draws, and nothing else."""

from typing import cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from bayesmanifold.backend.linalg import Array, Mask, Point
from bayesmanifold.geometry.symmetry import Symmetry
from bayesmanifold.linear.estimation import compute_standard_signs
from bayesmanifold.models.problem import InferenceProblem, Orientation

_ALIGNMENT_PASSES = 3


def orient_optimum(problem: InferenceProblem, optimum: Point) -> Point:
    """Choose the standard member of an optimum's orbit."""
    if not problem.orientation:
        return optimum
    point, symmetry = problem.orientation.canonicalize_scale(optimum), problem.symmetry
    if not symmetry:
        return point
    matrix = _find_standard_matrix(problem.orientation, symmetry, point)
    return symmetry.transform_point(point, matrix)


def align_draws(problem: InferenceProblem, draws: Point, reference: Mask | None = None) -> Point:
    """Transform every draw, of shape (chain, draw, ...), to match the `reference` chains' mean.

    One target serves all chains, and only exact symmetries are used: no scaling, shifting or
    warping. Chains that disagree therefore still disagree afterwards.
    """
    if not (symmetry := problem.symmetry):
        return draws
    return remove_symmetry(symmetry, cast(Orientation, problem.orientation), draws, reference)


def remove_symmetry(
    symmetry: Symmetry, orientation: Orientation, draws: Point, reference: Mask | None = None
) -> Point:
    """Match the draws to their mean, and give that the standard orientation."""
    chains = slice(None) if reference is None else reference
    target = draws[symmetry.variable][chains][0, -1]
    for _ in range(_ALIGNMENT_PASSES):
        matrices = solve_procrustes(symmetry, draws[symmetry.variable], target)
        draws = symmetry.transform_point(draws, matrices)
        target = draws[symmetry.variable][chains].mean(axis=(0, 1))
    mean = {name: values[chains].mean(axis=(0, 1)) for name, values in draws.items()}
    return symmetry.transform_point(draws, _find_standard_matrix(orientation, symmetry, mean))


def _find_standard_matrix(orientation: Orientation, symmetry: Symmetry, point: Point) -> Array:
    """Return the allowed orthogonal matrix that orders the components and fixes their signs."""
    values = point[symmetry.variable]
    matrix = np.eye(values[:, symmetry.columns].shape[1])
    if symmetry.rotation:
        matrix = orientation.compute_rotation(values[:, symmetry.columns])
    elif symmetry.order:
        importance = orientation.compute_importance(values, point)[symmetry.columns]
        matrix = matrix[:, np.argsort(-importance, kind="stable")]
    if not symmetry.signs:
        return matrix
    correlations = orientation.correlate_features(values)[:, symmetry.columns]
    return matrix * compute_standard_signs(correlations @ matrix)


def solve_procrustes(symmetry: Symmetry, values: Array, target: Array) -> Array:
    """Return the allowed orthogonal matrix that brings each draw closest to the target."""
    target = target[:, symmetry.columns]
    products = values[..., symmetry.columns].mT @ target
    if symmetry.rotation:
        left, _, right = np.linalg.svd(products)
        return left @ right
    signs, identity = np.where((products < 0) & symmetry.signs, -1.0, 1.0), np.eye(target.shape[1])
    if not symmetry.order:
        return signs * identity
    for draw in np.ndindex(products.shape[:2]):
        order = linear_sum_assignment(signs[draw] * products[draw], maximize=True)[1]
        signs[draw] *= identity[order]
    return signs
