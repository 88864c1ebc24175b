"""The rows that have latent coordinates of their own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
from pymc.distributions.transforms import Transform
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Array, Index, Mask
from bayesmanifold.data import Dataset
from bayesmanifold.data.duplicates import label_duplicate_rows
from bayesmanifold.priors.declarations import add_variable
from bayesmanifold.priors.distributions import Prior
from bayesmanifold.priors.penalties import Penalty

ROW_DIMS = ("row", "component")


def label_copies(dataset: Dataset, min_count: int, labels: Index | None) -> tuple[Index, bool]:
    """Label the groups of copies, and return whether any group has unequal rows.

    Near-duplicates are those of `labels`, if given. They stay distinct if merging them would leave
    fewer than `min_count` groups.
    """
    index, inverse = dataset.find_distinct_rows()
    groups = label_duplicate_rows(dataset.values[index]) if labels is None else labels[index]
    has_near_duplicates = min_count <= len(np.unique(groups)) < len(index)
    return groups[inverse] if has_near_duplicates else inverse, has_near_duplicates


@dataclass(frozen=True, eq=False)
class LatentRows:
    """A dataset's distinct rows. Duplicates would be fitted exactly, and drive the noise to zero.

    Near-duplicates would drive it to their own difference, so each group counts as its mean.

    Attributes
    ----------
    index, inverse
        The first occurrence of each distinct row, and the distinct row that each row is.
    is_ignored
        For each distinct row, whether the likelihood treats its values as missing.
    is_merged
        Whether the per-row free variables have fewer entries than `idata_` has rows.
    is_point_estimate
        Whether the coordinates are optimized, rather than sampled or given a distribution.
    has_free_coordinates
        Whether a row with no observed entry can follow its prior.
    has_unit_scale
        Whether MAP constrains the coordinates to unit variance.
    origin, unit
        The center and scale of the latent space: scalars, or one for each component.
    near_duplicate_labels
        Each row's group of copies, whatever its side inputs, if any group has unequal rows.
    """

    dataset: Dataset
    n_components: int
    index: Index
    inverse: Index
    is_ignored: Mask
    is_merged: bool
    is_map: bool
    is_point_estimate: bool
    has_free_coordinates: bool = True
    has_unit_scale: bool = False
    origin: Array | float = 0.0
    unit: Array | float = 1.0
    near_duplicate_labels: Index | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.n_components

    @cached_property
    def is_missing(self) -> Mask:
        """For each distinct row, whether the likelihood sees none of its features."""
        return self.dataset.is_fully_missing[self.index] | self.is_ignored

    @property
    def is_unobserved(self) -> Mask:
        """For each distinct row, whether it has neither features nor a class label."""
        return self.is_missing & (self.dataset.class_labels is None)

    @cached_property
    def _max_deviation(self) -> float:
        """The largest difference of an entry from its first copy's; 0 without near-duplicates."""
        if self.near_duplicate_labels is None:
            return 0.0
        values = self.dataset.values
        return float(np.nanmax(np.abs(values - values[self.index[self.inverse]])))

    def select(self, values: Array) -> Array:
        """Return the distinct rows of features, as the likelihood sees them."""
        if len(self.index) < len(self.inverse):
            first = values[self.index]
            if not np.allclose(first[self.inverse], values, 0, self._max_deviation, equal_nan=True):
                raise ValueError(
                    "This model merges rows that were duplicates in its fit, but the new observed "
                    "values differ between them. Build a model for the new data."
                )
            if self._max_deviation:
                first = first + self.average(values - first[self.inverse])
            values = first
        return np.where(self.is_ignored[:, None], np.nan, values)

    def average(self, values: Array) -> Array:
        """Return the mean of `values` over each distinct row's duplicates."""
        return pd.DataFrame(values).groupby(self.inverse).mean().to_numpy()

    def expand(self, values: Array) -> Array:
        """Repeat the second-to-last axis, so that it has an entry for each of the user's rows."""
        return values[..., self.inverse, :]

    def add_variable(
        self, name: str, prior: Prior, transform: Transform | None, penalty: Penalty | None
    ) -> TensorVariable:
        if not self.is_merged:
            return add_variable(name, prior, ROW_DIMS, transform, penalty)
        dims = "distinct_row", "component"
        variable = add_variable(DISTINCT_NAMES[name], prior, dims, transform, penalty)
        return self.add_deterministic(name, variable)

    def add_deterministic(self, name: str, values: TensorVariable) -> TensorVariable:
        """Name the values of all rows, and return the distinct ones through that variable.

        An intervention on it by `pm.do` then reaches the likelihood.
        """
        if not self.is_merged:
            return pm.Deterministic(name, values, dims=ROW_DIMS)
        return pm.Deterministic(name, values[self.inverse], dims=ROW_DIMS)[self.index]
