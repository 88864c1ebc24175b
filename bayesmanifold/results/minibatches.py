"""Fit a GPLVM to more rows than one optimizer should hold.

A first, random minibatch determines the kernel, the noise and the inducing points. Each later one
gets its coordinates inferred, and adds its statistics to the inducing values' distribution: one
pass of natural gradient steps on the uncollapsed bound (Hensman, Fusi and Lawrence 2013), at the
rate 1 / t.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Self, cast

import numpy as np

from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.data import Dataset
from bayesmanifold.data.out_of_core import iterate_blocks
from bayesmanifold.gp.inducing_posterior import InducingPosterior, SufficientStatistics
from bayesmanifold.inference.progress import Progress
from bayesmanifold.models.gp import GPModel
from bayesmanifold.models.outputs import Features
from bayesmanifold.prediction.base import Predictor
from bayesmanifold.prediction.gp import GPPredictor
from bayesmanifold.results.result import Result

FIRST_BATCH_ROWS = 40_000


def select_first_minibatch(row_count: int) -> Index:
    return np.sort(np.random.default_rng(0).choice(row_count, FIRST_BATCH_ROWS, replace=False))


@dataclass(kw_only=True)
class MinibatchResult(Result):
    """The fit to the `first` rows of the `full_dataset`, with `coordinates` for all of them."""

    full_dataset: Dataset
    first: Index
    coordinates: Point = field(default_factory=dict)

    @classmethod
    def from_result(cls, result: Result, full_dataset: Dataset, first: Index) -> Self:
        shared = {entry.name: getattr(result, entry.name) for entry in fields(Result)}
        return cls(**shared, full_dataset=full_dataset, first=first)

    @property
    def dataset(self) -> Dataset:
        return self.full_dataset

    def expand_draws(self) -> Point:
        return super().expand_draws() | {
            name: v[None, None] for name, v in self.coordinates.items()
        }

    def infer_coordinates(self, progressbar: bool) -> Self:
        """Infer the other rows' coordinates. The first minibatch keeps its own."""
        row_count, predictor = self.dataset.shape[0], self.factory.build(self.model, self.point)
        names, is_new = (
            [name for name in DISTINCT_NAMES if name in self.point],
            np.ones(row_count, bool),
        )
        is_new[self.first] = False
        for name in names:
            self.coordinates[name] = np.empty((row_count, self.model.n_components))
            self.coordinates[name][self.first] = self.model.expand_rows(self.point[name])

        def infer_blocks(progress: Progress) -> Iterator[tuple[slice, Array]]:
            progress.total = row_count
            for rows, block in iterate_blocks(self.dataset.values):
                if (mask := is_new[rows]).any():
                    # Whole blocks have one shape, which JAX compiles once.
                    mean, variance = predictor.infer_fit_latent(
                        block, return_variance=len(names) > 1
                    )
                    for name, values in zip(names, (mean, np.sqrt(variance)), strict=False):
                        self.coordinates[name][rows][mask] = values[mask]
                yield rows, block
                progress.update(len(block))

        with Progress("Minibatches", progressbar, "rows") as progress:
            return self._accumulate(infer_blocks(progress))

    def restore_coordinates(self, coordinates: Point) -> Self:
        self.coordinates = coordinates
        return self._accumulate(iterate_blocks(self.dataset.values))

    def _accumulate(self, blocks: Iterable[tuple[slice, Array]]) -> Self:
        model, totals = cast(GPModel, self.model), list[SufficientStatistics]()
        # A first minibatch with few distinct rows is fitted exactly, and they become the points.
        point = {"inducing": self.point["latent"]} | self.point
        for rows, block in blocks:
            at_rows = point | {name: values[rows] for name, values in self.coordinates.items()}
            terms = [
                output.compute_statistics(
                    model.device.to_device(at_rows),
                    block[:, cast(Features, output.spec.source).columns]
                    - np.asarray(output.observed.mean),
                )
                for output in model.outputs
            ]
            totals = [a + b for a, b in zip(totals, terms, strict=True)] if totals else terms
        noise_sds = [output.get_value(point, "noise_sd") for output in model.outputs]
        bound = sum(
            posterior.log_likelihood
            for posterior in map(InducingPosterior, totals, noise_sds, strict=True)
        )
        self.log_likelihood = float(bound) - model.compute_divergence(
            self.dataset, self.coordinates
        )
        self.predictor, self.embedding = (
            cast(Predictor, GPPredictor(model, point, totals)),
            self.coordinates["latent"],
        )
        self.embedding_sd = self.coordinates.get("latent_sd", np.zeros((1, 1)))
        return self
