"""All that inference sees of a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pymc as pm

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.backend.optimization import InitialPoint, Iterate, Preconditioner
from bayesmanifold.geometry.rotation import RotationConstraint
from bayesmanifold.geometry.symmetry import INDUCING_VARIABLE, Symmetry, detect_symmetry
from bayesmanifold.geometry.whitening import Whitening
from bayesmanifold.linear.estimation import compute_principal_rotation
from bayesmanifold.priors.declarations import Dims


@dataclass(frozen=True)
class SamplerSettings:
    """A model's defaults for NUTS.

    Attributes
    ----------
    min_draws, max_draws
        The draws after which the chains are first checked, and at which they stop regardless.
    window_ends
        The fractions of tuning at which the whitening is fitted again.
    tree_depths
        The maximum depths of successive trees, in a cycle. The noise mixes once for each new
        momentum, so short trees are efficient; an occasional long one crosses the widest axes.
    near_normal
        Whether the whitened posterior is close enough to normal for the split integrator.
    max_retunes
        How often a chain that diverges may start its draws again, with half the step size.
    max_pooled_steps
        If the posterior has many modes, the limit on the total steps of many short chains.
    """

    tune: int = 200
    min_draws: int = 1000
    max_draws: int = 4000
    target_accept: float = 0.8
    window_ends: tuple[float, ...] = (0.04, 0.12, 0.3, 0.7)
    tree_depths: tuple[int, ...] = (3, 3, 3, 10)
    near_normal: bool = False
    max_retunes: int = 0
    max_pooled_steps: int = 0


@dataclass(frozen=True)
class Funnels:
    """How the posterior scale of a model's first variable depends on its hyperparameters.

    Attributes
    ----------
    compute_noise_exponent
        From a point to the power of the noise level by which that scale grows.
    prior_names, compute_prior_precision
        The parameters of the variable's prior, and from a point to that prior's dense precision.
    """

    compute_noise_exponent: Callable[[Point], float]
    prior_names: tuple[str, ...]
    compute_prior_precision: Callable[[Point], Array]


class Moves(Protocol):
    """Exact MCMC moves, which a sampler makes between its steps."""

    @property
    def count(self) -> int: ...

    def apply(
        self, density: LogDensity, point: Point, moves: Index, rng: np.random.Generator
    ) -> tuple[Point, Array]:
        """Return the new point and each move's probability of changing mode."""


@dataclass(frozen=True)
class MetropolisMoves:
    """`propose` takes a move's index, changes unconstrained values, and returns a log Jacobian."""

    count: int
    propose: Callable[[Point, int, np.random.Generator], float]

    def apply(
        self, density: LogDensity, point: Point, moves: Index, rng: np.random.Generator
    ) -> tuple[Point, Array]:
        vector, probabilities = density.to_vector(point), np.zeros(len(moves))
        value = density(vector)[0] if len(moves) else 0.0
        for index, move in enumerate(moves):
            log_jacobian = self.propose(density.split(proposal := vector.copy()), move, rng)
            proposed_value = density(proposal)[0]
            probabilities[index] = np.exp(min(proposed_value + log_jacobian - value, 0))
            if rng.random() < probabilities[index]:
                vector, value = proposal, proposed_value
        return density.to_point(vector), probabilities


def return_unchanged[T](value: T) -> T:
    return value


def return_none(*_: object) -> None:
    return None


def _sum_squares(matrix: Array, point: Point) -> Array:
    return np.sum(matrix**2, axis=0)


@dataclass(frozen=True)
class Orientation:
    """The symmetries of a model, and how to choose one member of an orbit.

    Attributes
    ----------
    variable
        The free variable with a column for each component, which the symmetries act on.
    create_test_point
        Gives a point at which to find the symmetries numerically. None means the standard ones.
    correlate_features
        From that variable to its association with each feature, which fixes the signs.
    compute_importance
        From that variable and the point to a size for each component, which fixes the order.
    canonicalize_scale
        Resolves what the objective leaves undetermined, other than the symmetries.
    compute_rotation
        From that variable to the rotation into its standard orientation, if it is free to rotate.
    """

    variable: str
    create_test_point: Callable[[], Point] | None
    correlate_features: Callable[[Array], Array] = return_unchanged
    compute_importance: Callable[[Array, Point], Array] = _sum_squares
    canonicalize_scale: Callable[[Point], Point] = return_unchanged
    compute_rotation: Callable[[Array], Array] = compute_principal_rotation


