"""Initial points of a GP model: from embeddings, or from a fit to a subsample."""

from dataclasses import replace
from typing import cast

import numpy as np

from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.backend.optimization import InitialPoint
from bayesmanifold.gp import inducing
from bayesmanifold.gp.sparse_rows import CandidateSearch
from bayesmanifold.latent.discriminative import compute_discriminants
from bayesmanifold.latent.embeddings import embed_pca, standardize_embedding
from bayesmanifold.latent.view_embedding import embed_views
from bayesmanifold.models.base import compute_noise_inflation
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.gp_inducing import add_inducing_points
from bayesmanifold.models.outputs import Features
from bayesmanifold.models.solvers import Exact

# At this multiple of the typical lengthscale a kernel is nearly linear, and has one optimum.
_LINEAR_WIDTH = 10.0
# A nearly linear start's amplitude over the signal's sd; its least slope and noise at unit scale.
_LINEAR_AMPLITUDE, _MIN_SLOPE, _MIN_LINEAR_NOISE = 2.0, 0.01, 1e-3
_EXACT_SUBSAMPLE_ROWS, _MIN_SUBSAMPLE_ROWS = 1000, 200
_MAX_SUBSAMPLE_COST = 8 * _EXACT_SUBSAMPLE_ROWS**3
_MAX_GROWTH = 15
# The operations of a gradient with missing values: in all, and over those without.
_MIN_IMPUTED_COST, _MIN_IMPUTED_COST_RATIO = 1e8, 8
_MAX_CANDIDATES = 4000
# Up to these sizes a fit is fast enough without a subsample.
_MAX_DIRECT_VARIATIONAL_ROWS = 2500
_MAX_DIRECT_EXACT_ROWS = 2000


def list_initial_points(model: GPModel, rng: np.random.Generator) -> list[InitialPoint]:
    rows = model.latent.rows
    if model.warm_start:
        return [InitialPoint(model.warm_start)]
    if not isinstance(model.init, str):
        return [_initialize_from_any(model, (model.init[0, rows.index] - rows.origin) / rows.unit)]
    if model.init == "random":
        return [_initialize_from_any(model, rng.normal(size=rows.shape))]
    values = model.fill_features()
    is_automatic = model.init == "auto"
    methods = model.latent.parameterization.embedding_methods if is_automatic else [model.init]
    embeddings = [model.compute_embedding(method, values) for method in methods]
    linear = []
    if "latent_sd" in model.dims:
        embedding, views = embeddings[0], model.dataset.views
        if is_automatic and views and len(views.sizes) > 1:
            embedding = embed_views([values[:, c] for c in views.column_slices], model.n_components)
        linear.append(_create_linear_point(model, embedding, values))
    if not is_automatic:
        return list(map(InitialPoint, [create_point(model, embeddings[0]), *linear]))
    if model.dataset.class_labels:
        embeddings.append(compute_discriminants(rows, values))
    embeddings += [
        embedding for prior in model.latent.priors for embedding in prior.propose_embeddings(values)
    ]
    points = [create_point(model, embedding) for embedding in embeddings]
    if not np.all(model.is_scale_invariant) and values.shape[1] > 1:
        points.append(_create_angular_point(model, values, points[0]))
    return list(map(InitialPoint, points + linear))


def sample_initial_point(model: GPModel, rng: np.random.Generator) -> InitialPoint | None:
    """Embed a Bayesian bootstrap of the columns, which are a GPLVM's independent observations.

    A user's own choice of `init` is kept, and a model that starts from a subsample is too large.
    """
    is_automatic = isinstance(model.init, str) and model.init == "auto" and not model.warm_start
    if not is_automatic or len(model.centered) > _EXACT_SUBSAMPLE_ROWS:
        return None
    values, methods = model.fill_features(), model.latent.parameterization.embedding_methods
    weighted = values * np.sqrt(rng.exponential(size=values.shape[1]))
    embedding = model.compute_embedding(methods[rng.integers(len(methods))], weighted)
    return InitialPoint(create_point(model, embedding))


