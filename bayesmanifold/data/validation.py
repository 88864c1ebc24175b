"""Checks that every container's values and labels go through."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Mask
from bayesmanifold.data.dataset import Dataset
from bayesmanifold.data.labels import is_permutation, is_positional, make_comparable, quote_label

#: For `warnings.warn`, so that a warning points at the user's line.
PACKAGE_PREFIXES = (str(Path(__file__).parents[1]),)

_MAX_RANGE = 1e60
_ID_NAME = re.compile(r"Unnamed: \d+|(?i:index|(.*[\W_])?id)|.*[a-z]I[Dd]")
_MIN_ID_ROWS = 10


def check_finite(dataset: Dataset) -> None:
    if not dataset.is_complete and (is_infinite := np.isinf(dataset.values)).any():
        row, column = np.argwhere(is_infinite)[0]
        raise ValueError(
            f"Column {quote_label(dataset.feature_labels, column)} holds an infinity, in row "
            f"{quote_label(dataset.row_labels, row)}. Use NaN for a missing value."
        )


def check_trainable(dataset: Dataset) -> None:
    """Raise ValueError if no model could be fitted to the values."""
    values = dataset.values
    is_empty = np.zeros(1, bool) if dataset.is_complete else np.isnan(values).all(axis=0)
    # The first rows nearly always decide this, which saves a pass over a large matrix.
    if not 1 / _MAX_RANGE < (max_range := _compute_max_range(values[:100])) < _MAX_RANGE:
        max_range = _compute_max_range(values)
    check_variation(len(values), dataset.feature_labels, is_empty, max_range)


def _compute_max_range(values: Array) -> float:
    return float(np.fmax.reduce(np.fmax.reduce(values) - np.fmin.reduce(values)))


def check_variation(row_count: int, features: pd.Index, is_empty: Mask, max_range: float) -> None:
    if row_count == 1:
        raise ValueError("A fit needs at least two rows, but X has only 1 sample.")
    if is_empty.any():
        raise ValueError(f"Column {quote_label(features, is_empty.argmax())} is empty. Drop it.")
    if max_range == 0:
        raise ValueError("All rows of X are identical, so there is no variation to model.")
    if not 1 / _MAX_RANGE < max_range < _MAX_RANGE:
        raise ValueError(f"X varies by {max_range:.0e}, too extreme for float64. Rescale it.")


def check_identifier_columns(dataset: Dataset, dtypes: Sequence[Any]) -> None:
    """An identifier varies more than any measurement, and would become the first component."""
    if dataset.feature_labels.inferred_type != "string":
        return
    first_rows = np.asarray(dataset.values[:_MIN_ID_ROWS], float)
    increments_by_one = (np.diff(first_rows, axis=0) == 1).all(axis=0)
    is_counter = increments_by_one & [dtype.kind in "iu" for dtype in dtypes]
    for index, name in enumerate(dataset.feature_labels):
        if not ((has_id_name := _ID_NAME.fullmatch(name)) or is_counter[index]):
            continue
        entries = pd.Index(np.asarray(dataset.values[:, index], float)).dropna()
        if len(entries) < _MIN_ID_ROWS or np.any(entries % 1) or entries.has_duplicates:
            continue
        if has_id_name:
            raise ValueError(
                f"Column {name!r} looks like an ID. Make it the index or drop it; or rename it, "
                "if it is a measurement."
            )
        if (np.diff(entries) == 1).all():
            warnings.warn(
                f"Column {name!r} counts the rows, and is fitted like any other. Make it the index "
                "or drop it; or convert it to float, if it is a measurement.",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )


def check_components(n_components: Any, dataset: Dataset, row_count: int | None = None) -> int:
    """Raise ValueError for more components than the data, or `row_count` distinct rows, span."""
    row_count, feature_count = row_count or dataset.shape[0], dataset.shape[1]
    is_integer = isinstance(n_components, int | np.integer) and not isinstance(n_components, bool)
    if not is_integer or n_components < 1:
        raise ValueError(f"n_components must be a positive integer; got {n_components!r}.")
    if n_components > (max_rank := min(row_count - 1, feature_count)):
        raise ValueError(
            f"n_components={n_components} is too many: {row_count} rows of {feature_count} "
            f"feature(s) span at most {max_rank} components."
        )
    return int(n_components)


def check_features(count: int, labels: pd.Index | None, expected: pd.Index, owner: str) -> None:
    """Raise ValueError unless `count` columns with these `labels` are the `expected` ones.

    Columns with no labels, or with default ones, are matched by position.
    """
    if count != len(expected):
        raise ValueError(
            f"X has {count} features, but {owner} is expecting {len(expected)} features as input."
        )
    if labels is None:
        return
    has_default = is_positional(labels) or is_positional(expected)
    labels, expected = make_comparable(labels, expected)
    if is_permutation(labels, expected) or not (has_default or labels.equals(expected)):
        index = np.argmax(labels.astype(object) != expected.astype(object))
        raise ValueError(
            f"X has column {quote_label(labels, index)} where the fit had "
            f"{quote_label(expected, index)}. The feature names should match those that were "
            "passed during fit, in the same order."
        )
