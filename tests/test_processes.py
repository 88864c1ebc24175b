"""NUTS worker processes, the BLAS thread limit and the progress bar's stream."""

import io
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import cloudpickle
import joblib
import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import bayesmanifold as bm
from bayesmanifold.backend import blas_threads
from bayesmanifold.backend.linalg import limit_blas_threads, map_blocks
from bayesmanifold.inference import scheduler, workers
from bayesmanifold.inference.progress import Progress

pytestmark = pytest.mark.filterwarnings("ignore::bayesmanifold.DiagnosticWarning")

X = bm.datasets.make_manifold(15, 4, random_state=0)[0]
OPTIONS = {"inference": "nuts", "chains": 3, "draws": 15, "tune": 25, "random_state": 0}
LONG_RUN_OPTIONS = OPTIONS | {"draws": 10**7, "cores": 2}
TIMEOUT_SECONDS = 120
ADVANCE_CHAINS = scheduler.ChainScheduler.advance_chains


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def force_handover(monkeypatch, local_step_count=0):
    """Run `local_step_count` steps of each chain in this process, and the rest in workers."""

    def advance_chains(self, step_count):
        for index, chain in enumerate(self.chains):
            yield index, self.sampler.advance_chain(chain, local_step_count, np.inf)
        if self._max_workers > 1:
            self._start_workers()
            wait_until(self._poll_start_up)
        yield from ADVANCE_CHAINS(self, step_count)

    monkeypatch.setattr(scheduler.ChainScheduler, "advance_chains", advance_chains)
    monkeypatch.setattr(scheduler, "_WORKER_TIMEOUT", 0.02)


def call_after_segments(monkeypatch, segment_count, action):
    counter = itertools.count(1)
    monkeypatch.setattr(Progress, "update", lambda *_: next(counter) == segment_count and action())


def sample_draws(estimator, **options):
    return estimator(**OPTIONS | options).fit(X)._result.draws


def assert_draws_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_array_equal(actual[name], expected[name])


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def started_workers(monkeypatch):
    """Record the workers of a test, and check that no process or thread outlives the fit."""
    started, start, threads = [], workers.Worker.start, set(threading.enumerate())
    monkeypatch.setattr(workers.Worker, "start", lambda self: (started.append(self), start(self)))
    yield started
    assert not any(worker.process.is_alive() for worker in started)
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def default_sigint_handler():
    # A shell's background job inherits an ignored SIGINT.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited_handler)


@pytest.mark.parametrize(
    ("estimator", "local_step_count"),
    [
        pytest.param(partial(bm.GPLVM, kernel=lambda q: pm.gp.cov.ExpQuad(q, 1.0)), 10, id="gplvm"),
        *(
            pytest.param(estimator, step_count, marks=pytest.mark.slow)
            for estimator in (bm.PPCA, bm.DualPPCA, bm.GPLVM, bm.PrincipalCurve)
            for step_count in (0, 30)
        ),
    ],
)
def test_draws_are_independent_of_cores_and_handover(
    estimator, local_step_count, monkeypatch, started_workers
):
    expected = sample_draws(estimator, cores=1)
    force_handover(monkeypatch, local_step_count)
    assert_draws_equal(sample_draws(estimator, cores=2), expected)
    assert [worker.reply_count > 2 for worker in started_workers] == [True, True]


@pytest.mark.parametrize(("step_count", "expected_worker_count"), [(100, 0), (1000, 2)])
def test_workers_start_only_for_long_runs(
    step_count, expected_worker_count, monkeypatch, started_workers
):
    """On a simulated clock a step takes 10 ms, so three chains take 3 s or 30 s."""
    chains = [SimpleNamespace(step_count=0) for _ in range(3)]

    def advance_chain(chain, *_):
        chain.step_count += 20

    clock = SimpleNamespace(perf_counter=lambda: sum(chain.step_count for chain in chains) / 100)
    monkeypatch.setattr(scheduler, "time", clock)
    monkeypatch.setattr(workers.Worker, "has_reply", lambda self: False)
    sampler = SimpleNamespace(advance_chain=advance_chain)
    with scheduler.ChainScheduler(sampler, chains, 2) as chain_scheduler:
        for _ in chain_scheduler.advance_chains(step_count):
            assert np.ptp([chain.step_count for chain in chains]) <= 20
    # The workers never become ready, and sampling does not wait for them.
    assert [chain.step_count for chain in chains] == [step_count] * 3
    assert len(started_workers) == expected_worker_count


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.usefixtures("default_sigint_handler")
def test_interrupt_keeps_draws(cores, monkeypatch, started_workers):
    def interrupt_all_processes():
        for pid in [*(worker.process.pid for worker in started_workers), os.getpid()]:
            os.kill(pid, signal.SIGINT)

    force_handover(monkeypatch, 30)
    call_after_segments(monkeypatch, 12, interrupt_all_processes)
    fit = bm.PPCA(**LONG_RUN_OPTIONS | {"cores": cores}).fit(X)
    assert 5 <= fit.n_iter_ < LONG_RUN_OPTIONS["draws"]
    assert np.isfinite(fit.score(X))


