"""Import a library in the middle of a call, without its side effects."""

import sys
from importlib import import_module
from types import ModuleType

import numpy as np


def import_lazily(name: str) -> ModuleType:
    """Importing JAX, which ArviZ does too, draws from NumPy's global generator. Undo that."""
    if name in sys.modules:
        return import_module(name)
    state = np.random.get_state()  # noqa: NPY002
    try:
        return import_module(name)
    finally:
        np.random.set_state(state)  # noqa: NPY002
