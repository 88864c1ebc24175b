"""Plot of the held-out coverage of a fit's intervals."""

from typing import Protocol

import numpy as np
import pandas as pd

from bayesmanifold.plots import style
from bayesmanifold.plots.interface import Axes
from bayesmanifold.results.diagnostics import NOMINAL_COVERAGE, Diagnosis

_MAX_LABELED_FEATURES = 50
_BAND_PROBABILITY, _BAND_STANDARD_ERRORS = 0.95, 1.96
_BAND_STYLE: dict = {"color": "0.85", "linewidth": 0, "label": "95% sampling band"}
_NOMINAL_STYLE: dict = {"color": "0.4", "linestyle": "--", "linewidth": 1, "label": "nominal"}


class Diagnosable(Protocol):
    def diagnose(self) -> Diagnosis: ...


def plot_calibration(fit: Diagnosable, *, axes: tuple[Axes, Axes] | None = None) -> list[Axes]:
    """Plot the coverage of held-out entries that `diagnose` measures: `plot_calibration(fit)`.

    Returns two axes: observed against nominal coverage, and each feature's coverage by 90%
    intervals. A calibrated model's points lie in the gray bands, each with probability 0.95.
    """
    import matplotlib.pyplot as plt

    if not hasattr(fit, "impute"):
        raise ValueError(f"A {type(fit).__name__} imputes no values; use plot_reliability.")
    if (diagnosis := fit.diagnose()).calibration.empty:
        raise ValueError(f"fit has no held-out entries. {diagnosis.notes[-1]}")
    if axes is None:
        figure = plt.figure(figsize=(11, 4.6), layout="constrained")
        axes = tuple(figure.subplots(1, 2, width_ratios=(2, 3)))
    level_axes, feature_axes = axes
    _plot_levels(level_axes, diagnosis.calibration)
    _plot_features(feature_axes, diagnosis.feature_coverage)
    return [level_axes, feature_axes]


def _plot_levels(ax: Axes, calibration: pd.DataFrame) -> None:
    nominal = calibration.index.to_numpy()
    margin = _BAND_STANDARD_ERRORS * calibration["coverage_se"].to_numpy()
    ax.fill_between(nominal, nominal - margin, nominal + margin, **_BAND_STYLE)
    ax.axline((0, 0), slope=1, **_NOMINAL_STYLE)
    ax.plot(calibration["coverage"], "o-", color=style.COLORS[0], markersize=4, label="held out")
    limits = -0.02, 1.02
    ax.set(xlabel="nominal coverage", ylabel="observed coverage", xlim=limits, ylim=limits)
    ax.legend(loc="upper left", frameon=False)


def _plot_features(ax: Axes, features: pd.DataFrame) -> None:
    from scipy.stats import binom

    ticks, counts = np.arange(len(features)), features["entries"].to_numpy()
    bounds = binom.interval(_BAND_PROBABILITY, counts, NOMINAL_COVERAGE)
    lower, upper = np.divide(bounds, np.where(counts, counts, np.nan)).repeat(2, axis=1)
    ax.fill_between((ticks[:, None] + [-0.5, 0.5]).ravel(), lower, upper, **_BAND_STYLE)
    ax.axhline(NOMINAL_COVERAGE, **_NOMINAL_STYLE)
    is_labeled = len(features) <= _MAX_LABELED_FEATURES
    coverage, size = features["coverage"].to_numpy(), 5 if is_labeled else 2.5
    ax.plot(ticks, coverage, "o", color=style.COLORS[0], markersize=size)
    if is_labeled:
        names = list(map(str, features.index))
        rotation = 90 if len(names) * max(map(len, names)) > _MAX_LABELED_FEATURES else 0
        ax.set_xticks(ticks, names, rotation=rotation, fontsize="small", parse_math=False)
    ax.set(xlabel="feature", ylabel=f"coverage of {NOMINAL_COVERAGE:.0%} intervals")
    ax.set(xlim=(-0.5, len(features) - 0.5), ylim=(min(0.6, ax.get_ylim()[0]), 1.01))
