"""The predictive distribution keeps sparse columns and frequent rows, and uses a row's entries."""

import numpy as np
import pytest
from oracles import compute_rmse

import bayesmanifold as bm


def simulate_line(row_count, noise_sd=0.3):
    rng = np.random.default_rng(0)
    return rng.normal(rng.normal(size=(row_count, 1)) * [1, -1, 0.5, 0.8], noise_sd)


@pytest.mark.parametrize(("row_count", "observed_count"), [(5000, 5), (60, 1), (60, 3)])
def test_column_with_few_observations_gets_wide_intervals(row_count, observed_count):
    X = np.hstack(
        [simulate_line(row_count), np.random.default_rng(1).normal(50, 10, (row_count, 6))]
    )
    masked = X.copy()
    masked[observed_count:, 4:] = np.nan
    mean, sd = bm.PrincipalCurve().fit(masked).impute(masked[-50:], return_std=True)
    assert np.mean((np.abs(mean - X[-50:]) < 1.645 * sd)[:, 4:]) > 0.7


@pytest.mark.parametrize("row_count", [200, 5000])
def test_point_mass_keeps_its_frequency(row_count):
    X = np.vstack([5 + np.abs(simulate_line(row_count)), np.zeros((row_count, 4))])
    samples = bm.PrincipalCurve().fit(X).sample(1000, random_state=0)
    assert np.mean(samples.mean(axis=1) < 2.5) == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_short_sequences_are_imputed_from_their_observed_entries():
    X, side_inputs = (
        simulate_line(60, 0.05),
        {"times": np.arange(60) % 2, "sequences": np.arange(60) // 2},
    )
    masked = np.where(np.random.default_rng(1).random(X.shape) < [0.3, 0, 0, 0], np.nan, X)
    imputed, mask = (
        bm.GPLVM(1).fit(masked, **side_inputs).impute(masked, **side_inputs),
        np.isnan(masked),
    )
    assert compute_rmse(imputed[mask], X[mask]) < 0.2


def test_zero_inflated_counts_do_not_collapse_the_noise():
    rng = np.random.default_rng(2)
    rates = np.exp(2.5 - (rng.normal(size=(80, 1)) - rng.uniform(-2, 2, 10)) ** 2 / 0.3)
    X, mask = rng.poisson(rates * rng.gamma(2, 0.5, rates.shape)), rng.random((80, 10)) < 0.15
    masked = np.where(mask, np.nan, X)
    mean, sd = bm.GPLVM(standardize=True).fit(masked).impute(masked, return_std=True)
    assert np.mean((np.abs(mean - X) < 1.645 * sd)[mask]) > 0.85
    assert compute_rmse(mean[mask], X[mask]) < compute_rmse((X - X.mean(axis=0))[mask], 0)
