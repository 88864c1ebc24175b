"""Load a container's values into a `Dataset`."""

from math import prod
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.spectrum import compute_scatter_matrix, should_use_scatter
from bayesmanifold.data import validation
from bayesmanifold.data.containers import Container, open_container
from bayesmanifold.data.dataset import Dataset
from bayesmanifold.data.frames import convert_frame
from bayesmanifold.data.labels import normalize_labels


def read_dataset(X: Any, *, allow_images: bool = False) -> Dataset:
    """Copy any container's values. Text and infinities raise ValueError.

    With `allow_images`, an array of shape (N, H, W) or (N, H, W, channels) gives flattened rows.
    """
    return _load(open_container(X), allow_images, compute_scatter=False)[0]


def read_training_dataset(
    X: Any, *, allow_images: bool = False, compute_scatter: bool = False
) -> Dataset:
    """Read X as `read_dataset` does, and check that a model can be fitted to it.

    `compute_scatter` takes a tall, complete matrix's mean and scatter during the copy, since
    memory traffic is much of pPCA's cost.
    """
    dataset, dtypes = _load(open_container(X), allow_images, compute_scatter)
    validation.check_trainable(dataset)
    validation.check_identifier_columns(dataset, dtypes)
    return dataset


def get_labels(container: Container, shape: tuple[int, ...]) -> tuple[pd.Index, ...]:
    """Return the normalized row and feature labels."""
    pairs = zip((container.row_labels, container.feature_labels), shape, strict=True)
    return tuple(
        pd.RangeIndex(size) if labels is None else normalize_labels(labels)
        for labels, size in pairs
    )


def _load(container: Container, allow_images: bool, compute_scatter: bool) -> tuple[Dataset, list]:
    """Return the dataset, and the source's dtype: one for each column, or one for all."""
    container.check_loaded_size()
    source, image_shape = container.load(), None
    if isinstance(source, pd.DataFrame):
        dtypes, source = list(source.dtypes), convert_frame(source)
    else:
        source = open_container(np.asanyarray(source)).load()
        dtypes = [source.dtype]
    if allow_images and source.ndim > 2:
        if source.ndim > 4:
            raise ValueError(
                f"Images must be (N, H, W) or (N, H, W, channels); got {source.shape}."
            )
        image_shape = source.shape[1:]
        source = source.reshape(len(source), prod(image_shape))
    values, summary = _copy_values(source, compute_scatter)
    row_labels, feature_labels = get_labels(container, values.shape)
    dataset = Dataset(
        values,
        row_labels,
        feature_labels,
        is_complete=summary is not None or bool(np.isfinite(values).all()),
        has_row_labels=container.row_labels is not None,
        scatter=summary,
        image_shape=image_shape,
        views=container.views,
    )
    validation.check_finite(dataset)
    return dataset, dtypes


def _copy_values(source: Any, compute_scatter: bool) -> tuple[Array, tuple[Array, Array] | None]:
    # The other dtypes are converted during the copy.
    dtype = np.float64 if compute_scatter else [np.float64, np.float32, np.uint8]
    source = check_array(source, dtype=dtype, ensure_all_finite=False, input_name="X")
    values = np.empty(source.shape)
    if not (compute_scatter and should_use_scatter(*source.shape)):
        values[:] = source
        return values, None
    with np.errstate(invalid="ignore", over="ignore"):
        summary = compute_scatter_matrix(source, copy=values)
    return values, summary if np.isfinite(summary[1]).all() else None
