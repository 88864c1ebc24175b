"""Factor analysis: the structure of bfi's 25 items, and speed against scikit-learn's."""

from functools import partial

import numpy as np
from common import (
    index_cases,
    parse_arguments,
    print_metrics,
    time_best_threads,
    time_call,
    time_median,
)
from sklearn import decomposition
from sklearn.preprocessing import scale

import bayesmanifold as bm

#: scikit-learn gets the largest of these that brings it within `MAX_DEFICIT` nats of our fit.
PEER_TOLERANCES = 10.0 ** -np.arange(7)
MAX_DEFICIT = 1.0


def load_items(data_directory):
    archive = np.load(data_directory / "bfi.npz")
    return archive["X"][:, :25], archive["trait"][:25]


def measure_structure(data_directory):
    X, traits = load_items(data_directory)
    seconds, fit = time_call(lambda: bm.FactorAnalysis("auto").fit(X))
    print_metrics("bfi, auto", factors=fit.n_components_, seconds=seconds)
    factors = np.abs(bm.FactorAnalysis(5, rotation="varimax").fit(X).components_).argmax(axis=0)
    modes = np.array([np.bincount(factors[traits == trait]).argmax() for trait in range(5)])
    on_trait = int(np.sum(factors == modes[traits]))
    print_metrics("bfi, varimax", items_on_trait=on_trait, distinct_factors=len(set(modes)))


def compare_speed(label, X, rank):
    """Time both of scikit-learn's solvers, each stopped as early as its likelihood allows."""
    ours = bm.FactorAnalysis(rank)
    seconds = time_median(partial(ours.fit, X))
    for method in ("randomized", "lapack"):
        for tolerance in PEER_TOLERANCES:
            peer = decomposition.FactorAnalysis(rank, tol=tolerance, svd_method=method).fit(X)
            if (deficit := ours.log_likelihood_ - peer.score(X) * len(X)) < MAX_DEFICIT:
                break
        peer_seconds = time_best_threads(partial(peer.fit, X))[0]
        print_metrics(
            f"{label}, {rank} factors, {method}",
            ours=seconds,
            scikit_learn=peer_seconds,
            speedup=peer_seconds / seconds,
            log_likelihood_deficit=deficit,
        )


def measure_speed(data_directory):
    X = load_items(data_directory)[0]
    for rank in (5, 8):
        compare_speed("bfi's complete rows", X[~np.isnan(X).any(axis=1)], rank)
    compare_speed("gasoline", scale(np.load(data_directory / "gasoline.npz")["X"]), 3)
    compare_speed("20000 x 100", bm.datasets.make_linear(20_000, 100, 5, random_state=0)[0], 5)


if __name__ == "__main__":
    cases = index_cases(measure_structure, measure_speed)
    arguments = parse_arguments(__doc__, cases)
    for name in arguments.only:
        cases[name](arguments.data)
