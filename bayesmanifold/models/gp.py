"""The GPLVM (Lawrence 2005) and its relatives: a `ModelSpec` that is bound to a dataset."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self, cast

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from bayesmanifold.backend.arrays import Backend
from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Array, Index, Mask, Point
from bayesmanifold.data import Dataset, check_components
from bayesmanifold.data.labels import make_labels_unique
from bayesmanifold.gp import inducing
from bayesmanifold.gp.definitions import parse_kernel
from bayesmanifold.latent.embeddings import EMBEDDINGS, read_init
from bayesmanifold.latent.parameterizations import Free, Variables
from bayesmanifold.latent.space import LatentSpace
from bayesmanifold.linear.estimation import fill_missing
from bayesmanifold.models.base import Model, compute_noise_inflation
from bayesmanifold.models.outputs import Features, GPOutput
from bayesmanifold.models.solvers import Collapsed, ExpectedCollapsed, Solver, get_inducing_count
from bayesmanifold.models.spec import ModelSpec
from bayesmanifold.observations.gaussian import NoisePooling
from bayesmanifold.priors.declarations import Declarations, Dims
from bayesmanifold.priors.distributions import FLAT

_DUPLICATE_LABELS, _MEAN_SD_RATIO = "duplicate_group", "mean_sd_ratio"
# A column's observed mean holds part of its function. Taking it as the true mean would make a
# posterior understate the amplitude and the lengthscale, so its prior has this many data scales.
_DEFAULT_MEAN_SD_RATIO = 5.0
# With fewer rows, the host factorizes a covariance sooner than JAX compiles the operations.
_MIN_DEVICE_ROWS = 2000


@dataclass(frozen=True, eq=False, kw_only=True)
class GPModel(Model):
    """`bind_spec` builds one.

    MAP moves the inducing points freely. A sampler must not treat them as unknowns, and fixed ones
    would break the model's symmetries, so there each is the mean of a cluster of rows.

    Attributes
    ----------
    init
        An embedding's name, or a stack of initial coordinates.
    inducing_clusters
        Each distinct row's cluster for a sampler, or -1.
    warm_start
        The initial point of an optimizer, in place of an embedding.
    """

    spec: ModelSpec
    latent: LatentSpace
    outputs: tuple[GPOutput, ...]
    init: str | Array
    inducing_clusters: Index | None = None
    warm_start: Point | None = None
    mean_sd_ratio: float = 0.0

    is_multimodal = True

    def declare_model(self, declarations: Declarations) -> None:
        """The whole model."""
        ard, is_invariant = self.outputs[0].spec.ard, self.is_scale_invariant
        coordinates, prior_parameters = self.latent.add_to_model(declarations, ard, is_invariant)
        if "inducing" in self.dims:
            shape = self.inducing_count, self.n_components
            coordinates["inducing"] = pt.specify_shape(
                declarations.declare("inducing", FLAT), shape
            )
        coordinates = self._add_cluster_means(coordinates)
        information = [output.add_to_model(declarations, coordinates) for output in self.outputs]
        self.latent.add_marginal_corrections(prior_parameters, information[0])
        if self.dataset.views:
            views = [pm.modelcontext(None)[output.spec.name] for output in self.feature_outputs]
            pm.Deterministic("X", pt.concatenate(views, axis=1), dims=("row", "feature"))

    @property
    def solver(self) -> Solver:
        return self.outputs[0].solver

    @property
    def inducing_count(self) -> int | None:
        return get_inducing_count(self.solver)

    @property
    def has_automatic_count(self) -> bool:
        """Whether MAP chooses the number of inducing points, up to `inducing_count`."""
        return self.is_map and isinstance(self.solver, Collapsed) and self.solver.is_max_count

    @property
    def feature_outputs(self) -> list[GPOutput]:
        """The outputs that a new row has too, in the order of their columns."""
        return [output for output in self.outputs if isinstance(output.spec.source, Features)]

    @property
    def is_scale_invariant(self) -> Mask | bool:
        return reduce(
            np.logical_and, [output.definition.is_scale_invariant for output in self.outputs]
        )

    @property
    def varies_by_row(self) -> bool:  # type: ignore[override]
        return self.latent.varies_by_row

    @cached_property
    def centered(self) -> Array:
        """The distinct rows' features, less the column means."""
        first, *others = (output.centered for output in self.feature_outputs)
        return np.hstack([first, *others]) if others else first

    @cached_property
    def dims(self) -> Dims:
        dims = self.latent.parameterization.dims | self.latent.prior_dims
        for output in self.outputs:
            dims |= output.dims
        if self.is_map and self.inducing_count:
            dims["inducing"] = "inducing_point", "component"
        return dims

    @property
    def prior_names(self) -> list[str]:
        names = [self.latent.parameterization.oriented, "latent", *self.latent.prior_dims]
        return list(
            dict.fromkeys(names + [n for output in self.outputs for n in output.prior_names])
        )

    @property
    def hyperparameter_names(self) -> list[str]:
        return [name for name in self.dims if name not in self.latent.parameterization.dims]

    @property
    def has_custom_kernel(self) -> bool:  # type: ignore[override]
        return any(callable(output.kernel) for output in self.spec.outputs)

    @property
    def coords(self) -> dict[str, pd.Index]:
        dataset, rows = self.dataset, self.latent.rows
        coords = {dim: labels for output in self.outputs for dim, labels in output.coords.items()}
        coords |= super().coords | self.latent.parameterization.coords
        if self.inducing_count:
            coords["inducing_point"] = pd.RangeIndex(self.inducing_count)
        if rows.is_merged:
            coords["distinct_row"] = make_labels_unique(dataset.row_labels)[rows.index]
        if dataset.class_labels:
            coords["class"] = pd.Index(dataset.class_labels.classes)
        if dataset.views:
            coords["view"] = dataset.views.names
            coords |= {
                f"feature_{i}": labels for i, labels in enumerate(dataset.views.feature_labels)
            }
        return coords

    @property
    def constants(self) -> Variables:
        constants = self.latent.parameterization.constants
        if self.inducing_count and not self.is_map:
            constants["group"] = ("row",), self._clusters[self.latent.rows.inverse]
        if self.mean_sd_ratio:
            constants[_MEAN_SD_RATIO] = (), np.asarray(self.mean_sd_ratio)
        if (labels := self.latent.rows.near_duplicate_labels) is not None:
            # The dimension is not `row`, since a minibatch's model has only some of the rows.
            constants[_DUPLICATE_LABELS] = ("fitted_row",), labels
        return constants

    def fill_features(self) -> Array:
        """Return the distinct rows, complete, centered, and in units of each output's scale."""
        scaled = np.hstack([output.centered / output.scale for output in self.feature_outputs])
        values = fill_missing(scaled, 2 * self.n_components + 2)
        return values - values.mean(axis=0)

    def compute_embedding(self, method: str, values: Array) -> Array:
        """Missing rows are left out: they would gather at the center, and connect distant parts."""
        is_observed = ~self.latent.rows.is_missing
        is_observed |= is_observed.sum() <= self.n_components + 1
        embedding = np.zeros(self.latent.rows.shape)
        embedding[is_observed] = EMBEDDINGS[method](values[is_observed], self.n_components)
        return embedding

    def compute_min_lengthscale(self, point: Point) -> Array:
        return reduce(
            np.minimum, [output.compute_min_lengthscale(point) for output in self.feature_outputs]
        )

    @cached_property
    def _clusters(self) -> Index:
        if self.inducing_clusters is not None:
            return self.inducing_clusters
        return self._cluster_rows(self.compute_embedding("pca", self.fill_features()))

    def _cluster_rows(self, latent: Array) -> Index:
        """A missing row gets no cluster, or the bound would pull it away from its prior."""
        clusters, is_observed = np.full(len(latent), -1), ~self.latent.rows.is_missing
        clusters[is_observed] = inducing.cluster_rows(latent[is_observed], self.inducing_count or 1)
        return clusters

    def _add_cluster_means(self, point: Point) -> Point:
        if self.is_map or not self.inducing_count:
            return point
        return point | {"inducing": inducing.compute_centroids(point["latent"], self._clusters)}

    @property
    def device(self) -> Backend:
        """The back end for work outside inference: JAX only where that is worth compiling for."""
        return self.spec.select_device(self.is_map and len(self.centered) >= _MIN_DEVICE_ROWS)

    def with_solver(self, solver: Solver) -> Self:
        return replace(
            self, outputs=tuple(replace(output, solver=solver) for output in self.outputs)
        )

    def with_map_estimate(self, optimum: Point) -> Self:
        if not self.inducing_count:
            return self
        if self.is_map:
            count = len(optimum["inducing"])
            return self.with_solver(
                replace(cast(Collapsed, self.solver), count=count, is_max_count=False)
            )
        latent = self.add_latent(optimum)["latent"] / self.compute_min_lengthscale(optimum)
        return replace(self, inducing_clusters=self._cluster_rows(latent))

    def add_latent(self, point: Point) -> Point:
        return self.latent.parameterization.add_latent(point)

    def complete_point(self, point: Point) -> Point:
        """Add the coordinates and the inducing points, where they follow from the rest."""
        return self._add_cluster_means(self.add_latent(point))

    def adapt_point(self, optimum: Point) -> Point:
        """Bring the optimum of a fit to other rows inside this model's bounds."""
        point = dict(optimum)
        for output in self.outputs:
            if output.min_lengthscale and "lengthscale" in output.definition.dims:
                lengthscale = output.get_value(point, "lengthscale")
                output.set_value(
                    point, "lengthscale", np.maximum(lengthscale, 1.02 * output.min_lengthscale)
                )
        return self.latent.parameterization.adapt(point)

    def build_map_model(
        self, dataset: Dataset, solver: Solver | None = None, duplicate_labels: Index | None = None
    ) -> GPModel:
        """Return the model that MAP fits to other rows, with this one's solver or the given one."""
        spec = self.spec.with_solver(self.spec.solver.pin(solver or self.solver))
        if spec.latent.parameterization.is_variational and not self._supports_variational_bound:
            spec = replace(spec, latent=replace(spec.latent, parameterization=Free()))
            spec = spec.with_solver(solver or self.solver)
        return bind_spec(spec, dataset, is_map=True, duplicate_labels=duplicate_labels)

    @property
    def _supports_variational_bound(self) -> bool:
        kernels = all(
            ExpectedCollapsed.supports_kernel(output.definition) for output in self.outputs
        )
        return kernels and all(prior.is_normal for prior in self.latent.priors)

    def build_refit_model(self, index: Index, optimum: Point) -> GPModel:
        """Return the MAP model of some rows, which starts where `optimum` has them."""
        model = self.build_map_model(self.dataset.take_subsample(index))
        latent = model.select_rows(self.expand_rows(optimum["latent"])[index])
        return replace(model, warm_start=model.adapt_point(optimum | {"latent": latent}))

    def list_map_models(self) -> list[Model]:
        if not isinstance(self.init, str):
            datasets = [replace(self.dataset, initial_latent=init) for init in self.init]
            return list(map(self.build_map_model, datasets))
        if self.warm_start:
            return [self.build_refit_model(np.arange(self.dataset.shape[0]), self.warm_start)]
        return [self.build_map_model(self.dataset)]

    def expand_rows(self, values: Array) -> Array:
        return self.latent.rows.expand(values)

    def select_rows(self, values: Array) -> Array:
        return values[..., self.latent.rows.index, :]

    def get_distinct_draws(self, draws: Point) -> Point:
        names = DISTINCT_NAMES.keys() & self.dims.keys() if self.latent.rows.is_merged else ()
        return {DISTINCT_NAMES[name]: draws[name] for name in names}

    def get_noise_sd(self, point: Point) -> Array:
        outputs = self.feature_outputs
        levels = [output.get_value(point, "noise_sd") for output in outputs]
        sizes = [output.centered.shape[1] for output in outputs]
        return np.hstack([*map(np.full, sizes, levels, strict=True)])

    @property
    def has_per_feature_noise(self) -> bool:
        return self.outputs[0].spec.observation.per_feature

    @property
    def noise_inflation(self) -> float:
        if self.latent.is_integrated:
            return 1.0
        return compute_noise_inflation(self.dataset, self.n_components)

    def compute_log_likelihood(self, point: Point) -> float:
        """Cover every row, duplicates included. A variational bound includes its KL divergence."""
        point = self.complete_point(point)
        point = point | {
            name: self.expand_rows(point[name]) for name in point.keys() & DISTINCT_NAMES
        }
        terms = [
            output.compute_log_likelihood(
                self.device.to_device(point),
                np.asarray(output.observed.values) - np.asarray(output.observed.mean),
            )
            for output in self.outputs
        ]
        return float(sum(terms)) - self.compute_divergence(self.dataset, point)

    def compute_divergence(self, dataset: Dataset, point: Point) -> float:
        """Return any KL divergence of the coordinates in `point`, of all of `dataset`'s rows."""
        if "latent_sd" not in point:
            return 0.0
        index, is_ignored = np.arange(dataset.shape[0]), np.zeros(dataset.shape[0], bool)
        rows = replace(
            self.latent.rows, dataset=dataset, index=index, inverse=index, is_ignored=is_ignored
        )
        priors = tuple(prior.bind(rows) for prior in self.spec.latent.priors)
        return replace(self.latent, priors=priors).compute_divergence(point)


