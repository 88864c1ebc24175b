"""Row priors, temporal priors, multiple views and back constraints, with their baselines."""

import GPy
import numpy as np
import pandas as pd
from common import (
    compute_coverage,
    compute_rmse,
    count_test_errors,
    index_cases,
    parse_arguments,
    print_metrics,
    time_best_threads,
    time_call,
)
from scipy.stats import spearmanr
from sklearn.cross_decomposition import CCA
from threadpoolctl import threadpool_limits

import bayesmanifold as bm

QUIET = {"progressbar": False}


def interpolate_linearly(X, times, is_masked):
    return np.array([np.interp(times[is_masked], times[~is_masked], c[~is_masked]) for c in X.T]).T


def time_gpy_fit(build):
    """Time a GPy model's whole fit, at its best thread setting."""
    np.random.seed(0)  # noqa: NPY002  GPy draws from the global generator
    trial = build()
    threads = time_best_threads(lambda: trial._objective_grads(trial.optimizer_array), 2)[1]
    with threadpool_limits(threads):
        seconds, model = time_call(build)
        return seconds + time_call(model.optimize)[0], model


def measure_stages(data_directory):
    """Rank correlations with guo's true stage, as means of five draws of the noise."""
    archive = np.load(data_directory / "guo.npz")
    X, stage = archive["X"], np.log2(archive["stage"])

    def correlate_with_stage(values):
        return abs(spearmanr(values, stage)[0])

    embedding = bm.GPLVM(**QUIET).fit(X).embedding_
    angles = np.linspace(0, np.pi, 180)
    print_metrics(
        "plain GPLVM",
        best_direction=max(
            correlate_with_stage(embedding @ [np.cos(a), np.sin(a)]) for a in angles
        ),
    )
    for sd in (0.5, 1.0, 2.0):
        results = []
        for seed in range(5):
            noisy = np.random.default_rng(seed).normal(stage, sd)
            prior = "Normal", {"mu": np.column_stack([noisy, 0 * noisy]), "sigma": [sd, 1]}
            fit = bm.GPLVM(priors={"latent": prior}, **QUIET).fit(X)
            results.append(
                [correlate_with_stage(noisy), correlate_with_stage(fit.embedding_[:, 0])]
            )
        noisy, ours = np.mean(results, axis=0)
        print_metrics(f"noise {sd}", noisy=noisy, ours=ours, wins=sum(b > a for a, b in results))


def measure_frames(data_directory):
    """Mask five frames in every 25."""
    X = np.load(data_directory / "frey.npz")["X"].reshape(1965, -1).astype(float)
    times = np.arange(len(X))
    is_masked = (times - 8) % 25 < 5
    X_missing = np.where(is_masked[:, None], np.nan, X)
    print_metrics(
        "linear interpolation",
        rmse=compute_rmse(interpolate_linearly(X, times, is_masked), X[is_masked]),
    )
    for rank in (2, 10):
        seconds, fit = time_call(lambda q=rank: bm.GPLVM(q, **QUIET).fit(X_missing, times=times))
        impute_seconds, (mean, sd) = time_call(
            lambda fit=fit: fit.impute(X_missing, return_std=True)
        )
        scores = {
            "rmse": compute_rmse(mean[is_masked], X[is_masked]),
            "covered": compute_coverage(mean[is_masked], sd[is_masked], X[is_masked]),
        }
        print_metrics(
            f"{rank} components", seconds=seconds, impute_seconds=impute_seconds, **scores
        )


def measure_motion(data_directory):
    """Gaps of five rows, and the ten rows after the last, on 20 simulated series."""
    rows = np.arange(210)
    is_masked, is_future = rows % 25 >= 20, rows >= 200
    is_masked[190:] = False
    for noise, feature_count in ((0.1, 10), (0.3, 4)):
        results = []
        for seed in range(100, 120):
            X, times = bm.datasets.make_motion(210, feature_count, noise=noise, random_state=seed)
            is_training = ~is_masked & ~is_future
            fit = bm.GPLVM(**QUIET).fit(X[is_training], times=times[is_training])
            gaps, future = (
                fit.forecast(times[mask], return_std=True) for mask in (is_masked, is_future)
            )
            results.append(
                {
                    "gaps": compute_rmse(gaps[0], X[is_masked]),
                    "interpolation": compute_rmse(
                        interpolate_linearly(X, times, is_masked), X[is_masked]
                    ),
                    "gaps_covered": compute_coverage(*gaps, X[is_masked]),
                    "forecast": compute_rmse(future[0], X[is_future]),
                    "last_row": compute_rmse(X[199], X[is_future]),
                    "forecast_covered": compute_coverage(*future, X[is_future]),
                }
            )
        print_metrics(
            f"noise {noise}", **{k: np.mean([result[k] for result in results]) for k in results[0]}
        )


