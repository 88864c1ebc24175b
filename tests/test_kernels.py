"""Kernels and the exact likelihood, against PyMC, SciPy and finite differences."""

import tracemalloc
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import PYTHON, compute_column_log_likelihood, compute_numerical_gradient
from pymc.gp import cov

from bayesmanifold.gp.base_kernels import BASE_KERNELS, BaseKernel, register_kernel
from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.definitions import parse_kernel
from bayesmanifold.gp.exact import ExactMarginalLikelihood, GPDensity
from bayesmanifold.gp.kernel_spec import KernelSpec
from bayesmanifold.gp.kernels import KernelSum

PRODUCTS = ["periodic[0]*rbf[1] + linear", "linear[0]*rational_quadratic*linear + matern32[1]"]
EXPRESSIONS = [*BASE_KERNELS, "+".join(BASE_KERNELS), *PRODUCTS]
LENGTHSCALE = np.array([0.8, 1.7])


def draw_parameters(spec, rng):
    widths = {"lengthscale": 2 if spec.ard else 1}
    return {
        name: rng.uniform(0.6, 1.6, (len(indices), widths.get(name, 1)))
        for name, indices in spec.owners.items()
    }


def assert_gradients_match(density, inputs):
    for index, gradient in enumerate(density(*inputs)[1:]):
        expected = compute_numerical_gradient(
            lambda x, i=index: density(*inputs[:i], x, *inputs[i + 1 :])[0], inputs[index]
        )
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)


# PyMC's periodic kernel divides the sine by its lengthscale, so that is half of ours.
PYMC_KERNELS = {
    "rbf": cov.ExpQuad(2, LENGTHSCALE),
    "matern32": cov.Matern32(2, LENGTHSCALE),
    "matern52": cov.Matern52(2, LENGTHSCALE),
    "rational_quadratic": cov.RatQuad(2, 0.7, LENGTHSCALE),
    "linear": cov.WarpedInput(2, cov.Linear(2, 0), lambda x, scale: x / scale, (LENGTHSCALE,)),
    "periodic": cov.Periodic(2, 2 * np.pi, LENGTHSCALE / 2),
    "periodic[0]*rbf[1]": cov.Periodic(2, 2 * np.pi, 0.4, active_dims=[0])
    * cov.ExpQuad(2, 1.7, active_dims=[1]),
}


@pytest.mark.parametrize("expression", PYMC_KERNELS)
def test_covariances_match_pymc(expression):
    points = np.random.default_rng(0).normal(size=(200, 2))
    spec = KernelSpec.parse(expression, ard=True)
    lengthscale = np.tile(LENGTHSCALE, (len(spec.factors), 1))
    kernel = KernelSum(spec, {"amplitude": 1.3, "lengthscale": lengthscale, "rq_shape": 0.7})
    expected = 1.3**2 * PYMC_KERNELS[expression](points).eval(mode=PYTHON)
    assert_allclose(kernel(points, points), expected, atol=1e-9)
    assert_allclose(np.tril(kernel.compute_lower_triangle(points)), np.tril(expected), atol=1e-9)
    assert_allclose(kernel.compute_diagonal(points)[0], expected.diagonal(), atol=1e-9)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_derivatives_in_the_points_match_finite_differences(expression):
    rng, spec = np.random.default_rng(0), KernelSpec.parse(expression, ard=True)
    kernel = KernelSum(spec, draw_parameters(spec, rng))
    left, right = rng.normal(size=(4, 2)), rng.normal(size=(3, 2))
    expected = [
        (kernel(left + h, right) - kernel(left - h, right)) / 2e-6 for h in 1e-6 * np.eye(2)
    ]
    assert_allclose(kernel.compute_derivatives(left, right), expected, atol=1e-6)
    expected = compute_numerical_gradient(lambda points: kernel(points, points).trace(), left)
    assert_allclose(kernel.compute_diagonal(left)[1], expected, atol=1e-6)


@pytest.mark.parametrize("ard", [False, True])
@pytest.mark.parametrize("expression", EXPRESSIONS)
@pytest.mark.parametrize(("n_features", "missing_fraction"), [(4, 0.0), (4, 0.3), (30, 0.0)])
def test_exact_density_and_gradients_match_references(
    expression, ard, n_features, missing_fraction
):
    rng, spec = np.random.default_rng(1), KernelSpec.parse(expression, ard)
    shape = 9, n_features
    values = np.where(rng.random(shape) < missing_fraction, np.nan, rng.normal(size=shape))
    parameters, latent = draw_parameters(spec, rng), rng.normal(size=(9, 2))
    latent[1] = latent[0]
    inputs = [latent, np.array(0.4), *parameters.values()]
    density = GPDensity(ExactMarginalLikelihood(values), spec)
    covariance = KernelSum(spec, parameters)(latent, latent) + 0.16 * np.eye(9)
    assert density(*inputs)[0] == pytest.approx(compute_column_log_likelihood(values, covariance))
    assert_gradients_match(density, inputs)


