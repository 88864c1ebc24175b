"""The classifiers whose latent coordinates are free parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_column_log_likelihood, get_point_estimate, rbf
from scipy.stats import norm

import bayesmanifold as bm

X, TRUTH = bm.datasets.make_manifold(45, 6, noise=0.4, random_state=0)
Y = (TRUTH[:, 0] + np.random.default_rng(0).normal(0, 0.5, 45) > 0) * 1


def compute_scatter_matrices(latent):
    within = sum(np.cov(latent[c == Y].T, ddof=0) * np.mean(c == Y) for c in (0, 1))
    return within, np.cov(latent.T, ddof=0) - within


def compute_log_likelihood(data, point, prefix=""):
    latent = point["latent"]
    covariance = rbf(latent, latent, point[prefix + "amplitude"], point[prefix + "lengthscale"])
    covariance += point[prefix + "noise_sd"] ** 2 * np.eye(45)
    return compute_column_log_likelihood(data - data.mean(axis=0), covariance)


def get_final_objective(fit):
    return float(fit.idata_["history"]["objective"][-1])


def test_discriminative_objective_matches_direct_formula():
    fit = bm.DiscriminativeGPLVM(prior_strength=2, cv=None).fit(X, Y)
    point, (within, between) = get_point_estimate(fit), compute_scatter_matrices(fit.embedding_)
    separation = np.trace(np.linalg.solve(within + 0.01 * (within + between), between))
    expected = (
        compute_log_likelihood(X, point)
        + norm.logpdf(fit.embedding_).sum()
        - 2 * X.size / separation
    )
    assert get_final_objective(fit) == pytest.approx(expected, abs=0.05)


def test_class_separation_increases_with_prior_strength():
    fits = [
        bm.DiscriminativeGPLVM(prior_strength=strength, init="pca", cv=None).fit(X, Y)
        for strength in (0, 0.3, 30)
    ]
    separations = [
        np.trace(np.linalg.solve(*compute_scatter_matrices(fit.embedding_))) for fit in fits
    ]
    assert 4 * separations[0] < 2 * separations[1] < separations[2]
    assert_allclose(fits[0].embedding_, bm.GPLVM(init="pca").fit(X).embedding_, atol=1e-3)


def test_supervised_objective_matches_direct_formula():
    fit = bm.SupervisedGPLVM(cv=None).fit(X, Y)
    point = get_point_estimate(fit)
    joint_log_likelihood = compute_log_likelihood(X, point) + compute_log_likelihood(
        2 * np.eye(2)[Y] - 1, point, "label_"
    )
    assert fit.log_likelihood_ == pytest.approx(joint_log_likelihood)
    assert get_final_objective(fit) == pytest.approx(
        joint_log_likelihood + norm.logpdf(fit.embedding_).sum(), abs=0.05
    )


@pytest.mark.parametrize("model", [bm.DiscriminativeGPLVM, bm.SupervisedGPLVM])
def test_classifiers_reconstruct_and_score_features(model):
    fit = model(kernel="rbf+linear", ard=True, cv=None).fit(X, Y)
    assert np.sqrt(np.mean((fit.inverse_transform(fit.transform(X)) - X) ** 2)) < 0.5
    assert fit.score_samples(X).mean() > fit.score_samples(X + 3).mean()
    assert fit.score(X, Y) == np.mean(fit.predict(X) == Y)
