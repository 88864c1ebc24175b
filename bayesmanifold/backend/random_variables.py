"""A PyMC random variable that is defined by two functions.

`pm.CustomDist` registers a new class for each variable, which keeps its data alive indefinitely.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import convert_dims
from pymc.logprob.abstract import _logprob
from pytensor.compile import optdb
from pytensor.graph import Apply
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.op import RandomVariable

from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.ops import NumpyOp, Tensors


class FunctionRV(RandomVariable):
    """Each function takes the parameters last, without batch axes.

    Parameters
    ----------
    compute_log_density
        Takes a value, as a tensor.
    draw
        Takes a NumPy generator and the batch shape. None means that there is no sampler.
    support_point
        A tensor that broadcasts to the variable's shape.
    """

    __props__ = (*RandomVariable.__props__, "compute_log_density", "draw", "support_point")
    _print_name = ("Custom", r"\operatorname{Custom}")

    def __init__(
        self,
        compute_log_density: Callable[..., TensorVariable],
        draw: Callable[..., Array] | None = None,
        support_point: TensorLike = 0.0,
        **options: object,
    ) -> None:
        self.compute_log_density, self.draw = compute_log_density, draw
        self.support_point = support_point
        super().__init__(**{"name": "custom", "dtype": "float64"} | options)

    def drop_batch_axes(self, parameters: Sequence[TensorVariable]) -> Tensors:
        pairs = zip(parameters, self.ndims_params, strict=True)
        return [value[(0,) * (value.ndim - ndim)] for value, ndim in pairs]

    def rng_fn(self, rng: np.random.Generator, *inputs: Array | tuple[int, ...] | None) -> Array:
        if self.draw is None:
            raise NotImplementedError("This variable has a log density, but cannot be sampled.")
        *parameters, size = inputs
        return self.draw(rng, size or (), *self.drop_batch_axes(parameters))

    def add_to_model(
        self, name: str, parameters: Sequence[TensorLike], size: TensorLike, **options: object
    ) -> TensorVariable:
        """Add the variable to the current model. `options` are those of `Model.register_rv`."""
        rng, dims = pt.random.shared_rng(seed=None), convert_dims(options.pop("dims", None))
        _, variable = self(*parameters, size=size, rng=rng, return_next_rng=True)
        return pm.modelcontext(None).register_rv(variable, name, dims=dims, **options)


@_logprob.register(FunctionRV)
def _get_log_density(
    op: FunctionRV,
    values: Tensors,
    rng: object,
    size: object,
    *parameters: TensorVariable,
    **_: object,
) -> TensorVariable:
    return op.compute_log_density(values[0], *op.drop_batch_axes(parameters))


@_support_point.register(FunctionRV)
def _get_support_point(op: FunctionRV, variable: TensorVariable, *_: object) -> TensorVariable:
    return pt.full(variable.shape, op.support_point, dtype="float64")


class _SeededDraw(NumpyOp):
    """A `FunctionRV`'s draw as a function of a seed, which numba can call."""

    __props__ = ("variable", "output_type")

    def __init__(self, variable: FunctionRV, output_type: pt.TensorType) -> None:
        self.variable, self.output_type = variable, output_type

    def make_node(self, *inputs: TensorVariable) -> Apply:
        return Apply(self, list(inputs), [self.output_type()])

    def evaluate(self, *inputs: Array) -> tuple[Array]:
        seed, size, *parameters = inputs
        rng = np.random.default_rng(int(seed))
        return (np.ascontiguousarray(self.variable.rng_fn(rng, *parameters, tuple(size))),)


@node_rewriter([FunctionRV])
def _replace_by_seeded_draw(graph: object, node: Apply) -> Tensors:
    rng, size, *parameters = node.inputs
    next_rng, seed = pt.random.integers(2**62, rng=rng, return_next_rng=True)
    size = size if isinstance(size, TensorVariable) else pt.constant(np.zeros(0, "int64"))
    return [next_rng, _SeededDraw(node.op, node.outputs[1].type)(seed, size, *parameters)]


# After shape inference, which needs no draw, and before PyTensor's own rewrites for numba.
optdb.register(
    "bayesmanifold_seeded_draw", dfs_rewriter(_replace_by_seeded_draw), "numba", position=40
)
