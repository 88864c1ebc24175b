"""The weighted average of predictive distributions from different runs of EM."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from bayesmanifold.backend.arrays import Backend
from bayesmanifold.backend.linalg import Array
from bayesmanifold.prediction.base import Mixture, Moments
from bayesmanifold.prediction.distribution import PredictiveDistribution


@dataclass(frozen=True)
class Ensemble:
    """`members` predict rows. Only `aligned` has the fit's latent space, and it may not be one."""

    aligned: PredictiveDistribution
    members: Sequence[PredictiveDistribution]
    weights: Array

    @classmethod
    def from_member(cls, member: PredictiveDistribution) -> Self:
        return cls(member, [member], np.ones(1))

    def to_backend(self, backend: Backend) -> Ensemble:
        members = [member.to_backend(backend) for member in self.members]
        return Ensemble(self.aligned.to_backend(backend), members, self.weights)

    def impute_missing(self, values: Array) -> Moments:
        means, variances = np.stack([member.impute_missing(values) for member in self.members], 1)
        mean = np.tensordot(self.weights, means, 1)
        return Moments(mean, np.tensordot(self.weights, variances + (means - mean) ** 2, 1))

    def compute_log_density(self, values: Array) -> Array:
        densities = [member.compute_log_density(values) for member in self.members]
        return logsumexp(densities, axis=0, b=self.weights[:, None]) * ~np.isnan(values).all(axis=1)

    def compute_distances(self, values: Array) -> Array:
        return self.weights @ [member.compute_distances(values) for member in self.members]

    def _allocate_draws(
        self, count: int, rng: np.random.Generator
    ) -> list[tuple[PredictiveDistribution, int]]:
        pairs = zip(self.members, rng.multinomial(count, self.weights), strict=True)
        return [(member, int(share)) for member, share in pairs if share]

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        shares = self._allocate_draws(row_count, rng)
        return rng.permutation(np.concatenate([member.sample_rows(n, rng) for member, n in shares]))

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        shares = self._allocate_draws(draw_count, rng)
        draws = [member.sample_missing(values, count, rng) for member, count in shares]
        return rng.permutation(np.concatenate(draws))


class DistributionMethods(ABC):
    """The methods of a `Predictor` that its predictive distribution alone answers."""

    @property
    @abstractmethod
    def distribution(self) -> Ensemble | Mixture: ...

    def impute_missing(self, values: Array) -> Moments:
        return self.distribution.impute_missing(values)

    def compute_log_density(self, values: Array) -> Array:
        return self.distribution.compute_log_density(values)

    def compute_distances(self, values: Array) -> Array:
        return self.distribution.compute_distances(values)

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        return self.distribution.sample_rows(row_count, rng)

    def sample_missing(self, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
        return self.distribution.sample_missing(values, draw_count, rng)
