"""Partly non-centered parameterizations, which remove the funnels of a model's first variable.

Its posterior scale depends on the noise and on its prior's parameters. In fixed units those move
no faster than the total energy does. Scaling the whitened variable with them lets them move freely.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array
from bayesmanifold.geometry.rotation import Objective
from bayesmanifold.inference.dynamics import Transform
from bayesmanifold.inference.reparameterization import Reparameterization
from bayesmanifold.models.problem import Funnels

_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True)
class NoncenteredTransform:
    """`inner`, after the leading entries are scaled by exp(`exponents` * offset) along `axes`.

    The offset is a hyperparameter's, `offset_gradient @ position`. The whitening is triangular, so
    that does not depend on the leading entries. Without `axes`, each entry is scaled by itself.
    """

    inner: Transform
    offset_gradient: Array
    exponents: Array
    axes: Array | None = None

    def scale_position(self, position: Array, sign: int = 1) -> Array:
        factors = np.exp(sign * (self.offset_gradient @ position) * self.exponents)
        return self._scale_entries(position, factors)

    def _scale_entries(self, vector: Array, factors: Array) -> Array:
        head, tail = vector[: len(factors)], vector[len(factors) :]
        xp = get_backend(vector).xp
        head = factors * head if self.axes is None else self.axes @ (factors * (head @ self.axes))
        return xp.concatenate([head, tail])

    def to_vector(self, position: Array) -> Array:
        return self.inner.to_vector(self.scale_position(position))

    def whiten(self, vector: Array, like: Array | None = None) -> Array:
        like = None if like is None else self.scale_position(like)
        return self.scale_position(self.inner.whiten(vector, like), sign=-1)

    def evaluate(self, density: Objective, position: Array) -> tuple[float, Array]:
        offset, size, total = (
            self.offset_gradient @ position,
            len(self.exponents),
            self.exponents.sum(),
        )
        scaled = self._scale_entries(
            position, factors := get_backend(position).xp.exp(offset * self.exponents)
        )
        value, gradient = self.inner.evaluate(density, scaled)
        derivative = gradient[:size] @ self._scale_entries(scaled[:size], self.exponents) + total
        gradient = self._scale_entries(gradient, factors) + derivative * self.offset_gradient
        return value + cast(float, total * offset), gradient


def remove_funnels(
    linear: Reparameterization, funnels: Funnels, density: LogDensity, vector: Array
) -> Transform:
    """Return `linear` with a scaling for the noise, and one for each parameter of the prior."""
    size, point = density.slices[density.names[0]].stop, density.to_point(vector)

    def select_entries(name: str) -> Array:
        indicator = np.zeros(len(vector))
        indicator[density.slices[name]] = 1.0
        return indicator

    def compute_offset_gradient(name: str) -> Array:
        weights = select_entries(name)
        gradient = linear.scales * linear.whitening.compute_vjp(weights / weights.sum())
        gradient[:size] = 0.0
        return gradient

    exponents = np.full(size, funnels.compute_noise_exponent(point))
    transform = NoncenteredTransform(linear, compute_offset_gradient("noise_sd"), exponents)
    for name in funnels.prior_names:
        shifted = density.to_point(vector + _DIFFERENCE_STEP * select_entries(name))
        change = funnels.compute_prior_precision(shifted) - funnels.compute_prior_precision(point)
        basis = np.array(
            [linear.unwhiten(unit) - linear.origin for unit in np.eye(size, len(vector))]
        )
        slopes, axes = np.linalg.eigh(
            basis[:, :size] @ change @ basis[:, :size].T / _DIFFERENCE_STEP
        )
        transform = NoncenteredTransform(
            transform, compute_offset_gradient(name), -slopes / 2, axes
        )
    return transform
