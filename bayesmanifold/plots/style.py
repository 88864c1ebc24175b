"""Colors, legends and scatter plots that the plots share. Matplotlib is imported on first use."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from bayesmanifold.backend.linalg import Array, Mask
from bayesmanifold.data.alignment import align_rows
from bayesmanifold.plots.interface import Axes, Color, Fitted, Markers

#: Okabe and Ito's colorblind-safe palette.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>PXh"
_MAX_INTEGER_CLASSES, _MAX_LEGEND_ENTRIES = 12, 40

#: Each collection of markers, with the rows in it.
type MarkerGroups = list[tuple[Markers, Mask | slice]]


def ensure_axes(ax: Axes | None, size: tuple[float, float] = (7, 5.5), is_3d: bool = False) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    figure = plt.figure(figsize=size, layout="constrained")
    return figure.add_subplot(projection="3d" if is_3d else None)


def compute_quantile_levels(credible: float) -> Array:
    """Return the lower and upper levels of a central interval of probability `credible`."""
    if not 0 < credible < 1:
        raise ValueError(f"credible must be between 0 and 1; got {credible}.")
    return np.array([1 - credible, 1 + credible]) / 2


def compute_interval(draws: Array, credible: float | None) -> Array | None:
    """Return the bounds, (2, ...), of draws of shape (chain, draw, ...); None for a single draw."""
    if not credible or draws.shape[1] == 1:
        return None
    return np.quantile(draws, compute_quantile_levels(credible), axis=(0, 1))


def get_feature_labels(fit: Fitted) -> list[Hashable]:
    return fit._tree["observed_data"].indexes["feature"].tolist()


def find_features(fit: Fitted, features: Sequence[Hashable]) -> tuple[list[int], list[str]]:
    """Return the features' column indices and axis labels."""
    labels = get_feature_labels(fit)
    if not features or not set(features) <= set(labels):
        raise ValueError(f"features must be column labels of the training data; got {features}.")
    names = [label if isinstance(label, str) else f"feature {label}" for label in features]
    return list(map(labels.index, features)), names


def set_axis_labels(ax: Axes, names: Sequence[str]) -> None:
    for axis, name in zip("xyz", names, strict=False):
        getattr(ax, f"set_{axis}label")(name, parse_math=False)


def add_legend(ax: Axes, handles: Sequence, labels: Iterable, title: Hashable = None) -> None:
    if len(handles) > _MAX_LEGEND_ENTRIES:
        return
    layout: dict = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.11), "frameon": False}
    labels, title = list(map(str, labels)), None if title is None else str(title)
    legend = ax.legend(handles, labels, title=title, ncols=min(len(handles), 5), **layout)
    for text in [*legend.get_texts(), legend.get_title()]:
        text.set_parse_math(False)  # dollar signs in labels are literal


def scatter_rows(ax: Axes, fit: Fitted, points: Array, color: Color) -> MarkerGroups:
    """Draw one point for each training row, colored by class or by value."""
    size = float(np.clip(8000 / len(points), 4, 30))
    style: dict = {"s": size, "edgecolors": "white", "linewidths": size / 60, "zorder": 3}
    if color is None:
        return [(ax.scatter(*points.T, color=COLORS[0], **style), slice(None))]
    if np.shape(aligned := align_rows(fit._fit.dataset, color=color)[0]) != (len(points),):
        raise ValueError(f"color must have one entry for each of the {len(points)} rows.")
    values = pd.Series(aligned).reset_index(drop=True).infer_objects()
    groups: MarkerGroups = []
    names = []
    if _is_categorical(values):
        classes = pd.Categorical(values).remove_unused_categories()
        for code, name in enumerate(classes.categories):
            rows = classes.codes == code
            marker, fill = _MARKERS[code % len(_MARKERS)], COLORS[code % len(COLORS)]
            groups.append((ax.scatter(*points[rows].T, color=fill, marker=marker, **style), rows))
            names.append(name)
    else:
        rows = values.notna().to_numpy()
        mapping: dict = {"c": values[rows].to_numpy(dtype=float), "cmap": "viridis"}
        groups.append((markers := ax.scatter(*points[rows].T, **style | mapping), rows))
        bar = ax.figure.colorbar(markers, ax=ax, shrink=0.8, pad=0.12 if ax.name == "3d" else 0.05)
        bar.set_label("color value" if values.name is None else str(values.name), parse_math=False)
    if (rows := values.isna().to_numpy()).any():
        groups.append((ax.scatter(*points[rows].T, color="0.6", **style), rows))
        names.append("missing")
    if names:
        add_legend(ax, [markers for markers, _ in groups[-len(names) :]], names, values.name)
    return groups


def _is_categorical(values: pd.Series) -> bool:
    if values.dtype.kind not in "iuf":
        return True
    return values.nunique() <= _MAX_INTEGER_CLASSES and bool((values.dropna() % 1 == 0).all())
