"""What the estimators with free latent coordinates share: specs, times and minibatches."""

import warnings
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import xarray as xr

from bayesmanifold.backend.arrays import load_backend
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.data import Container, Dataset, containers, read_out_of_core_dataset
from bayesmanifold.data.identity import find_training_rows
from bayesmanifold.data.validation import PACKAGE_PREFIXES
from bayesmanifold.estimators.base import TIME_INPUTS, Seed
from bayesmanifold.estimators.generative import Generative
from bayesmanifold.gp import inducing
from bayesmanifold.gp.inducing import InducingChoice
from bayesmanifold.io import tree as tree_io
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.models.gp import GPModel, bind_spec
from bayesmanifold.models.spec import ModelSpec
from bayesmanifold.prediction.gp import GPPredictor
from bayesmanifold.results.fitting import run_inference
from bayesmanifold.results.gp_predictors import GPPredictorFactory
from bayesmanifold.results.minibatches import MinibatchResult, select_first_minibatch
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import Result


class GPEstimator(Generative):
    """An estimator whose model is a `ModelSpec`."""

    n_inducing: InducingChoice
    init: Any

    @abstractmethod
    def _build_spec(
        self, dataset: Dataset, n_inducing: InducingChoice, constants: Point
    ) -> ModelSpec:
        """`constants` holds what a saved fit had estimated."""

    def _get_noise_variance(self) -> Array | float:
        if not cast(GPModel, self._fit.model).latent.rows.is_point_estimate:
            return super()._get_noise_variance()
        return cast(GPPredictor, self._fit.predictor).noise_variance

    def _check_row_count(self, row_count: int) -> None:
        max_bytes = load_backend(
            self.backend if self.inference == "map" else "numpy"
        ).get_memory_limit()
        inducing.check_size(self.n_inducing, row_count, max_bytes)

    def _list_extra_priors(self) -> list[LatentPrior]:
        """Return any latent priors besides those that `priors` and `times` give."""
        return []

    def _build_model(self, dataset: Dataset, is_minibatch: bool = False) -> GPModel:
        spec = replace(self._build_spec(dataset, self.n_inducing, {}), backend=self.backend)
        return bind_spec(spec, dataset, is_map=self.inference == "map", is_minibatch=is_minibatch)

    def _restore_model(self, dataset: Dataset, tree: xr.DataTree) -> GPModel:
        count, constants = tree_io.read_inducing_count(tree), tree_io.read_constants(tree)
        spec, is_minibatch = (
            self._build_spec(dataset, count, constants),
            tree_io.read_first_minibatch(tree) is not None,
        )
        is_map = self.inference == "map"
        model = bind_spec(
            spec, dataset, is_map=is_map, is_minibatch=is_minibatch, constants=constants
        )
        if (clusters := tree_io.read_inducing_clusters(tree)) is None:
            return model
        return replace(model, inducing_clusters=clusters[model.latent.rows.index])


