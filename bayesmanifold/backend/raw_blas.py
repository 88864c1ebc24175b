"""BLAS through the function pointers that SciPy publishes for compiled code.

SciPy's Python wrappers copy any block of a larger matrix, and hold the GIL.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import LowLevelCallable
from scipy.linalg import blas, cython_blas, lapack


def _load_routine(name: str, argument_count: int) -> Callable[..., None]:
    exported = LowLevelCallable.from_cython(cython_blas, name)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(
        exported.function, exported.signature.encode()
    )
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def pass_integer(value: int) -> object:
    return ctypes.byref(ctypes.c_int(value))


class Routines(NamedTuple):
    """The routines and the scalar arguments of one precision."""

    trmm: Callable[..., None]
    syrk: Callable[..., None]
    plus_one: object
    minus_one: object


#: By the character code of an array's dtype.
ROUTINES = {
    code: Routines(
        _load_routine(f"{prefix}trmm", 11),
        _load_routine(f"{prefix}syrk", 10),
        ctypes.byref(scalar_type(1)),
        ctypes.byref(scalar_type(-1)),
    )
    for code, prefix, scalar_type in (("d", "d", ctypes.c_double), ("f", "s", ctypes.c_float))
}


@cache
def get_wrapper(name: str, code: str) -> Callable[..., Any]:
    """Return SciPy's BLAS or LAPACK wrapper: in single precision for the dtype code "f"."""
    name = ("s" if code == "f" else "d") + name
    return getattr(blas if hasattr(blas, name) else lapack, name)


def multiply_rows(
    lower: NDArray[np.float64], rows: NDArray[np.float64], *, transpose: bool = False
) -> None:
    """Multiply C-ordered rows by a Fortran-ordered triangle, or its transpose, in place.

    Both must have the same dtype.
    """
    size, count = pass_integer(len(lower)), pass_integer(len(rows))
    operands = lower.ctypes.data, size, rows.ctypes.data, size
    trmm, _, plus_one, _ = ROUTINES[lower.dtype.char]
    trmm(b"L", b"L", b"T" if transpose else b"N", b"N", size, count, plus_one, *operands)
