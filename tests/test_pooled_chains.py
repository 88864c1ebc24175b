"""Many short chains: their checks, their warm-up, and the embeddings that they hold."""

import arviz as az
import family
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_numerical_gradient, rbf
from scipy.signal import lfilter
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm, ortho_group

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.data import read_dataset
from bayesmanifold.geometry.symmetry import Symmetry
from bayesmanifold.inference.annealing import LangevinDynamics
from bayesmanifold.inference.chain import ChainSampler
from bayesmanifold.inference.dynamics import WhitenedNUTS
from bayesmanifold.inference.noncentering import remove_funnels
from bayesmanifold.inference.nuts import RunLength
from bayesmanifold.inference.reparameterization import Reparameterization
from bayesmanifold.models import gp_tempering
from bayesmanifold.models.base import build_problem
from bayesmanifold.results import run_length
from bayesmanifold.results.chain_checks import diagnose_chains
from bayesmanifold.results.draw_functions import compute_total_log_likelihood
from bayesmanifold.results.embedding_groups import group_chains

X_SMALL = bm.datasets.make_manifold(12, 5, random_state=0)[0]
MODEL = bm.GPLVM(inference="nuts")._build_model(read_dataset(X_SMALL))
POOLED_PROBLEM = run_length.use_pooled_settings(build_problem(MODEL))
NUTS = {"inference": "nuts", "cores": 1, "progressbar": False, "random_state": 0}


