"""R-hat and effective sample sizes of draws of shape (chain, draw, entry)."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from bayesmanifold.backend.imports import import_lazily
from bayesmanifold.backend.linalg import Array
from bayesmanifold.inference.chain import SUPERCHAIN_COUNT

#: The fewest chains whose spread estimates the Monte Carlo error.
MIN_POOLED_CHAINS = 16
_AXES = {"chain_axis": 0, "draw_axis": 1}
_TAIL_PROBABILITIES = (0.05, 0.95)
# The tail's effective size is slow to compute, so only the slowest entries get one.
_TAIL_ENTRY_COUNT = 10
# Long chains are few, so their means give a noisy effective size. Autocorrelations then bound it.
_MIN_AUTOCORRELATION_DRAWS = 64
# Drift counts beyond this many posterior standard deviations, by this many standard errors.
_MAX_DRIFT, _DRIFT_STANDARD_ERRORS = 0.1, 3.0


class Convergence(NamedTuple):
    """One value for each entry, except that `ess_tail` may have fewer."""

    r_hat: Array
    ess_bulk: Array
    ess_tail: Array


def measure_convergence(values: Array, *, is_pooled: bool) -> Convergence:
    """With `is_pooled`, judge the average of many chains that need not agree with one another."""
    with np.errstate(all="ignore"):
        r_hat, bulk, tail = (_measure_pooled if is_pooled else _measure_separate)(values)
    return Convergence(np.nan_to_num(r_hat, nan=np.inf), np.nan_to_num(bulk), np.nan_to_num(tail))


def _measure_separate(values: Array) -> Convergence:
    array_stats = import_lazily("arviz_stats.base").array_stats
    # One chain is judged by its two halves.
    paired = values if len(values) > 1 else np.concatenate(_split_halves(values))
    bulk = np.nan_to_num(array_stats.ess(values, method="bulk", **_AXES))
    worst = values[:, :, np.argsort(bulk)[:_TAIL_ENTRY_COUNT]]
    tail = array_stats.ess(worst, method="tail", prob=_TAIL_PROBABILITIES, **_AXES)
    return Convergence(array_stats.rhat(paired, **_AXES), bulk, tail)


def _measure_pooled(values: Array) -> Convergence:
    """Use the nested R-hat of Margossian and others (2024), and the spread of the chains' means."""
    array_stats = import_lazily("arviz_stats.base").array_stats
    balanced = values[: len(values) - len(values) % SUPERCHAIN_COUNT]
    superchains = np.arange(len(balanced)) % SUPERCHAIN_COUNT
    r_hat = array_stats.rhat_nested(balanced, superchains, **_AXES)
    quantiles = np.quantile(values, _TAIL_PROBABILITIES, axis=(0, 1))
    tails = [_estimate_pooled_ess(values < quantile) for quantile in quantiles]
    bulk, tail = _estimate_pooled_ess(normalize_ranks(values)), np.minimum(*tails)
    if values.shape[1] >= _MIN_AUTOCORRELATION_DRAWS:
        bulk = np.minimum(bulk, array_stats.ess(values, method="bulk", **_AXES))
        ess = array_stats.ess(values, method="tail", prob=_TAIL_PROBABILITIES, **_AXES)
        tail = np.minimum(tail, ess)
    return Convergence(r_hat, bulk, tail)


def _estimate_pooled_ess(values: Array) -> Array:
    """Unlike autocorrelations, independent chains' means reflect lags beyond a chain's length."""
    ratios = values.var(axis=(0, 1)) / values.mean(axis=1).var(axis=0, ddof=1)
    return len(values) * np.minimum(ratios, values.shape[1])


def normalize_ranks(values: Array) -> Array:
    """Give each entry's pooled draws a standard normal distribution."""
    ranks = rankdata(values.reshape(-1, values.shape[2]), axis=0)
    return ndtri((ranks - 0.5) / len(ranks)).reshape(values.shape)


def _split_halves(values: Array) -> list[Array]:
    return np.split(values[:, values.shape[1] % 2 :], 2, axis=1)


def compute_half_means(values: Array) -> list[Array]:
    return [half.mean(axis=1) for half in _split_halves(values)]


def has_drift(values: Array) -> bool:
    """Return whether the chains share a trend, as they do after too short a warm-up."""
    first, second = compute_half_means(normalize_ranks(values))
    errors = (second - first).std(axis=0, ddof=1) / np.sqrt(len(values))
    drift = np.abs((second - first).mean(axis=0))
    return bool(np.any(drift > _MAX_DRIFT + _DRIFT_STANDARD_ERRORS * errors))
