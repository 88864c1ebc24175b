"""The label models whose coordinates are a learned map of the rows."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from numbers import Integral, Real
from typing import Literal, cast

import numpy as np
import xarray as xr
from sklearn.utils import check_scalar

from bayesmanifold.backend.arrays import HOST_MEMORY_LIMIT
from bayesmanifold.backend.linalg import Array
from bayesmanifold.data import Container, Dataset, check_components
from bayesmanifold.estimators.base import Seed
from bayesmanifold.estimators.classifier import Classifier
from bayesmanifold.gp.definitions import KernelChoice, parse_kernel
from bayesmanifold.gp.inducing import MAX_EXACT_ROWS, InducingChoice, check_size, choose_count
from bayesmanifold.gp.kernels import KernelSpec
from bayesmanifold.io import keys
from bayesmanifold.io import tree as tree_io
from bayesmanifold.latent.encoder import Encoder
from bayesmanifold.latent.pooling import Pooling, read_shape
from bayesmanifold.models.outputs import LABEL_NOISE, Classes, Output
from bayesmanifold.models.projection import (
    ENCODER_DIMS,
    ConditionalModel,
    LabelModel,
    ProjectionModel,
    ProjectionSpec,
)
from bayesmanifold.prediction.base import Mixture
from bayesmanifold.prediction.classes import ProjectionPredictor
from bayesmanifold.priors.distributions import Priors
from bayesmanifold.results.cross_fitting import DEFAULT_FLEXIBILITY, fit_projection, make_folds
from bayesmanifold.results.label_predictors import ProjectionPredictorFactory
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import Result

_MAX_AUTO_COMPONENTS = 100
_AUTO_INDUCING = 3000


class _ProjectionEstimator(Classifier):
    _factory = ProjectionPredictorFactory(ProjectionPredictor, draw_count=16)
    _models_features = False
    n_components: int | Literal["auto"]
    kernel: KernelChoice
    ard: bool
    flexibility: float | Literal["auto"]
    center_labels: bool
    input_rank: int | None
    block_size: int | None
    n_inducing: InducingChoice

    @abstractmethod
    def _get_layers(self, dataset: Dataset) -> tuple[Pooling, str]:
        """Return the pooling and the activation."""

    def _get_kernel(self) -> KernelChoice:
        return self.kernel

    def _check_shape(self, side_inputs: set[str], container: Container) -> None:
        check_size(self.n_inducing, container.shape[0], HOST_MEMORY_LIMIT)

    def _build_model(
        self,
        dataset: Dataset,
        bases: dict[int, Array],
        n_inducing: InducingChoice,
        flexibility: float,
    ) -> ProjectionModel:
        # The labels are solved for only once, so the exact model is quick for as long as it fits.
        if n_inducing == "auto":
            affordable = int(min(_AUTO_INDUCING, 2e8 // dataset.shape[0]))
            n_inducing = affordable if dataset.shape[0] > MAX_EXACT_ROWS else None
        count = choose_count(n_inducing, np.zeros((dataset.shape[0], 0), bool))
        for name, minimum in {"input_rank": 1, "block_size": 10}.items():
            if (value := getattr(self, name)) is not None:
                check_scalar(value, name, Integral, min_val=minimum)
        auto = min(_MAX_AUTO_COMPONENTS, dataset.shape[0] - 1, dataset.shape[1])
        rank = check_components(auto if self.n_components == "auto" else self.n_components, dataset)
        definition = parse_kernel(kernel := self._get_kernel(), self.ard, rank)
        pooling, activation = self._get_layers(dataset)
        images = replace(dataset, image_shape=pooling.shape)
        encoder = Encoder(images, pooling, activation, self.input_rank, bases)
        output = Output("Y", kernel, LABEL_NOISE, source=Classes(self.center_labels), ard=self.ard)
        return ProjectionModel(
            dataset=images,
            n_components=rank,
            is_map=True,
            user_priors=self.priors,
            spec=ProjectionSpec(encoder, output, definition, self.block_size, count),
            flexibility=flexibility,
        )

    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result:
        flexibility = DEFAULT_FLEXIBILITY if self.flexibility == "auto" else self.flexibility
        check_scalar(flexibility, "flexibility", Real, min_val=1e-6, max_val=1e6)
        model, folds = (
            self._build_model(dataset, {}, self.n_inducing, flexibility),
            make_folds(dataset, self.cv, 2),
        )
        result = fit_projection(
            model, self.flexibility == "auto", self._factory, folds, options, rng
        )
        # The labels are solved for now, so that no prediction has to wait.
        result.predictor.classify(dataset.values[:1], return_variance=False)
        if result.inference == "map":
            result.log_likelihood = cast(Mixture, result.predictor).points[0].labels.solution[1]
        return result

    def _restore_model(self, dataset: Dataset, tree: xr.DataTree) -> LabelModel:
        saved, count = tree_io.read_constants(tree), tree_io.read_inducing_count(tree)
        bases = {int(k.removeprefix("basis_")): v for k, v in saved.items() if "basis_" in k}
        model = self._build_model(dataset, bases, count, float(saved["flexibility"]))
        clusters = tree_io.read_inducing_clusters(tree)
        model = replace(model, is_map=self.inference == "map", saved_clusters=clusters)
        if "unseen" not in saved:
            return model
        encoder = {name: saved[name] for name in ENCODER_DIMS if name in saved}
        rows = tree[keys.HELD_OUT][keys.HELD_OUT_ROWS].to_numpy()
        return ConditionalModel.from_model(model, encoder, rows, saved["unseen"])

    def _set_fitted_attributes(self, result: Result) -> None:
        super()._set_fitted_attributes(result)
        model = cast(LabelModel, result.model)
        self.flexibility_ = model.flexibility_value
        projections, self.biases_ = model.encoder.compute_raw_weights(
            model.fixed_encoder | result.point
        )
        self.scales_ = model.encoder.layer.scales
        shapes = map(model.encoder.layer.get_pooled_shape, self.scales_)
        self.projections_: list[Array] = [
            projection.T.reshape(self.n_components_, *shape)
            for projection, shape in zip(projections, shapes, strict=True)
        ]


class MultiKernelGPLVM(_ProjectionEstimator):
    """The multi-scale multi-kernel GPLVM (Zhou and Wu 2021), a classifier of images or tables.

    Each image is pooled at several scales. Each scale is projected and activated, and their sum
    gives the latent coordinates. A weighted sum of kernels leads from there to the labels.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" is 100, or as many as the data spans.
    scales : sequence of int
        The sides of the pooling windows. A table has one scale.
    pooling : "mean" or "max"
    activation : "identity", "tanh", "sigmoid" or "relu"
    image_shape : (H, W) or (H, W, channels), optional
        Reads flat rows as images.
    kernel, ard
        As for `GPLVM`.
    n_kernels : int, optional
        How many terms the sum has, taken in turn from `kernel`. By default, each once.
    flexibility : float or "auto"
        How far the projections may move from the principal axes. "auto" goes by held-out rows.
    center_labels : bool
        Give each class its mean label as the process's mean, rather than zero.
    input_rank : int or None
        A scale with more pixels than this is projected from as many of its principal axes.
    block_size : int or None
        More rows than this are fitted as independent neighborhoods. Prediction uses them all.
    n_inducing : int, "auto" or None
        Predict through this many inducing points, and fit through them unless there are blocks.
        "auto" is exact up to 10,000 rows.

    Attributes
    ----------
    scales_ : tuple of int
    projections_ : list of ndarray
        For each scale, an array of shape (n_components, *the pooled shape).
        With `standardize`, they and the biases apply to the standardized features.
    biases_ : ndarray of shape (n_scales, n_components)
    flexibility_ : float

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X, latent = bm.datasets.make_manifold(60, 8, random_state=0)
    >>> bm.MultiKernelGPLVM(cv=2).fit(X, latent[:, 0] > 0).predict_proba(X).shape
    (60, 2)
    """

    scales: Sequence[int]
    pooling: str
    activation: str
    image_shape: Sequence[int] | None
    n_kernels: int | None

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        scales: Sequence[int] = (1, 2, 4),
        pooling: str = "mean",
        activation: str = "identity",
        image_shape: Sequence[int] | None = None,
        kernel: KernelChoice = "matern32+rbf",
        n_kernels: int | None = None,
        ard: bool = False,
        n_inducing: InducingChoice = "auto",
        flexibility: float | Literal["auto"] = "auto",
        center_labels: bool = True,
        input_rank: int | None = 256,
        block_size: int | None = 400,
        cv: int | None = 5,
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

    def _get_layers(self, dataset: Dataset) -> tuple[Pooling, str]:
        shape = read_shape(self.image_shape, dataset.image_shape, dataset.shape[1])
        return Pooling.from_options(shape, self.scales, self.pooling), self.activation

    def _get_kernel(self) -> KernelChoice:
        if self.n_kernels is None:
            return self.kernel
        check_scalar(self.n_kernels, "n_kernels", Integral, min_val=1)
        if callable(self.kernel):
            raise ValueError(
                "n_kernels applies to the built-in kernels. Sum yours in its function."
            )
        return list(islice(cycle(KernelSpec.parse(self.kernel, self.ard).names), self.n_kernels))


class LatentLinearGPLVM(_ProjectionEstimator):
    """The supervised latent linear GPLVM (Jiang and others 2012).

    This is `MultiKernelGPLVM` with one scale and no activation, and takes the same arguments.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X, latent = bm.datasets.make_manifold(60, 8, random_state=0)
    >>> bm.LatentLinearGPLVM(cv=2).fit(X, latent[:, 0] > 0).predict_proba(X).shape
    (60, 2)
    """

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        kernel: KernelChoice = "rbf",
        ard: bool = False,
        n_inducing: InducingChoice = "auto",
        flexibility: float | Literal["auto"] = "auto",
        center_labels: bool = True,
        input_rank: int | None = 256,
        block_size: int | None = 400,
        cv: int | None = 5,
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

    def _get_layers(self, dataset: Dataset) -> tuple[Pooling, str]:
        return Pooling(dataset.image_shape, (1,), "mean"), "identity"