def simulate_chains(chain_count, between=0.0, correlation=0.0, draw_count=16):
    """Return unit-variance AR(1) chains, with a fraction of the variance between their means."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(chain_count, 500 + draw_count)) * np.sqrt(1 - correlation**2)
    within = lfilter([1], [1, -correlation], noise)[:, 500:]
    return np.sqrt(between) * rng.normal(size=(chain_count, 1)) + np.sqrt(1 - between) * within


def diagnose_values(values):
    energy = np.random.default_rng(1).normal(size=values.shape)
    return diagnose_chains(MODEL, {"noise_sd": values}, {"energy": energy, "diverging": energy > 9})


def plan_run(values, dominant_weight=0.3):
    settings, length = POOLED_PROBLEM.sampler_settings, RunLength(*values.shape)
    arguments = diagnose_values(values), {"noise_sd": values}, length, settings
    return run_length.plan_pooled_chains(
        *arguments, adds_chains=True, dominant_weight=dominant_weight
    )


def test_chains_in_different_modes_pass_only_in_numbers():
    diagnosis = diagnose_values(values := simulate_chains(600, between=0.5))
    assert diagnosis.ok
    assert diagnosis.summary["ess_bulk"].item() == pytest.approx(600 / (0.5 + 0.5 / 16), rel=0.15)
    expected = az.rhat_nested(
        xr.DataArray(values, dims=("chain", "draw")), superchain_ids=np.arange(600) % 4
    )
    assert diagnosis.summary["r_hat"].item() == pytest.approx(float(expected))
    assert "effective size falls" in diagnose_values(values[:64]).problems[0]


def test_memory_of_the_initial_point_fails_nested_r_hat():
    offsets = np.resize([0.3, -0.3, 0.1, -0.1], (600, 1))
    diagnosis = diagnose_values(simulate_chains(600) + offsets)
    assert diagnosis.summary["ess_bulk"].item() > 400
    assert "nested R-hat reaches 1.03" in diagnosis.problems[0]


def test_a_bias_that_all_chains_share_fails_as_a_trend():
    diagnosis = diagnose_values(simulate_chains(600) + np.exp(-np.arange(16) / 8))
    assert diagnosis.summary["r_hat"].item() < 1.01
    assert "share a trend in noise_sd" in diagnosis.problems[0]


def test_run_grows_in_the_direction_that_helps():
    assert plan_run(simulate_chains(32, between=0.6)) == (96, 16, 0)
    slow = plan_run(simulate_chains(32, correlation=0.95))
    assert (slow.chain_count, slow.draw_count > 16, slow.burn_in > 0) == (32, True, True)
    assert plan_run(simulate_chains(200)) == (200, 16, 0)


def test_chains_in_one_embedding_are_lengthened_before_more_are_added():
    values = simulate_chains(32, between=0.2)
    assert plan_run(values, dominant_weight=0.3).chain_count > 32
    assert plan_run(values, dominant_weight=1.0) == (32, 25, 3)


@pytest.mark.parametrize("fault", ["stuck", "biased"])
def test_faulty_sampler_fails_its_checks(fault, monkeypatch):
    take_step = WhitenedNUTS.step

    def take_faulty_step(self, transform, position, max_depth, is_tuning):
        statistics = take_step(self, transform, position, 1, is_tuning)[1]
        return position + 0.3 * (fault == "biased") * (np.arange(len(position)) >= 24), statistics

    monkeypatch.setattr(WhitenedNUTS, "step", take_faulty_step)
    message = {"stuck": r"nested R-hat reaches (?!1\.0)", "biased": "share a trend"}[fault]
    with pytest.warns(bm.DiagnosticWarning, match=message):
        bm.GPLVM(init="pca", chains=16, tune=0, draws=8, **NUTS).fit(X_SMALL)


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_langevin_dynamics_reach_the_tempered_distribution(temperature):
    rng, scales = np.random.default_rng(0), np.geomspace(0.5, 2, 200)
    dynamics, positions = LangevinDynamics(rng.normal(size=200)), [np.zeros(200)]

    def evaluate(x):
        return -np.sum((x / scales) ** 2) / 2, -x / scales**2

    for _ in range(60):
        positions.append(dynamics.advance(evaluate, positions[-1], temperature, rng))
    assert np.mean((positions[10:] / scales) ** 2) == pytest.approx(temperature, rel=0.05)


def test_noncentering_has_the_right_gradient_inverse_and_jacobian():
    estimator = bm.GPLVM(inference="nuts")
    model = estimator._build_model(estimator._read_training_data(X_SMALL, times=np.arange(12)))
    problem, rng = build_problem(model), np.random.default_rng(0)
    point = problem.initial_points(rng)[0].point
    density = LogDensity(problem.build_model(), point, jacobian=True)
    linear = Reparameterization.from_draws(problem, density, [vector := density.to_vector(point)])
    transform = remove_funnels(linear, problem.funnels, density, vector)
    position = 0.3 * rng.normal(size=len(vector))
    value, gradient = transform.evaluate(density, position)
    expected = compute_numerical_gradient(lambda x: transform.evaluate(density, x)[0], position)
    assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)
    assert_allclose(transform.whiten(transform.to_vector(position), position), position, atol=1e-7)

    def scale_position(position):
        for scaling in transform, transform.inner, transform.inner.inner:
            position = scaling.scale_position(position)
        return position

    scaled, steps = scale_position(position), 1e-6 * np.eye(len(position))
    jacobian = [(scale_position(position + step) - scaled) / 1e-6 for step in steps]
    log_jacobian = value - linear.evaluate(density, scaled)[0]
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)


@family.ignore_diagnostic_warnings
def test_constant_feature_is_left_out_of_the_fitted_values():
    fit = bm.GPLVM(chains=2, tune=0, draws=8, **NUTS).fit(np.c_[np.ones(12), X_SMALL[:, :3]])
    assert np.isfinite(fit.diagnose(held_out=False).summary["r_hat"]["fitted values"])


def test_chains_are_grouped_up_to_symmetry():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(3, 1, 30, 2))[[2, 0, 1, 0, 0, 1]]
    latent = rng.normal(embeddings, 0.1, (6, 8, 30, 2))
    rotated = latent @ ortho_group.rvs(2, 6, random_state=0)[:, None]
    assert_array_equal(
        group_chains(Symmetry("latent", (), *[True] * 3), rotated, np.zeros(6)), [2, 0, 1, 0, 0, 1]
    )
    assert_array_equal(group_chains(None, latent, np.zeros(6)), [2, 0, 1, 0, 0, 1])
    assert_array_equal(group_chains(None, latent[:3], np.array([1.0, 3, 2])), [2, 0, 1])


@family.ignore_diagnostic_warnings
def test_coordinates_describe_the_dominant_embedding(tmp_path, monkeypatch):
    monkeypatch.setattr(gp_tempering, "_MAX_TEMPERATURE", 1.0)  # annealing can repair `swapped`
    rng, latent = np.random.default_rng(0), np.linspace(-1.5, 1.5, 40)[:, None]
    X = rng.normal(np.sin(latent * [1, 2, 3] + np.arange(3)), 0.02)
    swapped = np.where(latent < 0, -1.8 - latent, latent)  # one half is reversed
    fit = bm.GPLVM(1, init=[swapped, latent, latent], chains=3, draws=20, tune=20, **NUTS).fit(X)
    diagnosis = fit.diagnose(held_out=False)
    assert_allclose(diagnosis.embeddings["weight"], [2 / 3, 1 / 3])
    assert_array_equal(fit.idata_["sample_stats"]["embedding"][:, 0], [1, 0, 0])
    for coordinates in fit.embedding_, fit.transform(X):
        assert abs(np.corrcoef(coordinates.T, latent.T)[0, 1]) > 0.99
    first, last = diagnosis.row_clusters.iloc[[0, -1]].sort_values()
    assert (
        diagnosis.cluster_distances["95%"][first, last]
        > 1.3 * diagnosis.cluster_distances["5%"][first, last]
    )
    assert "2 different embeddings" in str(diagnosis)
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    # Shuffled rows ruin the other embedding's predictions, which have a third of the weight.
    loaded._fit.draws["latent"] = draws = loaded._fit.draws["latent"].copy()
    draws[0] = rng.permutation(draws[0], axis=1)
    assert_array_equal(loaded.embedding_, fit.embedding_)
    assert_array_equal(loaded.inverse_transform(latent), fit.inverse_transform(latent))
    assert loaded.score(X[:3]) < fit.score(X[:3]) - 0.05


@family.ignore_diagnostic_warnings
@pytest.mark.parametrize("name", ["ppca", "gplvm"])
def test_lp_is_the_log_density_of_the_stored_draw(name):
    fit = family.fit(name, X_SMALL, inference="nuts", chains=1, tune=10, draws=6)
    model, posterior = fit.model_, fit.idata_["posterior"]
    evaluate = model.compile_logp(mode="FAST_COMPILE")
    for draw, actual in enumerate(fit.idata_["sample_stats"]["lp"][0]):
        point = {}
        for variable in model.free_RVs:
            value = posterior[variable.name][0, draw].to_numpy()
            if transform := model.rvs_to_transforms[variable]:
                value = transform.forward(value, *variable.owner.inputs).eval(mode="FAST_COMPILE")
            point[model.rvs_to_values[variable].name] = value
        assert float(actual) == pytest.approx(evaluate(point))


@family.ignore_diagnostic_warnings
def test_tree_depth_limit_is_reported():
    fit = bm.GPLVM(chains=1, tune=0, draws=5, **NUTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bayesmanifold.inference.dynamics._MAX_STEP_SIZE", 1e-4)
        diagnosis = fit.fit(X_SMALL).diagnose(held_out=False)
    statistics = fit.idata_["sample_stats"]
    assert_array_equal(statistics["reached_max_treedepth"], statistics["tree_depth"] == 6)
    assert "1 of 5 steps reached the tree depth limit" in str(diagnosis)


def test_divergence_restarts_draws_only_within_the_limit():
    problem = POOLED_PROBLEM
    point = problem.initial_points(np.random.default_rng(0))[0].point
    sampler = ChainSampler(problem, [point], 0, 0.9)
    chain, lengths = sampler.create_chain(0, 0), []
    for _ in range(4):
        sampler.retune_chain(chain, trace := [(point, {"diverging": True, "step_size": 0.2})])
        lengths.append(len(trace))
    assert lengths == [0, 0, 0, 1]
    assert sampler.advance_chain(chain, 1, 60).draws[0][1]["step_size"] == pytest.approx(0.1)


@family.ignore_diagnostic_warnings
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("ppca", "gplvm") else pytest.param(name, marks=pytest.mark.slow)
        for name in ("ppca", "gplvm", "dual", "sparse", "times", "back", "views", "curve")
    ],
)
def test_extended_chains_keep_their_draws_and_match_after_load(name, tmp_path):
    fit = family.fit(name, X_SMALL, inference="nuts", chains=2, tune=10, draws=5, standardize=True)
    fit.save(tmp_path / "fit.nc")
    noise_sd = fit.idata_["posterior"]["noise_sd"].to_numpy()
    extended = fit.extend_chains(4).idata_["posterior"]["noise_sd"].to_numpy()
    assert extended.shape[:2] == (2, 9)
    assert_array_equal(extended[:, :5], noise_sd)
    assert np.ptp(extended[:, 4:], axis=1).all()
    loaded = bm.load(tmp_path / "fit.nc").extend_chains(4)
    assert_allclose(loaded.idata_["posterior"]["noise_sd"], extended)
    assert_array_equal(loaded.idata_["observed_data"]["X"], X_SMALL)


def test_extend_chains_needs_a_nuts_fit():
    with pytest.raises(ValueError, match="needs inference='nuts'; got 'map'"):
        bm.PPCA().fit(X_SMALL).extend_chains(10)


@pytest.mark.parametrize("settings", [{}, {"kernel": lambda q: pm.gp.cov.ExpQuad(q, ls=1.0)}])
def test_sampled_likelihood_integrates_the_column_means(settings):
    model = bm.GPLVM(inference="nuts", **settings)._build_model(read_dataset(X_SMALL))
    latent = X_SMALL[:, :2]
    point = {"latent": latent, "noise_sd": np.array(0.3)}
    point |= dict.fromkeys(("amplitude", "lengthscale"), np.array(1.0))
    scale, offsets = np.sqrt(X_SMALL.var(axis=0).mean()), np.linspace(-10, 10, 2001)
    columns = (X_SMALL - X_SMALL.mean(axis=0)).T[:, None] - offsets[:, None]
    terms = multivariate_normal(cov=rbf(latent, latent, 1, 1) + 0.09 * np.eye(12)).logpdf(columns)
    expected = logsumexp(terms + norm.logpdf(offsets, 0, 5 * scale), axis=1, b=0.01).sum()
    assert model.compute_log_likelihood(point) == pytest.approx(expected)
    pymc_model = model.build_model()
    draws = {name: values[None, None] for name, values in point.items()}
    assert compute_total_log_likelihood(pymc_model, draws, None).item() == pytest.approx(expected)


@family.ignore_diagnostic_warnings
def test_narrow_prior_does_not_shrink_the_step_size():
    priors = {"amplitude": ("LogNormal", {"sigma": 1e-4})}
    fit = bm.GPLVM(priors=priors, chains=1, tune=15, draws=4, **NUTS).fit(X_SMALL)
    assert fit._fit.statistics["step_size"].min() > 0.02
