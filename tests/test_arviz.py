"""ArviZ's workflow on `idata_`, and the alignment of a user's own draws."""

from dataclasses import replace
from functools import cache

import arviz as az
import family
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import PYTHON
from scipy.stats import kstest, norm, ortho_group

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.data.labels import make_labels_unique
from bayesmanifold.io.tree import build_tree
from bayesmanifold.results import draw_functions, predictive

pytestmark = family.ignore_diagnostic_warnings
# Short runs have too few draws for ArviZ's threshold on Pareto k.
ignore_pareto_warnings = pytest.mark.filterwarnings("ignore:Estimated shape parameter")
UNCOMPILED = {"compile_kwargs": {"mode": PYTHON}, "progressbar": False}

VALUES = bm.datasets.make_manifold(23, 4, random_state=0)[0]
# A duplicate row, a missing value, repeated labels, and units far from the standardized ones.
FRAME = pd.DataFrame(
    100 + 10 * VALUES[[*range(23), 3]], [f"r{i % 20}" for i in range(24)], list("abca")
)
FRAME.iloc[5, 1] = np.nan
FAST_NAMES = ("ppca", "gplvm")
# The duplicate row gives a curve weights of 0.92, and so no row terms.
ROW_TERM_NAMES = ("ppca", "factor")
parametrize_sampled_fits = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_NAMES else pytest.mark.slow)
        for name in family.FAMILY
        # Sampled, these take the same code paths as "views", "curve" and "latent linear".
        if name not in ("bayesian", "surface", "multi-kernel")
    ],
)


@cache
def get_fit(name):
    return family.fit(name, FRAME, inference="advi", draws=50, max_iter=3, standardize=True)


def compute_pymc_terms(compute, idata, model):
    return compute(idata, model=model, extend_inferencedata=False, **UNCOMPILED)


def sum_terms(terms):
    return sum(
        values.to_numpy().reshape(*values.shape[:2], -1).sum(axis=2) for values in terms.values()
    )


@parametrize_sampled_fits
def test_log_densities_equal_pymcs(name):
    fit = get_fit(name)
    idata, model = fit.idata_.isel(draw=[0, 7], missing_dims="ignore"), fit.model_
    expected = compute_pymc_terms(pm.stats.compute_log_prior, idata, model)
    excluded = {"latent", "distinct_latent", "projection", "bias", "modes"}
    assert set(idata["log_prior"]) == set(expected) - excluded
    for variable, actual in idata["log_prior"].items():
        assert_allclose(actual, expected[variable])

    total = sum_terms(compute_pymc_terms(pm.stats.compute_log_likelihood, idata, model))
    if name in ROW_TERM_NAMES:
        total -= np.sum(
            FRAME.notna().to_numpy() @ np.log(idata["constant_data"]["feature_scale"].values)
        )
    assert_allclose(sum_terms(idata["log_likelihood"]), total)


@ignore_pareto_warnings
@parametrize_sampled_fits
def test_arviz_accepts_repeated_labels_and_offers_loo_only_for_row_terms(name):
    idata = get_fit(name).idata_
    summary = az.summary(idata, kind="stats", round_to="none")
    expected = idata["posterior"]["latent"][:, :, 21, 0].mean()
    assert summary.loc["latent[r1#2, 0]", "mean"] == pytest.approx(float(expected))
    assert np.isfinite(az.psense_summary(idata, "noise_sd")[["prior", "likelihood"]]).all(axis=None)
    if name in ROW_TERM_NAMES:
        assert az.loo(idata).n_data_points == len(FRAME)
        assert_array_equal(bm.compute_loo_pit(idata).isnull(), FRAME.isna())
        return
    with pytest.raises(TypeError, match="no_pointwise_terms"):
        az.loo(idata)
    with pytest.raises(ValueError, match="term for each row"):
        bm.compute_loo_pit(idata)


@parametrize_sampled_fits
def test_replicates_are_new_rows(name):
    idata = get_fit(name).idata_
    for variable, replicates in idata["posterior_predictive"].items():
        observed, replicates = idata["observed_data"][variable].values, replicates.values[0]
        assert_array_equal(np.isnan(replicates[0]), np.isnan(observed))
        # Replicates at the rows' own coordinates would have a slope near 1 on the data.
        centered = observed - np.nanmean(observed, axis=0)
        errors = replicates - np.nanmean(replicates, axis=(0, 1))
        assert abs(np.nanmean(errors * centered) / np.nanmean(centered**2)) < 0.12
        # That model's likelihood has no Y, so nothing fits the variance of its label regression.
        if (name, variable) != ("discriminative", "Y"):
            assert 0.6 < np.nanstd(errors) / np.nanstd(centered) < 1.6


def test_unique_labels_avoid_existing_ones():
    labels = pd.Index(["a", "a", "a#2", "b", "a"])
    assert list(make_labels_unique(labels)) == ["a", "a#3", "a#2", "b", "a#4"]


