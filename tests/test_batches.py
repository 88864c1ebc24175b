"""Minibatch and out-of-core fits on memory-mapped and Dask arrays."""

import os
import signal
import threading
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_rmse
from scipy.spatial import procrustes

import bayesmanifold as bm

X = bm.datasets.make_linear(3000, 12, 3, random_state=0)[0] + 1e6
X_MISSING = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("bayesmanifold.data.containers.MAX_IN_MEMORY_ROWS", 1000)
    monkeypatch.setattr("bayesmanifold.results.minibatches.FIRST_BATCH_ROWS", 300)
    monkeypatch.setattr("bayesmanifold.data.out_of_core._BLOCK_ENTRIES", 4000)


def assert_same_ppca(actual, expected):
    assert_allclose(actual.components_, expected.components_, atol=1e-7)
    assert_allclose(actual.mean_, expected.mean_, rtol=1e-13)
    assert actual.log_likelihood_ == pytest.approx(expected.log_likelihood_, rel=1e-9)
    assert_allclose(actual.embedding_, expected.embedding_, atol=1e-6)


@pytest.mark.parametrize("data", [X, X_MISSING], ids=["complete", "X_missing"])
@pytest.mark.parametrize("rank", [2, "auto"])
def test_ppca_on_dask_equals_ppca_in_memory(data, rank, tmp_path):
    fit = bm.PPCA(rank).fit(da.from_array(data, chunks=((1, 0, 1999, 1000), 5)))
    assert_same_ppca(fit, bm.PPCA(rank).fit(data))
    fit.save(tmp_path / "fit.nc")
    assert_same_ppca(bm.load(tmp_path / "fit.nc"), fit)


def test_ppca_accepts_unknown_chunk_sizes():
    blocks = da.from_array(X, chunks=(700, -1))
    assert_same_ppca(bm.PPCA().fit(blocks[blocks[:, 0] > 1e6]), bm.PPCA().fit(X[X[:, 0] > 1e6]))


def test_predictions_on_dask_are_lazy(fit, X_missing):
    reads = []
    blocks = da.from_array(X_missing, chunks=(20, -1))
    blocks = blocks.map_blocks(lambda b: reads.append(1) or b, meta=X_missing[:0])
    lazy = [*fit.transform(blocks, return_std=True), fit.impute(blocks), fit.score_samples(blocks)]
    assert not reads
    eager = [
        *fit.transform(X_missing, return_std=True),
        fit.impute(X_missing),
        fit.score_samples(X_missing),
    ]
    for actual, expected in zip(da.compute(*lazy), eager, strict=True):
        assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        ((2500, 4), np.inf, "Column 4 holds an infinity, in row 2500"),
        ((slice(None), 3), np.nan, "Column 3 is empty"),
        (slice(None), 0.1, "identical"),
    ],
)
def test_fit_rejects_invalid_dask_blocks(index, value, message):
    data = X.copy()
    data[index] = value
    with pytest.raises(ValueError, match=message):
        bm.PPCA().fit(da.from_array(data, chunks=(1000, -1)))


def test_fit_rejects_dask_array_above_memory_limit():
    with pytest.raises(ValueError, match=r"80.0 GB is past"):
        bm.DualPPCA().fit(da.zeros((10**9, 10)))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dask_fit_recovers_from_killed_worker(tmp_path):
    def delay_block(block):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.02)
        return block

    def kill_worker():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)

    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        Client(cluster),
    ):
        blocks = da.from_array(X_MISSING, chunks=(300, -1)).map_blocks(
            delay_block, meta=X_MISSING[:0]
        )
        (kill_thread := threading.Thread(target=kill_worker, daemon=True)).start()
        fit = bm.PPCA(3).fit(blocks)
        kill_thread.join(10)
        assert not kill_thread.is_alive()
        assert_same_ppca(fit, bm.PPCA(3).fit(X_MISSING))


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    "model", [bm.GPLVM, pytest.param(bm.BayesianGPLVM, marks=pytest.mark.slow)]
)
def test_minibatch_fits_agree_across_memory_memmap_and_dask(model, tmp_path):
    data, truth = bm.datasets.make_manifold(2200, 8, lengthscale=2, random_state=0)
    data, X_new = data[:2000].astype(np.float32), data[2000:]
    data[1500::3, 2] = np.nan
    np.save(tmp_path / "X.npy", data)
    sources = data, np.load(tmp_path / "X.npy", mmap_mode="r"), da.from_array(data, (700, -1))
    fit, from_file, from_dask = (model(2, n_inducing=40).fit(source) for source in sources)
    assert procrustes(truth[:2000], fit.embedding_)[2] < 0.1
    first_batch = fit._fit.factory.build(fit._fit.model, fit._fit.point)
    errors = [
        predictor.predict_outputs(fit.transform(X_new), calibrated=False).mean - X_new
        for predictor in (fit._fit.predictor, first_batch)
    ]
    assert np.linalg.norm(errors[0]) < np.linalg.norm(errors[1])
    assert np.shares_memory(from_file.idata_["observed_data"]["X"].data, sources[1])
    from_dask.save(tmp_path / "fit.nc")
    for other in (from_file, from_dask, bm.load(tmp_path / "fit.nc")):
        assert np.median(np.abs(other.embedding_ - fit.embedding_)) < 1e-6
        assert other.log_likelihood_ == pytest.approx(fit.log_likelihood_)
        assert other.transform(X_new) == pytest.approx(fit.transform(X_new), abs=1e-4)
    assert other.score(X_new) == pytest.approx(fit.score(X_new))


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    "model",
    [
        bm.GPLVM(back_constraint=True),
        bm.MultiViewGPLVM(2, view_sizes=(4, 4), priors={"latent": ("Normal", {"sigma": 3})}),
    ],
    ids=["back", "views"],
)
def test_minibatch_fit_supports_back_constraint_and_views(model, tmp_path):
    data, truth = bm.datasets.make_manifold(1200, 8, lengthscale=2, random_state=0)
    model.set_params(n_inducing=25).fit(data).save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert procrustes(truth, loaded.embedding_)[2] < 0.15
    assert loaded.log_likelihood_ == pytest.approx(model.log_likelihood_)
    assert_allclose(loaded.transform(data[:5]), model.transform(data[:5]), atol=1e-6)


@pytest.mark.usefixtures("small_batches")
def test_minibatch_fit_supports_mostly_duplicate_rows(X_complete):
    fit = bm.GPLVM().fit(np.tile(X_complete, (30, 1)))
    assert_array_equal(fit.embedding_.shape, (1500, 2))
    assert compute_rmse(fit.inverse_transform(fit.embedding_[-50:]), X_complete) < 0.15
    assert fit._fit.dataset.shape == (1500, 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"inference": "nuts"}, "at most 100,000"), ({"n_inducing": None}, "GB")],
)
def test_large_data_rejects_nuts_and_exact_likelihood(settings, message):
    with pytest.raises(ValueError, match=message):
        bm.GPLVM(**settings).fit(np.random.default_rng(0).normal(size=(200_000, 3)))


def test_compare_detects_training_rows_of_large_dataset():
    data = bm.datasets.make_linear(120_000, 4, random_state=0)[0]
    for source in (data, da.from_array(data, (50_000, -1))):
        with pytest.raises(ValueError, match="50 of these 50 rows were used"):
            bm.compare([bm.PPCA().fit(source)], data[-50:])
