"""GP models and curves predict with their latent coordinates integrated out."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import compute_numerical_gradient, compute_rmse
from scipy.special import logsumexp, softmax
from scipy.stats import chi2, multivariate_normal

import bayesmanifold as bm
from bayesmanifold.prediction.factors import RowFactors
from bayesmanifold.prediction.modes import Targets, initialize_search

Z_90 = 1.645


def evaluate_imputation(fit, X, mask):
    """Return the 90% intervals' coverage of each masked entry, and the RMSE over the means'."""
    mean, sd = fit.impute(np.where(mask, np.nan, X), return_std=True)
    errors, baseline = (mean - X)[mask], (X.mean(axis=0) - X)[mask]
    return np.abs(mean - X) < Z_90 * sd, np.linalg.norm(errors) / np.linalg.norm(baseline)


def simulate_correlated_noise(row_count, rank, seed):
    rng = np.random.default_rng(seed)
    signal = np.sin(
        rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, 10)) + np.arange(10)
    )
    return rng.normal(signal + 0.4 * rng.normal(size=(row_count, 1)) * rng.normal(size=10), 0.2)


@pytest.fixture(scope="module", params=[1, 2])
def distribution_and_rows(request):
    X = simulate_correlated_noise(128, request.param, 0)
    rows = np.where(np.arange(10) < np.arange(8)[:, None], np.nan, X[120:])
    distribution = bm.GPLVM(request.param).fit(X[:120])._fit.predictor.distribution.aligned
    assert distribution.functions.loadings.size
    return distribution, rows


def test_predictions_match_a_dense_mixture_of_normals(distribution_and_rows):
    distribution, rows = distribution_and_rows
    solver, scale = distribution.solver, distribution.noise_sd
    rank = solver.latent.shape[1]
    side = np.linspace(-4, 4, {1: 4000, 2: 200}[rank])
    grid = np.stack(np.meshgrid(*[side] * rank), axis=-1).reshape(-1, rank)
    log_prior = solver.latent_density.compute_log_density(grid) + rank * np.log(side[1] - side[0])
    means, variances = solver.predict_observations(grid)
    means, loadings = distribution.mean + scale * means, solver.likelihood.loadings
    covariances = (variances[..., None] * np.eye(10) + loadings @ loadings.T) * np.outer(
        scale, scale
    )
    densities, predicted = distribution.compute_log_density(rows), distribution.impute_missing(rows)
    for index, (row, mask) in enumerate(zip(rows, np.isfinite(rows), strict=True)):
        block, residuals = covariances[:, mask][:, :, mask], row[mask] - means[:, mask]
        gains = np.linalg.solve(block, covariances[:, mask])
        squares = np.vecdot(residuals, np.matvec(np.linalg.inv(block), residuals))
        logs = log_prior - (squares + np.linalg.slogdet(2 * np.pi * block)[1]) / 2
        conditional = means + np.vecmat(residuals, gains)
        mean = softmax(logs) @ conditional
        remaining = np.diagonal(covariances - covariances[:, :, mask] @ gains, axis1=1, axis2=2)
        sd = np.sqrt(softmax(logs) @ ((conditional - mean) ** 2 + remaining)[:, ~mask])
        assert densities[index] == pytest.approx(logsumexp(logs), abs=0.15)
        assert np.all(np.abs(predicted.mean[index] - mean)[~mask] < 0.2 * sd)
        assert_allclose(np.sqrt(predicted.variance[index, ~mask]), sd, rtol=0.3)


def test_mode_search_gradient_matches_finite_differences(distribution_and_rows):
    distribution, rows = distribution_and_rows
    likelihood, point = distribution.solver.likelihood, distribution.solver.latent[:1]
    values = (rows[2:3] - distribution.mean) / distribution.noise_sd
    factors = RowFactors.from_mask(likelihood.loadings, observed := 1.0 * np.isfinite(values))
    targets = Targets(np.nan_to_num(values), observed, 0 * point, 1 + 0 * point, *factors)
    expected = compute_numerical_gradient(
        lambda z: initialize_search(likelihood, targets, z).log_joint[0], point, 1e-5
    )
    assert_allclose(initialize_search(likelihood, targets, point).gradient, expected, rtol=1e-3)


def test_joint_draws_have_the_imputations_moments(distribution_and_rows):
    distribution, rows = distribution_and_rows
    draws, mask = distribution.sample_missing(rows, 600, np.random.default_rng(0)), np.isnan(rows)
    mean, variance = distribution.impute_missing(rows)
    assert np.all(np.abs(draws.mean(axis=0) - mean)[mask] < 0.25 * np.sqrt(variance[mask]))
    assert_allclose(draws.std(axis=0)[mask], np.sqrt(variance[mask]), rtol=0.25)


def test_distances_of_sampled_rows_have_the_chi_square_median(distribution_and_rows):
    distribution, rng = distribution_and_rows[0], np.random.default_rng(0)
    distances = distribution.compute_distances(distribution.sample_rows(400, rng))
    assert np.median(distances) == pytest.approx(chi2(10).median(), rel=0.25)


@pytest.mark.parametrize("estimator", [bm.PrincipalCurve(), bm.PrincipalSurface(), bm.GPLVM(5)])
def test_flexible_fits_of_white_noise_are_calibrated(estimator):
    rng = np.random.default_rng(6)
    X, mask = rng.normal(size=(200, 8)), rng.random((200, 8)) < 0.15
    is_covered, ratio = evaluate_imputation(estimator.fit(np.where(mask, np.nan, X)), X, mask)
    assert 0.85 < is_covered[mask].mean() < 0.95
    assert ratio < 1.03


def test_function_and_coordinate_intervals_allow_for_a_folded_optimum():
    rng = np.random.default_rng(7)
    fit = bm.GPLVM().fit(X := rng.normal(size=(100, 6)))
    mean, sd = fit.inverse_transform(rng.normal(size=(200, 2)), return_std=True)
    assert np.mean(np.abs(mean) < Z_90 * sd) > 0.85
    assert np.median(fit.transform(X, return_std=True)[1]) > 0.5


def test_pseudotimes_from_disjoint_features_agree_under_correlated_noise():
    rng = np.random.default_rng(8)
    hours = np.repeat([0.0, 24, 48, 72], 30)
    latent = np.c_[rng.normal(hours, 12) / 30, rng.normal(size=(120, 6))]
    X = rng.normal(latent @ rng.normal(size=(7, 120)) / 2)
    priors = {"latent": ("Normal", {"mu": np.c_[hours, 0 * hours], "sigma": [12, 1]})}
    (mean_a, sd_a), (mean_b, sd_b) = (
        bm.GPLVM(ard=True, priors=priors).fit(half).transform(half, return_std=True)
        for half in np.hsplit(X, 2)
    )
    assert np.mean(np.abs(mean_a - mean_b)[:, 0] < Z_90 * np.hypot(sd_a, sd_b)[:, 0]) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("family", ["independent_waves", "drifting_trend"])
def test_gaps_in_a_series_are_imputed_better_than_by_linear_interpolation(family):
    rng, times = np.random.default_rng(9), np.arange(150.0)
    X = np.sin(times[:, None] / rng.uniform(3, 12, 5) + rng.uniform(0, 6, 5))
    if family == "drifting_trend":
        X = X[:, :1] + np.cumsum(rng.normal(0, 0.03, X.shape), axis=0)
    X, is_gap = rng.normal(X, 0.05), (times % 25 >= 10) & (times % 25 < 16)
    masked = np.where(is_gap[:, None], np.nan, X)
    mean, sd = bm.GPLVM().fit(masked, times=times).impute(masked, return_std=True)
    assert compute_rmse(mean, X) < compute_rmse(pd.DataFrame(masked).interpolate().values, X)
    assert 0.8 < np.mean((np.abs(mean - X) < Z_90 * sd)[is_gap]) < 0.99


def test_copies_keep_their_frequency_without_collapsing_the_noise():
    X = bm.datasets.make_manifold(160, random_state=0)[0]
    fit = bm.GPLVM().fit(np.vstack([X[:80], np.repeat(X[:1], 80, axis=0)]))
    distances = np.linalg.norm(fit.sample(1000, random_state=0) - X[0], axis=1)
    assert np.mean(distances < np.quantile(np.linalg.norm(X - X[0], axis=1), 0.1)) > 0.25
    assert fit.noise_variance_ == pytest.approx(0.01, rel=0.5)


@pytest.mark.parametrize("kernel", ["rbf", "matern32"])
def test_white_noise_is_imputed_by_its_mean_and_variance(kernel):
    rng = np.random.default_rng(1)
    X, mask = rng.normal(size=(200, 6)), rng.random((200, 6)) < 0.15
    fit = bm.GPLVM(kernel=kernel, random_state=0).fit(np.where(mask, np.nan, X))
    is_covered, ratio = evaluate_imputation(fit, X, mask)
    assert 0.85 < is_covered[mask].mean() < 0.95
    assert ratio < 1.03
    assert fit.noise_variance_ == pytest.approx(1, rel=0.25)
    assert fit.idata_["posterior"]["noise_sd"] ** 2 < 0.5


def test_each_feature_is_calibrated_under_unequal_and_correlated_noise():
    rng = np.random.default_rng(2)
    signal = np.sin(rng.normal(size=(1700, 2)) @ rng.normal(size=(2, 9)) + rng.normal(size=9))
    shared_noise = 0.3 * rng.normal(size=(1700, 1))
    X = rng.normal(signal + shared_noise, np.geomspace(0.2, 1.5, 9))
    mask = np.arange(9) == np.arange(1500)[:, None] % 9
    is_covered, ratio = evaluate_imputation(bm.GPLVM(random_state=0).fit(X[:200]), X[200:], mask)
    coverage = (is_covered & mask).sum(axis=0) / mask.sum(axis=0)
    assert 0.8 < coverage.min() <= coverage.max() < 0.97
    assert ratio < 1


def test_duplicate_rows_keep_their_frequencies():
    counts = np.random.default_rng(3).poisson(0.2, (300, 4)).astype(float)
    fit, mask = bm.GPLVM(random_state=0).fit(counts), np.arange(4) == np.arange(300)[:, None] % 4
    assert fit.impute(np.where(mask, np.nan, counts))[mask].mean() == pytest.approx(0.2, abs=0.08)
    assert fit.sample(2000).mean() == pytest.approx(0.2, abs=0.08)


def test_density_with_as_many_components_as_features_is_near_the_true_one():
    rng, grid = np.random.default_rng(4), np.linspace(-2, 2, 500)
    inputs = rng.uniform(-2, 2, 500)
    X = rng.normal(np.column_stack([inputs, np.sin(inputs)]), 0.2)
    logs = multivariate_normal([0, 0], 0.04).logpdf(
        X[150:, None] - np.column_stack([grid, np.sin(grid)])
    )
    expected = np.mean(logsumexp(logs, axis=1) - np.log(len(grid)))
    assert bm.GPLVM(random_state=0).fit(X[:150]).score(X[150:]) > expected - 0.5


def test_predictions_follow_the_units_and_survive_saving(tmp_path):
    X = np.random.default_rng(5).normal(size=(80, 4)) @ np.triu(np.ones((4, 4)))
    fit, scaled = (bm.GPLVM(random_state=0).fit(values) for values in (X, 3 + 10 * X[::-1]))
    assert_allclose(
        scaled.score_samples(3 + 10 * X), fit.score_samples(X) - 4 * np.log(10), atol=1e-4
    )
    fit.save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").score_samples(X), fit.score_samples(X))


def test_noiseless_rows_between_the_training_rows_are_imputed_exactly():
    X = np.sin(np.outer(np.linspace(0, 1.2, 59), [1, 2, 3]))
    fit, rows = bm.GPLVM(1).fit(X[::2]), X[1::2]
    assert_allclose(fit.impute(rows * [1, np.nan, 1]), rows, atol=0.01)
