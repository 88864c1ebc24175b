"""The sufficient statistics of pPCA for a data matrix that is read in blocks."""

from functools import partial

import numpy as np

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.data import OutOfCoreDataset
from bayesmanifold.data.out_of_core import sum_blocks
from bayesmanifold.linear.factor import Expectations, IncompleteRows


def standardize_columns(mean: Array, scales: Array, columns: Index | slice, values: Array) -> Array:
    standardized = values[:, columns] - mean[columns]
    standardized /= scales[columns]
    return standardized


class OutOfCoreRows:
    """The methods of `IncompleteRows` as reductions over blocks.

    The rows are centered, divided by `scales`, and restricted to `columns`.
    """

    def __init__(
        self, dataset: OutOfCoreDataset, scales: Array, columns: Index | slice = slice(None)
    ) -> None:
        self.values, self.observed_counts = dataset.values, dataset.observed_counts[columns]
        self.standardize = partial(standardize_columns, dataset.mean, scales, columns)
        self.shape = dataset.shape[0], len(self.observed_counts)
        self.entry_count = float(self.observed_counts.sum())
        self.sum_of_squares = float(
            self.observed_counts @ (dataset.column_sd / scales)[columns] ** 2
        )

    def sum_products(self) -> tuple[Array, ...]:
        standardize = self.standardize  # A task must not capture `self.values`.

        def sum_block(block: Array) -> tuple[Array, Array]:
            block = standardize(block)
            if np.isnan(block).any():
                return IncompleteRows(block).sum_products()
            return block.T @ block, np.asarray(len(block))

        return sum_blocks(sum_block, self.values)

    def compute_expectations(self, loadings: Array, mu: Array, variance: Array) -> Expectations:
        standardize = self.standardize

        def sum_block(block: Array) -> Expectations:
            return IncompleteRows(standardize(block)).compute_expectations(loadings, mu, variance)

        return Expectations(*sum_blocks(sum_block, self.values))
