"""The methods of estimators that have a density over rows."""

from copy import deepcopy
from functools import partial
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import Dataset, read_dataset
from bayesmanifold.data.containers import MAX_LOADED_BYTES
from bayesmanifold.data.side_inputs import resolve_settings
from bayesmanifold.estimators.base import Estimator, Seed
from bayesmanifold.estimators.held_out import HeldOutCheck, run_held_out_check
from bayesmanifold.estimators.queries import (
    attach_query_inputs,
    compute_log_density,
    compute_p_values,
    format_prediction,
    impute_missing,
    sample_completions,
)
from bayesmanifold.results.diagnostics import Diagnosis
from bayesmanifold.results.result import Result


class Generative(Estimator):
    """A model of each row as a noisy function of its latent coordinates."""

    def _set_fitted_attributes(self, result: Result) -> None:
        super()._set_fitted_attributes(result)
        self._checks = dict[str, HeldOutCheck]()

    def _get_refit_settings(self) -> dict[str, Any]:
        """Return the settings of a reproducible MAP fit with as many components as this one."""
        changes = {
            "n_components": self.n_components_,
            "inference": "map",
            "backend": "numpy",
            "cv": None,
            "keep_history": False,
            "progressbar": False,
            "random_state": 0,
        }
        return {name: changes.get(name, value) for name, value in self._fitted_params.items()}

    def _refit_rows(self, rows: Dataset) -> Result:
        return self._compute_result(rows, resolve_settings(self._get_refit_settings(), rows))

    def _run_held_out_check(self) -> HeldOutCheck:
        result = self._fit
        # Filling a dict leaves the estimator's attributes unchanged, as scikit-learn requires.
        if "held_out" not in self._checks:
            progressbar = self._fitted_params["progressbar"]
            self._checks["held_out"] = run_held_out_check(result, self._refit_rows, progressbar)
        return self._checks["held_out"]

    def diagnose(self, *, held_out: bool = True) -> Diagnosis:
        """Return the checks of the inference, of the noise, and of held-out predictions.

        The first call refits a subsample by MAP, up to five times, without the rows and entries
        that it then imputes. The result is cached, and does not depend on `random_state`.
        With `held_out=False`, only the checks that `fit` made are returned.
        """
        if not held_out:
            return super().diagnose()
        return super().diagnose().add_held_out(deepcopy(self._run_held_out_check().diagnosis))

    def inverse_transform(self, X: Any, return_std: bool = False) -> Any:
        """Map latent points, (n_points, n_components), to the data space, (n_points, n_features).

        The standard deviation has that shape too, is in the data's units, and excludes the noise.
        """
        predictor, latent = self._fit.user_predictor, read_dataset(X)
        if latent.shape[1] != self.n_components_ or not latent.is_complete:
            raise ValueError(
                f"Latent points need {self.n_components_} components and no NaN; "
                f"got shape {latent.shape}."
            )
        return format_prediction(
            predictor.predict_outputs(latent.values, calibrated=return_std), return_std
        )

    def impute(self, X: Any, return_std: bool = False) -> Any:
        """Replace missing values by their predictive means. A labelled X keeps its labels.

        The standard deviation has X's shape and units, includes the noise, and is zero for
        observed entries.
        """
        return self._impute(X, return_std)

    def _impute(self, X: Any, return_std: bool, **side_inputs: Any) -> Any:
        container = self._open_rows(X)
        result = self._run_query(
            impute_missing, container, self.n_features_in_, return_std, **side_inputs
        )
        return tuple(map(container.wrap, result)) if return_std else container.wrap(result)

    def sample_imputations(self, X: Any, n_draws: int, random_state: Seed = None) -> Any:
        """Return `n_draws` copies of X, each with its own joint draw of the missing values.

        The copies differ by the noise and by the parameters' uncertainty, as Rubin's rules need.
        The seed defaults to the estimator's.

        Returns
        -------
        completed : ndarray of shape (n_draws, n_rows, n_features), or list
            A list of `n_draws` copies if X is a data frame, a DataArray or views, each in the form
            that `impute` returns. Iterating over either gives the completed data sets.
        """
        return self._sample_imputations(X, n_draws, random_state)

    def _sample_imputations(self, X: Any, n_draws: int, seed: Seed, **side_inputs: Any) -> Any:
        check_scalar(n_draws, "n_draws", Integral, min_val=1)
        container = self._open_rows(X)
        if (size := 8 * int(n_draws) * prod(container.shape)) > MAX_LOADED_BYTES:
            raise ValueError(
                f"n_draws={n_draws} copies of X, of shape {container.shape}, need {size / 1e9:.1f} "
                f"GB; the limit is {MAX_LOADED_BYTES / 1e9:.0f} GB. Request fewer draws in each "
                "call, with a different random_state."
            )
        rows = attach_query_inputs(self._fit, container, self._read_rows(container), **side_inputs)
        completed = sample_completions(self._fit, rows, n_draws, self._create_generator(seed))
        copies = list(map(container.wrap, completed))
        return completed if isinstance(copies[0], np.ndarray) else copies

    def _create_generator(self, seed: Seed) -> np.random.Generator:
        return np.random.default_rng(self.random_state if seed is None else seed)

    def score_samples(self, X: Any) -> Array:
        """Return the log density of each row's observed entries, its coordinates integrated out."""
        return self._score_samples(X)

    def _score_samples(self, X: Any, **side_inputs: Any) -> Array:
        return self._run_query(compute_log_density, self._open_rows(X), 1, False, **side_inputs)[
            :, 0
        ]

    def score_outliers(self, X: Any) -> Array:
        """Return each row's p-value, (n_rows,): how often an ordinary row fits the model worse.

        Rows with different missing entries are comparable, and one with no observed entry gets 1.
        The reference distribution is fitted to the rows that `diagnose` holds out, on first use.
        A fit can absorb an outlier, so a row that equals a training row is scored by a refit
        without it, unless X is read in blocks.
        """
        return self._score_outliers(X)

    def _score_outliers(self, X: Any, **side_inputs: Any) -> Array:
        container, check = self._open_rows(X), self._run_held_out_check()
        if container.blocks is not None:
            predict = partial(compute_p_values, check.distance_null)
            return self._run_query(predict, container, 1, False, **side_inputs)[:, 0]
        rows = attach_query_inputs(self._fit, container, self._read_rows(container), **side_inputs)
        return check.score_rows(self._fit, rows, self._refit_rows)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draw (n_samples, n_features), noise included. The seed defaults to the estimator's."""
        check_scalar(n_samples, "n_samples", Integral, min_val=1)
        return self._fit.user_predictor.sample_rows(n_samples, self._create_generator(random_state))
