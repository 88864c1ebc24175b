"""Run the chosen inference method on a model, and align its draws."""

from dataclasses import replace

import numpy as np

from bayesmanifold.backend.linalg import Point, select_blas_threads
from bayesmanifold.backend.optimization import Iterate
from bayesmanifold.inference import advi
from bayesmanifold.inference.map import OptimizationRun, find_map
from bayesmanifold.inference.restarts import RandomRestarts
from bayesmanifold.models.base import Model, build_problem
from bayesmanifold.models.problem import InferenceProblem
from bayesmanifold.results.alignment import align_draws
from bayesmanifold.results.options import Options
from bayesmanifold.results.recalibration import recalibrate_hyperparameters
from bayesmanifold.results.result import PredictorFactory, Result
from bayesmanifold.results.sampling import run_nuts

_ADVI_DRAWS = 1000
_MAX_INITIAL_MAP_ITERATIONS = 500


def run_inference(
    model: Model, factory: PredictorFactory, options: Options, rng: np.random.Generator
) -> Result:
    problem = build_problem(model)
    with select_blas_threads(problem.max_matrix_size):
        if options.inference == "map":
            run = _optimize(problem, options, rng)
            model = model.with_map_estimate(run.points[-1])
            return Result.from_optimization(model, build_problem(model), factory, run)
        map_options = replace(options, max_iter=_MAX_INITIAL_MAP_ITERATIONS, keep_history=False)
        map_problems = list(map(build_problem, model.list_map_models()))
        runs = [_optimize(map_problem, map_options, rng) for map_problem in map_problems]
        optima, objectives = [run.points[-1] for run in runs], runs[0].objectives
        model, history = model.with_map_estimate(optima[0]), {"objective": np.array(objectives)}
        base_result = Result(
            model, factory, options.inference, {}, history, 0, seed=int(rng.integers(2**63))
        )
        problem, restarts = build_problem(model), None
        if options.inference == "advi":
            return _run_advi(base_result, problem, optima, options, rng)
        if problem.compute_occam_factor and len(optima) == 1:
            best, factor = Iterate(objectives[-1], optima[0]), problem.compute_occam_factor
            restarts = RandomRestarts(map_problems[0], best, factor, options.backend)
        return run_nuts(base_result, problem, optima, restarts, options, rng)


def _optimize(
    problem: InferenceProblem, options: Options, rng: np.random.Generator
) -> OptimizationRun:
    return find_map(
        problem,
        rng,
        max_iter=options.max_iter,
        keep_history=options.keep_history,
        progressbar=options.progressbar,
        backend=options.backend,
    )


def _run_advi(
    base_result: Result,
    problem: InferenceProblem,
    optima: list[Point],
    options: Options,
    rng: np.random.Generator,
) -> Result:
    fitted = advi.fit_approximation(
        problem,
        optima[0],
        rng,
        draws=options.draws or _ADVI_DRAWS,
        max_iter=options.max_iter,
        progressbar=options.progressbar,
        backend=options.backend,
    )
    draws, history = align_draws(problem, fitted.draws), {"objective": fitted.elbos}
    result = replace(
        base_result,
        draws=draws,
        history=history,
        n_iter=len(fitted.elbos),
        is_converged=fitted.converged,
    )
    if not (fitted.converged and base_result.model.is_multimodal):
        return result
    return replace(
        result, draws=recalibrate_hyperparameters(result, problem, optima[0], options, rng)
    )
