"""Permissions, checksums and dates in saved files, and the isolation of fitted arrays."""

import datetime
import json
import os
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from family import collect_predictions, fit, ignore_diagnostic_warnings, parametrize_estimators
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import bayesmanifold as bm

pytestmark = ignore_diagnostic_warnings
X = bm.datasets.make_manifold(20, 4, random_state=0)[0]
SAVED_DIRECTORY = Path(__file__).parent / "saved"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400, None])
def test_save_keeps_permissions_and_never_widens_them(mode, tmp_path, monkeypatch):
    path, reference, temporary_modes = tmp_path / "fit.nc", tmp_path / "reference", []
    reference.touch()
    if mode:
        path.touch()
        path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda fd: temporary_modes.append(os.fstat(fd).st_mode))
    bm.PPCA().fit(X).save(path)
    expected = mode or reference.stat().st_mode & 0o777
    assert path.stat().st_mode & 0o777 == expected
    assert [temporary & 0o077 & ~expected for temporary in temporary_modes] == [0]


@pytest.mark.parametrize(
    "content",
    [X[3, 1].tobytes(), b"unique label 7", b'"smoothness": 1.25', np.float64(1234.5).tobytes()],
    ids=["value", "label", "setting", "time"],
)
def test_load_detects_flipped_bit(content, tmp_path):
    frame = pd.DataFrame(X).add_prefix("unique label ", axis=0)
    path = tmp_path / "fit.nc"
    bm.GPLVM(smoothness=1.25, max_iter=2).fit(frame, times=np.arange(20) + 1234.5).save(path)
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(content) + len(content) - 1] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        bm.load(path)


DATE_INDEXES = {
    "before nanoseconds": pd.date_range("1600-01-01", periods=20, unit="s"),
    "after nanoseconds": pd.date_range("9000-01-01", periods=20, freq="7ms", unit="ms"),
    "before the common era": pd.Index(np.datetime64("-40000-01-01", "s") + np.arange(20)),
    "nanoseconds": pd.date_range("2020-01-01", periods=20, freq="ns", unit="ns"),
    "ambiguous hour": pd.date_range("2020-10-25", periods=20, freq="30min", tz="Europe/Paris"),
    "offset": pd.date_range("1500-01-01T00:00+05:30", periods=20, unit="us"),
    "missing": pd.date_range("2020", periods=19).insert(3, pd.NaT),
    "durations": pd.to_timedelta(np.arange(20) * 10**10, "s"),
    "periods": pd.period_range("1400Q1", periods=20, freq="Q"),
    "date objects": pd.Index([datetime.date(1 + 500 * year, 2, 3) for year in range(20)]),
}


@pytest.mark.parametrize("name", DATE_INDEXES)
def test_dates_round_trip(name, tmp_path):
    index, path = DATE_INDEXES[name], tmp_path / "fit.nc"
    frame = pd.DataFrame(X, index, index[4:8])
    sequences = index[:2].repeat(10)
    original = bm.GPLVM(max_iter=2).fit(frame, times=np.arange(20), sequences=sequences)
    original.save(path)
    loaded = bm.load(path)
    xr.testing.assert_identical(loaded.idata_, original.idata_)
    observed = loaded.idata_["observed_data"]
    pd.testing.assert_index_equal(observed.indexes["row"].rename(None), index, check_freq=False)
    assert_array_equal(loaded.transform(frame[5:9]), original.transform(frame[5:9]))
    assert_array_equal(
        *(estimator.forecast(30, sequences=index[1]) for estimator in (loaded, original))
    )
    with az.from_netcdf(path) as tree:
        assert_array_equal(tree["observed_data"]["X"], X)


def test_timezone_object_without_name_keeps_instants(tmp_path):
    index = pd.date_range("2020", periods=20, tz="dateutil/Asia/Tokyo")
    bm.PPCA().fit(pd.DataFrame(X, index)).save(tmp_path / "fit.nc")
    assert (bm.load(tmp_path / "fit.nc").idata_["posterior"].indexes["row"] == index).all()


def list_keys(path):
    with h5py.File(path) as file:
        names = ["/"]
        file.visit(names.append)
        return {
            *names,
            *(f"{name}@{key}" for name in ("/", "posterior") for key in file[name].attrs),
        }


@pytest.mark.parametrize(
    "path", sorted(SAVED_DIRECTORY.glob("*_map.nc")), ids=lambda path: path.stem
)
def test_keys_of_format_1_are_still_written(path, tmp_path):
    loaded = bm.load(path)
    loaded._trees.clear()  # so that the tree is rebuilt, not copied from the file
    loaded.save(tmp_path / "fit.nc")
    assert list_keys(path) <= list_keys(tmp_path / "fit.nc")


def test_format_1_with_duplicate_rows_gains_its_free_variable(tmp_path):
    original = bm.GPLVM(max_iter=2).fit(X[[*range(20), 0]])
    original.save(path := tmp_path / "fit.nc")
    with h5py.File(path, "r+") as file:
        del (
            file["posterior/distinct_latent"],
            file["posterior/distinct_row"],
            file.attrs["checksums"],
        )
        file.attrs["bayesmanifold_format"] = 1
        assert json.loads(file.attrs["settings"])["max_iter"] == 2
    xr.testing.assert_identical(bm.load(path).idata_, original.idata_)


@parametrize_estimators
def test_editing_fitted_arrays_cannot_change_the_model(name, tmp_path):
    fitted = fit(name, X)
    expected, embedding = collect_predictions(fitted, X[:3]), fitted.embedding_.copy()
    attributes = [getattr(fitted, key, None) for key in dir(fitted) if key.endswith("_")]
    arrays = [*attributes, *getattr(fitted, "projections_", [])]
    arrays += [array.data for group in fitted.idata_.subtree for array in group.data_vars.values()]
    for array in arrays:
        if isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = 0
    fitted.idata_["posterior"]["noise_sd"] = 10 * fitted.idata_["posterior"]["noise_sd"]
    fitted.idata_["notes"] = xr.Dataset({"checked": 1})
    fitted.save(tmp_path / "fit.nc")
    loaded = bm.load(tmp_path / "fit.nc")
    assert loaded.idata_["notes"]["checked"] == 1
    for model in (fitted, loaded):
        assert_array_equal(model.embedding_, embedding)
        for key, values in collect_predictions(model, X[:3]).items():
            np.testing.assert_allclose(values, expected[key], atol=1e-9)


@parametrize_estimators
def test_notebook_display_evaluates_no_property(name, monkeypatch):
    fitted, reads = fit(name, X), []
    monkeypatch.setattr(
        type(fitted), "_fit", property(lambda self: reads.append(1) or self._result)
    )
    for displayed in (fitted, make_pipeline(fitted)):
        assert "n_components_" in displayed._repr_mimebundle_()["text/html"]
    assert reads == []
