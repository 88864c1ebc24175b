"""Adapters that give every kind of container a shape, labels and a way to load its values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import issparse

from bayesmanifold.data.dataset import ViewLayout
from bayesmanifold.data.frames import convert_frame

#: Above this many rows a GPLVM is fitted in minibatches, and a memory-mapped array is not copied.
MAX_IN_MEMORY_ROWS = 100_000
MAX_LOADED_BYTES = 2e9


def _return_values(values: Any) -> Any:
    return values


@dataclass(frozen=True, eq=False)
class Container:
    """What is known about the user's data before any value is read.

    Attributes
    ----------
    shape
        A row count that is not known yet is 0.
    load
        Returns a pandas DataFrame or an array-like, without a size check.
    row_labels, feature_labels
        The container's own, or None.
    is_lazy
        Whether `load` allocates the dense matrix, which is then subject to a size limit.
    blocks
        The Dask or memory-mapped array, if the rows can be read in blocks instead.
    wrap
        Gives an array of the same shape the container's type and labels.
    """

    shape: tuple[int, ...]
    load: Callable[[], Any]
    row_labels: pd.Index | None = None
    feature_labels: pd.Index | None = None
    is_lazy: bool = False
    blocks: Any = None
    wrap: Callable[[Any], Any] = _return_values
    views: ViewLayout | None = None

    def check_loaded_size(self) -> None:
        if self.is_lazy and (size := 8 * prod(self.shape)) > MAX_LOADED_BYTES:
            raise ValueError(
                f"X of shape {self.shape} must be loaded as a dense array, and {size / 1e9:.1f} GB "
                f"is past the limit of {MAX_LOADED_BYTES / 1e9:.0f} GB. Pass fewer rows, or load "
                "it into a NumPy array yourself. By MAP, PPCA and GPLVM read a Dask or "
                "memory-mapped array in blocks."
            )


type ShapeCheck = Callable[[Container], None]


def open_container(X: Any, check_shape: ShapeCheck | None = None) -> Container:
    """Inspect X, and call `check_shape` before any of a lazy container's values are read.

    A container whose rows must be counted is checked twice: before and after the count.
    """
    check_shape = check_shape or _return_values
    container = _adapt(X, check_shape)
    if len(container.shape) > 1:
        check_shape(container)
    return container


def is_dask_array(X: Any) -> bool:
    return hasattr(X, "numblocks") and hasattr(X, "to_delayed")


def _adapt(X: Any, check_shape: ShapeCheck) -> Container:
    if isinstance(X, Container):
        return X
    if isinstance(X, pd.DataFrame):
        wrap = partial(pd.DataFrame, index=X.index, columns=X.columns)
        return Container(X.shape, lambda: X, X.index, X.columns, wrap=wrap)
    if isinstance(X, np.ndarray | list | tuple):
        return _adapt_array(X)
    if isinstance(X, xr.DataArray | xr.Dataset):
        return _adapt_xarray(X, check_shape)
    if hasattr(X, "obs_names") and hasattr(X, "var_names"):
        return _adapt_anndata(X, check_shape)
    if is_dask_array(X):
        return _adapt_dask_array(X, check_shape)
    if isinstance(X, Mapping) and not issparse(X):
        raise ValueError(
            "X is a dict. Pass pandas.DataFrame(X) if it holds columns; several views need "
            "MultiViewGPLVM."
        )
    if hasattr(X, "npartitions") and hasattr(X, "columns"):  # a Dask DataFrame
        return _adapt_lazy_frame(len(X.columns), X.__len__, X.compute, check_shape)
    if isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame):
        return _adapt_frame(frame)
    if isinstance(frame, nw.LazyFrame):
        return _adapt_lazy_frame(
            len(frame.collect_schema()),
            lambda: frame.select(nw.len()).collect().item(),
            lambda: frame.collect().to_native(),
            check_shape,
        )
    if hasattr(X, "shape"):
        return Container(tuple(X.shape), partial(_densify, X), is_lazy=True)
    return _adapt_array(np.asarray(X))


def _densify(matrix: Any) -> Any:
    matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
    return matrix.toarray() if issparse(matrix) else matrix


def _adapt_array(X: Any) -> Container:
    if isinstance(X, np.memmap):
        blocks = X if X.ndim == 2 and len(X) > MAX_IN_MEMORY_ROWS else None
        return Container(X.shape, lambda: X, is_lazy=True, blocks=blocks)
    is_list = isinstance(X, list | tuple)
    if is_list and X and np.ndim(X[0]) > 1 and len(shapes := set(map(np.shape, X))) > 1:
        raise ValueError(f"The images must share one shape; got {sorted(shapes)[:2]}.")
    array = np.asarray(X) if is_list else np.ma.getdata(X, subok=False)
    if array.dtype.names:
        raise ValueError("X is a record array. Pass pandas.DataFrame(X) instead.")
    if array.ndim == 2 and array.dtype.kind in "OSUTmM":
        array = convert_frame(pd.DataFrame(np.asarray(X, dtype=object if is_list else None)))
    if np.ma.isMaskedArray(X) or (is_list and any(map(np.ma.is_masked, X))):
        array = np.where(np.ma.getmaskarray(np.ma.asarray(X)), np.nan, array)
    return Container(array.shape, lambda: array)


def _adapt_dask_array(X: Any, check_shape: ShapeCheck) -> Container:
    array = X.map_blocks(_densify, meta=np.empty((0,) * X.ndim, X.dtype))

    def describe(array: Any) -> Container:
        shape = tuple(0 if np.isnan(size) else size for size in array.shape)
        return Container(shape, array.compute, is_lazy=True, blocks=array if X.ndim == 2 else None)

    if np.isnan(array.size):
        check_shape(describe(array))
        array.compute_chunk_sizes()
    if array.ndim == 2 and array.numblocks[1] > 1:
        array = array.rechunk({0: "auto", 1: -1})
    return describe(array)


def _adapt_xarray(X: xr.DataArray | xr.Dataset, check_shape: ShapeCheck) -> Container:
    if isinstance(X, xr.Dataset):
        raise ValueError(
            "X is an xarray.Dataset. Select one DataArray, or stack its variables with "
            "X.to_dataarray().T."
        )
    # xarray has no public test for a variable that is still in its file.
    if X.chunks or X.variable._in_memory:
        container = _adapt(X.data, check_shape)
    else:
        container = Container(X.shape, X.to_numpy, is_lazy=True)
    row_labels, *feature_labels = (X.indexes.get(dim) for dim in X.dims)
    if X.ndim != 2:
        return replace(container, row_labels=row_labels)
    wrap = partial(xr.DataArray, coords=X.coords, dims=X.dims, name=X.name)
    return replace(container, row_labels=row_labels, feature_labels=feature_labels[0], wrap=wrap)


def _adapt_anndata(X: Any, check_shape: ShapeCheck) -> Container:
    if X.isbacked:
        # For a view of a backed object, the attribute access itself reads the file.
        container = Container(X.shape, lambda: _densify(X.X), is_lazy=True)
    elif X.X is None:
        raise ValueError("The AnnData has no X. Pass one of its layers, as adata.to_df(layer).")
    else:
        container = _adapt(X.X, check_shape)

    def wrap(values: Any) -> Any:
        return values if is_dask_array(values) else pd.DataFrame(values, X.obs_names, X.var_names)

    return replace(container, row_labels=X.obs_names, feature_labels=X.var_names, wrap=wrap)


def _adapt_lazy_frame(
    column_count: int,
    count_rows: Callable[[], int],
    collect: Callable[[], Any],
    check_shape: ShapeCheck,
) -> Container:
    """The row labels are known only once the frame is collected, so the size is checked here."""
    check_shape(container := Container((0, column_count), collect, is_lazy=True))
    check_shape(container := replace(container, shape=(count_rows(), column_count)))
    container.check_loaded_size()
    return _adapt(collect(), check_shape)


def _adapt_frame(frame: nw.DataFrame[Any]) -> Container:
    """Adapt any eager data frame that narwhals supports."""
    native = frame.to_native()
    if frame.implementation.is_polars():
        # polars' own conversion needs pyarrow.
        converted = pd.DataFrame(
            {column.name: column.to_numpy() for column in frame.iter_columns()}
        )
    else:
        converted = frame.to_pandas()
    # An Arrow table that was made from a pandas DataFrame records that one's index.
    has_index = not converted.index.equals(pd.RangeIndex(len(converted)))

    def wrap(values: Any) -> Any:
        if has_index:
            return type(native).from_pandas(
                pd.DataFrame(values, converted.index, converted.columns)
            )
        return nw.from_numpy(values, frame.columns, backend=frame.implementation).to_native()

    row_labels = converted.index if has_index else None
    return Container(converted.shape, lambda: converted, row_labels, converted.columns, wrap=wrap)
