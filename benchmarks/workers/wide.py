"""Time one estimator through everything that users call, in a new process."""

import json
import resource
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_s_curve

import bayesmanifold as bm

FEATURE_COUNT, MAX_REPEAT_SECONDS = 24, 1.5
# Chains of a fixed length, so that a row measures speed and not mixing.
CHAIN_LENGTHS = {"map": {}, "advi": {}, "nuts": {"chains": 2, "tune": 100, "draws": 100}}
REQUIRED_ATTRIBUTES = {
    "plot_surface": "sample",
    "plot_loadings": "components_",
    "plot_relevance": "relevance_",
    "plot_curve": "curve_",
    "plot_features": "curve_",
    "plot_projections": "projections_",
    "plot_kernel_weights": "classes_",
    "plot_reliability": "classes_",
}


def simulate_data(row_count, ordered, feature_count=FEATURE_COUNT):
    """Embed the S curve linearly. No default was tuned on it."""
    rng = np.random.default_rng(0)
    points, parameter = make_s_curve(row_count, random_state=0)
    if ordered:
        steps = np.arange(row_count)
        parameter = 4.5 * np.sin(steps / 23)
        points = np.c_[
            np.sin(parameter), 1 + np.sin(steps / 9.1), np.sign(parameter) * (np.cos(parameter) - 1)
        ]
    return rng.normal(points @ rng.normal(size=(3, feature_count)), 0.2), parameter


def build_estimator(name, parameter, feature_count=FEATURE_COUNT, class_count=4):
    """Return the estimator, and what its `fit` takes besides X."""
    prior = "Normal", {"mu": np.c_[np.round(parameter), 0 * parameter], "sigma": 1}
    special = {
        "times": (bm.GPLVM(), {"times": np.arange(len(parameter))}),
        "row_prior": (bm.GPLVM(priors={"latent": prior}), {}),
        "back_constraint": (bm.GPLVM(back_constraint=True), {}),
        "MultiViewGPLVM": (bm.MultiViewGPLVM(view_sizes=(feature_count // 2,) * 2), {}),
    }
    edges = np.linspace(-4, 4, class_count + 1)[1:-1]
    return special.get(name) or (getattr(bm, name)(), {"y": np.digitize(parameter, edges)})


def estimate_operations(fit, test_count):
    """Estimate the minimum floating-point operations of the fit, and of a prediction."""
    result, (row_count, rank) = fit._fit, fit.embedding_.shape
    model, name, tree = result.model, type(fit).__name__, fit.idata_
    posterior = tree["posterior"]
    if "GPLVM" not in name:
        width = 100 if "Principal" in name else rank
        step, point, setup = (
            4 * row_count * fit.n_features_in_ * width,
            2 * fit.n_features_in_ * width,
            0,
        )
    else:
        count = getattr(model, "inducing_count", None) or row_count
        step = (
            row_count**3
            if count == row_count
            else 4 * row_count * count * (count + fit.n_features_in_)
        )
        step *= len(getattr(fit, "views_", "1")) * (1 + rank * ("latent_sd" in posterior))
        point, setup = count * (count + 2 * fit.n_features_in_), step / 2
        if getattr(model, "blocks", None):
            step, point = row_count * 400**2, 2 * count * rank
    steps = tree["sample_stats"]["n_steps"].sum() * 2 if fit.inference == "nuts" else fit.n_iter_
    steps *= 32 if fit.inference == "advi" else 1
    draw_count = 1 if fit.inference == "map" else result.factory.draw_count
    return {"fit": float(steps * step), "rows": float(draw_count * (setup + test_count * point))}


def collect_calls(fit, X_test, path, has_times):
    X_missing = np.where(np.random.default_rng(0).random(X_test.shape) < 0.2, np.nan, X_test)
    methods = {
        "transform": lambda: fit.transform(X_test),
        "transform_sd": lambda: fit.transform(X_test, return_std=True),
        "inverse_transform": lambda: fit.inverse_transform(fit.embedding_[: len(X_test)], True),
        "impute": lambda: fit.impute(X_missing, return_std=True),
        "score_samples": lambda: fit.score_samples(X_test),
        "sample": lambda: fit.sample(len(X_test)),
        "predict": lambda: fit.predict(X_test),
        "predict_proba": lambda: fit.predict_proba(X_test),
        "decision_function": lambda: fit.decision_function(X_test, return_std=True),
        "diagnose": fit.diagnose,
        "idata_": lambda: fit.idata_,
        "model_": lambda: fit.model_,
        "save": lambda: fit.save(path),
    }
    available = {
        k: call for k, call in methods.items() if hasattr(type(fit), k.removesuffix("_sd"))
    }
    if has_times:
        available["forecast"] = lambda: fit.forecast(np.arange(len(X_test)) + 0.5, return_std=True)
    if hasattr(fit, "score_samples"):
        available["compare"] = lambda: bm.compare({"fit": fit}, X_test)
    available["load"] = lambda: bm.load(path)
    for plot in (name for name in bm.__all__ if name.startswith("plot_")):
        if hasattr(fit, REQUIRED_ATTRIBUTES.get(plot, "fit")):
            available[plot] = partial(render_plot, getattr(bm, plot), fit)
    return available


def render_plot(plot, fit):
    np.ravel(plot(fit))[0].figure.canvas.draw()


def time_twice(call):
    """A slow call is not repeated."""
    times = []
    while len(times) < 2 and sum(times) < MAX_REPEAT_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        plt.close("all")
    return times


if __name__ == "__main__":
    name, inference, row_count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    axis = sys.argv[4]
    feature_count = FEATURE_COUNT * (10 if axis == "features" else 1)
    warnings.simplefilter("ignore", bm.DiagnosticWarning)
    X, parameter = simulate_data(row_count + row_count // 5, name == "times", feature_count)
    fit, side_inputs = build_estimator(
        name, parameter[:row_count], feature_count, 40 if axis == "classes" else 4
    )
    if axis == "components" and "n_components" in fit.get_params() and name != "row_prior":
        fit.set_params(n_components=20)
    if axis == "missing":
        X[:row_count][np.random.default_rng(1).random((row_count, feature_count)) < 0.15] = np.nan
    fit.set_params(
        inference=inference, random_state=0, progressbar=False, **CHAIN_LENGTHS[inference]
    )
    seconds = {"fit": time_twice(lambda: fit.fit(X[:row_count], **side_inputs))}
    with tempfile.TemporaryDirectory() as directory:
        calls = collect_calls(fit, X[row_count:], Path(directory) / "fit.nc", name == "times")
        seconds |= {call: time_twice(function) for call, function in calls.items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    operations = estimate_operations(fit, row_count // 5)
    print(json.dumps({"seconds": seconds, "peak": peak, "operations": operations}))
