"""Limit BLAS to one thread, safely under concurrent use."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import LibController, ThreadpoolController

_lock = threading.Lock()
_holders: set[object] = set()
_process_wide_counts: dict[LibController, int] = {}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread holds the lock could never acquire it.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _is_thread_local(pool: LibController) -> bool:
    layer = getattr(pool, "threading_layer", None)
    return pool.internal_api == "mkl" or (pool.internal_api, layer) == ("openblas", "openmp")


def _set_thread_count(pool: LibController, count: int) -> None:
    # OpenBLAS's public setter ignores all threads but the first that called it, whereas here
    # one thread sets the limit and another restores it.
    getattr(pool, "_real_set_num_threads", pool.set_num_threads)(count)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The last holder to exit restores the process-wide counts."""
    holder = object()
    counts_to_restore: dict[LibController, int] = {}
    try:
        with _lock:
            _holders.add(holder)
            for pool in get_thread_pools().lib_controllers:
                if pool.user_api == "blas" and (count := pool.num_threads) not in (1, None):
                    saved = counts_to_restore if _is_thread_local(pool) else _process_wide_counts
                    saved.setdefault(pool, count)
                    _set_thread_count(pool, 1)
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            if not _holders:
                counts_to_restore |= _process_wide_counts
                _process_wide_counts.clear()
            for pool, count in counts_to_restore.items():
                _set_thread_count(pool, count)
