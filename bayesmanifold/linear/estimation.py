"""Maximum likelihood for x = Wz + mu + noise, shared by pPCA and its dual."""

import itertools
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index
from bayesmanifold.backend.optimization import Iterate
from bayesmanifold.backend.spectrum import Spectrum, compute_leading_eigenpairs, compute_spectrum
from bayesmanifold.data import Dataset, OutOfCoreDataset
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.whitening import SubspaceScales
from bayesmanifold.linear.factor import (
    Expectations,
    IncompleteRows,
    LatentPosterior,
    compress_complete_rows,
)
from bayesmanifold.linear.out_of_core import OutOfCoreRows, standardize_columns

type Rows = IncompleteRows | OutOfCoreRows

#: As a fraction of the mean feature variance. Noiseless data reaches it.
_MIN_NOISE_VARIANCE = 1e-12
#: A model's bound on the relative noise sd, low enough that the closed form satisfies it.
MIN_NOISE_SD = _MIN_NOISE_VARIANCE**0.5 / 2

EM_TOLERANCE_PER_ENTRY = 1e-10
#: A longer run converges slowly, so it is extrapolated by up to `_MAX_STEP_LENGTH` iterations.
_PLAIN_EM_ITERATIONS, _MAX_STEP_LENGTH = 20, 1000.0
# It then stops once this many iterations gain this much for each loading. Moving each loading by
# a thirtieth of its standard error would gain as much.
_SLOW_EM_WINDOW, _SLOW_EM_TOLERANCE = 10, 5e-4
# Below this many operations an iteration, a smaller gain is worth having in proportion.
_COSTLY_EM_OPERATIONS = 1e8
_MAX_PAIRWISE_FEATURES = 1000
_MAX_SAMPLE_ROWS = 5000
_MAX_VARIMAX_SWEEPS = 200


def solve_closed_form(spectrum: Spectrum, row_count: int, rank: int) -> Iterate:
    """Return Tipping and Bishop's solution and its log-likelihood."""
    dimension, retained = len(spectrum.mean), spectrum.variances[:rank]
    discarded = max(spectrum.total - retained.sum(), 0.0) if rank < dimension else 0.0
    min_noise = _MIN_NOISE_VARIANCE * spectrum.total / dimension
    noise = max(discarded / max(dimension - rank, 1), min_noise)
    fitted = np.maximum(retained, noise)
    log_det = np.log(fitted).sum() + (dimension - rank) * np.log(noise)
    squares = (retained / fitted).sum() + discarded / noise
    loadings = spectrum.axes[:, :rank] * np.sqrt(fitted - noise)
    point = {"loadings": loadings, "mu": spectrum.mean, "noise_sd": np.sqrt(noise)}
    return Iterate(-row_count / 2 * (dimension * LOG_2PI + log_det + squares), point)


def iterate_em(rows: Rows, rank: int, *, fit_mean: bool) -> Iterator[Iterate]:
    """Yield EM's iterates until convergence. `rows` must be approximately centered."""
    min_variance = _MIN_NOISE_VARIANCE * rows.sum_of_squares / rows.entry_count
    loadings, variance = initialize_factors(rows, rank)
    mu, values = np.zeros(len(loadings)), [-np.inf]
    sums, recent = rows.compute_expectations(loadings, mu, variance), list[Array]()
    relative_cost = min(rows.entry_count * rank**2 / _COSTLY_EM_OPERATIONS, 1)
    tolerance = _SLOW_EM_TOLERANCE * loadings.size * relative_cost
    for iteration in itertools.count():
        if sums.log_likelihood - values[-1] < EM_TOLERANCE_PER_ENTRY * rows.entry_count:
            return
        values.append(float(sums.log_likelihood))
        yield Iterate(values[-1], {"loadings": loadings, "mu": mu, "noise_sd": np.sqrt(variance)})
        if (
            iteration >= _PLAIN_EM_ITERATIONS + _SLOW_EM_WINDOW
            and values[-1] - values[-1 - _SLOW_EM_WINDOW] < tolerance
        ):
            return

        loadings, mu, squares = maximize_expectation(sums, loadings, mu, fit_mean=fit_mean)
        variance = np.maximum(squares.sum() / rows.entry_count, min_variance)
        sums = rows.compute_expectations(loadings, mu, variance)
        if iteration >= _PLAIN_EM_ITERATIONS:
            recent.append(np.column_stack([loadings, mu]))
        if len(recent) == 3:
            for proposal in _extrapolate_iterates(*recent):
                trial = rows.compute_expectations(proposal[:, :-1], proposal[:, -1], variance)
                if trial.log_likelihood > sums.log_likelihood:
                    loadings, mu, sums = proposal[:, :-1], proposal[:, -1], trial
                    break
            recent.clear()


