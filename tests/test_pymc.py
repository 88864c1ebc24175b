"""A fit's `model_` and the public likelihoods, through PyMC's and ArviZ's own functions."""

import gc
import weakref
from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import (
    PYTHON,
    compute_column_log_likelihood,
    compute_numerical_gradient,
    get_joint_noise_variance,
    rbf,
)
from pymc.model.transform.conditioning import remove_value_transforms
from scipy.stats import multivariate_normal

import bayesmanifold as bm

pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
UNCOMPILED = {"compile_kwargs": {"mode": PYTHON}, "progressbar": False}

# Units far from 1 show an initial point that ignores the data's scale.
DISTINCT = 1e4 * bm.datasets.make_manifold(22, 4, random_state=0)[0]
X = pd.DataFrame(DISTINCT[[*range(22), 21, 3]], pd.date_range("2020", periods=24), list("abcd"))
X.iloc[5, 1] = np.nan
CLASSES = np.arange(24) % 2
ROW_PRIOR = {"latent": ("Normal", {"mu": np.c_[np.r_[0:22, 21, 3], np.zeros(24)] / 10})}


def build_simplex_kernel(n_components):
    weights = pm.Dirichlet("weights", np.ones(3), initval=np.array([0.2, 0.3, 0.5]))
    kernels = [pm.gp.cov.ExpQuad(n_components, lengthscale) for lengthscale in (0.5, 1, 2)]
    return 1e8 * (weights[0] * kernels[0] + weights[1] * kernels[1] + weights[2] * kernels[2])


ESTIMATORS = {
    "ppca": bm.PPCA,
    "dual": bm.DualPPCA,
    "gplvm": bm.GPLVM,
    "sparse": lambda: bm.GPLVM(n_inducing=8),
    "simplex": lambda: bm.GPLVM(kernel=build_simplex_kernel),
    "row prior": lambda: bm.GPLVM(ard=True, priors=ROW_PRIOR),
    "times": bm.GPLVM,
    "back": lambda: bm.GPLVM(back_constraint=True),
    "bayesian": lambda: bm.BayesianGPLVM(2, n_inducing=8),
    "views": lambda: bm.MultiViewGPLVM(2, view_sizes=(2, 2), n_inducing=8),
    "discriminative": lambda: bm.DiscriminativeGPLVM(cv=None),
    "supervised": lambda: bm.SupervisedGPLVM(cv=None),
    "projection": lambda: bm.LatentLinearGPLVM(2, cv=None),
    "curve": bm.PrincipalCurve,
}
EVERY_FIT = [(name, "map") for name in ESTIMATORS] + [
    (name, "advi") for name in ("ppca", "gplvm", "simplex", "times", "views", "projection", "curve")
]


def fit_estimator(name, inference):
    estimator = ESTIMATORS[name]().set_params(inference=inference, draws=4, max_iter=3)
    side_inputs = {"times": X.index} if name == "times" else {}
    return estimator.set_params(random_state=0).fit(X, CLASSES, **side_inputs)


get_fit = cache(fit_estimator)


def evaluate_log_density(model, point=None):
    with pytensor.config.change_flags(mode=PYTHON):
        return model.compile_logp()(model.initial_point() if point is None else point)


# The Laplace term of a temporal MAP fit is a Potential, which has no bearing on predictions.
@pytest.mark.filterwarnings("ignore:The effect of Potentials")
@pytest.mark.parametrize(("name", "inference"), EVERY_FIT)
def test_model_matches_idata_with_duplicate_rows(name, inference):
    fit = get_fit(name, inference)
    model, tree = fit.model_, fit.idata_.copy()
    pm.stats.compute_log_prior(tree, model=model, **UNCOMPILED)
    pm.stats.compute_log_likelihood(tree, model=model, **UNCOMPILED)
    assert set(tree["log_prior"]) == {variable.name for variable in model.free_RVs}
    for group in ("log_prior", "log_likelihood"):
        assert all(np.isfinite(values).all() for values in tree[group].values())

    names = ["Y" if name == "projection" else "X"]
    draws = pm.sample_posterior_predictive(tree, model, var_names=names, **UNCOMPILED)
    replicates, observed = draws["posterior_predictive"][names[0]], tree["observed_data"][names[0]]
    assert replicates.shape[2:] == observed.shape
    assert replicates.indexes["row"].equals(X.index)
    assert 0.2 < replicates.std() / observed.std() < 5


