"""Evaluate a PyMC model's log densities and deterministics at stored draws."""

from collections.abc import Collection, Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.density import get_point_key
from bayesmanifold.backend.graphs import NumpyFunction
from bayesmanifold.backend.linalg import Array, Point
from bayesmanifold.backend.precision import use_float64

_CHECKED_DRAW_COUNT = 8
_LOG_DENSITY_TOLERANCE = 1e-4


class DrawFunction:
    """Named tensors, as a function of draws of the free variables, of shape (chain, draw, ...)."""

    @use_float64()
    def __init__(self, model: pm.Model, outputs: Mapping[str, TensorVariable]) -> None:
        self.names, tensors = list(outputs), list(outputs.values())
        used = set(ancestors(tensors, blockers=model.basic_RVs))
        inputs = {variable: variable.type() for variable in model.free_RVs if variable in used}
        observed = {
            variable: model.rvs_to_values[variable]
            for variable in model.observed_RVs
            if variable in used
        }
        self.keys = [get_point_key(variable.name) for variable in inputs]
        tensors = graph_replace(tensors, inputs | observed, strict=False)
        self.function = NumpyFunction(list(inputs.values()), tensors)

    def __call__(self, draws: Point) -> Point:
        shape, results = next(iter(draws.values())).shape[:2], list[Array]()
        for index in np.ndindex(shape):
            values = self.function(*(np.asarray(draws[key][index]) for key in self.keys))
            results = results or [np.empty(shape + value.shape, value.dtype) for value in values]
            for result, value in zip(results, values, strict=True):
                result[index] = value
        return dict(zip(self.names, results, strict=True))


def compute_deterministics(model: pm.Model, names: Collection[str], draws: Point) -> Point:
    return DrawFunction(model, {name: model[name] for name in names})(draws) if names else {}


@use_float64()
def compute_log_priors(model: pm.Model, names: Collection[str], draws: Point) -> Point:
    """Return the elementwise terms of some free variables, as `pm.compute_log_prior` does."""
    return DrawFunction(model, {name: _build_log_density(model, name) for name in names})(draws)


@use_float64()
def compute_total_log_likelihood(model: pm.Model, draws: Point, log_joint: Array | None) -> Array:
    """Return the observed variables' log density, (chain, draw).

    `log_joint` is the sampler's `lp`. Subtracting the priors and Jacobians from it saves a
    factorization for each draw. That shortcut is checked on a few draws, since a custom kernel may
    add a `pm.Potential`.
    """
    terms = [_build_log_density(model, variable.name).sum() for variable in model.observed_RVs]
    evaluate = DrawFunction(model, {"total": pt.add(*terms)})
    if log_joint is not None:
        prior = DrawFunction(model, {"total": _build_unconstrained_log_prior(model)})
        total = log_joint - prior(draws)["total"]
        flat_indices = np.linspace(0, total.size - 1, _CHECKED_DRAW_COUNT, dtype=int)
        index = np.unravel_index(flat_indices[None], total.shape)
        expected = evaluate({name: values[index] for name, values in draws.items()})["total"]
        if np.allclose(total[index], expected, rtol=0, atol=_LOG_DENSITY_TOLERANCE):
            return total
    return evaluate(draws)["total"]


def _build_log_density(model: pm.Model, name: str) -> TensorVariable:
    variable = model[name]
    value = model.rvs_to_values[variable] if variable in model.observed_RVs else variable
    return pm.logp(variable, value, warn_rvs=False)


def _build_unconstrained_log_prior(model: pm.Model) -> TensorVariable:
    terms = [_build_log_density(model, variable.name).sum() for variable in model.free_RVs]
    for variable in model.free_RVs:
        if transform := model.rvs_to_transforms[variable]:
            inputs = variable.owner.inputs
            terms.append(transform.log_jac_det(transform.forward(variable, *inputs), *inputs).sum())
    return pt.add(*terms)
