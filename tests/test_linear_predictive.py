"""The linear models' joint imputation draws, distances and small-sample intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from test_linear_calibration import UNEQUAL_NOISE, compute_coverage, mask_entries, simulate_rows

import bayesmanifold as bm
from bayesmanifold.prediction.linear import LinearPredictor

ESTIMATORS = [bm.PPCA, bm.FactorAnalysis, bm.DualPPCA]


def test_draws_and_distances_match_the_dense_normal():
    rng = np.random.default_rng(0)
    loadings, mu, noise = rng.normal(size=(5, 2)), rng.normal(size=5), rng.uniform(0.2, 1, 5)
    predictor, row = LinearPredictor(loadings, mu, noise), np.array([[0.5, -1, *[np.nan] * 3]])
    covariance, centered = loadings @ loadings.T + np.diag(noise), row[0, :2] - mu[:2]
    gain = np.linalg.solve(covariance[:2, :2], covariance[:2, 2:])
    draws = predictor.sample_missing(row, 100_000, rng)[:, 0, 2:]
    assert_allclose(draws.mean(axis=0), mu[2:] + centered @ gain, atol=0.03)
    assert_allclose(np.cov(draws.T), covariance[2:, 2:] - covariance[2:, :2] @ gain, atol=0.05)
    expected = centered @ np.linalg.solve(covariance[:2, :2], centered)
    assert_allclose(predictor.compute_distances(row), [expected])


@pytest.mark.parametrize(
    ("estimator", "row_count"), [(bm.PPCA, 150), (bm.FactorAnalysis, 20), (bm.DualPPCA, 20)]
)
def test_map_draws_have_the_moments_of_impute(estimator, row_count):
    fit, X = estimator(3).fit(UNEQUAL_NOISE[:row_count]), mask_entries(UNEQUAL_NOISE[-300:], 0.3)
    mean, sd = fit.impute(X, return_std=True)
    draws = fit._fit.predictor.sample_missing(X, 40, np.random.default_rng(0))
    scores = (draws - mean) / np.where(np.isnan(X), sd, np.nan)
    assert_allclose(np.nanmean(scores, axis=(0, 1)), 0, atol=0.2)
    assert_allclose(np.nanmean(scores**2, axis=(0, 1)), 1, atol=0.2)


def test_map_draws_share_the_standard_error_of_the_mean():
    X = simulate_rows(100)[:, :4]
    predictor, rows = bm.PPCA(2).fit(X)._fit.predictor, np.full((2000, 4), np.nan)
    means = predictor.sample_missing(rows, 100, np.random.default_rng(0)).mean(axis=1)
    assert_allclose(means.std(axis=0), X.std(axis=0) * np.sqrt(1 / 100 + 1 / 2000), rtol=0.25)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("row_count", [30, 400])
def test_distances_of_new_rows_are_chi_square(estimator, row_count):
    X = simulate_rows(2400)
    test = mask_entries(X[400:], 0.3)
    distances = estimator(3).fit(X[:row_count])._fit.predictor.compute_distances(test)
    rate = np.mean(stats.chi2.sf(distances, np.isfinite(test).sum(axis=1)) < 0.1)
    assert (0.07 < rate < 0.14) if row_count == 400 else (0.02 < rate < 0.2)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("row_count", "rank"), [(5, 2), (8, 7), (15, 2), (15, 13)])
def test_few_rows_give_wide_intervals(estimator, row_count, rank):
    subsets = np.split(UNEQUAL_NOISE[: 3 * row_count], 3)
    coverage = [compute_coverage(estimator(rank).fit(X), UNEQUAL_NOISE[-200:]) for X in subsets]
    assert 0.83 < np.mean(coverage) < 0.98


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_imputations_of_white_noise_do_not_overfit(estimator):
    X = np.random.default_rng(0).normal(size=(30, 40))
    masked = mask_entries(X, 0.15)
    errors = estimator(6).fit(masked).impute(masked) - X
    baseline = (np.nanmean(masked, axis=0) - X)[np.isnan(masked)]
    assert np.linalg.norm(errors) < 1.03 * np.linalg.norm(baseline)


def test_extrapolation_speeds_up_slow_em_and_keeps_its_optimum(monkeypatch):
    X = mask_entries(simulate_rows(40), 0.3)
    fit = bm.PPCA(8).fit(X)
    monkeypatch.setattr("bayesmanifold.linear.estimation._PLAIN_EM_ITERATIONS", np.inf)
    plain = bm.PPCA(8).fit(X)
    assert fit.n_iter_ < plain.n_iter_ / 2
    assert fit.log_likelihood_ > plain.log_likelihood_ - 1e-3
    assert np.all(np.diff(fit.idata_["history"]["objective"]) >= 0)
