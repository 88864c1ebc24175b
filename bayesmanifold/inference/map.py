"""Maximum a posteriori estimation."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Point, use_block_threads
from bayesmanifold.backend.optimization import InitialPoint, Iterate
from bayesmanifold.inference.lbfgs import MAX_WARM_UP_ITERATIONS, maximize_lbfgs
from bayesmanifold.inference.progress import Progress
from bayesmanifold.models.problem import InferenceProblem

_FIRST_REFINEMENT = 8


@dataclass
class OptimizationRun:
    """A resumable run. `points` holds every iterate with `keep_history`, or else the last."""

    iterates: Iterator[Iterate]
    keep_history: bool
    is_likelihood: bool = False
    objectives: list[float] = field(default_factory=list)
    converged: bool = False
    _kept: list[Iterate] = field(default_factory=list)

    @property
    def points(self) -> list[Point]:
        return [iterate.point for iterate in self._kept]

    def advance(self, iterate_count: int, progress: Progress) -> None:
        """Continue until the run converges or has `iterate_count` iterates."""
        for iterate in islice(self.iterates, iterate_count - len(self.objectives)):
            self.objectives.append(iterate.objective)
            self._kept[len(self._kept) if self.keep_history else 0 :] = [iterate]
            progress.set_postfix_str(f"objective {iterate.objective:,.1f}", refresh=False)
            progress.update()
        self.converged = len(self.objectives) < iterate_count


class Optimizer:
    """L-BFGS on one problem, whose objective is compiled once for each set of shapes."""

    def __init__(self, problem: InferenceProblem, backend: str) -> None:
        self.problem, self.backend = problem, backend
        self._densities: dict[frozenset[tuple[str, tuple[int, ...]]], LogDensity] = {}

    def __reduce__(self) -> tuple[type, tuple[InferenceProblem, str]]:
        return type(self), (self.problem, self.backend)

    def generate_iterates(self, initial: InitialPoint) -> Iterator[Iterate]:
        """Yield the iterates from `initial`, and go on from each point that the problem refines."""
        while refined := (yield from self._run_stage(initial)):
            initial = InitialPoint(refined)

    def _run_stage(self, initial: InitialPoint) -> Generator[Iterate, None, Point | None]:
        """Try to refine the point at doubling iteration counts, and at convergence."""
        shapes = frozenset((name, np.shape(values)) for name, values in initial.point.items())
        if shapes not in self._densities:
            self._densities[shapes] = self.problem.compile_objective(initial.point, self.backend)
        refine = self.problem.refine_point
        next_check = _FIRST_REFINEMENT + MAX_WARM_UP_ITERATIONS * bool(initial.fixed_values)
        for count, iterate in enumerate(
            maximize_lbfgs(self.problem, self._densities[shapes], initial)
        ):
            yield iterate
            if refine and count == next_check:
                next_check *= 2
                if refined := refine(iterate.point):
                    return refined
        return refine(iterate.point) if refine else None


def find_map(
    problem: InferenceProblem,
    rng: np.random.Generator,
    *,
    max_iter: int,
    keep_history: bool = False,
    progressbar: bool = False,
    backend: str = "numpy",
) -> OptimizationRun:
    """Use the problem's exact solver, or else multi-start L-BFGS with successive halving."""

    def solve_problem(problem: InferenceProblem, keep_history: bool) -> OptimizationRun:
        if (iterates := problem.solve_exactly()) is not None:
            run = OptimizationRun(iterates, keep_history, is_likelihood=True)
            run.advance(1 + max_iter, progress)
            return run
        problem, restore_units = problem.canonicalize()
        if cheaper := problem.find_cheaper_problem():
            subproblem, extend_optimum = cheaper
            optimum = solve_problem(subproblem, False).points[-1]
        with use_block_threads() if problem.n_inducing else nullcontext():
            initial_points = [extend_optimum(optimum)] if cheaper else problem.initial_points(rng)
            paths = map(Optimizer(problem, backend).generate_iterates, initial_points)
            runs = [OptimizationRun(map(restore_units, path), keep_history) for path in paths]
            for iteration_count in problem.halving_schedule:
                for run in runs:
                    run.advance(1 + min(iteration_count, max_iter), progress)
                # Runs that reach one optimum tie, so rounding error does not select among them.
                best_objective = max(run.objectives[-1] for run in runs)
                runs.sort(key=lambda run: round(best_objective - run.objectives[-1], 2))
                runs = runs[: (len(runs) + 1) // 2]
            runs[0].advance(1 + max_iter, progress)
        return runs[0]

    with Progress("MAP", progressbar, "iterations") as progress:
        return solve_problem(problem, keep_history)
