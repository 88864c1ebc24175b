"""JAX differentiates every estimator's `model_` by itself, as NumPyro and BlackJAX require."""

import numpy as np
import pytensor
import pytest
from family import fit, ignore_diagnostic_warnings, parametrize_estimators
from numpy.testing import assert_allclose
from oracles import PYTHON

import bayesmanifold as bm
from bayesmanifold.backend.arrays import load_backend


@pytest.mark.slow
@ignore_diagnostic_warnings
@parametrize_estimators
def test_jax_grad_of_the_model_matches_pytensor(name):
    load_backend("jax")
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    model = fit(name, bm.datasets.make_manifold(30, 4, random_state=0)[0]).model_
    rng, initial_point = np.random.default_rng(0), model.initial_point()
    values = [rng.normal(initial_point[variable.name], 0.1) for variable in model.value_vars]
    gradients = pytensor.grad(model.logp(), model.value_vars)
    expected = pytensor.function(model.value_vars, gradients, mode=PYTHON)(*values)
    actual = jax.grad(get_jaxified_logp(model))(values)
    for gradient, reference in zip(actual, expected, strict=True):
        assert_allclose(gradient, reference, rtol=1e-6, atol=1e-8 * np.abs(reference).max())
