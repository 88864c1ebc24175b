"""Inducing points, the Bayesian GPLVM, missing values, minibatches and Dask."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    THREAD_COUNTS,
    compute_coverage,
    compute_rmse,
    count_neighbor_errors,
    index_cases,
    load_split,
    mask_entries,
    parse_arguments,
    print_metrics,
    run_script,
    time_best_threads,
    time_call,
)
from threadpoolctl import threadpool_limits
from workers.sparse_peer import compute_nearest_row_error

import bayesmanifold as bm

QUIET = {"progressbar": False, "random_state": 0}


def measure_bayesian(arguments):
    import GPy

    X, y, _, _ = load_split(arguments.data, "oil")
    seconds, fit = time_call(partial(bm.BayesianGPLVM(10, n_inducing=50, **QUIET).fit, X))
    errors = count_neighbor_errors(fit.embedding_[:, :2], y)
    metrics = {"bound": fit.log_likelihood_, "relevance": fit.relevance_.round(4).tolist()}
    print_metrics("oil, ours", seconds=seconds, errors=errors, **metrics)

    np.random.seed(0)  # noqa: NPY002  GPy draws from the global generator
    build = partial(GPy.models.BayesianGPLVM, X - X.mean(axis=0), 10, num_inducing=50)
    with threadpool_limits(time_best_threads(build().parameters_changed)[1]):
        model = build()
        peer_seconds = time_call(model.optimize)[0]
    bound, leading = model.log_likelihood().item(), np.argsort(model.kern.lengthscale)[:2]
    errors = count_neighbor_errors(np.asarray(model.X.mean)[:, leading], y)
    iterations = int(np.argmax(fit.idata_["history"]["objective"].to_numpy() > bound))
    with warnings.catch_warnings(action="ignore", category=bm.DiagnosticWarning):
        seconds_to_bound = time_call(partial(fit.set_params(max_iter=iterations).fit, X))[0]
    print_metrics(
        "oil, GPy",
        seconds=peer_seconds,
        errors=errors,
        bound=bound,
        our_seconds_to_bound=seconds_to_bound,
    )


def measure_against_exact(arguments):
    X, _, held_out, _ = load_split(arguments.data, "usps", 2500)
    X_missing, is_masked = mask_entries(truth := held_out[:300])
    for count in (None, "auto"):
        seconds, fit = time_call(partial(bm.GPLVM(n_inducing=count, **QUIET).fit, X))
        error = compute_rmse(fit.impute(X_missing), truth, is_masked)
        print_metrics(
            f"2500 usps rows, {count}", seconds=seconds, rmse=error, score=fit.score(truth)
        )


def measure_usps(arguments):
    """Each peer has ten times our seconds to reach our error, with as many inducing points."""
    X, _, held_out, _ = load_split(arguments.data, "usps")
    seconds, fit = time_call(partial(bm.GPLVM(**QUIET).fit, X))
    target = compute_nearest_row_error(fit.inverse_transform(fit.embedding_), held_out)
    print_metrics("usps, ours", seconds=seconds, error=target)
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory) / "split.npz", X, held_out)
        for peer, python in {"gpy": sys.executable, "gpytorch": arguments.peer_python}.items():
            script_arguments = "workers/sparse_peer.py", peer, path, target, 10 * seconds
            print_metrics(
                f"usps, {peer}",
                **run_script(*script_arguments, python=python, threads=THREAD_COUNTS[-1]),
            )


def measure_frey(arguments):
    """Titsias and Lawrence's protocol: 1000 frames to train, and 30 components."""
    X = np.load(arguments.data / "frey.npz")["X"].reshape(-1, 560).astype(float)
    X, truth = np.split(np.random.default_rng(0).permutation(X), [1000])
    X_missing, is_masked = mask_entries(truth, 0.5)
    for model in (bm.BayesianGPLVM(30, **QUIET), bm.GPLVM(**QUIET), bm.PPCA(30)):
        seconds = time_call(partial(model.fit, X))[0]
        impute_seconds, imputed = time_call(partial(model.impute, X_missing))
        error = np.abs(imputed - truth)[is_masked].mean()
        print_metrics(
            f"frey, {type(model).__name__}", seconds=seconds, impute=impute_seconds, mae=error
        )


def measure_missing(arguments):
    from sklearn.impute import IterativeImputer, KNNImputer

    X_missing, is_masked = mask_entries(truth := load_split(arguments.data, "oil")[0])
    for imputer in (KNNImputer(), IterativeImputer(max_iter=50, random_state=0)):
        print_metrics(
            type(imputer).__name__,
            rmse=compute_rmse(imputer.fit_transform(X_missing), truth, is_masked),
        )
    for model in (bm.PPCA(2), bm.GPLVM(**QUIET), bm.PPCA(10), bm.BayesianGPLVM(**QUIET)):
        seconds = time_call(partial(model.fit, X_missing))[0]
        imputed, sd = model.impute(X_missing, return_std=True)
        print_metrics(
            f"{type(model).__name__}({model.n_components_})",
            seconds=seconds,
            rmse=compute_rmse(imputed, truth, is_masked),
            coverage=compute_coverage(imputed, sd, truth, is_masked),
        )


def measure_million(_):
    with tempfile.TemporaryDirectory() as directory:
        X, truth = bm.datasets.make_manifold(1_000_000, 50, random_state=0)
        for row_count in (100_000, 1_000_000):
            np.save(data_path := Path(directory) / "X.npy", X[:row_count])
            np.save(latent_path := Path(directory) / "Z.npy", truth[:row_count])
            print_metrics(
                f"{row_count} rows", **run_script("workers/mapped_fit.py", data_path, latent_path)
            )


def measure_on_dask(_):
    """Two workers of 400 MB fit 3.2 GB, which is generated lazily, block by block."""
    import dask.array as da
    from distributed import Client, LocalCluster

    rng, shape = da.random.default_rng(0), (4_000_000, 100)
    latent = rng.normal(size=(shape[0], 5), chunks=(10_000, -1))
    loadings = np.random.default_rng(0).normal(size=(5, shape[1]))
    X = latent.map_blocks(np.dot, loadings, chunks=(10_000, shape[1]), dtype=float)
    X += rng.normal(size=shape, chunks=X.chunks)
    local = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "400MB"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster):
        seconds, fit = time_call(partial(bm.PPCA(5).fit, X))
    difference = np.abs(fit.components_ - bm.PPCA(5).fit(X.compute()).components_).max()
    print_metrics("pPCA on Dask", seconds=seconds, max_loading_difference=difference)


if __name__ == "__main__":
    cases = index_cases(
        measure_bayesian,
        measure_against_exact,
        measure_usps,
        measure_frey,
        measure_missing,
        measure_million,
        measure_on_dask,
    )
    arguments = parse_arguments(__doc__, cases, peers=True)
    for name in arguments.only:
        cases[name](arguments)
