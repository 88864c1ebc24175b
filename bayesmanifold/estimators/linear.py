"""Probabilistic PCA, factor analysis and dual pPCA."""

from abc import abstractmethod
from typing import Any, Literal, cast

import numpy as np
import xarray as xr

from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import Container, Dataset, read_out_of_core_dataset, read_training_dataset
from bayesmanifold.estimators.base import Seed
from bayesmanifold.estimators.generative import Generative
from bayesmanifold.io import keys
from bayesmanifold.models.dual import DualPPCAModel
from bayesmanifold.models.ppca import LinearModel, PPCAModel
from bayesmanifold.prediction.linear import LinearPredictor
from bayesmanifold.prediction.linear_dual import DualPredictor
from bayesmanifold.prediction.linear_map import MAPPredictor
from bayesmanifold.prediction.linear_posterior import CalibratedMixture
from bayesmanifold.priors.distributions import Priors
from bayesmanifold.results.fitting import run_inference
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import PredictorFactory, Result

_MAX_OUT_OF_CORE_FEATURES = 5000


class _CalibratedFactory(PredictorFactory):
    def build_average(self, result: Result) -> Any:
        if result.inference == "map":
            return MAPPredictor(cast(PPCAModel, result.model), result.point)
        return CalibratedMixture(result.model, result.select_draws(self.draw_count), result.point)


class _LinearEstimator(Generative):
    n_components: int | Literal["auto"]

    @abstractmethod
    def _build_model(self, dataset: Dataset, rank: int | str) -> LinearModel: ...

    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result:
        return run_inference(
            self._build_model(dataset, self.n_components), self._factory, options, rng
        )

    def _restore_model(self, dataset: Dataset, tree: xr.DataTree) -> LinearModel:
        return self._build_model(dataset, tree[keys.POSTERIOR].sizes["component"])


class _FactorEstimator(_LinearEstimator):
    noise: str
    rotation: str | None
    _factory = _CalibratedFactory(LinearPredictor.from_ppca, draw_count=400)

    def _reads_blocks(self, container: Container) -> bool:
        return container.blocks is not None and self.inference == "map" and not self.priors

    def _check_shape(self, side_inputs: set[str], container: Container) -> None:
        if self._reads_blocks(container) and container.shape[1] > _MAX_OUT_OF_CORE_FEATURES:
            raise ValueError(
                f"Read in blocks, {type(self).__name__} takes at most "
                f"{_MAX_OUT_OF_CORE_FEATURES:,} columns, since it sums their products; "
                f"X has {container.shape[1]:,}. Pass an array in memory."
            )

    def _read_values(self, container: Container) -> Dataset:
        if self._reads_blocks(container):
            return read_out_of_core_dataset(container)
        return read_training_dataset(container, compute_scatter=True)

    def _build_model(self, dataset: Dataset, rank: int | str) -> LinearModel:
        is_map = self.inference == "map"
        return PPCAModel.from_settings(
            dataset, rank, self.priors, is_map, self.noise, self.rotation
        )

    def _set_fitted_attributes(self, result: Result) -> None:
        super()._set_fitted_attributes(result)
        self.components_ = result.dataset.restore_lengths(result.point["loadings"].T)
        self.mean_ = result.dataset.restore_values(result.point["mu"])
        explained = np.sum(result.point["loadings"] ** 2, axis=0)
        total = explained.sum() + self.n_features_in_ * np.mean(self._get_noise_variance())
        self.explained_variance_ratio_ = explained / total


class PPCA(_FactorEstimator):
    """Probabilistic PCA: each row is `mean_ + z @ components_` plus noise, z standard normal.

    MAP is Tipping and Bishop's closed form, or EM where values are missing.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" keeps the components that stand out from noise.
    noise : "shared" or "per_feature"
        One noise variance, or one for each feature, which is `FactorAnalysis`.
    rotation : None or "varimax"
        Varimax makes each feature load on few components, and leaves the density unchanged.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The loadings, in the units of X, longest first. Without a `rotation` they are orthogonal.
    mean_ : ndarray of shape (n_features,)
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each component's squared length over the total variance. The remainder is noise.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_manifold(60, 8, random_state=0)[0]
    >>> bm.PPCA(3).fit(X).components_.shape
    (3, 8)
    """

    def __init__(
        self,
        n_components: int | Literal["auto"] = 2,
        *,
        noise: str = "shared",
        rotation: str | None = None,
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        backend: str = "numpy",
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 2000,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())


class FactorAnalysis(_FactorEstimator):
    """Factor analysis: `PPCA` with a noise variance for each feature.

    MAP is maximum likelihood, with each noise variance at least 1e-6 of its feature's variance.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" maximizes a penalized likelihood.
    rotation : None or "varimax"
        Varimax makes each feature load on few factors, and leaves the density unchanged.

    Attributes
    ----------
    components_, mean_, explained_variance_ratio_
        As in `PPCA`.
    noise_variance_ : ndarray of shape (n_features,)

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_linear(200, 8, 2, random_state=0)[0]
    >>> bm.FactorAnalysis(2, rotation="varimax").fit(X).noise_variance_.shape
    (8,)
    """

    noise = "per_feature"

    def __init__(
        self,
        n_components: int | Literal["auto"] = 2,
        *,
        rotation: str | None = None,
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        backend: str = "numpy",
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 2000,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())


class DualPPCA(_LinearEstimator):
    """Dual probabilistic PCA: the GPLVM with a linear kernel, solved by eigenvectors.

    The embedding is PCA's, at unit variance; `amplitude` in `idata_` carries the data's units.

    Parameters
    ----------
    noise : "shared" or "per_feature"
        Under MAP, "per_feature" takes the variances' ratios from a variational factor analysis.

    Attributes
    ----------
    noise_variance_ : float, or ndarray of shape (n_features,)
        In the squared units of X. Under MAP with default priors it is pPCA's, which integrates the
        coordinates out. The joint optimum's, which is smaller, is `noise_sd` in `idata_`.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_manifold(60, 8, random_state=0)[0]
    >>> bm.DualPPCA(3).fit(X).embedding_.shape
    (60, 3)
    """

    _factory = PredictorFactory(DualPredictor, draw_count=200)

    def __init__(
        self,
        n_components: int | Literal["auto"] = 2,
        *,
        noise: str = "shared",
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        backend: str = "numpy",
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 2000,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())

    @property
    def components_(self) -> Array:
        """The posterior mean of the weights that were integrated out, components by features."""
        steps = self.inverse_transform(np.eye(self.n_components_ + 1, self.n_components_))
        return steps[:-1] - steps[-1]

    def _build_model(self, dataset: Dataset, rank: int | str) -> LinearModel:
        is_map = self.inference == "map"
        return DualPPCAModel.from_settings(dataset, rank, self.priors, is_map, self.noise)

    def _get_noise_variance(self) -> Array | float:
        if self._fit.inference != "map" or self._fit.model.priors:
            return super()._get_noise_variance()
        marginal = cast(MAPPredictor, cast(DualPredictor, self._fit.predictor).marginal)
        return marginal.point["noise_sd"] ** 2
