"""Plot of the fitted surface in data space."""

import numpy as np
from scipy.spatial import KDTree

from bayesmanifold.plots import style
from bayesmanifold.plots.curves import CURVE_POINT_COUNT
from bayesmanifold.plots.interface import Axes3D, Color, Features, Fitted
from bayesmanifold.plots.latent import build_latent_grid


def plot_surface(
    fit: Fitted, color: Color = None, *, features: Features = None, ax: Axes3D | None = None
) -> Axes3D:
    """Draw the first two components' surface, or one's curve, in data units: `plot_surface(fit)`.

    `color` is as for `plot_latent`. `features` are three column labels: by default the first three.
    """
    if not hasattr(fit, "inverse_transform"):
        raise ValueError(f"A {type(fit).__name__} has no inverse_transform.")
    features = style.get_feature_labels(fit)[:3] if features is None else list(features)
    if len(features) != 3:
        raise ValueError(f"features must have three column labels; got {features}.")
    columns, names = style.find_features(fit, features)
    latent, predictor = fit.embedding_[:, :2], fit._fit.user_predictor
    axes: Axes3D = style.ensure_axes(ax, (7, 6.5), is_3d=True)
    style.scatter_rows(axes, fit, fit._tree["observed_data"]["X"].to_numpy()[:, columns], color)
    if fit.n_components_ == 1:
        grid = np.linspace(latent.min(axis=0), latent.max(axis=0), CURVE_POINT_COUNT)
        axes.plot(
            *predictor.predict_outputs(grid, calibrated=False).mean[:, columns].T, color="0.2"
        )
    else:
        limits = np.column_stack([latent.min(axis=0), latent.max(axis=0)])
        mesh, grid = build_latent_grid(fit, (0, 1), limits)
        points, tree = (
            predictor.predict_outputs(grid, calibrated=False).mean[:, columns],
            KDTree(latent),
        )
        # Far from the training rows the posterior mean reverts to the prior's, and is not drawn.
        radius = np.quantile(tree.query(latent, [min(4, len(latent))])[0], 0.9)
        points[tree.query(grid[:, :2])[0] > max(radius, np.ptp(limits) / len(mesh[0]))] = np.nan
        axes.plot_wireframe(*points.T.reshape(3, *mesh[0].shape), color="0.35", linewidth=0.4)
    style.set_axis_labels(axes, names)
    axes.set_box_aspect(None, zoom=0.9)
    return axes
