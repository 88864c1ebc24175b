"""Plots of the latent space."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesmanifold.backend.linalg import Array
from bayesmanifold.plots import style
from bayesmanifold.plots.interface import Axes, Color, Fitted

_GRID_SIZE = 50


def plot_latent(
    fit: Fitted,
    color: Color = None,
    *,
    components: tuple[int, int] = (0, 1),
    uncertainty: bool = True,
    credible: float | None = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Plot `embedding_`, joined in time order if there are times, as in `plot_latent(fit, y)`.

    Parameters
    ----------
    color : array of shape (n_rows,), optional
        Classes or values. Text, categories and up to 12 distinct integers count as classes.
        A classifier's default is its training labels.
    components : pair of int
        The other components are held at their mean. A single component is plotted by row.
    uncertainty : bool
        Shade the background by the standard deviation of the map to data space, in data units.
    credible : float or None
        After NUTS or ADVI, the probability of each row's credible ellipse, or interval in 1-D,
        within the dominant embedding.
    """
    from matplotlib.collections import LineCollection
    from matplotlib.colors import LinearSegmentedColormap

    points, dataset = select_components(fit.embedding_, components), fit._fit.dataset
    ax = style.ensure_axes(ax)
    if color is None and (labels := dataset.class_labels):
        color = pd.Categorical.from_codes(labels.codes, labels.classes)
    groups = style.scatter_rows(ax, fit, points, color)
    if dataset.times:
        order = np.argsort(dataset.times.keys)
        breaks = np.flatnonzero(np.diff(dataset.times.sequence_codes[order])) + 1
        ax.plot(*np.insert(points[order], breaks, np.nan, axis=0).T, color="0.3", linewidth=0.6)
    if credible and fit._fit.inference != "map" and "latent" in fit._tree["posterior"]:
        draws = fit._tree["posterior"]["latent"].to_numpy()[fit._fit.dominant_chains]
        regions = _compute_credible_regions(draws, components, credible)
        for markers, rows in groups:
            markers.update_scalarmappable()
            lines = LineCollection(list(regions[rows]), linewidths=0.7, alpha=0.5, zorder=2)
            ax.add_collection(lines).set(color=markers.get_facecolor())
        ax.autoscale_view()
    label_components(ax, fit, components)
    if uncertainty and fit.n_components_ > 1 and hasattr(fit, "inverse_transform"):
        mesh, grid = build_latent_grid(fit, components, [ax.get_xlim(), ax.get_ylim()])
        sd = np.sqrt(
            fit._fit.user_predictor.predict_outputs(grid, calibrated=False).variance.mean(axis=1)
        )
        # The darkest shade is light enough for every marker to be visible on it.
        cmap = LinearSegmentedColormap.from_list("light_grays", ["white", "0.55"])
        shading = ax.pcolormesh(*mesh, sd.reshape(mesh[0].shape), cmap=cmap, shading="gouraud")
        shading.set_clim(vmin=0)
        ax.figure.colorbar(shading, ax=ax, shrink=0.8, label="standard deviation in data space")
    return ax


def _compute_credible_regions(draws: Array, components: tuple[int, int], credible: float) -> Array:
    """Return each row's outline, (n_rows, n_vertices, 2)."""
    levels = style.compute_quantile_levels(credible)
    draws = draws.reshape(-1, *draws.shape[2:]).swapaxes(0, 1)
    if draws.shape[2] == 1:
        bounds = np.quantile(draws[:, :, 0], levels, axis=1).T
        return np.stack(np.broadcast_arrays(bounds, np.arange(len(bounds))[:, None]), axis=2)
    draws = draws[:, :, list(components)]
    centered = draws - (means := draws.mean(axis=1, keepdims=True))
    factors = np.linalg.cholesky(centered.mT @ centered / draws.shape[1] + 1e-12 * np.eye(2))
    # The radius is an empirical quantile, so that a bimodal row gets a long ellipse.
    distances = np.linalg.norm(centered @ np.linalg.inv(factors).mT, axis=2)
    angles = np.linspace(0, 2 * np.pi, 40)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return means + np.quantile(distances, credible, axis=1)[:, None, None] * circle @ factors.mT


def select_components(latent: Array, components: tuple[int, int]) -> Array:
    """Return the plotted coordinates, (n_rows, 2)."""
    if latent.shape[1] == 1:
        return np.column_stack([latent, np.arange(len(latent))])
    if len(components) != 2 or not set(components) <= set(range(latent.shape[1])):
        raise ValueError(f"components must be two of 0 to {latent.shape[1] - 1}; got {components}.")
    return latent[:, list(components)]


def label_components(ax: Axes, fit: Fitted, components: tuple[int, int]) -> None:
    xlabel, ylabel = (f"component {index}" for index in components)
    ax.set(xlabel=xlabel, ylabel=ylabel if fit.n_components_ > 1 else "row")


def build_latent_grid(
    fit: Fitted, components: tuple[int, int], limits: ArrayLike
) -> tuple[Array, Array]:
    """Return a mesh over two components' (low, high) limits, and its nodes as latent points."""
    axes = (np.linspace(low, high, _GRID_SIZE) for low, high in np.asarray(limits))
    mesh = np.array(np.meshgrid(*axes))
    grid = np.tile(fit.embedding_.mean(axis=0), (_GRID_SIZE**2, 1))
    grid[:, list(components)] = mesh.reshape(2, -1).T
    return mesh, grid
