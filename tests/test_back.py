"""Back constraints: latent coordinates as a function of the observed rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import KDTree, procrustes

import bayesmanifold as bm

X, TRUTH = bm.datasets.make_manifold(160, 8, random_state=3)


@pytest.fixture(scope="module")
def fit():
    return bm.GPLVM(back_constraint="kernel").fit(X[:100])


def test_transform_reproduces_embedding_without_mode_search(fit, monkeypatch):
    monkeypatch.setattr("bayesmanifold.prediction.modes.ModeSearch.find_modes", None)
    assert_allclose(fit.transform(X[:100]), fit.embedding_, atol=1e-9)
    assert procrustes(fit.transform(X[100:]), TRUTH[100:])[2] < 0.1
    assert np.mean(fit.embedding_**2) == pytest.approx(1)


def test_back_constraint_preserves_neighbors(fit):
    path = fit.transform(np.linspace(X[0], X[1], 200))
    assert np.linalg.norm(np.diff(path, axis=0), axis=1).max() < 0.06
    nearest = KDTree(X[:100]).query(X[:100], [2])[1][:, 0]
    assert np.linalg.norm(fit.embedding_ - fit.embedding_[nearest], axis=1).mean() < 0.35


def test_mostly_missing_rows_have_larger_latent_sd(fit):
    X_missing = np.where(np.arange(8) < 7, np.nan, X[100:])
    complete_sd, incomplete_sd = (
        fit.transform(rows, return_std=True)[1] for rows in (X[100:], X_missing)
    )
    assert 0 < 3 * np.median(complete_sd) < np.median(incomplete_sd)


def test_linear_constraint_with_linear_kernel_matches_pca():
    fit = bm.GPLVM(kernel="linear", back_constraint="linear", init="isomap").fit(X[:60])
    assert procrustes(fit.embedding_, bm.DualPPCA().fit(X[:60]).embedding_)[2] < 0.01


def test_transform_is_invariant_to_units_and_permutations(fit):
    rows, columns = map(np.random.default_rng(0).permutation, (100, 8))
    other = bm.GPLVM(back_constraint=True).fit(1e6 * X[rows][:, columns] + 5e6)
    assert_allclose(other.transform(1e6 * X[:, columns] + 5e6), fit.transform(X), atol=1e-3)


@pytest.mark.parametrize("model", [bm.DiscriminativeGPLVM, bm.SupervisedGPLVM])
def test_classifiers_predict_through_back_constraint(model):
    y = TRUTH[:, 0] * TRUTH[:, 1] > 0
    fit = model(back_constraint=True, cv=None).fit(X[:100], y[:100])
    assert_allclose(fit.transform(X[:100]), fit.embedding_, atol=1e-9)
    assert fit.score(X[100:], y[100:]) > 0.75


@pytest.mark.parametrize("setting", [{"back_constraint": "mlp"}, {"smoothness": 0}])
def test_fit_rejects_invalid_back_constraint_parameters(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        bm.GPLVM(**{"back_constraint": True} | setting).fit(X)
