"""The weighted rows that a manifold is fitted to, and their cached statistics."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.linalg import Array, Index, Mask, split_rows
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.manifold import BLOCK_SIZE


class Subsample(NamedTuple):
    """A weighted systematic sample of the distinct rows: all of them, if they are few."""

    indices: Index
    weights: Array
    distinct_count: int  # of all the rows
    effective_count: float  # Kish's effective sample size of all the distinct rows


@dataclass(frozen=True, eq=False)
class WeightedRows:
    """Only the weights' ratios matter, and repeating a row is equivalent to weighting it."""

    values: Array
    weights: Array
    is_complete: bool
    subsample_size: int

    def select_rows(self, mask: Mask) -> WeightedRows:
        return replace(self, values=self.values[mask], weights=self.weights[mask])

    @cached_property
    def _blocks(self) -> list[slice]:
        return split_rows(len(self.values), self.values.shape[1], BLOCK_SIZE)

    def _center_block(self, rows: slice, origin: Array) -> Array:
        centered = self.values[rows] - origin
        return centered if self.is_complete else np.where(np.isnan(centered), 0, centered)

    @cached_property
    def column_weights(self) -> Array:
        if self.is_complete:
            return np.full(self.values.shape[1], self.weights.sum())
        return np.sum([self.weights[b] @ ~np.isnan(self.values[b]) for b in self._blocks], axis=0)

    @cached_property
    def mean(self) -> Array:
        origin = self.values[0] if self.is_complete else np.nan_to_num(np.fmax.reduce(self.values))
        sums = sum(self.weights[rows] @ self._center_block(rows, origin) for rows in self._blocks)
        return origin + sums / np.maximum(self.column_weights, 1e-300)

    def _compute_squared_distances(self, origin: Array) -> Array:
        blocks = (self._center_block(rows, origin) for rows in self._blocks)
        return np.concatenate([np.vecdot(block, block) for block in blocks])

    @cached_property
    def _norms(self) -> Array:
        return self._compute_squared_distances(self.mean)

    @cached_property
    def sum_of_squares(self) -> float:
        return float(self.weights @ self._norms)

    @cached_property
    def subsample(self) -> Subsample:
        """Sort by a key that is invariant to units and row order, so duplicates are adjacent."""
        farthest = self.values[self._norms.argmax()]
        farthest = np.where(np.isnan(farthest), self.mean, farthest)
        # The perturbation separates distinct symmetric rows, such as those of dummy variables.
        perturbation = 1e-9 * np.sqrt(self._norms.max()) * np.sin(np.arange(1, len(farthest) + 1))
        keys = self._norms + np.sqrt(2) * self._compute_squared_distances(farthest + perturbation)
        order = keys.argsort()
        starts = np.flatnonzero(np.diff(keys[order], prepend=-np.inf) > 1e-13 * keys[order[-1]])
        weights, size = np.add.reduceat(self.weights[order], starts), self.subsample_size
        counts = len(starts), float(weights.sum() ** 2 / (weights @ weights))
        if len(starts) <= size:
            return Subsample(order[starts], weights, *counts)
        quantiles = (np.arange(size) + 0.5 - 1e-7) / size * weights.sum()
        selected, repeats = np.unique(weights.cumsum().searchsorted(quantiles), return_counts=True)
        return Subsample(order[starts[selected]], repeats.astype(float), *counts)

    def compute_binned_sums(self, grid: Grid, latent: Array) -> tuple[Array, Array]:
        """Return each node's weight (by column if values are missing) and centered weighted sum."""
        weights, sums = 0, 0
        for rows in self._blocks:
            binning = grid.build_binning_matrix(latent[rows], self.weights[rows])
            block = self.values[rows]
            observed = np.ones((len(block), 1)) if self.is_complete else ~np.isnan(block)
            weights += binning @ observed
            sums += binning @ self._center_block(rows, self.mean)
        return np.asarray(weights), np.asarray(sums)
