"""The E-step of the predictive distribution: each training row's coordinates and factors.

Broad posteriors, which may have several modes, are weights on nodes that all rows share. Sharp
ones are normal, and are integrated over 2Q points of their own.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bayesmanifold.backend.linalg import Array, Index, Mask, map_blocks, split_rows
from bayesmanifold.gp.exact import MissingPattern, find_missing_patterns
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.basis import BasisPosterior, KernelBasis
from bayesmanifold.prediction.factors import RowFactors

# A row uses the nodes if its posterior covers this many, or if they gain this much on its normal.
_MIN_PERPLEXITY, _MIN_NODE_GAIN = 3.0, 3.0
# In posterior standard deviations.
_MAX_STEP = 3.0
# Smaller weights would become subnormal numbers, which are slow.
_MIN_EXPONENT = -40.0
_BLOCK_ENTRIES = 1 << 19


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Standardized values, zero where not `observed`, with a weight and a prior for each row."""

    values: Array
    observed: Array
    weights: Array
    prior: Moments

    @cached_property
    def counts(self) -> Array:
        return self.weights @ self.observed

    @cached_property
    def patterns(self) -> tuple[MissingPattern, ...]:
        return find_missing_patterns(self.observed == 0)

    @cached_property
    def pattern_indices(self) -> Index:
        """Each column's pattern, counted from 1, or 0 if it is complete."""
        indices = np.zeros(len(self.counts), np.intp)
        for index, pattern in enumerate(self.patterns, 1):
            indices[pattern.columns] = index
        return indices


class Statistics(NamedTuple):
    """Weighted sums for a regression on a basis's features and the factors, P in all."""

    #: Takes rows, and sums the inputs' expected outer products over them, (P, P).
    compute_gram: Callable[[Index], Array]
    cross: Array  # (D, P), with the values
    remainders: Array  # (D,), of the prior variance that the basis leaves


class _Expectations(NamedTuple):
    """Each row's expected inputs, (n, P), and unexplained prior variance, (n,), under a basis."""

    inputs: Array
    remainders: Array
    #: Takes some of these rows, and returns the weighted sum of the inputs' outer products.
    compute_gram: Callable[[Index], Array]


