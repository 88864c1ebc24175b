"""One case of regression.py, through the public API: `regression_cases.py CASE DATA SEED`.

With no arguments, it imports every estimator and prints the package's path.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    compute_rmse,
    count_neighbor_errors,
    count_test_errors,
    index_cases,
    load_split,
    mask_entries,
    time_call,
    time_median,
)
from curves import compute_rank_correlation, simulate_random_curve
from images import load_protocol_split
from workers.sparse_peer import compute_nearest_row_error
from workers.wide import simulate_data

import bayesmanifold as bm


def measure_gplvm(data_directory, options):
    X, y, _, _ = load_split(data_directory, "oil")
    seconds, fit = time_call(partial(bm.GPLVM(**options).fit, X))
    errors = count_neighbor_errors(fit.embedding_, y)
    return {"seconds": seconds, "neighbor_errors": errors, "log_likelihood": fit.log_likelihood_}


def measure_back_constraint(data_directory, options):
    X, y, X_test, y_test = load_split(data_directory, "oil")
    seconds, fit = time_call(partial(bm.GPLVM(back_constraint="kernel", **options).fit, X))
    errors = count_test_errors(fit.embedding_, y, fit.transform(X_test), y_test)
    return {"seconds": seconds, "test_errors": errors, "log_likelihood": fit.log_likelihood_}


def measure_ppca_nuts(data_directory, options):
    import arviz as az

    X = load_split(data_directory, "oil")[0]
    seconds, fit = time_call(partial(bm.PPCA(3, inference="nuts", **options).fit, X))
    posterior, names = fit.idata_["posterior"], ["loadings", "mu", "noise_sd"]
    ess, rhat = az.ess(fit.idata_, var_names=names), az.rhat(fit.idata_, var_names=names)
    min_ess = min(float(ess[name].min()) for name in names)
    return {
        "seconds": seconds,
        "ess_per_second": min_ess / posterior.attrs["sampling_time"],
        "r_hat": max(float(rhat[name].max()) for name in names),
    }


def measure_multi_kernel(data_directory, options):
    images, y, test_images, y_test = load_protocol_split(data_directory, "mnist", 0)
    seconds, fit = time_call(partial(bm.MultiKernelGPLVM(**options).fit, images, y))
    predict_seconds, accuracy = time_call(partial(fit.score, test_images, y_test))
    return {"seconds": seconds, "predict_seconds": predict_seconds, "accuracy": accuracy}


def measure_curve(_, options):
    X, latent = simulate_random_curve(100_000, 10, 0.2, 0)
    fit = bm.PrincipalCurve(**options)
    seconds = time_median(lambda: fit.fit(X).embedding_)
    correlation = compute_rank_correlation(fit.embedding_, latent)
    return {"seconds": seconds, "rank_correlation": correlation, "d2": fit.d2_}


def measure_ppca(_, options):
    X, fit = bm.datasets.make_linear(100_000, 100, 5, random_state=0)[0], bm.PPCA(5, **options)
    seconds = time_median(partial(fit.fit, X), 31)
    return {"seconds": seconds, "log_likelihood": fit.log_likelihood_}


def fit_gplvm(X, held_out, options, estimator=bm.GPLVM):
    """Held-out entries come from the nearest fitted row, which every release computes alike."""
    seconds, fit = time_call(partial(estimator(**options).fit, X))
    fitted = fit.inverse_transform(fit.embedding_[:5000])
    return {"seconds": seconds, "held_out_error": compute_nearest_row_error(fitted, held_out)}


def compare_missing(X, fraction, options):
    X, held_out = X[: -len(X) // 5], X[-len(X) // 5 :]
    bm.GPLVM(**options).fit(X[:30])  # Neither time should include the imports.
    complete = fit_gplvm(X, held_out, options)
    incomplete = fit_gplvm(mask_entries(X, fraction)[0], held_out, options)
    return incomplete | {"complete_seconds": complete["seconds"]}


def measure_missing_tall(data_directory, options):
    X = np.load(data_directory / "pima.npz")["X"]
    return compare_missing(np.nan_to_num((X - np.nanmean(X, 0)) / np.nanstd(X, 0)), 0.15, options)


def measure_missing_wide(_, options):
    return compare_missing(bm.datasets.make_manifold(250, 1000, random_state=0)[0], 0.2, options)


def measure_surplus_components(_, options):
    X = bm.datasets.make_linear(300, 300, 5, random_state=0)[0]
    X_missing, is_masked = mask_entries(X, 0.2)
    seconds, fit = time_call(partial(bm.PPCA(50, **options).fit, X_missing))
    fitted = fit.inverse_transform(fit.embedding_)
    error = compute_rmse(fitted, X, is_masked)
    return {"seconds": seconds, "held_out_error": error, "log_likelihood": fit.log_likelihood_}


def measure_exact_limit(data_directory, options):
    X, _, held_out, _ = load_split(data_directory, "usps", 2000)
    return fit_gplvm(X, held_out, options)


def measure_hundred_thousand(_, options, row_count=100_000):
    X = bm.datasets.make_manifold(row_count + 1000, 50, random_state=0)[0]
    return fit_gplvm(X[1000:], X[:1000], options)


def measure_million(_, options):
    return measure_hundred_thousand(_, options, 1_000_000)


def measure_supervised(_, options):
    X, parameter = simulate_data(11_000, ordered=False)
    y = np.digitize(parameter, [-2, 0, 2])
    seconds, fit = time_call(partial(bm.SupervisedGPLVM(**options).fit, X[1000:], y[1000:]))
    return {"seconds": seconds, "accuracy": fit.score(X[:1000], y[:1000])}


def measure_views(_, options):
    X = simulate_data(11_000, ordered=False)[0]
    return fit_gplvm(X[1000:], X[:1000], options | {"view_sizes": (12, 12)}, bm.MultiViewGPLVM)


def measure_transform(data_directory, options):
    X, _, held_out, _ = load_split(data_directory, "frey", 1000)
    fit = bm.GPLVM(10, max_iter=25, **options).fit(X)
    seconds, latent = time_call(partial(fit.transform, held_out))
    return {"seconds": seconds, "error": compute_rmse(fit.inverse_transform(latent), held_out)}


def measure_after_nuts(data_directory, options):
    X, _, held_out, _ = load_split(data_directory, "oil", 100)
    fit = bm.GPLVM(inference="nuts", chains=4, draws=16, tune=40, **options).fit(X)
    rows = mask_entries(held_out[:40])[0]
    calls = {name: partial(getattr(fit, name), rows) for name in ("transform", "impute")}
    return {f"{name}_seconds": time_median(call, 3) for name, call in calls.items()}


CASES = index_cases(
    measure_gplvm,
    measure_back_constraint,
    measure_ppca_nuts,
    measure_multi_kernel,
    measure_curve,
    measure_ppca,
    measure_missing_tall,
    measure_missing_wide,
    measure_surplus_components,
    measure_exact_limit,
    measure_hundred_thousand,
    measure_million,
    measure_supervised,
    measure_views,
    measure_transform,
    measure_after_nuts,
)

if __name__ == "__main__":
    if len(sys.argv) == 1:
        for name in bm.__all__:
            getattr(bm, name)
        print(json.dumps(bm.__file__))
    else:
        options = {"random_state": int(sys.argv[3]), "progressbar": False}
        print(json.dumps(CASES[sys.argv[1]](Path(sys.argv[2]), options), default=float))
