"""Add a model's variables to the current `pm.Model`, with the user's priors or the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass

import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.transforms import Interval, Transform
from pytensor.tensor import TensorVariable

from bayesmanifold.priors.distributions import (
    HALF_FLAT,
    Prior,
    Priors,
    build_distribution,
    check_prior,
    get_distribution,
)
from bayesmanifold.priors.improper import InitializedHalfFlat
from bayesmanifold.priors.penalties import Penalty, add_penalized_variable

#: The dimensions of each variable, by name.
type Dims = dict[str, tuple[str, ...]]
type Tensors = dict[str, TensorVariable]


def add_variable(
    name: str,
    prior: Prior,
    dims: tuple[str, ...],
    transform: Transform | None = None,
    penalty: Penalty | None = None,
) -> TensorVariable:
    options = {"default_transform": transform} if transform else {}
    if penalty:
        return add_penalized_variable(name, build_distribution(prior), penalty, dims, **options)
    return get_distribution(prior[0])(name, **prior[1], dims=dims or None, **options)


@dataclass(frozen=True)
class Declarations:
    """Under MAP the default priors of hyperparameters are flat, as in the classic algorithms."""

    dims: Mapping[str, tuple[str, ...]]
    user_priors: Priors
    is_map: bool

    def declare(
        self,
        name: str,
        default: Prior,
        transform: Transform | None = None,
        penalty: Penalty | None = None,
    ) -> TensorVariable:
        """The user's prior replaces the default and its `transform`, but not the `penalty`."""
        dims = self.dims[name]
        if name not in self.user_priors:
            return add_variable(name, default, dims, transform, penalty)
        shape = tuple(len(pm.modelcontext(None).coords[dim]) for dim in dims)
        check_prior(name, self.user_priors[name], shape)
        return add_variable(name, self.user_priors[name], dims, None, penalty)

    def declare_positive(
        self,
        name: str,
        proper_prior: Prior,
        bounds: tuple[ArrayLike, ArrayLike | None] | None = None,
        initial_value: ArrayLike = 1.0,
        penalty: Penalty | None = None,
    ) -> TensorVariable:
        """Declare a hyperparameter. `initial_value` is the support point of its flat prior.

        `penalty` is part of the default prior, under MAP too.
        """
        transform = None
        if bounds:
            # PyMC takes bounds that are vectors only from a function.
            limits = [b if b is None else pt.constant(b, dtype="float64") for b in bounds]
            transform = Interval(bounds_fn=lambda *_: limits)
        if penalty and name not in self.user_priors:
            flat = InitializedHalfFlat.dist(initial_value)
            base = flat if self.is_map else build_distribution(proper_prior)
            return add_penalized_variable(
                name, base, penalty, self.dims[name], default_transform=transform
            )
        if not self.is_map or name in self.user_priors or not bounds:
            return self.declare(name, HALF_FLAT if self.is_map else proper_prior, transform)
        dims = self.dims[name] or None
        return InitializedHalfFlat(name, initial_value, dims=dims, default_transform=transform)
