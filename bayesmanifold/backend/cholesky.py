"""The inverse Cholesky factor of a covariance, in place and at the speed of matrix products."""

import numpy as np

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.raw_blas import ROUTINES, get_wrapper, pass_integer

_MAX_LEAF_ROWS = 64


def factor_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor, from the lower triangle, or raise `LinAlgError`."""
    factor, error_code = get_wrapper("potrf", matrix.dtype.char)(matrix, lower=True)
    if error_code:
        raise np.linalg.LinAlgError("The covariance is not positive definite.")
    return factor


def compute_inverse_cholesky(matrix: Array) -> Array:
    """Return the inverse of a covariance's lower Cholesky factor, zero above the diagonal.

    Only the lower triangle is read, and a Fortran-ordered matrix is overwritten. Halving the
    matrix turns nearly all the work into triangular products, which OpenBLAS runs much faster
    than `potrf` and `trtri`. A single-precision matrix stays in single precision.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the matrix is not positive definite.
    """
    matrix = np.asfortranarray(matrix, dtype=np.float32 if matrix.dtype == np.float32 else float)
    _invert_block(matrix, pass_integer(len(matrix)))
    return matrix


def compute_inverse_choleskys(matrices: Array) -> Array:
    """Overwrite a C-ordered stack of symmetric matrices with their inverse factors' transposes.

    Return the factors, each of which is then in Fortran order.
    """
    stride = pass_integer(matrices.shape[-1])
    for matrix in matrices.mT:
        _invert_block(matrix, stride)
    return matrices.mT


def _invert_block(block: Array, stride: object) -> None:
    if len(block) <= _MAX_LEAF_ROWS:
        invert = get_wrapper("trtri", block.dtype.char)
        block[:] = invert(factor_cholesky(block), lower=True, overwrite_c=True)[0]
        return

    trmm, syrk, plus_one, minus_one = ROUTINES[block.dtype.char]
    half = len(block) // 16 * 8
    shape = pass_integer(len(block) - half), pass_integer(half)
    top = block.ctypes.data
    corner = top + half * block.strides[0]
    bottom = corner + half * block.strides[1]
    _invert_block(block[:half, :half], stride)
    trmm(b"R", b"L", b"T", b"N", *shape, plus_one, top, stride, corner, stride)
    syrk(b"L", b"N", *shape, minus_one, corner, stride, plus_one, bottom, stride)
    _invert_block(block[half:, half:], stride)
    trmm(b"R", b"L", b"N", b"N", *shape, plus_one, top, stride, corner, stride)
    trmm(b"L", b"L", b"N", b"N", *shape, minus_one, bottom, stride, corner, stride)
    block[:half, half:] = 0.0
