"""Invariants of every classifier."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import rel_entr, softmax

import bayesmanifold as bm

MODELS = [bm.MultiKernelGPLVM, bm.LatentLinearGPLVM, bm.DiscriminativeGPLVM, bm.SupervisedGPLVM]
ignore_diagnostic_warnings = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


def make_blobs(n_rows, n_features=5, separation=2.5, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % 3
    return rng.normal(separation * np.eye(3, n_features)[y]), y


X, Y = make_blobs(45)
X_NEW, Y_NEW = make_blobs(600, seed=1)


EXCESS_LOSSES = {
    "log loss": lambda expected, actual: rel_entr(expected, actual).sum(),
    "Brier score": lambda expected, actual: np.sum((expected - actual) ** 2),
}
# The cases that miss the bound of 1/3, by estimator, loss and number of missing features.
MEASURED_EXCESS = {
    (bm.DiscriminativeGPLVM, "log loss", 0): 0.35,
    (bm.DiscriminativeGPLVM, "log loss", 1): 0.38,
    (bm.SupervisedGPLVM, "log loss", 1): 0.46,
    (bm.SupervisedGPLVM, "Brier score", 1): 0.42,
}


def assert_near_bayes_posterior(probabilities, rows, loss_name):
    """Require under 1/3 of the excess loss of uniform probabilities, on rows of `make_blobs`."""
    # Class k is N(2.5 e_k, I), so the posterior is a softmax. A missing entry integrates to 1.
    expected = softmax(np.nan_to_num(2.5 * rows[:, :3] - 2.5**2 / 2), axis=1)
    compute_excess = EXCESS_LOSSES[loss_name]
    ratio = compute_excess(expected, probabilities) / compute_excess(expected, 1 / 3)
    assert ratio < 1 / 3, f"excess {loss_name} is {ratio:.2f} of uniform probabilities'"


def expect_failure(request, reason):
    """Not strict, since a result near its bound may fall on either side on another CPU."""
    request.applymarker(pytest.mark.xfail(raises=AssertionError, strict=False, reason=reason))


@pytest.fixture(params=MODELS, scope="module")
def model(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(model):
    return model().fit(X, Y)


def test_held_out_predictions_are_accurate_and_calibrated(fitted):
    probabilities, is_correct = fitted.predict_proba(X_NEW), fitted.predict(X_NEW) == Y_NEW
    assert is_correct.mean() > 0.8
    assert probabilities.max(axis=1).mean() == pytest.approx(is_correct.mean(), abs=0.1)
    assert_array_equal(probabilities.argmax(axis=1), fitted.decision_function(X_NEW).argmax(axis=1))


@pytest.mark.parametrize("loss_name", EXCESS_LOSSES)
@pytest.mark.parametrize(("missing_count", "row_count"), [(0, 600), (1, 200)])
def test_probabilities_approach_the_bayes_posterior(
    fitted, missing_count, row_count, loss_name, request
):
    if measured := MEASURED_EXCESS.get((type(fitted), loss_name, missing_count)):
        expect_failure(request, f"excess {loss_name} is {measured} of uniform probabilities'")
    rows = X_NEW[:row_count].copy()
    rows[:, :missing_count] = np.nan
    assert_near_bayes_posterior(fitted.predict_proba(rows), rows, loss_name)


def test_decision_function_sd_matches_held_out_errors(fitted):
    mean, sd = fitted.decision_function(X_NEW, return_std=True)
    errors = 2 * np.eye(3)[Y_NEW] - 1 - mean
    assert 0.6 < np.sqrt(np.mean(errors**2) / np.mean(sd**2)) < 1.4
    assert_allclose(mean, fitted.decision_function(X_NEW), atol=1e-8)


@pytest.mark.slow
def test_uninformative_labels_give_low_confidence(model):
    rows = np.random.default_rng(0).normal(size=(400, 30))
    fit = model().fit(rows[:90], np.arange(90) % 3)
    assert fit.predict_proba(rows[90:]).max(axis=1).mean() < 0.5


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        *((model, np.array(["a", "b/$", "ü"])[Y].tolist()) for model in MODELS),
        (bm.SupervisedGPLVM, np.array([-7, 3, 2**40])[Y]),
        (bm.DiscriminativeGPLVM, Y > 0),
        (bm.LatentLinearGPLVM, Y > 0),
        (bm.MultiKernelGPLVM, pd.Series(np.array(["x", "y", "z"])[Y], dtype="category")),
        (bm.LatentLinearGPLVM, pd.Series(Y, dtype="Int64")),
    ],
)
def test_label_types_round_trip_through_predict_and_save(model, labels, tmp_path):
    fit = model(cv=2).fit(X, labels)
    assert fit.classes_.tolist() == sorted(set(labels))
    assert np.mean(fit.predict(X) == np.asarray(labels)) > 0.85
    assert_array_equal(fit.classes_[fit.predict_proba(X).argmax(axis=1)], fit.predict(X))
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert_array_equal(loaded.predict(X_NEW[:50]), fit.predict(X_NEW[:50]))
    assert_array_equal(loaded.predict_proba(X), fit.predict_proba(X))
    xr.testing.assert_identical(loaded.idata_, fit.idata_)


def test_fit_handles_singleton_class_and_duplicates_with_conflicting_labels(model):
    rows = np.vstack([X, X[:2], [[9, 9, 9, 9, 9]]])
    fit = model().fit(rows, [*(Y > 0) * 1, 1, 0, 2])
    assert fit.predict(rows[-1:]) == 2
    assert np.mean(fit.predict(X_NEW) == (Y_NEW > 0)) > 0.75
    assert fit.predict_proba(rows[-1:]).argmax() == 2
    assert_allclose(fit.predict_proba(rows).sum(axis=1), 1)


def test_one_row_per_class_gives_at_least_chance_probability(model):
    probabilities = model().fit(X[:3], Y[:3]).predict_proba(X[:3]).diagonal()
    assert np.all(probabilities > 0.33)


def test_one_row_for_each_class_gives_nonuniform_probabilities(model, request):
    if model in (bm.DiscriminativeGPLVM, bm.SupervisedGPLVM):
        expect_failure(request, "the probabilities are within 1e-4 of uniform")
    assert np.all(model().fit(X[:3], Y[:3]).predict_proba(X[:3]).diagonal() > 0.35)


def test_classifier_is_accurate_with_missing_values(model):
    def mask_entries(rows):
        return np.where(np.random.default_rng(0).random(rows.shape) < 0.1, np.nan, rows)

    assert model(cv=2).fit(mask_entries(X), Y).score(mask_entries(X_NEW[:200]), Y_NEW[:200]) > 0.7


def test_probabilities_are_invariant_to_subsetting_pickling_units_and_order(model, fitted):
    expected = fitted.predict_proba(X_NEW[:40])
    assert_allclose(fitted.predict_proba(X_NEW[[7, 2]]), expected[[7, 2]], atol=1e-7)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(X_NEW[:40]), expected)
    order = np.random.default_rng(0).permutation(45)
    other = model().fit((X[order] + 100) * 1e-6, Y[order])
    assert_allclose(other.predict_proba((X_NEW[:40] + 100) * 1e-6), expected, atol=0.02)


def test_fit_transform_equals_transform_without_labels(model, fitted):
    assert_allclose(
        model(cv=None if hasattr(model, "sample") else 5).fit_transform(X, Y), fitted.transform(X)
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * 45, "only one class, 'a'"),
        (Y[:44], "45 rows, but y has 44"),
        ([*Y[:44], None], "missing .* row 44"),
        (X[:, 0], "Unknown label type"),
        ([*Y[:44], "two"], "Unknown label type"),
    ],
)
def test_fit_rejects_invalid_labels(model, labels, message):
    with pytest.raises(ValueError, match=message):
        model().fit(X, labels)


@ignore_diagnostic_warnings
@pytest.mark.parametrize(
    ("model", "inference"), list(zip(MODELS, ["nuts", "advi", "advi", "nuts"], strict=True))
)
@pytest.mark.slow
def test_posterior_predictions_are_calibrated_and_round_trip(model, inference, tmp_path):
    sampler_options = {"draws": 60, "tune": 60, "chains": 2, "cores": 1, "max_iter": 60}
    fit = model(inference=inference, cv=2, random_state=0, **sampler_options).fit(X, Y)
    assert fit.idata_["posterior"]["noise_sd"].std() > 0
    assert fit.idata_["posterior_predictive"]["Y"].shape[2:] == (45, 3)
    probabilities = fit.predict_proba(X_NEW[:150])
    accuracy = np.mean(probabilities.argmax(axis=1) == Y_NEW[:150])
    assert accuracy > max(0.75, probabilities.max(axis=1).mean() - 0.1)
    for loss_name in EXCESS_LOSSES:
        assert_near_bayes_posterior(probabilities, X_NEW[:150], loss_name)
    fit.save(tmp_path / "fit.nc")
    assert_array_equal(bm.load(tmp_path / "fit.nc").predict_proba(X[:5]), fit.predict_proba(X[:5]))


def test_missing_informative_features_give_low_confidence(fitted):
    rows = X_NEW[:60].copy()
    rows[:, :3] = np.nan
    assert fitted.predict_proba(rows).max(axis=1).mean() < 0.62
    assert_allclose(fitted.predict_proba(rows[[5]]), fitted.predict_proba(rows)[[5]], atol=1e-6)
