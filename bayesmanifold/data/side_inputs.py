"""Attach the per-row arguments of a fit or a prediction to its `Dataset`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils import check_array

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data.alignment import align_rows, align_to_labels
from bayesmanifold.data.classes import read_class_labels
from bayesmanifold.data.dataset import Dataset
from bayesmanifold.data.labels import is_positional, make_comparable
from bayesmanifold.data.reading import read_dataset
from bayesmanifold.data.times import read_times

#: The variables whose first axis is the features.
_FEATURE_VARIABLES = ("mu", "loadings")


def attach_side_inputs(dataset: Dataset, settings: Mapping[str, Any], **arguments: Any) -> Dataset:
    """Return a training dataset with its side inputs, aligned and validated.

    Parameters
    ----------
    settings
        The estimator's parameters, of which `init`, `origin` and `priors` may refer to rows.
    **arguments
        Any of `y`, `times`, `sequences` and `sample_weight`. A `y` that is passed is required.
    """
    row_count, init = dataset.shape[0], settings.get("init")
    parameters = _get_prior(settings.get("priors"), "latent")[1]
    by_row = {
        name: value
        for name, value in parameters.items()
        # A vector with an entry for each component is always shorter than the rows.
        if np.ndim(value) and (len(value) >= row_count or (np.ndim(value) == 2 and len(value) > 1))
    }
    is_stack = isinstance(init, list | tuple) and len(init) > 0 and np.ndim(init[0]) == 2
    inits = {f"init[{i}]": values for i, values in enumerate(init)} if is_stack else {"init": init}  # type: ignore[arg-type]
    named = arguments | inits | {_name_parameter("latent", key): v for key, v in by_row.items()}
    aligned = dict(zip(named, align_rows(dataset, **named), strict=True))

    fields: dict[str, Any] = {}
    if "y" in aligned:
        fields["class_labels"] = read_class_labels(aligned["y"], row_count)
    if aligned.get("times") is not None or aligned.get("sequences") is not None:
        fields["times"] = read_times(aligned.get("times"), aligned.get("sequences"), row_count)
    if aligned.get("sample_weight") is not None:
        fields["sample_weight"] = read_sample_weight(aligned["sample_weight"], row_count)
    if by_row:
        fields["row_prior"] = {
            key: _to_array(aligned[_name_parameter("latent", key)]) for key in by_row
        }
    if not isinstance(init, str | None):
        stack = [_to_array(aligned[name]) for name in inits]
        fields["initial_latent"] = np.stack(stack) if is_stack else stack[0]
    if settings.get("origin") is not None:
        fields["origin"] = _read_origin(settings["origin"], dataset)
    return replace(dataset, **fields) if fields else dataset


def resolve_settings(settings: Mapping[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Return the estimator's parameters, with those that had labels in the dataset's order."""
    resolved = dict(settings)
    if dataset.initial_latent is not None:
        resolved["init"] = dataset.initial_latent
    if isinstance(settings.get("origin"), pd.Series | xr.DataArray):
        resolved["origin"] = dataset.origin
    family, parameters = _get_prior(settings.get("priors"), "latent")
    priors = {"latent": (family, parameters | dataset.row_prior)} if dataset.row_prior else {}
    # Default labels on X's columns cannot be told from none.
    features = None if is_positional(dataset.feature_labels) else dataset.feature_labels
    for variable in _FEATURE_VARIABLES:
        family, parameters = _get_prior(settings.get("priors"), variable)
        for key, value in parameters.items():
            if isinstance(value, pd.Series | pd.DataFrame | xr.DataArray):
                value = align_to_labels(_name_parameter(variable, key), value, features, "feature")
                parameters[key] = _to_array(value)
                priors[variable] = family, parameters
    return resolved | {"priors": dict(settings["priors"]) | priors} if priors else resolved


def read_sample_weight(sample_weight: Any, row_count: int) -> Array:
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=float, copy=True, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape {(row_count,)}; got {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must hold no negative weight, and not only zeros.")
    return weights


def _get_prior(priors: Any, variable: str) -> tuple[str, dict[str, Any]]:
    """A malformed prior has no parameters here; the model reports it."""
    match priors.get(variable) if isinstance(priors, Mapping) else None:
        case [str(family), Mapping() as parameters]:
            return family, dict(parameters)
    return "", {}


def _name_parameter(variable: str, key: str) -> str:
    return f"priors[{variable!r}][1][{key!r}]"


def _to_array(value: Any) -> Any:
    return np.array(value, subok=np.ma.isMaskedArray(value))


def _read_origin(origin: Any, dataset: Dataset) -> Array:
    """Return the point that `origin` gives: directly, by a row's number, or by a row's label."""
    row_count, feature_count = dataset.shape
    point = align_to_labels("origin", origin, dataset.feature_labels, "feature")
    if isinstance(origin, int | np.integer):
        point = dataset.values[origin] if -row_count <= origin < row_count else None
    elif np.ndim(origin) == 0:
        label, row_labels = make_comparable(pd.Index([origin]), dataset.row_labels)
        rows = np.flatnonzero(row_labels.isin(label))
        point = dataset.values[rows[0]] if len(rows) == 1 else None
    if np.shape(point) == (feature_count,):
        point = read_dataset(np.reshape(np.asanyarray(point), (1, -1))).values[0]
        if not np.isnan(point).all():
            return point
    raise ValueError(
        f"origin must be a row's number, a row's unique label, or a point of {feature_count} "
        f"entries; got {origin!r}."
    )
