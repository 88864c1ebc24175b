"""The label models on six image sets, and their baselines. Only `speed` takes timings."""

import resource
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import THREAD_COUNTS, index_cases, parse_arguments, print_metrics, run_script, time_call
from images import (
    FACE_SETS,
    LARGE_SETS,
    REPEATS,
    compute_calibration_error,
    fit_tuned_lda,
    fit_tuned_svm,
    flatten_images,
    load_protocol_split,
)
from joblib import Parallel, delayed
from sklearn.decomposition import PCA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import bayesmanifold as bm

QUIET = {"progressbar": False, "random_state": 0}
ABLATIONS = {
    "one scale": {"scales": (1,)},
    "one kernel": {"n_kernels": 1},
    "tanh": {"activation": "tanh"},
    "no learned projection": {"flexibility": 1e-3, "cv": None},
}


def fit_nearest_neighbor(X, y, *steps):
    return make_pipeline(*steps, KNeighborsClassifier(1)).fit(X, y)


def fit_baselines(X, y):
    rank, gamma = min(50, len(X) - 1), 1 / X.var(axis=0).sum()
    return {
        "PCA": fit_nearest_neighbor(X, y, PCA(rank, random_state=0)),
        "kernel PCA": fit_nearest_neighbor(X, y, KernelPCA(rank, kernel="rbf", gamma=gamma / 2)),
        "LDA": fit_nearest_neighbor(
            X, y, PCA(min(100, len(X) // 3), random_state=0), LinearDiscriminantAnalysis()
        ),
        "shrinkage LDA": fit_tuned_lda(X, y),
        "SVM": fit_tuned_svm(X, y),
    }


def score_probabilities(probabilities, y):
    return log_loss(y, probabilities), compute_calibration_error(probabilities, y)


def score_repeat(data_directory, name, repeat):
    warnings.simplefilter("ignore")
    images, y, test_images, y_test = load_protocol_split(data_directory, name, repeat)
    X, X_test = flatten_images(images), flatten_images(test_images)
    models = fit_baselines(X, y) | {"SLLGPLVM": bm.LatentLinearGPLVM(**QUIET).fit(X, y)}
    row = {label: 100 * model.score(X_test, y_test) for label, model in models.items()}
    ours = bm.MultiKernelGPLVM(**QUIET).fit(images, y)
    row["MSMK"] = 100 * ours.score(test_images, y_test)
    row["log loss"], row["ECE"] = score_probabilities(ours.predict_proba(test_images), y_test)
    platt = models["SVM"].set_params(svc__probability=True, svc__random_state=0).fit(X, y)
    row["SVM log loss"], row["SVM ECE"] = score_probabilities(platt.predict_proba(X_test), y_test)
    return row


def format_mean(values):
    return f"{values.mean():.4g}±{values.sem():.2g}"


def measure_accuracy(arguments):
    for name in arguments.sets:
        function = partial(score_repeat, arguments.data, name)
        results = pd.DataFrame(Parallel(-1)(map(delayed(function), range(REPEATS))))
        better = results[["shrinkage LDA", "SVM"]].mean().idxmax()
        results[f"lead on {better}"] = results["MSMK"] - results[better]
        results["log loss less SVM's"] = results["log loss"] - results["SVM log loss"]
        print_metrics(name, **{label: format_mean(values) for label, values in results.items()})


def score_free_latent(data_directory, name, repeat, model):
    images, y, test_images, y_test = load_protocol_split(data_directory, name, repeat)
    if name in LARGE_SETS and images[0].size > 256:
        model = make_pipeline(PCA(256, random_state=0), model)
    return 100 * model.fit(flatten_images(images), y).score(flatten_images(test_images), y_test)


def measure_free_latent(arguments):
    """The models with free latent coordinates are slower.

    So the large sets use one split, and at most 256 principal components.
    """
    models = {
        "GPLVM": make_pipeline(bm.GPLVM(10, **QUIET), KNeighborsClassifier(1)),
        "D-GPLVM": bm.DiscriminativeGPLVM(cv=None, **QUIET),
        "S-GPLVM": bm.SupervisedGPLVM(cv=None, **QUIET),
    }
    for name in arguments.sets:
        for label, model in models.items():
            function = partial(score_free_latent, arguments.data, name, model=model)
            runs = [
                time_call(partial(function, r)) for r in range(REPEATS if name in FACE_SETS else 1)
            ]
            seconds, accuracy = np.mean(runs, axis=0)
            print_metrics(f"{name}, {label}", accuracy=accuracy, seconds=seconds)


def score_ablation(data_directory, name, repeat, settings):
    images, y, test_images, y_test = load_protocol_split(data_directory, name, repeat)
    return bm.MultiKernelGPLVM(**QUIET | settings).fit(images, y).predict(test_images) == y_test


def measure_ablation(arguments):
    """The faces pool five splits, and the large sets use one. Errors are paired over test rows."""
    for name in arguments.sets:
        repeats, settings = range(REPEATS if name in FACE_SETS else 1), [{}, *ABLATIONS.values()]
        cases = [
            delayed(score_ablation)(arguments.data, name, r, s) for s in settings for r in repeats
        ]
        full, *others = 100 * np.reshape(Parallel(-1)(cases), (len(settings), -1))
        changes = [format_mean(pd.Series(correct - full)) for correct in others]
        print_metrics(name, default=full.mean(), **dict(zip(ABLATIONS, changes, strict=True)))


def measure_posterior(arguments):
    """Is a posterior that is conditional on the projection overconfident on test rows?"""
    for name in arguments.sets:
        images, y, test_images, y_test = load_protocol_split(arguments.data, name, 0)
        for inference in ("nuts", "advi"):
            fit = bm.MultiKernelGPLVM(inference=inference, **QUIET).fit(images[:400], y[:400])
            probabilities = fit.predict_proba(test_images)
            mean, sd = fit.decision_function(test_images, return_std=True)
            signs = np.where(y_test[:, None] == fit.classes_, 1, -1)
            errors = (signs[:, 1] if mean.ndim == 1 else signs) - mean
            print_metrics(
                f"{name}, {inference}",
                converged=fit.converged_,
                accuracy=fit.score(test_images, y_test),
                confidence=probabilities.max(axis=1).mean(),
                rmse_over_sd=np.sqrt(np.mean(errors**2) / np.mean(sd**2)),
            )


def measure_speed(arguments):
    for name in set(arguments.sets) & set(LARGE_SETS):
        images, y, test_images, y_test = load_protocol_split(arguments.data, name, 0)
        seconds, fit = time_call(partial(bm.MultiKernelGPLVM(**QUIET).fit, images, y))
        predict_seconds, labels = time_call(partial(fit.predict, test_images))
        peak, accuracy = resource.getrusage(0).ru_maxrss / 1e6, np.mean(labels == y_test)
        print_metrics(
            f"{name}, ours", fit=seconds, predict=predict_seconds, accuracy=accuracy, peak_gb=peak
        )
        seconds, peer = time_call(partial(fit_tuned_svm, flatten_images(images), y))
        print_metrics(
            f"{name}, SVM",
            fit=seconds,
            predict=time_call(partial(peer.predict, flatten_images(test_images)))[0],
        )
        with tempfile.TemporaryDirectory() as directory:
            np.savez(path := Path(directory) / "split.npz", images, y, test_images, y_test)
            script_arguments = "workers/torch_msmk.py", path, fit.flexibility_, accuracy - 0.001
            metrics = run_script(
                *script_arguments, python=arguments.peer_python, threads=THREAD_COUNTS[-1]
            )
        print_metrics(f"{name}, GPyTorch", **metrics)


if __name__ == "__main__":
    cases = index_cases(measure_accuracy) | {"free_positions": measure_free_latent}
    cases |= index_cases(measure_ablation, measure_posterior, measure_speed)
    arguments = parse_arguments(__doc__, cases, peers=True, sets=FACE_SETS + LARGE_SETS)
    for name in arguments.only:
        cases[name](arguments)
