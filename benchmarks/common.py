"""Data, metrics, timing and reporting that the benchmarks share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

THREAD_COUNTS = sorted({1, os.cpu_count()})
Z_90 = 1.6449  # the half-width of a central 90% normal interval, in standard deviations


def parse_arguments(description, cases, *, data=True, peers=False, sets=None):
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="directory of .npz data sets")
    if peers:
        parser.add_argument("peer_python", help="a Python with GPflow, GPyTorch and ppca-rs")
    if sets:
        parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases))
    return parser.parse_args()


def index_cases(*functions):
    """Return the functions by their command-line names, which omit the prefix `measure_`."""
    return {function.__name__.removeprefix("measure_"): function for function in functions}


def load_split(data_directory, name, row_count=None):
    """Return training rows and labels, then held-out ones: oil's test set, or a random tenth."""
    archive = np.load(data_directory / f"{name}.npz")
    X = archive["X"].reshape(len(archive["X"]), -1).astype(float)
    y = archive["y"] if "y" in archive else np.zeros(len(X), int)
    if name == "oil":
        return X[:row_count], y[:row_count], archive["X_test"], archive["y_test"]
    order = np.random.default_rng(0).permutation(len(X))
    test, train = order[: len(X) // 10], np.sort(order[len(X) // 10 :][:row_count])
    return X[train], y[train], X[test], y[test]


def mask_entries(X, fraction=0.3, seed=0):
    """Return X with a random `fraction` of its entries missing, and their mask."""
    is_masked = np.random.default_rng(seed).random(X.shape) < fraction
    return np.where(is_masked, np.nan, X), is_masked


def compute_rmse(predicted, expected, mask=...):
    return float(np.sqrt(np.mean((predicted - expected)[mask] ** 2)))


def compute_coverage(mean, sd, expected, mask=...):
    """Return the fraction of entries inside their normal 90% intervals."""
    return float(np.mean((np.abs(mean - expected) < Z_90 * sd)[mask]))


def count_neighbor_errors(latent, y):
    """Count the rows whose nearest latent neighbor has another class."""
    return int(np.sum(y[KDTree(latent).query(latent, [2])[1][:, 0]] != y))


def count_test_errors(latent, y, test_latent, y_test):
    """Count the test rows whose nearest training row in the latent space has another class."""
    return int(np.sum(y[KDTree(latent).query(test_latent)[1]] != y_test))


def time_call(function):
    """Return the elapsed seconds and the result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_median(function, repeats=5):
    """Return the median seconds, after one warm-up call."""
    function()
    return float(np.median([time_call(function)[0] for _ in range(repeats)]))


def time_best_threads(function, repeats=5):
    """Return the minimum of `time_median` over BLAS thread counts, and that count."""
    times = []
    for thread_count in THREAD_COUNTS:
        with threadpool_limits(thread_count):
            times.append((time_median(function, repeats), thread_count))
    return min(times)


def time_cold_start(library, **options):
    """Return the median seconds and log-likelihood of a saddle fit in a new process."""
    with tempfile.TemporaryDirectory() as cache:
        options |= {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        script = "workers/first_fit.py"
        runs = [time_call(lambda: run_script(script, library, **options)) for _ in range(3)]
    return tuple(np.median(runs, axis=0))


def run_script(script, *arguments, python=sys.executable, threads=None, **environment):
    """Run a script of this directory in a new process, and parse its last line as JSON."""
    if threads:
        environment |= dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(threads))
    command = [python, Path(__file__).parent / script, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def print_metrics(label, **metrics):
    fields = (f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}" for k, v in metrics.items())
    print(f"{label}:", *fields, flush=True)
