"""Models for optimizers only: their flat priors, and the guard that keeps samplers out."""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import HalfFlatRV
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence
from pytensor.tensor import TensorVariable

_MESSAGE = (
    "This is the model that MAP optimizes. Its priors are improper, so it has no posterior to "
    "sample. Fit with inference='nuts', or build the model with proper priors, as "
    "bayesmanifold.models.build_gplvm(X) does."
)


class _InitializedHalfFlatRV(HalfFlatRV):
    signature = "()->()"

    @classmethod
    def rng_fn(cls, rng: Any, initial_value: Any, size: Any) -> Any:
        return super().rng_fn(rng, size)


class InitializedHalfFlat(pm.HalfFlat):
    """`HalfFlat` with a support point. `initval` would make `pm.do` and `pm.observe` raise."""

    rv_op = _InitializedHalfFlatRV()

    @classmethod
    def dist(cls, initial_value: Any, **options: Any) -> TensorVariable:
        return super(pm.HalfFlat, cls).dist([pt.as_tensor(initial_value)], **options)

    def support_point(rv: Any, size: Any, initial_value: Any) -> TensorVariable:
        return initial_value if rv_size_is_none(size) else pt.full(size, initial_value)

    def logp(value: Any, initial_value: Any) -> TensorVariable:
        return pm.HalfFlat.logp(value)


def mark_improper(variable: TensorVariable) -> None:
    """A tag survives the copy that `pm.do` and `pm.observe` make of a model."""
    variable.tag.bayesmanifold_is_improper = True


def _check_proper(*variables: TensorVariable) -> None:
    if any(hasattr(variable.tag, "bayesmanifold_is_improper") for variable in variables):
        raise ValueError(_MESSAGE)


class _SamplingGuard(BlockedStep):
    """`pm.sample` asks each step method about each variable, before it chooses any sampler."""

    name = "bayesmanifold_sampling_guard"

    @staticmethod
    def competence(variable: TensorVariable, has_grad: bool) -> Competence:
        _check_proper(variable)
        return Competence.INCOMPATIBLE


STEP_METHODS.append(_SamplingGuard)


class PointEstimateModel(pm.Model):
    """Extends the guard to an explicit `step=pm.NUTS()`, for which `pm.sample` asks no method."""

    def logp_dlogp_function(self, *arguments: Any, **options: Any) -> Any:
        if options.get("jacobian", True):
            _check_proper(*self.free_RVs)
        return super().logp_dlogp_function(*arguments, **options)
