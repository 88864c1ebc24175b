"""ADVI's hyperparameter intervals on 100 rows, against the truth and against NUTS."""

import time
import warnings

import numpy as np
from common import index_cases, load_split, parse_arguments, print_metrics

import bayesmanifold as bm

ROW_COUNT, FIRST_SEED = 100, 3000
NOISE_LEVELS = np.geomspace(0.01, 0.1, 20)
SIMULATORS = {"saddle": bm.datasets.make_saddle, "manifold": bm.datasets.make_manifold}
HYPERPARAMETERS = ("noise_sd", "lengthscale", "amplitude")
LENGTHS = {"advi": {}, "nuts": {}}


def simulate_data(name, index):
    noise, seed = NOISE_LEVELS[index], FIRST_SEED + index
    return SIMULATORS[name](ROW_COUNT, noise=noise, random_state=seed)[0]


def fit_quantiles(X, inference, seed=0):
    """Return each hyperparameter's 5, 50 and 95% quantiles, and the fit's CPU seconds."""
    # One core keeps every chain in this process, where `process_time` counts it.
    model = bm.GPLVM(inference=inference, cores=1, random_state=seed, progressbar=False)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=bm.DiagnosticWarning):
        model.set_params(**LENGTHS[inference]).fit(X)
    seconds, posterior = time.process_time() - start, model.idata_["posterior"]
    levels = [0.05, 0.5, 0.95]
    return {name: np.quantile(posterior[name], levels) for name in HYPERPARAMETERS}, seconds


def print_quantiles(label, quantiles, **metrics):
    formatted = {name: "/".join(f"{q:.3g}" for q in values) for name, values in quantiles.items()}
    print_metrics(label, **formatted, **metrics)


def measure_noise_coverage(_):
    for name in SIMULATORS:
        results = []
        for index, noise in enumerate(NOISE_LEVELS):
            quantiles, seconds = fit_quantiles(simulate_data(name, index), "advi", index)
            print_quantiles(f"{name} {index}", quantiles, truth=noise, cpu_seconds=seconds)
            results.append([*quantiles["noise_sd"] / noise, seconds])
        low, median, high, seconds = np.transpose(results)
        print_metrics(
            f"{name}, summary",
            covered_of_20=int(np.sum((low < 1) & (high > 1))),
            median_ratio=np.median(median),
            median_cpu_seconds=np.median(seconds),
            max_cpu_seconds=seconds.max(),
        )


def measure_against_nuts(data_directory):
    sets = {name: simulate_data(name, 10) for name in SIMULATORS}
    sets["oil"] = load_split(data_directory, "oil", ROW_COUNT)[0]
    for name, X in sets.items():
        for inference in LENGTHS:
            quantiles, seconds = fit_quantiles(X, inference)
            print_quantiles(f"{name}, {inference}", quantiles, cpu_seconds=seconds)


if __name__ == "__main__":
    cases = index_cases(measure_noise_coverage, measure_against_nuts)
    arguments = parse_arguments(__doc__, cases)
    for name in arguments.only:
        cases[name](arguments.data)
