"""The JAX back end against the default one."""

from collections import Counter
from functools import wraps

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from oracles import PYTHON, rbf
from sklearn.base import clone

import bayesmanifold as bm
from bayesmanifold.backend.arrays import load_backend
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.gp.collapsed import CollapsedBound
from bayesmanifold.gp.exact import BlockedMarginalLikelihood, ExactMarginalLikelihood, GPDensity
from bayesmanifold.gp.kernel_spec import KernelSpec
from bayesmanifold.models import gp_likelihood, ppca_likelihood

X, TRUTH = bm.datasets.make_manifold(40, 5, random_state=0)
INCOMPLETE = np.where(np.random.default_rng(0).random(X.shape) < [0, 0, 0.2, 0.2, 0.3], np.nan, X)
EVERY_KERNEL = "rbf+matern32+matern52+rational_quadratic+linear"


def build_custom_kernel(n_components):
    return pm.gp.cov.Matern52(n_components, pm.LogNormal("custom_lengthscale"))


MODELS = {
    "ppca": bm.PPCA(),
    "dual": bm.DualPPCA(),
    "exact": bm.GPLVM(kernel=EVERY_KERNEL, ard=True),
    "sparse": bm.GPLVM(kernel="matern32+linear", n_inducing=10),
    "custom": bm.GPLVM(kernel=build_custom_kernel, n_inducing=10),
    "bayesian": bm.BayesianGPLVM(3, n_inducing=10),
    "discriminative": bm.DiscriminativeGPLVM(cv=None),
    "blocks": bm.MultiKernelGPLVM(block_size=20, cv=None),
}


@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
@pytest.mark.parametrize(
    ("name", "complete"),
    [*((name, False) for name in MODELS), ("ppca", True), ("exact", True), ("bayesian", True)],
)
def test_value_and_gradient_agree(name, complete):
    values = X if complete else INCOMPLETE
    fit = MODELS[name].set_params(max_iter=2).fit(values, TRUTH[:, 0] > 0)
    point = fit._fit.point
    numpy_density, jax_density = (
        LogDensity(fit.model_, point, jacobian=True, backend=b) for b in ("numpy", "jax")
    )
    vector = numpy_density.to_vector(point) + 0.01
    for actual, expected in zip(jax_density(vector), numpy_density(vector), strict=True):
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(
    "solver_name", ["exact", pytest.param("blocks", marks=pytest.mark.slow), "collapsed"]
)
@pytest.mark.parametrize(
    "kernel",
    ["periodic[0]*rbf[1] + linear*rational_quadratic", pytest.param(None, marks=pytest.mark.slow)],
)
def test_solvers_agree_across_padded_missing_patterns(solver_name, kernel):
    """The patterns fill several padded batches, and 300 rows exceed one triangular block."""
    jit, rng = load_backend("jax").jit, np.random.default_rng(0)
    missing = rng.random((300, 6)) < [0, 0.02, 0.05, 0.3, 0.4, 0.7]
    values = np.where(missing[:, [0, 1, 1, 2, 3, 4, 5]], np.nan, rng.normal(size=(300, 7)))
    latent, inducing = rng.normal(size=(300, 2)), rng.normal(size=(6, 2))
    solver, points = {
        "exact": (ExactMarginalLikelihood(values), [latent]),
        "blocks": (BlockedMarginalLikelihood(values, np.split(rng.permutation(300), 2)), [latent]),
        "collapsed": (CollapsedBound(values), [latent, inducing]),
    }[solver_name]
    if kernel:
        spec = KernelSpec.parse(kernel, ard=True)
        inputs = [*points, np.array(0.5), np.ones(2), rng.uniform(1, 2, (4, 2)), np.ones(1)]
    else:
        spec, inputs = None, [rbf(latent, points[-1], 1.0, 1.0), np.array(0.5)]
        if solver_name == "collapsed":
            inputs[1:1] = rbf(inducing, inducing, 1.0, 1.0), np.ones(300)
    density = GPDensity(solver, spec)
    for actual, expected in zip(jit(density)(*inputs), density(*inputs), strict=True):
        assert_allclose(actual, expected, atol=1e-8 * np.abs(expected).max())


@pytest.mark.parametrize("case", ["traced", "host callback", "weighted rows"])
def test_jax_grad_matches_pytensor_grad(case):
    load_backend("jax")
    import jax
    from pymc.sampling.jax import get_jaxified_graph

    latent = pt.dmatrix(shape=(5, 2))
    with pm.Model():
        if case == "weighted rows":
            variable = ppca_likelihood("X", loadings=latent, mu=0, noise_sd=1, observed=X)
        else:
            observed = X[:5] if case == "traced" else pm.Data("values", X[:5])
            parameters = {"noise_sd": 0.5, "amplitude": 1.0, "lengthscale": 1.0}
            variable = gp_likelihood("X", latent=latent, observed=observed, **parameters)
    terms = pm.logp(variable, X if case == "weighted rows" else observed)
    value = (terms * np.arange(len(X))).sum()
    expected = pytensor.grad(value, latent).eval({latent: TRUTH[:5]}, mode=PYTHON)
    function = get_jaxified_graph([latent], [value])
    assert_allclose(jax.grad(lambda x: function(x)[0])(TRUTH[:5]), expected, rtol=1e-8)


