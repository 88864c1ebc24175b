"""The inducing points from which MAP starts: their number, and where they are."""

import numpy as np

from bayesmanifold.backend.linalg import Index, Point
from bayesmanifold.backend.slices import select_spaced_indices
from bayesmanifold.gp import inducing
from bayesmanifold.gp.pivots import select_pivots
from bayesmanifold.models.gp import GPModel

_MAX_CANDIDATES = 4000
# The trace term at new inducing points, in nats: a quarter of the optimizer's least tolerance.
_GAP_PER_ENTRY = 2.5e-4
# Too few points hold the lengthscale up, so a fit that needs this factor more continues with them.
_MIN_INDUCING_GROWTH = 1.25


def add_inducing_points(model: GPModel, point: Point) -> Point:
    if not (model.is_map and model.inducing_count):
        return point
    latent = point["latent"]
    if model.has_automatic_count and (rows := _select_inducing_rows(model, point)) is not None:
        return point | {"inducing": latent[rows]}
    scaled = latent / model.compute_min_lengthscale(point)
    clusters = inducing.cluster_rows(scaled, model.inducing_count)
    return point | {"inducing": inducing.compute_centroids(latent, clusters)}


def _select_inducing_rows(model: GPModel, point: Point) -> Index | None:
    """Return rows that make every output's bound tight, or None if too many are needed."""
    index = select_spaced_indices(len(point["latent"]), _MAX_CANDIDATES)
    latent, selections = point["latent"][index], []
    for output in model.outputs:
        parameters = output.get_parameters(point)
        max_variance = 2 * _GAP_PER_ENTRY * float(parameters.common_noise_sd) ** 2
        pivots = select_pivots(parameters.kernel, latent, max_variance, model.inducing_count or 0)
        if pivots is None:
            return None
        selections.append(pivots)
    rows = selections[0] if len(selections) == 1 else np.unique(np.concatenate(selections))
    return index[rows] if len(rows) < (model.inducing_count or 0) else None


def refine_inducing_points(model: GPModel, point: Point) -> Point | None:
    """Return the point with more inducing points, if its kernel now needs clearly more."""
    if len(point["inducing"]) == model.inducing_count:
        return None
    refined = add_inducing_points(model, model.add_latent(point))
    min_count = min(_MIN_INDUCING_GROWTH * len(point["inducing"]), model.inducing_count or 0)
    return refined if len(refined["inducing"]) >= min_count else None
