import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import PYTHON
from scipy.special import softmax
from scipy.stats import kstest, multivariate_normal, norm

import bayesmanifold as bm

ignore_diagnostic_warnings = {
    "inference": "nuts",
    "chains": 2,
    "progressbar": False,
    "random_state": 0,
}
PPCA_NAMES = ("loadings", "mu", "noise_sd")
short_chains = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


@pytest.fixture(scope="module")
def linear():
    return bm.datasets.make_linear(400, 6, random_state=0)[0]


@pytest.fixture(scope="module")
def ppca(linear):
    return bm.PPCA(inference="nuts", progressbar=False, random_state=0).fit(linear[:100])


@pytest.fixture(scope="module")
def saddle():
    X = bm.datasets.make_saddle(300, noise=0.08, random_state=0)[0]
    with pytest.warns(bm.DiagnosticWarning):
        return bm.GPLVM(draws=150, tune=150, **ignore_diagnostic_warnings).fit(X[:60]), X[60:]


def test_ppca_passes_arviz_diagnostics_by_default(ppca, linear):
    summary = az.summary(ppca.idata_, var_names=["loadings", "mu", "noise_sd"], round_to="none")
    assert summary["r_hat"].max() <= 1.01
    assert summary["ess_bulk"].min() >= 400
    assert ppca.converged_
    assert ppca.diagnose(held_out=False).summary["r_hat"].max() == pytest.approx(
        summary["r_hat"].max()
    )
    point_estimate = bm.PPCA().fit(linear[:100])
    assert_allclose(ppca.components_, point_estimate.components_, atol=0.1)
    assert_allclose(
        ppca.idata_["posterior"]["latent"].mean(["chain", "draw"]), ppca.embedding_, atol=0.05
    )


def test_ppca_pointwise_log_likelihood_supports_loo(ppca, linear):
    draw = {name: values[1, 7].to_numpy() for name, values in ppca.idata_["posterior"].items()}
    covariance = draw["loadings"] @ draw["loadings"].T + draw["noise_sd"] ** 2 * np.eye(6)
    expected = multivariate_normal(draw["mu"], covariance).logpdf(linear[:100])
    assert_allclose(ppca.idata_["log_likelihood"]["X"][1, 7], expected)
    loo = az.loo(ppca.idata_)
    assert loo.n_data_points == 100
    assert loo.elpd / 100 == pytest.approx(ppca.score(linear[100:]), abs=0.5)


@short_chains
@pytest.mark.parametrize("estimator", [bm.PPCA, bm.DualPPCA, bm.GPLVM])
@pytest.mark.slow
def test_draws_match_importance_sampling_from_the_prior(estimator):
    """With four rows the posterior is near the prior, so importance sampling is accurate."""
    X = np.array([[0.0, 1, 0.3], [0.2, 1.2, 0.4], [2, -1, 1], [-1, 0, -2]])
    priors = {"noise_sd": ("LogNormal", {"mu": -0.2, "sigma": 0.2})}
    rng, count = np.random.default_rng(0), 200_000
    noise, rows = rng.lognormal(-0.2, 0.2, (count, 1, 1)), X - X.mean(axis=0)
    if estimator is bm.PPCA:
        priors |= {"loadings": ("Normal", {}), "mu": ("Normal", {"sigma": 1e-3})}
        name, matrix, rows = "loadings", rng.normal(size=(count, 3, 2)), X.T
    else:
        priors |= {"amplitude": ("LogNormal", {"sigma": 1e-3})}
        name, matrix = "latent", rng.normal(size=(count, 4, 2))
    signal = matrix @ matrix.mT
    if estimator is bm.GPLVM:
        priors |= {"lengthscale": ("LogNormal", {"sigma": 1e-3})}
        signal = np.exp(-np.sum((matrix[:, :, None] - matrix[:, None]) ** 2, axis=3) / 2)
        signal += 25 * X.var(axis=0).mean()  # the prior of a column's mean
    covariance = signal + noise**2 * np.eye(len(rows))
    quadratic_form = np.sum(rows * np.linalg.solve(covariance, rows), axis=(1, 2))
    weights = softmax(-(quadratic_form + rows.shape[1] * np.linalg.slogdet(covariance)[1]) / 2)

    posterior = (
        estimator(priors=priors, draws=1000, **ignore_diagnostic_warnings)
        .fit(X)
        .idata_["posterior"]
    )

    def compute_matrix_invariants(matrix):
        squares = np.sum((matrix[..., :1, :] - matrix[..., 1:3, :]) ** 2, axis=-1)
        return np.concatenate([np.linalg.svdvals(matrix), np.sqrt(squares)], axis=-1)

    actual = compute_matrix_invariants(posterior[name].to_numpy()).mean(axis=(0, 1))
    assert_allclose(actual, weights @ compute_matrix_invariants(matrix), rtol=0.06)
    assert float(posterior["noise_sd"].mean()) == pytest.approx(weights @ noise.ravel(), rel=0.03)


