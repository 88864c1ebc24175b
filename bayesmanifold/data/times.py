"""Observation times, and the sequence that each row belongs to."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.data.labels import make_comparable, normalize_labels, quote_label

# Coarse units, since pandas would otherwise convert every date to nanoseconds, and overflow.
_SECOND, _EPOCH = np.timedelta64(1, "s"), np.datetime64(0, "s")


class TimeKind(StrEnum):
    NUMBERS = "numbers"
    DURATIONS = "durations"
    NAIVE_DATES = "timezone-naive dates"
    AWARE_DATES = "timezone-aware dates"
    #: Files of format 1 do not record whether their dates had a timezone.
    DATES = "dates"

    def accepts(self, other: TimeKind) -> bool:
        return other == self or (self == TimeKind.DATES and other.endswith(self))


@dataclass(frozen=True, eq=False)
class Times:
    """Each row's time, and its sequence as an index into `sequence_labels`.

    Dates are held as seconds since 1970, and durations as seconds.
    """

    values: Array
    sequence_codes: Index
    sequence_labels: pd.Index
    kind: TimeKind

    def take_rows(self, index: Any) -> Self:
        return replace(self, values=self.values[index], sequence_codes=self.sequence_codes[index])

    @property
    def keys(self) -> Any:
        """Complex numbers, which sort by sequence and then by time."""
        return self.sequence_codes + 1j * self.values


def read_times(times: Any, sequences: Any, row_count: int, training: Times | None = None) -> Times:
    """With the `training` times of a fit, these must be of the same kind and in its sequences."""
    if times is None:
        raise ValueError("sequences needs times too: each row's time within its sequence.")
    values, kind = _convert_times(_read_vector("times", times, row_count))
    if training and not training.kind.accepts(kind):
        advice = " Use tz_localize." if "dates" in kind and "dates" in training.kind else ""
        raise ValueError(f"times holds {kind}, but the fit had {training.kind}.{advice}")
    if sequences is None:
        known = training.sequence_labels if training else pd.RangeIndex(1)
        if len(known) > 1:
            raise ValueError(f"The fit has {len(known)} sequences. Pass sequences too.")
        return Times(values, np.zeros(row_count, np.intp), known, kind)
    if np.ndim(sequences) == 0:
        sequences = [sequences] * row_count
    labels = _read_vector("sequences", sequences, row_count)
    known = (
        training.sequence_labels if training else normalize_labels(labels).unique().sort_values()
    )
    labels, comparable = make_comparable(labels, known)
    if (codes := comparable.get_indexer(labels)).min() < 0:
        raise ValueError(
            f"The fit has no sequence {quote_label(labels, codes.argmin())}. Include that "
            "sequence in fit, with its missing values."
        )
    return Times(values, codes, known, kind)


def _read_vector(name: str, argument: Any, row_count: int) -> pd.Index:
    if np.ndim(argument) == 2 and np.shape(argument)[1] == 1:
        argument = pd.DataFrame(argument).iloc[:, 0]
    if (shape := np.shape(argument)) != (row_count,):
        raise ValueError(f"{name} needs one entry for each of {row_count} rows; got {shape}.")
    series = pd.Series(argument)
    if (is_missing := series.isna()).any():
        raise ValueError(f"{name} is missing in row {is_missing.argmax()}.")
    return pd.Index(series.tolist())


def _convert_times(times: pd.Index) -> tuple[Array, TimeKind]:
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if times.inferred_type.startswith("date"):
        distinct = times[:1] if isinstance(times, pd.DatetimeIndex) else times
        is_aware = {getattr(time, "tzinfo", None) is not None for time in distinct}
        if len(is_aware) > 1:
            raise ValueError("times mixes timezone-aware and timezone-naive dates. Use one kind.")
        elapsed = pd.to_datetime(times, utc=True).tz_localize(None).to_numpy() - _EPOCH
        return elapsed / _SECOND, TimeKind.AWARE_DATES if is_aware.pop() else TimeKind.NAIVE_DATES
    if times.dtype.kind == "m":
        return times.to_numpy() / _SECOND, TimeKind.DURATIONS
    if texts := [time for time in times if isinstance(time, str | bytes)]:
        raise ValueError(f"times holds text, such as {texts[0]!r}. Convert it to numbers or dates.")
    if np.isinf(values := np.array(times, float)).any():
        raise ValueError(f"times holds an infinity, in row {np.isinf(values).argmax()}.")
    return values, TimeKind.NUMBERS