def bind_spec(
    spec: ModelSpec,
    dataset: Dataset,
    *,
    is_map: bool,
    is_minibatch: bool = False,
    constants: Point | None = None,
    duplicate_labels: Index | None = None,
) -> GPModel:
    """Return the model of a dataset. Invalid settings and size limits raise here.

    With a saved fit's `constants`, the model has that fit's near-duplicates and prior on the means.
    `duplicate_labels` replaces the search for near-duplicates in a new fit.
    """
    labels, mean_sd_ratio = duplicate_labels, 0.0 if is_map else _DEFAULT_MEAN_SD_RATIO
    if constants is not None:
        mean_sd_ratio = float(constants.get(_MEAN_SD_RATIO, 0.0))
        labels = constants.get(_DUPLICATE_LABELS, np.arange(dataset.shape[0])).astype(np.intp)
    rank = check_components(spec.latent.n_components, dataset)
    definitions = [parse_kernel(output.kernel, output.ard, rank) for output in spec.outputs]
    is_invariant = reduce(
        np.logical_and, [definition.is_scale_invariant for definition in definitions]
    )
    latent = spec.latent.bind(
        dataset,
        is_map=is_map,
        is_scale_invariant=is_invariant,
        is_minibatch=is_minibatch,
        duplicate_labels=labels,
    )
    rows = latent.rows
    is_variational = is_map and latent.parameterization.is_variational
    if is_variational and not all(prior.is_normal for prior in latent.priors):
        raise ValueError("The variational bound needs a 'Normal' prior on 'latent'.")
    missing_mask = np.isnan(dataset.values[rows.index]) | rows.is_ignored[:, None]
    # A saved fit opens on any machine.
    max_bytes = spec.select_device(is_map).get_memory_limit() if constants is None else np.inf
    solver = spec.solver.resolve(missing_mask, ~rows.is_unobserved, is_map, max_bytes)
    if not solver.count and spec.outputs[0].observation.per_feature:
        inducing.check_spectral_size(len(rows.index), max_bytes)
    sources = [output.source.read(output.name, dataset, rows) for output in spec.outputs]
    view_scales = tuple(scale for _, scale in sources)
    # Below the spacing of evenly spread rows, a lengthscale fits noise inside a collapsed class.
    spacing = np.sqrt(12) * len(rows.index) ** (-1 / rank) * rows.has_unit_scale
    pooled_views = [
        observed.select_rows(np.asarray(observed.values))
        for output, (observed, _) in zip(spec.outputs, sources, strict=True)
        if output.observation.per_feature
    ]
    optimized_count = int(np.sum(~rows.is_missing)) * rank * (not latent.is_integrated)
    pooling = NoisePooling.from_views(pooled_views, optimized_count) if pooled_views else None
    outputs = []
    for output, definition, (observed, scale) in zip(
        spec.outputs, definitions, sources, strict=True
    ):
        solver.check_kernel(definition)
        unit = rows.unit if output.ard else np.sqrt(np.mean(np.square(rows.unit)))
        lengthscales = unit * np.sqrt(rank / 2), spacing * output.bounds_lengthscale
        own_pooling = pooling if output.observation.per_feature else None
        outputs.append(
            GPOutput(
                output,
                definition,
                solver,
                observed,
                scale,
                *lengthscales,
                view_scales=view_scales,
                noise_pooling=own_pooling,
                mean_variance=(mean_sd_ratio * scale) ** 2,
            )
        )
    init = spec.init if dataset.initial_latent is None else dataset.initial_latent
    return GPModel(
        dataset=dataset,
        n_components=rank,
        is_map=is_map,
        user_priors=spec.priors,
        spec=spec,
        latent=latent,
        outputs=tuple(outputs),
        mean_sd_ratio=mean_sd_ratio,
        init=read_init(init, (dataset.shape[0], rank), several=not is_map),
    )
