"""Principal curves and surfaces with a noise level for each feature."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_rmse
from scipy.optimize import approx_fprime
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from test_curves import evaluate_helix

import bayesmanifold as bm
from bayesmanifold.curves.quadrature import MixtureQuadrature

HELIX = evaluate_helix(np.random.default_rng(0).uniform(0, 7, 300))
HELIX_NOISE_SD = np.array([0.05, 0.1, 0.3, 0.1])


def add_noise(points, noise_sd, missing=0.05):
    rng = np.random.default_rng(1)
    return np.where(rng.random(points.shape) < missing, np.nan, rng.normal(points, noise_sd))


@pytest.mark.parametrize("rank", [1, 2])
def test_likelihood_and_gradients_match_the_dense_mixture(rank):
    rng = np.random.default_rng(0)
    tangents, X = rng.normal(size=(rank, 3, 4)), add_noise(np.zeros((5, 4)), 1, 0.2)
    vector, weights = np.r_[rng.normal(size=12), 0.3, 0.6, 1, 2], rng.uniform(0.5, 2, 5)

    def compute_expected(vector):
        covariances = np.einsum("qbi,qbj->bij", tangents, tangents) + np.diag(vector[12:] ** 2)
        terms = [
            multivariate_normal(center[mask], covariance[np.ix_(mask, mask)]).logpdf(row[mask])
            for row, mask in zip(X, ~np.isnan(X), strict=True)
            for center, covariance in zip(vector[:12].reshape(3, 4), covariances, strict=True)
        ]
        return weights @ logsumexp(np.reshape(terms, (5, 3)), axis=1, b=1 / 3)

    centers, log_weights = vector[:12].reshape(3, 4), np.full(3, -np.log(3))
    quadrature = MixtureQuadrature(centers, tangents, log_weights, vector[12:])
    value, *gradients = quadrature.compute_value_and_gradients(X, weights)
    assert value == pytest.approx(compute_expected(vector))
    expected = approx_fprime(vector, compute_expected, 1e-7)
    assert_allclose(np.concatenate(gradients, axis=None), expected, atol=1e-3)


def test_curve_ignores_a_dominant_noise_feature_and_round_trips(tmp_path):
    noise_sd = np.r_[HELIX_NOISE_SD, 3]
    X = add_noise(np.c_[HELIX, np.zeros(300)], noise_sd)
    fit = bm.PrincipalCurve(noise="per_feature").fit(X)
    assert_allclose(fit._fit.point["noise_sd"], noise_sd, rtol=0.4)
    assert compute_rmse(fit.inverse_transform(fit.embedding_)[:, :4], HELIX) < 0.15
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert loaded.idata_["posterior"]["noise_sd"].dims[2:] == ("feature",)
    assert_allclose(loaded.transform(X), fit.embedding_)
    assert_allclose(loaded.curve_, fit.curve_)


def test_surface_recovers_the_noise():
    u, v = np.random.default_rng(0).uniform(-1, 1, (2, 300))
    noise_sd = np.array([0.1, 0.05, 0.1, 0.2, 0.05, 0.4])
    X = add_noise(np.c_[u, v, u * v, u**2, v**2, np.sin(2 * u + v)], noise_sd)
    fit = bm.PrincipalSurface(noise="per_feature").fit(X)
    assert_allclose(fit._fit.point["noise_sd"], noise_sd, rtol=0.4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
@pytest.mark.parametrize("inference", ["nuts", "advi"])
def test_posterior_recovers_the_noise(inference):
    options = {"draws": 40, "tune": 40, "chains": 1, "random_state": 0}
    fit = bm.PrincipalCurve(noise="per_feature", inference=inference, **options)
    fit.fit(add_noise(HELIX, HELIX_NOISE_SD))
    assert_allclose(np.sqrt(fit.noise_variance_), HELIX_NOISE_SD, rtol=0.4)
