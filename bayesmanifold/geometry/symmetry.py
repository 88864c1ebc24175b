"""Detect which orthogonal transformations of the components leave a log density invariant."""

from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array, Point

#: Inducing points lie in the latent space, and are transformed with it.
INDUCING_VARIABLE = "inducing"


@dataclass(frozen=True)
class Symmetry:
    """Whether the `columns` of `variable` may be rotated, flipped in sign, or reordered.

    Reordering them also reorders the last axis of each variable in `by_component`.
    The last axis of each variable in `coupled` gets the same transformation as `variable`.
    """

    variable: str
    by_component: tuple[str, ...]
    rotation: bool
    signs: bool
    order: bool
    columns: slice | list[int] = slice(None)
    coupled: tuple[str, ...] = (INDUCING_VARIABLE,)

    def transform_point(self, point: Point, matrix: Array) -> Point:
        """Apply an allowed orthogonal `matrix` to the `columns`, or one matrix for each draw."""
        rank, batch_shape = point[self.variable].shape[-1], matrix.shape[:-2]
        columns, full = np.arange(rank)[self.columns], np.tile(np.eye(rank), (*batch_shape, 1, 1))
        full[..., columns[:, None], columns] = matrix
        matrices = {self.variable: full} | dict.fromkeys(point.keys() & self.coupled, full)
        matrices |= dict.fromkeys(() if self.rotation else self.by_component, np.abs(full))
        shapes = {name: (*point[name].shape[: len(batch_shape)], -1, rank) for name in matrices}
        return point | {
            name: (point[name].reshape(shapes[name]) @ factor).reshape(point[name].shape)
            for name, factor in matrices.items()
        }


def detect_symmetry(
    density: LogDensity,
    variable: str,
    by_component: tuple[str, ...],
    point: Point,
    coupled: tuple[str, ...] = (INDUCING_VARIABLE,),
) -> Symmetry:
    """Test each symmetry at a random perturbation of `point`, to cover any prior or kernel."""
    rng, vector = np.random.default_rng(0), density.to_vector(point)
    point = density.to_point(vector + 0.1 * density.transformed * rng.normal(size=len(vector)))
    point[variable] = point[variable] * rng.uniform(0.9, 1.0, point[variable].shape)
    rank, value = point[variable].shape[1], density(density.to_vector(point))[0]

    def is_invariant(matrix: Array, columns: slice | list[int], *names: str) -> bool:
        symmetry = Symmetry(variable, names, False, True, True, columns, coupled)
        trial = symmetry.transform_point(point, matrix)
        return bool(abs(density(density.to_vector(trial))[0] - value) < 1e-7 * (1 + abs(value)))

    flippable = [column for column in range(rank) if is_invariant(-np.eye(1), [column])]
    free, signs = flippable or list(range(rank)), bool(flippable)
    columns = slice(free[0], free[-1] + 1) if np.ptp(free) < len(free) else free
    rotation = signs and is_invariant(np.linalg.qr(rng.normal(size=(len(free),) * 2))[0], columns)
    order = rotation or is_invariant(np.roll(np.eye(len(free)), 1, axis=0), columns, *by_component)
    return Symmetry(variable, by_component, rotation, signs, order, columns, coupled)
