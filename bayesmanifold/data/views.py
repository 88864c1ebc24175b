"""Several data matrices of the same rows, as one container."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import issparse
from scipy.sparse.csgraph import connected_components

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data.containers import Container, ShapeCheck, open_container
from bayesmanifold.data.dataset import Dataset, ViewLayout
from bayesmanifold.data.labels import is_positional, make_comparable, normalize_labels, order_levels
from bayesmanifold.data.reading import get_labels, read_dataset, read_training_dataset
from bayesmanifold.data.validation import check_features


def get_container_type(X: Any) -> Literal["dict", "list", "table"]:
    if isinstance(X, Mapping) and not issparse(X) and not isinstance(X, xr.Dataset):
        return "dict"
    is_list = isinstance(X, list | tuple) and any(_count_axes(view) == 2 for view in X[:100])
    return "list" if is_list else "table"


def open_training_views(X: Any, check_shape: ShapeCheck | None = None) -> Container:
    """Join a list or dict of views side by side."""
    views = dict(X) if isinstance(X, Mapping) else dict(enumerate(X))
    names = normalize_labels(pd.Index(list(views)))
    if len(names) < 2 or not names.is_unique:
        raise ValueError(f"X needs two or more views, with distinct names; got {names.tolist()}.")
    if absent := [name for name, view in views.items() if view is None]:
        raise ValueError(f"View {absent[0]!r} is None. A fit needs some rows of each view.")
    containers = [
        _call_in_view(name, _open_view, view, check_shape) for name, view in views.items()
    ]
    feature_labels = [get_labels(container, container.shape)[1] for container in containers]
    layout = ViewLayout(names, feature_labels, get_container_type(X))
    joined = _join_views(dict(enumerate(containers)), layout, read_training_dataset)
    if not all(map(is_positional, feature_labels)):
        pairs = zip(names, feature_labels, strict=True)
        labels = pd.Index(
            [f"{name}: {label}" for name, view_labels in pairs for label in view_labels]
        )
        joined = replace(joined, feature_labels=labels)
    return open_container(joined, check_shape)


def open_new_views(X: Any, layout: ViewLayout) -> Container:
    """Join views in a fit's order. A view that is None, or absent from a dict, is missing."""
    layout = replace(layout, container_type=get_container_type(X))
    if layout.container_type == "list":
        if len(X) != len(layout.names):
            raise ValueError(
                f"X has {len(X)} views, but the fit had {len(layout.names)}. "
                "Pass None for a view that is missing."
            )
        X = dict(zip(layout.names.tolist(), X, strict=True))
    if not (views := {name: view for name, view in X.items() if view is not None}):
        raise ValueError("X holds no view.")
    names, known = make_comparable(pd.Index(list(views)), layout.names)
    containers = {}
    for index, (name, view) in zip(known.get_indexer(names), views.items(), strict=True):
        if index < 0:
            raise ValueError(f"The fit has no view {name!r}, only {layout.names.tolist()}.")
        containers[index] = container = _call_in_view(name, _open_view, view)
        expected = layout.feature_labels[index]
        check_features(container.shape[1], container.feature_labels, expected, f"view {name!r}")
    return _join_views(dict(sorted(containers.items())), layout, read_dataset)


def attach_view_sizes(dataset: Dataset, view_sizes: Any) -> Dataset:
    """Divide one matrix into views of `view_sizes` columns, or check joined views against them."""
    if dataset.views:
        if view_sizes is not None and list(view_sizes) != dataset.views.sizes:
            raise ValueError(
                f"view_sizes is {view_sizes}, but the views have {dataset.views.sizes} columns."
            )
        return dataset
    feature_count = dataset.shape[1]
    sizes = np.array([feature_count] if view_sizes is None else view_sizes)
    if (
        sizes.ndim != 1
        or sizes.dtype.kind != "i"
        or sizes.min() < 1
        or sizes.sum() != feature_count
    ):
        raise ValueError(
            f"view_sizes must be positive integers that add up to X's {feature_count} columns; "
            f"got {sizes.tolist()}."
        )
    layout = ViewLayout(pd.RangeIndex(len(sizes)), list(map(pd.RangeIndex, sizes)), "table")
    for index, columns in enumerate(layout.column_slices):
        _call_in_view(index, read_training_dataset, dataset.values[:, columns])
    if not is_positional(dataset.feature_labels):
        labels = [dataset.feature_labels[columns] for columns in layout.column_slices]
        layout = replace(layout, feature_labels=labels)
    return replace(dataset, views=layout)


