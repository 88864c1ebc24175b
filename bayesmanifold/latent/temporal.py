"""A prior under which each sequence follows a smooth path through time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self, cast

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Array, Index, Mask, Point
from bayesmanifold.backend.ops import FusedDensity
from bayesmanifold.data import Dataset, Times
from bayesmanifold.latent.markov import TemporalDensity, predict_path
from bayesmanifold.latent.prior import LatentPrior
from bayesmanifold.latent.rows import LatentRows
from bayesmanifold.priors.declarations import Declarations, Dims, Tensors

_SCATTER_BOUNDS = (0.02, 1.0)
_INITIAL_SCATTERS = (0.03, 0.1, 0.3)
_PARAMETER_NAMES = ("timescale", "scatter")


@dataclass(frozen=True, eq=False)
class TemporalPrior(LatentPrior):
    """Each standardized component is a Matérn 3/2 process of unit variance, plus scatter."""

    varies_by_row = is_isotropic = sets_scale = integrates_latent = is_normal = True
    ignores_features, move_count = True, 6

    def bind(self, rows: LatentRows) -> Self:
        bound = super().bind(rows)
        if not bound._steps.size:
            raise ValueError("times must differ between two observed rows of a sequence.")
        return bound

    def get_row_keys(self, dataset: Dataset, n_components: int) -> Array:
        return np.arange(dataset.shape[0], dtype=float)[:, None]

    def find_ignored_rows(self, dataset: Dataset, duplicate_labels: Index) -> Mask:
        """A reading that repeats the previous one counts once, or it would imply zero noise."""
        times = cast(Times, dataset.times)
        order, is_repeated = np.argsort(times.keys, kind="stable"), np.zeros(dataset.shape[0], bool)
        is_same_sequence = np.diff(times.sequence_codes[order]) == 0
        is_repeated[order[1:]] = (np.diff(duplicate_labels[order]) == 0) & is_same_sequence
        return is_repeated

    @property
    def times(self) -> Times:
        return cast(Times, self.rows.dataset.times)

    @cached_property
    def observed_density(self) -> TemporalDensity:
        return TemporalDensity.from_keys(self.times.keys, np.flatnonzero(~self.rows.is_missing))

    @cached_property
    def _density(self) -> TemporalDensity:
        """An optimizer would put a missing row on the path itself, and overstate its smoothness."""
        if self.rows.is_point_estimate or not self.rows.has_free_coordinates:
            return self.observed_density
        return TemporalDensity.from_keys(self.times.keys, np.arange(self.rows.shape[0]))

    @property
    def _steps(self) -> Array:
        gaps = self.observed_density.gaps
        return gaps[(gaps > 0) & (gaps < np.inf)]

    @cached_property
    def time_range(self) -> tuple[float, float]:
        """The median step, and the mean duration of a sequence."""
        sequence_count = np.isinf(self.observed_density.gaps).sum()
        return float(np.median(self._steps)), self._steps.sum() / sequence_count

    def list_timescales(self, count: int) -> Array:
        """Return timescales that span the plausible ones."""
        return np.geomspace(self.time_range[0], max(self.time_range), count)

    def _standardize[T: (Array, TensorVariable)](self, latent: T) -> T:
        return (latent - self.rows.origin) / self.rows.unit

    @property
    def dims(self) -> Dims:
        return dict.fromkeys(_PARAMETER_NAMES, ())

    def declare_parameters(self, declarations: Declarations) -> Tensors:
        step, duration = self.time_range
        location, width = np.log(step * duration) / 2, 1 + abs(np.log(duration / step)) / 4
        prior = "LogNormal", {"mu": location, "sigma": width}
        bounds = step / 100, 100 * max(step, duration)
        timescale = declarations.declare_positive("timescale", prior, bounds, np.exp(location))
        prior = "LogNormal", {"mu": np.log(0.1), "sigma": 1.0}
        scatter = declarations.declare_positive("scatter", prior, _SCATTER_BOUNDS, np.array(0.1))
        return {"timescale": timescale, "scatter": scatter}

    def compute_log_density(self, latent: TensorVariable, parameters: Tensors) -> TensorVariable:
        inputs = self._standardize(latent), *map(parameters.get, _PARAMETER_NAMES)
        return FusedDensity(self._density)(*inputs)

    def compute_variance_term(self, sd: TensorVariable, parameters: Tensors) -> TensorVariable:
        inputs = (sd / self.rows.unit) ** 2, *map(parameters.get, _PARAMETER_NAMES)
        return FusedDensity(self._density.compute_variance_term)(*inputs)

    def compute_marginal_correction(
        self, parameters: Tensors, compute_information: Callable[[], TensorVariable]
    ) -> TensorVariable | None:
        """Return Laplace's term for the volume of likely paths, -log|I + information K| / 2.

        Without it the optimum is a path far smoother than the truth, and forecasts are too sure.
        """
        zeros, row_count = np.zeros((self.rows.shape[0], 1)), np.sum(~self.rows.is_missing)
        timescale, scatter = map(parameters.get, _PARAMETER_NAMES)
        information = compute_information() * np.square(self.rows.unit)

        def compute_normalizer(scatter: TensorVariable) -> TensorVariable:
            return FusedDensity(self._density)(zeros, timescale, scatter)

        terms = [
            compute_normalizer(pt.sqrt(pt.square(scatter) + 1 / precision))
            - row_count * pt.log(precision) / 2
            for precision in (information[index] for index in range(information.type.shape[0]))
        ]
        return self.rows.n_components * (sum(terms) / len(terms) - compute_normalizer(scatter))

    def _solve(self, point: Point, values: Array) -> Array:
        """Multiply standardized `values` by the precision."""
        return self._density.solve(values, point["timescale"], point["scatter"])[1]

    def compute_row_precision(self, point: Point) -> Array:
        """The curvature along alternating signs, which is the largest of any direction."""
        signs, index = np.zeros((self.rows.shape[0], 1)), self._density.rows
        signs[index, 0] = (-1.0) ** np.arange(len(index))
        curvature = np.abs(self._solve(point, signs))[..., None]
        return curvature * np.eye(self.rows.n_components) / np.square(self.rows.unit)

    def compute_dense_precision(self, point: Point) -> Array:
        row_count, rank = self.rows.shape
        by_component = np.eye(rank) / np.square(self.rows.unit)
        return np.kron(self._solve(point, np.eye(row_count)), by_component).astype(float)

    def compute_gradient(self, point: Point) -> Array:
        return -self._solve(point, self._standardize(point["latent"]) / self.rows.unit)

    def compute_expected_log_density(self, point: Point) -> float:
        density, parameters = self._density, (point["timescale"], point["scatter"])
        variances = (point["latent_sd"] / self.rows.unit) ** 2
        at_mean = density.solve(self._standardize(point["latent"]), *parameters)[0]
        return float(at_mean + density.compute_variance_term(variances, *parameters)[0])

    def initialize_parameters(self, latent: Array) -> Point:
        standardized = self._standardize(latent)
        candidates = product(self.list_timescales(6), _INITIAL_SCATTERS)
        best = max(candidates, key=lambda pair: self.observed_density.solve(standardized, *pair)[0])
        return dict(zip(_PARAMETER_NAMES, map(np.asarray, best), strict=True))

    def reset_missing_rows(self, point: Point) -> Array:
        latent, is_missing = point["latent"].copy(), self.rows.is_missing
        latent[is_missing] = self.predict_at(point, self.times.take_rows(is_missing), None, 0.0)[0]
        return latent

    def propose_move(self, values: Point, oriented: str, rng: np.random.Generator) -> float:
        """Rescale the latent space and shorten the timescale to match: a ridge that slows NUTS."""
        log_factor = rng.normal(0, rng.choice([0.1, 0.3]))
        values[oriented] *= np.exp(log_factor)
        for name, power in {"lengthscale": 1, "scatter": rng.random(), "timescale": -2 / 3}.items():
            if name in values:
                values[name] += power * log_factor
        return values[oriented].size * log_factor

    def predict_rows(
        self, point: Point, query: Dataset, latent_variance: Array | float
    ) -> tuple[Array, Array] | None:
        if query.times is None:
            return None
        return self.predict_at(point, query.times, query.training_index, latent_variance)

    def predict_at(
        self,
        point: Point,
        times: Times,
        training_index: Index | None,
        latent_variance: Array | float,
    ) -> tuple[Array, Array]:
        """Return the path's mean and variance at `times`. A training row is left out of its own."""
        index, scatter, unit = self.observed_density.rows, point["scatter"], self.rows.unit
        # The extra last entry serves the index -1, of a new row.
        ranks = np.full(self.rows.shape[0] + 1, -1)
        ranks[index] = np.arange(len(index))
        excluded = (
            np.full(len(times.values), -1) if training_index is None else ranks[training_index]
        )
        # An optimum is already smoothed by the prior, so recover what the values alone imply.
        latent = self._standardize(point["latent"])
        variance = np.broadcast_to(latent_variance / np.square(unit), latent.shape)
        unsmoothed = latent + variance * self._solve(point, latent)
        training = self.times.keys[index], unsmoothed[index], scatter**2 + variance[index]
        mean, variance = predict_path(*training, times.keys, excluded, point["timescale"])
        return self.rows.origin + unit * mean, np.square(unit) * (variance + scatter**2)
