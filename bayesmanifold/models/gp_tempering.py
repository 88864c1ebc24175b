"""How strongly the data constrains a GP model's coordinates, which sets up its sampler."""

from functools import partial

import numpy as np

from bayesmanifold.backend.linalg import LOG_2PI, Array, Point
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.gp_curvature import compute_block_information
from bayesmanifold.models.problem import Funnels

# A short schedule cannot cool from a higher temperature.
_MAX_TEMPERATURE = 8.0
# Smooth warps of the coordinates follow the prior, however well each row is determined.
_MAX_NOISE_EXPONENT = 0.8
# Each parameter of a prior costs an eigendecomposition of this many coordinates.
_MAX_DENSE_FUNNEL_SIZE = 2000


def _compute_contractions(model: GPModel, point: Point) -> Array:
    """Return each row's conditional variances along its principal axes, over the prior's."""
    # Under a back constraint, a row with no observed entry has neither information nor a prior.
    ridge = 1e-9 * np.eye(model.n_components) / np.square(model.latent.rows.unit)
    information = compute_block_information(model, point)[1] + ridge
    ratios = np.linalg.solve(information, model.latent.compute_row_precision(point) + ridge)
    return np.linalg.eigvals(ratios).real.clip(1e-12, 1.0)


def _compute_log_volume(model: GPModel, point: Point) -> float:
    """Return the log volume of the coordinates' posterior over the prior's, as Laplace would."""
    return float(np.log(_compute_contractions(model, model.complete_point(point))).sum() / 2)


def compute_occam_factor(model: GPModel, optimum: Point) -> float:
    """Return that log volume, unless the optimum's objective has integrated the coordinates out."""
    is_integrated = "latent_sd" in optimum or any(p.integrates_latent for p in model.latent.priors)
    return 0.0 if is_integrated else _compute_log_volume(model, optimum)


def compute_temperature(model: GPModel, point: Point) -> float:
    """Return the temperature at which the embedding has the free energy of white noise.

    That is its gain in log-likelihood over its loss of entropy. Rows are then as mobile as they
    can be, since at a higher temperature white noise is the more probable.
    """
    if model.latent.prior_dims:
        return 1.0  # A learned prior would widen with the coordinates, without bound.
    point, gain = model.complete_point(point), 0.0
    for output in model.outputs:
        squares = output.centered[np.isfinite(output.centered)] ** 2
        gain += output.compute_log_likelihood(point, output.centered)
        gain += squares.size * (1 + LOG_2PI + np.log(squares.mean())) / 2
    entropy = -_compute_log_volume(model, point)
    return float(np.clip(gain / max(entropy, 1.0), 1.0, _MAX_TEMPERATURE))


def describe_funnels(model: GPModel) -> Funnels:
    latent = model.latent
    is_dense = (
        latent.rows.has_free_coordinates and np.prod(latent.rows.shape) <= _MAX_DENSE_FUNNEL_SIZE
    )
    return Funnels(
        partial(_compute_noise_exponent, model),
        tuple(latent.prior_dims) if is_dense else (),
        lambda point: np.sum(
            [prior.compute_dense_precision(point) for prior in latent.priors], axis=0
        ),
    )


def _compute_noise_exponent(model: GPModel, point: Point) -> float:
    """Return the mean derivative of the coordinates' log sd in the log noise level."""
    contractions = _compute_contractions(model, model.complete_point(point))
    return _MAX_NOISE_EXPONENT * float(1 - contractions.mean())
