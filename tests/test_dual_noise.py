"""Dual pPCA with a noise variance for each feature."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import get_point_estimate
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.linear.dual import DualColumns

NOISE_SD = np.geomspace(0.3, 1.5, 10)


def simulate_rows(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, 10)), NOISE_SD)
    return np.where(rng.random(X.shape) < 0.1, np.nan, X)


def compute_dense_likelihood(centered, latent, noise_sd):
    return sum(
        multivariate_normal(cov=latent[mask] @ latent[mask].T + sd**2 * np.eye(mask.sum())).logpdf(
            column[mask]
        )
        for column, mask, sd in zip(centered.T, ~np.isnan(centered.T), noise_sd, strict=True)
    )


def test_likelihood_and_gradients_match_the_dense_normal():
    X, vector = simulate_rows(5), np.r_[np.random.default_rng(1).normal(size=10), NOISE_SD]

    def compute_expected(vector):
        return compute_dense_likelihood(X, vector[:10].reshape(5, 2), vector[10:])

    value, *gradients = DualColumns(X)(vector[:10].reshape(5, 2), vector[10:])
    assert value == pytest.approx(compute_expected(vector))
    expected = approx_fprime(vector, compute_expected, 1e-7)
    assert_allclose(np.concatenate(gradients, axis=None), expected, atol=1e-3)


def test_map_recovers_the_noise_and_round_trips(tmp_path):
    fit = bm.DualPPCA(noise="per_feature").fit(X := simulate_rows(300))
    point = get_point_estimate(fit)
    scaled, centered = point["amplitude"] * point["latent"], X - np.nanmean(X, axis=0)
    expected = compute_dense_likelihood(centered, scaled, point["noise_sd"])
    assert fit.log_likelihood_ == pytest.approx(expected)
    assert_allclose(np.sqrt(fit.noise_variance_), NOISE_SD, rtol=0.3)
    assert np.all(point["noise_sd"] > NOISE_SD / 2)
    assert_allclose(fit.transform(X).std(axis=0), fit.embedding_.std(axis=0), rtol=0.05)
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert loaded.idata_["posterior"]["noise_sd"].dims[2:] == ("feature",)
    assert_allclose(loaded.impute(X, return_std=True), fit.impute(X, return_std=True))


@pytest.mark.slow
def test_jax_gradient_matches_numpy():
    fit = bm.DualPPCA(noise="per_feature", max_iter=200).fit(simulate_rows(20))
    point = get_point_estimate(fit)
    densities = [LogDensity(fit.model_, point, jacobian=False, backend=b) for b in ("numpy", "jax")]
    expected, actual = (np.hstack(density(density.to_vector(point) + 0.1)) for density in densities)
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
@pytest.mark.parametrize("inference", ["nuts", "advi"])
def test_posterior_recovers_the_noise(inference):
    options = {"draws": 30, "tune": 40, "chains": 1, "random_state": 0}
    fit = bm.DualPPCA(noise="per_feature", inference=inference, **options).fit(simulate_rows(300))
    assert_allclose(np.sqrt(fit.noise_variance_), NOISE_SD, rtol=0.4)
