"""Fit a label model, and refit it without some rows to measure how it does on new ones."""

from dataclasses import replace
from typing import Self, cast

import numpy as np
import pytensor
from scipy.linalg import orthogonal_procrustes

from bayesmanifold.backend.linalg import Array, Index, Point, select_blas_threads
from bayesmanifold.backend.optimization import InitialPoint
from bayesmanifold.data import ClassLabels, Dataset
from bayesmanifold.data.duplicates import label_duplicate_rows
from bayesmanifold.data.folds import rank_groups
from bayesmanifold.inference.lbfgs import maximize_lbfgs
from bayesmanifold.inference.map import OptimizationRun
from bayesmanifold.inference.progress import Progress
from bayesmanifold.models.base import build_problem
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.projection import ConditionalModel, ProjectionModel
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.classes import ProjectionPredictor
from bayesmanifold.results.calibration import Calibration
from bayesmanifold.results.fitting import run_inference
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import PredictorFactory, Result

#: The training rows, and the held-out rows.
type Fold = tuple[Index, Index]

DEFAULT_FLEXIBILITY = 0.2
# The most entries in a projection that NUTS and ADVI treat as unknown.
_MAX_SAMPLED_ENTRIES = 400
# Enough for a calibration of three numbers; more folds would only cost time.
_MAX_HELD_OUT_ROWS = 1000
_FLEXIBILITIES = (0.07, 0.2, 0.6, 1.8, 5.0, 15.0, 50.0)
_EARLY_CHECK_ITERATIONS = (8, 30)
_MIN_LOSS_DECREASE = 0.01
# A fold starts near its optimum, and its last slow gains do not change its held-out predictions.
_MAX_REFIT_ITERATIONS = 25


def make_folds(dataset: Dataset, count: int | None, min_rows: int) -> list[Fold]:
    """Stratify the rows by class, whatever their order. Duplicates and near ones share a fold.

    No class is held out entirely, and a fold that would train on under `min_rows` is skipped.
    """
    if count is None:
        return []
    groups, codes = label_duplicate_rows(dataset.values), _get_labels(dataset).codes
    centered = np.nan_to_num(dataset.center_values())
    order = np.lexsort((np.vecdot(centered, centered), codes))
    assignments, folds = rank_groups(groups, order) % count, list[Fold]()
    for fold in range(count):
        is_held_out = assignments == fold
        is_held_out &= np.isin(codes, codes[~is_held_out])
        if is_held_out.any() and len(np.unique(groups[~is_held_out])) >= min_rows:
            folds.append((np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)))
        if len(_join_held_out(folds)) >= _MAX_HELD_OUT_ROWS:
            break
    return folds


def _get_labels(dataset: Dataset) -> ClassLabels:
    return cast(ClassLabels, dataset.class_labels)


def _join_held_out(folds: list[Fold]) -> Index:
    return np.concatenate([np.empty(0, np.intp), *(held_out for _, held_out in folds)])


def _calibrate(labels: ClassLabels, folds: list[Fold], predictions: list[Moments]) -> Calibration:
    empty = Moments(np.empty((0, len(labels.classes))), np.empty((0, 1)))
    pairs = [(mean, np.broadcast_to(var, (len(mean), 1))) for mean, var in [empty, *predictions]]
    joined = Moments(*map(np.concatenate, zip(*pairs, strict=True)))
    return Calibration.fit(labels, _join_held_out(folds), joined)


def fit_labelled(
    model: GPModel,
    factory: PredictorFactory,
    folds: list[Fold],
    options: Options,
    rng: np.random.Generator,
) -> Result:
    """Each fold starts from the embedding of the full fit, so that it resembles that fit."""
    map_options = replace(options, inference="map")
    result = run_inference(
        model if model.is_map else model.list_map_models()[0], factory, map_options, rng
    )
    predictions, optimum, max_iter = [], result.point, min(options.max_iter, _MAX_REFIT_ITERATIONS)
    refit_options = replace(map_options, keep_history=False, progressbar=False, max_iter=max_iter)
    for training, held_out in Progress("Calibrating", options.progressbar, "folds", folds):
        refit = run_inference(
            model.build_refit_model(training, optimum), factory, refit_options, rng
        )
        predictions.append(
            refit.predictor.classify(model.dataset.values[held_out], return_variance=True)
        )
    if not model.is_map:
        result = run_inference(replace(model, warm_start=optimum), factory, options, rng)
    result.calibration = _calibrate(_get_labels(model.dataset), folds, predictions)
    return result