def compute_invariants(loadings, mu, noise_sd):
    """Return rotation-invariant quantities, on scales where their posteriors are near normal."""
    log_norm = np.log(np.sum(loadings**2, axis=(-2, -1)))
    covariance = np.vecdot(loadings[..., 0, :], loadings[..., 1, :])
    return np.stack([np.log(noise_sd), mu[..., 0], log_norm, covariance], axis=-1)


def simulate_ppca_posteriors(simulation_count):
    """Return the truths (simulation, invariant) and the draws (simulation, draw, invariant)."""
    priors = {
        "loadings": ("Normal", {}),
        "mu": ("Normal", {}),
        "noise_sd": ("LogNormal", {"mu": -1, "sigma": 0.3}),
    }
    rng, truths, draws = np.random.default_rng(0), [], []
    for seed in range(simulation_count):
        loadings, mu, noise_sd = rng.normal(size=(4, 2)), rng.normal(size=4), rng.lognormal(-1, 0.3)
        X = rng.normal(rng.normal(size=(30, 2)) @ loadings.T + mu, noise_sd)
        X[rng.random(X.shape) < 0.1] = np.nan
        settings = ignore_diagnostic_warnings | {"chains": 1, "cores": 1, "random_state": seed}
        posterior = bm.PPCA(priors=priors, draws=200, **settings).fit(X).idata_["posterior"]
        truths.append(compute_invariants(loadings, mu, noise_sd))
        draws.append(compute_invariants(*(posterior[name].to_numpy()[0] for name in PPCA_NAMES)))
    return np.array(truths), np.array(draws)


def find_miscalibrated(truths, draws):
    """Return, for each invariant, whether the ranks of the truth among the draws are not uniform.

    The Kolmogorov-Smirnov test detects bias, but has little power against a wrong variance. For
    that, (rank - 1/2)² has mean 1/12 and variance 1/180 if the ranks are uniform.
    """
    ranks = np.mean(draws < truths[:, None], axis=1)
    z_scores = (np.mean((ranks - 0.5) ** 2, axis=0) - 1 / 12) * np.sqrt(180 * len(ranks))
    return (kstest(ranks, "uniform").pvalue <= 0.005) | (2 * norm.sf(np.abs(z_scores)) <= 0.001)


@pytest.mark.slow
@short_chains
def test_simulation_based_calibration_of_ppca_with_missing_values():
    truths, draws = simulate_ppca_posteriors(120)
    assert not find_miscalibrated(truths, draws).any()
    means = draws.mean(axis=1, keepdims=True)
    for factor in (2, 0.5):
        assert find_miscalibrated(truths, means + factor * (draws - means)).all(), factor


@pytest.mark.slow
def test_default_nuts_converges_on_the_saddle():
    """This is the case of 100 rows in docs/benchmarks.md, with the benchmark's seeds."""
    X = bm.datasets.make_saddle(100, random_state=1)[0]
    fit = bm.GPLVM(inference="nuts", cores=1, progressbar=False, random_state=0).fit(X)
    diagnosis, posterior = fit.diagnose(), fit.idata_["posterior"]
    assert diagnosis.ok
    assert diagnosis.embeddings["weight"][0] >= 0.95
    for name in ("noise_sd", "amplitude", "lengthscale"):
        superchains = np.arange(posterior.sizes["chain"]) % 4
        assert az.rhat_nested(posterior[name], superchain_ids=superchains) <= 1.01
        assert (
            min(
                az.ess(posterior[name], method=method, prob=prob)
                for method, prob in [("bulk", None), ("tail", (0.05, 0.95))]
            )
            >= 400
        )
    assert not fit.idata_["sample_stats"]["diverging"].any()


def test_saddle_noise_avoids_the_map_underestimate(saddle):
    fit, held_out = saddle
    low, high = np.quantile(fit.idata_["posterior"]["noise_sd"], [0.02, 0.98])
    assert low < 0.08 < high
    assert fit.diagnose(held_out=False).divergences == 0
    assert np.mean(fit.embedding_**2) > 0.7  # unaligned draws would average to zero
    assert "X" not in fit.idata_["log_likelihood"]

    is_masked = np.random.default_rng(0).random(held_out.shape) < 0.3
    imputed, sd = fit.impute(np.where(is_masked, np.nan, held_out), return_std=True)
    assert 0.85 < np.mean((np.abs(imputed - held_out) < 1.645 * sd)[is_masked]) < 0.96


def test_prediction_averages_over_draws(ppca, linear):
    points, row = np.array([[0.0, 0], [3, -3]]), linear[200:201]
    posterior = ppca.idata_["posterior"]
    loadings, mu = posterior["loadings"].to_numpy(), posterior["mu"].to_numpy()
    predictions = points @ loadings.mT + mu[:, :, None]
    mean, sd = ppca.inverse_transform(points, return_std=True)
    assert_allclose(mean, predictions.mean(axis=(0, 1)), atol=0.05)
    assert_allclose(sd, predictions.std(axis=(0, 1)), rtol=0.15)
    plug_in = bm.PPCA().fit(linear[:100]).transform(row, return_std=True)[1]
    assert np.all(ppca.transform(row, return_std=True)[1] > plug_in)
    assert_allclose(ppca.sample(3000).std(axis=0), linear[:100].std(axis=0), rtol=0.1)


