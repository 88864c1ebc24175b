"""Judge a model by its predictions of entries that its parameters have not seen."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import bdtr, ndtri

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import Dataset
from bayesmanifold.results.diagnostics import (
    NEW_ROWS,
    NOMINAL_COVERAGE,
    TRAINING_ROWS,
    Diagnosis,
    join_labels,
)

MIN_COVERAGE, MAX_COVERAGE, MIN_FEATURE_COVERAGE = 0.85, 0.95, 0.8
MAX_ERROR_RATIO = 1.03
# A limit counts as passed only by this many standard errors, or at this level over all features.
_STANDARD_ERRORS, _FEATURE_TEST_LEVEL = 2.0, 0.05
_LEVELS = np.append(np.arange(1, 20) / 20, 0.99)
# No normal interval can have the nominal coverage of a feature with fewer distinct values.
_MIN_DISTINCT_VALUES = 4
# Fewer rows give no usable standard error.
_MIN_CHECKED_ROWS = 10


@dataclass(frozen=True, eq=False)
class PredictionErrors:
    """Arrays of shape (n_rows, n_features), NaN where an entry was not predicted.

    Attributes
    ----------
    errors, baseline_errors
        Of the predictive mean and of the training rows' column mean, in column standard deviations.
    z_scores
        The absolute errors in predictive standard deviations.
    """

    errors: Array
    baseline_errors: Array
    z_scores: Array

    @classmethod
    def create_empty(cls, shape: tuple[int, int]) -> PredictionErrors:
        return cls(*np.full((3, *shape), np.nan))

    def count_entries(self, axis: int) -> Array:
        return np.sum(~np.isnan(self.errors), axis=axis)

    def count_covered(self, level: float, axis: int) -> Array:
        return np.sum(self.z_scores < ndtri((1 + level) / 2), axis=axis)

    def estimate_coverage(self, level: float) -> tuple[float, float]:
        """Return it with its standard error, which is at least that of independent entries."""
        counts = self.count_entries(axis=1)
        coverage, error = _estimate_ratio(self.count_covered(level, axis=1), counts)
        return coverage, max(error, np.sqrt(level * (1 - level) / counts.sum()))

    def estimate_error_ratio(self) -> tuple[float, float]:
        """Return the RMSE over the column mean's, with its standard error."""
        squares = (np.nansum(errors**2, axis=1) for errors in (self.errors, self.baseline_errors))
        square, error = _estimate_ratio(*squares)
        return np.sqrt(square), np.sqrt(square + error) - np.sqrt(square)


def _estimate_ratio(numerators: Array, denominators: Array) -> tuple[float, float]:
    """Return the ratio of the sums over independent rows, and its standard error."""
    total = max(denominators.sum(), np.finfo(float).eps)
    ratio = numerators.sum() / total
    return float(ratio), float(np.linalg.norm(numerators - ratio * denominators) / total)


def diagnose_errors(
    rows: Dataset, new_rows: PredictionErrors, training_rows: PredictionErrors
) -> Diagnosis:
    """Summarize the errors on `rows`: when they were held out, and when entries were masked."""
    groups = {NEW_ROWS: new_rows, TRAINING_ROWS: training_rows}
    figures = {
        name: (
            counts.sum(),
            *group.estimate_coverage(NOMINAL_COVERAGE),
            *group.estimate_error_ratio(),
        )
        for name, group in groups.items()
        if np.count_nonzero(counts := group.count_entries(axis=1)) >= _MIN_CHECKED_ROWS
    }
    if NEW_ROWS not in figures:
        return Diagnosis(notes=["The held-out check was skipped: too few rows could be held out."])
    columns = ["entries", "coverage", "coverage_se", "error_ratio", "error_ratio_se"]
    counts = new_rows.count_entries(axis=0)
    coverage = new_rows.count_covered(NOMINAL_COVERAGE, axis=0) / np.where(counts, counts, np.nan)
    diagnosis = Diagnosis(
        held_out=pd.DataFrame.from_dict(figures, orient="index", columns=columns),
        feature_coverage=pd.DataFrame(
            {"entries": counts, "coverage": coverage}, rows.feature_labels
        ),
        calibration=pd.DataFrame(
            map(new_rows.estimate_coverage, _LEVELS),
            pd.Index(_LEVELS, name="nominal"),
            columns[1:3],
        ),
    )
    problems = _describe_problems(diagnosis.held_out) + _describe_narrow_features(rows, new_rows)
    if diagnosis.coverage - _STANDARD_ERRORS * figures[NEW_ROWS][2] > MAX_COVERAGE:
        note = "The intervals are conservative: the held-out errors may be heavy-tailed."
        diagnosis = replace(diagnosis, notes=[note])
    return replace(diagnosis, problems=problems)


def _describe_problems(figures: pd.DataFrame) -> list[str]:
    problems = []
    for name, row in figures.iterrows():
        if row["coverage"] + _STANDARD_ERRORS * row["coverage_se"] < MIN_COVERAGE:
            problems.append(
                f"{NOMINAL_COVERAGE:.0%} intervals cover only {row['coverage']:.0%} of held-out "
                f"entries in {name}. Try fewer components, wider priors or noise='per_feature'."
            )
        if row["error_ratio"] - _STANDARD_ERRORS * row["error_ratio_se"] > MAX_ERROR_RATIO:
            problems.append(
                f"The RMSE of held-out entries in {name} is {row['error_ratio']:.2f} times the "
                "column mean's. Try fewer components, or standardize=True."
            )
    return problems


def _describe_narrow_features(rows: Dataset, errors: PredictionErrors) -> list[str]:
    counts = errors.count_entries(axis=0)
    p_values = bdtr(errors.count_covered(NOMINAL_COVERAGE, axis=0), counts, MIN_FEATURE_COVERAGE)
    is_narrow = (counts > 0) & (p_values < _FEATURE_TEST_LEVEL / len(counts))
    distinct_counts = pd.DataFrame(rows.values[:, is_narrow]).nunique().to_numpy()
    if not (labels := rows.feature_labels[is_narrow][distinct_counts >= _MIN_DISTINCT_VALUES]).size:
        return []
    return [
        f"{NOMINAL_COVERAGE:.0%} intervals cover under {MIN_FEATURE_COVERAGE:.0%} of the held-out "
        f"entries of {len(labels)} feature(s): {join_labels(labels.tolist())}. Try "
        "standardize=True or noise='per_feature'."
    ]
