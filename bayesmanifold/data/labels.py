"""Row and feature labels: their stored form, and how two sets of them are matched."""

from collections import Counter
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Index

DATE_INDEXES = pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex


def normalize_labels(labels: pd.Index) -> pd.Index:
    """Keep numbers and every kind of date, and convert other labels to text.

    The text form of a MultiIndex has the tuple of its level names as its name.
    """
    if isinstance(labels, pd.MultiIndex):
        level_names = tuple(None if name is None else str(name) for name in labels.names)
        return pd.Index([str(label) for label in labels], name=level_names)
    if isinstance(labels, pd.RangeIndex | DATE_INDEXES):
        return labels.rename(None)
    if labels.dtype == object or not (isinstance(labels.dtype, np.dtype) or labels.dtype == "str"):
        labels = pd.Index(labels.tolist(), tupleize_cols=False)
    is_text = labels.inferred_type == "string" and not labels.hasnans
    is_number = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "iuf"
    if is_text or is_number or isinstance(labels, DATE_INDEXES) or holds_date_objects(labels):
        return labels.rename(None)
    return pd.Index([str(label) for label in labels])


def make_labels_unique(labels: pd.Index) -> pd.Index:
    """If any label repeats, return all as text, with "#2", "#3", ... after later occurrences."""
    if labels.is_unique:
        return labels
    names, counts = [str(label) for label in labels], Counter[str]()
    reserved = set(names)
    for index, name in enumerate(names):
        counts[name] += 1
        if counts[name] > 1:
            while f"{name}#{counts[name]}" in reserved:
                counts[name] += 1
            names[index] = f"{name}#{counts[name]}"
    return pd.Index(names)


def holds_date_objects(labels: pd.Index) -> bool:
    """Return whether every label is a `datetime.date`, for which pandas has no dtype."""
    return labels.inferred_type == "date" and all(type(label) is date for label in labels)


def is_positional(labels: pd.Index) -> bool:
    """Return whether the labels are 0, 1, 2, ..., which pandas assigns to unlabelled data."""
    return labels.dtype.kind in "iu" and labels.equals(pd.RangeIndex(len(labels)))


def quote_label(labels: pd.Index, index: Any) -> str:
    return repr(labels[[index]].tolist()[0])


def order_levels(labels: pd.Index, reference: pd.Index) -> pd.Index:
    """Put the levels of a MultiIndex in the order that they have in `reference`, by name."""
    expected = reference.names if reference.nlevels > 1 else reference.name
    if labels.nlevels == 1 or not isinstance(expected, list | tuple):
        return labels
    names, expected = list(map(str, labels.names)), list(map(str, expected))
    if len(set(names)) < len(names) or sorted(names) != sorted(expected):
        return labels
    return labels.reorder_levels([names.index(name) for name in expected])


def make_comparable(labels: pd.Index, reference: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Return the user's `labels` and the normalized `reference` in a common form.

    If only one holds text, both are compared as text: AnnData converts its labels to text.
    """
    labels = normalize_labels(order_levels(labels, reference))
    if (labels.inferred_type == "string") != (reference.inferred_type == "string"):
        return labels.map(str), reference.map(str)
    return labels, reference


def is_permutation(labels: pd.Index, reference: pd.Index) -> bool:
    """Return whether the two hold the same labels in different orders."""
    if len(labels) != len(reference) or labels.equals(reference):
        return False
    return bool(labels.isin(reference).all() and reference.isin(labels).all())


def find_label_order(
    name: str, labels: pd.Index, reference: pd.Index, axis: str = "row"
) -> Index | None:
    """Return the indices that put argument `name` in the order of X, or None if it is so already.

    Raises
    ------
    ValueError
        If `labels` and X's normalized `reference` labels do not determine one order.
    """
    has_default = is_positional(labels) or is_positional(reference)
    can_select_subset = len(labels) > len(reference) and not is_positional(reference)
    labels, reference = make_comparable(labels, reference)
    if labels.equals(reference):
        return None
    remedy = f"Put both in one order, or pass numpy.asarray({name}) to match them by position."
    if has_default and is_permutation(labels, reference):
        # A default index may be the original labels, or may have replaced them.
        raise ValueError(f"{name} and X have the same {axis} labels in different orders. {remedy}")
    if has_default and not can_select_subset:
        return None
    if not labels.is_unique:
        raise ValueError(
            f"{name} and X have {axis} labels in different orders, and {name} repeats the label "
            f"{quote_label(labels, labels.duplicated().argmax())}. {remedy}"
        )
    order = labels.get_indexer(reference)
    if order.min() < 0:
        raise ValueError(
            f"{name} has no entry for X's {axis} {quote_label(reference, order.argmin())}, so the "
            f"two cannot be aligned by label. {remedy}"
        )
    return order
