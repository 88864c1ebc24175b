"""Under backend="jax", steps run on JAX's device, with the data as arguments."""

import logging
from itertools import islice

import jax
import numpy as np
import pytest
from family import ignore_diagnostic_warnings
from numpy.testing import assert_allclose

import bayesmanifold as bm
from bayesmanifold.backend.arrays import load_backend
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.inference.lbfgs import LBFGS, maximize_lbfgs
from bayesmanifold.models.base import build_problem

pytestmark = ignore_diagnostic_warnings
X, TRUTH = bm.datasets.make_manifold(40, 5, random_state=0)


def start_optimizer(values):
    estimator = bm.GPLVM(init="pca")
    problem = build_problem(estimator._build_model(estimator._read_training_data(values)))
    initial = problem.initial_points(np.random.default_rng(0))[0]
    return maximize_lbfgs(problem, problem.compile_objective(initial.point, "jax"), initial)


def list_compilations(caplog, function):
    caplog.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        function()
    return [message for message in caplog.messages if message.startswith("Compiling")]


def test_steps_and_other_data_of_one_shape_compile_nothing(caplog):
    jax.clear_caches()
    iterates = start_optimizer(X)
    assert list_compilations(caplog, lambda: list(islice(iterates, 3)))
    assert not list_compilations(caplog, lambda: list(islice(iterates, 8)))
    assert not list_compilations(caplog, lambda: list(islice(start_optimizer(np.sin(X)), 3)))


def test_steps_transfer_only_scalars(monkeypatch):
    """On the CPU the guard sees only transfers to the device, so reads are counted as well."""
    iterates, states, reads = start_optimizer(X), [], []
    run_line_search, to_point = LBFGS.run_line_search, LogDensity.to_point
    list(islice(iterates, 2))
    monkeypatch.setattr(
        LBFGS, "run_line_search", lambda *a: states.append(run_line_search(*a)) or states[-1]
    )
    monkeypatch.setattr(LogDensity, "to_point", lambda *a: reads.append(a) or to_point(*a))
    with jax.transfer_guard_host_to_device("disallow"):
        objectives = [iterate.objective for iterate in islice(iterates, 3)]
    assert np.all(np.diff(objectives) > 0)
    assert not reads
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(states))


def test_single_precision_is_refused():
    load_backend("jax")
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        bm.GPLVM(backend="jax").fit(X)


def test_limits_follow_the_memory_of_the_device(monkeypatch):
    def build_model(row_count, **settings):
        estimator = bm.GPLVM(backend="jax", **settings)
        values = np.random.default_rng(0).normal(size=(row_count, 3))
        return estimator._build_model(estimator._read_training_data(values))

    monkeypatch.setattr(load_backend("jax"), "get_memory_limit", lambda: 30e9)
    assert build_model(5000).inducing_count is None
    assert build_model(20_000, n_inducing=None).inducing_count is None
    monkeypatch.setattr(load_backend("jax"), "get_memory_limit", lambda: 0.5e9)
    assert build_model(1500).inducing_count
    with pytest.raises(ValueError, match=r"limit of 0\.5 GB"):
        build_model(5000, n_inducing=None)


@pytest.mark.slow
@pytest.mark.parametrize("n_inducing", [None, 10], ids=["exact", "minibatches"])
def test_large_fits_factorize_and_predict_on_the_device(n_inducing, monkeypatch, tmp_path):
    monkeypatch.setattr("bayesmanifold.models.gp._MIN_DEVICE_ROWS", 0)
    if n_inducing:
        monkeypatch.setattr("bayesmanifold.data.containers.MAX_IN_MEMORY_ROWS", 35)
        monkeypatch.setattr("bayesmanifold.results.minibatches.FIRST_BATCH_ROWS", 30)
    settings = {
        "init": "random" if n_inducing else TRUTH,
        "n_inducing": n_inducing,
        "max_iter": 12,
        "random_state": 0,
    }
    actual, expected = (bm.GPLVM(backend=name, **settings).fit(X) for name in ("jax", "numpy"))
    assert isinstance(actual._fit.predictor.posterior.weights, jax.Array)
    assert actual.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-3)
    assert_allclose(actual.embedding_, expected.embedding_, atol=1e-3)
    latent = actual.transform(X[:8])
    assert type(latent) is np.ndarray
    assert_allclose(latent, expected.transform(X[:8]), atol=1e-3)
    assert_allclose(actual.inverse_transform(latent), expected.inverse_transform(latent), atol=1e-3)
    rows = np.where(np.eye(8, 5, dtype=bool), np.nan, X[:8])
    assert actual._fit.predictor.distribution.aligned.solver.backend is load_backend("jax")
    assert_allclose(actual.score_samples(rows), expected.score_samples(rows), atol=0.05)
    assert_allclose(actual.impute(rows, True), expected.impute(rows, True), atol=0.01)
    actual.save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").transform(X[:8]), latent, atol=1e-3)


@pytest.mark.slow
def test_variational_bound_of_a_large_fit_is_evaluated_on_the_device(monkeypatch):
    monkeypatch.setattr("bayesmanifold.models.gp._MIN_DEVICE_ROWS", 0)
    settings = {"n_inducing": 8, "init": TRUTH, "max_iter": 3}
    actual, expected = (
        bm.BayesianGPLVM(2, backend=name, **settings).fit(X) for name in ("jax", "numpy")
    )
    assert actual.log_likelihood_ == pytest.approx(expected.log_likelihood_, abs=1e-3)
    assert_allclose(actual.transform(X[:4]), expected.transform(X[:4]), atol=1e-3)


@pytest.mark.slow
def test_vectorized_chains_match_the_host_on_ppca():
    values = bm.datasets.make_linear(100, 6, 2, random_state=0)[0]
    fits = [
        bm.PPCA(2, inference="nuts", backend=name, random_state=0).fit(values)
        for name in ("jax", "numpy")
    ]
    assert fits[0].diagnose().ok
    actual, expected = (fit.idata_["posterior"]["noise_sd"].to_numpy() for fit in fits)
    # At an effective size of 400 each, these are four standard errors.
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.28 * expected.std())
    assert actual.std() == pytest.approx(expected.std(), rel=0.2)
    draw_count = actual.shape[1]
    assert fits[0].extend_chains(4).idata_["posterior"].sizes["draw"] == draw_count + 4
