"""A noise level for each feature: the manifold is fitted to the whitened features."""

from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.manifold import Manifold, mask_missing
from bayesmanifold.observations.gaussian import NoisePooling

_MAX_ITERATIONS, _LOG_TOLERANCE = 50, 1e-3


@dataclass(frozen=True, eq=False)
class WhitenedManifold:
    """A `FittedManifold` that measures lengths after dividing the features by `ratios`."""

    whitened: Manifold
    ratios: Array

    @property
    def vertices(self) -> Array:
        return self.whitened.vertices * self.ratios

    @property
    def vertex_coordinates(self) -> Array:
        return self.whitened.vertex_coordinates

    @property
    def span(self) -> Array:
        return self.whitened.span

    def project_rows(self, values: Array) -> tuple[Array, Array]:
        return self.whitened.project_rows(values / self.ratios)

    def evaluate_points(self, latent: Array) -> Array:
        return self.whitened.evaluate_points(latent) * self.ratios

    def subtract_coordinates(self, latent: Array, origins: Array) -> Array:
        return self.whitened.subtract_coordinates(latent, origins)


def normalize_ratios(noise_sd: Array) -> Array:
    """Divide by the geometric mean, so that whitening preserves volume."""
    return noise_sd / np.exp(np.log(noise_sd).mean())


def estimate_noise_ratios(
    manifold: WhitenedManifold, grid: Grid, values: Array, weights: Array
) -> Array:
    """Return each feature's relative noise sd, by restricted maximum likelihood.

    Each row is regressed on the tangents at its projection. A feature loses its leverage in
    degrees of freedom, so it gains nothing when a coordinate copies it. `weights` count rows.
    """
    latent = manifold.project_rows(values)[0]
    residuals, observed = mask_missing(values - manifold.evaluate_points(latent))
    forward, backward = (
        np.stack([manifold.evaluate_points(latent + step) for step in sign * np.diag(grid.step)], 2)
        for sign in (1, -1)
    )
    tangents = (forward - backward) / (2 * grid.step) * observed[:, :, None]
    pseudo_counts = NoisePooling.from_views([values], 0).pseudo_counts
    ratios, ridge = manifold.ratios, 1e-6 * np.eye(len(grid.step))
    for _ in range(_MAX_ITERATIONS):
        design = tangents / ratios[:, None]
        gain = design @ np.linalg.inv(design.mT @ design + ridge)
        errors = residuals - ratios * np.matvec(design, np.vecmat(residuals / ratios, gain))
        squares, degrees = weights @ errors**2, weights @ (observed - np.vecdot(gain, design))
        if not (common := np.sum(squares / ratios**2) / degrees.sum()) > 0:
            break
        # Each feature has `pseudo_counts` more residuals, at the geometric mean variance.
        variances = (squares / common + pseudo_counts) / (degrees + pseudo_counts)
        previous, ratios = ratios, normalize_ratios(np.sqrt(variances))
        if np.abs(np.log(ratios / previous)).max() < _LOG_TOLERANCE:
            break
    return ratios