def create_point(
    model: GPModel, embedding: Array, width: float = 1.0, noise: float | None = None
) -> Point:
    """`width` and `noise` are multiples of the typical lengthscale and of the data's scale."""
    embedding = standardize_embedding(embedding)
    # A column of zeros is a stationary point, and has no scale to constrain.
    is_constant = embedding.std(axis=0) < 1e-4
    embedding = embedding + 1e-3 * is_constant * np.random.default_rng(0).normal(
        size=embedding.shape
    )
    scales_by_column = model.outputs[0].spec.ard and "latent" not in model.priors
    scale = embedding.std(axis=0) if scales_by_column else np.ones(())
    point = model.latent.initialize(embedding / scale)
    for output in model.outputs:
        output.initialize(
            point, noise or model.latent.parameterization.initial_noise, width / scale
        )
    return add_inducing_points(model, point)


def _create_linear_point(model: GPModel, embedding: Array, values: Array) -> Point:
    """Start the variational bound from a linear regression of `values` on the embedding.

    Few inducing points cannot cover a narrow kernel in many dimensions. The variance that they
    leave unexplained then drives the amplitude to zero, or switches needed components off.
    """
    point, rows = create_point(model, embedding), model.latent.rows
    scores = ((point["latent"] - rows.origin) / rows.unit)[~rows.is_missing]
    scores, values = scores - scores.mean(axis=0), values[~rows.is_missing]
    loadings = np.linalg.lstsq(scores, values, rcond=1e-2)[0]
    residuals, information = values - scores @ loadings, np.zeros(model.n_components)
    prior_precision = np.diagonal(model.latent.compute_row_precision(point), axis1=-2, axis2=-1)
    inflation = compute_noise_inflation(model.dataset, model.n_components)
    for output in model.feature_outputs:
        columns = cast(Features, output.spec.source).columns
        noise = np.clip(inflation * np.mean(residuals[:, columns] ** 2), _MIN_LINEAR_NOISE, 1.0)
        # Noise alone gives each loading a variance, which adds up in a wide view.
        squares = np.mean(loadings[:, columns] ** 2, axis=1) - noise / len(values)
        slopes = np.sqrt(squares.clip(_MIN_SLOPE**2))
        information += squares.clip(0) * output.centered.shape[1] / noise
        output.set_value(point, "noise_sd", np.sqrt(noise) * output.scale)
        amplitude = _LINEAR_AMPLITUDE * np.sqrt(np.sum(slopes**2))
        output.set_value(point, "amplitude", amplitude * output.scale)
        output.set_value(point, "lengthscale", rows.unit * amplitude / slopes)
    point["latent_sd"] = np.full(rows.shape, (prior_precision + information / rows.unit**2) ** -0.5)
    return add_inducing_points(model, point)


def _create_angular_point(model: GPModel, values: Array, point: Point) -> Point:
    """Give each periodic component the angle in the principal plane of what remains unexplained."""
    is_invariant = np.broadcast_to(model.is_scale_invariant, model.n_components)
    latent, rows = point["latent"].copy(), model.latent.rows
    for component in np.flatnonzero(~is_invariant):
        scores = embed_pca(values, 2)
        latent[:, component] = angle = np.arctan2(*(scores / scores.std(axis=0).clip(1e-9)).T)
        harmonics = np.column_stack([np.cos(angle), np.sin(angle), np.ones(len(angle))])
        values = values - harmonics @ np.linalg.lstsq(harmonics, values)[0]
    if is_invariant.any():
        scores = embed_pca(values, int(is_invariant.sum()))
        origin, unit = (
            np.resize(v, model.n_components)[is_invariant] for v in (rows.origin, rows.unit)
        )
        latent[:, is_invariant] = origin + unit * scores / scores.std(axis=0).clip(1e-9)
    return add_inducing_points(model, model.adapt_point(point | {"latent": latent}))


def _initialize_from_any(model: GPModel, embedding: Array) -> InitialPoint:
    """Coordinates that are unrelated to the data are first optimized under a fixed, wide kernel."""
    point = create_point(model, embedding)
    narrow, wide = (create_point(model, embedding, width, 1.0) for width in (1.0, _LINEAR_WIDTH))
    if model.compute_log_likelihood(narrow) > model.compute_log_likelihood(wide):
        return InitialPoint(point)
    return InitialPoint(
        point, {name: wide[name] for output in model.outputs for name in output.dims}
    )


