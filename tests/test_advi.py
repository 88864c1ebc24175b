import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import bayesmanifold as bm
from bayesmanifold.inference.advi import maximize_elbo
from bayesmanifold.inference.progress import Progress
from bayesmanifold.inference.variational_family import ConditionalNormal, sample_balanced_noise

ADVI = {"inference": "advi", "progressbar": False, "random_state": 0}
FUNNEL_SIZE, FUNNEL_MEAN_SLOPE, FUNNEL_LOG_SD_SLOPE = 51, 0.2, 0.3


def evaluate_funnel(vector):
    """The last entry v is N(1, 1), and the others are N(0.2 v, exp(0.3 v)^2). It is normalized."""
    children, parent = vector[:-1], vector[-1]
    sd = np.exp(FUNNEL_LOG_SD_SLOPE * parent)
    scores = (children - FUNNEL_MEAN_SLOPE * parent) / sd
    value = norm.logpdf(parent - 1) + np.sum(norm.logpdf(scores) - np.log(sd))
    terms = FUNNEL_MEAN_SLOPE * scores / sd + FUNNEL_LOG_SD_SLOPE * (scores**2 - 1)
    return value, np.append(-scores / sd, 1 - parent + terms.sum())


def fit_funnel(parents):
    noise = sample_balanced_noise(FUNNEL_SIZE, parents, np.random.default_rng(0))
    initial = ConditionalNormal.from_log_sd(np.full(FUNNEL_SIZE, -0.5), parents)
    return maximize_elbo(evaluate_funnel, initial, noise, 200, Progress("", False, ""))


def test_conditional_family_recovers_a_funnel_and_its_evidence():
    family, elbos = fit_funnel(np.array([FUNNEL_SIZE - 1]))
    assert elbos[-1] == pytest.approx(0, abs=0.5)
    draws = family.transform_noise(np.random.default_rng(1).normal(size=(4000, FUNNEL_SIZE)))
    assert draws[:, -1].mean() == pytest.approx(1, abs=0.15)
    assert draws[:, -1].std() == pytest.approx(1, rel=0.15)
    slope = family.log_sd_slopes[:-1].mean() / draws[:, -1].std()
    assert slope == pytest.approx(FUNNEL_LOG_SD_SLOPE, rel=0.15)


def test_mean_field_family_underestimates_the_funnel_variance():
    family = fit_funnel(np.zeros(0, int))[0]
    assert np.exp(family.log_sd[-1]) < 0.4


def test_elbo_gradient_matches_finite_differences():
    rng, parents = np.random.default_rng(0), np.array([3, 20, FUNNEL_SIZE - 1])
    noise = sample_balanced_noise(FUNNEL_SIZE, parents, rng)
    template = ConditionalNormal.from_log_sd(np.zeros(FUNNEL_SIZE), parents)
    is_free = template.compute_elbo_gradient(noise, rng.normal(size=noise.shape)) != 0
    parameters, direction = 0.1 * is_free * rng.normal(size=(2, len(is_free)))

    def compute_elbo(parameters):
        family = template.with_parameters(parameters)
        values, gradients = zip(*map(evaluate_funnel, family.transform_noise(noise)), strict=True)
        gradient = family.compute_elbo_gradient(noise, np.array(gradients))
        return np.mean(values) + family.compute_entropy(), gradient

    upper, lower = (compute_elbo(parameters + step * direction)[0] for step in (1e-5, -1e-5))
    assert compute_elbo(parameters)[1] @ direction == pytest.approx((upper - lower) / 2e-5, 1e-6)

    # The entropy assumes that the log determinant of the Jacobian averages to sum(log_sd).
    family, steps = template.with_parameters(parameters), 1e-6 * np.eye(FUNNEL_SIZE)
    jacobians = family.transform_noise(noise[:, None] + steps) / 1e-6
    jacobians -= family.transform_noise(noise[:, None]) / 1e-6
    assert np.linalg.slogdet(jacobians)[1].mean() == pytest.approx(family.log_sd.sum(), abs=1e-4)


def test_saddle_noise_interval_reflects_the_residual_degrees_of_freedom():
    """Two coordinates for three features leave at most one degree of freedom in each row."""
    X = bm.datasets.make_saddle(50, noise=0.05, random_state=0)[0]
    log_noise = np.log(bm.GPLVM(draws=400, **ADVI).fit(X).idata_["posterior"]["noise_sd"])
    min_sd = (2 * len(X)) ** -0.5
    assert 0.9 * min_sd < log_noise.std() < 1.6 * min_sd
    assert abs(log_noise.mean() - np.log(0.05)) < 2.5 * log_noise.std()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_hyperparameter_posterior_is_close_to_that_of_nuts():
    X = bm.datasets.make_manifold(50, random_state=5)[0]
    nuts = {"inference": "nuts", "chains": 1, "tune": 150, "draws": 500}
    fits = [bm.GPLVM(**ADVI | settings).fit(X) for settings in ({}, nuts)]
    for name, max_shift in {"noise_sd": 0.5, "lengthscale": 1.5, "amplitude": 1.0}.items():
        actual, expected = (np.log(fit.idata_["posterior"][name].to_numpy()) for fit in fits)
        assert abs(actual.mean() - expected.mean()) < max_shift * expected.std()
        assert 0.75 < actual.std() / expected.std() < 1.33


def test_ppca_matches_the_large_sample_posterior():
    X = bm.datasets.make_linear(500, 8, random_state=0)[0]
    fit, point_estimate = bm.PPCA(**ADVI).fit(X), bm.PPCA().fit(X)
    posterior = fit.idata_["posterior"]
    assert_allclose(fit.components_, point_estimate.components_, atol=0.03)
    assert_allclose(posterior["mu"].std("draw")[0], X.std(axis=0) / 500**0.5, rtol=0.15)
    assert np.log(posterior["noise_sd"]).std() == pytest.approx((2 * 500 * 6) ** -0.5, rel=0.15)
    assert_array_equal(bm.PPCA(**ADVI).fit(X).components_, fit.components_)


@pytest.mark.parametrize("estimator", [bm.DualPPCA, bm.GPLVM])
def test_noise_estimate_and_imputation_intervals_are_calibrated(estimator):
    make_data = bm.datasets.make_manifold if estimator is bm.GPLVM else bm.datasets.make_linear
    X = make_data(200, 8, noise=0.2, random_state=1)[0]
    fit, truth = estimator(**ADVI).fit(X[:70]), X[70:]
    assert fit.converged_
    assert np.sqrt(fit.noise_variance_) == pytest.approx(0.2, rel=0.12)
    is_masked = np.random.default_rng(0).random(truth.shape) < 0.3
    imputed, sd = fit.impute(np.where(is_masked, np.nan, truth), return_std=True)
    assert 0.85 < np.mean((np.abs(imputed - truth) < 1.645 * sd)[is_masked]) < 0.96


def test_unconverged_fit_warns(X_complete):
    with pytest.warns(bm.DiagnosticWarning, match="ADVI had not converged after 5 "):
        assert not bm.GPLVM(max_iter=5, **ADVI).fit(X_complete).converged_