def test_chains_in_different_modes_warn_once(monkeypatch):
    # Annealing can repair `swapped`.
    monkeypatch.setattr("bayesmanifold.models.gp_tempering._MAX_TEMPERATURE", 1.0)
    rng, latent = np.random.default_rng(0), np.linspace(-1.5, 1.5, 40)
    X = rng.normal(np.sin(np.outer(latent, [1, 2, 3]) + np.arange(3)), 0.02)
    swapped = np.where(latent < 0, -1.8 - latent, latent)  # one half is reversed
    frame = pd.DataFrame(X, [f"row {index}" for index in range(40)])
    fit = bm.GPLVM(
        1, init=[latent[:, None], swapped[:, None]], draws=60, tune=60, **ignore_diagnostic_warnings
    )
    with pytest.warns(bm.DiagnosticWarning, match="disagree on where") as caught:
        diagnosis = fit.fit(frame).diagnose(held_out=False)
    assert len(caught) == 1
    assert not fit.converged_
    assert diagnosis.summary.loc["latent", "r_hat"] > 1.5
    assert len(diagnosis.unmixed_rows) > 15
    assert repr(diagnosis.unmixed_rows[0]) in str(diagnosis)


def test_predictive_groups_work_with_arviz_and_pymc(ppca, saddle):
    for fit in (ppca, saddle[0]):
        tree, observed = fit.idata_, fit.idata_["observed_data"]["X"]
        assert tree["posterior_predictive"]["X"].std() / observed.std() > 0.9
        assert tree["posterior_predictive"]["X"].std() / observed.std() < 1.1
        assert tree["prior"]["noise_sd"].std() > 5 * tree["posterior"]["noise_sd"].std()
        for group in ("prior_predictive", "posterior_predictive"):
            az.plot_ppc_dist(tree, group=group, num_samples=5)
        posterior = tree["posterior"].to_dataset().isel(draw=range(4))
        predictive = pm.sample_posterior_predictive(
            posterior, fit.model_, progressbar=False, compile_kwargs={"mode": PYTHON}
        )
        assert predictive["posterior_predictive"]["X"].shape[1:] == (4, *observed.shape)
    plt.close("all")


def test_posterior_round_trips_through_a_file(ppca, saddle, linear, tmp_path):
    for fit, rows in ((ppca, linear[:3]), (saddle[0], saddle[1][:3])):
        fit.save(tmp_path / "fit.nc")
        loaded = bm.load(tmp_path / "fit.nc")
        xr.testing.assert_identical(loaded.idata_, fit.idata_)
        assert_array_equal(loaded.transform(rows, True), fit.transform(rows, True))
        assert str(loaded.diagnose(held_out=False)) == str(fit.diagnose(held_out=False))


def test_plots_show_credible_regions(ppca, saddle):
    from matplotlib.path import Path

    fit = saddle[0]
    is_dominant = fit.idata_["sample_stats"]["embedding"].to_numpy()[:, 0] == 0
    outlines = bm.plot_latent(fit, uncertainty=False).collections[1].get_segments()
    draws = fit.idata_["posterior"]["latent"].to_numpy()[is_dominant, :, 5].reshape(-1, 2)
    assert Path(outlines[5]).contains_points(draws).mean() == pytest.approx(0.9, abs=0.02)
    interval = bm.plot_loadings(ppca).collections[1].get_segments()[2][:, 0]
    assert_allclose(
        interval, np.quantile(ppca.idata_["posterior"]["loadings"][..., 2, 1], [0.05, 0.95])
    )
    plt.close("all")


@short_chains
@pytest.mark.parametrize(
    ("inference", "case"),
    [
        ("advi", "tiny units"),
        ("nuts", "missing values"),
        ("advi", "duplicates"),
        ("nuts", "noiseless"),
        ("advi", "noiseless"),
        ("nuts", "full rank"),
    ],
)
def test_edge_case_data_samples(estimator, inference, case, X_complete, X_missing):
    X = {
        "tiny units": X_complete[:12] * 1e-9 + 1e-5,
        "missing values": np.vstack([X_missing[:14], np.full(6, np.nan)]),
        "duplicates": np.tile(np.column_stack([X_complete[:8], np.ones(8)]), (2, 2)),
        "noiseless": X_complete[:12, :2] @ X_complete[:2],
        "full rank": X_complete[:12, :2],
    }[case]
    settings = ignore_diagnostic_warnings | {"inference": inference, "chains": 1, "max_iter": 4}
    fit = estimator(draws=5, tune=15, **settings).fit(X)
    assert fit.idata_["posterior"]["latent"].shape == (1, 5, len(X), 2)
    assert np.isfinite([*fit.transform(X[:2], return_std=True)]).all()
    assert np.isfinite(fit.score(X[:2]))
