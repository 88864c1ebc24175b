"""Per-feature noise and varimax, against scikit-learn, SciPy and the simulated truth."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import get_point_estimate
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal
from sklearn import decomposition

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.linear.factor import compress_complete_rows, prepare_factor_density

LOADINGS = np.repeat(np.diag([1.3, 1.0, 0.8]), 4, axis=1)
NOISE_SD = np.tile([0.3, 0.5, 0.7, 1.0], 3)


def simulate_rows(row_count, missing=0.0):
    rng = np.random.default_rng(0)
    X = 5 + rng.normal(size=(row_count, 3)) @ LOADINGS + NOISE_SD * rng.normal(size=(row_count, 12))
    return np.where(rng.random(X.shape) < missing, np.nan, X)


def compute_dense_log_densities(X, loadings, mu, noise_sd):
    covariance = loadings @ loadings.T + np.diag(noise_sd**2)
    return np.array(
        [
            multivariate_normal(mu[mask], covariance[np.ix_(mask, mask)]).logpdf(row[mask])
            for row, mask in zip(X, ~np.isnan(X), strict=True)
        ]
    )


@pytest.mark.parametrize("is_wide", [False, True])
def test_maximum_likelihood_matches_scikit_learn(is_wide):
    X = bm.datasets.make_linear(30, 60, 3, random_state=0)[0] if is_wide else simulate_rows(400)
    fit = bm.FactorAnalysis(3).fit(X)
    expected = decomposition.FactorAnalysis(3, tol=1e-8, svd_method="lapack").fit(X)
    assert fit.log_likelihood_ == pytest.approx(expected.loglike_[-1], abs=1e-3)
    assert_allclose(fit.noise_variance_, expected.noise_variance_, rtol=1e-2, strict=True)
    assert_allclose(fit.score_samples(X), expected.score_samples(X), atol=1e-2)
    assert_allclose(bm.PPCA(3, noise="per_feature").fit(X).components_, fit.components_)


@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_likelihood_and_gradients_match_the_dense_normal(missing):
    X, vector = simulate_rows(5, missing), np.r_[LOADINGS.T.ravel() + 0.1, [5] * 12, NOISE_SD]

    def split_vector(vector):
        return vector[:36].reshape(12, 3), vector[36:48], vector[48:]

    def compute_expected(vector):
        return compute_dense_log_densities(X, *split_vector(vector)).sum()

    value, *gradients = prepare_factor_density(X)(*split_vector(vector))
    assert value == pytest.approx(compute_expected(vector))
    expected = approx_fprime(vector, compute_expected, 1e-7)
    assert_allclose(np.concatenate(gradients, axis=None), expected, atol=1e-3)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_model_gradient_vanishes_at_the_estimate(missing, backend):
    X = simulate_rows(150, missing)
    fit = bm.FactorAnalysis(3, rotation="varimax").fit(X)
    point = get_point_estimate(fit)
    density = LogDensity(fit.model_, point, jacobian=False, backend=backend)
    value, gradient = density(density.to_vector(point))
    expected = compute_dense_log_densities(X, fit.components_.T, fit.mean_, point["noise_sd"])
    assert np.abs(gradient).max() < 0.05
    assert_allclose([value, fit.log_likelihood_], expected.sum())
    assert_allclose(fit.score_samples(X), expected)
    assert np.all(np.diff(fit.idata_["history"]["objective"]) >= 0)


@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_fit_is_equivariant_to_feature_units(missing):
    X, units = simulate_rows(200, missing), np.geomspace(1e-3, 1e3, 12)
    fit, scaled = (bm.FactorAnalysis(3).fit(values) for values in (X, X * units))
    assert_allclose(scaled.noise_variance_ / units**2, fit.noise_variance_, rtol=1e-4)
    assert_allclose(scaled.impute(X * units) / units, fit.impute(X), atol=1e-4)


@pytest.mark.parametrize("missing", [0.0, 0.1])
def test_heywood_case_converges_to_the_noise_bound(missing):
    # These correlations imply a first loading of sqrt(0.8 * 0.8 / 0.5), which exceeds 1.
    rng, correlation = np.random.default_rng(0), [[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]
    X = rng.multivariate_normal(np.zeros(3), correlation, 500)
    X[rng.random(X.shape) < missing] = np.nan
    fit = bm.FactorAnalysis(1).fit(X)
    assert fit.converged_
    assert fit.n_iter_ < 200
    assert 0.999e-6 < fit.noise_variance_[0] / np.nanvar(X[:, 0]) < 1e-4


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.FactorAnalysis])
def test_varimax_recovers_simple_structure_and_keeps_the_density(estimator):
    X = simulate_rows(3000)
    plain, fit = estimator(3).fit(X), estimator(3, rotation="varimax").fit(X)
    assert np.array_equal(np.abs(fit.components_).argmax(axis=0), LOADINGS.argmax(axis=0))
    assert_allclose(fit.score_samples(X), plain.score_samples(X))
    assert_allclose(
        fit.inverse_transform(fit.transform(X)), plain.inverse_transform(plain.embedding_)
    )
    assert_allclose(get_point_estimate(fit)["loadings"].T, fit.components_)
    assert_allclose(fit.idata_["posterior"]["latent"][0, 0], fit.transform(X))
    expected = np.sum(fit.components_**2, axis=1) / X.var(axis=0).sum()
    assert_allclose(fit.explained_variance_ratio_, expected, rtol=1e-4)


def test_varimax_maximizes_the_criterion_over_a_grid_of_angles():
    X = bm.datasets.make_linear(100, 9, 2, random_state=0)[0]
    loadings = bm.PPCA(2, rotation="varimax").fit(X).components_.T @ [1, 1j]
    rotated = np.outer(loadings / np.abs(loadings), np.exp(1j * np.linspace(0, 1.5, 1000)))
    assert np.argmax(np.var(rotated.real**2, axis=0) + np.var(rotated.imag**2, axis=0)) == 0


@pytest.mark.parametrize("inference", ["nuts", "advi"])
def test_posterior_recovers_the_truth(inference):
    X, units = simulate_rows(400), np.geomspace(3, 0.3, 12)
    options = {"inference": inference, "chains": 2, "cores": 1, "random_state": 0}
    fit = bm.FactorAnalysis(3, rotation="varimax", **options).fit(X * units)
    noise_sd = fit._fit.draws["noise_sd"] / units
    assert fit.converged_
    assert np.all(np.abs(noise_sd.mean(axis=(0, 1)) - NOISE_SD) < 4 * noise_sd.std(axis=(0, 1)))
    assert_allclose(fit.components_ / units, LOADINGS, atol=0.25)


def test_priors_on_the_noise_are_used_by_map():
    prior = {"noise_sd": ("LogNormal", {"mu": np.log(NOISE_SD), "sigma": 1e-3})}
    fit = bm.FactorAnalysis(3, priors=prior).fit(simulate_rows(100))
    assert_allclose(fit.noise_variance_, NOISE_SD**2, rtol=1e-2)


@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_dask_array_gives_the_in_memory_fit(missing):
    X = simulate_rows(200, missing)
    actual, expected = (bm.FactorAnalysis(3).fit(rows) for rows in (da.from_array(X, 120), X))
    assert actual.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "diagonal"}, "noise must be"),
        ({"rotation": "promax"}, "rotation must be"),
        (
            {"rotation": "varimax", "priors": {"loadings": ("Laplace", {"mu": 0, "b": 1})}},
            "invariant to rotations",
        ),
    ],
)
def test_invalid_settings_raise(options, message):
    with pytest.raises(ValueError, match=message):
        bm.PPCA(**options).fit(simulate_rows(30))


def test_copied_column_matches_scikit_learn_at_an_equal_noise_bound():
    # The likelihood is unbounded, so its maximum depends on the bound: scikit-learn's is 1e-12.
    X = simulate_rows(200)
    X = np.c_[X, -X[:, 3]]
    peer = decomposition.FactorAnalysis(4).fit(X)
    noise_sd = np.sqrt(np.maximum(peer.noise_variance_, 1e-6 * X.var(axis=0)))
    expected = compute_dense_log_densities(X, peer.components_.T, peer.mean_, noise_sd).sum()
    assert bm.FactorAnalysis(4).fit(X).log_likelihood_ > expected - 1e-3


def test_compressing_complete_rows_keeps_the_likelihood_and_gradients():
    X, parameters = simulate_rows(200, 0.03), (LOADINGS.T, np.full(12, 5.1), NOISE_SD)
    compressed = compress_complete_rows(X)
    assert compressed.shape[0] < 100
    actual, expected = (rows(*parameters) for rows in (compressed, prepare_factor_density(X)))
    assert_allclose(np.concatenate(actual, axis=None), np.concatenate(expected, axis=None))
