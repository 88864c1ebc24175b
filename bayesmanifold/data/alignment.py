"""Put a labelled argument in the order of the data matrix."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr

from bayesmanifold.data.dataset import Dataset
from bayesmanifold.data.labels import (
    find_label_order,
    is_permutation,
    make_comparable,
    normalize_labels,
)


def align_to_labels(name: str, argument: Any, reference: pd.Index | None, axis: str = "row") -> Any:
    """Reorder the first axis of `argument` as the `reference` labels. Without labels, keep it."""
    argument, labels = _split_labels(argument)
    if labels is None or reference is None:
        return argument
    order = find_label_order(name, labels, reference, axis)
    return argument if order is None else argument.iloc[order]


def align_rows(dataset: Dataset, **arguments: Any) -> list[Any]:
    """Return each argument in the order of the dataset's rows.

    Raises
    ------
    ValueError
        If the labels are ambiguous, or if X has none and two arguments are in different orders.
    """
    if dataset.has_row_labels:
        return [align_to_labels(*item, dataset.row_labels) for item in arguments.items()]
    pairs = {name: _split_labels(argument) for name, argument in arguments.items()}
    labelled = [(name, labels) for name, (_, labels) in pairs.items() if labels is not None]
    for name, labels in labelled[1:]:
        first_name, first_labels = labelled[0]
        if is_permutation(*make_comparable(labels, normalize_labels(first_labels))):
            raise ValueError(
                f"{first_name} and {name} have the same row labels in different orders, and X has "
                "no labels to align them with. Put both in the order of X's rows."
            )
    return [argument for argument, _ in pairs.values()]


def _split_labels(argument: Any) -> tuple[Any, pd.Index | None]:
    """Return the argument in a form that NumPy and pandas read, and its first axis's labels."""
    if isinstance(argument, xr.DataArray):
        if argument.ndim not in (1, 2) or argument.dims[0] not in argument.indexes:
            return argument.to_numpy(), None
        argument = argument.to_pandas()
    if isinstance(argument, pd.Series | pd.DataFrame):
        return argument, argument.index
    converted = nw.from_native(argument, allow_series=True, pass_through=True)
    if isinstance(converted, nw.DataFrame):
        if converted.shape[1] > 1:
            return converted.to_numpy(), None
        return pd.DataFrame(converted[:, 0].to_list()), None
    # Conversion through NumPy would drop a timezone.
    if isinstance(converted, nw.Series):
        return pd.Series(converted.to_list(), name=converted.name or None), None
    if hasattr(argument, "to_pylist"):
        return pd.Series(argument.to_pylist()), None
    return (np.asarray(argument) if hasattr(argument, "to_delayed") else argument), None