def _extrapolate_iterates(first: Array, second: Array, third: Array) -> Iterator[Array]:
    """Yield ever shorter steps of SQUAREM (Varadhan and Roland 2008), down to none."""
    step, curvature = second - first, third - 2 * second + first
    length = min(np.linalg.norm(step) / (np.linalg.norm(curvature) + 1e-300), _MAX_STEP_LENGTH)
    while length > 2:
        yield first + 2 * length * step + length**2 * curvature
        length /= 4


def maximize_expectation(
    sums: Expectations, loadings: Array, mu: Array, *, fit_mean: bool
) -> tuple[Array, Array, Array]:
    """Take EM's maximization step. Return loadings, mu, and each feature's residual squares."""
    rank = loadings.shape[1]
    size = rank + fit_mean
    scores = sums.cross_moments[:, :size]
    # The ridge leaves a feature without observations unchanged.
    grams = sums.feature_moments[:, :size, :size] + 1e-12 * np.eye(size)
    change = np.linalg.solve(grams, scores[:, :, None])[:, :, 0]
    # Parameter expansion fits the latent mean and covariance too. Without it EM converges
    # slowly when the noise is small.
    moments = sums.latent_moments / sums.latent_moments[rank, rank]
    center = moments[:rank, rank] * fit_mean
    loadings = loadings + change[:, :rank]
    mu = mu + loadings @ center + change[:, rank:].sum(axis=1)
    loadings = loadings @ np.linalg.cholesky(moments[:rank, :rank] - np.outer(center, center))
    return loadings, mu, sums.residual_sum_of_squares - np.vecdot(change, scores)


def compute_pairwise_covariance(rows: Rows) -> Array:
    products, counts = rows.sum_products()
    return products / np.maximum(counts, 1)


def initialize_factors(rows: Rows, rank: int) -> tuple[Array, Array]:
    """Take principal axes from pairwise covariances, or from zero-filled rows if they are wide."""
    row_count, feature_count = rows.shape
    total = rows.sum_of_squares / rows.entry_count * feature_count
    if isinstance(rows, OutOfCoreRows) or feature_count <= min(row_count, _MAX_PAIRWISE_FEATURES):
        variances, axes = compute_leading_eigenpairs(compute_pairwise_covariance(rows), rank)
    else:
        spectrum = compute_spectrum(rows.values, rank)
        variances, axes = spectrum.variances * total / spectrum.total, spectrum.axes
    min_variance = 1e-3 * total / feature_count
    noise = np.maximum((total - variances.sum()) / max(feature_count - rank, 1), min_variance)
    return axes * np.sqrt(np.maximum(variances - noise, min_variance)), noise