def recovers_factorization(active, latent, truth):
    """Whether one component is shared, each view has one more, and each matches the truth."""
    expected = [(True, True), (True, False), (False, True)]
    used = {q: tuple(flags) for q, flags in enumerate(active.T) if flags.any()}
    if sorted(used.values()) != sorted(expected):
        return False
    pairs = [(latent[:, q], truth[:, expected.index(flags)]) for q, flags in used.items()]
    return all(abs(spearmanr(*pair)[0]) > 0.9 for pair in pairs)


def measure_views(data_directory):
    """200 rows to train, and 200 to predict the second view of. Both have five components.

    MRD has its default 10 inducing points, and on two seeds also our 50.
    """
    results = []
    for seed in range(100, 110):
        (A, B), truth = bm.datasets.make_views(400, random_state=seed)
        (A, A_new), (B, B_new), truth = np.split(A, 2), np.split(B, 2), truth[:200]
        seconds, fit = time_call(lambda X=(A, B): bm.MultiViewGPLVM(5, **QUIET).fit(X))
        (_, mean), (_, sd) = fit.impute([A_new, None], return_std=True)
        linear = [CCA(q, max_iter=5000).fit(A, B).predict(A_new) for q in range(1, 6)]
        metrics = {
            "seconds": seconds,
            "split": recovers_factorization(fit.active_, fit.embedding_, truth),
            "bound": fit.log_likelihood_,
            "rmse": compute_rmse(mean, B_new),
            "covered": compute_coverage(mean, sd, B_new),
            "best_cca_rmse": min(compute_rmse(predicted, B_new) for predicted in linear),
        }
        centered = [A - A.mean(axis=0), B - B.mean(axis=0)]
        for count in (10, 50)[: 1 + (seed < 102)]:
            peer_seconds, peer = time_gpy_fit(
                lambda X=centered, m=count: GPy.models.MRD(X, 5, num_inducing=m)
            )
            weights = np.array([part.kern.lengthscale**-2.0 for part in peer.bgplvms])
            active = weights > 0.05 * weights.max(axis=1, keepdims=True)
            metrics[f"mrd{count}_seconds"] = peer_seconds
            metrics[f"mrd{count}_bound"] = np.sum(peer.log_likelihood())
            metrics[f"mrd{count}_split"] = recovers_factorization(
                active, np.asarray(peer.X.mean), truth
            )
        print_metrics(f"seed {seed}", **metrics)
        results.append(metrics)
    print_metrics("means", **pd.DataFrame(results).astype(float).mean())


def measure_back(data_directory):
    """Label oil's test rows by the nearest training row in the latent space."""
    archive = np.load(data_directory / "oil.npz")
    X, y, X_test, y_test = (archive[name] for name in ("X", "y", "X_test", "y_test"))
    for kind in ("kernel", "linear"):
        seconds, fit = time_call(lambda k=kind: bm.GPLVM(back_constraint=k, **QUIET).fit(X))
        transform_seconds, test_latent = time_call(lambda fit=fit: fit.transform(X_test))
        errors = count_test_errors(fit.embedding_, y, test_latent, y_test)
        scores = {"errors": errors, "log_likelihood": fit.log_likelihood_}
        print_metrics(kind, seconds=seconds, transform_seconds=transform_seconds, **scores)
    centered = X - X.mean(axis=0)
    mappings = {
        "its default network": lambda: None,
        "a kernel": lambda: GPy.mappings.Kernel(12, 2, centered, GPy.kern.RBF(12)),
    }
    for name, mapping in mappings.items():
        seconds, peer = time_gpy_fit(lambda m=mapping: GPy.models.BCGPLVM(centered, 2, mapping=m()))
        latent, test_latent = (peer.mapping.f(rows - X.mean(axis=0)) for rows in (X, X_test))
        errors = count_test_errors(latent, y, test_latent, y_test)
        print_metrics(
            f"GPy, {name}",
            seconds=seconds,
            errors=errors,
            log_likelihood=np.sum(peer.log_likelihood()),
        )


if __name__ == "__main__":
    cases = index_cases(measure_stages, measure_frames, measure_motion, measure_views, measure_back)
    arguments = parse_arguments(__doc__, cases)
    for name in arguments.only:
        cases[name](arguments.data)
