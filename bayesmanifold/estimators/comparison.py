"""Rank models by their log density on held-out rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

from bayesmanifold.backend.linalg import Array, Index
from bayesmanifold.data import (
    Container,
    Dataset,
    OutOfCoreDataset,
    ViewLayout,
    open_container,
    read_dataset,
)
from bayesmanifold.data.alignment import align_rows
from bayesmanifold.data.dataset import encode_rows
from bayesmanifold.data.identity import find_training_rows
from bayesmanifold.data.out_of_core import iterate_blocks
from bayesmanifold.data.side_inputs import read_sample_weight
from bayesmanifold.data.validation import check_trainable
from bayesmanifold.data.views import get_container_type, open_new_views, open_training_views
from bayesmanifold.estimators.base import TIME_INPUTS, Estimator
from bayesmanifold.estimators.queries import compute_log_density, predict_rows


def compare(
    models: Mapping[str, Any] | Sequence[Any],
    X: Any,
    *,
    cv: Any = None,
    y: Any = None,
    times: Any = None,
    sequences: Any = None,
    sample_weight: Any = None,
) -> pd.DataFrame:
    """Rank models by held-out log density, the best first.

    Parameters
    ----------
    models
        Estimators by name, or a list of them.
    X
        Held-out rows, if the models are fitted. If any is not, if X is their training data, or
        if `cv` is given, copies of them are cross-validated on X. Views are matched by name, and
        joined side by side for a model that takes one data matrix.
    cv
        A number of shuffled folds (5 by default), or a scikit-learn splitter that holds out
        each row once.
    y, times, sequences, sample_weight
        X's side inputs. An unfitted model gets those that its `fit` takes, and a fitted one those
        that it was fitted with. `sample_weight` also weights the rows in `elpd`.

    Returns
    -------
    pandas.DataFrame
        `elpd`, the sum of the rows' log densities, with its standard error `se`; `elpd_diff`
        from the best model, with the standard error `dse` of that paired difference.
    """
    named = dict(models) if isinstance(models, Mapping) else {repr(m): m for m in models}
    if not named or len(named) < len(models):
        raise ValueError("compare needs some models, with distinct names: pass a dict of them.")
    if invalid := [name for name, model in named.items() if not hasattr(model, "score_samples")]:
        raise ValueError(f"{invalid[0]} gives rows no density, so compare cannot rank it.")
    container = _open_data(X, list(named.values()))
    dataset = read_dataset(container, allow_images=True)
    if (row_count := dataset.shape[0]) < 2:
        raise ValueError("compare needs at least two rows, for the standard errors.")
    side_inputs = {"y": y, "times": times, "sequences": sequences, "sample_weight": sample_weight}
    y, *_, sample_weight = align_rows(dataset, **side_inputs)
    inputs = {name: _select_form(model, X, container, dataset) for name, model in named.items()}

    scored_rows = np.arange(row_count)
    if cv is None and all(_is_held_out(name, model, inputs[name]) for name, model in named.items()):
        scores = {
            name: model.score_samples(
                inputs[name], **_select_side_inputs(model, side_inputs, TIME_INPUTS)
            )
            for name, model in named.items()
        }
    else:
        folds = _make_folds(cv, dataset, y)
        scored_rows = np.concatenate([test for _, test in folds])
        scores = {
            name: _cross_validate(model, inputs[name], side_inputs, folds)
            for name, model in named.items()
        }
    frame = pd.DataFrame({name: np.asarray(values) for name, values in scores.items()})
    if sample_weight is not None:
        weights = read_sample_weight(sample_weight, row_count)[scored_rows]
        frame = frame.mul(weights / weights.mean(), axis=0)
    return _summarize_scores(frame)


def _get_training_data(model: Any) -> Dataset | None:
    is_fitted = isinstance(model, Estimator) and hasattr(model, "_result")
    return model._fit.user_dataset if is_fitted else None


def _get_named_views(model: Any) -> ViewLayout | None:
    views = (training := _get_training_data(model)) and training.views
    return views if views and views.container_type != "table" else None


def _open_data(X: Any, models: list[Any]) -> Container:
    """Views are joined in the order of the first model that was fitted to views."""
    if layout := next(filter(None, map(_get_named_views, models)), None):
        return open_container(X) if get_container_type(X) == "table" else open_new_views(X, layout)
    is_images = get_container_type(X) == "list" and any(map(is_classifier, models))
    is_views = get_container_type(X) != "table" and not is_images
    return open_training_views(X) if is_views else open_container(X)


def _select_form(model: Any, X: Any, container: Container, dataset: Dataset) -> Any:
    """Return X in the form that the model takes, with the same row order for every model."""
    if container.views is None:
        return container if isinstance(model, Estimator) else X
    if _get_named_views(model) or (hasattr(model, "view_sizes") and not _get_training_data(model)):
        return container.wrap(dataset.values)
    if isinstance(model, Estimator):
        return Container(dataset.shape, lambda: dataset.values, container.row_labels)
    return dataset.values


def _select_side_inputs(model: Any, side_inputs: dict[str, Any], names: Iterable[str]) -> dict:
    training = _get_training_data(model)
    if training and not training.times:
        names = [name for name in names if name not in TIME_INPUTS]
    elif training and side_inputs["times"] is None:
        raise ValueError("A model was fitted with times, so compare needs the times of X's rows.")
    return {name: side_inputs[name] for name in names}


def _is_held_out(name: str, model: Any, X: Any) -> bool:
    """Scoring training rows would always favour the more flexible model."""
    if not (training := _get_training_data(model)):
        return False
    values = model._read_rows(model._open_rows(X)).values
    # Hashes, since the training data may be larger than memory.
    known = {
        hash(row) for _, block in iterate_blocks(training.values) for row in encode_rows(block)
    }
    shared_count = sum(hash(row) in known for row in encode_rows(values))
    if shared_count == len(values) == training.shape[0]:
        return False
    # Discrete data repeats rows by chance, about as often as the training rows repeat each other.
    if shared_count / len(values) > 0.05 + 2 * (1 - len(known) / training.shape[0]):
        raise ValueError(
            f"{shared_count} of these {len(values)} rows were used to fit {name}. Pass held-out "
            "rows, or cv=5 to cross-validate."
        )
    return True


def _make_folds(cv: Any, dataset: Dataset, y: Any) -> list[tuple[Index, Index]]:
    from sklearn.model_selection import KFold

    splitter = cv if hasattr(cv, "split") else KFold(cv or 5, shuffle=True, random_state=0)
    return list(splitter.split(dataset.values, y))


def _cross_validate(
    model: Any, X: Any, side_inputs: dict[str, Any], folds: list[tuple[Index, Index]]
) -> Array:
    """Return each held-out row's log density, under a copy that was fitted without its fold."""
    if not isinstance(model, Estimator):
        values = read_dataset(X).values
        parts = [
            clone(model).fit(values[train]).score_samples(values[test]) for train, test in folds
        ]
        return np.concatenate(parts)
    dataset, parts = _read_for_refit(model, X, side_inputs), []
    for train, test in folds:
        check_trainable(subset := dataset.take_rows(train))
        result = clone(model)._fit_dataset(subset)._fit
        parts.append(predict_rows(result, compute_log_density, dataset.take_rows(test)).mean[:, 0])
    return np.concatenate(parts)


