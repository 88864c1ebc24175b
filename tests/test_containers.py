"""Every container reaches the same validation, keeps its labels, and obeys the size limits."""

from io import StringIO

import anndata
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import bayesmanifold as bm

VALUES = np.round(bm.datasets.make_manifold(24, 4, random_state=0)[0], 3)
VALUES[::5, 0], VALUES[3, 2] = 0.0, np.nan
FRAME = pd.DataFrame(VALUES, [f"r{index}" for index in range(24)], list("abcé"))


def convert_to_anndata(frame, convert_values=np.array):
    labels = {"obs": frame.iloc[:, :0], "var": frame.T.iloc[:, :0]}
    return anndata.AnnData(convert_values(frame.to_numpy()), **labels)


WITH_ROW_LABELS = {
    "pandas": lambda frame: frame,
    "pyarrow with index": pa.Table.from_pandas,
    "dask frame": lambda frame: dd.from_pandas(frame, npartitions=3, sort=False),
    "xarray": xr.DataArray,
    "xarray on dask": lambda frame: xr.DataArray(frame).chunk(dim_0=10, dim_1=3),
    "anndata": convert_to_anndata,
    "sparse anndata": lambda frame: convert_to_anndata(frame, scipy.sparse.csr_matrix),
}
WITH_FEATURE_LABELS = WITH_ROW_LABELS | {
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}
CONTAINERS = WITH_FEATURE_LABELS | {
    "csc": scipy.sparse.csc_array,
    "dok": lambda frame: scipy.sparse.dok_matrix(frame.to_numpy()),
    "dask": lambda frame: da.from_array(frame.to_numpy(), chunks=(10, 3)),
    "sparse dask": lambda frame: da.from_array(frame.to_numpy(), 10).map_blocks(
        scipy.sparse.csr_array
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("estimator", [bm.PPCA, bm.DualPPCA])
def test_container_gives_same_result_as_array(estimator, name):
    data = CONTAINERS[name](FRAME)
    fit, expected = estimator().fit(data), estimator().fit(VALUES)
    assert_allclose(fit.embedding_, expected.embedding_, atol=1e-6)
    assert_allclose(fit.transform(data), expected.transform(VALUES), atol=1e-6)
    assert_allclose(fit.score_samples(data), expected.score_samples(VALUES), atol=1e-6)
    assert_allclose(fit.idata_["observed_data"]["X"], VALUES)


@pytest.mark.parametrize("name", WITH_FEATURE_LABELS)
def test_labels_are_preserved_and_validated(name):
    convert = WITH_FEATURE_LABELS[name]
    fit = bm.PPCA().fit(data := convert(FRAME))
    assert list(fit.feature_names_in_) == list(FRAME.columns)
    with pytest.raises(ValueError, match="column 'é' where the fit had 'a'"):
        fit.transform(convert(FRAME.iloc[:, ::-1]))
    refit = bm.PPCA().fit(fit.impute(data))
    assert list(refit.feature_names_in_) == list(FRAME.columns)
    assert_allclose(refit.idata_["observed_data"]["X"], fit.impute(VALUES))
    if name in WITH_ROW_LABELS:
        assert list(refit.idata_["posterior"]["row"]) == list(FRAME.index)
        assert list(fit.set_output(transform="pandas").transform(data).index) == list(FRAME.index)


@pytest.mark.parametrize("name", WITH_FEATURE_LABELS)
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"sample_id": np.arange(24)[::-1]}, "'sample_id' looks like an ID"),
        ({"b": [np.inf] + [0.0] * 23}, "'b' holds an infinity"),
        ({"b": np.nan}, "'b' is empty"),
    ],
)
def test_container_reaches_same_validation(name, columns, message):
    with pytest.raises(ValueError, match=message):
        bm.PPCA().fit(WITH_FEATURE_LABELS[name](FRAME.assign(**columns)))


@pytest.mark.parametrize("name", ["polars", "pyarrow", "dask frame"])
def test_dataframe_column_dtypes_are_converted(name):
    convert = WITH_FEATURE_LABELS[name]
    nullable = FRAME.assign(a=pd.array([None, *[True, False, False] * 7, True, True], "boolean"))
    expected = bm.PPCA().fit(nullable.astype(float)).embedding_
    assert_allclose(bm.PPCA().fit(convert(nullable)).embedding_, expected)
    with pytest.raises(ValueError, match="'b' holds text"):
        bm.PPCA().fit(convert(FRAME.assign(b="x")))
    with pytest.raises(ValueError, match="'b' holds datetime"):
        bm.PPCA().fit(convert(FRAME.assign(b=pd.Timestamp("2020"))))


def test_file_backed_containers_are_read(tmp_path):
    expected = bm.PPCA().fit(VALUES).embedding_
    convert_to_anndata(FRAME, scipy.sparse.csr_matrix).write_h5ad(tmp_path / "data.h5ad")
    backed = anndata.read_h5ad(tmp_path / "data.h5ad", backed="r")
    assert_allclose(bm.PPCA().fit(backed).embedding_, expected)
    backed.file.close()
    xr.DataArray(FRAME, name="X").to_netcdf(path := tmp_path / "data.nc", engine="h5netcdf")
    with xr.open_dataarray(path, engine="h5netcdf") as array:
        assert_allclose(bm.PPCA().fit(array).embedding_, expected)
    with h5py.File(path) as file:
        assert_allclose(bm.PPCA().fit(file["X"]).embedding_, expected)


@pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
def test_views_may_be_different_containers():
    settings = {"n_components": 2, "n_inducing": 6, "max_iter": 3}
    views = {"x": convert_to_anndata(FRAME.iloc[:, :2]), "y": xr.DataArray(FRAME.iloc[::-1, 2:])}
    fit = bm.MultiViewGPLVM(**settings).set_output(transform="pandas").fit(views)
    assert_array_equal(fit.idata_["observed_data"]["X"], VALUES)
    assert list(fit.transform({"y": views["y"]}).index) == list(FRAME.index[::-1])


def build_unreadable_array(shape):
    def fail_on_read(block):
        raise AssertionError("A block was read.")

    empty = da.empty(shape, chunks=(10**6, *shape[1:]))
    return empty.map_blocks(fail_on_read, meta=np.empty((0,) * len(shape)))


@pytest.mark.parametrize("wrap", [lambda array: array, xr.DataArray], ids=["dask", "xarray"])
@pytest.mark.parametrize(
    ("estimator", "shape", "message"),
    [
        (bm.PPCA(), (1000, 5001), "at most 5,000 columns"),
        (bm.PPCA(inference="nuts"), (10**8, 10), "8.0 GB is past"),
        (bm.PrincipalCurve(), (10**8, 10), "8.0 GB is past"),
        (bm.GPLVM(n_inducing=None), (20_000, 10), "12.8 GB"),
        (bm.GPLVM(inference="advi"), (200_000, 10), "at most 100,000 rows"),
        (bm.BayesianGPLVM(keep_history=True), (200_000, 10), "at most 100,000 rows"),
        (bm.SupervisedGPLVM(n_inducing=10_000), (90_000, 10), "10.4 GB"),
        (bm.MultiKernelGPLVM(), (10**6, 32, 32), "8.2 GB is past"),
    ],
    ids=str,
)
def test_size_limit_is_checked_before_reading(estimator, shape, message, wrap):
    with pytest.raises(ValueError, match=message):
        estimator.fit(wrap(build_unreadable_array(shape)), np.arange(10) % 2)


def test_size_limits_cover_side_inputs_views_and_unknown_chunks():
    array = build_unreadable_array((200_000, 10))
    with pytest.raises(ValueError, match="at most 100,000 rows"):
        bm.GPLVM().fit(array, times=np.arange(200_000))
    with pytest.raises(ValueError, match=r"2\.4 GB is past"):
        bm.MultiViewGPLVM().fit([build_unreadable_array((10**6, 150))] * 2)
    wide = build_unreadable_array((100, 6000))
    with pytest.raises(ValueError, match="at most 5,000 columns"):
        bm.PPCA().fit(wide[wide[:, 0] > 0])


def test_size_limit_covers_files_and_sparse_matrices(tmp_path):
    shape = 10**6, 10**4
    sparse = scipy.sparse.csr_matrix(shape)
    # HDF5 allocates no space for a chunked array that was never written.
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.create_dataset("X", shape, float, chunks=True)
    lazy_frame = pl.LazyFrame().select(pl.int_range(10**6).alias("a"))
    lazy_frame = lazy_frame.select(pl.col("a").alias(f"x{index}") for index in range(300))
    options = {"engine": "h5netcdf", "phony_dims": "sort"}
    with xr.open_dataarray(path, **options) as array, h5py.File(path) as file:
        for data in (sparse, anndata.AnnData(sparse), file["X"], array, lazy_frame):
            with pytest.raises(ValueError, match="GB is past the limit"):
                bm.PPCA().fit(data)


@pytest.mark.parametrize(
    ("written", "read", "advice"),
    [
        ({"sep": ";"}, {}, "';'"),
        ({"sep": ";", "decimal": ","}, {}, "';'"),
        ({"sep": ";", "index": True}, {}, "';'"),
        ({"sep": "\t", "header": False}, {"header": None}, r"'\\t'"),
        ({"sep": "|"}, {}, r"'\|'"),
        ({"sep": " "}, {}, r"r'\\s\+'"),
        ({}, {"sep": ";"}, "','"),
    ],
)
def test_wrong_separator_error_suggests_sep(written, read, advice):
    text = FRAME.fillna(1.5).to_csv(**{"index": False} | written)
    with pytest.raises(ValueError, match=f"sep={advice}"):
        bm.PPCA().fit(pd.read_csv(StringIO(text), **read))


def test_single_column_with_separator_in_its_name_is_data():
    frame = pd.DataFrame({"height, cm": VALUES[:, 1]}, [f"day {index}" for index in range(24)])
    assert bm.PPCA(1).fit(frame).mean_ == pytest.approx(VALUES[:, 1].mean())
