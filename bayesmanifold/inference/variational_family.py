"""A normal distribution whose mean and log scale are linear in a few of its own coordinates.

The latent coordinates' posterior scale is proportional to the noise. A normal family cannot
represent that funnel, and gives a hyperparameter its variance at a fixed scale of the coordinates,
which is smaller than its marginal variance.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array, Index

_ANTITHETIC_PAIR_COUNT = 16
#: Each parent takes one degree of freedom from the other coordinates' fixed draws.
MAX_PARENT_COUNT = 8


@dataclass(frozen=True)
class ConditionalNormal:
    """Maps standard normal `noise` to `mean + Cx + exp(log_sd + Bx) * noise`.

    Here x is `noise[parents]`, C is `mean_slopes` and B is `log_sd_slopes`, both (n, parents). In
    the parents' own rows B is zero and C is strictly lower-triangular. The parents are therefore
    jointly normal, and the map's Jacobian is triangular.
    """

    parents: Index
    mean: Array
    log_sd: Array
    mean_slopes: Array
    log_sd_slopes: Array

    @classmethod
    def from_log_sd(cls, log_sd: Array, parents: Index) -> Self:
        """Return independent normals with a mean of zero."""
        slopes = get_backend(log_sd).xp.zeros((len(log_sd), len(parents)))
        return cls(parents, 0 * log_sd, log_sd, slopes, slopes)

    def to_parameters(self) -> Array:
        parts = self.mean, self.log_sd, self.mean_slopes.T, self.log_sd_slopes.T
        return get_backend(self.mean).xp.vstack(parts).ravel()

    def with_parameters(self, parameters: Array) -> Self:
        rows, split = parameters.reshape(-1, len(self.mean)), 2 + len(self.parents)
        return type(self)(self.parents, rows[0], rows[1], rows[2:split].T, rows[split:].T)

    def standardize(self) -> Self:
        """Return the distribution of `(draw - mean) / exp(log_sd)`."""
        zeros, sd = 0 * self.mean, np.exp(self.log_sd)
        return replace(self, mean=zeros, log_sd=zeros, mean_slopes=self.mean_slopes / sd[:, None])

    def _compute_offsets(self, noise: Array) -> Array:
        log_sd = self.log_sd + noise[..., self.parents] @ self.log_sd_slopes.T
        return get_backend(noise).xp.exp(log_sd) * noise

    def transform_noise(self, noise: Array) -> Array:
        """Return a draw for each vector on the last axis of `noise`."""
        conditional_mean = self.mean + noise[..., self.parents] @ self.mean_slopes.T
        return conditional_mean + self._compute_offsets(noise)

    def compute_entropy(self) -> float:
        return self.log_sd.sum() + len(self.log_sd) * (1 + LOG_2PI) / 2

    def compute_elbo_gradient(self, noise: Array, gradients: Array) -> Array:
        """Return the gradient in `to_parameters`, from the log density's at each draw."""
        indices, parent_noise = np.arange(len(self.mean)), noise[:, self.parents].T
        is_child = ~np.isin(indices, self.parents)
        log_sd_gradients = gradients * self._compute_offsets(noise)
        parts = (
            gradients.sum(axis=0),
            log_sd_gradients.sum(axis=0) + len(noise),
            parent_noise @ gradients * (is_child | (self.parents[:, None] < indices)),
            parent_noise @ log_sd_gradients * is_child,
        )
        return get_backend(noise).xp.vstack(parts).ravel() / len(noise)


def sample_balanced_noise(size: int, parents: Index, rng: np.random.Generator) -> Array:
    """Return antithetic pairs of standard normal draws, with exact means and variances.

    The parents are exactly uncorrelated with every other coordinate, or the slopes would fit
    their chance correlations.
    """
    noise = rng.normal(size=(_ANTITHETIC_PAIR_COUNT, size))
    basis = np.linalg.qr(noise[:, parents])[0]
    noise -= basis @ (basis.T @ noise)
    noise[:, parents] = basis
    noise /= np.sqrt(np.mean(noise**2, axis=0))
    return np.stack([noise, -noise], axis=1).reshape(-1, size)
