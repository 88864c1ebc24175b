"""GP likelihoods and posteriors with a noise level for each feature, against dense formulas."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.exact import ExactMarginalLikelihood, GPDensity
from bayesmanifold.gp.expected import ExpectedCollapsedBound, compute_psi_terms
from bayesmanifold.gp.inducing_posterior import InducingPosterior
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.prediction.gp_posterior import ExactGPPosterior, SparseGPPosterior

RNG = np.random.default_rng(0)
LATENT, INDUCING, QUERY = (RNG.normal(size=(count, 2)) for count in (14, 5, 3))
NOISE_SD = RNG.uniform(0.2, 1.0, 7)
COMPLETE = RNG.normal(size=(14, 7))
INCOMPLETE = COMPLETE.copy()
INCOMPLETE[:3, [1, 4]] = INCOMPLETE[5, 2] = INCOMPLETE[[2, 7], 6] = np.nan
INCOMPLETE[9] = np.nan
WIDE = RNG.normal(size=(5, 7))
SPEC = KernelSpec(("rbf",), ard=False)
PARAMETERS = {"amplitude": np.array(1.3), "lengthscale": np.array(0.9)}
KERNEL = KernelSum(SPEC, PARAMETERS)
DATA = {"complete": COMPLETE, "incomplete": INCOMPLETE, "wide": WIDE}
SOLVERS = ["exact", "collapsed", "expected"]


def compute_nystrom_covariance(left, right):
    return KERNEL(left, INDUCING) @ np.linalg.solve(
        KERNEL(INDUCING, INDUCING), KERNEL(INDUCING, right)
    )


def build_density(solver, values):
    """Return a density function and its inputs."""
    latent, parameters = LATENT[: len(values)], [PARAMETERS[name] for name in SPEC.owners]
    if solver == "exact":
        return GPDensity(ExactMarginalLikelihood(values), SPEC), [latent, NOISE_SD, *parameters]
    if solver == "collapsed":
        return GPDensity(CollapsedBound(values), SPEC), [latent, INDUCING, NOISE_SD, *parameters]
    # With nearly no spread, the expectation is the collapsed bound.
    points = latent, np.full(latent.shape, 1e-3), INDUCING
    terms = compute_psi_terms(points, PARAMETERS["lengthscale"], len(INDUCING))
    return ExpectedCollapsedBound(values), [*terms, PARAMETERS["amplitude"], NOISE_SD]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", DATA)
def test_density_matches_scipy(solver, name):
    density, inputs = build_density(solver, DATA[name])
    expected = 0.0
    for column, sd in zip(DATA[name].T, NOISE_SD, strict=True):
        rows = np.flatnonzero(~np.isnan(column))
        covariance = exact = KERNEL(LATENT[rows], LATENT[rows])
        if solver != "exact":
            covariance = compute_nystrom_covariance(LATENT[rows], LATENT[rows])
        normal = multivariate_normal(cov=covariance + sd**2 * np.eye(len(rows)))
        expected += normal.logpdf(column[rows]) - np.trace(exact - covariance) / (2 * sd**2)
    tolerance = 1e-3 if solver == "expected" else 1e-6
    assert density(*inputs)[0] == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", DATA)
def test_gradients_match_finite_differences(solver, name):
    density, inputs = build_density(solver, DATA[name])
    for index, gradient in enumerate(density(*inputs)[1:]):
        step = 1e-7 * np.random.default_rng(index).normal(size=inputs[index].shape)
        if solver == "expected" and index == 4:
            step = (step + step.T) * (1 - np.eye(len(step)))
        upper, lower = (
            density(*inputs[:index], inputs[index] + sign * step, *inputs[index + 1 :])[0]
            for sign in (1, -1)
        )
        assert np.sum(gradient * step) == pytest.approx((upper - lower) / 2, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["exact", "expected"])
def test_jax_matches_numpy(solver):
    jax = pytest.importorskip("jax")
    density, inputs = build_density(solver, INCOMPLETE)
    with jax.enable_x64():
        results = jax.jit(density)(*inputs)
    for actual, expected in zip(results, density(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", ["complete", "incomplete"])
def test_posterior_matches_gp_regression(is_sparse, name):
    values, covariance = DATA[name], compute_nystrom_covariance if is_sparse else KERNEL
    posterior = ExactGPPosterior(KERNEL, LATENT, NOISE_SD, values)
    if is_sparse:
        statistics = CollapsedBound(values).compute_statistics(KERNEL, LATENT, INDUCING)
        posterior = SparseGPPosterior(KERNEL, INDUCING, InducingPosterior(statistics, NOISE_SD))
    mean, variance, _, variance_jacobian = posterior.linearize(QUERY)
    for index, (column, sd) in enumerate(zip(values.T, NOISE_SD, strict=True)):
        latent = LATENT[rows := ~np.isnan(column)]
        cross = covariance(latent, QUERY)
        solved = np.linalg.solve(covariance(latent, latent) + sd**2 * np.eye(len(latent)), cross)
        np.testing.assert_allclose(mean[:, index], column[rows] @ solved, atol=1e-6)
        expected = PARAMETERS["amplitude"] ** 2 - np.sum(cross * solved, axis=0)
        np.testing.assert_allclose(variance[:, index], expected, atol=1e-6)
    upper, lower = (
        posterior.predict_moments(QUERY + np.array([step, 0])).variance for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(variance_jacobian[:, 0], (upper - lower) / 2e-6, atol=1e-6)
    np.testing.assert_allclose(posterior.noise_variance, NOISE_SD**2)
