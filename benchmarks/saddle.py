"""The saddle: a cold start compared with GPy, and unfolding from random initializations."""

import numpy as np
from common import THREAD_COUNTS, index_cases, parse_arguments, print_metrics, time_cold_start
from scipy.spatial import procrustes

import bayesmanifold as bm

MAX_DISPARITY = 0.15  # Procrustes disparity from the truth; a folded embedding is above 0.3


def measure_first_fit():
    for library, thread_counts in {"ours": [None], "gpy": THREAD_COUNTS}.items():
        seconds, log_likelihood = min(time_cold_start(library, threads=n) for n in thread_counts)
        print_metrics(f"new process, {library}", seconds=seconds, log_likelihood=log_likelihood)


def measure_unfolding():
    for noise in (0.01, 0.05, 0.1):
        disparities = []
        for seed in range(100, 120):
            X, truth = bm.datasets.make_saddle(noise=noise, random_state=seed)
            fit = bm.GPLVM(init="random", random_state=seed).fit(X)
            disparities.append(procrustes(truth, fit.embedding_)[2])
        unfolded = int(np.sum(np.array(disparities) < MAX_DISPARITY))
        print_metrics(f"noise {noise}", unfolded_of_20=unfolded, worst_disparity=max(disparities))


if __name__ == "__main__":
    cases = index_cases(measure_first_fit, measure_unfolding)
    for name in parse_arguments(__doc__, cases, data=False).only:
        cases[name]()
