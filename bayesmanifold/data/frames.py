"""Convert a pandas DataFrame to floats, and diagnose files that were parsed incorrectly."""

import re

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data.labels import quote_label

#: A separator's pattern, and the `sep` of `pandas.read_csv` that splits on it.
_SEPARATORS = {";": "';'", "\t": r"'\t'", r"\|": "'|'", ",": "','", " +": r"r'\s+'"}
_DECIMAL_COMMA = re.compile(r"[-+\d. ]*,\d+")
_NUMBER = re.compile(r'\s*"?[-+]?[\d.,]*\d([eE][-+]?\d+)?"?\s*')
_INSPECTED_ROW_COUNT = 5


def convert_frame(frame: pd.DataFrame) -> Array:
    """Return the values, NaN where missing. Text, dates and complex numbers raise ValueError."""
    is_numeric = [dtype.kind in "biuf" for dtype in frame.dtypes]
    if frame.shape[1] == 1:
        _check_separator(frame)
    if all(is_numeric):
        return frame.to_numpy(dtype=np.float64, na_value=np.nan)
    for index in np.flatnonzero(np.logical_not(is_numeric)):
        _check_column(quote_label(frame.columns, index), frame.iloc[:, index].dropna())
    return np.where(frame.isna(), np.nan, frame.to_numpy(dtype=object)).astype(np.float64)


def _check_column(name: str, column: pd.Series) -> None:
    kind = pd.api.types.infer_dtype(column.astype(object))
    if kind.startswith(("date", "time", "period", "interval", "complex")):
        raise ValueError(f"Column {name} holds {kind} values. Convert it or drop it.")
    if texts := [entry for entry in column if isinstance(entry, str | bytes)]:
        # An entry that does not parse as a number is the one that the user has to correct.
        is_invalid = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").isna()
        example = texts[is_invalid.argmax()]
        advice = "Convert it to numbers, make it the index or drop it."
        if _DECIMAL_COMMA.fullmatch(str(example)):
            advice = "Read the file with decimal=',' or thousands=',', whichever it means."
        raise ValueError(f"Column {name} holds text, such as {example!r}. {advice}")


def _check_separator(frame: pd.DataFrame) -> None:
    """Detect lines that were not split into fields.

    pandas splits such a line at any decimal commas, and moves the surplus fields to the index.
    """
    head = frame.head(_INSPECTED_ROW_COUNT)
    header = str(frame.columns[0])
    for label, entries in zip(head.index, head.to_numpy(dtype=object), strict=True):
        levels = label if isinstance(label, tuple) else [label]
        for pattern, argument in _SEPARATORS.items():
            is_header_joined = re.search(pattern, header) is not None
            # Row labels such as "day 1" are no evidence, unless the header has the separator too.
            parts = [*entries, *(levels if is_header_joined and pattern != " +" else [])]
            for text in (part for part in parts if isinstance(part, str)):
                fields = re.split(pattern, text.strip())
                number_count = sum(_NUMBER.fullmatch(field) is not None for field in fields)
                # A comma or a space may also be part of one number.
                is_one_number = _DECIMAL_COMMA.fullmatch(text) and not is_header_joined
                if number_count > (not is_header_joined) and len(fields) > 1 and not is_one_number:
                    raise ValueError(
                        f"X holds several fields in one entry, such as {text[:40]!r}. The file was "
                        f"read with the wrong separator: read it with sep={argument}."
                    )
