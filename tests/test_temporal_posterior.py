"""The Metropolis move that rescales a temporal prior, alone and inside NUTS."""

import arviz as az
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chi2, kstest

import bayesmanifold as bm
from bayesmanifold.latent.temporal import TemporalPrior

TIMES = np.array([0.0, 1, 2, 4])
X = np.array([[0.0, 1, 0.3], [0.2, 1.2, 0.4], [2, -1, 1], [-1, 0, -2]])
PRIORS = {
    "noise_sd": ("LogNormal", {"mu": -0.2, "sigma": 0.2}),
    "amplitude": ("LogNormal", {"sigma": 0.2}),
    "lengthscale": ("LogNormal", {"sigma": 0.5}),
}
MOVED_NAMES = ("latent", "lengthscale", "timescale", "scatter")
STATISTICS = ("log latent scale", "log lengthscale", "log timescale", "log scatter")


def compute_statistics(latent, lengthscale, timescale, scatter):
    """Return the quantities that the move changes. All are invariant to rotation."""
    latent_scale = np.sqrt(np.mean(latent**2, axis=(-2, -1)))
    return np.log([latent_scale, lengthscale, timescale, scatter])


def estimate_by_importance_sampling(count=200_000):
    """Return posterior means, standard deviations and standard errors (see docs/structure.md)."""
    rng, identity = np.random.default_rng(0), np.eye(len(X))
    step, length = np.median(np.diff(TIMES)), np.ptp(TIMES)
    noise_sd, amplitude, lengthscale, timescale, scatter = (
        rng.lognormal(mu, sigma, (count, 1, 1))
        for mu, sigma in [
            (-0.2, 0.2),
            (0, 0.2),
            (0, 0.5),
            (np.log(step * length) / 2, 1 + np.log(length / step) / 4),
            (np.log(0.1), 1),
        ]
    )
    in_range = (scatter > 0.02) & (scatter < 1)
    in_range &= (timescale > step / 100) & (timescale < 100 * length)
    lags = np.sqrt(3) * np.abs(TIMES[:, None] - TIMES) / timescale
    prior_covariance = (1 + lags) * np.exp(-lags) + scatter**2 * identity
    latent = np.linalg.cholesky(prior_covariance) @ rng.normal(size=(count, len(X), 2))

    compute_squared_distances = np.sum((latent[:, :, None] - latent[:, None]) ** 2, axis=3)
    covariance = amplitude**2 * np.exp(-compute_squared_distances / lengthscale**2 / 2)
    covariance += noise_sd**2 * identity + 25 * X.var(axis=0).mean()  # with the prior of a mean
    centered = X - X.mean(axis=0)
    quadratic_form = np.sum(centered * np.linalg.solve(covariance, centered), axis=(1, 2))
    log_likelihood = -(quadratic_form + X.shape[1] * np.linalg.slogdet(covariance)[1]) / 2
    weights = softmax(np.where(in_range.ravel(), log_likelihood, -np.inf))

    statistics = compute_statistics(latent, *map(np.ravel, (lengthscale, timescale, scatter)))
    means = statistics @ weights
    squared_deviations = (statistics - means[:, None]) ** 2
    return means, np.sqrt(squared_deviations @ weights), np.sqrt(squared_deviations @ weights**2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_temporal_posterior_matches_importance_sampling():
    """Four rows leave the posterior near the prior, so the weights do not degenerate."""
    settings = {"chains": 2, "cores": 1, "tune": 200, "draws": 600, "random_state": 0}
    fit = bm.GPLVM(inference="nuts", priors=PRIORS, progressbar=False, **settings)
    posterior = fit.fit(X, times=TIMES).idata_["posterior"]
    statistics = compute_statistics(*(posterior[name].to_numpy() for name in MOVED_NAMES))
    expected = zip(*estimate_by_importance_sampling(), strict=True)
    for name, draws, (mean, sd, error) in zip(STATISTICS, statistics, expected, strict=True):
        standard_error = np.hypot(error, az.mcse(draws))
        # A wrong move also slows mixing, so the standard error must not widen the bound freely.
        assert abs(draws.mean() - mean) < 4 * min(standard_error, 0.15 * sd), f"{name} is biased"


def propose_move(values, rng):
    """Return the package's proposal from an unconstrained vector, and its log Jacobian."""
    proposal = values.copy()
    views = dict(zip(MOVED_NAMES, np.split(proposal, [-3, -2, -1]), strict=True))
    return proposal, TemporalPrior().propose_move(views, "latent", rng)


def test_move_leaves_a_standard_normal_invariant():
    """The proposal does not depend on the target, so exact draws of any target must stay exact."""
    rng, size = np.random.default_rng(0), 11
    draws = rng.normal(size=(1000, size))
    initial_draws = draws.copy()
    for values in draws:
        for _ in range(10):
            proposal, log_jacobian = propose_move(values, rng)
            if np.log(rng.random()) < (values @ values - proposal @ proposal) / 2 + log_jacobian:
                values[:] = proposal
    assert np.mean(draws != initial_draws) > 0.9
    squared_norms = np.sum(draws[:, :-3] ** 2, axis=1)
    p_values = [kstest(squared_norms, chi2(size - 3).cdf).pvalue, *kstest(draws, "norm").pvalue]
    assert min(p_values) > 0.001 / len(p_values), "the move is biased"