def test_killed_worker_error_names_chain_and_remedy(monkeypatch, started_workers):
    force_handover(monkeypatch)
    call_after_segments(
        monkeypatch, 5, lambda: os.kill(started_workers[0].process.pid, signal.SIGKILL)
    )
    with pytest.raises(RuntimeError, match=r"exit code -9 while running chain \d.*cores=1"):
        bm.PPCA(**LONG_RUN_OPTIONS).fit(X)


def test_worker_is_silent_uses_float64_and_propagates_exception(
    monkeypatch, started_workers, capfd
):
    parent_pid = os.getpid()

    def build_kernel(n_components):
        if os.getpid() != parent_pid:
            print("output", flush=True)
            print("output", file=sys.stderr, flush=True)
            thread_counts = {pool["num_threads"] for pool in threadpool_info()}
            raise LookupError(pytensor.config.floatX, thread_counts)
        return pm.gp.cov.ExpQuad(n_components, 1.0)

    force_handover(monkeypatch)
    monkeypatch.setenv("PYTENSOR_FLAGS", "floatX=float32")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    with pytest.raises(LookupError, match="in build_kernel") as caught:
        sample_draws(bm.GPLVM, kernel=build_kernel, cores=2)
    assert caught.value.args == ("float64", {1})
    assert capfd.readouterr() == ("", "")


def test_worker_reports_unpicklable_exception(started_workers):
    def raise_error():
        raise ValueError("invalid value", threading.Lock())

    (worker := workers.Worker()).start()
    try:
        wait_until(worker.has_reply)
        worker.receive_reply()
        worker.send_request(cloudpickle.dumps(raise_error), "testing")
        wait_until(worker.has_reply)
        with pytest.raises(RuntimeError, match=r"ValueError.*invalid value"):
            worker.receive_reply()
    finally:
        worker.stop()


def test_unpicklable_model_runs_in_process(monkeypatch, started_workers):
    def build_kernel(n_components, lock=threading.Lock()):  # noqa: B008
        return pm.gp.cov.ExpQuad(n_components, 1.0)

    monkeypatch.setattr(scheduler.ChainScheduler, "_should_start_workers", lambda self, _: True)
    with pytest.warns(RuntimeWarning, match="cannot be pickled"):
        draws = sample_draws(bm.GPLVM, kernel=build_kernel, cores=2)
    assert draws["noise_sd"].shape == (3, 15)
    assert not started_workers


UNGUARDED_SCRIPT = """
import multiprocessing, pymc as pm, bayesmanifold as bm
from bayesmanifold.inference import scheduler

def build_kernel(n_components):
    return pm.gp.cov.ExpQuad(n_components, 1.0)

def advance_in_workers(self, step_count, advance=scheduler.ChainScheduler._advance_in_workers):
    yield next(advance(self, step_count))
    raise SystemExit(print("workers:", len(multiprocessing.active_children())))

print("started")
scheduler.ChainScheduler._advance_in_workers = advance_in_workers
X = bm.datasets.make_manifold(15, 4, random_state=0)[0]
bm.GPLVM(kernel=build_kernel, inference="nuts", draws=10**7, cores=2).fit(X)
"""


