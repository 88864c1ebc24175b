"""Sample a posterior by NUTS."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesmanifold.backend.linalg import Point, limit_blas_threads
from bayesmanifold.inference.chain import Chain, ChainSampler, Segment, Trace
from bayesmanifold.inference.progress import Progress
from bayesmanifold.inference.scheduler import ChainScheduler
from bayesmanifold.inference.workers import get_max_workers

#: The fewest draws in each chain that the diagnostics can use.
MIN_DRAWS = 4


class RunLength(NamedTuple):
    """Each chain keeps `draw_count` draws, after tuning and `burn_in` more steps."""

    chain_count: int
    draw_count: int
    burn_in: int = 0


@dataclass(frozen=True)
class Sample:
    """Draws and the sampler's statistics, each of shape (chain, draw, ...)."""

    draws: Point
    statistics: Point
    seconds: float


def _stack(chains: list[list[Point]], names: Iterable[str]) -> Point:
    return {name: np.array([[draw[name] for draw in chain] for chain in chains]) for name in names}


def _truncate_traces(traces: list[Trace]) -> list[Trace]:
    """Return the most draws that some leading chains all have. Chain i stays at index i."""
    lengths = np.minimum.accumulate([len(trace) for trace in traces])
    last = int(np.argmax(lengths * np.arange(1, len(traces) + 1) * (lengths >= MIN_DRAWS)))
    return [trace[: lengths[last]] for trace in traces[: last + 1]]


@contextmanager
def _open_scheduler(
    sampler: ChainSampler, chains: list[Chain], cores: int | None
) -> Iterator[Callable[[int], Iterator[tuple[int, Segment]]]]:
    """A device's sampler advances its chains together. On the host, each has a process."""
    if hasattr(sampler, "advance_chains"):
        yield partial(sampler.advance_chains, chains)
        return
    with ChainScheduler(sampler, chains, get_max_workers(cores)) as scheduler:
        yield scheduler.advance_chains


def sample_posterior(
    sampler: ChainSampler,
    create_chain: Callable[[int], Chain],
    length: RunLength,
    plan_run: Callable[[Sample, RunLength], RunLength],
    *,
    cores: int | None,
    progressbar: bool,
) -> Sample:
    """Run chains to `length`, and on to each that `plan_run` returns until it returns the same.

    A keyboard interrupt returns the draws so far.
    """
    start_time, chains, traces = time.perf_counter(), list[Chain](), list[Trace]()
    sample: Sample | None = None

    def collect_sample() -> Sample:
        kept = _truncate_traces([trace[length.burn_in :] for trace in traces])
        points = _stack([[point for point, _ in trace] for trace in kept], sampler.problem.dims)
        statistics = _stack([[step for _, step in trace] for trace in kept], kept[0][0][1])
        return Sample(points, statistics, time.perf_counter() - start_time)

    try:
        with (
            limit_blas_threads(),
            _open_scheduler(sampler, chains, cores) as advance_chains,
            Progress("NUTS", progressbar, "steps") as progress,
        ):
            while True:
                chains += map(create_chain, range(len(chains), length.chain_count))
                traces += [[] for _ in range(len(traces), length.chain_count)]
                step_count = sampler.tune + length.burn_in + length.draw_count
                progress.total = len(chains) * step_count
                for index, segment in advance_chains(step_count):
                    traces[index] += segment.draws
                    progress.update(sum(chain.step_count for chain in chains) - progress.n)
                for chain, trace in zip(chains, traces, strict=True):
                    sampler.retune_chain(chain, trace)
                if not all(traces):
                    continue
                if (planned := plan_run(sample := collect_sample(), length)) == length:
                    return sample
                length = planned
    except KeyboardInterrupt:
        if traces and len(traces[0]) >= length.burn_in + MIN_DRAWS:
            return _select_larger(collect_sample(), sample)
        if sample is None:
            raise
        return sample


def _select_larger(latest: Sample, previous: Sample | None) -> Sample:
    """Part of a round can hold fewer chains or draws than the round before it."""
    if previous and np.less(latest.statistics["lp"].shape, previous.statistics["lp"].shape).any():
        return previous
    return latest
