"""Coverage of 95% intervals for a regression slope, pooled over imputations by Rubin's rules.

Six columns follow two factors with unequal noise. Column 0 is regressed on column 1, and both are
missing at random, more often where column 2 is large. `Rscript` must be able to load mice.
"""

import argparse
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import print_metrics, time_call
from scipy import special, stats

import bayesmanifold as bm

LOADINGS = np.array([[0.8, 0.3], [0.7, -0.2], [0.8, 0.0], [0.2, 0.8], [0.0, 0.7], [0.5, 0.5]])
NOISE_SD = np.array([0.5, 0.7, 0.6, 0.4, 0.7, 0.6])
COVARIANCE = LOADINGS @ LOADINGS.T + np.diag(NOISE_SD**2)
TRUE_SLOPE = COVARIANCE[0, 1] / COVARIANCE[1, 1]


def simulate_rows(row_count, seed):
    """About 36% of each of the first two columns is missing."""
    rng = np.random.default_rng(seed)
    X = rng.multivariate_normal(np.zeros(len(COVARIANCE)), COVARIANCE, row_count)
    X[:, :2][rng.random((row_count, 2)) < special.expit(1.5 * X[:, 2:3] - 0.8)] = np.nan
    return X


def pool_slopes(imputations):
    """Return the slope and its 95% half-width, with Barnard and Rubin's degrees of freedom."""
    fits = [stats.linregress(X[:, 1], X[:, 0]) for X in imputations]
    slopes, count, degrees = [fit.slope for fit in fits], len(fits), len(imputations[0]) - 2
    between = (1 + 1 / count) * np.var(slopes, ddof=1) if count > 1 else 0.0
    total = np.mean([fit.stderr**2 for fit in fits]) + between
    if fraction := between / total:
        observed_degrees = (degrees + 1) / (degrees + 3) * degrees * (1 - fraction)
        degrees = 1 / (fraction**2 / (count - 1) + 1 / observed_degrees)
    return np.mean(slopes), stats.t.ppf(0.975, degrees) * np.sqrt(total)


def impute_with_estimator(estimator, datasets, draw_count):
    for seed, X in enumerate(datasets):
        fit = estimator(random_state=seed, progressbar=False).fit(X)
        yield np.asarray(fit.sample_imputations(X, draw_count, random_state=seed))


def impute_with_mice(method, datasets, draw_count):
    script, shape = Path(__file__).parent / "workers/mice.R", datasets[0].shape
    with tempfile.TemporaryDirectory() as directory:
        for index, X in enumerate(datasets):
            X.tofile(f"{directory}/{index}.in")
        command = ["Rscript", script, directory, str(shape[1]), str(draw_count), method]
        subprocess.run(command, check=True)
        for index in range(len(datasets)):
            yield np.fromfile(f"{directory}/{index}.out").reshape(draw_count, *shape)


def select_complete_cases(datasets, _):
    return ([X[~np.isnan(X).any(axis=1)]] for X in datasets)


IMPUTERS = {
    "complete_cases": select_complete_cases,
    "factor_analysis": partial(impute_with_estimator, bm.FactorAnalysis),
    "ppca": partial(impute_with_estimator, bm.PPCA),
    "curve": partial(impute_with_estimator, bm.PrincipalCurve),
    "gplvm": partial(impute_with_estimator, bm.GPLVM),
    "bayesian_gplvm": partial(
        impute_with_estimator, partial(bm.BayesianGPLVM, noise="per_feature")
    ),
    "mice_pmm": partial(impute_with_mice, "pmm"),
    "mice_norm": partial(impute_with_mice, "norm"),
}


def measure_coverage(name, datasets, draw_count):
    seconds, pooled = time_call(
        lambda: list(map(pool_slopes, IMPUTERS[name](datasets, draw_count)))
    )
    slopes, half_widths = np.transpose(pooled)
    print_metrics(
        name,
        coverage=np.mean(np.abs(slopes - TRUE_SLOPE) < half_widths),
        bias=slopes.mean() - TRUE_SLOPE,
        slope_sd=slopes.std(ddof=1),
        width=2 * half_widths.mean(),
        seconds_per_replicate=seconds / len(datasets),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(IMPUTERS), default=list(IMPUTERS))
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets = [simulate_rows(arguments.rows, seed) for seed in range(arguments.replicates)]
    print_metrics("truth", slope=TRUE_SLOPE)
    for name in arguments.only:
        measure_coverage(name, datasets, arguments.draws)
