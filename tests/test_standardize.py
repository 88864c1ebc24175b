"""`standardize=True` equals a round trip through StandardScaler, whatever each column's unit."""

import pickle

import dask.array as da
import family
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.preprocessing import StandardScaler

import bayesmanifold as bm
from bayesmanifold.data import containers
from bayesmanifold.results import minibatches

pytestmark = family.ignore_diagnostic_warnings
UNITS, OFFSETS = np.geomspace(1e-3, 1e4, 6), np.array([0.1, 0, -3, 50, 1e3, -1e5])
QUICK_NAMES = ("ppca", "dual", "latent linear")


@pytest.fixture(scope="module")
def X(X_missing):
    return X_missing * UNITS + OFFSETS


@pytest.mark.parametrize(
    "name",
    [
        *QUICK_NAMES,
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("times", "views", "curve")),
    ],
)
def test_matches_a_manual_round_trip(name, X, tmp_path):
    scaler = StandardScaler().fit(X)
    fit, scale = family.fit(name, X, standardize=True), scaler.scale_
    # Taking the fit's own moments makes the two optimizations identical.
    constants = fit.idata_["constant_data"]
    assert_allclose(constants["feature_center"], scaler.mean_, rtol=1e-12)
    assert_allclose(constants["feature_scale"], scale, rtol=1e-10)
    standardized = (X - constants["feature_center"].values) / constants["feature_scale"].values
    manual, log_jacobians = family.fit(name, standardized), -(~np.isnan(X) @ np.log(scale))

    actual = family.collect_predictions(fit, X)
    expected = family.collect_predictions(manual, standardized)
    if name == "latent linear":
        assert fit.log_likelihood_ == manual.log_likelihood_
    else:
        expected["imputed"] = scaler.inverse_transform(expected["imputed"])
        expected["imputed sd"] = expected["imputed sd"] * scale
        expected["density"] = expected["density"] + log_jacobians
        assert_array_equal(actual["imputed"][~np.isnan(X)], X[~np.isnan(X)])
        assert_allclose(fit.log_likelihood_, manual.log_likelihood_ + log_jacobians.sum())
        noise = manual.noise_variance_
        noise = np.repeat(noise, [1, 5]) if np.size(noise) == 2 else noise
        assert_allclose(fit.noise_variance_, noise * scale**2)
        assert_allclose(fit.sample(5), scaler.inverse_transform(manual.sample(5)))
        mean, sd = manual.inverse_transform(manual.embedding_[:5], return_std=True)
        outputs = fit.inverse_transform(fit.embedding_[:5], return_std=True)
        assert_allclose(outputs, (scaler.inverse_transform(mean), sd * scale))
    for key, values in expected.items():
        assert_allclose(actual[key], values, err_msg=key)
    if hasattr(fit, "components_"):
        assert_allclose(fit.components_, manual.components_ * scale, rtol=1e-6)
    if name == "curve":
        assert_allclose(fit.curve_, scaler.inverse_transform(manual.curve_))
    if name == "times":
        assert_allclose(fit.forecast([51]), scaler.inverse_transform(manual.forecast([51])))

    fit.save(tmp_path / "fit.nc")
    for restored in bm.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit)):
        assert_array_equal(restored.idata_["observed_data"]["X"], X)
        assert_allclose(restored.log_likelihood_, fit.log_likelihood_, rtol=1e-12)
        assert_allclose(restored.noise_variance_, fit.noise_variance_)
        for key, values in family.collect_predictions(restored, X).items():
            assert_allclose(values, actual[key], err_msg=key)


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.PrincipalCurve])
def test_fit_is_invariant_to_each_column_unit(estimator, X, X_missing):
    fit, other = (estimator(standardize=True).fit(values) for values in (X, X_missing))
    assert_allclose(fit.embedding_, other.embedding_, atol=1e-6)
    assert_allclose((fit.impute(X) - OFFSETS) / UNITS, other.impute(X_missing), atol=1e-6)


def test_attributes_give_the_density_in_user_units():
    X = bm.datasets.make_linear(3000, 6, random_state=0)[0] * np.arange(1, 7) + OFFSETS
    fit = bm.PPCA(standardize=True).fit(X)
    covariance = fit.components_.T @ fit.components_ + np.diag(fit.noise_variance_)
    expected = multivariate_normal(fit.mean_, covariance).logpdf(X)
    assert_allclose(fit.score_samples(X), expected)
    assert_allclose(fit.log_likelihood_, expected.sum())
    manual = bm.PPCA().fit(StandardScaler().fit_transform(X))
    assert_allclose(fit.explained_variance_ratio_, manual.explained_variance_ratio_)


