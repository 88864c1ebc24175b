import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import bayesmanifold as bm

SPECIAL_LABELS = ["$\\bad{$", "_hidden", "cost in $ and $"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_plot_latent_groups_rows_by_class_with_literal_labels(fit):
    labels = np.resize([*SPECIAL_LABELS, None], 50)
    ax = bm.plot_latent(fit, labels)
    ax.figure.canvas.draw()
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == [*sorted(SPECIAL_LABELS), "missing"]
    assert_allclose(ax.collections[0].get_offsets(), fit.embedding_[labels == names[0]])


def test_plot_latent_maps_values_to_colors_and_shades_uncertainty(fit, X_complete):
    ax = bm.plot_latent(fit, pd.Series(X_complete[:, 0], name=SPECIAL_LABELS[0]))
    ax.figure.canvas.draw()
    markers, shading = ax.collections
    assert_allclose(markers.get_array(), X_complete[:, 0])
    assert shading.get_array()[0, 0] > shading.get_array()[25, 25] > 0


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_surface_and_latent_plots_accept_any_component_count(estimator, X_complete, n_components):
    frame = pd.DataFrame(X_complete, columns=[*SPECIAL_LABELS, "d", "e", "f"])
    fit = estimator(n_components).fit(frame)
    ax = bm.plot_surface(fit, X_complete[:, 0])
    ax.figure.canvas.draw()
    assert ax.get_zlabel() == SPECIAL_LABELS[2]
    assert len(bm.plot_latent(fit).collections[0].get_offsets()) == 50


@pytest.mark.parametrize("estimator", [bm.PPCA, bm.DualPPCA])
def test_plot_loadings_shows_components_and_feature_labels(estimator, X_complete):
    fit = estimator().fit(pd.DataFrame(X_complete[:, :3], columns=SPECIAL_LABELS))
    ax = bm.plot_loadings(fit)
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == SPECIAL_LABELS
    assert_allclose(ax.lines[1].get_xdata(), fit.components_[1])


def test_history_plot_and_animation_show_every_iteration(estimator, X_missing, tmp_path):
    fit = estimator(keep_history=True).fit(X_missing)
    assert len(bm.plot_history(fit).lines[0].get_ydata()) == fit.n_iter_ + 1
    ax = plt.figure(figsize=(2, 2)).add_subplot()
    bm.animate_history(fit, ax=ax).save(tmp_path / "history.gif", writer="pillow", dpi=30)
    assert_allclose(ax.collections[0].get_offsets(), fit.embedding_)


def test_plots_reject_unsupported_fits_and_arguments(X_complete):
    fit = bm.GPLVM().fit(X_complete)
    with pytest.raises(ValueError, match="keep_history"):
        bm.animate_history(fit)
    with pytest.raises(ValueError, match="no loadings"):
        bm.plot_loadings(fit)
    with pytest.raises(ValueError, match="each of the 50 rows"):
        bm.plot_latent(fit, [1, 2])


def test_classifier_plots_match_fitted_attributes():
    digits = load_digits(n_class=3)
    images, names = digits.images[:45], np.array(SPECIAL_LABELS)[digits.target[:45]]
    fit = bm.MultiKernelGPLVM(cv=2).fit(images, names)
    legend = bm.plot_latent(fit).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == sorted(SPECIAL_LABELS)
    widths = [bar.get_width() for bar in bm.plot_kernel_weights(fit).patches]
    assert_allclose(widths, fit.idata_["posterior"]["amplitude"][0, 0])
    panels = bm.plot_projections(fit, 2)
    assert_allclose(panels[2, 1].images[0].get_array(), fit.projections_[2][1])
    corrupted_labels = np.where(np.arange(45) < 9, "other", names)
    accuracy = bm.plot_reliability(fit, images, corrupted_labels).lines[0].get_ydata()[-1]
    assert accuracy == pytest.approx(0.8, 0.1)
    assert bm.plot_reliability(fit).lines[0].get_ydata()[-1] > 0.9


def test_plot_projections_labels_data_matrix_features(X_complete):
    frame = pd.DataFrame(X_complete[:, :3], columns=SPECIAL_LABELS)
    fit = bm.LatentLinearGPLVM(cv=None).fit(frame, X_complete[:, 3] > 0)
    ax = bm.plot_projections(fit)[0, 0]
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == SPECIAL_LABELS


@pytest.mark.parametrize("feature_count", [2, 3, 6])
def test_curve_plots_match_fitted_attributes(X_missing, feature_count, tmp_path):
    frame = pd.DataFrame(X_missing, columns=[*SPECIAL_LABELS, "d", "e", "f"]).iloc[
        :, :feature_count
    ]
    fit = bm.PrincipalCurve(keep_history=True).fit(frame)
    ax = bm.plot_curve(fit)
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == (SPECIAL_LABELS[0] if feature_count < 4 else "principal axis 0")
    curve = bm.plot_curve(fit, features=SPECIAL_LABELS[:2]).lines[-1].get_xydata()
    assert_allclose(curve[[0, -1]], fit.curve_[[0, -1], :2])
    panels = bm.plot_features(fit)
    panels[0].figure.canvas.draw()
    assert [panel.get_ylabel() for panel in panels] == list(frame)
    assert_allclose(bm.plot_history(fit).lines[0].get_ydata(), fit.d2_history_)
    bm.animate_history(fit).save(tmp_path / "history.gif", writer="pillow", dpi=15)
