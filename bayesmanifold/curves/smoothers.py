"""Scatterplot smoothers of binned data, each over a whole range of smoothing parameters.

`weights` has one column, or one for each feature if values are missing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.curves.grid import Grid

_LAMBDAS = np.geomspace(1e12, 1e-4, 97)  # the spline's smoothing parameters
_LOESS_SPANS = np.geomspace(8, 0.01, 20)
_RIDGE = 1e-10


class RegularizationPath(NamedTuple):
    """Fits in order of increasing degrees of freedom."""

    df: Array
    explained_squares: Array
    evaluate_fit: Callable[[float], Array]  # from a fractional index to the values at the nodes


class DemmlerReinschBasis(NamedTuple):
    """`splines @ transform` diagonalizes both the information and the roughness penalty."""

    splines: Array
    transform: Array
    information: Array
    penalty: Array
    penalty_scale: float  # the factor that gave the grid's penalty the information's trace

    @classmethod
    def from_weights(cls, grid: Grid, weights: Array) -> DemmlerReinschBasis:
        splines, penalty = grid.build_basis()
        gram = np.array([splines.T * column @ splines for column in weights.T])
        trace = gram.trace(axis1=1, axis2=2).mean()
        scale = trace / penalty.trace()
        total = gram + scale * penalty + _RIDGE * trace / len(penalty) * np.eye(len(penalty))
        whitening = np.linalg.inv(np.linalg.cholesky(total))
        information, axes = np.linalg.eigh(whitening @ gram @ whitening.mT)
        transform = whitening.mT @ axes
        penalty = scale * np.sum(transform * (penalty @ transform), axis=1)
        penalty = penalty * (penalty > 1e-14)
        return cls(splines, transform, np.maximum(information, 0), penalty, scale)

    def compute_gains(self, lambdas: Array) -> Array:
        return 1 / (self.information + lambdas[..., None, None] * self.penalty + _RIDGE)

    def find_smoothing_parameter(self, df: float) -> float:
        path_df = (self.compute_gains(_LAMBDAS) * self.information).sum(axis=2).mean(axis=1)
        return float(np.exp(np.interp(df, path_df, np.log(_LAMBDAS))))


def fit_spline_path(grid: Grid, weights: Array, sums: Array) -> RegularizationPath:
    """Fit cubic smoothing splines, or thin-plate splines for a surface."""
    basis = DemmlerReinschBasis.from_weights(grid, weights)
    batched = (sums.T @ basis.splines).reshape(weights.shape[1], -1, basis.splines.shape[1])
    scores, gains = batched @ basis.transform, basis.compute_gains(_LAMBDAS)
    shrinkage = gains * basis.information

    def evaluate_fit(index: float) -> Array:
        smoothing = np.asarray(_LAMBDAS[0] * (_LAMBDAS[1] / _LAMBDAS[0]) ** index)
        coefficients = scores * basis.compute_gains(smoothing)[:, None] @ basis.transform.mT
        return basis.splines @ coefficients.reshape(sums.shape[1], -1).T

    explained = (gains * (2 - shrinkage)).reshape(len(gains), -1) @ (scores**2).sum(axis=1).ravel()
    return RegularizationPath(shrinkage.sum(axis=2).mean(axis=1), explained, evaluate_fit)


def fit_loess_path(grid: Grid, weights: Array, sums: Array) -> RegularizationPath:
    """Fit local linear regressions with tricube weights; local arcs for a closed curve.

    Local lines would shrink a closed curve.
    """
    occupied, scale = np.flatnonzero(total := weights.sum(axis=1)), grid.span.max()
    offsets = (grid.nodes.T[:, None, occupied] - grid.nodes.T[..., None]) / scale
    if grid.closed:
        offsets = (offsets + 0.5) % 1 - 0.5
    distances = np.sqrt(np.sum(offsets**2, axis=0))
    if grid.closed:
        offsets = np.concatenate([np.sin(2 * np.pi * offsets), 1 - np.cos(2 * np.pi * offsets)])
    terms = np.concatenate([np.ones_like(offsets[:1]), offsets])
    order = distances.argsort(axis=1)
    coverage = total[occupied][order].cumsum(axis=1) / total.sum()
    ranked = np.take_along_axis(distances, order, axis=1)
    min_radii = ranked[:, min(len(occupied) - 1, 2 * len(terms))] + grid.step.max() / scale

    fits, df = [], []
    for span in _LOESS_SPANS:
        radii = np.array([np.interp(span, *row) for row in zip(coverage, ranked, strict=True)])
        ratios = np.minimum(distances / np.maximum(radii * max(span, 1), min_radii)[:, None], 1)
        complement = 1 - ratios * ratios * ratios
        weighted = terms.swapaxes(0, 1) * (complement * complement * complement)[:, None]
        moments = np.stack([weighted * term[:, None] @ weights[occupied] for term in terms])
        moments = moments.transpose(1, 3, 0, 2)
        ridge = 1e-7 * np.diagonal(moments, axis1=2, axis2=3) + 1e-14 * total.sum()
        intercept_row = np.linalg.inv(moments + ridge[..., None] * np.eye(len(terms)))[:, :, 0]
        fits.append(np.vecdot(intercept_row, (weighted @ sums[occupied]).mT))
        df.append(np.sum(intercept_row[..., 0] * weights, axis=0).mean())

    def evaluate_fit(index: float) -> Array:
        lower = min(int(index), len(fits) - 2)
        return fits[lower] + (index - lower) * (fits[lower + 1] - fits[lower])

    explained = [np.sum(values * (2 * sums - weights * values)) for values in fits]
    return RegularizationPath(np.maximum.accumulate(df), np.array(explained), evaluate_fit)


SMOOTHERS = {"spline": fit_spline_path, "loess": fit_loess_path}
