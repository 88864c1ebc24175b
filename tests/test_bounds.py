"""The bounds through inducing points, against direct formulas and finite differences."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_jacobians
from scipy.stats import multivariate_normal

from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.exact import ExactMarginalLikelihood, GPDensity
from bayesmanifold.gp.expected import ExpectedCollapsedBound, compute_psi_terms
from bayesmanifold.gp.inducing_posterior import InducingPosterior
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.prediction.gp_posterior import ExactGPPosterior, SparseGPPosterior

RNG = np.random.default_rng(0)
LATENT, INDUCING, NOISE_SD = RNG.normal(size=(30, 2)), RNG.normal(size=(7, 2)), np.array(0.4)
COMPLETE = RNG.normal(size=(30, 5))
INCOMPLETE = np.where(RNG.random((30, 5)) < [0, 0, 0.2, 0.3, 0.5], np.nan, COMPLETE)
SPEC = KernelSpec.parse("matern52+rational_quadratic+linear", ard=True)
PARAMETERS = [RNG.uniform(0.7, 1.5, shape) for shape in (3, (3, 2), 1)]
KERNEL = KernelSum(SPEC, dict(zip(SPEC.owners, PARAMETERS, strict=True)))

with_each_matrix = pytest.mark.parametrize(
    "values", [COMPLETE, INCOMPLETE], ids=["complete", "incomplete"]
)


def assert_gradients(function, inputs, symmetric=()):
    _, *gradients = function(*inputs)
    for index, gradient in enumerate(gradients):
        step = 1e-6 * np.random.default_rng(index).normal(size=np.shape(inputs[index]))
        step = step + step.T if index in symmetric else step
        upper, lower = (
            function(*inputs[:index], inputs[index] + sign * step, *inputs[index + 1 :])[0]
            for sign in (1, -1)
        )
        assert np.sum(gradient * step) == pytest.approx((upper - lower) / 2, rel=1e-4)


@with_each_matrix
def test_collapsed_bound_matches_the_dense_formula(values):
    cross, expected = KERNEL(LATENT, INDUCING), 0
    explained = cross @ np.linalg.solve(KERNEL(INDUCING, INDUCING), cross.T)
    unexplained = np.diag(KERNEL(LATENT, LATENT) - explained)
    for column in values.T:
        observed_mask = np.isfinite(column)
        covariance = explained[np.ix_(observed_mask, observed_mask)] + NOISE_SD**2 * np.eye(
            observed_mask.sum()
        )
        expected += multivariate_normal(cov=covariance).logpdf(column[observed_mask])
        expected -= unexplained[observed_mask].sum() / (2 * NOISE_SD**2)
    actual = GPDensity(CollapsedBound(values), SPEC)(LATENT, INDUCING, NOISE_SD, *PARAMETERS)[0]
    assert actual == pytest.approx(expected, rel=1e-6)


@with_each_matrix
def test_collapsed_bound_gradients_match_finite_differences(values):
    solver = CollapsedBound(values)
    assert_gradients(GPDensity(solver, SPEC), [LATENT, INDUCING, NOISE_SD, *PARAMETERS])
    covariances = [
        KERNEL(LATENT, INDUCING),
        KERNEL(INDUCING, INDUCING),
        KERNEL.compute_diagonal(LATENT)[0],
    ]
    assert_gradients(GPDensity(solver, None), [*covariances, NOISE_SD], symmetric=[1])


@with_each_matrix
def test_bound_is_exact_when_every_row_is_an_inducing_point(values):
    bound = InducingPosterior(
        CollapsedBound(values).compute_statistics(KERNEL, LATENT, LATENT), NOISE_SD
    )
    exact = GPDensity(ExactMarginalLikelihood(values), SPEC)(LATENT, NOISE_SD, *PARAMETERS)[0]
    assert bound.log_likelihood == pytest.approx(exact, abs=1e-3)
    sparse, dense = (
        SparseGPPosterior(KERNEL, LATENT, bound),
        ExactGPPosterior(KERNEL, LATENT, NOISE_SD, values),
    )
    for actual, expected in zip(
        compute_jacobians(sparse, INDUCING), compute_jacobians(dense, INDUCING), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-4)


def test_statistics_add_across_batches_with_different_missing_patterns():
    values = np.vstack([COMPLETE[:10], INCOMPLETE[10:20, ::-1], INCOMPLETE[20:]])
    first, second, third, combined = (
        CollapsedBound(values[rows]).compute_statistics(KERNEL, LATENT[rows], INDUCING)
        for rows in (slice(10), slice(10, 20), slice(20, 30), slice(30))
    )
    added, combined = (
        InducingPosterior(first + second + third, NOISE_SD),
        InducingPosterior(combined, NOISE_SD),
    )
    assert added.log_likelihood == pytest.approx(combined.log_likelihood)
    assert_allclose(added.weights, combined.weights)


@with_each_matrix
def test_expected_statistics_match_a_monte_carlo_mean(values):
    rng, amplitude = np.random.default_rng(1), np.array(1.3)
    sd = rng.uniform(0.1, 0.8, LATENT.shape)
    terms = compute_psi_terms([LATENT, sd, INDUCING], 1.0, len(INDUCING))
    expected_statistics = ExpectedCollapsedBound(values).compute_statistics(terms, amplitude)
    rbf = KernelSum(KernelSpec.parse("rbf", False), {"amplitude": amplitude, "lengthscale": 1.0})
    draws = rng.normal(LATENT, sd, (4000, *sd.shape)).reshape(-1, 2)
    sampled_statistics = CollapsedBound(np.tile(values, (4000, 1))).compute_statistics(
        rbf, draws, INDUCING
    )
    for name in ("cross", "grams", "variances"):
        assert_allclose(
            getattr(expected_statistics, name), getattr(sampled_statistics, name) / 4000, atol=0.1
        )
    assert_gradients(ExpectedCollapsedBound(values), [*terms, amplitude, NOISE_SD], symmetric=[4])


def test_threads_can_share_a_solver():
    solver = CollapsedBound(np.tile(INCOMPLETE, (100, 1)))
    latents = np.random.default_rng(0).normal(size=(12, 3000, 2))

    def compute_gradient(latent):
        return GPDensity(solver, SPEC)(latent, INDUCING, NOISE_SD, *PARAMETERS)[1]

    with ThreadPoolExecutor(4) as pool:
        assert_allclose(
            list(pool.map(compute_gradient, latents)), list(map(compute_gradient, latents))
        )
