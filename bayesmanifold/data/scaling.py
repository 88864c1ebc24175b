"""The map between the user's units and those that a model sees."""

from dataclasses import dataclass

import numpy as np

from bayesmanifold.backend.linalg import Array


@dataclass(frozen=True, eq=False)
class Scaling:
    """A user's value is `center + scale * standardized`. Both have shape (n_features,)."""

    center: Array
    scale: Array

    def standardize_values(self, values: Array) -> Array:
        return (values - self.center) / self.scale

    def restore_values(self, standardized: Array) -> Array:
        return standardized * self.scale + self.center

    def compute_log_jacobians(self, values: Array) -> Array:
        """Return what each row's log density gains in the user's units."""
        return -(~np.isnan(values) @ np.log(self.scale))
