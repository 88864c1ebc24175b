"""The built-in kernels. s is half the squared distance, in lengthscales."""

from collections.abc import Sequence
from typing import ClassVar

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array
from bayesmanifold.gp.base_kernels import BaseKernel, compute_decay, register_kernel


class RBF(BaseKernel):
    def compute_profile(self, s: Array, /, *shape: Array | float) -> tuple[Array, ...]:
        value = compute_decay(s)
        return value, value


class Matern32(BaseKernel):
    def compute_profile(self, s: Array, /, *shape: Array | float) -> tuple[Array, ...]:
        distance = (6 * abs(s)) ** 0.5
        decay = compute_decay(distance)
        return (1 + distance) * decay, 3 * decay


class Matern52(BaseKernel):
    def compute_profile(self, s: Array, /, *shape: Array | float) -> tuple[Array, ...]:
        distance = (10 * abs(s)) ** 0.5
        decay = compute_decay(distance)
        leading_term = (1 + distance) * decay
        return leading_term + 10 / 3 * s * decay, 5 / 3 * leading_term


class RationalQuadratic(BaseKernel):
    shape_parameters: ClassVar = {"rq_shape": 2.0}

    def compute_profile(self, s: Array, /, *shape: Array | float) -> tuple[Array, ...]:
        ratio = abs(s) / shape[0]
        logarithm = get_backend(s).xp.log1p(ratio)
        value = compute_decay(shape[0] * logarithm)
        derivative = value / (1 + ratio)
        return value, derivative, ratio * derivative - logarithm * value


class Linear(BaseKernel):
    is_stationary = False

    def compute_profile(self, product: Array, /, *shape: Array | float) -> tuple[Array, ...]:
        return product, get_backend(product).xp.float64(1)


class Periodic(RBF):
    """exp(-2 Σ sin²((x - y) / 2) / lengthscale²), with period 2π in each component."""

    is_scale_invariant = False

    def compute_features(self, points: Array) -> Sequence[tuple[Array, Array | None]]:
        xp = get_backend(points).xp
        cosine, sine = xp.cos(points), xp.sin(points)
        return [(cosine, -sine), (sine, cosine)]


register_kernel("rbf", RBF())
register_kernel("matern32", Matern32())
register_kernel("matern52", Matern52())
register_kernel("rational_quadratic", RationalQuadratic())
register_kernel("linear", Linear())
register_kernel("periodic", Periodic())
