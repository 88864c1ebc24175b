"""Invariants of each kind of structure: row priors, times, views and back constraints."""

import pickle
from itertools import product

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_rmse

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity

X, TIMES = bm.datasets.make_motion(40, 6, random_state=0)
MISSING_MASK = np.random.default_rng(0).random(X.shape) < 0.15
MISSING_MASK[17] = True
X_MISSING = np.where(MISSING_MASK, np.nan, X)
PRIOR = "Normal", {"mu": np.column_stack([TIMES / 10, 0 * TIMES]), "sigma": [0.3, 1]}
Y = X[:, 0] > np.median(X[:, 0])

KINDS = {
    "row prior": (bm.GPLVM, {"priors": {"latent": PRIOR}}, {}),
    "variational row prior": (bm.BayesianGPLVM, {"priors": {"latent": PRIOR}}, {}),
    "times": (bm.GPLVM, {}, {"times": TIMES, "sequences": np.where(TIMES < 25, "é", "b")}),
    "views": (bm.MultiViewGPLVM, {"view_sizes": (2, 4)}, {}),
    "back": (bm.GPLVM, {"back_constraint": True}, {}),
    "discriminative back": (bm.DiscriminativeGPLVM, {"back_constraint": True, "cv": 2}, {"y": Y}),
    "supervised back": (bm.SupervisedGPLVM, {"back_constraint": "linear", "cv": 2}, {"y": Y}),
}
FAST_OPTIONS = {
    "map": {},
    "advi": {"max_iter": 6, "draws": 8},
    "nuts": {"chains": 1, "tune": 25, "draws": 8},
}
pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


def fit_estimator(kind, data=X_MISSING, **settings):
    model, parameters, fit_arguments = KINDS[kind]
    return model(2, random_state=0, progressbar=False, **parameters, **settings).fit(
        data, **fit_arguments
    )


CASES = [
    *product(["row prior", "times", "views", "back"], ["map"], [None, 15]),
    *product(["row prior", "back"], ["advi"], [None]),
    *product(["row prior", "back"], ["nuts"], [15]),
    *product(["times", "views"], ["advi"], [15]),
    *product(["times", "views"], ["nuts"], [None]),
    ("variational row prior", "map", 15),
    ("variational row prior", "advi", 15),
    ("discriminative back", "map", 15),
    ("discriminative back", "nuts", None),
    ("supervised back", "map", None),
    ("supervised back", "advi", 15),
]


@pytest.mark.parametrize(
    ("kind", "inference", "n_inducing"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case[1] != "map")) for case in CASES],
)
def test_imputation_is_accurate_and_fit_round_trips(kind, inference, n_inducing, tmp_path):
    fit = fit_estimator(kind, inference=inference, n_inducing=n_inducing, **FAST_OPTIONS[inference])
    imputed, sd = fit.impute(X_MISSING, return_std=True)
    assert compute_rmse(imputed[MISSING_MASK], X[MISSING_MASK]) < 0.8 * compute_rmse(
        (X - X.mean(axis=0))[MISSING_MASK], 0
    )
    assert np.mean((np.abs(imputed - X) < 2 * sd)[MISSING_MASK]) > 0.8
    assert fit.idata_["posterior"]["latent"].shape[2:] == (40, 2)

    fit.save(tmp_path / "fit.nc")
    for other in (bm.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        xr.testing.assert_identical(other.idata_, fit.idata_)
        assert_allclose(other.embedding_, fit.embedding_, atol=1e-12)
        assert_allclose(other.transform(X[:3]), fit.transform(X[:3]), atol=1e-9)
    assert_allclose(other.impute(X_MISSING), imputed, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["times", "views", "back"])
def test_jax_density_and_gradient_match_numpy(kind):
    fit = fit_estimator(kind, max_iter=2)
    point = fit._fit.point
    numpy_density, jax_density = (
        LogDensity(fit.model_, point, jacobian=True, backend=b) for b in ("numpy", "jax")
    )
    vector = numpy_density.to_vector(point) + 0.01
    for actual, expected in zip(jax_density(vector), numpy_density(vector), strict=True):
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["times", "views", "back"])
def test_blockwise_whitening_matches_dense_whitening(kind, monkeypatch):
    dense = fit_estimator(kind, inference="advi", max_iter=10, draws=100)
    monkeypatch.setattr("bayesmanifold.models.gp_curvature._MAX_DENSE_SIZE", 0)
    by_blocks = fit_estimator(kind, inference="advi", max_iter=25, draws=100)
    assert_allclose(by_blocks.noise_variance_, dense.noise_variance_, rtol=0.6)


@pytest.mark.parametrize("kind", ["times", "views", "back"])
def test_history_ends_at_embedding_and_plots_render(kind):
    import matplotlib.pyplot as plt

    fit = fit_estimator(kind, keep_history=True, max_iter=5)
    assert_array_equal(fit.idata_["history"]["latent"][-1], fit.embedding_)
    assert len(bm.plot_latent(fit).lines) == (kind == "times")
    assert bm.plot_surface(fit).collections
    plt.close("all")
