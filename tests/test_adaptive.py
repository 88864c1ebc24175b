"""The optimizer's approximations of the exact likelihood, and the automatic number of points."""

import numpy as np
import pytest
from family import ignore_diagnostic_warnings
from numpy.testing import assert_allclose
from oracles import rbf
from scipy.spatial import procrustes
from scipy.stats import Covariance, multivariate_normal

import bayesmanifold as bm
from bayesmanifold.backend.optimization import Iterate
from bayesmanifold.gp.adaptive import AdaptiveLikelihood
from bayesmanifold.gp.exact import ExactMarginalLikelihood
from bayesmanifold.gp.kernels import KernelSpec, KernelSum
from bayesmanifold.gp.pivots import select_pivots
from bayesmanifold.inference.restarts import RandomRestarts
from bayesmanifold.models import gp_inducing, gp_initialization
from bayesmanifold.models.base import build_problem

LATENT = np.random.default_rng(0).normal(size=(500, 2))


def build_kernel(lengthscale, name="rbf"):
    parameters = {"amplitude": np.ones(1), "lengthscale": np.array([lengthscale])}
    return KernelSum(KernelSpec((name,), ard=False), parameters)


def simulate_columns(lengthscale, noise_sd, missing_fraction):
    rng = np.random.default_rng(1)
    covariance = rbf(LATENT, LATENT, 1.0, lengthscale) + noise_sd**2 * np.eye(len(LATENT))
    values = np.linalg.cholesky(covariance) @ rng.normal(size=(len(LATENT), 5))
    return np.where(rng.random(values.shape) < missing_fraction, np.nan, values), covariance


@pytest.mark.parametrize(("lengthscale", "max_variance"), [(2.0, 1e-8), (1.0, 1e-5), (0.4, 1e-2)])
def test_pivots_explain_the_kernel_with_few_more_rows_than_eigenvectors(lengthscale, max_variance):
    pivots = select_pivots(build_kernel(lengthscale), LATENT, max_variance, len(LATENT))
    covariance = rbf(LATENT, LATENT, 1.0, lengthscale)
    explained = covariance[pivots] * np.linalg.solve(
        covariance[pivots][:, pivots], covariance[pivots]
    )
    assert 1 - explained.sum(axis=0).mean() <= 1.01 * max_variance
    remainders = 1 - np.linalg.eigvalsh(covariance)[::-1].cumsum() / len(LATENT)
    assert len(pivots) <= 2 * (1 + np.sum(remainders > max_variance))


def test_pivots_stop_at_the_limit():
    assert select_pivots(build_kernel(0.1), LATENT, 1e-4, 50) is None


@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
@pytest.mark.parametrize(
    ("lengthscale", "noise_sd", "is_low_rank"),
    [(1.5, 0.1, True), (0.1, 0.3, False), (1.5, 1e-4, False)],
    ids=["smooth", "rough", "noiseless"],
)
def test_adaptive_likelihood_is_within_its_tolerance(
    lengthscale, noise_sd, is_low_rank, missing_fraction
):
    values, covariance = simulate_columns(lengthscale, noise_sd, missing_fraction)
    expected = sum(
        multivariate_normal.logpdf(
            column[mask],
            cov=Covariance.from_cholesky(np.linalg.cholesky(covariance[mask][:, mask])),
        )
        for column, mask in zip(values.T, ~np.isnan(values.T), strict=True)
    )
    solver, inputs = (
        AdaptiveLikelihood(values, 1.0),
        (build_kernel(lengthscale), LATENT, np.array(noise_sd)),
    )
    value, gradient, *_ = solver.evaluate_kernel(*inputs)
    assert (solver._pivots is not None) == is_low_rank
    assert value == pytest.approx(expected, abs=1.0)
    exact_gradient = ExactMarginalLikelihood(values).evaluate_kernel(*inputs)[1]
    assert np.linalg.norm(gradient - exact_gradient) < 0.05 * np.linalg.norm(exact_gradient)


def test_pivots_follow_a_changing_lengthscale():
    values, _ = simulate_columns(1.0, 0.1, 0.0)
    solver, exact = AdaptiveLikelihood(values, 1.0), ExactMarginalLikelihood(values)
    for lengthscale in (1.0, 0.8, 0.05, 1.0, 0.6, 1.0):
        inputs = build_kernel(lengthscale), LATENT, np.array(0.1)
        expected = exact.evaluate_kernel(*inputs)[0]
        assert solver.evaluate_kernel(*inputs)[0] == pytest.approx(expected, abs=1.0)


