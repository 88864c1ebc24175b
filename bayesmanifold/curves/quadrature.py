"""Tibshirani's (1992) mixture likelihood: a point on the manifold, plus normal noise.

The latent coordinates are integrated out over a grid. Each node has a normal density, elongated
along the tangents to overlap the next, so the grid need not be finer than the noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, split_rows
from bayesmanifold.curves.manifold import mask_missing

#: A node's standard deviation along each tangent, in grid steps. The density's ripple is under 2%.
TANGENT_SD = 0.5
_BLOCK_SIZE = 1 << 14


class NodePosterior(NamedTuple):
    """The posterior of a block of rows over the nodes, and over their tangential shifts."""

    rows: slice
    centered: Array  # whitened, as is `residual_squares`, to the noise `common_sd`
    observed: Array
    log_density: Array
    responsibilities: Array  # (n_rows, n_nodes)
    residual_squares: Array
    shifts: Array  # the mean given the node, (n_components, n_rows, n_nodes)
    shift_covariance: Array  # divided by `common_sd` squared; the two component axes come first


@dataclass(frozen=True, eq=False)
class MixtureQuadrature:
    """A mixture of normals with one term for each grid node."""

    centers: Array  # (n_nodes, n_features)
    tangents: Array  # (n_components, n_nodes, n_features), one standard deviation long
    log_weights: Array
    noise_sd: Array | float  # a scalar, or (n_features,)

    @cached_property
    def common_sd(self) -> float:
        """The geometric mean of `noise_sd`."""
        return float(np.exp(np.log(self.noise_sd).mean()))

    @cached_property
    def _whitened(self) -> tuple[Array, Array, Array]:
        """Each feature's noise sd over `common_sd`, and the centers and tangents over those."""
        ratios = np.broadcast_to(self.noise_sd / np.float64(self.common_sd), self.centers.shape[1])
        return ratios, (self.centers - self.centers[0]) / ratios, self.tangents / ratios

    def iterate_posteriors(self, values: Array) -> Iterator[NodePosterior]:
        (ratios, centers, tangents), variance = self._whitened, self.common_sd**2
        rank, normalizers = len(tangents), LOG_2PI + 2 * np.log(ratios)
        for rows in split_rows(len(values), len(centers), _BLOCK_SIZE):
            centered, observed = mask_missing((values[rows] - self.centers[0]) / ratios)
            scores = centered @ tangents.mT - observed @ (centers * tangents).mT
            gram = observed @ (tangents * tangents[:, None]).mT
            covariance, log_det = _invert_small(gram + variance * np.eye(rank)[..., None, None])
            shifts = np.sum(covariance * scores, axis=1)
            squares = centered @ (-2 * centers.T) + observed @ (centers**2).T
            squares += np.vecdot(centered, centered)[:, None] - np.sum(scores * shifts, axis=0)
            log_joint = squares / (-2 * variance) + (self.log_weights - log_det / 2)
            maximum = log_joint.max(axis=1)
            joint = np.exp(np.maximum(log_joint - maximum[:, None], -60))
            total, observed_count = joint.sum(axis=1), observed.sum(axis=1)
            constant = observed @ normalizers + (observed_count - rank) * np.log(variance)
            log_density = maximum + np.log(total) - constant / 2
            joint /= total[:, None]
            yield NodePosterior(
                rows, centered, observed, log_density, joint, squares, shifts, covariance
            )

    def compute_log_density(self, values: Array) -> Array:
        return np.concatenate([block.log_density for block in self.iterate_posteriors(values)])

    def compute_value_and_gradients(
        self, values: Array, weights: Array
    ) -> tuple[float, Array, Array]:
        """Return the weighted log-likelihood, and its gradients in `centers` and `noise_sd`."""
        value, center_gradient = 0.0, np.zeros_like(self.centers)
        noise_gradient = np.zeros(np.shape(self.noise_sd))
        (ratios, centers, tangents), variance = self._whitened, self.common_sd**2
        for block in self.iterate_posteriors(values):
            observed = np.broadcast_to(block.observed, block.centered.shape).copy()
            value += float(weights[block.rows] @ block.log_density)
            mass = block.responsibilities * weights[block.rows, None]
            weighted_shifts = mass * block.shifts
            center_gradient += mass.T @ block.centered - centers * (mass.T @ observed)
            center_gradient -= np.sum(tangents * (weighted_shifts.mT @ observed), axis=0)
            if np.ndim(self.noise_sd):
                mean, point_variance = self.compute_moments(block)
                squares = (values[block.rows] - mean) ** 2 + point_variance
                noise_gradient += weights[block.rows] @ np.nan_to_num(
                    squares / self.noise_sd**2 - 1
                )
                continue
            shift_squares = np.vdot(weighted_shifts, block.shifts)
            noise_gradient += np.vdot(mass, block.residual_squares) / variance - shift_squares
            noise_gradient -= weights[block.rows] @ (observed.sum(axis=1) - len(self.tangents))
            noise_gradient -= variance * np.sum(mass * np.trace(block.shift_covariance))
        return value, center_gradient / (variance * ratios), noise_gradient / self.noise_sd

    def compute_moments(self, block: NodePosterior) -> tuple[Array, Array]:
        """Return the posterior mean and variance of each row's point on the manifold."""
        origin, tangents, mass = self.centers[0], self.tangents, block.responsibilities
        centers, weighted_shifts = self.centers - origin, mass * block.shifts
        mean = mass @ centers + np.sum(weighted_shifts @ tangents, axis=0)
        square = mass @ centers**2 + 2 * np.sum(weighted_shifts @ (tangents * centers), axis=0)
        for i, j in product(range(len(tangents)), repeat=2):
            covariance = self.common_sd**2 * block.shift_covariance[i, j]
            second_moment = weighted_shifts[i] * block.shifts[j] + mass * covariance
            square += second_moment @ (tangents[i] * tangents[j])
        return mean + origin, np.maximum(square - mean**2, 0)

    def sample_shifts(self, block: NodePosterior, rng: np.random.Generator) -> tuple[Index, Array]:
        """Draw each row's node, and its shifts from that node, (n_rows, n_components)."""
        rows = np.arange(len(block.centered))
        node = np.argmax(block.responsibilities.cumsum(axis=1) > rng.random((len(rows), 1)), axis=1)
        covariance = block.shift_covariance[:, :, rows % len(block.observed), node].T
        noise = self.common_sd * rng.normal(size=covariance.shape[:2])
        deviations = np.matvec(np.linalg.cholesky(covariance), noise)
        return node, block.shifts[:, rows, node].T + deviations

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        node = rng.choice(len(self.centers), row_count, p=np.exp(self.log_weights))
        shifts = rng.normal(size=(len(self.tangents), row_count, 1)) * self.tangents[:, node]
        return rng.normal(self.centers[node] + shifts.sum(axis=0), self.noise_sd)


def _invert_small(matrices: Array) -> tuple[Array, Array]:
    """Return inverses and log-determinants of symmetric matrices of order 1 or 2, on axes 0, 1."""
    if len(matrices) == 1:
        return 1 / matrices, np.log(matrices[0, 0])
    (first, cross), (_, second) = matrices
    determinant = first * second - cross**2
    return np.array([[second, -cross], [-cross, first]]) / determinant, np.log(determinant)
