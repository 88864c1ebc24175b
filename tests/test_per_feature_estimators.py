"""GP estimators with `noise="per_feature"`."""

import warnings
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.stats import invgamma, multivariate_normal
from sklearn.exceptions import ConvergenceWarning

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.data import containers
from bayesmanifold.observations.gaussian import NoisePooling
from bayesmanifold.results import minibatches

RNG = np.random.default_rng(0)
LATENT = RNG.normal(size=(120, 1))
NOISE_SD = RNG.permutation(np.geomspace(0.15, 0.6, 10))
SIGNAL = 1.4 * np.sin(LATENT * RNG.uniform(0.5, 1.2, 10) + RNG.uniform(0, 6, 10))
X = RNG.normal(SIGNAL, NOISE_SD)
X_MISSING = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
OPTIONS = {"noise": "per_feature", "random_state": 0}
SAMPLING = {"draws": 20, "tune": 30, "chains": 1, "cores": 1}


def assert_recovers_noise(fit):
    noise_sd = fit.idata_["posterior"]["noise_sd"]
    assert noise_sd.dims[2:] == ("feature",)
    assert_allclose(np.log(noise_sd.mean(("chain", "draw"))), np.log(NOISE_SD), atol=0.35)


@pytest.mark.parametrize(
    "estimator",
    [
        bm.GPLVM(1, init="pca", **OPTIONS),
        bm.BayesianGPLVM(2, n_inducing=12, **OPTIONS),
        bm.MultiViewGPLVM(2, n_inducing=12, view_sizes=[4, 6], **OPTIONS),
        pytest.param(bm.GPLVM(1, inference="nuts", **SAMPLING, **OPTIONS), marks=pytest.mark.slow),
        pytest.param(
            bm.GPLVM(1, n_inducing=10, inference="advi", draws=20, max_iter=200, **OPTIONS),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_unequal_noise_is_recovered(estimator):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        assert_recovers_noise(estimator.fit(X_MISSING))


def test_spare_component_does_not_lower_noise_variance():
    fit = bm.GPLVM(2, **OPTIONS).fit(X)
    assert_allclose(np.log(fit.noise_variance_) / 2, np.log(NOISE_SD), atol=0.35)


def test_exact_fit_past_the_eigendecomposition_limit_is_refused():
    with pytest.raises(ValueError, match=r"noise='per_feature' would need 4\.1 GB"):
        bm.GPLVM(n_inducing=None, **OPTIONS).fit(np.random.default_rng(0).normal(size=(8000, 3)))


def test_supervised_labels_keep_one_noise_level():
    fit = bm.SupervisedGPLVM(1, init="pca", cv=None, **OPTIONS).fit(X, LATENT[:, 0] > 0)
    assert_recovers_noise(fit)
    assert fit.idata_["posterior"]["label_noise_sd"].shape == (1, 1)


@pytest.mark.slow
def test_minibatches_recover_unequal_noise(monkeypatch):
    monkeypatch.setattr(containers, "MAX_IN_MEMORY_ROWS", 200)
    monkeypatch.setattr(minibatches, "FIRST_BATCH_ROWS", 150)
    values = np.random.default_rng(1).normal(np.tile(SIGNAL, (3, 1)), NOISE_SD)
    fit = bm.BayesianGPLVM(1, n_inducing=10, **OPTIONS).fit(values)
    assert_recovers_noise(fit)
    assert fit.embedding_.shape == (360, 1)


def test_binary_and_constant_features_do_not_collapse():
    values = np.c_[X, LATENT > 0, np.ones(len(X))]
    fit = bm.BayesianGPLVM(2, n_inducing=12, **OPTIONS).fit(values)
    noise_sd = fit.idata_["posterior"]["noise_sd"].to_numpy()[0, 0]
    assert_allclose(np.log(noise_sd[:10]), np.log(NOISE_SD), atol=0.35)
    assert noise_sd[10:].min() > 0.2


def test_pooling_is_an_inverse_gamma_prior_on_log_variances():
    counts, variances = np.array([4.0, 9.0, 30.0]), np.array([[0.1, 0.5, 2.0], [1.0, 1.0, 1.0]])
    pooling, scales = NoisePooling((3,), counts), variances.mean(axis=1, keepdims=True) * counts / 2
    expected = np.sum(invgamma.logpdf(variances, counts / 2, scale=scales) + np.log(variances), 1)
    noise_sd = pm.math.constant(np.sqrt(variances[0]))
    actual = pooling.compute_log_density(noise_sd).eval(mode="FAST_COMPILE")
    assert actual == pytest.approx(expected[0] - expected[1])


def test_user_prior_replaces_pooling():
    priors = {"noise_sd": ("LogNormal", {"mu": np.log(NOISE_SD[::-1]), "sigma": 1e-3})}
    fit = bm.GPLVM(1, init="pca", priors=priors, **OPTIONS).fit(X[:30])
    assert_allclose(fit.idata_["posterior"]["noise_sd"][0, 0], NOISE_SD[::-1], rtol=0.01)


@pytest.mark.parametrize(
    "estimator",
    [bm.GPLVM, bm.BayesianGPLVM, bm.MultiViewGPLVM, bm.DiscriminativeGPLVM, bm.SupervisedGPLVM],
)
def test_unknown_noise_is_rejected(estimator):
    with pytest.raises(ValueError, match="noise must be 'shared' or 'per_feature'; got 'diagonal'"):
        estimator(noise="diagonal").fit(X, LATENT[:, 0] > 0)


def test_saved_fit_reproduces_its_log_likelihood_and_gradient():
    fit = bm.load(Path(__file__).parent / "saved" / "format_2" / "gplvm_per_feature_map.nc")
    point, values = fit._fit.point, fit.idata_["observed_data"]["X"].to_numpy()
    distances = (point["latent"] - point["latent"].T) / point["lengthscale"]
    covariance, expected = point["amplitude"] ** 2 * np.exp(-(distances**2) / 2), 0.0
    for column, sd in zip((values - np.nanmean(values, axis=0)).T, point["noise_sd"], strict=True):
        rows = np.flatnonzero(~np.isnan(column))
        normal = multivariate_normal(cov=covariance[np.ix_(rows, rows)] + sd**2 * np.eye(len(rows)))
        expected += normal.logpdf(column[rows])
    assert fit.log_likelihood_ == pytest.approx(expected)
    assert fit._fit.model.compute_log_likelihood(point) == pytest.approx(expected)

    density = LogDensity(fit.model_, point, jacobian=False)
    vector = density.to_vector(point) + 0.1
    step = 1e-6 * np.random.default_rng(0).normal(size=len(vector))
    difference = (density(vector + step)[0] - density(vector - step)[0]) / 2
    assert density(vector)[1] @ step == pytest.approx(difference, rel=1e-5)