@pytest.mark.parametrize(("name", "inference"), EVERY_FIT)
def test_model_has_finite_initial_point_and_supports_do_and_observe(name, inference):
    fit = get_fit(name, inference)
    model, noise_sd = fit.model_, np.sqrt(fit.noise_variance_)
    assert np.isfinite(evaluate_log_density(model))
    for transform in (pm.do, pm.observe):
        changed = transform(model, {"noise_sd": noise_sd})
        assert "noise_sd" not in [variable.name for variable in changed.free_RVs]
        assert np.isfinite(evaluate_log_density(changed))


@pytest.mark.parametrize("name", ["times", "curve", "discriminative"])
def test_log_prior_and_log_likelihood_sum_to_model_density(name):
    fit = get_fit(name, "advi")
    model, tree = fit.model_, fit.idata_.isel(draw=[0], missing_dims="ignore")
    terms = [
        compute(tree, model=model, extend_inferencedata=False, **UNCOMPILED)
        .sum()
        .to_dataarray()
        .sum()
        for compute in (pm.stats.compute_log_prior, pm.stats.compute_log_likelihood)
    ]
    point = {rv.name: tree["posterior"][rv.name].to_numpy()[0, 0] for rv in model.free_RVs}
    assert sum(terms) == pytest.approx(evaluate_log_density(remove_value_transforms(model), point))


def test_penalized_prior_keeps_its_support():
    prior = {"latent": ("Uniform", {"lower": 2, "upper": 3})}
    fit = bm.DiscriminativeGPLVM(2, cv=None, priors=prior, max_iter=20).fit(X, CLASSES)
    assert np.abs(fit.embedding_ - 2.5).max() <= 0.5
    assert np.ptp(fit.embedding_) > 0.1


def test_log_likelihood_counts_duplicates_once_and_follows_interventions():
    fit = get_fit("gplvm", "map")
    point = {name: values.to_numpy()[0, 0] for name, values in fit.idata_["posterior"].items()}
    fixed = {name: point[name] for name in ("amplitude", "lengthscale", "noise_sd")}
    latent = 2 * point["latent"]

    def evaluate_likelihood(values):
        model = pm.observe(pm.do(fit.model_, fixed | {"latent": latent}), {"X": values})
        return model.logp(model["X"]).eval(mode=PYTHON)

    covariance = rbf(latent[:22], latent[:22], point["amplitude"], point["lengthscale"])
    covariance += point["noise_sd"] ** 2 * np.eye(22)
    shifted = X.to_numpy() + 100
    expected = compute_column_log_likelihood((shifted - X.mean().to_numpy())[:22], covariance)
    assert evaluate_likelihood(shifted) == pytest.approx(expected)
    with pytest.raises(ValueError, match="duplicates"):
        evaluate_likelihood(shifted + np.arange(24)[:, None])


@pytest.mark.parametrize("name", ["ppca", "curve"])
def test_compute_log_likelihood_reproduces_row_terms(name):
    estimator = ESTIMATORS[name]().set_params(inference="advi", draws=4, max_iter=3)
    fit = estimator.fit(DISTINCT)
    terms = pm.stats.compute_log_likelihood(
        fit.idata_, model=fit.model_, extend_inferencedata=False, progressbar=False
    )
    assert terms["X"].dims == ("chain", "draw", "row")
    assert_allclose(terms["X"], fit.idata_["log_likelihood"]["X"])


@pytest.mark.parametrize("name", ["ppca", "gplvm"])
def test_compiled_posterior_predictive_is_seeded(name):
    fit = get_fit(name, "advi")
    first, second = (
        pm.sample_posterior_predictive(fit.idata_, fit.model_, random_seed=0, progressbar=False)
        for _ in range(2)
    )
    replicates = first["posterior_predictive"]["X"]
    assert_array_equal(replicates, second["posterior_predictive"]["X"])
    assert 0.2 < replicates.std("draw").mean() / X.std().mean() < 5


