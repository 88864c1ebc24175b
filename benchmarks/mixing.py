"""NUTS with default settings, against the textbook PyMC models. Every run has empty caches."""

import tempfile
from pathlib import Path

import numpy as np
from common import parse_arguments, print_metrics, run_script

import bayesmanifold as bm

BOTH, OURS = ("ours", "textbook"), ("ours",)


def make_file_loader(name, shuffle=False):
    def load(directory):
        X = np.load(directory / f"{name}.npz")["X"]
        return np.random.default_rng(0).permutation(X, axis=1) if shuffle else X

    return load


def load_saddle(_):
    return bm.datasets.make_saddle(100, random_state=1)[0]


CASES = {
    "ppca_oil": ("ppca", make_file_loader("oil"), 3, BOTH),
    "ppca_guo": ("ppca", make_file_loader("guo"), 5, BOTH),
    "ppca_oil_shuffled": ("ppca", make_file_loader("oil", shuffle=True), 3, OURS),
    "ppca_guo_shuffled": ("ppca", make_file_loader("guo", shuffle=True), 5, OURS),
    "saddle_100": ("gplvm", load_saddle, 2, BOTH),
}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, CASES)
    for name in arguments.only:
        family, load, rank, sides = CASES[name]
        for side in sides:
            with tempfile.TemporaryDirectory() as directory:
                np.save(path := Path(directory) / "X.npy", load(arguments.data))
                metrics = run_script(
                    "workers/sample.py",
                    *(side, family, path, rank),
                    threads=1,
                    PYTENSOR_FLAGS=f"base_compiledir={directory}",
                )
            print_metrics(f"{name}, {side}", **metrics)
