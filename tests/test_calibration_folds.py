"""Copies of a row stay in one calibration fold."""

import numpy as np
import pytest

import bayesmanifold as bm


@pytest.mark.slow
def test_copies_do_not_make_uninformative_labels_confident():
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(230, 60)), np.tile(np.arange(30) % 2, 2)
    fit = bm.LatentLinearGPLVM().fit(rng.normal(np.tile(rows[:30], (2, 1)), 1e-3), labels)
    assert fit.predict_proba(rows[30:]).max(axis=1).mean() < 0.55


def test_near_duplicates_do_not_narrow_linear_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(220, 30))
    fit = bm.PPCA(12).fit(rng.normal(np.tile(X[:20], (3, 1)), 1e-3))
    is_masked = rng.random((200, 30)) < 0.15
    mean, sd = fit.impute(np.where(is_masked, np.nan, X[20:]), return_std=True)
    assert np.mean((np.abs(mean - X[20:]) < 1.645 * sd)[is_masked]) > 0.85
