"""Compile functions for JAX with their data as arguments, and convert PyTensor graphs to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.mode import get_mode
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.link.jax.dispatch import jax_funcify

from bayesmanifold.backend.linalg import Array

_MAX_CACHED_PROGRAMS = 64


@dataclass(frozen=True)
class _Program:
    """A traced function. Two are equal if they differ only in the values of their arrays."""

    text: str
    jaxpr: Any = field(compare=False)


@lru_cache(_MAX_CACHED_PROGRAMS)
def _compile_program(program: _Program) -> Callable[..., list[Array]]:
    return jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr, []))


class CompiledFunction:
    """`jax.jit`, except that the arrays that `function` closes over become arguments.

    They move to the device once, and another closure over arrays of the same shapes reuses the
    compiled code: another initial point's, another fold's, or the next whitening's. `function` must
    not call a `jax.jit` closure over arrays, whose values the key of that cache would not see.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._traces: dict[object, tuple[Callable[..., list[Array]], Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.function,)

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self.function(*arguments)
        # A Python scalar has a weak type, which would be compiled apart from the array it becomes.
        leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
        types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        if (key := (structure, types)) not in self._traces:
            self._traces[key] = self._trace(jax.tree.unflatten(structure, types))
        evaluate, output_structure = self._traces[key]
        return output_structure.unflatten(evaluate(*leaves))

    def _trace(self, types: Sequence[object]) -> tuple[Callable[..., list[Array]], Any]:
        def call_function(*arguments: Any) -> Any:
            results = self.function(*arguments)
            return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), results)

        closed, outputs = jax.make_jaxpr(call_function, return_shape=True)(*types)
        # Traced again with the arrays as inputs, the cached program does not keep them alive.
        evaluate = partial(jax.core.eval_jaxpr, closed.jaxpr)
        jaxpr = jax.make_jaxpr(
            lambda constants, types: evaluate(constants, *jax.tree.leaves(types))
        )(closed.consts, types).jaxpr
        compiled = _compile_program(_Program(str(jaxpr), jaxpr))
        return partial(compiled, *jax.device_put(closed.consts)), jax.tree.structure(outputs)


class JaxGraph:
    """A PyTensor graph as a function that JAX can trace, of its `scalars` and then its inputs.

    The scalars are the shared variables that may change. Shared arrays and lengths are read once.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        shared = [v for v in graph_inputs(outputs) if isinstance(v, SharedVariable)]
        lengths = {v: pt.constant(v.get_value()) for v in shared if v.type == pt.lscalar}
        self._scalars = [v for v in shared if v not in lengths and not v.ndim]
        arrays = [v for v in shared if v.ndim]
        self._arrays = [v.get_value(borrow=True) for v in arrays]
        arguments = {v: v.type() for v in [*self._scalars, *arrays]}
        outputs = clone_replace(list(outputs), lengths | arguments, rebuild_strict=False)
        graph = FunctionGraph([*arguments.values(), *inputs], outputs, clone=True)
        # JAX cannot raise, and warns of each assertion that it drops.
        get_mode("JAX").including("local_remove_all_assert").optimizer.rewrite(graph)
        # Constants such as a prior's scale come from the data. Round ones are exponents and signs.
        self._constants = [
            v
            for v in graph_inputs(graph.outputs)
            if isinstance(v, Constant)
            and v.type == pt.dscalar
            and np.isfinite(v.data)
            and 2 * v.data % 1
        ]
        constants = {v: v.type() for v in self._constants}
        for constant, argument in constants.items():
            graph.add_input(argument)
            graph.replace(constant, argument)
        self._evaluate = jax_funcify(graph)

    @property
    def scalars(self) -> Array:
        return np.array([variable.get_value() for variable in self._scalars], float)

    def __call__(self, scalars: Array, *inputs: Array) -> Sequence[Array]:
        constants = jnp.asarray(np.array([constant.data for constant in self._constants], float))
        return self._evaluate(*jnp.asarray(scalars), *self._arrays, *inputs, *constants)
