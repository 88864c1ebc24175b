"""Store any labels of dates or durations exactly: as pandas' integers, with their dtype."""

import re
from datetime import date

import numpy as np
import pandas as pd
import xarray as xr

from bayesmanifold.data.labels import DATE_INDEXES, holds_date_objects
from bayesmanifold.io import keys

_CF_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_DATE_DTYPE = "date"
# An IANA name or an offset. A timezone object with any other text form cannot be rebuilt from it.
_TIMEZONE_NAME = re.compile(r"[\w/+:-]+")


def encode_dates(group: xr.Dataset) -> xr.Dataset:
    encoded = {}
    for name, variable in group.variables.items():
        if variable.ndim == 1 and variable.dtype.kind in "OmM":
            labels = variable.to_index_variable().to_index()
            if integers := _encode_labels(labels):
                encoded[name] = variable.dims, *integers
    return group.assign(encoded)


def decode_dates(group: xr.Dataset) -> xr.Dataset:
    return group.assign(
        {
            name: (variable.dims, _decode_labels(variable.to_numpy(), dtype))
            for name, variable in group.variables.items()
            if (dtype := variable.attrs.get(keys.PANDAS_DTYPE))
        }
    )


def _encode_labels(labels: pd.Index) -> tuple[np.ndarray, dict[str, str]] | None:
    """Return integers and their attributes, or None for labels that are not dates."""
    if holds_date_objects(labels):
        return np.array([day.toordinal() for day in labels]), {keys.PANDAS_DTYPE: _DATE_DTYPE}
    if not isinstance(labels, DATE_INDEXES):
        return None
    if (
        isinstance(labels, pd.DatetimeIndex)
        and labels.tz
        and not _TIMEZONE_NAME.fullmatch(str(labels.tz))
    ):
        labels = labels.tz_convert("UTC")
    attributes = {keys.PANDAS_DTYPE: str(labels.dtype)}
    # Other readers decode CF units to nanoseconds, and would fail outside that range.
    if isinstance(labels, pd.DatetimeIndex) and labels.year.isin(range(1678, 2262)).all():
        attributes["units"] = f"{_CF_UNITS[labels.unit]} since 1970-01-01"
        attributes["calendar"] = "proleptic_gregorian"
    return labels.array.view("int64"), attributes


def _decode_labels(values: np.ndarray, dtype_name: str) -> pd.Index:
    if dtype_name == _DATE_DTYPE:
        return pd.Index([date.fromordinal(ordinal) for ordinal in values])
    dtype = pd.api.types.pandas_dtype(dtype_name)
    if isinstance(dtype, pd.PeriodDtype):
        return pd.PeriodIndex.from_ordinals(values, freq=dtype.freq)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pd.Index(values.astype(dtype.base)).tz_localize("UTC").tz_convert(dtype.tz)
    return pd.Index(values.astype(dtype))
