"""The principal curve and principal surface estimators."""

from numbers import Real
from typing import Any, ClassVar, Self, cast

import numpy as np
import xarray as xr
from sklearn.utils import check_scalar

from bayesmanifold.backend.linalg import Array, limit_blas_threads
from bayesmanifold.curves.algorithm import HastieStuetzle
from bayesmanifold.curves.fitting import fit_manifold
from bayesmanifold.curves.grid import BASIS_SIZES
from bayesmanifold.curves.model import CurveModel
from bayesmanifold.curves.predictor import (
    CurvePredictor,
    CurvePredictorFactory,
)
from bayesmanifold.curves.reference import ReferenceManifold
from bayesmanifold.curves.smoothers import SMOOTHERS
from bayesmanifold.data import Dataset, check_components
from bayesmanifold.data.alignment import align_rows
from bayesmanifold.data.side_inputs import read_sample_weight
from bayesmanifold.estimators.base import Seed
from bayesmanifold.estimators.generative import Generative
from bayesmanifold.io.tree import read_constants
from bayesmanifold.observations.gaussian import check_noise
from bayesmanifold.priors.distributions import Priors
from bayesmanifold.results.fitting import run_inference
from bayesmanifold.results.options import Options
from bayesmanifold.results.result import Result


class _PrincipalManifold(Generative):
    _factory = CurvePredictorFactory(CurveModel.build_quadrature, draw_count=32)
    _rank: int
    df: float | None
    smoother: str
    init: Any
    tol: float
    noise: str
    closed, origin = False, None
    _side_inputs = ("sample_weight",)
    __metadata_request__fit: ClassVar = {"sample_weight": True}
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        *,
        df: float | None = None,
        smoother: str = "spline",
        init: Any = "auto",
        tol: float = 1e-3,
        noise: str = "shared",
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 200,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit X, of shape (n_rows, n_features), with NaN for missing values. `y` is ignored.

        `sample_weight` has shape (n_rows,), and only its ratios matter.
        """
        self._build_algorithm()
        return self._fit_dataset(self._read_training_data(X, sample_weight=sample_weight))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean of `score_samples`, weighted by any `sample_weight`."""
        if sample_weight is None:
            return super().score(X)
        container = self._open_rows(X)
        (weights,) = align_rows(self._read_rows(container), sample_weight=sample_weight)
        weights = read_sample_weight(weights, container.shape[0])
        return float(np.average(self.score_samples(container), weights=weights))

    def _infer(self, dataset: Dataset, options: Options, rng: np.random.Generator) -> Result:
        check_components(self._rank, dataset)
        reference, history, converged = fit_manifold(
            dataset,
            self._build_algorithm(),
            self.init,
            options,
            per_feature=check_noise(self.noise),
        )
        model, n_iter = (
            self._build_model(dataset, reference),
            len(history["objective"]) - 1,
        )
        if model.is_map:
            with limit_blas_threads():
                point = model.compute_reference_point()
            draws = {name: value[None, None] for name, value in point.items()}
            result = Result(model, self._factory, "map", draws, {}, n_iter, converged)
        else:
            result = run_inference(model, self._factory, options, rng)
        result.history = history
        return result

    def _get_refit_settings(self) -> dict[str, Any]:
        return super()._get_refit_settings() | {"priors": None}

    def _build_algorithm(self) -> HastieStuetzle:
        if self.smoother not in SMOOTHERS:
            raise ValueError(f"smoother must be one of {list(SMOOTHERS)}; got {self.smoother!r}.")
        if self.priors and self.inference == "map":
            raise ValueError("inference='map' uses no priors; set df, or use 'nuts' or 'advi'.")
        check_scalar(self.tol, "tol", Real, min_val=0)
        algorithm = HastieStuetzle(self._rank, bool(self.closed), self.smoother, self.df, self.tol)
        if self.df is not None:
            max_df = 0.8 * BASIS_SIZES[self._rank][-1] // 1
            check_scalar(self.df, "df", Real, min_val=algorithm.min_df, max_val=max_df)
        return algorithm

    def _build_model(self, dataset: Dataset, reference: ReferenceManifold) -> CurveModel:
        return CurveModel(
            dataset=dataset,
            n_components=self._rank,
            is_map=self.inference == "map",
            user_priors=self.priors,
            reference=reference,
            learns_roughness=self.df is None,
        )

    def _restore_model(self, dataset: Dataset, tree: xr.DataTree) -> CurveModel:
        reference = ReferenceManifold.from_arrays(read_constants(tree), bool(self.closed))
        return self._build_model(dataset, reference)

    def _set_fitted_attributes(self, result: Result) -> None:
        super()._set_fitted_attributes(result)
        reference = cast(CurveModel, result.model).reference
        self.df_, self.outliers_ = float(reference.df), np.array(reference.outliers)
        self.d2_history_ = result.history["objective"].copy()
        self.d2_ = float(self.d2_history_[-1])


