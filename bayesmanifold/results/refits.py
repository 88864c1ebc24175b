"""Refits of a bounded subsample, each without one fold of its rows."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Index, Mask
from bayesmanifold.data import Dataset, containers
from bayesmanifold.data.dataset import encode_rows
from bayesmanifold.data.duplicates import label_duplicate_rows
from bayesmanifold.data.out_of_core import iterate_blocks
from bayesmanifold.data.validation import check_trainable
from bayesmanifold.models.base import Model
from bayesmanifold.models.ppca import LinearModel
from bayesmanifold.results.result import Result

#: Fits rows in the user's units, or raises ValueError if it cannot.
type FitFunction = Callable[[Dataset], Result]

NO_FOLD = -1
_MAX_LINEAR_ROWS, _MAX_NONLINEAR_ROWS, _NONLINEAR_HELD_OUT_ROWS = 4000, 500, 200
_MAX_ENTRIES, _MIN_ROWS_PER_COMPONENT = 2_000_000, 20
_FOLD_COUNT, _MAX_MASKED_FRACTION = 5, 0.1


class Refit(NamedTuple):
    """A fit, and which entries of its training rows it did not see."""

    result: Result
    is_masked: Mask


class Refits:
    """Each refit is computed on first use. The random choices depend only on the data.

    Attributes
    ----------
    rows, folds
        The subsample in the user's units, and each row's fold.
    checked_folds
        The first folds, which together hold enough rows for a check.
    failures
        The messages of the refits that raised ValueError.
    """

    def __init__(self, result: Result) -> None:
        self._training, rng = result.user_dataset, np.random.default_rng(0)
        training_count, held_out_count = _choose_row_counts(result.model)
        self.rows = _select_rows(self._training, training_count + 2 * held_out_count, rng)
        fold_size = max(ceil(self.rows.shape[0] / _FOLD_COUNT), self.rows.shape[0] - training_count)
        self.folds = _assign_folds(self.rows, fold_size, rng)
        self.checked_folds = [f for f in range(ceil(held_out_count / fold_size)) if f in self.folds]
        self.failures = list[str]()
        self._refits = dict[int, Refit | None]()

    def fit_without(self, fold: int, fit: FitFunction) -> Refit | None:
        if fold not in self._refits:
            rows = self.rows.take_subsample(np.flatnonzero(self.folds != fold))
            rows, is_masked = _mask_training_entries(rows, np.random.default_rng([1, fold]))
            try:
                check_trainable(rows)
                self._refits[fold] = Refit(fit(rows), is_masked)
            except ValueError as error:
                self.failures.append(str(error))
                self._refits[fold] = None
        return self._refits[fold]

    def find_folds(self, values: Array) -> Index:
        """Return, for each row that equals a training row, a fold whose refit has not seen it."""
        keys = encode_rows(values)
        folds = dict.fromkeys(keys, NO_FOLD)
        is_subsample = self.rows.shape[0] < self._training.shape[0] <= containers.MAX_IN_MEMORY_ROWS
        if is_subsample and self.checked_folds:
            for _, block in iterate_blocks(self._training.values):
                folds |= dict.fromkeys(folds.keys() & encode_rows(block), 0)
        folds |= zip(encode_rows(self.rows.values), self.folds, strict=True)
        return np.array([folds[key] for key in keys])


def _choose_row_counts(model: Model) -> tuple[int, int]:
    """Return the most rows in a refit, and how many held-out rows are enough."""
    if not isinstance(model, LinearModel):
        return _MAX_NONLINEAR_ROWS, _NONLINEAR_HELD_OUT_ROWS
    affordable = np.clip(
        _MAX_ENTRIES // model.dataset.shape[1], _MAX_NONLINEAR_ROWS, _MAX_LINEAR_ROWS
    )
    return max(int(affordable), _MIN_ROWS_PER_COMPONENT * model.n_components), int(affordable) // 4


def _select_rows(dataset: Dataset, max_count: int, rng: np.random.Generator) -> Dataset:
    """Return random rows of positive weight, among which is every class."""
    weights = dataset.sample_weight
    count = dataset.shape[0] if weights is None else np.count_nonzero(weights)
    index = rng.choice(count, min(count, max_count), replace=False)
    if weights is not None:
        index = np.flatnonzero(weights)[index]
    if dataset.class_labels:
        index = np.union1d(index, _find_first_rows(dataset.class_labels.codes))
    rows = dataset.take_subsample(np.sort(index))
    if rows.initial_latent is not None and rows.initial_latent.ndim == 3:
        return replace(rows, initial_latent=rows.initial_latent[0])
    return rows


def _find_first_rows(codes: Index) -> Index:
    return np.unique(codes, return_index=True)[1]


def _assign_folds(rows: Dataset, fold_size: int, rng: np.random.Generator) -> Index:
    """Return each row's fold. One row of every class and sequence is in no fold."""
    folds = _rank_randomly(rows, rng) // fold_size
    if rows.class_labels:
        folds[_find_first_rows(rows.class_labels.codes)] = NO_FOLD
    if rows.times:
        folds[_find_first_rows(rows.times.sequence_codes)] = NO_FOLD
    return folds


def _rank_randomly(rows: Dataset, rng: np.random.Generator) -> Index:
    """Duplicates of continuous rows share a rank. Discrete rows recur in new data too."""
    labels = label_duplicate_rows(rows.values)
    if pd.DataFrame(rows.values).nunique().max() <= (group_count := labels.max() + 1) / 2:
        return rng.permutation(rows.shape[0])
    keys = rng.permutation(group_count)[labels]
    return np.searchsorted(np.sort(keys), keys)


def _mask_training_entries(rows: Dataset, rng: np.random.Generator) -> tuple[Dataset, Mask]:
    """Mask no more than is missing already, since missing values can change the solver."""
    is_observed = ~np.isnan(rows.values)
    fraction = min(_MAX_MASKED_FRACTION, 1 - rows.observed_fraction)
    is_masked = is_observed & (rng.random(rows.shape) < fraction)
    is_masked[is_observed.argmax(axis=0), np.arange(rows.shape[1])] = False
    return mask_entries(rows, is_masked), is_masked


def mask_entries(rows: Dataset, is_masked: Mask) -> Dataset:
    values = np.where(is_masked, np.nan, rows.values)
    return replace(rows, values=values, is_complete=not np.isnan(values).any())