def test_model_does_not_outlive_its_fit():
    fit = fit_estimator("discriminative", "map")
    reference = weakref.ref(fit._fit.dataset)
    del fit
    gc.collect()
    assert reference() is None


def test_prior_sensitivity_uses_added_log_prior():
    fit = bm.PPCA(inference="advi", draws=200, random_state=0).fit(DISTINCT)
    pm.stats.compute_log_prior(fit.idata_, model=fit.model_, **UNCOMPILED)
    sensitivity = az.psense_summary(fit.idata_, var_names=["noise_sd"]).iloc[0]
    assert sensitivity["likelihood"] > sensitivity["prior"]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_sampling_map_model_raises(name):
    with pytest.raises(ValueError, match="improper"):
        pm.sample(model=get_fit(name, "map").model_)


def test_sampling_guard_covers_copies_and_explicit_steps_but_not_proper_models():
    model = get_fit("gplvm", "map").model_
    with pytest.raises(ValueError, match="improper"):
        pm.sample(model=pm.do(model, {"noise_sd": 500.0}), nuts_sampler="nutpie")
    with pytest.raises(ValueError, match="improper"), pytensor.config.change_flags(mode=PYTHON):
        pm.NUTS(model=model)
    lengths = {"draws": 3, "tune": 3, "chains": 1, "compute_convergence_checks": False}
    tree = pm.sample(model=get_fit("gplvm", "advi").model_, **lengths, **UNCOMPILED)
    assert tree["posterior"]["latent"].shape == (1, 3, 24, 2)


@pytest.mark.parametrize(("name", "inference"), [*EVERY_FIT[:14:2], ("simplex", "nuts")])
def test_fit_ignores_enclosing_model_and_float32(name, inference):
    def fit_and_describe():
        estimator = ESTIMATORS[name]().set_params(inference=inference, tune=5, draws=4, chains=1)
        fit = estimator.set_params(max_iter=3, random_state=0).fit(X, CLASSES)
        return (
            fit.transform(X[:3]),
            fit.idata_["posterior"]["noise_sd"],
            list(fit.model_.named_vars),
        )

    with pm.Model("outer", {"row": [0]}) as outer, pytensor.config.change_flags(floatX="float32"):
        actual = fit_and_describe()
        assert pytensor.config.floatX == "float32"
    assert (list(outer.named_vars), list(outer.coords)) == ([], ["row"])
    for value, expected in zip(actual, fit_and_describe(), strict=True):
        assert_array_equal(value, expected)


def test_simplex_variable_is_fitted():
    fit = bm.GPLVM(kernel=build_simplex_kernel).fit(DISTINCT)
    weights, latent = fit.idata_["posterior"]["weights"].to_numpy()[0, 0], fit.embedding_
    terms = [rbf(latent, latent, 1e4, lengthscale) for lengthscale in (0.5, 1, 2)]
    covariance = np.tensordot(weights, terms, 1) + get_joint_noise_variance(fit) * np.eye(22)
    expected = compute_column_log_likelihood(DISTINCT - DISTINCT.mean(axis=0), covariance)
    assert weights.sum() == pytest.approx(1)
    assert np.ptp(weights - [0.2, 0.3, 0.5]) > 0.1
    assert fit.log_likelihood_ == pytest.approx(expected)


VALUES = DISTINCT / 1e4
ARGUMENTS = {
    "ppca_likelihood": {"loadings": VALUES[:2].T, "mu": 0.0},
    "dual_likelihood": {"latent": VALUES[:, :2], "amplitude": 1.0},
    "gp_likelihood": {"latent": VALUES[:, :2], "amplitude": 1.0, "lengthscale": 1.0},
}


def build_model(likelihood, observed, **arguments):
    with pm.Model() as model:
        arguments = {"noise_sd": pm.HalfNormal("noise_sd")} | ARGUMENTS[likelihood] | arguments
        getattr(bm.models, likelihood)("X", observed=observed(), **arguments)
    return model


