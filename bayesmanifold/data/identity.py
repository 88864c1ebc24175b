"""Decide which of the rows in a prediction are training rows, and give them their side inputs."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Index, Mask
from bayesmanifold.data.alignment import align_rows
from bayesmanifold.data.dataset import Dataset, encode_rows
from bayesmanifold.data.labels import is_positional, make_comparable, quote_label
from bayesmanifold.data.times import read_times

# Entries are equal within this fraction of their column's standard deviation, which allows for a
# round trip through float32 or text.
_TOLERANCE = 1e-4


def attach_times(query: Dataset, training: Dataset, times: Any, sequences: Any) -> Dataset:
    """Attach the `times` and `sequences` of a prediction, and identify training rows by them."""
    if training.times is None:
        raise ValueError("This fit has no paths through time. Pass times to fit.")
    times, sequences = align_rows(query, times=times, sequences=sequences)
    query_times = read_times(times, sequences, query.shape[0], training.times)
    keys = pd.Index(query_times.keys), pd.Index(training.times.keys)
    index = _find_candidates(query, training, *keys, require_unique=False)
    is_confirmed = _compare_entries(query, training, index)[0]
    return replace(query, times=query_times, training_index=np.where(is_confirmed, index, -1))


def find_training_rows(query: Dataset, labels: pd.Index | None, training: Dataset) -> Index:
    """Return the index of the training row that each row is, or -1 for a new row.

    A row with the user's `labels` is the training row of the same label, unless an entry that
    both have differs. Without labels only the whole training matrix can be identified.
    """
    index = np.full(query.shape[0], -1)
    is_whole = np.array_equal(query.values, training.values, equal_nan=True)
    if labels is not None:
        keys = make_comparable(labels, training.row_labels)
        if not (is_whole and keys[0].equals(keys[1])):
            index = _find_candidates(query, training, *keys, require_unique=True)
        is_confirmed, is_conflicting = _compare_entries(query, training, index)
        # Default labels recur in every DataFrame, so the values have to show that it is this one.
        has_default = is_positional(labels) and not is_confirmed.any()
        if is_positional(training.row_labels) and (has_default or is_conflicting.any()):
            is_conflicting[:] = True
        index[is_conflicting] = -1
    return np.arange(len(index)) if is_whole and index.min() < 0 else index


def _find_candidates(
    query: Dataset, training: Dataset, keys: pd.Index, known: pd.Index, *, require_unique: bool
) -> Index:
    """Look up each key. Where training rows share a key, the values must be identical too."""
    is_repeated = known.duplicated(keep=False)
    index = np.append(np.flatnonzero(~is_repeated), -1)[known[~is_repeated].get_indexer(keys)]
    if len(rows := np.flatnonzero(keys.isin(known[is_repeated]))):
        lookup, repeated = defaultdict(list), np.flatnonzero(is_repeated)
        for row, content in zip(repeated, encode_rows(training.values[repeated]), strict=True):
            lookup[known[row], content].append(row)
        for row, content in zip(rows, encode_rows(query.values[rows]), strict=True):
            matches = lookup[keys[row], content]
            if require_unique and len(matches) > 1:
                raise ValueError(
                    f"{len(matches)} training rows have the label {quote_label(keys, row)} and the "
                    "same values, so this row's time or prior is ambiguous. Fit with unique labels."
                )
            index[row] = matches[0] if matches else -1
    return index


def _compare_entries(query: Dataset, training: Dataset, index: Index) -> tuple[Mask, Mask]:
    """Return whether each row's shared entries confirm its candidate, and whether they conflict."""
    differences = np.abs(query.values - training.values[index])
    has_candidate = index >= 0
    is_conflicting = has_candidate & (differences > _TOLERANCE * training.column_sd).any(axis=1)
    return has_candidate & ~is_conflicting & ~np.isnan(differences).all(axis=1), is_conflicting
