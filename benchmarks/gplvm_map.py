"""The GPLVM by MAP compared with GPy: fit, imputation of held-out rows, and transform."""

import GPy
import numpy as np
from common import (
    compute_rmse,
    count_neighbor_errors,
    count_test_errors,
    load_split,
    mask_entries,
    parse_arguments,
    print_metrics,
    time_best_threads,
    time_call,
)
from threadpoolctl import threadpool_limits

import bayesmanifold as bm

# usps was first run after the defaults were fixed.
TRAINING_ROWS = {"guo": None, "oil": None, "usps": 800, "frey": None}
MAX_IMPUTED_ROWS = 200


def compare_with_gpy(data_directory, name):
    X, y, X_test, y_test = load_split(data_directory, name, TRAINING_ROWS[name])
    expected = X_test[:MAX_IMPUTED_ROWS]
    X_missing, is_masked = mask_entries(expected)

    seconds, fit = time_call(lambda: bm.GPLVM(progressbar=False).fit(X))
    ours = {"seconds": seconds, "log_likelihood": fit.log_likelihood_, "iterations": fit.n_iter_}
    if name == "oil":
        ours["transform_seconds"], test_latent = time_call(lambda: fit.transform(X_test))
        ours["transform_errors"] = count_test_errors(fit.embedding_, y, test_latent, y_test)
        ours["pca_errors"] = count_neighbor_errors(bm.DualPPCA().fit(X).embedding_, y)
    rmse = compute_rmse(fit.impute(X_missing), expected, is_masked)
    print_metrics(
        f"{name} ours", **ours, errors=count_neighbor_errors(fit.embedding_, y), rmse=rmse
    )

    # GPy neither centers nor scales, and its initial values assume data of about unit size.
    mean, scale = X.mean(axis=0), np.sqrt(X.var(axis=0).mean()) if X.max() > 100 else 1.0
    np.random.seed(0)  # noqa: NPY002  GPy draws from the global generator
    trial = GPy.models.GPLVM((X - mean) / scale, 2)
    threads = time_best_threads(trial.parameters_changed)[1]

    def fit_gpy():
        model = GPy.models.GPLVM((X - mean) / scale, 2)
        model.optimize()
        return model

    def infer_latent(rows):
        return np.asarray(model.infer_newX((rows - mean) / scale)[0])

    with threadpool_limits(threads):
        peer_seconds, model = time_call(fit_gpy)
        latent = np.asarray(model.X)
        peer = {"seconds": peer_seconds, "threads": threads, "speedup": peer_seconds / seconds}
        peer["log_likelihood"] = float(model.log_likelihood() - X.size * np.log(scale))
        if name == "oil":
            peer["transform_seconds"], test_latent = time_call(lambda: infer_latent(X_test))
            peer["transform_errors"] = count_test_errors(latent, y, test_latent, y_test)
        # GPy takes rows with missing values only one at a time.
        test_latent = np.vstack([infer_latent(row[None]) for row in X_missing])
        imputed = model.predict(test_latent)[0] * scale + mean
    rmse = compute_rmse(imputed, expected, is_masked)
    print_metrics(f"{name} GPy", **peer, errors=count_neighbor_errors(latent, y), rmse=rmse)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, TRAINING_ROWS)
    for name in arguments.only:
        compare_with_gpy(arguments.data, name)