class _Refit:
    """The model without one fold's rows. Its graph is built once, for every flexibility."""

    def __init__(
        self, model: ProjectionModel, fold: Fold, backend: str, rng: np.random.Generator
    ) -> None:
        self.flexibility = pytensor.shared(np.float64(DEFAULT_FLEXIBILITY), "flexibility")
        self.model = replace(model, rows=fold[0], flexibility=self.flexibility)
        self.problem = build_problem(self.model)
        self.initial_point = self.point = self.problem.initial_points(rng)[0].point
        self.density = self.problem.compile_objective(self.point, backend)
        self.held_out_inputs = [part[fold[1]] for part in model.encoder.inputs]

    def start(self, flexibility: float, *, restart: bool = True) -> Self:
        self.flexibility.set_value(flexibility)
        point = InitialPoint(self.initial_point if restart else self.point)
        self.run = OptimizationRun(maximize_lbfgs(self.problem, self.density, point), False)
        return self

    def advance(self, iteration_count: int) -> Point:
        self.run.advance(1 + iteration_count, Progress("", False, ""))
        self.point = self.run.points[-1]
        return self.point

    def predict(self, point: Point, *, approximate: bool = False) -> Moments:
        """`approximate` gives only means, each from the block of the row's nearest neighbor."""
        latent = self.model.encoder.compute_latent(self.held_out_inputs, point)
        labels = ProjectionPredictor(self.model, point).labels
        if approximate and self.model.blocks:
            return Moments(labels.predict_by_block(latent, self.model.blocks), np.zeros((1, 1)))
        return labels.with_reduced_precision().predict(latent, return_variance=not approximate)

    def align_held_out(self, point: Point, target: Array) -> Array:
        """Return the held-out coordinates, rotated as the training rows best match `target`."""
        latent, target = self.model.compute_latent(point), target[self.model.rows]
        mean, target_mean = latent.mean(axis=0), target.mean(axis=0)
        rotation = orthogonal_procrustes(latent - mean, target - target_mean)[0]
        return (
            self.model.encoder.compute_latent(self.held_out_inputs, point) - mean
        ) @ rotation + target_mean


def fit_projection(
    model: ProjectionModel,
    selects_flexibility: bool,
    factory: PredictorFactory,
    folds: list[Fold],
    options: Options,
    rng: np.random.Generator,
) -> Result:
    """`model` is the one that MAP fits."""
    is_too_large = model.encoder.n_inputs * model.n_components > _MAX_SAMPLED_ENTRIES
    if (is_conditional := options.inference != "map" and is_too_large) and not folds:
        raise ValueError(
            "This projection is too large to sample, so its posterior needs held-out rows. "
            "Set cv, and give some classes more than one row."
        )
    with select_blas_threads(model.dataset.shape[0]):
        refits = [_Refit(model, fold, options.backend, rng) for fold in folds]
        if selects_flexibility and folds and "projection" not in model.priors:
            flexibility, points = _select_flexibility(model.labels, refits, folds, options)
            model = replace(model, flexibility=flexibility)
        else:
            points = [
                refit.start(model.flexibility_value).advance(options.max_iter) for refit in refits
            ]

    model = model.with_warm_start(refits[0].model, points[0]) if refits else model
    result = run_inference(model, factory, replace(options, inference="map"), rng)
    pairs, encoder = (
        list(zip(refits, points, strict=True)),
        {n: result.point[n] for n in model.encoder_dims},
    )
    if is_conditional:
        target = model.compute_latent(encoder)
        latent = np.concatenate([refit.align_held_out(point, target) for refit, point in pairs])
        conditional = ConditionalModel.from_model(model, encoder, _join_held_out(folds), latent)
        result = run_inference(conditional, factory, options, rng)
    elif options.inference != "map":
        result = run_inference(
            replace(model, is_map=False, warm_start=encoder), factory, options, rng
        )
    kernel = result.point if is_conditional else {}
    predictions = [refit.predict(point | kernel) for refit, point in pairs]
    result.calibration = _calibrate(model.labels, folds, predictions)
    return result


def _select_flexibility(
    labels: ClassLabels, refits: list[_Refit], folds: list[Fold], options: Options
) -> tuple[float, list[Point]]:
    """Raise it until the held-out loss is clearly worse. Return the best, with each fold's fit."""
    frequencies = np.bincount(labels.codes) / len(labels.codes)
    baseline_losses = -np.log(frequencies)[labels.codes[_join_held_out(folds)]]
    best, best_losses = (0.0, list[Point]()), np.array(np.inf)
    for flexibility in Progress("Calibrating", options.progressbar, "steps", _FLEXIBILITIES):
        # A fit that has found no signal has switched its kernel off, and would never recover.
        has_no_signal = not _is_clearly_worse(baseline_losses, best_losses, 2)
        for refit in refits:
            refit.start(flexibility, restart=has_no_signal)
        # An optimization that overfits is slow to end, so each is also checked early.
        for count in (
            (*_EARLY_CHECK_ITERATIONS, options.max_iter) if best[1] else (options.max_iter,)
        ):
            points = [refit.advance(min(count, options.max_iter)) for refit in refits]
            predictions = [
                r.predict(p, approximate=True) for r, p in zip(refits, points, strict=True)
            ]
            losses = _calibrate(labels, folds, predictions).compute_losses(labels)
            if not has_no_signal and _is_clearly_worse(losses, best_losses, 1):
                return best
            if all(refit.run.converged for refit in refits):
                break
            is_last_check = count == _EARLY_CHECK_ITERATIONS[-1] and best[1]
            if is_last_check and not _is_clearly_worse(baseline_losses, losses, 1):
                losses = best_losses
                break
        if losses.sum() < best_losses.sum() - _MIN_LOSS_DECREASE:
            best, best_losses = (flexibility, points), losses
    return best


def _is_clearly_worse(losses: Array, others: Array, standard_errors: float) -> bool:
    return bool(np.sum(losses - others) > standard_errors * np.linalg.norm(losses - others))