def test_repeated_labels_match_the_model_and_survive_a_file(tmp_path):
    fit = get_fit("gplvm")
    for dim in ("row", "distinct_row"):
        assert list(fit.model_.coords[dim]) == list(fit.idata_["posterior"].indexes[dim])
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(loaded.idata_, fit.idata_)
    assert list(loaded.feature_names_in_) == list(FRAME.columns)


def test_plots_accept_a_nuts_fit():
    fit = family.fit("dual", FRAME, inference="nuts", chains=2, tune=20, draws=25, cores=1)
    az.plot_ppc_dist(fit.idata_, num_samples=3)
    az.plot_energy(fit.idata_)
    plt.close("all")
    expected = compute_pymc_terms(pm.stats.compute_log_likelihood, fit.idata_, fit.model_)
    assert_allclose(fit.idata_["log_likelihood"]["total"], expected["X"])


def test_total_log_likelihood_uses_lp_only_if_it_is_the_joint_density():
    fit = get_fit("gplvm")
    model, draws, total = fit.model_, fit._fit.draws, fit.idata_["log_likelihood"]["total"].values
    density = LogDensity(model, fit._fit.point, jacobian=True)
    log_joint = np.array([[density(density.to_vector(p))[0] for p in fit._fit.select_draws(50)]])
    log_joint[0, 1] += 1  # This draw is not among those that are checked.
    actual = draw_functions.compute_total_log_likelihood(model, draws, log_joint)
    assert_allclose(actual[0] - total[0], np.arange(50) == 1, atol=1e-8)
    assert_allclose(draw_functions.compute_total_log_likelihood(model, draws, 2 * log_joint), total)


@ignore_pareto_warnings
@pytest.mark.slow
def test_curve_has_row_terms_only_without_weights():
    curve = bm.PrincipalCurve(inference="advi", draws=30, max_iter=3, random_state=0)
    assert 0.4 < bm.compute_loo_pit(curve.fit(VALUES).idata_).mean() < 0.6
    fit = curve.fit(VALUES, sample_weight=1 + np.arange(23) % 2)
    expected = compute_pymc_terms(pm.stats.compute_log_likelihood, fit.idata_, fit.model_)
    assert_allclose(fit.idata_["log_likelihood"]["total"], expected["X"].sum("row"))


def test_replicates_stay_within_budget_with_more_chains_than_it(monkeypatch):
    monkeypatch.setattr(predictive, "_MAX_PREDICTIVE_DRAWS", 5)
    result = get_fit("gplvm")._fit
    draws = {name: v.reshape(25, 2, *v.shape[2:]) for name, v in result.draws.items()}
    replicates = build_tree(replace(result, draws=draws))["posterior_predictive"]
    assert list(replicates["chain"]) == [2, 7, 12, 17, 22]
    assert list(replicates["draw"]) == [1]


@ignore_pareto_warnings
def test_loo_pit_is_uniform_only_for_a_well_specified_model(monkeypatch):
    monkeypatch.setattr(predictive, "_MAX_LOO_PREDICTIVE_ENTRIES", 200 * 750)
    rng = np.random.default_rng(0)
    X = 5 * bm.datasets.make_linear(150, 5, 2, noise=0.5, random_state=0)[0]
    X[rng.random(X.shape) < 0.1] = np.nan
    ppca = bm.PPCA(inference="advi", draws=300, standardize=True, random_state=0)
    idata = ppca.fit(X).idata_
    assert idata["posterior_predictive"].sizes["draw"] == 200
    pit = bm.compute_loo_pit(idata).to_numpy()
    assert kstest(pit, "uniform", nan_policy="omit").pvalue.min() > 0.01
    pit = bm.compute_loo_pit(ppca.fit(X**3).idata_).to_numpy()
    assert kstest(pit, "uniform", nan_policy="omit").pvalue.max() < 0.01


@ignore_pareto_warnings
def test_loo_pit_equals_leaving_the_row_out():
    """The exact answer for a normal mean with a flat prior, and unit noise."""
    rng, X = np.random.default_rng(0), np.array([[0.9, 0], [-0.9, 0.5], [0, -0.9], [0, 0.4]])
    means = rng.normal(X.mean(axis=0), 0.5, (1, 40_000, 1, 2))
    groups = {
        "posterior": {"mu": means[:, :, 0]},
        "log_likelihood": {"X": -np.sum((X - means) ** 2, axis=3) / 2},
        "posterior_predictive": {"X": rng.normal(means + 0 * X)},
        "observed_data": {"X": X},
    }
    terms = groups.pop("log_likelihood")
    idata = az.from_dict(groups, dims={"X": ["row", "feature"]})
    idata["log_likelihood"] = az.dict_to_dataset(terms, dims={"X": ["row"]})
    expected = norm.cdf(X, (X.sum(axis=0) - X) / 3, np.sqrt(4 / 3))
    assert_allclose(bm.compute_loo_pit(idata), expected, atol=0.015)