def _read_for_refit(model: Estimator, X: Any, side_inputs: dict[str, Any]) -> Dataset:
    """A fitted model's own training rows keep their side inputs, unless others are passed."""
    training = _get_training_data(model)
    if training and all(side_inputs[name] is None for name in model._side_inputs):
        container = model._open_rows(X)
        rows = model._read_rows(container)
        if rows.shape == training.shape and not isinstance(training, OutOfCoreDataset):
            index = find_training_rows(rows, container.row_labels, training)
            if index.min() >= 0:
                return training.take_rows(index)
        if training.row_prior:
            raise ValueError(
                "A model was fitted with a prior for each row, and X is not its training data. "
                "Pass an unfitted model with the prior for X's rows."
            )
    return model._read_training_data(
        X, **_select_side_inputs(model, side_inputs, model._side_inputs)
    )


def _summarize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    scores = scores[scores.sum().sort_values(ascending=False, kind="stable").index]
    differences, root_count = scores.sub(scores.iloc[:, 0], axis=0), np.sqrt(len(scores))
    return pd.DataFrame(
        {
            "rank": range(scores.shape[1]),
            "elpd": scores.sum(),
            "se": scores.std() * root_count,
            "elpd_diff": differences.sum(),
            "dse": differences.std() * root_count,
        }
    )
