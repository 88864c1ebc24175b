"""Every estimator, on degenerate data, CSV input and invariance transformations."""

from functools import cache
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from family import (
    FAMILY,
    collect_predictions,
    fit,
    ignore_diagnostic_warnings,
    parametrize_estimators,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.utils.estimator_checks import check_estimator

import bayesmanifold as bm
from bayesmanifold.backend.density import LogDensity

pytestmark = ignore_diagnostic_warnings
X = np.round(bm.datasets.make_manifold(30, 5, random_state=0)[0], 4)
X_MISSING = np.where(np.eye(4, 5), np.nan, X[:4] + 0.01)
FRAME = pd.DataFrame(X, columns=list("abcde"))


@cache
def get_baseline_fit(name):
    return fit(name, FRAME)


def round_trip_csv(frame, write_options=None, **options):
    text = frame.to_csv(**{"index": False} | (write_options or {}))
    return pd.read_csv(StringIO(text), **options)


def assert_predictions_close(actual, expected, tolerance=0.0):
    for key in expected:
        assert_allclose(actual[key], expected[key], atol=tolerance, rtol=tolerance, err_msg=key)


def make_degenerate_datasets():
    rng = np.random.default_rng(0)
    base, plane = rng.normal(size=(20, 4)), rng.normal(size=(20, 2)) @ rng.normal(size=(2, 5))
    return {
        "constant and repeated columns": np.column_stack([base, base, np.full(20, 1e9 / 3)]),
        "one varying column": np.column_stack([base[:, 0], base[:, 0], np.ones(20)]),
        "repeated rows": np.tile(base[:5], (4, 1)),
        "noiseless plane with missing values": np.where(
            rng.random(plane.shape) < 0.1, np.nan, plane
        ),
        "noiseless saddle": bm.datasets.make_saddle(40, noise=0, random_state=0)[0],
        "wide": rng.normal(size=(6, 50)),
        "three rows": base[:3],
        "binary": base > 0,
        "outlier": np.vstack([base, np.full(4, 1e6)]),
    }


@parametrize_estimators
@pytest.mark.parametrize("case", make_degenerate_datasets())
def test_degenerate_data_gives_finite_predictions(name, case):
    data = make_degenerate_datasets()[case]
    fitted = fit(name, data)
    actual = collect_predictions(fitted, np.where(np.eye(3, data.shape[1]), np.nan, data[:3]))
    actual |= {"embedding": fitted.embedding_, "likelihood": fitted.log_likelihood_}
    if hasattr(fitted, "sample"):
        actual["sample"] = fitted.sample(3)
        actual["surface"] = fitted.inverse_transform(fitted.embedding_, return_std=True)
    if "Principal" not in type(fitted).__name__ and case.startswith("noiseless"):
        density = LogDensity(fitted.model_, fitted._fit.point, jacobian=False)
        actual["gradient"] = density(density.to_vector(fitted._fit.point))[1]
    assert [key for key, values in actual.items() if not np.isfinite(values).all()] == []
    assert np.all(fitted.noise_variance_ > 0)


@parametrize_estimators
@pytest.mark.parametrize(
    ("invalid_frame", "message"),
    [
        (round_trip_csv(FRAME, {"index": True}), "'Unnamed: 0' looks like an ID"),
        (
            round_trip_csv(FRAME.assign(sample_id=7 * np.arange(30)[::-1] + 1000)),
            "'sample_id' looks like",
        ),
        (
            round_trip_csv(FRAME.assign(ID=range(30)).reindex([*range(30), -1])),
            "'ID' looks like an ID",
        ),
        (
            round_trip_csv(FRAME.assign(name=[f"r{i}" for i in range(30)])),
            "'name' holds text.*index",
        ),
        (
            round_trip_csv(FRAME, {"sep": ";", "decimal": ","}, sep=";"),
            "'a' holds text.*decimal=','",
        ),
        (round_trip_csv(FRAME.assign(**{"": None})), "'Unnamed: 5' is empty"),
        (FRAME.assign(b=[np.inf] + [0] * 29), "'b' holds an infinity, in row 0"),
        (FRAME.assign(d=pd.Timestamp(0)), "'d' holds datetime"),
        (FRAME.iloc[[0] * 5], "identical"),
        (FRAME * 1e200, "Rescale"),
    ],
)
def test_fit_rejects_invalid_data(name, invalid_frame, message):
    with pytest.raises(ValueError, match=message):
        fit(name, invalid_frame)


@parametrize_estimators
def test_failed_fit_preserves_previous_fit_and_reordered_columns_raise(name):
    fitted = get_baseline_fit(name)
    before = fitted.transform(FRAME[:3])
    with pytest.raises(ValueError, match="holds text"):
        fitted.fit(FRAME.assign(c="x"), np.arange(30) % 2)
    with pytest.raises(ValueError, match="column 'e' where the fit had 'a'"):
        fitted.transform(FRAME.iloc[:, ::-1])
    assert_array_equal(fitted.transform(FRAME[:3]), before)


@parametrize_estimators
def test_duplicate_and_non_ascii_labels_preserve_fit_and_round_trip(name, tmp_path):
    frame = FRAME.set_axis(["größe", "größe", "長さ", "$a/b", " "], axis=1)
    frame = round_trip_csv(
        frame.set_axis([f"né {i % 7}" for i in range(30)]), {"index": True}, index_col=0
    )
    fit(name, frame.set_axis(["größe", "größe", *frame.columns[2:]], axis=1)).save(
        tmp_path / "é.nc"
    )
    loaded = bm.load(tmp_path / "é.nc")
    assert_predictions_close(
        collect_predictions(loaded, X_MISSING),
        collect_predictions(get_baseline_fit(name), X_MISSING),
        1e-9,
    )
    assert loaded.feature_names_in_.tolist()[:3] == ["größe", "größe", "長さ"]
    assert loaded.idata_["observed_data"]["row"][8] == "né 1"


@parametrize_estimators
def test_fit_is_invariant_to_fully_missing_rows(name):
    row_ids = [*range(9), -1, *range(9, 30), -2]
    frame = round_trip_csv(FRAME.reindex(row_ids))
    if hasattr(FAMILY[name](), "predict"):
        with pytest.raises(ValueError, match=r"y is missing \(NaN\) in row 9"):
            FAMILY[name]().fit(frame, frame["a"].round())
        return
    fitted = fit(name, frame, row_ids)
    assert_allclose(
        np.delete(fitted.embedding_, [9, 31], 0), get_baseline_fit(name).embedding_, atol=2e-3
    )
    assert_predictions_close(
        collect_predictions(fitted, X_MISSING),
        collect_predictions(get_baseline_fit(name), X_MISSING),
        2e-3,
    )


@parametrize_estimators
def test_predictions_are_equivariant_to_units_and_permutations(name):
    rng = np.random.default_rng(list(name.encode()))
    rows, columns = rng.permutation(30), [0, *1 + rng.permutation(4)]
    scale, offset = 10 ** rng.uniform(-9, 9), rng.normal(0, 1e3, 5)

    def convert_units(data):
        return ((data + offset) * scale)[:, columns]

    other, baseline = fit(name, convert_units(X)[rows], rows), get_baseline_fit(name)
    unit = scale if name in ("curve", "surface") else 1
    actual, expected = (
        collect_predictions(other, convert_units(X_MISSING)),
        collect_predictions(baseline, X_MISSING),
    )
    assert_allclose(pdist(other.embedding_) / unit, pdist(baseline.embedding_[rows]), atol=2e-3)
    assert_allclose(pdist(actual["latent"]) / unit, pdist(expected["latent"]), atol=2e-3)
    if "imputed" in actual:
        assert_allclose(
            actual["imputed"], convert_units(expected["imputed"]), atol=2e-3 * scale, rtol=0
        )
        assert_allclose(actual["density"] + 4 * np.log(scale), expected["density"], atol=0.02)
    if "probabilities" in actual:
        # Missing entries are averaged over a few fixed draws, which depend on column order.
        assert_allclose(actual["probabilities"], expected["probabilities"], atol=0.05)
        assert_allclose(other.predict_proba(convert_units(X)), baseline.predict_proba(X), atol=2e-3)


def test_row_counter_column_warns():
    with pytest.warns(UserWarning, match="'year' counts the rows"):
        integer_fit = bm.PPCA().fit(FRAME.assign(year=range(1990, 2020)))
    float_fit = bm.PPCA().fit(FRAME.assign(year=np.arange(1990.0, 2020), lipid=np.arange(30) ** 2))
    assert (integer_fit.n_features_in_, float_fit.n_features_in_) == (6, 7)


SLOW_CHECKS = ("latent linear", "bayesian", "views", "discriminative", "supervised", "multi-kernel")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_CHECKS))
        for name in FAMILY
        if name not in ("times", "back", "sparse")
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_passes_scikit_learn_checks(name):
    model = FAMILY[name]().set_params(progressbar=False)
    fast_options = (
        {"init": "pca", "flexibility": 0.2, "max_iter": 5} if "GPLVM" in repr(model) else {}
    )
    model.set_params(
        **{key: value for key, value in fast_options.items() if key in model.get_params()}
    )
    results = check_estimator(model, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
