"""The temporal prior on the latent path."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from oracles import compute_numerical_gradient, compute_rmse
from scipy.stats import multivariate_normal
from sklearn.gaussian_process.kernels import Matern

import bayesmanifold as bm
from bayesmanifold.latent.markov import TemporalDensity, predict_path

X, TIMES = bm.datasets.make_motion(110, 8, random_state=2)
GAP_MASK = (np.arange(100) % 20 >= 10) & (np.arange(100) % 20 < 15)
X_MISSING = np.where(GAP_MASK[:, None], np.nan, X[:100])


@pytest.fixture(scope="module")
def fit():
    return bm.GPLVM().fit(X_MISSING, times=TIMES[:100])


def interpolate_linearly(data):
    return np.array(
        [np.interp(TIMES[:100], TIMES[:100][~GAP_MASK], c[~GAP_MASK]) for c in data.T]
    ).T


@pytest.mark.parametrize("seed", range(4))
def test_banded_density_and_gradients_match_dense_density(seed):
    rng = np.random.default_rng(seed)
    times, sequences = np.round(rng.exponential(5, 25), 1), rng.integers(3, size=25)
    times[1], sequences[1], times[2] = times[0], sequences[0], 1e4
    inputs = [rng.normal(size=(25, 2)), np.exp(rng.normal(1, 2, ())), rng.uniform(0.05, 1, ())]

    def compute_dense_log_density(latent, timescale, scatter):
        path = Matern(timescale, nu=1.5)(times[:, None]) * (sequences[:, None] == sequences)
        return multivariate_normal(cov=path + scatter**2 * np.eye(25)).logpdf(latent.T).sum()

    value, *gradients = TemporalDensity.from_keys(sequences + 1j * times, np.arange(25))(*inputs)
    assert value == pytest.approx(compute_dense_log_density(*inputs), rel=1e-5)
    for index, gradient in enumerate(gradients):
        expected = compute_numerical_gradient(
            lambda argument, i=index: compute_dense_log_density(
                *inputs[:i], argument, *inputs[i + 1 :]
            ),
            inputs[index],
        )
        assert_allclose(gradient, expected, rtol=1e-3, atol=1e-3)


def test_predict_path_matches_gp_regression():
    rng, kernel = np.random.default_rng(0), Matern(8, nu=1.5)
    training_times, query_times, values = (
        TIMES[:, None],
        np.array([[-3], [40.2], [130]]),
        rng.normal(size=(110, 1)),
    )
    weights = np.linalg.solve(
        kernel(training_times) + 0.01 * np.eye(110), kernel(training_times, query_times)
    )
    mean, variance = predict_path(
        1j * TIMES, values, np.full((110, 1), 0.01), 1j * query_times[:, 0], np.full(3, -1), 8
    )
    assert_allclose(mean, weights.T @ values, atol=1e-3)
    assert_allclose(
        variance[:, 0], 1 - np.sum(weights * kernel(training_times, query_times), 0), atol=1e-5
    )


def test_imputation_outperforms_linear_interpolation(fit):
    imputed, sd = fit.impute(X_MISSING, return_std=True)
    errors = (imputed - X[:100])[GAP_MASK]
    assert compute_rmse(errors, 0) < 0.9 * compute_rmse(
        interpolate_linearly(X_MISSING)[GAP_MASK], X[:100][GAP_MASK]
    )
    assert 0.82 < np.mean(np.abs(errors) < 1.645 * sd[GAP_MASK]) < 0.98
    assert_allclose(fit.forecast(TIMES[:100][GAP_MASK]), imputed[GAP_MASK])
    assert_allclose(fit.transform(X_MISSING), fit.embedding_, atol=0.15)


def test_imputation_with_too_few_components_outperforms_linear_interpolation():
    rng = np.random.default_rng(0)
    waves = np.sin(TIMES[:100, None] / rng.uniform(4, 9, 12) + rng.uniform(0, 6, 12))
    data = rng.normal(waves @ rng.normal(size=(12, 30)), 0.3)
    X_missing = np.where(GAP_MASK[:, None], np.nan, data)
    imputed = bm.GPLVM(1, kernel="linear").fit(X_missing, times=TIMES[:100]).impute(X_missing)
    assert compute_rmse(imputed, data) < compute_rmse(interpolate_linearly(X_missing), data)


def test_forecast_is_accurate_and_its_sd_increases_with_horizon(fit):
    mean, sd = fit.forecast([*TIMES[100:], 1e6], return_std=True)
    assert compute_rmse(mean[:3], X[100:103]) < 0.3
    assert np.mean(np.abs(mean[:-1] - X[100:]) < 2 * sd[:-1]) > 0.85
    assert (np.diff(sd.mean(axis=1)) > 0).all()
    matched_score, mismatched_score = (
        fit.score_samples(X[12:13], times=TIMES[[row]]) for row in (12, 32)
    )
    assert matched_score > fit.score_samples(X[12:13]) > mismatched_score


def test_fit_recovers_timescale_and_noise_variance(fit):
    assert 8 < fit.idata_["posterior"]["timescale"].item() < 22
    assert fit.noise_variance_ == pytest.approx(0.01, rel=0.25)


def test_forecast_is_equivariant_to_row_order_units_and_dates(fit):
    order = np.random.default_rng(0).permutation(100)
    dates = pd.Timestamp("2020-03-01", tz="Europe/Paris") + pd.to_timedelta(TIMES, "D")
    other = bm.GPLVM().fit(1e3 * X_MISSING[order], times=pd.Series(dates[order]))
    assert_allclose(other.forecast(dates[100:]), 1e3 * fit.forecast(TIMES[100:]), atol=30)
    with pytest.raises(ValueError, match="holds numbers, but the fit had timezone-aware dates"):
        other.forecast([1.0])


def test_sequences_have_separate_latent_paths():
    times, names = np.tile(TIMES[:50], 2), np.repeat(["walk", "run"], 50)
    fit = bm.GPLVM().fit(np.vstack([X[:50], X[99:49:-1]]), times=times, sequences=names)
    assert_allclose(fit.forecast([TIMES[5]] * 2, sequences=["walk", "run"]), X[[5, 94]], atol=0.35)
    with pytest.raises(ValueError, match="no sequence 'swim'"):
        fit.forecast(1, sequences="swim")
    with pytest.raises(ValueError, match="Pass sequences"):
        fit.forecast(1)


def test_custom_kernel_and_priors_match_default_imputation(fit):
    def kernel(rank):
        return pm.HalfFlat("size") ** 2 * pm.gp.cov.ExpQuad(rank, pm.HalfFlat("reach"))

    priors = {"timescale": ("LogNormal", {"mu": 3, "sigma": 2})}
    other = bm.GPLVM(kernel=kernel, priors=priors).fit(X_MISSING, times=TIMES[:100])
    assert compute_rmse(other.impute(X_MISSING)[GAP_MASK], fit.impute(X_MISSING)[GAP_MASK]) < 0.04


def test_repeated_observations_do_not_shrink_noise_variance():
    fit = bm.GPLVM().fit(
        np.repeat(X[:50], 2, axis=0), times=np.repeat(TIMES[:50], 2) + np.tile([0, 0.2], 50)
    )
    assert fit.noise_variance_ == pytest.approx(0.01, rel=0.4)


@pytest.mark.parametrize(
    ("settings", "fit_arguments", "message"),
    [
        ({}, {"times": TIMES[:5]}, "each of 110 rows"),
        ({}, {"times": [None, *TIMES[1:]]}, "missing in row 0"),
        ({}, {"times": TIMES.astype(str)}, "holds text"),
        ({}, {"times": np.ones(110)}, "must differ"),
        ({}, {"sequences": np.ones(110)}, "needs times"),
    ],
)
def test_fit_rejects_invalid_times(settings, fit_arguments, message):
    with pytest.raises(ValueError, match=message):
        bm.GPLVM(**settings).fit(X, **fit_arguments)