@pytest.mark.parametrize("estimator", [bm.PPCA, pytest.param(bm.DualPPCA, marks=pytest.mark.slow)])
def test_psense_flags_a_conflicting_prior_but_not_a_weak_one(estimator):
    X = bm.datasets.make_linear(30, 6, 2, noise=0.5, random_state=0)[0]

    def diagnose_prior(median, sigma):
        priors = {"noise_sd": ("LogNormal", {"mu": np.log(median), "sigma": sigma})}
        fit = estimator(inference="advi", draws=500, priors=priors, random_state=0).fit(X)
        return az.psense_summary(fit.idata_, "noise_sd")["diagnosis"].item()

    assert diagnose_prior(0.5, 2.0) == "✓"
    assert diagnose_prior(1.5, 0.1) == "potential prior-data conflict"


def build_relevance_kernel(n_components):
    lengthscale = pm.LogNormal("lengthscale", 0, 1, dims="component")
    pm.Deterministic("relevance", lengthscale**-2, dims="component")
    pm.Deterministic("products", lengthscale[:, None] * lengthscale)
    return pm.gp.cov.ExpQuad(n_components, lengthscale)


@pytest.mark.parametrize("inference", ["map", pytest.param("advi", marks=pytest.mark.slow)])
def test_custom_kernel_deterministics_are_stored_and_saved(inference, tmp_path):
    settings = {"inference": inference, "draws": 4, "max_iter": 3, "random_state": 0}
    bm.GPLVM(kernel=build_relevance_kernel, **settings).fit(VALUES).save(tmp_path / "fit.nc")
    posterior = bm.load(tmp_path / "fit.nc", kernel=build_relevance_kernel).idata_["posterior"]
    xr.testing.assert_allclose(posterior["relevance"], posterior["lengthscale"] ** -2)
    lengthscale = posterior["lengthscale"].to_numpy()
    assert_allclose(posterior["products"], lengthscale[..., None] * lengthscale[..., None, :])


def build_orbit(model, matrices, signed, permuted=()):
    """Return a posterior whose draws are one point of the prior, transformed by `matrices`."""
    variables = model.free_RVs + model.deterministics
    values, arrays = pm.draw(variables, random_seed=0, mode=PYTHON), {}
    for variable, value in zip(variables, values, strict=True):
        if (name := variable.name) in signed or name in permuted:
            arrays[name] = value @ (matrices if name in signed else np.abs(matrices))
        else:
            arrays[name] = np.broadcast_to(value, (*matrices.shape[:2], *value.shape))
    dims = {name: list(dims) for name, dims in model.named_vars_to_dims.items()}
    return az.from_dict(
        {"posterior": arrays, "sample_stats": {"lp": matrices[..., 0, 0]}}, dims=dims
    )


def assert_orbit_collapses(model, idata, aligned):
    for name, values in aligned["posterior"].items():
        assert_allclose(values.std(("chain", "draw")), 0, atol=1e-10, err_msg=name)
    expected, actual = (
        sum_terms(compute_pymc_terms(pm.stats.compute_log_likelihood, tree, model))
        for tree in (idata, aligned)
    )
    assert_allclose(actual, expected)
    xr.testing.assert_identical(aligned["sample_stats"], idata["sample_stats"])


ROTATIONS = ortho_group.rvs(3, 8, random_state=0).reshape(2, 4, 3, 3)


@pytest.mark.parametrize("build", [bm.models.build_ppca, bm.models.build_gplvm])
def test_align_draws_removes_rotations(build):
    model = build(FRAME / 100, 3)
    idata = build_orbit(model, ROTATIONS, ["loadings", "latent", "distinct_latent"])
    original = idata.copy(deep=True)
    assert_orbit_collapses(model, idata, bm.align_draws(idata, model))
    xr.testing.assert_identical(idata, original)


def test_align_draws_permutes_ard_lengthscales_and_never_rotates():
    rng, model = np.random.default_rng(0), bm.models.build_gplvm(VALUES, 3, ard=True)
    matrices = [rng.permutation(np.eye(3)) * rng.choice([-1, 1], 3) for _ in range(8)]
    idata = build_orbit(model, np.reshape(matrices, (2, 4, 3, 3)), ["latent"], ["lengthscale"])
    assert_orbit_collapses(model, idata, bm.align_draws(idata, model))
    rotated = bm.align_draws(build_orbit(model, ROTATIONS, ["latent"]), model)
    assert rotated["posterior"]["latent"].std(("chain", "draw")).mean() > 0.1


def test_align_draws_transforms_a_hand_written_models_variables_together():
    with pm.Model() as model:
        scores, weights = pm.Normal("scores", shape=(23, 3)), pm.Normal("weights", shape=(3, 3))
        slopes = pm.Normal("slopes", shape=3)
        pm.Normal("X", scores @ weights.T, observed=VALUES[:, :3])
        pm.Normal("y", scores @ slopes, observed=VALUES[:, 3])
        idata = build_orbit(model, ROTATIONS, names := ["scores", "weights", "slopes"])
        aligned = bm.align_draws(idata, var_names=names)
    assert_orbit_collapses(model, idata, aligned)
    with pytest.warns(UserWarning, match="no draw was transformed"):
        xr.testing.assert_identical(bm.align_draws(idata, model, "scores"), idata)
    for invalid_names in (None, "X", "slopes"):
        with pytest.raises(ValueError, match="var_names must"):
            bm.align_draws(idata, model, invalid_names)