@pytest.mark.parametrize(
    "source", ["file", *(pytest.param(name, marks=pytest.mark.slow) for name in ("stdin", "-c"))]
)
def test_script_needs_no_main_guard(source, tmp_path):
    (path := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    arguments = {"file": [path], "stdin": ["-"], "-c": ["-c", UNGUARDED_SCRIPT]}[source]
    result = subprocess.run(
        [sys.executable, *arguments],
        input=UNGUARDED_SCRIPT,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\nworkers: 2\n", "")


KILLED_PARENT_SCRIPT = """
import cloudpickle, os, signal, time
from bayesmanifold.inference.workers import Worker

idle, busy, starting = workers = Worker(), Worker(), Worker()
for worker in idle, busy:
    worker.start()
    worker.connection.recv_bytes()
busy.send_request(cloudpickle.dumps(lambda: time.sleep(600)), "sleeping")
starting.start()
print(*(worker.process.pid for worker in workers), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_exit_when_parent_is_killed():
    psutil = pytest.importorskip("psutil")

    def has_exited(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    command = [sys.executable, "-c", KILLED_PARENT_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
    assert (parent.returncode, len(pids)) == (-signal.SIGKILL, 3)
    wait_until(lambda: all(map(has_exited, pids)))


def sample_with_handover(cores):
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_handover(monkeypatch)
        with pytest.warns(bm.DiagnosticWarning):
            return sample_draws(bm.PPCA, cores=cores)


def run_in_pool(kind, function, argument):
    if kind == "daemonic":
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(function, [argument])
    if kind == "dask":
        distributed = pytest.importorskip("distributed")
        options = {
            "n_workers": 1,
            "host": "127.0.0.1",
            "dashboard_address": None,
            "silence_logs": 50,
        }
        with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
            return client.submit(function, argument).result()
    if kind in ("loky", "threading"):
        return joblib.Parallel(2, backend=kind)([joblib.delayed(function)(argument)])[0]
    with ProcessPoolExecutor(1, multiprocessing.get_context(kind)) as executor:
        return executor.submit(function, argument).result()


@pytest.mark.filterwarnings("ignore:.* is multi-?threaded")
@pytest.mark.parametrize(
    "kind",
    [
        "daemonic",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("fork", "forkserver", "spawn", "loky", "dask")
        ),
    ],
)
def test_nuts_runs_inside_process_pool(kind):
    assert_draws_equal(run_in_pool(kind, sample_with_handover, 2), sample_draws(bm.PPCA, cores=1))


@pytest.mark.filterwarnings("ignore:.* is multi-?threaded")
@pytest.mark.parametrize(
    "kind", ["fork", "threading", pytest.param("loky", marks=pytest.mark.slow)]
)
def test_default_cores_is_one_inside_pool(kind):
    assert workers.get_max_workers(None) == joblib.cpu_count()
    assert run_in_pool(kind, workers.get_max_workers, None) == 1
    assert run_in_pool(kind, workers.get_max_workers, 3) == 3


@pytest.mark.slow
def test_nuts_runs_in_concurrent_threads(monkeypatch, started_workers):
    expected = sample_draws(bm.GPLVM, cores=1)
    force_handover(monkeypatch, 10)
    with ThreadPoolExecutor(3) as executor:
        for draws in executor.map(lambda cores: sample_draws(bm.GPLVM, cores=cores), [2, 2, 1]):
            assert_draws_equal(draws, expected)
    assert len(started_workers) == 4


@pytest.fixture
def two_blas_threads():
    # This also makes the main thread threadpoolctl's controlling thread.
    with threadpool_limits(2):
        assert get_blas_thread_counts() == {2}
        yield


@pytest.mark.usefixtures("two_blas_threads")
def test_blas_limit_lasts_until_last_thread_exits():
    first_limit, second_limit = limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread, limit in ((first, first_limit), (second, second_limit)):
            thread.submit(limit.__enter__).result()
            assert thread.submit(get_blas_thread_counts).result() == {1}
        first.submit(first_limit.__exit__, None, None, None).result()
        assert second.submit(get_blas_thread_counts).result() == {1}
        second.submit(second_limit.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {2}


def test_thread_local_blas_limit_is_set_and_restored_per_thread(monkeypatch):
    class ThreadLocalPool(threading.local):
        user_api, internal_api, num_threads = "blas", "mkl", 4

        def set_num_threads(self, count):
            self.num_threads = count

    def record_counts():
        with limit_blas_threads():
            limited_count = pool.num_threads
        return limited_count, pool.num_threads

    controller = SimpleNamespace(lib_controllers=[pool := ThreadLocalPool()])
    monkeypatch.setattr(blas_threads, "get_thread_pools", lambda: controller)
    with limit_blas_threads(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(record_counts).result() == (1, 4)
        assert pool.num_threads == 1
    assert pool.num_threads == 4


@pytest.mark.usefixtures("two_blas_threads")
def test_blas_limit_is_released_after_exception():
    with pytest.raises(ZeroDivisionError):
        list(map_blocks(lambda block: 1 / block, [1, 0, 2]))
    assert get_blas_thread_counts() == {2}


@pytest.mark.usefixtures("two_blas_threads")
def test_suspended_map_blocks_holds_no_limit_or_thread():
    threads = set(threading.enumerate())
    results = map_blocks(lambda block: (block, get_blas_thread_counts()), list(range(11)))
    assert next(results) == (0, {1})
    assert get_blas_thread_counts() == {2}
    assert set(threading.enumerate()) <= threads
    assert list(results) == [(block, {1}) for block in range(1, 11)]


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("environment", ["pipe", "piped IPython", "terminal", "notebook"])
def test_progress_is_written_only_to_interactive_stream(environment, enabled, monkeypatch):
    stream, ticks = io.StringIO(), itertools.count()
    stream.isatty = lambda: environment == "terminal"
    shell = {"piped IPython": object(), "notebook": SimpleNamespace(kernel=object())}
    module = SimpleNamespace(get_ipython=lambda: shell.get(environment))
    monkeypatch.setitem(sys.modules, "IPython", module)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("tqdm.std.time", lambda: float(next(ticks)))
    assert list(Progress("label", enabled, "steps", range(5))) == list(range(5))
    with Progress("label", enabled, "steps") as progress:
        progress.total = 5
        progress.set_postfix_str("postfix", refresh=False)
        progress.update(3 - progress.n)
    assert bool(stream.getvalue()) == (enabled and environment in ("terminal", "notebook"))
