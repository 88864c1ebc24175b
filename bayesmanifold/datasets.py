"""Simulated data on known manifolds, as in `X, latent = make_saddle(200, random_state=0)`.

Each function returns X, of shape (n_samples, n_features), and the true latent coordinates, of
shape (n_samples, n_components). `noise` is a standard deviation, in the units of X.
"""

from collections.abc import Sequence

import numpy as np

from bayesmanifold.backend.linalg import Array

type Seed = int | np.random.Generator | None

_FREQUENCY_COUNT = 64


def make_saddle(
    n_samples: int = 200, *, noise: float = 0.05, random_state: Seed = None
) -> tuple[Array, Array]:
    """Return (z₁, z₂, z₁² - z₂²) plus noise, and z, which is uniform on [-1, 1]²."""
    rng = np.random.default_rng(random_state)
    latent = rng.uniform(-1, 1, (n_samples, 2))
    return rng.normal(np.column_stack([latent, latent**2 @ [1, -1]]), noise), latent


def make_quintic(
    n_samples: int = 100, *, noise: float = 0.15, random_state: Seed = None
) -> tuple[Array, Array]:
    """Return (z, z⁵ plus noise), and z, which is uniform on [-1, 1]."""
    rng = np.random.default_rng(random_state)
    latent = rng.uniform(-1, 1, (n_samples, 1))
    return np.hstack([latent, rng.normal(latent**5, noise)]), latent


def make_circle(
    n_samples: int = 100, *, noise: float = 0.03, random_state: Seed = None
) -> tuple[Array, Array]:
    """Return points near the unit circle, and their angles in radians."""
    rng = np.random.default_rng(random_state)
    angle = rng.uniform(0, 2 * np.pi, (n_samples, 1))
    return rng.normal(np.hstack([np.cos(angle), np.sin(angle)]), noise), angle


def make_spiral(
    n_samples: int = 300, *, noise: float = 0.02, random_state: Seed = None
) -> tuple[Array, Array]:
    """Return 0.1 θ (cos θ, sin θ) plus noise, and θ, which is uniform on [π, 4π]."""
    rng = np.random.default_rng(random_state)
    angle = rng.uniform(np.pi, 4 * np.pi, (n_samples, 1))
    return rng.normal(0.1 * angle * np.hstack([np.cos(angle), np.sin(angle)]), noise), angle


def make_swiss_roll(
    n_samples: int = 400, *, noise: float = 0.05, random_state: Seed = None
) -> tuple[Array, Array]:
    """Return a Swiss roll of one and a half turns, and each row's angle and height."""
    rng = np.random.default_rng(random_state)
    latent = rng.uniform([1.5 * np.pi, -0.5], [4.5 * np.pi, 0.5], (n_samples, 2))
    angle, height = latent.T
    points = np.column_stack([angle * np.cos(angle) / 10, angle * np.sin(angle) / 10, height])
    return rng.normal(points, noise), latent


def make_linear(
    n_samples: int = 200,
    n_features: int = 10,
    n_components: int = 2,
    *,
    noise: float = 0.5,
    random_state: Seed = None,
) -> tuple[Array, Array]:
    """Return rows drawn from pPCA with standard-normal loadings, and their latent coordinates."""
    rng = np.random.default_rng(random_state)
    latent = rng.normal(size=(n_samples, n_components))
    return rng.normal(latent @ rng.normal(size=(n_components, n_features)), noise), latent


def make_manifold(
    n_samples: int = 200,
    n_features: int = 10,
    n_components: int = 2,
    *,
    lengthscale: float = 1.5,
    noise: float = 0.1,
    random_state: Seed = None,
) -> tuple[Array, Array]:
    """Return rows drawn from a GPLVM with an RBF kernel, and their latent coordinates."""
    rng = np.random.default_rng(random_state)
    latent = rng.normal(size=(n_samples, n_components))
    return _sample_gp(latent / lengthscale, n_features, noise, rng), latent


def make_views(
    n_samples: int = 200,
    n_features: Sequence[int] = (10, 10),
    *,
    lengthscale: float = 2.0,
    noise: float = 0.1,
    random_state: Seed = None,
) -> tuple[list[Array], Array]:
    """Return a list of views, and latent coordinates: one shared, then one private per view."""
    rng = np.random.default_rng(random_state)
    latent = rng.normal(size=(n_samples, 1 + len(n_features)))
    views = [
        _sample_gp(latent[:, [0, 1 + view]] / lengthscale, feature_count, noise, rng)
        for view, feature_count in enumerate(n_features)
    ]
    return views, latent


def make_motion(
    n_samples: int = 200, n_features: int = 10, *, noise: float = 0.1, random_state: Seed = None
) -> tuple[Array, Array]:
    """Return a smooth trajectory on a 2-D manifold, and its irregular times, (n_samples,)."""
    rng = np.random.default_rng(random_state)
    times = np.cumsum(rng.uniform(0.5, 1.5, n_samples))
    latent = _sample_gp(times[:, None] / 10, 2, 0.0, rng)
    return _sample_gp(latent / 1.5, n_features, noise, rng), times


def _sample_gp(points: Array, n_features: int, noise: float, rng: np.random.Generator) -> Array:
    """Each column is a sum of random Fourier features, so the cost is linear in the rows."""
    phases = points @ rng.normal(size=(points.shape[1], _FREQUENCY_COUNT))
    weights = rng.normal(size=(2, _FREQUENCY_COUNT, n_features)) / np.sqrt(_FREQUENCY_COUNT)
    return rng.normal(np.cos(phases) @ weights[0] + np.sin(phases) @ weights[1], noise)
