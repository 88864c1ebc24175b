"""Data on which the variational bound has poor local optima, or converges slowly."""

import numpy as np
import pytest
from sklearn.datasets import make_s_curve

import bayesmanifold as bm
from bayesmanifold.latent.view_embedding import embed_views


@pytest.mark.parametrize("init", ["auto", "pca"])
def test_few_inducing_points_do_not_collapse_amplitude(init):
    X = bm.datasets.make_manifold(18, 8, lengthscale=4, noise=0.05, random_state=1)[0]
    fit = bm.BayesianGPLVM(2, n_inducing=6, init=init, random_state=0).fit(X)
    assert 0.025 < fit.idata_["posterior"]["noise_sd"].item() < 0.1


@pytest.mark.slow
def test_wide_view_has_only_its_own_components_active():
    rng = np.random.default_rng(4)
    latent = rng.normal(size=(40, 4))
    wide = rng.normal(latent[:, :3] @ rng.normal(size=(3, 4000)), 1.0)
    narrow = rng.normal(latent[:, [0, 3]] @ rng.normal(size=(2, 8)), 0.1)
    active = bm.MultiViewGPLVM(6, random_state=0).fit([wide, narrow]).active_
    assert active.sum(axis=1).tolist() == [3, 2]
    assert active.all(axis=0).sum() == 1


def test_view_embedding_separates_shared_from_private_components():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(200, 3))
    views = [
        rng.normal(latent[:, [0, private]] @ rng.normal(size=(2, width)), noise_sd)
        for private, width, noise_sd in [(1, 1500, 2.0), (2, 8, 0.1)]
    ]
    embedding = embed_views([view - view.mean(axis=0) for view in views], 4)
    assert np.abs(np.corrcoef(latent.T, embedding[:, :3].T).diagonal(3)).min() > 0.95
    assert not embedding[:, 3].any()


@pytest.mark.slow
def test_an_unrolled_start_survives_its_slow_first_iterations():
    """On an S curve, two curved components have a far higher bound than three linear ones."""
    rng = np.random.default_rng(0)
    X = rng.normal(make_s_curve(1000, random_state=0)[0] @ rng.normal(size=(3, 24)), 0.2)
    automatic, unrolled = (bm.BayesianGPLVM(5, init=init).fit(X) for init in ("auto", "isomap"))
    assert automatic.log_likelihood_ > unrolled.log_likelihood_ - 0.01 * X.size
