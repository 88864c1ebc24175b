from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import bayesmanifold as bm

SAVED_DIRECTORY = Path(__file__).parent / "saved"


@pytest.fixture
def saved_path(X_complete, tmp_path):
    bm.PPCA().fit(X_complete).save(path := tmp_path / "fit.nc")
    return path


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=51),
        pd.date_range("2020", periods=51, tz="UTC"),
        pd.MultiIndex.from_product([["a", "ü/", ""], range(17)]),
        [1] * 51,
    ],
)
def test_loaded_fit_predicts_identically(estimator, X_missing, index, tmp_path):
    frame = pd.DataFrame(
        np.vstack([X_missing, X_missing[:1]]), index, ["a", "a", "ü", "$", "e/f", 6]
    )
    fit = estimator(keep_history=True, random_state=1).fit(frame)
    fit.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert loaded.get_params() == fit.get_params()
    xr.testing.assert_identical(loaded.idata_, fit.idata_)
    for method in ("transform", "impute"):
        expected, actual = (getattr(f, method)(frame, return_std=True) for f in (fit, loaded))
        assert_array_equal(expected, actual)
    assert_array_equal(loaded.sample(3), fit.sample(3))
    assert loaded.score(frame) == fit.score(frame)


def test_save_ignores_parameters_set_after_fit(X_complete, tmp_path):
    fit = bm.GPLVM(kernel=["rbf", "linear"], init=X_complete[:, :2]).fit(X_complete)
    fit.set_params(kernel="matern32").save(tmp_path / "fit.nc")
    assert_array_equal(
        bm.load(tmp_path / "fit.nc").transform(X_complete), fit.transform(X_complete)
    )


def test_arviz_opens_saved_file(saved_path):
    assert az.from_netcdf(saved_path)["posterior"]["loadings"].shape == (1, 1, 6, 2)


def test_failed_save_preserves_existing_file(saved_path, X_complete, monkeypatch):
    def write_partially(self, path, **options):
        path.write_bytes(b"half")
        raise OSError("disk full")

    original_bytes = saved_path.read_bytes()
    monkeypatch.setattr(xr.DataTree, "to_netcdf", write_partially)
    with pytest.raises(OSError, match="disk full"):
        bm.DualPPCA().fit(X_complete).save(saved_path)
    assert saved_path.read_bytes() == original_bytes
    assert list(saved_path.parent.iterdir()) == [saved_path]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_load_rejects_truncated_file(saved_path, fraction):
    saved_path.write_bytes(saved_path.read_bytes()[: int(fraction * saved_path.stat().st_size)])
    with pytest.raises(ValueError, match="cut off"):
        bm.load(saved_path)


def test_load_rejects_unrelated_netcdf_file(tmp_path):
    xr.Dataset({"a": ("b", [1])}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="not a fit saved by bayesmanifold"):
        bm.load(tmp_path / "other.nc")


def test_load_rejects_newer_format_version(saved_path):
    with h5py.File(saved_path, "r+") as file:
        file.attrs["bayesmanifold_format"] = 99
    with pytest.raises(ValueError, match="format 99, newer"):
        bm.load(saved_path)


def test_load_rejects_file_with_missing_variable(saved_path):
    with h5py.File(saved_path, "r+") as file:
        del file["posterior/loadings"]
    with pytest.raises(ValueError, match="damaged"):
        bm.load(saved_path)


def test_every_estimator_has_saved_reference_file():
    names = {h5py.File(path).attrs["estimator"] for path in SAVED_DIRECTORY.rglob("*.nc")}
    assert names == {name for name in bm.__all__ if hasattr(getattr(bm, name), "fit")}


def test_format_2_file_reproduces_its_log_likelihood():
    fit = bm.load(SAVED_DIRECTORY / "format_2" / "factor_analysis_map.nc")
    X = fit.idata_["observed_data"]["X"].to_numpy()
    assert fit.score_samples(X).sum() == pytest.approx(fit.log_likelihood_)
    assert fit.noise_variance_.shape == (X.shape[1],)


def test_fit_that_kept_near_duplicates_distinct_loads_whole(tmp_path, monkeypatch):
    X = bm.datasets.make_manifold(20, random_state=0)[0]
    with monkeypatch.context() as patch:
        patch.setattr(
            "bayesmanifold.latent.rows.label_duplicate_rows", lambda values: np.arange(len(values))
        )
        fit = bm.GPLVM(random_state=0).fit(np.vstack([X, X.round(3)]))
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(bm.load(tmp_path / "fit.nc").embedding_, fit.embedding_)
