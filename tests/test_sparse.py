"""The estimators with inducing points."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import PYTHON
from scipy.spatial import procrustes
from threadpoolctl import threadpool_info, threadpool_limits

import bayesmanifold as bm
from bayesmanifold.gp.inducing import choose_count

X, TRUTH = bm.datasets.make_manifold(450, 8, lengthscale=2, random_state=0)
X, NEW, TRUTH = X[:250], X[250:], TRUTH[:250]
Y = TRUTH[:, 0] > 0
MISSING_MASK = np.random.default_rng(0).random(X.shape) < 0.25
X_MISSING = np.where(MISSING_MASK, np.nan, X)
ignore_diagnostic_warnings = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


def assert_round_trips(fit, output_directory):
    fit.save(output_directory / "fit.nc")
    loaded = bm.load(output_directory / "fit.nc")
    assert_array_equal(loaded.transform(NEW[:5]), fit.transform(NEW[:5]))
    assert_array_equal(loaded.embedding_, fit.embedding_)
    return loaded


@pytest.mark.parametrize(
    "settings", [{}, {"ard": True}, {"kernel": "matern52+linear"}, {"init": TRUTH}], ids=str
)
def test_sparse_fit_matches_exact_held_out_log_density(settings, tmp_path):
    exact, sparse = (bm.GPLVM(n_inducing=count, **settings).fit(X) for count in (None, 60))
    assert sparse.idata_["posterior"]["inducing"].shape == (1, 1, 60, 2)
    assert sparse.score(NEW) > exact.score(NEW) - 0.25
    assert sparse.log_likelihood_ == pytest.approx(exact.log_likelihood_, abs=0.02 * X.size)
    assert assert_round_trips(sparse, tmp_path).log_likelihood_ == sparse.log_likelihood_


def test_n_inducing_equal_to_row_count_gives_exact_fit(X_complete):
    assert_array_equal(
        bm.GPLVM(n_inducing=50).fit(X_complete).embedding_, bm.GPLVM().fit(X_complete).embedding_
    )


def test_pymc_kernel_matches_built_in_collapsed_bound():
    arguments = {"latent": TRUTH, "inducing": TRUTH[:20], "noise_sd": 0.2, "observed": X_MISSING}
    with pm.Model() as custom_model:
        bm.models.gp_likelihood("X", kernel=4 * pm.gp.cov.ExpQuad(2, 1.5), **arguments)
    with pm.Model() as built_in_model:
        bm.models.gp_likelihood("X", amplitude=2.0, lengthscale=1.5, **arguments)
    assert custom_model.logp().eval(mode=PYTHON) == pytest.approx(
        built_in_model.logp().eval(mode=PYTHON)
    )
    drawn = [
        pm.draw(model["X"], random_seed=0, mode=PYTHON) for model in (custom_model, built_in_model)
    ]
    assert_allclose(*drawn, atol=1e-4)


def test_auto_selects_inducing_count_by_size_and_missingness():
    assert choose_count("auto", np.zeros((2000, 5), bool)) is None
    assert choose_count("auto", np.zeros((2001, 5), bool)) == 500
    assert 100 <= choose_count("auto", np.random.default_rng(0).random((1500, 500)) < 0.3) < 200


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (None, "exact fit of these 20,000 rows would need 12.8 GB.*n_inducing"),
        (15_000, "15,000 inducing points would need"),
        (0, "positive integer"),
        ("many", "positive integer"),
    ],
)
def test_fit_rejects_invalid_or_oversized_n_inducing(count, message):
    with pytest.raises(ValueError, match=message):
        bm.GPLVM(n_inducing=count).fit(np.random.default_rng(0).normal(size=(20_000, 3)))


@ignore_diagnostic_warnings
@pytest.mark.parametrize(
    ("model", "inference"),
    [
        (bm.GPLVM, "map"),
        pytest.param(bm.GPLVM, "nuts", marks=pytest.mark.slow),
        (bm.BayesianGPLVM, "map"),
        (bm.BayesianGPLVM, "advi"),
    ],
)
def test_missing_values_are_marginalized(model, inference, tmp_path):
    sampler_options = {
        "chains": 1,
        "tune": 60,
        "draws": 40,
        "max_iter": 300 if inference == "map" else 30,
    }
    X_missing = np.vstack([X_MISSING[:120], np.full(8, np.nan)])
    fit = model(2, n_inducing=25, inference=inference, random_state=0, **sampler_options).fit(
        X_missing
    )
    (imputed, sd), missing_mask = (
        fit.impute(X_MISSING[60:180], return_std=True),
        MISSING_MASK[60:180],
    )
    errors = np.abs(imputed - X[60:180])[missing_mask]
    linear = np.abs(bm.PPCA().fit(X_missing).impute(X_MISSING[60:180]) - X[60:180])[missing_mask]
    assert errors.mean() < 0.7 * linear.mean()
    assert 0.82 < np.mean(errors < 1.645 * sd[missing_mask]) < 0.97
    assert np.abs(fit.embedding_[-1]).max() < (0.05 if inference == "map" else 1)
    assert_round_trips(fit, tmp_path)


@pytest.mark.parametrize(
    "model", [bm.DiscriminativeGPLVM, bm.SupervisedGPLVM, bm.LatentLinearGPLVM, bm.MultiKernelGPLVM]
)
def test_sparse_classifiers_are_accurate_and_round_trip(model, tmp_path):
    fit = model(n_inducing=40, cv=2).fit(X[:180], Y[:180])
    assert fit.score(X[180:], Y[180:]) > 0.9
    assert_array_equal(assert_round_trips(fit, tmp_path).predict_proba(NEW), fit.predict_proba(NEW))


def test_bayesian_gplvm_recovers_latent_dimension(tmp_path):
    fit = bm.BayesianGPLVM(6).fit(X)
    assert fit.relevance_[1] > 0.2 > 0.02 > fit.relevance_[2]
    assert procrustes(TRUTH, fit.embedding_[:, :2])[2] < 0.2
    assert fit.noise_variance_ == pytest.approx(0.01, rel=0.2)
    sd = fit.transform(NEW, return_std=True)[1]
    assert_allclose(np.median(sd, axis=0), np.median(fit.embedding_sd_, axis=0), rtol=0.35)
    assert fit.score(NEW) > bm.GPLVM().fit(X).score(NEW) - 0.3
    assert_array_equal(assert_round_trips(fit, tmp_path).embedding_sd_, fit.embedding_sd_)
    heights = [bar.get_height() for bar in bm.plot_relevance(fit).patches]
    assert_allclose(heights, fit.relevance_)


@pytest.mark.parametrize("noise", [0.01, 0.3, 0.8])
def test_bayesian_gplvm_does_not_overestimate_noise(noise):
    data = bm.datasets.make_manifold(150, 10, noise=noise, random_state=1)[0]
    assert bm.BayesianGPLVM().fit(data).noise_variance_ < 1.3 * noise**2 + 0.003


@ignore_diagnostic_warnings
@pytest.mark.parametrize("model", [bm.GPLVM, bm.BayesianGPLVM])
def test_threaded_fit_matches_serial_fit_and_restores_thread_limit(model):
    data, truth = bm.datasets.make_manifold(5000, 4, random_state=0)
    data[::7, 1] = np.nan
    fit = model(2, n_inducing=60, init=truth, max_iter=3)
    serial = fit.fit(data).embedding_
    with threadpool_limits(2):
        assert_allclose(fit.fit(data).embedding_, serial, atol=1e-6)
        assert {pool["num_threads"] for pool in threadpool_info()} == {2}


@ignore_diagnostic_warnings
@pytest.mark.parametrize(
    ("settings", "n_rows"), [({}, 1000), ({"inference": "advi", "draws": 6, "max_iter": 4}, 20)]
)
@pytest.mark.parametrize("n_inducing", [None, 15])
def test_threaded_predictions_match_serial_predictions(settings, n_rows, n_inducing):
    fit = bm.GPLVM(n_inducing=n_inducing, random_state=0, **settings).fit(X_MISSING[:40])
    rows = np.resize(X_MISSING, (n_rows, 8))
    serial = fit.impute(rows, return_std=True)
    with threadpool_limits(2):
        assert_allclose(fit.impute(rows, return_std=True), serial, atol=1e-5)
