"""The held-out check of `diagnose`, its plot, and the outlier scores that it calibrates."""

import dask.array as da
import family
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayesmanifold as bm
from bayesmanifold.estimators import held_out
from bayesmanifold.prediction.base import Moments
from bayesmanifold.results import refits
from bayesmanifold.results.outliers import DistanceNull
from bayesmanifold.results.result import PredictorFactory


def make_rows(row_count, seed=0, missing_fraction=0.0):
    X = bm.datasets.make_linear(row_count, 8, 2, noise=0.5, random_state=seed)[0]
    return np.where(np.random.default_rng(seed).random(X.shape) < missing_fraction, np.nan, X)


def fit_distorted(X, distort):
    """Fit a pPCA whose imputed moments pass through `distort`."""

    class Factory(PredictorFactory):
        def build_average(self, result):
            predictor = bm.PPCA._factory.build_average(result)
            impute = predictor.impute_missing

            class Distorted:
                compute_distances = predictor.compute_distances

                def impute_missing(self, values):
                    return distort(impute(values))

            return Distorted()

    class DistortedPPCA(bm.PPCA):
        _factory = Factory(bm.PPCA._factory.build, 1)

    return DistortedPPCA().fit(X)


@pytest.mark.parametrize("row_count", [20, 60, 400])
def test_correct_model_passes(row_count):
    diagnosis = bm.PPCA().fit(make_rows(row_count)).diagnose()
    assert diagnosis.ok
    assert abs(diagnosis.coverage - 0.9) < 3 * diagnosis.held_out["coverage_se"].iloc[0]


def test_figures_match_those_of_fresh_rows():
    training, fresh = np.split(make_rows(3000), [1000])
    fit, is_masked = bm.PPCA().fit(training), np.eye(8, dtype=bool)[np.arange(2000) % 8]
    errors = (fit.impute(np.where(is_masked, np.nan, fresh)) - fresh) / fresh.std(axis=0)
    diagnosis = fit.diagnose()
    assert_allclose(diagnosis.error_ratio, np.sqrt(np.mean(errors[is_masked] ** 2)), rtol=0.1)
    assert_allclose(diagnosis.calibration["coverage"], diagnosis.calibration.index, atol=0.025)
    assert_array_equal(diagnosis.feature_coverage["entries"], 1000)


def test_overconfident_predictor_fails():
    fit = fit_distorted(make_rows(200, 0, 0.1), lambda m: Moments(m.mean, m.variance / 2))
    assert fit.converged_
    diagnosis = fit.diagnose()
    assert_allclose(diagnosis.coverage, 2 * stats.norm.cdf(1.645 / 2**0.5) - 1, atol=0.04)
    assert "in new rows" in diagnosis.problems[0]
    assert diagnosis.held_out.loc["training rows", "coverage"] < 0.85


def test_one_overconfident_feature_is_named():
    factors, frame = np.r_[np.ones(7), 0.25], pd.DataFrame(make_rows(200), columns=list("abcdefgh"))
    problems = (
        fit_distorted(frame, lambda m: Moments(m.mean, m.variance * factors)).diagnose().problems
    )
    assert "1 feature(s): 'h'" in problems[-1]


def test_error_above_the_column_mean_fails():
    fit = fit_distorted(make_rows(100), lambda m: Moments(-m.mean, 30 * m.variance))
    assert any("times the column mean's" in problem for problem in fit.diagnose().problems)


def test_refits_do_not_see_the_checked_entries(monkeypatch):
    X, calls = np.repeat(make_rows(40, 0, 0.1), 2, axis=0), []
    record_errors = held_out._record_errors

    def check_and_record(record, fitted, rows, index, is_masked, is_training=False):
        calls.append(fitted)
        if is_training:
            assert np.isnan(fitted.dataset.values[is_masked]).all()
        else:
            assert not np.isin(rows.values[index], fitted.dataset.values).any()
        record_errors(record, fitted, rows, index, is_masked, is_training)

    monkeypatch.setattr(held_out, "_record_errors", check_and_record)
    fit = bm.PPCA().fit(X)
    assert np.isnan(fit.diagnose(held_out=False).coverage)
    assert not calls
    fit.diagnose()
    call_count = len(calls)
    fit.diagnose()
    assert len(calls) == call_count > 0


def test_check_depends_only_on_the_fit(tmp_path):
    X = make_rows(60, 0, 0.1)
    fit = bm.PPCA(standardize=True, random_state=np.random.default_rng(1)).fit(X)
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc").set_params(noise="per_feature", standardize=False)
    pd.testing.assert_frame_equal(loaded.diagnose().held_out, fit.diagnose().held_out)
    assert_allclose(loaded.score_outliers(X), fit.score_outliers(X))
    assert fit.fit(X[:30]).diagnose().feature_coverage["entries"].max() <= 30


def test_too_few_rows_give_a_note():
    fit = bm.PPCA(1).fit(X := make_rows(5))
    diagnosis = fit.diagnose()
    assert np.isnan(diagnosis.coverage)
    assert "skipped" in diagnosis.notes[-1]
    assert np.all(fit.score_outliers(X) > 0)
    with pytest.raises(ValueError, match="too few rows"):
        bm.plot_calibration(fit)


