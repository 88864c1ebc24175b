"""Latent priors with a mean and a standard deviation for each row and component."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import (
    compute_column_log_likelihood,
    compute_rmse,
    get_joint_noise_variance,
    get_point_estimate,
    rbf,
)
from scipy.stats import norm, special_ortho_group

import bayesmanifold as bm
from bayesmanifold.data import read_dataset
from bayesmanifold.models.base import build_problem
from bayesmanifold.results.alignment import align_draws

X, TRUTH = bm.datasets.make_manifold(60, 8, random_state=1)
NOISY = np.random.default_rng(0).normal(TRUTH[:, 0], 0.5)


def build_row_prior(first, sd, rank=2):
    mean = np.column_stack([first, np.zeros((len(first), rank - 1))])
    return {"latent": ("Normal", {"mu": mean, "sigma": [sd] + [1] * (rank - 1)})}


def test_objective_equals_log_likelihood_plus_row_log_prior():
    fit = bm.GPLVM(priors=build_row_prior(NOISY, 0.5)).fit(X)
    point, (_, prior_parameters) = get_point_estimate(fit), build_row_prior(NOISY, 0.5)["latent"]
    covariance = rbf(point["latent"], point["latent"], point["amplitude"], point["lengthscale"])
    expected = compute_column_log_likelihood(
        X - X.mean(0), covariance + get_joint_noise_variance(fit) * np.eye(60)
    )
    expected += norm.logpdf(
        point["latent"], prior_parameters["mu"], prior_parameters["sigma"]
    ).sum()
    assert float(fit.idata_["history"]["objective"][-1]) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "model", [bm.GPLVM(), bm.GPLVM(ard=True), bm.GPLVM(n_inducing=25), bm.BayesianGPLVM(2)], ids=str
)
def test_embedding_correlates_with_truth_better_than_prior_mean(model):
    embedding = model.set_params(priors=build_row_prior(NOISY, 0.5)).fit(X).embedding_
    fit_correlation, prior_correlation = np.corrcoef([TRUTH[:, 0], embedding[:, 0], NOISY])[0, 1:]
    assert 1 - fit_correlation < 0.8 * (1 - prior_correlation)
    assert embedding[:, 1].std() > 0.3


@pytest.mark.parametrize("model", [bm.GPLVM, bm.BayesianGPLVM])
def test_narrow_prior_determines_embedding_of_duplicate_and_fully_missing_rows(model):
    data = np.vstack([X, X[:1], np.full((2, 8), np.nan)])
    prior_mean = np.random.default_rng(1).normal(3, 1, 63)
    fit = model(2, priors=build_row_prior(prior_mean, 0.001))
    assert_allclose(fit.fit_transform(data)[:, 0], prior_mean, atol=0.01)
    assert_allclose(fit.embedding_[:, 0], prior_mean, atol=0.01)


def test_transform_returns_coordinates_in_prior_units():
    hours = 500 + 100 * NOISY[:45]
    fit = bm.GPLVM(ard=True, priors=build_row_prior(hours, 50)).fit(X[:45])
    latent, sd = fit.transform(X[45:], return_std=True)
    errors = np.abs(latent[:, 0] - 500 - 100 * TRUTH[45:, 0])
    assert np.median(errors) < 35
    assert 1 < np.median(sd[:, 0]) < 50
    assert compute_rmse(fit.inverse_transform(latent), X[45:]) < 0.2
    assert fit.sample(2000).std() == pytest.approx(X.std(), rel=0.2)


def test_single_component_accepts_vector_student_t_prior():
    priors = {"latent": ("StudentT", {"nu": 4, "mu": NOISY, "sigma": 0.01})}
    embedding = bm.GPLVM(1, priors=priors).fit(X).embedding_[:, 0]
    assert np.median(np.abs(embedding - NOISY)) < 0.01


@pytest.mark.parametrize("informative_component", [0, 1])
def test_alignment_rotates_only_exchangeable_components(informative_component):
    mean = np.outer(NOISY, np.eye(3)[informative_component])
    model = bm.GPLVM(3, inference="nuts", priors={"latent": ("Normal", {"mu": mean})})
    problem, free = (
        build_problem(model._build_model(read_dataset(X))),
        np.delete(np.arange(3), informative_component),
    )
    draws = np.tile(X[:, :3], (1, 8, 1, 1))
    draws[..., free] = draws[..., free] @ special_ortho_group.rvs(2, 8, random_state=0)
    draws[0, ::2, :, informative_component] *= -1
    aligned = align_draws(problem, {"latent": draws})["latent"]
    assert_allclose(aligned[..., informative_component], draws[..., informative_component])
    assert_allclose(aligned[..., free].std(axis=1), 0, atol=1e-9)


def test_advi_constrains_rotation_of_exchangeable_components():
    priors = build_row_prior(NOISY[:30], 0.5, rank=3)
    fit = bm.GPLVM(3, priors=priors, inference="advi", draws=200, random_state=0).fit(X[:30])
    assert np.corrcoef(fit.embedding_[:, 0], TRUTH[:30, 0])[0, 1] > 0.85
    assert fit.embedding_[:, 1].std() > 0.5


@pytest.mark.parametrize(
    ("prior_parameters", "message"),
    [
        ({"mu": np.zeros((59, 2))}, r"shape \(60, 2\)"),
        ({"mu": np.where(np.arange(60) == 7, np.nan, NOISY)[:, None]}, "row 7"),
        ({"sigma": np.arange(60.0)[:, None]}, "row 0"),
    ],
)
def test_fit_rejects_invalid_row_prior(prior_parameters, message):
    with pytest.raises(ValueError, match=message):
        bm.GPLVM(priors={"latent": ("Normal", prior_parameters)}).fit(X)
