"""Warm-up by annealed Langevin dynamics.

A joint optimum has fitted its coordinates to the noise, and NUTS leaves it only by diffusion. A
persistent momentum needs a fraction of the gradients, and at a high temperature rows change modes.
The steps have no Metropolis correction, so none of them is kept as a draw.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array
from bayesmanifold.geometry.rotation import Objective

#: The position, momentum and step size, then the target's value and gradient.
type _State = tuple[Array, Array, float, float, Array]

_KINETIC_SIGNS = np.array([0.5, -0.5, 0.5, -0.5])
#: Leapfrog steps in one iteration of warm-up, about as many as in one NUTS transition.
LEAPFROG_STEPS = 15
# The momentum decorrelates over one period of a standard normal.
_DECAY_TIME = 2 * np.pi
# Energy errors of one step: the mean that the step size adapts to, and the largest accepted.
_TARGET_ERROR, _MAX_ERROR = 0.4, 8.0
_ADAPTATION_RATE, _REJECTION_FACTOR, _MAX_STEP_SIZE = 0.05, 0.7, 0.9
#: The fractions of the schedule at which cooling starts and ends.
_COOLING_START, _COOLING_END = 0.3, 0.75


def get_temperature(initial_temperature: float, fraction: float) -> float:
    """Return the temperature after `fraction` of the schedule. Cooling is geometric."""
    exponent = np.interp(fraction, [_COOLING_START, _COOLING_END], [1.0, 0.0])
    return float(initial_temperature**exponent)


@dataclass
class LangevinDynamics:
    """Underdamped dynamics in whitened coordinates. `momentum` is in units of its own sd.

    The momentum is refreshed in the middle of each step (Leimkuhler and Matthews 2013). A normal
    target's positions then have the right variance at any stable step size.
    """

    momentum: Array
    step_size: float = 0.2

    def advance(
        self, target: Objective, position: Array, temperature: float, rng: np.random.Generator
    ) -> Array:
        """Take `LEAPFROG_STEPS` toward the density `target` to the power 1 / `temperature`."""
        noise = rng.normal(size=(LEAPFROG_STEPS, len(position)))
        position, self.momentum, self.step_size = run_langevin(
            target,
            position,
            self.momentum,
            self.step_size,
            temperature,
            noise,
            lambda _: rng.normal(size=len(position)),
        )
        return position


def run_langevin(
    target: Objective,
    position: Array,
    momentum: Array,
    step_size: float,
    temperature: float,
    noise: Array,
    restart_momentum: Callable[[Array], Array],
) -> tuple[Array, Array, float]:
    """Take a step for each row of `noise`, in NumPy or JAX. Return the first three arguments.

    `restart_momentum` takes a rejected step's noise, and returns a standard normal vector.
    """
    backend = get_backend(position)
    xp, scale = backend.xp, backend.xp.sqrt(temperature)

    def take_step(state: _State, noise: Array) -> tuple[_State, None]:
        position, initial, step, value, gradient = state
        decay = xp.exp(-step / _DECAY_TIME)
        before = initial + step / (2 * scale) * gradient
        after = decay * before + xp.sqrt(1 - decay**2) * noise
        proposal = position + step * scale / 2 * (before + after)
        new_value, new_gradient = target(proposal)
        momentum = after + step / (2 * scale) * new_gradient
        squares = xp.asarray([each @ each for each in (momentum, after, before, initial)])
        error = abs((value - new_value) / temperature + xp.dot(squares, _KINETIC_SIGNS))

        def accept_step() -> _State:
            factor = xp.exp(_ADAPTATION_RATE * xp.maximum(1 - error / _TARGET_ERROR, -3))
            return (
                proposal,
                momentum,
                xp.minimum(step * factor, _MAX_STEP_SIZE),
                new_value,
                new_gradient,
            )

        def reject_step() -> _State:
            return position, restart_momentum(noise), step * _REJECTION_FACTOR, value, gradient

        return backend.select_branch(error < _MAX_ERROR, accept_step, reject_step), None

    return backend.scan(take_step, (position, momentum, step_size, *target(position)), noise)[0][:3]