@family.ignore_diagnostic_warnings
@pytest.mark.parametrize("row_count", [6, 12])
def test_p_values_hold_their_level_with_few_rows(row_count):
    rows = make_rows(3000)
    fits = (bm.PPCA().fit(rows[index::100][:row_count]) for index in range(20))
    assert np.mean([fit.score_outliers(rows[-200:]) < 0.05 for fit in fits]) < 0.08


@family.ignore_diagnostic_warnings
def test_p_values_need_held_out_rows():
    with pytest.raises(ValueError, match="too few of the 2 training rows could be held out"):
        bm.PPCA(1).fit(make_rows(2)).score_outliers(make_rows(5))


def test_large_out_of_core_data_is_subsampled():
    stored = da.from_array(make_rows(20_000), (5000, 8))
    fit = bm.PPCA().fit(stored)
    assert fit.diagnose().ok
    assert fit.diagnose().feature_coverage["entries"].max() <= 2000
    assert_allclose(np.mean(fit.score_outliers(stored).compute() < 0.05), 0.05, atol=0.015)


def test_noise_at_its_floor_is_reported():
    X = make_rows(60)
    assert (
        "every feature"
        in bm.PPCA().fit(X[:, :2] @ np.eye(2, 5, 0).cumsum(1)).diagnose().problems[0]
    )
    redundant = pd.DataFrame(np.c_[X, X[:, 0], np.ones(60)], columns=list("abcdefghij"))
    assert "feature(s) 'a', 'i' is at" in bm.FactorAnalysis(3).fit(redundant).diagnose().problems[0]


@pytest.mark.slow
@family.ignore_diagnostic_warnings
@pytest.mark.parametrize("name", ["times", "views", "supervised", "curve"])
def test_every_family_is_checked(name, X_missing, monkeypatch):
    monkeypatch.setattr(refits, "_NONLINEAR_HELD_OUT_ROWS", 1)
    monkeypatch.setattr(refits, "_FOLD_COUNT", 3)
    fit = family.fit(name, X_missing, standardize=True)
    assert fit.diagnose().coverage > 0.7
    rows = np.vstack([X_missing[:2] + 1e-3, X_missing[2] + 100, np.full(6, np.nan)])
    p_values = fit.score_outliers(rows, **({"times": np.arange(4)} if name == "times" else {}))
    assert p_values[2] < 0.01
    assert p_values[3] == 1


def test_plot_shows_the_diagnosis():
    fit = bm.PPCA().fit(pd.DataFrame(make_rows(60), columns=list("abcdefgh")))
    (levels, features), diagnosis = bm.plot_calibration(fit), fit.diagnose()
    assert_array_equal(levels.lines[-1].get_ydata(), diagnosis.calibration["coverage"])
    assert_array_equal(features.lines[-1].get_ydata(), diagnosis.feature_coverage["coverage"])
    assert [label.get_text() for label in features.get_xticklabels()] == list("abcdefgh")
    plt.close("all")


@pytest.mark.parametrize("outlier_fraction", [0.0, 0.05])
def test_null_is_recovered_despite_outliers(outlier_fraction):
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 30, 4000)
    distances = 0.7 * counts * rng.f(counts, 9)
    contaminated = distances * np.where(rng.random(4000) < outlier_fraction, 1e3, 1)
    p_values = DistanceNull.from_distances(contaminated, counts).compute_p_values(distances, counts)
    assert_allclose(p_values, stats.f.sf(distances / counts / 0.7, counts, 9), atol=0.03)


@pytest.mark.parametrize("tail_dof", [5, 1000])
def test_p_values_are_uniform_at_any_missing_fraction(tail_dof):
    rng, X = np.random.default_rng(0), make_rows(5000)
    X = (X - X.mean(axis=0)) / np.sqrt(rng.chisquare(tail_dof, (5000, 1)) / tail_dof)
    fit, fresh = bm.PPCA().fit(X[:1000]), X[1000:]
    for fraction in 0.0, 0.6:
        p_values = fit.score_outliers(np.where(rng.random(fresh.shape) < fraction, np.nan, fresh))
        assert 0.03 < np.mean(p_values < 0.05) < 0.07
    assert fit.score_outliers(fresh[:1] + 100 * np.eye(1, 8)) < 1e-5
    assert fit.score_outliers(np.full((1, 8), np.nan)) == 1


@family.ignore_diagnostic_warnings
@pytest.mark.parametrize("row_count", [40, 7000])
def test_outlier_that_the_fit_absorbs_is_detected(row_count):
    X = make_rows(row_count)
    X[5] += 1000 * np.resize([1, -1], 8)
    fit = bm.PPCA(3).fit(X)
    p_values = fit.score_outliers(X)
    assert p_values[5] < 1e-12
    assert np.mean(p_values < 0.05) < 0.15
    assert_allclose(fit.score_outliers(X[[9, 5]]), p_values[[9, 5]])


@pytest.mark.slow
@family.ignore_diagnostic_warnings
def test_training_rows_are_scored_at_their_own_times(X_complete, monkeypatch):
    monkeypatch.setattr(refits, "_NONLINEAR_HELD_OUT_ROWS", 10)
    monkeypatch.setattr(refits, "_FOLD_COUNT", 2)
    X = X_complete.copy()
    X[7, 2] += 30
    fit = family.fit("times", X)
    p_values = fit.score_outliers(X)
    assert p_values[7] < 1e-3
    assert_allclose(fit.score_outliers(X, times=np.arange(50)), p_values)
