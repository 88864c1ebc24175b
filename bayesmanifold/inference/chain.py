"""One Markov chain: PyMC's NUTS in whitened coordinates, alternating with the model's moves."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Index, Point
from bayesmanifold.inference.annealing import LangevinDynamics, get_temperature
from bayesmanifold.inference.dynamics import NUTSState, Transform, WhitenedNUTS
from bayesmanifold.inference.noncentering import remove_funnels
from bayesmanifold.inference.reparameterization import Reparameterization
from bayesmanifold.inference.restarts import RandomRestarts
from bayesmanifold.models.problem import InferenceProblem

_MIN_MOVE_RATE = 0.015
# For each step. A change of mode costs about as much as a gradient.
_MAX_EXPECTED_MODE_CHANGES = 10.0
#: Chain i belongs to superchain i % SUPERCHAIN_COUNT, which offsets its initial hyperparameters.
SUPERCHAIN_COUNT = 4
# In conditional standard deviations.
_HYPERPARAMETER_DISPERSION = 2.0
# Annealing takes this fraction of tuning, in stages of this many iterations.
_ANNEALED_FRACTION, _STAGE_LENGTH = 0.8, 5
# A whitening that is fitted at the chain's position pushes it toward short lengthscales, for a few
# hundred gradients. This last fraction of annealing keeps the final whitening, to let that decay.
_SETTLING_FRACTION = 1 / 6
_MAX_RESUMED_WINDOW = 50

#: The point and the statistics of each step after tuning.
type Trace = list[tuple[Point, Point]]


@dataclass
class Chain:
    """The state from which a chain resumes, in this process or another.

    Attributes
    ----------
    move_counts, mode_change_counts
        For each move: its uses during tuning, and their summed probability of a change of mode.
    anchors
        The vectors that `transform` is fitted to. A finished chain drops it, to save memory.
    """

    index: int
    rng: np.random.Generator
    move_counts: Array
    mode_change_counts: Array
    superchain_seed: int = 0
    step_count: int = 0
    retune_count: int = 0
    whitened_position: Array = field(default_factory=lambda: np.empty(0))
    anchors: list[Array] = field(default_factory=list)
    transform: Transform | None = None
    temperature: float = 1.0
    langevin: LangevinDynamics | None = None
    step_size: float | None = None
    nuts_state: NUTSState | None = None
    adaptation_window: list[Array] = field(default_factory=list)


@dataclass
class Segment:
    """A chain after further steps, with their draws."""

    chain: Chain
    draws: Trace = field(default_factory=list)


class ChainSampler:
    """Advances any chain of one problem. Unpickling compiles the density again.

    Chains start from `optima` in turn, or each from its own draw of the `restarts`.
    """

    def __init__(
        self,
        problem: InferenceProblem,
        optima: Sequence[Point],
        tune: int,
        target_accept: float,
        backend: str = "numpy",
        restarts: RandomRestarts | None = None,
    ) -> None:
        self._arguments = problem, optima, tune, target_accept, backend, restarts
        self.problem, self.tune, self.target_accept = problem, tune, target_accept
        self.optima, self.restarts = optima, restarts
        self.density = LogDensity(problem.build_model(), optima[0], jacobian=True, backend=backend)
        self.annealed_count = int(_ANNEALED_FRACTION * tune) if problem.compute_temperature else 0
        self.adapted_count = self.annealed_count - int(_SETTLING_FRACTION * self.annealed_count)
        window_ends = (int(fraction * tune) for fraction in problem.sampler_settings.window_ends)
        self.window_ends = {end for end in window_ends if end >= 5}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._arguments

    def create_chain(self, index: int, seed: int) -> Chain:
        """Return a chain that depends only on its `index` and the run's `seed`."""
        rng, counts = np.random.default_rng([seed, index]), np.zeros((2, self.problem.move_count))
        return Chain(index, rng, counts[0], counts[1], seed + index % SUPERCHAIN_COUNT)

    def resume_chain(self, chain: Chain, draws: Sequence[Point], step_size: float) -> None:
        """Continue from the last of `draws`, with a whitening that is fitted to them."""
        vectors = [self.density.to_vector(point) for point in draws[-_MAX_RESUMED_WINDOW:]]
        chain.anchors, chain.step_size = vectors, step_size
        chain.transform, chain.nuts_state, chain.whitened_position = None, None, np.empty(0)

    def retune_chain(self, chain: Chain, trace: Trace) -> None:
        """If `trace` has a divergence, clear it as further warm-up, and halve the step size."""
        has_diverged = any(statistics["diverging"] for _, statistics in trace)
        if has_diverged and chain.retune_count < self.problem.sampler_settings.max_retunes:
            points, statistics = zip(*trace, strict=True)
            self.resume_chain(chain, points, statistics[-1]["step_size"] / 2)
            chain.step_count, chain.retune_count = self.tune, chain.retune_count + 1
            trace.clear()

    def advance_chain(self, chain: Chain, step_count: int, timeout: float) -> Segment:
        """Run to `step_count` steps, or for `timeout` seconds. Pausing changes no draw."""
        deadline, segment, nuts = time.monotonic() + timeout, Segment(chain), None
        if not chain.anchors:
            self._initialize_chain(chain)
        while chain.step_count < step_count:
            if chain.step_count < self.annealed_count:
                self._anneal_chain(chain)
            else:
                nuts = nuts or self._build_nuts(chain)
                segment.draws += self._take_step(chain, nuts)
            if time.monotonic() > deadline:
                break
        chain.nuts_state = nuts.state if nuts else chain.nuts_state
        if chain.step_count == step_count:
            chain.transform = None
        return segment

    def _get_transform(self, chain: Chain) -> Transform:
        if chain.transform is None:
            linear = Reparameterization.from_draws(self.problem, self.density, chain.anchors)
            chain.transform = linear
            if (funnels := self.problem.funnels) and chain.step_count >= self.adapted_count:
                chain.transform = remove_funnels(linear, funnels, self.density, chain.anchors[-1])
            if not len(chain.whitened_position):
                chain.whitened_position = chain.transform.whiten(chain.anchors[-1])
        return chain.transform

    def _get_vector(self, chain: Chain) -> Array:
        return self._get_transform(chain).to_vector(chain.whitened_position)

    def _fit_transform(self, chain: Chain, anchors: list[Array]) -> Transform:
        """Fit the whitening to `anchors`, and move the chain to the last of them."""
        chain.anchors, chain.transform, chain.whitened_position = anchors, None, np.empty(0)
        return self._get_transform(chain)

    def _initialize_chain(self, chain: Chain) -> None:
        """Start at a draw from a normal approximation, shrunk until its density is plausible."""
        problem, density, rng = self.problem, self.density, chain.rng
        optimum = self.optima[chain.index % len(self.optima)]
        optimum = self.restarts.sample_optimum(rng) if self.restarts else optimum
        point = problem.get_sampler_initial_point(optimum)
        transform = self._fit_transform(chain, [vector := density.to_vector(point)])
        position = rng.normal(size=len(vector))
        if problem.compute_temperature:
            chain.temperature = problem.compute_temperature(point)
            chain.langevin = LangevinDynamics(rng.normal(size=len(vector)))
            shared = np.random.default_rng(chain.superchain_seed).normal(size=len(vector))
            position = np.where(density.transformed, _HYPERPARAMETER_DISPERSION * shared, position)
        min_value = transform.evaluate(density, 0 * vector)[0] - 5 * len(vector)
        while not transform.evaluate(density, position)[0] >= min_value and position.any():
            position = 0.7 * position * (np.abs(position) > 1e-9)
        chain.whitened_position = position

    def _anneal_chain(self, chain: Chain) -> None:
        transform, langevin = self._get_transform(chain), chain.langevin
        assert langevin is not None
        target, temperature = (
            partial(transform.evaluate, self.density),
            self._get_temperature(chain),
        )
        with np.errstate(all="ignore"):
            position = langevin.advance(target, chain.whitened_position, temperature, chain.rng)
        chain.whitened_position, chain.step_size = position, langevin.step_size
        self._finish_annealing_step(chain)

    def _get_temperature(self, chain: Chain) -> float:
        return get_temperature(chain.temperature, chain.step_count / self.adapted_count)

    def _finish_annealing_step(self, chain: Chain) -> None:
        chain.step_count += 1
        self._apply_moves(chain, measure=True)
        if chain.step_count <= self.adapted_count:
            self._adapt_whitening(chain, self._get_vector(chain))
        if chain.step_count == self.annealed_count:
            chain.langevin = None

    def _adapt_whitening(self, chain: Chain, vector: Array) -> None:
        """End each stage with a whitening at `vector`, and the last with one over several."""
        remaining_count = self.adapted_count - chain.step_count
        if remaining_count <= self.adapted_count // 4 and remaining_count % 2 == 0:
            chain.adaptation_window.append(vector)
        if not remaining_count:
            self._fit_transform(chain, chain.adaptation_window)
            chain.adaptation_window = []
        # The optimum's curvature is soon out of date, so the first stage is one iteration.
        elif remaining_count % _STAGE_LENGTH == 0 or chain.step_count == 1:
            self._fit_transform(chain, [vector])

    def _build_nuts(self, chain: Chain) -> WhitenedNUTS:
        is_near_normal = self.problem.sampler_settings.near_normal
        nuts = WhitenedNUTS(
            self.density, self.target_accept, chain.rng, chain.nuts_state, is_near_normal
        )
        if chain.step_size and chain.nuts_state is None:
            nuts.refine_step_size(chain.step_size)
        return nuts

    def _take_step(self, chain: Chain, nuts: WhitenedNUTS) -> Trace:
        """Make the moves and then a transition, whose statistics thus belong to the draw."""
        transform, is_tuning = self._get_transform(chain), chain.step_count < self.tune
        self._apply_moves(chain, measure=is_tuning)
        chain.whitened_position, statistics = nuts.step(
            transform, chain.whitened_position, self._get_max_depth(chain), is_tuning
        )
        return self._finish_step(chain, statistics, nuts.reset_step_size)

    def _get_max_depth(self, chain: Chain) -> int:
        depths = self.problem.sampler_settings.tree_depths
        return depths[chain.step_count % len(depths)]

    def _finish_step(
        self, chain: Chain, statistics: Point, reset_step_size: Callable[[], None]
    ) -> Trace:
        """Return the draw, or during tuning adapt the whitening to it."""
        is_truncated = self._get_max_depth(chain) < max(self.problem.sampler_settings.tree_depths)
        chain.step_count += 1
        vector = self._get_vector(chain)
        if chain.step_count > self.tune:
            if is_truncated:  # The cycle's shorter trees are truncated by design.
                statistics["reached_max_treedepth"] = np.asarray(False)
            statistics["retune_count"] = np.asarray(chain.retune_count)
            return [(self.density.to_point(vector), statistics)]
        if chain.step_count <= max(self.window_ends, default=0):
            chain.adaptation_window.append(vector)
        if chain.step_count in self.window_ends:
            # The first quarter of a window is burn-in.
            self._fit_transform(chain, chain.adaptation_window[len(chain.adaptation_window) // 4 :])
            chain.adaptation_window = []
            reset_step_size()
        return []

    def _select_moves(self, chain: Chain) -> Index:
        """Select each move at a rate that increases with its changes of mode during tuning."""
        frequencies = (chain.mode_change_counts + 0.02) / (chain.move_counts + 1)
        rates = np.clip(2 * (np.sqrt(frequencies) - 0.05), _MIN_MOVE_RATE, 1.0)
        rates /= max(float(rates @ frequencies) / _MAX_EXPECTED_MODE_CHANGES, 1.0)
        return np.flatnonzero(chain.rng.random(len(rates)) < rates)

    def _apply_moves(self, chain: Chain, *, measure: bool) -> None:
        if not len(moves := self._select_moves(chain)):
            return
        density, position, transform = (
            self.density,
            chain.whitened_position,
            self._get_transform(chain),
        )
        point, moves = density.to_point(transform.to_vector(position)), chain.rng.permutation(moves)
        point, probabilities = self.problem.apply_moves(density, point, moves, chain.rng)
        chain.whitened_position = transform.whiten(density.to_vector(point), like=position)
        if measure:
            chain.move_counts[moves] += 1
            chain.mode_change_counts[moves] += probabilities