@dataclass(frozen=True, eq=False, kw_only=True)
class InferenceProblem:
    """A PyMC model, with what is known about its density.

    Attributes
    ----------
    dims
        The dimensions of each free variable.
    build_objective
        From a point to the model that an optimizer evaluates, if it is not `build_model`'s. It has
        that point's shapes, and is within `tolerance` of the exact density.
    refine_point
        From an iterate to an initial point with larger shapes, or to None if it needs none.
    solve_exactly
        Returns the iterates of a closed form or EM, with their log-likelihoods, or None.
    find_canonical_form
        Returns an equivalent problem for the optimizer, and the map back from its iterates.
    find_cheaper_problem
        Returns a smaller problem to solve first, and the map from its optimum to an initial point.
    sample_initial_point
        Returns a randomized initial point for the optimizer, or None if the model has none.
    compute_occam_factor
        From a MAP estimate to the term that turns its objective into log posterior mass.
    tolerance, convergence_window
        MAP has converged once that many iterations gain less log density than this.
    pattern_entries
        A bound on the total size of the matrices that the density holds for missing patterns.
    halving_schedule
        The iterations after which the worse half of the remaining initial points is dropped.
    compute_curvature
        Approximates the posterior's shape under a rotation constraint, from unconstrained vectors.
    get_sampler_initial_point
        Moves a MAP estimate toward the posterior's typical set.
    compute_temperature
        From that point to the temperature from which warm-up is annealed, if it is.
    supports_partial_rotation
        Whether `compute_curvature` allows a constraint on only some of the components.
    """

    build_model: Callable[[], pm.Model]
    dims: Dims
    max_matrix_size: int
    initial_points: Callable[[np.random.Generator], list[InitialPoint]]
    compute_preconditioner: Callable[..., Preconditioner]
    compute_curvature: Callable[[LogDensity, RotationConstraint, list[Array]], Whitening]
    orientation: Orientation | None = None
    build_objective: Callable[[Point], pm.Model] | None = None
    refine_point: Callable[[Point], Point | None] | None = None
    solve_exactly: Callable[[], Iterator[Iterate] | None] = return_none
    find_canonical_form: Callable[
        [], tuple[InferenceProblem, Callable[[Iterate], Iterate]] | None
    ] = return_none
    find_cheaper_problem: Callable[
        [], tuple[InferenceProblem, Callable[[Point], InitialPoint]] | None
    ] = return_none
    sample_initial_point: Callable[[np.random.Generator], InitialPoint | None] = return_none
    compute_occam_factor: Callable[[Point], float] | None = None
    tolerance: float = 1e-8
    convergence_window: int = 10
    halving_schedule: tuple[int, ...] = (0,)
    n_inducing: int | None = None
    pattern_entries: int = 0
    sampler_settings: SamplerSettings = SamplerSettings()
    get_sampler_initial_point: Callable[[Point], Point] = return_unchanged
    compute_temperature: Callable[[Point], float] | None = None
    funnels: Funnels | None = None
    supports_partial_rotation: bool = False
    build_moves: Callable[[], Moves | None] = return_none

    def canonicalize(self) -> tuple[InferenceProblem, Callable[[Iterate], Iterate]]:
        return self.find_canonical_form() or (self, return_unchanged)

    def compile_objective(self, like: Point, backend: str) -> LogDensity:
        """Return the density that an optimizer maximizes, over points of the shapes of `like`."""
        model = self.build_objective(like) if self.build_objective else self.build_model()
        return LogDensity(model, like, jacobian=False, backend=backend)

    @cached_property
    def moves(self) -> Moves | None:
        return self.build_moves()

    @property
    def move_count(self) -> int:
        return self.moves.count if self.moves else 0

    def apply_moves(
        self, density: LogDensity, point: Point, moves: Index, rng: np.random.Generator
    ) -> tuple[Point, Array]:
        if self.moves is None:
            return point, np.zeros(0)
        return self.moves.apply(density, point, moves, rng)

    @cached_property
    def symmetry(self) -> Symmetry | None:
        if self.orientation is None:
            return None
        variable = self.orientation.variable
        by_component = tuple(
            name
            for name, dims in self.dims.items()
            if name not in (variable, INDUCING_VARIABLE) and dims[-1:] == ("component",)
        )
        if self.orientation.create_test_point is None:
            return Symmetry(variable, by_component, not by_component, True, True)
        point = self.orientation.create_test_point()
        density = LogDensity(self.build_model(), point, jacobian=False)
        return detect_symmetry(density, variable, by_component, point)