def _count_axes(view: Any) -> int:
    """`numpy.ndim` would read a lazy container."""
    if hasattr(view, "columns") or hasattr(view, "collect_schema"):
        return 2
    return len(view.shape) if hasattr(view, "shape") else np.ndim(view)


def _open_view(view: Any, check_shape: ShapeCheck | None = None) -> Container:
    if isinstance(view, xr.DataArray) and view.ndim == 1:
        view = view.to_series()
    if _count_axes(view) == 1:
        view = view.to_frame() if hasattr(view, "to_frame") else np.ma.asarray(view)[:, None]
    container = open_container(view, check_shape)
    if len(container.shape) != 2:
        raise ValueError(f"A view must have one or two axes; got shape {container.shape}.")
    return container


def _call_in_view[T](name: Any, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except ValueError as error:
        raise ValueError(f"In view {name!r}: {error}") from error


def _join_views(
    containers: dict[int, Container], layout: ViewLayout, read: Callable[[Container], Dataset]
) -> Container:
    row_labels, row_indices = _match_rows(list(containers.values()))
    row_count = len(row_indices[0] if row_labels is None else row_labels)
    shape = row_count, sum(layout.sizes)

    def load() -> Array:
        values = np.full(shape, np.nan)
        for (index, container), rows in zip(containers.items(), row_indices, strict=True):
            dataset = _call_in_view(layout.names.tolist()[index], read, container)
            values[rows, layout.column_slices[index]] = dataset.values
        return values

    is_lazy = any(container.is_lazy for container in containers.values())
    wrap = partial(layout.split_values, row_labels=row_labels)
    return Container(shape, load, row_labels, is_lazy=is_lazy, wrap=wrap, views=layout)


def _match_rows(containers: list[Container]) -> tuple[pd.Index | None, list[Any]]:
    """Return the joint row labels, if a view has any, and each view's rows among them."""
    labels = [view.row_labels for view in containers if view.row_labels is not None]
    labels = [order_levels(index, labels[0]) for index in labels]
    if len({index.inferred_type == "string" for index in labels}) > 1:
        comparable = [index.map(str) for index in labels]
    else:
        comparable = labels
    if all(map(is_positional, labels)) or all(index.equals(comparable[0]) for index in comparable):
        if len(set(row_counts := [view.shape[0] for view in containers])) > 1:
            raise ValueError(
                f"The views have {row_counts} rows. Give a row that lacks a view NaN there, or "
                "pass DataFrames whose indexes name the rows."
            )
        return labels[0] if labels else None, [pd.RangeIndex(row_counts[0])] * len(containers)
    if len(labels) < len(containers) or not all(index.is_unique for index in labels):
        raise ValueError(
            "The views' row labels differ, so rows are matched by label. That needs every view to "
            "have row labels, none of them repeated."
        )
    if not any(a.isin(b).any() for a in comparable for b in comparable if a is not b):
        raise ValueError("The views' indexes share no label, so their rows cannot be matched.")
    joint = reduce(lambda left, right: left.union(right, sort=False), comparable)
    return joint, [joint.get_indexer(index) for index in comparable]


def check_views_connected(dataset: Dataset) -> None:
    """Raise ValueError unless a chain of common rows leads from each view to every other."""
    if (layout := dataset.views) is None or dataset.is_complete:
        return
    has_row = np.array(
        [~np.isnan(dataset.values[:, part]).all(axis=1) for part in layout.column_slices]
    )
    count, groups = connected_components(has_row @ has_row.T)
    if count > 1:
        raise ValueError(
            f"The views {layout.names[groups > 0].tolist()} share no row with "
            f"{layout.names[groups == 0].tolist()}, so the data cannot relate them. Check "
            "their row labels, or fit them separately."
        )
