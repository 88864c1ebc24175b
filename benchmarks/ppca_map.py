"""pPCA by MAP: complete data against scikit-learn's PCA, missing values against ppca-rs."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    index_cases,
    mask_entries,
    parse_arguments,
    print_metrics,
    run_script,
    time_best_threads,
    time_call,
    time_median,
)
from sklearn.decomposition import PCA

import bayesmanifold as bm

SHAPES = [(100_000, 100), (1_000_000, 20), (20_000, 500), (3000, 5000), (500, 20_000)]


def measure_complete(_):
    for shape in SHAPES:
        X = bm.datasets.make_linear(*shape, 5, random_state=0)[0]
        ours = time_median(partial(bm.PPCA(5).fit, X), 31)
        peer = time_best_threads(partial(PCA(5).fit, X), 31)[0]
        print_metrics(f"{shape}", ours=ours, scikit_learn=peer, speedup=peer / ours)


def measure_missing(peer_python):
    X = mask_entries(bm.datasets.make_linear(20_000, 200, 10, random_state=0)[0], 0.2)[0]
    seconds, fit = time_call(lambda: bm.PPCA(10).fit(X))
    print_metrics("missing, ours", seconds=seconds, log_likelihood=f"{fit.log_likelihood_:.1f}")
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory) / "X.npy", X)
        target, timeout = fit.log_likelihood_ - 1, 40 * seconds
        peer = run_script("workers/rust_ppca.py", path, 10, target, timeout, python=peer_python)
    print_metrics(
        "missing, ppca-rs",
        **peer,
        log_likelihood_deficit=fit.log_likelihood_ - peer["log_likelihood"],
    )


if __name__ == "__main__":
    cases = index_cases(measure_complete, measure_missing)
    arguments = parse_arguments(__doc__, cases, data=False, peers=True)
    for name in arguments.only:
        cases[name](arguments.peer_python)
