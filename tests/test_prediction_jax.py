"""The factor likelihood and the predictions give the same results on NumPy's and JAX's arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesmanifold.backend.arrays import load_backend
from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.inducing_posterior import InducingPosterior
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.linear.factor import prepare_factor_density
from bayesmanifold.prediction.base import Moments
from bayesmanifold.prediction.factors import RowFactors
from bayesmanifold.prediction.gp_posterior import (
    ExactGPPosterior,
    SparseGPPosterior,
    StackedGPPosterior,
)
from bayesmanifold.prediction.latent_density import LatentKernelDensity
from bayesmanifold.prediction.latent_posterior import LatentPosteriorSolver
from bayesmanifold.prediction.linear import LinearPredictor
from bayesmanifold.prediction.modes import Likelihood, ModeSearch, Targets

RNG = np.random.default_rng(0)
LATENT, LOADINGS, MU = RNG.normal(size=(40, 2)), RNG.normal(size=(4, 2)), RNG.normal(size=4)
COMPLETE = np.sin(LATENT @ LOADINGS.T) + 0.1 * RNG.normal(size=(40, 4))
INCOMPLETE = np.where(RNG.random((40, 4)) < [0, 0, 0.2, 0.4], np.nan, COMPLETE)
NOISE_SD, NO_LOADINGS = np.array(0.2), np.zeros((8, 0))


@pytest.fixture(autouse=True, scope="module")
def enable_jax_backend():
    load_backend("jax")


def build_posterior(amplitude, lengthscale):
    spec = KernelSpec.parse("rbf+linear", False)
    kernel = KernelSum(spec, {"amplitude": amplitude, "lengthscale": lengthscale})
    bound = InducingPosterior(
        CollapsedBound(INCOMPLETE).compute_statistics(kernel, LATENT, LATENT[:9]), NOISE_SD
    )
    exact = ExactGPPosterior(kernel, LATENT, NOISE_SD, INCOMPLETE)
    return StackedGPPosterior([exact, SparseGPPosterior(kernel, LATENT[:9], bound)], 0.1, 1.2)


@pytest.fixture(scope="module")
def get_posterior():
    """Return a function from an array to the posterior on its back end."""
    parameters = np.array([0.9, 0.2]), np.array([1.1])
    host, device = build_posterior(*parameters), build_posterior(*map(jnp.asarray, parameters))
    return lambda array: device if isinstance(array, jax.Array) else host


def assert_backends_agree(function, *inputs, compile_function=jax.jit, tolerance=1e-8):
    actual = compile_function(function)(*jax.tree.map(jnp.asarray, inputs))
    expected = function(*inputs)
    for array, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(array, jax.Array)
        assert_allclose(array, reference, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("values", [COMPLETE, INCOMPLETE])
def test_factor_likelihood_agrees_across_backends(values):
    assert_backends_agree(prepare_factor_density(values), LOADINGS, MU, NOISE_SD)


def test_weighted_factor_likelihood_with_traced_data_agrees_across_backends():
    def evaluate(values, weights, *parameters):
        return prepare_factor_density(values, weights)(*parameters)

    assert_backends_agree(evaluate, INCOMPLETE, np.linspace(0, 2, 40), LOADINGS, MU, NOISE_SD)


def test_linear_predictor_agrees_across_backends():
    predictor = LinearPredictor(LOADINGS, MU, 0.04, 0.01)

    def predict(values):
        latent, imputed = (
            predictor.infer_latent(values, return_variance=True),
            predictor.impute_missing(values),
        )
        return (
            latent,
            imputed,
            predictor.compute_log_density(values),
            predictor.predict_outputs(latent.mean),
        )

    assert_backends_agree(predict, INCOMPLETE)


def test_gp_moments_and_jacobians_agree_across_backends(get_posterior):
    def predict(points):
        return get_posterior(points).predict_moments(points), get_posterior(points).linearize(
            points
        )

    assert_backends_agree(predict, LATENT[:5] / 2)


def test_mode_search_agrees_across_backends(get_posterior):
    values = np.tile(INCOMPLETE[:6], 2)
    factors = RowFactors.from_mask(NO_LOADINGS, observed := 1.0 - np.isnan(values))
    targets = Targets(np.nan_to_num(values), observed, *np.ones((2, 6, 2)), *factors)

    def search(targets, starts):
        return ModeSearch(Likelihood(get_posterior(starts), NO_LOADINGS)).find_modes(
            targets, starts
        )

    assert_backends_agree(search, targets, LATENT[:6] / 2, compile_function=partial)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [None, Moments(LATENT[:6], np.full((6, 2), 0.3))])
def test_importance_sampling_agrees_across_backends(get_posterior, prior):
    def integrate(values):
        solver = LatentPosteriorSolver(
            Likelihood(get_posterior(values), NO_LOADINGS),
            LATENT,
            LatentKernelDensity(LATENT, np.arange(2)),
        )

        def predict(modes):
            sample = solver.compute_importance_weights(modes)
            return [sample.log_density, sample.average(solver.prior_samples, sample.mode_samples)]

        return solver.predict_from_modes(predict, values, prior, 1.5)

    # The kernel density estimate sums in single precision.
    values = np.tile(INCOMPLETE[:6], 2)
    assert_backends_agree(integrate, values, compile_function=partial, tolerance=1e-5)
