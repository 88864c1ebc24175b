"""Multiple views that share one latent space."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_column_log_likelihood, compute_rmse, rbf
from scipy.stats import spearmanr
from sklearn.cross_decomposition import CCA

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.data import read_training_dataset
from bayesmanifold.data.views import open_training_views

(A, B), TRUTH = bm.datasets.make_views(200, (8, 6), random_state=0)
FAST_OPTIONS = {"n_components": 3, "n_inducing": 10, "max_iter": 10}
pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


@pytest.fixture(scope="module")
def fit():
    """A quarter of the rows lack each view."""
    rows = np.arange(160)[:, None]
    views = [np.where(rows < 30, np.nan, A[:160]), np.where(rows > 130, np.nan, 100 * B[:160])]
    return bm.MultiViewGPLVM(5, n_inducing=30).fit(views)


def test_log_likelihood_sums_over_views_and_gradient_matches_finite_differences():
    dataset = read_training_dataset(open_training_views([A[:20], B[:20]]))
    model_specification = bm.MultiViewGPLVM(3, inference="nuts")._build_model(dataset)
    point = {"latent": TRUTH[:20], "lengthscale": np.array([[1, 2, 3], [3, 1, 2.0]])}
    point |= {"amplitude": np.array([1.0, 2]), "noise_sd": np.array([0.1, 0.3])}
    expected = 0
    for view, view_data in enumerate((A[:20], B[:20])):
        covariance = rbf(
            TRUTH[:20], TRUTH[:20], *(point[n][view] for n in ("amplitude", "lengthscale"))
        )
        covariance += point["noise_sd"][view] ** 2 * np.eye(20)
        covariance += 25 * view_data.var(axis=0).mean()  # the prior of a column's mean
        expected += compute_column_log_likelihood(view_data - view_data.mean(axis=0), covariance)
    assert model_specification.compute_log_likelihood(point) == pytest.approx(expected)
    model = bm.models.build_multiview_gplvm([A[:20], B[:20]], 3)
    density, numerical_gradient = LogDensity(model, point, jacobian=False), []
    vector = density.to_vector(point)
    for index in (0, 61, 69):
        perturbation = 1e-6 * np.eye(len(vector))[index]
        numerical_gradient.append(
            (density(vector + perturbation)[0] - density(vector - perturbation)[0]) / 2e-6
        )
    assert_allclose(density(vector)[1][[0, 61, 69]], numerical_gradient, rtol=1e-4, atol=1e-4)


def test_fit_recovers_shared_and_private_components(fit):
    roles = {(True, True): 0, (True, False): 1, (False, True): 2}
    components = {
        roles[tuple(is_active)]: q for q, is_active in enumerate(fit.active_.T) if is_active.any()
    }
    assert fit.active_.sum() == 4
    for truth, component in components.items():
        assert abs(spearmanr(fit.embedding_[30:130, component], TRUTH[30:130, truth])[0]) > 0.9
    assert_allclose(fit.noise_variance_, [0.01, 100], rtol=0.3)
    assert [text.get_text() for text in bm.plot_relevance(fit).get_legend().texts] == ["0", "1"]
    plt.close("all")


def test_impute_predicts_missing_view_better_than_cca(fit):
    (observed_view, mean), (_, sd) = fit.impute([A[160:], None], return_std=True)
    linear = CCA(2).fit(A[:160], 100 * B[:160]).predict(A[160:])
    assert_array_equal(observed_view, A[160:])
    assert compute_rmse(mean, 100 * B[160:]) < compute_rmse(linear, 100 * B[160:])
    assert 0.8 < np.mean(np.abs(mean - 100 * B[160:]) < 1.645 * sd) < 0.98
    assert [view.shape for view in fit.sample(3)] == [(3, 8), (3, 6)]


def test_concatenated_rescaled_views_give_same_embedding():
    baseline = bm.MultiViewGPLVM(**FAST_OPTIONS).fit([A[:40], B[:40]])
    joined = bm.MultiViewGPLVM(view_sizes=(8, 6), **FAST_OPTIONS).fit(
        np.hstack([1e-6 * A, B + 50])[:40]
    )
    assert_allclose(joined.embedding_, baseline.embedding_, atol=1e-7)


def test_dataframe_views_are_aligned_by_row_label(tmp_path):
    first = pd.DataFrame(A[:40], [f"r{i}" for i in range(40)], list("abcdefgh"))
    second = pd.DataFrame(B[5:45], [f"r{i}" for i in range(5, 45)], list("abcüvw"))
    bm.MultiViewGPLVM(**FAST_OPTIONS).fit({"a/b": first, "$": second[::-1]}).save(
        tmp_path / "fit.nc"
    )
    fit = bm.load(tmp_path / "fit.nc")
    assert fit.views_ == ["a/b", "$"]
    assert_array_equal(fit.idata_["observed_data"]["X"].sel(row="r7"), [*A[7], *B[7]])
    imputed = fit.impute({"$": second})["a/b"]
    assert imputed.index.equals(second.index)
    assert imputed.columns.equals(first.columns)
    assert fit.inverse_transform(np.zeros((1, 3)))["$"].shape == (1, 6)
    with pytest.raises(ValueError, match="no view 'c'"):
        fit.transform({"c": first})
    with pytest.raises(ValueError, match="where the fit had"):
        fit.transform({"$": second.iloc[:, ::-1]})


def test_compare_accepts_views(fit):
    joined = bm.PPCA(3).fit(np.hstack([A, 100 * B])[:160])
    ranks = bm.compare({"views": fit, "linear": joined}, [A[160:], 100 * B[160:]])
    assert ranks.index[0] == "views"


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ([A, B[:9]], r"\[200, 9\] rows"),
        ([A], "two or more views"),
        ([A, None], "View 1 is None"),
        ({"a": A, "b": np.ones((200, 2))}, "In view 'b'.*identical"),
        ([pd.DataFrame(A), pd.DataFrame(B, range(500, 700))], "share no label"),
    ],
)
def test_fit_rejects_invalid_views(views, message):
    with pytest.raises(ValueError, match=message):
        bm.MultiViewGPLVM().fit(views)
