"""The forms, seeds and limits of `sample_imputations`."""

from dataclasses import dataclass

import family
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayesmanifold as bm
from bayesmanifold.prediction.base import Mixture


def test_draws_keep_observed_entries_and_match_impute(X_missing):
    X = 100 * X_missing + 1 / 3
    fit, X = bm.PPCA(standardize=True).fit(X), X[:15]
    is_missing = np.isnan(X)
    completed, (mean, sd) = fit.sample_imputations(X, 200, 0), fit.impute(X, return_std=True)
    assert completed.shape == (200, *X.shape)
    assert np.all(completed[:, ~is_missing] == X[~is_missing])
    z_scores = (completed - mean)[:, is_missing] / sd[is_missing]
    assert_allclose(z_scores.mean(axis=0), 0, atol=0.25)
    assert_allclose(z_scores.std(), 1, atol=0.1)


def test_data_frame_gives_a_list_of_data_frames(X_missing):
    frame = pd.DataFrame(X_missing, [f"r{index}" for index in range(50)], list("abcdef"))
    fit = bm.PPCA(random_state=3).fit(frame)
    completed = fit.sample_imputations(frame, 2)
    pd.testing.assert_frame_equal(completed[1].where(frame.notna()), frame)
    assert_array_equal(completed, fit.sample_imputations(X_missing, 2, random_state=3))
    assert not completed[0].equals(completed[1])


def test_complete_rows_are_copied(X_complete):
    assert_array_equal(
        bm.PPCA().fit(X_complete).sample_imputations(X_complete, 2), [X_complete] * 2
    )


def test_invalid_draw_counts_raise(X_missing):
    fit = bm.PPCA().fit(X_missing)
    with pytest.raises(ValueError, match="n_draws"):
        fit.sample_imputations(X_missing, 0)
    with pytest.raises(ValueError, match=r"2400\.0 GB"):
        fit.sample_imputations(X_missing, 10**9)


@dataclass
class ConstantPredictor:
    value: int

    def sample_missing(self, values, draw_count, rng):
        return np.full((draw_count, *values.shape), self.value)


@pytest.mark.parametrize("draw_count", [3, 5, 12])
def test_mixture_repeats_a_posterior_draw_only_after_all_others(draw_count):
    mixture, rng = Mixture(ConstantPredictor, range(5)), np.random.default_rng(0)
    draws = mixture.sample_missing(np.zeros((1, 1)), draw_count, rng)
    assert np.ptp(np.bincount(draws.ravel().astype(int), minlength=5)) <= 1


@pytest.mark.slow
@family.ignore_diagnostic_warnings
def test_views_give_a_list_of_views(X_missing):
    views = {"a": X_missing[:, :2], "b": X_missing[:, 2:]}
    fit = bm.MultiViewGPLVM(2, n_inducing=12, max_iter=10, standardize=True).fit(views)
    first, second = fit.sample_imputations({"b": views["b"]}, 2)
    assert first["a"].shape == (50, 2)
    assert np.all(first["a"] != second["a"])


@pytest.mark.slow
@family.ignore_diagnostic_warnings
def test_times_select_the_distribution_of_a_missing_row():
    times = np.arange(50)
    X = np.random.default_rng(0).normal(np.sin(times[:, None] / 8 + np.arange(4)), 0.05)
    fit = family.fit("times", X, standardize=True)
    completed = fit.sample_imputations(np.full((2, 4), np.nan), 50, times=[10.5, 35.5])
    assert_allclose(completed.mean(axis=0), X[[10, 35]], atol=0.25)
