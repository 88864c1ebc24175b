"""The classifiers whose latent coordinates are a parametric projection of the rows."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import (
    PYTHON,
    compute_column_log_likelihood,
    compute_numerical_gradient,
    get_point_estimate,
    rbf,
)
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.latent.pooling import Pooling

DIGITS = load_digits(n_class=4)
IMAGES, LABELS = DIGITS.images[:60], DIGITS.target[:60]
NEW_IMAGES, NEW_LABELS = DIGITS.images[60:300], DIGITS.target[60:300]


def pool_images(images, window_size, reduce=np.mean):
    starts = [range(0, size, window_size) for size in images.shape[1:3]]
    pooled_windows = [
        [
            reduce(images[:, i : i + window_size, j : j + window_size], axis=(1, 2))
            for j in starts[1]
        ]
        for i in starts[0]
    ]
    return np.moveaxis(np.array(pooled_windows), 2, 0).reshape(len(images), -1)


@pytest.mark.parametrize("shape", [(8, 8), (7, 5), (5, 6, 3)])
@pytest.mark.parametrize(("kind", "reduce"), [("mean", np.mean), ("max", np.max)])
def test_pooling_matches_a_loop_over_windows(shape, kind, reduce):
    images, scales = np.random.default_rng(0).normal(size=(4, *shape)), (1, 2, 3, 9)
    for window_size, actual in zip(
        scales, Pooling(shape, scales, kind)(images.reshape(4, -1)), strict=True
    ):
        assert_allclose(actual, pool_images(images, window_size, reduce))


@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_unregularized_objective_and_predictions_match_direct_formulas():
    flat = {"projection": ("Flat", {}), "bias": ("Flat", {}), "noise_sd": ("HalfFlat", {})}
    unregularized = {"center_labels": False, "input_rank": None, "block_size": None, "priors": flat}
    layers = {"scales": (1, 3), "pooling": "max", "activation": "tanh", "kernel": "rbf+rbf"}
    fit = bm.MultiKernelGPLVM(3, cv=None, max_iter=5, **unregularized, **layers).fit(IMAGES, LABELS)
    point, signs = get_point_estimate(fit), 2 * np.eye(4)[LABELS] - 1

    def compute_latent(images):
        layers = zip((1, 3), fit.projections_, fit.biases_, strict=True)
        return sum(
            np.tanh(pool_images(images, s, np.max) @ p.reshape(3, -1).T + b) for s, p, b in layers
        )

    def compute_covariance(left):
        terms = zip(point["amplitude"], point["lengthscale"], strict=True)
        return sum(rbf(compute_latent(left), compute_latent(IMAGES), *term) for term in terms)

    covariance = compute_covariance(IMAGES) + fit.noise_variance_ * np.eye(60)
    objective = compute_column_log_likelihood(signs, covariance)
    assert fit.log_likelihood_ == pytest.approx(objective)
    density = LogDensity(fit.model_, point, jacobian=False)
    assert density(density.to_vector(point))[0] == pytest.approx(objective)
    assert float(fit.idata_["history"]["objective"][-1]) == pytest.approx(objective)
    assert_allclose(fit.transform(NEW_IMAGES), compute_latent(NEW_IMAGES), atol=1e-9)
    cross_covariance = compute_covariance(NEW_IMAGES)
    weights = np.linalg.solve(covariance, cross_covariance.T).T
    mean, sd = fit.decision_function(NEW_IMAGES, return_std=True)
    assert_allclose(mean, weights @ signs, atol=1e-7)
    assert_allclose(
        sd[:, 0] ** 2, covariance[0, 0] - np.vecdot(weights, cross_covariance), atol=1e-7
    )


@pytest.mark.parametrize("activation", ["identity", "tanh", "sigmoid", "relu"])
def test_blockwise_gradient_matches_finite_differences(activation):
    settings = {"scales": (2, 4), "input_rank": 3, "block_size": 25, "cv": None}
    fit = bm.MultiKernelGPLVM(2, activation=activation, **settings).fit(IMAGES, LABELS)
    density = LogDensity(fit.model_, get_point_estimate(fit), jacobian=True)
    vector = density.to_vector(get_point_estimate(fit)) + 0.01
    numerical_gradient = compute_numerical_gradient(lambda position: density(position)[0], vector)
    assert_allclose(density(vector)[1], numerical_gradient, rtol=1e-4, atol=1e-3)
    assert_allclose(fit.transform(IMAGES), fit.embedding_, atol=1e-9)


def test_block_likelihood_is_sum_of_independent_gps():
    rng = np.random.default_rng(0)
    latent, data = rng.normal(size=(2, 9, 2))
    blocks = [np.array([0, 3, 4, 8]), np.array([1, 2, 5, 6, 7])]
    arguments = {"latent": latent, "noise_sd": 0.3, "observed": data, "mean": np.zeros(2)}
    covariance = rbf(latent, latent, 1.0, 2.0) + 0.09 * np.eye(9)
    expected = sum(compute_column_log_likelihood(data[b], covariance[np.ix_(b, b)]) for b in blocks)
    for kernel in ({"amplitude": 1.0, "lengthscale": 2.0}, {"kernel": pm.gp.cov.ExpQuad(2, 2.0)}):
        with pm.Model() as model:
            bm.models.gp_likelihood("Y", blocks=blocks, **arguments, **kernel)
        assert model.compile_logp(mode=PYTHON)({}) == pytest.approx(expected)


def test_latent_linear_equals_single_scale_rbf_model():
    special = bm.MultiKernelGPLVM(scales=(1,), kernel="rbf", cv=2).fit(IMAGES, LABELS)
    linear = bm.LatentLinearGPLVM(cv=2).fit(IMAGES.reshape(60, -1), LABELS)
    assert_array_equal(linear.predict_proba(NEW_IMAGES), special.predict_proba(NEW_IMAGES))
    true_class_probabilities = linear.predict_proba(NEW_IMAGES)[np.eye(4, dtype=bool)[NEW_LABELS]]
    assert -np.log(true_class_probabilities).mean() < np.log(4) / 3


def test_probabilities_agree_across_image_formats(tmp_path):
    def predict_probabilities(convert, **settings):
        fit = bm.MultiKernelGPLVM(cv=2, input_rank=20, **settings).fit(convert(IMAGES), LABELS)
        fit.save(tmp_path / "fit.nc")
        return bm.load(tmp_path / "fit.nc").predict_proba(convert(NEW_IMAGES))

    expected = predict_probabilities(lambda images: images)
    assert np.mean(expected.argmax(axis=1) == NEW_LABELS) > 0.9
    assert_allclose(
        predict_probabilities(lambda images: images.reshape(-1, 64), image_shape=(8, 8)), expected
    )
    assert_allclose(predict_probabilities(lambda images: list(images.astype(np.uint8))), expected)
    assert_allclose(
        predict_probabilities(lambda images: np.stack([images] * 3, axis=3)), expected, atol=1e-6
    )


def test_projection_learns_low_variance_discriminative_direction():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 8)) * [1, 3, 3, 3, 3, 3, 3, 3]
    fit = bm.LatentLinearGPLVM(2).fit(X[:150], X[:150, 0] > 0)
    assert fit.flexibility_ > 1
    assert fit.score(X[150:], X[150:, 0] > 0) > 0.93


def test_grid_search_over_n_kernels_works_in_pipeline():
    steps = make_pipeline(MinMaxScaler(), bm.MultiKernelGPLVM(image_shape=(8, 8), cv=None))
    search = GridSearchCV(steps, {"multikernelgplvm__n_kernels": [1, 3]}, cv=2, refit=lambda _: 1)
    best = search.fit(IMAGES.reshape(60, -1), LABELS).best_estimator_[-1]
    assert list(best.idata_["posterior"]["kernel"]) == ["matern32_0", "rbf", "matern32_2"]
    assert search.cv_results_["mean_test_score"].min() > 0.85


@pytest.mark.slow
def test_nuts_fixes_large_projection_without_underestimating_variance(tmp_path):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 40)), np.arange(60) % 2
    overfitted = bm.LatentLinearGPLVM(flexibility=15, cv=None).fit(X, y)
    fit = bm.LatentLinearGPLVM(flexibility=15, inference="nuts", random_state=0).fit(X, y)
    draws = fit.idata_["posterior"]
    assert overfitted.noise_variance_ < 0.1
    assert np.median(draws["noise_sd"] ** 2 + draws["amplitude"] ** 2) > 0.8
    assert "projection" not in draws
    assert "conditional on the coordinates of 60 rows" in str(fit.diagnose())
    fit.save(tmp_path / "fit.nc")
    assert_array_equal(bm.load(tmp_path / "fit.nc").predict_proba(X), fit.predict_proba(X))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_shape": (4, 16)}, r"image_shape is \(4, 16\), but X has images"),
        ({"scales": (2, 2)}, "distinct window sizes"),
        ({"pooling": "median"}, "pooling must be"),
        ({"activation": "swish"}, "activation must be"),
        ({"n_kernels": 0}, "n_kernels"),
        ({"n_components": 61}, "too many"),
        ({"inference": "nuts", "cv": None}, "needs held-out rows"),
    ],
)
def test_fit_rejects_invalid_parameters(settings, message):
    with pytest.raises(ValueError, match=message):
        bm.MultiKernelGPLVM(**settings).fit(IMAGES, LABELS)


def test_predict_rejects_different_image_shape():
    fit = bm.MultiKernelGPLVM(cv=None).fit(IMAGES[:, :, :6], LABELS)
    with pytest.raises(ValueError, match=r"shape \(6, 8\), but the fit had \(8, 6\)"):
        fit.predict(IMAGES[:, :6])
