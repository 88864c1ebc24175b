"""The dual likelihood, in NumPy or JAX: column d is N(0, LL' + noise_sd[d]² I), for latent L."""

from collections.abc import Callable
from typing import NamedTuple

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import LOG_2PI, Array
from bayesmanifold.linear.factor import compute_outer_products, prepare_factor_density


class WeightPosterior(NamedTuple):
    """Each feature's standard normal weights, given L."""

    means: Array  # (D, Q)
    covariance: Array  # (D, Q, Q)


class DualColumns:
    """Centered columns, NaN where missing, each with its own noise."""

    supports_jax = True

    def __init__(self, centered: Array) -> None:
        xp = get_backend(centered).xp
        missing = xp.isnan(centered)
        self.values, self.observed_mask = xp.where(missing, 0.0, centered), 1.0 - missing

    def infer_weights(self, latent: Array, variance: Array) -> WeightPosterior:
        """`variance` is a scalar, or has an entry for each feature."""
        xp, rank = get_backend(latent).xp, latent.shape[1]
        variance = xp.reshape(variance, (-1, 1, 1))
        grams = (self.observed_mask.T @ compute_outer_products(latent)).reshape(-1, rank, rank)
        precision = grams / variance + xp.eye(rank)
        means = xp.linalg.solve(precision, (self.values.T @ latent)[:, :, None] / variance)
        return WeightPosterior(means[:, :, 0], xp.linalg.inv(precision))

    def __call__(self, latent: Array, noise_sd: Array) -> tuple[Array, ...]:
        """Return the log-likelihood and its gradients."""
        xp, variance, rank = get_backend(latent).xp, noise_sd**2, latent.shape[1]
        mask, (means, covariance) = self.observed_mask, self.infer_weights(latent, variance)
        residuals, counts = (self.values - latent @ means.T) * mask, mask.sum(axis=0)
        squares = xp.einsum("nd,nd->d", residuals, residuals) / variance
        terms = xp.linalg.slogdet(covariance)[1] - squares - counts * (LOG_2PI + xp.log(variance))
        curvature = (mask / variance @ covariance.reshape(len(means), -1)).reshape(-1, rank, rank)
        residual_degrees = counts - rank + xp.einsum("dqq->d", covariance)
        return (
            (terms.sum() - xp.vdot(means, means)) / 2,
            residuals / variance @ means - xp.einsum("nab,nb->na", curvature, latent),
            (squares - residual_degrees) / noise_sd,
        )


class _TransposedRows:
    """With shared noise, the columns are the rows of a pPCA that has no mean."""

    supports_jax = True

    def __init__(self, centered: Array) -> None:
        self.density = prepare_factor_density(centered.T)

    def __call__(self, latent: Array, noise_sd: Array) -> tuple[Array, ...]:
        mu = get_backend(latent).xp.zeros(len(latent))
        value, latent_gradient, _, noise_gradient = self.density(latent, mu, noise_sd)
        return value, latent_gradient, noise_gradient


def prepare_dual_density(centered: Array, *, per_feature: bool) -> Callable[..., tuple[Array, ...]]:
    """Return the function from (L, noise_sd) to log-likelihood and gradients."""
    return DualColumns(centered) if per_feature else _TransposedRows(centered)
