"""The kernels that `kernel=` can name. Each module here is imported, and registers its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import ClassVar

from bayesmanifold.backend.arrays import get_backend
from bayesmanifold.backend.linalg import Array

# Clipping here keeps subnormal numbers, which stall BLAS, out of the covariance.
_MIN_EXPONENT = -60.0


class BaseKernel(ABC):
    """A function of two points' features. `KernelSum` adds amplitude, lengthscale and active_dims.

    Methods receive NumPy's arrays or JAX's: use operators, or `get_backend(array).xp`.

    Attributes
    ----------
    shape_parameters
        The name and typical value of each further positive scalar.
    is_stationary
        Whether the profile takes half the features' squared distance, or their inner product.
    is_scale_invariant
        Whether the lengthscale can absorb any rescaling of the latent coordinates.
    """

    shape_parameters: ClassVar[dict[str, float]] = {}
    is_stationary = True
    is_scale_invariant = True

    @abstractmethod
    def compute_profile(self, argument: Array, /, *shape: Array | float) -> tuple[Array, ...]:
        """Return k, its derivative, and dk/d(each shape parameter), elementwise.

        A stationary kernel takes s = r²/2, which rounding may make slightly negative, has k = 1 at
        s = 0, and returns -dk/ds. Any other takes the inner product p, and returns dk/dp.
        """

    def compute_features(self, points: Array) -> Sequence[tuple[Array, Array | None]]:
        """Return elementwise functions of `points`, (n, Q), each with its derivative; None is 1."""
        return [(points, None)]


BASE_KERNELS: dict[str, BaseKernel] = {}


def register_kernel(name: str, kernel: BaseKernel) -> None:
    """Make a kernel available in `kernel=`, under a lowercase identifier."""
    if not name.isidentifier() or name != name.lower() or name in BASE_KERNELS:
        raise ValueError(f"name must be an unregistered lowercase identifier; got {name!r}.")
    BASE_KERNELS[name] = kernel


def compute_decay(exponent: Array) -> Array:
    """Return exp(-exponent), clipped to between 1e-26 and 1."""
    return get_backend(exponent).compute_clipped_exp(-exponent, _MIN_EXPONENT)


for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
