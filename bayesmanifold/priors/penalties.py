"""A prior with an extra term in its log density.

As a `pm.Potential`, the term would be left out by `compute_log_prior`, and so by `az.psense`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pymc as pm
from pymc.distributions.distribution import support_point
from pymc.distributions.transforms import Transform, _default_transform
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.random_variables import FunctionRV


@dataclass(frozen=True)
class Penalty:
    """`compute` takes a variable's value and its scalar `parents` by name, and returns one term."""

    compute: Callable[[TensorVariable, dict[str, TensorVariable]], TensorVariable]
    parents: dict[str, TensorVariable]


class _BoundTransform(Transform):
    """The transform of a base distribution, whose bounds depend on that one's parameters."""

    def __init__(self, transform: Transform, inputs: Sequence[Any]) -> None:
        self.transform, self.inputs, self.name = transform, inputs, transform.name
        self.ndim_supp = transform.ndim_supp

    def forward(self, value: TensorVariable, *_: Any) -> TensorVariable:
        return self.transform.forward(value, *self.inputs)

    def backward(self, value: TensorVariable, *_: Any) -> TensorVariable:
        return self.transform.backward(value, *self.inputs)

    def log_jac_det(self, value: TensorVariable, *_: Any) -> TensorVariable:
        return self.transform.log_jac_det(value, *self.inputs)


def add_penalized_variable(
    name: str, base: TensorVariable, penalty: Penalty, dims: tuple[str, ...], **options: Any
) -> TensorVariable:
    """Add a variable whose log density is that of the unnamed `base`, plus the penalty."""
    if transform := _default_transform(base.owner.op, base):
        options.setdefault("default_transform", _BoundTransform(transform, base.owner.inputs))

    def compute_log_density(value: TensorVariable, *parents: TensorVariable) -> TensorVariable:
        term = penalty.compute(value, dict(zip(penalty.parents, parents, strict=True)))
        # Every entry has an equal share of the term.
        return pm.logp(base, value) + term / value.size

    signature = ",".join(["()"] * len(penalty.parents)) + "->()"
    variable = FunctionRV(compute_log_density, None, support_point(base), signature=signature)
    shape = [len(pm.modelcontext(None).coords[dim]) for dim in dims]
    return variable.add_to_model(name, list(penalty.parents.values()), shape, dims=dims, **options)
