"""A Gaussian process over time for each column, with its own smoothness, timescale and noise.

A few latent components leave out part of each feature's path, so alone they can impute a gap
worse than linear interpolation does.
"""

from itertools import product

import numpy as np

from bayesmanifold.backend.linalg import Array, Mask
from bayesmanifold.gp.exact import find_missing_patterns
from bayesmanifold.latent.markov import Keys, compute_matern, predict_path
from bayesmanifold.prediction.base import Moments

_ORDERS, _TIMESCALE_COUNT = (0, 1, 2), 10
_NOISE_RATIOS = 10.0 ** np.arange(-4, 2.1, 0.5)
# The likelihood treats windows of consecutive observations as independent.
_WINDOW_SIZE, _MAX_WINDOWS, _MAX_TOTAL_WINDOWS = 24, 24, 300
# The other columns' preference counts as this many observations of each column's own.
_POOLED_COUNT, _MIN_COUNT = 8, 5


class ColumnSeries:
    """`values`, (N, D) with NaN where missing, were observed at `keys`."""

    def __init__(self, keys: Keys, values: Array, time_range: tuple[float, float]) -> None:
        order = np.argsort(keys, kind="stable")
        self.keys, self.mean = keys[order], np.nanmean(values, axis=0)
        self.values = values[order] - self.mean
        # An added missing row gives the complete columns a pattern too.
        missing = np.pad(np.isnan(self.values), ((0, 1), (0, 0)), constant_values=True)
        self.patterns = [
            (np.flatnonzero(~missing[:, p.columns[0]]), p.columns)
            for p in find_missing_patterns(missing)
        ]
        timescales = np.geomspace(time_range[0], 4 * max(time_range), _TIMESCALE_COUNT)
        self.kernels = list(product(_ORDERS, timescales))
        shape = values.shape[1], len(self.kernels) * len(_NOISE_RATIOS)
        (logs, variances), counts = np.empty((2, *shape)), np.empty((shape[0], 1))
        for rows, columns in self.patterns:
            logs[columns], variances[columns], counts[columns] = self._evaluate_candidates(
                self.keys[rows], self.values[np.ix_(rows, columns)]
            )
        self.choices = np.argmax(logs + _POOLED_COUNT * np.mean(logs / counts, axis=0), axis=1)
        variances = variances[np.arange(shape[0]), self.choices]
        # A few observations determine no path, and get a variance that no other prediction has.
        self.variances = np.where(counts[:, 0] > _MIN_COUNT, variances, 1e12 * np.nanvar(values))

    def _evaluate_candidates(self, keys: Keys, values: Array) -> tuple[Array, Array, int]:
        """Return the profile log-likelihoods and variances, (columns, candidates), and a count."""
        size = min(_WINDOW_SIZE, len(keys))
        count = int(np.clip(_MAX_TOTAL_WINDOWS // len(self.patterns), 1, _MAX_WINDOWS))
        starts = np.linspace(0, len(keys) - size, min(count, -(-len(keys) // size))).astype(np.intp)
        index = starts[:, None] + np.arange(size)
        left, right = keys[index][..., None], keys[index][:, None]
        eigenvalues, axes = np.linalg.eigh(
            [compute_matern(left, right, timescale, order) for order, timescale in self.kernels]
        )
        squares = ((axes.mT @ values[index]) ** 2).reshape(len(axes), index.size, -1)
        totals = eigenvalues.reshape(len(axes), 1, -1) + _NOISE_RATIOS[:, None]
        variances = (1 / totals @ squares / index.size).reshape(-1, values.shape[1]).T + 1e-300
        logs = index.size * np.log(variances) + np.log(totals).sum(axis=2).ravel()
        return -logs / 2, variances, index.size

    def predict(self, keys: Keys, is_needed: Mask) -> Moments:
        """Predict the entries that `is_needed` marks, noise included."""
        mean, variance = np.zeros(is_needed.shape), np.ones(is_needed.shape)
        for rows, columns in self.patterns:
            for choice in np.unique(self.choices[columns]):
                group = columns[self.choices[columns] == choice]
                if not len(queries := np.flatnonzero(is_needed[:, group].any(axis=1))):
                    continue
                kernel_index, noise_index = divmod(choice, len(_NOISE_RATIOS))
                (order, timescale), noise = self.kernels[kernel_index], _NOISE_RATIOS[noise_index]
                training = (
                    self.keys[rows],
                    self.values[np.ix_(rows, group)],
                    np.full((len(rows), 1), noise),
                )
                entries, excluded = np.ix_(queries, group), np.full(len(queries), -1)
                mean[entries], path_variance = predict_path(
                    *training, keys[queries], excluded, timescale, order
                )
                variance[entries] = (path_variance + noise) * self.variances[group]
        return Moments(self.mean + mean, variance)
