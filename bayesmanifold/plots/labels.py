"""Plots of a classifier: kernel weights, projections and reliability."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import Dataset
from bayesmanifold.data.alignment import align_rows
from bayesmanifold.data.containers import Container
from bayesmanifold.plots import style
from bayesmanifold.plots.interface import Axes, Fitted

_RELIABILITY_BINS, _MAX_LABELED_FEATURES = 10, 40


class FittedClassifier(Fitted, Protocol):
    def predict_proba(self, X: object) -> Array: ...
    def _open_rows(self, X: object) -> Container: ...
    def _read_rows(self, container: Container) -> Dataset: ...


def plot_kernel_weights(
    fit: Fitted, *, credible: float | None = 0.9, ax: Axes | None = None
) -> Axes:
    """Plot each kernel's amplitude, with intervals after sampling: `plot_kernel_weights(fit)`."""
    posterior = fit._tree["posterior"]
    if "amplitude" not in posterior:
        raise ValueError(f"This {type(fit).__name__} has no kernel with an amplitude.")
    draws = posterior["amplitude"].to_numpy()
    draws = draws.reshape(*draws.shape[:2], -1)
    names = posterior["kernel"].to_numpy().tolist() if "kernel" in posterior.dims else ["kernel"]
    ax, ticks = style.ensure_axes(ax, (6, 1.5 + 0.5 * len(names))), np.arange(len(names))
    ax.barh(ticks, draws.mean(axis=(0, 1)), 0.6, color=style.COLORS[5], tick_label=names)
    if (bounds := style.compute_interval(draws, credible)) is not None:
        ax.hlines(ticks, bounds[0], bounds[1], color="black")
    ax.set(xlabel="weight (amplitude)", ylim=(len(names) - 0.5, -0.5))
    return ax


def plot_projections(fit: Fitted, n_components: int = 6) -> NDArray[np.object_]:
    """Show the leading `projections_` as images, as in `plot_projections(fit)[0, 0].figure`.

    Returns axes of shape (n_scales, n_components). Each row has one color scale, from blue
    (negative) to red; channels are averaged. A data matrix gives one panel, components by features.
    """
    import matplotlib.pyplot as plt

    if not hasattr(fit, "projections_") or not hasattr(fit, "scales_"):
        raise ValueError(f"A {type(fit).__name__} has no projections.")
    leading = [projection[:n_components] for projection in fit.projections_]
    if leading[0].ndim == 2:
        return np.array([[_plot_weight_matrix(fit, leading[0])]])
    height, width = len(leading), len(leading[0])
    figure = plt.figure(figsize=(1.3 * width + 1.2, 1.3 * height + 0.4), layout="constrained")
    grid = figure.subplots(height, width, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for scale, images, panels in zip(fit.scales_, leading, grid, strict=True):
        grayscale = images.reshape(*images.shape[:3], -1).mean(axis=3)
        for image, ax in zip(grayscale, panels, strict=True):
            mappable = ax.imshow(image, **_build_diverging_scale(grayscale))
        panels[0].set_ylabel(f"scale {scale}")
        figure.colorbar(mappable, ax=panels, aspect=10)
    for component, ax in enumerate(grid[0]):
        ax.set_title(f"component {component}", fontsize="small")
    return grid


def _plot_weight_matrix(fit: Fitted, weights: Array) -> Axes:
    ax, features = style.ensure_axes(None, (8, 4)), style.get_feature_labels(fit)
    image = ax.imshow(weights, aspect="auto", **_build_diverging_scale(weights))
    ax.figure.colorbar(image, label="weight")
    ax.set(xlabel="feature", ylabel="component", yticks=range(len(weights)))
    if len(features) <= _MAX_LABELED_FEATURES:
        ax.set_xticks(range(len(features)), map(str, features), rotation=90, parse_math=False)
    return ax


def _build_diverging_scale(values: Array) -> dict:
    limit = np.abs(values).max() + 1e-300
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}


def plot_reliability(
    fit: FittedClassifier, X: object = None, y: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot accuracy against confidence, with 90% intervals: `plot_reliability(fit, X, y)`.

    `X` and `y`, of shape (n_rows,), are test data. The default is the held-out calibration rows.
    """
    from scipy.stats import beta

    labels, calibration = fit._fit.dataset.class_labels, fit._fit.calibration
    if labels is None or calibration is None or (X is None) != (y is None):
        raise ValueError("plot_reliability requires a classifier, and both X and y or neither.")
    if X is None:
        if not len(calibration.rows):
            raise ValueError("fit has no held-out rows; pass X and y.")
        probabilities = np.exp(calibration.log_probabilities(calibration.means))
        expected = labels.classes[labels.codes[calibration.rows]]
    else:
        (expected,) = align_rows(fit._read_rows(container := fit._open_rows(X)), y=y)
        probabilities = fit.predict_proba(container)
    confidence, predicted = probabilities.max(axis=1), labels.classes[probabilities.argmax(axis=1)]
    bins = np.minimum(confidence * _RELIABILITY_BINS, _RELIABILITY_BINS - 1).astype(int)
    bins = np.unique(bins, return_inverse=True)[1]
    counts, correct = np.bincount(bins), np.bincount(bins, predicted == np.ravel(expected))
    mean_confidence, ax = np.bincount(bins, confidence) / counts, style.ensure_axes(ax, (5.5, 5.5))
    ax.plot(mean_confidence, correct / counts, "o-", color=style.COLORS[0])
    lower, upper = beta.interval(0.9, correct + 0.5, counts - correct + 0.5)
    ax.vlines(mean_confidence, lower, upper, color=style.COLORS[0])
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--", zorder=1)
    limits = -0.02, 1.02
    ax.set(xlabel="probability of the predicted class", ylabel="accuracy", xlim=limits, ylim=limits)
    return ax
