"""What every estimator shares: validate, infer, store, and predict."""

import warnings
from abc import ABC, abstractmethod
from copy import copy, deepcopy
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import (
    Container,
    Dataset,
    open_container,
    read_dataset,
    read_training_dataset,
)
from bayesmanifold.data.side_inputs import attach_side_inputs, resolve_settings
from bayesmanifold.data.standardization import (
    compute_log_jacobian,
    estimate_scaling,
    standardize_dataset,
)
from bayesmanifold.data.validation import PACKAGE_PREFIXES, check_features
from bayesmanifold.estimators.queries import PredictFunction, infer_latent, run_query
from bayesmanifold.inference.nuts import MIN_DRAWS
from bayesmanifold.io import netcdf
from bayesmanifold.io import tree as tree_io
from bayesmanifold.io.datasets import decode_dataset, decode_scaling
from bayesmanifold.models.base import Model
from bayesmanifold.priors.distributions import Priors
from bayesmanifold.results.diagnostics import Diagnosis, DiagnosticWarning
from bayesmanifold.results.embedding_report import report_embeddings
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import PredictorFactory, Result
from bayesmanifold.results.sampling import extend_chains

type Seed = int | np.random.Generator | np.random.RandomState | None
#: The side inputs that predictions take too.
TIME_INPUTS = ("times", "sequences")


class Estimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """A model that gives each row of a data matrix latent coordinates.

    Parameters
    ----------
    standardize : bool
        Fit the model to columns of zero mean and unit variance. Predictions, densities and fitted
        attributes with a feature axis are still in the units of X. `priors`, `model_`, the
        parameters in `idata_` and a curve's lengths refer to the standardized columns.
    inference : "map", "nuts" or "advi"
    priors : dict, optional
        Replaces priors by name, as in `{"noise_sd": ("HalfNormal", {"sigma": 0.1})}`.
    backend : "numpy" or "jax"
        "jax" runs the fit on JAX's device, which may be a GPU.
    draws : int, optional
        For each chain. By default NUTS draws until the diagnostics pass, within a limit.
    tune, chains, cores, target_accept
        As in `pymc.sample`. By default each model sets `tune` and `target_accept`, and every
        core is used, or one inside a process pool. Without `chains` or `draws`, a GPLVM adds short
        chains until the diagnostics pass; otherwise `chains` defaults to 4.
    max_iter : int
        The maximum number of iterations of MAP or ADVI.
    keep_history : bool
        Keep the latent coordinates at each iteration of MAP, for `animate_history`.
    random_state : int or numpy.random.Generator, optional
    progressbar : bool
        Show one in a terminal or a notebook, once a fit has run for two seconds.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_rows, n_components)
        The training rows' latent coordinates: after NUTS or ADVI, the posterior mean in the
        dominant embedding.
    noise_variance_ : float
        In the squared units of X. With `standardize`, an array of shape (n_features,).
    log_likelihood_ : float
        In nats, of the training data at the point estimate, constants included and priors left out.
    n_components_, n_iter_ : int
    converged_ : bool
        Whether the checks during `fit` passed: those of the inference, and for gross values.
    model_ : pymc.Model
        Built on each access.
    idata_ : xarray.DataTree
        Its arrays are read-only. Groups that you add are kept, and saved.
    """

    priors: Priors | None
    random_state: Seed
    inference: str
    standardize: bool
    backend = "numpy"
    _factory: PredictorFactory
    #: The per-row arguments that `fit` uses.
    _side_inputs: ClassVar[tuple[str, ...]] = ()
    _allows_images: ClassVar[bool] = False
    #: Whether the noise and the likelihood are those of X, rather than of the labels alone.
    _models_features: ClassVar[bool] = True

    def _store(self, arguments: dict[str, Any]) -> None:
        """Keep a constructor's arguments under their own names, as scikit-learn requires."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    # Fitting.

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the rows of X, in which NaN marks a missing value. `y` is ignored."""
        return self._fit_dataset(self._read_training_data(X))

    def fit_transform(self, X: Any, y: Any = None, **side_inputs: Any) -> Any:
        """Fit the model, and return `transform` of the training rows with their side inputs."""
        self.fit(X, y, **side_inputs)
        return self.transform(
            X, **{n: side_inputs[n] for n in side_inputs.keys() & set(TIME_INPUTS)}
        )

    def _read_training_data(self, X: Any, **side_inputs: Any) -> Dataset:
        Options.from_estimator(self)
        check_scalar(self.standardize, "standardize", (bool, np.bool_))
        names = {name for name, value in side_inputs.items() if value is not None}
        dataset = self._read_values(self._open_training_data(X, partial(self._check_shape, names)))
        return attach_side_inputs(dataset, self.get_params(deep=False), **side_inputs)

    def _open_training_data(self, X: Any, check_shape: Any) -> Container:
        return open_container(X, check_shape)

    def _check_shape(self, side_inputs: set[str], container: Container) -> None:
        """Raise ValueError if the shape alone exceeds a size limit. No value has been read yet."""

    def _read_values(self, container: Container) -> Dataset:
        return read_training_dataset(container, allow_images=self._allows_images)

    @abstractmethod
    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result: ...

    def _compute_result(self, dataset: Dataset, settings: dict[str, Any]) -> Result:
        """Fit a dataset in the user's units under `settings`, and leave the estimator unchanged."""
        resolved = copy(self).set_params(**settings)
        scaling = estimate_scaling(dataset) if resolved.standardize else None
        options, rng = (
            Options.from_estimator(resolved),
            np.random.default_rng(resolved.random_state),
        )
        result = resolved._infer(standardize_dataset(dataset, scaling), options, rng)
        result.user_dataset = dataset
        return result

    def _fit_dataset(self, dataset: Dataset) -> Self:
        """A failure leaves any earlier fit unchanged."""
        settings = resolve_settings(self.get_params(deep=False), dataset)
        self._set_fitted_attributes(self._compute_result(dataset, settings))
        self._fitted_params = deepcopy(settings)
        return self._warn_of_problems()

    def extend_chains(self, draws: int) -> Self:
        """Add `draws` to each chain of a NUTS fit, in place, also after `load`.

        The fit's own settings apply, with the current `cores` and `progressbar`. Groups that you
        added to `idata_` are dropped, since they describe the shorter chains.
        """
        if (result := self._fit).inference != "nuts":
            raise ValueError(f"extend_chains needs inference='nuts'; got {result.inference!r}.")
        check_scalar(draws, "draws", Integral, min_val=MIN_DRAWS)
        current = {name: getattr(self, name) for name in ("cores", "progressbar")}
        options = Options.from_estimator(copy(self).set_params(**self._fitted_params | current))
        extended = extend_chains(result, draws, options)
        extended.user_dataset = result.user_dataset
        self._set_fitted_attributes(extended)
        return self._warn_of_problems()

    def _warn_of_problems(self) -> Self:
        if not self.converged_:
            message = f"{type(self).__name__}: {' '.join(self._fit.diagnosis.problems)}"
            warnings.warn(message, DiagnosticWarning, skip_file_prefixes=PACKAGE_PREFIXES)
        return self

    def _set_fitted_attributes(self, result: Result) -> None:
        """Arrays that become attributes are copies, so that editing one cannot change the fit."""
        converged = result.diagnosis.ok
        self._result, self._trees = result, dict[str, xr.DataTree]()
        self._reports = list[Diagnosis]()
        features = result.dataset.feature_labels
        self.n_features_in_ = len(features)
        self.__dict__.pop("feature_names_in_", None)
        if features.inferred_type == "string":
            self.feature_names_in_ = features.to_numpy(dtype=object, copy=True)
        self.n_components_ = self._n_features_out = result.model.n_components
        self.n_iter_, self.converged_ = result.n_iter, converged

    # Fitted attributes.

    @property
    def _fit(self) -> Result:
        check_is_fitted(self)
        return self._result

    @property
    def embedding_(self) -> Array:
        return self._fit.embedding.copy()

    @property
    def noise_variance_(self) -> Array | float:
        variance, dataset = self._get_noise_variance(), self._fit.dataset
        if not (dataset.scaling and self._models_features):
            return variance
        if dataset.views and np.size(variance) == len(dataset.views.sizes):
            variance = np.repeat(variance, dataset.views.sizes)
        return variance * dataset.scaling.scale**2

    def _get_noise_variance(self) -> Array | float:
        """Return it in the model's units: one in all, or one for each view or feature."""
        return np.mean(self._fit.draws["noise_sd"] ** 2, axis=(0, 1))

    @property
    def log_likelihood_(self) -> float:
        log_jacobian = compute_log_jacobian(self._fit.dataset) if self._models_features else 0.0
        return float(self._fit.log_likelihood) + log_jacobian

    @property
    def model_(self) -> pm.Model:
        return self._fit.model.build_model()

    @property
    def _tree(self) -> xr.DataTree:
        result = self._fit
        # Filling a dict leaves the estimator's attributes unchanged, as scikit-learn requires.
        if "fitted" not in self._trees:
            self._trees["fitted"] = tree_io.build_tree(result)
        return self._trees["fitted"]

    @property
    def idata_(self) -> xr.DataTree:
        tree = self._tree
        if "user" not in self._trees:
            self._trees["user"] = tree_io.make_read_only_copy(tree)
        return self._trees["user"]

    def diagnose(self) -> Diagnosis:
        """Return the fit's checks: R-hat, effective sample sizes, divergences and advice."""
        result = self._fit
        if not (result.inference == "nuts" and result.model.is_multimodal):
            return deepcopy(result.diagnosis)
        if not self._reports:
            self._reports.append(report_embeddings(result))
        return deepcopy(self._reports[0])

    # Prediction.

    def transform(self, X: Any, return_std: bool = False) -> Any:
        """Infer each row's latent coordinates from its observed entries.

        A Dask array gives a lazy result, as it does in `impute` and `score_samples`.

        Returns
        -------
        latent : ndarray of shape (n_rows, n_components)
        latent_sd : ndarray of the same shape, if `return_std`
        """
        return self._transform(X, return_std)

    def _transform(self, X: Any, return_std: bool, **side_inputs: Any) -> Any:
        container, predict = self._open_rows(X), partial(infer_latent, return_std)
        result = self._run_query(predict, container, self.n_components_, return_std, **side_inputs)
        config = {"transform": get_config()["transform_output"]}
        config |= getattr(self, "_sklearn_output_config", {})
        if config["transform"] != "pandas" or container.row_labels is None:
            return result
        # scikit-learn keeps the result's index, and finds one itself only in a pandas input.
        if return_std:
            return pd.DataFrame(result[0], container.row_labels), result[1]
        return pd.DataFrame(result, container.row_labels)

    def _open_rows(self, X: Any) -> Container:
        """Open the rows of a prediction, and check that they have the training features."""
        training = self._fit.dataset

        def check_shape(container: Container) -> None:
            shape, expected = container.shape[1:], training.image_shape
            if len(shape) > 1 and expected and shape[:2] != expected[:2]:
                raise ValueError(f"X has images of shape {shape}, but the fit had {expected}.")
            if len(shape) == 1 or self._allows_images:
                features = int(np.prod(shape)), container.feature_labels, training.feature_labels
                check_features(*features, type(self).__name__)

        return open_container(X, check_shape)

    def _read_rows(self, container: Container) -> Dataset:
        return read_dataset(container, allow_images=self._allows_images)

    def _run_query(
        self,
        predict: PredictFunction,
        container: Container,
        column_count: int,
        return_std: bool,
        **side_inputs: Any,
    ) -> Any:
        query = predict, container, self._read_rows, column_count, return_std
        return run_query(self._fit, *query, **side_inputs)

    # Files.

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with its training data, to one netCDF file for `bayesmanifold.load`."""
        tree = tree_io.merge_added_groups(self._tree, self.idata_)
        netcdf.write_file(path, tree, type(self).__name__, self._fitted_params)

    @abstractmethod
    def _restore_model(self, dataset: Dataset, tree: xr.DataTree) -> Model: ...

    def _restore_result(self, dataset: Dataset, tree: xr.DataTree) -> Result:
        return tree_io.read_result(tree, self._restore_model(dataset, tree), self._factory)

    def _restore(self, tree: xr.DataTree) -> Self:
        self._fitted_params = deepcopy(self.get_params(deep=False))
        dataset = attach_side_inputs(decode_dataset(tree), self._fitted_params)
        scaling = decode_scaling(tree) if self.standardize else None
        result = self._restore_result(standardize_dataset(dataset, scaling), tree)
        result.user_dataset = dataset
        self._set_fitted_attributes(result)
        tree_io.add_distinct_draws(tree, self._result)
        self._trees["fitted"] = tree
        return self

    # scikit-learn's hooks.

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_result")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _get_fitted_attr_html(self, doc_link: str = "") -> Any:
        """Show only stored attributes in a notebook: scikit-learn evaluates every property."""
        stored = BaseEstimator()
        vars(stored).update(vars(self))
        return stored._get_fitted_attr_html(doc_link)
