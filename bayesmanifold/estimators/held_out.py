"""Predict rows and entries by refits that have not seen them."""

from dataclasses import dataclass, replace

import numpy as np

from bayesmanifold.backend.linalg import Array, Index, Mask
from bayesmanifold.data import Dataset
from bayesmanifold.estimators.queries import (
    compute_distances,
    compute_p_values,
    group_rows,
    impute_missing,
    predict_rows,
)
from bayesmanifold.inference.progress import Progress
from bayesmanifold.results.diagnostics import Diagnosis
from bayesmanifold.results.held_out import PredictionErrors, diagnose_errors
from bayesmanifold.results.noise_floor import describe_noise_floor
from bayesmanifold.results.outliers import DistanceNull, compute_log_ratios, estimate_relative_scale
from bayesmanifold.results.refits import NO_FOLD, FitFunction, Refits, mask_entries
from bayesmanifold.results.result import Result

_FEATURE_GROUP_COUNT = 5


@dataclass(frozen=True)
class HeldOutCheck:
    """What the refits showed: about the imputations, and about ordinary rows' distances.

    Attributes
    ----------
    log_ratios
        By fold, the held-out rows' log distances for each entry. Other folds are added on demand.
    """

    refits: Refits
    diagnosis: Diagnosis
    _null: DistanceNull | None
    log_ratios: dict[int, Array]

    @property
    def distance_null(self) -> DistanceNull:
        if self._null is None:
            raise ValueError(
                "score_outliers needs rows that a refit has not seen, but too few of the "
                f"{self.refits.rows.shape[0]} training rows could be held out. "
                + (self.refits.failures or ["Fit more rows."])[0]
            )
        return self._null

    def _estimate_scale(self, fold: int, fitted: Result) -> float:
        if fold not in self.log_ratios:
            rows = self.refits.rows.take_rows(np.flatnonzero(self.refits.folds == fold))
            distances = predict_rows(fitted, compute_distances, rows).mean
            self.log_ratios[fold] = compute_log_ratios(*distances.T)
        return _estimate_fold_scale(fold, self.log_ratios, self.refits)

    def score_rows(self, result: Result, rows: Dataset, fit: FitFunction) -> Array:
        """Return p-values. A fit can absorb an outlier, so training rows are scored by refits."""
        folds, p_values = self.refits.find_folds(rows.values), np.empty(rows.shape[0])
        for mask, side_inputs in group_rows(result, rows):
            index = np.arange(rows.shape[0])[mask]
            for fold in np.unique(folds[index]).tolist():
                members = np.flatnonzero(folds[index] == fold)
                query, fitted = side_inputs and side_inputs.take_rows(members), result
                null = self.distance_null
                if fold != NO_FOLD and (refit := self.refits.fit_without(fold, fit)):
                    query, fitted = query and replace(query, training_index=None), refit.result
                    null = replace(null, scale=null.scale * self._estimate_scale(fold, fitted))
                values = rows.values[index[members]]
                moments = compute_p_values(null, fitted.user_predictor, query, values)
                p_values[index[members]] = moments.mean[:, 0]
        return p_values


def _estimate_fold_scale(fold: int, log_ratios: dict[int, Array], refits: Refits) -> float:
    checked = [log_ratios[other] for other in refits.checked_folds if other in log_ratios]
    return estimate_relative_scale(log_ratios[fold], np.concatenate([[], *checked]))


def run_held_out_check(result: Result, fit: FitFunction, progressbar: bool) -> HeldOutCheck:
    refits, rng, distances = Refits(result), np.random.default_rng(2), list[Array]()
    log_ratios = dict[int, Array]()
    rows = refits.rows
    new_errors, training_errors = (PredictionErrors.create_empty(rows.shape) for _ in range(2))
    for fold in Progress("Checking", progressbar, "folds", refits.checked_folds):
        if (refit := refits.fit_without(fold, fit)) is None:
            continue
        index, held_out = np.flatnonzero(refits.folds != fold), np.flatnonzero(refits.folds == fold)
        _record_errors(
            training_errors, refit.result, rows, index, refit.is_masked, is_training=True
        )
        groups = rng.permuted(np.indices((len(held_out), rows.shape[1]))[1], axis=1)
        for group in range(_FEATURE_GROUP_COUNT):
            is_masked = groups % _FEATURE_GROUP_COUNT == group
            _record_errors(new_errors, refit.result, rows, held_out, is_masked)
        distances.append(_measure_distances(refit.result, rows.take_rows(held_out), rng))
        log_ratios[fold] = compute_log_ratios(*distances[-1][:, 0])
    for fold, fold_distances in zip(log_ratios, distances, strict=True):
        fold_distances[0] /= _estimate_fold_scale(fold, log_ratios, refits)
    diagnosis = diagnose_errors(rows, new_errors, training_errors)
    if diagnosis.held_out.empty and refits.failures:
        note = f"The held-out check could not refit by MAP: {refits.failures[0]}"
        diagnosis = Diagnosis(notes=[note])
    diagnosis = replace(diagnosis, problems=describe_noise_floor(result) + diagnosis.problems)
    null = DistanceNull.from_distances(*np.concatenate(distances, axis=-1)) if distances else None
    return HeldOutCheck(refits, diagnosis, null, log_ratios)


def _record_errors(
    record: PredictionErrors,
    fitted: Result,
    rows: Dataset,
    index: Index,
    is_masked: Mask,
    is_training: bool = False,
) -> None:
    """Predict the masked entries of the rows at `index`. Constant features are left out."""
    subset = rows.take_rows(index)
    if not (is_checked := is_masked & ~np.isnan(subset.values) & (rows.column_sd > 0)).any():
        return
    query = mask_entries(subset, is_masked)
    if is_training and fitted.model.varies_by_row:
        query = replace(query, training_index=np.arange(len(index)))
    mean, variance = predict_rows(fitted, impute_missing, query)
    checked_rows, columns = np.nonzero(is_checked)
    entries, expected = (index[checked_rows], columns), subset.values[is_checked]
    errors, column_sd = mean[is_checked] - expected, rows.column_sd[columns]
    record.errors[entries] = errors / column_sd
    record.baseline_errors[entries] = (fitted.user_dataset.mean[columns] - expected) / column_sd
    record.z_scores[entries] = np.abs(errors) / np.sqrt(variance[is_checked])


def _measure_distances(fitted: Result, rows: Dataset, rng: np.random.Generator) -> Array:
    """Return distances and entry counts, (2, 2, n_rows): of the rows, and of masked copies."""
    is_masked = rng.random(rows.shape) < rng.random((rows.shape[0], 1))
    queries = rows, mask_entries(rows, is_masked)
    return np.stack([predict_rows(fitted, compute_distances, one).mean.T for one in queries], 1)
