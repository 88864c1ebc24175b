"""Principal curves compared with R's princurve, which `Rscript` must be able to load."""

import subprocess
import tempfile
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    compute_coverage,
    index_cases,
    parse_arguments,
    print_metrics,
    time_call,
    time_median,
)
from joblib import Parallel, delayed
from scipy.spatial import KDTree
from scipy.stats import rankdata, spearmanr

import bayesmanifold as bm
from bayesmanifold.datasets import make_circle, make_quintic, make_spiral

SEEDS = range(20)
Curve = partial(bm.PrincipalCurve, progressbar=False)


def run_princurve(datasets, approx_points=0):
    """Return the seconds, arc lengths and projected points for each dataset."""
    feature_count = datasets[0].shape[1]
    with tempfile.TemporaryDirectory() as directory:
        for index, X in enumerate(datasets):
            X.tofile(f"{directory}/{index}.in")
        script = Path(__file__).parent / "workers/princurve.R"
        subprocess.run(
            ["Rscript", script, directory, str(feature_count), str(approx_points)], check=True
        )
        results = [np.fromfile(f"{directory}/{index}.out") for index in range(len(datasets))]
    return [(f[0], *np.hsplit(f[1:].reshape(-1, feature_count + 1), [1])) for f in results]


def compute_rank_correlation(latent, truth, circular=False):
    if not circular:
        return abs(spearmanr(latent.ravel(), truth.ravel())[0])
    ours, expected = (2j * np.pi * rankdata(v.ravel()) / len(v) for v in (latent, truth))
    return max(abs(np.exp(ours + sign * expected).mean()) for sign in (1, -1))


def measure_quintic(_):
    rng = np.random.RandomState(0)
    X = np.column_stack([x := rng.uniform(-1, 1, 100), x**5 + 0.15 * rng.randn(100)])
    classic, (_, _, points) = Curve(init="pca", df=5).fit(X), run_princurve([X])[0]
    d2 = {"default": Curve().fit(X).d2_, "classic": classic.d2_}
    print_metrics("D², standard seed", **d2, princurve=np.sum((X - points) ** 2))

    parameter = np.linspace(-1.2, 1.2, 20_000)
    true_curve = KDTree(np.column_stack([parameter, parameter**5]))

    def compute_rms_distance(points):
        return np.sqrt(np.mean(true_curve.query(points)[0] ** 2))

    for row_count in (100, 1000):
        datasets = [make_quintic(row_count, random_state=seed)[0] for seed in SEEDS]
        fits = [Curve().fit(X) for X in datasets]
        ours = np.array(
            [compute_rms_distance(fit.inverse_transform(fit.embedding_)) for fit in fits]
        )
        peer = np.array([compute_rms_distance(points) for _, _, points in run_princurve(datasets)])
        error = np.std(ours - peer) / len(SEEDS) ** 0.5
        print_metrics(
            f"distance, {row_count} rows", ours=ours.mean(), princurve=peer.mean(), paired_se=error
        )


def measure_shapes(_):
    cases = {
        "noiseless spiral": (partial(make_spiral, 100, noise=0), False),
        "noisy spiral": (make_spiral, False),
        "circle, open": (make_circle, False),
        "circle, closed": (make_circle, True),
    }
    for name, (make_dataset, closed) in cases.items():
        datasets, truths = zip(*(make_dataset(random_state=seed) for seed in SEEDS), strict=True)
        results = {"ours": [Curve(closed=closed).fit(X).embedding_ for X in datasets]}
        if not closed:
            results["princurve"] = [latent for _, latent, _ in run_princurve(datasets)]
        compute_score = partial(compute_rank_correlation, circular="circle" in name)
        ordered_counts = {
            side: np.sum(np.array(list(map(compute_score, p, truths, strict=True))) > 0.99)
            for side, p in results.items()
        }
        print_metrics(f"{name}, in order of 20", **ordered_counts)


def evaluate_random_curve(parameter, feature_count, seed):
    """Evaluate a random smooth curve on [0, 1], which is far from self-intersecting."""
    cosines = np.cos(np.pi * np.outer(parameter, np.arange(1, 5))) / np.arange(1, 5) ** 1.5
    coefficients = np.random.default_rng(seed).normal(size=(4, feature_count))
    coefficients[:, 0] = 0
    return cosines @ coefficients + np.outer(3 * parameter, np.eye(feature_count)[0])


def simulate_random_curve(row_count, feature_count, noise, seed):
    rng = np.random.default_rng(seed)
    parameter = rng.random(row_count)
    return rng.normal(evaluate_random_curve(parameter, feature_count, seed), noise), parameter


def measure_speed(_):
    for row_count in (1000, 10_000, 100_000, 1_000_000):
        X, parameter = simulate_random_curve(row_count, 10, 0.2, 0)
        first, fit = time_call(partial(Curve().fit, X))
        seconds = time_median(lambda X=X: Curve().fit(X).embedding_, 3)
        tracemalloc.start()
        Curve().fit(X)
        memory = tracemalloc.get_traced_memory()[1] / X.nbytes
        tracemalloc.stop()
        metrics = {"first_fit": first, "with_embedding": seconds, "memory": memory}
        print_metrics(
            f"{row_count} rows, ours",
            **metrics,
            order=compute_rank_correlation(fit.embedding_, parameter),
        )
        if row_count < 1_000_000:
            peer, latent, _ = run_princurve([X], 100)[0]
            print_metrics(
                "  princurve",
                seconds=peer,
                order=compute_rank_correlation(latent, parameter),
                ratio=peer / seconds,
            )


def compute_band_coverage(inference, seed):
    """Return how often each coordinate of the true curve lies in the band at its nearest point."""
    feature_count, noise = 2 + seed % 4, (0.05, 0.1, 0.2)[seed % 3]
    X = simulate_random_curve((100, 300)[seed % 5 < 2], feature_count, noise, seed)[0]
    with warnings.catch_warnings(action="ignore", category=bm.DiagnosticWarning):
        fit = Curve(inference=inference, cores=1, random_state=seed).fit(X)
    truth = evaluate_random_curve(np.linspace(0, 1, 200), feature_count, seed)
    mean, sd = fit.inverse_transform(fit.transform(truth), return_std=True)
    return compute_coverage(mean, sd, truth), fit.converged_


def measure_bands(_):
    for inference in ("map", "advi", "nuts"):
        results = Parallel(-1)(
            delayed(compute_band_coverage)(inference, seed) for seed in range(30)
        )
        coverage, converged = np.mean(results, axis=0)
        print_metrics(f"90% bands, {inference}", coverage=coverage, converged=converged)


def measure_guo(directory):
    X, stage = map(np.load(directory / "guo.npz").get, ("X", "stage"))
    ours, peer = Curve().fit(X).embedding_, run_princurve([X])[0][1]
    print_metrics(
        "guo, order by stage",
        ours=compute_rank_correlation(ours, stage),
        princurve=compute_rank_correlation(peer, stage),
    )


if __name__ == "__main__":
    cases = index_cases(measure_quintic, measure_shapes, measure_guo, measure_speed, measure_bands)
    arguments = parse_arguments(__doc__, cases)
    for name in arguments.only:
        cases[name](arguments.data)
