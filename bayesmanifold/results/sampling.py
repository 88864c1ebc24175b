"""Run NUTS until its checks pass, or continue a finished run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from zlib import crc32

import numpy as np

from bayesmanifold.backend.imports import import_lazily
from bayesmanifold.backend.linalg import Point, limit_blas_threads, select_blas_threads
from bayesmanifold.inference.chain import Chain, ChainSampler
from bayesmanifold.inference.nuts import RunLength, Sample, sample_posterior
from bayesmanifold.inference.restarts import RandomRestarts
from bayesmanifold.models.base import build_problem
from bayesmanifold.models.problem import InferenceProblem
from bayesmanifold.results import run_length
from bayesmanifold.results.alignment import align_draws
from bayesmanifold.results.chain_checks import is_pooled
from bayesmanifold.results.convergence import MIN_POOLED_CHAINS
from bayesmanifold.results.embedding_groups import group_chains
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import EMBEDDING_STATISTIC, Result

_DEFAULT_CHAIN_COUNT, _MAX_PILOT_RESTARTS = 4, 6
# A resumed chain has a new whitening, to which its step size adapts for this many steps.
_RESUMED_TUNE = 10


def run_nuts(
    base_result: Result,
    problem: InferenceProblem,
    optima: list[Point],
    restarts: RandomRestarts | None,
    options: Options,
    rng: np.random.Generator,
) -> Result:
    model, chain_count = base_result.model, options.chains or _DEFAULT_CHAIN_COUNT
    if options.chains is options.draws is None and model.is_multimodal:
        chain_count = MIN_POOLED_CHAINS
    if is_pooled(model, chain_count):
        problem = run_length.use_pooled_settings(problem)
    settings = problem.sampler_settings

    def plan_run(sample: Sample, length: RunLength) -> RunLength:
        if options.draws:
            return length
        result = _store_sample(base_result, problem, sample)
        if not is_pooled(model, length.chain_count):
            return run_length.plan_long_chains(result.diagnosis, length, settings.max_draws)
        return run_length.plan_pooled_chains(
            result.diagnosis,
            result.draws,
            length,
            settings,
            adds_chains=options.chains is None,
            dominant_weight=float(np.mean(result.statistics[EMBEDDING_STATISTIC] == 0)),
        )

    with limit_blas_threads():  # as in a worker, so that constants are folded to the same bits
        if restarts:
            restarts.improve_best(min(chain_count - 1, _MAX_PILOT_RESTARTS))
        tune = settings.tune if options.tune is None else options.tune
        sampler = _build_sampler(problem, optima, tune, options, restarts)
    create_chain = partial(sampler.create_chain, seed=int(rng.integers(2**62)))
    length = RunLength(chain_count, options.draws or settings.min_draws)
    sample = sample_posterior(sampler, create_chain, length, plan_run, **options.scheduler_kwargs)
    return _store_sample(base_result, problem, sample)


def extend_chains(result: Result, draw_count: int, options: Options) -> Result:
    """Return a result with more draws. They depend only on the stored ones, saved or not."""
    problem, (chain_count, stored_count) = build_problem(result.model), result.shape
    if is_pooled(result.model, chain_count):
        problem = run_length.use_pooled_settings(problem)
    settings = replace(problem.sampler_settings, window_ends=())
    problem = replace(problem, sampler_settings=settings, compute_temperature=None)
    seed, length = crc32(result.statistics["energy"].tobytes()), RunLength(chain_count, draw_count)

    def resume_chain(index: int) -> Chain:
        chain = sampler.create_chain(index, seed)
        draws = [result.get_draw(index, draw) for draw in range(stored_count)]
        sampler.resume_chain(chain, draws, float(result.statistics["step_size"][index, -1]))
        return chain

    with limit_blas_threads():
        sampler = _build_sampler(problem, [result.point], _RESUMED_TUNE, options, None)
    with select_blas_threads(problem.max_matrix_size):
        added = sample_posterior(
            sampler, resume_chain, length, lambda *_: length, **options.scheduler_kwargs
        )
    if len(added.statistics["energy"]) < chain_count:
        raise KeyboardInterrupt  # The chains that were not extended would be lost.
    draws = _join_draws(result.draws, added.draws)
    statistics = _join_draws(result.statistics, added.statistics)
    sample = Sample(draws, statistics, result.sampling_time + added.seconds)
    return _store_sample(replace(result, seed=seed), problem, sample)


def _join_draws(first: Point, second: Point) -> Point:
    return {name: np.hstack([first[name], second[name]]) for name in second if name in first}


def _build_sampler(
    problem: InferenceProblem,
    optima: Sequence[Point],
    tune: int,
    options: Options,
    restarts: RandomRestarts | None,
) -> ChainSampler:
    target_accept = options.target_accept or problem.sampler_settings.target_accept
    sampler_type = ChainSampler
    if options.backend == "jax":
        sampler_type = import_lazily("bayesmanifold.inference.device_chains").DeviceSampler
    return sampler_type(problem, optima, tune, target_accept, options.backend, restarts)


def _store_sample(result: Result, problem: InferenceProblem, sample: Sample) -> Result:
    """Align the draws, with the dominant embedding if the model can have several."""
    statistics, draws = sample.statistics, align_draws(problem, sample.draws)
    draw_count = statistics["energy"].shape[1]
    if result.model.is_multimodal:
        latent = result.model.add_latent(draws)["latent"]
        groups = group_chains(problem.symmetry, latent, statistics["lp"].mean(axis=1))
        draws = align_draws(problem, draws, groups == 0)
        statistics = statistics | {EMBEDDING_STATISTIC: np.repeat(groups[:, None], draw_count, 1)}
    return replace(
        result, draws=draws, statistics=statistics, n_iter=draw_count, sampling_time=sample.seconds
    )
