"""Deterministic automatic differentiation variational inference.

The approximation is a `ConditionalNormal` in whitened coordinates, so it has the correlations of
the model's curvature. The ELBO is estimated on fixed draws (Giordano, Ingram and Broderick 2024),
which makes it a smooth objective for L-BFGS, with a convergence test and no learning rate.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.geometry.rotation import Objective
from bayesmanifold.inference.lbfgs import LBFGS
from bayesmanifold.inference.progress import Progress
from bayesmanifold.inference.reparameterization import Reparameterization
from bayesmanifold.inference.variational_family import (
    MAX_PARENT_COUNT,
    ConditionalNormal,
    sample_balanced_noise,
)
from bayesmanifold.models.problem import InferenceProblem

# The whitening is fitted again after this many iterations.
_REFIT_INTERVAL = 8
_CURVATURE_DRAW_COUNT = 4
_INITIAL_LOG_SD = -0.5
_TOLERANCE_PER_DIMENSION = 1e-3
_GRADIENT_TOLERANCE = 0.01


@dataclass(frozen=True)
class Approximation:
    """Draws of shape (1, draw, ...), and the ELBO after each iteration."""

    draws: Point
    elbos: Array
    converged: bool


def fit_approximation(
    problem: InferenceProblem,
    optimum: Point,
    rng: np.random.Generator,
    *,
    draws: int,
    max_iter: int,
    progressbar: bool,
    backend: str,
) -> Approximation:
    """Fit the approximation, starting from the curvature at `optimum`."""
    density = LogDensity(problem.build_model(), optimum, jacobian=True, backend=backend)
    vector = density.to_vector(problem.get_sampler_initial_point(optimum))
    transform, size = Reparameterization.from_draws(problem, density, [vector]), len(vector)
    family = ConditionalNormal.from_log_sd(np.full(size, _INITIAL_LOG_SD), _select_parents(density))
    noise, elbos = sample_balanced_noise(size, family.parents, rng), list[float]()
    device_noise = density.backend.to_device(noise)
    final_elbos, curvature_draws = list[float](), deque[Array](maxlen=2 * _CURVATURE_DRAW_COUNT)
    with Progress("ADVI", progressbar, "iterations") as progress:
        while True:
            target = partial(transform.evaluate, density)
            iteration_count = min(_REFIT_INTERVAL, max_iter - len(elbos))
            family, values = maximize_elbo(target, family, device_noise, iteration_count, progress)
            family = family.with_parameters(np.asarray(family.to_parameters()))
            elbos += list(transform.compute_log_determinant() + np.array(values))
            final_elbos.append(elbos[-1])
            if len(elbos) >= max_iter or not np.isfinite(elbos[-1]):
                converged = False
                break
            if converged := _has_plateaued(final_elbos, _TOLERANCE_PER_DIMENSION * size):
                break
            # Wide draws have high curvature and vice versa, so one run's alone would oscillate.
            whitened = family.transform_noise(noise[:_CURVATURE_DRAW_COUNT])
            curvature_draws.extend(map(transform.to_vector, whitened))
            transform = _refit_whitening(problem, density, transform, family, curvature_draws)
            family = family.standardize()
    whitened_draws = (family.transform_noise(rng.normal(size=size)) for _ in range(draws))
    points = [density.to_point(transform.to_vector(whitened)) for whitened in whitened_draws]
    stacked = {name: np.array([[point[name] for point in points]]) for name in problem.dims}
    return Approximation(stacked, np.array(elbos), converged)


def _select_parents(density: LogDensity) -> Index:
    """Return the indices of transformed variables, such as scales. Small ones have priority."""
    indices, parents = np.arange(len(density.transformed)), list[int]()
    for entries in sorted((indices[part] for part in density.slices.values()), key=len):
        if density.transformed[entries].all() and len(parents) + len(entries) <= MAX_PARENT_COUNT:
            parents.extend(entries)
    return np.array(sorted(parents), int)


def _refit_whitening(
    problem: InferenceProblem,
    density: LogDensity,
    transform: Reparameterization,
    family: ConditionalNormal,
    vectors: Iterable[Array],
) -> Reparameterization:
    """Return the coordinates of `family.standardize()`, with the curvature over `vectors`."""
    # A model that uses only one vector takes the last.
    vectors = [*vectors, transform.to_vector(family.mean)]
    return replace(
        transform,
        whitening=problem.compute_curvature(density, transform.constraint, vectors),
        origin=transform.unwhiten(family.mean),
        scales=transform.scales * np.exp(family.log_sd),
    )


def _has_plateaued(elbos: list[float], tolerance: float) -> bool:
    """Test the ELBO at the end of each run. A new whitening can lower it, so it may not settle."""
    is_constant = len(elbos) > 1 and abs(elbos[-1] - elbos[-2]) < tolerance
    return bool(is_constant or max(elbos[-2:]) < max(elbos[:-2], default=-np.inf) + tolerance)


def maximize_elbo(
    target: Objective, family: ConditionalNormal, noise: Array, max_iter: int, progress: Progress
) -> tuple[ConditionalNormal, list[float]]:
    """Improve `family` on the (draw, n) `noise`. Also return the ELBO after each iteration."""
    backend = get_backend(noise)

    def evaluate_draw(total: float, draw: Array) -> tuple[float, Array]:
        value, gradient = target(draw)
        return total + value, gradient

    def compute_elbo(parameters: Array) -> tuple[float, Array]:
        candidate = family.with_parameters(parameters)
        total, gradients = backend.scan(evaluate_draw, 0.0, candidate.transform_noise(noise))
        gradient = candidate.compute_elbo_gradient(noise, backend.xp.asarray(gradients))
        return total / len(noise) + candidate.compute_entropy(), gradient

    initial, elbos = backend.to_device(family.to_parameters()), list[float]()
    optimizer = LBFGS(compute_elbo, lambda x: {"all": x}, np.ones(len(initial), bool), initial)
    with np.errstate(all="ignore"):
        state = optimizer.initialize(initial, *backend.jit(compute_elbo)(initial))
    while len(elbos) < max_iter and state.step_fraction:
        state = optimizer.run_line_search(state)
        elbos.append(float(state.value))
        progress.update()
        if backend.xp.abs(state.gradient).max() < _GRADIENT_TOLERANCE:
            break
    return family.with_parameters(state.position), elbos
