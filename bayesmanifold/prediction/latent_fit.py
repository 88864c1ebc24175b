"""What a fit hands to the predictive stage: its rows, their coordinates and its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import orthogonal_procrustes

from bayesmanifold.backend.linalg import Array, Index, Mask
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.latent.embeddings import embed_pca
from bayesmanifold.linear.estimation import fill_missing
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.basis import MappedKernel
from bayesmanifold.prediction.training_rows import TrainingRows

# A subsample keeps about this many observations of each column, or all that it has.
_MIN_COLUMN_COUNT = 100
_LINEAR_LENGTHSCALE, _LINEAR_NOISE_FRACTION = 2.0, 0.3
# A row that independent features would repeat less often than this is taken to be a copy.
_MIN_EXPECTED_REPEATS = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentFit:
    """What a fit says about its distinct, observed rows. Coordinates are standardized.

    Attributes
    ----------
    weights, frequencies
        How much each row counts in the likelihood, and how often it occurs.
    is_draw
        Whether a sampler drew `latent`, which then stays.
    is_integrated
        Whether the fit allowed for the coordinates' uncertainty, and so cannot be folded.
    prior
        Each row's own latent prior, if it has one.
    lengthscale
        The shortest of the kernels', for each component.
    is_stretched
        The components whose lengthscales may be estimated again.
    keeps_noise
        Whether the user's prior set `noise_variance`, which then stays.
    """

    values: Array
    weights: Array
    frequencies: Array | Index
    latent: Array
    kernels: Sequence[MappedKernel]
    lengthscale: Array
    noise_variance: Array
    is_stretched: Mask
    is_draw: bool = False
    is_integrated: bool = False
    prior: Moments | None = None
    keeps_noise: bool = False

    @cached_property
    def mean(self) -> Array:
        offset, weights = (
            np.nanmax(self.values, axis=0),
            self.weights[:, None] * ~np.isnan(self.values),
        )
        return offset + np.nansum(weights * (self.values - offset), axis=0) / weights.sum(axis=0)

    @cached_property
    def scale(self) -> Array:
        """The columns' standard deviations, which are wider if they rest on few rows.

        A constant column takes the smallest of the others. One value alone gets the largest.
        """
        weights, counts = self.weights[:, None] * ~np.isnan(self.values), self._counts
        variances = np.nansum(weights * (self.values - self.mean) ** 2, axis=0) / weights.sum(
            axis=0
        )
        sd = np.sqrt(variances * counts / np.maximum(counts - 3, 0.5))
        sd = np.where(sd > 0, sd, np.min(sd, where=sd > 0, initial=sd.max() or 1))
        return np.where(counts > 1, sd, np.maximum(sd.max(), np.abs(self.mean)))

    @cached_property
    def _counts(self) -> Index:
        return np.sum(~np.isnan(self.values), axis=0)

    def select_rows(self, max_count: int) -> Self:
        """Return a stratified subsample, in an order that does not depend on the user's.

        Frequent rows, and those that observe a sparse column, are more likely to be in it.
        """
        order, fraction = np.lexsort(self.latent.round(5).T), min(max_count / len(self.latent), 1)
        shares = np.minimum(_MIN_COLUMN_COUNT, max_count / 4) / self._counts
        is_sparse = shares > fraction
        needs = np.max(~np.isnan(self.values[:, is_sparse]) * shares[is_sparse], axis=1, initial=0)
        probabilities = np.maximum(needs, max_count * self.frequencies / self.frequencies.sum())
        probabilities = probabilities.clip(fraction, 1)[order]
        is_selected = np.diff(np.floor(np.cumsum(probabilities) + 0.5), prepend=0) > 0
        index, factors = order[is_selected], fraction / probabilities[is_selected]
        return replace(
            self,
            values=self.values[index],
            weights=np.maximum(factors * self.weights[index], np.minimum(self.weights[index], 1)),
            frequencies=factors * self.frequencies[index],
            latent=self.latent[index],
            prior=self.prior and self.prior.take(index),
        )

    def standardize_rows(self) -> TrainingRows:
        values, shape = (self.values - self.mean) / self.scale, self.latent.shape
        prior = self.prior or Moments(np.zeros(shape), np.ones(shape))
        return TrainingRows(np.nan_to_num(values), 1.0 - np.isnan(values), self.weights, prior)

    def restart_linearly(self, rank: int) -> Self:
        """Return the principal components, under a wide RBF kernel with much noise."""
        scores = embed_pca(fill_missing((self.values - self.mean) / self.scale, rank), rank)
        scores /= scores.std(axis=0).clip(1e-9)
        if rank == self.latent.shape[1]:
            scores = scores @ orthogonal_procrustes(scores, self.latent)[0]
        amplitude = float(np.sqrt(np.mean(self.scale**2)))
        return replace(
            self,
            latent=scores,
            kernels=[build_kernel("rbf", amplitude, _LINEAR_LENGTHSCALE, np.ones(rank))],
            lengthscale=np.full(rank, _LINEAR_LENGTHSCALE),
            noise_variance=_LINEAR_NOISE_FRACTION * self.scale**2,
            is_stretched=np.ones(rank, bool),
        )


def build_kernel(name: str, amplitude: float, lengthscale: float, units: Array) -> MappedKernel:
    """Return a kernel for all columns, of the coordinates times `units`."""
    parameters = {"amplitude": np.array(amplitude), "lengthscale": np.array(lengthscale)}
    kernel = KernelSum(KernelSpec((name,), ard=False), parameters)
    return MappedKernel(kernel, 0 * units, np.diag(units), slice(None))


def count_independent_rows(values: Array, frequencies: Index) -> Array:
    """Return how much each distinct row counts: fully only if it could repeat by chance.

    Equal rows of discrete data are evidence. Copies of a continuous row would imply zero noise,
    so they count once, or a little more if they outnumber the typical row's: a point mass.
    """
    if (frequencies == 1).all():
        return np.ones(len(values))
    log_count = np.full(len(values), np.log(frequencies.sum()))
    for column in values.T:
        codes = np.unique(column, return_inverse=True)[1]
        others = np.bincount(codes, frequencies)[codes] - frequencies
        log_count += np.log(np.maximum(others / (frequencies.sum() - frequencies), 1e-300))
    return np.where(
        log_count > np.log(_MIN_EXPECTED_REPEATS),
        frequencies,
        np.sqrt(np.maximum(frequencies / np.median(frequencies), 1)),
    )
