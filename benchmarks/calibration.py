"""Coverage of credible intervals. Chains are shorter than the default, to allow many fits."""

import warnings

import numpy as np
from common import Z_90, index_cases, load_split, mask_entries, parse_arguments, print_metrics
from joblib import Parallel, delayed
from scipy.stats import kstest

import bayesmanifold as bm

SHORT_CHAIN = {"chains": 1, "tune": 150, "draws": 300}


def fit_estimator(estimator, X, inference, seed=0, **settings):
    lengths = SHORT_CHAIN if inference == "nuts" else {}
    model = estimator(inference=inference, random_state=seed, progressbar=False)
    with warnings.catch_warnings(action="ignore", category=bm.DiagnosticWarning):
        return model.set_params(**lengths | settings).fit(X)


def map_parallel(function, cases):
    return Parallel(-1)(delayed(function)(case) for case in cases)


def compute_ppca_ranks(seed):
    priors = {
        "loadings": ("Normal", {"sigma": 1}),
        "mu": ("Normal", {"sigma": 1}),
        "noise_sd": ("LogNormal", {"mu": -1, "sigma": 0.5}),
    }
    rng = np.random.default_rng(seed)
    loadings, mu, noise = rng.normal(size=(6, 2)), rng.normal(size=6), rng.lognormal(-1, 0.5)
    X = rng.normal(rng.normal(size=(40, 2)) @ loadings.T + mu, noise)
    X = mask_entries(X, 0.15 * (seed % 2), seed)[0]
    fit = fit_estimator(bm.PPCA, X, "nuts", seed, priors=priors, tune=None, draws=200)
    draws = {name: fit.idata_["posterior"][name].to_numpy() for name in priors}

    def compute_invariants(loadings, mu, noise_sd):
        covariance = (loadings @ loadings.mT)[..., 0, :2]
        return np.dstack([noise_sd, mu[..., 0], np.linalg.svdvals(loadings), covariance])

    truth = compute_invariants(loadings[None, None], mu, noise)
    return np.mean(compute_invariants(**draws) < truth, axis=(0, 1))


def measure_simulation_based(_):
    ranks = np.array(map_parallel(compute_ppca_ranks, range(150)))
    names = ["noise_sd", "mu", "first_length", "second_length", "variance", "covariance"]
    p_values = [float(kstest(column, "uniform").pvalue) for column in ranks.T]
    print_metrics(
        "pPCA, p of uniform ranks in 150 simulations", **dict(zip(names, p_values, strict=True))
    )


def check_noise_coverage(seed):
    noise = np.geomspace(0.01, 0.1, 30)[seed]
    X = bm.datasets.make_saddle(100, noise=noise, random_state=1000 + seed)[0]
    draws = fit_estimator(bm.GPLVM, X, "nuts", seed).idata_["posterior"]["noise_sd"].to_numpy()
    low, high = np.quantile(draws, [0.05, 0.95])
    return low < noise < high, np.median(draws) / noise


def measure_saddle_noise(_):
    is_covered, ratio = np.transpose(map_parallel(check_noise_coverage, range(30)))
    print_metrics("saddle noise, nuts", covered_of_30=int(is_covered.sum()), ratio=np.median(ratio))


def score_intervals(case):
    (name, X, truth), estimator, inference = case
    X_missing, is_masked = mask_entries(truth)
    imputed, sd = fit_estimator(estimator, X, inference).impute(X_missing, return_std=True)
    errors, half_width = np.abs(imputed - truth)[is_masked], Z_90 * sd[is_masked]
    return f"{name}, {estimator.__name__}, {inference}", {
        "coverage": np.mean(errors < half_width),
        "width": np.mean(2 * half_width),
        "interval_score": np.mean(2 * half_width + 20 * np.maximum(errors - half_width, 0)),
    }


def measure_imputation(data_directory):
    simulated = {
        "saddle": bm.datasets.make_saddle(400, random_state=7)[0],
        "manifold": bm.datasets.make_manifold(400, random_state=7)[0],
    }
    sets = [(name, X[:100], X[100:]) for name, X in simulated.items()]
    for name, row_count in {"oil": 100, "guo": 200}.items():
        X, _, held_out, _ = load_split(data_directory, name, row_count)
        sets.append((name, X, held_out[:300]))
    models, methods = (bm.GPLVM, bm.PPCA), ("map", "nuts", "advi")
    cases = [(data, model, method) for data in sets for model in models for method in methods]
    for label, metrics in map_parallel(score_intervals, cases):
        print_metrics(label, **metrics)


def measure_model_choice(_):
    correct_count = 0
    for seed in range(20):
        X = bm.datasets.make_linear(300, 12, rank := 1 + seed % 5, random_state=seed)[0]
        correct_count += bm.compare({q: bm.PPCA(q) for q in range(1, 9)}, X).index[0] == rank
    X = bm.datasets.make_saddle(random_state=7)[0]
    comparison = bm.compare({"pPCA": bm.PPCA(), "GPLVM": bm.GPLVM()}, X)
    difference, error = comparison.iloc[1][["elpd_diff", "dse"]]
    print_metrics(
        "compare",
        true_dimension_of_20=correct_count,
        saddle_winner=comparison.index[0],
        margin=-difference,
        dse=error,
    )


if __name__ == "__main__":
    cases = {"hidden_cells": measure_imputation}
    cases |= index_cases(measure_saddle_noise, measure_simulation_based, measure_model_choice)
    arguments = parse_arguments(__doc__, cases)
    for name in arguments.only:
        cases[name](arguments.data)
