"""One latent space behind several tables."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from bayesmanifold.backend.linalg import Mask
from bayesmanifold.data import (
    Container,
    Dataset,
    OutOfCoreDataset,
    ViewLayout,
    read_training_dataset,
)
from bayesmanifold.data import views as view_input
from bayesmanifold.estimators.base import Seed
from bayesmanifold.estimators.gplvm import BayesianGPLVM
from bayesmanifold.gp.definitions import KernelChoice
from bayesmanifold.gp.inducing import InducingChoice
from bayesmanifold.models.families import build_view_outputs
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.gp_curvature import find_informed_components
from bayesmanifold.models.outputs import Output
from bayesmanifold.priors.distributions import Priors
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import Result


class MultiViewGPLVM(BayesianGPLVM):
    """A `BayesianGPLVM` of several tables of the same rows (Damianou and others 2012).

    Each view has its own noise, and its own lengthscale for each component. So a component may be
    shared, private to one view, or switched off.

    X is a list or a dict of tables, and answers come in the same form. DataFrames are matched by
    their indexes. A row that lacks a view has NaN there. After `fit`, a view may be None or left
    out of the dict: `impute([A, None])` predicts the second view from the first.

    Parameters
    ----------
    view_sizes : sequence of int, optional
        Reads one table as views side by side, with these numbers of columns, as a `Pipeline`
        needs. Without it, one table is one view.
    kernel : str, or dict by view
        Any named kernel of `GPLVM` under NUTS or ADVI. The bound that MAP maximizes needs "rbf".
    n_components, n_inducing, init, noise
        As for `BayesianGPLVM`.

    Attributes
    ----------
    views_ : list
        The views' names, or their numbers.
    relevance_ : ndarray of shape (n_views, n_components)
        The inverse squared lengthscales, as fractions of each view's largest.
    active_ : boolean ndarray of the same shape
        Whether the view tells more about a typical row's component than the prior does, and
        more than the view's noise could by chance.
    noise_variance_ : ndarray of shape (n_views,)
        With `noise="per_feature"`, (n_features,), for the views side by side.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> (A, B), _ = bm.datasets.make_views(60, random_state=0)
    >>> fit = bm.MultiViewGPLVM(3, n_inducing=15).fit([A, B])
    >>> fit.impute([A, None])[1].shape == B.shape
    True
    """

    view_sizes: Sequence[int] | None
    kernel: KernelChoice | Mapping[object, KernelChoice]

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        view_sizes: Sequence[int] | None = None,
        kernel: KernelChoice | Mapping[object, KernelChoice] = "rbf",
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

    def _open_training_data(self, X: Any, check_shape: Any) -> Container:
        if view_input.get_container_type(X) == "table":
            return super()._open_training_data(X, check_shape)
        return view_input.open_training_views(X, check_shape)

    def _read_values(self, container: Container) -> Dataset:
        return view_input.attach_view_sizes(read_training_dataset(container), self.view_sizes)

    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result:
        # Times or a row prior can relate views that have no row in common.
        if not (dataset.times or dataset.row_prior or isinstance(dataset, OutOfCoreDataset)):
            view_input.check_views_connected(dataset)
        return super()._infer(dataset, options, rng)

    def _build_outputs(self, dataset: Dataset, template: Output) -> tuple[Output, ...]:
        return build_view_outputs(dataset, template, self.kernel)

    @property
    def _layout(self) -> ViewLayout:
        return cast(ViewLayout, self._fit.dataset.views)

    @property
    def views_(self) -> list[Any]:
        return self._layout.names.tolist()

    @property
    def active_(self) -> Mask:
        return find_informed_components(cast(GPModel, self._fit.model), self._fit.point)

    def _open_rows(self, X: Any) -> Container:
        if view_input.get_container_type(X) == "table":
            return super()._open_rows(X)
        return view_input.open_new_views(X, self._layout)

    def inverse_transform(self, X: Any, return_std: bool = False) -> Any:
        """Map latent points to every view. The standard deviation excludes the noise."""
        result, split = super().inverse_transform(X, return_std), self._layout.split_values
        return tuple(map(split, result)) if return_std else split(result)

    def sample(self, n_samples: int = 1, random_state: Seed = None) -> Any:
        """Draw new rows of every view, noise included. The seed defaults to the estimator's."""
        return self._layout.split_values(super().sample(n_samples, random_state))
