"""The main program of a worker process.

It is run by path, so that output is discarded and the parent is monitored before the package
and PyMC are imported.
"""

import os
import signal
import threading
import time
import traceback
from multiprocessing.connection import Connection

import cloudpickle

_PARENT_POLL_SECONDS = 0.2


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _serialize_error(error: Exception) -> bytes:
    note = "Raised in a NUTS worker process (cores=1 uses none):\n" + traceback.format_exc()
    try:
        error = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return cloudpickle.dumps(error)


def _serve_requests(connection: Connection) -> None:
    """Report start-up, then reply to each pickled callable with its result or exception."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(null_descriptor, descriptor)
    # Ctrl-C reaches the whole process group, and the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    reply = cloudpickle.dumps(None)
    while True:
        connection.send_bytes(reply)
        request = connection.recv_bytes()
        try:
            reply = cloudpickle.dumps(cloudpickle.loads(request)())
        except Exception as error:
            reply = _serialize_error(error)


if __name__ == "__worker__":
    _serve_requests(globals()["connection"])
