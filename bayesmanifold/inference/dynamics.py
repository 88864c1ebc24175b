"""PyMC's NUTS, adapted to a target that a reparameterization has made roughly standard normal."""

from typing import Protocol

import numpy as np
import pymc as pm
from pymc.blocking import RaveledVars
from pymc.step_methods.hmc.integration import CpuLeapfrogIntegrator, State
from pymc.step_methods.hmc.quadpotential import QuadPotentialDiag
from pymc.step_methods.state import DataClassState
from pymc.step_methods.step_sizes import DualAverageAdaptation

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.precision import use_float64
from bayesmanifold.geometry.rotation import Objective

type NUTSState = DataClassState

#: ArviZ's names for PyMC's statistics.
STATISTICS = {name: name for name in ("diverging", "energy", "step_size")} | {
    "reached_max_treedepth": "reached_max_treedepth",
    "lp": "model_logp",
    "acceptance_rate": "mean_tree_accept",
    "tree_depth": "depth",
    "n_steps": "tree_size",
}
# A nearly normal target accepts any step, even a whole period, which returns to its start.
_MAX_STEP_SIZE = 0.9
# Dual averaging's shrinkage toward a step size that is already close: five times PyMC's.
_REFINEMENT_SHRINKAGE = 0.25


class Transform(Protocol):
    """A change of variable from the sampler's coordinates to the model's unconstrained vector."""

    def to_vector(self, position: Array, /) -> Array: ...
    def whiten(self, vector: Array, like: Array | None = None) -> Array: ...
    def evaluate(self, density: Objective, position: Array, /) -> tuple[float, Array]: ...


def limit_step_size(step_size: float, rng: np.random.Generator) -> float:
    return min(step_size, _MAX_STEP_SIZE * rng.uniform(0.8, 1))


def refine_adaptation(adaptation: DualAverageAdaptation, step_size: float) -> None:
    """Tune near `step_size`. By default PyMC first tries ten times its initial one."""
    adaptation._log_step = adaptation._log_bar = adaptation._mu = np.log(step_size)
    adaptation._gamma = _REFINEMENT_SHRINKAGE


def convert_statistics(
    statistics: Point, transform: Transform, position: Array, step_size: float
) -> Point:
    """Return a transition's statistics under ArviZ's names, given those under PyMC's."""
    # Under a flat density, only the transform's own terms remain.
    own_terms = transform.evaluate(lambda x: (0.0, 0 * x), position)[0]
    changes = {
        "model_logp": statistics["model_logp"] - own_terms,
        "step_size": np.minimum(step_size, _MAX_STEP_SIZE),
    }
    return {name: (statistics | changes)[key] for name, key in STATISTICS.items()}


class _Target:
    """The members of PyMC's `ValueGradFunction` that NUTS uses. Caches one tree's evaluations."""

    dtype, _raveled_inputs = "float64", True
    transform: Transform

    def __init__(self, density: LogDensity) -> None:
        self.density = density
        self._extra_vars_shared: Point = {}
        self.cache: dict[int, tuple[Array, tuple[float, Array]]] = {}

    def _pytensor_function(self, position: Array) -> tuple[float, Array]:
        if id(position) not in self.cache:
            self.cache[id(position)] = position, self.transform.evaluate(self.density, position)
        return self.cache[id(position)][1]


class _SplitIntegrator(CpuLeapfrogIntegrator):
    """Solves the standard normal's dynamics exactly, and updates the momentum for the remainder.

    Leapfrog's error grows with the number of dimensions even on a normal target; this one's
    does not (Shahbaba, Lan, Johnson and Neal 2014).
    """

    def _step(self, epsilon: float, state: State) -> State:
        position, half_step = state.q.data, epsilon / 2
        cosine, sine = np.cos(epsilon), np.sin(epsilon)
        momentum = state.p + half_step * (state.q_grad + position)
        position, momentum = (
            cosine * position + sine * momentum,
            cosine * momentum - sine * position,
        )
        logp, gradient = self._logp_dlogp_func(position, None)
        momentum += half_step * (gradient + position)
        return State(
            RaveledVars(position, state.q.point_map_info),
            momentum,
            momentum,
            gradient,
            momentum @ momentum / 2 - logp,
            logp,
            state.index_in_trajectory + (1 if epsilon > 0 else -1),
        )


class WhitenedNUTS:
    """One chain's NUTS transitions. `state` resumes them in any process."""

    @use_float64()
    def __init__(
        self,
        density: LogDensity,
        target_accept: float,
        rng: np.random.Generator,
        state: NUTSState | None,
        is_near_normal: bool,
    ) -> None:
        size = len(density.transformed)
        tree_rng, momentum_rng = rng.spawn(2) if state is None else (0, 0)
        self._target = _Target(density)
        self._layout = (("position", (size,), size, np.dtype("float64")),)
        momentum = QuadPotentialDiag(np.ones(size), rng=momentum_rng)
        with pm.Model(model=None):
            pm.Flat("position", shape=size)
            self._nuts = pm.NUTS(
                logp_dlogp_func=self._target,
                initial_point={"position": np.zeros(size)},
                potential=momentum,
                target_accept=target_accept,
                step_rand=limit_step_size,
                rng=tree_rng,
            )
        if is_near_normal:
            self._nuts.integrator = _SplitIntegrator(momentum, self._target)
        if state is not None:
            self._nuts.sampling_state = state

    @property
    def state(self) -> NUTSState:
        return self._nuts.sampling_state

    def reset_step_size(self) -> None:
        self._nuts.step_adapt.reset()

    def refine_step_size(self, step_size: float) -> None:
        refine_adaptation(self._nuts.step_adapt, step_size)

    @use_float64()
    def step(
        self, transform: Transform, position: Array, max_depth: int, is_tuning: bool
    ) -> tuple[Array, Point]:
        nuts, target = self._nuts, self._target
        nuts.max_treedepth, nuts.early_max_treedepth = max_depth, min(max_depth, 6)
        nuts.tune, target.transform = is_tuning, transform
        target.cache = {key: entry for key, entry in target.cache.items() if key == id(position)}
        with np.errstate(all="ignore"):
            result, [statistics] = nuts.astep(RaveledVars(position, self._layout))
        return result.data, convert_statistics(statistics, transform, result.data, nuts.step_size)
