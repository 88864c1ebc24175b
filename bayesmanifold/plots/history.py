"""Plots of the optimization history."""

import numpy as np

from bayesmanifold.plots import style
from bayesmanifold.plots.curves import scatter_training_data
from bayesmanifold.plots.interface import Animation, Axes, Color, Fitted
from bayesmanifold.plots.latent import label_components, select_components


def plot_history(fit: Fitted, *, ax: Axes | None = None) -> Axes:
    """Plot the objective (nats; D² for a principal curve) by iteration: `plot_history(fit)`."""
    values, ax = fit._tree["history"]["objective"].to_numpy(), style.ensure_axes(ax, (7, 4))
    ax.plot(values, color=style.COLORS[0], marker="o", markersize=3 if len(values) < 50 else 0)
    ax.set(xlabel="iteration", ylabel=_get_objective_name(fit))
    ax.locator_params(axis="x", integer=True)
    return ax


def animate_history(
    fit: Fitted,
    color: Color = None,
    *,
    components: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Animation:
    """Animate the latent coordinates or the curve, as in `animate_history(fit).save("fit.gif")`.

    Requires `keep_history=True`. `color` and `components` are as for `plot_latent`.
    """
    from matplotlib.animation import FuncAnimation

    history, name = fit._tree["history"], _get_objective_name(fit)
    if "latent" not in history:
        raise ValueError("fit has no history of latent coordinates; set keep_history=True.")
    if "curve" in history:
        ax, _, to_display = scatter_training_data(fit, color, None, ax)
        curves = fit._fit.dataset.restore_values(history["curve"].to_numpy())
        frames = np.array(list(map(to_display, curves)))
        lines, groups = ax.plot(*frames[-1].T, color="black", zorder=4), []
    else:
        frames = np.stack([select_components(z, components) for z in history["latent"].to_numpy()])
        ax = style.ensure_axes(ax)
        lines, groups = [], style.scatter_rows(ax, fit, frames[-1], color)
        label_components(ax, fit, components)
        ax.update_datalim(frames.reshape(-1, 2))
        ax.autoscale_view()

    def draw_frame(index: int) -> list:
        for line in lines:
            getattr(line, "set_data_3d", line.set_data)(frames[index].T)
        for markers, rows in groups:
            markers.set_offsets(frames[index][rows])
        ax.set_title(f"iteration {index}: {name} {history['objective'].to_numpy()[index]:,.6g}")
        return []

    return FuncAnimation(ax.figure.figure, draw_frame, frames=len(frames), interval=80)


def _get_objective_name(fit: Fitted) -> str:
    return "D²" if hasattr(fit, "d2_") else "objective"
