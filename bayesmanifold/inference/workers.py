"""A worker process, as its parent sees it.

loky starts a new interpreter without importing `__main__`, so scripts need no main guard. Its
executor is not used: that cannot tell which task lost its worker, and outlives a killed parent.
"""

import multiprocessing
import pickle
import runpy
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from joblib import cpu_count
from joblib.externals.loky.backend import get_context
from joblib.parallel import ParallelBackendBase, get_active_backend

from bayesmanifold.inference import worker_main


def get_max_workers(cores: int | None) -> int:
    """Resolve `cores`. The default is 1 inside a pool, whose workers already use the cores."""
    if multiprocessing.current_process().daemon:
        return 1  # multiprocessing forbids a daemonic process to have children
    is_nested = multiprocessing.parent_process() or get_active_backend()[0].nesting_level
    return cores or (1 if is_nested else cpu_count())


@contextmanager
def _block_sigint() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C during its start-up prints no traceback."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class Worker:
    """Runs one pickled callable at a time. Its first reply, None, reports that it has started."""

    def __init__(self) -> None:
        context = get_context("loky")
        self.connection, self._child_connection = context.Pipe()
        self.process = context.Process(
            target=runpy.run_path,
            args=(worker_main.__file__, {"connection": self._child_connection}, "__worker__"),
            env=dict.fromkeys(ParallelBackendBase.MAX_NUM_THREADS_VARS, "1"),
            daemon=True,
        )
        self.reply_count = 0
        self._task_description = "starting, before it received a chain"

    def start(self) -> None:
        with _block_sigint(), self._child_connection:
            self.process.start()

    def stop(self) -> None:
        self.connection.close()
        if self.process.pid is not None:
            self.process.terminate()
            self.process.join()

    def send_request(self, request: bytes, description: str) -> None:
        self._task_description = description
        with suppress(ConnectionError):  # receive_reply reports a dead worker
            self.connection.send_bytes(request)

    def has_reply(self) -> bool:
        """Return whether `receive_reply` would return or raise without waiting."""
        return not self.process.is_alive() or self.connection.poll()

    def receive_reply(self) -> object:
        """Return the result of the last request, or raise its exception."""
        try:
            message = self.connection.recv_bytes() if self.connection.poll() else None
        except EOFError, OSError:
            message = None
        if message is None:
            self.process.join()
            raise RuntimeError(
                f"A NUTS worker process terminated with exit code {self.process.exitcode} while "
                f"{self._task_description}. The usual cause is running out of memory: set "
                "cores=1, or use fewer rows or inducing points (n_inducing)."
            )
        self.reply_count += 1
        if isinstance(reply := pickle.loads(message), Exception):
            raise reply
        return reply
