from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayesmanifold as bm
from bayesmanifold.data import read_dataset

VALUES = np.array([[1.0, 0, 3], [4, 1, np.nan], [7, 1, 9]])


@pytest.mark.parametrize(
    "container",
    [
        VALUES.astype(np.float16),
        np.asfortranarray(VALUES),
        [[1, False, 3], [4, True, None], [Decimal(7), 1, 9]],
        np.ma.masked_equal(np.nan_to_num(VALUES, nan=99).astype(np.uint8), 99),
        np.ma.masked_invalid(np.nan_to_num(VALUES, nan=np.inf)),
        list(np.ma.masked_equal(np.nan_to_num(VALUES, nan=99), 99)),
        pd.DataFrame(VALUES).astype({0: "Float32", 1: "boolean", 2: "Int64"}),
        pd.DataFrame(VALUES).astype({0: "category", 2: "Int64"}).astype({2: object}),
    ],
)
def test_every_container_gives_the_same_values(container):
    assert_array_equal(read_dataset(container).values, VALUES)


def test_noiseless_values_are_recovered(estimator):
    plane = bm.datasets.make_linear(20, 5, noise=0, random_state=0)[0]
    incomplete = np.where(np.eye(*plane.shape), np.nan, plane)
    assert_allclose(estimator().fit(plane).impute(incomplete), plane, atol=1e-2)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame.assign(c=["1"] * 49 + ["1,5"]), "'c' holds text, such as '1,5'"),
        (lambda frame: frame.assign(c="x").to_numpy().tolist(), "Column 2 holds text"),
        (lambda frame: frame.assign(e=None), "'e' is empty"),
        (lambda frame: frame.iloc[:2], "n_components=2 is too many"),
        (lambda frame: frame[["a"]], "n_components=2 is too many"),
    ],
)
def test_invalid_input_names_its_cause(estimator, X_complete, corrupt, message):
    with pytest.raises(ValueError, match=message):
        estimator().fit(corrupt(pd.DataFrame(X_complete, columns=list("abcdef"))))


@pytest.mark.parametrize("names", [list("abcdef"), [10, 20, 30, 40, 50, 60]])
def test_reordered_columns_raise(X_complete, names):
    frame = pd.DataFrame(X_complete, columns=names)
    with pytest.raises(ValueError, match="where the fit had"):
        bm.PPCA().fit(frame).transform(frame[names[::-1]])


@pytest.mark.parametrize(
    "setting",
    [
        {"kernel": "gauss"},
        {"init": "umap"},
        {"init": np.ones((50, 2))},
        {"n_components": 1.5},
        {"inference": "mcmc"},
        {"max_iter": 0},
    ],
)
def test_invalid_argument_error_names_parameter(X_complete, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        bm.GPLVM(**setting).fit(X_complete)
