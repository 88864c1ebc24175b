"""How far correlated residuals reduce what a row says about its coordinates."""

import numpy as np

from bayesmanifold.backend.linalg import Array


def compute_design_effect(residuals: list[Array]) -> float:
    """Return the number of a row's entries that carry the information of one independent entry.

    `residuals` holds each output's, (N, D), and may be NaN.
    """
    values = np.hstack([r / np.sqrt(np.mean(r**2) + 1e-300) for r in map(np.nan_to_num, residuals)])
    # Correlation across columns increases the inner products between different rows.
    (row_count, feature_count), norms = values.shape, np.vecdot(values, values)
    gram = values.T @ values if feature_count < row_count else values @ values.T
    mean_square = (np.vdot(gram, gram) - norms @ norms) / (row_count * (row_count - 1))
    return max(1.0, feature_count * mean_square / norms.mean() ** 2)
