"""Evaluate a fit's predictions on any rows, with what the rows' side inputs say about them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesmanifold.backend.linalg import Array, Mask
from bayesmanifold.data import Container, Dataset
from bayesmanifold.data.identity import attach_times, find_training_rows
from bayesmanifold.data.out_of_core import transform_blocks
from bayesmanifold.prediction.base import Moments, Predictor
from bayesmanifold.results.outliers import DistanceNull
from bayesmanifold.results.result import Result

#: Takes a predictor, the rows' side inputs if they have any, and values that it may overwrite.
type PredictFunction = Callable[[Predictor, Dataset | None, Array], Moments]


def run_query(
    result: Result,
    predict: PredictFunction,
    container: Container,
    read: Callable[[Container], Dataset],
    column_count: int,
    return_std: bool,
    times: Any = None,
    sequences: Any = None,
) -> Any:
    """Predict `column_count` values for each row: in blocks, if the rows need no side input."""
    has_times = times is not None or sequences is not None
    if container.blocks is not None and not (has_times or _may_be_training_rows(result, container)):
        predict_block = partial(
            _predict_block, partial(predict, result.user_predictor, None), return_std
        )
        # One row fills the predictor's caches, or each of Dask's tasks would fit them again.
        predict_block(np.full((1, result.dataset.shape[1]), np.nan))
        stacked = transform_blocks(predict_block, container.blocks, column_count * (1 + return_std))
        return (stacked[:, :column_count], stacked[:, column_count:]) if return_std else stacked
    rows = attach_query_inputs(result, container, read(container), times, sequences)
    return format_prediction(predict_rows(result, predict, rows), return_std)


def _may_be_training_rows(result: Result, container: Container) -> bool:
    return result.model.varies_by_row and (
        container.row_labels is not None or container.shape == result.dataset.shape
    )


def attach_query_inputs(
    result: Result, container: Container, rows: Dataset, times: Any = None, sequences: Any = None
) -> Dataset:
    """Return the container's `rows` with their times, or with their identity if that matters."""
    if times is not None or sequences is not None:
        return attach_times(rows, result.user_dataset, times, sequences)
    if not _may_be_training_rows(result, container):
        return rows
    index = find_training_rows(rows, container.row_labels, result.user_dataset)
    return replace(rows, training_index=index)


def group_rows(result: Result, rows: Dataset) -> list[tuple[Mask | slice, Dataset | None]]:
    """Separate the rows that have side inputs, directly or as training rows, from the others."""
    if rows.times or rows.row_prior:
        return [(slice(None), rows)]
    if rows.training_index is None or not (is_known := rows.training_index >= 0).any():
        return [(slice(None), None)]
    index = rows.training_index[is_known]
    known = is_known, replace(result.user_dataset.take_rows(index), training_index=index)
    return [known] if is_known.all() else [known, (~is_known, None)]


def predict_rows(result: Result, predict: PredictFunction, rows: Dataset) -> Moments:
    """Predict under each row's own latent prior, where its side inputs or its identity give one."""
    parts = [
        (mask, predict(result.user_predictor, side_inputs, rows.values[mask]))
        for mask, side_inputs in group_rows(result, rows)
    ]
    if len(parts) == 1:
        return parts[0][1]
    mean, variance = np.empty((2, rows.shape[0], parts[0][1].mean.shape[1]))
    for mask, moments in parts:
        mean[mask], variance[mask] = moments
    return Moments(mean, variance)


def sample_completions(
    result: Result, rows: Dataset, draw_count: int, rng: np.random.Generator
) -> Array:
    """Return the values with the missing ones drawn, (draw_count, n_rows, n_features)."""
    completed = np.repeat(rows.values[None], draw_count, axis=0)
    for mask, side_inputs in group_rows(result, rows):
        index = np.arange(rows.shape[0])[mask]
        incomplete = np.flatnonzero(np.isnan(rows.values[mask]).any(axis=1))
        if len(index := index[incomplete]):
            side_inputs, values = (
                side_inputs and side_inputs.take_rows(incomplete),
                rows.values[index],
            )
            predictor = _condition(result.user_predictor, side_inputs)
            draws = predictor.sample_missing(values, draw_count, rng)
            missing_rows, columns = np.nonzero(np.isnan(values))
            completed[:, index[missing_rows], columns] = draws[:, missing_rows, columns]
    return completed


def format_prediction(moments: Moments, return_std: bool) -> Any:
    if not return_std:
        return moments.mean
    return moments.mean, np.sqrt(np.broadcast_to(moments.variance, moments.mean.shape))


def _predict_block(predict: Callable[[Array], Moments], return_std: bool, values: Array) -> Array:
    prediction = format_prediction(predict(values), return_std)
    return np.hstack(prediction) if return_std else prediction


def _condition(predictor: Predictor, rows: Dataset | None) -> Predictor:
    return predictor.condition_on(rows) if rows else predictor


def infer_latent(
    return_std: bool, predictor: Predictor, rows: Dataset | None, values: Array
) -> Moments:
    return _condition(predictor, rows).infer_latent(values, return_variance=return_std)


def impute_missing(predictor: Predictor, rows: Dataset | None, values: Array) -> Moments:
    missing_mask, variance = np.isnan(values), np.zeros_like(values)
    if (has_missing := missing_mask.any(axis=1)).any():
        rows = rows and rows.take_rows(np.flatnonzero(has_missing))
        predicted = _condition(predictor, rows).impute_missing(values[has_missing])
        values[missing_mask] = predicted.mean[missing_mask[has_missing]]
        variance[missing_mask] = predicted.variance[missing_mask[has_missing]]
    return Moments(values, variance)


def compute_log_density(predictor: Predictor, rows: Dataset | None, values: Array) -> Moments:
    return Moments(_condition(predictor, rows).compute_log_density(values)[:, None], np.zeros(()))


def compute_distances(predictor: Predictor, rows: Dataset | None, values: Array) -> Moments:
    """Return two columns: each row's squared distance, and its count of observed entries."""
    counts = np.sum(~np.isnan(values), axis=1)
    distances = _condition(predictor, rows).compute_distances(values)
    return Moments(np.column_stack([distances, counts]), np.zeros(()))


def compute_p_values(
    null: DistanceNull, predictor: Predictor, rows: Dataset | None, values: Array
) -> Moments:
    distances, counts = compute_distances(predictor, rows, values).mean.T
    return Moments(null.compute_p_values(distances, counts)[:, None], np.zeros(()))
