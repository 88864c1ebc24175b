"""How to extend a NUTS run that has not yet passed its checks."""

from dataclasses import replace
from math import ceil

import numpy as np

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.inference.chain import SUPERCHAIN_COUNT
from bayesmanifold.inference.nuts import RunLength
from bayesmanifold.models.problem import InferenceProblem, SamplerSettings
from bayesmanifold.results.chain_checks import MIN_ESS, select_shared_draws
from bayesmanifold.results.convergence import (
    MIN_POOLED_CHAINS,
    compute_half_means,
    has_drift,
    normalize_ranks,
)
from bayesmanifold.results.diagnostics import Diagnosis

_INITIAL_DRAWS = 16
# The fraction of a chain's variance between its halves: 1/2 for a random walk, and this at a
# length of about four autocorrelation times.
_MAX_SPLIT_FRACTION = 0.25
# The variance between superchains over its expectation, at about the 0.2% level.
_MAX_VARIANCE_RATIO = 5.0
# A fixed number of chains is lengthened while a tenth of their means' variance would shrink.
_FIXED_CHAINS_COST_RATIO = 15.0
# In one embedding, chains differ by slow modes that their halves share, and length averages too.
_MIN_SINGLE_EMBEDDING_WEIGHT, _SINGLE_EMBEDDING_GAIN = 0.9, 2.5


def use_pooled_settings(problem: InferenceProblem) -> InferenceProblem:
    """Shorten the chains, and let one that diverges repeat its few draws."""
    settings = replace(
        problem.sampler_settings,
        tune=45,
        min_draws=_INITIAL_DRAWS,
        max_retunes=3,
    )
    return replace(problem, sampler_settings=settings)


def plan_long_chains(diagnosis: Diagnosis, length: RunLength, max_draws: int) -> RunLength:
    """Lengthen the chains, while that can be expected to pass the checks."""
    if not 1 < diagnosis.shortfall < 3 * max_draws / length.draw_count:
        return length
    growth = np.clip(1.2 * diagnosis.shortfall, 1.4, 2.5)
    return length._replace(draw_count=min(100 * ceil(length.draw_count * growth / 100), max_draws))


def plan_pooled_chains(
    diagnosis: Diagnosis,
    draws: Point,
    length: RunLength,
    settings: SamplerSettings,
    *,
    adds_chains: bool,
    dominant_weight: float,
) -> RunLength:
    """Lengthen the chains until they are stationary, and then add chains until the checks pass.

    A user's larger `tune` or `chains` does not count against the limit on steps.
    """
    shared, summary = select_shared_draws(draws), diagnosis.summary
    step_count, tune = length.burn_in + length.draw_count, settings.tune
    ratios = (summary["r_hat"] ** 2 - 1) * summary["ess_bulk"] / SUPERCHAIN_COUNT
    is_too_short = ratios.max() > _MAX_VARIANCE_RATIO and diagnosis.shortfall > 1
    is_too_short |= any(has_drift(values) or _is_unmixed(values) for values in shared.values())
    if not is_too_short and diagnosis.shortfall <= 1:
        return length
    slowest = shared[summary["ess_bulk"].idxmin()]
    cost_ratio = (tune + step_count) / step_count if adds_chains else _FIXED_CHAINS_COST_RATIO
    if dominant_weight >= _MIN_SINGLE_EMBEDDING_WEIGHT:
        cost_ratio *= _SINGLE_EMBEDDING_GAIN
    if is_too_short or _is_lengthening_cheaper(slowest, cost_ratio):
        counted_chains = length.chain_count if adds_chains else MIN_POOLED_CHAINS
        return _lengthen_chains(length, settings.max_pooled_steps // counted_chains - tune)
    if not adds_chains:
        return length
    ess = summary.filter(like="ess").min(axis=None)
    return _add_chains(length, ess, settings.max_pooled_steps // (tune + step_count))


def _lengthen_chains(length: RunLength, max_step_count: int) -> RunLength:
    step_count = min(ceil(1.7 * (length.burn_in + length.draw_count)), max_step_count)
    if step_count <= length.burn_in + length.draw_count:
        return length
    # Chains that mix slowly need a longer warm-up too.
    burn_in = (step_count - _INITIAL_DRAWS) // 4
    return RunLength(length.chain_count, step_count - burn_in, burn_in)


def _add_chains(length: RunLength, ess: float, max_chain_count: int) -> RunLength:
    growth = np.clip(1.05 * MIN_ESS / max(ess, 1), 1.15, 3)
    superchain_size = min(
        ceil(growth * length.chain_count / SUPERCHAIN_COUNT), max_chain_count // SUPERCHAIN_COUNT
    )
    return length._replace(chain_count=max(SUPERCHAIN_COUNT * superchain_size, length.chain_count))


def _decompose_variance(values: Array) -> tuple[float, float, float]:
    """Return the mean variances of the chains' means, between their halves, and within them."""
    values = normalize_ranks(values)
    first, second = compute_half_means(values)
    between = values.mean(axis=1).var(axis=0, ddof=1).mean()
    return between, np.mean((second - first) ** 2) / 4, values.var(axis=1).mean()


def _is_unmixed(values: Array) -> bool:
    _, split, within = _decompose_variance(values)
    return split > _MAX_SPLIT_FRACTION * within


def _is_lengthening_cheaper(values: Array, cost_ratio: float) -> bool:
    """Longer chains reduce only the variance between halves. A new one costs its tuning too."""
    between, split, _ = _decompose_variance(values)
    return split * cost_ratio > 1.5 * between
