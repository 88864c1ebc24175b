"""Build and evaluate PyTensor graphs in double precision, whatever the user's `floatX` is."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pytensor

_lock = threading.Lock()
# One entry for each active context. The flag is process-wide, so the last to exit restores it.
_user_values: list[str] = []


@contextmanager
def use_float64() -> Iterator[None]:
    """A context manager, or a decorator."""
    with _lock:
        _user_values.append(_user_values[0] if _user_values else pytensor.config.floatX)
        pytensor.config.floatX = "float64"
    try:
        yield
    finally:
        with _lock:
            user_value = _user_values.pop()
            if not _user_values:
                pytensor.config.floatX = user_value