def test_constant_columns_keep_their_unit(X):
    padded = np.c_[X, np.full(50, 0.1), np.resize([0.3, 0.1 + 0.2], 50)]
    padded[0, 6:] = np.nan
    fit = bm.PPCA(standardize=True).fit(padded)
    assert_array_equal(fit.idata_["constant_data"]["feature_scale"][6:], 1)
    assert_allclose(fit.impute(padded)[0, 6:], [0.1, 0.3])


def test_curve_uses_weighted_moments_and_an_origin_in_user_units(X_complete):
    X, weights = X_complete * UNITS + OFFSETS, np.arange(50) % 3
    scaler = StandardScaler().fit(X, sample_weight=weights)
    manual = bm.PrincipalCurve().fit(scaler.transform(X), sample_weight=weights)
    end = scaler.inverse_transform(manual.curve_[-1:])[0]
    fit = bm.PrincipalCurve(origin=end, standardize=True, keep_history=True)
    fit.fit(X, sample_weight=weights)
    assert_allclose(scaler.transform(fit.curve_)[::-1], manual.curve_, atol=1e-6)
    log_jacobian = -weights.sum() * np.log(scaler.scale_).sum()
    assert_allclose(fit.log_likelihood_, manual.log_likelihood_ + log_jacobian)
    line = bm.plot_curve(fit, features=[4, 5]).lines[-1].get_xydata()
    assert_allclose(line[[0, -1]], fit.curve_[[0, -1], 4:])
    plt.close("all")


@pytest.mark.parametrize("kind", ["dask", "memmap"])
def test_out_of_core_fit_matches_one_in_memory(kind, X, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_IN_MEMORY_ROWS", 20)
    np.save(tmp_path / "X.npy", X)
    stored = da.from_array(X, (25, 6)) if kind == "dask" else np.load(tmp_path / "X.npy", "r")
    fit, expected = (bm.PPCA(1, standardize=True).fit(values) for values in (stored, X))
    assert_allclose(fit.log_likelihood_, expected.log_likelihood_, rtol=1e-6)
    imputed = np.asarray(pickle.loads(pickle.dumps(fit)).impute(stored))
    assert_allclose((imputed - expected.impute(X)) / UNITS, 0, atol=1e-3)
    assert_array_equal(imputed[~np.isnan(X)], X[~np.isnan(X)])
    assert "noise_sd" in fit.model_.named_vars


@pytest.mark.slow
def test_minibatch_fit_is_in_user_units(X_complete, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_IN_MEMORY_ROWS", 40)
    monkeypatch.setattr(minibatches, "FIRST_BATCH_ROWS", 40)
    np.save(tmp_path / "X.npy", X := X_complete * UNITS + OFFSETS)
    fit = family.fit("sparse", np.load(tmp_path / "X.npy", "r"), standardize=True)
    errors = (fit.inverse_transform(fit.embedding_) - X) / X.std(axis=0)
    assert np.sqrt(np.mean(errors**2)) < 0.5
    fit.save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").log_likelihood_, fit.log_likelihood_)


def test_tree_has_data_in_user_units_and_parameters_standardized(X):
    settings = {"inference": "advi", "draws": 20, "max_iter": 20, "random_state": 0}
    fit = bm.PPCA(standardize=True, **settings).fit(X)
    center, scale = (fit.idata_["constant_data"][f"feature_{key}"] for key in ("center", "scale"))
    manual = bm.PPCA(**settings).fit((X - center.values) / scale.values).idata_
    xr.testing.assert_allclose(fit.idata_["posterior"].dataset, manual["posterior"].dataset)
    for group in "posterior_predictive", "prior_predictive":
        xr.testing.assert_allclose(fit.idata_[group]["X"], manual[group]["X"] * scale + center)
    expected = manual["log_likelihood"]["X"] - ~np.isnan(X) @ np.log(scale.values)
    xr.testing.assert_allclose(fit.idata_["log_likelihood"]["X"], expected)


def test_compare_scores_in_user_units(X):
    models = {"raw": bm.FactorAnalysis(1), "standardized": bm.FactorAnalysis(1, standardize=True)}
    # Maximum likelihood factor analysis is itself equivariant to each column's unit.
    assert_allclose(bm.compare(models, X, cv=2)["elpd_diff"], 0, atol=0.05)


def test_gross_value_is_reported_in_user_units(X_complete):
    frame = pd.DataFrame(X_complete.copy())
    frame.iloc[17, 3] = -9999
    with pytest.warns(bm.DiagnosticWarning, match="such as -9999"):
        bm.PPCA(standardize=True).fit(frame)


def test_standardize_must_be_boolean(X):
    with pytest.raises(TypeError, match="standardize"):
        bm.PPCA(standardize="no").fit(X)
