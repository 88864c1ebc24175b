"""Let PyTensor's numba back end call a fused density, whose time is all in BLAS already."""

from collections.abc import Callable

import numba
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import get_numba_type, numba_funcify

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.ops import NumpyOp


@numba_funcify.register(NumpyOp)
def _convert_numpy_op(op: NumpyOp, node: Apply, **kwargs: object) -> Callable[..., object]:
    types = numba.types.Tuple([get_numba_type(output.type) for output in node.outputs])
    evaluate = op.evaluate

    def evaluate_in_python(inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return evaluate(*inputs)

    @numba.njit
    def get_outputs(*inputs: Array) -> tuple[Array, ...]:
        with numba.objmode(outputs=types):
            outputs = evaluate_in_python(inputs)
        return outputs

    @numba.njit
    def get_only_output(*inputs: Array) -> Array:
        return get_outputs(*inputs)[0]

    return get_outputs if len(node.outputs) > 1 else get_only_output
