"""The validated input of a fit or a prediction."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Index, Mask
from bayesmanifold.backend.slices import make_slices
from bayesmanifold.data.classes import ClassLabels
from bayesmanifold.data.scaling import Scaling
from bayesmanifold.data.times import Times


@dataclass(frozen=True, eq=False)
class ViewLayout:
    """The names and feature labels of views that a data matrix holds side by side."""

    names: pd.Index
    feature_labels: list[pd.Index]
    container_type: Literal["dict", "list", "table"]

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.feature_labels))

    @property
    def column_slices(self) -> list[slice]:
        return make_slices(self.sizes)

    def split_values(self, values: Array, row_labels: pd.Index | None = None) -> Any:
        """Return the views in a `container_type`. With `row_labels`, each is a DataFrame."""
        if self.container_type == "table":
            return values
        views: list[Any] = [values[:, columns] for columns in self.column_slices]
        if row_labels is not None:
            views = [
                pd.DataFrame(v, row_labels, labels)
                for v, labels in zip(views, self.feature_labels, strict=True)
            ]
        if self.container_type == "list":
            return views
        return dict(zip(self.names.tolist(), views, strict=True))


@dataclass(frozen=True, eq=False)
class Dataset:
    """A private copy of a data matrix, with its labels and its side inputs in the same row order.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_features)
        NaN marks a missing value.
    row_labels, feature_labels
        In the form of `normalize_labels`; 0, 1, 2, ... if the container has none.
    has_row_labels
        Whether the container has row labels of its own.
    scatter
        The mean and the scatter matrix, if they were computed during the copy.
    row_prior
        The parameters of the prior on `latent` that have an entry for each row.
    initial_latent : ndarray of shape (n_rows,), (n_rows, n_components) or (n_chains, ...)
    origin : ndarray of shape (n_features,)
        The point near which a principal curve starts.
    training_index : ndarray of shape (n_rows,)
        In a prediction, the index of the training row that each row is, or -1 for a new row.
    scaling
        The map back to the user's units, if the values are standardized.
    """

    values: Array
    row_labels: pd.Index
    feature_labels: pd.Index
    is_complete: bool
    has_row_labels: bool = False
    scatter: tuple[Array, Array] | None = None
    image_shape: tuple[int, ...] | None = None
    views: ViewLayout | None = None
    class_labels: ClassLabels | None = None
    times: Times | None = None
    sample_weight: Array | None = None
    row_prior: dict[str, Array] | None = None
    initial_latent: Array | None = None
    origin: Array | None = None
    training_index: Index | None = None
    scaling: Scaling | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_labels), len(self.feature_labels)

    @cached_property
    def mean(self) -> Array:
        # Summing differences keeps a constant column exact at any offset.
        offset = np.nanmax(self.values, axis=0)
        return offset + np.nanmean(self.values - offset, axis=0)

    @cached_property
    def column_sd(self) -> Array:
        return np.sqrt(np.nanmean(self.center_values() ** 2, axis=0))

    @property
    def scale(self) -> float:
        """The root mean square of the columns' standard deviations."""
        return float(np.sqrt(np.mean(self.column_sd**2)))

    @cached_property
    def observed_fraction(self) -> float:
        return 1.0 if self.is_complete else 1 - float(np.isnan(self.values).mean())

    @cached_property
    def is_fully_missing(self) -> Mask:
        """For each row, whether it has no observed entry."""
        if self.is_complete:
            return np.zeros(self.shape[0], bool)
        return np.isnan(self.values).all(axis=1)

    def center_values(self) -> Array:
        return self.values - self.mean

    def restore_values(self, values: Array) -> Array:
        """Return a copy of points in this dataset's units, (..., n_features), in the user's."""
        return self.scaling.restore_values(values) if self.scaling else values.copy()

    def restore_lengths(self, lengths: Array) -> Array:
        """Return a copy of differences between points, (..., n_features), in the user's units."""
        return lengths * self.scaling.scale if self.scaling else lengths.copy()

    def read_rows(self, index: Index) -> Array:
        return self.values[index]

    def take_rows(self, index: Index) -> Dataset:
        """Return a copy of the rows at `index`, with their side inputs."""

        def take(array: Any) -> Any:
            return array[index] if np.shape(array)[:1] == self.shape[:1] else array

        prior, latent, values = self.row_prior, self.initial_latent, self.read_rows(index)
        return Dataset(
            values,
            self.row_labels[index],
            self.feature_labels,
            self.is_complete or not np.isnan(values).any(),
            self.has_row_labels,
            image_shape=self.image_shape,
            views=self.views,
            class_labels=self.class_labels and self.class_labels.take_rows(index),
            times=self.times and self.times.take_rows(index),
            sample_weight=take(self.sample_weight),
            row_prior=prior and {name: take(value) for name, value in prior.items()},
            initial_latent=latent[:, index]
            if latent is not None and latent.ndim == 3
            else take(latent),
            origin=self.origin,
            training_index=take(self.training_index),
            scaling=self.scaling,
        )

    def take_subsample(self, index: Index) -> Dataset:
        """Return rows to fit. A column that is missing in all of them gets its mean in one."""
        subset = self.take_rows(index)
        if subset.is_complete:
            return subset
        values = subset.values
        values[0] = np.where(np.isnan(values).all(axis=0), self.mean, values[0])
        return replace(subset, is_complete=not np.isnan(values).any())

    def find_distinct_rows(self, extra_columns: Array | None = None) -> tuple[Index, Index]:
        """Return the first index of each distinct row, and the inverse, as `numpy.unique` does.

        Rows that differ in `extra_columns` are distinct too.
        """
        rows = self.values if extra_columns is None else np.hstack([self.values, extra_columns])
        inverse = pd.factorize(np.array(encode_rows(rows), dtype=object))[0]
        return np.unique(inverse, return_index=True)[1], inverse


def encode_rows(values: Array) -> list[bytes]:
    """Return a key for each row. Equal rows get equal keys, whatever their NaN and zero signs."""
    return [row.tobytes() for row in np.nan_to_num(values, nan=np.inf) + 0.0]
