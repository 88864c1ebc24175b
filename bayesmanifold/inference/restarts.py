"""Independent initial points for chains, from randomized runs of the optimizer."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from bayesmanifold.backend.linalg import Point
from bayesmanifold.backend.optimization import Iterate
from bayesmanifold.inference.map import Optimizer
from bayesmanifold.models.problem import InferenceProblem

_ITERATION_COUNT = 60
# An optimum is competitive within this many standard deviations of the posterior's log density.
_MAX_DEFICIT = 3.0


class RandomRestarts:
    """Draws optima of a MAP problem. `best` replaces those of negligible posterior mass.

    Objectives here are estimates of log mass. An optimum that overfits the noise has a high
    density but almost no volume.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        best: Iterate,
        compute_occam_factor: Callable[[Point], float],
        backend: str,
    ) -> None:
        self.problem, self._restore_units = problem.canonicalize()
        self._compute_occam_factor = compute_occam_factor
        self.best, self._optimizer = self._add_occam_factor(best), Optimizer(self.problem, backend)

    def _add_occam_factor(self, optimum: Iterate) -> Iterate:
        return Iterate(optimum.objective + self._compute_occam_factor(optimum.point), optimum.point)

    def _run_optimizer(self, rng: np.random.Generator) -> Iterate:
        if (initial := self.problem.sample_initial_point(rng)) is None:
            return self.best
        *_, last = islice(self._optimizer.generate_iterates(initial), 1 + _ITERATION_COUNT)
        return self._add_occam_factor(self._restore_units(last))

    def improve_best(self, restart_count: int) -> None:
        """The seed is fixed, so that the chains remain independent between a user's seeds too."""
        optima = map(self._run_optimizer, np.random.default_rng(0).spawn(restart_count))
        self.best = max([self.best, *optima], key=lambda optimum: optimum.objective)

    def sample_optimum(self, rng: np.random.Generator) -> Point:
        optimum = self._run_optimizer(rng)
        log_density_sd = np.sqrt(sum(map(np.size, self.best.point.values())) / 2)
        is_competitive = optimum.objective > self.best.objective - _MAX_DEFICIT * log_density_sd
        return (optimum if is_competitive else self.best).point
