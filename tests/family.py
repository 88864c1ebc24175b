"""Fast configurations of every estimator, with shared fitting and prediction helpers."""

import numpy as np
import pytest

import bayesmanifold as bm

FAMILY = {
    "ppca": bm.PPCA,
    "factor": bm.FactorAnalysis,
    "dual": bm.DualPPCA,
    "gplvm": lambda: bm.GPLVM(max_iter=30),
    "sparse": lambda: bm.GPLVM(n_inducing=12, max_iter=20),
    "times": lambda: bm.GPLVM(max_iter=10),
    "back": lambda: bm.GPLVM(back_constraint=True, max_iter=15),
    "bayesian": lambda: bm.BayesianGPLVM(2, n_inducing=12, max_iter=15),
    "views": lambda: bm.MultiViewGPLVM(2, n_inducing=12, max_iter=10),
    "discriminative": lambda: bm.DiscriminativeGPLVM(cv=None, max_iter=10),
    "supervised": lambda: bm.SupervisedGPLVM(cv=None, max_iter=10),
    "latent linear": lambda: bm.LatentLinearGPLVM(cv=None),
    "multi-kernel": lambda: bm.MultiKernelGPLVM(cv=None),
    "curve": bm.PrincipalCurve,
    "surface": bm.PrincipalSurface,
}
parametrize_estimators = pytest.mark.parametrize("name", FAMILY)
ignore_diagnostic_warnings = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")


def fit(name, X, row_ids=None, **settings):
    """`row_ids` identifies the rows, and determines their classes or times."""
    row_ids = np.arange(len(X)) if row_ids is None else np.asarray(row_ids)
    model = FAMILY[name]().set_params(progressbar=False, random_state=0, **settings)
    if name == "views":
        model.set_params(view_sizes=(1, np.shape(X)[1] - 1))
    return model.fit(X, times=row_ids) if name == "times" else model.fit(X, row_ids % 3 == 0)


def collect_predictions(fitted, X):
    """Return every prediction that `fitted` supports for `X`, keyed by name."""
    predictions = dict(
        zip(("latent", "latent sd"), fitted.transform(X, return_std=True), strict=True)
    )
    if hasattr(fitted, "impute"):
        predictions |= dict(
            zip(("imputed", "imputed sd"), fitted.impute(X, return_std=True), strict=True)
        )
        predictions["density"] = fitted.score_samples(X)
    if hasattr(fitted, "predict_proba"):
        predictions["probabilities"] = fitted.predict_proba(X)
    return {name: np.asarray(values) for name, values in predictions.items()}
