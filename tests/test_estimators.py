"""Invariants of every estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_rmse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesmanifold as bm


def test_grid_search_in_a_pipeline_finds_the_dimension(estimator):
    X = bm.datasets.make_linear(60, 8, 2, noise=0.2, random_state=0)[0]
    steps = make_pipeline(StandardScaler(), estimator())
    name = f"{steps.steps[1][0]}__n_components"
    assert GridSearchCV(steps, {name: [1, 2]}, cv=2).fit(X).best_params_ == {name: 2}


def test_labels_are_kept(estimator, X_missing):
    frame = pd.DataFrame(X_missing, [f"r{i}" for i in range(50)], list("abcdeé"))
    fit = estimator().set_output(transform="pandas").fit(frame)
    assert fit.transform(frame).index.equals(frame.index)
    assert list(fit.transform(frame)) == [f"{estimator.__name__.lower()}{i}" for i in range(2)]
    assert fit.impute(frame).columns.equals(frame.columns)
    assert list(fit.idata_["posterior"]["latent"]["row"]) == list(frame.index)
    assert list(fit.model_.coords["feature"]) == list(frame.columns)


def test_pickle_preserves_predictions(fit, X_missing):
    assert_array_equal(pickle.loads(pickle.dumps(fit)).impute(X_missing), fit.impute(X_missing))


@pytest.mark.parametrize("method", ["transform", "impute", "score_samples"])
def test_predictions_do_not_depend_on_other_rows(fit, X_missing, method):
    predict = getattr(fit, method)
    expected = predict(X_missing)
    for rows in ([7], [30, 2, 11]):
        assert_allclose(predict(X_missing[rows]), expected[rows], atol=1e-8)


def test_transform_of_training_rows_matches_embedding(fit, X_complete):
    latent, sd = fit.transform(X_complete, return_std=True)
    assert np.median(np.abs(latent - fit.embedding_)) < 0.02
    assert np.all(sd > 0)
    assert compute_rmse(fit.inverse_transform(latent), X_complete) < 1.3 * np.sqrt(
        fit.noise_variance_
    )


def test_fully_missing_row_gets_the_prior(fit, X_complete):
    row = np.full((1, 6), np.nan)
    latent, sd = fit.transform(row, return_std=True)
    assert_allclose(latent, 0, atol=1e-12)
    assert np.mean(sd**2) == pytest.approx(1, abs=0.25)
    assert fit.score_samples(row) == pytest.approx(0)


def test_samples_match_data_moments(fit, X_complete):
    rows = fit.sample(4000)
    assert_array_equal(rows, fit.sample(4000))
    assert_allclose(rows.mean(axis=0), X_complete.mean(axis=0), atol=0.15)
    assert rows.var(axis=0).sum() == pytest.approx(X_complete.var(axis=0).sum(), rel=0.25)


@pytest.mark.parametrize("shape", [(100, 8), (25, 100)])
def test_intervals_cover_missing_values(estimator, shape):
    make = bm.datasets.make_manifold if estimator is bm.GPLVM else bm.datasets.make_linear
    X = make(shape[0] + 300, shape[1], random_state=3)[0]
    fit, truth = estimator().fit(X[300:]), X[:300]
    missing = np.random.default_rng(0).random(truth.shape) < 0.3
    filled, sd = fit.impute(np.where(missing, np.nan, truth), return_std=True)
    assert_array_equal(filled[~missing], truth[~missing])
    assert 0.85 < np.mean((np.abs(filled - truth) < 1.645 * sd)[missing]) < 0.95


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fit_is_equivariant_to_units_and_order(estimator, fit, X_complete, X_missing, scale):
    rng = np.random.default_rng(0)
    rows, columns, offset = rng.permutation(50), rng.permutation(6), rng.normal(0, 1e4, 6)

    def convert_units(X):
        return ((X + offset) * scale)[:, columns]

    other = estimator().fit(convert_units(X_complete)[rows])
    assert_allclose(other.embedding_, fit.embedding_[rows], atol=1e-7)
    assert other.noise_variance_ == pytest.approx(fit.noise_variance_ * scale**2)
    assert other.log_likelihood_ == pytest.approx(
        fit.log_likelihood_ - X_complete.size * np.log(scale)
    )
    assert_allclose(
        other.impute(convert_units(X_missing)),
        convert_units(fit.impute(X_missing)),
        atol=1e-6 * scale,
    )


def test_fit_copies_its_input(estimator, fit, X_complete):
    X = X_complete.copy()
    other = estimator().fit(X)
    X[:] = 0
    assert_array_equal(other.embedding_, fit.embedding_)
