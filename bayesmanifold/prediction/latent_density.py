"""The density of a new row's latent coordinates, before its values are observed."""

import numpy as np
from scipy.spatial import KDTree

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array, Index, matmul

_BANDWIDTH_FACTORS = 2.0 ** np.arange(-2, 1.6, 0.5)
_MIXTURE_WEIGHTS = (0.0, 0.5, 0.8, 0.95)
_VALIDATION_ROWS = 500


def compute_standard_log_density(points: Array) -> Array:
    return -(get_backend(points).xp.vecdot(points, points) + points.shape[-1] * LOG_2PI) / 2


def compute_log_sum_exp(exponents: Array, dtype: type[np.floating] = np.float32) -> Array:
    """Reduce each row. Relative to its maximum single precision suffices, and is much faster."""
    xp, maxima = get_backend(exponents).xp, exponents.max(axis=1)
    terms = xp.exp(xp.maximum((exponents - maxima[:, None]).astype(dtype, copy=False), -40))
    return maxima + xp.log(terms.sum(axis=1).astype(float))


def _expand_points(points: Array) -> Array:
    xp = get_backend(points).xp
    return xp.column_stack([points, xp.vecdot(points, points), xp.ones(len(points))])


class LatentKernelDensity:
    """A mixture of the standard normal and a kernel density estimate of the training coordinates.

    An optimized embedding has clusters and gaps, so most draws from its prior would fall where
    the GP has no data. Leave-one-out likelihood selects the mixture's weight and bandwidth.
    Components other than `active_components` stay standard normal.
    """

    def __init__(self, latent: Array, active_components: Index) -> None:
        self.rank, self.active_components = latent.shape[1], active_components
        self.centers = latent = latent[:, active_components]
        neighbor = min(len(latent), 2 + round(len(latent) ** (1 / 3)))
        distances = np.maximum(KDTree(latent).query(latent, [neighbor])[0][:, 0], 1e-3)
        rows = np.arange(0, len(latent), max(1, len(latent) // _VALIDATION_ROWS))
        normal, best_score = np.exp(compute_standard_log_density(latent[rows])), -np.inf
        for bandwidths in np.outer(_BANDWIDTH_FACTORS, distances):
            exponents = matmul(_expand_points(latent[rows]), self._build_coefficients(bandwidths))
            exponents[np.arange(len(rows)), rows] = -np.inf
            estimate = np.exp(np.minimum(compute_log_sum_exp(exponents), 600)) / (len(latent) - 1)
            for weight in _MIXTURE_WEIGHTS:
                score = np.log(weight * estimate + (1 - weight) * normal + 1e-300).sum()
                if score > best_score + 1e-6:
                    best_score, self.weight, self.bandwidths = score, weight, bandwidths
        #: The leave-one-out log density of a training point, less that under the standard normal.
        self.gain = best_score / len(rows) - compute_standard_log_density(latent[rows]).mean()

    def _build_coefficients(self, bandwidths: Array) -> Array:
        """Return the matrix from expanded points to each kernel's log density."""
        precision, norms = bandwidths**-2.0, np.vecdot(self.centers, self.centers)
        normalizer = self.centers.shape[1] * (np.log(bandwidths) + LOG_2PI / 2)
        constant = -norms * precision / 2 - normalizer
        return np.vstack([self.centers.T * precision, -precision / 2, constant])

    def compute_log_density(self, points: Array) -> Array:
        backend = get_backend(points)
        active = points.reshape(-1, self.rank)[:, self.active_components]
        xp, density = backend.xp, np.log1p(-self.weight) + compute_standard_log_density(active)
        if self.weight:
            terms, coefficients = _expand_points(active), self._build_coefficients(self.bandwidths)
            blocks = backend.split_rows(len(active), len(self.centers), 1 << 16)
            exponents = (backend.matmul(terms[rows], coefficients) for rows in blocks)
            log_sums = xp.concatenate(list(map(compute_log_sum_exp, exponents)))
            density = xp.logaddexp(density, log_sums + np.log(self.weight / len(self.centers)))
        inactive = points[..., np.delete(np.arange(self.rank), self.active_components)]
        return density.reshape(points.shape[:-1]) + compute_standard_log_density(inactive)

    def sample_rows(self, row_count: int, rng: np.random.Generator) -> Array:
        normal, active = rng.normal(size=(row_count, self.rank)), self.active_components
        rows = rng.integers(len(self.centers), size=row_count)
        draws = normal.copy()
        draws[:, active] = self.centers[rows] + self.bandwidths[rows, None] * normal[:, active]
        return np.where(rng.random((row_count, 1)) < self.weight, draws, normal)
