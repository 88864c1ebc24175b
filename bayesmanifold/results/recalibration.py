"""Correct the location of ADVI's hyperparameters by a few short chains.

No normal distribution follows the curved ridge of a GP model's coordinates. The ELBO makes up for
that with more noise and another lengthscale. A mean needs far fewer draws than an interval does.
"""

from dataclasses import replace

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.models.problem import InferenceProblem
from bayesmanifold.results.alignment import solve_procrustes
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import Result
from bayesmanifold.results.run_length import use_pooled_settings
from bayesmanifold.results.sampling import run_nuts

_CHAIN_COUNT, _DRAW_COUNT = 3, 30
# Two standard errors of a standard deviation from about 20 effective draws, as a factor.
_MAX_SD_ERROR = np.exp(2 / np.sqrt(2 * 20))


def recalibrate_hyperparameters(
    result: Result,
    problem: InferenceProblem,
    optimum: Point,
    options: Options,
    rng: np.random.Generator,
) -> Point:
    """Return ADVI's draws with each unconstrained hyperparameter's mean from NUTS.

    Its standard deviation grows only by what NUTS's exceeds it beyond sampling error.
    """
    options = replace(options, chains=_CHAIN_COUNT, draws=_DRAW_COUNT, tune=None)
    problem, base_result = use_pooled_settings(problem), replace(result, inference="nuts")
    sampled = run_nuts(base_result, problem, [optimum], None, options, rng)
    if sampled.shape != (_CHAIN_COUNT, _DRAW_COUNT):
        raise KeyboardInterrupt  # The sampler absorbed one.
    if symmetry := problem.symmetry:
        # Under ARD, each lengthscale must belong to the same component in both methods.
        matrices = solve_procrustes(
            symmetry, sampled.draws[symmetry.variable], result.point[symmetry.variable]
        )
        sampled.draws = symmetry.transform_point(sampled.draws, matrices)
    density = LogDensity(problem.build_model(), result.point, jacobian=True)
    vectors, reference = _unconstrain_draws(density, result), _unconstrain_draws(density, sampled)
    ratios = np.maximum(reference.std(axis=0) / _MAX_SD_ERROR / vectors.std(axis=0), 1.0)
    corrected = reference.mean(axis=0) + ratios * (vectors - vectors.mean(axis=0))
    points = list(map(density.to_point, corrected))
    names = result.model.hyperparameter_names
    return result.draws | {name: np.array([[point[name] for point in points]]) for name in names}


def _unconstrain_draws(density: LogDensity, result: Result) -> Array:
    return np.array(
        [density.to_vector(result.get_draw(*index)) for index in np.ndindex(result.shape)]
    )
