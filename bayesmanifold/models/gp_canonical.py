"""One form of a GP model, whatever the units and the order of its rows and columns.

A long optimization magnifies rounding error until it ends at another optimum. Standardizing,
rounding and sorting the data makes the arithmetic identical.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.backend.optimization import Iterate
from bayesmanifold.models.gp import GPModel

# Far below the noise floor, and far above rounding error.
_RESOLUTION = 2.0**-16


def _sort_rows(half_integers: Array) -> Index:
    """Return `np.lexsort(half_integers.T)`. Comparing bytes stops at the first key that differs."""
    keys = ((2 * half_integers[:, ::-1]).astype(np.int64) + 2**62).astype(">u8", order="C")
    return np.argsort(keys.view(f"S{8 * keys.shape[1]}")[:, 0], stable=True)


def find_canonical_form(model: GPModel) -> tuple[GPModel, Callable[[Iterate], Iterate]] | None:
    """Return the canonical model and the map back from its iterates, if it is equivalent."""
    outputs, rows = model.feature_outputs, model.latent.rows
    depends_on_units = model.priors.keys() - {"latent"} or not outputs[0].definition.spec
    depends_on_units = depends_on_units or not all(p.ignores_features for p in model.latent.priors)
    if depends_on_units or model.warm_start or np.sum(~rows.is_unobserved) <= model.n_components:
        return None
    widths = [output.centered.shape[1] for output in outputs]
    scales = np.array([output.scale for output in outputs])
    # A row that no output observes is left out too.
    kept = np.flatnonzero(~rows.is_unobserved[rows.inverse])
    values = np.round(model.dataset.center_values()[kept] / np.repeat(scales, widths) / _RESOLUTION)
    keys = np.nan_to_num(values, nan=0.5)
    views = np.repeat(np.arange(len(widths)), widths)
    columns = _sort_rows(np.column_stack([np.sort(keys.T, axis=1), views]))
    order = _sort_rows(keys[:, columns])
    values = values[np.ix_(order, columns)] * _RESOLUTION
    labels = rows.near_duplicate_labels
    canonical = model.build_map_model(
        replace(model.dataset.take_rows(kept[order]), values=values),
        duplicate_labels=kept[order] if labels is None else labels[kept[order]],
    )
    # Next to a huge outlier, rounding can merge more rows than the inducing points allow.
    if canonical.inducing_count != model.inducing_count:
        return None
    source_rows = np.zeros(len(rows.inverse), np.intp)
    source_rows[kept[order]] = canonical.latent.rows.inverse
    log_jacobian = [np.isfinite(output.centered).sum() for output in outputs] @ np.log(scales)
    prior_mean, prior_sd = model.latent.get_prior_moments()

    def restore_point(iterate: Iterate) -> Point:
        point = dict(canonical.add_latent(iterate.point))
        for name, default in zip(DISTINCT_NAMES, (prior_mean, prior_sd), strict=True):
            if name in point:
                restored = point[name][source_rows[rows.index]]
                point[name] = np.where(rows.is_unobserved[:, None], default, restored)
        if model.has_per_feature_noise:
            point["noise_sd"] = point["noise_sd"][np.argsort(columns)]
        for output in outputs:
            for name in ("amplitude", "noise_sd"):
                output.set_value(point, name, output.get_value(point, name) * output.scale)
        return model.latent.parameterization.adapt(point)

    def restore_iterate(iterate: Iterate) -> Iterate:
        return Iterate(iterate.objective - log_jacobian, partial(restore_point, iterate))

    return canonical, restore_iterate
