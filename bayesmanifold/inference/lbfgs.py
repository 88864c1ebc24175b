"""Limited-memory BFGS with a model's preconditioner, on NumPy or JAX arrays.

SciPy's version takes no preconditioner, and loses its history when successive halving pauses it.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Mask, Point
from bayesmanifold.backend.optimization import InitialPoint, Iterate, SymmetricOperator
from bayesmanifold.geometry.rotation import Objective
from bayesmanifold.geometry.whitening import RowScales
from bayesmanifold.models.problem import InferenceProblem

_HISTORY_SIZE = 20
_MAX_PRECONDITIONER_INTERVAL = 20
MAX_WARM_UP_ITERATIONS = 60
_MAX_STEP = 2.0
_ARMIJO_CONSTANT = 1e-4


class LBFGSState(NamedTuple):
    """Arrays of static shape. `step_fraction` is 1 after a line search, and 0 after a failed one.

    `steps` and `gradient_changes` are ring buffers of pairs (s, y), scaled so that s'y = 1.
    `inverse_products` inverts the matrix of s_i'y_j, where pair i is no newer than pair j, as in
    the compact representation of Byrd, Nocedal and Schnabel (1994).
    """

    position: Array
    value: float
    gradient: Array
    inverse_hessian: Mapping[str, Array | SymmetricOperator]
    steps: Array
    gradient_changes: Array
    inverse_products: Array
    pair_count: int
    step_fraction: float


class LBFGS:
    """Maximizes `objective`, with steps of at most `_MAX_STEP` in the entries of `is_bounded`.

    `split` divides a vector into the variables that `inverse_hessian` names.
    """

    def __init__(
        self, objective: Objective, split: Callable[[Array], Point], is_bounded: Mask, like: Array
    ) -> None:
        self.objective, self.split = objective, split
        self.backend, self.bounded_indices = get_backend(like), np.flatnonzero(is_bounded)
        self._compiled_step = self.backend.jit(self.step)

    def initialize(self, position: Array, value: float, gradient: Array) -> LBFGSState:
        """Return a state with an empty history."""
        steps, changes = self.backend.xp.zeros((2, _HISTORY_SIZE, len(position)))
        products = self.backend.xp.zeros((_HISTORY_SIZE, _HISTORY_SIZE))
        return LBFGSState(position, value, gradient, {}, steps, changes, products, 0, 1.0)

    def run_line_search(self, state: LBFGSState) -> LBFGSState:
        """Repeat `step` until it is accepted, or until rounding error hides any increase."""
        with np.errstate(all="ignore"):
            state = self._compiled_step(state)
            while 0 < float(state.step_fraction) < 1:
                state = self._compiled_step(state)
        return state

    def step(self, state: LBFGSState) -> LBFGSState:
        """Evaluate one trial point, and accept it or backtrack. NumPy overwrites the history."""
        xp, direction = self.backend.xp, self._compute_direction(state)
        largest_entry = xp.abs(direction[self.bounded_indices]).max(initial=_MAX_STEP)
        length = state.step_fraction * _MAX_STEP / largest_entry
        linear_gain = length * (state.gradient @ direction)
        is_resolvable = (linear_gain > 1e-14 * abs(state.value)) & (length > 1e-9)
        step = xp.where(is_resolvable, length * direction, 0.0)
        value, gradient = self.objective(position := state.position + step)
        gain = xp.where(xp.isfinite(gradient).all(), value - state.value, -np.inf)
        is_accepted = is_resolvable & (gain >= _ARMIJO_CONSTANT * linear_gain)
        # The maximum of the parabola through both points, within safeguards.
        shrinkage = xp.fmin(0.5, xp.fmax(0.1, linear_gain / (2 * (linear_gain - gain))))
        return self._record_pair(state, step, state.gradient - gradient, is_accepted)._replace(
            position=xp.where(is_accepted, position, state.position),
            value=xp.where(is_accepted, value, state.value),
            gradient=xp.where(is_accepted, gradient, state.gradient),
            step_fraction=xp.where(is_accepted, 1, is_resolvable * shrinkage * state.step_fraction),
        )

    def _precondition(self, state: LBFGSState, vector: Array) -> Array:
        variables = self.split(vector)
        for name, scale in state.inverse_hessian.items():
            if hasattr(scale, "apply"):
                variables[name] = scale.apply(variables[name])
            elif np.ndim(scale) > variables[name].ndim:
                variables[name] = RowScales(scale).apply(variables[name])
            else:
                variables[name] = scale * variables[name]
        return self.backend.xp.concatenate([values.ravel() for values in variables.values()])

    def _compute_direction(self, state: LBFGSState) -> Array:
        """Run the two-loop recursion, with each loop as a matrix product."""
        changes, newest = state.gradient_changes, (state.pair_count - 1) % _HISTORY_SIZE
        weights = state.inverse_products @ (state.steps @ state.gradient)
        direction = self._precondition(state, state.gradient - weights @ changes)
        curvature = changes[newest] @ self._precondition(state, changes[newest])
        direction /= self.backend.xp.where(state.pair_count > 0, curvature, 1.0)
        return direction + (weights - changes @ direction) @ state.inverse_products @ state.steps

    def _record_pair(
        self, state: LBFGSState, step: Array, change: Array, is_accepted: bool
    ) -> LBFGSState:
        """Replace the oldest pair, if this one is accepted and has positive curvature."""
        backend, xp, index = self.backend, self.backend.xp, state.pair_count % _HISTORY_SIZE
        norm = xp.sqrt(step @ change)
        is_recorded = is_accepted & (norm > 0)
        steps, changes = (
            backend.set_at(history, index, xp.where(is_recorded, new / norm, history[index]))
            for history, new in ((state.steps, step), (state.gradient_changes, change))
        )
        products = backend.set_at(state.inverse_products.copy(), index, 0.0)
        column = backend.set_at(-products @ (steps @ changes[index]), index, 1.0)
        products = backend.set_at(products, (slice(None), index), column)
        return state._replace(
            steps=steps,
            gradient_changes=changes,
            inverse_products=xp.where(is_recorded, products, state.inverse_products),
            pair_count=xp.add(state.pair_count, is_recorded),
        )


def maximize_lbfgs(
    problem: InferenceProblem, density: LogDensity, initial_point: InitialPoint
) -> Iterator[Iterate]:
    """Yield the initial point and each iterate after it, until the density stops increasing."""
    point, fixed_values = initial_point
    if fixed_values:
        warm_up = _generate_iterates(problem, density, point | fixed_values, *fixed_values)
        for iterate in islice(warm_up, MAX_WARM_UP_ITERATIONS):
            point = iterate.point | {name: point[name] for name in fixed_values}
            yield iterate
    yield from _generate_iterates(problem, density, point)


def _generate_iterates(
    problem: InferenceProblem, density: LogDensity, point: Point, *fixed_names: str
) -> Iterator[Iterate]:
    position = density.backend.to_device(density.to_vector(point))
    optimizer = LBFGS(density, density.split, density.transformed, position)
    state = optimizer.initialize(position, *density(position))
    if not np.isfinite(float(state.value)):
        raise ValueError(
            f"The log density at the initial point is {state.value}. Check the priors' parameters."
        )
    values, next_update, is_stalled = [float(state.value)], 0, False
    yield (iterate := Iterate(values[-1], partial(density.to_point, position)))

    while True:
        iteration, window = len(values) - 1, problem.convergence_window
        recent_gain = float(state.value) - values[-1 - window] if iteration >= window else np.inf
        is_converged = is_stalled or recent_gain < problem.tolerance
        if is_converged or iteration >= next_update:
            next_update = iteration + min(max(iteration, 5), _MAX_PRECONDITIONER_INTERVAL)
            preconditioner = problem.compute_preconditioner(
                iterate.point, with_proposal=is_converged or iteration >= window
            )
            fixed = dict.fromkeys(fixed_names, np.zeros(()))
            state = state._replace(inverse_hessian={**preconditioner.inverse_hessian, **fixed})
            if preconditioner.proposal is not None:
                position = density.backend.to_device(density.to_vector(preconditioner.proposal))
                value, gradient = density(position)
                if value > state.value:
                    is_converged &= value - state.value < problem.tolerance
                    state = state._replace(position=position, value=value, gradient=gradient)
                    iterate = Iterate(float(value), partial(density.to_point, position))
            if is_converged:
                if state.value > values[-1]:
                    yield iterate
                return

        state = optimizer.run_line_search(state)
        is_stalled = not state.step_fraction and not state.pair_count
        if state.step_fraction:
            values.append(float(state.value))
            yield (iterate := Iterate(values[-1], partial(density.to_point, state.position)))
        else:
            state, next_update = optimizer.initialize(*state[:3]), 0
