"""Principal curves and surfaces."""

import pickle

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_numerical_gradient, compute_rmse
from scipy.interpolate import make_smoothing_spline
from scipy.optimize import brentq
from scipy.spatial import KDTree, procrustes
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, rankdata, spearmanr

import bayesmanifold as bm
from bayesmanifold.curves.grid import Grid
from bayesmanifold.curves.polyline import Polyline
from bayesmanifold.curves.quadrature import MixtureQuadrature
from bayesmanifold.curves.smoothers import fit_spline_path
from bayesmanifold.datasets import make_circle, make_quintic, make_saddle, make_spiral

ESTIMATOR_CLASSES = [bm.PrincipalCurve, bm.PrincipalSurface]
# From R's princurve, with its defaults.
PRINCURVE_D2 = 1.67285


def compute_rank_correlation(latent, truth):
    return abs(spearmanr(latent, truth)[0])


def evaluate_helix(parameter):
    return np.column_stack(
        [np.cos(parameter), np.sin(parameter), parameter / 3, np.sin(2 * parameter) / 2]
    )


def simulate_helix(row_count, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    parameter = rng.uniform(0, 7, row_count)
    return rng.normal(evaluate_helix(parameter), noise), parameter


def make_standard_quintic():
    rng = np.random.RandomState(0)
    return np.column_stack([x := rng.uniform(-1, 1, 100), x**5 + 0.15 * rng.randn(100)])


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_projection_matches_dense_search(closed, seed):
    rng = np.random.default_rng(seed)
    polyline = Polyline(rng.normal(size=(12, 3)).cumsum(axis=0), closed)
    rows = polyline.evaluate_points(rng.uniform(0, polyline.length, (300, 1)))
    rows += rng.normal(size=(300, 3))
    latent, squares = polyline.project_rows(rows)
    dense_points = polyline.evaluate_points(np.linspace(0, polyline.length, 200_000)[:, None])
    nearest = KDTree(dense_points).query(rows)[0]
    inside = (latent[:, 0] >= 0) & (latent[:, 0] <= polyline.length)
    assert_allclose(squares[inside], nearest[inside] ** 2, atol=5e-4)
    residuals = polyline.evaluate_points(latent) - rows
    assert_allclose(np.sum(residuals**2, axis=1), squares, atol=1e-9)


def test_projection_tie_selects_largest_arc_length():
    polyline = Polyline(np.array([[0.0, 0], [2, 0], [2, 2], [0, 2]]))
    assert polyline.project_rows(np.array([[0.5, 1]]))[0] == pytest.approx(5.5)


def test_smoothing_spline_matches_scipy():
    grid = Grid.from_bounds(np.zeros(1), np.ones(1), 37)
    x, rng = grid.nodes[:, 0], np.random.default_rng(0)
    weights, y = rng.uniform(1, 3, len(x)), rng.normal(np.sin(7 * x), 0.3)
    path = fit_spline_path(grid, weights[:, None], (weights * y)[:, None])
    actual = path.evaluate_fit(np.interp(7, path.df, range(len(path.df))))[:, 0]

    def fit_scipy_spline(values, log_lambda):
        return make_smoothing_spline(x, values, weights, np.exp(log_lambda))(x)

    log_lambda = brentq(lambda value: np.trace(fit_scipy_spline(np.eye(len(x)), value)) - 7, -12, 0)
    assert_allclose(actual, fit_scipy_spline(y, log_lambda), atol=2e-3)


@pytest.mark.parametrize("rank", [1, 2])
def test_quadrature_density_and_gradients_match_scipy(rank):
    rng = np.random.default_rng(0)
    centers, tangents = rng.normal(size=(5, 3)), rng.normal(size=(rank, 5, 3)) / 3
    values, weights = rng.normal(size=(6, 3)), rng.random(6)
    probabilities = rng.dirichlet(np.ones(5))
    values[0, 1] = values[3, :2] = np.nan

    def compute_log_likelihood(centers, noise_sd):
        covariances = np.einsum("qbi,qbj->bij", tangents, tangents) + noise_sd**2 * np.eye(3)
        log_densities = [
            [
                multivariate_normal.logpdf(
                    row[observed], center[observed], covariance[np.ix_(observed, observed)]
                )
                for center, covariance in zip(centers, covariances, strict=True)
            ]
            for row, observed in zip(values, ~np.isnan(values), strict=True)
        ]
        return weights @ logsumexp(log_densities, axis=1, b=probabilities)

    quadrature = MixtureQuadrature(centers, tangents, np.log(probabilities), 0.7)
    value, center_gradient, noise_gradient = quadrature.compute_value_and_gradients(values, weights)
    assert value == pytest.approx(compute_log_likelihood(centers, 0.7))
    expected = compute_numerical_gradient(
        lambda points: compute_log_likelihood(points, 0.7), centers
    )
    assert_allclose(center_gradient, expected, atol=1e-6)
    expected = compute_numerical_gradient(
        lambda noise_sd: compute_log_likelihood(centers, noise_sd), 0.7
    )
    assert noise_gradient == pytest.approx(expected)


def test_quintic_d2_matches_princurve():
    X = make_standard_quintic()
    classic = bm.PrincipalCurve(init="pca", df=5).fit(X)
    assert classic.d2_history_[0] == pytest.approx(np.linalg.svdvals(X - X.mean(axis=0))[1] ** 2)
    assert classic.d2_ == pytest.approx(PRINCURVE_D2, rel=0.01)
    assert 1.3 < bm.PrincipalCurve().fit(X).d2_ < 1.71


@pytest.mark.parametrize("row_count", [100, 2000])
def test_noisy_quintic_is_not_overfitted(row_count):
    fit = bm.PrincipalCurve().fit(make_quintic(row_count, random_state=1)[0])
    assert fit.length_ < 4.5
    assert compute_rmse(fit.curve_[20:-20, 1], fit.curve_[20:-20, 0] ** 5) < 0.1


@pytest.mark.parametrize("smoother", ["spline", "loess"])
@pytest.mark.parametrize(("row_count", "noise"), [(100, 0), (300, 0.02)])
def test_spiral_ordering_is_recovered(smoother, row_count, noise):
    X, angle = make_spiral(row_count, noise=noise, random_state=0)
    latent = bm.PrincipalCurve(smoother=smoother).fit_transform(X)
    assert compute_rank_correlation(latent, angle) > 0.99


@pytest.mark.parametrize("smoother", ["spline", "loess"])
def test_closed_curve_recovers_length_and_ordering(smoother):
    X, angle = make_circle(random_state=0)
    fit = bm.PrincipalCurve(closed=True, origin=[0, 2], smoother=smoother).fit(X)
    assert fit.length_ == pytest.approx(2 * np.pi, rel=0.01)
    assert_allclose(fit.inverse_transform([[0], [fit.length_]]), [[0, 1], [0, 1]], atol=0.05)
    actual, truth = (2j * np.pi * rankdata(v) / 100 for v in (fit.embedding_, angle))
    assert max(abs(np.exp(actual + sign * truth).mean()) for sign in (1, -1)) > 0.99


def test_transform_returns_arc_length_from_origin_and_extrapolates():
    X = simulate_helix(400, noise=0.02)[0]
    fit = bm.PrincipalCurve(origin=evaluate_helix(np.array([7.0]))[0]).fit(X)
    dense_points = evaluate_helix(np.linspace(7, 0, 5000))
    arcs = np.linalg.norm(np.diff(dense_points, axis=0), axis=1).cumsum()
    assert_allclose(fit.transform(dense_points[1:])[:, 0], arcs, atol=0.15)
    outside = np.array([[-2], [-1], [fit.length_ + 0.5], [fit.length_ + 1]]) / [[4], [4], [1], [1]]
    assert_allclose(fit.transform(fit.inverse_transform(outside)), outside)


def test_surface_recovers_saddle_and_swiss_roll():
    X, truth = make_saddle(400, random_state=0)
    fit = bm.PrincipalSurface().fit(X)
    assert procrustes(truth, fit.embedding_)[2] < 0.05
    assert len(fit.outliers_) == 0
    x, y, z = fit.inverse_transform(fit.embedding_).T
    assert compute_rmse(z, x**2 - y**2) < 0.04
    X, truth = bm.datasets.make_swiss_roll(800, noise=0.02, random_state=0)
    latent = bm.PrincipalSurface().fit_transform(X)
    assert compute_rank_correlation(latent[:, 0], truth[:, 0]) > 0.99


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_sample_weight_is_equivalent_to_repeated_rows(estimator_class):
    X = simulate_helix(80)[0]
    counts = np.random.default_rng(0).integers(0, 4, 80)
    weighted = estimator_class().fit(X, sample_weight=counts)
    repeated = estimator_class().fit(X.repeat(counts, axis=0))
    assert_allclose(weighted.transform(X), repeated.transform(X), atol=1e-6)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fit_is_invariant_to_units_and_permutations(estimator_class, scale):
    X, rows = make_saddle(120, random_state=0)[0], np.random.default_rng(0).permutation(120)
    fit, other = estimator_class().fit(X), estimator_class().fit((X[rows, ::-1] + 1000) * scale)
    assert other.n_iter_ == fit.n_iter_
    assert_allclose(other.embedding_ / scale, fit.embedding_[rows], atol=1e-4)


@pytest.mark.parametrize("missing_fraction", [0.1, 0.3])
def test_missing_values_keep_ordering_and_interval_coverage(missing_fraction):
    X, parameter = simulate_helix(500)
    is_masked = np.random.default_rng(0).random(X.shape) < missing_fraction
    fit = bm.PrincipalCurve().fit(X_missing := np.where(is_masked, np.nan, X))
    assert compute_rank_correlation(fit.transform(X), parameter) > 0.99
    rows = is_masked.sum(axis=1) < 2
    assert compute_rank_correlation(fit.embedding_[rows], parameter[rows]) > 0.9
    imputed, sd = fit.impute(X_missing, return_std=True)
    assert 0.85 < np.mean((np.abs(imputed - X) < 1.645 * sd)[is_masked]) < 0.96


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_predictions_agree_on_subsets_and_after_serialization(estimator_class, X_missing, tmp_path):
    frame = pd.DataFrame(X_missing, columns=list("abcdeé"))
    fit = estimator_class(keep_history=True).fit(frame, sample_weight=np.arange(1, 51))
    expected = fit.transform(frame, return_std=True)
    assert_allclose(
        fit.transform(frame[7:9], return_std=True), np.array(expected)[:, 7:9], atol=1e-9
    )
    fit.save(tmp_path / "fit.nc")
    for copy in (pickle.loads(pickle.dumps(fit)), bm.load(tmp_path / "fit.nc")):
        assert_array_equal(copy.transform(frame, return_std=True), expected)
        assert copy.score(frame) == fit.score(frame)
        xr.testing.assert_identical(copy.idata_, fit.idata_)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize(
    "X",
    [
        np.outer(np.arange(20), [1, 2, 3]),
        np.column_stack([simulate_helix(30)[0], np.ones(30)]),
        np.random.default_rng(0).normal(size=(8, 300)),
        np.tile(np.eye(3), (5, 1)),
        np.random.default_rng(0).integers(0, 2, (60, 4)),
        np.vstack([simulate_helix(60)[0], [[50, 50, 50, 50]]]),
    ],
    ids=["line", "constant", "wide", "three rows", "binary", "outlier"],
)
def test_degenerate_data_gives_finite_predictions(estimator_class, X):
    fit = estimator_class().fit(X)
    predictions = [*fit.transform(X, return_std=True), fit.score_samples(X), fit.sample(3)]
    assert all(np.isfinite(prediction).all() for prediction in predictions)
    assert fit.d2_ <= np.sum((X - X.mean(axis=0)) ** 2)


@pytest.mark.parametrize("inference", ["map", "advi", pytest.param("nuts", marks=pytest.mark.slow)])
def test_intervals_cover_curve_and_latent_coordinates(inference, tmp_path):
    X, parameter = simulate_helix(150)
    fit = bm.PrincipalCurve(inference=inference, random_state=0).fit(X)
    truth = evaluate_helix(np.linspace(0.2, 6.8, 200))
    mean, sd = fit.inverse_transform(fit.transform(truth), return_std=True)
    assert 0.78 < np.mean(np.abs(mean - truth) < 1.645 * sd) < 0.99
    latent, sd = fit.transform(X, return_std=True)
    errors = np.abs(latent - fit.transform(evaluate_helix(parameter)))
    assert 0.82 < np.mean(errors < 1.645 * sd) < 0.97
    assert np.sqrt(fit.noise_variance_) == pytest.approx(0.1, rel=0.1)
    if inference == "nuts":
        draws = fit.idata_["posterior"]["latent"]
        assert_allclose(draws.mean(("chain", "draw")), latent, atol=0.25)
        assert az.rhat(fit.idata_, var_names=["latent"])["latent"].max() < 1.05
    fit.save(tmp_path / "fit.nc")
    assert_array_equal(bm.load(tmp_path / "fit.nc").transform(X), latent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "X"),
    [
        (bm.PrincipalSurface(), make_saddle(150, random_state=0)[0]),
        (bm.PrincipalCurve(closed=True, df=5), make_circle(noise=0.05, random_state=0)[0]),
    ],
)
def test_surface_and_closed_curve_posteriors_recover_noise_sd(estimator, X):
    fit = estimator.set_params(inference="advi", random_state=0).fit(X)
    assert np.sqrt(fit.noise_variance_) == pytest.approx(0.05, rel=0.25)
    assert compute_rmse(fit.inverse_transform(fit.embedding_), X) < 0.05


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"df": 1}, "df"),
        ({"smoother": "kernel"}, "smoother must be"),
        ({"init": "isomap"}, "init must be"),
        ({"init": np.ones(100)}, "no constant column"),
        ({"origin": [1, 2, 3]}, "origin must be"),
        ({"priors": {"noise_sd": ("HalfNormal", {})}}, "no priors"),
    ],
)
def test_fit_rejects_invalid_parameters(settings, message):
    with pytest.raises(ValueError, match=message):
        bm.PrincipalCurve(**settings).fit(make_standard_quintic())


@pytest.mark.parametrize("row_count", [300, 3000])
def test_outliers_are_excluded(row_count):
    X, angle = make_spiral(row_count, random_state=3)
    fit = bm.PrincipalCurve().fit(np.vstack([[[3, 1], [-40, 9], [0, -2]], X]))
    assert fit.outliers_.tolist() == [0, 1, 2]
    assert compute_rank_correlation(fit.transform(X), angle) > 0.99
    assert bm.PrincipalCurve().fit(X).outliers_.size == 0


@pytest.mark.parametrize("make_dataset", [bm.datasets.make_quintic, make_circle, make_spiral])
def test_uncontaminated_data_has_no_outliers(make_dataset):
    for seed in range(5):
        assert len(bm.PrincipalCurve().fit(make_dataset(200, random_state=seed)[0]).outliers_) == 0
