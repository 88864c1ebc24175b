"""Imputation of real data: each estimator's calibration, and the best beside scikit-learn's."""

import warnings
from functools import partial

import numpy as np
from common import (
    THREAD_COUNTS,
    Z_90,
    compute_coverage,
    compute_rmse,
    mask_entries,
    parse_arguments,
    print_metrics,
    time_call,
)
from scipy.stats import binom
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.preprocessing import scale

import bayesmanifold as bm

# No default was chosen on the last three.
SETS = [
    "pima",
    "votes",
    "bfi",
    "guo",
    "oil",
    "gasoline",
    "spider",
    "serology",
    "breast_tcga",
    "rrlyrae",
]
MAX_ROWS, MAX_NARROW_FEATURES, MIN_CONTINUOUS_VALUES = 400, 30, 12
ESTIMATORS = [
    bm.PPCA,
    bm.FactorAnalysis,
    bm.DualPPCA,
    bm.GPLVM,
    bm.BayesianGPLVM,
    bm.PrincipalCurve,
    bm.PrincipalSurface,
]


class Task:
    """Three quarters of the rows train. Errors are relative to the column means'."""

    def __init__(self, data_directory, name):
        archive = np.load(data_directory / f"{name}.npz")
        X = archive["protein"][~archive["is_test"]] if name == "breast_tcga" else archive["X"]
        self.name = name
        self.X = scale(np.random.default_rng(1).permutation(X.reshape(len(X), -1))[:MAX_ROWS])
        self.masked, is_masked = mask_entries(self.X, 0.15)
        is_training = np.arange(len(self.X))[:, None] % 4 > 0
        self.training, self.is_checked = (
            self.masked[is_training[:, 0]],
            is_masked & ~np.isnan(self.X),
        )
        self.masks = {
            "training": self.is_checked & is_training,
            "new": self.is_checked & ~is_training,
        }

    def compute_errors(self, mean):
        baseline = np.nanmean(self.training, axis=0)
        return {
            f"{key}_rmse": compute_rmse(mean, self.X, mask) / compute_rmse(baseline, self.X, mask)
            for key, mask in self.masks.items()
        }

    def count_miscalibrated_features(self, mean, sd):
        """Count the continuous features whose coverage is outside 80 to 97%, at the 1% level."""
        covered = np.sum((np.abs(mean - self.X) < Z_90 * sd) & self.is_checked, axis=0)
        counts = self.is_checked.sum(axis=0)
        tails = np.minimum(binom.cdf(covered, counts, 0.8), binom.sf(covered - 1, counts, 0.97))
        sizes = np.array([len(np.unique(column)) for column in self.X.T])
        return int(np.sum((tails < 0.01) & (sizes >= MIN_CONTINUOUS_VALUES)))

    def measure_estimator(self, label, estimator):
        seconds, (mean, sd) = time_call(
            lambda: (
                estimator(random_state=0).fit(self.training).impute(self.masked, return_std=True)
            )
        )
        print_metrics(
            f"{self.name}, {label}",
            **{
                f"{k}_coverage": compute_coverage(mean, sd, self.X, m)
                for k, m in self.masks.items()
            },
            miscalibrated_features=self.count_miscalibrated_features(mean, sd),
            **self.compute_errors(mean),
            seconds=seconds,
        )

    def measure_peer(self, label, imputer):
        seconds, mean = time_call(lambda: imputer.fit(self.training).transform(self.masked))
        print_metrics(f"{self.name}, {label}", **self.compute_errors(mean), seconds=seconds)


def measure_calibration(task):
    for estimator in ESTIMATORS:
        task.measure_estimator(estimator.__name__, estimator)


def measure_best(task):
    task.measure_estimator("best", partial(bm.BayesianGPLVM, noise="per_feature"))


def measure_peers(task):
    task.measure_peer("iterative", IterativeImputer(random_state=0))
    task.measure_peer("knn", KNNImputer())


def select_tree_threads(task):
    """Time one feature's forest. Small trees are faster on one thread."""
    X = np.nan_to_num(task.training)[:, :51]

    def time_forest(count):
        forest = ExtraTreesRegressor(n_jobs=count)
        return min(
            time_call(lambda: forest.fit(X[:, 1:], X[:, 0]).predict(X[:, 1:]))[0] for _ in range(3)
        )

    return min(THREAD_COUNTS, key=time_forest)


def measure_trees(task):
    """With its defaults, the peer would take a quarter of an hour on a wide table."""
    forest = ExtraTreesRegressor(n_jobs=select_tree_threads(task), random_state=0)
    is_wide = task.X.shape[1] > MAX_NARROW_FEATURES
    settings = {"max_iter": 3, "n_nearest_features": 50} if is_wide else {}
    task.measure_peer("trees", IterativeImputer(forest, random_state=0, **settings))


CASES = {
    "calibration": measure_calibration,
    "best": measure_best,
    "peers": measure_peers,
    "trees": measure_trees,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    arguments = parse_arguments(__doc__, CASES, sets=SETS)
    bm.GPLVM().fit(bm.datasets.make_saddle(20, random_state=0)[0]).sample()  # imports
    for name in arguments.sets:
        for case in arguments.only:
            CASES[case](Task(arguments.data, name))
