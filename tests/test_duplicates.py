"""Duplicate and near-duplicate rows."""

import warnings
from itertools import product

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import bayesmanifold as bm
from bayesmanifold.data import read_training_dataset
from bayesmanifold.data.duplicates import label_duplicate_rows
from bayesmanifold.latent.space import LatentSpace
from bayesmanifold.latent.temporal import TemporalPrior
from bayesmanifold.models.gp import bind_spec
from bayesmanifold.models.spec import ModelSpec

MANIFOLD = bm.datasets.make_manifold(100, random_state=2)[0]


def add_jitter(values, sd):
    return values + sd * np.random.default_rng(0).normal(size=values.shape)


# One pair needs a smaller distance than many do, to be significant.
@pytest.mark.parametrize(
    ("copies", "copy_count"),
    [
        *product([MANIFOLD, MANIFOLD.round(3), add_jitter(MANIFOLD, 1e-12)], [1, 30, 100]),
        *product([add_jitter(MANIFOLD, 3e-3)], [30, 100]),
    ],
)
def test_copies_get_their_source_rows_labels(copies, copy_count):
    values = np.vstack([MANIFOLD, copies[:copy_count]]) * np.geomspace(1e-3, 1e3, MANIFOLD.shape[1])
    assert label_duplicate_rows(values).tolist() == [*range(100), *range(copy_count)]


def test_many_copies_with_missing_values_and_constant_columns():
    source = np.where(np.random.default_rng(0).random(MANIFOLD.shape) < 0.2, np.nan, MANIFOLD)
    values = np.c_[add_jitter(np.tile(source, (6, 1)), 1e-4), np.full((600, 2), [0.1, np.nan])]
    assert label_duplicate_rows(values).tolist() == [*range(100)] * 6


@pytest.mark.parametrize("row_count", [1, 12, 300, 3000])
def test_independent_rows_are_distinct(row_count):
    rng = np.random.default_rng(0)
    angles, outlier = rng.uniform(0, 6, row_count), 1e9 * (np.arange(row_count) == 0)[:, None]
    for values in (
        rng.normal(size=(row_count, 1)),
        rng.normal(size=(row_count, 2)),
        rng.normal(size=(row_count, 20)) + outlier,
        np.c_[np.sin(angles), np.cos(angles), angles],
    ):
        assert label_duplicate_rows(values).tolist() == [*range(row_count)]


NEAR_COPIES = np.vstack([MANIFOLD[:50], MANIFOLD[:50].round(3), add_jitter(MANIFOLD[:20], 1e-3)])


def get_noise_sd(fit):
    return float(fit.idata_["posterior"]["noise_sd"].mean())


@pytest.mark.parametrize(
    "estimator",
    [
        bm.GPLVM(init="pca"),
        bm.BayesianGPLVM(2, n_inducing=20, init="pca"),
        pytest.param(
            bm.GPLVM(inference="nuts", draws=30, tune=30, chains=1, cores=1), marks=pytest.mark.slow
        ),
    ],
)
def test_near_duplicates_do_not_change_noise(estimator):
    estimator = clone(estimator).set_params(random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        expected, fit = get_noise_sd(estimator.fit(MANIFOLD[:50])), estimator.fit(NEAR_COPIES)
    assert get_noise_sd(fit) == pytest.approx(expected, rel=0.2)
    np.testing.assert_array_equal(fit.embedding_[50:100], fit.embedding_[:50])


def test_merged_fit_round_trips(tmp_path):
    fit = bm.GPLVM(init="pca", random_state=0).fit(NEAR_COPIES[np.arange(120) % 50 < 12])
    assert "duplicate_group" in fit.idata_["constant_data"]
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(bm.load(tmp_path / "fit.nc").embedding_, fit.embedding_)


def test_saved_constants_determine_which_near_duplicates_merge():
    spec = ModelSpec(LatentSpace(2))
    dataset = read_training_dataset(np.vstack([NEAR_COPIES, MANIFOLD[:1]]))
    model = bind_spec(spec, dataset, is_map=True)
    np.testing.assert_allclose(
        model.centered[0] + dataset.mean, dataset.values[[0, 50, 100, 120]].mean(axis=0)
    )
    constants = {name: values for name, (_, values) in model.constants.items()}
    for saved, expected_count in (constants, 50), ({}, 120):
        assert (
            len(bind_spec(spec, dataset, is_map=True, constants=saved).centered) == expected_count
        )


def test_nearly_repeated_readings_in_time_count_once():
    spec, times = ModelSpec(LatentSpace(2, priors=(TemporalPrior(),))), np.arange(100) % 50
    dataset = bm.GPLVM()._read_training_data(NEAR_COPIES[:100], times=times + np.arange(100) / 100)
    rows = bind_spec(spec, dataset, is_map=True).latent.rows
    assert rows.is_ignored.tolist() == [False] * 50 + [True] * 50