@pytest.mark.parametrize("name", ["rbf", "matern32", "rational_quadratic", "linear", "periodic"])
def test_single_precision_matches_double_precision(name):
    spec = KernelSpec((name,), ard=False)
    kernel = KernelSum(spec, {name: np.ones(1) for name in spec.owners})
    solver = ExactMarginalLikelihood(simulate_columns(1.0, 0.5, 0.1)[0])
    results = (
        solver.evaluate_kernel(k, LATENT, np.array(0.5)) for k in (kernel.astype("f"), kernel)
    )
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=1e-2 * max(np.abs(expected).max(), 1))


def test_automatic_count_follows_the_kernel_and_is_saved(tmp_path):
    X, truth = bm.datasets.make_manifold(2100, 8, random_state=0)
    fit = bm.GPLVM().fit(X)
    point = fit._fit.point
    assert len(point["inducing"]) < 150
    assert procrustes(truth, fit.embedding_)[2] < 0.1
    covariance = rbf(point["latent"], point["latent"], point["amplitude"], point["lengthscale"])
    covariance += point["noise_sd"] ** 2 * np.eye(len(X))
    normal = multivariate_normal(cov=Covariance.from_cholesky(np.linalg.cholesky(covariance)))
    assert 0 <= normal.logpdf((X - X.mean(axis=0)).T).sum() - fit.log_likelihood_ < 1e-3 * X.size
    fit.save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").transform(X[:5]), fit.transform(X[:5]))


def test_too_few_inducing_points_are_increased(monkeypatch):
    """The first selection is cut short, as when the lengthscale falls after the subsample's fit."""
    counts = []

    def select_few_at_first(*arguments):
        pivots = select_pivots(*arguments)[: None if counts else 8]
        counts.append(len(pivots))
        return pivots

    monkeypatch.setattr(gp_inducing, "select_pivots", select_few_at_first)
    X, truth = bm.datasets.make_manifold(2100, 8, random_state=0)
    point = bm.GPLVM(init=truth).fit(X)._fit.point
    assert len(point["inducing"]) > 16
    assert point["noise_sd"] == pytest.approx(0.1 * np.sqrt(6 / 8), rel=0.05)


@ignore_diagnostic_warnings
def test_inducing_points_are_increased_before_convergence():
    X, truth = bm.datasets.make_manifold(2100, 8, noise=0.02, random_state=0)
    automatic, fixed = (
        bm.GPLVM(init=truth, n_inducing=count, max_iter=60).fit(X) for count in ("auto", 120)
    )
    assert automatic.log_likelihood_ > fixed.log_likelihood_ - 0.02 * X.size


def test_restarts_take_any_number_of_inducing_points(monkeypatch):
    monkeypatch.setattr("bayesmanifold.gp.inducing._MAX_AUTO_EXACT_ROWS", 10)
    monkeypatch.setattr("bayesmanifold.gp.inducing._DEFAULT_COUNT", 100)
    fit = bm.GPLVM().fit(X := bm.datasets.make_manifold(250, 8, random_state=0)[0])
    problem = build_problem(fit._build_model(fit._read_training_data(X)))
    best = Iterate(fit._fit.history["objective"][-1], fit._fit.point)
    restarts = RandomRestarts(problem, best, lambda point: 0.0, "numpy")
    optima = [restarts._run_optimizer(rng) for rng in np.random.default_rng(0).spawn(3)]
    assert len({len(optimum.point["inducing"]) for optimum in optima}) > 1
    assert all(optimum.objective > best.objective - X.size for optimum in optima)


def test_wide_incomplete_table_reaches_the_optimum_of_a_start_at_the_truth():
    X, truth = bm.datasets.make_manifold(100, 400, random_state=0)
    X[np.random.default_rng(0).random(X.shape) < 0.3] = np.nan
    fit = bm.GPLVM().fit(X)
    assert gp_initialization.build_imputed_model(fit._fit.model) is not None
    assert fit.log_likelihood_ > bm.GPLVM(init=truth).fit(X).log_likelihood_ - 1e-3 * X.size
