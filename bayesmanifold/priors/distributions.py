"""A prior is the name of a continuous PyMC distribution, and its parameters."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.graphs import NumpyFunction
from bayesmanifold.backend.linalg import Array
from bayesmanifold.backend.precision import use_float64

type Prior = tuple[str, Mapping[str, Any]]
type Priors = Mapping[str, Prior]

FLAT: Prior = ("Flat", {})
HALF_FLAT: Prior = ("HalfFlat", {})
STANDARD_NORMAL: Prior = ("Normal", {"mu": 0.0, "sigma": 1.0})


def read_priors(priors: Priors | None, names: Collection[str]) -> dict[str, Prior]:
    """Check that priors name the model's variables, PyMC's distributions and plain numbers."""
    if unknown := [name for name in priors or {} if name not in names]:
        raise ValueError(f"priors names {unknown[0]!r}, but this model has {', '.join(names)}.")
    return {name: read_prior(name, prior) for name, prior in (priors or {}).items()}


def read_prior(name: str, prior: Prior) -> Prior:
    match prior:
        case [str(family), Mapping() as parameters]:
            get_distribution(family)
            try:
                return family, {key: np.asarray(value, float) for key, value in parameters.items()}
            except (TypeError, ValueError) as error:
                raise ValueError(f"The prior for {name!r} takes plain numbers.") from error
    raise ValueError(
        f"The prior for {name!r} must be a distribution's name and its parameters, such as "
        f"('HalfNormal', {{'sigma': 1.0}}); got {prior!r}."
    )


def check_prior(name: str, prior: Prior, shape: tuple[int, ...]) -> None:
    """Raise ValueError for parameters that the distribution or the variable's shape rules out."""
    try:
        np.broadcast_to(np.empty(build_distribution(prior).type.shape), shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The prior for {name!r}, of shape {shape}, is invalid: {error}"
        ) from error


def get_distribution(family: str) -> type[pm.Distribution]:
    distribution = vars(pm.distributions).get(family)
    if not (isinstance(distribution, type) and issubclass(distribution, pm.Continuous)):
        raise ValueError(f"{family!r} is not one of PyMC's continuous distributions.")
    return distribution


def build_distribution(prior: Prior) -> TensorVariable:
    return get_distribution(prior[0]).dist(**prior[1])


@use_float64()
def compute_location_scale(prior: Prior) -> tuple[Array, Array]:
    """Return a normal's mean and standard deviation, or the like from another's quantiles."""
    family, parameters = prior
    if family == "Normal":
        with np.errstate(all="ignore"):
            sd = parameters.get("sigma", parameters.get("tau", 1) ** -0.5)
        return parameters.get("mu", 0.0), sd
    # Equal parameters share their draws, so that rows differ only where their priors do.
    arrays = np.broadcast_arrays(*parameters.values())
    distinct, inverse = np.unique(
        np.reshape(arrays, (len(arrays), -1)), axis=1, return_inverse=True
    )
    variable = build_distribution((family, dict(zip(parameters, distinct, strict=True))))
    draws = pm.draw(variable, 200, random_seed=0, mode=Mode("py", "fast_compile"))
    lower, median, upper = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)[:, inverse]
    return median.reshape(arrays[0].shape), (upper - lower).reshape(arrays[0].shape) / 2


@cache
@use_float64()
def compile_log_density(family: str, parameter_names: tuple[str, ...]) -> NumpyFunction:
    """Return the elementwise log density of a 3-D array, given 2-D parameters."""
    values, parameters = pt.dtensor3(), {name: pt.dmatrix() for name in parameter_names}
    expanded = {
        name: pt.broadcast_to(parameter, values.shape) for name, parameter in parameters.items()
    }
    log_density = pm.logp(build_distribution((family, expanded)), values)
    return NumpyFunction([values, *parameters.values()], [log_density])
