"""A finished fit. What is slow to derive from it is computed on first use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product, starmap
from typing import Any

import numpy as np
from scipy.linalg import orthogonal_procrustes

from bayesmanifold.backend.density import DISTINCT_NAMES
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.backend.slices import select_spaced_indices
from bayesmanifold.data import Dataset, OutOfCoreDataset
from bayesmanifold.data.out_of_core import transform_blocks
from bayesmanifold.inference.map import OptimizationRun
from bayesmanifold.models.base import Model
from bayesmanifold.models.problem import InferenceProblem
from bayesmanifold.prediction.base import Mixture, Predictor
from bayesmanifold.prediction.scaled import ScaledPredictor
from bayesmanifold.results import diagnostics
from bayesmanifold.results.alignment import orient_optimum
from bayesmanifold.results.calibration import Calibration
from bayesmanifold.results.chain_checks import diagnose_chains

#: The sampler's statistic that holds each chain's group.
EMBEDDING_STATISTIC = "embedding"


@dataclass(frozen=True)
class PredictorFactory:
    """How a family builds a predictor from its model and one draw, and how many it averages."""

    build: Callable[[Any, Point], Any]
    draw_count: int

    def build_average(self, result: Result) -> Predictor:
        if result.inference == "map":
            return self.build(result.model, result.point)
        points = result.select_draws(self.draw_count)
        dominant = result.select_draws(self.draw_count, result.dominant_chains)
        return Mixture(partial(self.build, result.model), points, dominant)

    def sample_latent(
        self, result: Result, point: Point, rng: np.random.Generator
    ) -> tuple[Array, Array | None]:
        """Draw coordinates that the model has no variable for, with any per-row log-likelihood."""
        return self.build(result.model, point).sample_latent(result.model.dataset.values, rng)

    def sample_replicate(self, result: Result, point: Point, rng: np.random.Generator) -> Point:
        """Draw new rows from the fitted mapping and noise, as many as the data has.

        If the coordinates are variables, a new row's are drawn from among the training rows'.
        """
        model, predictor = result.model, self.build(result.model, point)
        values = model.dataset.values
        if "latent" in point:
            latent = rng.choice(result.get_latent(point), len(values))
            replicate = self.sample_outputs(predictor, latent, model.get_noise_sd(point), rng)
        else:
            replicate = {"X": predictor.sample_rows(len(values), rng)}
        return replicate | {"X": np.where(np.isnan(values), np.nan, replicate["X"])}

    def sample_outputs(
        self, predictor: Any, latent: Array, noise_sd: Array, rng: np.random.Generator
    ) -> Point:
        """Draw each observed variable at the given coordinates."""
        mean, variance = predictor.predict_outputs(latent)
        return {"X": rng.normal(mean, np.sqrt(variance + noise_sd**2))}


@dataclass
class Result:
    """Aligned draws of shape (chain, draw, ...), of which MAP has one.

    Everything is in the model's units, except `user_dataset` and `user_predictor`.

    Attributes
    ----------
    history
        The optimizer's `objective` at each iteration, and with `keep_history` the `latent` values.
    statistics
        The sampler's, for each draw.
    seed
        For the draws that are made later: predictive ones, and pPCA's coordinates.
    calibration
        What a classifier learned from held-out rows.
    """

    model: Model
    factory: PredictorFactory
    inference: str
    draws: Point
    history: Point
    n_iter: int
    is_converged: bool = True
    statistics: Point = field(default_factory=dict)
    seed: int = 0
    sampling_time: float = 0.0
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if self.draws:
            self.draws = self.model.add_latent(self.draws)

    @classmethod
    def from_optimization(
        cls,
        model: Model,
        problem: InferenceProblem,
        factory: PredictorFactory,
        run: OptimizationRun,
    ) -> Result:
        points = [orient_optimum(problem, point) for point in run.points]
        draws = {name: np.asarray(points[-1][name])[None, None] for name in model.dims}
        history, iteration_count = {"objective": np.array(run.objectives)}, len(run.objectives) - 1
        result = cls(model, factory, "map", draws, history, max(1, iteration_count), run.converged)
        if run.is_likelihood:
            result.log_likelihood = run.objectives[-1]
        if run.keep_history:
            frames = [result.get_latent(model.add_latent(point)) for point in points]
            # Rotate each frame to match the next, so that an animation does not flip or spin.
            for index in reversed(range(len(frames) - 1)):
                frames[index] = frames[index] @ orthogonal_procrustes(*frames[index : index + 2])[0]
            history["latent"] = np.stack(frames)
        return result

    @property
    def dataset(self) -> Dataset:
        """Every row that the fit has seen."""
        return self.model.dataset

    @cached_property
    def user_dataset(self) -> Dataset:
        """`dataset` as the user gave it. An estimator that standardizes it sets this."""
        return self.dataset

    @property
    def user_predictor(self) -> Predictor:
        scaling = self.dataset.scaling
        return ScaledPredictor(self.predictor, scaling) if scaling else self.predictor

    @property
    def shape(self) -> tuple[int, int]:
        chain_count, draw_count = self.draws["noise_sd"].shape[:2]
        return chain_count, draw_count

    def expand_draws(self) -> Point:
        """Return the draws, with an entry for each of the user's rows in the per-row variables."""
        names = self.draws.keys() & DISTINCT_NAMES
        expanded = {name: self.model.expand_rows(self.draws[name]) for name in names}
        return self.draws | self.model.get_distinct_draws(self.draws) | expanded

    def get_draw(self, chain: int, draw: int) -> Point:
        return {name: np.asarray(values[chain, draw]) for name, values in self.draws.items()}

    @property
    def embedding_groups(self) -> Index:
        """Each chain's embedding, from the most frequent."""
        return self.statistics.get(EMBEDDING_STATISTIC, np.zeros(self.shape))[:, 0].astype(np.intp)

    @property
    def dominant_chains(self) -> Index:
        return np.flatnonzero(self.embedding_groups == 0)

    def select_indices(self, max_count: int, chains: Index | None = None) -> tuple[Index, Index]:
        """Return evenly spaced chains, of all by default, and draws: at most `max_count` pairs."""
        # In the order of their groups, the selected chains have the groups' weights.
        chains = np.argsort(self.embedding_groups, stable=True) if chains is None else chains
        chains = np.sort(chains[select_spaced_indices(len(chains), max_count)])
        return chains, select_spaced_indices(self.shape[1], max_count // len(chains))

    def select_draws(self, max_count: int, chains: Index | None = None) -> list[Point]:
        return list(starmap(self.get_draw, product(*self.select_indices(max_count, chains))))

    def get_latent(self, point: Point) -> Array:
        if "latent" in point:
            return self.model.expand_rows(point["latent"])
        return _infer_latent(self.factory.build(self.model, point), self.model.dataset.values)

    @cached_property
    def point(self) -> Point:
        """The posterior mean in the dominant embedding."""
        draws = self.draws.items()
        return {
            name: np.asarray(v.take(self.dominant_chains, 0).mean(axis=(0, 1))) for name, v in draws
        }

    @cached_property
    def log_likelihood(self) -> float:
        return self.model.compute_log_likelihood(self.point)

    @cached_property
    def predictor(self) -> Predictor:
        return self.factory.build_average(self)

    @cached_property
    def embedding(self) -> Array:
        if "latent" in self.draws:
            return self.get_latent(self.point)
        values, infer = self.dataset.values, partial(_infer_latent, self.predictor)
        if isinstance(self.dataset, OutOfCoreDataset):
            return np.asarray(transform_blocks(infer, values, self.model.n_components))
        return infer(values)

    @cached_property
    def embedding_sd(self) -> Array:
        """For a model whose coordinates are variables."""
        sd = self.point.get(
            "latent_sd", self.draws["latent"].take(self.dominant_chains, 0).std(axis=(0, 1))
        )
        return self.model.expand_rows(sd)

    @cached_property
    def diagnosis(self) -> diagnostics.Diagnosis:
        if self.inference == "nuts":
            diagnosis = diagnose_chains(self.model, self.draws, self.statistics)
        else:
            diagnosis = diagnostics.diagnose_optimizer(
                self.inference, self.is_converged, self.n_iter
            )
        problems = self.model.find_data_problems() + diagnosis.problems
        return replace(diagnosis, problems=problems, notes=diagnosis.notes + self.model.notes)


def _infer_latent(predictor: Predictor, values: Array) -> Array:
    return predictor.infer_latent(values, return_variance=False).mean
