import pickle

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import (
    PYTHON,
    compute_column_log_likelihood,
    get_joint_noise_variance,
    get_point_estimate,
    rbf,
)
from scipy.optimize import minimize_scalar

import bayesmanifold as bm


def build_custom_rbf(n_components):
    return pm.HalfFlat("height") ** 2 * pm.gp.cov.ExpQuad(n_components, pm.HalfFlat("width"))


def test_noise_prior_gives_penalized_optimum(X_complete):
    fit = bm.PPCA(priors={"noise_sd": ("Normal", {"mu": 0.1, "sigma": 0.02})}).fit(X_complete)
    variances = np.linalg.eigvalsh(np.cov(X_complete.T, bias=True))[:-2]

    def compute_loss(sd):
        return 25 * np.sum(variances / sd**2 + 2 * np.log(sd)) + (sd - 0.1) ** 2 / (2 * 0.02**2)

    expected = minimize_scalar(compute_loss, bounds=(0.05, 1), options={"xatol": 1e-9}).x
    assert np.sqrt(fit.noise_variance_) == pytest.approx(expected, rel=1e-4)


def test_priors_apply_to_every_estimator_and_round_trip(estimator, X_complete, tmp_path):
    priors = {"noise_sd": ("Uniform", {"lower": 0.7, "upper": np.float32(0.75)})}
    fit = estimator(priors=priors).fit(X_complete)
    assert 0.7 <= np.sqrt(fit.noise_variance_) < 0.71
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert isinstance(loaded.model_["noise_sd"].owner.op, pm.Uniform)
    assert_array_equal(loaded.transform(X_complete), fit.transform(X_complete))


def test_narrow_latent_prior_prevents_rescaling_and_rotation(X_complete):
    prior_mean = np.random.default_rng(0).normal(3, 2, (50, 2))
    fit = bm.GPLVM(priors={"latent": ("Normal", {"mu": prior_mean, "sigma": 0.01})}).fit(X_complete)
    assert_allclose(fit.embedding_, prior_mean, atol=0.03)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"sigma": ("HalfNormal", {})}, "this model has loadings, mu, noise_sd"),
        ({"mu": ("Deterministic", {})}, "not one of PyMC's continuous distributions"),
        ({"mu": "Normal"}, "name and its parameters"),
        ({"mu": ("Normal", {"scale": 1})}, "prior for 'mu'"),
        ({"mu": ("Normal", {"mu": [1, 2]})}, "prior for 'mu'"),
        ({"mu": ("Normal", {"sigma": -1})}, "priors' parameters"),
    ],
)
def test_fit_rejects_invalid_priors(X_complete, priors, message):
    with pytest.raises(ValueError, match=message):
        bm.PPCA(priors=priors).fit(X_complete)


def test_pymc_kernel_fit_matches_built_in_kernel(X_complete, X_missing, tmp_path):
    fit = bm.GPLVM(kernel=build_custom_rbf, init="pca").fit(X_complete)
    built_in, point = bm.GPLVM(init="pca").fit(X_complete), get_point_estimate(fit)
    covariance = rbf(fit.embedding_, fit.embedding_, point["height"], point["width"])
    covariance += get_joint_noise_variance(fit) * np.eye(50)
    assert fit.log_likelihood_ == pytest.approx(
        compute_column_log_likelihood(X_complete - X_complete.mean(0), covariance)
    )
    assert fit.log_likelihood_ == pytest.approx(built_in.log_likelihood_, abs=3)
    assert np.median(np.abs(fit.transform(X_complete) - fit.embedding_)) < 0.02

    fit.save(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match=r"kernel=\.\.\."):
        bm.load(tmp_path / "fit.nc")
    for copy in (
        bm.load(tmp_path / "fit.nc", kernel=build_custom_rbf),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert_array_equal(copy.impute(X_missing), fit.impute(X_missing))


def test_likelihoods_match_pymc_mvnormal(X_complete):
    latent, centered = X_complete[:, :2], X_complete - X_complete.mean(axis=0)
    shared = {"latent": latent, "noise_sd": 0.3, "observed": X_complete}
    custom_kernel = pm.gp.cov.Matern32(2, [1, 2])
    with pm.Model() as model:
        bm.models.gp_likelihood(
            "named", kernel="matern32", amplitude=1, lengthscale=[1, 2], **shared
        )
        bm.models.gp_likelihood("own", kernel=custom_kernel, **shared)
        bm.models.dual_likelihood("dual", amplitude=2, **shared)
        bm.models.ppca_likelihood(
            "ppca", loadings=X_complete[:2].T, mu=1, noise_sd=0.3, observed=X_complete
        )
        for name, signal in {"gp": custom_kernel(latent), "linear": 4 * latent @ latent.T}.items():
            pm.MvNormal(name, np.zeros(50), signal + 0.09 * np.eye(50), observed=centered.T)
        pm.MvNormal(
            "rows",
            np.ones(6),
            X_complete[:2].T @ X_complete[:2] + 0.09 * np.eye(6),
            observed=X_complete,
        )
    logp = [term.sum().eval(mode=PYTHON) for term in model.logp(sum=False)]
    assert_allclose(logp[:4], [logp[4], logp[4], logp[5], logp[6]])


def test_ppca_likelihood_supports_find_map_and_sample():
    X = bm.datasets.make_linear(100, 5, 1, random_state=0)[0]
    with pm.Model():
        loadings = pm.Normal("loadings", 0, 10, shape=(5, 1), initval=np.ones((5, 1)))
        noise_sd = pm.HalfFlat("noise_sd")
        bm.models.ppca_likelihood(
            "X", loadings=loadings, mu=X.mean(0), noise_sd=noise_sd, observed=X
        )
        best = pm.find_MAP(return_inferencedata=True, jitter=False, progressbar=False)
        tree = pm.sample(200, chains=2, random_seed=0, progressbar=False)
    expected = np.sqrt(bm.PPCA(1).fit(X).noise_variance_)
    assert best["posterior"]["noise_sd"].item() == pytest.approx(expected, rel=1e-3)
    assert tree["posterior"]["noise_sd"].mean() == pytest.approx(expected, rel=0.03)