class _Evidence:
    """The rows in units of the noise. The loadings' uncertainty adds to the factors' precision."""

    def __init__(self, rows: TrainingRows, functions: BasisPosterior) -> None:
        precision = np.eye(functions.loadings.shape[1]) + rows.observed.mean() * sum(
            len(part.noise) * part.typical_covariance[part.basis.size :, part.basis.size :]
            for part in functions.parts
        )
        self.scale = np.linalg.inv(np.linalg.cholesky(precision)).T
        self.functions, self.loadings = functions, functions.loadings @ self.scale
        self.factors = RowFactors.from_mask(self.loadings, rows.observed)
        self.values, self.observed = rows.values / np.sqrt(functions.noise), rows.observed

    def take(self, rows: slice) -> Self:
        part = copy(self)
        part.factors, part.values, part.observed = (
            self.factors.take(rows),
            self.values[rows],
            self.observed[rows],
        )
        return part

    def map_rows(
        self, function: Callable[[slice], tuple[Array, ...]], entries_per_row: int
    ) -> list[Array]:
        """Apply `function` to blocks of rows that fit the cache, in threads, and join them."""
        blocks = split_rows(len(self.values), entries_per_row, _BLOCK_ENTRIES)
        return list(map(np.concatenate, zip(*map_blocks(function, blocks), strict=True)))

    def evaluate_nodes(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the expected log-likelihoods, (N, K), and the factors' means, (N, R, K)."""
        logs = (
            np.hstack([self.values, self.observed]) @ np.hstack([mean, -(mean**2 + variance) / 2]).T
        )
        scores = self.factors.project_shared(self.loadings, self.values, self.observed, mean)
        gain, means = self.factors.solve(scores, np.ones((1, 1)))
        return logs + (gain - np.vecdot(self.values, self.values)[:, None] / 2), means

    def evaluate_points(self, points: Array) -> tuple[Array, ...]:
        """Do the same at each row's own `points`, (N, S, Q). Also return residuals and scores."""
        mean, variance = self.functions.predict_moments(points.reshape(-1, points.shape[2]))
        residuals = self.values[:, None] - mean.reshape(*points.shape[:2], -1)
        residuals *= self.observed[:, None]
        scores = self.factors.project_residuals(self.loadings, residuals)
        gain, means = self.factors.solve(scores, np.ones((1, 1)))
        penalty = self.observed.sum(axis=1, keepdims=True) * variance.reshape(points.shape[:2])
        return gain - (np.vecdot(residuals, residuals) + penalty) / 2, means, residuals, scores


@dataclass(frozen=True, eq=False)
class _Normals:
    """Row n's coordinates are `centers[n] + ε @ roots[n]`, with ε standard normal.

    Coordinates that a sampler drew have no `roots`, and stay fixed.
    """

    centers: Array
    roots: Array

    @cached_property
    def points(self) -> Array:
        offsets = np.sqrt(self.roots.shape[1]) * np.concatenate([self.roots, -self.roots], axis=1)
        return self.centers[:, None] + (offsets if offsets.size else 0)

    def compute_divergences(self, prior: Moments) -> Array:
        squares = (
            (self.centers - prior.mean) ** 2 + np.sum(self.roots**2, axis=1)
        ) / prior.variance
        # The roots are products of lower-triangular matrices.
        log_determinants = np.log(self.roots.diagonal(axis1=1, axis2=2)).sum(axis=1)
        return np.sum(squares - 1 + np.log(prior.variance), axis=1) / 2 - log_determinants

    def move(self, evidence: _Evidence, prior: Moments) -> _Normals:
        """Take a Gauss-Newton step on the expected log density, from differences across points."""
        if not (rank := self.roots.shape[1]):
            return self
        points = np.concatenate([self.points, self.centers[:, None]], axis=1)
        logs, means, residuals, scores = evidence.evaluate_points(points)

        def differentiate(array: Array) -> Array:
            return (array[:, :rank] - array[:, rank:-1]) / (2 * np.sqrt(rank))

        jacobian = differentiate(residuals)
        information = jacobian @ jacobian.mT - differentiate(scores.mT) @ differentiate(means.mT).mT
        curvature = (2 * logs[:, -1:] - logs[:, :rank] - logs[:, rank:-1]) / rank
        excess = np.maximum(curvature - information.diagonal(axis1=1, axis2=2), 0)
        weighted = self.roots / prior.variance[:, None]
        information += weighted @ self.roots.mT + excess[..., None] * np.eye(rank)
        gradient = differentiate(logs) + np.matvec(weighted, prior.mean - self.centers)
        factor = np.linalg.inv(np.linalg.cholesky(information))
        step, roots = np.matvec(factor, gradient), factor @ self.roots
        step /= np.maximum(np.linalg.norm(step, axis=1, keepdims=True) / _MAX_STEP, 1)
        return _Normals(self.centers + np.vecmat(step, roots), roots)


@dataclass(frozen=True, eq=False)
class _WeightedPoints:
    """Some rows' weights, (n, S), on `points`: shared, (S, Q), or each row's own, (n, S, Q).

    `factor_means` is (n, R, S), and `divergences` holds the coordinates' KL divergences.
    """

    index: Index
    points: Array
    weights: Array
    factor_means: Array
    divergences: Array

    @cached_property
    def weighted_factors(self) -> Array:
        return self.factor_means * self.weights[:, None, :]

    @cached_property
    def factor_products(self) -> Array:
        return self.weighted_factors @ self.factor_means.mT

    def average(self, values: Array) -> Array:
        """Average a function's values at `points`."""
        return self.weights @ values if values.ndim == 2 else np.vecmat(self.weights, values)

    def compute_expectations(
        self, basis: KernelBasis, row_weights: Array, covariances: Array
    ) -> _Expectations:
        """`covariances` is that of each row's factors, given its coordinates."""
        points = self.points.reshape(-1, self.points.shape[-1])
        blocks = [
            points[rows]
            for rows in split_rows(len(points), len(basis.support), _BLOCK_ENTRIES // 4)
        ]
        features, remainder = map(
            np.concatenate, zip(*map_blocks(basis.evaluate, blocks), strict=True)
        )
        features, remainder = (
            a.reshape(*self.points.shape[:-1], -1) for a in (features, remainder)
        )
        size, (row_count, rank, point_count) = basis.size, self.factor_means.shape
        weights = row_weights[:, None] * self.weights
        if is_shared := features.ndim == 2:
            cross = self.weighted_factors.reshape(-1, point_count) @ features
            cross = cross.reshape(row_count, rank, size)
        else:
            cross, scaled = self.weighted_factors @ features, features * np.sqrt(weights)[..., None]
        products = np.concatenate([cross, self.factor_products + covariances], axis=2)
        products = (row_weights[:, None, None] * products).reshape(row_count, rank * (size + rank))

        def compute_gram(rows: Index) -> Array:
            flat = (
                features * np.sqrt(weights[rows].sum(axis=0))[:, None]
                if is_shared
                else scaled[rows].reshape(-1, size)
            )
            gram = np.empty((size + rank,) * 2)
            gram[:size, :size], gram[size:] = (
                flat.T @ flat,
                products[rows].sum(axis=0).reshape(rank, size + rank),
            )
            gram[:size, size:] = gram[size:, :size].T
            return gram

        # The first feature is the constant.
        inputs = np.hstack([self.average(features), cross[:, :, 0]])
        return _Expectations(inputs, self.average(remainder)[:, 0], compute_gram)


@dataclass(frozen=True, eq=False)
class RowPosteriors:
    """Each row is in one of the `parts`. Given its coordinates, its factors are normal.

    The part on the nodes is first. `nodes` are equally likely points of the standard normal prior,
    or there are none.
    """

    rows: TrainingRows
    nodes: Array
    normals: _Normals
    parts: list[_WeightedPoints]
    factor_covariances: Array

    @classmethod
    def from_points(cls, rows: TrainingRows, points: Array, sd: float, nodes: Array) -> Self:
        row_count, rank = points.shape
        normals = _Normals(points, np.tile(sd * np.eye(rank if sd else 0, rank), (row_count, 1, 1)))
        shape = normals.points.shape[:2]
        part = _WeightedPoints(
            np.arange(row_count),
            normals.points,
            np.full(shape, 1 / shape[1]),
            np.zeros((row_count, 0, shape[1])),
            normals.compute_divergences(rows.prior),
        )
        return cls(rows, nodes, normals, [part], np.zeros((row_count, 0, 0)))

    def update(self, functions: BasisPosterior) -> Self:
        evidence, nodes, parts = _Evidence(self.rows, functions), self.nodes, []

        def move_rows(rows: slice) -> tuple[Array, ...]:
            block, normals = evidence.take(rows), self.normals
            moved = _Normals(normals.centers[rows], normals.roots[rows]).move(
                block, self.rows.prior.take(rows)
            )
            return moved.centers, moved.roots, *block.evaluate_points(moved.points)[:2]

        entries = self.normals.points.shape[1] * (len(functions.noise) + functions.support_size)
        centers, roots, logs, factor_means = evidence.map_rows(move_rows, entries)
        normals = _Normals(centers, roots)
        divergences, is_broad = (
            normals.compute_divergences(self.rows.prior),
            np.zeros(len(logs), bool),
        )

        def add_part(
            mask: Mask, points: Array, weights: Array, means: Array, divergences: Array
        ) -> None:
            if len(index := np.flatnonzero(mask)):
                means = (evidence.scale @ evidence.factors.axes[index]) @ means[index]
                points = points if points.ndim == 2 else points[index]
                parts.append(
                    _WeightedPoints(index, points, weights[index], means, divergences[index])
                )

        if len(nodes):
            moments, rank = functions.predict_moments(nodes), functions.loadings.shape[1]
            node_logs, node_factor_means = evidence.map_rows(
                lambda rows: evidence.take(rows).evaluate_nodes(*moments),
                len(nodes) * (1 + rank // 2),
            )
            maxima = node_logs.max(axis=1)
            weights = np.exp(exponents := np.maximum(node_logs - maxima[:, None], _MIN_EXPONENT))
            weights /= (totals := weights.sum(axis=1))[:, None]
            entropy = np.log(totals) - np.vecdot(weights, exponents)
            gains = maxima + np.log(totals / len(nodes)) - (logs.mean(axis=1) - divergences)
            is_broad = (entropy > np.log(_MIN_PERPLEXITY)) | (gains > _MIN_NODE_GAIN)
            add_part(is_broad, nodes, weights, node_factor_means, np.log(len(nodes)) - entropy)
            is_lost = gains[:, None] > _MIN_NODE_GAIN
            roots = np.where(
                is_lost[..., None],
                np.eye(nodes.shape[1]) / len(nodes) ** (1 / nodes.shape[1]),
                normals.roots,
            )
            moved = _Normals(
                np.where(is_lost, nodes[node_logs.argmax(axis=1)], normals.centers), roots
            )
        add_part(
            ~is_broad,
            normals.points,
            np.full(logs.shape, 1 / logs.shape[1]),
            factor_means,
            divergences,
        )
        covariances = evidence.factors.compute_covariances(np.ones((1, 1)))
        covariances = evidence.scale @ covariances @ evidence.scale.T
        return replace(
            self,
            normals=moved if len(nodes) else normals,
            parts=parts,
            factor_covariances=covariances,
        )

    def _gather(self, arrays: list[Array]) -> Array:
        """Return the parts' arrays in the order of the rows."""
        return np.concatenate(arrays)[self._positions]

    @cached_property
    def _positions(self) -> Index:
        return np.argsort(np.concatenate([part.index for part in self.parts]))

    @property
    def node_fraction(self) -> float:
        """The fraction of the rows that use the nodes."""
        return sum(len(p.index) for p in self.parts if p.points.ndim == 2) / len(self.rows.weights)

    @property
    def divergence(self) -> float:
        """The KL divergence from the priors."""
        products = (
            self._gather([part.factor_products for part in self.parts]) + self.factor_covariances
        )
        terms = products.trace(axis1=1, axis2=2) - self.factor_covariances.shape[1]
        terms -= np.linalg.slogdet(self.factor_covariances)[1]
        return float(
            self.rows.weights @ (self._gather([p.divergences for p in self.parts]) + terms / 2)
        )

    def take_factors(self, index: Index) -> Self:
        parts = [replace(part, factor_means=part.factor_means[:, index]) for part in self.parts]
        covariances = self.factor_covariances[:, index][:, :, index]
        return replace(self, parts=parts, factor_covariances=covariances)

    def compute_statistics(self, basis: KernelBasis) -> Statistics:
        rows, columns = self.rows, basis.source.columns
        inputs, remainders, functions = zip(
            *(
                p.compute_expectations(
                    basis, rows.weights[p.index], self.factor_covariances[p.index]
                )
                for p in self.parts
            ),
            strict=True,
        )
        first_count = len(self.parts[0].index)

        def compute_gram(index: Index) -> Array:
            positions = self._positions[index]
            if len(functions) == 1:
                return functions[0](positions)
            is_first = positions < first_count
            return functions[0](positions[is_first]) + functions[1](
                positions[~is_first] - first_count
            )

        cross = rows.values[:, columns].T @ (rows.weights[:, None] * self._gather(list(inputs)))
        return Statistics(
            compute_gram,
            cross,
            rows.weights * self._gather(list(remainders)) @ rows.observed[:, columns],
        )

    def compute_fitted_values(self, functions: BasisPosterior) -> Array:
        """Return each row's expected values, factors included, in units of the noise."""

        def average_part(part: _WeightedPoints) -> Array:
            mean = functions.predict_moments(part.points.reshape(-1, part.points.shape[-1])).mean
            mean = part.average(mean.reshape(*part.points.shape[:-1], -1))
            return mean + part.weighted_factors.sum(axis=2) @ functions.loadings.T

        return self._gather(list(map(average_part, self.parts)))

    def sample_coordinates(self, index: Index, rng: np.random.Generator) -> Array:
        """Draw once for each entry of `index`, which may repeat a row."""
        roots, thresholds = self.normals.roots[index], rng.random((len(index), 1))
        draws = self.normals.centers[index] + np.vecmat(rng.normal(size=roots.shape[:2]), roots)
        if (part := self.parts[0]).points.ndim == 2:
            mask = (positions := self._positions[index]) < len(part.index)
            cumulative = part.weights[positions[mask]].cumsum(axis=1)
            draws[mask] = self.nodes[(cumulative >= thresholds[mask]).argmax(axis=1)]
        return draws
