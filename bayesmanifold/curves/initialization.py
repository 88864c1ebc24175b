"""Initial manifolds, and multi-start selection among them on a subsample of the rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from bayesmanifold.backend.linalg import Array, Mask
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.curves import cluster_paths
from bayesmanifold.curves.algorithm import NEGLIGIBLE_FRACTION, HastieStuetzle, Projection
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.manifold import Manifold
from bayesmanifold.curves.mesh import TriangleMesh
from bayesmanifold.curves.polyline import Polyline
from bayesmanifold.curves.weighted_rows import WeightedRows
from bayesmanifold.latent.embeddings import (
    compute_squared_distances,
    embed_isomap,
    find_nearest_rows,
)
from bayesmanifold.linear.estimation import compute_standard_signs, fill_missing

#: A manifold and its degrees of freedom.
type Initial = tuple[Manifold, float]

# After the first two, each count is tried only if the previous one scored best.
_CLUSTER_COUNTS = (12, 30, 75, 190)
_TRIAL_ITERATIONS = 3
_NEIGHBOR_COUNT, _MAX_SPACING_RATIO, _MAX_DISTANCE_RATIO = 6, 3.0, 6.0
_MIN_COMPLETE_FRACTION = 0.4


def initialize_from_pca(algorithm: HastieStuetzle, rows: WeightedRows) -> Initial:
    """Return the first principal axis, or the ellipse or the plane of the first two."""
    values, df = rows.values, algorithm.min_df
    has_duplicates = rows.subsample.distinct_count < len(values)
    if not rows.is_complete or np.ptp(rows.weights) > 0 or has_duplicates:
        sample = _build_complete_subsample(rows)
        root_weights = np.sqrt(sample.weights / sample.weights.mean())
        scaled = (sample.values - rows.mean) * root_weights[:, None]
        values = np.vstack([scaled, -scaled])
    spectrum = compute_spectrum(values, rank := min(df - 1, values.shape[1]))
    axes = (spectrum.axes * compute_standard_signs(spectrum.axes)).T
    if algorithm.n_components == 2:
        squares = np.nansum((rows.values[rows.subsample.indices] - rows.mean) ** 2, axis=1)
        bound = np.full(2, np.sqrt(squares.max()))
        grid = Grid.from_bounds(-bound, bound, algorithm.select_basis_size(0))
        return TriangleMesh(rows.mean + grid.nodes @ axes, grid, np.ones(len(grid.nodes))), df
    axis_sds = np.sqrt(np.maximum(spectrum.variances, 1e-6 * spectrum.variances[0]))
    angles = np.linspace(np.pi, -np.pi, 48 if algorithm.closed else 2, endpoint=False)
    circle = np.sqrt(2) * np.column_stack([np.cos(angles), np.sin(angles)])[:, :rank]
    return Polyline(rows.mean + circle * axis_sds @ axes, algorithm.closed), df


def initialize_from_latent(algorithm: HastieStuetzle, rows: WeightedRows, latent: Array) -> Initial:
    """Smooth the rows against latent coordinates in arbitrary units."""
    # Selecting `df` requires coordinates in the data's units of length.
    latent = latent * np.sqrt(rows.sum_of_squares / rows.weights.sum() / latent.var(0).sum())
    low, high = latent.min(axis=0), latent.max(axis=0)
    high = high + algorithm.closed * (high - low) / rows.subsample.distinct_count
    # There are no residuals yet to bound `df`, so the basis is large.
    grid = Grid.from_bounds(low, high, algorithm.select_basis_size(24), algorithm.closed)
    return algorithm.smooth_rows(rows, grid, latent, np.inf)


def select_initialization(algorithm: HastieStuetzle, rows: WeightedRows) -> tuple[Initial, Mask]:
    """Iterate briefly from each candidate. Return the best, and a mask of its outliers.

    If the subsample is all the rows, the candidate is returned unfitted, for a complete history.
    """
    sample = _build_complete_subsample(rows)
    if sample.subsample.distinct_count <= 2 * algorithm.min_df:
        return initialize_from_pca(algorithm, rows), np.zeros(len(rows.values), bool)
    sample, spacing = _drop_isolated_rows(sample)
    candidates, trials, algorithm = [], [], replace(algorithm, smoother="spline")
    for candidate in _generate_candidates(algorithm, sample):
        *_, trial = islice(algorithm.iterate(sample, *candidate), 1 + _TRIAL_ITERATIONS)
        candidates.append(candidate)
        trials.append(trial)
        best = int(_compute_description_lengths(trials, sample).round(6).argmin())
        if len(trials) > 2 and best < len(trials) - 1:
            break
    manifold, rms_distance = trials[best].manifold, np.sqrt(trials[best].d2 / sample.weights.sum())
    threshold = max(_MAX_DISTANCE_RATIO * rms_distance, _MAX_SPACING_RATIO * spacing)
    latent, squares = manifold.project_rows(rows.values)
    is_outlier = squares + manifold.compute_overshoot(latent) ** 2 > threshold**2
    is_subsampled = rows.subsample.distinct_count > rows.subsample_size
    return (manifold, trials[best].df) if is_subsampled else candidates[best], is_outlier


def _drop_isolated_rows(sample: WeightedRows) -> tuple[WeightedRows, float]:
    """Drop rows that are far more isolated than their neighbors. Also return the median spacing."""
    if len(sample.values) < 5 * _NEIGHBOR_COUNT:
        return sample, np.inf
    squares = compute_squared_distances(sample.values - sample.mean)
    nearest = find_nearest_rows(squares, _NEIGHBOR_COUNT)
    spacings = np.sqrt(np.take_along_axis(squares, nearest, axis=1)).mean(axis=1)
    is_kept = spacings <= _MAX_SPACING_RATIO * np.median(spacings[nearest], axis=1)
    return sample if is_kept.all() else sample.select_rows(is_kept), float(np.median(spacings))


def _generate_candidates(algorithm: HastieStuetzle, sample: WeightedRows) -> Iterator[Initial]:
    yield initialize_from_pca(algorithm, sample)
    centered = sample.values - sample.mean
    if algorithm.n_components == 2:
        latent = embed_isomap(centered, 2)
        signs = compute_standard_signs(centered.T @ latent)
        yield initialize_from_latent(algorithm, sample, latent * signs)
        return
    seeds, farthest_points = list[int](), cluster_paths.iterate_farthest_points(centered)
    for count in _CLUSTER_COUNTS:
        if not (new_seeds := list(islice(farthest_points, count - len(seeds)))):
            return
        seeds += new_seeds
        centers = cluster_paths.compute_cluster_centers(centered, sample.weights, seeds)
        path = centers[cluster_paths.find_short_path(centers, algorithm.closed)]
        yield Polyline(path + sample.mean, algorithm.closed), len(centers) / 3


def _build_complete_subsample(rows: WeightedRows) -> WeightedRows:
    """Subsample the complete rows if there are enough, and otherwise impute a subsample."""
    if not rows.is_complete:
        mask = ~np.isnan(rows.values).any(axis=1)
        if mask.sum() >= np.clip(_MIN_COMPLETE_FRACTION * len(mask), 20, rows.subsample_size):
            complete_rows = replace(rows.select_rows(mask), is_complete=True)
            if complete_rows.subsample.distinct_count > 3:
                rows = complete_rows
    values = fill_missing(rows.values[rows.subsample.indices] - rows.mean, 5) + rows.mean
    return WeightedRows(values, rows.subsample.weights, True, rows.subsample_size)


def _compute_description_lengths(trials: list[Projection], rows: WeightedRows) -> Array:
    """Return each trial's code length for coordinates, residuals and manifold, in nats a row.

    A longer curve spends on coordinates what it saves on residuals, so a space-filling curve
    gains nothing. Residual axes no wider than the best trial's count as noise.
    """
    variances = np.array([trial.residual_variances for trial in trials])
    negligible = NEGLIGIBLE_FRACTION * rows.sum_of_squares / rows.weights.sum()
    floor, row_count = max(variances[:, 0].min(), negligible), rows.subsample.effective_count
    axis_count = max(1, np.sum(variances > floor, axis=1).max())
    # Twice BIC's penalty, since the rows' coordinates also adapt to the manifold.
    df_penalty = axis_count * np.log(row_count) / row_count
    costs = [_estimate_entropy(t.latent, rows.weights) + df_penalty * t.df for t in trials]
    return np.log(np.maximum(variances / floor, 1)).sum(axis=1) / 2 + costs


def _estimate_entropy(latent: Array, weights: Array) -> float:
    """Estimate differential entropy from a coarse histogram."""
    rank, spans = latent.shape[1], np.ptp(latent, axis=0) + 1e-150
    count = (10, 5)[rank - 1]
    bins = np.minimum((latent - latent.min(axis=0)) / spans * count, count - 1).astype(np.intp)
    probabilities = np.bincount(bins @ count ** np.arange(rank), weights) / weights.sum()
    return float(np.log(spans / count).sum() - probabilities @ np.log(probabilities + 1e-300))
