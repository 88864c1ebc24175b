"""Latent priors, parameterizations, kernels and solvers combine freely."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm, spearmanr

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.data import read_dataset
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.models.base import build_problem

pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")

RNG = np.random.default_rng(0)
TIMES = np.arange(80.0)
PATH = np.column_stack([np.sin(TIMES / 9), np.cos(TIMES / 13)])
SIGNAL = np.tanh(PATH @ RNG.normal(size=(2, 8)))
X = SIGNAL + 0.05 * RNG.normal(size=SIGNAL.shape)
GAP = (TIMES >= 40) & (TIMES < 44)
X_GAP = np.where(GAP[:, None], np.nan, X)
ROW_PRIOR = {"latent": ("Normal", {"mu": PATH * [1, 0], "sigma": [0.3, 1.0]})}


def compute_rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


@pytest.mark.parametrize(
    "estimator",
    [
        bm.GPLVM(priors=ROW_PRIOR),
        bm.GPLVM(back_constraint=True),
        pytest.param(bm.GPLVM(back_constraint=True, priors=ROW_PRIOR), marks=pytest.mark.slow),
        bm.BayesianGPLVM(3, n_inducing=20),
        pytest.param(bm.BayesianGPLVM(2, n_inducing=20, priors=ROW_PRIOR), marks=pytest.mark.slow),
        pytest.param(
            bm.MultiViewGPLVM(3, n_inducing=20, view_sizes=(4, 4)), marks=pytest.mark.slow
        ),
    ],
    ids=["prior", "back", "back_prior", "bayesian", "bayesian_prior", "multiview"],
)
def test_times_impute_a_gap_in_every_model(estimator, tmp_path):
    fit = estimator.set_params(random_state=0).fit(X_GAP, times=TIMES)
    mean, sd = fit.impute(X_GAP, return_std=True, times=TIMES)
    # Without times, the best prediction of a missing row is the column means.
    assert compute_rmse(mean[GAP], X[GAP]) < compute_rmse(X.mean(axis=0), X[GAP]) / 2
    assert np.mean(np.abs(mean - X)[GAP] < 3 * sd[GAP]) > 0.9
    fit.save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").forecast([81.0]), fit.forecast([81.0]))


def test_a_row_prior_orients_a_back_constraint():
    fit = bm.GPLVM(back_constraint=True, priors=ROW_PRIOR, random_state=0).fit(X[::2].repeat(2, 0))
    assert spearmanr(fit.transform(X[1::2])[:, 0], PATH[1::2, 0]).statistic > 0.9


def test_the_log_densities_of_a_row_prior_and_of_times_add():
    def evaluate(priors, times):
        estimator = bm.GPLVM(inference="nuts", priors=priors)
        model = estimator._build_model(estimator._read_training_data(X[:12], times=times))
        point = dict.fromkeys(model.dims, np.array(0.5))
        density = LogDensity(model.build_model(), point | {"latent": PATH[:12]}, jacobian=False)
        first, second = (density(density.to_vector(point | {"latent": z}))[0] for z in latents)
        return first - second

    # This prior leaves the origin at 0 and the unit at 1, so the temporal term is unchanged.
    mean, latents = np.outer((-1.0) ** np.arange(12), [0.6, 0.6]), (PATH[:12], PATH[20:32])
    both = evaluate({"latent": ("Normal", {"mu": mean, "sigma": 0.8})}, TIMES[:12])
    expected = norm(mean, 0.8).logpdf(latents[0]).sum() - norm(mean, 0.8).logpdf(latents[1]).sum()
    assert both - evaluate(None, TIMES[:12]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "estimator",
    [
        bm.GPLVM(back_constraint=True, priors={"latent": ("Normal", {"sigma": 2})}),
        bm.BayesianGPLVM(2),
        bm.MultiViewGPLVM(2, view_sizes=(4, 4)),
    ],
    ids=["back", "bayesian", "multiview"],
)
@pytest.mark.slow
def test_a_sampler_runs_with_times(estimator):
    estimator.set_params(inference="nuts", chains=1, tune=60, draws=60, random_state=0)
    fit = estimator.fit(X[:30], times=TIMES[:30])
    assert 0.025 < np.sqrt(np.mean(fit.noise_variance_)) < 0.1
    assert fit.idata_["posterior"]["timescale"].std() > 0


@pytest.mark.slow
def test_each_view_takes_its_own_kernel(tmp_path):
    views = {"a": X[:25, :4], "b": X[:25, 4:]}
    settings = {"inference": "advi", "draws": 50, "random_state": 0}
    fit = bm.MultiViewGPLVM(2, kernel={"a": "matern32", "b": "linear"}, **settings).fit(views)
    point, expected = fit._fit.point, 0.0
    latent = point["latent"]
    matern = pm.gp.cov.Matern32(2, point["view0_lengthscale"])(latent).eval()
    scaled = latent / point.get("view1_lengthscale", 1.0)
    for index, (values, gram) in enumerate(
        zip(views.values(), (matern, scaled @ scaled.T), strict=True)
    ):
        covariance = point[f"view{index}_amplitude"] ** 2 * gram
        covariance += point["noise_sd"][index] ** 2 * np.eye(25)
        covariance += 25 * values.var(axis=0).mean()  # the prior of a column's mean
        expected += multivariate_normal(cov=covariance).logpdf((values - values.mean(0)).T).sum()
    assert fit.log_likelihood_ == pytest.approx(expected, rel=1e-5)
    assert fit.relevance_.shape == fit.active_.shape == (2, 2)
    fit.save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").transform(views), fit.transform(views))


def test_a_solver_refuses_a_kernel_that_it_cannot_integrate():
    with pytest.raises(ValueError, match="closed form only for kernel='rbf'"):
        bm.MultiViewGPLVM(2, kernel="matern32").fit([X[:, :4], X[:, 4:]])
    with pytest.raises(ValueError, match="but the views are"):
        bm.MultiViewGPLVM(2, kernel={"c": "rbf"}).fit({"a": X[:, :4], "b": X[:, 4:]})


@pytest.mark.parametrize("priors", [None, {"latent": ("Laplace", {"mu": 0, "b": 1})}])
def test_sampler_moves_remain_with_missing_values_and_a_custom_prior(priors, X_missing):
    model = bm.GPLVM(inference="nuts", priors=priors)._build_model(read_dataset(X_missing))
    problem, rng = build_problem(model), np.random.default_rng(0)
    point = problem.initial_points(rng)[0].point
    assert problem.move_count >= len(X_missing)
    moved = problem.apply_moves(None, point, np.arange(len(X_missing)), rng)[0]
    assert (moved["latent"] != point["latent"]).any()


def test_a_periodic_kernel_recovers_a_circle():
    angle = RNG.uniform(-np.pi, np.pi, 80)
    harmonics = np.column_stack([f(k * angle) / k for k in (1, 2) for f in (np.sin, np.cos)])
    values = harmonics @ RNG.normal(size=(4, 8)) + 0.05 * RNG.normal(size=(80, 8))
    fit = bm.GPLVM(1, kernel="periodic", random_state=0).fit(values)
    for estimate in (fit.embedding_[:, 0], fit.transform(values)[:, 0]):
        # The mean resultant length of the differences, up to a reflection.
        lengths = [abs(np.exp(1j * (estimate + sign * angle)).mean()) for sign in (1, -1)]
        assert max(lengths) > 0.9
    assert np.sqrt(fit.noise_variance_) < 0.1


def test_only_the_periodic_component_of_a_cylinder_is_unconstrained():
    angle, height = np.random.default_rng(1).uniform([-np.pi, -0.6], [np.pi, 0.6], (120, 2)).T
    surface = np.column_stack([np.cos(angle), np.sin(angle), height])
    values = surface @ RNG.normal(size=(3, 8)) + 0.05 * RNG.normal(size=(120, 8))
    embedding = bm.GPLVM(kernel="periodic[0]*rbf[1]", random_state=0).fit(values).embedding_
    assert embedding[:, 1].std() == pytest.approx(1)
    assert abs(np.corrcoef(embedding[:, 1], height)[0, 1]) > 0.9
    assert max(abs(np.exp(1j * (embedding[:, 0] + sign * angle)).mean()) for sign in (1, -1)) > 0.9


@dataclass(frozen=True, eq=False)
class FirstComponentPrior(LatentPrior):
    """Ties the first component to the first feature."""

    def compute_log_density(self, latent, parameters):
        target = self.rows.select(self.rows.dataset.values)[:, 0]
        return -1e3 * ((latent[:, 0] - (target - target.mean()) / target.std()) ** 2).sum()


class FirstComponentGPLVM(bm.GPLVM):
    def _list_extra_priors(self):
        return [FirstComponentPrior()]


def test_a_new_latent_prior_needs_only_its_log_density():
    embedding = FirstComponentGPLVM(random_state=0).fit(X).embedding_
    assert np.corrcoef(embedding[:, 0], X[:, 0])[0, 1] > 0.99
