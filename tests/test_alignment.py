"""Side inputs follow their labels, and reach every method that needs them."""

from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bayesmanifold as bm

pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")
VALUES, TIMES = bm.datasets.make_motion(40, 5, random_state=0)
VALUES[20:23] = np.nan
INDEX = pd.Index([f"row {index}" for index in range(40)])
FRAME = pd.DataFrame(VALUES, INDEX, list("abcde"))
ORDER = np.random.default_rng(0).permutation(40)
PRIOR_MEAN = np.c_[TIMES / 20, np.zeros(40)]
FAST_OPTIONS = {"max_iter": 5, "random_state": 0}


def build_row_prior(mean):
    return {"latent": ("Normal", {"mu": mean, "sigma": [0.1, 1]})}


#: A fit, given data and one per-row argument; and that argument in the data's order.
ARGUMENTS = {
    "y": (lambda X, y: bm.LatentLinearGPLVM(cv=None).fit(X, y), np.arange(40) // 14),
    "times": (lambda X, times: bm.GPLVM(**FAST_OPTIONS).fit(X, times=times), TIMES),
    "sequences": (
        lambda X, sequences: bm.GPLVM(**FAST_OPTIONS).fit(X, times=TIMES, sequences=sequences),
        np.arange(40) // 14,
    ),
    "sample_weight": (
        lambda X, weights: bm.PrincipalCurve().fit(X, sample_weight=weights),
        np.arange(40.0) ** 2,
    ),
    "init": (
        lambda X, init: bm.GPLVM(init=init, **FAST_OPTIONS).fit(X),
        np.c_[TIMES, np.cos(TIMES)],
    ),
    "curve init": (lambda X, init: bm.PrincipalCurve(init=init).fit(X), TIMES),
    "row prior": (
        lambda X, mu: bm.GPLVM(priors=build_row_prior(mu), **FAST_OPTIONS).fit(X),
        PRIOR_MEAN,
    ),
}


def attach_labels(values, index=INDEX):
    return (pd.Series if values.ndim == 1 else pd.DataFrame)(values, index)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_shuffled_argument_is_aligned_and_saved(name, tmp_path):
    fit_with, values = ARGUMENTS[name]
    expected, shuffled = fit_with(FRAME, values), attach_labels(values).iloc[ORDER]
    assert not np.allclose(fit_with(FRAME, values[ORDER]).embedding_, expected.embedding_)
    assert_array_equal(fit_with(FRAME, xr.DataArray(shuffled)).embedding_, expected.embedding_)
    fit_with(FRAME, shuffled).save(tmp_path / "fit.nc")
    assert_allclose(bm.load(tmp_path / "fit.nc").transform(FRAME), expected.transform(FRAME))


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize(
    ("data_index", "argument_index", "message"),
    [
        (range(40), ORDER, "same row labels in different orders"),
        (ORDER, range(40), "same row labels in different orders"),
        (INDEX, INDEX.str.replace("row 7", "other"), "no entry for X's row 'row 7'"),
        (INDEX[ORDER % 7], INDEX[ORDER[::-1] % 7], "different orders, and .* repeats"),
    ],
)
def test_ambiguous_labels_are_rejected(name, data_index, argument_index, message):
    fit_with, values = ARGUMENTS[name]
    with pytest.raises(ValueError, match=message):
        fit_with(FRAME.set_axis(data_index), attach_labels(values, argument_index))


def test_uninformative_labels_match_by_position_and_supersets_are_subset():
    fit_with, y = ARGUMENTS["y"]
    expected = fit_with(VALUES, y).embedding_
    for X, labels in [(VALUES, ORDER), (FRAME, range(40)), (pd.DataFrame(VALUES), ORDER + 100)]:
        assert_array_equal(fit_with(X, pd.Series(y, labels)).embedding_, expected)
    subset = fit_with(FRAME[5:], attach_labels(y).iloc[ORDER])
    assert_array_equal(subset.embedding_, fit_with(VALUES[5:], y[5:]).embedding_)


def test_two_arguments_in_different_orders_are_rejected_without_row_labels():
    sequences = attach_labels(np.arange(40) // 14).iloc[ORDER]
    with pytest.raises(ValueError, match="times and sequences have the same row labels"):
        bm.GPLVM().fit(VALUES, times=attach_labels(TIMES), sequences=sequences)


def test_multiindex_levels_are_matched_by_name(tmp_path):
    # Both levels have the same values, so only their names tell them apart.
    index = pd.MultiIndex.from_product([range(7)] * 2, names=["subject", "visit"])[:40]
    frame, times = FRAME.set_axis(index), pd.Series(TIMES, index)
    bm.GPLVM(**FAST_OPTIONS).fit(frame, times=times.swaplevel().sort_index()).save(
        tmp_path / "fit.nc"
    )
    expected = get_structured_fit("times").impute(VALUES)[18:25]
    assert_allclose(bm.load(tmp_path / "fit.nc").impute(frame[18:25].swaplevel()), expected)
    views = [frame.iloc[:, :2], frame.iloc[::-1, 2:].swaplevel()]
    joined = (
        bm.MultiViewGPLVM(2, n_inducing=5, **FAST_OPTIONS).fit(views).idata_["observed_data"]["X"]
    )
    assert_array_equal(joined, VALUES)


def test_feature_labelled_arguments_are_aligned():
    row = int(bm.PrincipalCurve().fit(FRAME).embedding_.argmax())
    point, expected = FRAME.iloc[row], bm.PrincipalCurve(origin=row).fit(FRAME).embedding_
    assert expected.argmin() == row
    for origin in (point[::-1], INDEX[row]):
        assert_array_equal(bm.PrincipalCurve(origin=origin).fit(FRAME).embedding_, expected)
    priors = {"mu": ("Normal", {"mu": point[::-1], "sigma": 1e-4})}
    assert_allclose(bm.PPCA(priors=priors).fit(FRAME).mean_, point, atol=1e-3)


@pytest.mark.parametrize("training", [VALUES, pd.DataFrame(VALUES)], ids=["array", "frame"])
def test_reordered_integer_columns_are_rejected(training):
    reordered = pd.DataFrame(VALUES)[[1, 0, 2, 3, 4]]
    for first, second in [(training, reordered), (reordered, pd.DataFrame(VALUES))]:
        with pytest.raises(ValueError, match="where the fit had"):
            bm.PPCA().fit(first).transform(second)


def test_scores_and_plots_align_their_arguments():
    fit_with, y = ARGUMENTS["y"]
    fit, shuffled = fit_with(FRAME, y), attach_labels(y).iloc[ORDER]
    assert fit.score(FRAME, shuffled) == np.mean(fit.predict(FRAME) == y) > 0.8
    curves = [
        bm.plot_reliability(fit, FRAME, labels).lines[0].get_ydata() for labels in (y, shuffled)
    ]
    assert_array_equal(*curves)
    assert_array_equal(
        bm.plot_latent(fit, shuffled).collections[0].get_offsets(), fit.embedding_[:14, :2]
    )
    curve = bm.PrincipalCurve().fit(FRAME)
    for plot, options in [(bm.plot_curve, {"features": "ab"}), (bm.plot_surface, {})]:
        drawn = plot(curve, shuffled, **options).collections[0].get_offsets()
        assert_array_equal(drawn, VALUES[:14, :2])
    expected = np.average(curve.score_samples(FRAME), weights=y)
    assert curve.score(FRAME, sample_weight=shuffled) == pytest.approx(expected)
    plt.close("all")


@cache
def get_structured_fit(name):
    fit_with, values = ARGUMENTS[name]
    return fit_with(FRAME, values)


@pytest.mark.parametrize("name", ["times", "row prior"])
@pytest.mark.parametrize("method", ["transform", "impute", "score_samples"])
def test_training_row_keeps_side_input_in_any_slice_or_order(name, method):
    predict = getattr(get_structured_fit(name), method)
    whole, anonymous = np.asarray(predict(FRAME)), np.asarray(predict(VALUES[::-1]))[::-1]
    assert not np.allclose(whole, anonymous)
    assert_array_equal(predict(VALUES), whole)
    for rows in (ORDER, ORDER[:9], [21], [3, 21]):
        assert_allclose(predict(FRAME.iloc[rows]), whole[rows], atol=1e-8)
    assert_allclose(predict(FRAME.astype("float32")[15:25]), whole[15:25], atol=1e-3)
    mixed = pd.concat([FRAME[18:22], FRAME[18:22].add_prefix("new", axis=0)])
    assert_allclose(predict(mixed), np.concatenate([whole[18:22], anonymous[18:22]]), atol=1e-8)


def test_reused_label_with_other_values_is_a_new_row():
    fit, other = get_structured_fit("row prior"), FRAME[:5] + 0.5
    assert_array_equal(fit.transform(other), fit.transform(other.to_numpy()))
    fit = ARGUMENTS["row prior"][0](default := pd.DataFrame(VALUES), PRIOR_MEAN)
    assert_allclose(fit.transform(default[20:23]), fit.transform(VALUES)[20:23])
    for other in (default[:30] + 0.5, default[:3] * np.nan):
        assert_array_equal(fit.transform(other), fit.transform(other.to_numpy()))


def test_repeated_labels_are_matched_by_values_or_rejected():
    frame = FRAME.set_axis(["a", "b"] * 20)
    fit = ARGUMENTS["times"][0](frame, TIMES)
    assert_allclose(fit.transform(frame[3:9]), fit.transform(frame)[3:9])
    with pytest.raises(ValueError, match="2 training rows have the label 'a'"):
        fit.transform(frame[18:21])


def test_slice_with_explicit_times_equals_slice_of_whole():
    fit = get_structured_fit("times")
    assert_allclose(fit.transform(VALUES[ORDER], times=TIMES[ORDER]), fit.transform(FRAME)[ORDER])


@pytest.mark.parametrize("start", ["2024-01-01", "1500-01-01"])
def test_naive_and_aware_times_do_not_mix(start, tmp_path):
    naive = pd.date_range(start, periods=40, freq="h", unit="s")
    aware = naive.tz_localize("Etc/GMT-9")
    for training, other in [(naive, aware), (aware, naive)]:
        bm.GPLVM(**FAST_OPTIONS).fit(VALUES, times=training).save(tmp_path / "fit.nc")
        fit = bm.load(tmp_path / "fit.nc")
        with pytest.raises(ValueError, match=r"timezone-.*tz_localize"):
            fit.forecast(other)
    for same_instants in (aware.tz_convert("UTC"), pl.Series(aware.as_unit("us"))):
        assert_allclose(fit.forecast(same_instants), fit.forecast(aware))
    with pytest.raises(ValueError, match="mixes"):
        fit.forecast([naive[0], aware[0]])


FOLDS = KFold(2, shuffle=True, random_state=0)


@cache
def score_folds_with_times():
    return [
        bm.GPLVM(**FAST_OPTIONS)
        .fit(VALUES[train], times=TIMES[train])
        .score_samples(VALUES[test], times=TIMES[test])
        for train, test in FOLDS.split(VALUES)
    ]


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_metadata_routing_scores_with_times(in_pipeline):
    estimator = bm.GPLVM(**FAST_OPTIONS)
    estimator = make_pipeline(FunctionTransformer(), estimator) if in_pipeline else estimator
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(estimator, VALUES, cv=FOLDS, params={"times": TIMES})
    assert_allclose(scores, [fold.mean() for fold in score_folds_with_times()])


def test_score_warns_when_cross_validation_drops_times():
    with pytest.warns(UserWarning, match="enable_metadata_routing"):
        cross_val_score(bm.GPLVM(**FAST_OPTIONS), VALUES, cv=FOLDS, params={"times": TIMES})


def test_fit_transform_passes_side_inputs():
    expected, times = get_structured_fit("times").transform(FRAME), attach_labels(TIMES).iloc[ORDER]
    assert_allclose(bm.GPLVM(**FAST_OPTIONS).fit_transform(FRAME, times=times), expected)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(bm.GPLVM(**FAST_OPTIONS), FunctionTransformer())
        assert_allclose(pipeline.fit_transform(FRAME, times=times), expected)


def test_compare_passes_times():
    expected, fit = np.concatenate(score_folds_with_times()).sum(), get_structured_fit("times")
    models, times = {"times": clone(fit), "linear": bm.PPCA()}, attach_labels(TIMES).iloc[ORDER]
    assert bm.compare(models, FRAME, cv=FOLDS, times=times).elpd["times"] == pytest.approx(expected)
    assert bm.compare([fit], FRAME, cv=FOLDS).elpd.item() == pytest.approx(expected)
    new = VALUES[:9] + 0.1
    held_out = bm.compare([fit], new, times=TIMES[:9]).elpd.item()
    assert held_out == pytest.approx(fit.score_samples(new, times=TIMES[:9]).sum())
    with pytest.raises(ValueError, match="needs the times"):
        bm.compare([fit], new)


@pytest.mark.slow
def test_compare_passes_row_priors_labels_and_weights():
    models = {
        name: bm.GPLVM(priors=build_row_prior(mean), random_state=0)
        for name, mean in {"right": PRIOR_MEAN, "shuffled": PRIOR_MEAN[ORDER]}.items()
    }
    assert bm.compare(models, VALUES, cv=FOLDS).index[0] == "right"
    y, weights = ARGUMENTS["y"][1], np.arange(1.0, 41)
    classifier, curve, expected = (
        bm.SupervisedGPLVM(cv=None, **FAST_OPTIONS),
        bm.PrincipalCurve(),
        0,
    )
    for train, test in FOLDS.split(VALUES):
        scores = [
            clone(classifier).fit(VALUES[train], y[train]).score_samples(VALUES[test]),
            clone(curve)
            .fit(VALUES[train], sample_weight=weights[train])
            .score_samples(VALUES[test]),
        ]
        expected += scores @ weights[test] / weights.mean()
    X_complete = bm.compare({0: classifier, 1: curve}, VALUES, cv=FOLDS, y=y, sample_weight=weights)
    assert_allclose(X_complete.elpd[[0, 1]], expected)


def test_compare_matches_views_by_name():
    first, second = VALUES[:, :2], VALUES[:, 2:]
    settings, new = {"n_inducing": 5, **FAST_OPTIONS}, {"b": second[30:], "a": first[30:]}
    models = {
        "ab": bm.MultiViewGPLVM(2, **settings).fit({"a": first[:30], "b": second[:30]}),
        "ba": bm.MultiViewGPLVM(2, **settings).fit({"b": second[:30], "a": first[:30]}),
    }
    expected = [model.score_samples(new).sum() for model in models.values()]
    models["joined"] = bm.PPCA().fit(VALUES[:30])
    expected.append(models["joined"].score_samples(VALUES[30:]).sum())
    assert_allclose(bm.compare(models, new).elpd[list(models)], expected)
