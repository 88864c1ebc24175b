"""The constraint that fixes the scale of latent coordinates under MAP."""

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.transforms import Transform
from pytensor.tensor import TensorVariable

from bayesmanifold.backend.linalg import Mask


class UnitScale(Transform):
    """Constrain a matrix to a root mean square of `unit` about `origin`, overall or by column.

    Shrinking the coordinates and the lengthscale together leaves the likelihood unchanged and
    raises the prior, so an unconstrained MAP estimate tends to zero. This is for optimizers only.
    Columns that are `is_free` are not constrained.
    """

    name = "unitscale"  # PyMC cannot recover a variable's name if this has an underscore
    ndim_supp = 0

    def __init__(
        self,
        by_column: bool,
        center: bool,
        *,
        unit: ArrayLike = 1.0,
        origin: ArrayLike = 0.0,
        is_free: Mask | bool = False,
    ) -> None:
        self.axis, self.center = 0 if by_column else None, center
        self.unit, self.origin, self.is_free = unit, origin, np.asarray(is_free)

    def forward(self, value: TensorVariable, *inputs: object) -> TensorVariable:
        """PyMC's initial point is constant, and has no scale to divide by, so it is replaced."""
        is_constant = pt.eq(value.max(axis=self.axis), value.min(axis=self.axis)) & ~self.is_free
        pattern = pt.sin(pt.arange(value.size, dtype="float64") ** 2).reshape(value.shape, ndim=2)
        return pt.where(is_constant, pattern, value)

    def backward(self, value: TensorVariable, *inputs: object) -> TensorVariable:
        centered = value - value.mean(axis=0) if self.center else value
        scaled = centered / pt.sqrt(pt.square(centered).mean(axis=self.axis))
        if np.any(self.origin) or np.any(np.not_equal(self.unit, 1)):
            scaled = self.origin + self.unit * scaled
        return pt.where(self.is_free, value, scaled) if self.is_free.any() else scaled

    def log_jac_det(self, value: TensorVariable, *inputs: object) -> TensorVariable:
        return pt.zeros_like(value)
