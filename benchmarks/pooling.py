"""A GPLVM's pooled chains: agreement between seeds, calibration, and mixing in every model."""

import warnings

import numpy as np
from common import index_cases, mask_entries, parse_arguments, print_metrics, time_call
from joblib import Parallel, delayed
from scipy.spatial.distance import cdist
from scipy.stats import chisquare, sem

import bayesmanifold as bm

NAMES = ("noise_sd", "lengthscale", "amplitude")
NUTS = {"inference": "nuts", "progressbar": False}
FIRST_ROUND = {"chains": 16, "draws": 16}
# Each table's row count, and whether its columns have different units.
TABLES = {
    "oil": (100, False),
    "pima": (300, True),
    "guo": (None, False),
    "tobamovirus": (None, False),
    "spider": (None, True),
}


def report_run(label, estimator, *data, **side_inputs):
    seconds, fit = time_call(lambda: estimator.fit(*data, **side_inputs))
    diagnosis, posterior = fit.diagnose(held_out=False), fit.idata_["posterior"]
    summary = diagnosis.summary.drop("fitted values")
    print_metrics(
        label,
        seconds=seconds,
        chains=posterior.sizes["chain"],
        draws=posterior.sizes["draw"],
        ok=diagnosis.ok,
        r_hat=summary["r_hat"].max(),
        ess=summary["ess_bulk"].min(),
        tail_ess=summary["ess_tail"].min(),
        embeddings=len(diagnosis.embeddings),
        dominant_weight=diagnosis.embeddings["weight"][0],
        divergences=diagnosis.divergences,
        bfmi=diagnosis.bfmi.min(),
        has_trend="share a trend" in str(diagnosis),
        slowest=summary["ess_bulk"].idxmin(),
    )
    return posterior


def measure_seeds(arguments, **lengths):
    """Compare the 5, 50 and 95% quantiles of two seeds, in posterior standard deviations."""
    for table in arguments.sets:
        row_count, standardize = TABLES[table]
        X = np.load(arguments.data / f"{table}.npz")["X"][:row_count]
        settings = NUTS | lengths | {"standardize": standardize}
        estimators = (bm.GPLVM(random_state=seed, **settings) for seed in (0, 1))
        posteriors = [report_run(table, estimator, X) for estimator in estimators]
        for name in NAMES:
            draws = [posterior[name].to_numpy().ravel() for posterior in posteriors]
            first, second = (np.quantile(values, [0.05, 0.5, 0.95]) for values in draws)
            difference = np.abs(first - second).max() / np.concatenate(draws).std()
            print_metrics(f"  {name}", first=first, second=second, difference=difference)


def measure_first_round(arguments):
    """Stop at the first check, which shows what a whole run on a large table would cost."""
    measure_seeds(arguments, **FIRST_ROUND)


def simulate_posterior(seed):
    """Return the true log hyperparameters, and four chains of a pooled run's initial length."""
    rng, log_medians = np.random.default_rng(seed), np.log([0.2, 1.0, 1.0])
    noise_sd, lengthscale, amplitude = np.exp(truth := rng.normal(log_medians, 0.3))
    latent = rng.normal(size=(50, 2)) / lengthscale
    covariance = amplitude**2 * np.exp(-cdist(latent, latent, "sqeuclidean") / 2)
    X = rng.multivariate_normal(np.zeros(50), covariance + noise_sd**2 * np.eye(50), 5).T
    pairs = zip(NAMES, log_medians, strict=True)
    priors = {name: ("LogNormal", {"mu": mu, "sigma": 0.3}) for name, mu in pairs}
    with warnings.catch_warnings(action="ignore", category=bm.DiagnosticWarning):
        lengths = {"chains": 4, "tune": 45, "draws": 16}
        fit = bm.GPLVM(priors=priors, random_state=seed, **lengths, **NUTS).fit(X)
    return truth, np.log([fit._fit.draws[name] for name in NAMES])


def measure_simulation_based(_):
    """Independent chains give independent draws, so a correct sampler gives uniform ranks."""
    pairs = Parallel(-1)(map(delayed(simulate_posterior), range(200)))
    truths, draws = map(np.array, zip(*pairs, strict=True))
    means = draws.mean(axis=(2, 3))[..., None]
    # One draw from each chain, and each from a different quarter of the chains' length.
    selected = draws[:, :, np.arange(4), np.arange(2, 16, 4)]
    errors = means[..., 0] - truths
    print_metrics("log error", mean=errors.mean(axis=0), standard_error=sem(errors))
    for label, width in {"as sampled": 1, "1.5 times too narrow": 1 / 1.5}.items():
        ranks = np.sum(means + width * (selected - means) < truths[..., None], axis=2)
        for name, column in zip(NAMES, ranks.T, strict=True):
            counts = np.bincount(column, minlength=draws.shape[2] + 1)
            print_metrics(f"{label}, {name}", ranks=counts, p_value=chisquare(counts).pvalue)


def measure_models(_):
    """Every model gets a default run's first round, so their effective sizes are comparable."""
    X, latent = bm.datasets.make_manifold(50, 8, random_state=3)
    labels, settings = latent[:, 0] > 0, NUTS | FIRST_ROUND | {"random_state": 0}
    row_prior = {"latent": ("Normal", {"mu": latent * [1, 0], "sigma": [0.3, 1]})}
    cases = {
        "plain": (bm.GPLVM(), X),
        "missing values": (bm.GPLVM(), mask_entries(X, 0.15)[0]),
        "ARD": (bm.GPLVM(3, ard=True), X),
        "per-feature noise": (bm.GPLVM(noise="per_feature"), X),
        "inducing points": (bm.GPLVM(n_inducing=25), X),
        "row prior": (bm.GPLVM(priors=row_prior), X),
        "back constraint": (bm.GPLVM(back_constraint="kernel"), X),
        "views": (bm.MultiViewGPLVM(2, view_sizes=[4, 4]), X),
        "labels": (bm.SupervisedGPLVM(), X, labels),
        "discriminative prior": (bm.DiscriminativeGPLVM(), X, labels),
    }
    for label, (estimator, *data) in cases.items():
        report_run(label, estimator.set_params(**settings), *data)
    series, times = bm.datasets.make_motion(50, random_state=3)
    report_run("times", bm.GPLVM(**settings), series, times=times)


if __name__ == "__main__":
    warnings.simplefilter("ignore", bm.DiagnosticWarning)
    cases = index_cases(
        measure_seeds, measure_first_round, measure_simulation_based, measure_models
    )
    arguments = parse_arguments(__doc__, cases, sets=list(TABLES))
    for name in arguments.only:
        cases[name](arguments)
