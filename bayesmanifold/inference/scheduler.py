"""Advance chains in this process, and move them to workers if the run is long enough to gain.

The likelihoods hold the GIL between BLAS calls, so threads would not run chains in parallel.
"""

import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait
from typing import cast

import cloudpickle

from bayesmanifold.backend.linalg import limit_blas_threads
from bayesmanifold.inference.chain import Chain, ChainSampler, Segment
from bayesmanifold.inference.workers import Worker

# Seconds per segment, after which draws are collected. A worker also has to pickle its chain.
_LOCAL_TIMEOUT = 0.2
_WORKER_TIMEOUT = 1.0
# The step rate is measured for this long before it is extrapolated.
_MIN_MEASURED_SECONDS = 1.0
# Three times a worker's start-up, which is dominated by importing PyMC.
_MIN_REMAINING_SECONDS = 6.0
_MIN_ACTIVE_CHAINS = 4

_worker_sampler: ChainSampler


def _initialize_worker(sampler: ChainSampler) -> None:
    global _worker_sampler
    _worker_sampler = sampler


def _advance_in_worker(chain: Chain, step_count: int, timeout: float) -> Segment:
    with limit_blas_threads():
        return _worker_sampler.advance_chain(chain, step_count, timeout)


class ChainScheduler(ExitStack):
    """Advances a few chains at a time, shortest first. Exiting the context stops the workers."""

    def __init__(self, sampler: ChainSampler, chains: list[Chain], max_workers: int) -> None:
        super().__init__()
        self.sampler, self.chains = sampler, chains
        self._max_workers = max_workers
        self._workers: list[Worker] = []
        self._local_seconds = 0.0

    def advance_chains(self, step_count: int) -> Iterator[tuple[int, Segment]]:
        """Yield (chain index, segment) until every chain has `step_count` steps."""
        while (unfinished := self._find_unfinished(step_count)) and not self._poll_start_up():
            if self._should_start_workers(step_count):
                self._start_workers()
            index, start_time = unfinished[0], time.perf_counter()
            segment = self.sampler.advance_chain(self.chains[index], step_count, _LOCAL_TIMEOUT)
            self._local_seconds += time.perf_counter() - start_time
            yield index, segment
        yield from self._advance_in_workers(step_count)

    def _find_unfinished(self, step_count: int) -> list[int]:
        """Return the indices of the next few chains short of `step_count`, shortest first.

        Only these hold a whitening matrix, which bounds the memory of many chains.
        """
        indices = [i for i, chain in enumerate(self.chains) if chain.step_count < step_count]
        active = indices[: max(_MIN_ACTIVE_CHAINS, 2 * len(self._workers))]
        return sorted(active, key=lambda index: self.chains[index].step_count)

    def _should_start_workers(self, step_count: int) -> bool:
        is_serial = min(self._max_workers, len(self.chains)) == 1
        if self._workers or is_serial or self._local_seconds < _MIN_MEASURED_SECONDS:
            return False
        completed_steps = sum(chain.step_count for chain in self.chains)
        remaining_steps = step_count * len(self.chains) - completed_steps
        return remaining_steps * self._local_seconds >= _MIN_REMAINING_SECONDS * completed_steps

    def _start_workers(self) -> None:
        try:
            self._initializer = cloudpickle.dumps(partial(_initialize_worker, self.sampler))
        except Exception as error:
            self._max_workers = 1
            message = f"NUTS runs as with cores=1, because the model cannot be pickled: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        self._workers = [Worker() for _ in range(min(self._max_workers, len(self.chains)))]
        for worker in self._workers:
            self.callback(worker.stop)
            worker.start()

    def _poll_start_up(self) -> bool:
        """Continue the workers' start-up without waiting, and return whether it is complete."""
        # The first reply shows that a worker is reading, the second that it built the model.
        for worker in self._workers:
            if worker.reply_count < 2 and worker.has_reply():
                worker.receive_reply()
                if worker.reply_count == 1:
                    worker.send_request(self._initializer, "building the model for its chains")
        return {worker.reply_count >= 2 for worker in self._workers} == {True}

    def _advance_in_workers(self, step_count: int) -> Iterator[tuple[int, Segment]]:
        running: dict[Worker, int] = {}
        while unfinished := self._find_unfinished(step_count):
            idle_workers = [worker for worker in self._workers if worker not in running]
            idle_chains = [index for index in unfinished if index not in running.values()]
            for worker, index in zip(idle_workers, idle_chains, strict=False):
                chain, running[worker] = self.chains[index], index
                request = partial(_advance_in_worker, chain, step_count, _WORKER_TIMEOUT)
                worker.send_request(cloudpickle.dumps(request), f"running chain {index}")
            # The timeout detects a dead worker whose connection another process has inherited.
            wait([worker.connection for worker in running], timeout=1)
            for worker in [worker for worker in running if worker.has_reply()]:
                index, segment = running.pop(worker), cast(Segment, worker.receive_reply())
                self.chains[index] = segment.chain
                yield index, segment