@pytest.mark.parametrize("likelihood", ARGUMENTS)
@pytest.mark.parametrize("mode", [PYTHON, "JAX"], ids=["python", "jax"])
def test_likelihood_follows_pm_data(likelihood, mode):
    model = build_model(likelihood, lambda: pm.Data("data", VALUES))
    point, changed = {"noise_sd_log__": np.array(-1.0)}, 2 * VALUES[::-1] + 1
    functions = model.compile_logp(mode=mode), model.compile_dlogp(mode=mode)
    for values in (VALUES, changed):
        pm.set_data({"data": values}, model)
        fixed = build_model(likelihood, lambda values=values: values)
        expected = fixed.compile_logp(mode=PYTHON), fixed.compile_dlogp(mode=PYTHON)
        for function, reference in zip(functions, expected, strict=True):
            assert_allclose(function(point), reference(point))
    draws = pm.draw(pm.do(model, {"noise_sd": 0.1})["X"], 200, random_seed=0, mode=PYTHON)
    expected_mean = 0 if likelihood == "ppca_likelihood" else changed.mean(axis=0)
    assert_allclose(draws.mean(axis=(0, 1)), expected_mean, atol=0.3)


def test_ppca_likelihood_has_differentiable_row_terms():
    values, weights = np.where(np.eye(22, 4), np.nan, VALUES), np.linspace(0, 2, 22)
    with pm.Model() as model:
        loadings, mu = pm.Flat("loadings", shape=(4, 2)), pm.Flat("mu", shape=4)
        bm.models.ppca_likelihood(
            "X", loadings=loadings, mu=mu, noise_sd=pm.Flat("sd"), observed=values
        )

    def compute_terms(loadings, mu, sd):
        covariance = loadings @ loadings.T + sd**2 * np.eye(4)
        rows = zip(values, ~np.isnan(values), strict=True)
        return np.array(
            [multivariate_normal(mu[m], covariance[m][:, m]).logpdf(x[m]) for x, m in rows]
        )

    point = {"loadings": VALUES[:2].T, "mu": VALUES[3], "sd": np.array(0.7)}
    terms = model.logp(model["X"], sum=False)[0]
    outputs = [terms, *pytensor.grad(weights @ terms, model.value_vars)]
    actual, *gradients = model.compile_fn(outputs, inputs=model.value_vars, mode=PYTHON)(point)
    assert_allclose(actual, compute_terms(**point))
    for name, gradient in zip(point, gradients, strict=True):
        expected = compute_numerical_gradient(
            lambda v, name=name: weights @ compute_terms(**point | {name: v}), point[name]
        )
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("likelihood", ARGUMENTS)
def test_likelihood_works_in_float32_model(likelihood):
    expected = build_model(likelihood, lambda: VALUES).compile_dlogp(mode=PYTHON)
    with pytensor.config.change_flags(floatX="float32"):
        actual = build_model(likelihood, lambda: VALUES).compile_dlogp(mode=PYTHON)
    gradient = actual({"noise_sd_log__": np.array(-1, np.float32)})
    assert_allclose(gradient, expected({"noise_sd_log__": np.array(-1.0)}), rtol=1e-4)


@pytest.mark.parametrize(
    ("likelihood", "name", "value"),
    [
        *((likelihood, "noise_sd", np.ones(3)) for likelihood in ARGUMENTS),
        ("ppca_likelihood", "loadings", np.ones((2, 4))),
        ("ppca_likelihood", "mu", np.ones((22, 4))),
        ("dual_likelihood", "amplitude", np.ones((22, 1))),
        ("gp_likelihood", "latent", np.ones(22)),
        ("gp_likelihood", "amplitude", np.ones(4)),
        ("gp_likelihood", "lengthscale", np.ones(3)),
        ("gp_likelihood", "inducing", np.ones((5, 3))),
        ("gp_likelihood", "mean", np.ones((22, 1))),
    ],
)
def test_likelihood_rejects_wrong_shape(likelihood, name, value):
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        build_model(likelihood, lambda: VALUES, **{name: value})


def test_likelihood_checks_shapes_that_come_from_dims():
    with pm.Model(coords={"feature": range(4), "component": range(2)}):
        arguments = {"loadings": pm.Flat("loadings", dims=("feature", "component")), "mu": 0}
        noise_sd = pm.HalfFlat("noise_sd", dims="feature")
        with pytest.raises(ValueError, match=r"noise_sd must have shape .*; got \(4,\)"):
            bm.models.ppca_likelihood("X", noise_sd=noise_sd, observed=VALUES, **arguments)
