"""Linear algebra, the factor density and the graph interpreter, against references."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from oracles import PYTHON, compute_column_log_likelihood, compute_numerical_gradient

from bayesmanifold.backend.cholesky import compute_inverse_cholesky
from bayesmanifold.backend.graphs import NumpyFunction
from bayesmanifold.backend.spectrum import compute_spectrum
from bayesmanifold.linear.factor import prepare_factor_density


@pytest.mark.parametrize("size", [1, 64, 65, 300])
def test_inverse_cholesky_matches_numpy(size):
    factor = np.random.default_rng(size).normal(size=(size, size + 3))
    covariance = factor @ factor.T
    expected = np.linalg.inv(np.linalg.cholesky(covariance))
    assert_allclose(compute_inverse_cholesky(covariance.copy()), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "missing_fraction"), [((20, 5), 0.0), ((4, 9), 0.0), ((20, 5), 0.3)]
)
def test_factor_density_matches_scipy_and_finite_differences(shape, missing_fraction):
    rng = np.random.default_rng(3)
    values = np.where(rng.random(shape) < missing_fraction, np.nan, rng.normal(size=shape))
    inputs = [rng.normal(size=(shape[1], 2)), rng.normal(size=shape[1]), np.array(0.7)]
    density = prepare_factor_density(values)
    value, *gradients = density(*inputs)

    covariance = inputs[0] @ inputs[0].T + 0.49 * np.eye(shape[1])
    assert value == pytest.approx(compute_column_log_likelihood((values - inputs[1]).T, covariance))
    for index, gradient in enumerate(gradients):
        expected = compute_numerical_gradient(
            lambda x, index=index: density(*inputs[:index], x, *inputs[index + 1 :])[0],
            inputs[index],
        )
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("signal", [0, 1])
@pytest.mark.parametrize("shape", [(30_000, 20), (600, 300), (30, 2000), (900, 850), (850, 900)])
def test_spectrum_matches_svd_for_every_algorithm(shape, signal):
    rng = np.random.default_rng(4)
    X = signal * rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1]))
    X += rng.normal(size=shape)
    _, singular, axes = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    actual = compute_spectrum(X + 1e6 * signal, 3)
    assert_allclose(actual.variances, singular[:3] ** 2 / len(X), rtol=1e-8)
    assert_allclose(np.abs(axes[:3] @ actual.axes), np.eye(3), atol=1e-6)
    assert actual.total == pytest.approx(X.var(axis=0).sum())


def test_numpy_function_matches_pytensor():
    x, scale = pt.dmatrix(), pt.dscalar()
    value = (
        pm.logp(pm.StudentT.dist(3, sigma=scale), x).sum()
        + pm.logp(pm.Gamma.dist(2, 1), scale)
        + pt.linalg.slogdet(x.T @ x)[1]
        + pt.softplus(x[1:, 0]).mean()
        + (x > 0).sum() * pt.max(x)
    )
    outputs, inputs = (
        [value, *pt.grad(value, [x, scale])],
        [np.cos(np.arange(6.0)).reshape(3, 2), np.array(2.0)],
    )
    expected = pytensor.function([x, scale], outputs, mode=PYTHON)(*inputs)
    for actual, expected_output in zip(
        NumpyFunction([x, scale], outputs)(*inputs), expected, strict=True
    ):
        assert_allclose(actual, expected_output)
