"""Advance many chains together on JAX's device: Langevin warm-up, then BlackJAX's NUTS.

Each trajectory stays on the device. Between trajectories the host makes a chain's moves, fits its
whitening and adapts its step size, as `ChainSampler` does for a single chain.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, cast

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from pymc.step_methods.step_sizes import DualAverageAdaptation

from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.geometry.rotation import Objective
from bayesmanifold.inference.annealing import LEAPFROG_STEPS, LangevinDynamics, run_langevin
from bayesmanifold.inference.chain import Chain, ChainSampler, Segment
from bayesmanifold.inference.dynamics import (
    Transform,
    convert_statistics,
    limit_step_size,
    refine_adaptation,
)

# Each size is compiled apart, so a batch is padded to the next one.
_BATCH_SIZES = (1, 2, 4, 16, 64, 256)
# A chain holds a few matrices over the rows, and its whitening over the variables.
_BYTES_PER_MATRIX_ENTRY, _MAX_DENSE_SIZE = 64, 3000
# PyMC's defaults: the step size in one dimension, then dual averaging's gamma, k and t0.
_STEP_SCALE, _ADAPTATION_SETTINGS = 0.25, (0.05, 0.75, 10)


def _map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy a transform, with `function` of each of its floating-point arrays and numbers."""
    if isinstance(value, float | np.ndarray) and np.result_type(value).kind == "f":
        return function(value)
    if isinstance(value, list | tuple):
        items = [_map_arrays(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if hasattr(value, "__dict__"):
        value = copy(value)
        vars(value).update({name: _map_arrays(function, v) for name, v in vars(value).items()})
    return value


def _list_arrays(transform: Transform) -> list[Array]:
    arrays: list[Array] = []
    _map_arrays(arrays.append, transform)
    return arrays


def _run_langevin(target: Objective, *arguments: Any) -> tuple[Array, Array, float]:
    return run_langevin(target, *arguments, restart_momentum=lambda noise: noise[::-1])  # type: ignore[misc]


def _take_nuts_step(
    max_depth: int, target: Objective, position: Array, step_size: float, seed: int
) -> tuple[Array, Point]:
    """Return the new position, and the statistics under PyMC's names."""
    compute_density = jax.custom_vjp(lambda vector: target(vector)[0])
    compute_density.defvjp(target, lambda gradient, cotangent: (cotangent * gradient,))
    nuts = blackjax.nuts(
        compute_density, step_size, jnp.ones(len(position)), max_num_doublings=max_depth
    )
    state, info = nuts.step(jax.random.key(seed), nuts.init(position))
    return state.position, {
        "diverging": info.is_divergent,
        "energy": info.energy,
        "reached_max_treedepth": ~(info.is_divergent | info.is_turning),
        "model_logp": state.logdensity,
        "mean_tree_accept": info.acceptance_rate,
        "depth": info.num_trajectory_expansions,
        "tree_size": info.num_integration_steps,
    }


class DeviceSampler(ChainSampler):
    """Chains that have taken equally many steps form a batch."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        dense_size = min(len(self.density.transformed), _MAX_DENSE_SIZE)
        entries = self.problem.max_matrix_size * (
            self.problem.n_inducing or self.problem.max_matrix_size
        )
        chain_bytes = _BYTES_PER_MATRIX_ENTRY * (
            entries + self.problem.pattern_entries + dense_size**2
        )
        limit = self.density.backend.get_memory_limit()
        self._max_batch_size = max(n for n in _BATCH_SIZES if n == 1 or n * chain_bytes <= limit)
        self._functions: dict[object, Callable[..., Any]] = {}
        self._stacked: tuple[Sequence[Transform], list[Array]] = [], []

    def advance_chains(self, chains: list[Chain], step_count: int) -> Iterator[tuple[int, Segment]]:
        """Yield (chain index, segment) until every chain has `step_count` steps."""
        while unfinished := [chain for chain in chains if chain.step_count < step_count]:
            batch = [c for c in unfinished if c.step_count == unfinished[0].step_count]
            batch = batch[: self._max_batch_size]
            for chain in batch:
                if not chain.anchors:
                    self._initialize_chain(chain)
            while batch[0].step_count < step_count:
                is_annealing = batch[0].step_count < self.annealed_count
                segments = (self._anneal_batch if is_annealing else self._sample_batch)(batch)
                yield from ((segment.chain.index, segment) for segment in segments)
            for chain in batch:
                chain.transform = None
        self._stacked = [], []

    def _run_batch(
        self, function: Callable[..., Any], batch: list[Chain], inputs: list[tuple], *static: int
    ) -> list[Any]:
        """Return `function(*static, target, position, *inputs)` for each chain, on the host."""
        size = next(size for size in _BATCH_SIZES if size >= len(batch))
        indices = np.arange(size) % len(batch)
        transforms = [self._get_transform(batch[index]) for index in indices]
        if list(map(id, transforms)) != list(map(id, self._stacked[0])):
            arrays = zip(*map(_list_arrays, transforms), strict=True)
            self._stacked = transforms, jax.device_put(list(map(np.array, arrays)))
        template = _map_arrays(lambda _: 0.0, transforms[0])

        def call_function(arrays: list[Array], *arguments: Array) -> Any:
            transform = _map_arrays(partial(next, iter(arrays)), template)
            return function(*static, partial(transform.evaluate, self.density), *arguments)

        # The number of arrays tells the transforms with funnels from those without.
        key = function, static, len(self._stacked[1])
        compiled = self._functions.setdefault(
            key, self.density.backend.jit(jax.vmap(call_function))
        )
        rows = [(batch[index].whitened_position, *inputs[index]) for index in indices]
        results = jax.device_get(
            compiled(self._stacked[1], *map(np.array, zip(*rows, strict=True)))
        )
        return [
            jax.tree.map(lambda array, i=i: array[i].copy(), results) for i in range(len(batch))
        ]

    def _anneal_batch(self, batch: list[Chain]) -> list[Segment]:
        dynamics = [cast(LangevinDynamics, chain.langevin) for chain in batch]
        shape = LEAPFROG_STEPS, len(self.density.transformed)
        inputs = [
            (
                each.momentum,
                each.step_size,
                self._get_temperature(chain),
                chain.rng.normal(size=shape),
            )
            for chain, each in zip(batch, dynamics, strict=True)
        ]
        results = self._run_batch(_run_langevin, batch, inputs)
        for chain, langevin, result in zip(batch, dynamics, results, strict=True):
            chain.whitened_position, langevin.momentum, langevin.step_size = result
            chain.step_size = langevin.step_size
            self._finish_annealing_step(chain)
        return list(map(Segment, batch))

    def _get_adaptation(self, chain: Chain) -> DualAverageAdaptation:
        if chain.nuts_state is None:
            step_size = _STEP_SCALE / len(self.density.transformed) ** 0.25
            chain.nuts_state = DualAverageAdaptation(
                step_size, self.target_accept, *_ADAPTATION_SETTINGS
            )
            if chain.step_size:
                refine_adaptation(chain.nuts_state, chain.step_size)
        return chain.nuts_state

    def _sample_batch(self, batch: list[Chain]) -> list[Segment]:
        is_tuning, inputs, segments = batch[0].step_count < self.tune, list[tuple](), []
        for chain in batch:
            self._get_transform(chain)  # A resumed chain has no position until then.
            self._apply_moves(chain, measure=is_tuning)
            step_size = limit_step_size(self._get_adaptation(chain).current(is_tuning), chain.rng)
            inputs.append((step_size, chain.rng.integers(2**63)))
        results = self._run_batch(_take_nuts_step, batch, inputs, self._get_max_depth(batch[0]))
        for chain, (position, statistics) in zip(batch, results, strict=True):
            adaptation, chain.whitened_position = self._get_adaptation(chain), position
            statistics = convert_statistics(
                statistics, self._get_transform(chain), position, adaptation.current(is_tuning)
            )
            adaptation.update(float(statistics["acceptance_rate"]), is_tuning)
            segments.append(Segment(chain, self._finish_step(chain, statistics, adaptation.reset)))
        return segments
