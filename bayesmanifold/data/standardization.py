"""Give a dataset columns of zero mean and unit variance."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data.containers import is_dask_array
from bayesmanifold.data.dataset import Dataset
from bayesmanifold.data.out_of_core import OutOfCoreDataset
from bayesmanifold.data.scaling import Scaling

# Variation below this fraction of a column's mean is rounding error.
_MIN_RELATIVE_SD = 4 * np.finfo(float).eps


def estimate_scaling(dataset: Dataset) -> Scaling:
    """Use the observed entries, under any `sample_weight`. A constant column has scale 1."""
    center, sd = dataset.mean, dataset.column_sd
    if dataset.sample_weight is not None:
        center, sd = _compute_weighted_moments(dataset.values, dataset.sample_weight)
    return Scaling(center, np.where(sd > _MIN_RELATIVE_SD * np.abs(center), sd, 1.0))


def _compute_weighted_moments(values: Array, row_weights: Array) -> tuple[Array, Array]:
    weights = ~np.isnan(values) * (row_weights / row_weights.max())[:, None]
    # Differences from an entry of positive weight keep a constant column exact.
    offset = np.nan_to_num(values[weights.argmax(axis=0), np.arange(values.shape[1])])
    weights /= np.maximum(weights.sum(axis=0), np.finfo(float).tiny)
    differences = np.where(weights > 0, values - offset, 0.0)
    shift = np.sum(weights * differences, axis=0)
    return offset + shift, np.sqrt(np.sum(weights * (differences - shift) ** 2, axis=0))


def standardize_dataset(dataset: Dataset, scaling: Scaling | None) -> Dataset:
    """Return the dataset in the model's units. Values that are out of core stay there."""
    if scaling is None:
        return dataset
    standardize, scale = scaling.standardize_values, scaling.scale
    if isinstance(dataset, OutOfCoreDataset):
        values: Any = dataset.values
        values = standardize(values) if is_dask_array(values) else _LazyRows(values, scaling)
        moments = standardize(dataset.mean), dataset.column_sd / scale
        return replace(dataset, values=values, moments=moments, scaling=scaling)
    scatter, origin = dataset.scatter, dataset.origin
    return replace(
        dataset,
        values=standardize(dataset.values),
        scatter=scatter and (standardize(scatter[0]), scatter[1] / scale / scale[:, None]),
        origin=None if origin is None else standardize(origin),
        scaling=scaling,
    )


def compute_log_jacobian(dataset: Dataset) -> float:
    """Return what the log-likelihood of a dataset's values gains in the user's units."""
    if (scaling := dataset.scaling) is None:
        return 0.0
    if isinstance(dataset, OutOfCoreDataset):
        return -float(dataset.observed_counts @ np.log(scaling.scale))
    terms, weights = scaling.compute_log_jacobians(dataset.values), dataset.sample_weight
    return float(terms.sum() if weights is None else weights @ terms)


@dataclass(frozen=True, eq=False)
class _LazyRows:
    """A memory-mapped array whose rows are standardized as they are read."""

    values: Array
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: Any) -> Array:
        return self.scaling.standardize_values(np.asarray(self.values[rows]))
