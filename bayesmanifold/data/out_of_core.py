"""Data matrices that stay in a memory-mapped file or on Dask, and are read in blocks of rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayesmanifold.backend.linalg import Array, Index, split_rows
from bayesmanifold.backend.slices import make_slices
from bayesmanifold.data.containers import Container, is_dask_array, open_container
from bayesmanifold.data.dataset import Dataset
from bayesmanifold.data.reading import get_labels, read_dataset
from bayesmanifold.data.validation import check_identifier_columns, check_variation

# The user's memory-mapped or Dask array. Dask arrays have no usable annotations.
type BlockArray = Any

_BLOCK_ENTRIES = 1 << 20


@dataclass(frozen=True, eq=False, kw_only=True)
class OutOfCoreDataset(Dataset):
    """`values` is the user's own array, of any real dtype. One pass has computed its moments."""

    observed_counts: Array
    moments: tuple[Array, Array]

    @property
    def mean(self) -> Array:
        return self.moments[0]

    @property
    def column_sd(self) -> Array:
        return self.moments[1]

    @property
    def observed_fraction(self) -> float:
        return float(self.observed_counts.mean() / self.shape[0])

    def read_rows(self, index: Index) -> Array:
        return read_dataset(self.values[index]).values


def read_out_of_core_dataset(container: Container) -> OutOfCoreDataset:
    """Check a container that has `blocks`, as `read_training_dataset` would."""
    values = container.blocks
    row_labels, feature_labels = get_labels(container, values.shape)
    offset = np.nan_to_num(np.fmax.reduce(_read_block(values[:100], 0, feature_labels)))
    counts, sums, squares = sum_blocks(partial(_sum_moments, offset), values, feature_labels)
    shift = sums / np.maximum(counts, 1)
    sd = np.sqrt(np.maximum(squares / np.maximum(counts, 1) - shift**2, 0))
    check_variation(len(row_labels), feature_labels, counts == 0, float(sd.max()))
    dataset = OutOfCoreDataset(
        values,
        row_labels,
        feature_labels,
        is_complete=bool(counts.min() == len(row_labels)),
        has_row_labels=container.row_labels is not None,
        observed_counts=counts,
        moments=(offset + shift, sd),
    )
    check_identifier_columns(dataset, [values.dtype])
    return dataset


def _sum_moments(offset: Array, block: Array) -> tuple[Array, ...]:
    observed_mask = ~np.isnan(block)
    shifted = np.where(observed_mask, block - offset, 0)
    return observed_mask.sum(axis=0), shifted.sum(axis=0), np.einsum("nd,nd->d", shifted, shifted)


def iterate_blocks(
    values: BlockArray, features: pd.Index | None = None
) -> Iterator[tuple[slice, Array]]:
    """Yield validated blocks of rows in order, in this process. Errors name the `features`."""
    if is_dask_array(values):
        array = _map_dask_blocks(np.asarray, values, features)
        for rows, block in zip(make_slices(array.chunks[0]), array.to_delayed().flat, strict=True):
            yield rows, block.compute()
        return
    for rows in split_rows(len(values), values.shape[1], _BLOCK_ENTRIES):
        yield rows, _read_block(values[rows], rows.start, features)


def sum_blocks(
    function: Callable[[Array], tuple[Array, ...]],
    values: BlockArray,
    features: pd.Index | None = None,
) -> tuple[Array, ...]:
    """Sum the tuples that `function` returns for each block of rows."""
    if not is_dask_array(values):
        return sum_tuples(function(block) for _, block in iterate_blocks(values, features))
    from dask.array import reduction

    total = reduction(
        _map_dask_blocks(function, values, features),
        chunk=lambda term, **_: term,
        aggregate=lambda terms, **_: sum_tuples(terms),
        axis=0,
        keepdims=True,
        dtype=object,
        concatenate=False,
        meta=np.empty((0, 0)),
    )
    return total.to_delayed().item().compute()


def sum_tuples(terms: Iterable[tuple[Array, ...]]) -> tuple[Array, ...]:
    return reduce(lambda left, right: tuple(map(add, left, right, strict=True)), terms)


def transform_blocks(
    function: Callable[[Array], Array], values: BlockArray, column_count: int
) -> BlockArray:
    """Stack what `function` returns for each block of rows. A Dask array gives a lazy result."""
    if not is_dask_array(values):
        return np.concatenate([function(block) for _, block in iterate_blocks(values)])
    return _map_dask_blocks(function, values, None, column_count)


def _read_block(block: NDArray, first_row: int, features: pd.Index | None) -> Array:
    rows = pd.RangeIndex(first_row, first_row + len(block))
    container = replace(open_container(block), row_labels=rows, feature_labels=features)
    return read_dataset(container).values


def _map_dask_blocks(
    function: Callable[[Array], object],
    values: BlockArray,
    features: pd.Index | None,
    column_count: int | None = None,
) -> BlockArray:
    """Apply `function` lazily to each nonempty block, after validating it."""

    def process_block(block: NDArray, block_id: tuple[int, int]) -> object:
        return function(_read_block(block, slices[block_id[0]].start, features))

    sizes = tuple(size for size in values.chunks[0] if size)
    slices, chunks = make_slices(sizes), (sizes, (column_count or values.shape[1],))
    # Without a name Dask would hash the fitted model that `function` holds.
    return values.rechunk({0: sizes}).map_blocks(
        process_block, chunks=chunks, name=f"blocks-{uuid4().hex}", meta=np.empty((0, 0))
    )