@pytest.mark.parametrize("expression", PRODUCTS)
def test_collapsed_bound_gradients_are_correct_for_product_kernels(expression):
    rng, spec = np.random.default_rng(1), KernelSpec.parse(expression, ard=True)
    inputs = [rng.normal(size=(9, 2)), rng.normal(size=(3, 2)), np.array(0.4)]
    density = GPDensity(CollapsedBound(rng.normal(size=(9, 4))), spec)
    assert_gradients_match(density, [*inputs, *draw_parameters(spec, rng).values()])


def test_tiled_gradient_is_correct_and_holds_under_two_matrices():
    rng, spec = np.random.default_rng(2), KernelSpec.parse("matern52+rbf+linear", ard=False)
    density = GPDensity(ExactMarginalLikelihood(rng.normal(size=(700, 3))), spec)
    parameters = np.array(0.5), *draw_parameters(spec, rng).values()
    latent, direction = rng.normal(size=(2, 700, 2))
    tracemalloc.start()
    gradient = density(latent, *parameters)[1]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = compute_numerical_gradient(
        lambda t: density(latent + t * direction, *parameters)[0], 0.0
    )
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-5)
    assert peak_bytes < 2 * 8 * 700**2


def test_product_has_one_amplitude_and_a_lengthscale_for_each_factor():
    definition = parse_kernel(" Periodic [0] * rbf[1, 2] + linear", False, 3)
    assert definition.dims == {"amplitude": ("kernel",), "lengthscale": ("lengthscale_kernel",)}
    assert list(definition.coords["kernel"]) == ["periodic[0]*rbf[1,2]", "linear"]
    assert list(definition.coords["lengthscale_kernel"]) == ["periodic[0]", "rbf[1,2]"]
    point = definition.get_initial_point(1.0, np.array(1.0))
    assert point["amplitude"].shape == point["lengthscale"].shape == (2,)


@pytest.mark.parametrize(
    ("expression", "is_scale_invariant", "has_standard_symmetry"),
    [("rbf*linear", True, True), ("rbf[0]", True, False), ("rbf+periodic", False, False)],
)
def test_definition_reports_its_invariances(expression, is_scale_invariant, has_standard_symmetry):
    definition = parse_kernel(expression, False, 2)
    assert definition.is_scale_invariant.all() == is_scale_invariant
    assert definition.has_standard_symmetry == has_standard_symmetry


def test_inactive_lengthscales_have_no_effect():
    definition = parse_kernel("periodic[0]*matern32[1]", True, 2)
    point = {"amplitude": np.array([2.0]), "lengthscale": np.array([[0.5, 0.1], [0.1, 3.0]])}
    assert_allclose(definition.compute_min_lengthscale(point), [0.5, 3.0])
    kernel, step = definition.bind_parameters(point), 1e-4
    expected = 2 * (4 - kernel(np.zeros((1, 2)), step * np.eye(2))[0]) / step**2
    assert_allclose(definition.compute_gradient_variance(definition.spec, point), expected, 1e-3)


@pytest.mark.parametrize(
    "expression",
    ["", [], "rbf*", "rbf+", "rbf[]", "rbf[-1]", "rbf[0 1]", "rbf[2]", "(rbf)", "r bf"],
)
def test_parse_rejects_invalid_expression(expression):
    with pytest.raises(ValueError, match="kernel"):
        parse_kernel(expression, False, 2)


def test_registered_kernel_gets_parameters_and_gradients(request):
    class Quadratic(BaseKernel):
        shape_parameters: ClassVar = {"offset": 1.5}
        is_stationary = False

        def compute_profile(self, product, offset):
            return (product + offset) ** 2, 2 * (product + offset), 2 * (product + offset)

    register_kernel("quadratic", Quadratic())
    request.addfinalizer(lambda: BASE_KERNELS.pop("quadratic"))
    with pytest.raises(ValueError, match="unregistered"):
        register_kernel("quadratic", Quadratic())
    rng, definition = np.random.default_rng(0), parse_kernel("quadratic*rbf", False, 2)
    spec, typical_values = definition.declare_parameters(lambda name, value: value)
    assert typical_values == {"amplitude": None, "lengthscale": None, "offset": 1.5}
    inputs = [rng.normal(size=(9, 2)), rng.normal(size=(3, 2)), np.array(0.8)]
    inputs += definition.get_initial_point(1.0, np.array(1.0)).values()
    assert_gradients_match(GPDensity(CollapsedBound(rng.normal(size=(9, 4))), spec), inputs)
