"""The training `Dataset` as variables of a fit's tree, and back."""

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmanifold.data import ClassLabels, Dataset, Times, ViewLayout
from bayesmanifold.data.labels import is_positional
from bayesmanifold.data.scaling import Scaling
from bayesmanifold.data.times import TimeKind
from bayesmanifold.io import keys
from bayesmanifold.latent.parameterizations import Variables

_TIME_KINDS = {
    "numbers": TimeKind.NUMBERS,
    "durations": TimeKind.DURATIONS,
    "naive dates": TimeKind.NAIVE_DATES,
    "aware dates": TimeKind.AWARE_DATES,
    "dates": TimeKind.DATES,
}


def encode_observed_data(dataset: Dataset) -> dict[str, tuple[Any, ...]]:
    attributes: dict[str, Any] = {keys.HAS_ROW_LABELS: int(dataset.has_row_labels)}
    if dataset.image_shape:
        attributes[keys.IMAGE_SHAPE] = list(dataset.image_shape)
    for dim, labels in {keys.ROW: dataset.row_labels, keys.FEATURE: dataset.feature_labels}.items():
        if labels.name:
            attributes[keys.LEVEL_NAMES.format(dim=dim)] = json.dumps(labels.name)
    variables: dict[str, tuple[Any, ...]] = {
        keys.VALUES: ((keys.ROW, keys.FEATURE), dataset.values, attributes)
    }
    if dataset.class_labels:
        variables[keys.CLASS_SIGNS] = (keys.ROW, keys.CLASS), dataset.class_labels.signs
    if dataset.sample_weight is not None:
        variables[keys.SAMPLE_WEIGHT] = (keys.ROW,), dataset.sample_weight
    return variables


def encode_constant_data(dataset: Dataset) -> Variables:
    variables: Variables = {}
    if times := dataset.times:
        variables[keys.TIMES] = (keys.ROW,), times.values
        variables[keys.SEQUENCE_CODES] = (keys.ROW,), times.sequence_codes
        variables[keys.SEQUENCE_LABELS] = (keys.SEQUENCE,), convert_labels(times.sequence_labels)
        variables[keys.TIME_KIND] = (), {kind: key for key, kind in _TIME_KINDS.items()}[times.kind]
    if views := dataset.views:
        for index, columns in enumerate(views.column_slices):
            dims = (keys.VIEW_FEATURE.format(index=index),)
            variables[keys.VIEW_COLUMNS.format(index=index)] = dims, np.r_[columns]
        variables[keys.VIEW_CONTAINER_TYPE] = (), views.container_type
    if scaling := dataset.scaling:
        variables[keys.FEATURE_CENTER] = (keys.FEATURE,), scaling.center
        variables[keys.FEATURE_SCALE] = (keys.FEATURE,), scaling.scale
    return variables


def decode_scaling(tree: xr.DataTree) -> Scaling:
    constants = tree[keys.CONSTANT_DATA]
    center, scale = constants[keys.FEATURE_CENTER], constants[keys.FEATURE_SCALE]
    return Scaling(center.to_numpy(), scale.to_numpy())


def convert_labels(labels: pd.Index) -> Any:
    """Return labels for xarray. A timezone or a period needs pandas' own dtype."""
    has_extension_dtype = isinstance(labels.dtype, pd.DatetimeTZDtype | pd.PeriodDtype)
    return labels if has_extension_dtype else labels.to_numpy()


def decode_dataset(tree: xr.DataTree) -> Dataset:
    observed = tree[keys.OBSERVED_DATA]
    values, attributes = observed[keys.VALUES].to_numpy(), observed[keys.VALUES].attrs

    def decode_labels(dim: str) -> pd.Index:
        level_names = attributes.get(keys.LEVEL_NAMES.format(dim=dim))
        return observed.indexes[dim].rename(level_names and tuple(json.loads(level_names)))

    row_labels, class_labels = decode_labels(keys.ROW), None
    if keys.CLASS_SIGNS in observed:
        codes = observed[keys.CLASS_SIGNS].to_numpy().argmax(axis=1)
        class_labels = ClassLabels(codes, observed[keys.CLASS].to_numpy())
    constants = (
        tree[keys.CONSTANT_DATA].to_dataset() if keys.CONSTANT_DATA in tree else xr.Dataset()
    )
    weights = observed.get(keys.SAMPLE_WEIGHT)
    return Dataset(
        values,
        row_labels,
        decode_labels(keys.FEATURE),
        is_complete=not np.isnan(values).any(),
        has_row_labels=bool(attributes.get(keys.HAS_ROW_LABELS, not is_positional(row_labels))),
        image_shape=tuple(map(int, attributes.get(keys.IMAGE_SHAPE, ()))) or None,
        views=_decode_views(tree, constants) if keys.VIEW_CONTAINER_TYPE in constants else None,
        class_labels=class_labels,
        times=_decode_times(constants) if keys.TIMES in constants else None,
        sample_weight=None if weights is None else weights.to_numpy(),
    )


def _decode_times(constants: xr.Dataset) -> Times:
    return Times(
        constants[keys.TIMES].to_numpy(),
        constants[keys.SEQUENCE_CODES].to_numpy().astype(np.intp),
        pd.Index(constants[keys.SEQUENCE_LABELS].data),
        _TIME_KINDS[constants[keys.TIME_KIND].item()],
    )


def _decode_views(tree: xr.DataTree, constants: xr.Dataset) -> ViewLayout:
    names = tree[keys.POSTERIOR].indexes[keys.VIEW].rename(None)
    dims = [keys.VIEW_FEATURE.format(index=index) for index in range(len(names))]
    feature_labels = [constants.indexes[dim].rename(None) for dim in dims]
    return ViewLayout(names, feature_labels, constants[keys.VIEW_CONTAINER_TYPE].item())
