"""Plot of the automatic relevance determination weights."""

import numpy as np

from bayesmanifold.plots import style
from bayesmanifold.plots.interface import Axes, Fitted


def plot_relevance(fit: Fitted, *, ax: Axes | None = None) -> Axes:
    """Plot `relevance_` (0 to 1) of a Bayesian or multi-view GPLVM: `plot_relevance(fit)`."""
    ticks = np.arange(fit.embedding_.shape[1])
    if not hasattr(fit, "relevance_"):
        raise ValueError(f"A {type(fit).__name__} has no relevance_; use BayesianGPLVM.")
    by_view, ax, handles = np.atleast_2d(fit.relevance_), style.ensure_axes(ax, (7, 4)), []
    width = 0.8 / len(by_view)
    for index, relevance in enumerate(by_view):
        color, hatch = style.COLORS[index % len(style.COLORS)], ("", "//", "..", "xx")[index % 4]
        x = ticks + width * (index + 0.5) - 0.4
        handles.append(ax.bar(x, relevance, width, color=color, hatch=hatch))
    if hasattr(fit, "views_"):
        style.add_legend(ax, handles, fit.views_, "view")
    else:
        ax.bar_label(handles[0], fmt="%.3f", fontsize=8)
    ax.set(xlabel="component", ylabel="relevance", xticks=ticks, ylim=(0, 1.1))
    return ax
