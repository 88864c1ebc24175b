"""The Gaussian process latent variable model, and its variational form."""

from typing import Any, Literal, cast

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.data import Dataset
from bayesmanifold.estimators.base import Seed
from bayesmanifold.estimators.gp_base import UnsupervisedGPEstimator
from bayesmanifold.gp.definitions import KernelChoice
from bayesmanifold.gp.inducing import InducingChoice
from bayesmanifold.latent.parameterizations import Variational
from bayesmanifold.models.families import (
    build_feature_output,
    build_gplvm_spec,
    build_variational_output,
    select_parameterization,
)
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.gp_problem import compute_relevance
from bayesmanifold.models.outputs import Output
from bayesmanifold.models.spec import ModelSpec
from bayesmanifold.priors.distributions import Priors

_AUTO_COMPONENTS = 10


class GPLVM(UnsupervisedGPEstimator):
    """Each column is a Gaussian process over latent coordinates, which are learned with it.

    Parameters
    ----------
    kernel : str, list of str or callable
        "rbf", "matern32", "matern52", "rational_quadratic", "periodic" or "linear", or a sum
        of products such as "rbf[0]*periodic[1]+linear", with any active dimensions in brackets.
        A function is called with `n_components` inside the model, may create
        variables of its own, and returns a `pm.gp.cov` kernel.
    ard : bool
        Give each component its own lengthscale.
    n_inducing : int, "auto" or None
        The number of inducing points, or None for the exact model. "auto" is exact while that is
        quick: up to 2000 complete rows.
    init : str or array of shape (n_rows, n_components)
        "pca", "kernel_pca", "isomap", "tsne", "random" or your own coordinates. "auto" runs PCA,
        Isomap and t-SNE briefly, and goes on from the one with the best objective. For NUTS, a
        stack of arrays starts each chain from its own.
    back_constraint : None, "kernel" or "linear"
        Make the coordinates a smooth or a linear function of the rows. True means "kernel".
    smoothness : float
        That kernel's width, as a multiple of the median distance between rows.
    noise : "shared" or "per_feature"
        One noise level, or one for each feature, with a prior that shrinks them toward their mean.
        Features share the kernel's amplitude, so set `standardize=True` if their units differ.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_manifold(60, 8, random_state=0)[0]
    >>> latent, latent_sd = bm.GPLVM().fit(X).transform(X[:5], return_std=True)
    >>> latent_sd.shape
    (5, 2)
    """

    n_components: int
    kernel: KernelChoice
    ard: bool
    back_constraint: bool | str | None
    smoothness: float
    noise: str

    def __init__(
        self,
        n_components: int = 2,
        *,
        kernel: KernelChoice = "rbf",
        ard: bool = False,
        n_inducing: InducingChoice = "auto",
        init: Any = "auto",
        back_constraint: bool | str | None = None,
        smoothness: float = 1.0,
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

    def _build_spec(
        self, dataset: Dataset, n_inducing: InducingChoice, constants: Point
    ) -> ModelSpec:
        output = build_feature_output(self.kernel, self.ard, n_inducing, self.noise)
        parameterization = select_parameterization(self.back_constraint, self.smoothness, constants)
        return build_gplvm_spec(
            dataset,
            self.n_components,
            [output],
            parameterization,
            self.priors,
            self.init,
            self._list_extra_priors(),
        )


class BayesianGPLVM(UnsupervisedGPEstimator):
    """A GPLVM that finds its own dimension (Titsias and Lawrence 2010).

    MAP maximizes their bound on the evidence, in which each row's coordinates have a normal
    distribution. An RBF kernel with a lengthscale for each component then switches off those that
    are not needed. NUTS and ADVI start from there, and sample the coordinates themselves.

    Parameters
    ----------
    n_components : int or "auto"
        The most that may be used. "auto" is 10, or as many as the data spans.
    n_inducing : int or "auto"
        "auto" is 50.
    init, noise
        As for `GPLVM`.

    Attributes
    ----------
    relevance_ : ndarray of shape (n_components,)
        The inverse squared lengthscales, as fractions of the largest, which comes first.
    embedding_sd_ : ndarray of shape (n_rows, n_components)
        The standard deviations of the training rows' coordinates.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_manifold(60, 8, random_state=0)[0]
    >>> bm.BayesianGPLVM(3, n_inducing=15).fit(X).relevance_.shape
    (3,)
    """

    n_components: int | Literal["auto"]
    noise: str

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        n_inducing: InducingChoice = "auto",
        init: Any = "auto",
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

    def _build_outputs(self, dataset: Dataset, template: Output) -> tuple[Output, ...]:
        return (template,)

    def _build_spec(
        self, dataset: Dataset, n_inducing: InducingChoice, constants: Point
    ) -> ModelSpec:
        rank = self.n_components
        if rank == "auto":
            rank = min(_AUTO_COMPONENTS, dataset.shape[1], len(dataset.find_distinct_rows()[0]) - 1)
        outputs = self._build_outputs(dataset, build_variational_output(n_inducing, self.noise))
        return build_gplvm_spec(
            dataset, rank, outputs, Variational(), self.priors, self.init, self._list_extra_priors()
        )

    @property
    def relevance_(self) -> Array:
        relevance = compute_relevance(cast(GPModel, self._fit.model), self._fit.point)
        relevance /= relevance.max(axis=1, keepdims=True)
        return relevance if self._fit.dataset.views else relevance[0]

    @property
    def embedding_sd_(self) -> Array:
        return self._fit.embedding_sd.copy()
