"""The automatic rank and the imputation intervals of the linear models, on simulated data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesmanifold as bm
from bayesmanifold.prediction.linear_calibration import compute_leave_one_out

Z_90 = 1.645


def simulate_rows(row_count, noise_sd=0.5):
    rng = np.random.default_rng(1)
    signal = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, 16))
    return signal + noise_sd * rng.normal(size=signal.shape)


def mask_entries(X, fraction):
    return np.where(np.random.default_rng(2).random(X.shape) < fraction, np.nan, X)


def compute_coverage(fit, X, fraction=0.15, axis=None):
    masked = mask_entries(X, fraction)
    mean, sd = fit.impute(masked, return_std=True)
    return np.mean(np.abs(mean - X) < Z_90 * sd, axis=axis, where=np.isnan(masked))


UNEQUAL_NOISE = simulate_rows(5600, np.geomspace(0.2, 2, 16))
EQUAL_NOISE = simulate_rows(500)
DEGENERATE_MATRICES = {
    "unequal noise": UNEQUAL_NOISE[:500],
    "one noisy column": simulate_rows(500, np.r_[1.5, [0.5] * 15]),
    "constant columns": np.c_[EQUAL_NOISE, np.full((500, 20), 0.1)],
    "duplicate columns": np.c_[EQUAL_NOISE, -2 * EQUAL_NOISE[:, :3]],
    "total column": np.c_[EQUAL_NOISE, EQUAL_NOISE.sum(axis=1)],
    "noiseless": simulate_rows(500, 0.0),
}


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.FactorAnalysis])
@pytest.mark.parametrize("missing", [0.0, 0.05])
@pytest.mark.parametrize("case", DEGENERATE_MATRICES)
def test_auto_finds_the_true_rank(estimator, missing, case):
    X = mask_entries(DEGENERATE_MATRICES[case], missing)
    assert estimator("auto").fit(X).n_components_ == 3


def test_auto_finds_the_true_rank_of_centered_rows():
    X = EQUAL_NOISE - EQUAL_NOISE.mean(axis=1, keepdims=True)
    assert bm.PPCA("auto").fit(X).n_components_ == 3


def test_load_keeps_the_saved_rank(tmp_path, monkeypatch):
    bm.PPCA("auto").fit(EQUAL_NOISE).save(tmp_path / "fit.nc")
    monkeypatch.setattr("bayesmanifold.models.ppca.choose_rank", lambda *_, **__: 1)
    loaded = bm.load(tmp_path / "fit.nc")
    assert (loaded.n_components, loaded.n_components_) == ("auto", 3)


def test_leave_one_out_matches_the_precision_matrix():
    rng = np.random.default_rng(0)
    loadings, noise_sd, row = rng.normal(size=(5, 2)), rng.uniform(0.2, 1, 5), rng.normal(size=5)
    precision = np.linalg.inv((loadings @ loadings.T + np.diag(noise_sd**2))[1:, 1:])
    point = {"loadings": loadings, "mu": np.zeros(5), "noise_sd": noise_sd}
    errors, variances = compute_leave_one_out(np.r_[np.nan, row[1:]][None], point)
    assert_allclose(variances[0], np.r_[np.nan, 1 / precision.diagonal()])
    assert_allclose(errors[0], np.r_[np.nan, precision @ row[1:] / precision.diagonal()])


@pytest.mark.parametrize(
    "estimator",
    [
        bm.PPCA(3),
        bm.PPCA(3, inference="advi", random_state=0),
        bm.DualPPCA(3),
        bm.FactorAnalysis(3),
    ],
    ids=["ppca", "ppca_advi", "dual", "factor_analysis"],
)
def test_each_feature_is_covered_under_unequal_noise(estimator):
    coverage = compute_coverage(estimator.fit(UNEQUAL_NOISE[:600]), UNEQUAL_NOISE[600:], axis=0)
    assert coverage.min() > 0.84
    assert coverage.max() < 0.96


def test_fully_missing_row_keeps_the_marginal_variance():
    fit = bm.PPCA(3).fit(UNEQUAL_NOISE[:600])
    sd = fit.impute(np.full((1, 16), np.nan), return_std=True)[1][0]
    assert_allclose(sd, UNEQUAL_NOISE[:600].std(axis=0), rtol=0.25)


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.FactorAnalysis])
def test_auto_on_wide_smooth_spectra_covers_new_rows(estimator):
    rng, wavelengths = np.random.default_rng(0), np.linspace(0, np.pi, 150)
    basis = np.cos(np.outer(np.arange(100), wavelengths)) / np.arange(1, 101)[:, None] ** 1.5
    X = rng.normal(size=(240, 100)) @ basis + 1e-3 * rng.normal(size=(240, 150))
    assert 0.85 < compute_coverage(estimator("auto").fit(X[:40]), X[40:]) < 0.95


def test_constant_columns_do_not_narrow_intervals():
    X = DEGENERATE_MATRICES["constant columns"]
    coverage = compute_coverage(bm.PPCA(3).fit(mask_entries(X, 0.15)), X, axis=0)
    assert 0.87 < coverage[:16].mean() < 0.93


def test_dual_ppca_is_calibrated_on_white_noise():
    X = np.random.default_rng(3).normal(size=(300, 8))
    masked = mask_entries(X, 0.15)
    fit, is_missing = bm.DualPPCA().fit(masked), np.isnan(masked)
    assert 0.85 < compute_coverage(fit, X) < 0.95
    assert np.linalg.norm(fit.impute(masked) - X) < 1.04 * np.linalg.norm(X[is_missing])
    assert fit.score(X) == pytest.approx(-4 * np.log(2 * np.pi * np.e), abs=0.2)
    assert fit.sample(4000, random_state=0).var() == pytest.approx(1, abs=0.1)