class PrincipalCurve(_PrincipalManifold):
    """Hastie and Stuetzle's principal curve. `transform` returns arc length, in the units of X.

    Parameters
    ----------
    closed : bool
        Whether to fit a closed curve.
    origin : int, label or array of shape (n_features,), optional
        A row's index or label, or a point. An open curve starts at the end nearer to it, and a
        closed curve at its projection.
    df : float, optional
        The smoother's degrees of freedom. By default they are selected from the data.
    smoother : "spline" or "loess"
    init : "auto", "pca" or array of shape (n_rows,)
        "auto" tries the first principal axis and several paths through clusters. An array gives
        initial latent coordinates, in any units. "pca" with `df=5` is the classic algorithm.
    tol : float
        The iteration stops when the relative change in D² is below `tol`.
    noise : "shared" or "per_feature"
        With "per_feature", projections, lengths and D² are measured after dividing each feature by
        its noise standard deviation, relative to the geometric mean of those.

    Attributes
    ----------
    curve_ : ndarray of shape (n_vertices, n_features)
    length_, df_ : float
    d2_, d2_history_ : float, and ndarray of shape (n_iterations + 1,)
        D², the sum of squared distances to the curve: final, and by iteration.
    outliers_ : ndarray of int
        The indices of the rows that `init="auto"` excluded from the fit and from D².

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_spiral(200, random_state=0)[0]
    >>> bm.PrincipalCurve().fit_transform(X).shape
    (200, 1)
    """

    _rank = 1

    def __init__(
        self,
        *,
        closed: bool = False,
        origin: Any = None,
        df: float | None = None,
        smoother: str = "spline",
        init: Any = "auto",
        tol: float = 1e-3,
        noise: str = "shared",
        standardize: bool = False,
        inference: str = "map",
        priors: Priors | None = None,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        target_accept: float | None = None,
        max_iter: int = 200,
        keep_history: bool = False,
        random_state: Seed = None,
        progressbar: bool = True,
    ) -> None:
        self._store(locals())

    @property
    def curve_(self) -> Array:
        vertices = cast(CurvePredictor, self._fit.predictor).manifold.vertices
        return self._fit.dataset.restore_values(vertices)

    @property
    def length_(self) -> float:
        return float(cast(CurvePredictor, self._fit.predictor).manifold.span[0])


class PrincipalSurface(_PrincipalManifold):
    """A principal surface, with the parameters of `PrincipalCurve` except `closed` and `origin`.

    `transform` returns shape (n_rows, 2): coordinates that measure length on the surface, on
    average, in the units of X. `init="auto"` tries the first principal plane and Isomap.

    Examples
    --------
    >>> import bayesmanifold as bm
    >>> X = bm.datasets.make_manifold(60, 8, random_state=0)[0]
    >>> bm.PrincipalSurface().fit_transform(X).shape
    (60, 2)
    """

    _rank = 2
