"""The values that an optimizer exchanges with a model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from bayesmanifold.backend.linalg import Array, Point


class Iterate:
    """The objective and the constrained variables after one iteration.

    `point` may be a function, so that only an iterate that is used leaves the device.
    """

    def __init__(self, objective: float, point: Point | Callable[[], Point]) -> None:
        self.objective, self._point = objective, point

    @property
    def point(self) -> Point:
        if callable(self._point):
            self._point = self._point()
        return self._point

    def __iter__(self) -> Iterator[Any]:
        return iter((self.objective, self.point))

    def __reduce__(self) -> tuple[type, tuple[float, Point]]:
        return type(self), (self.objective, self.point)


class InitialPoint(NamedTuple):
    """Where to start. A warm-up first fits the variables that are not in `fixed_values`."""

    point: Point
    fixed_values: Point | None = None


class SymmetricOperator(Protocol):
    """A structured matrix. Implement it as a `NamedTuple` of arrays, which JAX can trace."""

    def apply(self, values: Array) -> Array:
        """Multiply the flattened `values` by the matrix."""


@dataclass(frozen=True)
class Preconditioner:
    """A model's approximation to its negative log density near a point.

    Attributes
    ----------
    inverse_hessian
        The inverse Hessian in each unconstrained variable: an array that broadcasts against it,
        one (Q, Q) block for each of its rows, or an operator. The default is 1.
    proposal
        A distant point that is likely to have a higher density.
    """

    inverse_hessian: Mapping[str, Array | SymmetricOperator]
    proposal: Point | None = None
