import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import (
    PYTHON,
    compute_column_log_likelihood,
    compute_jacobians,
    compute_numerical_gradient,
    compute_rmse,
    get_joint_noise_variance,
    get_point_estimate,
    rbf,
)
from scipy.spatial import procrustes
from scipy.stats import norm, spearmanr
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import bayesmanifold as bm


@pytest.fixture(scope="module")
def saddle():
    return bm.datasets.make_saddle(100, random_state=0)


@pytest.mark.parametrize("data", ["X_complete", "X_missing"])
def test_likelihood_and_predictions_match_gp_regression(data, request):
    X = request.getfixturevalue(data)
    fit = bm.GPLVM().fit(X)
    point, latent, mean = get_point_estimate(fit), fit.embedding_, np.nanmean(X, axis=0)
    amplitude, lengthscale = point["amplitude"], point["lengthscale"]
    covariance = rbf(latent, latent, amplitude, lengthscale) + get_joint_noise_variance(
        fit
    ) * np.eye(len(X))
    assert fit.log_likelihood_ == pytest.approx(compute_column_log_likelihood(X - mean, covariance))
    assert np.mean(latent**2) == pytest.approx(1)

    points = np.random.default_rng(0).normal(size=(7, 2))
    predicted = fit.inverse_transform(points)
    for column, observed in enumerate(np.isfinite(X).T):
        kernel = amplitude**2 * kernels.RBF(lengthscale)
        regression = GaussianProcessRegressor(
            kernel, alpha=get_joint_noise_variance(fit), optimizer=None
        )
        regression.fit(latent[observed], X[observed, column] - mean[column])
        assert_allclose(predicted[:, column], regression.predict(points) + mean[column], atol=1e-8)


def test_posterior_jacobians_match_finite_differences_with_missing_values(X_missing):
    posterior = (
        bm.GPLVM(kernel="matern52+linear", ard=True).fit(X_missing)._result.predictor.posterior
    )
    point = np.array([[0.3, -0.4]])
    for moment, jacobian in enumerate(compute_jacobians(posterior, point)[2:]):
        expected = compute_numerical_gradient(
            lambda z, m=moment: posterior.predict_moments(z)[m][0, 1], point
        )
        assert_allclose(jacobian[:, :, 1], expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_saddle_is_recovered_from_random_initialization(seed):
    X, truth = bm.datasets.make_saddle(random_state=seed)
    small = np.random.default_rng(seed).normal(0, 0.01, truth.shape)
    fit = bm.GPLVM(init="random" if seed % 2 else small, random_state=seed).fit(X)
    assert procrustes(truth, fit.embedding_)[2] < 0.05


def test_default_initialization_recovers_a_swiss_roll():
    X, truth = bm.datasets.make_swiss_roll(300, noise=0.02, random_state=0)
    fit = bm.GPLVM(progressbar=False).fit(X)
    assert abs(spearmanr(truth[:, 0], fit.embedding_[:, 0]).statistic) > 0.95


@pytest.mark.parametrize("init", ["pca", "kernel_pca", "isomap", "tsne"])
def test_each_initialization_exceeds_the_linear_likelihood(init, saddle):
    fit = bm.GPLVM(init=init).fit(saddle[0])
    assert fit.log_likelihood_ > bm.DualPPCA().fit(saddle[0]).log_likelihood_ + 200


@pytest.mark.parametrize("ard", [False, True])
@pytest.mark.parametrize(
    "kernel", ["matern32", "matern52", "rational_quadratic", "rbf+linear", ["rbf", "rbf"]]
)
def test_canonicalization_preserves_the_optimum_of_each_kernel(kernel, ard, X_complete):
    fit = bm.GPLVM(kernel=kernel, ard=ard).fit(X_complete)
    log_prior = norm.logpdf(fit.embedding_).sum()
    objective = fit.idata_["history"]["objective"].values
    assert fit.log_likelihood_ + log_prior == pytest.approx(objective[-1], abs=0.1)
    assert fit.log_likelihood_ > bm.DualPPCA().fit(X_complete).log_likelihood_ + 50
    assert ("component" in fit.idata_["posterior"]["lengthscale"].dims) == ard
    assert fit.idata_["posterior"]["amplitude"].size == (
        2 if kernel in ("rbf+linear", ["rbf", "rbf"]) else 1
    )


def test_repeated_rows_do_not_shrink_the_noise(X_complete):
    once, twice = bm.GPLVM().fit(X_complete), bm.GPLVM().fit(np.vstack([X_complete, X_complete]))
    assert get_joint_noise_variance(twice) == pytest.approx(get_joint_noise_variance(once))
    assert_allclose(twice.embedding_, np.vstack([once.embedding_] * 2), atol=1e-6)


def test_unconverged_fit_warns(X_complete):
    with pytest.warns(ConvergenceWarning, match="after 3 iterations"):
        fit = bm.GPLVM(max_iter=3).fit(X_complete)
    assert (fit.converged_, fit.n_iter_) == (False, 3)


def test_random_state_reproduces_random_initialization(X_complete):
    first, second = (bm.GPLVM(init="random", random_state=5).fit(X_complete) for _ in range(2))
    assert_array_equal(first.embedding_, second.embedding_)


def test_model_gradient_agrees_across_pytensor_backends(X_complete):
    model = bm.models.build_gplvm(X_complete)
    point = model.initial_point() | {"latent": X_complete[:, :2].copy()}
    expected = model.compile_dlogp(mode=PYTHON)(point)
    assert np.abs(expected).max() > 1
    assert_allclose(model.compile_dlogp()(point), expected)


@pytest.mark.parametrize("progressbar", [False, True])
def test_progressbar_controls_output_of_a_long_fit(X_complete, progressbar, monkeypatch, capsys):
    ticks = itertools.count()
    monkeypatch.setattr("tqdm.std.time", lambda: float(next(ticks)))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    bm.GPLVM(progressbar=progressbar).fit(X_complete)
    assert ("objective" in capsys.readouterr().err) == progressbar


def test_impute_uses_residual_correlation():
    rng = np.random.default_rng(0)
    X = bm.datasets.make_manifold(300, 40, noise=0.05, random_state=0)[0]
    X += 0.1 * rng.normal(size=(300, 6)) @ rng.normal(size=(6, 40))
    fit, truth = bm.GPLVM().fit(X[:150]), X[150:]
    missing = rng.random(truth.shape) < 0.3
    filled, sd = fit.impute(incomplete := np.where(missing, np.nan, truth), return_std=True)
    reconstructed = fit.inverse_transform(fit.transform(incomplete))
    assert compute_rmse(filled[missing], truth[missing]) < 0.7 * compute_rmse(
        reconstructed[missing], truth[missing]
    )
    assert 0.85 < np.mean((np.abs(filled - truth) < 1.645 * sd)[missing]) < 0.99
