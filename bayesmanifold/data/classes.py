"""Class labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import column_or_1d

from bayesmanifold.backend.linalg import Array, Index


@dataclass(frozen=True, eq=False)
class ClassLabels:
    """Each row's class, as an index into the sorted `classes`."""

    codes: Index
    classes: Any

    @cached_property
    def signs(self) -> Array:
        """+1 in each row's class and -1 in the others, of shape (n_rows, n_classes)."""
        return np.where(self.codes[:, None] == np.arange(len(self.classes)), 1.0, -1.0)

    def take_rows(self, index: Index) -> Self:
        return replace(self, codes=self.codes[index])


def read_class_labels(y: Any, row_count: int) -> ClassLabels:
    """Raise ValueError for missing or continuous labels, and for a single class."""
    if y is None:
        raise ValueError("This model requires y to be passed, but the target y is None.")
    # NumPy would convert a list's NaN and numbers to text, if the list holds any text.
    array = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    labels = column_or_1d(array, warn=True)
    if len(labels) != row_count:
        raise ValueError(f"X has {row_count} rows, but y has {len(labels)} labels.")
    is_masked = np.ma.getmaskarray(y).ravel() if np.ma.isMaskedArray(y) else False
    if (is_missing := pd.isna(labels) | is_masked).any():
        raise ValueError(f"y is missing (NaN) in row {is_missing.argmax()}. Drop unlabelled rows.")
    if labels.dtype == object:
        labels = pd.Series(labels, dtype=object).infer_objects().to_numpy()
    if labels.dtype == object and (kind := pd.api.types.infer_dtype(labels)) != "string":
        raise ValueError(f"Unknown label type: y holds {kind} values. Use text or integers.")
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise ValueError(f"y holds an infinity, in row {np.isinf(labels).argmax()}.")
    if labels.dtype.kind not in "biufOU" or (labels.dtype.kind == "f" and (labels % 1).any()):
        raise ValueError(f"Unknown label type: y is continuous, or of type {labels.dtype}.")
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) == 1:
        raise ValueError(f"y holds only one class, {classes.tolist()[0]!r}. A fit needs two.")
    return ClassLabels(codes, classes)
