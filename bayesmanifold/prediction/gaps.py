"""Weigh a temporal fit's imputations against each feature's own series, on gaps of a refit.

The fit's path has seen the rows around any gap that could be cut afterwards, so only a refit
shows which of the two predicts better.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self, cast

import numpy as np

from bayesmanifold.backend.linalg import Mask, Point
from bayesmanifold.data import Dataset, Times
from bayesmanifold.inference.map import find_map
from bayesmanifold.latent.parameterizations import Free
from bayesmanifold.models.base import build_problem
from bayesmanifold.models.gp import GPModel
from bayesmanifold.prediction.base import Moments

_MIN_ROWS, _MAX_ROWS, _MAX_ITERATIONS = 32, 400, 500
# Each period has a gap in all features, of these lengths in turn, and then one in a few features.
_PERIOD, _GAP_LENGTHS, _PARTIAL_LENGTH, _FEATURE_GROUP_COUNT = 16, np.array([2, 6, 1, 4]), 5, 5

#: Takes a model, its optimum and rows. Returns the latent model's and the series' imputations.
type ImputeBoth = Callable[[GPModel, Point, Dataset], tuple[Moments, Moments]]


class GapWeights(NamedTuple):
    """The latent model's weight in rows with no observed entry, and in the others."""

    empty: float = 0.5
    partial: float = 1.0

    @classmethod
    def from_refit(cls, model: GPModel, impute_both: ImputeBoth) -> Self:
        dataset = model.dataset
        index = np.argsort(cast(Times, dataset.times).keys, kind="stable")
        index = index[~model.latent.rows.is_missing[index]][-_MAX_ROWS:]
        if len(index) < _MIN_ROWS:
            return cls()
        rows = dataset.take_subsample(index)
        is_empty, is_masked = _cut_gaps(rows)
        masked = replace(rows, values=np.where(is_masked, np.nan, rows.values), is_complete=False)
        if not model.latent.rows.has_free_coordinates:
            # A loaded encoder keeps its basis, which has seen the gaps.
            latent_space = replace(model.spec.latent, parameterization=Free())
            model = replace(model, spec=replace(model.spec, latent=latent_space))
        refit = model.build_map_model(masked)
        run = find_map(
            build_problem(refit),
            np.random.default_rng(0),
            max_iter=_MAX_ITERATIONS,
            keep_history=False,
            progressbar=False,
            backend="numpy",
        )
        latent, series = impute_both(refit, run.points[-1], masked)
        sd = np.sqrt(series.variance) + 1e-9 * dataset.scale
        errors, differences = (rows.values - series.mean) / sd, (latent.mean - series.mean) / sd

        def regress_errors(mask: Mask, default: float) -> float:
            """Return the slope less its standard error over the gaps, so a tie favors the series.

            The default counts as one entry, on which the two differ by a standard deviation.
            """
            starts = np.arange(0, len(mask), _PERIOD)
            checked = differences * (mask & ~np.isnan(errors))
            products = np.add.reduceat(np.nansum(checked * errors, axis=1), starts)
            squares = np.add.reduceat(np.nansum(checked**2, axis=1), starts)
            slope = (products.sum() + default) / (total := squares.sum() + 1)
            return float(np.clip(slope - np.linalg.norm(products - slope * squares) / total, 0, 1))

        return cls(
            *map(regress_errors, (is_masked & is_empty, is_masked & ~is_empty), cls(), strict=True)
        )

    def average(self, is_missing: Mask, latent: Moments, series: Moments) -> Moments:
        # Far from its observations a series knows much less than the row's other entries.
        ratio = 2 * latent.variance / np.maximum(series.variance, 2 * latent.variance)
        weight = np.where(
            is_missing.all(axis=1, keepdims=True),
            self.empty,
            np.maximum(self.partial, 1 - ratio**2),
        )
        return Moments._make(
            weight * a + (1 - weight) * b for a, b in zip(latent, series, strict=True)
        )


def _cut_gaps(rows: Dataset) -> tuple[Mask, Mask]:
    """Return the rows to empty, (N, 1), and all entries to mask. `rows` are in order of time."""
    periods, offsets = np.divmod(np.arange(rows.shape[0])[:, None], _PERIOD)
    is_empty = (offsets >= 2) & (offsets < 2 + _GAP_LENGTHS[periods % len(_GAP_LENGTHS)])
    group_count = min(_FEATURE_GROUP_COUNT, rows.shape[1])
    groups = np.argsort(np.argsort(rows.column_sd)) % group_count
    is_masked = is_empty | (offsets >= _PERIOD - _PARTIAL_LENGTH) & (
        groups == periods % group_count
    )
    # Each column and each sequence keeps its first observations.
    is_masked &= np.cumsum(~np.isnan(rows.values), axis=0) > 1
    codes = cast(Times, rows.times).sequence_codes
    is_masked[np.arange(len(codes)) - codes.searchsorted(codes) < 2] = False
    return is_empty, is_masked
