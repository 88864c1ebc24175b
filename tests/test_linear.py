import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import PYTHON, compute_column_log_likelihood, get_point_estimate
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity


@pytest.mark.parametrize("shape", [(200, 8), (15, 40)])
def test_ppca_matches_tipping_and_bishop(shape):
    X = bm.datasets.make_linear(*shape, 3, random_state=0)[0] + 5
    fit = bm.PPCA(3).fit(X)
    variances, axes = np.linalg.eigh(np.cov(X.T, bias=True))
    noise = variances[:-3].mean()
    loadings = axes[:, :-4:-1] * np.sqrt(variances[:-4:-1] - noise)
    assert fit.noise_variance_ == pytest.approx(noise, rel=1e-9)
    assert_allclose(np.abs(fit.components_), np.abs(loadings.T), atol=1e-9)
    density = multivariate_normal(X.mean(axis=0), loadings @ loadings.T + noise * np.eye(shape[1]))
    assert_allclose(fit.score_samples(X), density.logpdf(X))
    assert fit.log_likelihood_ == pytest.approx(density.logpdf(X).sum())


def test_ppca_signs_match_scikit_learn(X_complete):
    actual, expected = bm.PPCA(3).fit(X_complete).components_, PCA(3).fit(X_complete).components_
    assert_allclose(actual / np.linalg.norm(actual, axis=1, keepdims=True), expected, atol=1e-9)


def test_ppca_conditions_exactly_on_observed_entries():
    X = bm.datasets.make_linear(300, 5, random_state=0)[0]
    fit, observed = bm.PPCA().fit(X), np.array([True, False, True, False, False])
    row = np.where(observed, X[:1], np.nan)
    W, residual = fit.components_.T, (X[0] - fit.mean_)[observed]
    covariance = W @ W.T + fit.noise_variance_ * np.eye(5)
    inverse = np.linalg.inv(covariance[np.ix_(observed, observed)])

    latent, latent_sd = fit.transform(row, return_std=True)
    assert_allclose(latent[0], W[observed].T @ inverse @ residual)
    assert_allclose(latent_sd[0] ** 2, np.diag(np.eye(2) - W[observed].T @ inverse @ W[observed]))
    filled, sd = fit.impute(row, return_std=True)
    assert_allclose(filled[0], fit.mean_ + covariance[:, observed] @ inverse @ residual)
    conditional = covariance - covariance[:, observed] @ inverse @ covariance[observed]
    assert_allclose(sd[0] ** 2, np.diag(conditional), atol=1e-12)


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.DualPPCA])
@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_model_gradient_vanishes_at_the_closed_form_or_em_solution(estimator, missing):
    X = bm.datasets.make_linear(60, 12, random_state=1)[0]
    X[np.random.default_rng(0).random(X.shape) < missing] = np.nan
    fit = estimator().fit(X)
    model, point = fit.model_, get_point_estimate(fit)
    density = LogDensity(model, point, jacobian=False)
    vector = density.to_vector(point)
    assert np.abs(density(vector)[1]).max() < (0.02 if missing else 1e-8)
    values = dict(zip(model.value_vars, density.split(vector).values(), strict=True))
    logp = model.observedlogp.eval(values, mode=PYTHON, on_unused_input="ignore")
    assert logp == pytest.approx(fit.log_likelihood_, rel=1e-6)
    assert np.all(np.diff(fit.idata_["history"]["objective"]) > 0)


def test_wide_data_allocates_no_feature_covariance():
    X = bm.datasets.make_linear(20, 20_000, random_state=0)[0]
    X[0, :100] = np.nan
    tracemalloc.start()
    for rows in (X, X[1:]):
        bm.PPCA().fit(rows).impute(X, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * X.nbytes


@pytest.mark.parametrize("missing", [0.0, 0.2])
@pytest.mark.parametrize(("shape", "rank"), [((300, 12), 1), ((300, 12), 6), ((40, 200), 3)])
def test_auto_finds_the_true_dimension(shape, rank, missing):
    X = bm.datasets.make_linear(*shape, rank, random_state=2)[0]
    X[np.random.default_rng(0).random(shape) < missing] = np.nan
    assert bm.PPCA("auto").fit(X).n_components_ == rank


def test_dual_ppca_matches_eigendecomposition_and_linear_gplvm(X_complete):
    centered, (row_count, feature_count) = X_complete - X_complete.mean(axis=0), X_complete.shape
    variances, axes = np.linalg.eigh(centered @ centered.T / feature_count)
    noise = variances[:-2].mean()
    latent = axes[:, :-3:-1] * np.sqrt(variances[:-3:-1] - noise)
    expected = compute_column_log_likelihood(
        centered, latent @ latent.T + noise * np.eye(row_count)
    )

    dual, optimized = (
        bm.DualPPCA().fit(X_complete),
        bm.GPLVM(kernel="linear", init="random", random_state=0).fit(X_complete),
    )
    assert_allclose(np.abs(dual.embedding_ * get_point_estimate(dual)["amplitude"]), np.abs(latent))
    assert_allclose(dual.transform(X_complete), dual.embedding_)
    assert_allclose(optimized.embedding_, dual.embedding_, atol=1e-4)
    for fit in (dual, optimized):
        assert get_point_estimate(fit)["noise_sd"] ** 2 == pytest.approx(noise, rel=1e-4)
        assert fit.log_likelihood_ == pytest.approx(expected)
