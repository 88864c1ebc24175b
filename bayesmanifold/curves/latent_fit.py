"""The start of a curve's or a surface's predictive distribution: its rows' projections."""

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.curves.manifold import FittedManifold
from bayesmanifold.curves.model import CurveModel
from bayesmanifold.data.duplicates import label_duplicate_rows
from bayesmanifold.prediction.latent_fit import LatentFit, build_kernel, count_independent_rows

_MAX_ROWS, _MAX_OUTLIER_FRACTION = 20_000, 0.1
# A uniform coordinate of unit variance spans √12, so this suits one degree of freedom.
_SPAN = np.sqrt(12)


def _select_weights(model: CurveModel) -> Array:
    """Return the sample weights. Outliers get none, unless they are a large part of a column."""
    weights, is_observed = model.included_weights.copy(), ~np.isnan(model.dataset.values)
    outliers, all_weights = model.reference.outliers, model.dataset.sample_weight
    is_common = is_observed[outliers].sum(axis=0) > _MAX_OUTLIER_FRACTION * is_observed.sum(axis=0)
    restored = outliers[is_observed[outliers][:, is_common].any(axis=1)]
    weights[restored] = 1 if all_weights is None else all_weights[restored]
    return weights * is_observed.any(axis=1)


def summarize_fit(model: CurveModel, manifold: FittedManifold, noise_sd: Array) -> LatentFit:
    dataset, reference, rank = model.dataset, model.reference, model.n_components
    sample_weight = _select_weights(model)
    index = np.flatnonzero(sample_weight)
    if len(index) > _MAX_ROWS:
        index = np.random.default_rng(0).choice(index, _MAX_ROWS, replace=False)
    values = dataset.take_subsample(index).values
    labels = label_duplicate_rows(values)
    values, counts = values[np.unique(labels, return_index=True)[1]], np.bincount(labels)
    # Unequal weights carry less information: Kish's effective size.
    weights = sample_weight[index] / sample_weight.max()
    frequencies = np.bincount(labels, weights * weights.sum() / (weights @ weights))
    latent = manifold.project_rows(values)[0]
    latent -= latent.mean(axis=0)
    scale = np.maximum(latent.std(axis=0), 1e-6 * manifold.span)
    lengthscale, units, name = _SPAN / reference.df ** (1 / rank), np.ones(rank), "rbf"
    if reference.grid.closed:
        units, name = 2 * np.pi * scale / manifold.span, "periodic"
    return LatentFit(
        values=values,
        weights=count_independent_rows(values, counts) * frequencies / counts,
        frequencies=frequencies,
        latent=latent / scale,
        kernels=[build_kernel(name, dataset.scale, lengthscale * units[0], units)],
        lengthscale=np.full(rank, lengthscale),
        noise_variance=np.full(dataset.shape[1], noise_sd**2),
        is_stretched=np.full(rank, not reference.grid.closed),
        keeps_noise="noise_sd" in model.priors,
    )
