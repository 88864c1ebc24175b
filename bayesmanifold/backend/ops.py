"""PyTensor Ops for log densities that are evaluated together with their gradients."""

from collections.abc import Callable, Sequence
from importlib import import_module

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Constant, FunctionGraph, Op
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.math import Sum
from pytensor.tensor.rewriting.basic import register_canonicalize

from bayesmanifold.backend.linalg import Array

#: Returns a log density, and then its gradient in each parameter. See `arrays` for JAX.
type DensityFunction = Callable[..., Sequence[Array | float]]
type Tensors = list[TensorVariable]
type Shape = tuple[TensorVariable, ...]


class NumpyOp(Op):
    """An Op that every back end can run by calling `evaluate`."""

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        raise NotImplementedError

    def perform(self, node: Apply, inputs: Sequence[Array], outputs: list[list[Array]]) -> None:
        for output, result in zip(outputs, self.evaluate(*inputs), strict=True):
            output[0] = result

    def __str__(self) -> str:
        return type(self).__name__


class FusedDensity(NumpyOp):
    """Wrap a `DensityFunction`, whose first `data_count` inputs have no gradient.

    Value and gradients share one factorization, where differentiating through a Cholesky
    factor would cost several. A covariance that cannot be factorized has density zero.
    """

    __props__ = ("function", "data_count")
    default_output = 0

    def __init__(self, function: DensityFunction, data_count: int = 0) -> None:
        self.function, self.data_count = function, data_count

    def make_node(self, *inputs: TensorLike) -> Apply:
        tensors = _cast_to_float64(inputs)
        gradients = [tensor.type() for tensor in tensors[self.data_count :]]
        return Apply(self, tensors, [pt.dscalar(), *gradients])

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        try:
            with np.errstate(all="ignore"):
                results = self.function(*inputs)
        except np.linalg.LinAlgError:
            results = [np.nan]
        if not np.isfinite(results[0]):
            results = [-np.inf, *map(np.zeros_like, inputs[self.data_count :])]
        return tuple(np.asarray(result, order="C") for result in results)

    def infer_shape(self, node: Apply, shapes: list[Shape]) -> list[Shape]:
        return [(), *shapes[self.data_count :]]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Tensors:
        if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents[1:]):
            raise NotImplementedError("bayesmanifold's likelihoods have no second derivatives.")
        data_gradients = [grad_not_implemented(self, i, inputs[i]) for i in range(self.data_count)]
        return data_gradients + [cotangents[0] * gradient for gradient in outputs[1:]]


def fuse_density(
    prepare: Callable[[Array], DensityFunction], data: TensorVariable, *parameters: TensorLike
) -> TensorVariable:
    """Return the log density of `data`, which is prepared once, or again whenever it changes."""
    if isinstance(data, Constant):
        return FusedDensity(prepare(np.asarray(data.data, float)))(*parameters)
    return FusedDensity(_CachedDensity(prepare), data_count=1)(data, *parameters)


class _CachedDensity:
    def __init__(self, prepare: Callable[[Array], DensityFunction]) -> None:
        self.prepare = prepare
        self.cache: tuple[Array, DensityFunction] | None = None

    def __call__(self, data: Array, *parameters: Array) -> Sequence[Array | float]:
        # One read of the attribute, since a sampler may run its chains as threads.
        cache = self.cache
        if cache is None or not np.array_equal(cache[0], data, equal_nan=True):
            cache = self.cache = data.copy(), self.prepare(data)
        return cache[1](*parameters)


class RowDensities(NumpyOp):
    """The log density of each independent row of the data. Their sum is rewritten to be fused.

    Parameters
    ----------
    compute_terms
        From the data and the parameters to a vector of terms.
    prepare
        From the data, and optionally row weights, to the `DensityFunction` of the weighted sum.
    """

    __props__ = ("compute_terms", "prepare")

    def __init__(
        self, compute_terms: Callable[..., Array], prepare: Callable[..., DensityFunction]
    ) -> None:
        self.compute_terms, self.prepare = compute_terms, prepare

    def make_node(self, *inputs: TensorLike) -> Apply:
        tensors = _cast_to_float64(inputs)
        return Apply(self, tensors, [pt.dvector(shape=tensors[0].type.shape[:1])])

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return (np.nan_to_num(self.compute_terms(*inputs), nan=-np.inf, neginf=-np.inf),)

    def compute_weighted_sum(
        self, weights: Array, data: Array, *parameters: Array
    ) -> Sequence[Array | float]:
        return self.prepare(data, weights)(*parameters)

    def infer_shape(self, node: Apply, shapes: list[Shape]) -> list[Shape]:
        return [shapes[0][:1]]

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> Tensors:
        weighted_sum = FusedDensity(self.compute_weighted_sum, data_count=2)(cotangents[0], *inputs)
        return [grad_not_implemented(self, 0, inputs[0]), *weighted_sum.owner.outputs[1:]]


@register_canonicalize
@node_rewriter([Sum])
def fuse_row_densities(graph: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
    terms = node.inputs[0].owner
    if terms is None or not isinstance(terms.op, RowDensities) or node.outputs[0].ndim:
        return None
    return [fuse_density(terms.op.prepare, *terms.inputs).astype(node.outputs[0].dtype)]


def _cast_to_float64(inputs: Sequence[TensorLike]) -> Tensors:
    return [pt.as_tensor(tensor).astype("float64") for tensor in inputs]


def _register_dispatch(backend: str) -> None:
    """Import a back end only once a graph is compiled for it: that takes as long as a small fit."""

    @node_rewriter([NumpyOp])
    def import_dispatch(graph: FunctionGraph, node: Apply) -> None:
        import_module(f"bayesmanifold.backend.{backend}_dispatch")

    name = f"bayesmanifold_{backend}_dispatch"
    optdb.register(name, dfs_rewriter(import_dispatch), backend, position=100)


_register_dispatch("numba")
_register_dispatch("jax")
