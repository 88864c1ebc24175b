"""Find values far beyond the rest of their feature, such as -9999 for a missing value."""

import numpy as np

from bayesmanifold.backend.linalg import Array, Mask
from bayesmanifold.data.dataset import Dataset

_SUBSAMPLE_ROWS, _MAX_REPORTED = 101, 5
# A gross value is this many times farther from the median than every ordinary value.
_MIN_GAP_RATIO = 50.0
_MIN_DISTINCT_VALUES = 5


def describe_gross_values(dataset: Dataset) -> list[str]:
    """Return a message for each of the first few features that have any."""
    subsample = np.sort(dataset.values[:: -(-dataset.shape[0] // _SUBSAMPLE_ROWS)], axis=0)
    counts, columns = np.isfinite(subsample).sum(axis=0), np.arange(dataset.shape[1])
    interquartile = subsample[counts * 3 // 4, columns] - subsample[counts // 4, columns]
    messages = []
    for column in np.flatnonzero(_screen_columns(dataset, interquartile) & (interquartile > 0)):
        values = dataset.values[:, column]
        distances = np.abs(values - np.nanmedian(values))
        if (rows := np.flatnonzero(distances >= _find_threshold(distances))).size:
            labels = dataset.row_labels[rows[:_MAX_REPORTED]].tolist()
            example = dataset.restore_values(dataset.values[rows[0]])[column]
            messages.append(
                f"Feature {dataset.feature_labels.tolist()[column]!r} has {len(rows)} gross "
                f"value(s), such as {example:g}, in rows {labels}. Correct them, or set "
                "them to NaN."
            )
        if len(messages) == _MAX_REPORTED:
            break
    return messages


def _screen_columns(dataset: Dataset, interquartile: Array) -> Mask:
    """Return which columns to search. A scatter matrix saves a pass over the values."""
    if dataset.scatter is not None:
        return np.sqrt(dataset.scatter[1].diagonal() / dataset.shape[0]) > 3 * interquartile
    ranges = np.fmax.reduce(dataset.values, axis=0) - np.fmin.reduce(dataset.values, axis=0)
    return ranges > _MIN_GAP_RATIO / 2 * interquartile


def _find_threshold(distances: Array) -> float:
    """Return the first distance after a gap in the upper half of the distinct ones, or infinity."""
    distinct = np.unique(distances[distances > 0])
    upper = distinct[max(len(distinct) // 2, _MIN_DISTINCT_VALUES - 1) :]
    return float(np.min(upper[1:], where=upper[1:] > _MIN_GAP_RATIO * upper[:-1], initial=np.inf))
