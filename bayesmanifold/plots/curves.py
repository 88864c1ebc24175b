"""Plots of a principal curve."""

from collections.abc import Callable
from typing import cast

import numpy as np
from scipy.special import ndtri

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.linear.estimation import compute_standard_signs
from bayesmanifold.plots import style
from bayesmanifold.plots.interface import Axes, Axes3D, Color, Features, Fitted

CURVE_POINT_COUNT = 300
_MAX_PROJECTION_LINES, _MAX_PANELS = 1000, 12
_BAND_STYLE: dict = {"color": style.COLORS[4], "linewidth": 0, "zorder": 3.5}


def plot_curve(
    fit: Fitted,
    color: Color = None,
    *,
    features: Features = None,
    projections: bool = True,
    credible: float | None = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw a `PrincipalCurve` in data units, as in `plot_curve(fit, features=["a", "b"])`.

    Parameters
    ----------
    color : array of shape (n_rows,), optional
        As for `plot_latent`.
    features : two or three column labels, optional
        By default all columns if there are at most three, or else the first two principal axes.
    projections : bool
        Draw a line from each row to its projection, for up to 1000 rows.
    credible : float or None
        The probability of the pointwise band.
    """
    _, points, sd = _evaluate_curve(fit)
    ax, rows, to_display = scatter_training_data(fit, color, features, ax)
    if projections:
        subset = slice(None, None, -(-len(rows) // _MAX_PROJECTION_LINES))
        ends = to_display(fit._fit.user_predictor.predict_outputs(fit.embedding_[subset]).mean)
        lines = np.stack([rows[subset], ends, np.full_like(ends, np.nan)], axis=1)
        ax.plot(*lines.reshape(-1, ends.shape[1]).T, color="0.7", linewidth=0.6, zorder=1)
    path = to_display(points)
    if credible:
        normal_sd = np.sqrt(np.sum(sd**2, axis=1, keepdims=True) / max(points.shape[1] - 1, 1))
        _draw_band(ax, path, ndtri(style.compute_quantile_levels(credible)[1]) * normal_sd)
    ax.plot(*path.T, color="black", linewidth=1.5, zorder=4)
    return ax


def plot_features(
    fit: Fitted, features: Features = None, *, credible: float | None = 0.9
) -> list[Axes]:
    """Plot each feature against arc length, as in `plot_features(fit, ["a", "b"])`.

    `fit` is a `PrincipalCurve`. `features` are column labels: by default the first twelve.
    """
    import matplotlib.pyplot as plt

    arcs, points, sd = _evaluate_curve(fit)
    observed = fit._tree["observed_data"]["X"].to_numpy()
    features = style.get_feature_labels(fit)[:_MAX_PANELS] if features is None else list(features)
    columns, names = style.find_features(fit, features)
    width, height = min(len(columns), 3), -(-len(columns) // 3)
    figure = plt.figure(figsize=(3.6 * width, 2.6 * height), layout="constrained")
    for index, (column, name) in enumerate(zip(columns, names, strict=True), 1):
        ax = figure.add_subplot(height, width, index)
        style.scatter_rows(ax, fit, np.column_stack([fit.embedding_, observed[:, column]]), None)
        ax.plot(arcs, points[:, column], color="black", zorder=4)
        if credible:
            offsets = np.outer(ndtri(style.compute_quantile_levels(credible)), sd[:, column])
            ax.fill_between(arcs, *points[:, column] + offsets, alpha=0.5, **_BAND_STYLE)
        style.set_axis_labels(ax, ["arc length", name])
    return figure.axes


def scatter_training_data(
    fit: Fitted, color: Color, features: Features, ax: Axes | None
) -> tuple[Axes, Array, Callable[[Array], Array]]:
    """Return the axes, the rows' displayed coordinates, and the map from data space to those."""
    values, labels = fit._tree["observed_data"]["X"].to_numpy(), style.get_feature_labels(fit)
    if features is None and len(labels) > 3 and hasattr(fit, "impute"):
        center, values = np.nanmean(values, axis=0), fit.impute(values)
        axes = compute_spectrum(values, 2).axes
        axes, names = axes * compute_standard_signs(axes), ["principal axis 0", "principal axis 1"]

        def to_display(points: Array) -> Array:
            return (points - center) @ axes
    else:
        if len(features := labels if features is None else list(features)) not in (2, 3):
            raise ValueError(f"features must have two or three column labels; got {features}.")
        columns, names = style.find_features(fit, features)

        def to_display(points: Array) -> Array:
            return points[:, columns]

    ax = style.ensure_axes(ax, (7, 6), is_3d=len(names) == 3)
    style.scatter_rows(ax, fit, rows := to_display(values), color)
    style.set_axis_labels(ax, names)
    ax.set_aspect("equal", adjustable="datalim")
    return ax, rows, to_display


def _evaluate_curve(fit: Fitted) -> tuple[Array, Array, Array]:
    """Return arc lengths over the whole curve, the points there and their standard deviations."""
    if not hasattr(fit, "length_"):
        raise ValueError(f"fit must be a fitted PrincipalCurve; got a {type(fit).__name__}.")
    arcs = np.linspace(0, fit.length_, CURVE_POINT_COUNT)
    points, variances = fit._fit.user_predictor.predict_outputs(arcs[:, None])
    return arcs, points, np.sqrt(variances)


def _draw_band(ax: Axes, path: Array, radii: Array) -> None:
    tangents = np.gradient(path, axis=0)
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True) + 1e-300
    if path.shape[1] == 2:
        offsets = radii * tangents[:, ::-1] * [-1, 1]
        ax.fill(*np.vstack([path + offsets, (path - offsets)[::-1]]).T, alpha=0.5, **_BAND_STYLE)
        return
    # Parallel transport of one normal keeps the tube from twisting.
    normals = [np.eye(3)[np.abs(tangents[0]).argmin()]]
    for tangent in tangents:
        normal = normals[-1] - normals[-1] @ tangent * tangent
        normals.append(normal / (np.linalg.norm(normal) + 1e-300))
    angles = np.linspace(0, 2 * np.pi, 13)[:, None, None]
    circles = np.cos(angles) * normals[1:] + np.sin(angles) * np.cross(tangents, normals[1:])
    cast(Axes3D, ax).plot_surface(*(path + radii * circles).T, alpha=0.3, **_BAND_STYLE)