class UnsupervisedGPEstimator(GPEstimator):
    """A GPLVM without labels, which takes times, and any number of rows."""

    keep_history: bool
    _factory = GPPredictorFactory(GPPredictor, draw_count=32)
    _side_inputs = TIME_INPUTS
    # With metadata routing enabled, these need no `set_fit_request` or `set_score_request`.
    __metadata_request__fit: ClassVar = dict.fromkeys(TIME_INPUTS, True)
    __metadata_request__transform: ClassVar = dict.fromkeys(TIME_INPUTS, True)
    __metadata_request__score: ClassVar = dict.fromkeys(TIME_INPUTS, True)

    def fit(self, X: Any, y: Any = None, *, times: Any = None, sequences: Any = None) -> Self:
        """Fit the model to the rows of X, in which NaN marks a missing value. `y` is ignored.

        Parameters
        ----------
        times : numbers, dates or durations, optional
            One for each row, in any order and at any spacing. The coordinates then follow a smooth
            path through time, which imputes whole rows and forecasts.
        sequences : optional
            A label for each row. Each sequence has a path of its own.
        """
        return self._fit_dataset(self._read_training_data(X, times=times, sequences=sequences))

    def transform(
        self, X: Any, return_std: bool = False, *, times: Any = None, sequences: Any = None
    ) -> Any:
        """Infer each row's latent coordinates, from its observed entries and any `times`."""
        return self._transform(X, return_std, times=times, sequences=sequences)

    def impute(
        self, X: Any, return_std: bool = False, *, times: Any = None, sequences: Any = None
    ) -> Any:
        """Fill the missing values, from the others and any `times` on the fit's paths.

        The standard deviation includes the noise, and is zero for observed entries.
        """
        return self._impute(X, return_std, times=times, sequences=sequences)

    def sample_imputations(
        self,
        X: Any,
        n_draws: int,
        random_state: Seed = None,
        *,
        times: Any = None,
        sequences: Any = None,
    ) -> Any:
        """Return `n_draws` copies of X with the missing values drawn jointly, given any `times`.

        An array gives shape (n_draws, n_rows, n_features); a data frame or views give a list.
        """
        return self._sample_imputations(X, n_draws, random_state, times=times, sequences=sequences)

    def score_outliers(self, X: Any, *, times: Any = None, sequences: Any = None) -> Array:
        """Return each row's p-value, (n_rows,), given its time if there is one."""
        return self._score_outliers(X, times=times, sequences=sequences)

    def score_samples(self, X: Any, *, times: Any = None, sequences: Any = None) -> Array:
        """Return the log density of each row's observed entries, given its time if there is one."""
        return self._score_samples(X, times=times, sequences=sequences)

    def score(self, X: Any, y: Any = None, *, times: Any = None, sequences: Any = None) -> float:
        """Return the mean of `score_samples`."""
        if self._fit.dataset.times and times is None and not self._are_training_rows(X):
            warnings.warn(
                "The model was fitted with times, but these rows are scored without. Pass times; "
                "in cross-validation, call sklearn.set_config(enable_metadata_routing=True).",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
        return float(self.score_samples(X, times=times, sequences=sequences).mean())

    def _are_training_rows(self, X: Any) -> bool:
        container = self._open_rows(X)
        rows = self._read_rows(container)
        index = find_training_rows(rows, container.row_labels, self._fit.user_dataset)
        return bool(index.min() >= 0)

    def forecast(self, times: Any, return_std: bool = False, *, sequences: Any = None) -> Any:
        """Predict whole rows at any times, after a fit with `times`. Noise is included.

        `sequences` is one label, or one for each time.
        """
        times = [times] if np.ndim(times) == 0 else times
        missing = np.full((len(times), self._fit.dataset.shape[1]), np.nan)
        return self._impute(missing, return_std, times=times, sequences=sequences)

    def _check_shape(self, side_inputs: set[str], container: Container) -> None:
        row_count, max_rows = container.shape[0], containers.MAX_IN_MEMORY_ROWS
        if row_count <= max_rows or self.n_inducing is None:
            self._check_row_count(row_count)
            return
        limit = f"take at most {max_rows:,} rows; X has {row_count:,}. Fit a sample of them."
        parameters = dict((self.priors or {}).get("latent", ("", {}))[1])
        if side_inputs or any(np.size(value) >= row_count for value in parameters.values()):
            raise ValueError(f"times, and a prior for each row, {limit}")
        if self.inference != "map" or self.keep_history:
            raise ValueError(
                f"NUTS, ADVI and keep_history copy every row's coordinates, so {limit}"
            )

    def _read_values(self, container: Container) -> Dataset:
        if container.blocks is not None and container.shape[0] > containers.MAX_IN_MEMORY_ROWS:
            return read_out_of_core_dataset(container)
        return super()._read_values(container)

    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result:
        if dataset.shape[0] <= containers.MAX_IN_MEMORY_ROWS:
            return run_inference(self._build_model(dataset), self._factory, options, rng)
        first = select_first_minibatch(dataset.shape[0])
        model = self._build_model(dataset.take_subsample(first), is_minibatch=True)
        result = run_inference(model, self._factory, options, rng)
        return MinibatchResult.from_result(result, dataset, first).infer_coordinates(
            options.progressbar
        )

    def _restore_result(self, dataset: Dataset, tree: xr.DataTree) -> Result:
        if (first := tree_io.read_first_minibatch(tree)) is None:
            return super()._restore_result(dataset, tree)
        result = super()._restore_result(dataset.take_subsample(first), tree)
        coordinates = tree_io.read_row_estimates(tree)
        return MinibatchResult.from_result(result, dataset, first).restore_coordinates(coordinates)
