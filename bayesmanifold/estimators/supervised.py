"""The label models whose coordinates are free."""

from abc import abstractmethod
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
from sklearn.utils import check_scalar

from bayesmanifold.backend.linalg import Point
from bayesmanifold.data import Container, Dataset
from bayesmanifold.estimators.base import Seed
from bayesmanifold.estimators.classifier import Classifier, get_class_labels
from bayesmanifold.estimators.gp_base import GPEstimator
from bayesmanifold.gp.definitions import KernelChoice
from bayesmanifold.gp.inducing import InducingChoice
from bayesmanifold.latent.discriminative import DiscriminativePrior
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.models.families import (
    build_feature_output,
    build_gplvm_spec,
    select_parameterization,
)
from bayesmanifold.models.outputs import LABEL_NOISE, Classes, Output, Scope
from bayesmanifold.models.spec import ModelSpec
from bayesmanifold.prediction.classes import LabelledGPPredictor
from bayesmanifold.priors.distributions import Priors
from bayesmanifold.results.cross_fitting import fit_labelled, make_folds
from bayesmanifold.results.label_predictors import LabelledPredictorFactory
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import Result

_MAX_AUTO_COMPONENTS = 10


class _LabelledGPLVM(Classifier, GPEstimator):
    _factory = LabelledPredictorFactory(LabelledGPPredictor, draw_count=32)
    n_components: int | Literal["auto"]
    kernel: KernelChoice
    ard: bool
    back_constraint: bool | str | None
    smoothness: float
    noise: str

    @abstractmethod
    def _build_outputs(self, features: Output) -> list[Output]: ...

    def _check_shape(self, side_inputs: set[str], container: Container) -> None:
        self._check_row_count(container.shape[0])

    def _build_spec(
        self, dataset: Dataset, n_inducing: InducingChoice, constants: Point
    ) -> ModelSpec:
        parameterization = select_parameterization(self.back_constraint, self.smoothness, constants)
        rank, class_count = self.n_components, len(get_class_labels(dataset).classes)
        if rank == "auto":
            max_rank = min(dataset.shape[1], len(dataset.find_distinct_rows()[0]) - 1)
            rank = min(max(2, class_count - 1), _MAX_AUTO_COMPONENTS, max_rank)
        features = build_feature_output(self.kernel, self.ard, n_inducing, self.noise)
        outputs, extra_priors = self._build_outputs(features), self._list_extra_priors()
        return build_gplvm_spec(
            dataset, rank, outputs, parameterization, self.priors, self.init, extra_priors
        )

    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result:
        model = self._build_model(dataset)
        folds = make_folds(dataset, self.cv, model.n_components + 1)
        return fit_labelled(model, self._factory, folds, options, rng)


class DiscriminativeGPLVM(_LabelledGPLVM):
    """A GPLVM whose prior draws each class together (Urtasun and Darrell 2007).

    Parameters
    ----------
    n_components : int or "auto"
        "auto" is one fewer than the classes, from 2 to 10.
    prior_strength : float
        The prior's 1 / s², for each entry of X. Zero gives the GPLVM.
    kernel, ard, n_inducing, init, back_constraint, smoothness, noise
        As for `GPLVM`. `init="auto"` also tries linear discriminants.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X, latent = bm.datasets.make_manifold(60, 8, random_state=0)
    >>> bm.DiscriminativeGPLVM(cv=2).fit(X, latent[:, 0] > 0).predict_proba(X).shape
    (60, 2)
    """

    prior_strength: float

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        prior_strength: float = 10.0,
        kernel: KernelChoice = "rbf",
        ard: bool = False,
        n_inducing: InducingChoice = "auto",
        init: Any = "auto",
        back_constraint: bool | str | None = None,
        smoothness: float = 1.0,
        cv: int | None = 5,
        noise: str = "shared",
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        backend: str = "numpy",
        draws: int | None = None,
        tune: int | None = None,
        chains: int | None = None,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 2000,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())

    def _build_outputs(self, features: Output) -> list[Output]:
        check_scalar(self.prior_strength, "prior_strength", Real, min_val=0, max_val=1e9)
        return [replace(features, bounds_lengthscale=self.prior_strength > 0)]

    def _list_extra_priors(self) -> list[LatentPrior]:
        return [DiscriminativePrior(self.prior_strength)]


class SupervisedGPLVM(_LabelledGPLVM):
    """A GPLVM whose coordinates explain both the features and the labels (Gao and others 2011).

    Parameters
    ----------
    n_components : int or "auto"
        "auto" is one fewer than the classes, from 2 to 10.
    label_kernel : str or list of str
        The labels' kernel. Its variables, and their noise, have names that begin with "label_".
    kernel, ard, n_inducing, init, back_constraint, smoothness, noise
        As for `GPLVM`. `init="auto"` also tries linear discriminants.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X, latent = bm.datasets.make_manifold(60, 8, random_state=0)
    >>> bm.SupervisedGPLVM(cv=2).fit(X, latent[:, 0] > 0).predict_proba(X).shape
    (60, 2)
    """

    label_kernel: KernelChoice

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        kernel: KernelChoice = "rbf",
        label_kernel: KernelChoice = "rbf",
        ard: bool = False,
        n_inducing: InducingChoice = "auto",
        init: Any = "auto",
        back_constraint: bool | str | None = None,
        smoothness: float = 1.0,
        cv: int | None = 5,
        noise: str = "shared",
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        backend: str = "numpy",
        draws: int | None = None,
        tune: int | None = None,
        chains: int | None = None,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 2000,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())

    def _build_outputs(self, features: Output) -> list[Output]:
        if callable(self.label_kernel):
            raise ValueError("label_kernel takes a kernel's name, or a sum of names.")
        scope = Scope("label_")
        labels = replace(
            features, name="Y", kernel=self.label_kernel, observation=LABEL_NOISE, source=Classes()
        )
        labels = replace(labels, kernel_scope=scope, noise_scope=scope)
        return [replace(features, bounds_lengthscale=True), labels]
