"""Evaluate a PyTensor graph with NumPy, with nothing to compile.

Compiling takes longer than a small fit. PyTensor's own Python linker avoids that, but
spends more on checking each node than a small model spends on arithmetic.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import MergeOptimizer, SequentialGraphRewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.blas import Dot22
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.rewriting.basic import topo_constant_folding
from pytensor.tensor.shape import SpecifyShape
from scipy.special import expit

from bayesmanifold.backend.linalg import Array, matmul
from bayesmanifold.backend.ops import FusedDensity

_MERGE_AND_FOLD = SequentialGraphRewriter(MergeOptimizer(), topo_constant_folding, MergeOptimizer())
# On scalars these avoid the overhead of a call to a NumPy function.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "true_divide": operator.truediv,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "where": lambda condition, first, second: np.float64(first if condition else second),
}


class NumpyFunction:
    """A graph as a list of NumPy calls. `simplify` saves time only over many or large calls."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], *, simplify: bool = True
    ) -> None:
        self._shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable)]
        graph = FunctionGraph([*inputs, *self._shared], list(outputs), clone=True)
        (Mode("py", "fast_compile").optimizer if simplify else _MERGE_AND_FOLD).rewrite(graph)
        variables = dict.fromkeys([*graph.inputs, *graph.variables])
        slots = {variable: slot for slot, variable in enumerate(variables)}
        self._constants = [
            _read_constant(v) if isinstance(v, Constant) else None for v in variables
        ]
        self._outputs = [slots[output] for output in graph.outputs]
        nodes = graph.toposort()
        # Dropping each value after its last use lets the next one reuse its memory.
        last_use = {variable: node for node in nodes for variable in node.inputs}
        last_use |= dict.fromkeys(graph.outputs)
        self._steps = [
            (
                _convert_node(node),
                [slots[variable] for variable in node.inputs],
                [slots[variable] for variable in node.outputs],
                [slots[variable] for variable in node.inputs if last_use[variable] is node],
            )
            for node in nodes
        ]

    def __call__(self, *inputs: Array) -> list[Array]:
        values: list[Any] = [*map(np.asarray, inputs)]
        values += [shared.get_value(borrow=True) for shared in self._shared]
        values += self._constants[len(values) :]
        read = values.__getitem__
        with np.errstate(all="ignore"):
            for call, sources, targets, expired in self._steps:
                if len(targets) == 1:
                    values[targets[0]] = call(*map(read, sources))
                else:
                    for target, value in zip(targets, call(*map(read, sources)), strict=True):
                        values[target] = value
                for slot in expired:
                    values[slot] = None
        return [np.asarray(values[slot]) for slot in self._outputs]


def _read_constant(constant: Constant) -> object:
    is_scalar = isinstance(constant.data, np.ndarray) and constant.type == pt.dscalar
    return constant.data[()] if is_scalar else constant.data


def _convert_node(node: Apply) -> Callable[..., Any]:
    op = node.op
    if isinstance(op, DimShuffle) and not op.input_ndim:
        return lambda x: np.array(x, copy=None, ndmin=len(op.new_order))
    if isinstance(op, DimShuffle) and not op.drop:
        expand = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return lambda x: np.asarray(x).transpose(op.shuffle)[expand]
    if isinstance(op, Sum) and op.dtype in (None, "float64") and node.inputs[0].dtype == "float64":
        return lambda x: np.add.reduce(x, op.axis)
    if isinstance(op, Elemwise) and (ufunc := _get_ufunc(node)):
        return ufunc
    if isinstance(op, Dot | Dot22) and {(v.ndim, v.dtype) for v in node.inputs} == {(2, "float64")}:
        return matmul
    if isinstance(op, SpecifyShape):
        return lambda x, *_: x
    if isinstance(op, FusedDensity):
        return op.evaluate

    op.prepare_node(node, None, None, "py")

    def perform(*inputs: object) -> object:
        storage: list[list[object]] = [[None] for _ in node.outputs]
        op.perform(node, [_convert_scalar(value) for value in inputs], storage)
        return storage[0][0] if len(storage) == 1 else [output[0] for output in storage]

    return perform


def _convert_scalar(value: object) -> object:
    return np.asarray(value) if isinstance(value, np.floating | np.bool_) else value


def _get_ufunc(node: Apply) -> Callable[..., Any] | None:
    """Return the NumPy function for an elementwise node, if it gives the node's own dtype."""
    scalar, dtype = node.op.scalar_op, node.outputs[0].dtype
    if isinstance(scalar, ps.Second):
        return lambda template, x: np.add(x, np.zeros(np.shape(template), dtype))
    if isinstance(scalar, ps.Cast):
        return lambda x: np.asarray(x, dtype)
    if isinstance(scalar, ps.Sigmoid | ps.Softplus) and node.inputs[0].dtype == "float64":
        return expit if isinstance(scalar, ps.Sigmoid) else lambda x: np.logaddexp(0.0, x)
    name, input_count, _ = getattr(scalar, "nfunc_spec", ("", 0, 0))
    function = getattr(np, name, None)
    if function is None or dtype not in ("bool", "float64"):
        return None
    operands = [variable.dtype for variable in node.inputs]
    has_float_operand = "float64" in operands[name == "where" :][:2]
    if dtype == "float64" and not has_float_operand:
        return None
    if not node.outputs[0].ndim and has_float_operand:
        function = _OPERATORS.get(name, function)
    return function if input_count == len(operands) else lambda *inputs: reduce(function, inputs)