LABEL_CASES = {
    "discriminative": bm.DiscriminativeGPLVM(cv=2),
    "supervised": bm.SupervisedGPLVM(cv=2),
    "latent linear": bm.LatentLinearGPLVM(cv=2),
    "multi-kernel": bm.MultiKernelGPLVM(cv=2),
}
BACKEND_CASES = LABEL_CASES | {
    "map": bm.GPLVM(init="pca"),
    "advi": bm.GPLVM(init="pca", inference="advi", draws=10),
    "nuts": bm.GPLVM(init="pca", inference="nuts", chains=1, tune=10, draws=10),
}
DEFAULT_BACKEND_CASES = {"map", "advi", "nuts", "discriminative", "latent linear"}


def count_evaluations(monkeypatch):
    """Count calls of the NumPy densities, and of functions that JAX compiles from now on."""
    import jax

    from bayesmanifold.backend.jax_functions import _compile_program
    from bayesmanifold.backend.ops import FusedDensity

    counts, jit = Counter(), jax.jit
    _compile_program.cache_clear()

    def count_calls(function, backend):
        @wraps(function)
        def call(*arguments, **keywords):
            counts[backend] += 1
            return function(*arguments, **keywords)

        return call

    monkeypatch.setattr(FusedDensity, "evaluate", count_calls(FusedDensity.evaluate, "numpy"))
    monkeypatch.setattr(jax, "jit", lambda *a, **k: count_calls(jit(*a, **k), "jax"))
    return counts


@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case in DEFAULT_BACKEND_CASES else pytest.mark.slow)
        for case in BACKEND_CASES
    ],
)
def test_only_the_requested_backend_runs(case, backend, monkeypatch):
    """This covers every stage of `fit`: the initial MAP, the sampler, and each fold's refit."""
    settings = {"backend": backend, "max_iter": 3, "cores": 1, "random_state": 0}
    estimator = clone(BACKEND_CASES[case]).set_params(**settings)
    counts = count_evaluations(monkeypatch)
    estimator.fit(X, TRUTH[:, 0] > 0)
    other = "numpy" if backend == "jax" else "jax"
    assert counts[other] == 0, f"backend={backend!r} evaluated densities with {other}"
    assert counts[backend] >= estimator.n_iter_


def fit_both_backends(**settings):
    return [
        bm.GPLVM(init=TRUTH, backend=backend, cores=1, random_state=0, **settings).fit(X)
        for backend in ("jax", "numpy")
    ]


def get_log_draws(fit, name):
    return np.log(fit.idata_["posterior"][name].to_numpy())


@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_map_fits_agree_to_rounding_error():
    """The optimizer is deterministic, and rtol leaves 10 iterations room to amplify 1e-12."""
    actual, expected = fit_both_backends(max_iter=10)
    assert actual.noise_variance_ == pytest.approx(expected.noise_variance_, rel=1e-6)
    assert actual.log_likelihood_ == pytest.approx(expected.log_likelihood_, rel=1e-6)
    assert_allclose(actual.embedding_, expected.embedding_, atol=1e-6)
    assert actual.score(X) == pytest.approx(expected.score(X), abs=1e-3)


@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_advi_fits_agree_within_the_stopping_tolerance(monkeypatch):
    """One seed gives one ELBO, on which ADVI stops within 0.001 nats for each free value.

    A loss of t nats is a shift of a normal's mean by sqrt(2 t) standard deviations.
    """
    # The correcting chains amplify rounding errors, and would add their Monte Carlo error.
    correction = "bayesmanifold.results.fitting.recalibrate_hyperparameters"
    monkeypatch.setattr(correction, lambda result, *_: result.draws)
    actual, expected = fit_both_backends(inference="advi")
    max_shift = np.sqrt(2 * 1e-3 * TRUTH.size)
    for name in ("noise_sd", "amplitude", "lengthscale"):
        draws = get_log_draws(expected, name)
        assert abs(get_log_draws(actual, name).mean() - draws.mean()) < max_shift * draws.std()
    assert actual.score(X) == pytest.approx(expected.score(X), abs=0.4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_nuts_fits_agree_within_monte_carlo_error():
    actual, expected = fits = fit_both_backends(inference="nuts", chains=4, draws=500)
    for name in ("noise_sd", "amplitude", "lengthscale"):
        first, second = (get_log_draws(fit, name) for fit in fits)
        standard_error = np.hypot(az.mcse(first), az.mcse(second))
        assert abs(first.mean() - second.mean()) < 4 * standard_error
        # A poorly mixed chain would pass the comparison through its large standard error.
        assert standard_error < 0.25 * second.std()
    assert actual.score(X) == pytest.approx(expected.score(X), abs=0.4)


def test_fit_rejects_unknown_backend():
    with pytest.raises(ValueError, match="backend must be"):
        bm.GPLVM(backend="cuda").fit(X)
