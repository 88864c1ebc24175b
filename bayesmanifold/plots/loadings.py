"""Plot of a linear model's loadings."""

import numpy as np

from bayesmanifold.plots import style
from bayesmanifold.plots.interface import Axes, Fitted

_MAX_LABELED_FEATURES = 60


def plot_loadings(fit: Fitted, *, credible: float | None = 0.9, ax: Axes | None = None) -> Axes:
    """Plot `components_`, in data units for one latent unit, as in `plot_loadings(PPCA().fit(X))`.

    After NUTS or ADVI, pPCA's loadings get central intervals of probability `credible`.
    """
    features, posterior, bounds = style.get_feature_labels(fit), fit._tree["posterior"], None
    if not hasattr(fit, "components_"):
        raise ValueError(f"A {type(fit).__name__} has no loadings; use PPCA or DualPPCA.")
    if "loadings" in posterior:
        draws = fit._fit.dataset.restore_lengths(posterior["loadings"].to_numpy().mT)
        bounds = style.compute_interval(draws, credible)
    is_labeled, handles = len(features) <= _MAX_LABELED_FEATURES, []
    ax = style.ensure_axes(ax, (7, 2.5 + 0.22 * len(features) if is_labeled else 6))
    for index, values in enumerate(loadings := fit.components_):
        y = np.arange(len(features)) + 0.6 * ((index + 0.5) / len(loadings) - 0.5) * is_labeled
        color, marker = style.COLORS[index % len(style.COLORS)], "os^Dv"[index % 5]
        handles += ax.plot(values, y, marker if is_labeled else "-", color=color, markersize=5)
        if bounds is not None:
            lower, upper = bounds[:, index]
            ax.hlines(y, lower, upper, colors=color, alpha=1 if is_labeled else 0.3)
    if is_labeled:
        ax.set_yticks(range(len(features)), map(str, features), parse_math=False)
        ax.grid(axis="y", color="0.92")
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.set(xlabel="loading", ylabel="feature", ylim=(len(features) - 0.5, -0.5))
    style.add_legend(ax, handles, (f"component {index}" for index in range(len(loadings))))
    return ax
