"""The coordinates of NUTS and ADVI: rotation is constrained, and the posterior is whitened."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesmanifold.backend.density import LogDensity
from bayesmanifold.backend.linalg import Array
from bayesmanifold.geometry.rotation import Objective, RotationConstraint
from bayesmanifold.geometry.whitening import Whitening
from bayesmanifold.models.problem import InferenceProblem

_CURVATURE_DRAW_COUNT = 10


@dataclass
class Reparameterization:
    """The constrained vector is `origin + whitening.unwhiten(scales * whitened)`."""

    constraint: RotationConstraint
    whitening: Whitening
    origin: Array
    scales: Array

    @classmethod
    def from_draws(
        cls, problem: InferenceProblem, density: LogDensity, vectors: list[Array]
    ) -> Self:
        """Fit to unconstrained `vectors` of the model that share an orientation."""
        constraint = RotationConstraint(slice(1), np.ones((1, 1)), free_to_rotate=False)
        if symmetry := problem.symmetry:
            entries, columns = density.slices[symmetry.variable], symmetry.columns
            reference = density.split(np.mean(vectors, axis=0))[symmetry.variable]
            rotates, is_partial = symmetry.rotation, reference[:, columns].size < reference.size
            if isinstance(columns, list) or (is_partial and not problem.supports_partial_rotation):
                columns, rotates = slice(None), False
            constraint = RotationConstraint(
                entries, reference, free_to_rotate=rotates, columns=columns
            )
        vectors = [constraint.constrain(vector) for vector in vectors]
        thinned = vectors[:: -max(1, len(vectors) // _CURVATURE_DRAW_COUNT)]
        whitening = problem.compute_curvature(density, constraint, thinned)
        result = cls(constraint, whitening, np.mean(vectors, axis=0), np.ones(len(vectors[0])))
        if len(vectors) > 1:
            # A gradient's mean square is the mean curvature, including any that the model omits.
            gradients = np.array(
                [whitening.compute_vjp(constraint(density, x)[1]) for x in vectors]
            )
            log_curvatures = np.log(np.mean(gradients**2, axis=0) + 1e-9)
            # Shrink by the sampling error, and never widen the model's scales by much.
            error = 2 * np.sqrt(2 / len(vectors))
            log_curvatures -= log_curvatures.clip(-error, error)
            result.scales = np.exp(-np.maximum(log_curvatures, -1) / 2)
            # The expected gradient is zero, so its sample mean corrects the mean of the draws.
            result.origin = result.unwhiten(result.scales * gradients.mean(axis=0))
        return result

    def unwhiten(self, whitened: Array) -> Array:
        return self.origin + self.whitening.unwhiten(self.scales * whitened)

    def to_vector(self, whitened: Array) -> Array:
        return self.constraint.drop_auxiliary(self.unwhiten(whitened))

    def whiten(self, vector: Array, like: Array | None = None) -> Array:
        """Invert `to_vector`, with the signs and auxiliary variables of the whitened `like`."""
        vector = self.constraint.constrain(vector, None if like is None else self.unwhiten(like))
        return self.whitening.whiten(vector - self.origin) / self.scales

    def compute_log_determinant(self) -> float:
        return self.whitening.compute_log_determinant() + float(np.log(self.scales).sum())

    def evaluate(self, density: Objective, whitened: Array) -> tuple[float, Array]:
        value, gradient = self.constraint(density, self.unwhiten(whitened))
        return value, self.scales * self.whitening.compute_vjp(gradient)