def select_subsample(model: GPModel) -> tuple[GPModel, Index] | None:
    """Return the model of a subsample to fit first, and its distinct rows' indices."""
    row_count, select = len(model.centered), inducing.select_spaced_rows
    is_small = (
        model.latent.parameterization.is_variational and row_count <= _MAX_DIRECT_VARIATIONAL_ROWS
    )
    is_large = model.inducing_count or row_count > _MAX_DIRECT_EXACT_ROWS
    if not (is_large and _starts_from_embedding(model)) or is_small:
        return None
    if model.inducing_count and row_count > 2 * _MAX_GROWTH * _EXACT_SUBSAMPLE_ROWS:
        # This subsample has one of its own.
        index, solver = select(model.centered, row_count // _MAX_GROWTH), model.solver
    else:
        min_count = max(_MIN_SUBSAMPLE_ROWS, 2 * model.n_components)
        index = select(model.centered, max(_EXACT_SUBSAMPLE_ROWS, min_count))
        cost = inducing.estimate_exact_cost(np.isnan(model.centered[index]))
        count = int(len(index) / np.cbrt(max(1.0, cost / _MAX_SUBSAMPLE_COST)))
        index, solver = select(model.centered, max(min_count, count)), Exact()
    dataset = model.dataset.take_subsample(model.latent.rows.index[index])
    return model.build_map_model(dataset, solver), index


def extend_subsample(
    model: GPModel, subsample: GPModel, index: Index, optimum: Point
) -> InitialPoint:
    """Initialize each other row at the subsample's point with the lowest expected squared error.

    A labelled row considers only the points of its own class, if there are any.
    """
    optimum = subsample.add_latent(optimum)
    offered = inducing.select_spaced_rows(subsample.centered, _MAX_CANDIDATES)
    candidates, classes = optimum["latent"][offered], _get_classes(model)
    point = {"inducing": candidates} | optimum
    search = CandidateSearch(
        [output.compute_sparse_rows(point) for output in subsample.feature_outputs]
    )
    latent = np.empty(model.latent.rows.shape)
    for code in np.unique(classes):
        rows, is_allowed = classes == code, _get_classes(subsample)[offered] == code
        allowed = candidates[is_allowed | ~is_allowed.any()]
        centered = model.centered[rows] + (model.dataset.mean - subsample.dataset.mean)
        latent[rows] = allowed[search.select_candidates(centered, allowed)[0]]
    # Rows at one candidate would give inducing points that coincide, and never separate.
    latent += 1e-3 * model.latent.rows.unit * np.random.default_rng(0).normal(size=latent.shape)
    latent[index] = subsample.expand_rows(optimum["latent"])
    if "latent_sd" in optimum:
        optimum["latent_sd"] = np.full(latent.shape, np.median(optimum["latent_sd"], axis=0))
    return InitialPoint(add_inducing_points(model, model.adapt_point(optimum | {"latent": latent})))


def build_imputed_model(model: GPModel) -> GPModel | None:
    """Return the model of linearly imputed data to fit first, if missing values cost far more.

    They do only in a wide table, whose rows have enough observed entries to be located anyway.
    """
    missing, rows = np.isnan(model.centered), model.latent.rows
    if not _starts_from_embedding(model) or model.inducing_count:
        return None
    if inducing.estimate_exact_cost(missing) < max(
        _MIN_IMPUTED_COST, _MIN_IMPUTED_COST_RATIO * len(missing) ** 3
    ):
        return None
    scales = np.hstack(
        [np.full(output.centered.shape[1], output.scale) for output in model.feature_outputs]
    )
    filled = np.where(
        missing & ~rows.is_missing[:, None], scales * model.fill_features(), model.centered
    )
    values = model.expand_rows(filled) + model.dataset.mean
    imputed = model.build_map_model(replace(model.dataset, values=values))
    # What still is missing, such as whole rows, may cost as much as before.
    return imputed if np.isnan(imputed.centered).sum() < missing.sum() else None


def adopt_optimum(model: GPModel, other: GPModel, optimum: Point) -> InitialPoint:
    """Start from the optimum of a model of other values in the same rows."""
    point = dict(other.add_latent(optimum))
    for name in point.keys() & DISTINCT_NAMES:
        point[name] = model.select_rows(other.expand_rows(point[name]))
    return InitialPoint(model.adapt_point(point))


def _starts_from_embedding(model: GPModel) -> bool:
    return isinstance(model.init, str) and model.init != "random" and not model.warm_start


def _get_classes(model: GPModel) -> Index:
    labels, index = model.dataset.class_labels, model.latent.rows.index
    return labels.codes[index] if labels else np.zeros(len(index), np.intp)
