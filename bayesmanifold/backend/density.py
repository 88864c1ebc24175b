"""A PyMC model's log density, as a function of one unconstrained vector."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph

from bayesmanifold.backend.arrays import NUMPY_BACKEND, load_backend
from bayesmanifold.backend.graphs import NumpyFunction
from bayesmanifold.backend.imports import import_lazily
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.precision import use_float64
from bayesmanifold.backend.slices import make_slices

_CHECKS_TO_NEGATIVE_INFINITY = dfs_rewriter(local_check_parameter_to_ninf_switch)
_LEADING_NAMES = ("latent", "projection")

#: If a model merges duplicate rows, its per-row free variables have these names.
DISTINCT_NAMES = {"latent": "distinct_latent", "latent_sd": "distinct_latent_sd"}
_POINT_KEYS = {name: key for key, name in DISTINCT_NAMES.items()}


def get_point_key(variable_name: str) -> str:
    """Return the key under which a point holds that free variable."""
    return _POINT_KEYS.get(variable_name, variable_name)


class LogDensity:
    """The log density and gradient; `jacobian` includes the transforms', as samplers need."""

    @use_float64()
    def __init__(
        self, model: pm.Model, like: Point, *, jacobian: bool, backend: str = "numpy"
    ) -> None:
        # Preconditioners expect the coordinates or their encoder first, before any parents.
        variables = sorted(
            model.free_RVs, key=lambda rv: get_point_key(rv.name) not in _LEADING_NAMES
        )
        values = [model.rvs_to_values[variable] for variable in variables]
        self.names = [get_point_key(variable.name) for variable in variables]
        logp = pm.pytensorf.rewrite_pregrad(model.logp(jacobian=jacobian))
        logp = rewrite_graph(logp, include=(), custom_rewrite=_CHECKS_TO_NEGATIVE_INFINITY)
        # A sampler makes many calls, and an optimization only hundreds.
        interpret = partial(NumpyFunction, simplify=jacobian)
        self.backend, outputs = load_backend(backend), [logp, *pytensor.grad(logp, values)]
        if backend == "jax":
            self._graph = import_lazily("bayesmanifold.backend.jax_functions").JaxGraph(
                values, outputs
            )
            self._evaluate_on_device = self.backend.jit(self._trace_graph)
        else:
            self._evaluate = interpret(values, outputs)
        self._constrain = interpret(values, model.replace_rvs_by_values(variables))

        transforms = [model.rvs_to_transforms[variable] for variable in variables]
        inputs = [variable.type() for variable in variables]
        forward = [
            variable if transform is None else transform.forward(variable, *variable.owner.inputs)
            for variable, transform in zip(variables, transforms, strict=True)
        ]
        replacements = dict(zip(variables, inputs, strict=True))
        self._unconstrain = interpret(inputs, graph_replace(forward, replacements))

        # A transform may change the shape: a simplex loses one entry.
        unconstrained = self._unconstrain(*(like[name] for name in self.names))
        self.shapes = {name: v.shape for name, v in zip(self.names, unconstrained, strict=True)}
        sizes = [values.size for values in unconstrained]
        self.slices = dict(zip(self.names, make_slices(sizes), strict=True))
        #: Which entries pass through a transform, and so have no units.
        self.transformed = np.repeat([transform is not None for transform in transforms], sizes)

    def __call__(self, vector: Array) -> tuple[float, Array]:
        """The results are where `vector` is: on the host, or on JAX's device."""
        if self.backend is NUMPY_BACKEND:
            value, *gradients = self._evaluate(*self.split(vector).values())
            return float(value), np.concatenate(gradients, axis=None)
        results = self._evaluate_on_device(self._graph.scalars, vector)
        is_on_host = isinstance(vector, np.ndarray)
        return (float(results[0]), np.array(results[1])) if is_on_host else results

    def _trace_graph(self, scalars: Array, vector: Array) -> tuple[float, Array]:
        value, *gradients = self._graph(scalars, *self.split(vector).values())
        return value, self.backend.xp.concatenate(gradients, axis=None)

    def split(self, vector: Array) -> Point:
        return {name: vector[part].reshape(self.shapes[name]) for name, part in self.slices.items()}

    def to_point(self, vector: Array) -> Point:
        values = self.split(np.asarray(vector)).values()
        return dict(zip(self.names, self._constrain(*values), strict=True))

    def to_vector(self, point: Point) -> Array:
        """Unconstrain a point. An entry outside its prior's support moves to the middle of it."""
        vector = np.concatenate(self._unconstrain(*(point[n] for n in self.names)), axis=None)
        return np.where(np.isfinite(vector), vector, 0.0)
