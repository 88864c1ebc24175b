"""Fit a principal curve or surface to a dataset: initialize, iterate and orient."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from bayesmanifold.backend.linalg import Array, Mask, Point
from bayesmanifold.curves import initialization
from bayesmanifold.curves.algorithm import DF_PENALTY, HastieStuetzle
from bayesmanifold.curves.noise import WhitenedManifold, estimate_noise_ratios, normalize_ratios
from bayesmanifold.curves.reference import ReferenceManifold
from bayesmanifold.curves.weighted_rows import WeightedRows
from bayesmanifold.data import Dataset, read_dataset
from bayesmanifold.inference.progress import Progress
from bayesmanifold.linear.factor_analysis import compute_feature_scales
from bayesmanifold.results.options import Options

_SUBSAMPLE_SIZES = {1: 400, 2: 1000}
_HISTORY_POINT_COUNT = 200
_MAX_NOISE_ITERATIONS, _NOISE_LOG_TOLERANCE, _NOISE_SUBSAMPLE_SIZE = 6, 0.05, 2000
#: The lowest densities are raised to this quantile, so that outliers do not select the start.
_OUTLIER_FRACTION = 0.05


class ManifoldFit(NamedTuple):
    reference: ReferenceManifold
    history: Point  # by iteration: D² as `objective`; with keep_history, `latent` and `curve`
    converged: bool


def fit_manifold(
    dataset: Dataset,
    algorithm: HastieStuetzle,
    init: str | ArrayLike,
    options: Options,
    *,
    per_feature: bool,
) -> ManifoldFit:
    if not per_feature:
        return _fit_with_shared_noise(dataset, algorithm, init, options)
    # With equal levels the manifold may follow the noisiest feature, so a second start is tried.
    starts = np.ones(dataset.shape[1]), normalize_ratios(compute_feature_scales(dataset))
    fits = [_alternate_noise(dataset, algorithm, init, options, ratios) for ratios in starts]
    return max(fits, key=lambda scored: round(scored[0], 6))[1]


def _alternate_noise(
    dataset: Dataset,
    algorithm: HastieStuetzle,
    init: str | ArrayLike,
    options: Options,
    ratios: Array,
) -> tuple[float, ManifoldFit]:
    """Refit the manifold and the noise `ratios` in turn. Return a penalized likelihood too."""
    rows, selection = _select_informative_rows(dataset, algorithm.n_components)
    for _ in range(_MAX_NOISE_ITERATIONS):
        origin = None if dataset.origin is None else dataset.origin / ratios
        whitened = replace(dataset, values=dataset.values / ratios, origin=origin)
        fit = _fit_with_shared_noise(whitened, algorithm, init, options)
        reference = replace(
            fit.reference, vertices=fit.reference.vertices * ratios, noise_ratios=ratios
        )
        is_inlier = ~np.isin(np.arange(dataset.shape[0])[selection], reference.outliers)
        inliers = replace(rows.select_rows(is_inlier), subsample_size=_NOISE_SUBSAMPLE_SIZE)
        indices, weights, _, effective_count = inliers.subsample
        values = inliers.values[indices]
        weights = weights * min(effective_count, len(values)) / weights.sum()
        manifold = cast(WhitenedManifold, reference.manifold)
        ratios = estimate_noise_ratios(manifold, reference.grid, values, weights)
        if np.abs(np.log(ratios / manifold.ratios)).max() < _NOISE_LOG_TOLERANCE:
            break
    if "curve" in fit.history:
        fit.history["curve"] = fit.history["curve"] * manifold.ratios
    # Both starts are scored on the same rows, whichever each excluded.
    quadrature = reference.build_quadrature(0.0, reference.noise_sd * manifold.ratios)
    indices, weights, _, effective_count = rows.subsample
    log_densities = quadrature.compute_log_density(rows.values[indices])
    log_densities = log_densities.clip(np.quantile(log_densities, _OUTLIER_FRACTION))
    penalty = DF_PENALTY / 2 * reference.df * dataset.shape[1] / effective_count
    score = np.average(log_densities, weights=weights) - penalty
    return float(score), fit._replace(reference=reference)


def _fit_with_shared_noise(
    dataset: Dataset, algorithm: HastieStuetzle, init: str | ArrayLike, options: Options
) -> ManifoldFit:
    rank, row_count = algorithm.n_components, dataset.shape[0]
    rows, selection = _select_informative_rows(dataset, rank)
    if rows.subsample.distinct_count <= rank or not rows.sum_of_squares:
        raise ValueError(f"X must have at least {rank + 1} different rows of positive weight.")
    is_outlier = np.zeros(len(rows.values), bool)
    if not isinstance(init, str):
        latent = _read_initial_latent(init, (row_count, rank), selection)
        initial = initialization.initialize_from_latent(algorithm, rows, latent)
    elif init == "pca":
        initial = initialization.initialize_from_pca(algorithm, rows)
    elif init == "auto":
        initial, is_outlier = initialization.select_initialization(algorithm, rows)
    else:
        raise ValueError(f"init must be 'auto', 'pca' or an array; got {init!r}.")
    if is_outlier.any():
        rows = rows.select_rows(~is_outlier)

    history = defaultdict[str, list[Array | float]](list)
    with Progress("Fitting", options.progressbar, "iterations") as progress:
        for state in islice(algorithm.iterate(rows, *initial), 1 + options.max_iter):
            history["objective"].append(state.d2)
            if options.keep_history:
                history["latent"].append(state.manifold.project_rows(dataset.values)[0])
                if rank == 1:
                    arcs = np.linspace(state.latent.min(), state.latent.max(), _HISTORY_POINT_COUNT)
                    history["curve"].append(state.manifold.evaluate_points(arcs[:, None]))
            progress.update()
    manifold, latent = state.manifold.orient(state.latent, dataset.origin)
    state = replace(state, manifold=manifold, latent=latent)
    outliers = np.arange(row_count)[selection][is_outlier]
    reference = ReferenceManifold.from_projection(rows, state, algorithm, outliers)
    arrays = {name: np.array(values) for name, values in history.items()}
    return ManifoldFit(reference, arrays, state.converged)


def _select_informative_rows(dataset: Dataset, rank: int) -> tuple[WeightedRows, Mask | slice]:
    """A row with at most `rank` observed entries fits any manifold, and slows convergence."""
    values, weights = dataset.values, dataset.sample_weight
    weights = np.ones(len(values)) if weights is None else weights
    is_used = weights > 0
    if not dataset.is_complete:
        counts = np.sum(~np.isnan(values), axis=1)
        is_used &= counts > (rank if np.sum(counts[is_used] > rank) > is_used.sum() / 10 else 0)
    used = slice(None) if is_used.all() else is_used
    rows = WeightedRows(values[used], weights[used], dataset.is_complete, _SUBSAMPLE_SIZES[rank])
    return rows, used


def _read_initial_latent(init: ArrayLike, shape: tuple[int, int], selection: Mask | slice) -> Array:
    latent = read_dataset(np.reshape(init, (-1, 1)) if np.ndim(init) == 1 else init)
    if latent.shape == shape and latent.is_complete and np.ptp(latent.values[selection], 0).all():
        return latent.values[selection]
    raise ValueError(f"init must be a finite array of shape {shape} with no constant column.")