def estimate_factors(centered: Array, max_rank: int) -> tuple[Array, float]:
    """Return loadings and a noise variance from a short run of EM."""
    rank = max(1, min(max_rank, min(centered.shape) // 2))
    iterates = iterate_em(IncompleteRows(centered), rank, fit_mean=False)
    *_, (_, point) = islice(iterates, 20)
    return point["loadings"], float(point["noise_sd"] ** 2)


def fill_missing(centered: Array, factors: int | tuple[Array, float]) -> Array:
    """Impute missing values. `factors` is a result of `estimate_factors`, or its `max_rank`."""
    if not (missing := np.isnan(centered)).any():
        return centered
    loadings, noise = factors if isinstance(factors, tuple) else estimate_factors(centered, factors)
    means = LatentPosterior.from_values(centered, loadings, 0.0, noise).means
    return np.where(missing, means @ loadings.T, centered)


def compute_dataset_spectrum(dataset: Dataset, rank: int) -> Spectrum:
    if not isinstance(dataset, OutOfCoreDataset):
        return compute_spectrum(dataset.values, rank, dataset.scatter)
    covariance = compute_pairwise_covariance(center_rows(dataset))
    return Spectrum(dataset.mean, *compute_leading_eigenpairs(covariance, rank), covariance.trace())


def center_rows(
    dataset: Dataset, scales: Array | None = None, columns: Index | slice = slice(None)
) -> Rows:
    """Return the centered `columns`, divided by `scales`, which has an entry for every feature."""
    scales = np.ones(dataset.shape[1]) if scales is None else scales
    if isinstance(dataset, OutOfCoreDataset):
        return OutOfCoreRows(dataset, scales, columns)
    return compress_complete_rows(
        standardize_columns(dataset.mean, scales, columns, dataset.values)
    )


def read_row_sample(dataset: Dataset) -> Array:
    """Return evenly spaced rows, at most `_MAX_SAMPLE_ROWS`. In memory they are a view."""
    step = -(-dataset.shape[0] // _MAX_SAMPLE_ROWS)
    if isinstance(dataset, OutOfCoreDataset):
        return dataset.read_rows(np.arange(0, dataset.shape[0], step))
    return dataset.values[::step]


def compute_loading_scales(
    constraint: RotationConstraint, loadings: Array, noise_sd: Array, count: float, prior_sd: float
) -> SubspaceScales:
    """Return the posterior sds of near-principal loadings, from `count` rows' information."""
    signal = np.sum(loadings**2, axis=0)
    total = signal + noise_sd**2
    # A weak component is no longer than its standard error, which bounds the information.
    gain = count * (signal / total + count**-0.5)
    parallel = (gain / total[:, None] * (1 + np.eye(len(total))) + prior_sd**-2) ** -0.5
    orthogonal = (gain / noise_sd**2 + prior_sd**-2) ** -0.5
    parallel = np.where(constraint.auxiliary_mask, constraint.unit, parallel)
    return SubspaceScales(constraint.axes, parallel, orthogonal)


def compute_principal_rotation(columns: Array) -> Array:
    """Return the rotation that makes columns orthogonal, in order of decreasing norm."""
    return np.linalg.eigh(columns.T @ columns)[1][:, ::-1]


def compute_varimax_rotation(loadings: Array) -> Array:
    """Return Kaiser's (1958) normalized varimax rotation, with the longest column first."""
    rotation, norms = compute_principal_rotation(loadings), np.linalg.norm(loadings, axis=1)
    is_loaded = norms > 1e-12 * norms.max()
    normalized = loadings[is_loaded] @ rotation / norms[is_loaded, None]
    for _ in range(_MAX_VARIMAX_SWEEPS if is_loaded.any() else 0):
        max_angle = 0.0
        for pair in map(list, combinations(range(len(rotation)), 2)):
            # The best angle for a pair of columns has a closed form.
            squares = (normalized[:, pair] @ [1, 1j]) ** 2
            angle = np.angle(np.mean((squares - squares.mean()) ** 2) + 1e-14) / 4
            givens = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            normalized[:, pair], rotation[:, pair] = (
                normalized[:, pair] @ givens,
                rotation[:, pair] @ givens,
            )
            max_angle = max(max_angle, abs(angle))
        if max_angle < 1e-8:
            break
    return rotation[:, np.argsort(-np.sum((loadings @ rotation) ** 2, axis=0), kind="stable")]


def compute_standard_signs(loadings: Array) -> Array:
    """Return the signs that make each column's largest entry, or the first of a tie, positive."""
    magnitudes = np.abs(loadings)
    largest = np.argmax(magnitudes >= (1 - 1e-6) * magnitudes.max(axis=0), axis=0)
    return np.where(loadings[largest, np.arange(loadings.shape[1])] < 0, -1.0, 1.0)
